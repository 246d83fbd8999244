"""Words what a run survives but should not hide: a job that is stuck, and workers pinned onto the same CPUs."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import psutil

from headrace.engine.workers.base import LocalWorker, Worker
from headrace.engine.workers.stack_dump import describe
from headrace.system.limits import allowed_cpus
from headrace.system.stacks import stacks_of
from headrace.units import count, format_seconds

if TYPE_CHECKING:
    from headrace.engine.workers.processes import ProcessWorker


class Watched(NamedTuple):
    stages: Sequence[str]
    keys: Sequence[Any]  # The names of its only item, or of its first and last. Empty while a worker starts.
    since: float
    worker: Worker
    thread: int


def stall_report(late: Watched) -> str:
    """Call it outside the run's lock, because asking a process for its stack takes time."""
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
    """OpenMP's binding, for one, pins every process that loads it to the same first CPU."""
    crowds: defaultdict[frozenset[int], list[int]] = defaultdict(list)
    for worker in processes:
        with contextlib.suppress(OSError, psutil.Error):
            if not worker.ever_pinned and (pid := worker.pid) and (cpus := allowed_cpus(pid)) < worker.cpus:
                crowds[cpus].append(worker.threads)
    for cpus, threads in crowds.items():
        if len(threads) > 1 and sum(threads) > len(cpus):
            yield (
                f"Several worker processes are pinned onto the same {count(len(cpus), 'CPU')} "
                f"({', '.join(map(str, sorted(cpus)))}), so they take turns. Look for OMP_PROC_BIND, OMP_PLACES, "
                "GOMP_CPU_AFFINITY or KMP_AFFINITY in the environment, or for code that sets its own affinity."
            )
