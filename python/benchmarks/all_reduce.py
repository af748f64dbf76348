"""One rank of the job that times `dist.all_reduce` of float32 for `python3 -m bench report pytorch`.

PyTorch starts slowly, so the job lasts for all the rounds. Every rank reads the same requests, each a line
of JSON, from its standard input. Rank 0 answers with a line of the microseconds of a call at each size.
"""

import contextlib
import functools
import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

CORES = sorted(os.sched_getaffinity(0))
OWN_CORE = CORES[int(os.environ["RANK"]) % len(CORES)]


class Idle(dist.ProcessGroup):
    """Does nothing, which leaves the time that `dist.all_reduce` spends in PyTorch."""

    def allreduce(self, *_: Any) -> Any:
        return None


def schedule(is_pinned: bool, is_batch: bool) -> None:
    """Place every thread of this process."""
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, [OWN_CORE] if is_pinned else CORES)
            os.sched_setscheduler(thread, os.SCHED_BATCH if is_batch else os.SCHED_OTHER, os.sched_param(0))


@functools.cache
def tensor_of(size: int) -> torch.Tensor:
    return torch.empty(max(size // 4, 1))


def median_us(group: Any, size: int, batches: int, calls: int) -> float:
    """The median over batches, each on fresh data and after oxcl's barrier, of the slowest rank's time."""
    rank, ranks, tensor = dist.get_rank(), dist.get_world_size(), tensor_of(size)
    dist.all_reduce(tensor.fill_(rank + 1), group=group)
    if not isinstance(group, Idle) and set(map(float, tensor.aminmax())) != {ranks * (ranks + 1) / 2}:
        sys.exit(f"{group.name()} gave a wrong sum of {size} bytes")
    times, turns = [], range(calls)
    for _ in range(batches):
        tensor.fill_(rank + 1)
        dist.barrier()
        start = time.perf_counter()
        for _ in turns:
            dist.all_reduce(tensor, group=group)
        times.append((time.perf_counter() - start) / calls)
    dist.all_reduce(slowest := torch.tensor(times), dist.ReduceOp.MAX)
    return float(slowest.median()) * 1e6


def main() -> None:
    schedule(is_pinned=True, is_batch=False)
    dist.init_process_group("oxcl")
    idle = Idle(0, 1)  # type: ignore[call-arg]
    groups = {"oxcl": dist.group.WORLD, "gloo": dist.new_group(backend="gloo"), "idle": idle}
    for request in map(json.loads, sys.stdin):
        schedule(request["is_pinned"], request["is_batch"])
        times = [median_us(groups[request["backend"]], *step) for step in request["steps"]]
        if dist.get_rank() == 0:
            print(json.dumps(times), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
