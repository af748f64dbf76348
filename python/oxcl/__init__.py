"""Collective communication for distributed training, on CPUs and GPUs.

With PyTorch, call `torch.distributed.init_process_group("oxcl")`. Without it, make a `Communicator`.
"""

import atexit
import sys
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "CallRecord",
    "Communicator",
    "Error",
    "FaultError",
    "InvalidArgumentError",
    "Pending",
    "StartupError",
    "UnavailableError",
    "Window",
    "build_info",
    "hints",
    "trace",
    "training",
    "tuning",
    "unique_id",
]


# Handlers run last to first, so those that the program registers after this import can still communicate.
@atexit.register
def _leave() -> None:
    if module := sys.modules.get(f"{__name__}._exit"):
        module.leave()


if TYPE_CHECKING:
    from . import hints, trace, training, tuning
    from ._calls import Pending
    from ._communicator import CallRecord, Communicator, build_info, unique_id
    from ._window import Window
    from .errors import Error, FaultError, InvalidArgumentError, StartupError, UnavailableError

    __version__: str
else:
    # Every `import torch` imports this package, so nothing is loaded until it is used.
    def __getattr__(name):
        if name == "__version__":
            return import_module("._native", __name__).VERSION
        if name in ("hints", "trace", "training", "tuning"):
            return import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = ".errors" if name.endswith("Error") else "._calls" if name == "Pending" else "._communicator"
        return getattr(import_module(home, __name__), name)

    def __dir__():
        return [*__all__, "__version__"]
