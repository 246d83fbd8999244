"""Decodes the windows of an order, each once, by whichever threads need them.

A task that has served some share of one window then decodes that share of the next. Decoding is thus spread evenly
over the tasks, on the engine's own threads, and the loop never waits at the edge of a window.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.open_budget import after_decoding
from headrace.datasets.orders import Order
from headrace.datasets.permutation import Indices
from headrace.datasets.windows import Window
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSources
from headrace.tables.blocks import Blocks
from headrace.tables.prefetch_plan import PrefetchPlan
from headrace.tables.rows import ArrowRows
from headrace.tables.spilling import Spill


class _Cursor:
    """A block that is partly decoded."""

    def __init__(self, batches: Generator[pa.RecordBatch, None, None]) -> None:
        self.batches, self.row = batches, 0
        self.rest: pa.RecordBatch | None = None

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        while self.row < stop:
            batch = self.rest if self.rest is not None else next(self.batches, None)
            if batch is None:
                raise InputError(
                    "A file has fewer rows than when it was opened. Do not change files while they are read."
                )
            first, last = max(0, start - self.row), min(batch.num_rows, stop - self.row)
            if first < last:
                yield batch if last - first == batch.num_rows else batch.slice(first, last - first)
            self.row, self.rest = self.row + last, batch.slice(last) if last < batch.num_rows else None


def _handed_out(batches: collections.deque[pa.RecordBatch]) -> Generator[pa.RecordBatch, None, None]:
    while batches:
        yield batches.popleft()


class _Load:
    def __init__(self, window: Window, unserved: int) -> None:
        self.slices: list[list[int]] = window.slices().tolist()
        self.parts: list[list[pa.RecordBatch]] = [[] for _ in self.slices]
        self.claimed = self.decoded = 0
        self.unserved, self.size = unserved, unserved
        self.rows: ArrowRows | None = None
        self.error: BaseException | None = None
        self.ready = threading.Event()


class WindowReader:
    """The reader of one pass. It decodes up to `decoders` blocks at once, and may keep rows in `spill_folder`."""

    def __init__(
        self, blocks: Blocks, order: Order, name: str, sources: ByteSources, decoders: int, spill_folder: str | None
    ) -> None:
        self._blocks, self._order, self._name = blocks, order, name
        self._decoders = threading.Semaphore(decoders)
        self._spill = Spill(spill_folder, blocks.schema) if spill_folder else None
        self._prefetch_plan = PrefetchPlan(sources, blocks, self._slices_of, len(order.stretches))
        self._lock = threading.Lock()
        self._loads: dict[int, _Load] = {}
        self._cursors: dict[int, _Cursor] = {}
        self._complete = 0  # Windows before this one have been decoded.

    def read(self, start: int, stop: int, use: Callable[[ArrowRows, Indices], list[Any]]) -> list[Any]:
        """Return what `use` makes of the records between two positions of the order."""
        parts, pieces = list(self._order.parts(start, stop)), []
        for number, (window, positions) in parts:
            assert isinstance(window, Window)
            load = self._whole(number)
            assert load.rows
            if len(parts) == 1:
                result = use(load.rows, window.places(positions))
            else:
                pieces.append(load.rows.select(window.places(positions)).record_batch())
            with self._lock:
                load.unserved -= len(positions)
                if load.unserved <= 0:
                    self._loads.pop(number, None)
            served = 1 - load.unserved / load.size
            del load
        if pieces:
            result = use(ArrowRows(self._blocks.schema, pieces, lambda _: self._name), np.arange(stop - start))
        if self._spill:
            self._spill.drop_pages()
        if self._complete == number + 1 < len(self._order.stretches):
            with self._lock:
                upcoming = self._load(number + 1) if self._complete == number + 1 else None
            if upcoming:
                self._decode(upcoming, served)
        return result

    def close(self) -> None:
        with self._lock:
            cursors, self._cursors, self._loads = self._cursors, {}, {}
            self._prefetch_plan.close()
        for cursor in cursors.values():
            cursor.batches.close()

    def _load(self, number: int) -> _Load:
        if number not in self._loads:
            window, positions = self._order.stretches[number]
            assert isinstance(window, Window)
            self._loads[number] = _Load(window, len(positions))
            self._prefetch_plan.advance_to(number)
        return self._loads[number]

    def _slices_of(self, number: int) -> list[list[int]]:
        window = self._order.stretches[number][0]
        assert isinstance(window, Window)
        slices: list[list[int]] = window.slices().tolist()
        return slices

    def _whole(self, number: int) -> _Load:
        """Return a decoded window. Earlier ones come first, so that each block is decoded from its start to its end."""
        while True:
            with self._lock:
                turn = min(self._complete, number)
                load = self._load(turn)
            self._decode(load, 1)
            load.ready.wait()
            if load.error:
                raise load.error
            with self._lock:
                self._complete = max(self._complete, turn + 1)
            if turn == number:
                return load

    def _decode(self, load: _Load, share: float) -> None:
        """Decode a share of a window. A fault is kept for the task that needs it, so earlier records still arrive."""
        try:
            while True:
                with self._lock:
                    if load.error or (index := load.claimed) + 1 > share * len(load.slices):
                        return
                    load.claimed += 1
                with self._decoders:
                    load.parts[index] = self._slice(*load.slices[index])
                    after_decoding()
                with self._lock:
                    load.decoded += 1
                    if load.decoded < len(load.slices):
                        continue
                batches = [batch for part in load.parts for batch in part]
                load.rows = ArrowRows(self._blocks.schema, batches, lambda _: self._name)
                load.ready.set()
        except BaseException as error:
            load.error = error
            load.ready.set()

    def _slice(self, block: int, start: int, stop: int) -> list[pa.RecordBatch]:
        with self._lock:
            cursor = self._cursors.pop(block, None)
        if cursor and cursor.row > start:
            cursor.batches.close()
        whole = self._blocks.sizes[block] <= self._blocks.readers.whole_below
        if not cursor or cursor.row > start:
            batches = self._blocks.read(block)
            if whole:
                with contextlib.closing(batches):
                    batches = _handed_out(collections.deque(self._kept(batches)))
            cursor = _Cursor(batches)
        with contextlib.ExitStack() as stack:
            stack.callback(cursor.batches.close)
            parts = list(cursor.read(start, stop)) if whole else self._kept(cursor.read(start, stop))
            if stop == self._blocks.counts[block]:
                for _ in cursor.batches:  # A checksum may follow the last row.
                    pass
            else:
                with self._lock:
                    self._cursors[block] = cursor
                stack.pop_all()
        return parts

    def _kept(self, batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
        return self._spill.keep(batches) if self._spill else list(batches)
