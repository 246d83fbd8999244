"""Draws each value from one of several pipelines, by weight. The draws depend on the seed and the step alone."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from headrace.datasets.logical_plan import Mixture
from headrace.datasets.nodes import Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.permutation import Indices, fractions, key_of
from headrace.engine.workers.base import as_path


def draws(mixture: Mixture, ended: Collection[int], start: int, stop: int) -> Indices:
    """Return which pipeline each step is drawn from. Saved states rest on this."""
    bounds = np.cumsum([0.0 if index in ended else weight for index, weight in enumerate(mixture.weights)])
    return np.searchsorted(bounds / bounds[-1], fractions(key_of(mixture.seed, "mix"), start, stop), side="right")


def _first_beyond(drawn: Indices, counts: Sequence[int]) -> int:
    """Return the first step that draws on a pipeline after its count is used up, or else the number of steps."""
    beyond = [np.flatnonzero(drawn == index)[count : count + 1] for index, count in enumerate(counts)]
    return int(np.concatenate(beyond).min(initial=len(drawn)))


def mixed_length(mixture: Mixture, lengths: Sequence[int]) -> int:
    if mixture.until == "all":
        return sum(lengths)
    step, left = 0, np.array(lengths)
    while True:
        drawn = draws(mixture, (), step, step + min(int(left.sum()) + 1, 1 << 20))
        counts = np.bincount(drawn, minlength=len(left))
        if (counts > left).any():
            return step + _first_beyond(drawn, left.tolist())
        step, left = step + len(drawn), left - counts


class MixNode:
    def __init__(self, nodes: Sequence[Node], mixture: Mixture, note: Callable[[str], object]) -> None:
        self._nodes, self._mixture, self._note = nodes, mixture, note
        self._winding_down = False

    def wind_down(self) -> None:
        self._winding_down = True
        for node in self._nodes:
            node.wind_down()

    def close(self) -> None:
        for node in self._nodes:
            node.close()

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        state = state or {"step": 0, "ended": [], "of": [None] * len(self._nodes)}
        self._winding_down = False
        step, ended, reach = state["step"], list(state["ended"]), 16
        with contextlib.ExitStack() as stack:
            taps = [
                stack.enter_context(contextlib.closing(Tap(node, epoch, each)))
                for node, each in zip(self._nodes, state["of"], strict=True)
            ]
            while len(ended) < len(taps):
                drawn = draws(self._mixture, ended, step, step + reach)
                if self._winding_down or not taps[drawn[0]].fill():
                    if self._winding_down or self._mixture.until == "first":
                        if not self._winding_down:
                            self._note(
                                f'The mix ended when its pipeline {drawn[0]} did. until="all" goes on with the rest.'
                            )
                        for tap in taps:
                            tap.drain()
                        return
                    ended = [*ended, int(drawn[0])]
                    continue
                # Only what is in hand is taken, so the mix holds no more than its pipelines' budgets allow for.
                drawn = drawn[: _first_beyond(drawn, [tap.in_hand for tap in taps])]
                after = functools.partial(_mixed, step, ended, drawn, [tap.marks() for tap in taps])
                counts = np.bincount(drawn, minlength=len(taps)).tolist()
                taken = [zip(*tap.take(count), strict=True) for tap, count in zip(taps, counts, strict=True)]
                pairs = [(index, *next(taken[index])) for index in drawn.tolist()]
                step, reach = step + len(drawn), max(16, 4 * len(drawn))
                yield StreamChunk(
                    [(index, *as_path(key)) for index, key, _ in pairs], [each[2] for each in pairs], after
                )


def _mixed(step: int, ended: list[int], drawn: Indices, marks: Sequence[Callable[[int], State]], count: int) -> State:
    counts = np.bincount(drawn[:count], minlength=len(marks)).tolist()
    return {"step": step + count, "ended": list(ended), "of": [mark(n) for mark, n in zip(marks, counts, strict=True)]}
