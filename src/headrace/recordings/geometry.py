"""Which channels are near which: orders and distances, from a probe's positions."""

import numpy as np
from numpy.typing import NDArray

from headrace.errors import UsageError
from headrace.recordings.metadata import Metadata


def positions_for(metadata: Metadata, step: str) -> NDArray[np.float64]:
    """Return the channels' positions, or raise an error that says that this step needs them."""
    if metadata.positions is None:
        raise UsageError(
            f"{step} needs each channel's position, and this recording has no probe. "
            "Give it one first: with_probe(positions) (--probe FILE)."
        )
    return metadata.positions


def distances(positions: NDArray[np.float64], channel: int) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(((positions - positions[channel]) ** 2).sum(axis=1)))


def along_shanks(metadata: Metadata) -> list[NDArray[np.int64]]:
    """Return each shank's channels, from the tip upwards. Those that are in that order already keep theirs."""
    shanks = np.zeros(metadata.channels) if metadata.shanks is None else metadata.shanks
    lines = [np.flatnonzero(shanks == shank) for shank in np.unique(shanks)]
    if metadata.positions is None:
        return lines
    x, y = metadata.positions.T[:2]
    return [line if (np.diff(y[line]) >= 0).all() else line[np.lexsort((x[line], y[line]))] for line in lines]


def usual_pitch(positions: NDArray[np.float64]) -> float:
    """Return the commonest distance between rows of contacts, or along the only row."""
    for axis in (1, 0):
        gaps, counts = np.unique(np.diff(np.unique(positions[:, axis])).round(6), return_counts=True)
        if gaps.size and gaps[counts.argmax()]:
            return float(gaps[counts.argmax()])
    return 1.0
