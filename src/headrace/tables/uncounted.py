"""Reads blocks that have not been counted, in order, by whichever threads need their rows.

A task that has served some rows then decodes blocks until as many are ready ahead as before. Decoding is thus spread
over the engine's own threads, and the plan grows before it runs out.
"""

import bisect
import threading
from collections.abc import Callable
from typing import NoReturn

import pyarrow as pa

from headrace.datasets.open_budget import after_decoding
from headrace.tables.blocks import Commit, UncountedBlocks
from headrace.tables.schemas import conformed

_BLOCK_BYTES = 1 << 20


class UncountedReader:
    """The `Growth` of one pass, from row `start` on. It keeps `memory` bytes ready, and at least `least_rows`."""

    def __init__(self, blocks: UncountedBlocks, start: int, memory: int, least_rows: int) -> None:
        self._blocks, self._decodings, self._lead, self._least_rows = blocks, blocks.decodings(), memory, least_rows
        self._cutting, self._lock = threading.Lock(), threading.Lock()
        self._starts, self._batches = list[int](), list[pa.RecordBatch]()  # Of the blocks that may still be needed.
        self._commits: dict[int, Commit] = {}  # Of the blocks that are decoded before their turn.
        self._claimed = self._committed = self._bytes = 0
        self._served = self._released = start
        self._is_cut, self._progress = False, 0.0
        self._error: Exception | None = None
        self.known, self._has_ended = 0, False
        self._decode_while(lambda: self.known < start + least_rows)

    @property
    def coming(self) -> int:
        rest = self.known / self._progress - self.known if self._progress else self._blocks.length
        return 0 if self._has_ended else max(1, int(rest))

    @property
    def failed(self) -> bool:
        return self._error is not None

    def read(self, start: int, stop: int) -> list[pa.RecordBatch]:
        """Return the rows between two positions, or up to the end, in slices of one schema."""
        with self._lock:
            if stop > self.known and self._error:
                raise self._error
            first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
            found = list(zip(self._starts[first:last], self._batches[first:last], strict=True))
            self._served = max(self._served, stop)
        slices = [batch[max(0, start - at) : stop - at] for at, batch in found]
        schema = max((each.schema for each in slices[::-1]), key=len)
        return [conformed(each, schema, self._blocks.sources) for each in slices]

    def read_ahead(self) -> None:
        def is_short() -> bool:
            under_way, ready = self._claimed - self._committed, self.known - self._served
            size = ready * self._bytes / max(1, self.known) + under_way * _BLOCK_BYTES
            return size < self._lead or (not under_way and ready < self._least_rows)

        self._decode_while(is_short)

    def release(self, stop: int) -> None:
        with self._lock:
            self._released = stop
            self._drop()

    def close(self) -> None:
        with self._cutting:
            self._is_cut = True
            self._decodings.close()

    def _decode_while(self, is_needed: Callable[[], bool]) -> None:
        while True:
            with self._cutting:
                if self._is_cut or self._has_ended or not is_needed():
                    return
                number, self._claimed = self._claimed, self._claimed + 1
                try:
                    decode = next(self._decodings, None)
                except Exception as error:
                    decode = _raising(error)
                self._is_cut = decode is None
            try:
                commit = decode() if decode else _raising(StopIteration())
            except Exception as error:
                commit = _raising(error)
            after_decoding()
            with self._lock:
                self._commits[number] = commit
                while not self._has_ended and self._committed in self._commits:
                    self._commit(self._commits.pop(self._committed))
                    self._committed += 1

    def _commit(self, commit: Commit) -> None:
        try:
            batch, _, self._progress = commit()
        except Exception as error:  # It is kept for the task that needs the block, so earlier rows still arrive.
            self._error = None if isinstance(error, StopIteration) else error
            self._has_ended = True
            return
        if batch.num_rows:
            self._starts.append(self.known)
            self._batches.append(batch)
            self._bytes += batch.get_total_buffer_size()
            self.known += batch.num_rows
            self._drop()

    def _drop(self) -> None:
        done = max(0, bisect.bisect_right(self._starts, self._released) - 1)
        del self._starts[:done], self._batches[:done]


def _raising(error: Exception) -> Callable[[], NoReturn]:
    def fail() -> NoReturn:
        raise error

    return fail
