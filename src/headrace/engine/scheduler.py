"""Decides which work may start. No I/O and no clock: the runner feeds it events.

    admit -> [ready] -> start -> [running] -> finish -> [ready] ... -> [done] -> take -> release

A task enters as one piece. A stage that fans out turns a piece into several, whose paths extend its own, so sorting
by task and path always gives the source's order. A job is one piece passing through one or more stages.
"""

import heapq
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

INLINE = "inline"  # The pool of the thread that consumes the results.
_ROUNDING = 1e-6  # Fractions of a CPU or GPU do not add up exactly.

Piece = tuple[int, ...]  # The task's number, then the piece's index at each fan-out.


@dataclass(frozen=True)
class Demand:
    """What a stage's job holds while it runs. Neighbours with equal demands fuse into one job."""

    pool: Hashable
    cpus: float = 0
    gpus: float = 0
    scratch: int = field(default=0, compare=False)  # A task's reservation covers one job; others at once add this.
    fans_out: bool = field(default=False, compare=False)  # Ends a job, so that its pieces can spread.
    apart: Hashable = None  # Stages that differ in this never fuse.


class Job(NamedTuple):
    piece: Piece
    stages: range
    demand: Demand
    extra: int | None  # Memory held beyond its task's reservation. None for the job that the reservation covers.


@dataclass
class _Task:
    reserved: int
    unreleased: int = 1
    undone: int = 1
    covering: bool = False  # Whether a running job is using the reservation.


class Scheduler:
    def __init__(self, stages: int, *, cpus: float, gpus: float, memory: int, ordered: bool) -> None:
        # The runner may change these at any moment. What is already running keeps what it was given.
        self.demands = [Demand(INLINE)] * stages
        self.workers: dict[Hashable, int] = {INLINE: 1}
        self.cpus, self.gpus, self.memory = cpus, gpus, memory
        self.window = 1

        self.cpus_held = self.gpus_held = 0.0
        self.memory_held = 0
        self.running: dict[Piece, Job] = {}
        self._busy: Counter[Hashable] = Counter()
        self._ordered = ordered
        self._admitted = 0
        self._tasks: dict[int, _Task] = {}
        self._ready: list[list[Piece]] = [[] for _ in range(stages)]
        self._untaken: list[Piece] = []  # Every piece that `take` has yet to give, done or not, when ordered.
        self._split: set[Piece] = set()
        self._done: set[Piece] = set()

    @property
    def in_flight(self) -> int:
        return len(self._tasks)

    def has_room(self, peak: int) -> bool:
        # A task larger than the whole budget runs alone, because waiting would never help it.
        return not self._tasks or (len(self._tasks) < self.window and self.memory_held + peak <= self.memory)

    def admit(self, peak: int) -> Piece:
        # In plan order, each with its whole peak reserved: the oldest task can then always finish.
        assert self.has_room(peak)
        piece = (self._admitted,)
        self._admitted += 1
        self._tasks[piece[0]] = _Task(peak)
        self.memory_held += peak
        self._enter(piece, 0)
        return piece

    def start(self, *, inline: bool = False) -> Job | None:
        """The next job for the inline pool, or for any other. Later stages go first, and older pieces within one."""
        awaited: set[str] = set()
        for stage in reversed(range(len(self._ready))):
            ready, demand = self._ready[stage], self.demands[stage]
            if not ready or (demand.pool == INLINE) != inline:
                continue
            if self._busy[demand.pool] >= self.workers.get(demand.pool, 0):
                continue
            # What a more urgent job is waiting for is not handed to a smaller one, or the large one might never fit.
            needed = {name for name, amount in (("cpus", demand.cpus), ("gpus", demand.gpus)) if amount}
            short = {name for name in needed if not self._fits(name, getattr(demand, name))}
            if short or needed & awaited:
                awaited |= short
            elif job := self._begin(stage):
                return job
        return None

    def finish(self, job: Job, pieces: int = 1, *, holds: int | None = None) -> list[Piece]:
        """Passes the job's output on, as that many pieces. `holds` is what the task keeps once all are done."""
        assert pieces >= 1
        task = self._end(job)
        if pieces == 1:
            children = [job.piece]
            self._advance(job.piece, job.stages.stop)
        else:
            children = [(*job.piece, index) for index in range(pieces)]
            task.unreleased += pieces - 1
            task.undone += pieces - 1
            if self._ordered:
                self._split.add(job.piece)
            for child in children:
                self._enter(child, job.stages.stop)
        if holds is not None and not task.undone and holds < task.reserved:
            self.memory_held -= task.reserved - holds
            task.reserved = holds
        return children

    def fail(self, job: Job) -> None:
        """Nothing is left for later stages. The piece keeps its place in the order."""
        self._end(job)
        self._advance(job.piece, len(self._ready))

    def retry(self, job: Job) -> None:
        self._end(job)
        self._advance(job.piece, job.stages.start)

    def take(self) -> Piece | None:
        """A piece that has passed its last stage."""
        if not self._ordered:
            return self._done.pop() if self._done else None
        while self._untaken and self._untaken[0] in self._split:
            self._split.remove(heapq.heappop(self._untaken))
        if not self._untaken or self._untaken[0] not in self._done:
            return None
        self._done.remove(self._untaken[0])
        return heapq.heappop(self._untaken)

    def release(self, piece: Piece) -> bool:
        """Lets go of a piece that was taken. True if it was its task's last."""
        task = self._tasks[piece[0]]
        task.unreleased -= 1
        if not task.unreleased:
            self.memory_held -= self._tasks.pop(piece[0]).reserved
        return not task.unreleased

    def _fits(self, resource: str, amount: float) -> bool:
        held: float = getattr(self, f"{resource}_held")
        return held < _ROUNDING or held + amount <= getattr(self, resource) + _ROUNDING

    def _begin(self, stage: int) -> Job | None:
        ready, demand, stop = self._ready[stage], self.demands[stage], stage + 1
        scratch = demand.scratch
        while stop < len(self.demands) and self.demands[stop] == demand and not self.demands[stop - 1].fans_out:
            scratch = max(scratch, self.demands[stop].scratch)
            stop += 1
        piece = ready[0]
        if self._tasks[piece[0]].covering and self.memory_held + scratch > self.memory:
            free = [other for other in ready if not self._tasks[other[0]].covering]
            if not free:
                return None
            piece = min(free)
            ready.remove(piece)
            heapq.heapify(ready)
        else:
            heapq.heappop(ready)
        task = self._tasks[piece[0]]
        job = self.running[piece] = Job(piece, range(stage, stop), demand, scratch if task.covering else None)
        task.covering = True
        self._hold(job, 1)
        return job

    def _end(self, job: Job) -> _Task:
        del self.running[job.piece]
        self._hold(job, -1)
        task = self._tasks[job.piece[0]]
        if job.extra is None:
            task.covering = False
        return task

    def _hold(self, job: Job, sign: int) -> None:
        self._busy[job.demand.pool] += sign
        self.cpus_held += sign * job.demand.cpus
        self.gpus_held += sign * job.demand.gpus
        self.memory_held += sign * (job.extra or 0)

    def _enter(self, piece: Piece, stage: int) -> None:
        if self._ordered:
            heapq.heappush(self._untaken, piece)
        self._advance(piece, stage)

    def _advance(self, piece: Piece, stage: int) -> None:
        if stage < len(self._ready):
            heapq.heappush(self._ready[stage], piece)
        else:
            self._done.add(piece)
            self._tasks[piece[0]].undone -= 1
