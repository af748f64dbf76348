"""Hints for every communicator that this process makes from now on.

A variable in the environment wins over these, and a communicator's own hints over both.
"""

from . import _native

__all__ = ["Value", "clear", "get", "reset", "set"]

Value = str | int | float | bool


def _text(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def set(key: str, value: Value) -> None:
    """Sets a hint. An unknown key or a bad value is refused."""
    _native.set_hint(key, _text(value))


def get(key: str) -> str | None:
    """A hint's value, if it is set."""
    return _native.get_hint(key)


def reset(key: str) -> None:
    """Removes a hint."""
    _native.set_hint(key, None)


def clear() -> None:
    """Removes all hints."""
    _native.clear_hints()
