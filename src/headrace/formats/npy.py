"""NumPy's `.npy` files. A record is an entry of the first axis: an array, a number, or with fields, a dict."""

import functools
import itertools
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.arrow import record_batch
from headrace.datasets.logical_plan import Batch, Shape
from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.errors import InputError, UsageError
from headrace.formats.tokens import Tokens
from headrace.storage.byte_source import ByteSource, ByteSources, byte_source
from headrace.storage.npy_header import HEADER_BYTES, Header, read_header
from headrace.storage.objects.store import concurrently
from headrace.tables.data import RecordData
from headrace.tables.mapping import MappedFiles, mapping_of
from headrace.tables.record_format import TableFormat
from headrace.tables.schemas import chosen, reading
from headrace.tables.stores import in_groups


class Npy(TableFormat):
    name, title, suffixes, magic = "npy", "NumPy", (".npy",), (b"\x93NUMPY",)
    cached_as_is = True

    def as_tokens(self, paths: Sequence[Path], column: object) -> tuple[TableFormat, bool] | None:
        header = _header(byte_source(paths[0]), threading.Lock())
        return None if header.dtype.names else Tokens().as_tokens(paths, column)

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        if not sources.mappable:
            headers = concurrently(functools.partial(_header, parsing=threading.Lock()), list(sources), sources.at_once)
            if not any(header.fortran for header in headers):
                return _RangeStore(sources, headers, columns).as_data(MappedFiles())
            sources.note_copy("in Fortran's order, a row is spread over the whole file", "all of it")
        if not (mapping := mapping_of(sources)).complete:
            mapping.fill(sources.whole())
        return NpyStore(sources, [_mapped(source, mapping) for source in sources], columns).as_data(mapping)


class NpyStore:
    """The rows of some arrays of one type and shape, one from each file."""

    def __init__(self, sources: ByteSources, arrays: Sequence[NDArray[Any]], columns: Sequence[str] | None) -> None:
        self._sources, self._arrays = sources, arrays
        first = self._arrays[0]
        self._dtype, self._shape = first.dtype.newbyteorder("="), first.shape[1:]
        for source, array in zip(sources, self._arrays, strict=True):
            if (array.dtype.newbyteorder("="), array.shape[1:]) != (self._dtype, self._shape):
                raise InputError(
                    f"The files differ: a row of {source} is {array.dtype} of shape {array.shape[1:]}, and one of "
                    f"{sources[0]} is {first.dtype} of shape {self._shape}. Read them separately."
                )
        fields = first.dtype.names
        if columns and not fields:
            raise UsageError(f"{sources[0]} holds a plain array, which has no columns. Leave out columns=.")
        self._names = fields and [fields[at] for at in chosen(fields, columns, sources[0])]
        self._starts = np.cumsum([0, *map(len, self._arrays)])

    def as_data(self, mapping: MappedFiles) -> RecordData:
        return RecordData(
            int(self._starts[-1]),
            store=self,
            mapping=mapping,
            sources=self._sources,
            store_bytes=sum(array.nbytes for array in self._arrays),
            row_type=f"{self._dtype}" + f" of shape {self._shape}" * bool(self._shape),
        )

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
        return NpyStore(self._sources, [np.array(array) for array in self._arrays], self._names)

    def _checked(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the array, unless it holds text of which NumPy would make a broken string."""
        for name in array.dtype.names or ():
            self._checked(array[name])
        if array.dtype.kind == "U" and np.frombuffer(array.tobytes(), np.uint32).max(initial=0) > sys.maxunicode:
            files = f"{self._sources[0]}{' or a file after it' * (len(self._sources) > 1)}"
            raise InputError(f"{files} is damaged: its text holds a number that is no character. Copy it again.")
        return array

    def _parts(self, rows: Indices, size: int) -> list[NDArray[Any]]:
        return [self._take(part) for part in in_groups(rows, size)]

    def _take(self, rows: Indices) -> NDArray[Any]:
        if len(self._arrays) == 1:
            return self._arrays[0][rows].astype(self._dtype, copy=False)
        files = np.searchsorted(self._starts, rows, side="right") - 1
        taken = np.empty((len(rows), *self._shape), self._dtype)
        for file in np.unique(files).tolist():
            here = np.flatnonzero(files == file)
            taken[here] = self._arrays[file][rows[here] - self._starts[file]]
        return taken


def _rows_of(array: NDArray[Any]) -> list[Any]:
    return [row.copy() for row in array] if array.ndim > 1 else list(array)


def _column(array: NDArray[Any]) -> Any:
    return array.tolist() if array.dtype.kind in "US" else np.ascontiguousarray(array)


def _header(source: ByteSource, parsing: threading.Lock) -> Header:
    with reading(source, "its start"):
        start, size = source.read(0, HEADER_BYTES), source.size
    with parsing:  # It holds warnings off meanwhile, and two threads that overlap in that leave them off for good.
        return read_header(start, size, source)


def _mapped(source: ByteSource, mapping: MappedFiles) -> NDArray[Any]:
    with mapping.opening(source) as buffer:
        return read_header(buffer[: min(HEADER_BYTES, buffer.size)].to_pybytes(), buffer.size, source).array(buffer)


class _RangeStore(NpyStore):
    """A store that reads rows by ranges. Its arrays have the files' shapes and types, and no content."""

    def __init__(self, sources: ByteSources, headers: Sequence[Header], columns: Sequence[str] | None) -> None:
        super().__init__(sources, [np.broadcast_to(np.zeros((), h.dtype), h.shape) for h in headers], columns)
        self._headers = headers

    def loaded(self) -> NpyStore:
        arrays = [np.empty(header.shape, header.dtype) for header in self._headers]
        files = zip(self._sources, self._headers, arrays, strict=True)
        self._sources.read_many([(source, header.offset, _bytes_of(array)) for source, header, array in files])
        return NpyStore(self._sources, arrays, self._names)

    def _parts(self, rows: Indices, size: int) -> list[NDArray[Any]]:
        return [part.copy() for part in in_groups(self._take(rows), size)]

    def _take(self, rows: Indices) -> NDArray[Any]:
        wanted, places = np.unique(rows, return_inverse=True)
        files = np.searchsorted(self._starts, wanted, side="right") - 1
        taken, reads, runs = np.empty((len(wanted), *self._shape), self._dtype), [], []
        edges = np.flatnonzero((np.diff(wanted, prepend=-2) != 1) | (np.diff(files, prepend=-1) != 0))
        for first, last in itertools.pairwise([*edges.tolist(), len(wanted)]):
            header, row = self._headers[files[first]], int(wanted[first] - self._starts[files[first]])
            runs.append((run := taken[first:last], header.dtype))
            reads.append((self._sources[files[first]], header.offset + row * run[:1].nbytes, _bytes_of(run)))
        self._sources.read_many(reads)
        for run, stored in runs:
            if stored != self._dtype:  # In the other byte order.
                run[...] = run.view(stored).astype(self._dtype)
        return taken[places]


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
