"""The first stage of a pipeline over records: all of a task's rows or batches in one call."""

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from headrace.datasets.batching import arrange
from headrace.datasets.logical_plan import Picked, Request, Shape, SourceReader
from headrace.datasets.orders import Order
from headrace.datasets.permutation import Indices
from headrace.engine.plan import Stage
from headrace.storage.mmap_advice import pages_fetched
from headrace.tables.blocks import UncountedBlocks
from headrace.tables.data import RecordData
from headrace.tables.mapping import MappedFiles
from headrace.tables.picked import PickedBlocks
from headrace.tables.rows import ArrowRows
from headrace.tables.stores import QuickStore, RowStore, TableStore, in_groups, pad_kernel
from headrace.tables.uncounted import UncountedReader
from headrace.tables.windows import WindowReader

_LEAST_BYTES = 1 << 20  # Padded and widened, they may take ten times that.
_LEAST_BARE = 3 << 20
_MOST_BYTES = 4 << 20
_GLANCE_SECONDS = 0.0005
_FETCHED_ROWS = range(2048, 8192)  # For a task that only fetches them.


class _TableReader(SourceReader):
    """A reader of records of about `size` bytes each, of which there are `length`."""

    by_position = True
    _copies = 2
    _is_mapped = False  # Whether the rows stay in memory in any case, so that a view of one keeps nothing else there.

    def __init__(self, request: Request, name: str, size: float, length: int, *, tabular: bool, bare: bool) -> None:
        # A task is never less than a batch. It is gathered, and then copied into Python's objects.
        least = int(size * min(request.batch.rows if request.batch else 1, length))
        peak = self._copies * least if least > _MOST_BYTES else 0
        super().__init__(Stage("read", self._read, "chunk", memory=peak, executor="thread", builtin=True))
        self._request, self._name, batch = request, name, request.batch
        # A call lets go of the GIL many times. While a training step holds it, that takes long however few rows there
        # are, so task sizes must not follow the clock down.
        self.least_rows = int(min((_LEAST_BARE if bare else _LEAST_BYTES) / size, 8192))
        self.most_rows = int(_MOST_BYTES / size)
        self.collates = bool(batch and request.shape and not batch.collate)
        if batch and batch.bucket_by is not None:
            self.collates &= tabular and not callable(batch.bucket_by)
        if self.collates and tabular and request.shape and request.shape.kind != "arrow":
            pad_kernel()

    def _read(self, positions: Sequence[int]) -> list[Any]:
        raise NotImplementedError

    def _made(self, store: RowStore, rows: Indices) -> list[Any]:
        batch, shape, column = self._request.batch, self._request.shape, self._request.column
        if (name := self._request.array_column) is not None and isinstance(store, TableStore):
            values = store.with_arrays(rows, name, copies=not self._is_mapped)
            return in_groups(values, batch.rows) if batch else values
        if not batch:
            return (
                store.arrays(rows, column)
                if column is not None and isinstance(store, TableStore)
                else store.values(rows)
            )
        if not (self.collates and shape):
            return in_groups(store.values(rows), batch.rows)
        if batch.bucket_by is None:
            return store.batches(rows, batch, shape)
        assert isinstance(store, TableStore)
        pools = zip(
            in_groups(rows, batch.rows), in_groups(store.lengths(rows, batch.bucket_by), batch.rows), strict=True
        )
        arranged = np.concatenate([pool[arrange(lengths, batch.size)] for pool, lengths in pools])
        return in_groups(store.batches(arranged, batch, shape), batch.rows // batch.size)


class RecordReader(_TableReader):
    def __init__(self, data: RecordData, request: Request, name: str) -> None:
        size = data.record_bytes(heaviest=not (request.scattered and data.store))
        if data.store and data.blocks and not data.bare:  # Its rows are decoded before they are gathered.
            self._copies = 3
        super().__init__(
            request, name, size, data.length, tabular=data.schema is not None and not data.bare, bare=data.bare
        )
        self._data, self._order, self._is_mapped = data, Order(()), bool(data.store)
        self._windows: WindowReader | None = None
        is_plain = (
            self.collates and request.batch and request.batch.bucket_by is None and request.shape != Shape("arrow")
        )
        if request.for_loop and is_plain and isinstance(data.store, QuickStore):
            self.finish = _finisher(data.mapping, data.store)
            self.least_rows, self.most_rows = _FETCHED_ROWS.start, _FETCHED_ROWS.stop
        if data.store and request.scattered:
            self.notes = data.sources.expect_shuffle(size)

    def begin(self, order: Order, picked: Picked | None = None) -> None:
        data, self._order = self._data, order
        data.mapping.check()
        if data.store:
            data.mapping.expect(scattered=self._request.scattered)
        elif data.blocks:
            blocks = PickedBlocks(data.blocks, picked, self._name) if picked else data.blocks
            self._windows = WindowReader(blocks, order, self._name, data.sources, self.decoders, self.spill_folder)

    def end(self) -> None:
        self._data.mapping.expect(scattered=False)
        if self._windows:
            self._windows.close()

    def _read(self, positions: Sequence[int]) -> list[Any]:
        data, batch = self._data, self._request.batch
        data.mapping.glance()
        start, stop = positions[0], min(positions[-1] + (batch.rows if batch else 1), self._order.length)
        if self._windows:
            return self._windows.read(start, stop, lambda rows, at: self._made(data.store_for(rows), at))
        assert data.store
        if self.finish and batch:
            cast(QuickStore, data.store).fetch(rows := self._order.records(start, stop))
            return in_groups(rows, batch.size)
        if not (data.rows and self._request.scattered):
            return self._made(data.store, self._order.records(start, stop))
        before = pages_fetched()
        made = self._made(data.store, self._order.records(start, stop))
        data.rows.cold = pages_fetched() - before > (stop - start) / 20
        return made


def _finisher(mapping: MappedFiles, store: QuickStore) -> Callable[[Indices], Any]:
    """Return what makes a batch of some rows. It looks for a file that was cut short as often as tasks would."""
    due = 0.0

    def finish(rows: Indices) -> Any:
        nonlocal due
        if time.monotonic() >= due:
            mapping.glance()
            due = time.monotonic() + _GLANCE_SECONDS
        return store.batch(rows)

    return finish


class UncountedRecordReader(_TableReader):
    """A reader of records in their order, from files that have not been counted."""

    _pass: UncountedReader

    def __init__(self, blocks: UncountedBlocks, request: Request, name: str) -> None:
        super().__init__(request, name, blocks.row_bytes, blocks.length, tabular=True, bare=False)
        self._blocks, self._start, batch = blocks, 0, request.batch
        self._step = batch.rows if batch else 1
        is_plain = self.collates and batch and batch.pad is None and batch.bucket_by is None
        self._gives_slices = bool(is_plain and request.shape and request.shape.kind == "arrow")

    def begin_uncounted(self, start: int, memory: int) -> UncountedReader:
        self._pass, self._start = UncountedReader(self._blocks, start, memory, 2 * self._step), start
        return self._pass

    def end(self) -> None:
        self._pass.close()

    def _read(self, positions: Sequence[int]) -> list[Any]:
        batch, stop = self._request.batch, positions[-1] + self._step
        if batch and not (self._pass.coming or self._pass.failed):
            stop = min(stop, self._start + batch.kept(self._pass.known - self._start))
        if self._gives_slices:
            parts = (self._pass.read(start, min(start + self._step, stop)) for start in positions)
            made = [slices[0] if len(slices) == 1 else pa.concat_batches(slices) for slices in parts]
        else:
            slices = self._pass.read(positions[0], stop)
            rows = ArrowRows(slices[0].schema, slices, lambda _: self._name)
            made = self._made(TableStore(rows), np.arange(rows.length))
        self._pass.read_ahead()
        return made
