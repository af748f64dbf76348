"""The sparse all-reduce against what it replaces: expanding the blocks, then the dense call."""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import markdown
from bench.programs import Job, run_oxcl

DENSITIES = (0.001, 0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)
WAYS = ((), ("--expand",))


def measure(oxcl: Path, job: Job, size: int, flags: Sequence[str], rounds: int) -> list[str]:
    """Time both ways in alternation, and return the cells of a row."""
    flags = [*flags, "--pin", "--batches", "3"]
    runs = [[run_oxcl(oxcl, job, [size], *flags, *way)[0] for way in WAYS] for _ in range(rounds)]
    sparse, dense = (median(pair[way]["time_us"] for pair in runs) / 1e3 for way in range(2))
    share = runs[0][0]["bytes_sent"] / max(runs[0][1]["bytes_sent"], 1)
    return [f"{sparse:,.2f}", f"{dense:,.2f}", f"{sparse / dense:.2f}", f"{share:.2%}"]


def compare(oxcl: Path, job: Job, size: int, length: int, densities: Sequence[float], rounds: int) -> str:
    """Measure each density, and return the results."""
    rows = []
    for density in densities:
        print(f"density {density}", file=sys.stderr)
        flags = ["--density", str(density), "--block-length", str(length)]
        rows.append([f"{density:.1%}", *measure(oxcl, job, size, flags, rounds)])
    header = ["Blocks on each rank", "Sparse, ms", "Expanded, ms", "Time, ratio", "Bytes sent, ratio"]
    title = f"{markdown.size(size)} of f32 in blocks of {length}, {job.ranks} ranks on {job.transport}"
    return f"{title}: median of {rounds} runs\n\n{markdown.table(header, rows)}"
