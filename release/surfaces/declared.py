"""The surfaces that a file declares: the C library, the Thrift service and the settings."""

import re
from collections.abc import Iterator
from pathlib import Path

from release.commands import run


def without_comments(path: Path) -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(), flags=re.S)


def c(header: Path, library: Path) -> Iterator[str]:
    """A line for each macro, declaration and exported symbol."""
    source = without_comments(header).replace("\\\n", "")
    yield from (" ".join(line.split()) for line in re.findall(r"^#define .*", source, re.M))
    code = re.sub(r'^#.*|^extern "C" \{$|^\}$', "", source, flags=re.M)
    yield from (" ".join(item.split()) for item in re.findall(r"(?:[^;{]|\{[^}]*\})+;", code))
    yield from (f"soname {name}" for name in re.findall(r"SONAME +(\S+)", run("objdump", "-p", library)))
    symbols = run("nm", "--dynamic", "--defined-only", "--format=posix", library).splitlines()
    yield from sorted(f"symbol {line.split()[0]}" for line in symbols)


def thrift(path: Path) -> Iterator[str]:
    """A line for each field and call, after the name of its struct or service."""
    source = without_comments(path)
    yield from re.findall(r"^(?:namespace|typedef|const) .*", source, re.M)
    for head, body in re.findall(r"^(\w+ \w+) \{(.*?)^\}", source, re.M | re.S):
        yield from (f"{head}: {line.strip()}" for line in body.splitlines() if line.strip())


def settings(page: Path) -> Iterator[str]:
    """A test of oxcl-core keeps this page in step with the registry."""
    rows = [
        line.replace("`", "").split("|")[1:5] for line in page.read_text().splitlines() if line[:2] == "| "
    ]
    heads, *rows = ([cell.strip() for cell in row] for row in rows)
    assert heads[:3] == ["Variable", "Hint", "Default"], f"{page} has another table now"
    for row in sorted(rows):
        yield "; ".join(f"{head.lower()}: {cell}" for head, cell in zip(heads, row, strict=True) if cell)
