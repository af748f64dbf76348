"""Fine-tunes distilgpt2 on the CPU, with DDP or FSDP2. It needs `pip install transformers`.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 python/examples/finetune.py --parallel fsdp2

With `--compare`, copies of the model take each step in turn on oxcl, on Gloo, and with communication off.
"""

import argparse
import ctypes
import operator
import platform
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import oxcl

# DDP rearranges its buckets in the second step.
WARM_UP = 2


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model's name or folder")
    parser.add_argument("--text", type=Path, help="what to train on (default: Python's built-in manual)")
    parser.add_argument("--steps", type=int, default=10, help=f"timed steps, after {WARM_UP} to warm up")
    parser.add_argument("--batch", type=int, default=1, help="sequences for each rank and step")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--compare", action="store_true", help="also time Gloo, and no communication")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("it takes at least one step, one sequence and two tokens")
    return args


def keep_freed_memory() -> None:
    """glibc gives the gradients' pages back after each step. Faulting them in again is slow and uneven."""
    trim_threshold, most_mappings = -1, -4
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(most_mappings, 0)
        libc.mallopt(trim_threshold, -1)


def batches(args: argparse.Namespace) -> torch.Tensor:
    """This rank's tokens, by step, sequence and position."""
    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    if len(tokens) <= args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but needs more than {args.length}")
    generator = torch.Generator().manual_seed(dist.get_rank())
    starts = torch.randint(
        len(tokens) - args.length, (WARM_UP + args.steps, args.batch, 1), generator=generator
    )
    return tokens[starts + torch.arange(args.length)]


def trainer(args: argparse.Namespace, group: Any) -> Callable[[torch.Tensor], float]:
    """A function that takes one step, and returns this rank's loss."""
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    if args.parallel == "ddp":
        # Every rank has loaded the same weights.
        model = DistributedDataParallel(
            model, process_group=group, init_sync=False, gradient_as_bucket_view=True
        )
        if dist.get_backend(group) == "fake":  # Its futures hold no gradients.
            model.register_comm_hook(None, noop_hook)
    else:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in [*model.transformer.h, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def step(tokens: torch.Tensor) -> float:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def main() -> None:
    args = parse()
    keep_freed_memory()
    dist.init_process_group("oxcl")
    oxcl.training.set_job(args.model)
    groups = {"oxcl": dist.group.WORLD}
    if args.compare:
        # This registers PyTorch's "fake" backend, whose calls return at once.
        __import__("torch.testing._internal.distributed.fake_pg")
        groups |= {"gloo": dist.new_group(backend="gloo"), "off": dist.new_group(backend="fake")}
    trainers = {name: trainer(args, group) for name, group in groups.items()}
    say = print if dist.get_rank() == 0 else lambda *_, **__: None

    times: dict[str, list[float]] = {name: [] for name in groups}
    for number, tokens in enumerate(batches(args)):
        oxcl.training.set_step(number)
        for name, step in trainers.items():
            torch.manual_seed(number * dist.get_world_size() + dist.get_rank())  # The same dropout for each.
            dist.barrier()
            start = time.perf_counter()
            loss = step(tokens)
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            say(f"step {number} {name:>4}: loss {loss:.4f}, {1e3 * times[name][-1]:.0f} ms", flush=True)

    median = {name: 1e3 * statistics.median(each[WARM_UP:]) for name, each in times.items()}
    say(f"{args.parallel}, median step:", ", ".join(f"{name} {ms:.0f} ms" for name, ms in median.items()))
    if args.compare:
        # Each step is compared with its neighbour in time, since a shared machine's speed drifts.
        ours, gloo = (
            1e3 * statistics.median(map(operator.sub, times[name][WARM_UP:], times["off"][WARM_UP:]))
            for name in ("oxcl", "gloo")
        )
        say(f"Gloo adds {gloo:.0f} ms and oxcl {ours:.0f} ms, which removes {1 - ours / gloo:.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
