"""Finds the memory of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._regions import Region
from ..errors import Error
from ._errors import RefusedError, translate


class _Elements(dict[torch.dtype, _native.Element]):
    def __missing__(self, dtype: torch.dtype) -> _native.Element:
        return self.setdefault(dtype, _native.Element(str(dtype).removeprefix("torch."), dtype.itemsize))


ELEMENTS = _Elements()
STRIDED = torch.strided


def only(tensors: Any) -> Any:
    """PyTorch passes lists with an entry for each of the process's devices."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise RefusedError(f"oxcl: expected one tensor for each process, not {len(tensors)}")
    return tensors[0]


def check_all(tensors: Sequence[Tensor], op: str | float | None, sparse: bool = False) -> None:
    """Refuses what a call on any one of them would, so that a coalesced call can do so before it starts."""
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise RefusedError(f"oxcl: a tensor is on {tensor.device}, but only cpu and cuda are supported")
        if tensor.layout is not STRIDED and not (
            sparse and tensor.layout is torch.sparse_coo and op in ("sum", "avg")
        ):
            raise RefusedError(f"oxcl: this call does not take a tensor with the layout {tensor.layout}")
        try:
            if op is not None:
                ELEMENTS[tensor.dtype].check_op(op)
        except Error as error:
            raise translate(error) from error


class Tensors:
    """The tensors of one call. One that is not plain memory is replaced by a copy until `write_back`.

    CUDA tensors use the current stream, or the group's own from `streams` in a call that does not block.
    """

    __slots__ = ("_streams", "blocks", "copies", "device", "stream")

    def __init__(self, streams: dict[torch.device, torch.cuda.Stream] | None) -> None:
        self._streams, self.blocks = streams, streams is None
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.device: torch.device | None = None
        self.stream: torch.cuda.Stream | None = None

    def region(self, tensor: Tensor, writes: bool) -> Region:
        if tensor.layout is not STRIDED:
            raise RefusedError(
                f"oxcl: of all calls, only all_reduce takes a sparse tensor, not {tensor.layout}"
            )
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # The result of a functional collective wraps its memory.
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            original = tensor.data
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(original)
            self.copies += [(original, tensor)] if writes else []
        stream = None if tensor.is_cpu else self._stream_for(tensor)
        address, count = tensor.data_ptr(), tensor.numel()
        if count and address <= tensor.storage_offset() * tensor.element_size():
            raise RefusedError(f"oxcl: a {type(tensor).__name__} has no memory of its own")
        return tensor, address, count, ELEMENTS[tensor.dtype], stream

    def regions(self, tensors: Sequence[Tensor], writes: bool) -> list[Region]:
        return [self.region(tensor, writes) for tensor in tensors]

    def _stream_for(self, tensor: Tensor) -> int:
        device = tensor.device
        if not tensor.is_cuda:
            raise RefusedError(f"oxcl: a tensor is on {device}, but only cpu and cuda are supported")
        if self.device not in (None, device):
            raise RefusedError(f"oxcl: one tensor is on {self.device}, but another on {device}")
        self.device = device
        if self._streams is None:
            return torch._C._cuda_getCurrentRawStream(device.index)
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        self.stream = self._streams[device]
        return int(self.stream.cuda_stream)

    def write_back(self) -> None:
        # Grad and inference modes are per thread, and only this one can write to every tensor.
        with torch.inference_mode():
            for original, copy in self.copies:
                original.copy_(copy)
                for tensor in (original, copy) if copy.is_cuda else ():
                    tensor.record_stream(torch.cuda.current_stream(copy.device))
        self.copies = []

    def write_back_and_wait(self) -> None:
        """For a call that any thread may finish, on a stream that the caller knows nothing of."""
        self.write_back()
        if self.device is not None:
            torch.cuda.current_stream(self.device).synchronize()
