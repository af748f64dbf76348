"""oxcl alone at many sizes, odd ones too, in search of cliffs."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import median

from bench import markdown, plots
from bench.entrants import Options, time_oxcl
from bench.programs import Job
from bench.results import Contest
from bench.rounds import KIB, SIZES, hold, timed
from bench.sections import Contests, Rendered, Section
from bench.targets import Verdict, outcome

OPS = ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast")
# Each power of two from 64 B to 16 MiB; an odd count just past it, where methods change; and one midway.
STEPS = [8, 20, 32, 44, *(size for n in range(6, 25) for size in (1 << n, (1 << n) + 12, (3 << n - 1) - 4))][
    :-1
]
CLIFF = 1.5


def repeats(_: Job, size: int) -> tuple[int, int]:
    """Keep batches long: in short ones the first call, on colder caches, would pass for a cliff."""
    return (5, 100) if size < 300 * KIB else (3, 8)


def measure(options: Options) -> Contest:
    """Time each collective on 2 ranks."""
    timers = {op: partial(time_oxcl, options.oxcl, Job(op, 2, "shm"), [], rule=repeats) for op in OPS}
    field = [timed(op.capitalize(), timer, options.sizes or STEPS) for op, timer in timers.items()]
    return hold("sweep", field, options.rounds)


def jumps(runs: Mapping[int, Sequence[float]]) -> dict[tuple[int, int], float]:
    """Return, for neighbouring sizes, the factor by which time grows faster than size, or else falls.

    Neighbours are compared within a round, since the machine's state changes between rounds.
    """
    found = {}
    for small, large in pairwise(sorted(runs)):
        growth = median(b / a for a, b in zip(runs[small], runs[large], strict=True))
        found[small, large] = max(growth * small / large, 1 / growth, 1)
    return found


def cliffs(title: str, contest: Contest) -> Rendered:
    """Tabulate each row's largest jump, and every one that counts as a cliff."""
    rows, steepest = [], []
    for name, runs in contest.figures.items():
        steps = jumps(runs)
        steepest.append(max(steps.values(), default=1))
        found = [
            f"{small:,} to {large:,} B: {markdown.number(median(runs[small]))} to "
            f"{markdown.number(median(runs[large]))} µs"
            for (small, large), jump in steps.items()
            if jump > CLIFF
        ]
        rows.append([name, f"{steepest[-1]:.2f}x", "; ".join(found) or "None"])
    if not rows:
        return Rendered()
    worst = max(steepest)
    verdict = Verdict(title, f"No jump over {CLIFF}x", f"{worst:.2f}x", outcome(worst <= CLIFF))
    return Rendered([markdown.table([title, "Largest jump", "Cliffs"], rows, "lrl")], [verdict])


def render(contests: Contests) -> Rendered:
    """Plot the speeds, and list the cliffs."""
    contest = contests["sweep"]
    rendered = cliffs("Sizes in between", contest)
    speeds = {
        name: {size: size / median(times) / 1e3 for size, times in runs.items() if size >= 1024}
        for name, runs in contest.figures.items()
    }
    title = "oxcl's speed by size, on 2 ranks"
    rendered.plot("sweep", title, plots.chart(title, "The larger buffer over the time, GB/s", speeds, SIZES))
    return rendered


SECTION = Section("sweep", "sizes-in-between", {"sweep": measure}, render)
