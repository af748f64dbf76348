"""Failures, and the ways in which a backend written in Python can lose them or crash."""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import oxcl
from ranks import fork_ranks, torch_ranks, until

MISMATCHES = {
    "count": (lambda odd: dist.all_reduce(torch.ones(8 if odd else 4)), "rank 2.*8 x f32"),
    "type": (lambda odd: dist.all_reduce(torch.ones(4, dtype=torch.int32 if odd else None)), "rank 2.*i32"),
    "op": (
        lambda odd: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "rank 2.*max",
    ),
    "kind": (lambda odd: dist.barrier() if odd else dist.all_reduce(torch.ones(4)), "rank 2.*barrier"),
}


@pytest.mark.parametrize("case", MISMATCHES)
@torch_ranks(3)
def test_a_mismatch_names_the_rank_and_the_step(rank, case):
    oxcl.training.set_job("gpt")
    oxcl.training.set_step(7)
    mismatch, text = MISMATCHES[case]
    with pytest.raises(dist.DistBackendError, match=f'{text}.*job "gpt", step 7') as caught:
        mismatch(rank == 2)
    assert caught.value.__cause__.cause == "mismatch"
    with pytest.raises(dist.DistBackendError, match="different call"):
        dist.barrier()


@torch_ranks(3, killed=[2])
def test_a_dead_rank_is_named(rank, device):
    dist.all_reduce(tensor := torch.ones(1 << 20, device=device))
    tensor.cpu()
    dist.barrier()
    if rank == 2:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 2 is dead"):
        dist.all_reduce(tensor)
        dist.barrier()
    with warnings.catch_warnings(action="error"):
        dist.destroy_process_group()


@torch_ranks(2)
def test_the_timeout_names_the_late_rank(rank):
    group = dist.group.WORLD
    if rank == 1:
        return dist.new_group(timeout=timedelta(seconds=60)).get_group_store().get("timed out")
    other = dist.new_group(timeout=timedelta(seconds=60))
    work = dist.irecv(torch.ones(1), 1, other)
    with pytest.raises(dist.DistBackendError, match="not finished within"):
        work.wait(timedelta(milliseconds=10))
    group.set_timeout(timedelta(seconds=0.3))
    with pytest.raises(dist.DistBackendError, match="rank 1 is alive but late"):
        dist.all_reduce(torch.ones(1))
    other.get_group_store().set("timed out", "")


@torch_ranks(2)
def test_a_failure_reaches_ddp_as_an_exception(rank):
    """An exception set on a future would be taken for the gradients, and crash the process."""
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    with pytest.raises(RuntimeError, match="different call"):
        if rank == 0:
            loss.backward()
        else:
            time.sleep(0.3)
            dist.barrier()


@torch_ranks(2)
def test_every_way_of_waiting_reports_a_failure(rank):
    work = dist.all_reduce(torch.ones(4 + rank), async_op=True)
    future = work.get_future()
    until(work.is_completed)
    for wait in (work.wait, lambda: work.wait(timedelta(seconds=60)), work.result):
        with pytest.raises(dist.DistBackendError, match="different call"):
            wait()
    assert not work.is_success() and "different call" in str(work.exception())
    with pytest.raises(RuntimeError, match="different call"):
        future.wait()


@pytest.mark.parametrize(
    "backend", ["cpu:oxcl,cuda:nccl", "cpu:gloo,cuda:oxcl", "cpu:oxcl", "cpu:oxcl,cuda:oxcl"]
)
def test_a_mixed_backend_string_works_or_is_refused(backend):
    def main(_):
        def init():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

        if "nccl" in backend or "gloo" in backend:
            with pytest.raises(ValueError, match="cannot share a group with another backend"):
                init()
        else:
            init()
            assert dist.group.WORLD.name() == "oxcl"
            assert len(dist.group.WORLD._device_types) == backend.count(":")

    fork_ranks(1, main)


@torch_ranks(2)
def test_no_other_backend_gets_a_call_that_bypasses_the_group(rank):
    group, tensor = dist.group.WORLD, torch.ones(1)
    with pytest.raises(RuntimeError, match=r"[bB]ackend"):
        dist.ProcessGroup._get_backend(group, torch.device("cpu"))
    try:
        dist.ProcessGroup.reduce(group, [tensor]).wait()
    except RuntimeError as error:
        assert "backend" in str(error)
    else:  # Newer releases of PyTorch hand this call to us.
        assert group.communicator.recent_calls()[-1].kind == "reduce"


@torch_ranks(2)
def test_calls_progress_while_python_holds_the_gil(rank):
    sys.setswitchinterval(1000)
    work = dist.all_reduce(tensor := torch.ones(1 << 20), async_op=True)
    end = time.monotonic() + 60
    while not work.is_completed():
        assert time.monotonic() < end
    assert (tensor == 2).all()
    assert "oxcl-futures" not in [thread.name for thread in threading.enumerate()]


@torch_ranks(2)
def test_ddp_outliving_its_group_gets_a_clear_error(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    model.process_group = None
    dist.destroy_process_group()
    gc.collect()
    with pytest.raises(RuntimeError, match="has been closed"):
        loss.backward()


@torch_ranks(2)
def test_strided_tensors_with_autograd_finish_on_another_thread(rank):
    weight = torch.nn.Parameter(torch.ones(3, 2).t())
    with torch.inference_mode():
        inferred = torch.ones(3, 2).t()
    for tensor in (weight, inferred):
        version = weight._version
        time.sleep(0.05 * rank)
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert (tensor == 2).all() and weight._version == version


@torch_ranks(2)
def test_a_callback_may_wait_for_another_call(rank):
    def again(future):
        time.sleep(0.05 * rank)
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    time.sleep(0.05 * rank)
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait()[0].item() == 4


@pytest.mark.parametrize("polls", [False, True])
@torch_ranks(2)
def test_a_callback_may_wait_for_a_later_future(rank, polls):
    def add(done):
        if polls:
            until(second.done)
        return done.value()[0] + second.wait()[0]

    if rank == 1:
        dist.group.WORLD.get_group_store().get("chained")
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    both = first.then(add)
    dist.group.WORLD.get_group_store().set("chained", "")
    assert both.wait().item() == 4


@torch_ranks(2)
def test_a_callback_whose_collective_races_with_the_program_fails(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    store = dist.group.WORLD.get_group_store()
    if rank == 1:
        store.get("overtaken")
    with pytest.raises(RuntimeError, match="may differ in order"):
        chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        later = dist.all_reduce(torch.ones(1), async_op=True)
        store.set("overtaken", "")
        chained.wait()
        later.wait()
        dist.barrier()


@torch_ranks(2)
def test_the_callbacks_of_two_groups_do_not_wait_for_each_other(rank):
    groups, store = [dist.new_group(), dist.new_group()], dist.group.WORLD.get_group_store()
    ours, theirs = groups[rank], groups[1 - rank]

    def chain(group):
        first = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        return first.then(lambda done: dist.all_reduce(done.value()[0], group=group) or done.value()[0])

    waiting = chain(ours)
    store.set(f"{rank}", "")
    store.get(f"{1 - rank}")
    assert [chain(theirs).wait().item(), waiting.wait().item()] == [4, 4]


@torch_ranks(2)
def test_pytorchs_own_way_to_change_the_timeout_works(rank):
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.barrier()


@torch_ranks(1)
def test_a_tensor_without_memory_is_refused(rank):
    with torch._subclasses.FakeTensorMode(), pytest.raises(dist.DistBackendError, match="no memory"):
        dist.all_reduce(torch.ones(8)[4:])


@torch_ranks(2)
def test_ctrl_c_interrupts_a_blocked_call(rank):
    store = dist.group.WORLD.get_group_store()
    if rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1))
        store.set("interrupted", "")
    else:
        store.get("interrupted")
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted: interrupted"):
        for _ in range(2):
            dist.all_reduce(torch.ones(1))


@torch_ranks(2)
def test_destroying_a_group_ends_a_receive_that_nobody_answers(rank):
    work = dist.irecv(torch.ones(1), 1 - rank)
    with pytest.warns(RuntimeWarning, match="left with calls unfinished"):
        dist.destroy_process_group()
    with pytest.raises(dist.DistBackendError, match="left with calls unfinished"):
        work.wait()


@torch_ranks(2)
def test_an_abort_is_news_only_to_the_other_ranks(rank):
    group, store = dist.new_group(), dist.group.WORLD.get_group_store()
    if rank == 0:
        store.get("started")
        with warnings.catch_warnings(action="error"):
            group.abort()
        with pytest.raises(dist.DistBackendError, match="has been closed"):
            dist.barrier(group)
    else:
        work = dist.all_reduce(torch.ones(3, 2).t(), group=group, async_op=True)
        store.set("started", "")
        until(work.is_completed)
        with pytest.warns(RuntimeWarning, match="rank 0 aborted: its process group was aborted"):
            dist.destroy_process_group(group)


@torch_ranks(2)
def test_a_finished_receive_does_not_cut_the_last_calls_short(rank):
    if rank == 0:
        receive = dist.irecv(torch.ones(1), 1)
        until(receive.is_completed)
    else:
        dist.send(torch.ones(1), 0)
        time.sleep(3)  # Longer than a close waits for an unfinished receive.
    work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    dist.destroy_process_group()
    assert work.wait() and tensor.item() == 2
