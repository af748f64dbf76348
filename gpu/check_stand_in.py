#!/usr/bin/env python3
"""Runs plain PyTorch programs with backend="nccl" on the stand-in, as two ranks. One GPU is enough.

It needs torch and the `oxcl` command. The programs that it starts know nothing of oxcl.
It takes over a minute, because PyTorch waits that long after an error before it ends the process.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

NAMED_WITHIN = 2.0

START = """
import os, sys, time
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
"""

# Each rank takes half of every batch. A plain copy of the model takes all of it, and must end the same.
TRAIN = """
import copy
from torch import nn

torch.manual_seed(0)
alone = nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1))
alone.to(device)
together = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), device_ids=[device])
optimizers = {model: torch.optim.SGD(model.parameters(), lr=0.01) for model in (alone, together)}
truth, losses = torch.randn(64, 1, device=device) / 8, []
for step in range(60):
    batch = torch.randn(256, 64, device=device)
    for model, inputs in (alone, batch), (together, batch.chunk(2)[rank]):
        loss = nn.functional.mse_loss(model(inputs), inputs @ truth)
        optimizers[model].zero_grad()
        loss.backward()
        optimizers[model].step()
    dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
    losses.append(loss.item())
torch.testing.assert_close(list(together.parameters()), list(alone.parameters()), rtol=1e-3, atol=1e-5)
assert losses[-1] < losses[0] / 10, losses

ours, theirs = torch.full((1 << 20,), rank, device=device), torch.empty(1 << 20, dtype=int, device=device)
exchange = [dist.P2POp(dist.isend, ours, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
for work in dist.batch_isend_irecv(exchange):
    work.wait()
dist.all_reduce(theirs, group=dist.new_group([0, 1]))
assert theirs.eq(1).all()
dist.barrier()
dist.destroy_process_group()
print(f"trained: the loss fell from {losses[0]:.3f} to {losses[-1]:.4f}")
"""

MISMATCH = """
data = torch.ones(1 << 20, device=device)
for step in range(5):
    dist.all_reduce(data)
torch.cuda.synchronize()
print(f"planted at {time.time()}", flush=True)
dist.all_reduce(data[: 1000 if rank else None])
time.sleep(20)
"""


def run(oxcl: list[str], backend: str, program: str) -> tuple[int, list[tuple[float, str]]]:
    """The exit code, and each line of the output with the time at which it came."""
    # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
    apart = ["sh", "-c", 'NCCL_HOSTID=host$RANK exec "$@"', "sh"] if backend == "nccl" else []
    command = [*oxcl, "run", "--nccl", "-n", "2", "--", *apart, sys.executable, "-c", START + program]
    settings = {
        "OXCL_BACKEND": backend,
        "OXCL_TIMEOUT": "60",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    # The real NCCL then says that it has started, which shows where the calls went.
    env = os.environ | settings | {"NCCL_DEBUG": "VERSION"}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        lines = [(time.time(), line.rstrip()) for line in job.stdout or ()]
    return job.returncode, lines


def check(oxcl: list[str], backend: str, program: str) -> tuple[bool, str]:
    code, lines = run(oxcl, backend, program)
    text = "\n".join(line for _, line in lines)
    passed, summary = False, "no summary"
    if program == TRAIN:
        trained = re.findall(r"trained: .*", text)
        passed, summary = code == 0 and len(trained) == 2, "".join(trained[:1])
    else:
        planted = [float(at) for at in re.findall(r"planted at ([\d.]+)", text)]
        named = [(at, line) for at, line in lines if re.search(r"rank 1\b.*all-reduce.*\b1000\b", line)]
        if planted and named:
            delay = named[0][0] - max(planted)
            passed, summary = code != 0 and delay < NAMED_WITHIN, f"named after {delay:.3f} s: {named[0][1]}"
    passed &= bool(re.search(r"NCCL version \S+\+cuda", text)) == (backend == "nccl")
    return passed, f"ok, {backend}: {summary}" if passed else f"FAILED, {backend}: {summary}\n{text[-8000:]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oxcl", type=shlex.split, default=["oxcl"], help="the command (default: oxcl)")
    oxcl = parser.parse_args().oxcl
    programs = [(backend, program) for program in (TRAIN, MISMATCH) for backend in ("native", "nccl")]
    all_passed = True
    with ThreadPoolExecutor() as pool:
        for finished in as_completed(pool.submit(check, oxcl, *each) for each in programs):
            passed, report = finished.result()
            all_passed &= passed
            print(report, flush=True)
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
