"""Knows what a task and a worker cost in memory, and so how many of each the budget allows.

Built-in stages declare their peak. A user's function is measured, first alone and then in every job.
"""

import math
from collections.abc import Iterable, Sequence

from headrace.engine.code import will_import
from headrace.engine.options import Allowance, Options
from headrace.engine.plan import Work
from headrace.engine.scheduler import Piece
from headrace.engine.trace import MemorySeen, Trace
from headrace.engine.workers.base import Outcome, is_class_stage
from headrace.errors import BudgetError
from headrace.system.process import Footprint, footprint, freed_memory, release_freed_memory, release_thread_heap
from headrace.units import format_size

_OURS = 4_000_000  # Threads' stacks and the engine's own objects.
_DRIFT = 6_000_000  # How much a process's size differs from one start to the next.
_BARE_PROCESS = 25_000_000
_THREAD_HEAP = 32 << 20  # About how much freed memory glibc keeps for each thread. Larger arrays go back at once.
_CROWD = 16
_SLACK = 1.05  # On what was measured.


def held_already(options: Options, allowance: Allowance) -> int:
    """Return what this process takes of a budget that covers all of it. A default budget leaves that out."""
    return footprint().resident if options.whole_process and not allowance.memory_source else 0


def ask_for(least: int, allowance: Allowance, held: int) -> str:
    """Return advice, with no full stop, on getting a budget of `least`, of which the process takes `held`."""
    asked = f"{math.ceil((least + (_DRIFT if held else 0)) / 1e6)}MB"
    needs = f"This job needs at least {asked}"
    if allowance.memory_source:
        return f"{needs}, and the default comes from what is left under {allowance.memory_source}. Give it more memory"
    ours = f", of which Python and its libraries take {format_size(held)}" if held else ""
    return f'{needs}{ours}. Pass memory="{asked}" (--memory {asked}) or more'


def too_small(least: int, allowance: Allowance, held: int) -> BudgetError:
    return BudgetError(f"A budget of {format_size(allowance.memory)} is too small. {ask_for(least, allowance, held)}.")


class Budget:
    def __init__(self, work: Work, options: Options, allowance: Allowance, trace: Trace) -> None:
        self._work, self._options, self._allowance, self._trace = work, options, allowance, trace
        self._start = self._latest = footprint()
        self._held = held_already(options, allowance)
        self.total = max(1, allowance.memory - self._held - work.fixed_memory - min(_OURS, allowance.memory // 8))
        self.scratch = [stage.memory or 0 for stage in work.stages]
        # What a function imports costs every worker process, and a declared peak seldom allows for it.
        self._importing = {index for index, stage in enumerate(work.stages) if will_import(stage.function)}
        self.unmeasured = self._importing | {index for index, stage in enumerate(work.stages) if stage.memory is None}
        self.value_bytes = [0.0] * len(work.stages)  # What each stage makes of one value.
        self.copies = 2  # Of a piece's data at once: in, out, and with processes also on its way.
        self.piece_bytes = 1  # The most that a piece is allowed to grow to, give or take one value.
        self.item_bytes = 1  # The most that all the pieces of one item may take at once.
        self.unbuilt = {index for index, stage in enumerate(work.stages) if is_class_stage(stage.function)}
        self.shipped = [0] * len(work.stages)  # What a stage's function takes to a worker process.
        self.instances = [0] * len(work.stages)  # What a class stage's instance holds.
        self._resident = [0] * len(work.stages)  # What a stage's process holds between jobs, once one has started.
        self.room = 0  # What the workers leave of the total, for tasks.
        self.in_use = 0  # By the run, at the last look.
        self.channel = min(max(allowance.memory // (32 * allowance.cpus), 1 << 20), 128 << 20)
        self._largest_output = self._trimmed = 0
        self._watched: dict[Piece, tuple[Footprint, int]] = {}  # This process at each job's start, and its peak since.
        self._most_watched = 1  # At once, since a job last started alone.
        matters = self.total < 64 * _THREAD_HEAP and any(stage.is_measured for stage in work.stages)
        self._freed = freed_memory() if matters else None
        self._warned_of: set[int] = set()

    def refuse_if_too_small(self) -> None:
        least = self._held + self._work.fixed_memory + _OURS + self.peak(1)
        if self._held:
            least = max(least, self._start.peak)  # Compiling may have taken more than the run will.
        if least > self._allowance.memory:
            raise too_small(least, self._allowance, self._held)

    def peak(self, values: int, stage: int = 0) -> int:
        """Return the peak memory of a piece of that many values, from that stage to the last."""
        each = max(self.value_bytes[stage:])
        data = min(values * each, max(self.piece_bytes + each * (values > 1), each))
        return self._work.task_memory + max(self.scratch[stage:]) + int(self.copies * data)

    def most_values(self, stage: int = 0) -> float:
        """Return how many values a piece may have, from that stage on."""
        return self.piece_bytes / max(1, *self.value_bytes[stage:])

    def costs(self) -> tuple[int, ...]:
        """Return the estimates, coarsely. When they change, the workers should be counted again."""
        sizes = (self.peak(1), *self._resident, sum(self.instances), self._largest_output)
        return (
            len(self.unmeasured) + len(self.unbuilt) + len(self._importing),
            *(int(32 * math.log(size + self.total / 1000 + 1)) for size in sizes),
        )

    def worker(self, stages: Sequence[int], *, process: bool, lanes: int = 1) -> int:
        """Return the memory that one more worker for these stages holds between jobs."""
        if not process:
            return sum(self.instances[stage] for stage in stages) + min(2 * self._largest_output, _THREAD_HEAP)
        idle_arenas = 2 * lanes * min(self.channel, 2 * self._largest_output) + self._largest_output
        shipped = sum(self.shipped[stage] for stage in stages)  # Its arrays stay in shared memory.
        if not (resident := self.resident(stages)):
            return _BARE_PROCESS + shipped + sum(self.instances[stage] for stage in stages) + idle_arenas
        return int(resident * _SLACK) + shipped + idle_arenas

    def resident(self, stages: Iterable[int]) -> int:
        return max((self._resident[stage] for stage in stages), default=0)

    def process_holds(self, stages: Iterable[int], size: int) -> None:
        """Record what a stage's process holds, with its imports, its instances and any CUDA context."""
        for stage in stages:
            self._resident[stage] = max(self._resident[stage], size)

    def knows_process(self, stages: Sequence[int]) -> bool:
        """Return whether such a process has been measured after it imported what its function's body does."""
        return bool(self.resident(stages)) and self._importing.isdisjoint(stages)

    def unseen_processes(self, stages: Sequence[int]) -> int:
        """Return how many processes to start unmeasured. None is likely to import more than this one has."""
        if self.unbuilt.intersection(stages):
            return 1
        return max(1, self.total // 3 // (self.worker(stages, process=True) + self._latest.private))

    def watch(self, piece: Piece) -> None:
        """Begin to measure a job that starts in this process."""
        now = self._now()
        self._watched[piece] = (now, now.private)
        self._most_watched = max(self._most_watched, len(self._watched)) if len(self._watched) > 1 else 1

    def sample(self, workers: Sequence[int]) -> None:
        now = self._latest = footprint()
        self._raise_peaks(now.private)
        if now.private - max(self._trimmed, self._start.private) > self.total / 8 and not self._work.fixed_grid:
            release_freed_memory()  # What one thread's heap keeps, another cannot use.
            self._trimmed = footprint().private
        self._trimmed = min(self._trimmed, now.private)
        self._seen(now, workers)

    def learn(self, piece: Piece, stages: range, outcome: Outcome) -> int:
        """Take a finished job's measurements, and return the most memory that it held."""
        ran = stages[: len(outcome.timings)]
        output = max((timing.size for timing in outcome.timings), default=0)
        for stage, timing in zip(ran, outcome.timings, strict=True):
            self.value_bytes[stage] = max(timing.size / timing.values, timing.largest, 0.99 * self.value_bytes[stage])
        self._largest_output = max(self._largest_output, output)
        for stage, size in outcome.built.items():
            self.instances[stage] = self.instances[stage] or size  # Later ones are built beside other jobs.
        self.process_holds(stages, outcome.resident)
        if outcome.resident:
            self._importing.difference_update(ran)
        expected, scratch = max(self.scratch), outcome.scratch
        if watched := self._watched.pop(piece, None):
            (before, peak), after = watched, self._now()
            if after.peak > before.peak:
                peak = max(peak, after.private_peak)
                self._seen(after._replace(private=peak), ())
            peak, lasting = max(peak, after.private), after.private
            if lasting - before.private - output > expected + self.total / 32:
                lasting = self._without_kept_scratch(lasting)
            # What outlasts the job is its output, or the caller's. What the other jobs' shares explain is theirs.
            others = (self._most_watched - 1) * (expected + 2 * self._largest_output)
            scratch = peak - max(before.private, lasting - output) - others
        self.unmeasured.difference_update(ran)
        self.unbuilt.difference_update(ran)
        if scratch is None or scratch - output <= expected:
            return self._work.task_memory + max(scratch or 0, output)
        for stage in ran:
            if self._work.stages[stage].is_measured:
                self.scratch[stage] = int((scratch - output) * _SLACK)
        return self._work.task_memory + scratch

    def forget(self, piece: Piece) -> None:
        self._watched.pop(piece, None)

    def report_overrun(self, stages: Sequence[int], size: int) -> None:
        declare = (
            ", or declare the peak of its largest item with map(memory=...), or for a recording with a SignalStep's "
            "scratch_bytes"
        ) * any(not self._work.stages[stage].builtin for stage in stages)
        self._warn_once(
            stages,
            f"took {format_size(size)} for one item, so the run may have passed its budget of "
            f"{format_size(self._allowance.memory)}. Fewer items now run at once, down to one. "
            f"Raise the budget{declare}.",
        )

    def report_too_large(self, stages: Sequence[int], size: int) -> None:
        self._warn_once(
            stages,
            f"needs {format_size(size)} for one worker and one item, which passes the budget of "
            f"{format_size(self._allowance.memory)}. It runs one item at a time. Raise the budget.",
        )

    def report_grown_workers(self, stages: Sequence[int], workers: int) -> None:
        self._warn_once(
            stages,
            f"came to hold {format_size(self.resident(stages))} in a process once it had run, so its {workers} "
            f"processes may have passed the budget of {format_size(self._allowance.memory)}. Fewer now run. "
            "Import its libraries at the top of its module, or load its data in a class's constructor.",
        )

    def _warn_once(self, stages: Sequence[int], what: str) -> None:
        """Warn about the user's stages among these, unless all have been named before."""
        theirs = [stage for stage in stages if self._work.stages[stage].is_measured]
        if not self._warned_of.issuperset(theirs):
            self._warned_of.update(theirs)
            self._trace.warn(f"Stage {' or '.join(self._work.stages[stage].name for stage in theirs)} {what}")

    def _without_kept_scratch(self, private: int) -> int:
        """Return this process's memory without the scratch that the job's heap keeps. Call it in the job's thread."""
        if self._freed is None:
            return private
        release_freed_memory()
        before, freed = self._freed, freed_memory()
        # Free space that the job has only filled with pages is as large as it was, so it must really be given back.
        release_thread_heap(freed)
        self._freed = freed_memory()
        return min(footprint().private, private - (freed - before))  # The latter, for threads of the function's own.

    def _now(self) -> Footprint:
        # Among a crowd of jobs one's share cannot be told anyway, and looking lets go of the GIL under the run's lock.
        if len(self._watched) < _CROWD:
            self._latest = footprint()
        return self._latest

    def _raise_peaks(self, private: int) -> None:
        for piece, (before, peak) in self._watched.items():
            self._watched[piece] = (before, max(peak, private))

    def _seen(self, now: Footprint, workers: Sequence[int]) -> None:
        added = max(0, now.private + now.shared - self._start.private - self._start.shared)
        others = sum(footprint(pid).private for pid in workers)
        self.in_use = added + others
        if self._options.code:  # Records may be mapped from their files, and those pages are only the system's cache.
            added = now.private + now.shared + min(now.mapped, self._options.code)
        self._trace.emit(MemorySeen((now.peak if self._options.whole_process else added) + others, workers))
