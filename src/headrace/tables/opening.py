"""Opens a source's files or its table, and copies them to a cache where the user has asked for one."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget, after_decoding
from headrace.errors import BudgetError, InputError, OutputError
from headrace.formats.ipc import open_ipc
from headrace.formats.live import files_of, open_live
from headrace.formats.mapped import Maps
from headrace.formats.npy import NpyStore, mapped
from headrace.formats.objects.arrow import open_arrow
from headrace.formats.objects.npy import open_npy
from headrace.storage.local import replacing
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.remote import Remote
from headrace.storage.objects.retries import StorageError
from headrace.tables.blocks import Blocks, batch_overhead
from headrace.tables.dictionary_types import with_wide_dictionaries
from headrace.tables.discovery import CACHE_PREFIX, Found
from headrace.tables.prefetch_plan import PrefetchPlan, in_turns
from headrace.tables.rows import ArrowRows
from headrace.tables.stores import BytesStore, RowStore, store_of
from headrace.units import format_size

_CACHE_FORMAT = f"{CACHE_PREFIX}1"  # Part of each copy's name, so another version makes its own.
_COLUMN_BYTES = 1200  # Our own objects for each column: its name, its field and its forms.


@dataclass(frozen=True)
class Data:
    """With a `store`, any record can be read alone. Otherwise there are `blocks`."""

    length: int
    schema: pa.Schema | None = None
    store: RowStore | None = None
    blocks: Blocks | None = None
    rows: ArrowRows | None = None  # What the store reads, where that is Arrow.
    bare: bool = False  # Whether a record is its one column's value.
    maps: Maps = field(default_factory=Maps)
    held: int = 0
    notes: Sequence[str] = ()
    remote: Remote | None = None  # Where its bytes come from object storage.

    def record_bytes(self, *, heaviest: bool) -> float:
        """On average, or in the part of it where they are largest."""
        if self.blocks:
            sizes, counts = list(self.blocks.sizes), list(self.blocks.counts)
        elif self.rows:
            sample = self.rows.batches[:: len(self.rows.batches) // 64 + 1]
            # The exact size depends on offsets, which may not have been fetched.
            sizes = [batch.get_total_buffer_size() if self.remote else _size_of(batch) for batch in sample]
            counts = [batch.num_rows for batch in sample]
        else:
            assert isinstance(self.store, NpyStore)
            sizes, counts = [sum(array.nbytes for array in self.store.arrays)], [self.length]
        each = np.divide(sizes, np.maximum(1, counts))
        return float(max(1, each.max(initial=0) if heaviest else sum(sizes) / max(1, sum(counts))))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Copies of all its records, in order."""
        if self.blocks:
            turns = in_turns(self.blocks)
            with contextlib.closing(
                PrefetchPlan(self.remote, self.blocks, turns.__getitem__, len(turns))
            ) as prefetch_plan:
                for turn, slices in enumerate(turns):
                    prefetch_plan.reach(turn)
                    for block, _, _ in slices:
                        yield from self.blocks.read(block)
                        after_decoding()
            return
        assert self.rows
        start, size = 0, 16
        while start < self.length:
            self.maps.glance()
            batch = self.rows.select(np.arange(start, min(start + size, self.length))).record_batch()
            start, size = start + size, max(1, min(4 * size, (4 << 20) * size // max(1, _size_of(batch))))
            yield batch

    def first_batch(self, block: int) -> pa.RecordBatch:
        assert self.blocks
        with self.remote.glancing(self.blocks.spans(block)) if self.remote else contextlib.nullcontext():
            return next(self.blocks.read(block))


def _size_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:  # It has no answer for some types.
        return int(batch.get_total_buffer_size())


def open_data(origin: Any, columns: Sequence[str] | None, threads: int, budget: OpenBudget | None = None) -> Data:
    budget = budget or OpenBudget()
    if not isinstance(origin, Found):
        return _of(open_live(origin, columns), Maps(files_of(origin)))
    maps, paths, columns = Maps(), origin.paths, columns or origin.columns
    remote = Remote(paths) if origin.is_remote else None
    if origin.kind == "arrow":
        data = _of(open_arrow(remote, columns, budget) if remote else open_ipc(paths, columns, maps, budget), maps)
    elif origin.kind == "npy":
        store = open_npy(remote, columns) if remote else NpyStore(paths, [mapped(p, maps) for p in paths], columns)
        data = Data(store.length, store=store, maps=maps)
    elif origin.kind == "parquet":
        from headrace.formats.parquet import ParquetBlocks

        data = _of(ParquetBlocks(remote.paths if remote else paths, columns, remote, budget), maps)
    elif origin.kind == "arrayrecord":
        from headrace.formats.arrayrecord.reader import ArrayRecordFiles
        from headrace.formats.objects.arrayrecord import open_array_record

        files = open_array_record(remote) if remote else ArrayRecordFiles(paths)
        take = BytesStore(files.take) if files.random_access else None
        data = Data(files.length, files.schema, take, files, bare=True, notes=files.notes)
    else:
        from headrace.formats.objects.text import open_remote_text
        from headrace.formats.text.opening import open_text

        text = (
            open_remote_text(remote, columns, threads, budget) if remote else open_text(paths, columns, threads, budget)
        )
        data = replace(_of(text, maps), notes=text.notes)
    if data.length and data.schema is not None and not len(data.schema):
        raise InputError(f"{paths[0]} has rows, but no columns or keys, so there is nothing to read. Leave it out.")
    if data.schema:
        budget.hold(_COLUMN_BYTES * len(data.schema), f"Opening {paths[0]}, of {len(data.schema):,} columns,")
    notes = [*origin.notes, *(remote.notes if remote else ()), *data.notes]
    return replace(data, notes=notes, remote=None if remote and remote.is_local else remote)


def _of(table: ArrowRows | Blocks, maps: Maps, *, bare: bool = False) -> Data:
    if isinstance(table, ArrowRows):
        return Data(table.length, table.schema, store_of(table, bare=bare), rows=table, bare=bare, maps=maps)
    return Data(sum(table.counts), table.schema, blocks=table, maps=maps)


def in_memory(data: Data, name: str, room: int) -> Data:
    def checked(size: int) -> int:
        if size > room:
            raise BudgetError(
                f'With cache="memory", {name} takes {format_size(size)} or more, and the budget has room for '
                f'{format_size(max(0, room))}. Pass a larger memory=, fewer columns=, or cache="FOLDER".'
            )
        return size

    if isinstance(data.store, NpyStore):
        held = checked(sum(array.nbytes for array in data.store.arrays))
        data = replace(data, store=data.store.loaded(), remote=None)
    else:
        batches, held, overhead = [], 0, batch_overhead(data.schema)
        decoding = data.blocks.readers.decoding if data.blocks else 0
        checked(decoding)
        for batch in data.batches():
            batches.append(batch)
            held += batch.get_total_buffer_size() + overhead
            checked(held + decoding)
        rows = ArrowRows(data.schema, batches, lambda _: name)
        data = replace(_of(rows, Maps(), bare=data.bare), notes=data.notes)
    return replace(data, held=held, notes=[*data.notes, f"{name} is cached in memory, in {format_size(held)}."])


def on_disk(
    origin: Any, columns: Sequence[str] | None, threads: int, folder: Path, key: str, name: str, budget: OpenBudget
) -> Data:
    """`key` changes with the source. Processes that race each write a whole copy, and one of them stays."""
    stem, kind = f"{_CACHE_FORMAT}-{key}", origin.kind if isinstance(origin, Found) else None
    if kind == "npy":
        copies = [folder / f"{stem}-{number}.npy" for number in range(len(origin.paths))]
        for source, copy in zip(origin.paths, copies, strict=True):
            if not copy.exists():
                with _making(copy) as temporary:
                    _copy(source, temporary)
        data = open_data(origin._replace(paths=tuple(copies)), columns, threads)
    else:
        if not (copy := folder / f"{stem}.arrow").exists():
            data = open_data(origin, columns, threads, budget)
            budget.need(data.blocks.readers.decoding if data.blocks else 0, f"Decoding a block of {name}")
            # A stream, unlike a file, can change its dictionaries.
            schema = with_wide_dictionaries(data.schema)
            with _making(copy) as temporary, pa.ipc.new_stream(str(temporary), schema) as writer:
                for batch in data.batches():
                    writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=schema))
            del data
        maps, budget.held = Maps(), 0
        data = _of(open_ipc([copy], None, maps, budget), maps, bare=kind == "arrayrecord")
    return replace(data, notes=[f"{name} is read from its cache on disk, {copy}."])


def _copy(source: Path, target: Path) -> None:
    if isinstance(source, ObjectPath):
        (remote := Remote([source])).download(remote.paths[0], target)
    else:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def _making(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=True) as temporary:
            yield temporary
    except StorageError:
        raise
    except OSError as error:
        raise OutputError(
            f"Cannot write the cache {path}: {error.strerror or error}. Choose another folder."
        ) from error
