"""The steps that depend on everything before them, and so run in order in the caller's thread: batch and pack."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.datasets.buckets import field_of
from headrace.datasets.chunks import Mark, Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.logical_plan import Batch, Pack
from headrace.datasets.permutation import Indices
from headrace.engine.plan import Group
from headrace.engine.workers.base import as_path
from headrace.errors import InputError


class Grouping:
    """Gives lists of rows, for a later stage to collate. It carries nothing over, so its state is its input's."""

    def __init__(self, node: Node, batch: Batch) -> None:
        self._node, self._batch, self.close, self.wind_down = node, batch, node.close, node.wind_down

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        size, rows, first = self._batch.rows, list[Any](), None
        with contextlib.closing(Tap(self._node, epoch, state)) as tap:
            while tap.fill():
                keys, groups, marks = [], [], []
                while tap.in_hand:
                    names, values = tap.take(size - len(rows))
                    first = first if rows else names[0]
                    rows += values
                    if len(rows) == size:
                        keys.append(Group(as_path(first)))
                        groups.append(rows)
                        marks.append(tap.mark())
                        rows = []
                if groups:
                    yield StreamChunk(keys, groups, functools.partial(_marked, marks))
            if rows := rows[: self._batch.kept(len(rows))]:
                yield StreamChunk([Group(as_path(first))], [rows], functools.partial(_marked, [tap.mark()]))


class GroupingInPlace:
    """After maps alone. A group holds the rows from fixed positions, so one that was skipped moves no other."""

    def __init__(self, node: Node, batch: Batch) -> None:
        self._node, self._size, self.close, self.wind_down = node, batch.rows, node.close, node.wind_down

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        size, ends, keys, groups = self._size, list[int](), list[Any](), list[list[Any]]()
        with contextlib.closing(self._node.chunks(epoch, state)) as chunks:
            for chunk in chunks:
                positions, at = _positions(chunk), 0
                while at < len(positions):
                    if not ends or positions[at] > ends[-1]:
                        ends.append(-(-positions[at] // size) * size)
                        keys.append(Group(as_path(chunk.keys[at])))
                        groups.append([])
                    start, at = at, bisect.bisect_right(positions, ends[-1], at)
                    groups[-1] += chunk.values[start:at]
                if whole := len(ends) - (positions[-1] < ends[-1]):
                    yield StreamChunk(keys[:whole], groups[:whole], functools.partial(_ended, ends))
                    ends, keys, groups = ends[whole:], keys[whole:], groups[whole:]
                del chunk
            if groups:
                yield StreamChunk(keys, groups, functools.partial(_ended, ends))


def _positions(chunk: StreamChunk) -> Sequence[int]:
    """After each value."""
    counts = range(1, len(chunk.values) + 1)
    unbroken = range(chunk.after(1)["position"], chunk.after(counts[-1])["position"] + 1)
    return unbroken if len(unbroken) == len(counts) else [chunk.after(count)["position"] for count in counts]


def _ended(ends: list[int], count: int) -> State:
    return {"position": ends[count - 1]}


def _marked(marks: list[Mark], count: int) -> State:
    return marks[count - 1]()


class Packing:
    """Its state is its input's before the row that is partly used, and how many of that row's tokens are."""

    def __init__(self, node: Node, pack: Pack) -> None:
        self.unpacked, self._pack, self.close, self.wind_down = node, pack, node.close, node.wind_down

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        length, column = self._pack.length, self._pack.column
        before, used = (state["from"], state["tokens"]) if state else (None, 0)
        carried = np.empty(0, np.int64)
        with contextlib.closing(Tap(self.unpacked, epoch, before)) as tap:
            while tap.fill():
                marks = tap.marks()
                keys, rows = tap.take(tap.in_hand)
                arrays = [self.tokens(key, row) for key, row in zip(keys, rows, strict=True)]
                sizes = np.fromiter(map(len, arrays), np.int64, len(arrays))
                ends = len(carried) - used + np.cumsum(sizes)
                tokens = np.concatenate([carried, arrays[0][used:], *arrays[1:]], dtype=np.int64, casting="unsafe")
                whole, used = len(tokens) // length, 0
                carried = tokens[whole * length :].copy()
                if whole:
                    stops = np.arange(1, whole + 1) * length
                    last = np.searchsorted(ends, stops)  # The row in which each sequence ends, and where in it.
                    within = stops - (ends - sizes)[last]
                    names = [(*as_path(keys[row]), at) for row, at in zip(last.tolist(), within.tolist(), strict=True)]
                    values = [{column: sequence.copy()} for sequence in tokens[: whole * length].reshape(whole, length)]
                    yield StreamChunk(names, values, functools.partial(_packed, marks, last, within))

    def tokens(self, key: Any, row: Any) -> Any:
        value = field_of(row, self._pack.column, "pack")
        with contextlib.suppress(ValueError):
            tokens = np.asarray(value)
            if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not len(tokens)):
                return tokens
        raise InputError(
            f"pack needs a list of whole numbers in column {self._pack.column!r}, and item {key} has {value!r:.80}. "
            "Tokenise or filter the rows first."
        )


def _packed(marks: Callable[[int], State], rows: Indices, within: Indices, count: int) -> State:
    return {"from": marks(int(rows[count - 1])), "tokens": int(within[count - 1])}
