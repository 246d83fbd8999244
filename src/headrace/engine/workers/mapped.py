"""Sends an array that is mapped from a file to a worker process by the file's name."""

import mmap
import os
import sys
from typing import Any

from headrace.storage.mmap_advice import Region, mapped_files
from headrace.transport.pickling import numpy


class MappedArrays:
    """A reducer for `encode`, for one function."""

    def __init__(self) -> None:
        self._array = getattr(sys.modules.get("numpy"), "ndarray", ())
        self._mapped: dict[bytes, list[Region]] | None = None

    def __call__(self, value: Any) -> Any:
        if isinstance(value, self._array) and type(value) in (self._array, numpy().memmap):
            return self._by_name(value)
        return NotImplemented

    def _by_name(self, array: Any) -> Any:
        """Reduce an array to its file's name. A worker then takes no copy, and what it writes is kept."""
        whole = array
        while isinstance(whole.base, self._array):
            whole = whole.base
        if not self._can_be_mapped_again(whole):
            return NotImplemented
        if array is not whole:
            layout = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
            return _view, (whole, type(array), *layout, array.flags.writeable)
        path, order = os.fspath(whole.filename), "F" if whole.flags.fnc else "C"
        mode = "r+" if whole.flags.writeable else "r"
        return _map, (path, os.stat(path).st_ino, whole.dtype, mode, whole.offset, whole.shape, order)

    def _can_be_mapped_again(self, whole: Any) -> bool:
        """Return False for a private mapping, and for one whose file has been removed or replaced."""
        if not (isinstance(whole, numpy().memmap) and isinstance(whole.base, mmap.mmap)):
            return False
        if whole.mode == "c" or not whole.filename:
            return False
        if self._mapped is None:
            self._mapped = mapped_files()
        regions = self._mapped.get(os.fsencode(os.path.realpath(whole.filename)), ())
        return any(start <= whole.ctypes.data < start + size for start, size in regions)


def _map(path: str, inode: int, *layout: Any) -> Any:
    if os.stat(path).st_ino != inode:
        raise OSError(f"{path} has been replaced since it was mapped")
    return numpy().memmap(path, *layout)


def _view(whole: Any, kind: type, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    view = numpy().ndarray(shape, dtype, whole.ravel("K").view("u1"), offset, strides).view(kind)
    view.flags.writeable &= writeable
    return view
