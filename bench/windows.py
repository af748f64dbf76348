"""Put with signal, as a ping-pong on two ranks, against Open MPI's one-sided calls and `memcpy`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import markdown
from bench.peers import OPEN_MPI
from bench.programs import Job, run_oxcl

FORMS = ("near-flag", "far-flag", "post-start", "fence")
ENTRANTS = ("oxcl", *FORMS, "memcpy")


def time(oxcl: Path, entrant: str, size: int) -> float:
    """Return the microseconds of one turn, or of one copy."""
    calls = str(min(max((128 << 20) // max(size, 1), 2), 10_000))
    job = Job("put", 1 if entrant == "memcpy" else 2, "shm")
    if entrant == "oxcl":
        return float(run_oxcl(oxcl, job, [size], "--pin", "--calls", calls)[0]["time_us"])
    return OPEN_MPI.launch("time_window", [entrant, calls, str(size)], job, {"OMPI_MCA_osc": "sm"})[0]


def measure(oxcl: Path, size: int, rounds: int) -> list[str]:
    """Time every entrant in an order that rotates, and return the cells of a row."""
    runs: dict[str, list[float]] = {entrant: [] for entrant in ENTRANTS}
    for turn in range(rounds):
        print(f"{markdown.size(size)}, round {turn + 1} of {rounds}", file=sys.stderr)
        first = turn % len(ENTRANTS)
        for entrant in ENTRANTS[first:] + ENTRANTS[:first]:
            runs[entrant].append(time(oxcl, entrant, size))
    times = {entrant: median(each) for entrant, each in runs.items()}
    best, ours = min(FORMS, key=times.__getitem__), times["oxcl"]
    figures = [f"{times[entrant]:,.3f}" for entrant in ("oxcl", best, "memcpy")]
    return [markdown.size(size), *figures, best, f"{times[best] / ours:.2f}", f"{times['memcpy'] / ours:.0%}"]


def compare(oxcl: Path, sizes: Sequence[int], rounds: int) -> str:
    """Measure each size, and return the results."""
    OPEN_MPI.install()
    times = ["oxcl, µs", "Open MPI, µs", "memcpy, µs"]
    header = ["Size", *times, "Open MPI's best form", "Open MPI / oxcl", "Share of memcpy's speed"]
    rows = [measure(oxcl, size, rounds) for size in sizes]
    title = f"Put with signal, half a round trip, 2 ranks: median of {rounds} runs"
    return f"{title}\n\n{markdown.table(header, rows)}"
