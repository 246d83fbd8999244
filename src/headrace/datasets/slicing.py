"""The nodes for a `take`, a `skip` or a `repeat` that cannot be done by arithmetic on record numbers."""

import contextlib
import functools
import itertools
from collections.abc import Callable

from headrace.datasets.logical_plan import Cutoff, Repeat
from headrace.datasets.nodes import Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.ordering import epoch_of_round
from headrace.engine.workers.base import as_path

_ALL_REACHED = 1 << 62


class CutoffNode:
    """Gives some of its input's values. With `is_pinned` they are those of epoch 0, whichever the epoch is."""

    def __init__(self, node: Node, step: Cutoff, *, is_pinned: bool) -> None:
        self._node, self._step, self._is_pinned = node, step, is_pinned
        self.close, self.wind_down = node.close, node.wind_down

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        (start, stop), count = vars(self._step).values(), state["count"] if state else 0
        with contextlib.closing(Tap(self._node, 0 if self._is_pinned else epoch, state and state["of"][0])) as tap:
            while (stop is None or count < stop) and tap.fill():
                marks, is_skipped = tap.marks(), count < start
                keys, values = tap.take(start - count if is_skipped else tap.in_hand if stop is None else stop - count)
                if not is_skipped:
                    yield StreamChunk(keys, values, functools.partial(_counted, count, marks))
                count += len(keys)
                del values
            tap.drain()


class RepeatNode:
    """Gives its input's values again and again. Each round is another epoch of the input."""

    def __init__(self, node: Node, step: Repeat) -> None:
        self._node, self._times, self.close, self._winding_down = node, step.times, node.close, False

    def wind_down(self) -> None:
        self._winding_down = True
        self._node.wind_down()

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        first, at = (state["round"], state["of"][0]) if state else (0, None)
        self._winding_down = False
        for number in itertools.islice(itertools.count(), first, self._times):
            is_empty = at is None
            with contextlib.closing(self._node.chunks(epoch_of_round(epoch, self._times, number), at)) as chunks:
                for keys, values, after in chunks:
                    named, is_empty = [(number, *as_path(key)) for key in keys], False
                    yield StreamChunk(named, values, functools.partial(_in_round, number, after))
                    del values
            if is_empty or self._winding_down:
                return
            at = None


def _counted(before: int, marks: Callable[[int], State], count: int) -> State:
    return {"count": before + count, "of": [marks(count)]}


def _in_round(number: int, after: Callable[[int], State], count: int) -> State:
    return {"round": number, "of": [after(count)]} | ({"reach": _ALL_REACHED} if number else {})
