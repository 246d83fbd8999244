"""Random access to rows that are not stored as Arrow, and are decoded when they are asked for."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets.permutation import Indices
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource, ByteSources
from headrace.tables.rows import ArrowRows, Selection
from headrace.tables.schemas import reading


class DecodedRows(ArrowRows):
    """Rows for a `TableStore`. `decode` gets ascending row numbers, each once, and gives those rows in batches."""

    def __init__(self, schema: pa.Schema, name: str, decode: Callable[[Indices], Iterable[pa.RecordBatch]]) -> None:
        empty = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
        super().__init__(schema, [empty], lambda _: name)
        self._decode = decode

    def select(self, rows: Indices) -> Selection:
        wanted, places = np.unique(rows, return_inverse=True)
        return ArrowRows(self.schema, list(self._decode(wanted)) or self.batches, self.origin).select(places)


def by_file(rows: Indices, file_starts: Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each file that holds some of these ascending rows, and their numbers within it."""
    bounds = np.searchsorted(rows, file_starts)
    for file in np.flatnonzero(np.diff(bounds)).tolist():
        yield file, rows[bounds[file] : bounds[file + 1]] - file_starts[file]


def read_ranges(sources: ByteSources, files: Indices, starts: Indices, sizes: Indices) -> NDArray[np.uint8]:
    """Return the bytes of some ranges of the files, end to end. Ranges that follow each other take one read."""
    places = np.concatenate([[0], np.cumsum(sizes)])
    content = np.zeros(places[-1], np.uint8)
    follows = (starts[1:] == (starts + sizes)[:-1]) & (files[1:] == files[:-1])
    firsts = np.flatnonzero(np.concatenate([[len(starts) > 0], ~follows]))
    view, bounds = content.data, itertools.pairwise([*places[firsts].tolist(), len(content)])
    runs = zip(files[firsts].tolist(), starts[firsts].tolist(), bounds, strict=True)
    reads: list[tuple[ByteSource, int, memoryview]] = [(sources[file], at, view[a:b]) for file, at, (a, b) in runs]
    if not sources.mappable:
        sources.read_many(reads)
        return content
    for source, own in itertools.groupby(reads, lambda read: read[0]):
        with reading(source, "its rows"), source.open() as file:
            if any(file.read_into(buffer, offset) < len(buffer) for _, offset, buffer in own):
                raise InputError(f"{source} is shorter than when it was opened. Call records again.")
    return content
