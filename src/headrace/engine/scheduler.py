"""Decides which work may start. No I/O and no clock: the runner feeds it events.

    admit -> [ready] -> start -> [running] -> finish -> [ready] ... -> [done] -> take -> release

A task enters as one piece, and a job is one piece passing through one or more stages. A job that fans out, or is cut
short, leaves several pieces whose paths extend its own, so sorting by task and path always gives the source's order.

A task's reservation covers its first unreleased piece. Any other piece pays for itself before it starts.
"""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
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
    fans_out: bool = field(default=False, compare=False)  # Ends a job, so that its pieces can spread.
    apart: Hashable = None  # Stages that differ in this never fuse.


class Job(NamedTuple):
    piece: Piece
    stages: range
    demand: Demand
    reserved: int  # The memory that is held for it.


class Next(NamedTuple):
    """A piece that a job leaves. After a failure its stage is past the last, and for a retry it is the job's own."""

    stage: int
    holds: int = 0  # Bytes.


@dataclass
class _Task:
    reserved: int
    pieces: list[Piece]  # Unreleased, in order.


class Scheduler:
    def __init__(self, stages: int, *, cpus: float, gpus: float, memory: int, ordered: bool) -> None:
        # The runner may change these at any moment. What is already running keeps what it was given.
        self.demands = [Demand(INLINE)] * stages
        self.workers: dict[Hashable, int] = {INLINE: 1}
        self.cpus, self.gpus, self.memory = cpus, gpus, memory
        self.window = 1  # The most tasks in flight, and the most pieces that run ahead of their task's first.
        self.peak: Callable[[Piece, int], int] = lambda piece, stage: 0  # From that stage on, by the latest estimate.

        self.cpus_held = self.gpus_held = 0.0
        self.memory_held = 0
        self.running: dict[Piece, Job] = {}
        self._busy: Counter[Hashable] = Counter()
        self._ordered = ordered
        self._admitted = 0
        self._tasks: dict[int, _Task] = {}
        self._paid: dict[Piece, int] = {}
        self._ready: list[list[Piece]] = [[] for _ in range(stages)]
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
        self._tasks[piece[0]] = _Task(peak, [piece])
        self.memory_held += peak
        self._ready_or_done(piece, 0)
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

    def finish(self, job: Job, leaves: Sequence[Next]) -> list[Piece]:
        piece, task = job.piece, self._tasks[job.piece[0]]
        del self.running[piece]
        self._hold(job, -1)
        held, (first, *others) = sum(each.holds for each in leaves), leaves
        # What really exists is charged whether it fits or not. A result needs no more than itself.
        finished = not others and first.stage == len(self._ready) and (piece in self._paid or len(task.pieces) == 1)
        self._reserve(piece, held if finished else max(held, self._reserved(piece) or 0))
        children = [(*piece, index) for index in range(len(leaves))] if others else [piece]
        at = bisect.bisect_left(task.pieces, piece)
        task.pieces[at : at + 1] = children
        if others and piece in self._paid:
            self._paid[children[0]] = self._paid.pop(piece)
        for child, each in zip(children, leaves, strict=True):
            self._ready_or_done(child, each.stage)
        return children

    def take(self) -> Piece | None:
        """A piece that has passed its last stage. When ordered, the one before it must have been released."""
        if not self._ordered:
            return self._done.pop() if self._done else None
        if (oldest := self._oldest()) not in self._done:
            return None
        self._done.remove(oldest)
        return oldest

    def release(self, piece: Piece) -> bool:
        """Lets go of a piece that was taken. True if it was its task's last."""
        task = self._tasks[piece[0]]
        del task.pieces[bisect.bisect_left(task.pieces, piece)]
        self.memory_held -= self._paid.pop(piece, 0)
        if not task.pieces:
            self.memory_held -= self._tasks.pop(piece[0]).reserved
        elif (paid := self._paid.pop(task.pieces[0], None)) is not None:  # The task's reservation passes to it.
            self.memory_held -= min(paid, task.reserved)
            task.reserved = max(paid, task.reserved)
        return not task.pieces

    def _oldest(self) -> Piece:
        return next(iter(self._tasks.values())).pieces[0] if self._tasks else ()

    def _fits(self, resource: str, amount: float) -> bool:
        held: float = getattr(self, f"{resource}_held")
        return held < _ROUNDING or held + amount <= getattr(self, resource) + _ROUNDING

    def _begin(self, stage: int) -> Job | None:
        piece, demand, stop = self._ready[stage][0], self.demands[stage], stage + 1
        reserved = self._reserved(piece)
        needed = max(self.peak(piece, stage), reserved or 0)
        if piece != self._oldest():  # The oldest always starts, even where its estimate has outgrown the budget.
            if reserved is None and len(self._paid) >= self.window:
                return None
            if self.memory_held + needed - (reserved or 0) > self.memory:
                return None
        self._reserve(piece, needed)
        heapq.heappop(self._ready[stage])
        while stop < len(self.demands) and self.demands[stop] == demand and not self.demands[stop - 1].fans_out:
            stop += 1
        job = self.running[piece] = Job(piece, range(stage, stop), demand, needed)
        self._hold(job, 1)
        return job

    def _reserved(self, piece: Piece) -> int | None:
        task = self._tasks[piece[0]]
        return task.reserved if piece == task.pieces[0] else self._paid.get(piece)

    def _reserve(self, piece: Piece, size: int) -> None:
        self.memory_held += size - (self._reserved(piece) or 0)
        task = self._tasks[piece[0]]
        if piece == task.pieces[0]:
            task.reserved = size
        else:
            self._paid[piece] = size

    def _hold(self, job: Job, sign: int) -> None:
        self._busy[job.demand.pool] += sign
        self.cpus_held += sign * job.demand.cpus
        self.gpus_held += sign * job.demand.gpus

    def _ready_or_done(self, piece: Piece, stage: int) -> None:
        if stage < len(self._ready):
            heapq.heappush(self._ready[stage], piece)
        else:
            self._done.add(piece)
