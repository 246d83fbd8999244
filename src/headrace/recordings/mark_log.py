"""Logs the marks of a write's tasks beside its staged output, so that whichever run finishes it has them all.

The log is only a cache, and is never synced: a task whose record is missing or damaged is computed again.
"""

import errno
import io
import itertools
import os
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.storage import revalidation
from headrace.storage.objects.store import concurrently
from headrace.storage.objects.urls import is_object

_SAVE_SECONDS, _OBJECT_SAVE_SECONDS = 0.2, 2.0
_FRAME = struct.Struct("<QI")  # The length of a record, and its CRC-32.


class TaskMarks(NamedTuple):
    """The marks of one task, as they are logged."""

    start: int
    blanked_samples: int
    is_noisy: bool  # Whether its sync words change at most samples, which are no pulses. They are then left out.
    blanked: NDArray[np.int64]
    clipped: NDArray[np.int64]
    changes: NDArray[np.int64]

    def packed(self) -> bytes:
        head = struct.pack("<6q", *self[:3], len(self.blanked), len(self.clipped), self.changes.shape[1])
        content = b"".join([head, self.blanked.tobytes(), self.clipped.tobytes(), self.changes.tobytes()])
        return _FRAME.pack(len(content), zlib.crc32(content)) + content


def _next_record(file: BinaryIO) -> TaskMarks | None:
    """Return the record at the file's position, or None where what is left is cut or damaged."""
    size, checksum = _FRAME.unpack(file.read(_FRAME.size).ljust(_FRAME.size, b"\0"))
    at, end = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(at)
    if not 0 < size <= end - at or zlib.crc32(content := file.read(size)) != checksum:
        return None
    numbers = np.frombuffer(content, "<i8")
    start, blanked_samples, is_noisy, blanked, clipped, width = numbers[:6].tolist()
    parts = np.split(numbers[6:], [2 * blanked, 2 * (blanked + clipped)])
    tables = (part.reshape(-1, columns) for part, columns in zip(parts, (2, 2, width), strict=True))
    return TaskMarks(start, blanked_samples, bool(is_noisy), *tables)


class MarkLog:
    """The records of one job, in a file for each attempt. In object storage, each save is an object."""

    def __init__(self, folder: Path, job: str) -> None:
        self._folder, self._prefix = folder, f".marks-1-{job[:16]}-"
        self._lock, self._unsaved, self._saved_at = threading.Lock(), list[bytes](), time.monotonic()
        self._path = self._new_path()

    def add(self, record: TaskMarks) -> None:
        packed = record.packed()
        with self._lock:
            self._unsaved.append(packed)
        if time.monotonic() - self._saved_at > (_OBJECT_SAVE_SECONDS if is_object(self._folder) else _SAVE_SECONDS):
            self.save()

    def save(self) -> None:
        with self._lock:
            self._saved_at = time.monotonic()
            if not self._unsaved:
                return
            try:
                with self._path.open("wb" if is_object(self._path) else "ab") as file:
                    file.write(b"".join(self._unsaved))
                self._unsaved.clear()
            except OSError:  # The journal must still be able to record what is done, as on a full disk.
                self._path = self._new_path()
            if is_object(self._path):
                self._path = self._new_path()

    def reader(self, starts: Sequence[int], compute: Callable[[list[int]], None]) -> Callable[[], Iterator[TaskMarks]]:
        """Return a function that yields the records of the tasks that start at `starts`, in that order.

        `compute` is first called with those that have none, and must add them.
        """
        places = self._places() if starts else {}
        if missing := [start for start in starts if start not in places]:
            compute(missing)
            places = self._places()

        def records() -> Iterator[TaskMarks]:
            for where, run in itertools.groupby((places[start] for start in starts), lambda place: place[0]):
                with _opened(where) as file:
                    for _, offset in run:
                        file.seek(offset)
                        if not (record := _next_record(file)):
                            raise OSError(errno.EIO, f"a file in {self._folder} changed while it was being read")
                        yield record

        return records

    def _places(self) -> dict[int, tuple[Path | bytes, int]]:
        """Return the file, or the bytes, and the offset of each task's record."""
        paths = [path for path in revalidation.inside(self._folder) if path.name.startswith(self._prefix)]
        saved = concurrently(lambda path: path.read_bytes(), paths) if is_object(self._folder) else paths
        places: dict[int, tuple[Path | bytes, int]] = {}
        for where in (*saved, b"".join(self._unsaved)):
            with _opened(where) as file:
                offset = 0
                while record := _next_record(file):
                    places[record.start], offset = (where, offset), file.tell()
        return places

    def _new_path(self) -> Path:
        return self._folder / (self._prefix + os.urandom(8).hex())


def _opened(where: Path | bytes) -> BinaryIO:
    return io.BytesIO(where) if isinstance(where, bytes) else where.open("rb")
