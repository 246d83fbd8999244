"""Where samples come from: the protocol, and the sources that are not file formats."""

import bisect
import functools
import itertools
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.engine.checksums import array_identity
from headrace.errors import InputError
from headrace.recordings import chunk_cache
from headrace.recordings.metadata import Metadata, joined
from headrace.recordings.workspace import Workspace, room
from headrace.storage.local import File, file_system, is_remote

_SHARED_ROWS = 8192


class Rows(NamedTuple):
    """The same times of the channels and of the sync channels. Each row is contiguous."""

    samples: NDArray[Any]
    sync: NDArray[Any]


class Clock(NamedTuple):
    """Where a file lies in the run that recorded it."""

    run: str
    first_sample: int | None


class PartSpan(NamedTuple):
    """A run of a part's samples, and where it lies in the source that draws on that part."""

    part: "SignalSource"
    first: int  # In the part.
    start: int  # In the whole.
    length: int

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        """Return the rows that lie from `start` to `stop` in the whole."""
        shift = self.first - self.start
        with space.counting((start, stop), shift=shift):
            return self.part.read(start + shift, stop + shift, space)


class SignalSource:
    metadata: Metadata
    name: str  # For messages and provenance.
    files: Sequence[Path] = ()  # All that it reads, metadata included. No output may replace them.
    parts: Sequence["SignalSource"] = ()
    notes: Sequence[str] = ()  # What its reader had to warn of.
    tables: Sequence["SampleTable"] = ()  # Those that it reads itself.
    clock: Clock | None = None
    # It returns the source's own `EVENT`s, in its own samples and times. They stand in for the edges of its sync lines.
    events: Callable[[], NDArray[Any]] | None = None
    spikeglx_meta: Path | None = None  # Set where the samples and the sync channels are all that this file describes.
    least_task_rows = 0  # Where shorter reads would mostly be margins.
    foreign: Sequence[str] = ()  # The steps of another library that it runs.

    def room(self, rows: int) -> int:
        """The workspace that `read` takes for that many rows."""
        return rows_room(self.metadata, rows)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        raise NotImplementedError

    def identity(self) -> Any:
        """JSON that changes when the samples do."""
        raise NotImplementedError

    def may_wait(self) -> bool:
        """Whether reading is likely to wait for storage, and so deserves threads of its own."""
        return False

    def prepare(self) -> None:
        """Compiles and imports whatever `read` needs."""

    def most_unknown_memory(self) -> int | None:
        """Far more than a read will allocate outside its workspace. None where not even that can be said."""
        return 0

    def excerpt(self) -> bytes:
        """A few samples, from a source whose copy in another process might give others."""
        return b""

    def placements(self) -> Sequence[PartSpan]:
        """Return where the samples of its parts lie among its own. Return none where that cannot be said."""
        is_whole = len(self.parts) == 1 and self.parts[0].metadata.samples == self.metadata.samples
        return [PartSpan(self.parts[0], 0, 0, self.metadata.samples)] if is_whole else []

    def walk(self) -> Iterator["SignalSource"]:
        """The sources that this one draws on, and then itself."""
        for part in self.parts:
            yield from part.walk()
        yield self


def rows_room(metadata: Metadata, rows: int) -> int:
    return room((rows, metadata.channels), metadata.dtype) + room((rows, len(metadata.sync_ids)), metadata.sync_dtype)


def cut_rows(metadata: Metadata, rows: int, space: Workspace) -> Rows:
    return Rows(
        space.cut((rows, metadata.channels), metadata.dtype),
        space.cut((rows, len(metadata.sync_ids)), metadata.sync_dtype),
    )


@dataclass(frozen=True)
class SampleTable:
    """A file of rows with a fixed number of columns. Compressed formats override `bounds` and `decode`."""

    compressed: ClassVar[bool] = False

    path: Path
    columns: int
    dtype: np.dtype[Any]
    offset: int = 0

    @functools.cached_property
    def bounds(self) -> Sequence[int]:
        """A plain file has chunks only for outputs that share one reading of it."""
        rows = (self.path.stat().st_size - self.offset) // (self.columns * self.dtype.itemsize)
        return [*range(0, rows, self.chunk_rows), rows]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def chunk_rows(self) -> int:
        return _SHARED_ROWS * min(max(256 // self.columns, 1), 8)

    @property
    def scratch(self) -> int:
        """What `decode` allocates."""
        return 0

    def fill(self, rows: NDArray[Any], start: int) -> None:
        if self.compressed or (chunk_cache.is_cached(self) and start + len(rows) <= self.bounds[-1]):
            chunk_cache.fill(self, rows, start)
        else:
            self._read(rows, start)

    def decode(self, index: int, into: NDArray[Any]) -> None:
        start, stop = self.bounds[index : index + 2]
        self._read(into[: stop - start], start)

    def identity(self) -> Any:
        return file_identity(self.path)

    def prepare(self) -> None:
        """Imports what `decode` needs."""

    def _read(self, rows: NDArray[Any], start: int) -> None:
        try:
            with File(self.path) as file:
                got = file.read_into(rows, self.offset + start * self.columns * self.dtype.itemsize)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if got < rows.nbytes:
            raise InputError(f"{self.path} has become shorter since it was opened. Open it again.")

    def may_wait(self) -> bool:
        if self.compressed:  # Decoding is work for a CPU.
            return False
        try:
            with File(self.path) as file:
                cached = all(file.is_cached(self.path.stat().st_size * eighth // 8) for eighth in (1, 3, 5, 7))
        except OSError:  # Reading it will say why.
            return False
        kind = file_system(self.path)
        return is_remote(kind) or not (cached or kind == "tmpfs")


@dataclass(frozen=True, eq=False)
class FileSource(SignalSource):
    """Interleaved samples. The sync channels are the table's next columns, or those of `aside`, or `sync_table`."""

    metadata: Metadata
    table: SampleTable
    metadata_files: Sequence[Path] = ()
    notes: Sequence[str] = ()
    sync_table: SampleTable | None = None
    aside: Sequence[int] = ()
    clock: Clock | None = None
    events: Callable[[], NDArray[Any]] | None = None
    spikeglx_meta: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tables", [table for table in (self.table, self.sync_table) if table])
        object.__setattr__(self, "name", self.table.name)
        object.__setattr__(self, "files", [*(table.path for table in self.tables), *self.metadata_files])

    def room(self, rows: int) -> int:
        apart = (
            rows_room(self.metadata, rows)
            if self.aside
            else room((rows, len(self.metadata.sync_ids)), self.metadata.sync_dtype)
        )
        return room((rows, self.table.columns), self.table.dtype) + apart

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        metadata, raw = self.metadata, space.cut((stop - start, self.table.columns), self.table.dtype)
        self.table.fill(raw, start)
        if self.aside:
            rows = cut_rows(metadata, stop - start, space)
            np.take(raw, np.delete(np.arange(raw.shape[1]), self.aside), axis=1, out=rows.samples, mode="clip")
            np.take(raw, self.aside, axis=1, out=rows.sync, mode="clip")
            return rows
        if not self.sync_table:
            return Rows(raw[:, : metadata.channels], raw[:, metadata.channels :][:, : len(metadata.sync_ids)])
        sync = space.cut((stop - start, self.sync_table.columns), self.sync_table.dtype)
        self.sync_table.fill(sync, start)
        return Rows(raw, sync)

    def identity(self) -> Any:
        return [table.identity() for table in self.tables]

    def prepare(self) -> None:
        for table in self.tables:
            table.prepare()

    def may_wait(self) -> bool:
        return self.table.may_wait()


class ArraySource(SignalSource):
    def __init__(self, array: NDArray[Any], metadata: Metadata) -> None:
        self._array, self.metadata, self.name = array, metadata, "an array"
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._mapped = owner if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap) else None
        if self._mapped is not None and self._mapped.filename:
            self.files = [Path(self._mapped.filename)]

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        rows = cut_rows(self.metadata, stop - start, space)
        rows.samples[:] = self._array[start:stop]
        return rows

    def identity(self) -> Any:
        mapped, array = self._mapped, self._array
        if mapped is None or mapped.mode != "r" or not self.files or not self.files[0].exists():
            return array_identity(array)
        # A mapped file may be far too large to read twice.
        return [file_identity(self.files[0]), mapped.offset + array.ctypes.data - mapped.ctypes.data, array.strides]

    def may_wait(self) -> bool:
        return bool(self.files)


class Wrapper(SignalSource):
    """A source that draws on others."""

    def __init__(self, parts: Sequence[SignalSource], metadata: Metadata) -> None:
        self.parts, self.metadata = parts, metadata
        self.name = ", ".join(part.name for part in parts)
        self.files = [file for part in parts for file in part.files]
        self.notes = [note for part in parts for note in part.notes]

    def identity(self) -> Any:
        return [type(self).__name__, *(part.identity() for part in self.parts)]

    def may_wait(self) -> bool:
        return any(part.may_wait() for part in self.parts)

    def prepare(self) -> None:
        for part in self.parts:
            part.prepare()


class SyncSource(Wrapper):
    """Another source's sync channels, as channels."""

    def __init__(self, whole: SignalSource) -> None:
        super().__init__([whole], whole.metadata.of_sync())

    def room(self, rows: int) -> int:
        return self.parts[0].room(rows)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        sync = self.parts[0].read(start, stop, space).sync
        return Rows(sync, sync[:, :0])


class Relabelled(Wrapper):
    """The same samples, with other facts."""

    def room(self, rows: int) -> int:
        return self.parts[0].room(rows)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        rows = self.parts[0].read(start, stop, space)
        return Rows(rows.samples, rows.sync[:, : len(self.metadata.sync_ids)])


class Concatenation(Wrapper):
    def __init__(self, parts: Sequence[SignalSource]) -> None:
        for part in parts[1:]:
            _check_alike(parts[0], part)
        self._starts = [0, *itertools.accumulate(part.metadata.samples for part in parts)]
        super().__init__(parts, joined([part.metadata for part in parts]))
        self._placements = [
            PartSpan(it, 0, at, it.metadata.samples) for it, at in zip(parts, self._starts, strict=False)
        ]

    def placements(self) -> Sequence[PartSpan]:
        return self._placements

    def room(self, rows: int) -> int:
        return rows_room(self.metadata, rows) + max(part.room(min(rows, part.metadata.samples)) for part in self.parts)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        starts = self._starts
        first, last = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop) - 1
        if first == last:
            return self._placements[first].read(start, stop, space)
        whole = cut_rows(self.metadata, stop - start, space)
        for index in range(first, last + 1):
            begin, end = max(start, starts[index]), min(stop, starts[index + 1])
            with space.briefly():
                rows = self._placements[index].read(begin, end, space)
                for into, values in zip(whole, rows, strict=True):
                    into[begin - start : end - start] = values
        return whole


def _check_alike(first: SignalSource, other: SignalSource) -> None:
    def traits(metadata: Metadata) -> dict[str, Any]:
        numbers = {"channels": metadata.channels, "sync channels": len(metadata.sync_ids), "rate": metadata.rate}
        arrays = {
            name: getattr(metadata, name) for name in ("gains", "offsets", "positions", "shanks", "sample_shifts")
        }
        arrays["channel ids"] = [name.rpartition("#")[2] for name in metadata.channel_ids]
        arrays["scales of sync channels"] = [metadata.sync_scales.get(name, (1, 0)) for name in metadata.sync_ids]
        return {**numbers, "dtype": metadata.dtype.name, **arrays, "sync dtype": metadata.sync_dtype.name}

    for (trait, ours), theirs in zip(traits(first.metadata).items(), traits(other.metadata).values(), strict=True):
        if not np.array_equal(ours, theirs):
            values = f" ({ours!s} and {theirs!s})" if np.isscalar(ours) else ""
            raise InputError(
                f"{first.name} and {other.name} cannot be joined: they differ in {trait.replace('_', ' ')}{values}. "
                "Process them separately."
            )
