"""Runs a test's body as the ranks of a job. They are forked, since importing torch takes seconds."""

import faulthandler
import functools
import inspect
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import oxcl

DEADLINE = 180
LOOPBACK = {"OXCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
FORK = multiprocessing.get_context("fork")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fork_ranks(count, body, killed=()):
    """Calls `body(rank)` in `count` processes. Only those in `killed` may end by a signal."""
    failures = FORK.SimpleQueue()
    # No rank leaves while another may still need it.
    finished = FORK.Barrier(count - len(killed))

    def main(rank):
        os.environ.update(LOOPBACK)
        faulthandler.dump_traceback_later(DEADLINE - 5, file=sys.__stderr__)
        torch.set_num_threads(1)
        try:
            alive = body(rank)
            finished.wait()
            del alive
        except BaseException:
            failures.put(f"rank {rank}: {traceback.format_exc()[-6000:]}")

    processes = [FORK.Process(target=main, args=(rank,)) for rank in range(count)]
    for process in processes:
        process.start()
    end = time.monotonic() + DEADLINE
    try:
        while failures.empty() and (running := [each.sentinel for each in processes if each.is_alive()]):
            assert time.monotonic() < end, "the ranks hang"
            assert not any(each.exitcode for rank, each in enumerate(processes) if rank not in killed)
            wait(running, timeout=0.1)
        assert failures.empty(), failures.get()
        assert [rank for rank, each in enumerate(processes) if each.exitcode] == list(killed)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _as_test(launch, own):
    """A decorator for a test whose first `own` parameters come from `launch`, and the rest from pytest."""

    def decorate(body):
        @functools.wraps(body)
        def test(**fixtures):
            launch(functools.partial(body, **fixtures), fixtures)

        test.__signature__ = inspect.Signature(list(inspect.signature(body).parameters.values())[own:])
        return test

    return decorate


def torch_ranks(count=None, killed=()):
    """Runs `test(rank, ...)` in an initialised default group. Without `count`, the test has a `size`."""

    def launch(body, fixtures):
        size = count or fixtures["size"]
        with tempfile.TemporaryDirectory() as folder:

            def main(rank):
                if fixtures.get("device") == "cuda":
                    torch.cuda.set_device(rank % torch.cuda.device_count())
                timeout = timedelta(seconds=DEADLINE // 2)
                dist.init_process_group("oxcl", f"file://{folder}/store", timeout, size, rank)
                body(rank)

            fork_ranks(size, main, killed)

    return _as_test(launch, 1)


def plain_ranks(count, killed=()):
    """Runs `test(comm, ...)` with an `oxcl.Communicator`."""

    def launch(body, _):
        address = f"127.0.0.1:{free_port()}"

        def main(rank):
            comm = oxcl.Communicator(rank, count, address=address, timeout=DEADLINE // 2)
            return comm, body(comm)

        fork_ranks(count, main, killed)

    return _as_test(launch, 1)


def python(*args, code=None, env=None):
    """Runs a fresh interpreter, which must succeed."""
    command = [sys.executable, *map(str, args), *(["-c", textwrap.dedent(code)] if code else [])]
    env = os.environ | LOOPBACK | (env or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=2 * DEADLINE)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def oxcl_run(count, code):
    return python("-m", "oxcl", "run", "-n", count, "--", sys.executable, code=code)


def until(condition):
    end = time.monotonic() + DEADLINE // 2
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.005)
