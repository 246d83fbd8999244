"""The one protocol behind inline, thread and process workers, and the worker that does the calling for all three."""

import contextlib
import itertools
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from headrace.engine import native
from headrace.engine.plan import Chunk, EndOfSource, Failure, Stage
from headrace.engine.sizes import size_of_all
from headrace.engine.trace import Timing
from headrace.errors import HeadraceError, StageError
from headrace.host.process import footprint, seconds_queued

_FAILURES = (Exception, SystemExit)


@dataclass
class Outcome:
    chunk: Chunk
    timings: list[Timing] = field(default_factory=list)  # One for each stage that had something to do.
    queued: float = 0.0
    source_ended: bool = False
    built: dict[int, int] = field(default_factory=dict)  # The bytes that each class stage took, if built just now.
    scratch: int | None = None  # From a process of its own: the most that any job has added to it.
    resident: int = 0  # What that process holds between jobs.


class Unplaceable(Exception):
    """A stage cannot run in this kind of worker. Nothing is lost: the job can run elsewhere."""

    def __init__(self, stage: int, why: str) -> None:
        super().__init__(stage, why)
        self.stage, self.why = stage, why


class Worker(Protocol):
    def prepare(self, stages: Sequence[int]) -> None:
        """Does whatever is slow and needed only once."""

    def run(self, stages: range, chunk: Chunk) -> Outcome:
        """An item's own error comes back in the chunk. Any that is raised, except `Unplaceable`, ends the run."""

    def interrupt(self) -> None:
        """From another thread: makes `run` end soon, where that is possible."""

    def close(self) -> None: ...


class LocalWorker:
    """Calls the stages in the present thread."""

    def __init__(self, stages: Mapping[int, Stage], *, skip: bool, cap_threads: bool = True) -> None:
        self._stages, self._skip, self._cap_threads = stages, skip, cap_threads
        self._functions: dict[int, Callable[..., Any]] = {}
        self._built: dict[int, int] = {}
        self.busy_with = ""  # The name of the stage that it is in.

    def prepare(self, stages: Sequence[int]) -> None:
        for index in stages:
            if index not in self._functions:
                self._functions[index] = self._build(index)

    def forget(self, stage: int) -> None:
        self._functions.pop(stage, None)

    def run(self, stages: range, chunk: Chunk) -> Outcome:
        self.prepare(stages)
        outcome, self._built = Outcome(chunk, built=self._built), {}
        ours = all(self._stages[index].builtin for index in stages)
        queued = 0.0 if ours else seconds_queued()
        for index in stages:
            stage, values = self._stages[index], len(outcome.chunk.keys)
            if not values:
                break
            self.busy_with = stage.name
            capping = self._cap_threads and not stage.builtin
            with native.capped(max(1, stage.cpus)) if capping else contextlib.nullcontext():
                started, cpu = time.perf_counter(), time.thread_time()
                try:
                    outcome.chunk = self._apply(stage, self._functions[index], outcome.chunk)
                except EndOfSource:
                    outcome.chunk, outcome.source_ended = Chunk((), ()), True
                seconds, cpu = time.perf_counter() - started, time.thread_time() - cpu
            size = size_of_all(outcome.chunk.values) if stage.weighed else 0
            outcome.timings.append(Timing(values, seconds, cpu, size))
        outcome.queued = 0.0 if ours else seconds_queued() - queued
        return outcome

    def interrupt(self) -> None:
        """A thread cannot be stopped from outside."""

    def close(self) -> None:
        self._functions.clear()

    def _build(self, index: int) -> Callable[..., Any]:
        stage = self._stages[index]
        self.busy_with = stage.name
        if not is_class_stage(stage.function):
            return stage.function
        before = footprint().private
        try:
            instance: Callable[..., Any] = stage.function()
        except _FAILURES as error:
            raise StageError(f"Stage {stage.name} could not be built: {describe(error)}") from error
        self._built[index] = max(0, footprint().private - before)
        return instance

    def _apply(self, stage: Stage, function: Callable[..., Any], chunk: Chunk) -> Chunk:
        if stage.kind == "chunk":
            try:
                return Chunk(chunk.keys, _all_at_once(function, chunk.values), chunk.failures)
            except _FAILURES:  # One at a time, below, finds the value that is to blame.
                whole = function
                function = lambda value: _all_at_once(whole, [value])[0]  # noqa: E731
        elif stage.kind == "filter":
            function = _then(function, bool)
        elif stage.kind == "flat_map":
            function = _then(function, list)

        results: list[Any] = []
        append, remaining, failed = results.append, iter(chunk.values), {}
        while True:
            try:
                for value in remaining:
                    append(function(value))
                break
            except EndOfSource:
                raise
            except _FAILURES as error:
                if stage.builtin and isinstance(error, HeadraceError):
                    raise
                failed[len(results)] = Failure(chunk.keys[len(results)], stage.name, error)
                if not self._skip:
                    break
                append(None)
                traceback.clear_frames(error.__traceback__)  # A report must not keep every failed item's data alive.

        keys, values = chunk.keys[: len(results)], chunk.values
        if failed and self._skip:
            kept = [at not in failed for at in range(len(results))]
            keys, values, results = (list(itertools.compress(each, kept)) for each in (keys, values, results))
        # Without skipping, a later stage sees only items before the failure, so its own failure is the earlier one.
        failures = [*(chunk.failures if self._skip or not failed else ()), *failed.values()]
        if stage.kind == "filter":
            return Chunk(list(itertools.compress(keys, results)), list(itertools.compress(values, results)), failures)
        if stage.kind == "flat_map":
            pieces = [(*as_path(key), at) for key, made in zip(keys, results, strict=True) for at in range(len(made))]
            return Chunk(pieces, list(itertools.chain.from_iterable(results)), failures)
        return Chunk(keys, results, failures)


def is_class_stage(function: Callable[..., Any]) -> bool:
    """A class whose instances can be called. Any other, such as `str`, is itself the function."""
    return isinstance(function, type) and any("__call__" in vars(base) for base in function.__mro__)


def as_path(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: second(first(value))


def _all_at_once(function: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
    results = list(function(values))
    if len(results) != len(values):
        raise ValueError(f"asked for {len(values)} items, it gave {len(results)}")
    return results
