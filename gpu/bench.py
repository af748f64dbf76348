#!/usr/bin/env python3
"""Times an in-place f32 sum on this machine's GPUs, and writes the runs behind docs/performance.md.

Processes are timed beside PyTorch's Gloo and NCCL, by the loop of `oxcl bench --calls 1`: refill the buffer,
meet, then time one call and a wait for its stream. A run's figure is the median, over its calls, of the
slowest rank's time. Two threads are timed beside one kernel that sums both buffers. The contestants take
turns. Needs PyTorch with CUDA, and the programs from `gpu/check.sh --pack`.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]
# Around the places where oxcl changes its path, or takes another step.
BETWEEN = [256, KIB + 4, 16 * KIB, 256 * KIB, 512 * KIB, 512 * KIB + 4, MIB + 4, 2 * MIB, 4 * MIB]
BETWEEN += [32 * MIB, 64 * MIB]
SWEEP = sorted(SIZES + BETWEEN)
CALLS = 9
# The longest that a run may take, in seconds.
PATIENCE = 180
# NCCL refuses ranks that share a GPU, unless it takes them to be on different hosts. It then uses sockets.
APART = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
PEERS = {
    "Gloo": ("gloo", {}),
    "NCCL": ("nccl", {}),
    # Ranks on one GPU take turns on it, so these help large calls, and at times hurt small ones.
    "NCCL: large buffers, 4 threads": (
        "nccl",
        {"NCCL_BUFFSIZE": str(64 * MIB), "NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "1"},
    ),
}

Run = dict[int, float]


def peer_rank(name: str, rank: int, arrivals: Any, store: str, orders: Connection) -> None:
    """One rank of a peer. For each order, it sends back the times of its calls at every size."""
    import torch
    import torch.distributed as dist

    (backend, settings), ranks, gpus = PEERS[name], len(arrivals), torch.cuda.device_count()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **settings})
    if ranks > gpus:
        os.environ.update(APART, NCCL_HOSTID=f"host{rank}")
    torch.set_num_threads(1)
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    stream = torch.cuda.current_stream()

    def call(data: torch.Tensor, values: torch.Tensor) -> float:
        data.copy_(values)
        stream.synchronize()
        # The peer's own barrier would let the ranks go at different times, and count against it.
        arrivals[rank] += 1
        while min(arrivals) < arrivals[rank]:
            os.sched_yield()
        start = time.perf_counter()
        dist.all_reduce(data)
        stream.synchronize()
        return (time.perf_counter() - start) * 1e6

    def times(size: int) -> list[float]:
        pattern = (torch.arange(size // 4) % 1021 + 1).float()
        values, data = pattern * (rank + 1), torch.empty(size // 4, device="cuda")
        call(data, values)
        if not torch.equal(data.cpu(), pattern * sum(range(ranks + 1))):
            sys.exit(f"{name} gave wrong results")
        return [call(data, values) for _ in range(CALLS if size <= MIB else 3)]

    times(SIZES[0])
    orders.send(None)
    while orders.recv():
        orders.send([times(size) for size in SIZES])
    dist.destroy_process_group()


class Peer:
    """A peer's ranks. They sleep between runs, since starting PyTorch takes longer than a run does."""

    def __init__(self, name: str, ranks: int, store: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.arrivals = name, context.RawArray("q", ranks)
        self.pipes, self.processes = [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = (name, rank, self.arrivals, str(store), theirs)
            self.pipes.append(ours)
            self.processes.append(context.Process(target=peer_rank, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    def answers(self) -> list[Any]:
        try:
            if all(pipe.poll(PATIENCE) for pipe in self.pipes):
                return [pipe.recv() for pipe in self.pipes]
        except EOFError:
            sys.exit(f"a rank of {self.name} has ended")
        sys.exit(f"{self.name} has not answered in {PATIENCE} s")

    def run(self) -> Run:
        for pipe in self.pipes:
            pipe.send(True)
        by_size = zip(SIZES, zip(*self.answers(), strict=True), strict=True)
        return {size: statistics.median(map(max, zip(*ranks, strict=True))) for size, ranks in by_size}

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.send(False)
        for process in self.processes:
            process.join(PATIENCE)


def rows(*command: object) -> list[dict[str, Any]]:
    """What a program of ours prints. It fails if any result is wrong."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True, timeout=PATIENCE)
    return [json.loads(line) for line in done.stdout.splitlines()]


class Results:
    """The runs of each contest, by contestant and size."""

    def __init__(self) -> None:
        self.contests: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(dict)

    def add(self, contest: str, name: str, run: Run, sizes: list[int] = SIZES) -> None:
        for size in sizes:
            self.contests[contest].setdefault(name, {}).setdefault(size, []).append(round(run[size], 2))

    def show(self) -> None:
        for contest, figures in self.contests.items():
            sizes = next(iter(figures.values()))
            print(f"\n{contest + ', bytes and us':24}", *(f"{size:9}" for size in sizes))
            for name, runs in figures.items():
                print(f"{name:24}", *(f"{statistics.median(times):9.1f}" for times in runs.values()))

    def write(self, path: Path) -> None:
        contests = {contest: {"figures": figures} for contest, figures in self.contests.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine(), "contests": contests}) + "\n")


def machine() -> str:
    import torch

    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.check_output(query, text=True).split()[0]
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)} with driver {driver}, "
        f"{len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__} and NCCL {nccl}."
    )


def time_processes(results: Results, programs: Path, ranks: int, runs: int) -> None:
    flags = f"-n {ranks} --device cuda --backend native --json --calls 1 --batches {CALLS}".split()
    command = [programs / "oxcl", "bench", "all-reduce", *flags, "--sizes", ",".join(map(str, SWEEP))]
    with tempfile.TemporaryDirectory() as folder:
        peers = [Peer(name, ranks, Path(folder, str(index))) for index, name in enumerate(PEERS)]
        for peer in peers:
            peer.answers()
        for _ in range(runs):
            ours = {row["bytes"]: row["time_us"] for row in rows(*command)}
            results.add(f"gpu-{ranks}", "oxcl", ours)
            results.add("gpu-sweep", f"{ranks} processes", ours, SWEEP)
            for peer in peers:
                results.add(f"gpu-{ranks}", peer.name, peer.run())
        for peer in peers:
            peer.close()


def time_threads(results: Results, programs: Path, runs: int) -> None:
    for _ in range(runs):
        both = rows(programs / "gpu_threads", *SWEEP)
        single, queued = both[::2], both[1::2]
        for contest, found in [("gpu-threads", single), ("gpu-queued", queued)]:
            for name, field in [("oxcl", "time_us"), ("One kernel", "floor_us")]:
                results.add(contest, name, {row["bytes"]: row[field] for row in found})
        results.add("gpu-sweep", "2 threads", {row["bytes"]: row["time_us"] for row in single}, SWEEP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that `gpu/check.sh --pack` has filled")
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 4], help="numbers of processes")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--json", type=Path, default=Path("target/bench/gpu.json"), help="where to write")
    options = parser.parse_args()
    results, programs = Results(), options.programs.resolve()
    time_threads(results, programs, options.runs)
    for ranks in options.ranks:
        time_processes(results, programs, ranks, options.runs)
    results.show()
    results.write(options.json)


if __name__ == "__main__":
    main()
