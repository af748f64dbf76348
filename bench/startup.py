"""How long a job takes to start and finish a first all-reduce."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import report
from bench.programs import run

DESCRIPTORS = 1024


def seconds(command: Sequence[str | Path]) -> float:
    """Time a command from outside, under the limit on descriptors."""
    start = time.perf_counter()
    run(["prlimit", f"--nofile={DESCRIPTORS}", *command], timeout=300)
    return time.perf_counter() - start


def measure(oxcl: Path, rank_counts: Sequence[int], transport: str, rounds: int) -> str:
    """Time whole jobs, launcher and exit included, beside jobs whose ranks do nothing."""
    call = ["all-reduce", "--sizes", "4K", "--batches", "1", "--calls", "1", "--transport", transport]
    rows = []
    for ranks in map(str, rank_counts):
        jobs = [seconds([oxcl, "bench", *call, "-n", ranks]) for _ in range(rounds)]
        idle = [seconds([oxcl, "run", "-n", ranks, "--", oxcl, "--version"]) for _ in range(rounds)]
        rows.append([ranks, *(f"{each * 1e3:,.0f}" for each in (median(jobs), max(jobs), median(idle)))])
    title = f"Start, all-reduces and exit on {transport}, {DESCRIPTORS} descriptors: ms, {rounds} runs"
    return f"{title}\n\n{report.table(['Ranks', 'Median', 'Slowest', 'Processes alone'], rows)}"
