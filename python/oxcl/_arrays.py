"""Finds the memory of any object that offers DLPack or the buffer protocol."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from . import _native
from ._regions import Region, Side, cut
from .errors import InvalidArgumentError

_HOST, _CUDA = (1, 3), (2, 13)  # DLPack's device types: plain and pinned; device and managed
_LEGACY_STREAM = 1
_FORMATS = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float", ("Zf", "Zd", "F", "D"): "complex"}

_element = functools.cache(_native.Element)


def stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    return int(getattr(stream, "ptr", getattr(stream, "cuda_stream", stream)))


def _current_stream(array: Any) -> int:
    """The stream on which the array's own library queues its work."""
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(array.device.id).ptr)
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    return 0


def _is_current(stream: int, array: Any) -> bool:
    return (stream or _LEGACY_STREAM) == (_current_stream(array) or _LEGACY_STREAM)


@functools.cache
def _format_name(code: str, size: int) -> str:
    code = code.lstrip("@=<" if sys.byteorder == "little" else "@=>!")
    if "O" in "".join(code.split(":")[::2]):
        raise InvalidArgumentError("the buffer holds Python objects, which mean nothing to another process")
    kinds = (kind for codes, kind in _FORMATS.items() if code in tuple(codes))
    return "bool" if code == "?" else next((f"{kind}{8 * size}" for kind in kinds), f"format {code}")


class Arrays:
    """The arrays of one call. A strided one is replaced by a contiguous copy until `write_back`."""

    def __init__(self, stream: Any, may_copy: bool = True) -> None:
        self.stream, self._may_copy = stream_handle(stream), may_copy
        self._given = self.stream
        self.on_device = False
        self.copies: list[tuple[Any, Any]] = []

    def _export(self, array: Any) -> tuple[object, int | None, tuple[int, int, str, int, bool, bool]]:
        """The owner, the stream, and what `describe_dlpack` returns."""
        device = array.__dlpack_device__()[0] if hasattr(array, "__dlpack_device__") else None
        if device is None or (device in _HOST and hasattr(array, "__array_interface__")):
            return self._export_buffer(array)
        if device not in _HOST + _CUDA:
            raise InvalidArgumentError(f"the array is on DLPack device type {device}, not the host or CUDA")
        stream, where = None, {}
        if device in _CUDA:
            stream = self.stream = _current_stream(array) if self.stream is None else self.stream
            self.on_device, where = True, {"stream": stream or _LEGACY_STREAM}
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **where)
        except TypeError:
            capsule = array.__dlpack__(**where)
        return capsule, stream, _native.describe_dlpack(capsule)

    @staticmethod
    def _export_buffer(array: Any) -> tuple[object, None, tuple[int, int, str, int, bool, bool]]:
        name = None
        try:
            view = memoryview(array)
        except TypeError:
            raise TypeError(f"{type(array).__name__} offers neither DLPack nor the buffer protocol") from None
        except ValueError:
            # NumPy exports no dates, and none of the types that other packages add, such as bfloat16.
            if array.dtype.hasobject:
                raise
            view, name = memoryview(array.view(f"V{array.itemsize}")), array.dtype.name
        size = view.itemsize
        name = name or _format_name(view.format, size)
        address, count = _native.buffer_address(view), view.nbytes // max(size, 1)
        return view, None, (address, count, name, size, view.c_contiguous, not view.readonly)

    def region(self, array: Any, writes: bool) -> tuple[Region, int]:
        """The array's memory, and its item size."""
        owner, stream, (address, count, name, size, contiguous, writable) = self._export(array)
        if writes and not writable:
            raise InvalidArgumentError(f"the call writes to a {type(array).__name__} that is read-only")
        if not contiguous:
            if not self._may_copy:
                raise InvalidArgumentError(f"the {type(array).__name__} is strided, and must be contiguous")
            if stream is not None and self._given is not None and not _is_current(self._given, array):
                raise InvalidArgumentError(
                    f"a strided {type(array).__name__} is copied on its library's current stream, so it "
                    "takes no other: make that stream current, or the array contiguous"
                )
            copier = getattr(array, "contiguous", None) or getattr(array, "copy", None)
            if copier is not None:
                copy = copier()
                owner, stream, (address, count, name, size, contiguous, _) = self._export(copy)
                self.copies += [(array, copy)] if writes else []
            if not contiguous:
                raise InvalidArgumentError(f"the {type(array).__name__} is strided, and cannot be copied")
        return (owner, address, count, _element(name, size), stream), size

    def side(self, array: Any, writes: bool, counts: Sequence[int] | None = None) -> Side:
        """An array, whole or cut into `counts`, or a list of arrays with one for each rank."""
        if isinstance(array, list | tuple):
            if counts is not None:
                raise InvalidArgumentError("a list of arrays takes no counts")
            return [self.region(each, writes)[0] for each in array]
        region, size = self.region(array, writes)
        return region if counts is None else cut(region, size, counts)

    def write_back(self) -> None:
        while self.copies:
            array, copy = self.copies.pop()
            array[...] = copy
