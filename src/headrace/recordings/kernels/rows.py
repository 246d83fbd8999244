"""Helpers that copy, prefetch and transpose rows of a block, and the kernel that rescales channels."""

from typing import Any

from numpy.typing import NDArray

from headrace.jit import simd
from headrace.jit.compiler import Kernel, inline
from headrace.jit.simd import fma, lanes, load, no_counts, splat, store

TIMES = 2 * simd.REGISTER_BYTES // 4  # How many rows are turned on their side at once, to make a channel one vector.


@inline
def _copy_span(source: Any, row: int, target: Any, to_row: int, span: Any, line: Any, like: Any) -> int:
    clipped, scale, shift = no_counts(like), splat(line[0], like), splat(line[1], like)
    for column in range(span[0], span[1], lanes(like)):
        clipped += store(target, to_row, column, fma(load(source, row, column, like), scale, shift))
    return simd.total(clipped)  # type: ignore[no-any-return]


@inline
def copy_row(source: Any, row: int, target: Any, to_row: int, floats: Any, line: Any = (1.0, 0.0)) -> int:
    """Copy the channels that both have, times `line[0]` plus `line[1]`, and return how many were clipped."""
    wide, single, channels = simd.zeros(floats, 1), simd.zeros(floats, 0), min(source.shape[1], target.shape[1])
    whole = channels - channels % lanes(wide)
    clipped = _copy_span(source, row, target, to_row, (0, whole), line, wide)
    return clipped + _copy_span(source, row, target, to_row, (whole, channels), line, single)


@inline
def expect(source: Any, row: int, target: Any, to_row: int, column: int) -> None:
    """Prefetch 32 channels of a row that will be read, and of one that will be written."""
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


@inline
def turn(source: Any, target: Any) -> None:
    """Transpose `source` into `target`. Both are a whole number of vectors in each direction."""
    like = simd.zeros(target, 1)
    for row in range(0, source.shape[0], lanes(like)):
        for column in range(0, source.shape[1], lanes(like)):
            simd.transpose(source, row, column, target, column, row, like)
