"""`dist.all_reduce` on oxcl and on Gloo, in one PyTorch job that lasts for all the rounds."""

import contextlib
import json
import os
import select
import socket
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench.entrants import GLOO, OXCL, PLAIN_GLOO, Options
from bench.programs import ROOT, TIMEOUT_S, BenchError, Job
from bench.results import Contest
from bench.rounds import KIB, MIB, SIZES, hold, timed
from bench.trials import DEFAULT, tuned

SCRIPT = ROOT / "python" / "benchmarks" / "all_reduce.py"
# The first answer includes importing PyTorch.
PATIENCE_S = 2 * TIMEOUT_S
IDLE = "PyTorch alone"
BACK_TO_BACK = ", back to back"
# Whether the threads are pinned, and whether they run under SCHED_BATCH, where waking one preempts no other.
GLOO_SETTINGS = {
    DEFAULT: (True, False),
    "batch scheduling": (True, True),
    "unpinned": (False, False),
    "unpinned, batch scheduling": (False, True),
}


class Ranks:
    """The job. It starts with the first request, and again after a failure."""

    def __init__(self, python: Path, count: int) -> None:
        self.python, self.count = python, count
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Start every rank."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(self.count)}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        for rank in range(self.count):
            env = {**os.environ, **shared, "RANK": str(rank)}
            pipe, output = subprocess.PIPE, subprocess.DEVNULL if rank else subprocess.PIPE
            self.processes.append(subprocess.Popen([self.python, SCRIPT], 0, None, pipe, output, env=env))

    def close(self) -> None:
        """End every rank."""
        for process in self.processes:
            with process:
                process.kill()
        self.processes = []

    def answer(self) -> list[float]:
        """Wait for rank 0's next list, past anything else that it prints."""
        output, deadline = self.processes[0].stdout, time.monotonic() + PATIENCE_S
        assert output
        while time.monotonic() < deadline:
            if any(process.poll() is not None for process in self.processes):
                raise BenchError(f"a rank exited: does {self.python} have torch and oxcl?")
            if select.select([output], [], [], 1)[0]:
                with contextlib.suppress(ValueError):
                    return [float(time) for time in json.loads(output.readline())]
        raise BenchError(f"the job gave no answer in {PATIENCE_S} s")

    def time(self, backend: str, setting: str, calls: int, sizes: Sequence[int]) -> list[float]:
        """Return the microseconds of a call at each size, from batches of `calls`."""
        batches = [(31, 11, 3, 1)[sum(size > most for most in (64 * KIB, MIB, 16 * MIB))] for size in sizes]
        is_pinned, is_batch = GLOO_SETTINGS[setting]
        steps = [(size, count, calls) for size, count in zip(sizes, batches, strict=True)]
        request = {"backend": backend, "is_pinned": is_pinned, "is_batch": is_batch, "steps": steps}
        try:
            if not self.processes:
                self.start()
            for process in self.processes:
                assert process.stdin
                process.stdin.write(json.dumps(request).encode() + b"\n")
            return self.answer()
        except BaseException:
            self.close()
            raise


def race(count: int, options: Options) -> Contest:
    """Hold the contest on so many ranks."""
    sizes = options.sizes or SIZES
    with contextlib.closing(Ranks(options.python, count)) as ranks:
        field = [timed(OXCL, partial(ranks.time, "oxcl", DEFAULT, 1), sizes)]
        if options.has_peers:
            timers = {setting: partial(ranks.time, "gloo", setting, 1) for setting in GLOO_SETTINGS}
            identity = (SCRIPT.name, GLOO_SETTINGS)
            field += tuned(GLOO, identity, Job("all-reduce", count, "tcp"), timers, sizes)
            field.append(timed(PLAIN_GLOO, timers[DEFAULT], sizes))
        field.append(timed(IDLE, partial(ranks.time, "idle", DEFAULT, 1), sizes))
        if count == 2:
            for name, backend in [(OXCL, "oxcl"), (IDLE, "idle")]:
                field.append(timed(name + BACK_TO_BACK, partial(ranks.time, backend, DEFAULT, 200), [8]))
        return hold(f"PyTorch, {count} ranks", field, options.rounds)
