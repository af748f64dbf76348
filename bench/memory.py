"""The memory that a rank needs beyond its own buffers."""

from collections.abc import Sequence
from pathlib import Path

from bench import report
from bench.programs import BenchError, Job, run_oxcl


def peak_beyond_buffers(oxcl: Path, job: Job, size: int) -> int:
    """Return the largest rank's peak resident bytes, shared mappings included, less its buffers."""
    (result,) = run_oxcl(oxcl, job, [size], "--batches", "1", "--calls", "3")
    if result["peak_resident_bytes"] is None:
        raise BenchError("oxcl reports resident memory on Linux only")
    return int(result["peak_resident_bytes"] - result["buffer_bytes"])


def measure(oxcl: Path, ranks: int, transport: str, sizes: Sequence[int]) -> str:
    """Measure an all-reduce of each size in fresh processes, and return the results."""
    peaks = [peak_beyond_buffers(oxcl, Job("all-reduce", ranks, transport), size) for size in sizes]
    alone = [peak_beyond_buffers(oxcl, Job("all-reduce", 1, transport), size) for size in sizes]
    rows = {
        f"Peak resident less buffers, {ranks} ranks": peaks,
        "The same for one rank alone": alone,
        "Working memory": [peak - base for peak, base in zip(peaks, alone, strict=True)],
    }
    table = report.table(
        ["", *map(report.size, sizes)],
        [[label, *(f"{count / (1 << 20):.1f}" for count in counts)] for label, counts in rows.items()],
    )
    return f"all-reduce on {transport}: MiB, for the rank that used most\n\n{table}"
