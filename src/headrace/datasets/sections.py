"""Divides a plan's values into sections, fixed runs of its source's positions, so that each can be written anywhere.

    source     | 0 1 2 3 | 4 5 6 7 | 8 9 |     a value belongs to the section of the record that it came from
    this part  |    x    |         |  x  |     one pass reads these records alone, with no pause between them

Where a step depends on all the values before it, a value belongs to the section that the source had reached when it
was made, and a pass starts from the state after the section before.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headrace.datasets.nodes import Node, State, Tap
from headrace.datasets.physical_plan import PhysicalPlan


class Grid(NamedTuple):
    records: int
    each: int  # In a section. It is a whole number of batches.

    @property
    def length(self) -> int:
        """The number of sections. Even an empty source has one, which holds its types."""
        return max(1, -(-self.records // self.each))

    def positions(self, number: int) -> range:
        return range(number * self.each, min((number + 1) * self.each, self.records))


class Sections:
    """A reader of one section after another from `node`, which is the plan's last or one before it.

    Where each section goes on from the one before, `state_after` gives the state after a section, by its number.
    """

    def __init__(
        self, physical_plan: PhysicalPlan, node: Node, grid: Grid, state_after: Callable[[int], State] | None
    ) -> None:
        self._physical_plan, self._node, self._grid, self._state_after = physical_plan, node, grid, state_after
        self._expected = collections.deque[int]()
        self._ahead = collections.deque[tuple[int, float]]()  # In this pass, each with the position at its end.
        self._tap: Tap | None = None
        self._stop: float = 0
        self._ours = 0  # How many of the values in hand are known to be in this section.

    def expect(self, numbers: Sequence[int]) -> None:
        """Note, from any thread, that these sections will be asked for in turn, so that they may be read ahead."""
        self._expected.extend(numbers)

    def begin(self, number: int) -> None:
        while self._expected and self._expected.popleft() != number:
            pass
        if not self._ahead or self._ahead[0][0] != number:
            self._begin_pass(number)
        _, self._stop = self._ahead.popleft()

    def take(self, most: int) -> tuple[list[Any], list[Any]]:
        """Return the section's next keys and values. Fewer than were asked for are its last."""
        assert self._tap
        tap, keys, values = self._tap, list[Any](), list[Any]()
        while len(values) < most and (self._ours or self._look_ahead(tap)):
            names, more = tap.take(min(self._ours, most - len(values)))
            keys += names
            values += more
            self._ours -= len(more)
        return keys, values

    def state(self) -> State:
        """Return the state from which a later pass can go on after what has been taken."""
        return self._tap.mark()() if self._tap and self._state_after else None

    def close(self) -> None:
        if self._tap:
            self._tap.close()

    def _begin_pass(self, first: int) -> None:
        if self._tap:
            self._tap.drain()
        if self._state_after:
            numbers, passed = list(range(first, self._grid.length)), first
        else:
            # Only the source's last section is short, so it must be the last of a pass.
            pairs = itertools.pairwise([first, *self._expected.copy()])
            numbers, passed = [first, *(b for _, b in itertools.takewhile(lambda pair: pair[0] < pair[1], pairs))], 0
            self._physical_plan.keep_to([self._grid.positions(number) for number in numbers])
        stops = [self._grid.each * (passed + count) for count in range(1, len(numbers))]
        self._ahead = collections.deque(zip(numbers, [*stops, math.inf], strict=True))
        state = self._state_after(first - 1) if self._state_after and first else None
        self._tap, self._ours = Tap(self._node, 0, state), 0

    def _look_ahead(self, tap: Tap) -> int:
        # A section that is known to be complete does not wait for the next value, which may be slow or fail.
        if (tap.mark()() or {}).get("position", -1) >= self._stop or not tap.fill():
            return 0
        after, counts = tap.marks(), range(1, tap.in_hand + 1)
        if _reach(after(tap.in_hand)) <= self._stop:
            self._ours = tap.in_hand
        else:
            self._ours = bisect.bisect_right(counts, self._stop, key=lambda count: _reach(after(count)))
        return self._ours


def _reach(state: State) -> int:
    """Return how many records a state has touched, in all the sources together. It never falls."""
    if not state:
        return 0
    if "reach" in state:
        return int(state["reach"])
    if "of" in state:
        return sum(map(_reach, state["of"]))
    if "through" in state:
        return _reach(state["through"])
    return _reach(state["from"]) + 1 if "from" in state else int(state["position"])
