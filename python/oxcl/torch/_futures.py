"""The thread that completes a group's futures, so that the engine's threads never need the interpreter."""

import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from .. import _exit, _native

_STOP = 0
# Seconds that a callback may sleep outside oxcl before another thread goes on with the later ones.
_LONGEST_SLEEP = 2.0


def _is_in_oxcl(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    return frame is None or frame.f_globals.get("__name__", "").partition(".")[0] == "oxcl"


def _seconds_worked(thread: int) -> float:
    has_clock = hasattr(time, "pthread_getcpuclockid")
    return time.clock_gettime(time.pthread_getcpuclockid(thread)) if has_clock else 0.0


class Completer:
    """Runs callbacks one at a time, in the order in which their calls finish."""

    def __init__(self) -> None:
        # The collectives that the group has been given, by any thread.
        self.calls = 0
        # The token of the callback that is running, if any.
        self.running = _STOP
        # What `calls` is unless another thread has made a call since that callback's own.
        self._expected = 0
        self._finished = _native.Finished()
        self._callbacks: dict[int, tuple[Callable[[], None], int]] = {}
        self._tokens = itertools.count(_STOP + 1)
        self._starting = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def after(self, handle: _native.Handle, calls: int, callback: Callable[[], None]) -> None:
        """Has the thread run `callback` once the call has finished that brought the count to `calls`."""
        with self._starting:
            if self._thread is None:
                self._replace_thread()
                threading.Thread(target=self._relieve, name="oxcl-futures-relief", daemon=True).start()
                _started.add(self)
        token = next(self._tokens)
        self._callbacks[token] = callback, calls
        handle.watch(self._finished, token)

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def count_call(self) -> None:
        self.calls += 1
        self._expected += self.is_this_thread()

    def is_overtaken(self) -> bool:
        """Whether this is a callback whose calls race with another thread's, so ranks may differ in order."""
        return self.is_this_thread() and self.calls != self._expected

    def _replace_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="oxcl-futures", daemon=True)
        self._thread.start()

    def _relieve(self) -> None:
        """A callback that waits for a later future would otherwise hang. Inside oxcl, every wait ends."""
        token, worked = _STOP, 0.0
        while not self._stopping.wait(_LONGEST_SLEEP):
            thread, running = self._thread and self._thread.ident, self.running
            if not (thread and running and self._callbacks) or _is_in_oxcl(thread):
                token = _STOP
                continue
            before, worked = worked, _seconds_worked(thread)
            if running == token and worked - before < _LONGEST_SLEEP / 20:
                self._replace_thread()
                running = _STOP
            token = running

    def _serve(self) -> None:
        while self.is_this_thread() and (token := self._finished.get()) != _STOP:
            callback, self._expected = self._callbacks.pop(token)
            self.running = token
            try:
                callback()
            except Exception:  # Other futures still depend on this thread.
                traceback.print_exc()
            if self.running == token:
                self.running = _STOP
            del callback

    def stop(self) -> None:
        """Ends the thread, once it has run the callbacks of the calls that have finished."""
        self._stopping.set()
        if self in _started and self._thread is not None:
            self._finished.put(_STOP)
            if not self.is_this_thread():
                self._thread.join(timeout=10)


def _stop_all() -> None:
    for completer in list(_started):
        completer.stop()


_started: weakref.WeakSet[Completer] = weakref.WeakSet()
_exit.afterwards.append(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)
