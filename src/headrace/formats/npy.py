"""NumPy's `.npy` files. A record is an entry of the first axis: an array, a number, or with fields, a dict."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.arrow import record_batch
from headrace.datasets.logical_plan import Batch, Shape
from headrace.datasets.permutation import Indices
from headrace.errors import InputError, UsageError
from headrace.formats.mapped import Maps
from headrace.formats.schemas import chosen
from headrace.storage.npy_header import HEADER_BYTES, read_header
from headrace.tables.stores import in_groups


class NpyStore:
    def __init__(self, paths: Sequence[Path], arrays: Sequence[NDArray[Any]], columns: Sequence[str] | None) -> None:
        self._paths, self.arrays = paths, arrays
        first = self.arrays[0]
        self._dtype, self._shape = first.dtype.newbyteorder("="), first.shape[1:]
        for path, array in zip(paths, self.arrays, strict=True):
            if (array.dtype.newbyteorder("="), array.shape[1:]) != (self._dtype, self._shape):
                raise InputError(
                    f"The files differ: a row of {path} is {array.dtype} of shape {array.shape[1:]}, and one of "
                    f"{paths[0]} is {first.dtype} of shape {self._shape}. Read them separately."
                )
        fields = first.dtype.names
        if columns and not fields:
            raise UsageError(f"{paths[0]} holds a plain array, which has no columns. Leave out columns=.")
        self._names = fields and [fields[at] for at in chosen(fields, columns, paths[0])]
        self._starts = np.cumsum([0, *map(len, self.arrays)])
        self.length = int(self._starts[-1])
        self.row_type = f"{self._dtype}" + f" of shape {self._shape}" * bool(self._shape)

    def values(self, rows: Indices) -> list[Any]:
        taken = self._checked(self._take(rows))
        if not self._names:
            return _rows_of(taken)
        columns = [_rows_of(taken[name]) for name in self._names]
        return [dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True)]

    def batches(self, rows: Indices, batch: Batch, shape: Shape) -> list[Any]:
        parts = list(map(self._checked, self._parts(rows, batch.size)))
        if not self._names:
            return [_column(part) for part in parts]
        batches = [{name: _column(part[name]) for name in self._names} for part in parts]
        return [record_batch(each) for each in batches] if shape.kind == "arrow" else batches

    def loaded(self) -> "NpyStore":
        return NpyStore(self._paths, [np.array(array) for array in self.arrays], self._names)

    def _checked(self, array: NDArray[Any]) -> NDArray[Any]:
        """NumPy would make a broken string of it."""
        for name in array.dtype.names or ():
            self._checked(array[name])
        if array.dtype.kind == "U" and np.frombuffer(array.tobytes(), np.uint32).max(initial=0) > sys.maxunicode:
            files = f"{self._paths[0]}{' or a file after it' * (len(self._paths) > 1)}"
            raise InputError(f"{files} is damaged: its text holds a number that is no character. Copy it again.")
        return array

    def _parts(self, rows: Indices, size: int) -> list[NDArray[Any]]:
        return [self._take(part) for part in in_groups(rows, size)]

    def _take(self, rows: Indices) -> NDArray[Any]:
        if len(self.arrays) == 1:
            return self.arrays[0][rows].astype(self._dtype, copy=False)
        files = np.searchsorted(self._starts, rows, side="right") - 1
        taken = np.empty((len(rows), *self._shape), self._dtype)
        for file in np.unique(files).tolist():
            here = np.flatnonzero(files == file)
            taken[here] = self.arrays[file][rows[here] - self._starts[file]]
        return taken


def _rows_of(array: NDArray[Any]) -> list[Any]:
    return [row.copy() for row in array] if array.ndim > 1 else list(array)


def _column(array: NDArray[Any]) -> Any:
    return array.tolist() if array.dtype.kind in "US" else np.ascontiguousarray(array)


def mapped(path: Path, maps: Maps) -> NDArray[Any]:
    with maps.opening(path) as buffer:
        return read_header(buffer[: min(HEADER_BYTES, buffer.size)].to_pybytes(), buffer.size, path).array(buffer)
