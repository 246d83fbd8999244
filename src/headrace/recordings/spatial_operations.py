"""The operations that combine channels: the tables that their kernels take, and the room that they need."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit.compiler import Kernel
from headrace.recordings import filters, geometry, spatial_steps
from headrace.recordings.kernels.mixing import rows, tiles
from headrace.recordings.metadata import FLOAT32, UINT16, Metadata
from headrace.recordings.operations import Operation, Span, make_cascade
from headrace.recordings.scaling import Affine
from headrace.recordings.steps import Fit
from headrace.recordings.workspace import Workspace, room

Shape = tuple[int, ...]
_INTEGERS, _REALS = np.empty(0, np.int64), np.empty(0, FLOAT32)
_FADE = np.sin(np.pi * (np.arange(7) + 0.5) / 7).astype(FLOAT32)  # Round a saturated sample, as in IBL's recipe.
_MIRRORED = 60  # Channels added at each end of a shank.


class Spatial(Operation):
    """Its kernel takes the source, the target, the counted rows, `_arguments`, and then zeroed float32 scratch.

    Only `_tabulate` may depend on a fit. So the room, the grid and the machine code are all known before it.
    """

    kernel: Kernel
    _blank: tuple[Any, ...] = ()  # Tables of the right types.

    def __init__(self, metadata: Metadata, source: np.dtype[Any], may_overwrite: bool, fit: Fit | None = None) -> None:
        self.metadata, self.source, self.target, self._may_overwrite = metadata, source, FLOAT32, may_overwrite
        self._fit, self._made = fit, (object(), self._blank)
        self._compiled: Callable[..., Any]

    @property
    def _in_place(self) -> bool:
        return self._may_overwrite and self.source == self.target

    @property
    def _tables(self) -> tuple[Any, ...]:
        if self._fit and self._fit.found is not None and self._made[0] is not self._fit.found:
            self._made = self._fit.found, self._tabulate(self._fit.found)
        return self._made[1]

    def _tabulate(self, found: dict[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    def _arguments(self, window: tuple[int, ...]) -> tuple[Any, ...]:
        return self._tables

    def _scratch(self, rows: int) -> list[Shape]:
        return []

    def _padded(self, multiple: int) -> int:
        return -(-self.metadata.channels // multiple) * multiple

    def most_rows(self, rows: int) -> int:
        # With no margin it may run ahead of a slice, and so on more rows than its facts have.
        return min(rows + 2 * self.margin, self.metadata.samples) if self.margin else rows

    def room(self, rows: int) -> int:
        output = 0 if self._in_place else room((rows, self.metadata.channels), self.target)
        return output + sum(room(shape, FLOAT32) for shape in self._scratch(rows))

    def prepare(self) -> None:
        blocks = np.empty((1, 1), self.source), np.empty((1, 1), self.target)
        scratch = (np.empty(shape, FLOAT32) for shape in self._scratch(1))
        self._compiled = self.kernel.prepare(*blocks, (0, 0), *self._arguments(self.window((0, 1))), *scratch)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        return self._run(block, window, counted, space, self._arguments(window))

    def _run(
        self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace, arguments: Sequence[Any]
    ) -> NDArray[Any]:
        assert (block.shape[1], block.dtype) == (self.metadata.channels, self.source)
        assert not self._fit or self._fit.found is not None, "the chain has not been fitted"
        start, stop = window[-2:]
        shape = (stop - start, self.metadata.channels)
        target = block[start - window[0] : stop - window[0]] if self._in_place else space.cut(shape, self.target)
        with space.briefly():
            scratch = [space.cut(each, FLOAT32) for each in self._scratch(stop - start)]
            for array in scratch:
                array.fill(0)
            counted = (counted[0] - start, counted[1] - start)
            space.clipped += self._compiled(block, target, counted, *arguments, *scratch)
        return target


def packed(lists: Sequence[NDArray[Any]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each list starts and ends, and all of them end to end."""
    return np.cumsum([0, *map(len, lists)]).astype(np.int64), np.concatenate([_INTEGERS, *lists]).astype(np.int64)


def _labelled(metadata: Metadata, found: dict[str, Any], *labels: str) -> list[int]:
    return [index for index, name in enumerate(metadata.channel_ids) if found["bad_channels"].get(name) in labels]


class Rescale(Spatial):
    kernel = rows.rescale

    def __init__(self, change: Affine, metadata: Metadata, source: np.dtype[Any], may_overwrite: bool) -> None:
        super().__init__(metadata, source, may_overwrite)
        self._made = None, (np.array(change, FLOAT32),)


class Interpolate(Spatial):
    kernel = rows.interpolate
    _blank = (_INTEGERS, _INTEGERS, _INTEGERS, _REALS)

    def __init__(self, step: spatial_steps.Interpolating, source: np.dtype[Any], may_overwrite: bool) -> None:
        super().__init__(step.after, source, may_overwrite, step.fit)
        self._sigma = step.sigma

    def _tabulate(self, found: dict[str, Any]) -> tuple[Any, ...]:
        if "weights" in found:
            bad, weights = found["bad"], found["weights"]
        else:
            bad = _labelled(self.metadata, found, "dead", "noise")
            weights = geometry.interpolation_weights(self.metadata, bad, self._sigma)
        neighbours = packed([np.flatnonzero(row) for row in weights])
        return np.array(bad, np.int64), *neighbours, weights[weights != 0].astype(FLOAT32)

    def _arguments(self, window: tuple[int, ...]) -> tuple[Any, ...]:
        return self._in_place, *self._tables


class LocalReference(Spatial):
    kernel = tiles.subtract_neighbours

    def __init__(self, step: spatial_steps.LocalReferencing, source: np.dtype[Any], may_overwrite: bool) -> None:
        super().__init__(step.after, source, may_overwrite)
        sizes = set(map(len, step.neighbours))
        self._most = max(sizes)
        networks = [_median_network(size) if step.median and size in sizes else [] for size in range(self._most + 1)]
        bounds = np.cumsum([0, *map(len, networks)]).astype(np.int64)
        pairs = np.array(list(itertools.chain(*networks)), np.int64).reshape(-1, 2).T.copy()
        self._made = None, (step.median, *packed(step.neighbours), bounds, pairs)

    def _scratch(self, rows: int) -> list[Shape]:
        width = self._padded(tiles.TIMES)
        return [(tiles.TIMES, width), (width, tiles.TIMES), (width, tiles.TIMES), (self._most + 1, tiles.TIMES)]


def _median_network(size: int) -> list[tuple[int, int]]:
    """Batcher's sorting network, less the comparisons that the middle does not depend on."""
    needed, kept = {(size - 1) // 2, size // 2}, []
    for pair in reversed(list(_merge_exchange(size))):
        if needed.intersection(pair):
            needed.update(pair)
            kept.append(pair)
    return kept[::-1]


def _merge_exchange(size: int) -> Iterator[tuple[int, int]]:
    bits = [1 << power for power in reversed(range(max(size - 1, 0).bit_length()))]
    for index, bit in enumerate(bits):
        for gap, side in [(bit, 0), *((higher - bit, bit) for higher in bits[:index])]:
            yield from ((low, low + gap) for low in range(size - gap) if low & bit == side)


class Destripe(Spatial):
    """IBL's spatial filter: a high-pass along each shank, under a gain control with a Hann window of 0.1 s."""

    kernel = tiles.destripe
    _blank = (_INTEGERS, _INTEGERS[None])

    def __init__(self, step: spatial_steps.Destriping, source: np.dtype[Any], may_overwrite: bool) -> None:
        super().__init__(step.after, source, may_overwrite, step.fit)
        half = max(round(int(self.metadata.rate / 10) / 2), 1)
        self._step = max(half // 48, 1)  # The window is then right to 3e-4 of its height.
        self._reach = half // self._step + 1  # In bins. The outermost are incomplete, and have no weight.
        times = np.arange(-self._reach, self._reach + 1) * self._step
        self._window = ((1 + np.cos(np.pi * np.clip(times / half, -1, 1))) / (2 * half)).astype(FLOAT32)
        self._highpass = make_cascade(filters.highpass(0.005, 3), FLOAT32, 3 * geometry.SHORTEST_LINE)
        self.margin = (self._reach + 1) * self._step

    def window(self, span: Span) -> tuple[int, ...]:
        last = ((span[1] - 1) // self._step + 1 + self._reach) * self._step
        return max(self._first_bin(span[0]), 0), min(last, self.metadata.samples), *span

    def _first_bin(self, start: int) -> int:
        return (start // self._step - self._reach) * self._step

    def _tabulate(self, found: dict[str, Any]) -> tuple[Any, ...]:
        outside = _labelled(self.metadata, found, "out")
        lines = [line[~np.isin(line, outside)] for line in geometry.along_shanks(self.metadata)]
        lines = [line for line in lines if line.size >= geometry.SHORTEST_LINE]
        parts = [part for line in lines for part in (line[:_MIRRORED][::-1], line, line[-_MIRRORED:][::-1])]
        bounds, order = packed(parts)
        return order, bounds[3 * np.arange(len(lines))[:, None] + np.arange(4)]

    def _arguments(self, window: tuple[int, ...]) -> tuple[Any, ...]:
        first, _, start, _ = window
        return start - first, first - self._first_bin(start), self._step, self._window, self._highpass, *self._tables

    def _scratch(self, rows: int) -> list[Shape]:
        nodes, width, times = rows // self._step + 3, self._padded(tiles.TIMES), tiles.TIMES
        line = (width + 2 * _MIRRORED + 2 * tiles.GUARD, times)
        return [(nodes + 2 * self._reach, width), (nodes, width), (times, width), (width, times), line]


class Mute(Spatial):
    """It looks for saturation in the chain's input, of which `watched` are still among the channels."""

    kernel = rows.mute
    margin = 4

    def __init__(
        self,
        step: spatial_steps.Blanking,
        source: np.dtype[Any],
        may_overwrite: bool,
        raw: Metadata,
        watched: NDArray[np.int64],
    ) -> None:
        super().__init__(step.after, source, may_overwrite)
        self._example = np.empty((1, 1), raw.dtype)
        self._watched = np.isin(np.arange(raw.channels), watched).astype(np.int32)[None]
        self._silence = step.silence
        limits = (_middle(raw), step.level, step.jump, int(step.proportion * watched.size + 1e-9))
        self._limits = tuple(map(np.float32, limits))

    def window(self, span: Span) -> tuple[int, ...]:
        return max(span[0] - self.margin, 0), min(span[1] + self.margin, self.metadata.samples), *span

    def _arguments(self, window: tuple[int, ...]) -> tuple[Any, ...]:
        return self._beside(self._example, window, _REALS)

    def _beside(self, raw: NDArray[Any], window: tuple[int, ...], flags: NDArray[Any]) -> tuple[Any, ...]:
        return self._in_place, raw, window[2] - window[0], self._watched, self._limits, _FADE, self._silence, flags

    def room(self, rows: int) -> int:
        return super().room(rows) + room((rows + 2 * self.margin,), FLOAT32)

    def run_beside(
        self, raw: NDArray[Any], block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the block, and which of its rows have been silenced or faded."""
        flags = space.cut((len(raw),), FLOAT32)
        target = self._run(block, window, counted, space, self._beside(raw, window, flags))
        faded = np.convolve(flags, _FADE)[_FADE.size // 2 :] if flags.any() else flags
        return target, faded[window[2] - window[0] :][: len(target)] > 0


def _middle(metadata: Metadata) -> float:
    return 32768.0 if metadata.dtype == UINT16 else 0.0
