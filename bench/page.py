"""Rewrites the generated parts of the page, each between `<!-- begin NAME -->` and `<!-- end NAME -->`.

A section that has no results keeps what the page says of it, so sections can be run one at a time.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import catalog, markdown, plots
from bench.programs import BenchError
from bench.results import Results
from bench.rounds import SIZES
from bench.sections import Contests, Section

TARGETS = "targets"


def targets_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out verdicts."""
    return markdown.table(["Work", "Target", "Reached", "Met"], rows, "llrl")


def failures(contests: Contests) -> list[str]:
    """Return a paragraph for each contest that lost runs."""
    return [f"In `{name}`: {' '.join(each.failures)}" for name, each in contests.items() if each.failures]


def for_terminal(section: Section, contests: Contests) -> str:
    """Return a section's tables and verdicts."""
    rendered = section.render(contests)
    verdicts = [targets_table([each.cells() for each in rendered.verdicts])] if rendered.verdicts else []
    return "\n\n".join([*rendered.blocks, *verdicts, *failures(contests)])


def between_markers(page: str, name: str) -> slice:
    """Return where a generated part is."""
    found = re.search(
        f"<!-- begin {re.escape(name)} -->\n(.*?)<!-- end {re.escape(name)} -->", page, re.DOTALL
    )
    if not found:
        raise BenchError(f"the page has no markers for {name}")
    return slice(*found.span(1))


def replace(page: str, name: str, blocks: Sequence[str]) -> str:
    """Put paragraphs between a part's markers."""
    span = between_markers(page, name)
    return page[: span.start] + "".join(f"\n{block}\n" for block in blocks) + "\n" + page[span.stop :]


def provenance(results: Results) -> str:
    """Say where the figures were taken, and from how many runs."""
    rows = [row for contest in results.contests.values() for row in contest.figures.values()]
    counts = [len(runs) for row in rows for runs in row.values()] or [0]
    runs = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"<sub>{results.machine.rstrip('.')}. Runs behind a median: {runs}.</sub>"


def headline(results: Mapping[str, Results]) -> dict[str, str]:
    """Return the README's plot, if every line of it has been measured."""
    contests = {name: each for found in results.values() for name, each in found.contests.items()}
    shown = [catalog.ALL_REDUCE, *catalog.COLLECTIVES]
    if not all(each.name in contests for each in shown):
        return {}
    series = {each.title: catalog.OVER_MPI.of(contests[each.name]) for each in shown}
    title = "oxcl's speed-up over the better of Open MPI and MPICH"
    subtitle = f"f32 on 2 ranks, {results['all-reduce'].machine}. Below 1, oxcl is slower."
    return {"speedup": plots.chart(title, subtitle, series, SIZES, level=1)}


def rewrite(path: Path, sections: Sequence[Section], results: Mapping[str, Results]) -> None:
    """Update the page, and the plots in the folder beside it."""
    page, drawn, rows = path.read_text(), headline(results), []
    old_rows = [line[2:-2].split(" | ") for line in page[between_markers(page, TARGETS)].splitlines()]
    for section in sections:
        link = f"](#{section.anchor})"
        if (found := results.get(section.name)) is None:
            rows += [row for row in old_rows if row[0].endswith(link)]
            continue
        rendered = section.render(found.contests)
        images = [f"![{alt}](plots/{name}.svg)" for name, (alt, _) in rendered.plots.items()]
        blocks = [*images, *rendered.blocks, *failures(found.contests), provenance(found)]
        page = replace(page, section.name, blocks)
        rows += [[f"[{each.work}{link}", *each.cells()[1:]] for each in rendered.verdicts]
        drawn |= {name: svg for name, (_, svg) in rendered.plots.items()}
    (path.parent / "plots").mkdir(exist_ok=True)
    for name, svg in drawn.items():
        (path.parent / "plots" / f"{name}.svg").write_text(svg)
    path.write_text(replace(page, TARGETS, [targets_table(rows)]))
