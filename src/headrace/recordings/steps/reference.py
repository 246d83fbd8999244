"""`reference`: subtracts from each sample the exact median, or the mean, of its group of channels at that time.

The kernel is given the groups as `runs`, each a first channel and a count, and `bounds`, where each group's runs start
and end.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.engine.options import one_of
from headrace.errors import UsageError
from headrace.jit import simd
from headrace.jit.compiler import Kernel, by_type, inline
from headrace.jit.simd import count_above, lanes, load, maximum, minimum, no_counts, prefetch, splat, store, where_above
from headrace.recordings import scaling
from headrace.recordings.fusion import OperationBuilder
from headrace.recordings.metadata import FLOAT32, INT16, Metadata
from headrace.recordings.operations import HeldBlock, RoundingOperation
from headrace.recordings.steps.base import Block, SignalStep, array_or_empty, centred
from headrace.recordings.windows import Span
from headrace.recordings.workspace import Workspace, room

_FLOAT64, _INT64, _INT32 = map(np.dtype, ("float64", "int64", "int32"))
ROWS_AT_ONCE = 8  # One row's search waits on its last count; several rows' searches keep the processor busy.
_LOWER, _START, _LEAST, _MOST, _MEAN, _ERROR, SEARCH_ROWS = range(7)  # The rows of `search`.
_INFINITY = 0x7F800000  # As a key. Only NaN lies beyond it.


class Reference(SignalStep):
    """Subtracts the median or the mean over all channels, over each shank, or over channels with equal labels."""

    name, is_row_wise, hides_bad_channels = "reference", True, True

    def __init__(self, metadata: Metadata, operator: str, by: str | ArrayLike | None) -> None:
        self._is_median = one_of(operator, "The reference", ("median", "mean")) == "median"
        self._groups = groups_of(metadata, by)
        super().__init__(centred(metadata))
        self.text, self.parameters = f"reference({operator!r}{by_text(by)})", self._groups.tolist()
        self.conversion = scaling.in_microvolts(metadata, self._groups)

    def apply(self, block: Block, start: int) -> Block:
        for members in np.unique(self._groups)[:, None] == self._groups:
            block[:, members] -= (np.median if self._is_median else np.mean)(block[:, members], axis=1, keepdims=True)
        return block

    def lower(self, builder: OperationBuilder) -> None:
        builder.append(_SubtractReference(builder.rounded_block(), self._groups, is_median=self._is_median))


def groups_of(metadata: Metadata, by: str | ArrayLike | None) -> NDArray[np.int64]:
    """Return the number of each channel's group."""
    if isinstance(by, str):
        one_of(by, "by", ("shank", None))
        if metadata.shanks is None:
            raise UsageError(
                'by="shank" needs a probe, and this recording has none. Pass by= a label for each channel.'
            )
    labels = (
        np.zeros(metadata.channels) if by is None else array_or_empty(metadata.shanks if isinstance(by, str) else by)
    )
    if labels.shape != (metadata.channels,) or labels.dtype.hasobject:
        raise UsageError(f'by must be "shank", or one label for each of the {metadata.channels} channels.')
    return np.unique(labels, return_inverse=True)[1].astype(np.int64)


def by_text(by: str | ArrayLike | None) -> str:
    return "" if by is None else f", by={by!r}" if isinstance(by, str) else ", by=labels"


class _SubtractReference(RoundingOperation):
    def __init__(self, held: HeldBlock, groups: NDArray[np.int64], *, is_median: bool) -> None:
        super().__init__(held)
        self._channels, self._is_median = groups.size, is_median
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        runs = np.column_stack([starts, np.diff(starts, append=groups.size)])
        self._runs = runs[np.argsort(groups[starts], kind="stable")].astype(np.int64)
        self._bounds = np.cumsum([0, *np.bincount(groups[starts])]).astype(np.int64)
        padded = (int(np.bincount(groups).max()) // 32 + 2) * 32
        self._scratch: list[tuple[tuple[int, int], np.dtype[Any]]] = [
            ((ROWS_AT_ONCE, padded), _INT32 if self.source == FLOAT32 else INT16),
            ((SEARCH_ROWS, ROWS_AT_ONCE), _INT64),
            ((self._bounds.size - 1, ROWS_AT_ONCE), _FLOAT64),
            ((1, groups.size), FLOAT32 if is_median else _FLOAT64),  # Only a median of 16 bits is exact in float32.
        ]
        self._kernel: Callable[..., int]

    def room(self, rows: int) -> int:
        output = 0 if self.in_place else room((rows, self._channels), self.target)
        return output + sum(room(*each) for each in self._scratch)

    def prepare(self) -> None:
        blocks = np.empty((1, 1), self.source), np.empty((1, 1), self.target)
        scratch = (np.empty(*each) for each in self._scratch)
        self._kernel = subtract_reference.prepare(*blocks, True, self._runs, self._bounds, (0, 0), *scratch)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        assert (block.shape[1], block.dtype) == (self._channels, self.source)
        target = block if self.in_place else space.cut(block.shape, self.target)
        scratch = [space.cut(*each) for each in self._scratch]
        rows = (counted[0] - window[0], counted[1] - window[0])
        space.clipped += self._kernel(block, target, self._is_median, self._runs, self._bounds, rows, *scratch)
        return target


@by_type
def _key(value: Any) -> Any:
    """Return a signed integer of the same size that sorts as `value` does."""

    def of_float(value: Any) -> Any:
        bits = np.float32(value).view(np.int32)
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    return {"int16": lambda value: value, "uint16": lambda value: value ^ 0x8000, "float32": of_float}[value.name]


@by_type
def _middle(keys: Any, source: Any) -> Any:
    """Return the mean of the values of the two middle keys, or NaN if the smallest or the largest key is one."""

    def of_floats(keys: Any, source: Any) -> Any:
        least, lower, upper, most = keys
        a = np.int32(lower ^ ((lower >> 31) & 0x7FFFFFFF)).view(np.float32)
        b = np.int32(upper ^ ((upper >> 31) & 0x7FFFFFFF)).view(np.float32)
        return np.nan if least < ~_INFINITY or most > _INFINITY else (np.float64(a) + np.float64(b)) / 2

    offset = 0x8000 if source.dtype.name == "uint16" else 0
    return of_floats if source.dtype.name == "float32" else lambda keys, source: (keys[1] + keys[2]) / 2 + offset


@inline
def _copy_keys(source: Any, row: int, runs: Any, keys: Any, slot: int) -> int:
    """Copy the keys of a group's channels in one row, and return how many there are."""
    values, into, size = simd.row_of(source, row), simd.row_of(keys, slot), 0
    for run in range(runs.shape[0]):
        first, count = runs[run, 0], runs[run, 1]
        for i in range(count):
            into[size + i] = _key(values[first + i])
        size += count
    return size


@inline
def _summary(keys: Any, slot: int, size: int) -> tuple[int, int, int]:
    """Return the least key, the greatest, and a sum that is only a hint, since the keys of floats may wrap it."""
    into = simd.row_of(keys, slot)
    like = simd.zeros(keys, 1)
    low = high = splat(into[0], like)
    whole, sums = size - size % lanes(like), no_counts(like)
    for column in range(0, whole, lanes(like)):
        vector = load(keys, slot, column, like)
        low, high, sums = minimum(low, vector), maximum(high, vector), sums + load(keys, slot, column, sums)
    least, most, total = simd.smallest(low), simd.largest(high), simd.total(sums)
    for i in range(whole, size):
        least, most, total = min(least, into[i]), max(most, into[i]), total + into[i]
    return least, most, total


@inline
def _bisect(keys: Any, rows: range, size: int, search: Any, step: int) -> None:
    """Raises each `lower`, by less than `2 * step`, to the least key that has no more than half the keys above it."""
    like, lower, most = simd.zeros(keys, 1), search[_LOWER], search[_MOST]
    while step:
        for row in rows:
            probe, above = splat(min(lower[row] + step - 1, most[row]), like), 0
            for column in range(0, size, lanes(like)):
                above += count_above(load(keys, row, column, like), probe)
            lower[row] += step * (above > size // 2)
        step >>= 1


@inline
def _next_above(keys: Any, row: int, size: int, search: Any) -> tuple[int, int]:
    """Return how many keys lie above `lower`, and the least of them."""
    like = simd.zeros(keys, 1)
    found, ceiling = splat(min(search[_LOWER, row], search[_MOST, row]), like), splat(search[_MOST, row], like)
    following, above = ceiling, 0
    for column in range(0, size, lanes(like)):
        vector = load(keys, row, column, like)
        above += count_above(vector, found)
        following = minimum(following, where_above(vector, found, vector, ceiling))
    return above, simd.smallest(following)


@inline
def _half_of_power_above(spread: int) -> int:
    step = 1
    while step * 2 <= spread:
        step *= 2
    return step


@inline
def _medians(source: Any, first: int, rows: int, runs: Any, keys: Any, search: Any, centres: Any) -> int:
    """Bisects within a window round each row's mean key, and between its extremes if the median is not there.

    The window follows how far from the mean recent medians were. Returns the widest range of keys in any row.
    """
    like, size, spread = simd.zeros(keys, 1), 0, 0
    lower, start, least, most, mean = search[_LOWER], search[_START], search[_LEAST], search[_MOST], search[_MEAN]
    step = _half_of_power_above(2 * search[_ERROR, 0] + 2)
    for row in range(rows):
        size = _copy_keys(source, first + row, runs, keys, row)
    for row in range(rows):
        low, high, total = _summary(keys, row, size)
        store(keys, row, size, splat(low, like))  # Padding that no probe lies below.
        least[row], most[row], spread = low, high, max(spread, high - low)
        mean[row] = min(max(int(total / size), low), high)
        lower[row] = start[row] = max(mean[row] - step, low)
    _bisect(keys, range(rows), size, search, step)

    error = search[_ERROR, 0] * 3 // 4
    for row in range(rows):
        above, following = _next_above(keys, row, size, search)
        if least[row] < lower[row] == start[row] or above > size // 2:
            lower[row] = least[row]
            _bisect(keys, range(row, row + 1), size, search, _half_of_power_above(most[row] - least[row]))
            above, following = _next_above(keys, row, size, search)
        upper = following if 2 * above == size else lower[row]
        centres[row] = _middle((least[row], lower[row], upper, most[row]), source)
        error = max(error, abs(lower[row] - mean[row]))
    search[_ERROR, 0] = error
    return spread


@inline
def _means(source: Any, first: int, rows: int, runs: Any, centres: Any) -> None:
    for row in range(rows):
        values = simd.row_of(source, first + row)
        total, size = _zero_sum(source), 0
        for run in range(runs.shape[0]):
            for i in range(runs[run, 1]):
                total += values[runs[run, 0] + i]
            size += runs[run, 1]
        centres[row] = total / size


@by_type
def _zero_sum(source: Any) -> Any:
    """Return the zero that a sum starts from. Integers are summed exactly, and floats in float64."""
    zero = 0.0 if source.dtype.name == "float32" else 0
    return lambda source: zero


@inline
def _fill(array: Any, first: int, count: int, value: float) -> None:
    wide, single = simd.zeros(array, 1), simd.zeros(array, 0)
    if count < lanes(wide):
        for i in range(count):
            store(array, 0, first + i, splat(value, single))
    else:
        for i in range(0, count, lanes(wide)):
            store(array, 0, first + min(i, count - lanes(wide)), splat(value, wide))


@inline
def _subtract(source: Any, target: Any, row: int, start: int, stop: int, centre: Any, shared: bool, like: Any) -> int:
    clipped, common = no_counts(like), splat(centre[0, 0], like)
    for column in range(start, stop, lanes(like)):
        prefetch(source, row + 2 * ROWS_AT_ONCE, column)
        value = load(source, row, column, like) - (common if shared else load(centre, 0, column, like))
        clipped += store(target, row, column, value)
    return simd.total(clipped)  # type: ignore[no-any-return]


@by_type
def _subtract_in_int16(source: Any, target: Any, row: int, median: float) -> Any:
    """Subtract from a row and return True, if it is int16 in and out. The differences must be known to fit."""

    def exactly(source: Any, target: Any, row: int, median: float) -> bool:
        like, floor = simd.zeros(source, 1), int(np.floor(median))
        # Rounding x - floor - 1/2 to even is clearing the lowest bit of x - floor.
        below, mask = splat(floor, like), -1 if floor == median else -2
        whole = target.shape[1] - target.shape[1] % lanes(like)
        for column in range(0, whole, lanes(like)):
            prefetch(source, row + 2 * ROWS_AT_ONCE, column)
            store(target, row, column, (load(source, row, column, like) - below) & splat(mask, like))
        for column in range(whole, target.shape[1]):
            target[row, column] = (source[row, column] - floor) & mask
        return True

    return exactly if source.dtype.name == target.dtype.name == "int16" else lambda source, target, row, median: False


@Kernel
def subtract_reference(
    source: NDArray[Any],
    target: NDArray[Any],
    median: bool,
    runs: NDArray[Any],
    bounds: NDArray[Any],
    counted: tuple[int, int],
    keys: NDArray[Any],
    search: NDArray[Any],
    centres: NDArray[Any],
    centre: NDArray[Any],
) -> int:
    """Subtract the reference, and return how many samples in the rows `counted` were clipped. It works in place.

    The rest is scratch. `keys` has a row for each of `ROWS_AT_ONCE`, with room for a group and one more vector.
    `centres` has a row for each group. `centre` has one row of all channels, in the type to subtract in.
    """
    samples, channels = target.shape
    wide, single = simd.zeros(centre, 2), simd.zeros(centre, 0)
    whole, groups, clipped = channels - channels % lanes(wide), bounds.size - 1, 0
    spread = search[_ERROR, 0] = 0
    for first in range(0, samples, ROWS_AT_ONCE):
        rows = min(ROWS_AT_ONCE, samples - first)
        for group in range(groups):
            chosen = runs[bounds[group] : bounds[group + 1]]
            if median:
                spread = _medians(source, first, rows, chosen, keys, search, centres[group])
            else:
                _means(source, first, rows, chosen, centres[group])
        fits = median and groups == 1 and spread < 32767
        for row in range(first, first + rows):
            if fits and _subtract_in_int16(source, target, row, centres[0, row - first]):
                continue
            centre[0, 0] = centres[0, row - first]
            for group in range(groups if groups > 1 else 0):
                for run in range(bounds[group], bounds[group + 1]):
                    _fill(centre, runs[run, 0], runs[run, 1], centres[group, row - first])
            over = _subtract(source, target, row, 0, whole, centre, groups == 1, wide)
            over += _subtract(source, target, row, whole, channels, centre, groups == 1, single)
            if counted[0] <= row < counted[1]:
                clipped += over
    return clipped
