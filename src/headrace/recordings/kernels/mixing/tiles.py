"""Kernels that work along the probe. They turn a few rows on their side, so that a channel is one vector of times.

`rows` and `tile` are scratch: `TIMES` rows by the channels, rounded up to a multiple of `TIMES`, and the reverse.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit import simd
from headrace.jit.compiler import Kernel, inline
from headrace.jit.simd import fma, lanes, load, maximum, minimum, splat, store
from headrace.recordings.kernels.mixing.rows import copy_row, expect
from headrace.recordings.kernels.strips import Cascade, run_pass

TIMES = 2 * simd.REGISTER_BYTES // 4
GUARD = 32  # Rows of scratch beyond either end of a line of channels, for the filter's own padding.
_FLOOR = 0.00375  # Of a shank's mean amplitude. That is IBL's 0.003 of the standard deviation, for Gaussian noise.


@inline
def _turn(source: Any, target: Any) -> None:
    like = simd.zeros(target, 1)
    for row in range(0, source.shape[0], lanes(like)):
        for column in range(0, source.shape[1], lanes(like)):
            simd.transpose(source, row, column, target, column, row, like)


@Kernel
def subtract_neighbours(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    median: bool,
    bounds: NDArray[Any],
    neighbours: NDArray[Any],
    networks: NDArray[Any],
    pairs: NDArray[Any],
    rows: NDArray[Any],
    tile: NDArray[Any],
    result: NDArray[Any],
    ranked: NDArray[Any],
) -> int:
    """Subtracts from each channel the median or the mean of its `neighbours`, which lie between its `bounds`.

    Putting the `pairs` from `networks[n]` to `networks[n + 1]` in order brings the middle of n values into place.
    """
    like, clipped = simd.zeros(tile, 2), 0
    for first in range(0, target.shape[0], TIMES):
        times = min(TIMES, target.shape[0] - first)
        for row in range(times):
            copy_row(source, first + row, rows, row, rows)
        _turn(rows, tile)
        for channel in range(target.shape[1]):
            expect(source, first + TIMES + channel % TIMES, target, first + channel % TIMES, channel - channel % TIMES)
            start, size, centre = bounds[channel], bounds[channel + 1] - bounds[channel], like
            for index in range(size):
                value = load(tile, neighbours[start + index], 0, like)
                centre += value
                store(ranked, index, 0, value)
            if median and size:
                for at in range(networks[size], networks[size + 1]):
                    low, high = simd.row_of(pairs, 0)[at], simd.row_of(pairs, 1)[at]
                    a, b = load(ranked, low, 0, like), load(ranked, high, 0, like)
                    store(ranked, low, 0, minimum(a, b))
                    store(ranked, high, 0, maximum(a, b))
                centre = (load(ranked, (size - 1) // 2, 0, like) + load(ranked, size // 2, 0, like)) * splat(0.5, like)
            elif size:
                centre = centre / splat(size, like)
            store(result, channel, 0, load(tile, channel, 0, like) - centre)
        _turn(result, rows)
        for row in range(times):
            over = copy_row(rows, row, target, first + row, rows)
            clipped += over if counted[0] <= first + row < counted[1] else 0
    return clipped


@inline
def _smooth_amplitudes(source: Any, phase: int, step: int, window: Any, bins: Any, gains: Any, rows: Any) -> None:
    """`gains[n]` is the mean amplitude under the window that starts at bin n. Row t lies at `(phase + t) / step`.

    Each sample is shared between the two nearest bins, which amounts to a window of straight segments.
    """
    like, width = simd.zeros(bins, 2), bins.shape[1]
    for row in range(source.shape[0]):
        copy_row(source, row, rows, 0, rows)
        index, share = (phase + row) // step, (phase + row) % step / step
        for column in range(0, width, lanes(like)):
            expect(source, row + 4, source, row + 4, column)
            size = simd.absolute(load(rows, 0, column, like))
            store(bins, index, column, fma(size, splat(1 - share, like), load(bins, index, column, like)))
            store(bins, index + 1, column, fma(size, splat(share, like), load(bins, index + 1, column, like)))
    for column in range(0, width, lanes(like)):
        for index in range(gains.shape[0]):
            total = splat(1e-30, like)  # So that silence divides.
            for at in range(window.size):
                total = fma(splat(window[at], like), load(bins, index + at, column, like), total)
            store(gains, index, column, total)


@inline
def _raise_flat_channels(gains: Any, order: Any, start: int, stop: int) -> None:
    for index in range(gains.shape[0]):
        values, total = simd.row_of(gains, index), 0.0
        for at in range(start, stop):
            total += values[order[at]]
        floor = np.float32(_FLOOR * total / (stop - start))
        for at in range(start, stop):
            values[order[at]] = max(values[order[at]], floor)


@inline
def _apply_gain(rows: Any, row: int, gains: Any, time: int, step: int, dividing: bool) -> None:
    like, index = simd.zeros(rows, 2), time // step
    late, early = splat(time % step / step, like), splat(1 - time % step / step, like)
    for column in range(0, rows.shape[1], lanes(like)):
        gain = fma(load(gains, index, column, like), early, load(gains, index + 1, column, like) * late)
        value = load(rows, row, column, like)
        store(rows, row, column, value / gain if dividing else value * gain)


@Kernel
def destripe(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    lead: int,
    phase: int,
    step: int,
    window: NDArray[Any],
    highpass: Cascade,
    order: NDArray[Any],
    shanks: NDArray[Any],
    bins: NDArray[Any],
    gains: NDArray[Any],
    rows: NDArray[Any],
    tile: NDArray[Any],
    line: NDArray[Any],
) -> int:
    """Divides each channel by its running amplitude, filters along each shank, and multiplies back.

    `target` starts `lead` rows into `source`, and may be that part of it. `bins` must be zero. Each row of `shanks`
    gives four places in `order`: where its mirrored channels start, where its own start and stop, and where all stop.
    """
    mode, like, clipped = simd.swap_float_mode(simd.FLUSH_TO_ZERO), simd.zeros(tile, 2), 0
    _smooth_amplitudes(source, phase, step, window, bins, gains, rows)
    for shank in range(shanks.shape[0]):
        _raise_flat_channels(gains, order, shanks[shank, 1], shanks[shank, 2])
    origin, strip = phase + lead - window.size // 2 * step, (line, np.int64(-GUARD), np.int64(0))
    for first in range(0, target.shape[0], TIMES):
        times = min(TIMES, target.shape[0] - first)
        for row in range(times):
            copy_row(source, lead + first + row, rows, row, rows)
            _apply_gain(rows, row, gains, origin + first + row, step, True)
            for column in range(0, target.shape[1], 32):
                expect(source, lead + first + row + 4, target, first + row, column)
        _turn(rows, tile)
        for shank in range(shanks.shape[0]):
            base = shanks[shank, 0]
            start, stop, size = shanks[shank, 1] - base, shanks[shank, 2] - base, shanks[shank, 3] - base
            for at in range(size):
                store(line, GUARD + at, 0, load(tile, order[base + at], 0, like))
            run_pass(highpass, strip, strip, strip, (0, size, start, stop), (size, (0, 0), 0, line, like))
            for at in range(start, stop):
                store(tile, order[base + at], 0, load(line, GUARD + at, 0, like))
        _turn(tile, rows)
        for row in range(times):
            _apply_gain(rows, row, gains, origin + first + row, step, False)
            over = copy_row(rows, row, target, first + row, rows)
            clipped += over if counted[0] <= first + row < counted[1] else 0
    simd.swap_float_mode(mode)
    return clipped
