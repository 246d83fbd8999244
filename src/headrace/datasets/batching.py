"""Groups rows into batches, and sorts them into buckets of like length.

Grouping depends on all earlier rows, so its nodes run in order, in the caller's thread.
"""

import bisect
import contextlib
import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.datasets.logical_plan import Batch
from headrace.datasets.nodes import Mark, Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.permutation import Indices, hashes, key_of, shuffled
from headrace.engine.plan import Group
from headrace.engine.workers.base import as_path
from headrace.errors import UsageError


class Grouping:
    """A node that gives lists of rows, for a later stage to collate. Its state is its input's."""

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
    """A node that groups a write's rows by their positions in the source, so that a skipped row moves no other."""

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
    """Return the source's position after each of a chunk's values."""
    counts = range(1, len(chunk.values) + 1)
    unbroken = range(chunk.after(1)["position"], chunk.after(counts[-1])["position"] + 1)
    return unbroken if len(unbroken) == len(counts) else [chunk.after(count)["position"] for count in counts]


def _ended(ends: list[int], count: int) -> State:
    return {"position": ends[count - 1]}


def _marked(marks: list[Mark], count: int) -> State:
    return marks[count - 1]()


def arrange(lengths: Any, size: int) -> Indices:
    """Return the order that sorts rows by length and then shuffles whole batches. Saved states rest on this."""
    order, whole = np.argsort(lengths, kind="stable"), len(lengths) // size
    key = key_of(int(hashes(0, order * len(order) + np.arange(len(order))).sum()))
    return np.concatenate(
        [order[: whole * size].reshape(whole, size)[shuffled(whole, key)].ravel(), order[whole * size :]]
    )


@dataclass(frozen=True)
class Buckets:
    size: int
    by: Any

    def __call__(self, rows: Sequence[Any]) -> list[list[Any]]:
        order = arrange(np.array([self._length(row) for row in rows]), self.size).tolist()
        return [[rows[index] for index in order[at : at + self.size]] for at in range(0, len(order), self.size)]

    def _length(self, row: Any) -> Any:
        return length_of(self.by(row) if callable(self.by) else field_of(row, self.by, "bucket_by"))


def length_of(value: Any) -> float:
    """Return the length by which a value is sorted. A number stands for itself."""
    if isinstance(value, numbers.Real) or getattr(value, "ndim", 1) == 0:
        return float(value)
    if value is not None and not hasattr(value, "__len__"):
        raise UsageError(f"bucket_by needs a number or something with a length, and got {value!r:.80}.")
    return 0 if value is None else len(value)


def field_of(row: Any, name: Any, asker: str) -> Any:
    try:
        return row[name]
    except (LookupError, TypeError):
        have = f"the columns are {list(row)}" if isinstance(row, Mapping) else f"a row is a {type(row).__name__}"
        raise UsageError(f"{asker} names the column {name!r}, and {have}.") from None
