"""Draws the consequences of a finished job: what the budget and the tuner learn, and which pieces it leaves."""

import math
import re
import sys
import traceback

from headrace.engine.budget import Budget
from headrace.engine.gpus.slots import GpuSlots
from headrace.engine.plan import Chunk, Work
from headrace.engine.pool_manager import PoolManager
from headrace.engine.scheduler import INLINE, Job, Scheduler
from headrace.engine.sizes import size_of_all
from headrace.engine.trace import JobEnded
from headrace.engine.tuner import Tuner
from headrace.engine.workers.base import Outcome
from headrace.engine.workers.fan_out import PausedItem


class Outcomes:
    """Applies finished jobs to a run's budget and tuner. Every method is called under the run's lock."""

    def __init__(
        self, work: Work, scheduler: Scheduler, budget: Budget, tuner: Tuner, pool_manager: PoolManager, gpus: GpuSlots
    ) -> None:
        self._work, self._scheduler, self._budget, self._tuner = work, scheduler, budget, tuner
        self._pool_manager, self._gpus = pool_manager, gpus
        self._adapts = not work.fixed_grid or not all(stage.builtin for stage in work.stages)

    def sizes_of(self, parts: list[tuple[int, Chunk]], outcome: Outcome) -> list[int]:
        if self._work.fixed_grid:
            return [self._work.task_memory] * len(parts)
        if len(parts) == 1 and outcome.timings:
            return [outcome.timings[-1].size]
        return [size_of_all(chunk.values) if stage else 0 for stage, chunk in parts]

    def parts_left_by(self, job: Job, outcome: Outcome) -> list[tuple[int, Chunk]]:
        """Return the parts that a job leaves, in order, each with the stage that it awaits."""
        stages, chunk = self._work.stages, outcome.chunk
        stage = job.stages.stop if chunk.keys else len(stages)
        pieces = 1
        if stage < len(stages) and stages[stage - 1].kind == "flat_map":
            pieces = self._tuner.pieces(len(chunk.keys), stage, self._pool_manager.placements)
            pieces = max(pieces, math.ceil(len(chunk.keys) / self._budget.most_values(stage)))
        parts = [(stage, part) for part in chunk.split(pieces)]
        # Each of these is cut short again if need be, so their number need only be enough to share out.
        return parts + [(stage, part) for stage, rest in outcome.rest for part in rest.split(64)]

    def adapt(self, job: Job, event: JobEnded, outcome: Outcome, left: float, *, borrowed: bool) -> bool:
        """Learn from a job, with `left` positions to go. Return whether the workers should be counted again."""
        if not self._adapts:
            return False
        budget, costs = self._budget, self._budget.costs()
        used = budget.learn(job.piece, job.stages, outcome)
        surprise = used - job.reserved
        if surprise > 0.05 * budget.total and self._scheduler.memory_held + surprise > budget.room:
            budget.report_overrun(job.stages, used)
        changed = self._pool_manager.probed(job) or costs != budget.costs()
        for stage, timing in zip(job.stages, event.timings, strict=False):
            # The stage may have moved since. And one that has paused an item must stay where its generator is.
            if self._scheduler.demands[stage] == job.demand and not (outcome.paused and stage == job.stages[-1]):
                changed |= self._tuner.stages[stage].observe(timing, event, self._pool_manager.widths[stage], left)
        for stage in job.stages if borrowed and self._gpus.devices else ():  # All of them, so that they stay together.
            changed |= self._tuner.stages[stage].borrows(len(self._gpus.devices), left)
        if self._scheduler.demands[job.stages.start] == job.demand:
            changed |= self._tuner.observe_together(job.stages, event, left)
        return changed

    def needs_callers_thread(self, job: Job, given: Chunk, outcome: Outcome) -> bool:
        """Return whether a job failed for being on another thread, as SQLite, signals and event loops do."""
        if not outcome.chunk.failures or job.demand.pool == INLINE or PausedItem in map(type, given.values):
            return False  # A paused item cannot be tried again.
        for failure in outcome.chunk.failures:
            for stage in job.stages:
                tuner = self._tuner.stages[stage]
                movable = tuner.stage.executor == "auto" and not tuner.stage.timeout and not tuner.stage.gpus
                if tuner.stage.name == failure.stage and movable:
                    if re.search(r"(same|main|different|another|in) thread", str(failure.error)):
                        tuner.bind_to_caller("it uses something that belongs to the calling thread")
                        return True
        return False


def let_frames_go(error: BaseException | None) -> None:
    """Turn the tracebacks of an error that a report will keep, and of those behind it, into notes.

    A frame holds its callers, and so the whole task's data. On Python 3.13 that reaches the loader, whose own threads
    would then keep it alive for ever.
    """
    if error is None or error.__traceback__ is None or error is sys.exception():  # The last is the caller's own.
        return
    note = "Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip()
    if note not in getattr(error, "__notes__", ()):  # One object may be raised for many items.
        error.add_note(note)
    error.__traceback__ = None
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        let_frames_go(other)
