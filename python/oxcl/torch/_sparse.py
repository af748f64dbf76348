"""Sums sparse COO tensors with the engine's sparse all-reduce. A row is what one index selects."""

import math

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from ._errors import RefusedError
from ._futures import Completer
from ._tensors import Tensors
from ._work import HostWork


def all_reduce(
    comm: Communicator, completer: Completer, tensor: Tensor, op: str | float, options: _native.Options | None
) -> HostWork:
    if tensor.layout is not torch.sparse_coo or op not in ("sum", "avg"):
        raise RefusedError(
            f"oxcl: sparse tensors need the COO layout and sum or avg, not {tensor.layout} and {op}"
        )
    if op == "avg" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise RefusedError(f"oxcl: a sparse tensor of {tensor.dtype} cannot be averaged")
    indexed, row = tensor.shape[: tensor.sparse_dim()], tensor.shape[tensor.sparse_dim() :]
    own, steps = tensor.detach(), [math.prod(indexed[axis + 1 :]) for axis in range(len(indexed))]
    strides, lengths = torch.tensor([steps, indexed], dtype=torch.int64, device=own.device)[:, :, None]
    places = (own._indices() * strides).sum(0)
    find = Tensors(None).region
    handle = comm._core.start_sparse(
        find(own._values(), False), find(places, False), math.prod(row), None, options
    )

    def finish() -> None:
        places = torch.empty(handle.row_count(), dtype=torch.int64, device="cpu")
        values = torch.empty((len(places), *row), dtype=tensor.dtype, device=tensor.device)
        handle.copy_rows(find(places, True), find(values, True))
        if len(places) and places[-1] >= math.prod(indexed):
            raise RefusedError(f"oxcl: another rank's sparse tensor is larger than {tuple(tensor.shape)}")
        if op == "avg":
            values /= comm.world_size
        indices = places.to(tensor.device) // strides % lengths
        total = torch.sparse_coo_tensor(
            indices, values, tensor.shape, device=tensor.device, is_coalesced=True, check_invariants=False
        )
        with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            tensor.copy_(total)
        if tensor.is_cuda:
            # The caller may go on in another stream.
            torch.cuda.current_stream(tensor.device).synchronize()

    return HostWork(comm._ending, completer, handle, [tensor], finish)
