"""Contiguous memory, in the form that the extension takes."""

from collections.abc import Sequence
from itertools import accumulate

from ._native import Element
from .errors import InvalidArgumentError

# The owner, which keeps the memory alive; the address; the count; the type; the CUDA stream, or None.
Region = tuple[object, int, int, Element, int | None]
# A list has one part for each rank.
Side = Region | list[Region] | None


def cut(region: Region, item_size: int, counts: Sequence[int]) -> list[Region]:
    """The parts of `region`, one after another."""
    owner, address, count, element, stream = region
    counts = [int(each) for each in counts]
    if sum(counts) != count or min(counts, default=0) < 0:
        raise InvalidArgumentError(f"parts of {counts} elements do not make up a buffer of {count}")
    starts = accumulate(counts, initial=0)
    return [
        (owner, address + at * item_size, each, element, stream)
        for at, each in zip(starts, counts, strict=False)
    ]
