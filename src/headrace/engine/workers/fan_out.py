"""Takes the pieces of a `flat_map` from its generator, and pauses one that would give more than the budget allows.

A generator cannot leave its process. So a worker with its own copy of the function gives up at the limit, and the item
starts again in the caller, where it can be paused and resumed as often as need be.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.engine.sizes import size_of_all
from headrace.engine.state.draws import GeneratorStates

_LONGEST_STRIDE = 1024  # Pieces between two looks at their size.


class PieceLimits(NamedTuple):
    """How much one item may give before it is paused."""

    item_bytes: float
    slice_bytes: int  # From then on, for each further slice.
    seconds: float


@dataclass
class PausedItem:
    """An item's generator in the middle of its pieces. It takes the item's place among the values that are left."""

    iterator: Iterator[Any]
    taken: int = 0
    size: int = 0
    draws: GeneratorStates | None = None


class Paused(Exception):
    """The item has given `pieces`, and may give more."""

    def __init__(self, pieces: list[Any], item: PausedItem) -> None:
        self.pieces, self.item = pieces, item


def in_slices(function: Callable[..., Any], limits: PieceLimits, *, keyed: bool, skip: bool) -> Callable[..., Any]:
    """Wrap a function so that it returns a list of its pieces, or raises `Paused`. It also takes a `PausedItem`."""

    def call(value: Any, *arguments: Any) -> Any:
        if type(value) is not PausedItem:
            given = function(value, *arguments)
            return given if type(given) is list else take(PausedItem(iter(given)), limits.item_bytes)
        if value.draws:
            value.draws.restore()
        try:
            return take(value, limits.slice_bytes)
        except Paused:
            raise
        except Exception as error:
            if skip:
                raise CannotSkip(value.taken) from error
            raise

    def take(item: PausedItem, most_bytes: float) -> list[Any]:
        pieces, size, stride, deadline = list[Any](), 0, 1, time.perf_counter() + limits.seconds
        while True:
            pieces += (new := list(itertools.islice(item.iterator, stride)))
            if len(new) < stride:
                return pieces
            size += (added := size_of_all(new))
            if size > most_bytes or time.perf_counter() > deadline:
                draws = GeneratorStates() if keyed else None
                raise Paused(pieces, PausedItem(item.iterator, item.taken + len(pieces), item.size + size, draws))
            stride = max(1, min(2 * stride, _LONGEST_STRIDE, limits.slice_bytes * stride // (4 * added + 1)))

    return call


class CannotSkip(Exception):
    """An item has failed whose first pieces cannot be taken back. Its argument is their number."""
