"""What a block of samples passes through: each operation is one call that holds no GIL, or the user's function."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.state.unordered import UnorderedFunction
from headrace.errors import UsageError
from headrace.jit import simd
from headrace.recordings.delays import delay_window, design_delay
from headrace.recordings.filters import Filter
from headrace.recordings.kernels import reference, strips
from headrace.recordings.kernels.strips import Cascade, Copy, Delay
from headrace.recordings.metadata import FLOAT32
from headrace.recordings.workspace import Workspace, room

Span = tuple[int, int]
_CACHED_ROWS = 4096  # A strip this long, with its margins, stays in a core's own cache. That outweighs short margins.
_FLOAT64, _INT64, _INT32, _INT16 = map(np.dtype, ("float64", "int64", "int32", "int16"))


class Operation:
    """By default it works row by row. Spans and `counted` are in the time of its own output."""

    offset = 0  # Added to a time of its output, it gives the same time of its input.
    margin = 0  # The most rows that it needs beyond either end of its output, away from the recording's ends.

    def window(self, span: Span) -> tuple[int, ...]:
        """The span of input that it needs, followed by whatever else `run` wants to know."""
        return span

    def most_rows(self, rows: int) -> int:
        """The longest window for that many rows of output."""
        return rows

    def room(self, rows: int) -> int:
        """The workspace that it takes for that many rows of output."""
        return 0

    def prepare(self) -> None:
        """Compiles its kernel, or loads it."""

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        raise NotImplementedError


@dataclass
class SliceOperation(Operation):
    samples: int  # Before.
    offset: int = 0

    def window(self, span: Span) -> tuple[int, ...]:
        return span[0] + self.offset, span[1] + self.offset

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        return block


@dataclass
class Select(Operation):
    indices: NDArray[np.int64]

    def __post_init__(self) -> None:
        first = int(self.indices[0])
        self._run = slice(first, first + self.indices.size) if (np.diff(self.indices) == 1).all() else None

    def room(self, rows: int) -> int:
        return 0 if self._run else room((rows, self.indices.size), FLOAT32)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        if self._run:
            return block[:, self._run]
        chosen = space.cut((len(block), self.indices.size), block.dtype)
        for start in range(0, len(block), 1024):  # `take` copies a strided input whole, outside the workspace.
            np.take(block[start : start + 1024], self.indices, axis=1, out=chosen[start : start + 1024], mode="clip")
        return chosen


@dataclass(frozen=True)
class Shift:
    shifts: NDArray[np.float64]
    band: list[Filter]  # The filters that hide its errors, before it or after it.


class Strips(Operation):
    """Neighbouring filters and phase shifts, fused, with the conversion between types at either end."""

    def __init__(
        self, steps: Sequence[Filter | Shift], channels: int, samples: int, source: np.dtype[Any], target: np.dtype[Any]
    ) -> None:
        self._channels, self._samples, self._source, self._target = channels, samples, source, target
        self._real = _FLOAT64 if any(isinstance(step, Filter) and step.needs_float64 for step in steps) else FLOAT32
        self._lanes = strips.REGISTERS * simd.REGISTER_BYTES // self._real.itemsize
        self._width = max(channels, self._lanes)
        # A delay reads from the scratch strip, so something must come before it.
        self._steps = [*steps] if steps and isinstance(steps[0], Filter) else [None, *steps]
        self._passes = tuple(map(self._make_pass, self._steps))
        delays = [each for each in self._passes if isinstance(each, Delay)]
        filters = [step for step in steps if isinstance(step, Filter)]
        spread = sum(max(-delay.lag, delay.lag + len(delay.taps)) for delay in delays)
        self.margin = sum(step.margin for step in filters) + spread
        self._guard = 2 * spread + sum(step.padding + len(step.sections) for step in filters) + 4 * strips.ROWS_AT_ONCE
        self._reach = sum(delay.reach + delay.taper.size for delay in delays)
        self._table_rows = max((len(each.taps) + 2 * each.taper.size + len(each.ringing) for each in delays), default=1)
        self._kernel: Callable[..., Any]

    def window(self, span: Span) -> tuple[int, ...]:
        spans: tuple[int, ...] = span
        for step, kind in zip(reversed(self._steps), reversed(self._passes), strict=True):
            start, stop = spans[:2]
            if isinstance(kind, Delay):
                start, stop = delay_window(kind, start, stop, self._samples)
            elif isinstance(step, Filter):
                start, stop = max(start - step.margin, 0), min(stop + step.margin, self._samples)
            spans = (start, stop, *spans)
        return spans

    def most_rows(self, rows: int) -> int:
        return min(rows + 2 * self.margin + self._reach, self._samples)

    def room(self, rows: int) -> int:
        longest = self.most_rows(rows)
        padded = room((longest, self._width), self._source) if self._channels < self._lanes else 0
        scratch = sum(room((each, self._lanes), self._real) for each in (longest + 2 * self._guard, self._table_rows))
        return room((rows, self._width), self._target) + padded + scratch + room((1, self._width), _INT32)

    def prepare(self) -> None:
        source, target, real, counts = (
            np.empty((1, 1), kind) for kind in (self._source, self._target, self._real, _INT32)
        )
        spans = self.window((0, 1))
        self._kernel = strips.run_strips.prepare(self._passes, source, target, spans, 0, (0, 0), real, 0, real, counts)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        assert (block.shape, block.dtype) == ((window[1] - window[0], self._channels), self._source)
        target = space.cut((window[-1] - window[-2], self._width), self._target)
        with space.briefly():
            if self._channels < self._lanes:
                narrow, block = block, space.cut((len(block), self._lanes), self._source)
                block[:, : self._channels], block[:, self._channels :] = narrow, 0
            scratch = space.cut((len(block) + 2 * self._guard, self._lanes), self._real)
            tables = space.cut((self._table_rows, self._lanes), self._real)
            clipped = space.cut((1, self._width), _INT32)
            first, begin, end = window[0], window[-2], window[-1]
            parts = max(1, round((end - begin) / _CACHED_ROWS)) if 4 * self.margin <= _CACHED_ROWS else 1
            for start, stop in itertools.pairwise(begin + (end - begin) * part // parts for part in range(parts + 1)):
                spans = self.window((start, stop))
                rows = block[spans[0] - first : spans[1] - first], target[start - begin : stop - begin]
                self._kernel(self._passes, *rows, spans, self._samples, counted, scratch, self._guard, tables, clipped)
                space.clipped += int(clipped.sum())
        return target[:, : self._channels]

    def _make_pass(self, step: Filter | Shift | None) -> Copy | Cascade | Delay:
        if step is None:
            return Copy()
        if isinstance(step, Shift):
            shifts = np.pad(step.shifts, (0, self._width - self._channels), mode="edge")
            return design_delay(shifts, step.band, self._samples, self._real)
        return make_cascade(step, self._real, self._samples)


def make_cascade(design: Filter, dtype: np.dtype[Any], samples: int) -> Cascade:
    real = dtype.type
    sections: list[tuple[tuple[Any, ...], ...]] = []
    for index, section in enumerate(design.sections):
        slope, level = ((real(term),) if term else () for term in (section.slope, section.level))
        sections += [strips.HOLD] * (index % 2)
        sections.append((tuple(real(-coefficient) for coefficient in section.denominator), slope, level))
    holds = len(sections) - len(design.sections)
    return Cascade(real(design.gain), tuple(sections), holds, min(design.padding, samples - 1))


@dataclass
class Reference(Operation):
    median: bool
    groups: NDArray[np.int64]
    source: np.dtype[Any]
    may_overwrite: bool  # Whether its input is this block's alone.
    target: np.dtype[Any] = FLOAT32
    _kernel: Callable[..., Any] = field(init=False)

    def __post_init__(self) -> None:
        starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        runs = np.column_stack([starts, np.diff(starts, append=self.groups.size)])
        self._runs = runs[np.argsort(self.groups[starts], kind="stable")].astype(np.int64)
        self._bounds = np.cumsum([0, *np.bincount(self.groups[starts])]).astype(np.int64)
        rows, keys = reference.ROWS_AT_ONCE, _INT32 if self.source == FLOAT32 else _INT16
        padded = (int(np.bincount(self.groups).max()) // 32 + 2) * 32
        # A median of 16-bit numbers is exact in float32. A mean is not.
        centre = FLOAT32 if self.median else _FLOAT64
        self._scratch = [
            ((rows, padded), keys),
            ((reference.SEARCH_ROWS, rows), _INT64),
            ((self._bounds.size - 1, rows), _FLOAT64),
            ((1, self.groups.size), centre),
        ]

    @property
    def _in_place(self) -> bool:
        return self.may_overwrite and self.source == self.target

    def room(self, rows: int) -> int:
        output = 0 if self._in_place else room((rows, self.groups.size), self.target)
        return output + sum(room(*each) for each in self._scratch)

    def prepare(self) -> None:
        blocks = np.empty((1, 1), self.source), np.empty((1, 1), self.target)
        scratch = (np.empty(*each) for each in self._scratch)
        self._kernel = reference.subtract_reference.prepare(*blocks, True, self._runs, self._bounds, (0, 0), *scratch)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        assert (block.shape[1], block.dtype) == (self.groups.size, self.source)
        target = block if self._in_place else space.cut(block.shape, self.target)
        scratch = [space.cut(*each) for each in self._scratch]
        rows = (counted[0] - window[0], counted[1] - window[0])
        space.clipped += self._kernel(block, target, self.median, self._runs, self._bounds, rows, *scratch)
        return target


@dataclass
class Map(Operation):
    function: UnorderedFunction
    channels: int
    samples: int
    margin: int = 0

    def window(self, span: Span) -> tuple[int, ...]:
        return max(span[0] - self.margin, 0), min(span[1] + self.margin, self.samples), *span

    def most_rows(self, rows: int) -> int:
        return min(rows + 2 * self.margin, self.samples)

    def room(self, rows: int) -> int:
        # The function's argument and its result lie elsewhere. Room that is never touched sets their memory aside.
        return room((rows, self.channels), FLOAT32) + 2 * room((self.most_rows(rows), self.channels), FLOAT32)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        first, _, start, stop = window
        result = self.function(lambda: block.astype(FLOAT32, order="C"), start)  # A copy is the function's to keep.
        if result.shape != block.shape or result.dtype.kind not in "biuf":
            raise UsageError(
                f"The function for map was given an array of shape {block.shape}, and returned "
                f"{result.dtype} of shape {result.shape}. It must return real numbers of the same shape."
            )
        target = space.cut((stop - start, self.channels), FLOAT32)
        target[:] = result[start - first : stop - first]
        return target
