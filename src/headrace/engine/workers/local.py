"""Calls the stages' functions, in the caller, on a thread or inside a worker process."""

import contextlib
import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from headrace.engine.plan import Chunk, EndOfSource, Failure, Stage
from headrace.engine.reads import ReadRecorder, as_protected
from headrace.engine.sizes import size_of, size_of_all
from headrace.engine.state.draws import Keying
from headrace.engine.state.snapshot import Watch
from headrace.engine.state.values import copies_of, unaliased
from headrace.engine.trace import Timing
from headrace.engine.workers import calling, native_threads
from headrace.engine.workers.base import (
    Limits,
    Outcome,
    Precautions,
    StateCheck,
    as_path,
    describe,
    is_class_stage,
    pass_on,
)
from headrace.engine.workers.fan_out import CannotSkip, Paused, PausedItem, PieceLimits, in_slices
from headrace.errors import HeadraceError, StageError
from headrace.system.children import pinned_thread
from headrace.system.process import cpu_seconds, footprint, seconds_queued

_LOOK_EVERY = 0.001  # Seconds. No item can fill much memory in less.
_MOMENT_SECONDS = 0.1
_NO_PRECAUTIONS = Precautions()


class LocalWorker:
    """Calls the stages in the present thread."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        *,
        skip: bool,
        own_process: bool = False,
        copy_of: Callable[[int], Callable[..., Any]] | None = None,
    ) -> None:
        """Make a worker. `copy_of` gives a thread its own copy of a stage's function."""
        self.watches: dict[int, Watch] = {}
        self._copy_of = copy_of
        self._generations: dict[int, int] = {}
        # In a process of its own the environment caps native threads, and all their time is this worker's.
        self._stages, self._skip, self._cap_threads = stages, skip, not own_process
        self._cpu_clock = cpu_seconds if own_process else time.thread_time
        self._cores: frozenset[int] = frozenset()
        self._functions: dict[int, Callable[..., Any]] = {}
        self._built: dict[int, int] = {}
        self._interrupted = False
        self._recorder, self._versioned = ReadRecorder(), ReadRecorder()
        self.busy_with = ""  # The name of the stage that it is in.

    @contextlib.contextmanager
    def kept_to(self, cores: Callable[..., AbstractContextManager[frozenset[int]]]) -> Iterator[None]:
        with cores(frozenset(), self._cores) as self._cores, pinned_thread(self._cores):
            yield

    def prepare(self, stages: Sequence[int]) -> None:
        for index in stages:
            self._function(index)

    def forget(self, stage: int) -> None:
        self._functions.pop(stage, None)

    def watch(self, stage: int) -> Watch:
        """Return the watch on this worker's own function for a stage. Its baseline is from the first call."""
        function = self._function(stage)
        if stage not in self.watches or self.watches[stage].function is not function:
            self.watches[stage] = Watch(function)
        return self.watches[stage]

    def run(self, stages: range, chunk: Chunk, limits: Limits) -> Outcome:
        for index in stages if self._copy_of else ():
            generation = limits.precautions.get(index, _NO_PRECAUTIONS).generation
            if self._generations.setdefault(index, generation) != generation:
                self._generations[index] = generation
                self.forget(index)
        functions = {index: self._function(index) for index in stages}  # Another thread may `forget` one meanwhile.
        outcome, self._built = Outcome(chunk, built=self._built), {}
        ours = all(self._stages[index].builtin for index in stages)
        queued = 0.0 if ours else seconds_queued()
        for index in stages:
            if not outcome.chunk.keys:
                break
            stage, precautions, given = (
                self._stages[index],
                limits.precautions.get(index, _NO_PRECAUTIONS),
                outcome.chunk,
            )
            self.busy_with, capping = stage.name, self._cap_threads and not stage.builtin
            with native_threads.capped(max(1, stage.cpus)) if capping else contextlib.nullcontext():
                handed, made, seconds, cpu = self._call_guarded(index, functions[index], precautions, outcome, limits)
            outcome.chunk = _assemble(stage, handed, made, skip=self._skip)
            del handed
            outcome.source_ended |= made.ended
            if made.ended and not made.tried:
                break
            tried = len(given.keys) if made.ended else made.tried
            if made.paused:
                outcome.paused, tried = made.paused.size, tried - 1
                if precautions.gives_up:
                    outcome.chunk, tried = Chunk((), ()), len(given.keys)
                else:
                    given = Chunk(
                        given.keys, [*given.values[:tried], made.paused, *given.values[tried + 1 :]], given.failures
                    )
            pass_on(outcome, index, given, tried, skip=self._skip)
            size = size_of_all(outcome.chunk.values) if stage.kind == "filter" else made.size
            outcome.timings.append(Timing(made.tried, seconds, cpu, size, made.largest))
        outcome.queued = 0.0 if ours else seconds_queued() - queued
        outcome.reads = self._recorder.take() | as_protected(self._versioned.take())
        return outcome

    def interrupt(self) -> None:
        self._interrupted = True  # A thread cannot be stopped from outside, but it need not start another item.

    def close(self) -> None:
        self._functions.clear()

    def _settle(self) -> None:
        """Wait for whatever the function has left running."""

    def _call_guarded(
        self, index: int, function: Callable[..., Any], precautions: Precautions, outcome: Outcome, limits: Limits
    ) -> tuple[Chunk, "_Results", float, float]:
        """Return the values that the function was handed, what it made, and the wall and CPU time that it took."""
        stage, chunk = self._stages[index], outcome.chunk
        watch = self.watch(index) if precautions.verifies else self.watches.get(index)
        captured = watch.latest.mutable if watch else ()
        if precautions.first_only:
            chunk = Chunk(chunk.keys[:1], chunk.values[:1], chunk.failures)
        if precautions.copies_input:
            chunk = Chunk(chunk.keys, copies_of(chunk.values, captured), chunk.failures)
        if precautions.unaliases and stage.kind != "filter":
            function = unaliased(function, captured, fans_out=stage.kind == "flat_map")
        if precautions.pauses:
            early, keyed = precautions.pauses_early and not self._skip, precautions.draws in ("keyed", "probed")
            most = PieceLimits(
                limits.size if early else limits.item_bytes, limits.size, _MOMENT_SECONDS if early else math.inf
            )
            function = in_slices(function, most, keyed=keyed, skip=self._skip)
        scope = f"{','.join(map(str, limits.seed))}:{stage.name}"
        keying = precautions.draws and Keying(precautions.draws, limits.draw_seeds, scope, on_gpu=bool(stage.gpus))
        with keying.job() if keying else contextlib.nullcontext(), self._recording(stage, chunk.values):
            started, cpu = time.perf_counter(), self._cpu_clock()
            made = self._call(stage, function, chunk, limits, keying.reseed if keying else None)
            self._settle()
            seconds, cpu = time.perf_counter() - started, self._cpu_clock() - cpu
        if keying and keying.drew:
            outcome.drew.add(index)
        elif keying:
            cpu = max(0.0, cpu - keying.probing_seconds)
        if watch and precautions.verifies:
            outcome.looks[index] = StateCheck.after_job(watch)
        return chunk, made, seconds, cpu

    def _recording(self, stage: Stage, items: Sequence[Any] = ()) -> AbstractContextManager[None]:
        recorder = self._recorder if stage.version is None or stage.builtin else self._versioned
        is_users = not stage.builtin or stage.calls_user
        return recorder.recording(items) if stage.recorded and is_users else contextlib.nullcontext()

    def _function(self, index: int) -> Callable[..., Any]:
        if (function := self._functions.get(index)) is None:
            function = self._functions[index] = self._build(index)
        return function

    def _build(self, index: int) -> Callable[..., Any]:
        stage = self._stages[index]
        self.busy_with = stage.name
        if not is_class_stage(stage.function):
            return self._copy_of(index) if self._copy_of else stage.function
        before = footprint().private
        try:
            with self._recording(stage):
                instance: Callable[..., Any] = stage.function()
        except (Exception, SystemExit) as error:
            raise StageError(f"Stage {stage.name} could not be built: {describe(error)}") from error
        self._built[index] = max(0, footprint().private - before)
        return instance

    def _call(
        self,
        stage: Stage,
        function: Callable[..., Any],
        chunk: Chunk,
        limits: Limits,
        reseed: Callable[[str], None] | None,
    ) -> "_Results":
        made, results = _Results(stage.weighed), list[Any]()
        if stage.is_vectorized and stage.grouped:
            with contextlib.suppress(Exception):
                every = iter(_all_at_once(function, [value for group in chunk.values for value in group]))
                return made.of([list(itertools.islice(every, len(group))) for group in chunk.values], len(chunk.values))
        if stage.kind == "chunk" or stage.is_vectorized:
            # One at a time, below, finds the value that is to blame, and keeps draws apart from the task's size.
            with contextlib.suppress(Exception):
                if not (reseed or (stage.is_vectorized and stage.grouped)):
                    return made.of(_all_at_once(function, chunk.values), len(chunk.values))
            whole = function
            function = lambda value: _all_at_once(whole, [value])[0]  # noqa: E731
        function = calling.with_keys(stage, function, chunk.keys, limits.seed, reseed)
        if stage.kind in ("filter", "flat_map"):
            function = _then(function, bool if stage.kind == "filter" else list)

        append, remaining, clock = results.append, iter(chunk.values), time.perf_counter
        deadline, look = clock() + limits.seconds, clock() + _LOOK_EVERY
        while True:
            try:
                for value in remaining:
                    append(function(value))
                    if clock() > look:
                        if made.of(results, len(results)).size > limits.size or clock() > deadline or self._interrupted:
                            break
                        look = clock() + _LOOK_EVERY
                return made.of(results, len(results))
            except EndOfSource:
                made.ended = True
                return made.of(results, len(results))
            except Paused as paused:
                append(paused.pieces)
                made.paused = paused.item
                return made.of(results, len(results))
            except CannotSkip as caught:
                raise StageError(
                    f"Stage {stage.name} failed on item {chunk.keys[len(results)]}, which cannot be skipped, since its "
                    f"first {caught.args[0]:,} pieces have been passed on. Catch the error inside the generator, or "
                    "give the run enough memory= for all the pieces of an item."
                ) from caught.__cause__
            except KeyboardInterrupt:
                raise
            except BaseException as caught:
                key, error = calling.blame(chunk.keys[len(results)], caught)
                if stage.builtin and isinstance(error, HeadraceError):
                    raise error from error.__cause__
                made.failed[len(results)] = Failure(key, stage.name, error)
                if not self._skip:
                    return made.of(results, len(results) + 1)
                append(None)
                traceback.clear_frames(error.__traceback__)  # A report must not keep every failed item's data alive.
                if clock() > deadline:
                    return made.of(results, len(results))


class _Results:
    """What a function has returned so far, and about how large that is."""

    def __init__(self, weighed: bool) -> None:
        self.results: list[Any] = []
        self.failed: dict[int, Failure] = {}
        self.tried = self.size = self.largest = 0
        self.ended = False  # The source has no more.
        self.paused: PausedItem | None = None  # The last item, if it may give more.
        self._weighed, self._counted = weighed, 0

    def of(self, results: list[Any], tried: int) -> "_Results":
        if self._weighed and len(results) > self._counted:
            last = size_of(results[-1])  # If one was slow and large, it is this one, and it is not typical of the rest.
            self.size += last + size_of_all(results[self._counted : -1])
            self.largest, self._counted = max(self.largest, last), len(results)
        self.results, self.tried = results, tried
        return self


def _assemble(stage: Stage, given: Chunk, made: _Results, *, skip: bool) -> Chunk:
    results, failures = made.results, list(made.failed.values())
    keys, values = given.keys[: len(results)], given.values
    if failures and skip:
        kept = [at not in made.failed for at in range(len(results))]
        keys, values, results = (list(itertools.compress(each, kept)) for each in (keys, values, results))
    if stage.kind == "filter":
        return Chunk(list(itertools.compress(keys, results)), list(itertools.compress(values, results)), failures)
    if stage.kind == "flat_map":
        firsts = [value.taken if type(value) is PausedItem else 0 for value in values[: len(results)]]
        places = zip(keys, firsts, results, strict=True)
        pieces = [(*as_path(key), at) for key, first, each in places for at in range(first, first + len(each))]
        return Chunk(pieces, list(itertools.chain.from_iterable(results)), failures)
    if stage.kind == "keyed":
        return Chunk([key for key, _ in results], [value for _, value in results], failures)
    return Chunk(keys, results, failures)


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: second(first(value))


def _all_at_once(function: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
    results = list(function(values))
    if len(results) != len(values):
        raise ValueError(f"asked for {len(values)} items, it gave {len(results)}")
    return results
