"""Reads a stream's splits ahead and in parallel, and gives their rows in an order that never depends on timing.

    in order    a a a a a | b b b | c c c c        the later splits are read ahead, as far as memory allows
    shuffled    c c a a b b c c a a a              up to eight splits, in a shuffled order, take turns of 32 rows

Each read is one task of an engine run. Ranks divide the splits. Where there are fewer splits than ranks, each rank
reads them all, and `StrideNode` keeps its share of the rows.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from headrace.datasets.logical_plan import LogicalPlan, PlanSource, SplitSource
from headrace.datasets.nodes import Mark, Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.ordering import Ordering
from headrace.datasets.staged import Origins, Pass, StagedNode
from headrace.engine.plan import Chunk, Executor, Stage, Task
from headrace.engine.sizes import size_of_all
from headrace.engine.workers.base import describe
from headrace.errors import HeadraceError, InputError, StageError

_SIDE_BY_SIDE, _TURN_ROWS = 8, 32  # Saved states rest on these two.
_MOST_OPEN = 16
_GROWING_POSITIONS = 64  # Journals rest on this, and on how they grow.
_READ_BYTES, _READ_SECONDS = 1 << 20, 0.01


def divides_splits(source: SplitSource, ordering: Ordering) -> bool:
    """Tell whether each rank has splits of its own, rather than a share of every split's rows."""
    return 1 < ordering.place()[1] <= source.length


def positions_of(plan: LogicalPlan, source: PlanSource, ordering: Ordering) -> int:
    """Return how many positions a write of `plan` cuts one of its sources into. See `reach_in` for a stream's."""
    if not isinstance(source, SplitSource):
        return ordering.count(source.length, *ordering.place())
    return _GROWING_POSITIONS if plan.sequential() else source.length


def reach_in(plan: LogicalPlan) -> Callable[[int, int], int]:
    """Return a function from the splits begun and the rows given to the positions that a write has reached.

    Where splits can be written apart, each is a position. Otherwise the number of rows is not known, so each position
    holds a quarter more than the one before it, and a kill loses at most that share of the work.
    """
    if not plan.sequential():
        return lambda splits, _: splits
    return lambda _, rows: min(_GROWING_POSITIONS, 1 + int(3 * math.log2(1 + rows / 64)))


class _Read(NamedTuple):
    """The chunks that one task has read from a split."""

    rows: list[Any]
    ends: list[int]  # Where each chunk ends among the rows, after a zero.
    states: list[State]  # The source's state at each of those.
    size: int
    is_last: bool
    problem: Exception | None  # What came after the rows.


class _Bookmark(NamedTuple):
    """A place in a split."""

    position: int  # Of the split, in this rank's order.
    state: State = None
    skip: int = 0  # The rows after `state` that have been given too.
    rows: int = 0  # All that have been given.


class _OpenSplit:
    """A split that is being read. Only `read` runs on a worker, and only one call at a time."""

    def __init__(self, number: int, bookmark: _Bookmark, chunks: Iterator[tuple[list[Any], State]]) -> None:
        self.number, self.bookmark, self.is_awaited, self.ended = number, bookmark, False, False
        self.reads, self.at = collections.deque[_Read](), bookmark.skip  # `at` is a place in the first of them.
        self._chunks, self._state = chunks, bookmark.state

    def read(self) -> _Read:
        rows, ends, states, size = list[Any](), [0], [self._state], 0
        deadline, is_last, problem = time.perf_counter() + _READ_SECONDS, True, None
        try:
            for chunk, after in self._chunks:
                self._state = _stored(after)
                rows += chunk
                ends.append(len(rows))
                states.append(self._state)
                if (size := size + size_of_all(chunk)) >= _READ_BYTES or time.perf_counter() > deadline:
                    is_last = False
                    break
        except Exception as error:
            problem = error
        return _Read(rows, ends, states, size, is_last, problem)

    def close(self) -> None:
        if isinstance(self._chunks, Generator):
            with contextlib.suppress(ValueError):  # A thread is still in it.
                self._chunks.close()


class SplitFeed:
    """The feed of a stream's run: one task for each read that has been asked for. It is its own growing plan."""

    only: Sequence[range] | None = None  # The positions of the splits to read, where a write needs only some.

    def __init__(self, source: SplitSource) -> None:
        self.asked: dict[int, _OpenSplit] = {}  # By the position of the task.
        self.length = 0
        executor: Executor = "inline" if source.is_users_code else "thread"
        self.stage = Stage(
            "read", self._read, memory=0, executor=executor, builtin=True, calls_user=source.is_users_code
        )

    def ask(self, split: _OpenSplit) -> None:
        self.asked[self.length], split.is_awaited = split, True
        self.length += 1

    def task(self, position: int, span: int) -> Task:
        return Task(str(position), range(position, position + 1))

    @contextlib.contextmanager
    def feeding(self, epoch: int, state: State) -> Iterator[Pass]:
        yield Pass(
            self,
            lambda task: Chunk(task.selection, task.selection),
            lambda task: Origins(task.selection, lambda _: None),
        )

    def wind_down(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _read(self, position: int) -> _Read:
        return self.asked[position].read()


class StreamNode:
    """Gives a stream's rows. Its state holds a bookmark in each split that is taking turns, and how many have begun.

    `reads` runs a `SplitFeed`, and its fixed memory is what may be held in rows that were read ahead. For a write,
    `reach` is given the splits begun and the rows given, and returns how far the source counts as read.
    """

    def __init__(
        self, source: SplitSource, ordering: Ordering, reads: StagedNode, reach: Callable[[int, int], int] | None
    ) -> None:
        assert isinstance(reads.feed, SplitFeed)
        self._source, self._ordering, self._reads, self._feed, self._reach = source, ordering, reads, reads.feed, reach
        self.close = reads.close
        self._winding_down, self._largest_read = False, 0

    def wind_down(self) -> None:
        self._winding_down = True

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        numbers, feed = self._split_numbers(epoch), self._feed
        width, turn = (_SIDE_BY_SIDE, _TURN_ROWS) if self._ordering.shuffle and len(numbers) > 1 else (1, None)

        def opened(bookmark: _Bookmark) -> _OpenSplit:
            number = numbers[bookmark.position]
            return _OpenSplit(number, bookmark, self._source.read(number, _stored(bookmark.state), epoch))

        begun, given, left = (state["begun"], state["rows"], state["left"]) if state else (0, 0, turn)
        active = collections.deque(opened(_Bookmark(*each)) for each in (state["open"] if state else ()))
        ahead = collections.deque[_OpenSplit]()
        self._winding_down, feed.length, feed.asked = False, 0, {}
        results = self._reads.chunks(epoch, None)
        try:
            while not self._winding_down:
                while len(active) + len(ahead) < _MOST_OPEN and begun + len(ahead) < len(numbers):
                    ahead.append(opened(_Bookmark(begun + len(ahead))))
                while len(active) < width and ahead:
                    active.append(ahead.popleft())
                    begun += 1
                if not active:
                    break
                if left == 0:
                    active.rotate(-1)
                    left = turn
                if not (read := self._next_read(split := active[0], [*active, *ahead], results)):
                    active.popleft()
                    left = turn
                    continue
                start, stop = split.at, min(len(read.rows), split.at + (left or len(read.rows)))
                at = functools.partial(_moved_on, split.bookmark, read.ends, read.states, start)
                others = [each.bookmark for each in active][1:]
                after = functools.partial(self._state_after, at, others, begun, given, left)
                keys = self._keys(split, stop - start)
                values, read.rows[start:stop] = read.rows[start:stop], [None] * (stop - start)
                split.at, split.bookmark = stop, at(stop - start)
                given, left = given + len(values), left and left - len(values)
                yield StreamChunk(keys, values, after)
                del values
            collections.deque(results, maxlen=0)  # A run that reaches its end keeps its workers.
        finally:
            results.close()
            feed.asked = {}
            for split in (*active, *ahead):
                split.close()

    def _split_numbers(self, epoch: int) -> list[int]:
        """Return which splits this rank reads, in their order. No split is dropped to make the shares equal."""
        ordering = self._ordering
        place = ordering.place() if divides_splits(self._source, ordering) else (0, 1)
        whole = dataclasses.replace(ordering, shard=None, fixed_share=ordering.fixed_share and place[1] > 1)
        order = whole.order(self._source.length, None, epoch, place, ())
        order = order if self._feed.only is None else order.among(self._feed.only)
        numbers: list[int] = order.records(0, order.length).tolist()
        return numbers

    def _next_read(self, split: _OpenSplit, splits: Sequence[_OpenSplit], results: StreamChunks) -> _Read | None:
        """Return the read that holds a split's next row, or None at its end. Others are read ahead meanwhile."""
        while True:
            while split.reads and split.at >= len(split.reads[0].rows):
                used = split.reads.popleft()
                split.at -= len(used.rows)
                if used.problem:
                    self._fail(split, used.problem)
            if split.reads:
                return split.reads[0]
            if split.ended:
                if split.at:
                    raise InputError(f"{self._source!r} cannot be resumed, because it has fewer rows than it had.")
                return None
            self._ask_for_reads(splits)
            (position,), (read,), _ = next(results)
            reader = self._feed.asked.pop(position)
            reader.reads.append(read)
            reader.is_awaited, reader.ended = False, read.is_last
            self._largest_read = max(self._largest_read, read.size, 1)
            if not self._source.is_users_code:
                self._ask_for_reads(splits)

    def _ask_for_reads(self, splits: Sequence[_OpenSplit]) -> None:
        """Ask for the first split's next read if it has none, and for the others' while there is room for them."""
        each = self._largest_read or math.inf
        held = sum(read.size for split in splits for read in split.reads)
        room = self._reads.fixed_memory - held - len(self._feed.asked) * self._largest_read
        for split in splits:
            is_needed = split is splits[0] and not split.reads
            if not split.is_awaited and not split.ended and (is_needed or room >= each):
                self._feed.ask(split)
                room -= self._largest_read
        self._reads.wake()

    def _fail(self, split: _OpenSplit, problem: Exception) -> None:
        if isinstance(problem, HeadraceError):
            raise problem
        where = f" of split {split.number}" * (self._source.length > 1)
        raise StageError(
            f"Reading {self._source!r} failed at row {split.bookmark.rows:,}{where}: {describe(problem)}"
        ) from problem

    def _keys(self, split: _OpenSplit, count: int) -> Sequence[Any]:
        rows = range(split.bookmark.rows, split.bookmark.rows + count)
        return rows if self._source.length == 1 else [(split.number, row) for row in rows]

    def _state_after(
        self,
        at: Callable[[int], _Bookmark],
        others: list[_Bookmark],
        begun: int,
        given: int,
        left: int | None,
        count: int,
    ) -> State:
        bookmarks = [list(each) for each in (at(count), *others)]
        state = {"open": bookmarks, "begun": begun, "rows": given + count, "left": left and left - count}
        return state | {"reach": self._reach(begun, given + count)} if self._reach else state


def _moved_on(bookmark: _Bookmark, ends: list[int], states: list[State], start: int, count: int) -> _Bookmark:
    chunk = bisect.bisect_right(ends, start + count) - 1
    return _Bookmark(bookmark.position, states[chunk], start + count - ends[chunk], bookmark.rows + count)


def _stored(state: State) -> State:
    """Return a copy of a source's state, as it would come back from a checkpoint."""
    try:
        return state if type(state) in (int, str) else json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise InputError(f"A stream's state must be JSON values, and {state!r:.80} is not: {error}.") from None


class StrideNode:
    """Deals its input's rows to the ranks in rounds, and keeps this rank's. Its state is its input's after a round."""

    def __init__(self, node: Node, source: SplitSource | None, ordering: Ordering) -> None:
        self._node, self._source, self._ordering = node, source, ordering
        self.close, self.wind_down = node.close, node.wind_down

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        rank, world = self._ordering.place()
        if world == 1 or (self._source and divides_splits(self._source, self._ordering)):
            yield from self._node.chunks(epoch, state)
            return
        dealt, ours = 0, list[tuple[Any, Any]]()  # In the round that is under way.
        with contextlib.closing(Tap(self._node, epoch, state)) as tap:
            while tap.fill():
                marks, (keys, values) = tap.marks(), tap.take(tap.in_hand)
                share = slice((rank - dealt) % world, None, world)
                ours += zip(keys[share], values[share], strict=True)
                round_ends = range(world - dealt, len(values) + 1, world)
                dealt = (dealt + len(values)) % world
                if round_ends:
                    whole, ours = ours[: len(round_ends)], ours[len(round_ends) :]
                    after = functools.partial(_after_round, marks, round_ends)
                    yield StreamChunk([key for key, _ in whole], [value for _, value in whole], after)
            if ours and self._ordering.count(dealt, rank, world):
                end: Mark = tap.mark()
                yield StreamChunk([ours[0][0]], [ours[0][1]], lambda _: end())


def _after_round(marks: Callable[[int], State], round_ends: range, count: int) -> State:
    return marks(round_ends[count - 1])
