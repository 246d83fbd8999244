"""Keeps amounts over a run's time in a fixed number of bins, and divides each stage's time into states."""

import math
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import add
from typing import NamedTuple

BINS = 512
_FIRST_BIN_SECONDS = 1 / 64
_STATES = ("busy", "moving", "startup", "starved", "blocked", "idle")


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
    """Named tracks of amounts, bin by bin. When the run outgrows the bins, neighbours merge."""

    def __init__(self) -> None:
        self.width = _FIRST_BIN_SECONDS
        self._tracks: dict[Hashable, array[float]] = {}
        self._peaks: set[Hashable] = set()

    def add(self, name: Hashable, start: float, stop: float, amount: float) -> None:
        """Spread an amount evenly over that time."""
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
        """Note a level, on a track that keeps each bin's highest."""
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


def stage_states(history: TimelineSnapshot, active: Sequence[tuple[float, float]]) -> list[dict[str, list[float]]]:
    """Return each stage's seconds in each state and bin. `active` has when its first job began, and its last ended.

    The tracks `(stage, "workers")`, `(stage, "inside")` and `(stage, "moving")` hold the worker-seconds that a stage
    had, spent in its function, and spent handing jobs over. `"consumer"` holds those for which the caller held results.

    The time that is left is spent waiting for whatever is busiest. If that comes earlier the stage is starved, and if
    later it is blocked. Before its first job it is starved, unless nothing runs yet. After its last it is idle.
    """
    stages, widths = range(len(active)), history.widths
    found = [{state: [0.0] * len(widths) for state in _STATES} for _ in stages]
    tracks = [[history.track((stage, name)) for name in ("workers", "inside", "moving")] for stage in stages]
    consumer, causes = history.track("consumer"), ["starved" if stage else "blocked" for stage in stages]
    for at, (start, width) in enumerate(zip(history.edges, widths, strict=False)):
        # Jobs outlast a change to fewer workers.
        rooms = [max(workers[at], inside[at] + moving[at], 1e-12) for workers, inside, moving in tracks]
        loads = [(inside[at] + moving[at]) / room for (_, inside, moving), room in zip(tracks, rooms, strict=True)]
        loads.append(consumer[at] / width)
        for stage, (began, ended) in enumerate(active):
            (_, inside, moving), seconds, scale = tracks[stage], found[stage], width / rooms[stage]
            earlier, later = max(loads[:stage], default=0), max(loads[stage + 1 :])
            if earlier or later:
                causes[stage] = "starved" if earlier > later else "blocked"
            if start >= ended:
                state = "idle"
            elif start < began:
                state = "starved" if earlier > 0.1 else "startup"
            else:
                state = causes[stage]
            seconds["busy"][at], seconds["moving"][at] = inside[at] * scale, moving[at] * scale
            seconds[state][at] = width * (1 - loads[stage])
    return found
