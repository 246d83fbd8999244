"""The part of a stream that runs on the engine: a feed and the stages after it, with workers that outlast an epoch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from headrace.datasets.chunks import State, StreamChunk, StreamChunks
from headrace.datasets.feeds import Feed, Origins
from headrace.engine.options import Options
from headrace.engine.plan import Stage, Work
from headrace.engine.runner import PATIENCE, Run
from headrace.engine.trace import Trace
from headrace.engine.workers.base import as_path


class StagedNode:
    """Its state is its feed's. After a `flat_map` it is the feed's before a value, and that value's last piece used."""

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
