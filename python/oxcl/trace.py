"""What the communicators of this process have done and are doing, as the dicts of a dump.

Any thread may ask, also while a call is stuck. `docs/tracing.md` has the fields.
"""

import json
from pathlib import Path
from typing import Any

from . import _native

__all__ = ["count", "dump_all", "lookup", "time_gpu_calls", "write"]

State = dict[str, Any]


def dump_all() -> State:
    """The whole process: its communicators, alive or dead, its registered buffers and unfinished puts."""
    return dict(json.loads(_native.dump_all()))


def lookup(id: str) -> State | None:
    """The communicator with this `Communicator.id`, alive or dead."""
    text = _native.lookup(id)
    return None if text is None else dict(json.loads(text))


def count() -> int:
    """How many communicators `dump_all` lists."""
    return _native.count_communicators()


def write() -> Path:
    """Writes this process's dump to `OXCL_TRACE_DIR`, which it returns. The job's other ranks follow."""
    return Path(_native.write_dump())


def time_gpu_calls(every: int | None) -> None:
    """Times one in `every` device calls on the GPU: with 1 all, with 0 none, with `None` the default."""
    _native.time_gpu_calls(every)
