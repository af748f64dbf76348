"""Markdown output."""

from collections.abc import Sequence


def size(count: int) -> str:
    """Write bytes in the largest unit that divides them."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count and count % (1 << shift) == 0:
            return f"{count >> shift} {unit}"
    return f"{count} B"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], sides: str = "l") -> str:
    """Lay out a table whose columns keep to the right, but for those that have an `l` in `sides`."""
    rule = ["---" if side == "l" else "---:" for side in sides.ljust(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def number(value: float | None) -> str:
    """Write a figure to about three digits, or a dash for one that is missing."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def folded(summary: str, body: str) -> str:
    """Hide detail until it is asked for."""
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"
