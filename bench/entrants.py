"""Who can be entered in a contest: oxcl, the MPIs and the bare loops."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from bench.peers import Mpi
from bench.programs import TIMEOUT_S, BenchError, Job, build_c, run, run_oxcl, times_of
from bench.results import FOLDER
from bench.rounds import Entrant, plan, repeats, timed
from bench.trials import DEFAULT, tuned

OXCL, BASELINE, FLOOR = "oxcl", "Baseline", "Bare loop"


@dataclass(frozen=True)
class Options:
    """What a report was asked to run."""

    oxcl: Path
    baseline: Path | None
    python: Path
    rounds: int
    sizes: Sequence[int] | None
    has_peers: bool
    has_floors: bool


def time_oxcl(oxcl: Path, job: Job, flags: Sequence[str], sizes: Sequence[int]) -> list[float]:
    """Run `oxcl bench` once for each group of sizes that has the same repeats."""
    times = []
    for (batches, calls), group in groupby(sizes, partial(repeats, job)):
        loop = ["--pin", "--batches", str(batches), "--calls", str(calls), *flags]
        times += [row["time_us"] for row in run_oxcl(oxcl, job, list(group), *loop, timeout=TIMEOUT_S)]
    return times


def ours(options: Options, job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter oxcl with its defaults, and the build that it is compared with, if any."""
    builds = {OXCL: options.oxcl, BASELINE: options.baseline}
    return [timed(name, partial(time_oxcl, path, job, []), sizes) for name, path in builds.items() if path]


def mpi(peer: Mpi, job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter an MPI with its best settings."""
    try:
        peer.install()
    except BenchError as error:
        print(f"{peer.name} is left out: {error}", file=sys.stderr)
        return []
    settings = {DEFAULT: {}, **peer.candidates(job)}
    timers = {name: partial(peer.time, job, each) for name, each in settings.items()}
    return tuned(peer.name, (peer.version, peer.environment(job), settings), job, timers, sizes)


def floor_ways(job: Job) -> tuple[str, list[str]]:
    """Return the program in `floors/` for a job, and its ways."""
    if job.transport == "tcp":
        return "tcp", ["60 KiB", "240 KiB", "960 KiB"]
    if job.ranks > 2:
        return "crowd", ["split", "pooled"]
    if job.op == "all-reduce":
        return "pair", ["copied", "streamed", "swapped"]
    if job.op == "broadcast":
        return "pair", ["copied", "streamed", "uncached", "read"]
    return "pair", ["copied", "streamed", "swapped", "uncached", "read"]


def time_floor(name: str, way: str, job: Job, sizes: Sequence[int]) -> list[float]:
    """Run one way of a bare loop."""
    program = build_c(["cc", "-O3", "-march=native"], f"floors/{name}.c", FOLDER / "programs" / name)
    return times_of(run([program, str(job.ranks), way, *plan(job, sizes)], timeout=TIMEOUT_S))


def floors(job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter every way of the bare loop."""
    name, ways = floor_ways(job)
    return [timed(f"{FLOOR}: {way}", partial(time_floor, name, way, job), sizes) for way in ways]
