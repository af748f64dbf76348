"""The handles that PyTorch gets for our calls."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.futures import Future

from .. import _native
from .._exit import Ending
from ..errors import Error
from ._errors import translate
from ._futures import Completer

# Its callbacks make collectives, which keep one order with the next bucket's only if they run at once.
_POWER_SGD = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"


def _ready(value: list[Tensor], device: torch.device | None = None) -> Future[list[Tensor]]:
    future: Future[list[Tensor]] = Future(devices=[device] if device else None)
    future.set_result(value)
    return future


class Work(dist.Work):
    """A call that has finished already. PyTorch's C++ reaches only `wait` and `get_future`."""

    outputs: Sequence[Tensor] = ()
    _source: int | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[list[Tensor]]:
        return _ready(list(self.outputs))

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except dist.DistBackendError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.outputs)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        self.wait()
        if self._source is None:
            raise ValueError("only a receive has a source rank")
        return self._source

    def source_rank(self) -> int:
        return self._source_rank()


# What a blocking call returns. `None` would crash a caller in C++.
DONE = Work()


class HostWork(Work):
    """A call whose end the host waits for. `finish` then runs once, on the first thread to notice."""

    _future: Future[list[Tensor]] | None = None

    def __init__(
        self,
        ending: Ending,
        completer: Completer,
        handle: _native.Handle,
        outputs: Sequence[Tensor],
        finish: Callable[[], None] | None,
        is_transfer: bool = False,
    ) -> None:
        super().__init__()
        self._handle, self.outputs, self._finish, self._is_transfer = handle, outputs, finish, is_transfer
        self._ending, self._finishing = ending, threading.Lock()
        self._completer, self._calls = completer, completer.calls

    def _wait(self, timeout: timedelta | None) -> None:
        try:
            # To PyTorch, zero and below mean no limit.
            self._source = self._handle.wait(
                timeout.total_seconds() if timeout and timeout.days >= 0 else None
            )
        except (Error, TimeoutError) as error:
            if not self._completer.is_this_thread():  # Nobody may ever look at a future.
                self._ending.note(error)
            raise translate(error) from error

    def wait(self, timeout: timedelta | None = None) -> bool:
        if profiler._is_profiler_enabled and not self._handle.done():
            with profiler.record_function("oxcl:wait"):
                self._wait(timeout)
        else:
            self._wait(timeout)
        with self._finishing:
            if self._finish is not None:
                self._finish()
                self._finish = None
        return True

    def is_completed(self) -> bool:
        done = self._handle.done()
        if done and self._finish is not None:
            with contextlib.suppress(Error, dist.DistBackendError):
                self._handle.wait()  # A fault stops here, so that it does not count as reported.
                self.wait()
        return done

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is not None:
            return self._future
        # An exception set on a future is taken for its value by DDP. One raised in a callback is not.
        finished: Future[None] = Future()
        future: Future[list[Tensor]] = finished.then(lambda _: self.result())
        # A callback that waits for this future would otherwise block the thread that has to complete it.
        waits = self._completer.is_this_thread() and not self._is_transfer
        if waits or self._handle.done() or sys._getframe(1).f_globals.get("__name__") == _POWER_SGD:
            finished.set_result(None)
        else:
            self._completer.after(self._handle, self._calls, lambda: finished.set_result(None))
        self._future = future
        return future


class CudaWork(HostWork):
    """A collective on the group's stream. Waiting makes the current stream wait, and not the host.

    The engine holds the tensors until the GPU is done, so the caching allocator cannot hand them out sooner.
    """

    def __init__(
        self,
        ending: Ending,
        completer: Completer,
        handle: _native.Handle,
        outputs: Sequence[Tensor],
        finish: Callable[[], None] | None,
        stream: torch.cuda.Stream,
    ) -> None:
        super().__init__(ending, completer, handle, outputs, None)
        self._stream = stream
        if finish is not None:
            with torch.cuda.stream(stream):
                finish()
        self._end = stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._handle.done() or (timeout and timeout.days >= 0):
            self._wait(timeout)
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)
        return True

    def is_completed(self) -> bool:
        return self._handle.done() and bool(self._end.query())

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # The future notes where the current stream is, and its users' streams wait for that.
            with torch.cuda.stream(self._stream):
                self._future = _ready(self.result(), self._stream.device)
        return self._future


class JoinedWork(Work):
    """Several calls as one."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works
        self.outputs = [output for work in works for output in work.outputs]

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Future[list[Tensor]]:
        if self._works and all(isinstance(work, CudaWork) for work in self._works):
            last: Any = self._works[-1]
            with torch.cuda.stream(last._stream):
                return _ready(self.result(), last._stream.device)
        every: Any = torch.futures.collect_all([work.get_future() for work in self._works])
        future: Future[list[Tensor]] = every.then(lambda _: self.result())
        return future
