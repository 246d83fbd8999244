"""The bytes of a file, wherever they lie: on a mounted file system, or in object storage.

A format reads a `ByteSource`, and is the same code for either. `ByteSources` is all the files of one data set. It takes
hints about what will be read, by which object storage fetches ahead or keeps a temporary copy. Local files ignore them.
"""

import abc
import contextlib
import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol, cast

from headrace.storage.compression import COMPRESSIONS, Unpacking
from headrace.storage.local import File, bytes_of, file_system, is_remote
from headrace.storage.objects.mirror import Mirror
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.prefetch import ReadAhead
from headrace.storage.objects.ranges import Ranges
from headrace.storage.objects.spans import ByteRange, RangeRead, cut
from headrace.storage.objects.store import AT_ONCE
from headrace.storage.scratch import has_room, scratch_folder
from headrace.units import format_size

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

SourceRange = tuple["ByteSource", int, int]  # A source, and where the range starts and stops in it.

FIRST_PAGE_BYTES = 1_300_000  # A decoder takes in this much of a column before it gives the first row of it.
_LEAST_AHEAD_BYTES, _FIRST_AHEAD_BYTES, _MOST_AHEAD_BYTES = 2 << 20, 16 << 20, 128 << 20
_CONNECTION_BYTES = 8 << 20  # What the buffers of all connections hold.
_PIECE_BYTES = 1 << 20
_SMALL_RECORD_BYTES = 256 << 10  # Below this, a request for each record costs more than the record does.
_copying = threading.Lock()


class ByteReader(Protocol):
    """An open `ByteSource`, for one thread. It is a raw binary file, so a library that takes one can read it."""

    def read(self, size: int = -1, /) -> bytes: ...

    def readinto(self, buffer: "WriteableBuffer", /) -> int: ...

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int: ...

    def tell(self) -> int: ...

    def read_into(self, buffer: object, offset: int) -> int:
        """Fill `buffer` from `offset` on, unless the file ends first, and return the number of bytes read."""


class ByteSource(abc.ABC):
    """The bytes of one file or object. It holds nothing open, so any thread may read it, and it can be pickled.

    A read that fails raises `OSError`. `str(source)` names it in a message.
    """

    path: Path
    """Where the user knows it to be. For an object it is no file name, and `os.fspath` refuses it."""
    local_path: Path | None = None
    """A file that holds these bytes, for mapping or for opening by name, if there is one without making a copy."""
    _copy: "ByteSource | None" = None

    def __str__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_copy"}

    def __repr__(self) -> str:
        return f"ByteSource({str(self)!r})"

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.path.name

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return self.version()[0]

    def version(self) -> tuple[int, int, int, int]:
        """Return its size, inode, time of modification and time of change, or what stands for those in a store."""
        status = (self.local_path or self.path).stat()
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    @abc.abstractmethod
    def open(self) -> contextlib.AbstractContextManager[ByteReader]:
        """Open it for several reads in a row, in a `with` block."""

    @abc.abstractmethod
    def may_wait(self, offset: int) -> bool:
        """Return whether a read at `offset` may have to wait for a disk or a server."""

    @abc.abstractmethod
    def copy_to(self, target: Path) -> None:
        """Write all its bytes to a local file."""

    def read_into(self, buffer: object, offset: int) -> int:
        """Fill `buffer` from `offset` on, unless the bytes end first, and return the number of bytes read."""
        with self.open() as file:
            return file.read_into(buffer, offset)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` on, or fewer at the end."""
        with self.open() as file:
            file.seek(offset)
            return file.read(size)

    def local_copy(self) -> Path:
        """Return a file that holds these bytes. If one has to be made, it lasts as long as this source does."""
        if self.local_path:
            return self.local_path
        with _copying:
            self._copy = self._copy or temporary_source(self.path, self.copy_to)
        return self._copy.local_copy()


def byte_source(path: Path) -> ByteSource:
    """Return the bytes of a local file or of an object."""
    return _ObjectBytes(path) if isinstance(path, ObjectPath) else _FileBytes(path)


def byte_sources(paths: Sequence[Path]) -> "ByteSources":
    """Return the files of a data set, which are all local or all in object storage."""
    if paths and isinstance(paths[0], ObjectPath):
        return _ObjectSources(cast(Sequence[ObjectPath], paths))
    return ByteSources(map(_FileBytes, paths))


def decompressed(source: ByteSource) -> ByteSource:
    """Return the source, or if its name says that it is compressed, what it unpacks to in a temporary file."""
    if not (codec := COMPRESSIONS.get(source.path.suffix.lower())):
        return source

    def unpack(target: Path) -> None:
        with source.open() as file, target.open("wb") as copy:
            content = Unpacking(cast(BinaryIO, file), codec, source)
            copy.writelines(iter(lambda: content.read(_PIECE_BYTES), b""))

    return _UnpackedBytes(source, temporary_source(source.path, unpack))


def temporary_source(path: Path, write: Callable[[Path], None]) -> ByteSource:
    """Return a source that goes by `path`, for the temporary file that `write` makes. The file goes when it does."""
    folder, maker = tempfile.mkdtemp(prefix="headrace-", dir=scratch_folder()), os.getpid()
    source = _FileBytes(path, Path(folder, path.name))
    remove = weakref.finalize(source, lambda: shutil.rmtree(folder, True) if os.getpid() == maker else None)
    try:
        write(source.local_copy())
    except BaseException:
        remove()
        raise
    return source


class _FileReader(io.FileIO):
    """A local file whose reads are whole, where the system's may stop at 2 GB or at a signal."""

    def read(self, size: int | None = -1, /) -> bytes:
        content = super().read(size)
        while size is not None and 0 < len(content) < size and (more := super().read(size - len(content))):
            content += more
        return content

    def read_into(self, buffer: object, offset: int) -> int:
        view, filled = bytes_of(buffer), 0
        self.seek(offset)
        while filled < len(view) and (got := self.readinto(view[filled:])):
            filled += got
        return filled


class _FileBytes(ByteSource):
    local_path: Path

    def __init__(self, path: Path, content: Path | None = None) -> None:
        self.path, self.local_path = path, (content or path).absolute()

    def open(self) -> _FileReader:
        return _FileReader(self.local_path)

    def read_into(self, buffer: object, offset: int) -> int:
        with File(self.local_path) as file:
            return file.read_into(buffer, offset)

    def may_wait(self, offset: int) -> bool:
        with File(self.local_path) as file:
            cached = file.is_cached(offset)
        return is_remote(kind := file_system(self.local_path)) or not (cached or kind == "tmpfs")

    def copy_to(self, target: Path) -> None:
        shutil.copyfile(self.local_path, target)


class _UnpackedBytes(_FileBytes):
    """What a compressed source holds. A pickled copy unpacks it again, since it may be on another machine."""

    def __init__(self, packed: ByteSource, unpacked: ByteSource) -> None:
        super().__init__(packed.path, unpacked.local_path)
        self._packed, self._unpacked = packed, unpacked

    def __reduce__(self) -> tuple[object, ...]:
        return decompressed, (self._packed,)


class _ObjectBytes(ByteSource):
    path: ObjectPath

    def __init__(self, path: ObjectPath) -> None:
        self.path = path

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteReader]:
        with self.path.open() as file:
            try:
                yield file
            except Exception as error:  # A library may word a failed request as damage.
                if file.failure and file.failure is not error:
                    raise file.failure from None
                raise

    def may_wait(self, offset: int) -> bool:
        return True

    def copy_to(self, target: Path) -> None:
        alone = _ObjectSources([self.path])
        with alone.expecting(alone.whole()), alone[0].open() as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy, _PIECE_BYTES)


class ByteSources:
    """The files of one data set, in order. This class serves local files, which need none of the hints."""

    at_once = 1
    """How many files are worth opening at the same time."""

    def __init__(self, sources: Iterable[ByteSource] = ()) -> None:
        self._sources = list(sources)
        self.mappable = all(source.local_path for source in self._sources)
        """Whether each file has a `local_path`."""
        self.notes: list[str] = []
        """What the user should know of how the bytes are fetched."""

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> ByteSource:
        return self._sources[index]

    def __iter__(self) -> Iterator[ByteSource]:
        return iter(self._sources)

    def __str__(self) -> str:
        return f"{self[0]}{f' and {len(self) - 1:,} more' * (len(self) > 1)}" if self else "no files"

    @property
    def prefetcher(self) -> ReadAhead | None:
        """What fetches ranges ahead. With none, it is no use to work out which ranges will be read."""
        return None

    def whole(self) -> list[SourceRange]:
        """Return the ranges that cover all the files."""
        return [(source, 0, source.size) for source in self]

    def read_many(self, reads: Iterable[tuple[ByteSource, int, memoryview]]) -> None:
        """Fill each buffer from its source and offset, in as few requests as will do."""
        for source, offset, buffer in reads:
            source.read_into(buffer, offset)

    def expecting(self, ranges: Iterable[SourceRange]) -> contextlib.AbstractContextManager[None]:
        """Say that these ranges will be read within the `with` block, in this order."""
        return contextlib.nullcontext()

    def glancing(self, ranges: Iterable[SourceRange]) -> contextlib.AbstractContextManager[None]:
        """Say that the first rows in each of these ranges will be decoded within the `with` block."""
        return self.expecting((source, start, min(stop, start + FIRST_PAGE_BYTES)) for source, start, stop in ranges)

    def expect_rereads(self, cause: str, run_bytes: int) -> None:
        """Say that the same bytes will be read again and again, in runs of about `run_bytes`, and why."""

    def expect_shuffle(self, record_bytes: float) -> list[str]:
        """Say that single records of about this size will be read at random, and return notes on what that takes."""
        return []

    def reserve_memory(self, budget: int, *, by_blocks: bool) -> int:
        """Take a share of a run's memory for fetching, and return the bytes that it will hold."""
        return 0

    def sparse_copy(self) -> Mirror | None:
        """Start a copy that can be mapped, and is filled on demand. Return None where that would save nothing."""
        return None

    def as_files(self, cause: str) -> "ByteSources":
        """Return the same bytes with a `local_path` for each, for a library that opens files by name."""
        if self.mappable:
            return self
        files = ByteSources(temporary_source(source.path, source.copy_to) for source in self)
        files.notes = [*self.notes, self._copy_note(cause, "all of it")]
        return files

    def note_copy(self, cause: str, what: str = "what is read") -> None:
        """Tell the user that `what` is kept in a temporary file, and why."""
        self.notes.append(self._copy_note(cause, what))

    def _copy_note(self, cause: str, what: str = "what is read") -> str:
        return (
            f"{self}: {cause}, so {what} is kept in a temporary file in {scratch_folder()}, of up to "
            f"{format_size(sum(source.size for source in self))}. "
            'records(..., cache="FOLDER") keeps a copy for later runs and other ranks.'
        )


class _ObjectSources(ByteSources):
    """Objects that share one allowance of memory for fetching ahead, and one temporary copy if they need it."""

    at_once = AT_ONCE

    def __init__(self, paths: Sequence[ObjectPath]) -> None:
        self._ahead = ReadAhead(_FIRST_AHEAD_BYTES)
        self._ranges = Ranges(self._ahead)
        self._paths = [path.through(self._ranges) for path in paths]
        super().__init__(map(_ObjectBytes, self._paths))
        self._size = sum(source.size for source in self)

    @property
    def prefetcher(self) -> ReadAhead | None:
        return None if self._ranges.mirror else self._ahead

    def read_many(self, reads: Iterable[tuple[ByteSource, int, memoryview]]) -> None:
        self._ranges.read([RangeRead(cast(ObjectPath, source.path), offset, into) for source, offset, into in reads])

    @contextlib.contextmanager
    def expecting(self, ranges: Iterable[SourceRange]) -> Iterator[None]:
        spans = object_ranges(ranges) if self.prefetcher else []
        pieces = [piece for span in spans for piece in cut(span, _PIECE_BYTES)]
        self._ahead.expect([(piece, at / len(pieces) - 1) for at, piece in enumerate(pieces)], _PIECE_BYTES)
        try:
            yield
        finally:
            self._ahead.forget(spans)

    def expect_rereads(self, cause: str, run_bytes: int) -> None:
        self.notes.append(self._mirror(cause, run_bytes))

    def expect_shuffle(self, record_bytes: float) -> list[str]:
        if record_bytes >= _SMALL_RECORD_BYTES or self.notes:  # A note says that it has a copy already.
            return []
        return [self._mirror("a full shuffle would take a request for each record", _PIECE_BYTES)]

    def reserve_memory(self, budget: int, *, by_blocks: bool) -> int:
        self._ahead.room = min(max(budget // 8, _LEAST_AHEAD_BYTES), _MOST_AHEAD_BYTES)
        return min(self._size, _CONNECTION_BYTES + self._ahead.room * (by_blocks and not self._ranges.mirror))

    def sparse_copy(self) -> Mirror:
        self._ranges.mirror = Mirror(self._paths)
        return self._ranges.mirror

    def _mirror(self, cause: str, run_bytes: int) -> str:
        """Keep what is read from now on in a temporary copy, if there is room for one, and return the note."""
        if not (self._ranges.mirror or has_room(self._size)):
            return (
                f"{self}: {cause}, and {scratch_folder()} has no room for a copy of {format_size(self._size)}, so "
                "it is read in many small requests, which is slow. Set TMPDIR to a larger disk, or use Parquet."
            )
        self._ranges.mirror = self._ranges.mirror or Mirror(self._paths, run_bytes)
        return self._copy_note(cause)


def object_ranges(ranges: Iterable[SourceRange]) -> list[ByteRange]:
    """Return the ranges as requests name them, without the bytes that damaged metadata places past an object's end."""
    clipped = (ByteRange(cast(ObjectPath, each.path), start, min(stop, each.size)) for each, start, stop in ranges)
    return [span for span in clipped if 0 <= span.start < span.stop]
