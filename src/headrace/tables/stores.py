"""What gives rows and batches for record numbers: an Arrow table, or anything whose records are single values."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.datasets.arrow import record_batch
from headrace.datasets.batching import length_of
from headrace.datasets.collate import check_pad, pad_of, padded_type
from headrace.datasets.logical_plan import Batch, Shape
from headrace.datasets.permutation import Indices
from headrace.errors import InputError, UsageError
from headrace.tables.array_views import ArrayViews
from headrace.tables.columns import batch_column, number_rows, python_values, row_values
from headrace.tables.dictionary_types import batch_of, has_dictionary
from headrace.tables.flat_types import Form, fixed_shape, is_list, numbers_within
from headrace.tables.gather import kernels
from headrace.tables.rows import ArrowRows, Selection


class RowStore(Protocol):
    def values(self, rows: Indices) -> list[Any]: ...

    def batches(self, rows: Indices, batch: Batch, shape: Shape) -> list[Any]: ...


@runtime_checkable
class QuickStore(RowStore, Protocol):
    """A store that makes a batch in less time than the batch would take to come from another CPU's cache."""

    def fetch(self, rows: Indices) -> None:
        """Have the rows read from storage, so that making their batch does not wait."""

    def batch(self, rows: Indices) -> Any: ...


class BytesStore:
    def __init__(self, take: Callable[[Indices], list[Any]]) -> None:
        self._take = take

    def values(self, rows: Indices) -> list[Any]:
        return self._take(rows)

    def batches(self, rows: Indices, batch: Batch, shape: Shape) -> list[Any]:
        return in_groups(self._take(rows), batch.size)


def in_groups(values: Any, size: int) -> list[Any]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def store_of(rows: ArrowRows, *, bare: bool) -> RowStore:
    """Return a store of the rows. With `bare`, a record is its one column's value."""
    return BytesStore(lambda indices: rows.select(indices).array(0).to_pylist()) if bare else TableStore(rows)


@functools.cache
def pad_kernel() -> Callable[..., None]:
    grid = np.empty((0, 0), np.int64)
    return kernels.pad_rows.prepare(grid, grid, grid, 0, grid, grid)


class TableStore:
    def __init__(self, rows: ArrowRows) -> None:
        self._rows, self._names = rows, rows.schema.names
        self._views: dict[tuple[int, int], ArrayViews] = {}

    def values(self, rows: Indices) -> list[Any]:
        selection, names = self._rows.select(rows), self._keys()
        columns = [row_values(field, selection.array(column)) for column, field in enumerate(self._rows.schema)]
        return list(map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True))))

    def arrays(self, rows: Indices, name: Any) -> list[Any]:
        """Return rows with that column and any other lists of numbers alone, as NumPy arrays where they can be."""
        selection, columns, wanted = self._rows.select(rows), {}, self._column(name, "pack")
        for column, field in enumerate(self._rows.schema):
            if column == wanted or (numbers_within(field.type)[0] is not None and is_list(field.type)):
                values = number_rows(array := selection.array(column))
                columns[field.name] = python_values(field.name, array) if values is None else values
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def with_arrays(self, rows: Indices, name: Any, *, copies: bool) -> list[Any]:
        """Return what `values` does, but with that column's tensors or lists of numbers as arrays."""
        wanted = self._names.index(name) if name in self._names else None
        if wanted is None or numbers_within(self._rows.schema.field(wanted).type)[0] is None:
            return self.values(rows)
        selection, names, arrays = self._rows.select(rows), self._keys(), []
        source = selection.source  # Where rows are decoded for each selection, it holds these alone.
        within, views = selection.rows - source.starts[selection.chunks], self._views if source is self._rows else {}
        for chunk, row in zip(selection.chunks.tolist(), within.tolist(), strict=True):
            if (wanted, chunk) not in views:
                views[wanted, chunk] = ArrayViews(source.checked(wanted, chunk))
            if (view := views[wanted, chunk].row(row)) is None:
                alone = source.checked(wanted, chunk).take([row])  # Other rows' nulls are then left behind.
                view = ArrayViews(alone).row(0)
                arrays.append(python_values(name, alone)[0] if view is None else view)
            else:
                arrays.append(view.copy() if copies or source is not self._rows else view)
        columns = [arrays if at == wanted else python_values(it, selection.array(at)) for at, it in enumerate(names)]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def lengths(self, rows: Indices, name: Any) -> Any:
        """Return what `bucket_by` sorts on: the length of a row's value, or the value where it is a number."""
        column, selection = self._column(name, "bucket_by"), self._rows.select(rows)
        place, form = self._rows.forms.get(column, (0, None))
        if form and form.listed and form.offset_bytes:
            return selection.lengths[place]
        array = selection.array(column)
        if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
            return pc.utf8_length(array).fill_null(0).to_numpy()
        return np.array([length_of(value) for value in python_values(name, array)])

    def batches(self, rows: Indices, batch: Batch, shape: Shape) -> list[Any]:
        check_pad(batch.pad, self._names)
        selection = self._rows.select(rows)
        if shape.kind == "arrow":
            return self._record_batches(selection, batch)
        names, made = self._keys(), self._padded(selection, batch, shape)
        for column, name in enumerate(names):
            if column not in made:
                pad, parts = pad_of(batch.pad, name), in_groups(selection.array(column), batch.size)
                made[column] = [batch_column(name, part, pad, shape) for part in parts]
        columns = (made[column] for column in range(len(names)))
        return list(map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True))))

    def _padded(self, selection: Selection, batch: Batch, shape: Shape) -> dict[int, list[Any]]:
        """Return the columns of numbers with no null among these rows: each one's array for each batch."""
        starts = np.arange(0, len(selection.rows), batch.size)
        counts = np.diff(starts, append=len(selection.rows)).tolist()
        widest = np.maximum.reduceat(selection.lengths, starts, axis=1)
        complete = [row.all() for row in selection.valid]
        made, jobs, targets = {}, [], []
        for column, (place, form) in self._rows.forms.items():
            if form.dtype is None or not complete[place]:
                continue
            name = self._names[column]
            pad = pad_of(batch.pad, name) if form.offset_bytes else None
            if form.offset_bytes and pad is None:
                if (np.minimum.reduceat(selection.lengths[place], starts) < widest[place]).any():
                    continue
            dtype, conversion, bits = _conversion(name, form, pad, shape.kind == "torch")
            # Each is an allocation of its own, so that keeping one keeps no other.
            if form.offset_bytes:
                arrays = [np.empty(size, dtype) for size in zip(counts, widest[place].tolist(), strict=True)]
            else:
                arrays = [np.empty((count, *form.shape), dtype) for count in counts]
            made[column] = arrays
            jobs.append((place, form.value_bytes, conversion, bits))
            targets.append(list(map(id, arrays)))
        if jobs:
            table = np.array(jobs, np.int64)
            pad_kernel()(
                selection.addresses, selection.lengths, table, batch.size, np.array(targets), widest[table[:, 0]]
            )
        return made

    def _record_batches(self, selection: Selection, batch: Batch) -> list[Any]:
        schema, columns = self._rows.schema, []
        for column, field in enumerate(schema):
            if has_dictionary(field.type):  # Each batch's dictionary must not depend on its neighbours.
                starts = range(0, len(selection.rows), batch.size)
                parts = [selection.taken(column, slice(start, start + batch.size)) for start in starts]
            else:
                parts = in_groups(selection.array(column), batch.size)
            if (pad := pad_of(batch.pad, field.name)) is not None and fixed_shape(field.type) is None:
                parts = [_padded_array(field.name, part, pad) for part in parts]
            columns.append(parts)
        return [batch_of(arrays, schema) for arrays in zip(*columns, strict=True)]

    def _column(self, name: Any, asker: str) -> int:
        if name not in self._names:
            raise UsageError(f"{asker} names the column {name!r}, and the columns are {self._names}.")
        return int(self._names.index(name))

    def _keys(self) -> list[str]:
        if len(set(self._names)) < len(self._names):
            raise InputError(
                f"{self._rows.origin(0)} has columns of the same name, among {self._names}, which a dict cannot hold. "
                'Choose others with columns=, or use batch(...).loader(format="arrow").'
            )
        return list(self._names)


def _conversion(name: str, form: Form, pad: float | None, for_torch: bool) -> tuple[np.dtype[Any], int, int]:
    assert form.dtype is not None
    dtype = padded_type(name, form.dtype, pad)
    if for_torch and form.dtype in kernels.WIDENED and not (dtype == np.uint8 and len(form.shape) > 1):
        dtype = np.dtype(np.int64)
    bits = int(np.array(pad or 0, dtype).view(f"i{dtype.itemsize}"))
    return dtype, kernels.AS_IS if dtype == form.dtype else kernels.WIDENED.index(form.dtype), bits


def _padded_array(name: str, array: pa.Array, pad: float) -> pa.Array:
    if number_rows(array) is None:
        return array
    return record_batch({name: batch_column(name, array, pad, Shape())}).column(0)
