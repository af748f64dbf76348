"""`oxcl.Communicator` on NumPy arrays, buffers and DLPack, against NumPy."""

import array
import gc
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from importlib import import_module

import numpy as np
import pytest
import torch

import oxcl
from ranks import FORK, fork_ranks, free_port, plain_ranks, until

SIZE = 3
RANKS = range(SIZE)


def of(rank, count=6, dtype=np.float32):
    return np.random.default_rng(rank).integers(1, 6, count).astype(dtype)


@pytest.mark.parametrize("started", [False, True])
@plain_ranks(SIZE)
def test_every_collective(comm, library, started):
    xp = import_module(library)
    rank, everyone, counts = comm.rank, np.stack([of(r) for r in RANKS]), [1, 0, 5]
    assert (comm.world_size, comm.local_rank) == (SIZE, rank)

    def check(name, data, out, expected, *args, **kwargs):
        """`out` is a length, "in place", or None."""
        data = None if data is None else xp.array(data)
        result = data if out == "in place" else None if out is None else xp.zeros(out, np.float32)
        arrays = (data,) if out == "in place" else (data, result)
        pending = getattr(comm.start if started else comm, name)(*arrays, *args, **kwargs)
        assert (pending.wait() if started else pending) is None
        assert result is None or result.tolist() == np.ravel(expected).tolist(), name

    own, total, root = of(rank), everyone.sum(0), rank == 1
    check("all_reduce", own, "in place", total)
    check("all_reduce", own, "in place", everyone.max(0), "max", algorithm="ring", timeout=60)
    check("reduce", own, "in place", total if root else own, 1)
    check("broadcast", own, "in place", of(1), 1)
    check("all_gather", own, 18, everyone)
    check("reduce_scatter", own, 2, total.reshape(SIZE, 2)[rank])
    check("all_to_all", own, 6, everyone.reshape(SIZE, SIZE, 2)[:, rank])
    check("gather", own, 18 if root else None, everyone, 1)
    check("scatter", own if root else None, 2, of(1).reshape(SIZE, 2)[rank], 1)

    def part(whole):
        return np.split(whole, np.cumsum(counts))[rank]

    check("all_gather", part(total), 6, total, counts=counts)
    check("reduce_scatter", own, counts[rank], part(total), counts=counts)
    check("gather", part(total), 6 if root else None, total, 1, counts=counts)
    check("scatter", own if root else None, counts[rank], part(of(1)), 1, counts=counts)
    uneven = {"send_counts": counts, "recv_counts": [counts[rank]] * SIZE}
    check("all_to_all", own, SIZE * counts[rank], [part(row) for row in everyone], **uneven)

    matrix = xp.array(np.stack([own, own], axis=1))
    comm.all_reduce(matrix[:, 0])
    comm.all_reduce(matrix[:, 1], out=(out := xp.zeros(6, np.float32)))
    assert matrix.T.tolist() == [total.tolist(), own.tolist()] and out.tolist() == total.tolist()
    comm.all_gather(xp.array(own), parts := [xp.zeros(6, np.float32) for _ in RANKS])
    assert [each.tolist() for each in parts] == everyone.tolist()

    sending = comm.start.send(xp.array(of(rank, 10_000)), (rank + 1) % SIZE, tag=3)
    assert comm.recv(got := xp.zeros(10_000, np.float32), tag=3) == (rank - 1) % SIZE
    assert sending.wait() is None and got.tolist() == of((rank - 1) % SIZE, 10_000).tolist()
    comm.barrier()


@plain_ranks(SIZE)
def test_sparse_all_reduce(comm):
    comm.sparse_all_reduce(np.array([1.0, 10.0]), np.array([comm.rank]), 2, out := np.ones(6))
    assert out.tolist() == [1, 11, 11, 10, 0, 0]


class OnlyDLPack:
    """A producer from before DLPack had versions."""

    def __init__(self, data):
        self.__dlpack_device__ = data.__dlpack_device__
        self.__dlpack__ = lambda: data.__dlpack__()


@plain_ranks(2)
def test_kinds_of_array(comm):
    for dtype in ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "?"]:
        for wrap in (np.asarray, OnlyDLPack):
            comm.all_reduce(wrap(data := of(comm.rank, dtype=dtype)))
            assert data.tobytes() == (of(0, dtype=dtype) + of(1, dtype=dtype)).tobytes(), dtype
    for dtype in ["i2", ">f4", "M8[s]", "S5", [("O", "i2"), ("b", "f8")]]:
        comm.broadcast(data := of(comm.rank, dtype=np.int64).astype(dtype), 1)
        assert data.tobytes() == of(1, dtype=np.int64).astype(dtype).tobytes(), dtype

    comm.all_reduce(numbers := array.array("d", [1.5, comm.rank]))
    comm.all_reduce(scalar := np.array(2.0))
    comm.all_reduce(tensor := torch.full((2, 3), 3.0, dtype=torch.bfloat16).t())
    comm.all_gather(b"ab" if comm.rank else b"cd", text := bytearray(4))
    assert (numbers.tolist(), scalar, tensor.unique().item(), text) == ([3, 1], 4, 6, b"cdab")

    ordered = np.arange(6.0).reshape(2, 3)
    comm.all_reduce(mixed := np.array(ordered, order="CF"[comm.rank]))
    assert (mixed == 2 * ordered).all()


@plain_ranks(2)
def test_refusals_leave_the_communicator_usable(comm):
    data = np.ones(4)
    refusals = {
        "read-only": lambda: comm.all_reduce(b"abcd"),
        "Python objects": lambda: comm.broadcast(np.array([None]), 0),
        "can be moved, but not reduced": lambda: comm.all_reduce(data.astype(">f8")),
        "not defined for complex128": lambda: comm.all_reduce(data.astype(complex), "max"),
        'unknown op "mean"': lambda: comm.all_reduce(data, "mean"),
        "unknown algorithm": lambda: comm.all_reduce(data, algorithm="fast"),
        "timeout of -1": lambda: comm.barrier(timeout=-1),
        "strided, and cannot be copied": lambda: comm.all_reduce(memoryview(data)[::2]),
        "one array, not a list": lambda: comm.all_reduce([data, np.ones(4)]),
        "rank -1 is out of range": lambda: comm.broadcast(data, -1),
        "needs 8": lambda: comm.start.all_gather(data, np.ones(7)),
        "do not make up": lambda: comm.all_gather(data, np.ones(7), counts=[4, 4]),
        "on both sides": lambda: comm.all_to_all(data, np.ones(4), send_counts=[2, 2]),
        "the root needs": lambda: comm.gather(data, None, comm.rank),
        "give both": lambda: oxcl.Communicator(rank=0),
        "no_such_hint": lambda: oxcl.Communicator(hints={"no_such_hint": 1}),
    }
    for text, refused in refusals.items():
        with pytest.raises(oxcl.InvalidArgumentError, match=text):
            refused()
    with pytest.raises(TypeError, match="neither DLPack nor"):
        comm.all_reduce("text")
    comm.all_reduce(data)
    assert data.tolist() == [2] * 4
    comm.close()
    with pytest.raises(oxcl.InvalidArgumentError, match="has been closed"):
        comm.barrier()


@plain_ranks(2)
def test_a_started_call_keeps_its_array_until_it_has_finished(comm):
    side, data = comm.subgroup([0, 1]), np.ones(100_000)
    if comm.rank == 1:
        side.barrier()
        comm.all_reduce(data)
        assert (data == 2).all()
        return comm.barrier()
    pending, alive = comm.start.all_reduce(data), weakref.ref(data)
    with pytest.raises(TimeoutError):
        pending.wait(0.01)
    assert not pending.done()
    del data, pending
    gc.collect()
    assert oxcl.Communicator().barrier() is None and alive() is not None
    side.barrier()
    comm.barrier()
    alone = oxcl.Communicator()
    until(lambda: alone.barrier() or alive() is None)
    return side


@plain_ranks(SIZE)
def test_subgroups_records_and_the_training_context(comm):
    oxcl.training.set_job("gpt")
    oxcl.training.set_step(12)
    oxcl.training.set_field("epoch", 3)
    training = oxcl.training.Training("gpt", 12, {"epoch": "3"})
    assert oxcl.training.current() == training
    pair = comm.split(None if comm.rank == 1 else 0, key=-comm.rank)
    if comm.rank != 1:
        pair.all_gather(np.array([comm.rank]), order := np.zeros(2, int))
        assert order.tolist() == [2, 0] and pair.bytes_sent() == 8
        oxcl.training.clear()
        (record,) = pair.recent_calls()
        assert (record.seq, record.kind, record.training) == (0, "all-gather", training)
        assert time.time() - 60 < record.enqueued <= record.started <= record.ended
    comm.barrier()
    assert (pair is None) == (comm.rank == 1)


@plain_ranks(2)
def test_an_error_has_fields_and_survives_pickling(comm):
    oxcl.training.set_step(5)
    with pytest.raises(oxcl.FaultError) as caught:
        comm.all_reduce(np.ones(4 + comm.rank))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.cause, error.ranks, error.context) == ("mismatch", [0, 1], "step 5")
    assert error.call.startswith("all-reduce #0") and "5 x f64" in str(error)


@plain_ranks(SIZE, killed=[1])
def test_survivors_shrink_and_go_on(comm):
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(oxcl.FaultError) as caught:
        comm.barrier()
    assert (caught.value.cause, caught.value.ranks) == ("dead", [1])
    survivors = comm.shrink()
    survivors.all_gather(np.array([comm.rank]), members := np.zeros(2, int))
    assert members.tolist() == survivors.former_ranks == [0, 2] and comm.former_ranks is None
    survivors.barrier()
    return survivors, survivors.shrink([survivors.rank])


def test_hints_and_ways_to_meet():
    handover = FORK.SimpleQueue()

    def main(rank):
        oxcl.hints.set("algorithm", "ring")
        assert oxcl.hints.get("algorithm") == "ring"
        if rank == 0:
            handover.put(unique_id := oxcl.unique_id(loopback=True))
        else:
            unique_id = handover.get()
        with oxcl.Communicator(rank, 2, unique_id=unique_id, hints={"any_order": True}) as comm:
            comm.all_reduce(np.ones(4))
            assert "ring" in comm.recent_calls()[0].description
        oxcl.hints.reset("algorithm")
        assert oxcl.hints.get("algorithm") is None
        assert oxcl.Communicator().world_size == 1
        if rank == 0:
            with pytest.raises(oxcl.StartupError) as caught:
                oxcl.Communicator(0, 2, address=f"127.0.0.1:{free_port()}", timeout=0.2)
            assert caught.value.ranks == [1]

    fork_ranks(2, main)


def interrupt_soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    return pytest.raises(KeyboardInterrupt)


@plain_ranks(2)
def test_ctrl_c_ends_every_kind_of_wait(comm):
    waits = [
        lambda group: group.all_reduce(np.ones(1)),
        lambda group: group.all_reduce(np.ones(1 << 20)),
        lambda group: group.start.barrier().wait(),
        lambda group: group.start.barrier().wait(1000),
        lambda group: group.recv(np.ones(1), 1),
        lambda group: group.split(0),
        lambda group: (group.start.barrier(), group.close()),
        lambda _: oxcl.Communicator(0, 2, address=f"127.0.0.1:{free_port()}"),
        lambda _: oxcl.Communicator(0, 2, store=torch.distributed.HashStore(), loopback=True),
    ]
    groups = [comm.subgroup([0, 1]) for _ in waits]
    for wait, group in zip(waits, groups, strict=True):
        if comm.rank == 0:
            with interrupt_soon():
                wait(group)
    comm.barrier()


@plain_ranks(2)
def test_a_signal_handler_that_returns_lets_the_call_go_on(comm):
    side = comm.subgroup([0, 1])
    if comm.rank == 0:
        handled = []

        def handler(*_):
            with pytest.raises(RuntimeError, match="signal handler cannot"):
                comm.barrier()
            handled.append(threading.Thread(target=side.barrier))
            handled[0].start()

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    else:
        side.barrier()
    comm.all_reduce(data := np.ones(1))
    assert data[0] == 2
    return side


def test_a_short_call_keeps_the_gil():
    def main(_):
        comm, data, turns = oxcl.Communicator(), np.ones(4), [0]

        def count():
            while not time.sleep(0.0001):
                turns[0] += 1

        threading.Thread(target=count, daemon=True).start()
        comm.all_reduce(data)
        sys.setswitchinterval(1000)
        time.sleep(0.01)
        before = turns[0]
        for _ in range(5000):
            comm.all_reduce(data)
        assert turns[0] == before > 0

    fork_ranks(1, main)


def test_threads_can_be_ranks():
    """Each waits for the other, so a call has to let go of the GIL before it sleeps."""

    def main(_):
        unique_id, sums = oxcl.unique_id(loopback=True), []

        def rank(number):
            with oxcl.Communicator(number, 2, unique_id=unique_id) as comm:
                for step in range(200):
                    comm.all_reduce(data := np.array([step]))
                    sums.append(data[0])

        (other := threading.Thread(target=rank, args=(1,))).start()
        rank(0)
        other.join()
        assert sorted(sums) == sorted([*range(0, 400, 2)] * 2)

    fork_ranks(1, main)


@plain_ranks(2)
def test_a_forked_child_is_refused_and_harms_nothing(comm):
    def child():
        with pytest.raises(oxcl.InvalidArgumentError, match="before a fork"):
            comm.barrier()

    (process := FORK.Process(target=child)).start()
    process.join()
    comm.barrier()
    assert process.exitcode == 0
