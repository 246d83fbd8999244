"""A dataset of an HDF5 file, as a table of samples."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib as zlib
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.errors import HeadraceError, InputError
from headrace.recordings.metadata import MOST_CHANNELS, nearest_sample_type
from headrace.recordings.readers.files import ChunkedTable, SampleTable
from headrace.storage.documents import Misfit
from headrace.system.extras import need

_FEWEST_ROWS = 8192
_LARGEST_BAND_BYTES = 1 << 27  # Of the chunks that hold the same rows. Larger ones are decoded more than once.
_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for these filters.


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a file for reading. Whatever goes wrong while it is open becomes an `InputError`."""
    h5py = need("h5py", "nwb", f"Reading {path.name}")
    try:
        try:
            file = h5py.File(path, "r", locking=False)  # Many network file systems refuse HDF5's lock.
        except OSError as error:
            if "locking" not in str(error):
                raise
            file = h5py.File(path, "r")  # It is open in this process already, and all its handles must lock alike.
        with file:
            yield file
    except HeadraceError:
        raise
    except Exception as error:  # It has no errors of its own.
        problem = error if isinstance(error, Misfit) else f"{type(error).__name__}: {error}"
        raise InputError(
            f"{path} cannot be read: {problem}. If it is cut or damaged, copy it again. If its compression needs a "
            "plugin, import hdf5plugin first."
        ) from error


class _ContiguousTable(SampleTable):
    """Rows that lie in the file as they are, so that they are read like any other flat file."""

    def identity(self) -> Any:
        return [file_identity(self.path), self.offset]


@dataclass(frozen=True, kw_only=True)
class _BandTable(ChunkedTable):
    """Rows that HDF5 stores in chunks, or in another type. It decodes a band of whole chunks at a time."""

    dataset: str
    rows: int
    band_rows: int
    chunk_bytes: int
    filters: tuple[int, ...] | None  # Set where they are undone here, in parallel. h5py runs one call at a time.

    @functools.cached_property
    def bounds(self) -> Sequence[int]:
        return [*range(0, self.rows, self.band_rows), self.rows]

    @property
    def chunk_rows(self) -> int:
        return self.band_rows

    @property
    def scratch(self) -> int:
        return 3 * self.chunk_bytes + (2 << 20)  # The library has buffers of its own.

    def identity(self) -> Any:
        return [file_identity(self.path), self.dataset]

    def decode(self, index: int, into: NDArray[Any]) -> None:
        start, stop = self.bounds[index : index + 2]
        with opened(self.path) as file:
            dataset, rows = file[self.dataset], into[: stop - start]
            if self.filters is None:
                dataset.read_direct(rows.reshape(-1, *dataset.shape[1:]), np.s_[start:stop])
                return
            height, width = dataset.chunks
            for row, column in itertools.product(range(start, stop, height), range(0, self.columns, width)):
                target = rows[row - start : row - start + height, column : column + width]
                target[:] = self._chunk(dataset, (row, column))[: len(target), : target.shape[1]]

    def _chunk(self, dataset: Any, corner: tuple[int, int]) -> NDArray[Any]:
        skipped, content = dataset.id.read_direct_chunk(corner)
        applied = [each for bit, each in enumerate(self.filters or ()) if not skipped >> bit & 1]
        if _DEFLATE in applied:
            inflater = zlib.decompressobj()
            with contextlib.suppress(zlib.error):  # type: ignore[arg-type]
                content = inflater.decompress(content, self.chunk_bytes + 1)
            if not inflater.eof:
                raise Misfit(f"its chunk at sample {corner[0]:,} is damaged")
        values = np.frombuffer(content, np.uint8)
        if _SHUFFLE in applied:
            planes, values = values.reshape(dataset.dtype.itemsize, -1), np.empty_like(values)
            for byte, plane in enumerate(planes):
                values[byte :: len(planes)] = plane
        return np.reshape(values.view(np.dtype(dataset.dtype)), tuple(dataset.chunks))


def open_table(dataset: Any) -> tuple[SampleTable, list[str]]:
    """Return the table of an h5py dataset of samples by channels, with a note where reading it loses precision."""
    path, shape = Path(dataset.file.filename), list(dataset.shape or ())
    columns = math.prod(shape[1:])
    if len(shape) not in (1, 2) or not 0 < columns <= MOST_CHANNELS or dataset.dtype.kind not in "iuf":
        raise Misfit(f"its {dataset.name} holds {dataset.dtype} in the shape {shape}, which is not samples by channels")
    dtype, notes = nearest_sample_type(dataset.dtype, f"{path.name}'s {dataset.name}")
    if dataset.chunks is None and dataset.dtype == dtype and (offset := dataset.id.get_offset()) is not None:
        return _ContiguousTable(path, columns, dtype, offset), notes
    height, filters = 1, None
    if dataset.chunks:
        expected = math.prod(-(-size // chunk) for size, chunk in zip(shape, dataset.chunks, strict=True))
        if (stored := dataset.id.get_num_chunks()) < expected:  # The rest would be read as silence.
            raise Misfit(
                f"its {dataset.name} has {stored:,} of its {expected:,} chunks, so it was not written to the end"
            )
        properties, height = dataset.id.get_create_plist(), dataset.chunks[0]
        filters = tuple(properties.get_filter(each)[0] for each in range(properties.get_nfilters()))
    most = max(1, _LARGEST_BAND_BYTES // (columns * dtype.itemsize))
    band_rows = min(most, shape[0]) if height > most else height * max(1, min(_FEWEST_ROWS, most) // height)
    is_plain = len(shape) == 2 and height <= most and filters in ((), (_DEFLATE,), (_SHUFFLE,), (_SHUFFLE, _DEFLATE))
    return _BandTable(
        path,
        columns,
        dtype,
        dataset=dataset.name,
        rows=shape[0],
        band_rows=max(1, band_rows),
        chunk_bytes=math.prod(dataset.chunks or ()) * dataset.dtype.itemsize,
        filters=filters if is_plain else None,
    ), notes
