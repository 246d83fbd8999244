"""What a layout without random access offers: blocks that each decode from their start."""

from collections.abc import Generator, Sequence
from typing import Protocol

import pyarrow as pa

from headrace.datasets.windows import ReaderMemory
from headrace.storage.byte_source import SourceRange
from headrace.tables.dictionary_types import types_within

ARRAY_BYTES = 700  # What Arrow's objects for one column of one batch take, with its entry in the kernels' table.


def batch_overhead(schema: pa.Schema) -> int:
    """Return the bytes that a batch of this schema takes beside its values."""
    return ARRAY_BYTES * sum(1 for field in schema for _ in types_within(field.type))


class Blocks(Protocol):
    """The blocks of a source's files, in order. They depend on content alone, since shuffles are built on them."""

    @property
    def schema(self) -> pa.Schema:
        """The schema of every batch that `read` gives: the chosen columns, in the chosen order."""

    @property
    def counts(self) -> Sequence[int]:
        """The rows in each block."""

    @property
    def sizes(self) -> Sequence[int]:
        """About how many bytes each block decodes to."""

    @property
    def cursor_bytes(self) -> int:
        """What one unfinished `read` usually holds. Shuffles are built on it, so its formula never changes."""

    @property
    def readers(self) -> ReaderMemory:
        """The most that reading takes."""

    def spans(self, block: int) -> Sequence[SourceRange]:
        """Return the ranges that `read` will ask for, where that is known and the sources have a prefetcher."""

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        """Yield the block's rows, a few megabytes at a time at most, where the format allows.

        Up to 128 are open at once, and any thread may advance one. A fault is an `InputError` that names the place.
        """
