"""Orders for layouts that can only be decoded from the start of a block.

    blocks   [ 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 ]   dealt so that any run of them spans the whole source
    a rank   [ 5 | 0 | 7 | 2 ]                   takes a contiguous share; where blocks are few, parts of many
    windows  the first part of 5, 0, 7 and 2; then the second part of each; ...   each shuffled in full

Many blocks are read side by side, so a window is widely mixed even where one block is as large as it is. Saved states
rest on these orders, so they never change.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.datasets.orders import Order, OrderSegment, share_of
from headrace.datasets.permutation import Indices, Permutation, fractions, key_of

_WINDOW_BYTES, _PLAIN_BYTES = 128 << 20, 16 << 20
_HEAP = 1.2  # What the allocator holds for each byte in use.
_MOST_OPEN = 128
_FEWEST_OF_A_RANK = 64  # With parts of so many blocks, a rank's batches are about as mixed as under a full shuffle.


class ReaderMemory(NamedTuple):
    """What it takes to read blocks, beside the rows themselves. No order rests on these estimates."""

    decoding: int  # The peak of one block's reader at work.
    paused: int  # What that reader holds while its block is half read.
    whole_below: int = 0  # A block of up to this size is smaller than its reader, and so is decoded whole.
    batch_overhead: int = 0  # Arrow's objects for each decoded batch, which in a wide table outweigh the values.
    batch_bytes: int = 1 << 62  # How much of a block one batch holds.


class WindowMemory(NamedTuple):
    in_memory: int
    on_disk: int  # What stays in memory when the decoded rows are in temporary files.
    least: int  # Even then the rows are read at random, so they need room in the system's cache.


@dataclass(frozen=True)
class BlockLayout:
    counts: Indices  # The records in each block.
    sizes: Indices  # What each decodes to.
    cursor_bytes: int  # What a half-read block usually holds. It decides how many are read side by side.
    readers: ReaderMemory

    @functools.cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def record_bytes(self) -> float:
        return max(1.0, float(self.sizes.sum()) / max(1, int(self.counts.sum())))

    def default_window(self) -> int:
        return max(256, int(2 ** round(math.log2(_WINDOW_BYTES / self.record_bytes))))

    def side_by_side(self, window: int) -> int:
        room = max(4 * window * self.record_bytes, 32 << 20)
        return int(min(max(room // max(1, self.cursor_bytes), 4), _MOST_OPEN))

    def memory_in_order(self) -> WindowMemory:
        """Return the memory for the window in use, the next, and the block that is half read."""
        window = _PLAIN_BYTES + int((self.sizes // np.maximum(1, self.counts)).max(initial=0))
        total = int(self.sizes.sum())
        return self._memory(min(2 * window, total), min(2, len(self.counts)), int(total > _PLAIN_BYTES))

    def memory_shuffled(self, window: int, records: int, record_bytes: float) -> WindowMemory:
        """Return the same for a rank that reads so many records."""
        cursors = min(self.side_by_side(window) if records > window else 2, len(self.counts))
        return self._memory(min(2 * window, records) * record_bytes, cursors, cursors if records > window else 0)

    def _memory(self, rows: float, cursors: int, paused: int) -> WindowMemory:
        """Return the memory for two windows of `rows` bytes in all, with `paused` blocks half read between them."""
        readers, whole = self.readers, self.sizes <= self.readers.whole_below
        batches = float(np.ceil(self.sizes / readers.batch_bytes).sum()) * rows / max(1, int(self.sizes.sum()))
        # Each window has a slice of a batch from each paused block.
        overhead = (batches + 3 * paused) * readers.batch_overhead
        lazy = 0 if whole.all() else readers.paused
        each = max(lazy, int(self.sizes[whole].max(initial=0)))
        at_work = readers.decoding - (lazy if paused else 0)
        least = _HEAP * (rows + cursors * self.cursor_bytes)
        in_memory = max(least, _HEAP * (rows + paused * each) + at_work) + overhead
        return WindowMemory(int(in_memory), int(_HEAP * paused * lazy + at_work + overhead), int(least))


class Window:
    """One of several equal turns through some spans of blocks. A span is a row of (block, start, stop)."""

    def __init__(self, layout: BlockLayout, spans: Indices, turn: int, turns: int, key: int | None) -> None:
        self._layout, self._spans, self._turn, self._turns, self._key = layout, spans, turn, turns, key
        self.length = int(np.diff(self.slices()[:, 1:]).sum())
        self._permutation: Permutation | None = None

    def slices(self) -> Indices:
        """Return the spans that it holds, in the order in which `places` counts their records."""
        block, start, stop = self._spans.T
        lag = np.arange(len(block)) * self._turns // len(block)  # So that short spans do not all round the same way.
        bounds = [start + ((stop - start) * turn + lag) // self._turns for turn in (self._turn, self._turn + 1)]
        slices: Indices = np.column_stack([block, *bounds])[bounds[1] > bounds[0]]
        return slices

    def record_bytes(self) -> float:
        block, start, stop = self.slices().T
        return float(((stop - start) * self._layout.sizes[block] / self._layout.counts[block]).sum() / self.length)

    def places(self, positions: range) -> Indices:
        if self._key is None:
            return np.arange(positions.start, positions.stop, positions.step)
        permutation = self._permutation or Permutation(self.length, self._key)
        self._permutation = permutation if positions.stop < self.length else None  # An epoch has many windows.
        return permutation.at(positions)

    def at(self, positions: range) -> Indices:
        block, start, stop = self.slices().T
        ends, places = np.cumsum(stop - start), self.places(positions)
        which = np.searchsorted(ends, places, side="right")
        records: Indices = (self._layout.starts[block] + stop - ends)[which] + places
        return records


def dealt(blocks: Indices, key: int) -> Indices:
    """Return the blocks in a random order in which every run draws evenly on all parts of the source."""
    count = len(blocks)
    parts = np.arange(count) * min(count, _MOST_OPEN) // max(1, count)
    by_part = np.lexsort((fractions(key_of(key, "turn"), 0, count), parts))
    turn, sizes = np.arange(count) - np.searchsorted(parts, parts), np.bincount(parts)[parts]
    return blocks[by_part[np.argsort((turn + fractions(key_of(key, "place"), 0, count)) / sizes, kind="stable")]]


def windowed(
    layout: BlockLayout, rank: int, world: int, window: int, key: int | None, *, fixed_share: bool, mixed: bool
) -> Order:
    """Return a rank's share, which `key` shuffles. With `fixed_share`, each epoch has the same records.

    With `mixed`, ranks that would have few blocks of their own take parts of many instead.
    """
    blocks = np.flatnonzero(layout.counts)
    if key is not None and (mixed or not fixed_share):
        blocks = dealt(blocks, key_of("fixed share") if fixed_share else key)
    parts = min(world, -(-_FEWEST_OF_A_RANK * world // max(1, len(blocks)))) if mixed and key is not None else 1
    # Each rank gets as many first parts as last ones, since a part can be reached only through those before it.
    which, counts = (np.arange(parts)[:, None] + np.arange(len(blocks))) % parts, layout.counts[blocks]
    spans = np.column_stack([np.tile(blocks, parts), *((counts * (which + end) // parts).ravel() for end in (0, 1))])
    spans = spans[spans[:, 2] > spans[:, 1]]
    spans = _cut(spans, *share_of(int(layout.counts.sum()), rank, world))
    if key is None:
        windows = list(_in_order(layout, spans))
    else:
        if fixed_share:
            spans = spans[dealt(np.arange(len(spans)), key)]
        windows = [
            Window(layout, group, turn, turns, key_of(key, rank, number, turn))
            for number, (group, turns) in enumerate(_groups(spans, window, layout.side_by_side(window)))
            for turn in range(turns)
        ]
    return Order(OrderSegment(each, range(each.length)) for each in windows)


def _cut(spans: Indices, start: int, stop: int, ends: Indices | None = None) -> Indices:
    """Return the records from `start` to `stop` of those that the spans hold."""
    if start >= stop:
        return spans[:0]
    ends = np.cumsum(spans[:, 2] - spans[:, 1]) if ends is None else ends
    first, last = np.searchsorted(ends, [start, stop - 1], side="right")
    part = spans[first : last + 1].copy()
    part[0, 1] = spans[first, 2] - (ends[first] - start)
    part[-1, 2] -= ends[last] - stop
    return part


def _in_order(layout: BlockLayout, spans: Indices) -> Iterator[Window]:
    """Yield unshuffled windows of about equal bytes, however the records' sizes differ from block to block."""
    block, start, stop = spans.T
    ends = np.cumsum(stop - start)
    weights = np.cumsum([0, *((stop - start) * np.maximum(1, layout.sizes[block] / layout.counts[block]))])
    marks = np.interp(np.arange(0, weights[-1], _PLAIN_BYTES), weights, [0, *ends]).astype(np.int64)
    for first, last in itertools.pairwise(sorted({*marks.tolist(), *ends[-1:].tolist()})):
        yield Window(layout, _cut(spans, first, last, ends), 0, 1, None)


def _groups(spans: Indices, window: int, most_open: int) -> Iterator[tuple[Indices, int]]:
    """Yield runs of spans, each either few enough to read side by side or small enough to read in one turn."""
    turns = -(-int((spans[:, 2] - spans[:, 1]).sum()) // window)
    groups = min(turns, -(-len(spans) // most_open))
    if groups == 1:
        yield spans, turns
    elif groups:
        for group in np.array_split(spans, groups):
            yield from _groups(group, window, most_open)
