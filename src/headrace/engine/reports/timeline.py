"""Amounts over time, in a fixed number of bins. When the run outgrows them, neighbours merge."""

import math
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import add
from typing import NamedTuple

BINS = 512
_FIRST_WIDTH = 1 / 64  # Seconds.


class TimelineSnapshot(NamedTuple):
    """A timeline as it stood. The last bin ends with the run, so it may be narrower."""

    edges: Sequence[float]
    tracks: Mapping[Hashable, Sequence[float]]

    @property
    def widths(self) -> list[float]:
        return [stop - start for start, stop in zip(self.edges, self.edges[1:], strict=False)]

    def track(self, name: Hashable) -> Sequence[float]:
        return self.tracks.get(name) or [0.0] * (len(self.edges) - 1)

    def total(self, name: Hashable) -> float:
        return sum(self.tracks.get(name, ()))


class Timeline:
    def __init__(self) -> None:
        self.width = _FIRST_WIDTH
        self._tracks: dict[Hashable, array[float]] = {}
        self._peaks: set[Hashable] = set()

    def add(self, name: Hashable, start: float, stop: float, amount: float) -> None:
        """Spreads it evenly over that time."""
        if stop >= self.width * BINS or (track := self._tracks.get(name)) is None:
            track = self._track(name, stop)
        width = self.width
        first, last = int(start / width), int(stop / width)
        if first >= last:
            track[last] += amount
            return
        first, start = max(first, 0), max(start, 0)
        rate = amount / (stop - start)
        track[first] += rate * ((first + 1) * width - start)
        for index in range(first + 1, last):
            track[index] += rate * width
        track[last] += rate * (stop - last * width)

    def reach(self, name: Hashable, time: float, level: float) -> None:
        """For a track of each bin's highest level."""
        self._peaks.add(name)
        track, index = self._track(name, time), int(time / self.width)
        track[index] = max(level, track[index])

    def history(self, seconds: float) -> TimelineSnapshot:
        self._stretch(seconds)
        used = max(1, math.ceil(seconds / self.width))
        edges = [index * self.width for index in range(used)]
        return TimelineSnapshot(
            [*edges, max(seconds, 1e-9)], {name: track[:used] for name, track in self._tracks.items()}
        )

    def _track(self, name: Hashable, time: float) -> "array[float]":
        self._stretch(time)
        if name not in self._tracks:
            self._tracks[name] = array("d", bytes(8 * BINS))
        return self._tracks[name]

    def _stretch(self, time: float) -> None:
        while time >= self.width * BINS:
            self.width *= 2
            for name, track in self._tracks.items():
                merge: Callable[[float, float], float] = max if name in self._peaks else add
                track[:] = array("d", map(merge, track[::2], track[1::2])) + array("d", bytes(4 * BINS))
