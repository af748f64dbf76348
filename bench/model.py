"""The cost model against measured runs: how far off its times are, and how good its choices."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from bench import markdown
from bench.programs import Job, run, run_oxcl

# The other collectives have one algorithm, or the same ones as all-reduce.
OPS = ("all-reduce", "broadcast", "reduce", "all-gather", "reduce-scatter", "gather", "scatter")
# With these, a call of any size is timed for some milliseconds.
BYTES_PER_BATCH = 4 << 20
MOST_CALLS = 50


@dataclass(frozen=True)
class Point:
    """One job at one size. The times are in microseconds, by algorithm."""

    job: Job
    size: int
    predicted: dict[str, float]
    measured: dict[str, float]
    chosen: str
    # Those that the default may be: a sum of floats must keep the fixed order.
    eligible: Sequence[str]

    def errors(self) -> list[float]:
        """Return the factor by which each prediction is too high or too low."""
        ratios = (self.predicted[name] / time for name, time in self.measured.items())
        return [max(ratio, 1 / ratio) for ratio in ratios]

    def loss(self) -> float:
        """Return the chosen algorithm's time over the best one's."""
        return self.measured[self.chosen] / min(self.measured[name] for name in self.eligible)


def predict(oxcl: Path, job: Job, size: int) -> tuple[dict[str, float], list[str]]:
    """Return the time that `oxcl simulate` gives each algorithm, and those that the default may be."""
    flags = ["-n", str(job.ranks), "--bytes", str(size), "--transport", job.transport]
    crowding = math.ceil(job.ranks / len(os.sched_getaffinity(0)))
    output = run([oxcl, "simulate", job.op, *flags, f"--crowded={crowding}"])
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")][1:]
    eligible = [row[0] for row in rows if row[-1] == "yes" or "reduce" not in job.op]
    return {row[0]: float(row[1]) for row in rows}, eligible


def measure(oxcl: Path, job: Job, size: int, rounds: int) -> Point:
    """Time every algorithm in turn, `rounds` times over."""
    predicted, eligible = predict(oxcl, job, size)
    calls = str(max(1, min(MOST_CALLS, BYTES_PER_BATCH // max(size, 1))))
    times = defaultdict(list)
    for _ in range(rounds):
        for name in predicted:
            flags = ["--pin", "--algorithm", name, "--batches", "5", "--calls", calls]
            times[name].append(run_oxcl(oxcl, job, [size], *flags)[0]["time_us"])
    chosen = run_oxcl(oxcl, job, [size], "--batches", "1", "--calls", "1")[0]["algorithm"]
    return Point(job, size, predicted, {name: median(each) for name, each in times.items()}, chosen, eligible)


def details(point: Point) -> list[str]:
    """Describe one point, fastest algorithm first."""
    names = sorted(point.measured, key=lambda name: point.measured[name])
    times = ", ".join(f"{name} {point.measured[name]:.1f} ({point.predicted[name]:.1f})" for name in names)
    job = point.job
    return [f"{job.op}, {job.ranks} on {job.transport}, {markdown.size(point.size)}", point.chosen, times]


def summary(label: str, points: Sequence[Point]) -> list[str]:
    """Sum up some points."""
    errors, losses = [error for point in points for error in point.errors()], [p.loss() for p in points]
    figures = (median(errors), max(errors), geometric_mean(losses), max(losses))
    return [label, *(f"{figure:.2f}x" for figure in figures)]


def compare(oxcl: Path, jobs: Sequence[Job], sizes: Sequence[int], rounds: int) -> str:
    """Measure every job at every size, and return the results."""
    groups: dict[str, list[Point]] = defaultdict(list)
    for job in jobs:
        print(f"{job.op}: {job.ranks} ranks on {job.transport}", file=sys.stderr)
        groups[f"{job.ranks} ranks on {job.transport}"] += [
            measure(oxcl, job, size, rounds) for size in sizes
        ]
    points = [point for group in groups.values() for point in group]
    rows = [summary(label, group) for label, group in [*groups.items(), ("All", points)]]
    header = ["", "Error, median", "Error, worst", "Chosen / best, geometric mean", "Chosen / best, worst"]
    each = markdown.table(["", "Chosen", "Microseconds, measured (predicted)"], list(map(details, points)))
    return f"{each}\n\n{markdown.table(header, rows)}"
