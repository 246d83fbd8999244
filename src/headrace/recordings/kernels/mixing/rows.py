"""Kernels that copy a block and change a little of it: a few channels, or a few times."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit import simd
from headrace.jit.compiler import Kernel, inline
from headrace.jit.simd import fma, lanes, load, no_counts, splat, store


@inline
def _copy_span(source: Any, row: int, target: Any, to_row: int, span: Any, line: Any, like: Any) -> int:
    clipped, scale, shift = no_counts(like), splat(line[0], like), splat(line[1], like)
    for column in range(span[0], span[1], lanes(like)):
        clipped += store(target, to_row, column, fma(load(source, row, column, like), scale, shift))
    return simd.total(clipped)  # type: ignore[no-any-return]


@inline
def copy_row(source: Any, row: int, target: Any, to_row: int, floats: Any, line: Any = (1.0, 0.0)) -> int:
    """As many channels as both have, times `line[0]` plus `line[1]`, in the type of `floats`. Counts the clipped."""
    wide, single, channels = simd.zeros(floats, 1), simd.zeros(floats, 0), min(source.shape[1], target.shape[1])
    whole = channels - channels % lanes(wide)
    clipped = _copy_span(source, row, target, to_row, (0, whole), line, wide)
    return clipped + _copy_span(source, row, target, to_row, (whole, channels), line, single)


@inline
def expect(source: Any, row: int, target: Any, to_row: int, column: int) -> None:
    """Asks for 32 channels of a row that will be read and of one that will be written, while there is other work."""
    for offset in (0, 16):
        simd.prefetch(source, row, column + offset)
        simd.prefetch(target, to_row, column + offset)


@inline
def _rescale_span(source: Any, target: Any, row: int, span: Any, terms: Any, like: Any) -> int:
    clipped = no_counts(like)
    for column in range(span[0], span[1], lanes(like)):
        value = fma(load(source, row, column, like), load(terms, 0, column, like), load(terms, 1, column, like))
        clipped += store(target, row, column, value)
    return simd.total(clipped)  # type: ignore[no-any-return]


@Kernel
def rescale(source: NDArray[Any], target: NDArray[Any], counted: tuple[int, int], terms: NDArray[Any]) -> int:
    """Multiply each channel by its number in the first row of `terms`, and add that in the second."""
    wide, single, channels = simd.zeros(terms, 1), simd.zeros(terms, 0), target.shape[1]
    whole, clipped = channels - channels % lanes(wide), 0
    for row in range(target.shape[0]):
        over = _rescale_span(source, target, row, (0, whole), terms, wide)
        over += _rescale_span(source, target, row, (whole, channels), terms, single)
        clipped += over if counted[0] <= row < counted[1] else 0
    return clipped


@Kernel
def interpolate(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    in_place: bool,
    bad: NDArray[Any],
    bounds: NDArray[Any],
    neighbours: NDArray[Any],
    weights: NDArray[Any],
) -> int:
    """Replaces each `bad` channel by a weighted sum of its `neighbours`, which lie between its `bounds`."""
    zero, clipped = simd.zeros(weights, 0), 0
    for row in range(target.shape[0]):
        over = 0 if in_place else copy_row(source, row, target, row, weights)
        for index in range(bad.size):
            value = zero
            for at in range(bounds[index], bounds[index + 1]):
                value = fma(splat(weights[at], zero), load(source, row, neighbours[at], zero), value)
            over += simd.total(store(target, row, bad[index], value))
        clipped += over if counted[0] <= row < counted[1] else 0
    return clipped


@inline
def _is_saturated(raw: Any, row: int, watched: Any, limits: Any) -> bool:
    middle, level, jump, most = limits
    now, then = simd.row_of(raw, row), simd.row_of(raw, min(row + 1, raw.shape[0] - 1))
    counts, high, fast = simd.row_of(watched, 0), np.int32(0), np.int32(0)
    for channel in range(raw.shape[1]):
        value = np.float32(now[channel])
        high = np.int32(high + (counts[channel] & (abs(value - middle) > level)))
        fast = np.int32(fast + (counts[channel] & (abs(np.float32(then[channel]) - value) >= jump)))
    return bool(max(high, fast) > most)


@Kernel
def mute(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    in_place: bool,
    raw: NDArray[Any],
    lead: int,
    watched: NDArray[Any],
    limits: tuple[Any, ...],
    taper: NDArray[Any],
    silence: float,
    flags: NDArray[Any],
) -> int:
    """Fades to `silence` round the times at which `raw` is saturated. It and `source` start `lead` rows early.

    `limits` are the middle of the raw range, a level about it, a jump between samples, and how many of the `watched`
    channels may pass either.
    """
    for row in range(raw.shape[0]):
        flags[row] = _is_saturated(raw, row, watched, limits)
    clipped = 0
    for row in range(target.shape[0]):
        kept, first = 1.0, row + lead - taper.size // 2
        for at in range(max(first, 0), min(first + taper.size, raw.shape[0])):
            kept = max(kept - taper[at - first], 0.0) if flags[at] else kept
        if kept < 1 or not in_place:
            over = copy_row(source, lead + row, target, row, taper, (kept, (1 - kept) * silence))
            clipped += over if counted[0] <= row < counted[1] else 0
    return clipped
