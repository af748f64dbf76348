"""A contest of times at several sizes, as a table with its ratios."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from bench import markdown
from bench.entrants import BASELINE, OXCL, Options
from bench.results import Contest
from bench.targets import Target


@dataclass(frozen=True)
class Ratio:
    """A row that divides the best time of some libraries by that of others."""

    label: str
    above: Sequence[str]
    below: Sequence[str]

    def of(self, contest: Contest) -> dict[int, float]:
        """Return the ratio at each size where both sides have a time."""
        pairs = {
            size: (contest.best(self.above, size), contest.best(self.below, size)) for size in contest.sizes()
        }
        return {size: above / below for size, (above, below) in pairs.items() if above and below}


@dataclass(frozen=True)
class Comparison:
    """One table: how its contest is held, if that can be done here, and what is made of it."""

    name: str
    title: str
    measure: Callable[[Options], Contest] | None
    ratios: Sequence[Ratio]
    targets: Sequence[Target] = ()

    def table(self, contest: Contest) -> str:
        """Lay out each library at its best, then the ratios."""
        sizes = contest.sizes()
        rows = [
            [name, *(markdown.number(contest.best([name], size)) for size in sizes), ""]
            for name in sorted(contest.libraries(), key=lambda name: name != OXCL)
        ]
        for ratio in [*self.ratios, Ratio(f"{BASELINE} / {OXCL}", [BASELINE], [OXCL])]:
            if ratios := ratio.of(contest):
                rows.append([f"**{ratio.label}**", *ratio_cells(ratios, sizes)])
        return markdown.table(
            [f"{self.title}, µs", *(markdown.size(size) if size else "Time" for size in sizes), "Mean"], rows
        )

    def settings(self, contest: Contest) -> list[list[str]]:
        """Return a row for each library that had a choice, with its best setting at each size."""
        rows = []
        for name in contest.libraries():
            best = [(contest.best_row([name], size) or "").partition(": ")[2] for size in contest.sizes()]
            if any(best):
                rows.append([f"{self.title}: {name}", "; ".join(setting or "-" for setting in best)])
        return rows


def ratio_cells(ratios: Mapping[int, float], sizes: Sequence[int]) -> list[str]:
    """Return a ratio for each size, then their geometric mean if none is missing."""
    mean = geometric_mean(ratios.values()) if ratios and len(ratios) == len(sizes) else None
    return [*(markdown.number(ratios.get(size)) for size in sizes), f"**{markdown.number(mean)}**"]
