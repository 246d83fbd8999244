"""The nodes that run on the engine: a feed and the stages after it, with workers that outlast an epoch.

A feed makes the run's tasks. `NodeFeed` makes them of an earlier node's values, and `source_feeds.py` of records.
`StagedNode`, at the end of the file, runs them and knows the state after each result.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from headrace.datasets.nodes import Node, State, StreamChunk, StreamChunks, Tap
from headrace.engine.options import Options
from headrace.engine.plan import Chunk, EndOfSource, Plan, Stage, Task, Work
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
    coming: Callable[[], int] = lambda: 0  # As for `Work`.
    reached: Callable[[Task], None] = lambda task: None  # Told of a task once all earlier ones are done with.


class Feed(Protocol):
    @property
    def stage(self) -> Stage: ...

    def feeding(self, epoch: int, state: State) -> contextlib.AbstractContextManager[Pass]: ...

    def wind_down(self) -> None: ...

    def close(self) -> None: ...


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
                coming=feeding.coming,
                name=feeding.name,
            )
            run = self._run = self._run or Run(work, self.options, self.trace)
            self.draw_seeds = run.draw_seeds = list(self.draw_seeds or run.draw_seeds)
            try:
                with contextlib.closing(run.results(work)) as results:
                    for task, chunk in results:
                        keys, values = chunk.keys, list(chunk.values)
                        del chunk
                        feeding.reached(task)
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
