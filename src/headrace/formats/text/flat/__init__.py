"""Parses tidy CSV, and JSON Lines of numbers and strings, in about half the time that Arrow's own readers take.

One kernel finds a piece's cells, and others convert a column of them. They check as they go that a survey would not
read the piece in another way, which for Arrow's readers would take a second pass. Whatever is unusual is left to those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.formats.text.flat import kernels

NUMBER_TYPES = (pa.int64(), pa.float64())
WORTH_A_KERNEL = range(1 << 18, 1 << 31)  # In bytes. A small file does not wait for one to be compiled.
_MOST_CELLS = 4 << 20
_TABLE, _TAGS = np.empty((0, 0), np.int32), np.empty((0, 0), np.uint8)
_EXAMPLES = {
    "line_ends": (0, 0),
    "csv_boundary": (0, 0, 0),
    "csv_cells": (0, 0, 0, 0, np.empty(0, np.int64), _TABLE, _TABLE, _TAGS),
    "json_cells": (0, 0, np.empty(0, np.uint8), np.empty(0, np.int64), 0, _TABLE, _TABLE, _TAGS),
    "to_numbers": (0, np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.uint8), 0, 0),
    "to_strings": (0, np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.uint8), 0, np.empty(0, np.int32), 0),
}


@functools.cache
def _kernel(name: str) -> Callable[..., int]:
    compiled: Callable[..., int] = getattr(kernels, name).prepare(*_EXAMPLES[name])
    return compiled


class Cells(NamedTuple):
    """The cells of one column in one piece."""

    text: pa.Buffer
    starts: NDArray[np.int32]
    stops: NDArray[np.int32]
    tags: NDArray[np.uint8]
    is_json: bool

    def strings(self) -> pa.Array | None:
        """Return them as text, or None if an escape is wrong."""
        rows, most = len(self.tags), int(self.stops.sum(dtype=np.int64) - self.starts.sum(dtype=np.int64))
        offsets, data = np.empty(rows + 1, np.int32), pa.allocate_buffer(most)
        if (size := _kernel("to_strings")(self.text.address, *self[1:4], self.is_json, offsets, data.address)) < 0:
            return None
        return pa.StringArray.from_buffers(rows, pa.py_buffer(offsets), data[:size], self._validity())

    def numbers(self, kind: pa.DataType) -> pa.Array | None:
        """Return them as numbers, or None unless each is absent, or a plain number that the type holds."""
        cells = self if self.is_json else self._replace(tags=self.tags * (self.stops > self.starts))
        data = pa.allocate_buffer(8 * len(self.tags))
        outcome = _kernel("to_numbers")(self.text.address, *cells[1:4], kind == NUMBER_TYPES[1], data.address)
        if outcome == kernels.INEXACT and (written := cells.strings()) is not None:
            return written.cast(kind)
        return (
            pa.Array.from_buffers(kind, len(self.tags), [cells._validity(), data]) if outcome == kernels.EXACT else None
        )

    def _validity(self) -> pa.Buffer | None:
        return None if self.tags.all() else pa.py_buffer(np.packbits(self.tags, bitorder="little"))


def line_ends(text: bytes) -> int:
    return _kernel("line_ends")(pa.py_buffer(text).address, len(text))


def csv_boundary(text: bytes, delimiter: str) -> int | None:
    """Return the place after the last line feed that ends a record, or None if the quotes are unusual."""
    end = _kernel("csv_boundary")(pa.py_buffer(text).address, len(text), ord(delimiter))
    return None if end == kernels.GAVE_UP else end


def csv_cells(text: bytes, lines: int, delimiter: str, quoted: bool, slots: Sequence[int]) -> list[Cells] | None:
    """Return some columns of a text of so many lines. `slots` has each column's place among those, or -1."""
    settings = ord(delimiter), ord('"') if quoted else -1, np.array(slots, np.int64)
    return _cells(text, lines, max(slots) + 1, "csv_cells", settings)


def json_batch(text: bytes, lines: int, schema: pa.Schema, *, is_whole: bool) -> pa.RecordBatch | None:
    """Return the rows, or None unless all have the schema's types. With `is_whole`, they may have no other keys."""
    if not all(kind in (*NUMBER_TYPES, pa.string(), pa.bool_(), pa.null()) for kind in schema.types):
        return None
    names = [name.encode() for name in schema.names]
    settings = np.frombuffer(bytearray(b"".join(names)), np.uint8), np.cumsum([0, *map(len, names)]), is_whole
    found = _cells(text, lines, len(names), "json_cells", settings)
    columns = list(map(_json_column, found, schema.types)) if found else [None]
    return None if any(column is None for column in columns) else pa.RecordBatch.from_arrays(columns, schema=schema)


def _json_column(cells: Cells, kind: pa.DataType) -> pa.Array | None:
    if kind == pa.string():
        return None if (cells.tags == kernels.BARE).any() else cells.strings()
    if cells.tags.max() > (kernels.NULL if kind == pa.null() else kernels.BARE):
        return None
    if kind in NUMBER_TYPES:
        return cells.numbers(kind)
    if (words := cells.strings()) is None or not {*words.unique().to_pylist()} <= {"true", "false", None}:
        return None
    return pa.nulls(len(words)) if kind == pa.null() else words.cast(kind)


def _cells(text: bytes, lines: int, columns: int, kernel: str, settings: tuple[Any, ...]) -> list[Cells] | None:
    if columns * lines > _MOST_CELLS or len(text) >> 31:
        return None
    buffer, (starts, stops), tags = (
        pa.py_buffer(text),
        np.zeros((2, columns, lines), np.int32),
        np.zeros((columns, lines), np.uint8),
    )
    if (rows := _kernel(kernel)(buffer.address, len(text), *settings, starts, stops, tags)) <= 0:
        return None
    return [
        Cells(buffer, starts[at, :rows], stops[at, :rows], tags[at, :rows], kernel == "json_cells")
        for at in range(columns)
    ]
