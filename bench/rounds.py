"""Entrants take turns, so that a noisy machine treats all alike. One that fails does not stop the rest."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bench.programs import BenchError, Job
from bench.results import Contest

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
MOST_FAILURES = 2

Figure = tuple[str, int, float]
Timer = Callable[[Sequence[int]], list[float]]


@dataclass(frozen=True)
class Entrant:
    """Something that gives figures, each with its row and size, once in each round."""

    name: str
    run: Callable[[], Iterable[Figure]]
    most_runs: int = sys.maxsize


def timed(name: str, timer: Timer, sizes: Sequence[int]) -> Entrant:
    """Enter one row of times."""
    return Entrant(name, lambda: [(name, *each) for each in zip(sizes, timer(sizes), strict=True)])


def repeats(job: Job, size: int) -> tuple[int, int]:
    """Return the batches that every entrant times at a size, and the calls in each."""
    if job.ranks == 2 and job.transport == "shm":
        steps = [(7, 200), (7, 20), (5, 2), (3, 1)]
    else:
        steps = [(5, 40), (5, 6), (3, 1), (1, 1)]
    return steps[sum(size > limit for limit in (64 * KIB, MIB, 16 * MIB))]


def plan(job: Job, sizes: Sequence[int]) -> list[str]:
    """Return the arguments for a program that is built on `loop.h`."""
    return [job.op, *(":".join(map(str, (size, *repeats(job, size)))) for size in sizes)]


def hold(title: str, entrants: Sequence[Entrant], rounds: int) -> Contest:
    """Run each entrant once in each round, in an order that rotates."""
    contest, failures = Contest(), Counter[str]()
    for turn in range(rounds if entrants else 0):
        print(f"{title}: round {turn + 1} of {rounds}", file=sys.stderr)
        first = turn % len(entrants)
        for entrant in [*entrants[first:], *entrants[:first]]:
            if failures[entrant.name] == MOST_FAILURES or turn >= entrant.most_runs:
                continue
            try:
                figures = list(entrant.run())
            except (BenchError, OSError, ValueError, KeyError) as error:
                failures[entrant.name] += 1
                print(f"{title}: {entrant.name} failed: {error}", file=sys.stderr)
                continue
            for figure in figures:
                contest.add(*figure)
    for name, count in failures.items():
        outcome = "twice, and was left out from then on" if count == MOST_FAILURES else "once"
        contest.failures.append(f"{name} failed {outcome}.")
    return contest
