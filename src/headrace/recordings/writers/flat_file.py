"""One file of rows that tasks on many machines fill. No two tasks write the same page of it.

A client with a cache of its own may send a whole page for a part of one, and so undo another's write. Most tasks are
whole pages anyway. Where they are not, each leaves its ends in two pages of its own in NAME.seams, for `join`.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from headrace.storage import revalidation
from headrace.storage.local import PAGE, DirectFile, File, bytes_of, file_system, is_remote
from headrace.storage.network_file import NetworkFile
from headrace.units import format_size

_SEAM = 2 * PAGE


class Part(NamedTuple):
    path: Path
    header: bytes  # Whole pages.
    row_bytes: int
    rows: int
    task_rows: int
    staging: Path

    @property
    def size(self) -> int:
        return len(self.header) + self.rows * self.row_bytes

    @property
    def seams(self) -> Path | None:
        shares_pages = self.task_rows < self.rows and self.task_rows * self.row_bytes % PAGE
        return self.staging / f"{self.path.name}.seams" if shares_pages else None

    @property
    def seams_size(self) -> int:
        return -(-self.rows // self.task_rows) * _SEAM

    def cuts(self, row: int) -> tuple[int, int, int, int]:
        """Where the task at this row starts, where its whole pages start and stop, and where it stops."""
        start, stop = (len(self.header) + min(at, self.rows) * self.row_bytes for at in (row, row + self.task_rows))
        first = min(start + -start % PAGE, stop)
        return start, first, max(first, stop - stop % PAGE), stop

    def is_reserved(self) -> bool:
        sizes = {self.path: self.size} | ({self.seams: self.seams_size} if self.seams else {})
        return all((status := revalidation.stat(path)) and status.st_size == size for path, size in sizes.items())


class FlatFile:
    """Opening it changes no byte, since other machines may have written theirs already."""

    def __init__(self, part: Part, *, durable: bool) -> None:
        self._part, self._durable, self._kind = part, durable, file_system(part.path)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self._open())
            self._file.reserve(part.size)
            self._seams = stack.enter_context(File(part.seams, write=True, read=False)) if part.seams else None
            if self._seams:
                self._seams.reserve(part.seams_size)
            self.close = stack.pop_all().close

    def write(self, row: int, rows: Any) -> None:
        part, view = self._part, bytes_of(rows)
        start, first, last, _ = part.cuts(row)
        if row == 0:
            self._file.write_at(part.header, 0)
        if not self._seams:
            self._file.write_at(view, start)
            return
        self._file.write_at(view[first - start : last - start], first)
        ends = (bytes(end).ljust(PAGE, b"\0") for end in (view[: first - start], view[last - start :]))
        self._seams.write_at(b"".join(ends), row // part.task_rows * _SEAM)

    def sync(self) -> None:
        for file in filter(None, (self._file, self._seams)):
            file.sync()

    def join(self) -> None:
        """When every task is written."""
        if not self._seams:
            return
        with File(self._part.path, write=True, read=False) as file:
            place, run = 0, b""
            for offset, piece in self._ends():
                if offset != place + len(run) or len(run) >= PAGE:
                    file.write_at(run, place)
                    place, run = offset, b""
                run += piece
            file.write_at(run, place)
            if self._durable:
                file.sync()

    def way(self) -> str | None:
        """How it was written, as a sentence, where there was a choice."""
        if not isinstance(self._file, NetworkFile):
            return None
        ways = self._file.ways
        if not ways.direct.written and not ways.cached.written:
            return None
        names = ["in direct writes", "through the client's cache"]
        chosen, other = ways.direct, ways.cached
        if ways.best is ways.cached or not ways.direct.written:
            chosen, other, names = other, chosen, names[::-1]
        if chosen.rate and other.rate:
            why = f": {format_size(chosen.rate)}/s, against {format_size(other.rate)}/s {names[1]}"
        else:
            why = ", with too little to compare another way" if ways.direct.written else ", the only way open to it"
        return f"{self._part.path.name} went to network storage ({self._kind}) {names[0]}{why}."

    def _open(self) -> File:
        path = self._part.path
        if self._part.header:  # Its writes are too small to be worth a wait each.
            return File(path, write=True, read=False)
        if is_remote(self._kind):
            return NetworkFile(path)
        # Unsynced samples would otherwise pile up, and every checkpoint would take longer than the last.
        return DirectFile(path) if self._durable else File(path, write=True, read=False)

    def _ends(self) -> Iterator[tuple[int, bytes]]:
        part = self._part
        assert part.seams
        revalidation.exists(part.seams)  # Other machines have written to it.
        with part.seams.open("rb", buffering=1 << 20) as seams:
            for row in range(0, part.rows, part.task_rows):
                (start, first, last, stop), seam = part.cuts(row), seams.read(_SEAM)
                yield start, seam[: first - start]
                yield last, seam[PAGE : PAGE + stop - last]
