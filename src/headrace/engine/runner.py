"""Runs a plan: feeds the scheduler its events, and carries out what it decides.

    plan -> admit -> chunks -> pools (threads, processes) --+--> the caller, in order
                        ^  +-> the caller's thread (inline) -+--> or `collect`, in any order
                        +------------------------------------+

There is no dispatcher thread. Whoever finishes a job takes the one lock, reports, and hands out what can start, which
is usually its own next job. One more thread only watches: memory, stalls and pinning.
"""

import atexit
import contextlib
import dataclasses
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator

from headrace.engine.affinity import Cores
from headrace.engine.budget import Budget
from headrace.engine.cluster_protocol import Collect
from headrace.engine.gpus.slots import GpuSlots
from headrace.engine.monitor import InFlight, Monitor
from headrace.engine.options import Allowance, Options
from headrace.engine.outcomes import Outcomes, let_frames_go
from headrace.engine.plan import Chunk, Task, Work
from headrace.engine.pool_manager import PoolManager
from headrace.engine.reads import ReadEvent
from headrace.engine.resource_pool import JobResources
from headrace.engine.scheduler import Job, Next, Piece, Scheduler
from headrace.engine.state.draws import move_on
from headrace.engine.trace import Began, Consumed, GpuHeld, JobEnded, TaskEnded, Trace
from headrace.engine.tuner import Tuner
from headrace.engine.workers import native_threads
from headrace.engine.workers.base import Interrupted, Limits, Outcome, Recalled, Unplaceable, Worker, describe
from headrace.engine.workers.gpu_loans import Loan, offering
from headrace.engine.workers.per_value import one_by_one
from headrace.engine.workers.pools import Pool, WorkerSlot
from headrace.engine.workers.thread_context import draw_seeds
from headrace.errors import StageError

PATIENCE = 2.0  # Seconds that a closing run waits for items that threads are in the middle of.


class Run:
    """One execution of some work, to be iterated once. With `collect`, that is told of each result instead."""

    def __init__(
        self,
        work: Work,
        options: Options,
        trace: Trace,
        *,
        collect: Collect | None = None,
        is_done: Callable[[Task], bool] = lambda _: False,
    ) -> None:
        if trace.is_heard(
            ReadEvent
        ):  # `version=` stands for what a function reads, which must still never be replaced.
            stages = [
                dataclasses.replace(it, recorded=it.version is None or it.builtin or options.overwrite)
                for it in work.stages
            ]
            work = dataclasses.replace(work, stages=stages)
        self._work, self._options, self._trace, self._collect, self._is_done = work, options, trace, collect, is_done
        self._skip = options.on_error == "skip"
        allowance = Allowance.of(options, trace)
        self._budget = Budget(work, options, allowance, trace)
        if work.fixed_grid:
            self._budget.refuse_if_too_small()
        self._lock = threading.RLock()
        self._for_caller = threading.Condition(self._lock)
        self._pieces: dict[Piece, InFlight] = {}
        budget, ordered = self._budget, collect is None
        scheduler = self._scheduler = Scheduler(len(work.stages), cpus=allowance.cpus, memory=0, ordered=ordered)
        scheduler.peak = lambda piece, stage: budget.peak(len(self._pieces[piece].chunk.keys), stage)
        self._gpus = GpuSlots(
            work.stages, options.gpus, scheduler, trace, threading.Condition(self._lock), self._guarded
        )
        self._cores = Cores()
        self._tuner = Tuner(work.stages, allowance.cpus, len(self._gpus.devices))
        self._pool_manager = PoolManager(work, scheduler, budget, self._tuner, self._gpus, trace, self, skip=self._skip)
        self._guards = self._pool_manager.guards
        self.draw_seeds = work.draw_seeds or (draw_seeds() if self._guards.of else ())
        self._owes_a_draw = not work.draw_seeds
        self._outcomes = Outcomes(work, scheduler, budget, self._tuner, self._pool_manager, self._gpus)
        self._watcher = Monitor(
            work, self._pieces, scheduler, budget, self._pool_manager, threading.Condition(self._lock)
        )
        self._watching = threading.Thread(target=self._watch, name="headrace-watch", daemon=True)
        self._failed_tasks: set[int] = set()
        self._pid = os.getpid()
        self._position, self._released = 0, 0.0
        self._admitting = self._first_task = True
        self._closed = False
        self._error: BaseException | None = None
        for stage in work.stages:
            if stage.cpus > allowance.cpus:
                trace.note(
                    f"Stage {stage.name} asks for {stage.cpus} CPUs, and the run has {allowance.cpus}. It runs alone."
                )
        devices = [device.name for device in self._gpus.devices]
        trace.emit(Began([stage.name for stage in work.stages], allowance.cpus, allowance.memory, devices))

    def __iter__(self) -> Generator[Chunk, None, None]:
        try:
            for _, chunk in self.results(self._work):
                yield chunk
                del chunk
        finally:
            # A user's function may never return. A sink, though, must be left with no write under way.
            self.close(None if self._collect else PATIENCE)

    def results(self, work: Work) -> Generator[tuple[Task, Chunk], None, None]:
        """Yield one pass over work with the run's own stages. If it reaches its end, the workers can serve another.

        The caller closes the run.
        """
        _open_runs.add(self)
        with self._lock:
            self._work, self._position, self._released, self._admitting = work, 0, 0.0, True
            self._restaff()
            if not self._watching.ident:
                self._watching.start()
        while piece := self._next():
            self._move_generators_on()
            chunk, taken = self._pieces[piece].chunk, time.perf_counter()
            if self._skip:
                self._record_failures(piece, chunk)
            yield self._pieces[piece].task, chunk
            if not self._skip:
                self._record_failures(piece, chunk)
            del chunk
            with self._lock:
                if self._closed:
                    return
                self._trace.emit(Consumed(time.perf_counter() - taken))
                self._release(piece)
        self._move_generators_on()

    def outdated(self) -> str | None:
        """Return, between passes, a stage whose workers would give other results than its function now does."""
        with self._lock:
            return self._pool_manager.outdated()

    @property
    def draws(self) -> bool:
        """Whether any stage draws from a global generator."""
        return any(guard.draws for guard in self._guards.of.values())

    def complete(self) -> None:
        """Run the work to its end, for what `collect` or its stages do."""
        for _ in self:
            pass

    def wake(self) -> None:
        """Tell the run that its plan has grown, or has stopped growing. Any thread may call this."""
        with self._lock:
            if self._watching.ident:
                self._guarded(self._restaff)

    def abort(self, error: BaseException) -> None:
        """End the run, whose caller then gets the error. Any thread may call this."""
        with self._lock:
            self._fail(error)

    @property
    def window(self) -> int:
        """The number of tasks that the run would keep in flight."""
        return self._scheduler.window

    def close(self, patience: float | None = None) -> None:
        if os.getpid() != self._pid:  # A fork of the caller has neither our threads nor our workers.
            return
        with self._lock:
            if self._closed:
                return
            self._watcher.close()
            self._closed = True
            self._gpus.close()
            threads = [*self._pool_manager.close(), self._watching]
            self._for_caller.notify()
        if threading.current_thread() not in threads:  # The collector may close an abandoned run from any thread.
            deadline = patience and time.monotonic() + patience
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(deadline and max(0, deadline - time.monotonic()))
        self._pieces.clear()

    def _move_generators_on(self) -> None:
        if self._owes_a_draw and self.draws:
            self._owes_a_draw = False
            move_on()

    def _next(self) -> Piece | None:
        """Run inline jobs, and otherwise sleep, until there is a result for the caller or the run is over."""
        scheduler, result_first = self._scheduler, False
        while True:
            with self._lock:
                if self._error:
                    raise self._error
                if self._closed:
                    return None
                self._dispatch()
                # Inline jobs may feed the pools, so they go before results, unless one has just made a result.
                job = None if result_first else scheduler.start(inline=True)
                if not job and not self._collect and (piece := scheduler.take()):
                    return piece
                if not (job := job or scheduler.start(inline=True)):
                    if not scheduler.in_flight and not self._work.coming():
                        return None
                    self._for_caller.wait(1)  # Windows sees Ctrl-C only between waits.
                    continue
                self._hand_out(job)
            self.execute(job, self._pool_manager.inline, lambda: None)
            result_first = job.stages.stop == len(self._work.stages)

    def warn(self, text: str) -> None:
        with self._lock:
            if not self._closed:
                self._trace.warn(text)

    def note(self, text: str) -> None:
        with self._lock:
            if not self._closed:
                self._trace.note(text)

    def warm_up(self, pool: Pool, slot: WorkerSlot) -> None:
        problem = None
        try:
            with self._kept_to(pool.cores, slot.worker):
                slot.worker.prepare(pool.stages)
        except BaseException as error:
            problem = error
        with self._lock:
            if slot in pool.slots:
                self._budget.process_holds(pool.stages, getattr(slot.worker, "resident", 0))
                pool.rest(slot)
                self._guarded(lambda: self._take_problem(problem))

    def execute(self, job: Job, worker: Worker, then: Callable[[], None]) -> None:
        outcome: Outcome | BaseException
        if not (piece := self._pieces.get(job.piece)):
            return
        pool = self._options.pool
        try:
            with JobResources(pool, self, self._check_open) if pool else contextlib.nullcontext() as shared:
                if shared:
                    piece.handed_out += shared.acquire(job.demand.cpus, job.device)
                piece.worker, piece.thread = worker, threading.get_ident()
                with offering(self._loan(job, worker, shared)), self._kept_to(job.demand.cores, worker):
                    outcome = self._run_job(job, piece, worker)
        except BaseException as error:
            outcome = error
        with self._lock:
            then()
            piece.worker = None
            self._guarded(lambda: self._job_ended(job, piece, outcome))

    def _check_open(self) -> None:
        if self._closed or self._error:
            raise Interrupted

    def _loan(self, job: Job, worker: Worker, shared: JobResources | None) -> Loan:
        """Return what `hr.gpu()` borrows from: first the run's own slots, and then the pipeline's pool."""

        def borrow(stage: str | None) -> int:
            if shared:
                shared.pause()
            ordinal = self._gpus.borrow(job, stage or getattr(worker, "busy_with", ""))
            if shared:
                shared.borrow(self._scheduler.lent[job.piece])
            return ordinal

        def give_back() -> None:
            if shared:
                shared.give_back()
            self._gpus.give_back(job)

        return Loan(borrow, give_back)

    def _run_job(self, job: Job, piece: InFlight, worker: Worker) -> Outcome:
        assert piece.terms
        tuners, precautions = self._tuner.stages[job.stages.start : job.stages.stop], piece.terms.precautions
        seconds = 4 * max(tuner.task_seconds(self._pool_manager.placements[job.stages.start]) for tuner in tuners)
        limits = Limits(
            seconds, self._budget.piece_bytes, self._work.seed, precautions, self.draw_seeds, piece.terms.item_bytes
        )
        if worker is not self._pool_manager.inline or not precautions:
            return worker.run(job.stages, piece.chunk, limits)
        if len(piece.chunk.keys) > 1 and any(each.alone for each in precautions.values()):
            return one_by_one(self._pool_manager.inline, job.stages, piece.chunk, limits, skip=self._skip)
        if all(tuner.settled or tuner.cheap for tuner in tuners):
            return worker.run(job.stages, piece.chunk, limits)
        helpers = native_threads.helpers_cpu_seconds()
        outcome = worker.run(job.stages, piece.chunk, limits)
        outcome.helped = native_threads.helpers_cpu_seconds() - helpers
        return outcome

    def _kept_to(self, cores: int, worker: Worker) -> contextlib.AbstractContextManager[None]:
        return worker.kept_to(functools.partial(self._cores.lease, cores)) if cores else contextlib.nullcontext()

    def _watch(self) -> None:
        try:
            self._watcher.watch(self._options.stall, self.warn)
        except BaseException as error:
            self.abort(error)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._gpus.close()  # The caller itself may be waiting for one.
        self._for_caller.notify()

    def _guarded(self, action: Callable[[], None]) -> None:
        """Do the action, and hand out what can then start. An error, in whichever thread, goes to the caller."""
        if self._closed or self._error:
            return
        try:
            action()
            self._dispatch()
        except BaseException as error:
            self._fail(error)
        if not self._collect or not self._scheduler.in_flight or self._pool_manager.has_inline:
            self._for_caller.notify()

    def _job_ended(self, job: Job, piece: InFlight, outcome: Outcome | BaseException) -> None:
        assert piece.terms
        scheduler, borrowed = self._scheduler, self._gpus.job_ended(job)
        if isinstance(outcome, BaseException) or self._outcomes.needs_callers_thread(job, piece.chunk, outcome):
            self._budget.forget(job.piece)
            scheduler.finish(job, [Next(job.stages.start)])
            self._take_problem(outcome if isinstance(outcome, BaseException) else None)
            return
        changed = self._measure(job, piece, outcome, borrowed)
        if piece.terms.speculative:
            piece.parked = outcome
            scheduler.park(job)
        else:
            self._judge(job, piece, outcome)
        while parked := scheduler.next_parked():
            piece = self._pieces[parked.piece]
            assert piece.parked
            self._judge(parked, piece, piece.parked)
        if self._guards.disagree_with_tuner() or changed:
            self._restaff()
        while self._collect and (done := scheduler.take()):
            task, chunk = self._pieces[done].task, self._pieces[done].chunk
            self._record_failures(done, chunk)
            self._collect(task, self._release(done))

    def _measure(self, job: Job, piece: InFlight, outcome: Outcome, borrowed: GpuHeld | None) -> bool:
        """Report a job and learn from it. Return whether the workers should be counted again."""
        tried = outcome.timings[0].values / len(piece.chunk.keys) if outcome.timings else 1
        turnaround = time.perf_counter() - piece.handed_out
        self._watcher.longest_job = max(self._watcher.longest_job, turnaround)
        turnaround -= sum(look.seconds for look in outcome.looks.values())  # Longer jobs will make up for those.
        positions = piece.positions * tried
        event = JobEnded(job.stages.start, outcome.timings, positions, turnaround, outcome.queued, outcome.helped)
        self._trace.emit(event)
        if borrowed:
            self._trace.emit(borrowed)
        length = self._work.plan.length
        # With no end in sight, a run is expected to go on for as long as it already has.
        left = self._released if length is None else length + self._work.coming() - self._released
        return self._outcomes.adapt(job, event, outcome, left, borrowed=bool(borrowed))

    def _judge(self, job: Job, piece: InFlight, outcome: Outcome) -> None:
        """Pass a job's results on, or have it run again if they are not what a plain loop would have given."""
        assert piece.terms
        scheduler, outcomes, piece.parked = self._scheduler, self._outcomes, None
        if not self._guards.accept(job.stages, piece.terms, outcome, piece.chunk.values):
            scheduler.finish(job, [Next(job.stages.start)])
            return
        if outcome.reads:
            self._trace.emit(ReadEvent(outcome.reads, piece.chunk.keys))
        if outcome.source_ended or (outcome.chunk.failures and not self._skip):
            self._admitting = False
        parts = outcomes.parts_left_by(job, outcome)
        sizes = outcomes.sizes_of(parts, outcome)
        del self._pieces[job.piece]
        children = scheduler.finish(job, [Next(stage, size) for (stage, _), size in zip(parts, sizes, strict=True)])
        for child, (_, chunk) in zip(children, parts, strict=True):
            self._pieces[child] = InFlight(piece.task, chunk, piece.positions / len(parts))

    def _take_problem(self, problem: BaseException | None) -> None:
        if isinstance(problem, Unplaceable):
            self._pool_manager.refuse(problem)
        elif problem and not isinstance(problem, Recalled):
            raise problem
        self._restaff()

    def _record_failures(self, piece: Piece, chunk: Chunk) -> None:
        for failure in chunk.failures:
            failure = dataclasses.replace(failure, item=self._work.name(failure.item), key=failure.item)
            self._failed_tasks.add(piece[0])
            if self._skip:
                let_frames_go(failure.error)
            self._trace.emit(failure)
            if not self._skip:
                message = f"Stage {failure.stage} failed on item {failure.item}: {describe(failure.error)}"
                if isinstance(failure.error, MemoryError):
                    message += "\nThe system refused the memory. Give the job more, or pass a lower memory= or cpus=."
                raise StageError(message) from failure.error

    def _release(self, piece: Piece) -> TaskEnded | None:
        task, self._released = self._pieces[piece].task, self._released + self._pieces.pop(piece).positions
        if not self._scheduler.release(piece):
            return None
        self._trace.emit(ended := TaskEnded(task.span, failed=piece[0] in self._failed_tasks))
        self._failed_tasks.discard(piece[0])
        self._tuner.task_ended(task.span)
        if self._first_task:
            self._first_task = False
            self._restaff()
        return ended

    def _dispatch(self) -> None:
        scheduler, plan = self._scheduler, self._work.plan
        self._gpus.lend()
        self._start_jobs()  # What is under way has the first claim on memory.
        while self._admitting and scheduler.has_place and (left := self._left()) > 0:
            span = 1
            if not self._work.fixed_grid and not self._first_task and not self._guards.in_lockstep:
                span = max(
                    1, int(min(self._tuner.span(self._pool_manager.placements, left), self._budget.most_values()))
                )
            task = plan.task(self._position, span)
            if self._is_done(task):
                self._trace.emit(TaskEnded(task.span, reused=True))
            elif scheduler.has_room(peak := self._budget.peak(task.span)):
                self._pieces[scheduler.admit(peak)] = InFlight(task, self._work.begin(task), task.span)
            else:
                break
            self._position += task.span
        self._start_jobs()

    def _start_jobs(self) -> None:
        while job := self._scheduler.start():
            self._hand_out(job)
            self._pool_manager.hand(job)

    def _hand_out(self, job: Job) -> None:
        executor = self._pool_manager.placements[job.stages[0]].executor
        self._pieces[job.piece].terms = self._guards.terms(job.stages, executor, self._budget.item_bytes)
        if executor in ("inline", "thread") and any(self._work.stages[stage].is_measured for stage in job.stages):
            self._budget.watch(job.piece)
        self._pieces[job.piece].handed_out = time.perf_counter()
        self._watcher.wake()

    def _left(self) -> float:
        length = self._work.plan.length
        return math.inf if length is None else length - self._position

    def _restaff(self) -> None:
        length = self._work.plan.length
        self._pool_manager.update(None if length is None else length + self._work.coming(), first_task=self._first_task)


_open_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()


@atexit.register
def _close_open_runs() -> None:
    """Close runs while their threads can still end. An iterator that is collected later would wait for ever."""
    for run in list(_open_runs):
        run.close(PATIENCE)
