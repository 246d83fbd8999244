"""The interface between the nodes of a plan: chunks of values, with the state after any one value on demand."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol

from headrace.errors import HeadraceError

State = Any  # Plain JSON types. None is the start of an epoch.
Seeds = list[list[int] | None] | None  # For the global generators, of each run of a plan.
Mark = Callable[[], State]  # Holds keys and counts, never values.


class StreamChunk(NamedTuple):
    keys: Sequence[Any]
    values: list[Any]  # At least one.
    after: Callable[[int], State]  # The state once so many of them, one or more, have been consumed.


class Cursor(NamedTuple):
    """A place in an epoch: the last node's state, and how many of the values after it have been consumed too."""

    at: State = None
    skip: int = 0
    peers: list[list[Any]] | None = None  # Every rank's `at`, `skip` and seeds, where they keep in step.


StreamChunks = Generator[StreamChunk, None, None]


class Node(Protocol):
    def chunks(self, epoch: int, state: State) -> StreamChunks:
        """Yield the rest of an epoch. Workers are kept for the next only if it reaches its end."""

    def wind_down(self) -> None:
        """Begin no more work in this pass, so that it soon reaches its end."""

    def close(self) -> None: ...


def drain(node: Node, chunks: StreamChunks) -> None:
    """End a pass early and keep its workers. What was read ahead is thrown away, and so are its faults."""
    if inspect.getgeneratorstate(chunks) == inspect.GEN_SUSPENDED:
        node.wind_down()
        with contextlib.suppress(HeadraceError):
            collections.deque(chunks, maxlen=0)


class Tap:
    """A reader of a node that takes its values in any amounts, and knows the state after them."""

    def __init__(self, node: Node, epoch: int, state: State) -> None:
        self._node, self._chunks, self._at = node, node.chunks(epoch, state), 0
        self._before: Mark = lambda: state
        self._chunk = StreamChunk((), [], lambda _: state)

    @property
    def in_hand(self) -> int:
        return len(self._chunk.values) - self._at

    def fill(self) -> bool:
        """Wait until there is a value in hand, and return False if the node has ended instead."""
        if not self.in_hand:
            self._before, self._at = self.mark(), 0
            self._chunk = empty = StreamChunk((), [], lambda _: None)  # The last one's memory goes to the next.
            chunk = next(self._chunks, empty)
            self._chunk = chunk._replace(keys=list(chunk.keys))
        return bool(self.in_hand)

    def take(self, most: int) -> tuple[Sequence[Any], list[Any]]:
        """Return the keys and the values of up to `most` of those in hand."""
        start, self._at = self._at, min(self._at + most, len(self._chunk.values))
        return self._chunk.keys[start : self._at], self._chunk.values[start : self._at]

    def peek(self) -> tuple[Sequence[Any], list[Any]]:
        """Return the keys and the values in hand, and leave them there."""
        return self._chunk.keys[self._at :], self._chunk.values[self._at :]

    def mark(self) -> Mark:
        """Return a function that gives the state after all that has been taken so far."""
        after, at = self._chunk.after, self._at
        return (lambda: after(at)) if at else self._before

    def marks(self) -> Callable[[int], State]:
        """Return a function that gives the state after so many more of those in hand, which may be none."""
        after, at, now = self._chunk.after, self._at, self.mark()
        return lambda more: after(at + more) if more else now()

    def drain(self) -> None:
        drain(self._node, self._chunks)

    def close(self) -> None:
        self._chunks.close()
