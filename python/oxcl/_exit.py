"""Stops every thread of ours before the interpreter goes."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable

from . import _native
from .errors import Error

communicators: weakref.WeakSet[_native.Communicator] = weakref.WeakSet()
# Run once no call is in flight any more.
afterwards: list[Callable[[], None]] = []


@atexit.register
def _leave() -> None:
    for communicator in list(communicators):
        with contextlib.suppress(Error):
            communicator.close(exiting=True)
    for stop in afterwards:
        stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=communicators.clear)
