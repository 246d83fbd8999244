"""`reference(radius=...)`: subtracts from each channel the median or the mean of its neighbours."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.engine.options import one_of, positive_number
from headrace.errors import UsageError
from headrace.jit import simd
from headrace.jit.compiler import Kernel
from headrace.jit.simd import load, maximum, minimum, splat, store
from headrace.recordings import geometry, scaling
from headrace.recordings.fusion import OperationBuilder
from headrace.recordings.kernels.rows import TIMES, copy_row, expect, turn
from headrace.recordings.metadata import Metadata
from headrace.recordings.operations import HeldBlock, KernelOperation, Shape, packed
from headrace.recordings.steps.base import Block, SignalStep, centred
from headrace.recordings.steps.reference import by_text, groups_of

_FEWEST_NEIGHBOURS = 5  # As in SpikeInterface.


class LocalReference(SignalStep):
    """Refers each channel to its own list of neighbours. A channel with none is left as it is."""

    name, is_row_wise, hides_bad_channels = "reference", True, True

    def __init__(self, metadata: Metadata, operator: str, neighbours: Sequence[ArrayLike], text: str) -> None:
        self.is_median = one_of(operator, "The reference", ("median", "mean")) == "median"
        self.neighbours = [np.sort(np.asarray(each, np.int64)) for each in neighbours]
        super().__init__(centred(metadata))
        self.text, self.parameters = text, [operator, [each.tolist() for each in self.neighbours]]
        self.conversion = scaling.in_microvolts(metadata)

    @classmethod
    def in_ring(cls, metadata: Metadata, operator: str, by: str | ArrayLike | None, radius: Any) -> Self:
        """Return the step whose neighbours lie within `radius`, which is a distance in µm or `(inner, outer)`."""
        groups, positions = groups_of(metadata, by), geometry.positions_for(metadata, "reference(radius=...)")
        radius = radius.tolist() if isinstance(radius, np.ndarray) else radius
        ring = tuple(radius) if isinstance(radius, (tuple, list)) else (0, radius)
        if len(ring) != 2:
            raise UsageError(f"radius is {radius!r}. Give a distance in µm, or two: (inner, outer).")
        inner, outer = 0 if ring[0] == 0 else positive_number(ring[0], "radius"), positive_number(ring[1], "radius")
        if inner >= outer:
            raise UsageError(f"radius needs inner below outer, and got {inner:g} and {outer:g} µm. Swap them.")
        neighbours = _ring_neighbours(positions, groups, inner, outer)
        if lonely := [name for name, each in zip(metadata.channel_ids, neighbours, strict=True) if not each.size]:
            raise UsageError(
                f"Channel {lonely[0]} has no other more than {inner:g} µm away to refer to. Give a smaller inner "
                "radius, or leave the channel out with select()."
            )
        shown = f"({inner:g}, {outer:g})" if inner else f"{outer:g}"
        return cls(metadata, operator, neighbours, f"reference({operator!r}{by_text(by)}, radius={shown})")

    def apply(self, block: Block, start: int) -> ArrayLike:
        centre = np.median if self.is_median else np.mean
        centres = [centre(block[:, each], axis=1) if each.size else np.zeros(len(block)) for each in self.neighbours]
        return block - np.column_stack(centres)

    def lower(self, builder: OperationBuilder) -> None:
        builder.append(_SubtractNeighbours(self, builder.rounded_block()))


def _ring_neighbours(
    positions: NDArray[np.float64], groups: NDArray[np.int64], inner: float, outer: float
) -> list[NDArray[np.int64]]:
    """Return for each channel those of its group in the ring, or if they are too few the nearest beyond `inner`."""
    neighbours = []
    for channel in range(len(positions)):
        away = geometry.distances(positions, channel)
        beyond = np.flatnonzero((away > inner) & (groups == groups[channel]))
        count = max(int((away[beyond] <= outer).sum()), _FEWEST_NEIGHBOURS)
        neighbours.append(beyond[np.argsort(away[beyond], kind="stable")[:count]])
    return neighbours


@Kernel
def subtract_neighbours(
    source: NDArray[Any],
    target: NDArray[Any],
    counted: tuple[int, int],
    median: bool,
    bounds: NDArray[Any],
    neighbours: NDArray[Any],
    networks: NDArray[Any],
    pairs: NDArray[Any],
    rows: NDArray[Any],
    tile: NDArray[Any],
    result: NDArray[Any],
    ranked: NDArray[Any],
) -> int:
    """Subtracts from each channel the median or the mean of its `neighbours`, which lie between its `bounds`.

    Putting the `pairs` from `networks[n]` to `networks[n + 1]` in order brings the middle of n values into place.
    """
    like, clipped = simd.zeros(tile, 2), 0
    for first in range(0, target.shape[0], TIMES):
        times = min(TIMES, target.shape[0] - first)
        for row in range(times):
            copy_row(source, first + row, rows, row, rows)
        turn(rows, tile)
        for channel in range(target.shape[1]):
            expect(source, first + TIMES + channel % TIMES, target, first + channel % TIMES, channel - channel % TIMES)
            start, size, centre = bounds[channel], bounds[channel + 1] - bounds[channel], like
            for index in range(size):
                value = load(tile, neighbours[start + index], 0, like)
                centre += value
                store(ranked, index, 0, value)
            if median and size:
                for at in range(networks[size], networks[size + 1]):
                    low, high = simd.row_of(pairs, 0)[at], simd.row_of(pairs, 1)[at]
                    a, b = load(ranked, low, 0, like), load(ranked, high, 0, like)
                    store(ranked, low, 0, minimum(a, b))
                    store(ranked, high, 0, maximum(a, b))
                centre = (load(ranked, (size - 1) // 2, 0, like) + load(ranked, size // 2, 0, like)) * splat(0.5, like)
            elif size:
                centre = centre / splat(size, like)
            store(result, channel, 0, load(tile, channel, 0, like) - centre)
        turn(result, rows)
        for row in range(times):
            over = copy_row(rows, row, target, first + row, rows)
            clipped += over if counted[0] <= first + row < counted[1] else 0
    return clipped


class _SubtractNeighbours(KernelOperation):
    kernel = subtract_neighbours

    def __init__(self, step: LocalReference, held: HeldBlock) -> None:
        super().__init__(step.metadata, held)
        sizes = set(map(len, step.neighbours))
        self._most = max(sizes)
        networks = [_median_network(size) if step.is_median and size in sizes else [] for size in range(self._most + 1)]
        bounds = np.cumsum([0, *map(len, networks)]).astype(np.int64)
        pairs = np.array(list(itertools.chain(*networks)), np.int64).reshape(-1, 2).T.copy()
        self._tables = (step.is_median, *packed(step.neighbours), bounds, pairs)

    def _scratch(self, rows: int) -> list[Shape]:
        width = self._padded(TIMES)
        return [(TIMES, width), (width, TIMES), (width, TIMES), (self._most + 1, TIMES)]


def _median_network(size: int) -> list[tuple[int, int]]:
    """Return Batcher's sorting network, less the comparisons that the middle does not depend on."""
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
