"""A rank's connection to the other ranks, for programs without PyTorch."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from . import _exit, _native
from ._arrays import Arrays
from ._calls import Array, Calls, Pending, StartedCalls
from ._regions import Region
from ._tuning import Tuning, Value, text_of
from ._window import Window, contiguous
from .errors import Error, InvalidArgumentError
from .training import Training


@dataclass(frozen=True)
class CallRecord:
    """One call, as this rank made it. Times are those of `time.time`."""

    seq: int
    kind: str
    description: str
    enqueued: float
    started: float
    ended: float | None
    training: Training


def unique_id(*, loopback: bool = False) -> bytes:
    """128 bytes by which ranks can meet. This process hosts the meeting, on `loopback` alone if asked."""
    return _native.unique_id(loopback)


def build_info() -> str:
    """The release, the kind of build, and the instructions that it reduces with on this processor."""
    return _native.build_info()


class Communicator(Calls[int | None]):
    """One rank's connection to the other ranks of a group.

    All ranks make the same collectives in the same order. A call on host memory returns when it has finished,
    and a collective on GPU memory when it is queued on its stream. Only `recv` returns something: the sender.

    The ranks meet at `address` ("host:port", which rank 0 serves), by a `unique_id`, or through a `store`
    with the methods of `torch.distributed.Store`. Whatever is not given comes from the launcher's variables;
    with none set, this is the only rank.
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        address: str | None = None,
        unique_id: bytes | None = None,
        store: Any = None,
        loopback: bool = False,
        timeout: float | None = None,
        hints: Mapping[str, Value] | None = None,
    ) -> None:
        place = None if rank is None or world_size is None else (rank, world_size)
        if (place is None and (rank, world_size) != (None, None)) or (place and min(place) < 0):
            raise InvalidArgumentError(f"rank {rank} of {world_size}: give both, from 0 up, or neither")
        if sum(way is not None for way in (address, unique_id, store)) > 1:
            raise InvalidArgumentError("give only one of address, unique_id and store")
        texts = {key: text_of(value) for key, value in (hints or {}).items()}
        texts |= {} if timeout is None else {"timeout": text_of(timeout)}
        self._adopt(
            _native.Communicator(
                place=place, address=address, unique_id=unique_id, store=store, loopback=loopback, hints=texts
            )
        )

    def _adopt(self, core: _native.Communicator) -> Self:
        self._ending = _exit.communicators[core] = _exit.Ending()
        self._core, self._start = core, StartedCalls(core, self._ending)
        return self

    def _child(self, core: _native.Communicator) -> "Communicator":
        return Communicator.__new__(Communicator)._adopt(core)

    def _make(self, arrays: Arrays, *call: Any) -> int | None:
        if not arrays.on_device:
            try:
                source = self._core.run(*call)
            except Error as error:
                self._ending.note(error)
                raise
            arrays.write_back()
            return source
        # The engine keeps a started call's arrays alive until the GPU is done with them.
        pending = self._launch(arrays, *call)
        return pending.wait() if arrays.copies or call[0] in ("send", "recv") else None

    def _follow(self, pending: Pending) -> int | None:
        return pending.wait()

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._core.rank

    @property
    def world_size(self) -> int:
        """How many ranks there are."""
        return self._core.world_size

    @property
    def local_rank(self) -> int:
        """The launcher's `LOCAL_RANK`, or else this process's place among the job's ranks on its host."""
        return self._core.local_rank

    @property
    def former_ranks(self) -> list[int] | None:
        """For a communicator that `shrink` made, the number that each of its ranks had in the one before."""
        return self._core.former_ranks

    @property
    def id(self) -> str:
        """Its name in traces: the same on all its ranks, and different for every communicator."""
        return self._core.id

    @property
    def tuning(self) -> Tuning:
        """Its own hints, overrides, tuner file and checkpoints."""
        return Tuning(self._core)

    @property
    def start(self) -> Calls[Pending]:
        """The same calls, which return at once: `comm.start.all_reduce(data).wait()`."""
        return self._start

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Divides the ranks by `color` into new communicators, each ordered by `key` and then by rank.

        Every rank makes this call. One that gives no color joins none.
        """
        with self._ending:
            core = self._core.split(color, key)
        return None if core is None else self._child(core)

    def subgroup(self, ranks: Iterable[int]) -> "Communicator":
        """A new communicator of the listed ranks, in that order. Only they make this call."""
        with self._ending:
            return self._child(self._core.subgroup(list(ranks)))

    def shrink(self, ranks: Iterable[int] | None = None) -> "Communicator":
        """A new communicator of the surviving ranks, in their old order. Every survivor makes this call.

        It is refused unless they are a majority of the ranks not known to be dead. With `ranks`, those are
        the members, and the caller must know that the others are not going on by themselves.
        """
        return self._child(self._core.shrink(None if ranks is None else list(ranks)))

    def allocate_window(
        self,
        nbytes: int,
        *,
        location: Literal["cpu", "gpu"] | None = None,
        slots: int | None = None,
        timeout: float | None = None,
    ) -> Window:
        """A window in which this rank's part is `nbytes` zeros. All ranks call this or `create_window`."""
        return self._window(None, nbytes, location, slots, timeout)

    def create_window(
        self, array: Array, *, slots: int | None = None, timeout: float | None = None
    ) -> Window:
        """A window in which this rank's part is `array`, which peers may write until the window is freed."""
        return self._window(contiguous(array, True), 0, None, slots, timeout)

    def _window(
        self,
        region: Region | None,
        nbytes: int,
        location: str | None,
        slots: int | None,
        timeout: float | None,
    ) -> Window:
        if nbytes < 0:
            raise InvalidArgumentError(f"a window cannot have {nbytes} bytes")
        given = {"window_buffer_location": location, "window_signal_bufsize": slots}
        hints = {key: str(value) for key, value in given.items() if value is not None}
        with self._ending:
            return Window(_native.Window(self._core, region, nbytes, hints, timeout), self.rank, self._ending)

    def abort(self, reason: str = "the program asked for it") -> None:
        """Fails the communicator, from any thread. Every call that waits raises, here and on the others."""
        self._ending.is_known = True
        self._core.abort(reason)

    def check(self) -> None:
        """Raises the communicator's error, if it has failed. This does not wait for other ranks."""
        with self._ending:
            self._core.check()

    def close(self) -> None:
        """Waits for every call that was started, leaves the group, and raises any failure."""
        self._ending.close(self._core)

    def recent_calls(self) -> list[CallRecord]:
        """The last collectives, then the last sends and receives: up to 512 of each, oldest first."""
        return [CallRecord(*call[:6], Training(*call[6])) for call in self._core.recent_calls()]

    def set_name(self, name: str) -> None:
        """Changes what traces and logs call it on this rank, to a name of up to 256 bytes."""
        self._core.set_name(name)

    def trace(self) -> dict[str, Any]:
        """Its past, running and queued calls, its transfers and its statistics: see `oxcl.trace`."""
        return dict(json.loads(_native.trace_of(self._core)))

    def bytes_sent(self) -> int:
        """The payload that this rank has sent through the `native` and `gloo` backends so far, in bytes."""
        return self._core.bytes_sent()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if kind is None:
            return self.close()
        self.abort(f"it raised {kind.__name__}")
        with contextlib.suppress(Error):
            self.close()

    def __repr__(self) -> str:
        return f"<oxcl.Communicator rank {self.rank} of {self.world_size}>"
