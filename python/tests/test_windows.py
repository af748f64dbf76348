import os
import signal
import threading

import numpy as np
import pytest
import torch

import oxcl
from ranks import plain_ranks


@plain_ranks(3)
def test_puts_gets_and_signals_go_round_a_ring(comm):
    right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    with comm.allocate_window(64 + 8 * comm.rank) as window:
        assert (window.nbytes(), window.nbytes(2), window.location) == (64 + 8 * comm.rank, 80, "cpu")
        window.put_signal(np.full(2, comm.rank + 1j, np.complex64), right, 3)
        window.wait(left)
        window.read(own := np.empty(8, np.complex64))
        assert own.tolist() == [0, 0, 0, left + 1j, left + 1j, 0, 0, 0]

        window.signal(left, slot=5, value=2**63 + comm.rank)
        window.wait_until(5, ">=", 2**63)
        assert (window.slot(5), window.pending_signals(left)) == (2**63 + right, 0)
        window.get(theirs := torch.empty(2), right, 6)
        assert theirs.tolist() == [comm.rank, 1]


@plain_ranks(2)
def test_a_window_over_an_array_is_served_while_its_rank_computes(comm):
    weights = np.zeros(100_000)
    with comm.create_window(weights) as window:
        if comm.rank == 1:
            window.put(np.arange(100_000.0), 0)
            window.flush(0)
            window.put_signal(np.zeros(0), 0, slot=0, value=1)
        else:
            while window.slot(0) != 1:
                sum(range(1000))
            assert (weights == np.arange(100_000)).all()


@plain_ranks(2)
def test_refusals_leave_the_window_usable(comm):
    window, data = comm.allocate_window(16, slots=2), np.ones(4, np.float32)
    refused = {
        "do not fit": lambda: window.put(data, 0, 1),
        "rank 2 is out of range": lambda: window.get(data, 2),
        "from 0 to": lambda: window.put(data, 0, -1),
        "slot 2 is out of range": lambda: window.signal(0, slot=2, value=1),
        "both a slot and a value": lambda: window.signal(0, slot=1),
        "is not ==": lambda: window.wait_until(0, "<", 1),
        "strided": lambda: comm.create_window(data[::2]),
        "read-only": lambda: window.read(b"1234"),
        "cpu, gpu": lambda: comm.allocate_window(8, location="disk"),
    }
    for message, call in refused.items():
        with pytest.raises(oxcl.InvalidArgumentError, match=message):
            call()
    window.write(data)
    window.free()
    with pytest.raises(oxcl.InvalidArgumentError, match="has been freed"):
        window.flush()


@plain_ranks(2, killed=[1])
def test_a_wait_names_a_dead_peer(comm):
    window = comm.allocate_window(8)
    if comm.rank == 1:
        window.wait(0)
        os.kill(os.getpid(), signal.SIGKILL)
    window.signal(1)
    with pytest.raises(oxcl.FaultError) as caught:
        window.wait(1)
    assert (caught.value.cause, caught.value.ranks) == ("dead", [1])


@plain_ranks(1)
def test_ctrl_c_interrupts_a_wait(comm):
    window = comm.allocate_window(8)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        window.wait_until(0, "==", 1)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@plain_ranks(2)
def test_calls_on_the_gpu_keep_their_place_in_the_stream(comm):
    peer, stream = 1 - comm.rank, torch.cuda.Stream()
    with comm.allocate_window(4096, location="gpu") as window, torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000 * comm.rank)
        window.put_signal(torch.full([1024], comm.rank + 1.0, device="cuda"), peer)
        window.wait(peer, stream=stream)
        window.read(own := torch.empty(1024, device="cuda"))
        assert window.location == "gpu"
        assert own.tolist() == [peer + 1] * 1024
