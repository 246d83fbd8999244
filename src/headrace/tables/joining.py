"""Reads an output's fragments as one run of rows, and says where files and row groups begin in it."""

import bisect
import itertools
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.logical_plan import Pack
from headrace.datasets.packing import POSITIONS, in_rows
from headrace.storage.byte_source import ByteSource, byte_sources
from headrace.storage.objects.store import concurrently
from headrace.tables.fragments import FragmentPiece, damaged, read_index, read_piece, schema_text
from headrace.tables.rows_to_arrow import cast, widened
from headrace.tables.sidecar import FragmentLayout
from headrace.tables.skipped_rows import Skip

GROUP_BYTES = 16 << 20  # Of a row group, before compression.


class Joined:
    """An output's fragments as one run of rows. With `packed`, each so many of their tokens become a row."""

    def __init__(self, fragments: Sequence[Path], packed: Pack | None) -> None:
        self._pieces: list[tuple[ByteSource, FragmentPiece]] = []
        self._counts: list[int] = []  # Of each fragment's pieces.
        self.skipped: list[Skip] = []
        self._stored, state = pa.schema([]), None
        self._sources = byte_sources(fragments)
        indexes = concurrently(read_index, [source.path for source in self._sources], self._sources.at_once)
        for source, index in zip(self._sources, indexes, strict=True):
            if index.before != state:
                raise damaged(
                    source.path, "it does not follow on the one before, so a function's results vary between runs"
                )
            self._stored, state = widened(self._stored, index.schema), index.after
            self._pieces += [(source, piece) for piece in index.pieces]
            self._counts.append(len(index.pieces))
            self.skipped += index.skipped
        self._packed, self._width = packed, packed.length if packed else 1
        self._starts = [0, *itertools.accumulate(piece.rows for _, piece in self._pieces)]
        self._offsets = [0, *itertools.accumulate(piece.size for _, piece in self._pieces)]
        self.size = self._offsets[-1]
        self.rows = range(self._starts[-1] // self._width)
        self.schema = self._stored
        if packed:
            types = {field.name: _known(field.type) for field in self._stored} or {str(packed.column): pa.int64()}
            types |= {POSITIONS: pa.from_numpy_dtype(np.min_scalar_type(packed.length - 1))} if packed.positions else {}
            self.schema = pa.schema([(name, pa.list_(kind)) for name, kind in types.items()])

    def layout(self) -> FragmentLayout:
        pieces = ((piece.rows, piece.size) for _, piece in self._pieces)
        return FragmentLayout(schema_text(self._stored), [list(itertools.islice(pieces, n)) for n in self._counts])

    def cut(self, rows: range, size: int) -> list[range]:
        """Cut rows into runs of about so many bytes, and at least one row. The last has what is left."""
        bounds, offsets, starts = [rows.start], self._offsets, self._starts
        while bounds[-1] < rows.stop:
            end = _along(_along(bounds[-1] * self._width, starts, offsets) + size, offsets, starts)
            bounds.append(min(max(-(-end // self._width), bounds[-1] + 1), rows.stop))
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def groups(self, rows: range) -> Generator[pa.Table, None, None]:
        first = bisect.bisect_right(self._starts, rows.start * self._width) - 1
        pieces = self._pieces[first : bisect.bisect_left(self._starts, rows.stop * self._width)]
        spans = ((source, piece.offset, piece.offset + piece.length) for source, piece in pieces)
        with self._sources.expecting(spans):
            yield from self._groups(rows)

    def _groups(self, rows: range) -> Iterator[pa.Table]:
        held, table = None, pa.table({})
        for group in self.cut(rows, GROUP_BYTES):
            parts, at, stop = [], group.start * self._width, group.stop * self._width
            while at < stop:
                if held != (number := bisect.bisect_right(self._starts, at) - 1):
                    held, table = number, cast(read_piece(*self._pieces[number]), self._stored)
                parts.append(table.slice(at - self._starts[number], stop - at))
                at += parts[-1].num_rows
            yield self._sequences(pa.concat_tables(parts)) if self._packed else pa.concat_tables(parts)

    def _sequences(self, tokens: pa.Table) -> pa.Table:
        offsets = pa.array(np.arange(0, tokens.num_rows + 1, self._width), pa.int32())
        assert self._packed
        rows = in_rows(self._packed, {name: _filled(tokens[name]) for name in tokens.column_names})
        values = (pa.array(rows[field.name].ravel(), field.type.value_type) for field in self.schema)
        return pa.table([pa.ListArray.from_arrays(offsets, each) for each in values], schema=self.schema)


def _known(kind: pa.DataType) -> pa.DataType:
    return pa.bool_() if pa.types.is_null(kind) else kind


def _filled(column: pa.ChunkedArray) -> Any:
    """Return a column of tokens as an array. A null stands for the zero of a mask whose type was not yet known."""
    if column.null_count:
        column = column.cast(kind := _known(column.type)).fill_null(pa.scalar(0).cast(kind))
    return column.to_numpy()


def _along(value: int, these: Sequence[int], those: Sequence[int]) -> int:
    """Interpolate in whole numbers, which every processor rounds alike."""
    if (at := bisect.bisect_right(these, value) - 1) == len(these) - 1:
        return those[-1]
    return those[at] + (value - these[at]) * (those[at + 1] - those[at]) // (these[at + 1] - these[at])
