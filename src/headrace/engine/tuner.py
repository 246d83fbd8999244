"""Chooses where each stage runs and how large a task is, from the trace alone. No I/O and no clock.

    inline --costs more than a hand-over--> threads --take turns--> processes
       ^                                       |                        |
       +------ gains nothing ------------------+<--- gain nothing ------+

Places are compared by how many CPUs' worth of the function they keep running, which unlike items per second does
not depend on which items happened to come by.

Two kinds of stage never move: one with `gpus` is in its device's process, and an `isolated` one in worker processes.
But a stage that carries state is held to one worker, and one whose state cannot be copied skips the threads.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.engine.plan import Stage
from headrace.engine.scheduler import ROUNDING
from headrace.engine.trace import JobEnded, Timing
from headrace.errors import UsageError

_CHEAP = 2e-6  # Seconds for an item, below which handing it over costs as much as doing it.
_WINDOW = 0.02  # Seconds of work, for each worker, that one judgement rests on.
_WORTH_PROCESSES = 0.75  # Seconds of work left. Less would end about when the processes had started.
_MOST_THREADS = 256
_TASK_SECONDS = {"inline": 0.01, "thread": 0.01, "process": 0.04, "gpu": 0.04}
# A process idles during each hand-over.
_TASK_BYTES = {"inline": 4 << 20, "thread": 4 << 20, "process": 32 << 20, "gpu": 32 << 20}
_LARGEST_SPAN = 16384
_LEAST_SHARE = 1 / 16  # Of a GPU. Each job that shares one takes a thread and two channels.


@dataclass(frozen=True)
class Placement:
    executor: str
    workers: int
    cpus: float  # What one job holds in the ledger.
    reason: str

    @property
    def task_seconds(self) -> float:
        return _TASK_SECONDS[self.executor] * max(1, self.workers / 8)  # The hand-overs of all share one GIL.

    @property
    def task_bytes(self) -> int:
        return _TASK_BYTES[self.executor]


@dataclass
class _Window:
    jobs: int = 0
    values: int = 0
    cpu: float = 0.0
    helped: float = 0.0  # The CPU time of native libraries' own threads meanwhile.
    running: float = 0.0  # Inside the function, less any wait for a CPU.
    turnaround: float = 0.0  # With the hand-over both ways, and likewise.

    @property
    def share(self) -> float:
        return min(1.0, self.cpu / max(self.running, 1e-9))


class StageTuner:
    def __init__(self, stage: Stage, cpus: int, gpus: int = 0) -> None:
        self.stage, self._cpus, self._gpus = stage, cpus, gpus
        self.borrowers = 0  # Workers beyond its CPUs' worth, which wait in `hr.gpu()` or hold the device.
        self._load = 1.0  # For an isolated stage: the share of a CPU that a job is counted for.
        self.barred: str | None = None  # Why it cannot run in a process.
        self.unshareable = None if stage.shareable else "threads cannot safely share it"  # Nor on threads.
        self.held: str | None = None  # Why it takes its items in order, on one worker.
        self.follows = True  # Whether it may, if it is cheap, run wherever its input is.
        self.least_task_seconds = 0.0  # Each job ends with a look at the function's state, which may be large.
        self.seconds = 0.0  # For one position of the plan.
        self.seconds_each = 0.0  # For one value.
        self._begin()

    def _begin(self) -> None:
        stage, gpus = self.stage, self._gpus
        self.cheap = self.settled = False
        self.awaited: Placement | None = None  # Where it moves when a process is ready.
        self._window, self._warm = _Window(), bool(self.seconds)
        self._share, self._best, self._doubts = 1.0, 0.0, 0
        self._holds_gil = ""  # The evidence.
        self._before = self.placement = Placement("inline", 1, 0, "there was too little work to judge by")
        if stage.gpus:
            # Feeding a device takes little of a CPU, and must never wait for one.
            workers, cpus = gpus * int(1 / gpu_demand(stage) + ROUNDING), stage.cpus if stage.cpus > 1 else 0
            self._settle(Placement("gpu", workers, cpus, "one process owns each GPU"))
        elif stage.executor == "inline":
            self._settle(Placement("inline", 1, 0, "built in" if stage.builtin else "you chose it"))
        elif stage.executor != "auto":
            self._settle(self._full(stage.executor, "built in" if stage.builtin else "you chose it"))
        elif stage.timeout:
            self._settle(self._full("process", "only a process can be stopped at a timeout"))
        elif stage.isolated and self.barred:
            self._settle_here(self.barred)
        elif stage.isolated:
            self._settle(self._full("process", "a crash then costs only its item"))
        elif stage.eager and self._width("thread") > 1:
            self._move("thread", self._width("thread"), "it releases the GIL")

    def bar(self, why: str) -> None:
        """Keep the stage out of processes, or refuse it if it needs one."""
        if self.stage.gpus:
            raise UsageError(
                f"Stage {self.stage.name} runs in the process that owns its GPU, but {why}. Make the stage a class "
                "that builds such things itself, and pass plain data in and out."
            )
        if self.stage.timeout:
            raise UsageError(f"Stage {self.stage.name} has a timeout, which needs a process, but {why}.")
        if self.stage.executor == "process":
            raise UsageError(
                f'Stage {self.stage.name} has executor="process", but {why}. Leave out executor=, or make the stage a '
                "class that opens files and connections in its constructor, and pass plain data in and out."
            )
        self.barred, self.awaited = why, None
        if not (self.cheap or self.held):
            self._settle_here(why)

    def bind_to_caller(self, why: str) -> None:
        self.barred = self.unshareable = why
        self.awaited, self.cheap = None, False
        self._settle(self._full("inline", why))

    def keep_off_threads(self, why: str) -> None:
        self.unshareable = why
        if self.placement.executor == "thread":
            self.placement, self.settled, self._window = self._full("inline", why), bool(self.barred), _Window()

    def hold(self, why: str | None) -> None:
        """Keep the stage to one worker, which is the caller if it can be. With no reason, place it anew."""
        self.held = why
        self._begin()
        if why and self.placement.executor == "gpu":
            self._settle(replace(self.placement, reason=why))
        elif why:
            self._settle(replace(self._full("process" if self.stage.timeout else "inline", why), workers=1))

    def task_seconds(self, placement: Placement) -> float:
        """Return how long a job should last in that place."""
        least = max(self.least_task_seconds, self.stage.least_task_seconds)
        return max(placement.task_seconds, 0 if placement.executor == "inline" else least)

    def move_to_processes(self) -> None:
        assert self.awaited
        self._before, self.placement, self.awaited = self.placement, self.awaited, None
        self._window, self._warm = _Window(), False

    def borrows(self, gpus: int, left: float) -> bool:
        """Place a stage whose jobs use `hr.gpu()`. Its waits for a slot say nothing of the GIL."""
        if self.borrowers or self.stage.builtin or self.held:
            return False
        self.borrowers, self.cheap, self._share, self._load = 2 * gpus, False, 1.0, 1.0
        executor, reason = self.placement.executor, self.placement.reason
        if self.settled and (self.barred or self.stage.executor != "auto" or executor == "process"):
            self._settle(self._full(executor, reason))
        else:
            reason = "while one worker has the GPU, the others use the CPUs"
            self._settle_here(reason)
            self._await_processes(reason, left)
        return True

    def count_as(self, load: float) -> None:
        self._load = load
        self._settle(self._full("process", "it waits for part of its time" if load < 1 else self.placement.reason))

    def observe(self, timing: Timing, job: JobEnded, workers: int, left: float) -> bool:
        """Take a job that ran in the present place, and the positions left. Return whether the stage moves."""
        total = sum(each.seconds for each in job.timings) or 1e-9
        part = timing.seconds / total
        self.seconds = _blend(self.seconds, timing.seconds / job.positions)
        self.seconds_each = _blend(self.seconds_each, timing.seconds / timing.values)
        if self.settled or self.awaited or self.borrowers:
            return False
        if not self._warm:  # First calls import, compile and fill caches. Only a slow one is worth judging by.
            self._warm = True
            if timing.seconds < _WINDOW or self.placement.executor == "process":
                return False
        window = self._window
        window.jobs += 1
        window.values += timing.values
        window.cpu += timing.cpu
        window.helped += job.helped * part
        window.running += max(timing.seconds - job.queued * part, timing.cpu)
        window.turnaround += max((job.turnaround - job.queued) * part, timing.cpu)
        executor = self.placement.executor
        if executor == "inline":
            enough = window.running >= _WINDOW / 4 or window.values >= 1000
        else:
            enough = window.jobs >= min(2 * workers, workers + 4) and window.turnaround >= _WINDOW * workers
        if not enough:
            return False
        self._window, old = _Window(), (self.placement, self.awaited, self.cheap)
        if executor == "inline":
            self._judge_inline(window, left)
        elif executor == "thread":
            self._judge_threads(window, workers, left)
        else:
            self._judge_processes(window, workers)
        return old != (self.placement, self.awaited, self.cheap)

    def _judge_inline(self, window: _Window, left: float) -> None:
        each, was_cheap = window.running / window.values, self.cheap
        self.cheap = each < _CHEAP * (3 if was_cheap else 1)
        if self.cheap:
            self.placement = replace(self.placement, reason="an item takes less time than handing it over would")
            return
        if self._holds_gil:
            self._await_processes(self._holds_gil, left)
            return
        if was_cheap:  # It was measured beside its neighbour. The next window is its own.
            return
        # A library such as `tokenizers` leaves the calling thread idle while its own compute.
        helped = window.share < 0.5 and window.helped > max(window.cpu, 0.2 * window.running)
        self._share = self._best = 1.0 if helped else window.share
        if self._waits:
            self._best = 1 / each
        if self._width("thread") == 1:
            self.placement = replace(self.placement, reason="there is no second CPU for it")
        elif self.unshareable:
            reason = self.barred or "the work left would end before processes had started"
            self.placement = replace(self.placement, reason=reason)
            self._await_processes(self.unshareable, left)
        elif helped:
            self._settle(self._full("thread", "it computes on its library's own threads"))
        elif self._waits:
            self._move("thread", 8, "it mostly waits")
        else:
            self._move("thread", self._width("thread"), "it releases the GIL")

    def _judge_threads(self, window: _Window, workers: int, left: float) -> None:
        busy = workers * window.cpu / window.turnaround  # In CPUs.
        if self._waits:
            rate = workers * window.values / window.turnaround
            if rate > 1.5 * self._best:
                self._best = rate
                if workers == self.placement.workers < self._width("thread"):
                    self._move("thread", 4 * workers, "it mostly waits")
                    return
            elif workers > 1 and busy < 0.5:  # Whatever it waits for can serve no more.
                self._settle(replace(self._before, reason="it mostly waits, and more threads made it no faster"))
                return
            self.settled = True
            if busy < 0.5 or self._cpus == 1:
                return
        elif busy >= 0.8 * workers * self._share:
            self._doubts = 0
            return
        elif (doubts := self._doubts + 1) < 2:
            self._doubts = doubts
            return
        self._best = busy
        self._holds_gil = f"it holds the GIL: {workers} threads kept {busy:.1f} CPUs busy"
        if busy < 1.25 and not self._waits:  # Threads that take turns only get in each other's way.
            self.placement = self._full("inline", "")
        if not self._await_processes(self._holds_gil, left):
            reason = "it holds the GIL, but the work left would end before processes had started"
            self.placement = replace(self.placement, reason=reason)

    def _judge_processes(self, window: _Window, workers: int) -> None:
        self._share = window.share
        busy = min(workers * window.cpu / window.turnaround, self._cpus)
        best = self._best if self._holds_gil or not self._waits else 0
        # New workers fault their memory in, and the others may still be starting, so one poor window proves nothing.
        self._doubts += 10 if workers >= min(2, self.placement.workers) else 1
        if busy >= best:
            self._settle(self._full("process", self.placement.reason))
        elif self._doubts >= 80:
            self._settle(replace(self._before, reason="processes were slower, because its data is costly to move"))

    def _await_processes(self, reason: str, left: float) -> bool:
        worth = left * self.seconds / self.placement.workers >= _WORTH_PROCESSES
        if worth and not self.barred:
            self.awaited, self.settled, self._doubts = self._full("process", reason), False, 0
        return self.awaited is not None

    @property
    def _waits(self) -> bool:
        return self._share < 0.5 and self.stage.cpus == 1

    def _demand(self) -> float:
        """Return a job's CPUs, rounded to a power of two so that neighbours that are alike fuse."""
        if self._load < 1:
            return self._load
        return 2.0 ** math.ceil(math.log2(max(self._share, 1e-4))) if self._waits else self.stage.cpus

    def _width(self, executor: str) -> int:
        if not self.stage.cpus:
            return min(max(4, self._cpus), 16)  # Enough requests in flight to keep storage busy.
        most = _MOST_THREADS if executor == "thread" else 4 * self._cpus
        return max(1, min(int(self._cpus / self._demand()), max(most, self._cpus)))

    def _full(self, executor: str, reason: str) -> Placement:
        if executor == "inline":
            return Placement(executor, 1, 0, reason)
        return Placement(executor, self._width(executor) + self.borrowers, self._demand(), reason)

    def _move(self, executor: str, workers: int, reason: str) -> None:
        full = self._full(executor, reason)
        self._before, self.placement = self.placement, replace(full, workers=min(workers, full.workers))

    def _settle_here(self, reason: str) -> None:
        self._settle(self._full("inline" if self.unshareable else "thread", reason))

    def _settle(self, placement: Placement) -> None:
        self.placement, self.settled = placement, True


def gpu_demand(stage: Stage) -> float:
    return max(stage.gpus, _LEAST_SHARE) if stage.gpus else 0


def _blend(old: float, new: float) -> float:
    """Follow a rise at once and a fall gradually, so that tasks are too small more often than too large."""
    return new if new > old else (old + 3 * new) / 4


class Tuner:
    def __init__(self, stages: Sequence[Stage], cpus: int, gpus: int = 0) -> None:
        self.stages = [StageTuner(stage, cpus, gpus) for stage in stages]
        self._span = 1
        self._together: defaultdict[range, _Window] = defaultdict(_Window)

    def observe_together(self, stages: range, job: JobEnded, left: float) -> bool:
        """Give isolated neighbours that wait more workers. They are judged as one, to stay in one worker."""
        tuners = self.stages[stages.start : stages.stop]
        for tuner in tuners:
            stage, in_process = tuner.stage, tuner.placement.executor == "process"
            if not (stage.isolated and in_process and stage.executor == "auto") or stage.pinned or tuner.borrowers:
                return False
        window, placement = self._together[stages], tuners[0].placement
        window.jobs += 1
        window.cpu += sum(timing.cpu for timing in job.timings)
        window.running += max(0.0, sum(timing.seconds for timing in job.timings) - job.queued)
        if window.jobs < 2 * placement.workers or window.running < 10 * _WINDOW * placement.workers:
            return False
        del self._together[stages]
        load, seconds = max(1, math.ceil(4 * window.share)) / 4, sum(tuner.seconds for tuner in tuners)
        worth = left * seconds / placement.workers >= 4 * _WORTH_PROCESSES
        if placement.cpus > 1 or not (load > placement.cpus or (worth and window.share < placement.cpus - 0.35)):
            return False
        for tuner in tuners:
            tuner.count_as(load)
        return True

    def placements(self) -> list[Placement]:
        """Return where each stage runs. A cheap one runs wherever its input already is."""
        placements: list[Placement] = []
        for tuner in self.stages:
            previous = placements[-1] if placements else None
            places = ("process",) if tuner.unshareable else ("thread", "process")
            if tuner.cheap and tuner.follows and previous and previous.executor in places and not tuner.barred:
                placements.append(replace(previous, reason="it is cheap, so it runs where its input is"))
            else:
                placements.append(tuner.placement)
        return placements

    def span(self, placements: Sequence[Placement], left: float) -> int:
        """Return how many positions the next task should cover, memory aside."""
        limits = [4.0 * self._span, _LARGEST_SPAN]
        # Our threads at both ends of isolated stages pay for each task, and share one GIL.
        least = _TASK_SECONDS["process"] if any(tuner.stage.isolated for tuner in self.stages) else 0
        for tuner, placement in zip(self.stages, placements, strict=True):
            limits.append(max(least, tuner.task_seconds(placement)) / max(tuner.seconds, 1e-9))
            if placement.workers > 1:
                limits.append(left / (2 * placement.workers))  # The last tasks are small, so that all end together.
        return max(1, int(min(limits)))

    def task_ended(self, span: int) -> None:
        self._span = span

    def pieces(self, values: int, stage: int, placements: Sequence[Placement]) -> int:
        """Return into how many pieces to split the values that are about to enter `stage`, memory aside."""
        workers = max(placement.workers for placement in placements[stage:])
        each = sum(tuner.seconds_each or math.inf for tuner in self.stages[stage:])
        return max(1, int(min(max(4 * workers, 32), values * each / _TASK_SECONDS["thread"])))
