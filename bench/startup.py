"""How a job's start-up time, memory and descriptors grow with its ranks."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean

from bench import markdown, plots
from bench.entrants import Options
from bench.programs import TIMEOUT_S, BenchError, run
from bench.results import Contest
from bench.rounds import Entrant, Figure, hold
from bench.sections import Contests, Rendered, Section

RANKS = (2, 4, 8, 16, 32, 64, 128, 256)
TRANSPORTS = {"shm": "Shared memory", "tcp": "TCP"}
ALONE = "Processes alone"
TIME, MEMORY, DESCRIPTORS = "start-up, ms", "memory per rank, MiB", "descriptors of a rank"
RUNS_OF_LARGE_JOBS = 3
LIMITED = ["prlimit", "--nofile=1024"]


def ranks_of(launcher: int) -> list[int]:
    """Return a launcher's children, but for the one that guards them."""
    lists = Path(f"/proc/{launcher}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [pid for pid in children if b"--launched" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def signal_all(pids: Sequence[int], number: int) -> None:
    """Signal those that are still there."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def own_mib(pid: int) -> float:
    """Return a process's private memory and its share of shared memory, without mapped files."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", rollup, re.MULTILINE))) / 1024


def observe(oxcl: Path, ranks: int, transport: str) -> list[Figure]:
    """Time a job up to its first result, then stop its ranks and look at them."""
    # Each rank would work out every rank's data to check an all-reduce. The benchmark makes three of its own.
    loop = ["broadcast", "--sizes", ",".join(["4K"] * 10_000), "--batches", "1", "--calls", "1", "--json"]
    command = [*LIMITED, str(oxcl), "bench", *loop, "-n", str(ranks), "--transport", transport]
    start, pids = time.perf_counter(), list[int]()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as launcher:
        assert launcher.stdout
        try:
            if not select.select([launcher.stdout], [], [], TIMEOUT_S)[0] or not launcher.stdout.read(1):
                raise BenchError(f"a job of {ranks} ranks gave no result")
            taken = time.perf_counter() - start
            pids = ranks_of(launcher.pid)
            signal_all(pids, signal.SIGSTOP)
            if len(pids) != ranks:
                raise BenchError(f"found {len(pids)} of {ranks} ranks")
            memory = mean(map(own_mib, pids))
            descriptors = max(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
        finally:
            signal_all(pids, signal.SIGKILL)
            launcher.stdout.close()
            launcher.terminate()
    found = {TIME: taken * 1e3, MEMORY: memory, DESCRIPTORS: descriptors}
    return [(f"{TRANSPORTS[transport]}, {what}", ranks, figure) for what, figure in found.items()]


def alone(oxcl: Path, ranks: int) -> list[Figure]:
    """Time a job whose ranks exit at once."""
    start = time.perf_counter()
    run([*LIMITED, oxcl, "run", "-n", str(ranks), "--", oxcl, "--version"], timeout=TIMEOUT_S)
    return [(f"{ALONE}, {TIME}", ranks, (time.perf_counter() - start) * 1e3)]


def measure(options: Options) -> Contest:
    """Start jobs of each size."""
    field = []
    for ranks in RANKS:
        runs = options.rounds if ranks < 128 else RUNS_OF_LARGE_JOBS
        for transport in TRANSPORTS:
            field.append(
                Entrant(
                    f"{ranks} ranks on {transport}", partial(observe, options.oxcl, ranks, transport), runs
                )
            )
        field.append(Entrant(f"{ranks} idle ranks", partial(alone, options.oxcl, ranks), runs))
    return hold("start-up", field, options.rounds)


def render(contests: Contests) -> Rendered:
    """Tabulate all three, and plot the time."""
    contest, rows, times = contests["start-up"], [], {}
    for what in (TIME, MEMORY, DESCRIPTORS):
        for kind in [*TRANSPORTS.values(), ALONE]:
            if (row := f"{kind}, {what}") not in contest.figures:
                continue
            values = {ranks: contest.best([row], ranks) for ranks in contest.sizes()}
            cells = (
                f"{it:.0f}" if it and what == DESCRIPTORS else markdown.number(it) for it in values.values()
            )
            rows.append([row, *cells])
            if what == TIME:
                times[kind] = {ranks: value for ranks, value in values.items() if value}
    rendered = Rendered([markdown.table(["Ranks", *map(str, contest.sizes())], rows)])
    title = "Start-up time by ranks"
    rendered.plot(
        "start-up", title, plots.chart(title, "From the launch to the first result, ms", times, RANKS, str)
    )
    return rendered


SECTION = Section("start-up", "start-up", {"start-up": measure}, render)
