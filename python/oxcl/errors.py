"""What oxcl raises."""

from collections.abc import Sequence
from typing import Literal

__all__ = ["Cause", "Error", "FaultError", "InvalidArgumentError", "StartupError", "UnavailableError"]

Cause = Literal["dead", "silent", "late", "mismatch", "closed", "aborted", "broken"]


class Error(RuntimeError):
    """Any failure of oxcl."""


class InvalidArgumentError(Error, ValueError):
    """An argument, variable or hint was refused. No buffer has changed, and the communicator is usable."""


class UnavailableError(Error):
    """A backend, or a library that it needs, cannot be used here."""


class StartupError(Error):
    """The ranks could not form a communicator. `ranks` are those at fault, where they are known."""

    ranks: list[int]

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class FaultError(Error):
    """A call failed between ranks. The communicator fails every later call with the same cause.

    `ranks` are at fault, in the way that `cause` says. `call` is the call that failed on this rank, and
    `context` the training context when it was made.
    """

    cause: Cause
    ranks: list[int]
    call: str | None
    context: str | None

    def __init__(
        self,
        message: str,
        cause: Cause = "broken",
        ranks: Sequence[int] = (),
        call: str | None = None,
        context: str | None = None,
    ) -> None:
        super().__init__(message)
        self.cause, self.ranks, self.call, self.context = cause, list(ranks), call, context
