"""Hints for every communicator that this process makes from now on.

A variable in the environment wins over these, and a communicator's own hints over both.
"""

from ._tuning import Tuning

__all__ = ["clear", "get", "reset", "set"]

_process = Tuning(None)
set = _process.set_hint
get = _process.get_hint
reset = _process.reset_hint
clear = _process.clear_hints
