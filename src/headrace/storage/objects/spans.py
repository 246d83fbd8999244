"""Fetches many spans of objects: neighbours in one request, and several requests at once."""

import bisect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from headrace.storage.objects.store import AT_ONCE, Entry, ObjectStore, concurrently

GAP = 64 << 10  # Fewer bytes than this cost less than another request does.
_LEAST, _MOST = 1 << 20, 8 << 20  # Of a request into which a longer span is cut.


class PinnedObject(Protocol):
    """An object at the version that a listing saw, as an `ObjectPath` can be."""

    key: str

    @property
    def store(self) -> ObjectStore: ...

    def entry(self) -> Entry | None: ...

    def stat(self) -> os.stat_result: ...


class ByteRange(NamedTuple):
    path: PinnedObject
    start: int
    stop: int


class RangeRead(NamedTuple):
    path: PinnedObject
    start: int
    into: memoryview

    @property
    def span(self) -> ByteRange:
        return ByteRange(self.path, self.start, self.start + len(self.into))


def merged(spans: Iterable[ByteRange]) -> list[ByteRange]:
    """Return the requests that cover them."""
    runs: list[ByteRange] = []
    for span in sorted(spans, key=lambda span: (span.path.key, span.start)):
        if runs and span.start <= runs[-1].stop + GAP and span.path == runs[-1].path:
            runs[-1] = ByteRange(span.path, runs[-1].start, max(span.stop, runs[-1].stop))
        elif span.start < span.stop:
            runs.append(span)
    size = min(max(sum(run.stop - run.start for run in runs) // AT_ONCE, _LEAST), _MOST)
    return [piece for run in runs for piece in cut(run, size)]


def cut(span: ByteRange, size: int) -> list[ByteRange]:
    """Cut a span into equal pieces of about that size."""
    path, start, stop = span
    pieces = max(1, round((stop - start) / size))
    bounds = [start + (stop - start) * number // pieces for number in range(pieces + 1)]
    return [ByteRange(path, bounds[number], bounds[number + 1]) for number in range(pieces)]


def request(span: ByteRange, deliver: Callable[[PinnedObject, int, bytes], None]) -> None:
    """Fetch a span. Bytes are handed on as they arrive, so a request holds next to no memory."""
    path, entry = span.path, span.path.entry()
    assert entry
    path.store.read_range(path.key, entry, span.start, span.stop, lambda at, content: deliver(path, at, content))


def fetch(reads: Sequence[RangeRead]) -> None:
    deliver = filling(reads)
    concurrently(lambda span: request(span, deliver), merged(read.span for read in reads))


def filling(reads: Sequence[RangeRead]) -> Callable[[PinnedObject, int, bytes], None]:
    """Return a function that puts the bytes that arrive wherever they are wanted."""
    by_path: dict[PinnedObject, list[RangeRead]] = {}
    for read in sorted(reads, key=lambda read: read.start):
        by_path.setdefault(read.path, []).append(read)
    longest = max((len(read.into) for read in reads), default=0)

    def deliver(path: PinnedObject, at: int, content: bytes) -> None:
        wanted, source, end = by_path[path], memoryview(content), at + len(content)
        first, last = (bisect.bisect_left(wanted, edge, key=lambda read: read.start) for edge in (at - longest, end))
        for _, start, into in wanted[first:last]:
            if (low := max(at, start)) < (high := min(end, start + len(into))):
                into[low - start : high - start] = source[low - at : high - at]

    return deliver
