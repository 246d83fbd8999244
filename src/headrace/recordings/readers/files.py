"""The sources that the built-in readers return: arrays, and tables of samples in files.

A `SampleTable` knows how a format stores rows, and nothing of what they mean. A `FileSource` adds the metadata.
"""

import functools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.engine.checksums import array_identity
from headrace.errors import InputError
from headrace.recordings import chunk_cache
from headrace.recordings.metadata import Metadata
from headrace.recordings.signal_source import Clock, SignalSource
from headrace.recordings.source import InputNode, SignalNode
from headrace.storage.byte_source import ByteSource, byte_source


@dataclass(frozen=True)
class SampleTable:
    """Rows of interleaved samples that lie in a file as they are, from `offset` on. Equal tables hold the same rows."""

    path: Path
    columns: int
    dtype: np.dtype[Any]
    offset: int = 0

    @functools.cached_property
    def file(self) -> ByteSource:
        return byte_source(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def scratch(self) -> int:
        """The bytes that one read allocates."""
        return 0

    def read(self, start: int, out: NDArray[Any]) -> None:
        try:
            got = self.file.read_into(out, self.offset + start * self.columns * self.dtype.itemsize)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if got < out.nbytes:
            raise InputError(f"{self.path} has become shorter since it was opened. Open it again.")

    def identity(self) -> Any:
        return file_identity(self.path)

    def prepare(self) -> None:
        """Import what a read needs."""

    def may_wait(self) -> bool:
        try:
            return any(self.file.may_wait(self.file.size * eighth // 8) for eighth in (1, 3, 5, 7))
        except OSError:  # Reading it will say why.
            return False


class ChunkedTable(SampleTable):
    """Rows that are stored in chunks, each of which is decoded whole."""

    @property
    def bounds(self) -> Sequence[int]:
        """The row at which each chunk starts, and last the number of rows."""
        raise NotImplementedError

    @property
    def chunk_rows(self) -> int:
        """The most rows that a chunk decodes to."""
        raise NotImplementedError

    def decode(self, index: int, into: NDArray[Any]) -> None:
        """Decode a chunk into the first rows of `into`, which is as long as the longest chunk."""
        raise NotImplementedError

    def read(self, start: int, out: NDArray[Any]) -> None:
        chunk_cache.fill(self, out, start)

    def may_wait(self) -> bool:
        return False  # Decoding is work for a CPU.


@dataclass(eq=False)
class FileSource(SignalSource):
    """A table with its metadata. Two that read the same rows are equal, and so share decoded chunks."""

    metadata: Metadata
    table: SampleTable
    metadata_files: Sequence[Path] = ()
    notes: Sequence[str] = ()
    sync_table: SampleTable | None = None
    sync_columns: Sequence[int] = ()
    clock: Clock | None = None
    events: Callable[[], NDArray[Any]] | None = None
    spikeglx_meta: Path | None = None  # Set where the samples and the sync channels are all that this file describes.
    _tables: list[SampleTable] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._tables = [table for table in (self.table, self.sync_table) if table]
        self.files = [*(table.path for table in self._tables), *self.metadata_files]
        self.scratch_bytes = self.table.scratch
        self.sync = FileSource(self.metadata.of_sync(), self.sync_table) if self.sync_table else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FileSource):
            return NotImplemented
        return (self.table, self.metadata.samples) == (other.table, other.metadata.samples)

    def __hash__(self) -> int:
        return hash(self.table)

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def columns(self) -> int:
        return self.table.columns

    @functools.cached_property
    def chunk_bounds(self) -> Sequence[int] | None:  # type: ignore[override]
        return self.table.bounds if isinstance(self.table, ChunkedTable) else None

    @property
    def chunk_rows(self) -> int:
        assert isinstance(self.table, ChunkedTable)
        return self.table.chunk_rows

    def read(self, start: int, stop: int, out: NDArray[Any]) -> None:
        self.table.read(start, out)

    def read_chunk(self, index: int, out: NDArray[Any]) -> None:
        assert isinstance(self.table, ChunkedTable)
        self.table.decode(index, out)

    def identity(self) -> Any:
        return [table.identity() for table in self._tables]

    def prepare(self) -> None:
        for table in self._tables:
            table.prepare()

    def may_wait(self) -> bool:
        return self.table.may_wait()


def file_source_of(node: SignalNode) -> FileSource | None:
    """Return the source that a node reads, if the node is a leaf that a built-in reader opened from a file."""
    return node.source if isinstance(node, InputNode) and isinstance(node.source, FileSource) else None


def spikeglx_meta_of(node: SignalNode) -> Path | None:
    """Return the `.meta` that describes a node, if the node is a leaf that holds SpikeGLX's own rows."""
    return source.spikeglx_meta if (source := file_source_of(node)) else None


class ArraySource(SignalSource):
    """A NumPy array of (samples, channels), which may be a mapped file."""

    in_memory = True
    _copied_identity: Any = None

    def __init__(self, array: NDArray[Any], metadata: Metadata) -> None:
        self._array, self.metadata = array, metadata
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._mapped = owner if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap) else None
        if self._mapped is not None and self._mapped.filename:
            self.files = [Path(self._mapped.filename)]

    @property
    def name(self) -> str:
        return "an array"

    def read(self, start: int, stop: int, out: NDArray[Any]) -> None:
        out[:] = self._array[start:stop]

    def identity(self) -> Any:
        mapped, array = self._mapped, self._array
        if self._copied_identity:
            return self._copied_identity
        if mapped is None or mapped.mode != "r" or not self.files or not self.files[0].exists():
            return array_identity(array)
        # A mapped file may be far too large to read twice.
        return [file_identity(self.files[0]), mapped.offset + array.ctypes.data - mapped.ctypes.data, array.strides]

    def may_wait(self) -> bool:
        return bool(self.files)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state of a copy, which holds a mapped file's samples in memory and keeps the file's identity."""
        if self._mapped is None or self._mapped.mode != "r":
            return vars(self) | {"_mapped": None}
        return vars(self) | {"_mapped": None, "_copied_identity": self.identity()}
