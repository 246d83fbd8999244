"""Subtracts from each sample the exact median, or the mean, of its group of channels at that time.

Groups are given as `members`, the channels sorted by group, and `bounds`, where each group starts and ends in it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import simd
from headrace.jit import Kernel, by_type, inline
from headrace.simd import count_above, lanes, load, maximum, minimum, no_counts, prefetch, splat, store, where_above

ROWS_AT_ONCE = 8  # One row's search waits on its last count; several rows' searches keep the processor busy.
_INFINITY = 0x7F800000  # As a key. Only NaN lies beyond it.


@by_type
def _key(value: Any) -> Any:
    """A signed integer of the same size that sorts as `value` does."""

    def of_float(value: Any) -> Any:
        bits = np.float32(value).view(np.int32)
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    return {"int16": lambda value: value, "uint16": lambda value: value ^ 0x8000, "float32": of_float}[value.name]


@by_type
def _middle(keys: Any, source: Any) -> Any:
    """The mean of the values of the two middle keys, or NaN if the smallest or the largest key is one."""

    def of_floats(keys: Any, source: Any) -> Any:
        least, lower, upper, most = keys
        a = np.int32(lower ^ ((lower >> 31) & 0x7FFFFFFF)).view(np.float32)
        b = np.int32(upper ^ ((upper >> 31) & 0x7FFFFFFF)).view(np.float32)
        return np.nan if least < ~_INFINITY or most > _INFINITY else (np.float64(a) + np.float64(b)) / 2

    offset = 0x8000 if source.dtype.name == "uint16" else 0
    return of_floats if source.dtype.name == "float32" else lambda keys, source: (keys[1] + keys[2]) / 2 + offset


@inline
def _copy_keys(source: Any, row: int, members: Any, keys: Any, slot: int) -> None:
    values, into = simd.row_of(source, row), simd.row_of(keys, slot)
    first = np.uint64(members[0])
    if members[-1] - members[0] == members.size - 1:
        for i in range(members.size):
            into[i] = _key(values[first + np.uint64(i)])
    else:
        for i in range(members.size):
            into[i] = _key(values[np.uint64(members[i])])


@inline
def _medians(source: Any, first: int, rows: int, members: Any, keys: Any, search: Any, centres: Any) -> None:
    """Bisects between each row's extremes, counting the keys above the probe."""
    like = simd.zeros(keys, 1)
    size, width = members.size, lanes(like)
    padded = (size + width - 1) // width * width
    lower, least, most = search[0], search[1], search[2]
    spread = 0
    for row in range(rows):
        _copy_keys(source, first + row, members, keys, row)
        # Padding repeats a key while the extremes are found, and then the least, which no probe lies below.
        store(keys, row, size, splat(keys[row, 0], like))
        low = high = load(keys, row, 0, like)
        for column in range(width, padded, width):
            low, high = minimum(low, load(keys, row, column, like)), maximum(high, load(keys, row, column, like))
        lower[row] = least[row] = simd.smallest(low)
        most[row] = simd.largest(high)
        store(keys, row, size, splat(least[row], like))
        spread = max(spread, most[row] - least[row])

    allowed_above = size // 2  # The lower middle key is the least that has no more than this many above it.
    step = 1
    while step * 2 <= spread:
        step *= 2
    while step:
        for row in range(rows):
            probe, above = splat(min(lower[row] + step - 1, most[row]), like), 0
            for column in range(0, padded, width):
                above += count_above(load(keys, row, column, like), probe)
            lower[row] += step * (above > allowed_above)
        step >>= 1

    for row in range(rows):
        found, ceiling, above = splat(lower[row], like), splat(most[row], like), 0
        following = ceiling
        for column in range(0, padded, width):
            vector = load(keys, row, column, like)
            above += count_above(vector, found)
            following = minimum(following, where_above(vector, found, vector, ceiling))
        upper = simd.smallest(following) if 2 * above == size else lower[row]
        centres[row] = _middle((least[row], lower[row], upper, most[row]), source)


@inline
def _means(source: Any, first: int, rows: int, members: Any, centres: Any) -> None:
    for row in range(rows):
        values = simd.row_of(source, first + row)
        total = _zero_sum(source)
        start = np.uint64(members[0])
        if members[-1] - members[0] == members.size - 1:
            for i in range(members.size):
                total += values[start + np.uint64(i)]
        else:
            for i in range(members.size):
                total += values[np.uint64(members[i])]
        centres[row] = total / members.size


@by_type
def _zero_sum(source: Any) -> Any:
    """Integers are summed exactly, and floats in float64, in channel order."""
    zero = 0.0 if source.dtype.name == "float32" else 0
    return lambda source: zero


@inline
def _subtract(source: Any, target: Any, row: int, start: int, stop: int, centre: Any, shared: bool, like: Any) -> int:
    clipped, common = no_counts(like), splat(centre[0, 0], like)
    for column in range(start, stop, lanes(like)):
        prefetch(source, row + 2 * ROWS_AT_ONCE, column)
        value = load(source, row, column, like) - (common if shared else load(centre, 0, column, like))
        clipped += store(target, row, column, value)
    return simd.total(clipped)  # type: ignore[no-any-return]


@Kernel
def subtract_reference(
    source: NDArray[Any],
    target: NDArray[Any],
    median: bool,
    members: NDArray[Any],
    bounds: NDArray[Any],
    counted: tuple[int, int],
    keys: NDArray[Any],
    search: NDArray[Any],
    centres: NDArray[Any],
    centre: NDArray[Any],
) -> int:
    """Returns how many samples in the rows `counted` were clipped. `target` may be `source`.

    The rest is scratch. `keys` has a row for each of `ROWS_AT_ONCE`, with room for a group and one more vector.
    `centres` has a row for each group. `centre` has one row of all channels, in the type to subtract in.
    """
    samples, channels = target.shape
    wide, single = simd.zeros(centre, 2), simd.zeros(centre, 0)
    whole, groups, clipped = channels - channels % lanes(wide), bounds.size - 1, 0
    for first in range(0, samples, ROWS_AT_ONCE):
        rows = min(ROWS_AT_ONCE, samples - first)
        for group in range(groups):
            chosen = members[bounds[group] : bounds[group + 1]]
            if median:
                _medians(source, first, rows, chosen, keys, search, centres[group])
            else:
                _means(source, first, rows, chosen, centres[group])
        for row in range(first, first + rows):
            centre[0, 0] = centres[0, row - first]
            for group in range(groups if groups > 1 else 0):
                for i in range(bounds[group], bounds[group + 1]):
                    centre[0, np.uint64(members[np.uint64(i)])] = centres[group, row - first]
            over = _subtract(source, target, row, 0, whole, centre, groups == 1, wide)
            over += _subtract(source, target, row, whole, channels, centre, groups == 1, single)
            if counted[0] <= row < counted[1]:
                clipped += over
    return clipped
