"""What oxcl aims for, and whether a contest's figures meet it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from bench import markdown
from bench.results import Contest

LEAST_RUNS = 9


@dataclass(frozen=True)
class Verdict:
    """One row of the table of targets."""

    work: str
    target: str
    reached: str
    met: str

    def cells(self) -> list[str]:
        """Return the row."""
        return [self.work, self.target, self.reached, self.met]


def outcome(is_met: bool) -> str:
    """Make a miss stand out."""
    return "Yes" if is_met else "**No**"


@dataclass(frozen=True)
class Target:
    """A bound on a figure that is worked out at each size, from oxcl's time and the best of `against`."""

    text: str
    against: Sequence[str]
    sizes: Sequence[int]
    figure: Callable[[float, float], float]
    bound: float
    is_upper_bound: bool = False
    # Otherwise the bound holds for every size.
    is_mean: bool = False
    unit: str = "x"
    ours: str = "oxcl"

    def judge(self, work: str, contest: Contest) -> Verdict:
        """Give no verdict unless everyone that the target names has a figure at each of its sizes."""
        figures, fewest = {}, LEAST_RUNS
        for size in self.sizes:
            ours, theirs = contest.best([self.ours], size), contest.best(self.against, size)
            runs = min(len(contest.runs([name], size)) for name in [self.ours, *self.against])
            if not runs or ours is None:
                return Verdict(work, self.text, "-", "Not measured")
            figures[size], fewest = self.figure(ours, theirs or 0), min(fewest, runs)
        worst = (max if self.is_upper_bound else min)(figures, key=figures.__getitem__)
        value = geometric_mean(figures.values()) if self.is_mean else figures[worst]
        reached = f"{value:.0f}" if self.unit == " ns" else markdown.number(value)
        reached += self.unit + ("" if self.is_mean or len(figures) == 1 else f" at {markdown.size(worst)}")
        met = outcome(value <= self.bound if self.is_upper_bound else value >= self.bound)
        return Verdict(work, self.text, reached, met + (f" (runs: {fewest})" if fewest < LEAST_RUNS else ""))


def speedup(ours: float, theirs: float) -> float:
    """Return how many times as fast oxcl is."""
    return theirs / ours


def slowdown(ours: float, theirs: float) -> float:
    """Return how many times as long oxcl takes."""
    return ours / theirs
