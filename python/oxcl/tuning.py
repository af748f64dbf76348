"""Overrides, tuner files and checkpoints for every communicator that this process makes from now on.

`Communicator.tuning` has the same for one that exists.
"""

from . import _native
from ._tuning import Explanation, Tuning

__all__ = [
    "Explanation",
    "Tuning",
    "algorithms",
    "clear_overrides",
    "explain",
    "load_checkpoint",
    "load_file",
    "overrides",
    "reset_override",
    "save_checkpoint",
    "set_override",
    "unload_file",
]

_process = Tuning(None)
clear_overrides = _process.clear_overrides
explain = _process.explain
load_checkpoint = _process.load_checkpoint
load_file = _process.load_file
overrides = _process.overrides
reset_override = _process.reset_override
save_checkpoint = _process.save_checkpoint
set_override = _process.set_override


def unload_file() -> None:
    """Undoes `load_file`, or that part of `load_checkpoint`."""
    _native.unload_tuner_file()


def algorithms() -> list[str]:
    """Every algorithm of the `native` backend."""
    return _native.algorithms()
