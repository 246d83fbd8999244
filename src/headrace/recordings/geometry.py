"""Which channels are near which: orders, neighbours and weights, from a probe's positions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.errors import UsageError
from headrace.recordings.metadata import UINT16, Metadata

SHORTEST_LINE = 5  # Channels. With their mirror images, that is just enough for a filter's own padding.
_FEWEST_NEIGHBOURS = 5  # Of a local reference, as in SpikeInterface.
_DECAY, _NEGLIGIBLE = 1.3, 0.005  # IBL's interpolation.


def positions_for(metadata: Metadata, step: str) -> NDArray[np.float64]:
    if metadata.positions is None:
        raise UsageError(
            f"{step} needs each channel's position, and this recording has no probe. "
            "Give it one first: with_probe(positions) (--probe FILE)."
        )
    return metadata.positions


def distances(positions: NDArray[np.float64], channel: int) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(((positions - positions[channel]) ** 2).sum(axis=1)))


def along_shanks(metadata: Metadata) -> list[NDArray[np.int64]]:
    """Each shank's channels, from the tip upwards. Where they are in that order already, they stay as they are."""
    shanks = np.zeros(metadata.channels) if metadata.shanks is None else metadata.shanks
    lines = [np.flatnonzero(shanks == shank) for shank in np.unique(shanks)]
    if metadata.positions is None:
        return lines
    x, y = metadata.positions.T[:2]
    return [line if (np.diff(y[line]) >= 0).all() else line[np.lexsort((x[line], y[line]))] for line in lines]


def usual_pitch(positions: NDArray[np.float64]) -> float:
    """The commonest distance between rows of contacts, or along the only row."""
    for axis in (1, 0):
        gaps, counts = np.unique(np.diff(np.unique(positions[:, axis])).round(6), return_counts=True)
        if gaps.size and gaps[counts.argmax()]:
            return float(gaps[counts.argmax()])
    return 1.0


def ring_neighbours(
    positions: NDArray[np.float64], groups: NDArray[np.int64], inner: float, outer: float
) -> list[NDArray[np.int64]]:
    """For each channel, those of its group in the ring; or where they are too few, the nearest beyond `inner`."""
    neighbours = []
    for channel in range(len(positions)):
        away = distances(positions, channel)
        beyond = np.flatnonzero((away > inner) & (groups == groups[channel]))
        count = max(int((away[beyond] <= outer).sum()), _FEWEST_NEIGHBOURS)
        neighbours.append(beyond[np.argsort(away[beyond], kind="stable")[:count]])
    return neighbours


def interpolation_weights(metadata: Metadata, bad: Sequence[int], sigma: float) -> NDArray[np.float64]:
    """A row for each bad channel. It is all zeros where no good channel is within reach."""
    assert metadata.positions is not None
    weights = np.zeros((len(bad), metadata.channels))
    for row, channel in zip(weights, bad, strict=True):
        row[:] = np.exp(-((distances(metadata.positions, channel) / sigma) ** _DECAY))
        row[list(bad)] = 0
        row[row < _NEGLIGIBLE] = 0
        row /= row.sum() or 1
        row[row < _NEGLIGIBLE] = 0
        if metadata.dtype == UINT16:  # What the sum lacks of 1 would be a share of the large offset.
            row /= row.sum() or 1
        if metadata.gains is not None and metadata.gains[channel]:
            row *= metadata.gains / metadata.gains[channel]
    return weights
