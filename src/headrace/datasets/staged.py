"""The nodes that run on the engine: a feed and the stages after it, with workers that outlast an epoch.

A feed makes the run's tasks. `SourceFeed` makes them of a source's records, and `NodeFeed` of an earlier node's values.
`StagedNode`, at the end of the file, runs them and knows the state after each result.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, overload

from headrace.datasets.logical_plan import Batch, RandomAccessSource, SourceReader
from headrace.datasets.nodes import Node, State, StreamChunk, StreamChunks, Tap
from headrace.datasets.ordering import Ordering
from headrace.datasets.orders import Order
from headrace.engine.items import RangePlan
from headrace.engine.options import Options
from headrace.engine.plan import Chunk, EndOfSource, Group, Plan, Stage, Task, Work
from headrace.engine.runner import PATIENCE, Run
from headrace.engine.trace import Trace
from headrace.engine.workers.base import as_path


class Origins(NamedTuple):
    """The keys of the values with which a task began, and the state after any number of them."""

    keys: Sequence[Any]
    after: Callable[[int], State]  # So many of them, which may be none.


class Pass(NamedTuple):
    plan: Plan
    begin: Callable[[Task], Chunk]
    origins: Callable[[Task], Origins]  # Asked for tasks in their order.
    name: Callable[[Any], Any] = lambda key: key


class Feed(Protocol):
    @property
    def stage(self) -> Stage: ...

    def feeding(self, epoch: int, state: State) -> contextlib.AbstractContextManager[Pass]: ...

    def wind_down(self) -> None: ...

    def close(self) -> None: ...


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
    def __init__(self, length: int, least: int, most: int) -> None:
        self._plan, self._least, self._most = RangePlan(length), least, most
        self.stopped = False

    @property
    def length(self) -> int:
        return 0 if self.stopped else self._plan.length

    def task(self, position: int, span: int) -> Task:
        return self._plan.task(position, min(max(span, self._least), self._most))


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
        order = self.ordering.order(self.source.length, self.source.layout, epoch, (rank, world), earlier)
        order = (order if self.only is None else order.among(self.only)).cut(start)
        if self.batch:
            order = order.cut(0, self.batch.kept(order.length))
        group = self.batch.rows if self.batch else None
        starts, plain = range(0, order.length, group or 1), None if group else order.plain()

        def keys_of(task: Task) -> Sequence[Any]:
            part = slice(task.selection.start, task.selection.stop)
            return plain[part] if plain else Keys(order, starts[part], group)

        def begin(task: Task) -> Chunk:
            keys = keys_of(task)
            if self.reader.by_position:
                return Chunk(keys, starts[task.selection.start : task.selection.stop])
            return Chunk(keys, [key.members for key in keys] if group else keys)

        def after(first: int, count: int) -> State:
            position = start + min((first + count) * starts.step, order.length)
            return {"position": position, "world": world, "earlier": [list(each) for each in earlier]}

        spans = (
            max(1, int(rows * self.room) // starts.step) for rows in (self.reader.least_rows, self.reader.most_rows)
        )
        plan = self._plan = _Positions(len(starts), *spans)
        self.reader.begin(order)
        try:
            yield Pass(
                plan,
                begin,
                lambda task: Origins(keys_of(task), functools.partial(after, task.selection.start)),
                self.reader.name,
            )
        finally:
            self.reader.end()


class _Endless:
    length = None

    def task(self, position: int, span: int) -> Task:
        return Task(f"{position}-{position + span}", range(position, position + span), span)


class _Pulled(NamedTuple):
    start: int
    keys: Sequence[Any]
    after: Callable[[int], State]


class NodeFeed:
    """A feed of an earlier node's values, which the caller's thread takes as this run's first stage."""

    def __init__(self, node: Node, name: str) -> None:
        self._node, self.close, self.wind_down = node, node.close, node.wind_down
        self._pull: Callable[[int], Any] | None = None
        self.stage = Stage(
            name, self._next, "keyed", memory=0, executor="inline", builtin=True, lends_values=name == "mix"
        )

    def _next(self, position: int) -> Any:
        assert self._pull
        return self._pull(position)

    @contextlib.contextmanager
    def feeding(self, epoch: int, state: State) -> Iterator[Pass]:
        tap, pulled = Tap(self._node, epoch, state), collections.deque[_Pulled]()
        pending, problems = collections.deque[tuple[Any, Any]](), list[Exception]()

        def pull(position: int) -> tuple[Any, Any]:
            if not pending:
                try:
                    more = not problems and tap.fill()
                except Exception as error:  # It is raised after the values that came before it.
                    more = False
                    problems.append(error)
                if not more:
                    raise EndOfSource
                after = tap.marks()
                keys, values = tap.take(tap.in_hand)
                pulled.append(_Pulled(position, keys, after))
                pending.extend(zip(keys, values, strict=True))
            return pending.popleft()

        def origins(task: Task) -> Origins:
            start, stop = task.selection.start, task.selection.stop
            while pulled[0].start + len(pulled[0].keys) <= start:
                pulled.popleft()
            parts = [each for each in pulled if each.start < stop]
            keys = [key for each in parts for key in each.keys[max(0, start - each.start) : stop - each.start]]
            return Origins(keys, functools.partial(_after_pulled, parts, start))

        self._pull = pull
        try:
            yield Pass(_Endless(), lambda task: Chunk(task.selection, task.selection), origins)
        finally:
            self._pull = None
            tap.close()
        if problems:
            raise problems[0]


def _after_pulled(parts: Sequence[_Pulled], start: int, count: int) -> State:
    part = next(each for each in parts if start + count <= each.start + len(each.keys))
    return part.after(start + count - part.start)


class StagedNode:
    """A node that passes a feed's values through stages, in one run of the engine.

    Its state is its feed's. After a `flat_map` it is the feed's before a value, and that value's last piece used.
    """

    options: Options
    trace: Trace

    def __init__(self, feed: Feed, seed: tuple[int, ...], fixed_memory: int = 0, *, traced: bool = False) -> None:
        """With `traced`, the state after a piece also has the feed's after the value that it is from."""
        self.feed, self.fixed_memory, self._seed, self._traced = feed, fixed_memory, seed, traced
        self.stages: list[Stage] = [feed.stage]
        self.draw_seeds: list[int] | None = None  # For the global generators, from the first pass on.
        self._drew = False
        self._run: Run | None = None

    @property
    def draws(self) -> bool:
        """Whether any of its stages draws from a global generator."""
        return self._drew or bool(self._run and self._run.draws)

    def chunks(self, epoch: int, state: State) -> StreamChunks:
        depth = sum(stage.kind == "flat_map" for stage in self.stages)
        used = None
        if depth and state:
            state, used = state["from"], tuple(state["piece"])
        if self._run and (stage := self._run.outdated()):
            self._stop()
            self.trace.note(f"Stage {stage} gets new workers whenever something that it reads changes between epochs.")
        with self.feed.feeding(epoch, state) as feeding:
            work = Work(
                feeding.plan,
                self.stages,
                feeding.begin,
                fixed_memory=self.fixed_memory,
                seed=(*self._seed, epoch),
                draw_seeds=self.draw_seeds or (),
                repeats=True,
                name=feeding.name,
            )
            run = self._run = self._run or Run(work, self.options, self.trace)
            self.draw_seeds = run.draw_seeds = list(self.draw_seeds or run.draw_seeds)
            try:
                with contextlib.closing(run.results(work)) as results:
                    for task, chunk in results:
                        keys, values = chunk.keys, list(chunk.values)
                        del chunk
                        if not values:
                            continue
                        origins = feeding.origins(task)
                        if used is not None and task.selection.start == 0:
                            count = _count_used(keys, (*as_path(origins.keys[0]), *used), depth)
                            keys, values = keys[count:], values[count:]
                        if values:
                            yield StreamChunk(
                                keys, values, functools.partial(_after, origins, keys, depth, self._traced)
                            )
                        del values
            except BaseException:
                self._stop()
                raise

    def wake(self) -> None:
        """Have the run start on tasks that its feed has added."""
        if self._run:
            self._run.wake()

    def wind_down(self) -> None:
        self.feed.wind_down()

    def close(self) -> None:
        self._stop()
        self.feed.close()

    def _stop(self) -> None:
        self._drew, run, self._run = self.draws, self._run, None
        if run:
            run.close(PATIENCE)


def _count_used(keys: Sequence[Any], last: tuple[Any, ...], depth: int) -> int:
    return sum(key[:-depth] == last[:-depth] and key <= last for key in keys)


def _after(origins: Origins, keys: Sequence[Any], depth: int, traced: bool, count: int) -> State:
    key = keys[count - 1]
    if not depth:
        return origins.after(origins.keys.index(key) + 1)
    place = origins.keys.index(key[:-depth] if isinstance(origins.keys[0], tuple) else key[0])
    state = {"from": origins.after(place), "piece": list(key[-depth:])}
    return state | {"through": origins.after(place + 1)} if traced else state
