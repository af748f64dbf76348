"""Closes communicators without losing a failure, and stops our threads before the interpreter goes."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from . import _native
from .errors import Error, FaultError


class Ending:
    """What closing a communicator has to know. As a context, it notes a fault on its way to the program."""

    def __init__(self) -> None:
        self.is_known = False  # The program has seen the communicator fail, or has made it fail.
        self._receives: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note(self, error: BaseException | None) -> None:
        if isinstance(error, FaultError):
            self.is_known = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self.note(error)

    def add_receive(self, owner: Any) -> None:
        """`owner` holds the receive's `_handle`."""
        self._receives[id(owner)] = owner

    def close(self, core: _native.Communicator, exiting: bool = False) -> None:
        # The extension counts a receive as unfinished until it is waited for, and would cut the close short.
        for reference in self._receives.valuerefs():
            if (owner := reference()) is not None and owner._handle.done():
                with contextlib.suppress(RuntimeError):  # Closing raises a fault again.
                    owner._handle.wait()
        core.close(exiting=exiting)

    def close_for_news(self, core: _native.Communicator, exiting: bool = False) -> str | None:
        """Closes, and returns the failure instead of raising it, unless the program knows of it."""
        try:
            self.close(core, exiting)
        except Error as error:
            if isinstance(error, FaultError):
                # Ctrl-C aborts as well. Only an abort by the close itself is news.
                own = (error.cause, error.ranks) == ("aborted", [core.rank])
                if self.is_known or (own and "calls unfinished" not in str(error)):
                    return None
            return f"oxcl: {error}"
        return None


communicators: weakref.WeakKeyDictionary[_native.Communicator, Ending] = weakref.WeakKeyDictionary()
# Run once no call is in flight any more.
afterwards: list[Callable[[], None]] = []


def leave() -> None:
    """The package's exit handler calls this."""
    news = [ending.close_for_news(core, exiting=True) for core, ending in list(communicators.items())]
    for stop in afterwards:
        stop()
    # Last, because a filter can turn a warning into an exception.
    for text in filter(None, news):
        warnings.warn(text, RuntimeWarning, stacklevel=1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=communicators.clear)
