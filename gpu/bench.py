#!/usr/bin/env python3
"""Times oxcl beside PyTorch's Gloo on CUDA buffers: an in-place f32 sum, with all ranks on this host.

Both time a barrier's end to that of one call and a wait for its stream. A run's figure is the median, over
its calls, of the slowest rank's time. They take turns, and the table has the median of their runs.
Needs PyTorch with CUDA.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

SIZES = {
    "8 B": 8,
    "4 KiB": 4 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "128 MiB": 128 << 20,
}
CALLS = 15


def gloo_rank() -> None:
    """One rank of Gloo's run. It prints what `oxcl bench --json` would."""
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    rank, ranks, stream = (
        dist.get_rank(),
        dist.get_world_size(),
        torch.cuda.current_stream(),
    )
    for size in SIZES.values():
        data = torch.full((size // 4,), rank + 1.0, device="cuda")
        dist.all_reduce(data)
        wrong = int((data != ranks * (ranks + 1) / 2).sum())
        times = torch.zeros(CALLS, dtype=torch.float64)
        for call in range(CALLS):
            data.uniform_()
            stream.synchronize()
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(data)
            stream.synchronize()
            times[call] = time.perf_counter() - start
        dist.all_reduce(times, dist.ReduceOp.MAX)
        slowest = times.median()
        if rank == 0:
            print(
                json.dumps({"bytes": size, "time_us": float(slowest) * 1e6, "wrong": wrong}),
                flush=True,
            )
    dist.destroy_process_group()


def measure(command: list[str]) -> list[float]:
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **os.environ}
    done = subprocess.run(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    )
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if [(row["bytes"], row["wrong"]) for row in rows] != [(size, 0) for size in SIZES.values()]:
        sys.exit(f"wrong results from {' '.join(command)}:\n{done.stdout}")
    return [row["time_us"] for row in rows]


def compare(oxcl: str, ranks: int, runs: int) -> None:
    sizes = ",".join(str(size) for size in SIZES.values())
    ours = [
        "bench",
        "all-reduce",
        "-n",
        str(ranks),
        "--device",
        "cuda",
        "--backend",
        "native",
        "--json",
    ]
    commands = {
        "oxcl": [
            oxcl,
            *ours,
            "--sizes",
            sizes,
            "--calls",
            "1",
            "--batches",
            str(CALLS),
        ],
        "Gloo": [
            oxcl,
            "run",
            "-n",
            str(ranks),
            "--",
            sys.executable,
            __file__,
            "--gloo-rank",
        ],
    }
    turns = [{name: measure(command) for name, command in commands.items()} for _ in range(runs)]
    times = {
        name: [statistics.median(column) for column in zip(*(turn[name] for turn in turns), strict=True)]
        for name in commands
    }
    ratios = [theirs / ours for ours, theirs in zip(times["oxcl"], times["Gloo"], strict=True)]
    print(f"| {ranks} processes | {' | '.join(SIZES)} |\n|---{'|---:' * len(SIZES)}|")
    for name, row in times.items():
        print(f"| {name}, us | {' | '.join(f'{time_us:,.0f}' for time_us in row)} |")
    print(f"| Gloo / oxcl | {' | '.join(f'{ratio:.1f}' for ratio in ratios)} |")
    print(
        f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}x, from {runs} runs each.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oxcl", default="target/release/oxcl", help="the oxcl command")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--gloo-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.gloo_rank:
        return gloo_rank()
    for ranks in options.ranks:
        compare(options.oxcl, ranks, options.runs)


if __name__ == "__main__":
    main()
