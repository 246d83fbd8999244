"""A temporary local copy of some objects, which is filled as it is read. For layouts that ranges serve badly."""

import functools
import itertools
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from headrace.errors import OutputError
from headrace.storage.local import File
from headrace.storage.objects.spans import ByteRange, PinnedObject, RangeRead, merged, request
from headrace.storage.objects.store import concurrently
from headrace.storage.scratch import scratch_folder

_BLOCK = 32 << 10


class Mirror:
    """A copy of some objects in one sparse file without a name, so nothing is left however the process ends.

    Whatever is missing is fetched in aligned runs of `least` bytes.
    """

    def __init__(self, paths: Sequence[PinnedObject], least: int = _BLOCK) -> None:
        self.folder, self._step = scratch_folder(), least // _BLOCK
        self._sizes = {path: path.stat().st_size for path in paths}
        blocks = [0, *itertools.accumulate(-(-size // _BLOCK) for size in self._sizes.values())]
        self._firsts, self._present = dict(zip(self._sizes, blocks, strict=False)), np.zeros(blocks[-1], bool)
        self._filling = threading.Lock()
        try:
            with tempfile.TemporaryFile(dir=self.folder) as nameless:
                self._file = File.of(os.dup(nameless.fileno()))
            weakref.finalize(self, self._file.close)
            self._file.resize(max(1, blocks[-1]) * _BLOCK)
            self._map = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise self._failure(error) from error

    def view(self, path: PinnedObject) -> memoryview:
        """Return all of an object. What has not been filled reads as zeros."""
        start = self._firsts[path] * _BLOCK
        return self._map[start : start + self._sizes[path]]

    def read(self, reads: Sequence[RangeRead]) -> None:
        self.fill(read.span for read in reads)
        for path, start, into in reads:
            into[:] = self.view(path)[start : start + len(into)]

    def fill(self, spans: Iterable[ByteRange]) -> None:
        blocks = {(path, start // _BLOCK, -(-stop // _BLOCK)) for path, start, stop in spans}
        if not (wanted := [each for each in blocks if not self._marks(*each).all()]):
            return
        step = self._step
        with self._filling:  # Whoever waits here mostly wants the same bytes.
            runs = {(path, first // step * step, -(-last // step) * step) for path, first, last in wanted}
            gaps = [gap for run in runs for gap in self._gaps(*run)]
            concurrently(functools.partial(request, deliver=self._store), merged(gaps))
            for run in runs:
                self._marks(*run)[:] = True

    def _marks(self, path: PinnedObject, first: int, last: int) -> "np.ndarray[tuple[int], np.dtype[np.bool_]]":
        base = self._firsts[path]
        return self._present[base + first : base + min(last, -(-self._sizes[path] // _BLOCK))]

    def _gaps(self, path: PinnedObject, first: int, last: int) -> list[ByteRange]:
        edges = first + np.flatnonzero(np.diff(self._marks(path, first, last), prepend=True, append=True))
        return [
            ByteRange(path, a * _BLOCK, min(b * _BLOCK, self._sizes[path])) for a, b in edges.reshape(-1, 2).tolist()
        ]

    def _store(self, path: PinnedObject, at: int, content: bytes) -> None:
        """Write to the file, and not through the mapping, where a full disk would kill the process."""
        try:
            self._file.write_at(content, self._firsts[path] * _BLOCK + at)
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> OutputError:
        return OutputError(
            f"Cannot keep a temporary copy of {next(iter(self._sizes))} in {self.folder}: {error.strerror}. "
            "Set TMPDIR to a folder with more room, or convert the data to Parquet, which needs no copy."
        )
