"""The blocks of the records that `take`, `skip`, `select`, `split` or `sample` has chosen from a source's blocks."""

import contextlib
from collections.abc import Generator, Iterator

import numpy as np
import pyarrow as pa

from headrace.datasets.logical_plan import Picked
from headrace.datasets.permutation import Indices
from headrace.storage.byte_source import SourceRange
from headrace.tables.blocks import Blocks
from headrace.tables.rows import ArrowRows


class PickedBlocks:
    """Where the records are sorted, a block is what is left of one of the source's. Otherwise it is a run of them."""

    def __init__(self, blocks: Blocks, picked: Picked, name: str) -> None:
        self._blocks, self._picked, self._name, layout = blocks, picked, name, picked.layout
        self._starts = np.cumsum([0, *blocks.counts])
        self.schema, self.cursor_bytes, self.readers = blocks.schema, layout.cursor_bytes, layout.readers
        self.counts: list[int] = layout.counts.tolist()
        self.sizes: list[int] = layout.sizes.tolist()

    def spans(self, block: int) -> list[SourceRange]:
        return list(self._blocks.spans(block)) if self._picked.is_sorted else []

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        first = int(self._picked.layout.starts[block])
        records = self._picked.records[first : first + self.counts[block]]
        records = np.arange(records.start, records.stop) if isinstance(records, range) else records
        if self._picked.is_sorted:
            yield from self._rows_in(block, records)
            return
        wanted, places = np.unique(records, return_inverse=True)
        bounds = np.searchsorted(wanted, self._starts)
        parts = [
            part
            for at in np.flatnonzero(np.diff(bounds)).tolist()
            for part in self._rows_in(at, wanted[bounds[at] : bounds[at + 1]])
        ]
        yield self._taken(parts, places)

    def _rows_in(self, block: int, records: Indices) -> Iterator[pa.RecordBatch]:
        """Yield some of one block's records, which are sorted, and decode no further than the last."""
        rows = records - self._starts[block]
        with contextlib.closing(self._blocks.read(block)) as batches:
            for batch in batches:
                own, rows = np.split(rows, [np.searchsorted(rows, batch.num_rows)])
                if len(own):
                    yield batch if np.array_equal(own, np.arange(batch.num_rows)) else self._taken([batch], own)
                if not len(rows := rows - batch.num_rows):
                    return

    def _taken(self, batches: list[pa.RecordBatch], rows: Indices) -> pa.RecordBatch:
        return ArrowRows(self.schema, batches, lambda _: self._name).select(rows).record_batch()
