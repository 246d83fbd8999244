"""`.npy` files, whose rows are fetched by ranges."""

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.permutation import Indices
from headrace.formats.npy import NpyStore
from headrace.storage.npy_header import HEADER_BYTES, Header, read_header
from headrace.storage.objects.mirror import Mirror
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.remote import Remote
from headrace.storage.objects.spans import RangeRead
from headrace.storage.objects.store import concurrently
from headrace.tables.stores import in_groups


def open_npy(remote: Remote, columns: Sequence[str] | None) -> NpyStore:
    headers = concurrently(functools.partial(_header, parsing=threading.Lock()), remote.paths)
    if not any(header.fortran for header in headers):
        return _FetchingStore(remote, headers, columns)
    remote.ranges.mirror = mirror = Mirror(remote.paths)
    mirror.fill(remote.whole(remote.paths))
    remote.notes.append(remote.copy_note("in Fortran's order, a row is spread over the whole file", "all of it"))
    arrays = [header.array(mirror.view(path)) for path, header in zip(remote.paths, headers, strict=True)]
    return NpyStore(remote.paths, arrays, columns)


def _header(path: ObjectPath, parsing: threading.Lock) -> Header:
    with path.open() as file:
        start, size = file.read(HEADER_BYTES), path.stat().st_size
    with parsing:  # It holds warnings off meanwhile, and two threads that overlap in that leave them off for good.
        return read_header(start, size, path)


class _FetchingStore(NpyStore):
    """Its arrays have the files' shapes and types, and no content."""

    def __init__(self, remote: Remote, headers: Sequence[Header], columns: Sequence[str] | None) -> None:
        super().__init__(remote.paths, [np.broadcast_to(np.zeros((), h.dtype), h.shape) for h in headers], columns)
        self._remote, self._headers = remote, headers

    def loaded(self) -> NpyStore:
        arrays = [np.empty(header.shape, header.dtype) for header in self._headers]
        files = zip(self._remote.paths, self._headers, arrays, strict=True)
        self._remote.ranges.read([RangeRead(path, header.offset, _bytes_of(array)) for path, header, array in files])
        return NpyStore(self._remote.paths, arrays, self._names)

    def _parts(self, rows: Indices, size: int) -> list[NDArray[Any]]:
        return [part.copy() for part in in_groups(self._take(rows), size)]

    def _take(self, rows: Indices) -> NDArray[Any]:
        wanted, places = np.unique(rows, return_inverse=True)
        files = np.searchsorted(self._starts, wanted, side="right") - 1
        taken, reads, runs = np.empty((len(wanted), *self._shape), self._dtype), list[RangeRead](), []
        edges = np.flatnonzero((np.diff(wanted, prepend=-2) != 1) | (np.diff(files, prepend=-1) != 0))
        for first, last in itertools.pairwise([*edges.tolist(), len(wanted)]):
            header, row = self._headers[files[first]], int(wanted[first] - self._starts[files[first]])
            runs.append((run := taken[first:last], header.dtype))
            reads.append(
                RangeRead(self._remote.paths[files[first]], header.offset + row * run[:1].nbytes, _bytes_of(run))
            )
        self._remote.ranges.read(reads)
        for run, stored in runs:
            if stored != self._dtype:  # In the other byte order.
                run[...] = run.view(stored).astype(self._dtype)
        return taken[places]


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
