"""The installed package, in fresh interpreters."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

import oxcl
from oxcl import _native
from ranks import free_port, oxcl_run, python


def test_one_word_is_enough_under_torchrun(tmp_path):
    (script := tmp_path / "job.py").write_text(
        """
import sys, torch, torch.distributed as dist
assert "oxcl._native" not in sys.modules
dist.init_process_group("oxcl")
dist.all_reduce(tensor := torch.tensor([dist.get_rank() + 1]))
print(f"sum {tensor.item()}")
dist.destroy_process_group()
"""
    )
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert python(*torchrun, "--nproc-per-node=2", script).stdout.count("sum 3") == 2


def test_importing_the_backend_before_torch_works_and_leaves_gloo_alone():
    code = """
        import oxcl.torch, torch.distributed as dist
        for backend in ("oxcl", "cpu:gloo"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            print(dist.group.WORLD.name())
            dist.destroy_process_group()
        """
    for autoload in "01":
        assert python(code=code, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}).stdout == "oxcl\ngloo\n"


def test_a_broken_extension_does_not_break_importing_torch():
    python(code="import sys; sys.modules['oxcl._native'] = None; import torch")


def test_neither_torch_nor_numpy_is_needed():
    assert all("extra ==" in requirement for requirement in metadata.requires("oxcl"))
    linked = subprocess.run(["ldd", _native.__file__], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in linked
    assert not re.search("lib(torch|c10|python)", linked)
    code = """
        import sys; sys.modules["torch"] = sys.modules["numpy"] = None
        import oxcl
        oxcl.Communicator().all_reduce(data := bytearray([20, 1]))
        print(list(data))
        """
    assert oxcl_run(2, code).stdout.count("[40, 2]") == 2


def test_the_command():
    command = Path(sys.executable).with_name("oxcl")
    assert python(command, "--version").stdout.split() == ["oxcl", oxcl.__version__]
    report = json.loads(python(command, "bench", "all-reduce", "-n", 2, "--sizes", 8, "--json").stdout)
    assert (report["ranks"], report["wrong"]) == (2, 0)


EXITS = {
    "plain": """
        import atexit, oxcl, threading, time
        atexit.register(lambda: print(f"still open {comm.barrier()}"))
        comm = oxcl.Communicator()
        for _ in range(20):
            comm.start.all_reduce(bytearray(1 << 24))
        blocked, unheard = comm.subgroup([0, 1]), comm.subgroup([0, 1])
        unheard.start.recv(bytearray(1))
        threading.Thread(target=blocked.recv, args=(bytearray(1),), daemon=True).start()
        time.sleep(0.05)
        """,
    "torch": """
        import torch, torch.distributed as dist
        dist.init_process_group("oxcl")
        for _ in range(20):
            dist.all_reduce(torch.ones(1 << 22), async_op=True).get_future().then(lambda done: done.value())
        dist.irecv(torch.ones(1), 1 - dist.get_rank()).get_future()
        """,
}


@pytest.mark.parametrize("api", EXITS)
def test_leaving_with_calls_in_flight_is_clean(api):
    done = oxcl_run(2, EXITS[api])
    assert not re.search("panic|Fatal|terminate|atexit", done.stderr), done.stderr
    assert re.search("RuntimeWarning: oxcl: .*left with calls unfinished", done.stderr), done.stderr
    assert api != "plain" or done.stdout.count("still open None") == 2


def test_pytorchs_own_suite():
    """The least counts are what Gloo passes in PyTorch 2.11, and all the all-to-all tests that it skips."""
    parts = {("collectives", 4): 84, ("all-to-all", 4): 12, ("ddp", 2): 6}
    runner = Path(__file__).with_name("torch_suite.py")
    with ThreadPoolExecutor() as pool:  # The suite mostly sleeps.
        runs = pool.map(lambda part: python(runner, part[0], "oxcl", part[1]), parts)
    for run, least in zip(runs, parts.values(), strict=True):
        outcomes = json.loads(run.stdout.splitlines()[-1])
        failures = [f"{name}: {text}" for name, text in outcomes.items() if text not in ("passed", "skipped")]
        assert not failures, "\n".join(failures)
        assert list(outcomes.values()).count("passed") >= least
