"""An opened source of records: a store that reads any record alone, or blocks that each decode from their start."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, runtime_checkable

import numpy as np
import pyarrow as pa

from headrace.datasets.open_budget import after_decoding
from headrace.storage.byte_source import ByteSources
from headrace.tables.blocks import Blocks
from headrace.tables.mapping import MappedFiles
from headrace.tables.prefetch_plan import PrefetchPlan, in_turns
from headrace.tables.rows import ArrowRows
from headrace.tables.stores import RowStore, store_of


@runtime_checkable
class LoadableStore(RowStore, Protocol):
    """A store that is not Arrow, and can make a copy of itself in memory."""

    def loaded(self) -> RowStore: ...


@dataclass(frozen=True)
class RecordData:
    """The records of one source. With a `store`, any record can be read alone. Otherwise there are `blocks`."""

    length: int
    schema: pa.Schema | None = None
    store: RowStore | None = None
    blocks: Blocks | None = None
    rows: ArrowRows | None = None  # What the store reads, where that is Arrow.
    bare: bool = False  # Whether a record is its one column's value.
    mapping: MappedFiles = field(default_factory=MappedFiles)
    held: int = 0
    notes: Sequence[str] = ()
    sources: ByteSources = field(default_factory=ByteSources)  # The files that are still to be read.
    store_bytes: int = 0  # The size of all the records, where they are neither Arrow rows nor blocks.
    row_type: str = "dict"  # What a record is, in words.
    files: Sequence[int] = ()  # The number of the file that each block, or each batch of `rows`, is from.
    partitions: Sequence[str] = ()  # The columns that come from the names of folders.
    block_store: Callable[[ArrowRows], RowStore] | None = None  # What reads decoded blocks, if not the usual store.

    @classmethod
    def of_rows(cls, rows: ArrowRows, mapping: MappedFiles, sources: ByteSources, *, bare: bool = False) -> Self:
        store = store_of(rows, bare=bare)
        return cls(rows.length, rows.schema, store, rows=rows, bare=bare, mapping=mapping, sources=sources)

    @classmethod
    def of_blocks(cls, blocks: Blocks, sources: ByteSources, files: Sequence[int] = ()) -> Self:
        return cls(sum(blocks.counts), blocks.schema, blocks=blocks, sources=sources, files=files)

    def store_for(self, decoded: ArrowRows) -> RowStore:
        """Return the store that gives the records of some decoded blocks."""
        return self.block_store(decoded) if self.block_store else store_of(decoded, bare=self.bare)

    def record_bytes(self, *, heaviest: bool) -> float:
        """Return the size of a record on average, or in the part of the source where they are largest."""
        if self.blocks:
            sizes, counts = list(self.blocks.sizes), list(self.blocks.counts)
        elif self.rows:
            sample = self.rows.batches[:: len(self.rows.batches) // 64 + 1]
            # The exact size depends on offsets, which may not have been fetched.
            sizes = [_size_of(batch) if self.mapping.complete else batch.get_total_buffer_size() for batch in sample]
            counts = [batch.num_rows for batch in sample]
        else:
            sizes, counts = [self.store_bytes], [self.length]
        each = np.divide(sizes, np.maximum(1, counts))
        return float(max(1, each.max(initial=0) if heaviest else sum(sizes) / max(1, sum(counts))))

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Yield copies of all its records, in order."""
        if self.blocks:
            turns = in_turns(self.blocks)
            with contextlib.closing(
                PrefetchPlan(self.sources, self.blocks, turns.__getitem__, len(turns))
            ) as prefetch_plan:
                for turn, slices in enumerate(turns):
                    prefetch_plan.advance_to(turn)
                    for block, _, _ in slices:
                        yield from self.blocks.read(block)
                        after_decoding()
            return
        assert self.rows
        start, size = 0, 16
        while start < self.length:
            self.mapping.glance()
            batch = self.rows.select(np.arange(start, min(start + size, self.length))).record_batch()
            start, size = start + size, max(1, min(4 * size, (4 << 20) * size // max(1, _size_of(batch))))
            yield batch

    def first_batch(self, block: int) -> pa.RecordBatch:
        assert self.blocks
        with self.sources.glancing(self.blocks.spans(block)):
            return next(self.blocks.read(block))


def _size_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:  # It has no answer for some types.
        return int(batch.get_total_buffer_size())
