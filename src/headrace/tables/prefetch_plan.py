"""Turns the blocks that a pass will decode next into spans to fetch ahead, each with the time when it is due."""

from collections.abc import Callable, Sequence

from headrace.storage.byte_source import FIRST_PAGE_BYTES, ByteSources, object_ranges
from headrace.storage.objects.prefetch import HORIZON, ReadAhead
from headrace.storage.objects.spans import ByteRange, cut
from headrace.tables.blocks import Blocks

Slices = Sequence[Sequence[int]]  # Rows of (block, start, stop).
_LEAST, _MOST = 64 << 10, 4 << 20


class PrefetchPlan:
    """The ranges to fetch ahead for one pass, which decodes `slices_of(0)`, then `slices_of(1)`, and so on.

    It does nothing for sources that have no prefetcher.
    """

    def __init__(self, sources: ByteSources, blocks: Blocks, slices_of: Callable[[int], Slices], turns: int) -> None:
        self._ahead = sources.prefetcher
        self._blocks, self._slices_of, self._turns = blocks, slices_of, turns
        self._planned: set[int] = set()
        self._next = 0

    def advance_to(self, turn: int) -> None:
        """Start fetching the ranges of `turn` and of the next few."""
        if self._ahead:
            self._ahead.advance(turn)
            for upcoming in range(max(self._next, turn), min(turn + HORIZON, self._turns)):
                self._plan(upcoming, self._ahead)
                self._next = upcoming + 1

    def close(self) -> None:
        if self._ahead:
            self._ahead.forget([span for block in self._planned for span in object_ranges(self._blocks.spans(block))])

    def _plan(self, turn: int, ahead: ReadAhead) -> None:
        slices, counts, due = self._slices_of(turn), self._blocks.counts, list[tuple[ByteRange, float]]()
        following = self._slices_of(turn + 1) if turn + 1 < self._turns else ()
        next_rows = {block: stop - start for block, start, stop in following}
        # Each column of a block that is left half read holds on to a piece.
        streams = sum(len(self._blocks.spans(block)) for block, _, stop in slices if stop < counts[block])
        size = min(max(ahead.room // max(16, 2 * streams), _LEAST), _MOST)
        for place, (block, _, stop) in enumerate(slices):
            if block in self._planned:
                continue
            self._planned.add(block)
            turns = counts[block] / max(1, stop, next_rows.get(block, 0))
            for span in object_ranges(self._blocks.spans(block)):
                for piece in cut(span, size):
                    whole, part = divmod(
                        turns * max(0, piece.start - span.start - FIRST_PAGE_BYTES) / (span.stop - span.start), 1
                    )
                    due.append((piece, turn + whole + (place + part) / len(slices)))
        ahead.expect(due, size)


def in_turns(blocks: Blocks, size: int = 16 << 20) -> list[list[list[int]]]:
    """Return all the blocks in their order, in turns of about `size` bytes."""
    turns, held = list[list[list[int]]](), size
    for block, (count, decoded) in enumerate(zip(blocks.counts, blocks.sizes, strict=True)):
        if held >= size:
            turns.append([])
            held = 0
        turns[-1].append([block, 0, count])
        held += decoded
    return turns
