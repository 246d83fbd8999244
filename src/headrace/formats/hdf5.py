"""HDF5 files, whose datasets are the columns. `arrays.py` makes the table.

h5py runs one call at a time, so it only says where the numbers lie. Those that are stored as they are, or under gzip
and the shuffle filter, are then read here, on any number of threads. h5py decodes the rest.
"""

import array
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from isal import isal_zlib
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import HeadraceError, InputError
from headrace.formats.arrays import ArrayBlocks, ArrayChoice, ArrayShape, StoredArray
from headrace.storage.byte_source import ByteSource, ByteSources, SourceRange
from headrace.storage.objects.retries import StorageError
from headrace.system.extras import need
from headrace.tables.data import RecordData
from headrace.tables.decoded_rows import read_ranges
from headrace.tables.record_format import TableFormat

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for these filters.
_LEAST_CHUNK_BYTES = 2048  # h5py decodes smaller chunks sooner than a loop in Python does.
_LIBRARY_BYTES = 10 << 20  # Its caches of chunks and of metadata.
_PIECE_BYTES = 1 << 20
_SAMPLED_ROWS = 32


class Hdf5(TableFormat):
    name, title, suffixes = "hdf5", "HDF5", (".h5", ".hdf5")
    is_archive = True

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        choice = ArrayChoice(columns)
        tables = [_table(_Hdf5File(sources, file), choice, budget) for file in range(len(sources))]
        if any(isinstance(each, _LibraryArray) and each.shape[0] for table in tables for each in table):
            sources.expect_rereads("h5py reads some of its arrays in small pieces", _PIECE_BYTES)
        return ArrayBlocks(tables, sources, budget).as_data(choice.notes)


class _Hdf5File:
    """One of a source's files, which must stay as it was when it was opened."""

    def __init__(self, sources: ByteSources, number: int) -> None:
        self._sources, self._number, self.source = sources, number, sources[number]
        with self._naming_faults():
            self._version = self.source.version()[::2]

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        h5py = need("h5py", "hdf5", f"Reading {self.source.name}")
        with self._naming_faults(), contextlib.ExitStack() as stack:
            self._check()
            # By name, HDF5 would lock the file, and refuse one that the program has open under other settings.
            yield stack.enter_context(h5py.File(stack.enter_context(self.source.open()), "r"))

    def read(self, starts: Any, sizes: Any) -> NDArray[np.uint8]:
        with self._naming_faults():
            self._check()
        return read_ranges(self._sources, np.full(len(starts), self._number), starts, sizes)

    def _check(self) -> None:
        if self.source.local_path and self.source.version()[::2] != self._version:
            raise InputError(f"{self.source} has changed since it was opened. Call records again.")

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (HeadraceError, StorageError, MemoryError):
            raise
        except Exception as error:  # h5py has no errors of its own.
            raise InputError(
                f"{self.source} cannot be read as HDF5 ({error}). If it is cut short or damaged, copy it again. If its "
                "compression needs a plugin, import hdf5plugin first."
            ) from error


def _table(file: _Hdf5File, choice: ArrayChoice, budget: OpenBudget) -> list[StoredArray]:
    with file.opened() as root:
        listed = dict(_listed(root, "", {root.id}, file.source, choice.stated))
        return [_stored(file, root[name], name, listed[name], budget) for name in choice.among(listed, file.source)]


def _listed(
    group: Any, prefix: str, seen: set[Any], source: ByteSource, stated: Sequence[str] | None
) -> Iterator[tuple[str, ArrayShape]]:
    """Yield the datasets in a group and below it, and follow no link out of the file."""
    import h5py

    for key in group:
        name = prefix + key
        if isinstance(link := group.get(key, getlink=True), h5py.ExternalLink):
            if stated and not any(f"{each}/".startswith(f"{name}/") for each in stated):
                continue
            raise InputError(
                f"In {source}, {name!r} is a link to {link.filename}. Read that file, or choose others with columns=."
            )
        if isinstance(member := group.get(key), h5py.Dataset):
            yield name, ArrayShape(member.shape or (), member.dtype)
        elif isinstance(member, h5py.Group) and member.id not in seen:
            seen.add(member.id)
            yield from _listed(member, f"{name}/", seen, source, stated)


def _stored(file: _Hdf5File, dataset: Any, name: str, listed: ArrayShape, budget: OpenBudget) -> StoredArray:
    import h5py

    if dataset.is_virtual or dataset.external:
        raise InputError(
            f"The array {name!r} of {file.source} lies in other files. Read those, or leave it out with columns=."
        )
    settings = dataset.id.get_create_plist()
    filters = tuple(settings.get_filter(each)[0] for each in range(settings.get_nfilters()))
    is_raw = listed.dtype.kind in "biuf" and dataset.id.get_type() == h5py.h5t.py_create(listed.dtype, logical=True)
    if is_raw and not dataset.file.userblock_size and listed.nbytes:
        if not dataset.chunks and (offset := dataset.id.get_offset()) is not None:
            return _ContiguousArray(file, name, listed, offset)
        is_plain = filters in ((), (_DEFLATE,), (_SHUFFLE,), (_SHUFFLE, _DEFLATE))
        if is_plain and math.prod(dataset.chunks or [0]) * listed.dtype.itemsize >= _LEAST_CHUNK_BYTES:
            return _ChunkedArray(file, name, listed, dataset, filters, budget)
    return _LibraryArray(file, name, listed, dataset)


class _ContiguousArray(StoredArray):
    offset: int

    def __init__(self, file: _Hdf5File, name: str, listed: ArrayShape, offset: int) -> None:
        super().__init__(file.source, name, listed)
        self._file, self.offset = file, offset
        if offset + listed.nbytes > file.source.size:
            raise InputError(f"{file.source} is cut short: its array {name!r} passes its end. Copy it again.")

    def spans(self, start: int, stop: int) -> list[SourceRange]:
        return [(self._file.source, self.offset + start * self.row_bytes, self.offset + stop * self.row_bytes)]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        ((_, first, last),) = self.spans(start, stop)
        return (
            self._file.read(np.array([first]), np.array([last - first])).view(self.dtype).reshape(-1, *self.shape[1:])
        )


class _ChunkedArray(StoredArray):
    """Numbers in chunks whose filters are undone here."""

    def __init__(
        self, file: _Hdf5File, name: str, listed: ArrayShape, dataset: Any, filters: Sequence[int], budget: OpenBudget
    ) -> None:
        super().__init__(file.source, name, listed)
        self._file, self._filters, self._chunk_shape, self._fill = file, filters, dataset.chunks, dataset.fillvalue
        self._size = math.prod(dataset.chunks) * self.dtype.itemsize
        self.chunk_rows, self.chunk_bytes = dataset.chunks[0], 4 * self._size + _PIECE_BYTES
        width, entries = 3 + len(self.shape), array.array("q")
        budget.need(24 * width * dataset.id.get_num_chunks(), f"Listing the chunks of {file.source}")
        dataset.id.chunk_iter(lambda it: entries.extend((it.byte_offset, it.size, it.filter_mask, *it.chunk_offset)))
        chunks = np.frombuffer(entries, np.int64).reshape(-1, width)
        self._chunks = chunks[np.argsort(chunks[:, 3], kind="stable")]  # Offset, size, skipped filters, and corner.
        self._first_rows = self._chunks[:, 3].copy()
        budget.hold(self._chunks.nbytes + self._first_rows.nbytes, f"Listing the chunks of {file.source}")
        if (chunks[:, :2] < 0).any() or (chunks[:, 0] + chunks[:, 1] > file.source.size).any():
            raise InputError(f"{file.source} is cut short: its array {name!r} passes its end. Copy it again.")

    def _within(self, start: int, stop: int) -> NDArray[np.int64]:
        first, last = np.searchsorted(self._first_rows, [start - self.chunk_rows + 1, stop])
        chunks = self._chunks[first:last]
        return chunks[np.argsort(chunks[:, 0])]

    def spans(self, start: int, stop: int) -> list[SourceRange]:
        """Return the runs of chunks that start in these rows. One that began earlier was fetched for those."""
        runs: list[list[int]] = []
        for offset, size, _, row, *_ in self._within(start, stop).tolist():
            if row >= start and runs and runs[-1][1] == offset:
                runs[-1][1] += size
            elif row >= start:
                runs.append([offset, offset + size])
        return [(self._file.source, first, last) for first, last in runs]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        chunks, rows = self._within(start, stop), np.empty((stop - start, *self.shape[1:]), self.dtype)
        bands = (stop - 1) // self.chunk_rows - start // self.chunk_rows + 1
        if len(chunks) < bands * math.prod(
            -(-a // b) for a, b in zip(self.shape[1:], self._chunk_shape[1:], strict=True)
        ):
            rows[...] = self._fill  # That is what a chunk that was never written holds.
        step = max(1, _PIECE_BYTES // self._size)
        for some in (chunks[first : first + step] for first in range(0, len(chunks), step)):
            content, place = self._file.read(some[:, 0], some[:, 1]), 0
            for _, size, skipped, row, *corner in some.tolist():
                chunk = self._decoded(content[place : (place := place + size)], skipped, row)[max(0, start - row) :]
                ends = (slice(at, at + length) for at, length in zip(corner, chunk.shape[1:], strict=True))
                target = rows[max(0, row - start) : row - start + self.chunk_rows, *ends]
                target[...] = chunk[tuple(map(slice, target.shape))]
        return rows

    def _decoded(self, content: NDArray[np.uint8], skipped: int, row: int) -> NDArray[Any]:
        applied, is_whole = [each for bit, each in enumerate(self._filters) if not skipped >> bit & 1], True
        if _DEFLATE in applied:
            inflater = isal_zlib.decompressobj()
            with contextlib.suppress(isal_zlib.IsalError):  # type: ignore[arg-type]
                content = np.frombuffer(inflater.decompress(content.data, self._size + 1), np.uint8)
            is_whole = inflater.eof
        if not is_whole or len(content) != self._size:
            raise InputError(f"{self.origin} is damaged, in a chunk of {self.name!r} at row {row:,}. Copy it again.")
        if _SHUFFLE in applied and (width := self.dtype.itemsize) > 1:
            planes, content = content.reshape(width, -1), np.empty_like(content)
            for byte, plane in enumerate(planes):
                content[byte::width] = plane
        return content.view(self.dtype).reshape(self._chunk_shape)


class _LibraryArray(StoredArray):
    """An array that h5py decodes."""

    def __init__(self, file: _Hdf5File, name: str, listed: ArrayShape, dataset: Any) -> None:
        import h5py

        element = h5py.check_vlen_dtype(listed.dtype)
        if isinstance(element, np.dtype):  # Bytes of varying length are how encoded files are stored.
            is_number = element.kind in "iuf" and element.isnative
            varying = (
                pa.binary() if element == np.uint8 else pa.list_(pa.from_numpy_dtype(element)) if is_number else None
            )
        else:
            varying = pa.string() if element is str else pa.binary() if element is bytes else None
        super().__init__(file.source, name, listed, varying)
        self._file, self.chunk_rows = file, (dataset.chunks or [1])[0]
        self.chunk_bytes = 3 * math.prod(dataset.chunks or [0]) * self.dtype.itemsize + _LIBRARY_BYTES
        if varying is not None and self.shape[0]:
            rows = np.unique(np.linspace(0, self.shape[0] - 1, _SAMPLED_ROWS, dtype=np.int64)).tolist()
            self.weigh(dataset[(row,) + (0,) * len(self.shape[1:])] for row in rows)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        with self._file.opened() as root:
            rows: NDArray[Any] = root[self.name][start:stop]
        return rows
