"""Our errors as PyTorch's."""

from torch.distributed import DistBackendError


class RefusedError(DistBackendError, ValueError):
    """An argument was refused. No tensor has changed, and the group is usable."""


def translate(error: Exception) -> DistBackendError:
    """Raise this `from error`, which keeps the fields."""
    # Programs written for Gloo tell a timeout by that word.
    note = " (the timeout has passed)" if getattr(error, "cause", None) == "late" else ""
    return (RefusedError if isinstance(error, ValueError) else DistBackendError)(f"oxcl: {error}{note}")
