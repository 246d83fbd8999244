"""On a worker: one run of the local engine, whose plan grows as the driver's groups of positions arrive.

So stages are built once, and one group's last tasks overlap the next one's first.
"""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.engine.cluster_protocol import Collect
from headrace.engine.options import Options
from headrace.engine.plan import Failure, Plan, Task, Work
from headrace.engine.runner import Run
from headrace.engine.trace import TaskEnded, Trace
from headrace.errors import OutputError
from headrace.storage import revalidation


@dataclasses.dataclass
class PositionGroup:
    """The positions that the driver sent in one message, and what has become of them."""

    left: int
    ended: list[TaskEnded] = dataclasses.field(default_factory=list)
    failures: list[Failure] = dataclasses.field(default_factory=list)
    over: threading.Event = dataclasses.field(default_factory=threading.Event)  # Also when the run has stopped.


class _FedPosition(NamedTuple):
    position: int  # In the job's plan.
    group: PositionGroup


class WorkerFeed:
    """The engine's `WorkerShare`, and the `Plan` of its run."""

    def __init__(self) -> None:
        self.length = 0
        self.marker: Path | None = None
        self.settle: Callable[[], None] = lambda: None
        self._coming, self._stopped = 1, False
        self._checked = -math.inf
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._waiting: dict[int, tuple[Sequence[int], PositionGroup]] = {}  # For the run to begin, or for their turn.
        self._turn = 0
        self._places: dict[int, _FedPosition] = {}
        self._starts: dict[str, int] = {}  # By task.
        self.failures: list[Failure] = []
        self._run: Run | None = None
        self._plan: Plan
        self._expect: Callable[[Sequence[int]], None]

    @property
    def memory_estimate(self) -> int:
        return self._run.window if self._run else 0

    @property
    def is_idle(self) -> bool:
        """Whether the run has done all that it can of what has come."""
        return bool(self._run) and not self._places

    def add(self, turn: int, positions: Sequence[int], coming: int) -> PositionGroup:
        """Add a group, which begins in its turn. `coming` is about how many more positions this worker will get."""
        group = PositionGroup(len(positions))
        with self._lock:
            if self._stopped:
                group.over.set()
            self._coming = self._coming and max(1, coming)
            self._waiting[turn] = positions, group
        self._admit()
        return group

    def end(self, error: BaseException | None = None) -> None:
        """Note that no more groups will come. With an error, stop the run at once."""
        with self._lock:
            self._coming, self._error, run = 0, self._error or error, self._run
        if run and error:
            run.abort(error)
        elif run:
            run.wake()

    def stop(self) -> None:
        """Release all that wait, because the run is over or will never begin."""
        with self._lock:
            self._stopped = True
            for _, group in (*self._waiting.values(), *list(self._places.values())):
                group.over.set()

    def check(self, within: float = 1.0) -> None:
        """Raise if the driver has lost its lease. Storage is not asked twice `within` that many seconds."""
        if self.marker and (now := time.monotonic()) - self._checked > within:
            if not revalidation.exists(self.marker):
                self.end(OutputError(f"Another run has taken over {self.marker.parent}, or its work was removed."))
            self._checked = now
        if self._error:
            raise self._error

    def run(
        self,
        work: Work,
        options: Options,
        trace: Trace,
        *,
        collect: Collect,
        settle: Callable[[], None],
        expect: Callable[[Sequence[int]], None] = lambda _: None,
    ) -> None:
        def collecting(task: Task, ended: TaskEnded | None) -> None:
            collect(task, ended)
            self._count(task, ended)

        self._plan, self._expect, self.settle = work.plan, expect, settle
        run = Run(dataclasses.replace(work, plan=self, coming=lambda: self._coming), options, trace, collect=collecting)
        with self._lock:
            if self._error:
                raise self._error
            self._run = run
        self._admit()
        run.complete()

    def task(self, position: int, span: int) -> Task:
        """Return a task of neighbouring positions within one group."""
        first, size = self._places[position], 1
        while size < span and (place := self._places.get(position + size)) and place.group is first.group:
            if place.position != first.position + size:
                break
            size += 1
        task = self._plan.task(first.position, size)
        self._starts[task.key] = position
        return task

    def _admit(self) -> None:
        with self._lock:
            while self._run and self._turn in self._waiting:
                positions, group = self._waiting[self._turn]
                self._expect(positions)
                self._places.update({at: _FedPosition(each, group) for at, each in enumerate(positions, self.length)})
                self.length += len(positions)
                del self._waiting[self._turn]
                self._turn += 1
        if self._run:
            self._run.wake()

    def _count(self, task: Task, ended: TaskEnded | None) -> None:
        """Add a piece to its group. The run calls this under its lock, just after it has told of the failures."""
        group = self._places[start := self._starts[task.key]].group
        while self.failures:
            group.failures.append(self.failures.pop(0))
        if ended:
            group.ended.append(ended)
            group.left -= task.span
            if not group.left:
                group.over.set()
            for position in range(start, start + task.span):
                del self._places[position]
            del self._starts[task.key]
