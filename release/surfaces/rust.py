"""The `oxcl` crate, read from rustdoc's pages.

The pages show what is re-exported from internal crates as if it were declared in place. Rustdoc's JSON does
not, and needs a nightly compiler.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path

# Their methods belong to the crate `half`.
FOREIGN = {"f16", "bf16"}
# Traits that only some compilers have, or that no program can name.
UNSTABLE = re.compile(r"\b(Freeze|UnsafeUnpin|StructuralPartialEq|TrivialClone) for ")
HEADER = re.compile(r'<section id="[^"]*" class="([^"]*)">.*?<h[34] class="code-header">(.*?)</h[34]>', re.S)


def text(markup: str) -> str:
    """The code in some markup, on one line however rustdoc wrapped it."""
    markup = re.sub(r"<summary.*?</summary>|<a href=\"#\" class=\"tooltip\".*?</a>", "", markup, flags=re.S)
    code = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    code = " ".join(re.sub(r"// .*", "", code).split())
    return re.sub(r",(?= ?[)}]|$)|(?<=\() |(?<=,) (?=\))", "", code)


def declaration(markup: str) -> Iterator[str]:
    """The head of an item, then each of its variants, fields or trait methods."""
    head, _, body = text(markup).partition(" { ")
    if not body:
        yield re.sub(r"(const VERSION: &str) = .*", r"\1", head)
        return
    yield head
    member, depth = "", 0
    for character in body.removesuffix("}").replace("->", "→").replace("{ ... }", "{ ... };") + ",":
        depth += (character in "([{<") - (character in ")]}>")
        if depth or character not in (";" if " trait " in head else ","):
            member += character
        elif member.strip():
            yield member.strip().replace("→", "->")
            member = ""


def implementations(page: str) -> Iterator[str]:
    """The traits that a type has, and its own methods."""
    block = ""
    for kind, markup in HEADER.findall(page.partition('<h2 id="blanket-implementations"')[0]):
        code = text(markup)
        if kind == "impl" and re.search(r" for (?!<)", code):
            block = ""
            if not UNSTABLE.search(code):
                yield code
        elif kind == "impl":
            block = code
        elif block:
            yield f"{block} {{ {code} }}" if "<" in block else code
        elif kind.startswith("associatedtype trait-impl"):
            yield code


def surface(pages: Path) -> Iterator[str]:
    """`pages` is rustdoc's folder for the crate."""
    for link, name in sorted(
        re.findall(r'<li><a href="([^"#]*)">(.*?)</a>', (pages / "all.html").read_text())
    ):
        page = (pages / link).read_text()
        [markup] = re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S)[:1]
        lines = [*declaration(markup)]
        # An alias's page repeats what its type has.
        if name not in FOREIGN and not Path(link).name.startswith("type."):
            lines += sorted(set(implementations(page)))
        yield from (f"oxcl::{name}: {line}" for line in lines)
