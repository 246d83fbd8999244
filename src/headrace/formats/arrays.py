"""Makes a table of the named arrays in HDF5 files or Zarr stores: a column for each, and a row for each first index.

A block is a run of rows that is cut where the chunks are, so an epoch decodes a chunk whole and not for each row.
"""

import abc
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.formats.splits import keywords_in
from headrace.storage.byte_source import ByteSources, SourceRange
from headrace.tables.blocks import batch_overhead
from headrace.tables.columns import ARRAY_ROWS
from headrace.tables.data import RecordData
from headrace.tables.decoded_rows import DecodedRows, by_file, read_ranges
from headrace.tables.schemas import chosen
from headrace.tables.stores import TableStore

_BLOCK_BYTES = 1 << 20
_SMALL_BYTES = 64 << 10  # An array of another length that is no larger than this is taken to describe the table.
_MOST_BLOCKS = 5_000_000
_BLOCK_ENTRY_BYTES = 150


class ArrayShape(NamedTuple):
    """What a file's listing tells of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StoredArray(abc.ABC):
    """One array of one file. Any thread may read it."""

    chunk_rows = 1
    """How many rows lie in the same chunks."""
    chunk_bytes = 0
    """What decoding takes beside the result."""
    offset: int | None = None
    """Where its rows lie in its file, if they lie there as they are."""

    def __init__(self, origin: object, name: str, listed: ArrayShape, varying: pa.DataType | None = None) -> None:
        """`varying` is the type of values that vary in length, which `read` gives as objects."""
        self.origin, self.name, self.shape, self.dtype = origin, name, listed.shape, listed.dtype
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if (kind := _type_of(self.dtype, self.shape[1:], varying)) is None:
            raise InputError(
                f"The array {name!r} of {origin} holds {self.dtype} in the shape {self.shape}, which no column can. "
                "Leave it out with columns=."
            )
        self.field = pa.field(name, kind, metadata=ARRAY_ROWS if self.shape[1:] and self.dtype.kind in "biuf" else None)

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return a run of its rows."""

    def spans(self, start: int, stop: int) -> Sequence[SourceRange]:
        """Return the ranges that `read` will ask for, where that is known."""
        return ()

    def weigh(self, sample: Iterable[Any]) -> None:
        """Learn the size of a row from some values that vary in length."""
        each = np.mean([value.nbytes if isinstance(value, np.ndarray) else len(value or "") for value in sample] or [0])
        self.row_bytes = math.prod(self.shape[1:]) * (int(each) + 8)
        self.chunk_bytes += 2 * min(self.chunk_rows, self.shape[0]) * self.row_bytes + 8 * _BLOCK_BYTES

    def column(self, values: NDArray[Any]) -> pa.Array:
        try:
            return _as_arrow(values, self.field.type)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(
                f"The array {self.name!r} of {self.origin} has a value that is not {self.field.type} ({error}). "
                "Leave it out with columns=."
            ) from error


class ArrayChoice:
    """Chooses the arrays that are the columns. The first file that has rows decides, unless the user has."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        self.stated, self._names, self._seen = columns, columns, set[str]()
        self.notes: list[str] = []

    def among(self, listed: Mapping[str, ArrayShape], origin: object) -> Sequence[str]:
        listed = {name: listed[name] for name in sorted(listed) if listed[name].shape}
        if not listed:
            raise InputError(f"{origin} holds no array with rows. Leave it out.")
        if self._names is None:
            names = self._guessed(listed, origin)
            if not listed[names[0]].shape[0]:
                return names
            self._names, self._seen = names, set(listed)
        chosen(list(listed), self._names, origin)
        if len({listed[name].shape[0] for name in self._names}) > 1:
            raise _unequal({name: listed[name] for name in self._names}, origin)
        if not self.stated and (extra := sorted(listed.keys() - self._seen)):
            raise InputError(
                f"{origin} has the array {extra[0]!r}, which the files before it lack. Choose with columns=."
            )
        return self._names

    def _guessed(self, listed: Mapping[str, ArrayShape], origin: object) -> list[str]:
        """Return the arrays that are as long as the largest, if the others are too slight to be a table."""
        largest = max(listed.values(), key=lambda each: each.nbytes)
        left = [name for name, each in listed.items() if each.shape[0] != largest.shape[0]]
        if len({split for name in listed for split in keywords_in(name.replace("/", "."))}) > 1 and left:
            raise _unequal(listed, origin)
        if any(listed[name].nbytes > max(_SMALL_BYTES, largest.nbytes // 1000) for name in left):
            raise _unequal(listed, origin)
        if left:
            self.notes.append(
                f"In {origin}, arrays that do not have {largest.shape[0]:,} rows are left out: {', '.join(left[:8])}."
            )
        return [name for name in listed if name not in left]


def _unequal(listed: Mapping[str, ArrayShape], origin: object) -> InputError:
    lengths = ", ".join(f"{name} has {each.shape[0]:,}" for name, each in list(listed.items())[:20])
    return InputError(
        f"The arrays of {origin} differ in their number of rows: {lengths}. Choose some of one length with columns=."
    )


class ArrayBlocks:
    """The rows of some tables of arrays, one from each file or store."""

    def __init__(self, tables: Sequence[Sequence[StoredArray]], sources: ByteSources, budget: OpenBudget) -> None:
        self._tables, self._sources = tables, sources
        first = next((table for table in tables if table[0].shape[0]), tables[0])
        self.schema = pa.schema(array.field for array in first)
        self._starts = np.cumsum([0, *(table[0].shape[0] for table in tables)])
        self.files: list[int] = []
        self.counts: list[int] = []
        self.sizes: list[int] = []
        self._firsts: list[int] = []
        scratch = 0
        for file, table in enumerate(tables):
            if not (rows := table[0].shape[0]):
                continue
            for ours, theirs in zip(table, first, strict=True):
                if ours.field != theirs.field:
                    raise InputError(
                        f"The files differ: a row of {ours.name!r} is {ours.dtype} of shape {ours.shape[1:]} in "
                        f"{ours.origin}, and {theirs.dtype} of shape {theirs.shape[1:]} in {theirs.origin}. Leave it "
                        "out with columns=, or read them separately."
                    )
            row_bytes, step = max(1, sum(array.row_bytes for array in table)), _block_rows(table)
            if len(self.counts) + len(firsts := range(0, rows, step)) > _MOST_BLOCKS:
                raise InputError(f"{table[0].origin} takes the source past {_MOST_BLOCKS:,} blocks. Read less at once.")
            budget.hold(_BLOCK_ENTRY_BYTES * len(firsts), f"Listing the chunks of {table[0].origin}")
            counts = [min(step, rows - start) for start in firsts]
            self.files += [file] * len(counts)
            self.counts += counts
            self.sizes += [count * row_bytes for count in counts]
            self._firsts += firsts
            scratch = max(scratch, *(array.chunk_bytes for array in table))
        self.cursor_bytes = max(self.sizes, default=0)
        decoding = self.cursor_bytes + scratch + 2 * _BLOCK_BYTES
        self.readers = ReaderMemory(decoding, self.cursor_bytes, 0, batch_overhead(self.schema), _BLOCK_BYTES)

    def as_data(self, notes: Sequence[str]) -> RecordData:
        is_plain = all(array.offset is not None or not array.shape[0] for table in self._tables for array in table)
        store = TableStore(DecodedRows(self.schema, str(self._sources), self._take)) if is_plain else None
        length = int(self._starts[-1])
        return RecordData(length, self.schema, store, self, notes=notes, sources=self._sources, files=self.files)

    def spans(self, block: int) -> list[SourceRange]:
        start, stop = self._firsts[block], self._firsts[block] + self.counts[block]
        return [span for array in self._tables[self.files[block]] for span in array.spans(start, stop)]

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        table, start, count = self._tables[self.files[block]], self._firsts[block], self.counts[block]
        values = [array.read(start, start + count) for array in table]
        if self.sizes[block] <= 2 * _BLOCK_BYTES:
            yield self._batch(table, values)
            return
        step = max(1, count * _BLOCK_BYTES // self.sizes[block])
        for first in range(0, count, step):  # They are copies, so that keeping one does not keep the block.
            yield self._batch(table, [each[first : first + step].copy() for each in values])

    def _take(self, rows: Indices) -> Iterator[pa.RecordBatch]:
        for file, own in by_file(rows, self._starts):
            table, files, values = self._tables[file], np.full(len(own), file), []
            for array in table:
                assert array.offset is not None
                sizes = np.full(len(own), array.row_bytes)
                content = read_ranges(self._sources, files, array.offset + own * array.row_bytes, sizes)
                values.append(content.view(array.dtype).reshape(-1, *array.shape[1:]))
            yield self._batch(table, values)

    def _batch(self, table: Sequence[StoredArray], values: Sequence[NDArray[Any]]) -> pa.RecordBatch:
        columns = [array.column(each) for array, each in zip(table, values, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def _block_rows(table: Sequence[StoredArray]) -> int:
    """Return the rows in a block. Where the arrays' chunks cannot all be whole in it, the heaviest array's are.

    A block is never lighter than a row of any array's chunks, which bounds what is decoded twice.
    """
    length = table[0].shape[0]
    heights = {array: min(array.chunk_rows, length) for array in table}
    size = max(_BLOCK_BYTES, *(height * array.row_bytes for array, height in heights.items()))
    rows = -(-size // max(1, sum(array.row_bytes for array in table)))
    heaviest = heights[max(table, key=lambda array: array.row_bytes * (heights[array] > 1))]
    common = min(length, math.lcm(*heights.values()))
    step = common if common <= 2 * max(rows, heaviest) else heaviest
    return max(1, round(rows / step)) * step


def _type_of(dtype: np.dtype[Any], shape: tuple[int, ...], varying: pa.DataType | None) -> pa.DataType | None:
    """Return the type of a column whose rows have this shape, or None if there is none."""
    dtype, shape = dtype.base, shape + dtype.shape
    if not 0 < math.prod(shape) < 1 << 31:
        return None
    if dtype.names:
        kinds = [_type_of(dtype[name], (), None) for name in dtype.names]
        kind = None if any(each is None for each in kinds) else pa.struct(zip(dtype.names, kinds, strict=True))
    elif dtype.kind in "OT":
        kind = varying
    elif dtype.kind in "SUV":
        kind = pa.string() if dtype.kind == "U" else pa.binary()
    else:
        try:
            kind = pa.from_numpy_dtype(dtype.newbyteorder("="))
        except pa.ArrowException:
            return None
    if kind is None:
        return None
    if shape and dtype.kind in "iuf":
        return pa.fixed_shape_tensor(kind, shape)
    for length in reversed(shape):
        kind = pa.list_(kind, length)
    return kind


def _as_arrow(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.FixedShapeTensorType):
        flat = _as_arrow(values.reshape(-1), kind.value_type)
        return pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(flat, type=kind.storage_type))
    if pa.types.is_fixed_size_list(kind):
        inner = _as_arrow(values.reshape(-1, *values.shape[2:]), kind.value_type)
        return pa.FixedSizeListArray.from_arrays(inner, type=kind)
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays([_as_arrow(values[each.name], each.type) for each in kind], fields=list(kind))
    if values.dtype.kind in "OSTUV":  # Arrow would end a string of NumPy's at its first zero.
        is_binary = kind == pa.binary()
        return pa.array(
            [each.tobytes() if is_binary and isinstance(each, np.ndarray) else each for each in values.tolist()], kind
        )
    return pa.array(np.ascontiguousarray(values, values.dtype.newbyteorder("=")), kind)
