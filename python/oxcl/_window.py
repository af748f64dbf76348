"""One-sided calls: a rank writes and reads another's memory, and that rank's program takes no part."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

from . import _native
from ._arrays import Arrays, stream_handle
from ._calls import Array
from ._exit import Ending
from ._regions import Region
from .errors import InvalidArgumentError

Result = TypeVar("Result")


def contiguous(array: Array, writes: bool, stream: Any = None) -> Region:
    """A copy of a strided array might be gone before a peer or a stream is done with it."""
    arrays = Arrays(stream, may_copy=False)
    return arrays.region(array, writes)[0]


def _stored(slot: int | None, value: int | None) -> tuple[int, int] | None:
    if slot is None and value is None:
        return None
    if slot is None or value is None:
        raise InvalidArgumentError("give both a slot and a value, or neither")
    return slot, value


class Window:
    """Memory of which every rank has a part, from `Communicator.allocate_window` or `create_window`.

    An offset counts elements of the call's array. A rank's calls to one peer take effect in the order made,
    so a signal is never seen before its data. A call with a GPU array or a `stream` returns once queued.
    """

    def __init__(self, core: _native.Window, rank: int, ending: Ending) -> None:
        self._core, self._rank, self._ending = core, rank, ending

    def _call(self, method: Callable[..., Result], *args: Any) -> Result:
        with self._ending:
            try:
                return method(*args)
            except OverflowError:
                raise InvalidArgumentError(
                    "ranks, offsets, slots and values are from 0 to 2**64 - 1"
                ) from None

    def put(self, data: Array, peer: int, offset: int = 0, *, stream: Any = None) -> None:
        """Copies `data` into the part of `peer`. It may still be on its way afterwards: see `flush`."""
        self._call(self._core.put, contiguous(data, False, stream), peer, offset, False, None)

    def put_signal(
        self,
        data: Array,
        peer: int,
        offset: int = 0,
        *,
        slot: int | None = None,
        value: int | None = None,
        stream: Any = None,
    ) -> None:
        """A `put`, and then a `signal`."""
        self._call(self._core.put, contiguous(data, False, stream), peer, offset, True, _stored(slot, value))

    def get(self, out: Array, peer: int, offset: int = 0, *, stream: Any = None) -> None:
        """Fills `out` from the part of `peer`."""
        self._call(self._core.get, contiguous(out, True, stream), peer, offset)

    def write(self, data: Array, offset: int = 0, *, stream: Any = None) -> None:
        """Copies `data` into this rank's own part."""
        self.put(data, self._rank, offset, stream=stream)

    def read(self, out: Array, offset: int = 0, *, stream: Any = None) -> None:
        """Fills `out` from this rank's own part. With a host array, this works even after a failure."""
        self._call(self._core.get, contiguous(out, True, stream), None, offset)

    def signal(
        self, peer: int, *, slot: int | None = None, value: int | None = None, stream: Any = None
    ) -> None:
        """Lets one `wait` of `peer` for this rank return, or else stores `value` in its `slot`."""
        self._call(self._core.signal, peer, _stored(slot, value), stream_handle(stream))

    def wait(self, peer: int, *, timeout: float | None = None, stream: Any = None) -> None:
        """Waits for the next signal from `peer`. At the timeout, the communicator fails."""
        self._call(self._core.wait, peer, None, timeout, stream_handle(stream))

    def wait_until(
        self,
        slot: int,
        comparison: Literal["==", ">=", "<="],
        value: int,
        *,
        timeout: float | None = None,
        stream: Any = None,
    ) -> None:
        """Waits until this rank's `slot` compares so with `value`. The slot stays as it is."""
        self._call(self._core.wait, slot, (comparison, value), timeout, stream_handle(stream))

    def flush(self, peer: int | None = None, *, stream: Any = None) -> None:
        """Waits until this rank's puts and signals have arrived at `peer`, or at every rank."""
        self._call(self._core.flush, peer, stream_handle(stream))

    def slot(self, slot: int) -> int:
        """The value in one of this rank's slots just now."""
        return self._call(self._core.slot, slot)

    def pending_signals(self, peer: int) -> int:
        """How many waits for `peer` would return at once."""
        return self._call(self._core.pending_signals, peer)

    def nbytes(self, rank: int | None = None) -> int:
        """The length of the part of `rank`, or of this rank's."""
        return self._call(self._core.bytes, self._rank if rank is None else rank)

    @property
    def location(self) -> str:
        """Where this rank's part lies: "cpu" or "gpu"."""
        return self._core.location()

    def free(self) -> None:
        """Waits until all calls on the window have finished on every rank, and ends it. All ranks call it."""
        self._call(self._core.free)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if kind is None:
            self.free()
        else:
            self._core.abandon()
