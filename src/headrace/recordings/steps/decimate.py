"""`decimate`: lowers the rate. Its input passes through piece by piece, so memory does not grow with the factor."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.engine.options import one_of, whole_number
from headrace.errors import UsageError
from headrace.jit import simd
from headrace.jit.compiler import Kernel
from headrace.jit.simd import lanes, load, store
from headrace.recordings.fusion import OperationBuilder
from headrace.recordings.kernels.products import ROWS_AT_ONCE, add_products, load_sums, store_sums
from headrace.recordings.marks import changes_in, digital_sync
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.source import Rows
from headrace.recordings.steps.base import Block, SignalStep, call_text, warn_of_digital_channels
from headrace.recordings.windows import Span
from headrace.recordings.workspace import Workspace, room

_LARGEST_FACTOR = 10_000
STRIP = 32  # Channels: a whole number of the kernel's vectors on every processor.
_STRIP_SHAPE = (512, STRIP)


class Decimate(SignalStep):
    """Keeps every `factor`-th sample, after the low-pass of `scipy.signal.resample_poly` or after none."""

    name = "decimate"

    def __init__(self, metadata: Metadata, factor: int, antialias: bool = True) -> None:
        factor = whole_number(factor, "factor", least=1)
        if factor > _LARGEST_FACTOR:
            raise UsageError(f"factor is {factor:,}, and the largest is {_LARGEST_FACTOR:,}. Decimate in two steps.")
        margin = 10 * factor if one_of(antialias, "antialias", (True, False)) and factor > 1 else 0
        if margin and margin >= metadata.samples:
            raise UsageError(
                f"decimate({factor}) needs more than {margin:,} samples for its filter, and this recording has "
                f"{metadata.samples:,}. The factor is not a rate: from 30 kHz, decimate(12) gives 2.5 kHz."
            )
        if margin:
            warn_of_digital_channels(metadata)
        super().__init__(metadata.decimated(factor))
        self.factor, self.margin = factor, margin
        self.text = call_text("decimate", str(factor), antialias=(bool(antialias), True))

    def apply(self, block: Block, start: int) -> ArrayLike:
        taps, padded = _antialias_taps(self.factor, self.margin), np.pad(block, [(self.margin,) * 2, (0, 0)], "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps.size, axis=0)
        return np.asarray(windows[-start % self.factor :: self.factor] @ taps)

    def lower(self, builder: OperationBuilder) -> None:
        raise AssertionError("A chain is cut in two at a change of rate, and a Decimation joins the halves.")


class DecimationInput(NamedTuple):
    """The samples that a decimation takes, and the grid on which their pieces are to be fetched."""

    metadata: Metadata
    is_full_rate: bool
    piece_rows: int
    grid_offset: int


class Decimation:
    """Computes a `Decimate`, as unrounded float32. Spans are in the time of its output."""

    def __init__(self, step: Decimate, given: DecimationInput) -> None:
        self._input, self.factor, self._metadata, self._half = given, step.factor, step.metadata, step.margin
        self._width = -(-self._metadata.channels // STRIP) * STRIP
        self._taps = _staggered(_antialias_taps(self.factor, self._half), self.factor) if self._half else None
        self._words = digital_sync(step.metadata)
        self._kernel: Callable[..., None]

    def window(self, span: Span) -> Span:
        start, stop = span[0] * self.factor - self._half, span[1] * self.factor + self._half
        stop += bool(self._words and not self._half)  # A pulse may end at the next sample that is kept.
        return max(start, 0), min(stop, self._input.metadata.samples)

    def room(self, rows: int) -> int:
        """Return the workspace that it takes for that many rows, besides that of one piece."""
        ours = room((rows + 2 * ROWS_AT_ONCE, self._width), FLOAT32) + room(_STRIP_SHAPE, FLOAT32)
        return ours + room((rows, len(self._metadata.sync_ids)), self._metadata.sync_dtype)

    def prepare(self) -> None:
        if self._taps is not None:
            piece, floats = np.empty((1, 1), self._input.metadata.dtype), np.empty((1, 1), FLOAT32)
            self._kernel = add_decimated.prepare(piece, 0, 0, floats, floats, floats)

    def read(self, span: Span, fetch: Callable[[Span], Rows], space: Workspace) -> Rows:
        """Return a span of the output. `fetch` gives the rows of the input in a span."""
        start, stop = span
        base = start // ROWS_AT_ONCE * ROWS_AT_ONCE
        totals = space.cut((-(-(stop - base) // ROWS_AT_ONCE) * ROWS_AT_ONCE, self._width), FLOAT32)
        totals.fill(0)
        sync = space.cut((stop - start, len(self._metadata.sync_ids)), self._metadata.sync_dtype)
        result, strip = (
            Rows(totals[start - base : stop - base, : self._metadata.channels], sync),
            space.cut(_STRIP_SHAPE, FLOAT32),
        )
        changes: dict[int, list[NDArray[np.int64]]] = {word: [] for word in self._words}
        for first, last in self._pieces(self.window(span)):
            with space.briefly():
                piece = fetch((first, last))
                if self._input.is_full_rate:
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

    def _pieces(self, window: Span) -> Iterator[Span]:
        offset, size = self._input.grid_offset, self._input.piece_rows
        for start in range((window[0] + offset) // size * size - offset, window[1], size):
            yield max(start, window[0]), min(start + size, window[1])

    def _keep_every_nth(self, piece: NDArray[Any], first: int, kept: NDArray[Any], start: int) -> None:
        earliest = max(-(-first // self.factor), start)
        chosen = piece[earliest * self.factor - first :: self.factor][: max(start + len(kept) - earliest, 0)]
        kept[earliest - start : earliest - start + len(chosen)] = chosen

    def _with_reflections(self, piece: NDArray[Any], first: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the piece, and its mirror image beyond the recording's ends, each after its first row's time."""
        yield first, piece
        end = self._input.metadata.samples - 1
        for mirror, start, stop in ((0, 1, self._half + 1), (end, end - self._half, end)):
            start, stop = max(start, first), min(stop, first + len(piece))
            if start < stop:
                yield 2 * mirror - (stop - 1), piece[start - first : stop - first][::-1]


def _antialias_taps(factor: int, half: int) -> NDArray[np.float64]:
    """Return the taps of `scipy.signal.resample_poly`."""
    taps = np.sinc(np.arange(-half, half + 1) / factor) * np.kaiser(2 * half + 1, 5.0)
    return np.asarray(taps / taps.sum())


def _staggered(taps: NDArray[np.float64], factor: int) -> NDArray[np.float32]:
    last = ROWS_AT_ONCE - 1
    return np.array([np.pad(taps, (row * factor, (last - row) * factor)) for row in range(ROWS_AT_ONCE)], FLOAT32)


@Kernel
def add_decimated(
    source: NDArray[Any], origin: int, factor: int, taps: NDArray[Any], totals: NDArray[Any], strip: NDArray[Any]
) -> None:
    """Adds `taps[i, k] * source[t]` to `totals[j + i]`, where `k = origin + t - j * factor`, for every sixth `j`.

    So a signal can pass through in pieces. `strip` is scratch of `STRIP` channels, and `totals` has a multiple of that.
    """
    mode, like, single = simd.swap_float_mode(simd.FLUSH_TO_ZERO), simd.zeros(strip, 2), simd.zeros(strip, 0)
    (samples, channels), step, reach = source.shape, ROWS_AT_ONCE * factor, taps.shape[1]
    for first in range(0, samples, strip.shape[0]):
        rows, time = min(strip.shape[0], samples - first), origin + first
        sets = max((time - reach) // step + 1, 0), min((time + rows - 1) // step + 1, totals.shape[0] // ROWS_AT_ONCE)
        for column in range(0, channels, lanes(like)):
            for row in range(rows):
                simd.prefetch(source, first + row, column + 2 * lanes(like))
                if column + lanes(like) <= channels:
                    store(strip, row, 0, load(source, first + row, column, like))
                else:
                    store(strip, row, 0, like)
                    for lane in range(channels - column):
                        store(strip, row, lane, load(source, first + row, column + lane, single))
            for index in range(sets[0], sets[1]):
                sums, lag = load_sums(totals, index * ROWS_AT_ONCE, column, like), time - index * step
                for row in range(max(-lag, 0), min(reach - lag, rows)):
                    sums = add_products(sums, taps, 0, lag + row, load(strip, row, 0, like))
                store_sums(totals, index * ROWS_AT_ONCE, column, sums)
    simd.swap_float_mode(mode)
