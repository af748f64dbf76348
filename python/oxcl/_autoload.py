"""Tells PyTorch the backend's name. This runs inside `import torch`, so it loads nothing and never fails."""

import warnings
from typing import Any


class _Plugins(dict[str, Any]):
    """PyTorch 2.11 gives a group like "cpu:gloo" no default backend if `keys()` shows any plugin at all."""

    def keys(self) -> Any:
        return {name: None for name in self if name != "OXCL"}.keys()


def _create(options: Any, hints: Any) -> Any:
    from .torch._create import create

    return create(options, hints)


def register() -> None:
    try:
        import torch
        import torch.distributed as dist

        if dist.is_available() and "OXCL" not in dist.Backend._plugins:
            dist.Backend.register_backend("oxcl", _create, extended_api=True, devices=["cpu", "cuda"])
            if torch.__version__ < "2.16":
                dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:
        warnings.warn(f"oxcl could not register with PyTorch: {error!r}", stacklevel=2)
