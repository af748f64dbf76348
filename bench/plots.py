"""Line charts as SVG, with logarithmic axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from bench import markdown

Series = Mapping[str, Mapping[int, float]]

WIDTH, HEIGHT = 760, 380
LEFT, RIGHT, TOP, BOTTOM = 56, 724, 76, 340
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def ticks(low: float, high: float) -> list[float]:
    """Return round numbers that enclose a range."""
    span = high / low
    steps = (1, 1.5, 2, 3, 4, 5, 7) if span < 12 else (1, 2, 5) if span < 500 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    every = [step * 10.0**power for power in powers for step in steps]
    first, last = max(each for each in every if each < low), min(each for each in every if each > high)
    return [each for each in every if first <= each <= last]


def scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    """Map a range to pixels."""
    return lambda value: start + (end - start) * math.log(value / low) / (math.log(high / low) or 1)


def text(x: float, y: float, words: str, style: str = "") -> str:
    """Place a label."""
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def chart(
    title: str,
    subtitle: str,
    series: Series,
    marks: Sequence[int],
    name: Callable[[int], str] = markdown.size,
    level: float | None = None,
) -> str:
    """Draw a line for each series, with `marks` named along the bottom and a dark rule at `level`."""
    series = {label: {x: y for x, y in points.items() if x > 0 and y > 0} for label, points in series.items()}
    xs = [x for points in series.values() for x in points] or [1]
    ys = [y for points in series.values() for y in points.values()] + ([level] if level else []) or [1]
    rules = ticks(min(ys), max(ys))
    across, up = scale(min(xs), max(xs), LEFT + 12, RIGHT - 12), scale(rules[0], rules[-1], BOTTOM, TOP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="#333" role="img">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="#fff"/>',
        text(16, 24, title, 'font-size="15" font-weight="bold"'),
        text(16, 42, subtitle, 'fill="#666"'),
    ]
    for rule in rules:
        colour = "#333" if rule == level else "#e4e4e4"
        parts.append(f'<path d="M{LEFT} {up(rule):.1f}H{RIGHT}" stroke="{colour}"/>')
        parts.append(text(LEFT - 6, up(rule) + 4, f"{rule:,g}", 'text-anchor="end"'))
    for mark in (mark for mark in marks if min(xs) <= mark <= max(xs)):
        parts.append(f'<path d="M{across(mark):.1f} {BOTTOM}v5" stroke="#999"/>')
        parts.append(text(across(mark), BOTTOM + 20, name(mark), 'text-anchor="middle"'))
    for number, (label, points) in enumerate(series.items()):
        colour, key = COLOURS[number % len(COLOURS)], LEFT + number * (RIGHT - LEFT) / max(len(series), 4)
        pixels = [(f"{across(x):.1f}", f"{up(y):.1f}") for x, y in sorted(points.items())]
        line = " ".join(map(",".join, pixels))
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        if len(pixels) <= 12:
            parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in pixels]
        parts.append(f'<path d="M{key:.0f} 60h18" stroke="{colour}" stroke-width="3"/>')
        parts.append(text(key + 23, 64, label))
    return "\n".join([*parts, "</svg>\n"])
