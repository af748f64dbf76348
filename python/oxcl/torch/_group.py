"""The process group: PyTorch's calls in terms of ours."""

# Each method stands for several overloads in C++.
# mypy: disable-error-code="override"

import functools
import inspect
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from sys import _getframe
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.autograd import profiler
from torch.distributed.distributed_c10d import _world

from .. import _native
from .._communicator import Communicator
from .._regions import Side, cut
from ..errors import Error
from . import _sparse
from ._errors import RefusedError, translate
from ._futures import Completer
from ._tensors import ELEMENTS, STRIDED, Tensors, check_all, only
from ._work import DONE, CudaWork, HostWork, JoinedWork, Work

Method = TypeVar("Method", bound=Callable[..., Work])
_SUM: Any = dist.ReduceOp.SUM
_CODE = inspect.unwrap(dist.distributed_c10d.all_reduce).__code__
# The code of `dist.all_reduce`, as long as its `op` and `async_op` say all that its options do.
_ALL_REDUCE = (
    _CODE if "timeout" not in _CODE.co_names and {"op", "async_op"} <= {*_CODE.co_varnames} else None
)
_DTYPES = [each for each in vars(torch).values() if isinstance(each, torch.dtype)]
_REAL_ELEMENTS = {dtype: ELEMENTS[dtype] for dtype in _DTYPES if ELEMENTS[dtype].is_number}
_UNSET = timedelta(milliseconds=-1)
_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}


def _op(opts: Any) -> str | float:
    """The op's name, or the factor of a pre-multiplied sum. PyTorch's short forms pass an op for options."""
    op: Any = _SUM if opts is None else getattr(opts, "reduceOp", opts)
    if op == _SUM:
        return "sum"
    name = getattr(op, "op", op).name
    if name == "PREMUL_SUM":
        return float(op.__getstate__()[1])
    if name not in _OPS:
        raise RefusedError(f"oxcl: {name} is not a reduce op")
    return _OPS[name]


def _root(opts: Any) -> int:
    return 0 if opts is None else int(getattr(opts, "rootRank", opts))


def _recorded(name: str) -> Callable[[Method], Method]:
    """Translates a call's errors, and shows it in the profiler and to the coalescing manager."""

    is_collective = not name.startswith(("send", "recv"))

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: "ProcessGroupOxcl", *args: Any, **kwargs: Any) -> Work:
            if is_collective:
                self._completer.count_call()
                self._check_order()
            try:
                if not profiler._is_profiler_enabled:
                    work = method(self, *args, **kwargs)
                else:
                    with profiler.record_function(f"oxcl:{name}"):
                        work = method(self, *args, **kwargs)
            except Error as error:
                self._ending.note(error)
                raise translate(error) from error
            if is_collective:
                self._check_order()
            if self._coalesced is not None:
                self._coalesced.append(work)
            return work

        return call  # type: ignore[return-value]

    return decorate


class ProcessGroupOxcl(dist.ProcessGroup):
    """What `init_process_group("oxcl")` and `new_group` make."""

    # PyTorch asks these of `_get_backend`.
    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, communicator: Communicator, store: Store, devices: Sequence[str]) -> None:
        super().__init__(communicator.rank, communicator.world_size)  # type: ignore[call-arg]
        self._communicator, self._core = communicator, communicator._core
        self._ending, self._completer = communicator._ending, Completer()
        self._store: Store | None = store
        self._name = ""
        self._options: _native.Options | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._coalesced: list[Work] | None = None
        # DDP's `join` hands C++ the work that counts the ranks, and drops its Python half. That would hang.
        self._head_counts: deque[Work] = deque(maxlen=256)
        # No backend is registered in C++. One would silently get the calls that bypass this class.
        self._devices = [torch.device(device) for device in devices]

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group, PyTorch takes a device as a promise of a backend in C++.
        return list(self._devices) if self in _world.pg_map else []

    @property
    def communicator(self) -> Communicator:
        """The group's own communicator: its call records, and the calls that PyTorch has no name for."""
        return self._communicator

    def _check_order(self) -> None:
        """Calls of one size would pass for each other, so a race between threads has to end the group."""
        if self._completer.running and self._completer.is_overtaken():
            reason = (
                "a future's callback made a collective while another thread was making them too, so ranks "
                "may differ in order. Call wait() before get_future(), or give callbacks their own group"
            )
            self._communicator.abort(reason)
            raise dist.DistBackendError(f"oxcl: {reason}")

    def _options_of(self, opts: Any) -> _native.Options | None:
        timeout = getattr(opts, "timeout", _UNSET)
        return self._options if timeout == _UNSET else _native.Options(timeout=timeout.total_seconds())

    def _tensors(self, opts: Any) -> Tensors:
        return Tensors(self._streams if getattr(opts, "asyncOp", True) else None)

    def _call(
        self,
        kind: str,
        found: Tensors,
        sides: tuple[Side, Side],
        outputs: Sequence[Tensor],
        opts: Any,
        op: str | float | None = None,
        root: int | None = None,
    ) -> Work:
        call = (kind, *sides, op, self._options_of(opts), root)
        if found.blocks:
            self._core.run(*call)
            if found.copies:
                found.write_back()
            return DONE
        finish = found.write_back if found.copies else None
        if found.stream is None:
            return HostWork(self._ending, self._completer, self._core.start(*call), outputs, finish)
        found.stream.wait_stream(torch.cuda.current_stream(found.device))
        return CudaWork(self._ending, self._completer, self._core.start(*call), outputs, finish, found.stream)

    def _transfer(self, kind: str, tensors: Any, peer: int | None, tag: int) -> Work:
        found, tensor = Tensors(None), only(tensors)
        handle = self._core.start(
            kind, found.region(tensor, kind == "recv"), None, None, self._options, peer, tag
        )
        finish = found.write_back_and_wait if found.copies else None
        work = HostWork(self._ending, self._completer, handle, [tensor], finish, is_transfer=True)
        if kind == "recv":
            self._ending.add_receive(work)
        return work

    def _each(self, method: Callable[..., Work], opts: Any, *lists: Sequence[Any]) -> Work:
        if len({len(each) for each in lists}) > 1:
            raise RefusedError(f"oxcl: {len(lists[0])} outputs do not match {len(lists[1])} inputs")
        works: list[Work] = []
        try:
            for tensors in zip(*lists, strict=True):
                works.append(method(*tensors, opts))
        except RefusedError as error:
            if not works:
                raise
            # A refusal would promise that nothing has changed.
            JoinedWork(works).wait()
            raise dist.DistBackendError(f"{error} (the {len(works)} before it were carried out)") from error
        return JoinedWork(works)

    def _check_parts(self, wholes: Sequence[Tensor], parts: Sequence[Tensor], op: str | float | None) -> None:
        check_all([*wholes, *parts], op)
        for whole, part in zip(wholes, parts, strict=False):
            wanted = (part.numel() * self._core.world_size, part.dtype, part.device)
            if (whole.numel(), whole.dtype, whole.device) != wanted:
                raise RefusedError(
                    f"oxcl: a tensor has {whole.numel()} x {whole.dtype} on {whole.device}, "
                    f"but needs {wanted[0]} x {part.dtype} on {part.device}"
                )

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        # The commonest call goes straight to the engine: `_all_reduce` does the same, but more slowly.
        # Reading `opts` through pybind costs more than all the rest, so this reads the caller's arguments.
        try:
            caller = _getframe(1)
        except ValueError:  # A thread of PyTorch's C++ has no frame.
            return self._all_reduce(only(tensors), opts)
        if (
            caller.f_code is _ALL_REDUCE
            and (given := caller.f_locals)["op"] is _SUM
            and not given["async_op"]
        ):
            tensor = tensors[0]
            if (
                type(tensor) is Tensor
                and tensor.is_cpu
                and tensor.layout is STRIDED
                and tensor.is_contiguous()
                and not profiler._is_profiler_enabled
                and not (completer := self._completer).running
                and (element := _REAL_ELEMENTS.get(tensor.dtype)) is not None
                # A lazily negated tensor is the imaginary half of another, so only a tiny one is contiguous.
                and ((count := tensor.numel()) > 1 or not tensor.is_neg())
            ):
                completer.calls += 1
                try:
                    self._core.sum_on_host(tensor.data_ptr(), count, element, self._options)
                except Error as error:
                    self._ending.note(error)
                    raise translate(error) from error
                return DONE
        return self._all_reduce(only(tensors), op if opts is None else opts)

    @_recorded("all_reduce")
    def _all_reduce(self, tensor: Tensor, opts: Any) -> Work:
        found = self._tensors(opts)
        if tensor.layout is STRIDED:
            work = self._call(
                "all_reduce", found, (found.region(tensor, True), None), [tensor], opts, _op(opts)
            )
            if tensor.numel() == 1 and not found.blocks:
                self._head_counts.append(work)
            return work
        work = _sparse.all_reduce(
            self._communicator, self._completer, tensor, _op(opts), self._options_of(opts)
        )
        if found.blocks:
            work.wait()
        return work

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        check_all(tensors, _op(opts), sparse=True)
        return self._each(self._all_reduce, opts, tensors)

    @_recorded("reduce")
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int | None = None) -> Work:
        found, tensor, root = self._tensors(opts), only(tensors), _root(opts) if root is None else root
        region = found.region(tensor, root == self._core.rank)
        return self._call(
            "reduce",
            found,
            (region, None),
            [tensor],
            opts,
            _op(opts if hasattr(opts, "reduceOp") else op),
            root,
        )

    @_recorded("broadcast")
    def broadcast(self, tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        found, tensor, root = self._tensors(opts), only(tensors), _root(opts) if root is None else root
        region = found.region(tensor, root != self._core.rank)
        return self._call("broadcast", found, (region, None), [tensor], opts, None, root)

    @_recorded("all_gather")
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        found, parts = self._tensors(opts), outputs if isinstance(inputs, Tensor) else only(outputs)
        sides = found.region(only(inputs), False), found.regions(parts, True)
        return self._call("all_gather", found, sides, parts, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise RefusedError(
                f"oxcl: each rank's list of outputs needs {len(inputs)} tensors, as the input has"
            )
        check_all([*inputs, *(part for of_rank in outputs for part in of_rank)], None)
        return self._each(self.allgather, opts, list(zip(*outputs, strict=True)), inputs)

    @_recorded("all_gather")
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        found = self._tensors(opts)
        return self._call(
            "all_gather", found, (found.region(input, False), found.region(output, True)), [output], opts
        )

    def allgather_into_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        self._check_parts(outputs, inputs, None)
        return self._each(self._allgather_base, opts, outputs, inputs)

    @_recorded("reduce_scatter")
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, op: Any = None) -> Work:
        found, output = self._tensors(opts), only(outputs)
        sides = (
            found.regions(inputs if isinstance(outputs, Tensor) else only(inputs), False),
            found.region(output, True),
        )
        return self._call("reduce_scatter", found, sides, [output], opts, _op(op if opts is None else opts))

    @_recorded("reduce_scatter")
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        found = self._tensors(opts)
        sides = found.region(input, False), found.region(output, True)
        return self._call("reduce_scatter", found, sides, [output], opts, _op(opts))

    def reduce_scatter_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        self._check_parts(inputs, outputs, _op(opts))
        return self._each(self._reduce_scatter_base, opts, outputs, inputs)

    @_recorded("gather")
    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int | None = None) -> Work:
        found, root = self._tensors(opts), _root(opts) if root is None else root
        own = found.region(only(inputs), False)
        parts = [] if root != self._core.rank else outputs if isinstance(inputs, Tensor) else only(outputs)
        # Off the root, the engine ignores the list.
        return self._call(
            "gather", found, (own, found.regions(parts, True) or [own]), parts, opts, None, root
        )

    @_recorded("gather")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        found = self._tensors(opts)
        sides = found.region(input, False), found.region(output, True)
        return self._call("gather", found, sides, [output], opts, None, _root(opts))

    @_recorded("scatter")
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int | None = None) -> Work:
        found, output, root = self._tensors(opts), only(outputs), _root(opts) if root is None else root
        own = found.region(output, True)
        parts = [] if root != self._core.rank else inputs if isinstance(outputs, Tensor) else only(inputs)
        return self._call(
            "scatter", found, (found.regions(parts, False) or [own], own), [output], opts, None, root
        )

    @_recorded("all_to_all")
    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        found = self._tensors(opts)
        return self._call(
            "all_to_all", found, (found.regions(inputs, False), found.regions(outputs, True)), outputs, opts
        )

    @_recorded("all_to_all")
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        found, ranks = self._tensors(opts), self._core.world_size

        # Always in parts: one rank may spell out sizes that another leaves implied.
        def parts(tensor: Tensor, sizes: Sequence[int], writes: bool) -> Side:
            rows = len(tensor) if tensor.dim() else 1
            if not len(sizes) and rows % ranks:
                raise RefusedError(f"oxcl: {rows} rows do not divide among {ranks} ranks")
            row = tensor.shape[1:].numel()
            counts = [size * row for size in (sizes if len(sizes) else [rows // ranks] * ranks)]
            return cut(found.region(tensor, writes), tensor.element_size(), counts)

        sides = parts(input, input_split_sizes, False), parts(output, output_split_sizes, True)
        return self._call("all_to_all", found, sides, [output], opts)

    # The names in newer releases of PyTorch.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    @_recorded("barrier")
    def barrier(self, opts: Any = None) -> Work:
        return self._call("barrier", self._tensors(opts), (None, None), [], opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that it is waiting for when it times out."""
        opts = dist.BarrierOptions()
        opts.timeout = _UNSET if timeout is None else timeout
        self.barrier(opts).wait()

    @_recorded("send")
    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        return self._transfer("send", tensors, dstRank, tag)

    @_recorded("recv")
    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        return self._transfer("recv", tensors, srcRank, tag)

    @_recorded("recv_any_source")
    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._transfer("recv", tensors, None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return JoinedWork(works)

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets how long later calls may wait for other ranks."""
        self._options = _native.Options(timeout=timeout.total_seconds())

    def abort(self) -> None:
        self._communicator.abort("its process group was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        self._store = None
        self._head_counts.clear()
        # Raising would leave PyTorch's tables half cleared.
        news = self._ending.close_for_news(self._core)
        self._completer.stop()
        if news:
            warnings.warn(news, RuntimeWarning, stacklevel=3)

    def getBackendName(self) -> str:
        return "oxcl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False
