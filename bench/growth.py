"""How an all-reduce's time and working memory grow with its size."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench import markdown
from bench.entrants import Options
from bench.programs import TIMEOUT_S, Job, run_oxcl
from bench.results import Contest
from bench.rounds import MIB, Entrant, Figure, hold
from bench.sections import Contests, Rendered, Section
from bench.targets import Verdict, outcome

SIZES = {2: [MIB, 80 * MIB, 320 * MIB, 1280 * MIB], 8: [MIB, 1024 * MIB]}
# Smaller buffers stay in the caches, and do not fill the rings.
LARGE = 64 * MIB
MOST_SPREAD = 1.25
MOST_GROWTH_MIB = 1


def one_job(oxcl: Path, ranks: int, size: int) -> tuple[float, float]:
    """Return the microseconds of a call, and the largest rank's peak resident MiB less its buffer."""
    loop = ["--pin", "--batches", "1", "--calls", str(min(max(256 * MIB // ranks // max(size, 1), 1), 20))]
    (row,) = run_oxcl(oxcl, Job("all-reduce", ranks, "shm"), [size], *loop, timeout=2 * TIMEOUT_S)
    return row["time_us"], (row["peak_resident_bytes"] - row["buffer_bytes"]) / MIB


def figures(oxcl: Path, ranks: int, size: int) -> list[Figure]:
    """Measure one size in fresh processes. What a lone rank needs for a small call is not working memory."""
    time, memory = one_job(oxcl, ranks, size)
    return [("time", size, time), ("memory", size, memory - one_job(oxcl, 1, MIB)[1])]


def measure(ranks: int, options: Options) -> Contest:
    """Only memory is wanted of 8 ranks, and it does not vary, so they run once."""
    sizes = options.sizes or SIZES[ranks]
    field = [Entrant(markdown.size(size), partial(figures, options.oxcl, ranks, size)) for size in sizes]
    return hold(f"growth, {ranks} ranks", field, options.rounds if ranks == 2 else 1)


def judge(sizes: Sequence[int], per_gib: Sequence[float], memory: Sequence[float]) -> list[Verdict]:
    """Compare the large sizes with one another."""
    large = [at for at, size in enumerate(sizes) if size >= LARGE]
    if len(large) < 2:
        return []
    work = f"All-reduce, {markdown.size(sizes[large[0]])} to {markdown.size(sizes[-1])}"
    spread = max(per_gib[large[0] :]) / min(per_gib[large[0] :])
    growth = max(memory[large[0] :]) - min(memory[large[0] :])
    linear, flat = f"Time per byte within {MOST_SPREAD}x", f"Working memory within {MOST_GROWTH_MIB} MiB"
    return [
        Verdict(work, linear, f"{spread:.2f}x", outcome(spread <= MOST_SPREAD)),
        Verdict(work, flat, f"{growth:.2f} MiB", outcome(growth <= MOST_GROWTH_MIB)),
    ]


def render(contests: Contests) -> Rendered:
    """Tabulate time and memory."""
    rendered = Rendered()
    for name, ranks in [("linear", 2), ("memory", 8)]:
        if not (sizes := (contest := contests.get(name, Contest())).sizes()):
            continue
        times, memory = ([contest.best([row], size) or 0 for size in sizes] for row in ("time", "memory"))
        rows = {"Working memory per rank, MiB": memory}
        if name == "linear":
            per_gib = [time / 1e3 / size * 1024 * MIB for time, size in zip(times, sizes, strict=True)]
            rows = {"Time, ms": [time / 1e3 for time in times], "Time per GiB, ms": per_gib, **rows}
            rendered.verdicts += judge(sizes, per_gib, memory)
        cells = [[label, *map(markdown.number, values)] for label, values in rows.items()]
        rendered.blocks.append(markdown.table([f"{ranks} ranks", *map(markdown.size, sizes)], cells))
    return rendered


SECTION = Section(
    "growth", "large-calls", {"linear": partial(measure, 2), "memory": partial(measure, 8)}, render
)
