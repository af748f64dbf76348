"""oxcl against the MPIs, in alternating runs so that a noisy machine treats all alike."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from bench import report
from bench.peers import PEERS, Mpi
from bench.programs import BenchError, Job, run_oxcl

OPS = (
    "all-reduce",
    "broadcast",
    "reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "gather",
    "scatter",
    "barrier",
    "send-recv",
)
DEFAULT = "default"


@dataclass
class Entrant:
    """One library under one set of settings, and its times at the sizes that it is entered for."""

    library: str
    settings: str
    time: Callable[[Sequence[int]], list[float]]
    sizes: Sequence[int]
    times: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    def run(self) -> None:
        """Add one time at each size."""
        for size, time in zip(self.sizes, self.time(self.sizes), strict=True):
            self.times[size].append(time)


def fastest(entrants: Sequence[Entrant], size: int) -> Entrant:
    """Return the entrant with the lowest median at a size."""
    return min((each for each in entrants if size in each.sizes), key=lambda each: median(each.times[size]))


def shortlist(peer: Mpi, job: Job, sizes: Sequence[int], trials: int) -> list[Entrant]:
    """Enter a peer's defaults at every size, and each other setting where it won the trials.

    The defaults always stay, so that a lucky trial cannot leave the peer worse off than no tuning.
    """
    peer.install()
    candidates = {DEFAULT: {}, **peer.candidates(job)}
    tried = [
        Entrant(peer.name, name, partial(peer.time, job, settings), sizes)
        for name, settings in candidates.items()
    ]
    for trial in range(trials):
        print(f"{job.op}: trying {peer.name}'s settings, {trial + 1} of {trials}", file=sys.stderr)
        for entrant in list(tried):
            try:
                entrant.run()
            except BenchError as error:
                print(f"leaving out {peer.name} ({entrant.settings}): {error}", file=sys.stderr)
                tried.remove(entrant)
    entered = []
    for entrant in tried:
        won = [size for size in sizes if entrant.settings == DEFAULT or fastest(tried, size) is entrant]
        if won:
            entered.append(Entrant(entrant.library, entrant.settings, entrant.time, won))
    return entered


def compare(oxcl: Path, job: Job, sizes: Sequence[int], trials: int, rounds: int) -> str:
    """Time one collective, and return the results."""
    if job.op == "barrier":
        sizes = [0]

    def time_oxcl(sizes: Sequence[int]) -> list[float]:
        return [line["time_us"] for line in run_oxcl(oxcl, job, sizes, "--pin")]

    ours = Entrant("oxcl", DEFAULT, time_oxcl, sizes)
    theirs = [entrant for peer in PEERS for entrant in shortlist(peer, job, sizes, trials)]
    if not theirs:
        raise BenchError(f"no MPI could run {job.op}")
    everyone = [ours, *theirs]
    for turn in range(rounds):
        print(f"{job.op}: round {turn + 1} of {rounds}", file=sys.stderr)
        first = turn % len(everyone)
        for entrant in everyone[first:] + everyone[:first]:
            entrant.run()
    title = f"{job.op}, f32, {job.ranks} ranks on {job.transport}: microseconds, median of {rounds} runs"
    return f"{title}\n\n{summary(ours, theirs)}"


def summary(ours: Entrant, theirs: Sequence[Entrant]) -> str:
    """Tabulate each library at its best, and how many times faster oxcl is than the better MPI."""

    def best(entrants: Sequence[Entrant]) -> list[float]:
        return [median(fastest(entrants, size).times[size]) for size in ours.sizes]

    def cells(times: Sequence[float]) -> list[str]:
        return [f"{time:,.2f}" if time < 100 else f"{time:,.0f}" for time in times]

    rows = [["oxcl", *cells(best([ours])), ""]]
    notes = []
    for peer in PEERS:
        entrants = [entrant for entrant in theirs if entrant.library == peer.name]
        if not entrants:
            notes.append(f"- {peer.name} failed or timed out, and is left out.")
            continue
        rows.append([f"{peer.name} {peer.version}", *cells(best(entrants)), ""])
        chosen = (f"{report.size(size)}, {fastest(entrants, size).settings}" for size in ours.sizes)
        notes.append(f"- {peer.name}'s best settings: {'; '.join(chosen)}.")
    ratios = [peer / own for peer, own in zip(best(theirs), best([ours]), strict=True)]
    rows.append(["Better MPI / oxcl", *(f"{ratio:#.3g}x" for ratio in [*ratios, geometric_mean(ratios)])])
    header = ["", *map(report.size, ours.sizes), "Geometric mean"]
    return "\n".join([report.table(header, rows), "", *notes])
