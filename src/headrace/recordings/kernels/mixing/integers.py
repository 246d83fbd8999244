"""Whitens int16 samples with a matrix that is whole multiples of a quantum, but for its diagonal.

A processor multiplies twice as many int16 at a time as float32. The sums are exact, so their bits depend on nothing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit import simd
from headrace.jit.compiler import Kernel, inline
from headrace.jit.simd import fma, lanes, load, row_of, splat, store
from headrace.recordings.kernels.mixing.products import GROUP, REGISTERS, ROWS_AT_ONCE, add_products, store_sums
from headrace.recordings.kernels.mixing.rows import copy_row

LEVEL, DIAGONAL, BIAS = range(3)  # The rows of `terms`.


@inline
def _centre(source: Any, row: int, terms: Any, centred: Any, shorts: Any, slot: int, spare: Any) -> float:
    """Returns roughly the sum of the squares."""
    squares = like = simd.zeros(centred, 1)
    copy_row(source, row, centred, slot, centred)
    for column in range(0, centred.shape[1], lanes(like)):
        value = load(centred, slot, column, like) - load(terms, LEVEL, column, like)
        squares = fma(value, value, squares)
        store(centred, slot, column, value)
        store(shorts, slot, column, value)
    store(spare, 0, 0, squares)
    energy = np.float32(0)
    for lane in range(lanes(like)):
        energy += spare[0, lane]
    return float(energy)


@inline
def _sum_widely(x: Any, inputs: Any, weights: Any, span: Any, column: int, sums: Any) -> None:
    """The same sums for a row so loud that int32 might not hold them. Those of such integers are exact in float64."""
    for lane in range(sums.size):
        total = 0.0
        for at in range(span[0], span[1]):
            pair, first = row_of(weights, at)[column + lane], 2 * row_of(inputs, 0)[at]
            total += np.float64(np.int16(pair)) * x[first] + np.float64(pair >> 16) * x[first + 1]
        sums[lane] = total


@Kernel
def mix_integers(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    quantum: float,
    loudest: float,
    terms: NDArray[Any],
    bounds: NDArray[Any],
    inputs: NDArray[Any],
    weights: NDArray[Any],
    centred: NDArray[Any],
    mixed: NDArray[Any],
    shorts: NDArray[Any],
    pairs: NDArray[Any],
    energies: NDArray[Any],
) -> int:
    """With `x = source - level`, it is `quantum * (x @ weights) + diagonal * x + bias`. `target` may be `source`.

    As `mix`, but its `inputs` are pairs of channels, and each of the `weights` holds a pair. No sum overflows in a row
    whose squares add up to `loudest` or less. `shorts` is `centred` as int16, and `pairs` is that memory as int32.
    """
    mode, clipped = simd.swap_float_mode(simd.FLUSH_TO_ZERO), 0
    like, zero = simd.zeros(mixed, REGISTERS), simd.zeros(weights, REGISTERS)
    for first in range(0, target.shape[0], centred.shape[0]):
        rows = min(centred.shape[0], target.shape[0] - first)
        for row in range(rows):
            energies[row] = _centre(source, first + row, terms, centred, shorts, row, mixed)
        for column in range(0, target.shape[1], lanes(like)):
            span, part = (
                (bounds[column // GROUP], bounds[column // GROUP + 1]),
                target[:, column : column + lanes(like)],
            )
            for row in range(0, rows, ROWS_AT_ONCE):
                sums = (zero, zero, zero, zero, zero, zero)
                for at in range(span[0], span[1]):
                    vector = load(weights, at, column % GROUP, zero)
                    sums = add_products(sums, pairs, row, row_of(inputs, 0)[at], vector)
                store_sums(mixed, 0, 0, sums)
                for each in range(min(ROWS_AT_ONCE, rows - row)):
                    if energies[row + each] > loudest:
                        _sum_widely(
                            centred[row + each], inputs, weights, span, column % GROUP, mixed[each, : lanes(like)]
                        )
                    diagonal, bias = load(terms, DIAGONAL, column, like), load(terms, BIAS, column, like)
                    own = fma(load(centred, row + each, column, like), diagonal, bias)
                    store(mixed, each, 0, fma(load(mixed, each, 0, like), splat(quantum, like), own))
                    over = copy_row(mixed, each, part, first + row + each, mixed)
                    clipped += over if counted[0] <= first + row + each < counted[1] else 0
    simd.swap_float_mode(mode)
    return clipped
