"""What the program says about its training run. It is one per process, and appears in records and errors."""

from dataclasses import dataclass

from . import _native

__all__ = ["Training", "clear", "current", "set_field", "set_job", "set_step"]


@dataclass(frozen=True)
class Training:
    """The training context at one moment."""

    job: str | None
    step: int | None
    fields: dict[str, str]


def set_job(name: str) -> None:
    """Sets the job's name, of up to 1024 bytes."""
    _native.set_job(name)


def set_step(step: int) -> None:
    """Sets the training step."""
    _native.set_step(step)


def set_field(key: str, value: object) -> None:
    """Sets one of up to 64 fields to `str(value)`, or removes it with `None`."""
    _native.set_field(key, None if value is None else str(value))


def current() -> Training:
    """The context now."""
    return Training(*_native.current_training())


def clear() -> None:
    """Forgets the name, the step and all fields."""
    _native.clear_training()
