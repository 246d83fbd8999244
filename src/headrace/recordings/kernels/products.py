"""Helpers for products with a banded matrix: across channels to whiten, and along time to decimate.

Each sum runs in ascending order, one FMA at a time, so its bits depend on neither the processor nor the tiling.
"""

from typing import Any

from headrace.jit import simd
from headrace.jit.compiler import by_type, inline
from headrace.jit.simd import fma, load, row_of, splat, store

ROWS_AT_ONCE = 6  # With two registers each, their sums fill 12 of the 16 registers that AVX2 has.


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
def load_sums(array: Any, row: int, column: int, like: Any) -> Any:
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
