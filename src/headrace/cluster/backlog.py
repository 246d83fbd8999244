"""Decides which positions a worker gets next. No I/O and no clock.

Each worker keeps to a stretch of its own, since neighbours share what is read ahead and decoded. One that has run out
takes the far half of the longest.
"""

from collections.abc import Hashable

_GROUP_SECONDS = 1.0
_GROUPS = 3  # In a worker's window: one that runs, one that waits, and one that is on its way.


class Backlog:
    """The numbers below `length` that no worker has yet. With `in_order`, one worker at a time gets them."""

    def __init__(self, length: int, *, in_order: bool = False) -> None:
        self.left, self._in_order = length, in_order
        self._free = [range(length)] if length else []
        self._stretches: dict[Hashable, range] = {}

    def take(self, worker: Hashable, most: int) -> range:
        """Return a worker's next positions, or an empty range where there is nothing for it."""
        if not self._stretches.get(worker) and (found := self._find(worker)):
            self._stretches[worker] = found
        if not (stretch := self._stretches.get(worker)):
            return range(0)
        self._stretches[worker] = stretch[most:]
        self.left -= len(stretch[:most])
        return stretch[:most]

    def give_back(self, worker: Hashable, unfinished: list[range]) -> None:
        """Take back the positions of a worker that has gone."""
        self.left += sum(map(len, unfinished))
        self._free += filter(None, [*unfinished, self._stretches.pop(worker, None)])
        self._free.sort(key=lambda stretch: stretch.start)

    def _find(self, worker: Hashable) -> range | None:
        if self._in_order and self._stretches.keys() - {worker}:
            return None
        if self._free or not self._stretches:
            return self._free.pop(0) if self._free else None
        owner = max(self._stretches, key=lambda owner: len(self._stretches[owner]))
        stretch = self._stretches[owner]
        self._stretches[owner] = stretch[: len(stretch) // 2]
        return stretch[len(stretch) // 2 :]


def next_group(*, held: int, cpus: int, memory_estimate: int, rate: float, fair: float) -> int:
    """Return how many positions to send to a worker that holds `held`, or zero where its window is full.

    `memory_estimate` is what its engine would keep in flight, `rate` what it does in a second, and `fair` its share of
    all that is not done. Near the end that share is the limit, so that all end together.
    """
    window = max(cpus + 1, min(max(2 * memory_estimate, int(_GROUPS * _GROUP_SECONDS * rate)), int(fair / 2)))
    size = max(1, window // _GROUPS)
    return size if held + size <= window else 0
