"""Who can be entered in a contest: oxcl, the MPIs, Gloo and the bare loops."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from bench.peers import Mpi
from bench.programs import TIMEOUT_S, Job, build_c, run, run_oxcl, times_of
from bench.results import FOLDER
from bench.rounds import KIB, MIB, Entrant, plan, repeats, timed
from bench.trials import DEFAULT, tuned

OXCL, BASELINE, FLOOR, GLOO = "oxcl", "Baseline", "Bare loop", "Gloo"
# Targets count Gloo at its best, but most of its users never change how it is scheduled.
PLAIN_GLOO = "Gloo, untuned"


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


def time_oxcl(
    oxcl: Path,
    job: Job,
    flags: Sequence[str],
    sizes: Sequence[int],
    rule: Callable[[Job, int], tuple[int, int]] = repeats,
) -> list[float]:
    """Run `oxcl bench` once for each group of sizes that has the same repeats."""
    times = []
    for (batches, calls), group in groupby(sizes, partial(rule, job)):
        loop = ["--pin", "--batches", str(batches), "--calls", str(calls), *flags]
        times += [row["time_us"] for row in run_oxcl(oxcl, job, list(group), *loop, timeout=TIMEOUT_S)]
    return times


def ours(options: Options, job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter oxcl with its defaults, and the build that it is compared with, if any."""
    builds = {OXCL: options.oxcl, BASELINE: options.baseline}
    return [timed(name, partial(time_oxcl, path, job, []), sizes) for name, path in builds.items() if path]


def mpi(peer: Mpi, job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter an MPI with its best settings."""
    peer.install()
    settings = {DEFAULT: {}, **peer.candidates(job)}
    timers = {name: partial(peer.time, job, each) for name, each in settings.items()}
    return tuned(peer.name, (peer.version, peer.environment(job), settings), job, timers, sizes)


def time_gloo(way: str, job: Job, sizes: Sequence[int]) -> list[float]:
    """Run the system's Gloo."""
    compiler = ["c++", "-O3", "-march=native", "-pthread"]
    program = build_c(compiler, "time_gloo.cc", FOLDER / "programs" / "gloo", "-lgloo")
    # Gloo fits its sockets' buffers to the largest message so far, and stalls while they are small.
    steps = plan(job, sizes)
    steps.insert(1, f"{128 * KIB + 4}:1:1")
    with tempfile.TemporaryDirectory() as store:
        output = run([program, str(job.ranks), way, *steps], {"STORE_FOLDER": store}, TIMEOUT_S)
    return times_of(output)[1:]


def gloo(job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter Gloo with its best settings, and its polling mode at the sizes where that cannot deadlock."""
    timers = {way: partial(time_gloo, way, job) for way in (DEFAULT, "batch scheduling", "unpinned")}
    small = [size for size in sizes if size <= 64 * KIB]
    polling = [timed(f"{GLOO}: polling", partial(time_gloo, "polling", job), small)] if small else []
    return [
        *tuned(GLOO, list(timers), job, timers, sizes),
        *polling,
        timed(PLAIN_GLOO, timers[DEFAULT], sizes),
    ]


def floor_ways(job: Job) -> tuple[str, dict[str, range]]:
    """Return the program in `floors/` for a job, and its ways with the sizes that each is entered at.

    A way stays out where it does just what another does, or the luckier of the two would count.
    """

    def above(size: int) -> range:
        return range(size + 1, sys.maxsize)

    if job.transport == "tcp":
        return "tcp", {"60 KiB": above(-1), "240 KiB": above(60 * KIB), "960 KiB": above(240 * KIB)}
    if job.ranks > 2:
        return "crowd", {"split": above(-1), "pooled": above(-1)}
    ways = {"copied": range(32 * MIB), "streamed": above(127)}
    if job.op != "broadcast":
        ways["swapped"] = above(64 * KIB)
    if job.op != "all-reduce":
        ways |= {"uncached": above(64 * KIB), "read": above(4 * KIB)}
    return "pair", ways


def time_floor(name: str, way: str, job: Job, sizes: Sequence[int]) -> list[float]:
    """Run one way of a bare loop."""
    program = build_c(["cc", "-O3", "-march=native"], f"floors/{name}.c", FOLDER / "programs" / name)
    return times_of(run([program, str(job.ranks), way, *plan(job, sizes)], timeout=TIMEOUT_S))


def floors(job: Job, sizes: Sequence[int]) -> list[Entrant]:
    """Enter every way of the bare loop."""
    name, ways = floor_ways(job)
    entered = {way: [size for size in sizes if size in span] for way, span in ways.items()}
    return [
        timed(f"{FLOOR}: {way}", partial(time_floor, name, way, job), at) for way, at in entered.items() if at
    ]
