"""Times `dist.all_reduce` of float32 on oxcl and on Gloo in one run, and fails if a target is missed.

usage: torchrun --nproc-per-node 2 --master-addr 127.0.0.1 python/benchmarks/all_reduce.py
"""

import functools
import statistics
import sys
import time
import timeit
from typing import Any

import torch
import torch.distributed as dist

SIZES = [8 << (3 * step) for step in range(9)]  # 8 B to 128 MiB
LEAST_MEAN_SPEEDUP = 10
MOST_SMALL_CALL_US = 15


def median_us(group: Any, size: int) -> float:
    """The median of single calls, each after a barrier and on fresh data, on the slowest rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor, times = torch.empty(size // 4), []
    repeats = 300 if size <= 1 << 20 else 30 if size <= 16 << 20 else 9
    for _ in range(2 + repeats):
        tensor.fill_(rank + 1)
        dist.barrier(group)
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        times.append(time.perf_counter() - start)
    if not (tensor == ranks * (ranks + 1) // 2).all():
        sys.exit(f"{group.name()} gave a wrong sum of {size} bytes")
    dist.all_reduce(slowest := torch.tensor(statistics.median(times[2:])), dist.ReduceOp.MAX)
    return float(slowest) * 1e6


class Idle(dist.ProcessGroup):
    """Does nothing, which leaves the time that `dist.all_reduce` spends in PyTorch."""

    def allreduce(self, *_: Any) -> Any:
        return None


def small_call_us(*groups: Any) -> list[float]:
    """For each group, the mean of 8-byte calls made back to back: the median of rounds taken in turn."""
    tensor = torch.zeros(2)
    # Without the barrier, a round would include the wait for a rank that is still in the idle group's round.
    calls = [functools.partial(dist.all_reduce, tensor, group=group) for group in groups]
    timers = [timeit.Timer(call, setup=dist.barrier) for call in calls]
    rounds = [[timer.timeit(1000) * 1e3 for timer in timers] for _ in range(101)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> int:
    dist.init_process_group("oxcl")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    rows = [(size, median_us(groups[0], size), median_us(groups[1], size)) for size in SIZES]
    speedups = [gloo / ours for _, ours, gloo in rows]
    mean = statistics.geometric_mean(speedups)
    small, floor = small_call_us(groups[0], Idle(0, 1))  # type: ignore[call-arg]
    if dist.get_rank() == 0:
        print(f"{'bytes':>10} {'oxcl us':>10} {'Gloo us':>10} {'speed-up':>9}")
        for (size, ours, gloo), speedup in zip(rows, speedups, strict=True):
            print(f"{size:>10} {ours:>10.1f} {gloo:>10.1f} {speedup:>9.1f}")
        print(f"geometric mean {mean:.1f}x (target {LEAST_MEAN_SPEEDUP}x), least {min(speedups):.1f}x")
        print(f"small call {small:.1f} us (target {MOST_SMALL_CALL_US} us), {floor:.1f} us of it in PyTorch")
    dist.destroy_process_group()
    return int(mean < LEAST_MEAN_SPEEDUP or min(speedups) <= 1 or small > MOST_SMALL_CALL_US)


if __name__ == "__main__":
    sys.exit(main())
