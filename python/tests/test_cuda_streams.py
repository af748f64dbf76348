"""Calls on CUDA tensors keep their streams' order, and are safe with the caching allocator."""

import time
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from ranks import FORK, plain_ranks, torch_ranks

pytestmark = [
    pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU"),
    pytest.mark.parametrize("device", ["cuda"]),
    # Ranks that share a GPU take different paths for small and large calls.
    pytest.mark.parametrize("count", [1000, 4 << 20]),
]


def stall():
    torch.cuda._sleep(100_000_000)


@torch_ranks(2)
def test_calls_follow_earlier_kernels_and_precede_later_ones(rank, device, count):
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        for how in ("blocking", "wait", "future"):
            with torch.cuda.stream(stream):
                tensor = torch.zeros(count, device=device)
                if rank == 0:
                    stall()
                tensor += rank + 1
                work = dist.all_reduce(tensor, async_op=how != "blocking")
                if how == "future":
                    result = work.get_future().then(lambda future: future.value()[0] * 2).wait()
                else:
                    assert work is None or work.wait()
                    result = tensor * 2
                assert (result == 6).all(), how


@torch_ranks(2)
def test_a_strided_receive_is_written_before_its_future_ends(rank, device, count):
    if rank == 1:
        time.sleep(0.5)
        return dist.send(torch.ones(count, device=device), 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        column = torch.zeros(count, 2, device=device)[:, 0]
        assert not column.any()
        future = dist.irecv(column, 1).get_future()
        with torch.cuda.stream(torch.cuda.default_stream()):  # Where the futures' thread writes back.
            torch.cuda._sleep(3_000_000_000)
        future.wait()
        assert column.all()


def test_neither_the_host_nor_the_current_stream_waits(device, count):
    computed = FORK.Event()

    @torch_ranks(2)
    def run(rank, device):
        tensor = torch.ones(count, device=device)
        dist.all_reduce(tensor)
        assert (tensor + 1).sum().item() == 3 * count
        if rank == 1:
            assert computed.wait(60)
        other = tensor.clone()
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            assert (other + 1).sum().item() == 3 * count and not work.is_completed()
        work.wait()
        computed.set()
        assert (tensor == 4).all()

    run(device=device)


@torch_ranks(2)
def test_freed_inputs_are_not_reused_while_a_call_needs_them(rank, device, count):
    out = torch.empty(count, device=device)
    dist.reduce_scatter_tensor(out, torch.full((2 * count,), 1.0, device=device))
    for step in range(3):
        if rank == 1:
            time.sleep(0.1)
        # The first call holds the group's stream up, so that the second reads its input late.
        dist.all_reduce(torch.ones(count, device=device), async_op=True)
        dist.reduce_scatter_tensor(out, torch.full((2 * count,), step + 1.0, device=device), async_op=True)
        litter = [torch.full((2 * count,), -1.0, device=device) for _ in range(4)]
        dist.barrier()
        assert (out == 2 * step + 2).all() and all((each == -1).all() for each in litter)
        del litter

    before = torch.cuda.memory_allocated()
    for _ in range(50):
        dist.all_reduce(torch.ones(count, device=device), async_op=True).wait()
        dist.barrier()
    assert torch.cuda.memory_allocated() - before <= 3 * (4 * count + 512)


@plain_ranks(2)
def test_cupy_calls_take_the_current_stream_or_the_one_given(comm, device, library, count):
    cupy = import_module(library)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        data = cupy.zeros(count, "f4")
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
        data += comm.rank + 1
        comm.all_reduce(data)
        data *= 2
    comm.all_reduce(data, stream=stream)
    with stream:
        assert (data == 12).all()
        comm.all_reduce(data[::2], stream=stream)
        assert (data[::2] == 24).all() and (data[1::2] == 12).all()
    with pytest.raises(ValueError, match="current stream"):
        comm.all_reduce(data[::2], stream=stream)
    comm.all_reduce(tensor := torch.ones(count, dtype=torch.bfloat16, device=device))
    assert (tensor == 2).all()
