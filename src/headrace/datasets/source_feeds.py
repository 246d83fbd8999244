"""The feeds that make a run's tasks of a source's records, in one rank's order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from headrace.datasets.logical_plan import Batch, RandomAccessSource, SourceReader
from headrace.datasets.nodes import State
from headrace.datasets.ordering import Ordering
from headrace.datasets.orders import Mapped, Natural, Order, OrderSegment
from headrace.datasets.selection import record_numbers, view_of
from headrace.datasets.staged import Origins, Pass
from headrace.engine.items import RangePlan
from headrace.engine.plan import Chunk, Group, Stage, Task
from headrace.engine.workers.base import as_path


class Keys(Sequence[Any]):
    """The record at each of some positions, or the group that starts there. Most are never looked at."""

    def __init__(self, order: Order, positions: range, group: int | None) -> None:
        self._order, self._positions, self._group = order, positions, group

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Keys": ...
    def __getitem__(self, index: int | slice) -> Any:
        return Keys(self._order, self._positions[index], self._group) if isinstance(index, slice) else self._all[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all)

    def index(self, *arguments: Any) -> int:
        return self._all.index(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._all,)

    @functools.cached_property
    def _all(self) -> list[Any]:
        if not self._positions:
            return []
        records: list[int] = self._order.records(self._positions[0], self._positions[-1] + (self._group or 1)).tolist()
        if not self._group:
            return records
        groups = []
        for start in range(0, len(records), self._group):
            groups.append(group := Group(records[start : start + 1]))
            group.members = records[start : start + self._group]
        return groups


class _Positions:
    def __init__(self, length: Callable[[], int], least: int, most: int) -> None:
        self._length, self._least, self._most = length, least, most
        self.stopped = False

    @property
    def length(self) -> int:
        return 0 if self.stopped else self._length()

    def task(self, position: int, span: int) -> Task:
        return RangePlan(self._length()).task(position, min(max(span, self._least), self._most))


@dataclass
class SourceFeed:
    """A feed of a source's records, in this rank's order.

    Its state is how many this rank has consumed, and how many each rank did before their number last changed.
    """

    source: RandomAccessSource
    ordering: Ordering
    reader: SourceReader
    batch: Batch | None
    room: float = 1.0  # The share of the reader's task sizes that the budget allows.
    only: Sequence[range] | None = None  # The positions to read, one run after another. States count those alone.
    _plan: _Positions | None = None

    @property
    def stage(self) -> Stage:
        return self.reader.stage

    def wind_down(self) -> None:
        if self._plan:
            self._plan.stopped = True

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def feeding(self, epoch: int, state: State) -> Iterator[Pass]:
        rank, world = self.ordering.place()
        earlier, start = (state["earlier"], state["position"]) if state else ([], 0)
        if state and state["world"] != world:
            earlier, start = [*earlier, [state["world"], start]], 0
        source, ordering, picked = view_of(self.source, self.ordering, epoch)
        layout, shares = picked.layout if picked else source.layout, not state or state.get("shares_blocks", False)
        order = ordering.order(self.source.length, layout, epoch, (rank, world), earlier, shares_blocks=shares)
        marks = {"shares_blocks": True} if shares and layout and ordering.shuffle else {}
        records_of = None if layout else record_numbers(self.source, ordering, epoch)
        order = (order if self.only is None else order.among(self.only)).cut(start)
        if self.batch:
            order = order.cut(0, self.batch.kept(order.length))
        group = self.batch.rows if self.batch else None
        starts, plain = range(0, order.length, group or 1), None if group else order.plain()

        read = Order([OrderSegment(Mapped(order, records_of), range(order.length))]) if records_of else order

        def keys_of(task: Task) -> Sequence[Any]:
            part = slice(task.selection.start, task.selection.stop)
            return plain[part] if plain else Keys(order, starts[part], group)

        def begin(task: Task) -> Chunk:
            keys = keys_of(task)
            if self.reader.by_position:
                return Chunk(keys, starts[task.selection.start : task.selection.stop])
            if records_of:
                records = Keys(read, starts[task.selection.start : task.selection.stop], group)
                return Chunk(keys, [each.members for each in records] if group else list(records))
            return Chunk(keys, [key.members for key in keys] if group else keys)

        def name(key: Any) -> Any:
            """Return what messages call a value: its record in the source, and not its number among those chosen."""
            if isinstance(key, Group) or not (numbers := record_numbers(self.source, ordering, epoch)):
                return self.reader.name(key)
            record = int(numbers(np.array(as_path(key)[:1]))[0])
            return self.reader.name((record, *key[1:]) if isinstance(key, tuple) else record)

        def after(first: int, count: int) -> State:
            position = start + min((first + count) * starts.step, order.length)
            return {"position": position, "world": world, "earlier": [list(each) for each in earlier], **marks}

        plan = self._plan = _Positions(lambda: len(starts), *self._spans())
        self.reader.begin(read, picked)
        try:
            yield Pass(
                plan,
                begin,
                lambda task: Origins(keys_of(task), functools.partial(after, task.selection.start)),
                name,
            )
        finally:
            self.reader.end()

    def _spans(self) -> list[int]:
        """Return the fewest and the most positions in one task."""
        sizes = (self.reader.least_rows, self.reader.most_rows)
        return [max(1, int(rows * self.room) // (self.batch.rows if self.batch else 1)) for rows in sizes]


@dataclass
class UncountedFeed(SourceFeed):
    """A feed of a source's records in their order, whose plan grows as they are read. Its states are its base's."""

    memory: int = 0  # For records that are read ahead.

    @contextlib.contextmanager
    def feeding(self, epoch: int, state: State) -> Iterator[Pass]:
        start, group = state["position"] if state else 0, self.batch.rows if self.batch else None
        growth, step = self.reader.begin_uncounted(start, self.memory), group or 1

        def length() -> int:
            has_ended, known = not growth.coming, max(0, growth.known - start)
            if has_ended and not growth.failed:
                return -(-(self.batch.kept(known) if self.batch else known) // step)
            return known // step + has_ended

        def positions(task: Task) -> range:
            return range(start + task.selection.start * step, start + task.selection.stop * step, step)

        def keys_of(task: Task) -> Sequence[Any]:
            if not group:
                return positions(task)
            stop = max(growth.known, positions(task)[-1] + 1)
            return Keys(Order([OrderSegment(Natural(), range(stop))]), positions(task), group)

        def after(first: int, count: int) -> State:
            return {"position": min(start + (first + count) * step, growth.known), "world": 1, "earlier": []}

        plan = self._plan = _Positions(length, *self._spans())
        try:
            yield Pass(
                plan,
                lambda task: Chunk(keys_of(task), positions(task)),
                lambda task: Origins(keys_of(task), functools.partial(after, task.selection.start)),
                coming=lambda: 0 if plan.stopped else -(-growth.coming // step),
                reached=lambda task: growth.release(positions(task).start),
            )
        finally:
            self.reader.end()
