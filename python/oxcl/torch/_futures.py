"""The thread that completes futures, so that the engine's threads never need the interpreter."""

import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from .. import _exit, _native

_STOP = 0
# Seconds that a callback may sleep outside oxcl before another thread goes on with the later ones.
_LONGEST_SLEEP = 2.0


def _place(thread: threading.Thread) -> tuple[int, int, float] | None:
    """What stays the same while `thread` sleeps. None inside oxcl, where every wait ends."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or frame.f_globals.get("__name__", "").partition(".")[0] == "oxcl":
        return None
    has_clock = hasattr(time, "pthread_getcpuclockid")
    worked = time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) if has_clock else 0.0
    return id(frame), frame.f_lasti, worked


class _Completer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._finished = _native.Finished()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._tokens = itertools.count(_STOP + 1)
        self._starting = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def after(self, handle: _native.Handle, callback: Callable[[], None]) -> None:
        """Has the thread run `callback` once the call has finished."""
        with self._starting:
            if self._thread is None:
                self._replace_thread()
                threading.Thread(target=self._relieve, name="oxcl-futures-relief", daemon=True).start()
        token = next(self._tokens)
        self._callbacks[token] = callback
        handle.watch(self._finished, token)

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _replace_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="oxcl-futures", daemon=True)
        self._thread.start()

    def _relieve(self) -> None:
        """One thread keeps callbacks in order, but would hang in one that waits for a later future."""
        before = None
        while not self._stopping.wait(_LONGEST_SLEEP):
            place = _place(self._thread) if self._thread and self._callbacks else None
            if place is not None and place == before:
                self._replace_thread()
            before = place

    def _serve(self) -> None:
        while self.is_this_thread() and (token := self._finished.get()) != _STOP:
            try:
                self._callbacks.pop(token)()
            except Exception:  # Other futures still depend on this thread.
                traceback.print_exc()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._finished.put(_STOP)
            self._thread.join(timeout=10)


completer = _Completer()
_exit.afterwards.append(completer.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=completer.reset)
