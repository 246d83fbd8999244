"""Packs stored tokens by arithmetic. The packed rows are a source with a length, of which any row can be read.

    documents   | 0 0 0 . | 1 1 1 1 1 . | 2 2 . |     where each ends is known, separators included
    row 2                       [ 1 1 . | 2 ]         starts at token 2 * length, in the document that a search finds

Where documents can only be decoded by blocks, so can the rows: a block has those that start in one of the source's.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets import packing
from headrace.datasets.arrow import record_batch
from headrace.datasets.logical_plan import Batch, Pack, RowTypes, Shape
from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.packing import Columns, Documents
from headrace.datasets.permutation import Indices
from headrace.errors import InputError, UsageError
from headrace.storage.byte_source import SourceRange
from headrace.storage.objects.store import concurrently
from headrace.tables.data import RecordData
from headrace.tables.flat_types import is_list, numbers_within
from headrace.tables.gather import kernels
from headrace.tables.rows import ArrowRows, Selection, scatter_rows
from headrace.tables.source import Records
from headrace.tables.stores import in_groups

_AT_ONCE = 1 << 20


class PackedRecords(Records):
    """The packed rows of another source's documents."""

    row_types = RowTypes()

    def __init__(self, documents: Records, pack: Pack) -> None:
        super().__init__(*documents.__reduce__()[1])
        self.documents, self.pack = self.unpacked = documents, pack

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedRecords, (self.documents, self.pack)

    def __repr__(self) -> str:
        return f"{self.documents!r}.pack({self.pack.length})"

    def open_uncounted(self, cpus: int, memory: int) -> None:
        return None

    def as_tokens(self, column: Any) -> None:
        return None

    def column(self, name: str) -> Any:
        raise UsageError(f"Packed rows have no column {name!r} of one number each. Call sample before pack.")

    def likeness(self) -> Any:
        return [self.documents.likeness(), repr(self.pack.settings)]

    def contents(self, *, files: bool) -> dict[str, str]:
        return self.documents.contents(files=files)

    def identity(self) -> Any:
        return [self.documents.identity(), repr(self.pack.settings)]

    def _opened(self, cpus: int, memory: int) -> RecordData:
        self.documents.open(cpus, memory)
        data, name = self.documents.data, repr(self.documents)
        budget, columns = OpenBudget(memory - data.held), _Columns(data, self.pack, name)
        empty = dataclasses.replace(data, schema=None, rows=None, blocks=None, store=None, files=(), partitions=())
        if data.rows or not data.length:
            budget.hold((24 if self.pack.whole else 16) * data.length, f"Finding where the documents of {name} end")
            data.mapping.fill(data.sources.whole())
            if data.rows and (masks := [name for name in columns.names if columns.types[name] == np.bool_]):
                bits = sum(batch[name].nbytes for batch in data.rows.batches for name in masks)
                budget.hold(8 * bits, f"Packing the truth values of {name}")
            is_plain = data.length > 0 and len(columns.names) == 1 and not self.pack.whole
            store = _TokenStore(data.rows, columns) if data.rows and is_plain else _PackedStore(data.rows, columns)
            made = dataclasses.replace(
                empty, length=store.length, store=store, store_bytes=store.length * columns.row_bytes
            )
        else:
            blocks = _PackedBlocks(data, columns, cpus, budget)
            made = dataclasses.replace(empty, length=sum(blocks.counts), blocks=blocks, block_store=blocks.store_of)
        return dataclasses.replace(made, held=data.held + budget.held)

    def _formatted(self, data: RecordData) -> RecordData:
        return data


class _Columns:
    """The columns that are packed, and the means to take their values from Arrow's arrays."""

    def __init__(self, data: RecordData, pack: Pack, name: str) -> None:
        self.pack, self.origin = pack, name
        schema = pa.schema([]) if data.schema is None or data.bare else data.schema
        self.types = {field.name: numbers_within(field.type)[0] for field in schema if _is_numbers(field.type)}
        if data.length and pack.column not in schema.names:
            raise UsageError(f"pack names the column {pack.column!r}, and the columns are {schema.names}.")
        if data.length and getattr(self.types.get(pack.column), "kind", "") not in ("i", "u"):
            raise InputError(
                f"pack needs a list of whole numbers in column {pack.column!r}, and {name} has "
                f"{schema.field(pack.column).type} there. Tokenise the rows first."
            )
        self.names = [pack.column]
        if len(self.types) > 1:
            with contextlib.closing(data.batches()) as batches:
                for batch in batches:
                    if len(filled := np.flatnonzero(self.lengths(batch, pack.column))):
                        row = batch.select(list(self.types)).slice(filled[0], 1).to_pylist()[0]
                        self.names = packing.companions(pack, {name: len(row[name] or ()) for name in row}, name)
                        break
        self.row_bytes = 8 * pack.length * (len(self.names) + pack.positions + pack.whole)

    def lengths(self, batch: pa.RecordBatch, name: str) -> Indices:
        array = batch[name]
        if array.null_count or array.values.null_count:
            raise InputError(f"pack needs numbers in column {name!r}, and {self.origin} has a null. Filter it out.")
        if pa.types.is_fixed_size_list(array.type):
            return np.full(len(array), array.type.list_size)
        offsets: Indices = array.offsets.to_numpy().astype(np.int64)
        return offsets[1:] - offsets[:-1]

    def documents(self, batch: pa.RecordBatch) -> Documents:
        """Return a batch's rows as separated documents."""
        lengths = self.lengths(batch, self.pack.column)
        for name in self.names[1:]:
            if not np.array_equal(self.lengths(batch, name), lengths):
                raise packing.out_of_step(self.pack, name, self.origin)
        values = {name: batch[name].flatten().to_numpy(zero_copy_only=False) for name in self.names}
        return packing.separated(self.pack, Documents(lengths, values))

    def located(self, rows: ArrowRows) -> Iterator[Selection]:
        """Yield where all the documents lie, many at a time. `rows` has the packed columns alone."""
        for start in range(0, rows.length, _AT_ONCE):
            found = rows.select(np.arange(start, min(start + _AT_ONCE, rows.length)))
            if len(rows.forms) < len(self.names) or not found.valid.all():
                raise InputError(f"pack needs lists of numbers, and {self.origin} has a null. Filter it out.")
            if len(odd := np.flatnonzero((found.lengths != found.lengths[0]).any(axis=1))):
                raise packing.out_of_step(self.pack, self.names[odd[0]], self.origin)
            yield found

    def pools(self, lengths: Indices) -> Iterator[tuple[int, list[list[int]]]]:
        """Yield the first document of each pool, and the documents of each of its rows, counted from that."""
        ends, first = np.cumsum(lengths), 0
        while first < len(ends):
            stop = packing.pool_size(self.pack, ends, int(ends[first] - lengths[first]))
            name_of = functools.partial(lambda first, at: f"row {first + at:,} of {self.origin}", first)
            yield first, packing.fitted(self.pack, lengths[first:stop], name_of)
            first = stop


class _MatrixStore:
    """A store of packed rows, which `matrices` gives as one matrix for each column."""

    def __init__(self, matrices: Callable[[Indices], Columns]) -> None:
        self._matrices = matrices

    def values(self, rows: Indices) -> list[Any]:
        return self._cut(rows, range(len(rows)))

    def batches(self, rows: Indices, batch: Batch, shape: Shape) -> list[Any]:
        batches = self._batches(rows, batch.size)
        return list(map(record_batch, batches)) if shape.kind == "arrow" else batches

    def _batches(self, rows: Indices, size: int) -> list[Any]:
        return self._cut(rows, [slice(start, start + size) for start in range(0, len(rows), size)])

    def _cut(self, rows: Indices, parts: Any) -> list[Any]:
        """Return parts of the matrices. Each array is an allocation of its own, so that keeping one keeps no other."""
        columns = [(name, each, packing.wide_type(each.dtype)) for name, each in self._matrices(rows).items()]
        return [{name: matrix[part].astype(dtype) for name, matrix, dtype in columns} for part in parts]


@functools.cache
def _token_kernels() -> tuple[Callable[..., int], Callable[..., int]]:
    lines = [np.empty(0, np.int64)] * 5
    return kernels.pack_rows.prepare(*lines, 0, 0), kernels.touch_rows.prepare(*lines)


class _TokenStore(_MatrixStore):
    """The packed rows of tokens alone, which one kernel finds, widens and writes into a batch. It is a `QuickStore`."""

    def __init__(self, rows: ArrowRows, columns: _Columns) -> None:
        super().__init__(self.batch)
        pack, added, dtype = columns.pack, packing.added_tokens(columns.pack), columns.types[columns.pack.column]
        assert dtype is not None
        self._rows, self._width = rows, pack.length  # The rows keep the addresses valid.
        self._names = [pack.column, *[packing.POSITIONS] * pack.positions]
        self._bounds, self._addresses, start = np.zeros(rows.length + 1, np.int64), np.empty(rows.length, np.int64), 0
        for found in columns.located(rows.with_columns(columns.names)):
            stop = start + len(found.rows)
            self._bounds[start + 1 : stop + 1] = self._bounds[start] + np.cumsum(found.lengths[0] + added)
            self._addresses[start:stop], start = found.addresses[0], stop
        self.length = int(self._bounds[-1]) // pack.length
        if not added and (pack.is_separated or not pack.positions):  # Documents that lie end to end are then one run.
            origins = self._addresses - self._bounds[:-1] * dtype.itemsize
            firsts = np.flatnonzero(np.append(True, origins[1:] != origins[:-1]))
            self._bounds, self._addresses = self._bounds[np.append(firsts, -1)], self._addresses[firsts]
        conversion = kernels.WIDENED.index(dtype) if dtype.itemsize < 8 else kernels.AS_IS
        self._job = np.array([pack.length, dtype.itemsize, conversion, pack.separator or 0, added, pack.is_separated])
        self._pack_rows, self._touch_rows = _token_kernels()

    def fetch(self, rows: Indices) -> None:
        self._checked(self._touch_rows, rows)

    def batch(self, rows: Indices) -> Columns:
        arrays = [np.empty((len(rows), self._width), np.int64) for _ in self._names]
        self._checked(self._pack_rows, rows, id(arrays[0]), id(arrays[1]) if arrays[1:] else 0)
        return dict(zip(self._names, arrays, strict=True))

    def _batches(self, rows: Indices, size: int) -> list[Any]:
        return list(map(self.batch, in_groups(rows, size)))

    def _checked(self, kernel: Callable[..., Any], rows: Indices, *targets: int) -> None:
        rows = np.array(rows, np.int64)
        if kernel(self._bounds, self._addresses, rows, np.empty_like(rows), self._job, *targets) < 0:
            raise IndexError(f"There are {self.length:,} packed rows, and {rows.min()} to {rows.max()} were asked for.")


class _PackedStore(_MatrixStore):
    """The packed rows of documents that can be read at random, where they are kept whole or have other columns."""

    def __init__(self, rows: ArrowRows | None, columns: _Columns) -> None:
        super().__init__(self._with_masks)
        self._columns, self._pack, self._added = columns, columns.pack, packing.added_tokens(columns.pack)
        self._rows = rows = _bits_as_bytes(rows.with_columns(columns.names)) if rows and rows.length else None
        lengths = (found.lengths[0] for found in columns.located(rows)) if rows else ()
        self._lengths = np.concatenate([np.empty(0, np.int64), *lengths]) + self._added
        if self._pack.whole:
            fits = [first + np.array(row) for first, pool in columns.pools(self._lengths) for row in pool]
            self._members, self._firsts = (
                np.concatenate([np.empty(0, np.int64), *fits]),
                np.cumsum([0, *map(len, fits)]),
            )
            self.length = len(fits)
        else:
            self._ends = np.cumsum(self._lengths)
            self.length = int(self._lengths.sum()) // self._pack.length

    def _with_masks(self, rows: Indices) -> Columns:
        made, types = (self._whole if self._pack.whole else self._gathered)(rows), self._columns.types
        masks = {name for name in self._columns.names if types[name] == np.bool_}
        return {name: each.astype(bool) if name in masks else each for name, each in made.items()}

    def _whole(self, rows: Indices) -> Columns:
        assert self._rows
        members = [self._members[self._firsts[row] : self._firsts[row + 1]] for row in rows.tolist()]
        documents = self._columns.documents(self._rows.select(np.concatenate(members)).record_batch())
        bounds = itertools.pairwise(np.cumsum([0, *map(len, members)]).tolist())
        return packing.padded(self._pack, documents, list(itertools.starmap(range, bounds)))

    def _gathered(self, rows: Indices) -> Columns:
        """Copy each row's runs of tokens from where they lie.

        Other columns' values at a separator depend on the token before it, so with those, a row has one more in front.
        """
        assert self._rows
        pack, names = self._pack, self._columns.names
        lead = self._added * (len(names) > 1)
        starts, stops = rows * pack.length - lead, (rows + 1) * pack.length
        firsts = np.searchsorted(self._ends, np.maximum(starts, 0), side="right")
        counts = np.searchsorted(self._ends, stops) - firsts + 1
        row = np.repeat(np.arange(len(rows)), counts)
        documents = np.arange(len(row)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        ends = self._ends[documents]
        begins = ends - self._lengths[documents]
        low, high = np.maximum(begins, starts[row]), np.minimum(ends, stops[row])
        has_end = (high == ends) & (high > low)
        sizes = high - low - self._added * has_end
        targets = row * (pack.length + lead) + low - starts[row]
        found, flat, marks = (
            self._rows.select(documents),
            dict[Any, NDArray[Any]](),
            (targets + high - low - 1)[has_end],
        )
        for place, name in enumerate(names):
            dtype = self._columns.types[name]
            assert dtype is not None
            values = flat[name] = np.empty(len(rows) * (pack.length + lead), dtype)
            addresses = found.addresses[place] + (low - begins) * dtype.itemsize
            scatter_rows()(addresses, sizes, targets, dtype.itemsize, values.ctypes.data)
            if self._added:
                fits = name == pack.column and np.iinfo(dtype).min <= (pack.separator or 0) <= np.iinfo(dtype).max
                values = flat[name] = values if fits else values.astype(packing.wide_type(dtype))
                values[marks] = values[np.flatnonzero(starts < 0) * (pack.length + lead)] = (pack.separator or 0) * (
                    not place
                )
        if lead:
            packing.fill_separators(pack, flat, marks[marks % (pack.length + 1) > 0])
        if pack.positions and pack.is_separated:
            flat[packing.POSITIONS] = flat[pack.column] == pack.separator
        elif pack.positions:
            flat[packing.POSITIONS] = np.zeros(len(flat[pack.column]), bool)
            flat[packing.POSITIONS][marks] = True
        return packing.in_rows(pack, {name: each.reshape(len(rows), -1)[:, lead:] for name, each in flat.items()})


class _PackedBlocks:
    """The packed rows of documents that are decoded by blocks."""

    def __init__(self, data: RecordData, columns: _Columns, threads: int, budget: OpenBudget) -> None:
        assert data.blocks
        self._blocks, self._columns, self._pack = data.blocks, columns, columns.pack
        blocks, pack, numbers = data.blocks, columns.pack, range(len(data.blocks.counts))
        threads = max(1, min(threads, budget.room // max(1, 2 * blocks.readers.decoding)))
        if pack.whole:  # Then a block has the rows of the pools that start in it, and its start counts documents.
            budget.hold(16 * data.length, f"Finding where the documents of {columns.origin} end")
            self._lengths = np.concatenate(concurrently(self._lengths_in, numbers, threads))
            self._bounds = np.cumsum([0, *blocks.counts])
            pools = np.array([(first, len(rows)) for first, rows in columns.pools(self._lengths)]).reshape(-1, 2)
            firsts = np.searchsorted(pools[:, 0], self._bounds)
            self._starts = np.append(pools[:, 0], data.length)[firsts]
            rows = np.cumsum([0, *pools[:, 1]])[firsts]
        else:
            self._bounds = np.cumsum([0, *concurrently(self._tokens_in, numbers, threads)])
            rows = np.minimum(-(-self._bounds // pack.length), self._bounds[-1] // pack.length)
            self._starts = rows * pack.length
        self.counts: list[int] = np.diff(rows).tolist()
        self.sizes = [count * columns.row_bytes for count in self.counts]
        names = [*columns.names, *[packing.POSITIONS] * pack.positions, *[packing.MASK] * pack.whole]
        types = {
            name: packing.wide_type(np.dtype(columns.types[name] if name in columns.names else np.int64))
            for name in names
        }
        self.schema = pa.schema(
            [(name, pa.list_(pa.from_numpy_dtype(each), pack.length)) for name, each in types.items()]
        )
        held = 16 * min(blocks.readers.batch_bytes, max(blocks.sizes)) + 512 * columns.row_bytes * pack.whole
        self.cursor_bytes, readers = blocks.cursor_bytes, blocks.readers
        self.readers = readers._replace(
            decoding=readers.decoding + held, paused=readers.paused + held // 2, whole_below=0
        )

    def store_of(self, rows: ArrowRows) -> _MatrixStore:
        def matrices(indices: Indices) -> Columns:
            batch = rows.select(indices).record_batch()
            flat = {name: batch[name].flatten().to_numpy(zero_copy_only=False) for name in batch.schema.names}
            return {name: values.reshape(len(indices), -1) for name, values in flat.items()}

        return _MatrixStore(matrices)

    def spans(self, block: int) -> list[SourceRange]:
        return list(self._blocks.spans(block))

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        batches = (batch for at in range(block, len(self.counts)) for batch in self._blocks.read(at))
        skipped, wanted = (
            int(self._starts[block] - self._bounds[block]),
            int(self._starts[block + 1] - self._starts[block]),
        )
        with contextlib.closing(batches):
            made = (
                self._whole(batches, int(self._starts[block]), skipped, wanted)
                if self._pack.whole
                else self._cut(batches, skipped, wanted)
            )
            for matrices in made:
                arrays = [
                    pa.FixedSizeListArray.from_arrays(pa.array(each.ravel()), self._pack.length)
                    for each in matrices.values()
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _cut(self, batches: Iterator[pa.RecordBatch], skipped: int, wanted: int) -> Iterator[Columns]:
        carried: Columns = {}
        while wanted and (batch := next(batches, None)) is not None:
            columns = self._columns.documents(batch).columns
            size = len(columns[self._pack.column])
            columns = {
                name: np.concatenate([carried.get(name, each[:0]), each[skipped:]]) for name, each in columns.items()
            }
            used = min(wanted, len(columns[self._pack.column]) // self._pack.length * self._pack.length)
            carried, skipped, wanted = (
                {name: each[used:].copy() for name, each in columns.items()},
                max(0, skipped - size),
                wanted - used,
            )
            if used:
                yield packing.in_rows(self._pack, {name: each[:used] for name, each in columns.items()})

    def _whole(self, batches: Iterator[pa.RecordBatch], start: int, skipped: int, wanted: int) -> Iterator[Columns]:
        held = pa.Table.from_batches([], self._blocks.schema)
        pools = list(self._columns.pools(self._lengths[start : start + wanted]))
        for (first, rows), (stop, _) in zip(pools, [*pools[1:], (wanted, [])], strict=True):
            while len(held) < skipped + stop - first:
                held = pa.concat_tables([held, pa.table(next(batches))])
                held, skipped = held[min(skipped, len(held)) :], max(0, skipped - len(held))
            (pool,), held = held[: stop - first].combine_chunks().to_batches(), held[stop - first :]
            if rows:
                yield packing.padded(self._pack, self._columns.documents(pool), rows)

    def _lengths_in(self, block: int) -> Indices:
        lengths = [self._columns.lengths(batch, self._pack.column) for batch in self._blocks.read(block)]
        return np.concatenate(lengths) + packing.added_tokens(self._pack)

    def _tokens_in(self, block: int) -> int:
        told = getattr(self._blocks, "count_values", lambda *_: None)(block, self._pack.column)
        added = self._blocks.counts[block] * packing.added_tokens(self._pack)
        return int(self._lengths_in(block).sum() if told is None else told + added)


def _bits_as_bytes(rows: ArrowRows) -> ArrowRows:
    """Return the rows with lists of truth values as lists of bytes, which have addresses."""
    if not any(masks := [pa.types.is_boolean(field.type.value_type) for field in rows.schema]):
        return rows
    fields = zip(rows.schema, masks, strict=True)
    schema = pa.schema([field.with_type(pa.large_list(pa.uint8())) if is_mask else field for field, is_mask in fields])
    return ArrowRows(schema, [batch.cast(schema) for batch in rows.batches], rows.origin, rows.order)


def _is_numbers(kind: pa.DataType) -> bool:
    dtype, depth = numbers_within(kind)
    return is_list(kind) and depth == 1 and dtype is not None
