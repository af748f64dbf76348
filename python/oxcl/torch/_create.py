"""Makes a group when PyTorch asks for one."""

import functools
import inspect
import ipaddress
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import hints as global_hints
from .._communicator import Communicator
from ..errors import Error
from ._errors import RefusedError, translate
from ._group import ProcessGroupOxcl

# C++ holders, such as DDP's reducer, do not keep a group's Python half alive, and would lose its methods.
_made: list[ProcessGroupOxcl] = []


def _device_types() -> list[str]:
    """The devices that the backend string gives us. PyTorch does not pass it, so we read its frame."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    config = frame.f_locals.get("backend_config") if frame else None
    backends = config.get_device_backend_map() if config else {"cpu": "oxcl", "cuda": "oxcl"}
    if set(backends.values()) != {"oxcl"} or not set(backends) <= {"cpu", "cuda"}:
        raise RefusedError(
            f'oxcl cannot share a group with another backend or device ("{config}"). Use "oxcl" alone: it '
            "takes CPU and CUDA tensors, and hands the latter to NCCL when each rank has its own GPU"
        )
    return list(backends)


def _is_on_loopback(store: Any) -> bool:
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, c10d.TCPStore):
        return isinstance(store, c10d.HashStore)
    try:
        return store.host == "localhost" or ipaddress.ip_address(store.host).is_loopback
    except ValueError:
        return False


def _all_gather_into(
    input: torch.Tensor, group_size: int, group_name: Any, *, out: torch.Tensor
) -> torch.Tensor:
    group: Any = group_name
    group = c10d._resolve_process_group(group) if isinstance(group_name, str) else group
    c10d._register_work(out, group._allgather_base(out, input.contiguous()))
    return out


@functools.cache
def _add_kernels() -> torch.library.Library:
    """PyTorch's own kernel for this op, which `torch.compile` emits, bypasses a group written in Python."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_into, device)
    return library


@functools.cache
def _hear_of_timeouts() -> None:
    """PyTorch's function reaches only Gloo and NCCL. `dist.breakpoint` relies on it to keep ranks waiting."""
    original = dist.distributed_c10d._set_pg_timeout

    @functools.wraps(original)
    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroupOxcl):
            chosen.set_timeout(timeout)
        else:
            original(timeout, group)

    dist.distributed_c10d._set_pg_timeout = set_timeout


def create(options: Any, hints: object) -> ProcessGroupOxcl:
    devices = _device_types()
    if not isinstance(hints, Mapping | None):
        raise RefusedError(f"oxcl takes a dict of hints as pg_options, not {type(hints).__name__}")
    # PyTorch always passes a timeout, but its default should not override one that the user set elsewhere.
    set_elsewhere = "OXCL_TIMEOUT" in os.environ or global_hints.get("timeout") is not None
    unset = set_elsewhere and options.timeout == dist.constants.default_pg_timeout
    own = {"name": options.group_id} | ({} if unset else {"timeout": options.timeout.total_seconds()})
    try:
        communicator = Communicator(
            options.group_rank,
            options.group_size,
            store=options.store,
            loopback=_is_on_loopback(options.store),
            hints=own | dict(hints or {}),
        )
    except Error as error:
        raise translate(error) from error
    _add_kernels()
    _hear_of_timeouts()
    _made.append(ProcessGroupOxcl(communicator, options.store, devices))
    return _made[-1]
