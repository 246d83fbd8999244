"""Gives a format its files as memory: mapped where they lie, or else in a copy that is filled on demand."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.storage.byte_source import (
    ByteSource,
    ByteSources,
    SourceRange,
    object_ranges,
)
from headrace.storage.mmap_advice import Region, expect_reads, regions_of
from headrace.storage.objects.mirror import Mirror
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.scattered_reads import peek, readable
from headrace.tables.schemas import reading

_END, _AT_ONCE = 16, 1024  # The bytes of a file that a glance takes in, and the files.


class MappedFiles:
    """Mapped files. It notices when one is cut short, since reading past its end would kill the process."""

    complete = True
    """Whether every byte is there to be read. Otherwise a range reads as zeros until it has been filled."""

    def __init__(self, mapped_elsewhere: Sequence[Path] = ()) -> None:
        self._regions: list[Region] = regions_of(mapped_elsewhere)
        self._buffers: list[pa.Buffer] = []
        self._files: list[tuple[Path, int, int]] = []  # With the inode and the size.
        self._turns = itertools.count()
        for path in mapped_elsewhere:
            with contextlib.suppress(OSError):
                self._files.append((path, (status := path.stat()).st_ino, status.st_size))

    @contextlib.contextmanager
    def opening(self, source: ByteSource) -> Iterator[pa.Buffer]:
        """Map a file, and give its bytes. Within the block, only the pages that are touched are read."""
        path = source.local_copy()
        with reading(source, "its start"), pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()
        region = (buffer.address, buffer.size)
        self._buffers.append(buffer)
        self._files.append((path, path.stat().st_ino, buffer.size))
        self._regions.append(region)
        expect_reads([region], scattered=True)
        yield buffer
        expect_reads([region], scattered=False)

    def fill(self, ranges: Iterable[SourceRange]) -> None:
        """Make sure that these ranges can be read."""

    def expect(self, *, scattered: bool) -> None:
        expect_reads(self._regions, scattered=scattered)

    def check(self) -> None:
        """Raise unless every file still has the size that was mapped."""
        for path, inode, size in self._files:
            with contextlib.suppress(FileNotFoundError):
                if (status := path.stat()).st_ino == inode and status.st_size != size:
                    raise InputError(f"{path} has changed since it was opened. Call records again.")

    def glance(self) -> None:
        """Check cheaply enough for every task: files are asked for their sizes only if their ends look new."""
        if self._regions:
            places, seen = self._ends[turn := next(self._turns) % len(self._ends)]
            if peek(places) != seen:
                now = readable(places)  # Another library's mapping may simply have gone.
                self.check()
                self._ends[turn] = now

    @functools.cached_property
    def _ends(self) -> list[tuple[NDArray[np.int64], bytes]]:
        places = np.array([(at + size - min(size, _END), min(size, _END)) for at, size in self._regions], np.int64)
        ends = [readable(places[first : first + _AT_ONCE]) for first in range(0, len(places), _AT_ONCE)]
        self.check()
        return ends


class _MappedCopy(MappedFiles):
    complete = False

    def __init__(self, copy: Mirror) -> None:
        super().__init__()
        self._copy = copy

    @contextlib.contextmanager
    def opening(self, source: ByteSource) -> Iterator[pa.Buffer]:
        yield pa.py_buffer(self._copy.view(cast(ObjectPath, source.path)))

    def fill(self, ranges: Iterable[SourceRange]) -> None:
        self._copy.fill(object_ranges(ranges))


def mapping_of(sources: ByteSources) -> MappedFiles:
    """Return the mapping through which to open these sources."""
    return _MappedCopy(copy) if (copy := sources.sparse_copy()) else MappedFiles()
