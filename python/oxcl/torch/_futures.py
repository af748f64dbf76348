"""The thread that completes futures, so that the engine's threads never need the interpreter."""

import itertools
import os
import threading
import traceback
from collections.abc import Callable

from .. import _exit, _native

_STOP = 0


class _Completer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._finished = _native.Finished()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._tokens = itertools.count(_STOP + 1)
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def after(self, handle: _native.Handle, callback: Callable[[], None]) -> None:
        """Has the thread run `callback` once the call has finished."""
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="oxcl-futures", daemon=True)
                self._thread.start()
        token = next(self._tokens)
        self._callbacks[token] = callback
        handle.watch(self._finished, token)

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _serve(self) -> None:
        while (token := self._finished.get()) != _STOP:
            try:
                self._callbacks.pop(token)()
            except Exception:  # Other futures still depend on this thread.
                traceback.print_exc()

    def stop(self) -> None:
        if self._thread is not None:
            self._finished.put(_STOP)
            self._thread.join(timeout=10)


completer = _Completer()
_exit.afterwards.append(completer.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=completer.reset)
