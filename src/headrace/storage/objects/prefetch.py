"""Fetches spans before they are read, soonest due first, within a fixed amount of memory.

What is expected only changes the speed: a read of anything else is a request of its own.
"""

import bisect
import heapq
import itertools
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from headrace.storage.objects.spans import GAP, ByteRange, PinnedObject, RangeRead, filling, request
from headrace.storage.objects.store import AT_ONCE

HORIZON = 12  # Turns ahead, for which anything is fetched.
_OVERDUE = 8  # Turns.
_LONGEST = 4 << 20  # Of a request for several pieces.


@dataclass(eq=False, slots=True)
class _PrefetchedRange:
    """A range that is fetched whole, and held until all of it has been read."""

    span: ByteRange
    due: float
    ends: list[int]  # Of the spans in it that have not been read to their end.
    started: bool = False
    forgotten: bool = False
    outcome: memoryview | Exception | None = None

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


class ReadAhead:
    """A queue of ranges to fetch. Time is counted in the caller's turns. Threads last only while there is work."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._changed = threading.Condition()
        self._pieces: dict[PinnedObject, list[_PrefetchedRange]] = {}  # In the object's order, and apart.
        self._queue: list[tuple[float, int, _PrefetchedRange]] = []
        self._started: set[_PrefetchedRange] = set()
        self._numbers = itertools.count()
        self._now = self._held = self._threads = 0

    def expect(self, spans: Iterable[tuple[ByteRange, float]], most: int) -> None:
        """Queue spans, each with the turn in which it is due. Neighbours share a request, of up to `most` bytes."""
        pieces: list[_PrefetchedRange] = []
        for span, due in sorted(spans, key=lambda each: (each[0].path.key, each[0].start)):
            last = (
                pieces[-1] if pieces and pieces[-1].span.path == span.path and int(pieces[-1].due) == int(due) else None
            )
            if last and 0 <= span.start - last.span.stop <= GAP and span.stop - last.span.start <= most:
                last.span, last.due = last.span._replace(stop=span.stop), min(due, last.due)
                last.ends.append(span.stop)
            elif span.start < span.stop:
                pieces.append(_PrefetchedRange(span, due, [span.stop]))
        with self._changed:
            for piece in pieces:
                if not self._overlapping(piece.span):
                    bisect.insort(self._pieces.setdefault(piece.span.path, []), piece, key=_stop)
                    heapq.heappush(self._queue, (piece.due, next(self._numbers), piece))
            self._staff()

    def advance(self, now: int) -> None:
        with self._changed:
            self._now = now
            if self._held > self.room // 2:
                # What has not been read long after its time makes way. It is fetched again if it is wanted after all.
                for piece in [each for each in self._started if each.due < now - _OVERDUE and each.outcome]:
                    self._drop(piece)
                    bisect.insort(
                        self._pieces[piece.span.path], _PrefetchedRange(piece.span, piece.due, piece.ends), key=_stop
                    )
            self._staff()

    def forget(self, spans: Iterable[ByteRange]) -> None:
        with self._changed:
            for piece in {piece for span in spans for piece in self._overlapping(span)}:
                self._drop(piece)
            self._staff()

    def read(self, wanted: RangeRead) -> list[RangeRead]:
        """Fill in what was expected, and return the rest."""
        (path, start, into), at, rest = wanted, wanted.start, []
        if not self._pieces.get(path):
            return [wanted]
        with self._changed:
            pieces = self._overlapping(wanted.span)
            for piece in pieces:
                if not piece.started:
                    heapq.heappush(self._queue, (-math.inf, next(self._numbers), piece))
            self._staff()
        for piece in pieces:
            low, high = max(at, piece.span.start), min(wanted.span.stop, piece.span.stop)
            with self._changed:
                while piece.outcome is None:
                    self._changed.wait()
                piece.ends = [end for end in piece.ends if not low < end <= high]
                if not piece.ends or isinstance(piece.outcome, Exception):
                    self._drop(piece)
                    self._staff()
            if isinstance(piece.outcome, Exception):
                raise piece.outcome
            into[low - start : high - start] = piece.outcome[low - piece.span.start : high - piece.span.start]
            rest.append(RangeRead(path, at, into[at - start : low - start]))
            at = high
        return [read for read in (*rest, RangeRead(path, at, into[at - start :])) if read.into]

    def _overlapping(self, span: ByteRange) -> list[_PrefetchedRange]:
        known = self._pieces.get(span.path, [])
        first = bisect.bisect_right(known, span.start, key=_stop)
        return known[first : bisect.bisect_left(known, span.stop, first, key=lambda piece: piece.span.start)]

    def _drop(self, piece: _PrefetchedRange) -> None:
        if not piece.forgotten:
            piece.forgotten, known = True, self._pieces[piece.span.path]
            del known[bisect.bisect_left(known, piece.span.stop, key=_stop)]
        if piece in self._started:
            self._started.remove(piece)
            self._held -= piece.size

    def _next(self) -> list[_PrefetchedRange]:
        """Return the pieces of the next request."""
        while self._queue:
            due, _, piece = self._queue[0]
            awaited = due == -math.inf
            run = self._run_from(piece) if not piece.started and (awaited or not piece.forgotten) else []
            if self._held + sum(each.size for each in run) > self.room:
                del run[1:]
                if run and not awaited:
                    return []
            if run and not awaited and due >= self._now + HORIZON:
                return []
            heapq.heappop(self._queue)
            for each in run:
                each.started = True
                if not each.forgotten:
                    self._started.add(each)
                    self._held += each.size
            if run:
                return run
        return []

    def _run_from(self, first: _PrefetchedRange) -> list[_PrefetchedRange]:
        """Return a piece with neighbours that are due together.

        While every thread has work, sharing a request saves CPU.
        """
        run, (path, start, _) = [first], first.span
        if len(self._queue) > 2 * AT_ONCE and not first.forgotten:
            limit = start + min(_LONGEST, self.room // AT_ONCE)
            for piece in self._overlapping(ByteRange(path, first.span.stop, limit)):
                adjoins = piece.span.start == run[-1].span.stop and piece.span.stop <= limit
                if piece.started or not adjoins or int(piece.due) != int(first.due):
                    break
                run.append(piece)
        return run

    def _staff(self) -> None:
        while self._threads < AT_ONCE and (run := self._next()):
            self._threads += 1
            threading.Thread(target=self._work, args=(run,), name="headrace-read-ahead", daemon=True).start()

    def _work(self, run: list[_PrefetchedRange]) -> None:
        while run:
            try:
                outcomes: list[memoryview | Exception] = [*_fetched([piece.span for piece in run])]
            except Exception as error:
                outcomes = [error] * len(run)
            with self._changed:
                while run:  # Nothing here may keep a piece once it has been read.
                    run.pop().outcome = outcomes.pop()
                self._changed.notify_all()
                run = self._next()
                self._threads -= not run


def _stop(piece: _PrefetchedRange) -> int:
    return piece.span.stop


def _fetched(spans: list[ByteRange]) -> list[memoryview]:
    """Fetch spans that follow one another. Each gets memory of its own, so that it can be freed alone."""
    reads = [RangeRead(path, start, np.empty(stop - start, np.uint8).data) for path, start, stop in spans]
    request(spans[0]._replace(stop=spans[-1].stop), filling(reads))
    return [read.into for read in reads]
