"""What a layout without random access offers: blocks that each decode from their start."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from headrace.datasets.windows import ReaderMemory
from headrace.storage.byte_source import ByteSources, SourceRange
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


class DecodedBlock(NamedTuple):
    batch: pa.RecordBatch
    file: int  # The number of the file that it is from.
    progress: float  # The share of all the files' bytes that lies before its end.


Commit = Callable[[], DecodedBlock]
Decodings = Generator[Callable[[], Commit], None, None]


class UncountedBlocks(Protocol):
    """The blocks of files that have no index, so that their rows can be read in order before they are counted."""

    @property
    def schema(self) -> pa.Schema:
        """The schema of the first batches. That of later ones may be wider, without any loss."""

    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def sources(self) -> ByteSources: ...

    @property
    def row_bytes(self) -> float:
        """About what a row decodes to."""

    @property
    def length(self) -> int:
        """About how many rows there are."""

    @property
    def decoding_bytes(self) -> int:
        """What decoding one block takes."""

    @property
    def held(self) -> int:
        """The bytes of the blocks that opening has decoded for the first pass."""

    def decodings(self) -> Decodings:
        """Yield a function for each block, which any thread may call to decode it.

        That returns another, which gives the block and must be called in the blocks' order.
        """
