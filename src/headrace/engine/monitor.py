"""The one thread of a run that only watches: memory, stalls and pinning."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import psutil

from headrace.engine.budget import Budget
from headrace.engine.guards import JobTerms
from headrace.engine.plan import Chunk, Task, Work
from headrace.engine.pool_manager import PoolManager
from headrace.engine.scheduler import Piece, Scheduler
from headrace.engine.workers.base import Outcome, Worker
from headrace.engine.workers.local import LocalWorker
from headrace.engine.workers.stack_dump import describe
from headrace.system.limits import allowed_cpus
from headrace.system.stacks import stacks_of
from headrace.units import count, format_seconds

if TYPE_CHECKING:
    from headrace.engine.workers.processes import ProcessWorker


@dataclass
class InFlight:
    """A piece's data, and who has it."""

    task: Task
    chunk: Chunk
    positions: float
    handed_out: float = 0.0
    worker: Worker | None = None
    thread: int = 0
    terms: JobTerms | None = None
    parked: Outcome | None = None  # A result that waits for those of earlier items.


class Watched(NamedTuple):
    stages: Sequence[str]
    keys: Sequence[Any]  # The names of its only item, or of its first and last. Empty while a worker starts.
    since: float
    worker: Worker
    thread: int


class Monitor:
    """Watches a run. Every method but `watch` is called under the run's lock, of which `alarm` is a condition."""

    def __init__(
        self,
        work: Work,
        pieces: Mapping[Piece, InFlight],
        scheduler: Scheduler,
        budget: Budget,
        pool_manager: PoolManager,
        alarm: threading.Condition,
    ) -> None:
        self.longest_job = 0.0
        self._work, self._pieces, self._scheduler, self._budget = work, pieces, scheduler, budget
        self._pool_manager, self._alarm = pool_manager, alarm
        self._closed = self._asleep = False

    def watch(self, stall: float, warn: Callable[[str], None]) -> None:
        reported: set[float] = set()
        while True:
            with self._alarm:
                if not self._closed:
                    # Closely while a function's peak is unknown, and not at all while nothing runs.
                    self._alarm.wait(0.004 if self._measuring() else 0.05)
                if not self._closed and not self._scheduler.running and not any(self._starting()):
                    self._asleep = True
                    self._alarm.wait()
                if self._closed:
                    return
                self._sample()
                self._recall_a_probe()
                overdue = time.perf_counter() - max(stall, 5 * self.longest_job)
                late = [each for each in (*self._running(overdue), *self._starting()) if each.since < overdue]
                processes = list(self._pool_manager.process_workers())
            for each in late:
                if each.since not in reported:
                    reported.add(each.since)
                    warn(stall_report(each))
            for report in pinning_reports(processes):
                warn(report)

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._alarm.notify()

    def close(self) -> None:
        self._sample()
        self._closed = True
        self._alarm.notify()

    def _measuring(self) -> bool:
        return bool(self._scheduler.probing() if self._scheduler.unknown else self._budget.unmeasured)

    def _sample(self) -> None:
        self._budget.sample(sorted({pid for worker in self._pool_manager.process_workers() if (pid := worker.pid)}))

    def _recall_a_probe(self) -> None:
        """Stop one of two jobs of unknown size, unless there is clearly room for both to grow."""
        scheduler, budget = self._scheduler, self._budget
        if scheduler.unknown and scheduler.probes > 1 and budget.in_use > budget.total - budget.room / 2:
            probing = scheduler.probing()
            stoppable = [job.piece for job in probing if job.device is None and self._pieces[job.piece].worker]
            if len(probing) > 1 and stoppable:
                self._pool_manager.recalled, scheduler.probes = True, 1
                cast("ProcessWorker", self._pieces[max(stoppable)].worker).recall()

    def _running(self, before: float) -> Iterator[Watched]:
        for job in self._scheduler.running.values():
            if (piece := self._pieces[job.piece]).worker and piece.handed_out < before:
                stages, keys = [self._work.stages[stage].name for stage in job.stages], piece.chunk.keys
                names = [self._work.name(keys[at]) for at in sorted({0, len(keys) - 1}) if keys]
                yield Watched(stages, names, piece.handed_out, piece.worker, piece.thread)

    def _starting(self) -> Iterator[Watched]:
        for pool in self._pool_manager.pools.values():
            for slot in pool.starting:
                yield Watched([self._work.stages[stage].name for stage in pool.stages], (), slot.made, slot.worker, 0)


if TYPE_CHECKING:
    from headrace.engine.workers.processes import ProcessWorker


def stall_report(late: Watched) -> str:
    """Return the warning for a stuck job. Call it outside the run's lock, as asking for a stack takes time."""
    stages, keys, since, worker, thread = late
    if isinstance(worker, LocalWorker):
        stages, stack = [worker.busy_with], describe(stacks_of([thread])[thread])
    else:
        stack = cast("ProcessWorker", worker).stack()
    what = f"item {keys[0]}" if keys else "starting a worker"
    if len(keys) > 1:
        what = f"one of items {keys[0]} to {keys[-1]}"
    waited = format_seconds(time.perf_counter() - since)
    return (
        f"Stage {' or '.join(stages)} has made no progress on {what} for {waited}. "
        f"The run goes on. It is here:\n{stack}"
    )


def pinning_reports(processes: Iterable["ProcessWorker"]) -> Iterator[str]:
    """Warn of workers that share their CPUs. OpenMP's binding, for one, pins every process to the first CPU."""
    crowds: defaultdict[frozenset[int], list[int]] = defaultdict(list)
    for worker in processes:
        with contextlib.suppress(OSError, psutil.Error):
            if not worker.ever_pinned and (pid := worker.pid) and (cpus := allowed_cpus(pid)) < worker.cpus:
                crowds[cpus].append(worker.threads)
    for cpus, threads in crowds.items():
        if len(threads) > 1 and sum(threads) > len(cpus):
            yield (
                f"Several worker processes are pinned onto the same {count(len(cpus), 'CPU')} "
                f"({', '.join(map(str, sorted(cpus)))}), so they take turns. StateCheck for OMP_PROC_BIND, OMP_PLACES, "
                "GOMP_CPU_AFFINITY or KMP_AFFINITY in the environment, or for code that sets its own affinity."
            )
