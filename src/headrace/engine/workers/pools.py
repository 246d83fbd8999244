"""Pools of workers, each worker driven by a thread of its own that sleeps until it is handed a job."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from headrace.engine.scheduler import Job
from headrace.engine.workers.base import Worker
from headrace.engine.workers.thread_context import ThreadContext


class WorkerSlot:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.thread: threading.Thread
        self.made = time.perf_counter()


class PoolOwner(Protocol):
    """The run that a pool works for, as the threads of its slots call it."""

    def warn(self, text: str) -> None: ...

    def note(self, text: str) -> None: ...

    def warm_up(self, pool: "Pool", slot: WorkerSlot) -> None: ...

    def execute(self, job: Job, worker: Worker, then: Callable[[], None]) -> None:
        """Run the job, and call `then` under the run's lock before any other job is handed out."""


class Pool:
    """A set of workers of one kind. Every method is called under the run's lock."""

    def __init__(
        self,
        name: str,
        make_worker: Callable[[], Worker],
        pool_owner: PoolOwner,
        ambient: ThreadContext,
        *,
        slow_start: bool,
    ) -> None:
        self.slots: list[WorkerSlot] = []
        self.stages: list[int] = []  # What a new worker gets ready for.
        self.starting: set[WorkerSlot] = set()
        self.threads: list[threading.Thread] = []
        self.cores = 0  # How many it is kept to meanwhile, since libraries size their pools as they load.
        self.width = 0
        self._name, self._make_worker, self._pool_owner, self._slow_start = name, make_worker, pool_owner, slow_start
        self._ambient = ambient
        self._idle: list[WorkerSlot] = []

    @property
    def usable(self) -> int:
        """The number of jobs that it can run. Threads are made when needed, but processes must have started."""
        return min(self.width, len(self.slots) - len(self.starting)) if self._slow_start else self.width

    def resize(self, width: int) -> None:
        self.width = width
        while self._slow_start and len(self.slots) < width:
            self.starting.add(self._add())
        while self._idle and len(self.slots) - len(self.starting) > width:
            self._dismiss(self._idle.pop())
        for slot in list(self.starting)[: max(0, len(self.slots) - width)]:
            self.starting.remove(slot)
            slot.worker.interrupt()
            self._dismiss(slot)

    def hand(self, job: Job) -> None:
        # The last to finish gets the job: its caches are warm, and it is usually the thread that is running now.
        (self._idle.pop() if self._idle else self._add()).inbox.put(job)

    def rest(self, slot: WorkerSlot) -> None:
        if slot in self.slots:
            self.starting.discard(slot)
            self._idle.append(slot)
            if len(self.slots) > self.width:
                self.resize(self.width)

    def close(self) -> None:
        self.width = 0
        for slot in self.slots[:]:
            if slot not in self._idle:
                slot.worker.interrupt()
            self._dismiss(slot)
        self._idle.clear()
        self.starting.clear()

    def _dismiss(self, slot: WorkerSlot) -> None:
        self.slots.remove(slot)
        slot.inbox.put(None)

    def _add(self) -> WorkerSlot:
        slot = WorkerSlot(self._make_worker())
        slot.thread = threading.Thread(
            target=self._ambient.run, args=(self._serve, slot), name=f"headrace-{self._name}", daemon=True
        )
        slot.thread.start()
        self.slots.append(slot)
        self.threads = [*filter(threading.Thread.is_alive, self.threads), slot.thread]
        return slot

    def _serve(self, slot: WorkerSlot) -> None:
        try:
            if self._slow_start:
                self._pool_owner.warm_up(self, slot)
            while job := slot.inbox.get():
                self._pool_owner.execute(job, slot.worker, lambda: self.rest(slot))
        finally:
            slot.worker.close()
