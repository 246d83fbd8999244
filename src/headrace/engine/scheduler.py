"""Decides which work may start. No I/O and no clock: the runner feeds it events.

    admit -> [ready] -> start -> [running] -> finish -> [ready] ... -> [done] -> take -> release

A task enters as one piece, and a job is one piece passing through one or more stages. A job that fans out, or is cut
short, leaves several pieces whose paths extend its own, so sorting by task and path always gives the source's order.

A task's reservation covers its first unreleased piece. Any other piece pays for itself before it starts.

A job whose result may depend on all earlier items is parked when it ends: it frees its worker, keeps its memory, and
is finished only once every earlier piece has passed its stages.

A GPU is held in one of two ways. Its own process is handed jobs, up to twice what fits it, so that the next one's
data has arrived when the last one ends; that process runs only as many at once as do fit. Or it is lent, whole, to a
job that is running elsewhere, once it has no jobs.
"""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

INLINE = "inline"  # The pool of the thread that consumes the results.
GPU = "gpu"  # The pool of the processes that own the devices.
ROUNDING = 1e-6  # Fractions of a CPU or GPU do not add up exactly.

_MOST_PARKED = 1000

Piece = tuple[int, ...]  # The task's number, then the piece's index at each fan-out.


@dataclass(frozen=True)
class Demand:
    """What a stage's job holds while it runs. Neighbours with equal demands fuse into one job."""

    pool: Hashable
    cpus: float = 0
    gpus: float = 0
    cores: int = 0  # How many it is kept to, if any.
    ahead: bool = field(default=False, compare=False)  # Whether it may queue on a device that is in use.
    fans_out: bool = field(default=False, compare=False)  # Ends a job, so that its pieces can spread.
    in_order: bool = field(default=False, compare=False)  # It takes a piece only when all earlier ones have passed it.
    apart: Hashable = None  # Stages that differ in this never fuse.


class Job(NamedTuple):
    piece: Piece
    stages: range
    demand: Demand
    reserved: int  # The memory that is held for it.
    device: int | None = None


class Next(NamedTuple):
    """A piece that a job leaves. After a failure its stage is past the last, and for a retry it is the job's own."""

    stage: int
    holds: int = 0  # Bytes.


@dataclass
class _Task:
    reserved: int
    pieces: list[Piece]  # Unreleased, in order.


class Scheduler:
    def __init__(self, stages: int, *, cpus: float, memory: int, ordered: bool) -> None:
        # The runner may change these at any moment. What is already running keeps what it was given.
        self.demands = [Demand(INLINE)] * stages
        self.workers: dict[Hashable, int] = {INLINE: 1}
        self.cpus, self.memory = cpus, memory
        self.owned: Collection[int] = ()  # The devices whose processes are ready.
        self.backlog: dict[int, int] = {}  # With so many pieces waiting for a stage, no more are made for it.
        self.primed = 0  # While nothing waits for this stage, those before it go first.
        self.unknown: Collection[int] = ()  # Stages whose peak has not been measured.
        self.probes = 1  # How many jobs may be in those at once.
        self.window = 1  # The most tasks in flight, and the most pieces that run ahead of their task's first.
        self.peak: Callable[[Piece, int], int] = lambda piece, stage: 0  # From that stage on, by the latest estimate.

        self.cpus_held = 0.0
        self.gpus_held: list[float] = []  # One for each device.
        self.lent: dict[Piece, int] = {}
        self._asking: dict[Piece, Job] = {}
        self.memory_held = 0
        self.running: dict[Piece, Job] = {}
        self._parked: dict[Piece, Job] = {}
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

    @property
    def has_place(self) -> bool:
        """Whether the window has room for a task. Unless results are ordered, one slow item stops no other."""
        return len(self._tasks) < self.window + (0 if self._ordered else min(len(self._parked), _MOST_PARKED))

    def has_room(self, peak: int) -> bool:
        # A task larger than the whole budget runs alone, because waiting would never help it.
        return not self._tasks or (self.has_place and self.memory_held + peak <= self.memory)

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
        """Start the next job for the inline pool, or for any other. Later stages go first, and then older pieces."""
        cpus_awaited, gpus_awaited = False, bool(self._asking)
        order = [*reversed(range(len(self._ready)))]
        if self.primed and not self._ready[self.primed]:
            order = order[-self.primed :] + order[: -self.primed]
        for stage in order:
            ready, demand = self._ready[stage], self.demands[stage]
            if not ready or (demand.pool == INLINE) != inline:
                continue
            if self._busy[demand.pool] >= self.workers.get(demand.pool, 0) or self._is_held_back(stage):
                continue
            # What a more urgent job is waiting for is not handed to a smaller one, or the large one might never fit.
            device = self._device_for(demand) if demand.gpus else None
            if demand.gpus and (gpus_awaited or device is None):
                gpus_awaited = True
            elif demand.cpus and (cpus_awaited or not self._has_cpus(demand.cpus)):
                cpus_awaited = True
            elif job := self._begin(stage, device):
                return job
        return None

    def ask_for_gpu(self, job: Job) -> None:
        """Queue a job for a device. Until it returns the device, its CPUs are free for another job."""
        self._asking[job.piece] = job
        self.cpus_held -= job.demand.cpus

    def lend_gpus(self) -> bool:
        """Give idle devices to the jobs that have asked, later stages first. Return whether any was given."""
        idle = [device for device, held in enumerate(self.gpus_held) if held < ROUNDING]
        asking = sorted(self._asking.values(), key=lambda job: (-job.stages.start, job.piece))
        for job, device in zip(asking, idle, strict=False):
            del self._asking[job.piece]
            self.lent[job.piece], self.gpus_held[device] = device, math.inf
        return bool(asking and idle)

    def return_gpu(self, job: Job) -> None:
        """Take a job's device back. The job gets its CPUs at once, even if that passes the limit for a while."""
        if job.piece in self.lent:
            self.gpus_held[self.lent.pop(job.piece)] = 0.0
        elif not self._asking.pop(job.piece, None):
            return
        self.cpus_held += job.demand.cpus

    def probing(self) -> list[Job]:
        return [job for job in self.running.values() if any(stage in self.unknown for stage in job.stages)]

    def park(self, job: Job) -> None:
        self._stop(job)
        self._parked[job.piece] = job

    def next_parked(self) -> Job | None:
        """Return a parked job whose stages every earlier piece has passed."""
        firsts = {job.stages.start: job for _, job in sorted(self._parked.items(), reverse=True)}
        return next((job for job in firsts.values() if self._is_first(job.piece, job.stages[-1])), None)

    def finish(self, job: Job, leaves: Sequence[Next]) -> list[Piece]:
        piece, task = job.piece, self._tasks[job.piece[0]]
        if not self._parked.pop(piece, None):
            self._stop(job)
        held, (first, *others) = sum(each.holds for each in leaves), leaves
        # What really exists is charged whether it fits or not. A result needs no more than itself.
        finished = not others and first.stage == len(self._ready) and (piece in self._paid or len(task.pieces) == 1)
        self._reserve(piece, held if finished else max(held, self._reserved(piece) or 0))
        at = bisect.bisect_left(task.pieces, piece)
        children = [(*piece, index) for index in range(len(leaves))] if others else [piece]
        # The last of its siblings is followed by more of them. Otherwise an endless item's paths would grow for ever.
        if (
            others
            and len(piece) > 1
            and all(each[: len(piece) - 1] != piece[:-1] for each in task.pieces[at + 1 : at + 2])
        ):
            children = [(*piece[:-1], piece[-1] + index) for index in range(len(leaves))]
        task.pieces[at : at + 1] = children
        if others and piece in self._paid:
            self._paid[children[0]] = self._paid.pop(piece)
        for child, each in zip(children, leaves, strict=True):
            self._ready_or_done(child, each.stage)
        return children

    def take(self) -> Piece | None:
        """Return a piece that has passed its last stage. When ordered, the one before must have been released."""
        if not self._ordered:
            return self._done.pop() if self._done else None
        if (oldest := self._oldest()) not in self._done:
            return None
        self._done.remove(oldest)
        return oldest

    def release(self, piece: Piece) -> bool:
        """Let go of a piece that was taken. Return whether it was its task's last."""
        task = self._tasks[piece[0]]
        del task.pieces[bisect.bisect_left(task.pieces, piece)]
        self.memory_held -= self._paid.pop(piece, 0)
        if not task.pieces:
            self.memory_held -= self._tasks.pop(piece[0]).reserved
        elif (paid := self._paid.pop(task.pieces[0], None)) is not None:  # The task's reservation passes to it.
            self.memory_held -= min(paid, task.reserved)
            task.reserved = max(paid, task.reserved)
        return not task.pieces

    def _stop(self, job: Job) -> None:
        del self.running[job.piece]
        self.return_gpu(job)  # Its holder may have been killed.
        self._hold(job, -1)

    def _is_first(self, piece: Piece, stage: int) -> bool:
        """Return whether every earlier piece has passed that stage."""
        if any(ready and ready[0] < piece for ready in self._ready[: stage + 1]):
            return False
        jobs = itertools.chain(self.running.values(), self._parked.values())
        return not any(job.piece < piece and job.stages.start <= stage for job in jobs)

    def _oldest(self) -> Piece:
        return next(iter(self._tasks.values())).pieces[0] if self._tasks else ()

    def _has_cpus(self, amount: float) -> bool:
        return self.cpus_held < ROUNDING or self.cpus_held + amount <= self.cpus + ROUNDING

    def _device_for(self, demand: Demand) -> int | None:
        owned = [device for device in self.owned if not device] if demand.in_order else self.owned
        device = min(owned, key=self.gpus_held.__getitem__, default=None)
        fits = device is not None and self.gpus_held[device] + demand.gpus <= 1 + demand.ahead + ROUNDING
        return device if fits else None

    def _is_held_back(self, stage: int) -> bool:
        stages = self._fused(stage)
        last = max((each for each in stages if self.demands[each].in_order), default=None)
        if last is not None and not self._is_first(self._ready[stage][0], last):
            return True
        if any(each in self.unknown for each in stages) and len(self.probing()) >= self.probes:
            return True
        full = stages.stop in self.backlog and len(self._ready[stages.stop]) >= self.backlog[stages.stop]
        return full and self._ready[stage][0] != self._oldest()

    def _fused(self, stage: int) -> range:
        demands, stop = self.demands, stage + 1
        while stop < len(demands) and demands[stop] == demands[stage] and not demands[stop - 1].fans_out:
            stop += 1
        return range(stage, stop)

    def _begin(self, stage: int, device: int | None) -> Job | None:
        piece = self._ready[stage][0]
        reserved = self._reserved(piece)
        needed = max(self.peak(piece, stage), reserved or 0)
        if piece != self._oldest():  # The oldest always starts, even where its estimate has outgrown the budget.
            if reserved is None and len(self._paid) >= self.window:
                return None
            if self.memory_held + needed - (reserved or 0) > self.memory:
                return None
        self._reserve(piece, needed)
        heapq.heappop(self._ready[stage])
        job = self.running[piece] = Job(piece, self._fused(stage), self.demands[stage], needed, device)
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
        if job.device is not None:
            self.gpus_held[job.device] += sign * job.demand.gpus

    def _ready_or_done(self, piece: Piece, stage: int) -> None:
        if stage < len(self._ready):
            heapq.heappush(self._ready[stage], piece)
        else:
            self._done.add(piece)
