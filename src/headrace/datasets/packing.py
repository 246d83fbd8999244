"""Packs documents of tokens into rows of one length.

    documents   a a a | b b b b b | c c          with a separator, and a length of 4:
    rows        a a a . | b b b b | b . c c      what is left at the end is dropped
    whole       b b b b b . | a a a . c c .      no document is cut, so rows are longer, and padded

Documents are held as `Documents`: each column's values end to end. The functions here work on those, for the `Packing`
node at the end of the file, for stored tokens (`tables/packed.py`), and for the join of a write.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.batching import field_of
from headrace.datasets.collate import IGNORED_LABEL, is_labels, pad_of
from headrace.datasets.logical_plan import Pack
from headrace.datasets.nodes import Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.permutation import Indices
from headrace.engine.workers.base import as_path
from headrace.errors import InputError

POSITIONS, MASK = "position_ids", "attention_mask"
_POOL_ROWS = 256  # With `whole`, documents are fitted into about so many rows at a time. Saved states rest on it.

Columns = dict[Any, NDArray[Any]]


class Documents(NamedTuple):
    lengths: Indices
    columns: Columns


def added_tokens(pack: Pack) -> int:
    """Return how many tokens each document gains."""
    return int(pack.separator is not None and not pack.is_separated)


def wide_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that a packed column has."""
    return np.dtype(np.int64) if dtype.kind in "iu" else dtype


def companions(pack: Pack, lengths: Mapping[Any, int], origin: object) -> list[Any]:
    """Return the columns to pack, given the length of each list of numbers in the first document that has tokens."""
    names = [name for name in lengths if name != pack.column and not (pack.positions and name == POSITIONS)]
    if odd := [name for name in names if is_labels(name) and lengths[name] != lengths[pack.column]]:
        raise out_of_step(pack, odd[0], origin)
    return [pack.column, *(name for name in names if lengths[name] == lengths[pack.column])]


def out_of_step(pack: Pack, name: Any, origin: object) -> InputError:
    return InputError(
        f"pack keeps the column {name!r} in step with {pack.column!r}, and in {origin} their lengths differ. "
        "Give it one value for each token, or leave it out before pack."
    )


def fill_separators(pack: Pack, columns: Columns, places: Indices) -> None:
    """Give the other columns their values at the separators, which are in place. Each has a value before it.

    Labels that mirror the tokens get the separator, so that a model learns to end a document, and others are ignored
    there. Any other column repeats its last value, so a mask stays as it was.
    """
    tokens = columns[pack.column]
    for name, values in columns.items():
        if is_labels(name) and name != pack.column:
            values[places] = np.where(values[places - 1] == tokens[places - 1], pack.separator or 0, IGNORED_LABEL)
        elif name != pack.column:
            values[places] = values[places - 1]


def separated(pack: Pack, documents: Documents) -> Documents:
    """Return the documents in their packed types and with their separators. `position_ids` marks where each ends."""
    lengths, columns = documents.lengths, dict[Any, NDArray[Any]]()
    for name, values in documents.columns.items():
        columns[name] = values.astype(wide_type(values.dtype), copy=False)
    if added_tokens(pack):
        before, lengths = np.append(0, np.cumsum(lengths)), lengths + 1  # One more goes in front, for a moment.
        columns = {
            name: np.insert(each, before, (pack.separator or 0) * (name == pack.column))
            for name, each in columns.items()
        }
        fill_separators(pack, columns, np.cumsum(lengths))
        columns = {name: values[1:] for name, values in columns.items()}
    if pack.positions and pack.is_separated:
        columns[POSITIONS] = columns[pack.column] == pack.separator
    elif pack.positions:
        columns[POSITIONS] = np.zeros(len(columns[pack.column]), bool)
        columns[POSITIONS][np.cumsum(lengths)[lengths > 0] - 1] = True
    return Documents(lengths, columns)


def in_rows(pack: Pack, columns: Columns) -> Columns:
    """Return separated columns, which fill a whole number of rows, as a matrix each. Marks become positions."""
    rows = {name: values.reshape(-1, pack.length) for name, values in columns.items()}
    if pack.positions:
        places, starts = np.arange(pack.length), np.zeros(rows[POSITIONS].shape, np.int64)
        np.multiply(rows[POSITIONS][:, :-1], places[1:], out=starts[:, 1:])
        rows[POSITIONS] = places - np.maximum.accumulate(starts, axis=1)
    return rows


def pool_size(pack: Pack, ends: Indices, before: int = 0) -> int:
    """Return how many documents the next pool has, given where each ends. That is past them all if they are too few."""
    return int(np.searchsorted(ends, before + _POOL_ROWS * pack.length)) + 1


def fitted(pack: Pack, lengths: Indices, name_of: Callable[[int], object]) -> list[list[int]]:
    """Return the documents of each row. The longest goes first, each into the fullest row that has room for it."""
    if len(lengths) and lengths.max() > pack.length:
        raise InputError(
            f"pack(whole=True) cuts nothing, and {name_of(int(lengths.argmax()))} has {lengths.max():,} tokens, "
            f"separator included, for a row of {pack.length:,}. Filter it out, or pass tokenize(max_length=)."
        )
    rows, rooms = list[list[int]](), list[tuple[int, int]]()
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, (length, 0))) == len(rooms):
            rooms.append((pack.length, len(rows)))
            rows.append([])
        room, row = rooms.pop(at)
        rows[row].append(document)
        bisect.insort(rooms, (room - length, row))
    return sorted(map(sorted, rows))  # As near to the documents' own order as may be.


def padded(pack: Pack, documents: Documents, rows: Sequence[Sequence[int]]) -> Columns:
    """Return a matrix of each column of separated documents, with those that `rows` lists in each row."""
    chosen = np.fromiter((document for row in rows for document in row), np.int64)
    lengths, firsts = documents.lengths[chosen], np.cumsum([0, *map(len, rows)])[:-1]
    offsets = np.repeat(
        (np.cumsum(documents.lengths) - documents.lengths)[chosen] - (np.cumsum(lengths) - lengths), lengths
    )
    is_used = (np.arange(pack.length) < np.add.reduceat(lengths, firsts)[:, None]).ravel()
    token, columns = (
        next((each for each in (pack.pad, pack.separator) if each is not None), 0),
        dict[Any, NDArray[Any]](),
    )
    for name, values in documents.columns.items():
        columns[name] = np.full(len(is_used), token if name == pack.column else pad_of(0, name), values.dtype)
        columns[name][is_used] = values[offsets + np.arange(len(offsets))]
    return in_rows(pack, columns | ({} if MASK in columns else {MASK: is_used.astype(np.int64)}))


def as_dicts(rows: Columns) -> list[dict[Any, NDArray[Any]]]:
    """Return a dict for each row of the matrices. Each array is its own, so that keeping one keeps no other."""
    copies = ([row.copy() for row in matrix] for matrix in rows.values())
    return [dict(zip(rows, row, strict=True)) for row in zip(*copies, strict=True)]


class Packing:
    """A node that packs its input's rows.

    It may stop halfway through a document. Its state is its input's before that document, and how many of its tokens
    are used. With `whole`, it is its input's before a pool of documents, and how many of that pool's rows are used.
    """

    def __init__(self, node: Node, pack: Pack) -> None:
        self.unpacked, self._pack, self.close, self.wind_down = node, pack, node.close, node.wind_down
        self._names: list[Any] | None = None

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        before, used = (state["from"], state["tokens"]) if state else (None, 0)
        with contextlib.closing(Tap(self.unpacked, epoch, before)) as tap:
            yield from (self._whole if self._pack.whole else self._cut)(tap, used)

    def documents(self, keys: Sequence[Any], rows: Sequence[Any]) -> Documents:
        """Return some of the input's rows as separated documents."""
        pack = self._pack
        tokens = [self._tokens(key, row) for key, row in zip(keys, rows, strict=True)]
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        if self._names is None and rows:
            first = rows[int(np.argmax(lengths > 0))]
            lists = (
                {name: len(each) for name, each in first.items() if _numbers(each) is not None}
                if isinstance(first, Mapping)
                else {}
            )
            self._names = companions(pack, lists | {pack.column: len(first[pack.column])}, f"item {keys[0]}")
        columns = {pack.column: np.concatenate([np.empty(0, np.int64), *tokens], dtype=np.int64, casting="unsafe")}
        for name in (self._names or ())[1:]:
            arrays = [_numbers(field_of(row, name, "pack")) for row in rows]
            for key, array, length in zip(keys, arrays, lengths.tolist(), strict=True):
                if array is None or len(array) != length:
                    raise out_of_step(pack, name, f"item {key}")
            filled = [each for each in arrays if each is not None and len(each)]
            # With no value to tell the type, it is one that gives way to any other.
            columns[name] = np.concatenate(filled or [np.empty(0, np.int64 if is_labels(name) else bool)])
        return separated(pack, Documents(lengths, columns))

    def _cut(self, tap: Tap, used: int) -> Iterator[StreamChunk]:
        length, carried = self._pack.length, dict[Any, NDArray[Any]]()
        while tap.fill():
            marks = tap.marks()
            keys, rows = tap.take(tap.in_hand)
            sizes, columns = self.documents(keys, rows)
            ends = len(carried.get(self._pack.column, ())) - used + np.cumsum(sizes)
            columns = {
                name: _joined([carried.get(name, values[:0]), values[used:]]) for name, values in columns.items()
            }
            whole, used = int(ends[-1]) // length, 0
            carried = {name: values[whole * length :].copy() for name, values in columns.items()}
            if whole:
                stops = np.arange(1, whole + 1) * length
                last = np.searchsorted(ends, stops)  # The document in which each row ends, and where in it.
                within = stops - (ends - sizes)[last]
                names = [(*as_path(keys[row]), at) for row, at in zip(last.tolist(), within.tolist(), strict=True)]
                matrices = in_rows(self._pack, {name: values[: whole * length] for name, values in columns.items()})
                yield StreamChunk(names, as_dicts(matrices), functools.partial(_packed, marks, last, within))

    def _whole(self, tap: Tap, used: int) -> Iterator[StreamChunk]:
        pack = self._pack
        while tap.fill():
            before, keys, parts, size = tap.mark(), list[Any](), list[Documents](), 0
            while size < _POOL_ROWS * pack.length and tap.fill():
                lengths = [len(self._tokens(*each)) + added_tokens(pack) for each in zip(*tap.peek(), strict=True)]
                names, rows = tap.take(pool_size(pack, np.cumsum(lengths), -size))
                keys += names
                parts.append(self.documents(names, rows))
                size += int(parts[-1].lengths.sum())
            columns = {name: _joined([part.columns[name] for part in parts]) for name in parts[-1].columns}
            pool = Documents(np.concatenate([part.lengths for part in parts]), columns)
            fits = fitted(pack, pool.lengths, lambda at, keys=keys: f"item {keys[at]}")  # type: ignore[misc]
            if rest := fits[used:]:
                after = functools.partial(_in_pool, before, tap.mark(), used, len(fits))
                yield StreamChunk(
                    [(*as_path(keys[row[0]]), 0) for row in rest], as_dicts(padded(pack, pool, rest)), after
                )
            used = 0

    def _tokens(self, key: Any, row: Any) -> NDArray[Any]:
        value = field_of(row, self._pack.column, "pack")
        if (tokens := _numbers(value)) is not None and (tokens.dtype.kind in "iu" or not len(tokens)):
            return tokens
        raise InputError(
            f"pack needs a list of whole numbers in column {self._pack.column!r}, and item {key} has {value!r:.80}. "
            "Tokenise or filter the rows first."
        )


def _numbers(value: Any) -> NDArray[Any] | None:
    """Return a list of numbers as an array, and None for anything else."""
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__len__"):
        return None
    with contextlib.suppress(ValueError, TypeError):
        if (array := np.asarray(value)).ndim == 1 and array.dtype.kind in "biuf":
            return array
    return None


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([part for part in parts if len(part)] or parts[:1])


def _packed(marks: Callable[[int], State], rows: Indices, within: Indices, count: int) -> State:
    return {"from": marks(int(rows[count - 1])), "tokens": int(within[count - 1])}


def _in_pool(before: Callable[[], State], after: Callable[[], State], used: int, rows: int, count: int) -> State:
    return {"from": after(), "tokens": 0} if used + count == rows else {"from": before(), "tokens": used + count}
