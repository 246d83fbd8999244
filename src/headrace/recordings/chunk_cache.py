"""Keeps decoded chunks for the tasks of one run, so that each is decoded once although margins straddle them.

Tasks are shorter than chunks, so neighbours want the same chunk at the same time. One decodes it, and the others
decode the chunks that follow instead of waiting. A cache of any size gives the same samples.
"""

import bisect
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError

FEWEST_SLOTS = 2  # For a window that straddles two chunks.


class Chunked(Protocol):
    """Rows that are stored in chunks. Equal objects hold the same rows."""

    @property
    def columns(self) -> int: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def bounds(self) -> Sequence[int]:
        """The row at which each chunk starts, and last the number of rows."""

    @property
    def chunk_rows(self) -> int:
        """The most that a chunk decodes to."""

    def decode(self, index: int, into: NDArray[Any]) -> None:
        """Decode one chunk into an array of `chunk_rows` rows."""


@dataclass
class _Entry:
    """A chunk that is decoded or is being decoded, and how many reads are using it."""

    table: Chunked
    chunk: int
    rows: NDArray[Any]
    users: int = 1
    ready: bool = False


class _Cache:
    """The chunks of tables of one width. Reading moves forwards, so the chunk that came first leaves first."""

    def __init__(self, tables: Sequence[Chunked], slots: int, ahead: int) -> None:
        self._shape = max(table.chunk_rows for table in tables), tables[0].columns
        self._slots, self._ahead = min(slots, sum(len(table.bounds) - 1 for table in tables)), ahead
        self.memory = self._slots * self._shape[0] * self._shape[1] * tables[0].dtype.itemsize
        self._entries: dict[tuple[Chunked, int], _Entry] = {}
        self._reading: list[tuple[Chunked, int]] = []  # The first chunk of each read that is under way.
        self._changed = threading.Condition()

    def fill(self, table: Chunked, rows: NDArray[Any], start: int) -> None:
        bounds, stop = table.bounds, start + len(rows)
        first = bisect.bisect_right(bounds, start) - 1
        with self._changed:
            self._reading.append((table, first))
        try:
            for index in range(first, bisect.bisect_left(bounds, stop)):
                entry, at = self._take(table, index), bounds[index]
                begin, end = max(start, at), min(stop, bounds[index + 1])
                try:
                    rows[begin - start : end - start] = entry.rows[begin - at : end - at]
                finally:
                    self._release(entry)
        finally:
            with self._changed:
                self._reading.remove((table, first))

    def _take(self, table: Chunked, index: int) -> _Entry:
        ahead = self._ahead
        while True:
            with self._changed:
                found = self._entries.get((table, index))
                if found and found.ready:
                    found.users += 1
                    return found
                entry = self._claim_ahead(table, index, ahead) if found else self._claim(table, index, needed=True)
                if not entry:
                    self._changed.wait()
                    continue
            if entry.chunk == index:
                self._decode(entry)
                return entry
            try:
                self._decode(entry)
                self._release(entry)
            except InputError:  # That is for the task that needs the chunk to report, if there is one.
                ahead = 0

    def _claim_ahead(self, table: Chunked, index: int, ahead: int) -> _Entry | None:
        for later in range(index + 1, min(index + 1 + ahead, len(table.bounds) - 1)):
            if (table, later) not in self._entries:
                return self._claim(table, later, needed=False)
        return None

    def _claim(self, table: Chunked, index: int, *, needed: bool) -> _Entry | None:
        if len(self._entries) < self._slots:
            rows = np.empty(self._shape, table.dtype)
        else:
            idle = [entry for entry in self._entries.values() if not entry.users]
            passed = (entry for entry in idle if not self._is_wanted(entry))
            if not (old := next(passed, idle[-1] if needed and idle else None)):
                return None
            rows = self._entries.pop((old.table, old.chunk)).rows
        entry = self._entries[table, index] = _Entry(table, index, rows)
        return entry

    def _is_wanted(self, entry: _Entry) -> bool:
        return any(entry.chunk >= first and entry.table == table for table, first in self._reading)

    def _decode(self, entry: _Entry) -> None:
        done = False
        try:
            entry.table.decode(entry.chunk, entry.rows[: entry.table.chunk_rows])
            done = True
        finally:
            with self._changed:
                entry.ready = done
                if not done:
                    del self._entries[entry.table, entry.chunk]
                self._changed.notify_all()

    def _release(self, entry: _Entry) -> None:
        with self._changed:
            entry.users -= 1
            self._changed.notify_all()


class Caches:
    """A run's caches, with `slots` chunks for each width of table. Memory is taken as it is needed."""

    def __init__(self, tables: Iterable[Chunked], slots: int = FEWEST_SLOTS, ahead: int = 0) -> None:
        widths: defaultdict[Any, list[Chunked]] = defaultdict(list)
        for table in dict.fromkeys(tables):
            widths[table.columns, table.dtype].append(table)
        self._caches: dict[Chunked, _Cache] = {}
        self.memory = 0
        for alike in widths.values():
            cache = _Cache(alike, slots, ahead)
            self._caches |= dict.fromkeys(alike, cache)
            self.memory += cache.memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Caches, (list(self._caches),)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Have this thread use these caches, unless it is within a run that has caches for the same inputs."""
        outer = _IN_USE.get()
        token = _IN_USE.set(outer if outer and outer._caches.keys() >= self._caches.keys() else self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


_IN_USE: ContextVar[Caches | None] = ContextVar("caches", default=None)


def is_cached(table: Chunked) -> bool:
    caches = _IN_USE.get()
    return caches is not None and table in caches._caches


def fill(table: Chunked, rows: NDArray[Any], start: int) -> None:
    """Fill rows through the caches in use. Without one, it holds one chunk while it reads."""
    caches = _IN_USE.get()
    cache = caches._caches.get(table) if caches else None
    (cache or _Cache([table], 1, 0)).fill(table, rows, start)
