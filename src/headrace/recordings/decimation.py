"""Lowers a chain's rate. Its input passes through piece by piece, so memory does not grow with the factor."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.kernels.mixing.products import ROWS_AT_ONCE, STRIP, add_decimated
from headrace.recordings.marks import changes_in, digital_sync
from headrace.recordings.metadata import FLOAT32
from headrace.recordings.operations import Span
from headrace.recordings.source import Rows
from headrace.recordings.steps import Decimating
from headrace.recordings.workspace import Workspace, room

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_PIECE_ROWS = 4096
_STRIP = (512, STRIP)


class Decimation:
    """Gives unrounded float32. Spans are in the time of its output."""

    def __init__(self, before: "Chain", step: Decimating) -> None:
        self.before, self.factor, self._metadata, self._half = before, step.factor, step.after, step.reach
        self._width = -(-self._metadata.channels // STRIP) * STRIP
        self._taps = _staggered(_antialias_taps(self.factor, self._half), self.factor) if self._half else None
        self._words = digital_sync(step.after)
        self._kernel: Callable[..., Any]

    def window(self, span: Span) -> Span:
        start, stop = span[0] * self.factor - self._half, span[1] * self.factor + self._half
        stop += bool(self._words and not self._half)  # A pulse may end at the next sample that is kept.
        return max(start, 0), min(stop, self.before.metadata.samples)

    def room(self, rows: int, *, loaded: bool) -> int:
        piece = self._piece_rows
        ours = room((rows + 2 * ROWS_AT_ONCE, self._width), FLOAT32) + room(_STRIP, FLOAT32)
        sync = room((rows, len(self._metadata.sync_ids)), self._metadata.sync_dtype)
        return ours + sync + self.before.room(piece, aligned=piece <= self.before.block_rows, loaded=loaded)

    def prepare(self) -> None:
        self.before.prepare()
        if self._taps is not None:
            piece, floats = np.empty((1, 1), self.before.metadata.dtype), np.empty((1, 1), FLOAT32)
            self._kernel = add_decimated.prepare(piece, 0, 0, floats, floats, floats)

    def read(self, span: Span, fetch: Callable[[Span], Rows], space: Workspace) -> Rows:
        """`fetch` gives the rows of `before` in a span."""
        start, stop = span
        base = start // ROWS_AT_ONCE * ROWS_AT_ONCE
        totals = space.cut((-(-(stop - base) // ROWS_AT_ONCE) * ROWS_AT_ONCE, self._width), FLOAT32)
        totals.fill(0)
        sync = space.cut((stop - start, len(self._metadata.sync_ids)), self._metadata.sync_dtype)
        result, strip = (
            Rows(totals[start - base : stop - base, : self._metadata.channels], sync),
            space.cut(_STRIP, FLOAT32),
        )
        changes: dict[int, list[NDArray[np.int64]]] = {word: [] for word in self._words}
        for first, last in self._pieces(self.window(span)):
            with space.briefly():
                piece = fetch((first, last))
                if self.before.factor == 1:
                    space.mark_changes(piece.sync, self._words, first)
                for word, tables in changes.items():
                    tables.append(changes_in([piece.sync[:, word]], first))
                self._keep_every_nth(piece.sync, first, result.sync, start)
                if self._taps is None:
                    self._keep_every_nth(piece.samples, first, result.samples, start)
                    continue
                for time, rows in self._with_reflections(piece.samples, first):
                    self._kernel(rows, time + self._half - base * self.factor, self.factor, self._taps, totals, strip)
        for word, tables in changes.items():
            self._keep_pulses(np.concatenate(tables), result.sync[:, word], start)
        return result

    def _keep_pulses(self, changes: NDArray[np.int64], kept: NDArray[Any], start: int) -> None:
        """Move each pulse that lies alone between two kept samples onto the earlier of them."""
        times, words = changes[np.diff(changes[:, 1], prepend=-1) != 0].T
        rows, firsts, counts = np.unique((times[1:] - 1) // self.factor - start, return_index=True, return_counts=True)
        chosen = (counts == 2) & (rows >= 0) & (rows < len(kept))
        rows, firsts = rows[chosen], firsts[chosen]
        returns = words[firsts] == words[firsts + 2]
        kept[rows[returns]] = words[firsts[returns] + 1].astype(np.uint16).astype(kept.dtype)

    @property
    def _piece_rows(self) -> int:
        block = self.before.block_rows if self.before.has_grid else _PIECE_ROWS
        # A source that computes its samples would spend short reads on its margins.
        return block * max(1, round(max(source.least_task_rows for source in self.before.walk()) / block))

    def _pieces(self, window: Span) -> Iterator[Span]:
        offset, size = self.before.grid_offset, self._piece_rows
        for start in range((window[0] + offset) // size * size - offset, window[1], size):
            yield max(start, window[0]), min(start + size, window[1])

    def _keep_every_nth(self, piece: NDArray[Any], first: int, kept: NDArray[Any], start: int) -> None:
        earliest = max(-(-first // self.factor), start)
        chosen = piece[earliest * self.factor - first :: self.factor][: max(start + len(kept) - earliest, 0)]
        kept[earliest - start : earliest - start + len(chosen)] = chosen

    def _with_reflections(self, piece: NDArray[Any], first: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each with the time of its first row. Beyond the recording's ends lies its mirror image."""
        yield first, piece
        end = self.before.metadata.samples - 1
        for mirror, start, stop in ((0, 1, self._half + 1), (end, end - self._half, end)):
            start, stop = max(start, first), min(stop, first + len(piece))
            if start < stop:
                yield 2 * mirror - (stop - 1), piece[start - first : stop - first][::-1]


def _antialias_taps(factor: int, half: int) -> NDArray[np.float64]:
    """Those of `scipy.signal.resample_poly`."""
    taps = np.sinc(np.arange(-half, half + 1) / factor) * np.kaiser(2 * half + 1, 5.0)
    return np.asarray(taps / taps.sum())


def _staggered(taps: NDArray[np.float64], factor: int) -> NDArray[np.float32]:
    last = ROWS_AT_ONCE - 1
    return np.array([np.pad(taps, (row * factor, (last - row) * factor)) for row in range(ROWS_AT_ONCE)], FLOAT32)
