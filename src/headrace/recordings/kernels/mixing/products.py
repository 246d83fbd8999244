"""Products with a banded matrix: across channels to whiten, and along time to decimate.

Each sum runs in ascending order, one FMA at a time, so its bits depend on neither the processor nor the tiling.
"""

from typing import Any

from numpy.typing import NDArray

from headrace.jit import simd
from headrace.jit.compiler import Kernel, by_type, inline
from headrace.jit.simd import fma, lanes, load, row_of, splat, store
from headrace.recordings.kernels.mixing.rows import copy_row, expect

ROWS_AT_ONCE = 6  # With two registers each, their sums fill 12 of the 16 registers that AVX2 has.
GROUP = 64  # Channels: a whole number of a kernel's vectors on every processor.
STRIP = 32  # The same, for decimating.
REGISTERS = 4 if simd.REGISTER_BYTES == 64 else 2  # AVX-512 has 32, and reaches its peak with sums in 24 of them.


@by_type
def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Integers stand for pairs of int16."""
    operation = simd.add_pairs if a.dtype.name == "int32" else fma
    return lambda a, b, c: operation(a, b, c)


@inline
def add_products(sums: Any, factors: Any, row: int, column: int, vector: Any) -> Any:
    """Adds `factors[row + i, column] * vector` to `sums[i]`."""
    return (
        _multiply_add(splat(row_of(factors, row)[column], vector), vector, sums[0]),
        _multiply_add(splat(row_of(factors, row + 1)[column], vector), vector, sums[1]),
        _multiply_add(splat(row_of(factors, row + 2)[column], vector), vector, sums[2]),
        _multiply_add(splat(row_of(factors, row + 3)[column], vector), vector, sums[3]),
        _multiply_add(splat(row_of(factors, row + 4)[column], vector), vector, sums[4]),
        _multiply_add(splat(row_of(factors, row + 5)[column], vector), vector, sums[5]),
    )


@inline
def _load_sums(array: Any, row: int, column: int, like: Any) -> Any:
    first = load(array, row, column, like), load(array, row + 1, column, like), load(array, row + 2, column, like)
    last = load(array, row + 3, column, like), load(array, row + 4, column, like), load(array, row + 5, column, like)
    return first + last


@inline
def store_sums(array: Any, row: int, column: int, sums: Any) -> None:
    store(array, row, column, sums[0])
    store(array, row + 1, column, sums[1])
    store(array, row + 2, column, sums[2])
    store(array, row + 3, column, sums[3])
    store(array, row + 4, column, sums[4])
    store(array, row + 5, column, sums[5])


@Kernel
def mix(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    mean: NDArray[Any],
    bounds: NDArray[Any],
    inputs: NDArray[Any],
    weights: NDArray[Any],
    centred: NDArray[Any],
    mixed: NDArray[Any],
) -> int:
    """`(source - mean) @ matrix`. `target` may be `source`.

    Each group of output channels has, between its `bounds`, the `inputs` that it draws on and their `weights`.
    `centred` is scratch of whole groups, and of a multiple of `ROWS_AT_ONCE` rows. `mixed` holds one set of sums.
    """
    mode, like, clipped = simd.swap_float_mode(simd.FLUSH_TO_ZERO), simd.zeros(mixed, REGISTERS), 0
    for first in range(0, target.shape[0], centred.shape[0]):
        rows = min(centred.shape[0], target.shape[0] - first)
        for row in range(rows):
            copy_row(source, first + row, centred, row, mixed)
            for column in range(0, centred.shape[1], lanes(like)):
                store(centred, row, column, load(centred, row, column, like) - load(mean, 0, column, like))
        for column in range(0, target.shape[1], lanes(like)):
            start, stop = bounds[column // GROUP], bounds[column // GROUP + 1]
            part = target[:, column : column + lanes(like)]
            for row in range(0, rows, ROWS_AT_ONCE):
                for each in range(first + row, first + row + ROWS_AT_ONCE):
                    for ahead in range(column, column + lanes(like), 32):
                        expect(source, each + rows, target, each + ROWS_AT_ONCE, ahead)
                sums = (like, like, like, like, like, like)
                for at in range(start, stop):
                    vector = load(weights, at, column % GROUP, like)
                    sums = add_products(sums, centred, row, row_of(inputs, 0)[at], vector)
                store_sums(mixed, 0, 0, sums)
                for each in range(min(ROWS_AT_ONCE, rows - row)):
                    over = copy_row(mixed, each, part, first + row + each, mixed)
                    clipped += over if counted[0] <= first + row + each < counted[1] else 0
    simd.swap_float_mode(mode)
    return clipped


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
                sums, lag = _load_sums(totals, index * ROWS_AT_ONCE, column, like), time - index * step
                for row in range(max(-lag, 0), min(reach - lag, rows)):
                    sums = add_products(sums, taps, 0, lag + row, load(strip, row, 0, like))
                store_sums(totals, index * ROWS_AT_ONCE, column, sums)
    simd.swap_float_mode(mode)
