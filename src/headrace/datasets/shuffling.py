"""Shuffles values that can only be had in order, as after `flat_map`, `pack` or a stream, one window at a time.

The window's values are not stored in a state. It records the input's state before the window and how many of the window
were given, so a resume reads that one window again, and a state stays small.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from headrace.datasets.nodes import Mark, Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.permutation import key_of, shuffled
from headrace.engine.sizes import size_of_all
from headrace.errors import BudgetError
from headrace.units import count, format_size

_PIECES = 64  # A window is given out in so many pieces, and after each the next window takes as many values.


class _ShuffleBuffer:
    """The values that are shuffled together, with the input's state before and after them."""

    def __init__(self, before: Mark) -> None:
        self.before = self.after = before
        self.keys, self.values, self.size = list[Any](), list[Any](), 0
        self.problem: Exception | None = None  # It is raised when this window's turn comes.


class ShuffleNode:
    """Gives each run of `window` values in a shuffled order. The next window fills as this one empties.

    `memory` is what a window may hold, and `ask_for` words the advice to raise the budget by so many bytes.
    """

    first_epoch = 0  # Earlier ones keep their order.

    def __init__(
        self, node: Node, window: int, seed: tuple[int | str, ...], memory: int, ask_for: Callable[[int], str]
    ) -> None:
        self._node, self._window, self._seed, self._memory, self._ask_for = node, window, seed, memory, ask_for
        self.close, self._winding_down = node.close, False

    def wind_down(self) -> None:
        self._winding_down = True
        self._node.wind_down()

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        if epoch < self.first_epoch:
            yield from self._node.chunks(epoch, state)
            return
        before, number, used = (state["from"], state["window"], state["used"]) if state else (None, 0, 0)
        self._winding_down, piece = False, -(-self._window // _PIECES)
        with contextlib.closing(Tap(self._node, epoch, before)) as tap:
            following = _ShuffleBuffer(tap.mark())
            while not self._winding_down:
                self._fill(window := following, tap, self._window)
                if window.problem:
                    raise window.problem
                if not window.values:
                    return
                following = _ShuffleBuffer(window.after)
                order = shuffled(len(window.values), key_of(*self._seed, epoch, "window", number)).tolist()
                for start in range(used, len(order), piece):
                    places, values = order[start : start + piece], window.values
                    after = functools.partial(_after, window.before, window.after, number, len(order), start)
                    chunk = StreamChunk([window.keys[at] for at in places], [values[at] for at in places], after)
                    for at in places:
                        values[at] = None
                    yield chunk
                    del chunk
                    if self._winding_down:
                        break
                    self._fill(following, tap, len(following.values) + len(places))
                number, used = number + 1, 0
            tap.drain()

    def _fill(self, window: _ShuffleBuffer, tap: Tap, wanted: int) -> None:
        try:
            while not window.problem and len(window.values) < wanted and tap.fill():
                keys, values = tap.take(wanted - len(window.values))
                window.keys += keys
                window.values += values
                window.after, window.size = tap.mark(), window.size + size_of_all(values)
                if window.size > self._memory:
                    raise self._refusal(window)
        except Exception as error:
            window.problem = error

    def _refusal(self, window: _ShuffleBuffer) -> BudgetError:
        needed = window.size * self._window // len(window.values)
        fitting = max(1, 9 * self._window * self._memory // (10 * needed))
        return BudgetError(
            f"A shuffle window of {count(self._window, 'value')} takes about {format_size(needed)}, and the budget has "
            f"room for {format_size(self._memory)}. {self._ask_for(needed - self._memory)}; or "
            f"shuffle(window={fitting}), which changes the order."
        )


def _after(before: Mark, after: Mark, number: int, length: int, start: int, count: int) -> State:
    if start + count == length:
        return {"from": after(), "window": number + 1, "used": 0}
    return {"from": before(), "window": number, "used": start + count}
