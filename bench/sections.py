"""What a section of the report is, and the sections that are tables of comparisons."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from bench import markdown
from bench.comparisons import Comparison
from bench.entrants import Options
from bench.results import Contest
from bench.targets import Verdict

Contests = Mapping[str, Contest]


@dataclass
class Rendered:
    """A section's Markdown, its rows for the table of targets, and its plots."""

    blocks: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    plots: dict[str, tuple[str, str]] = field(default_factory=dict)

    def plot(self, name: str, description: str, svg: str) -> None:
        """Add a plot, which goes above the tables."""
        self.plots[name] = (description, svg)


@dataclass(frozen=True)
class Section:
    """Contests, by name, and how they are shown under one heading of the page."""

    name: str
    anchor: str
    contests: Mapping[str, Callable[[Options], Contest]]
    render: Callable[[Contests], Rendered]


def tables(comparisons: Sequence[Comparison], contests: Contests) -> Rendered:
    """Show each comparison that has figures, and then the settings that won."""
    rendered, settings = Rendered(), []
    for comparison in comparisons:
        if (contest := contests.get(comparison.name)) is None:
            continue
        if contest.figures:
            rendered.blocks.append(comparison.table(contest))
        rendered.verdicts += [target.judge(comparison.title, contest) for target in comparison.targets]
        settings += comparison.settings(contest)
    if settings:
        lines = "\n".join(f"- {who}: {best}" for who, best in settings)
        rendered.blocks.append(markdown.folded("The fastest settings, size by size", lines))
    return rendered


def compared(name: str, anchor: str, comparisons: Sequence[Comparison]) -> Section:
    """Make a section of tables."""
    contests = {comparison.name: comparison.measure for comparison in comparisons if comparison.measure}
    return Section(name, anchor, contests, partial(tables, comparisons))
