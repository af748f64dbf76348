"""The calls of the plain API, written once for their blocking and their started form."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack

from . import _native
from ._arrays import Arrays
from ._exit import Ending
from ._regions import Side
from .errors import InvalidArgumentError

# Anything that offers DLPack or the buffer protocol. Where a call has a part for each rank, also a list.
Array = Any
Counts = Sequence[int] | None
Op = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor"]
Result = TypeVar("Result")


class CallOptions(TypedDict, total=False):
    """What one call may choose differently from its communicator."""

    timeout: float
    backend: str
    algorithm: str
    protocol: str
    channels: int
    # A CUDA stream, or its handle. By default, the current one of the arrays' library.
    stream: Any


class Pending:
    """A call that is under way. It keeps its arrays alive; leave them alone until it has finished."""

    def __init__(self, handle: _native.Handle, arrays: Arrays, ending: Ending) -> None:
        self._handle, self._arrays, self._ending = handle, arrays, ending

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._handle.done()

    def wait(self, timeout: float | None = None) -> int | None:
        """Waits for the call, and raises its error. A receive returns the rank that it heard from.

        After `timeout` seconds this raises `TimeoutError`, and the call goes on.
        """
        with self._ending:
            source = self._handle.wait(timeout)
        self._arrays.write_back()
        return source


def _begin(options: CallOptions) -> tuple[Arrays, _native.Options | None]:
    rest: dict[str, Any] = dict(options)
    return Arrays(rest.pop("stream", None)), _native.Options(**rest) if rest else None


class Calls(ABC, Generic[Result]):
    """Arrays are taken as flat, in C order. An array that only the root needs is `None` on other ranks."""

    _core: _native.Communicator
    _ending: Ending

    def _launch(self, arrays: Arrays, *call: Any) -> Pending:
        with self._ending:
            pending = Pending(self._core.start(*call), arrays, self._ending)
        if call[0] == "recv":
            self._ending.add_receive(pending)
        return pending

    @abstractmethod
    def _make(self, arrays: Arrays, *call: Any) -> Result: ...

    @abstractmethod
    def _follow(self, pending: Pending) -> Result: ...

    def _reduce(
        self, kind: str, data: Array, out: Array, op: Op, root: int | None, options: CallOptions
    ) -> Result:
        arrays, chosen = _begin(options)
        writes = root in (None, self._core.rank)
        output = arrays.side(out, True) if writes and out is not None else None
        return self._make(arrays, kind, arrays.side(data, writes and out is None), output, op, chosen, root)

    def _rooted(
        self, arrays: Arrays, whole: Array, part: Side, counts: Counts, root: int, writes: bool
    ) -> Side:
        """The root's buffer, or a stand-in that tells the engine whether the call is uneven."""
        if root == self._core.rank:
            if whole is None or isinstance(whole, list | tuple):
                raise InvalidArgumentError("the root needs one array with a part for each rank")
            return arrays.side(whole, writes, counts)
        return [part] if counts is not None and isinstance(part, tuple) else part

    def all_reduce(
        self, data: Array, op: Op = "sum", *, out: Array = None, **options: Unpack[CallOptions]
    ) -> Result:
        """Replaces `data`, or else `out`, on every rank with the element-wise reduction over all ranks."""
        return self._reduce("all_reduce", data, out, op, None, options)

    def reduce(
        self, data: Array, root: int, op: Op = "sum", *, out: Array = None, **options: Unpack[CallOptions]
    ) -> Result:
        """As `all_reduce`, but only `root` gets the result."""
        return self._reduce("reduce", data, out, op, root, options)

    def broadcast(self, data: Array, root: int, **options: Unpack[CallOptions]) -> Result:
        """Replaces `data` on every rank with that of `root`."""
        arrays, chosen = _begin(options)
        return self._make(
            arrays, "broadcast", arrays.side(data, root != self._core.rank), None, None, chosen, root
        )

    def all_gather(
        self, data: Array, out: Array, *, counts: Counts = None, **options: Unpack[CallOptions]
    ) -> Result:
        """Writes all ranks' `data`, in rank order, to every rank's `out`. `counts` are their lengths."""
        arrays, chosen = _begin(options)
        return self._make(
            arrays, "all_gather", arrays.side(data, False), arrays.side(out, True, counts), None, chosen
        )

    def reduce_scatter(
        self,
        data: Array,
        out: Array,
        op: Op = "sum",
        *,
        counts: Counts = None,
        **options: Unpack[CallOptions],
    ) -> Result:
        """Reduces all ranks' `data`, and writes part `r` of the result to the `out` of rank `r`."""
        arrays, chosen = _begin(options)
        return self._make(
            arrays, "reduce_scatter", arrays.side(data, False, counts), arrays.side(out, True), op, chosen
        )

    def all_to_all(
        self,
        data: Array,
        out: Array,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        **options: Unpack[CallOptions],
    ) -> Result:
        """Writes part `r` of the `data` of each rank `s` to part `s` of the `out` of rank `r`."""
        arrays, chosen = _begin(options)
        sides = arrays.side(data, False, send_counts), arrays.side(out, True, recv_counts)
        if isinstance(sides[0], list) != isinstance(sides[1], list):
            raise InvalidArgumentError(
                "an uneven all-to-all needs counts, or a list of arrays, on both sides"
            )
        return self._make(arrays, "all_to_all", *sides, None, chosen)

    def gather(
        self, data: Array, out: Array, root: int, *, counts: Counts = None, **options: Unpack[CallOptions]
    ) -> Result:
        """As `all_gather`, but only `root` gets the result. All ranks give `counts`, or none does."""
        arrays, chosen = _begin(options)
        part = arrays.side(data, False)
        return self._make(
            arrays, "gather", part, self._rooted(arrays, out, part, counts, root, True), None, chosen, root
        )

    def scatter(
        self, data: Array, out: Array, root: int, *, counts: Counts = None, **options: Unpack[CallOptions]
    ) -> Result:
        """Writes part `r` of the root's `data` to the `out` of rank `r`. `counts` is as in `gather`."""
        arrays, chosen = _begin(options)
        part = arrays.side(out, True)
        return self._make(
            arrays, "scatter", self._rooted(arrays, data, part, counts, root, False), part, None, chosen, root
        )

    def sparse_all_reduce(
        self, values: Array, offsets: Array, block_length: int, out: Array, **options: Unpack[CallOptions]
    ) -> Result:
        """Writes the sum of all ranks' blocks to `out`, and zero where no rank has a block.

        `values` holds a block for each of the int64 `offsets`, which say at which element of `out` it starts.
        """
        arrays, chosen = _begin(options)
        if "protocol" in options or "channels" in options:
            raise InvalidArgumentError("a sparse all-reduce takes no protocol or channels")
        blocks, places, output = (
            arrays.region(values, False),
            arrays.region(offsets, False),
            arrays.region(out, True),
        )
        with self._ending:
            handle = self._core.start_sparse(blocks[0], places[0], block_length, output[0], chosen)
        return self._follow(Pending(handle, arrays, self._ending))

    def barrier(self, **options: Unpack[CallOptions]) -> Result:
        """Finishes on no rank before all have made the call, and before their queued GPU calls are done."""
        arrays, chosen = _begin(options)
        return self._make(arrays, "barrier", None, None, None, chosen)

    def send(self, data: Array, to: int, tag: int = 0, **options: Unpack[CallOptions]) -> Result:
        """Sends `data` to rank `to`. More than 8 KiB waits for the matching receive."""
        arrays, chosen = _begin(options)
        return self._make(arrays, "send", arrays.region(data, False)[0], None, None, chosen, to, tag)

    def recv(
        self, data: Array, source: int | None = None, tag: int = 0, **options: Unpack[CallOptions]
    ) -> Result:
        """Fills `data` with the oldest message with `tag` from `source`, or from any rank."""
        arrays, chosen = _begin(options)
        return self._make(arrays, "recv", None, arrays.region(data, True)[0], None, chosen, source, tag)


class StartedCalls(Calls[Pending]):
    def __init__(self, core: _native.Communicator, ending: Ending) -> None:
        self._core, self._ending = core, ending

    def _make(self, arrays: Arrays, *call: Any) -> Pending:
        return self._launch(arrays, *call)

    def _follow(self, pending: Pending) -> Pending:
        return pending
