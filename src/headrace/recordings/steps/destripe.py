"""`destripe`: IBL's recipe. After a high-pass, the phase shift and an interpolation, it filters along each shank."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.errors import UsageError
from headrace.jit import simd
from headrace.jit.compiler import Kernel, inline
from headrace.jit.simd import fma, lanes, load, splat, store
from headrace.recordings import filters, geometry
from headrace.recordings.fusion import OperationBuilder, make_cascade
from headrace.recordings.kernels.rows import TIMES, copy_row, expect, turn
from headrace.recordings.kernels.strips import Cascade, run_pass
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.operations import NO_INTEGERS, HeldBlock, KernelOperation, Shape, packed
from headrace.recordings.steps.bad_channels import InterpolateBadChannels
from headrace.recordings.steps.base import Block, SignalStep, call_text
from headrace.recordings.steps.filter import Butterworth
from headrace.recordings.steps.phase_shift import PhaseShift
from headrace.recordings.steps.selection import BadChannels
from headrace.recordings.windows import Span

_IBL_SIGMA = 20.0  # µm.
_SHORTEST_LINE = 5  # Channels. With their mirror images, that is just enough for a filter's own padding.
_MIRRORED = 60  # Channels added at each end of a shank.
_ALONG_SHANK = filters.highpass(0.005, 3)
GUARD = 32  # Rows of scratch beyond either end of a line of channels, for the filter's own padding.
_FLOOR = 0.00375  # Of a shank's mean amplitude. That is IBL's 0.003 of the standard deviation, for Gaussian noise.


class Destripe(InterpolateBadChannels):
    """Removes noise that changes slowly along the probe, under a gain control with a Hann window of 0.1 s."""

    name, is_row_wise = "destripe", False

    def __init__(self, metadata: Metadata, bad: BadChannels, highpass: float, seed: int) -> None:
        geometry.positions_for(metadata, "destripe")
        if (fewest := min(map(len, geometry.along_shanks(metadata)))) < _SHORTEST_LINE:
            raise UsageError(
                f"destripe filters along each shank, and needs {_SHORTEST_LINE} channels on each, but one has "
                f"{fewest}. select() the other shanks, or use reference()."
            )
        self._first: list[SignalStep] = [Butterworth(metadata, "highpass", (highpass,), 3)]
        if metadata.sample_shifts is not None and metadata.sample_shifts.any():
            self._first.append(PhaseShift(self._first[0].metadata, None))
        self._highpass, self.margin = highpass, max(round(int(metadata.rate / 10) / 2), 1)
        super().__init__(self._first[-1].metadata, bad, _IBL_SIGMA, seed)

    def _describe(self, sigma: float | None, seed: int) -> tuple[str, object]:
        text = call_text(self.name, *self._shown, highpass=(self._highpass, 300), seed=(seed, 0))
        return text, [*self._choice, float(self._highpass)]

    def lines(self) -> list[list[NDArray[np.int64]]]:
        """Return each shank's channels in the brain, between their mirror images."""
        outside = self.labelled("out")
        lines = [line[~np.isin(line, outside)] for line in geometry.along_shanks(self.metadata)]
        return [[it[:_MIRRORED][::-1], it, it[-_MIRRORED:][::-1]] for it in lines if it.size >= _SHORTEST_LINE]

    def apply(self, block: Block, start: int) -> ArrayLike:
        for apply in (*(step.apply for step in self._first), super().apply):
            block = np.asarray(apply(block, start), FLOAT32)
        window = np.hanning(2 * self.margin + 1) / self.margin
        gains = np.column_stack([np.convolve(np.abs(each), window)[self.margin : -self.margin] for each in block.T])
        for early, own, late in self.lines():
            gains[:, own] = np.maximum(gains[:, own], _FLOOR * gains[:, own].mean(axis=1, keepdims=True)) + 1e-30
            order = np.concatenate([early, own, late])
            filtered = _ALONG_SHANK.apply((block[:, order] / gains[:, order]).T).T
            block[:, own] = filtered[:, early.size : early.size + own.size] * gains[:, own]
        return block

    def lower(self, builder: OperationBuilder) -> None:
        for step in self._first:
            step.lower(builder)
        super().lower(builder)
        builder.append(_FilterAlongShanks(self, builder.unrounded_block()))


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
        turn(rows, tile)
        for shank in range(shanks.shape[0]):
            base = shanks[shank, 0]
            start, stop, size = shanks[shank, 1] - base, shanks[shank, 2] - base, shanks[shank, 3] - base
            for at in range(size):
                store(line, GUARD + at, 0, load(tile, order[base + at], 0, like))
            run_pass(highpass, strip, strip, strip, (0, size, start, stop), (size, (0, 0), 0, line, like))
            for at in range(start, stop):
                store(tile, order[base + at], 0, load(line, GUARD + at, 0, like))
        turn(tile, rows)
        for row in range(times):
            _apply_gain(rows, row, gains, origin + first + row, step, False)
            over = copy_row(rows, row, target, first + row, rows)
            clipped += over if counted[0] <= first + row < counted[1] else 0
    simd.swap_float_mode(mode)
    return clipped


class _FilterAlongShanks(KernelOperation):
    kernel = destripe
    _tables = (NO_INTEGERS, NO_INTEGERS[None])

    def __init__(self, step: Destripe, held: HeldBlock) -> None:
        super().__init__(step.metadata, held, step.known)
        self._lines, half = step.lines, step.margin
        self._bin_rows = max(half // 48, 1)  # The window is then right to 3e-4 of its height.
        self._reach = half // self._bin_rows + 1  # In bins. The outermost are incomplete, and have no weight.
        times = np.arange(-self._reach, self._reach + 1) * self._bin_rows
        self._window = ((1 + np.cos(np.pi * np.clip(times / half, -1, 1))) / (2 * half)).astype(FLOAT32)
        self._highpass = make_cascade(_ALONG_SHANK, FLOAT32, 3 * _SHORTEST_LINE)
        self.margin = (self._reach + 1) * self._bin_rows

    def window(self, span: Span) -> tuple[int, ...]:
        last = ((span[1] - 1) // self._bin_rows + 1 + self._reach) * self._bin_rows
        return max(self._first_bin(span[0]), 0), min(last, self.metadata.samples), *span

    def _first_bin(self, start: int) -> int:
        return (start // self._bin_rows - self._reach) * self._bin_rows

    def _tabulate(self) -> tuple[object, ...]:
        lines = self._lines()
        bounds, order = packed([part for line in lines for part in line])
        return order, bounds[3 * np.arange(len(lines))[:, None] + np.arange(4)]

    def _arguments(self, window: tuple[int, ...]) -> tuple[object, ...]:
        first, _, start, _ = window
        places = start - first, first - self._first_bin(start), self._bin_rows
        return *places, self._window, self._highpass, *super()._arguments(window)

    def _scratch(self, rows: int) -> list[Shape]:
        nodes, width = rows // self._bin_rows + 3, self._padded(TIMES)
        line = (width + 2 * _MIRRORED + 2 * GUARD, TIMES)
        return [(nodes + 2 * self._reach, width), (nodes, width), (TIMES, width), (width, TIMES), line]
