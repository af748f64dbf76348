"""The tuning of one communicator, or of those that the process has yet to make."""

import json
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from . import _native
from .errors import InvalidArgumentError

Value = str | int | float | bool
Path = str | PathLike[str]
_MOST_BYTES = 2**64 - 1


def text_of(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


@dataclass(frozen=True)
class Explanation:
    """What would run a call. A `backend` or `channels` of `None` is left open. `str` says it all."""

    backend: str | None
    algorithm: str
    protocol: str
    channels: int | None
    keeps_order: bool
    predicted_us: float
    reasons: dict[str, str]
    passed_over: list[str]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


class Tuning:
    """On a communicator, a change waits for started collectives, and all ranks make it at the same point."""

    def __init__(self, core: _native.Communicator | None) -> None:
        self._core = _native.Tuning(core)

    def set_hint(self, key: str, value: Value) -> None:
        """Sets a hint. An unknown key or a bad value is refused."""
        self._core.set_hint(key, text_of(value))

    def get_hint(self, key: str) -> str | None:
        """A hint's value, if it is set."""
        return self._core.get_hint(key)

    def reset_hint(self, key: str) -> None:
        """Removes a hint."""
        self._core.set_hint(key, None)

    def clear_hints(self) -> None:
        """Removes all hints."""
        self._core.clear_hints()

    def load_file(self, path: Path) -> None:
        """Reads a tuner file, in place of any other."""
        self._core.load_file(path)

    def set_override(
        self,
        kind: str,
        min_bytes: int = 0,
        max_bytes: int | None = None,
        *,
        algorithm: str | None = None,
        protocol: str | None = None,
        channels: int | None = None,
    ) -> None:
        """Chooses for one kind of call, such as "all-reduce", in a range of sizes that includes both ends."""
        most = _MOST_BYTES if max_bytes is None else max_bytes
        if min(min_bytes, most, channels or 0) < 0:
            raise InvalidArgumentError("sizes and channels cannot be negative")
        self._core.set_override(kind, (min_bytes, most), algorithm, protocol, channels)

    def overrides(self) -> list[dict[str, Any]]:
        """The overrides, oldest first."""
        return list(json.loads(self._core.overrides()))

    def reset_override(self, kind: str) -> None:
        """Removes the overrides for one kind of call."""
        self._core.reset_overrides(kind)

    def clear_overrides(self) -> None:
        """Removes all overrides."""
        self._core.reset_overrides(None)

    def explain(
        self,
        kind: str,
        nbytes: int,
        *,
        dtype: str = "float32",
        op: str = "sum",
        gpu: bool = False,
        ranks: int = 1,
        hosts: int = 1,
    ) -> Explanation:
        """What would run a call whose larger buffer has `nbytes`. A communicator knows its own ranks."""
        if min(nbytes, ranks, hosts) < 0:
            raise InvalidArgumentError("sizes, ranks and hosts cannot be negative")
        text, fields = self._core.explain((kind, nbytes, dtype, op), gpu, (ranks, hosts))
        return Explanation(**json.loads(fields), _text=text)

    def save_checkpoint(self, path: Path) -> None:
        """Replaces the file, atomically, with the training context and the hints and rules in force."""
        self._core.save_checkpoint(path)

    def load_checkpoint(self, path: Path) -> None:
        """Restores the training context, the hints and the rules. A damaged file changes nothing."""
        self._core.load_checkpoint(path)
