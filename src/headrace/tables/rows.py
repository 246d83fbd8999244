"""Random access to the rows of any number of Arrow record batches, where they lie."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets.permutation import Indices
from headrace.errors import InputError
from headrace.storage.mmap_advice import fetch
from headrace.tables.dictionary_types import batch_of, with_wide_dictionaries
from headrace.tables.flat_types import Form, form_of
from headrace.tables.gather import kernels

_LINE, _GRID = np.empty(0, np.int64), np.empty((0, 0), np.int64)


@functools.cache
def _locate() -> Callable[..., int]:
    return kernels.locate.prepare(_LINE, _GRID, _GRID, _LINE, _LINE, _GRID, _GRID, _GRID.astype(bool))


@functools.cache
def _join_rows() -> Callable[..., None]:
    return kernels.join_rows.prepare(_LINE, _LINE, 0, 0)


@functools.cache
def scatter_rows() -> Callable[..., None]:
    return kernels.scatter_rows.prepare(_LINE, _LINE, _LINE, 0, 0)


class ArrowRows:
    """The rows of some batches. `origin` names where each is from. With `order`, row i is their row `order[i]`."""

    def __init__(
        self,
        schema: pa.Schema,
        batches: Sequence[pa.RecordBatch],
        origin: Callable[[int], str],
        order: NDArray[np.integer] | None = None,
    ) -> None:
        self.schema, self.batches, self.origin, self.order = schema, batches, origin, order
        self.starts = np.cumsum([0, *(batch.num_rows for batch in batches)], dtype=np.int64)
        self.length = int(self.starts[-1]) if order is None else len(order)
        self.cold = False  # Whether to ask the system for all of a selection's pages before any is read.
        self.forms: dict[int, tuple[int, Form]] = {}  # By column: its place in what `locate` gives, and its form.
        tables: list[Indices] = []
        for column, field in enumerate(schema):
            if (form := form_of(field.type)) and batches:
                entries = [form.entry(batch.column(column)) for batch in batches]
                if None not in entries:
                    self.forms[column] = (len(tables), form)
                    tables.append(np.array(entries, np.int64))
        self._table = np.concatenate(tables) if tables else _GRID
        self._sizes = np.array([(form.value_bytes, form.fixed) for _, form in self.forms.values()], np.int64).reshape(
            -1, 2
        )
        self._checked: set[tuple[int, int]] = set()
        _locate()

    def with_columns(self, names: Sequence[str]) -> "ArrowRows":
        """Return the same rows with these columns alone. Their bytes must all be there."""
        batches = [batch.select(names) for batch in self.batches]
        return ArrowRows(pa.schema(map(self.schema.field, names)), batches, self.origin, self.order)

    def select(self, rows: Indices) -> "Selection":
        rows = np.array(rows if self.order is None else self.order[rows], np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.starts[-1]:
            raise InputError(f"{self.origin(0)} has {self.starts[-1]:,} rows, and row {rows.max():,} was asked for.")
        chunks, size = np.empty_like(rows), (len(self.forms), len(rows))
        addresses, lengths, valid = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, bool)
        wrong = _locate()(self.starts, self._table, self._sizes, rows, chunks, addresses, lengths, valid)
        if wrong >= 0:
            place, index = divmod(wrong, len(rows))
            raise self.damaged(
                list(self.forms)[place], int(chunks[index]), "its offsets are out of order or out of range"
            )
        if self.cold:
            fetch(zip(addresses.ravel().tolist(), (lengths * self._sizes[:, :1]).ravel().tolist(), strict=True))
        return Selection(self, rows, chunks, addresses, lengths, valid)

    def checked(self, column: int, chunk: int) -> pa.Array:
        """Return a batch's column, fully validated, since pyarrow's own functions trust offsets as the kernels do."""
        array = self.batches[chunk].column(column)
        if (column, chunk) not in self._checked:
            try:
                array.validate(full=True)
            except pa.ArrowException as error:
                raise self.damaged(column, chunk, str(error)) from error
            self._checked.add((column, chunk))
        return array

    def damaged(self, column: int, chunk: int, why: str) -> InputError:
        name = self.schema.field(column).name
        return InputError(f"{self.origin(chunk)} is damaged in column {name!r}: {why}. Copy or make the file again.")


class Selection(NamedTuple):
    """Some rows, found and not yet copied."""

    source: ArrowRows
    rows: Indices
    chunks: Indices
    addresses: Indices
    lengths: Indices
    valid: NDArray[np.bool_]

    def record_batch(self) -> pa.RecordBatch:
        schema = self.source.schema
        return batch_of([self.array(column) for column in range(len(schema))], schema)

    def array(self, column: int) -> pa.Array:
        if column not in self.source.forms:
            return self.taken(column, slice(None))
        place, form = self.source.forms[column]
        lengths = self.lengths[place]
        if form.value_bytes:
            data = np.empty(int(lengths.sum()) * form.value_bytes, np.uint8)
            _join_rows()(self.addresses[place], lengths, form.value_bytes, data.ctypes.data)
        else:
            data = np.packbits(self.addresses[place].astype(bool), bitorder="little")
        array = form.array(data, lengths, self.valid[place])
        if "string" in str(form.storage):
            try:
                array.validate(full=True)
            except pa.ArrowException:
                for chunk in np.unique(self.chunks).tolist():
                    self.source.checked(column, chunk)
                raise
        return array

    def taken(self, column: int, part: slice) -> pa.Array:
        """Return some of a column's selected rows in the slower way, which works for any type."""
        source, chunks = self.source, self.chunks[part]
        within = self.rows[part] - source.starts[chunks]
        by_chunk = np.argsort(chunks, kind="stable")
        runs = np.split(by_chunk, np.flatnonzero(np.diff(chunks[by_chunk])) + 1)
        arrays = {int(chunks[run[0]]): source.checked(column, int(chunks[run[0]])) for run in runs}
        try:
            parts = [array.take(within[run]) for array, run in zip(arrays.values(), runs, strict=True)]
            return parts[0] if len(parts) == 1 else pa.concat_arrays(parts).take(np.argsort(by_chunk))
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # A type with no `take`, or dictionaries that differ.
            singles = [arrays[chunk].slice(row, 1) for chunk, row in zip(chunks.tolist(), within.tolist(), strict=True)]
        wide = with_wide_dictionaries(pa.schema([source.schema.field(column)]))[0].type
        with contextlib.suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return pa.concat_arrays([single if single.type == wide else single.cast(wide) for single in singles])
        return pa.array([single.to_pylist()[0] for single in singles], wide)
