"""Applies a run's guards to its jobs, and their findings to the tuner."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from headrace.engine.guard import Guard
from headrace.engine.plan import Work
from headrace.engine.state.snapshot import Watch
from headrace.engine.trace import CarriesState, Trace
from headrace.engine.tuner import Tuner
from headrace.engine.workers.base import Outcome, Precautions


class JobTerms(NamedTuple):
    """What held when a job was handed out."""

    executor: str
    precautions: Mapping[int, Precautions]
    eras: Mapping[int, int]
    speculative: bool
    item_bytes: float


class Guards:
    """The guards of a run's stages. Every method is called under the run's lock."""

    def __init__(self, work: Work, tuner: Tuner, trace: Trace, watches: dict[int, Watch]) -> None:
        self._tuner, self._trace = tuner, trace
        # The steps of a recording are ours, and see to their own state.
        theirs = [index for index, stage in enumerate(work.stages) if not (stage.builtin or work.fixed_grid)]
        exposed = theirs[:1] if work.stages[0].lends_values else []
        self.of = {at: Guard(work.stages[at], at, watches, copies_input=at in exposed) for at in theirs}
        self._instructed: object = None
        self._told: set[int] = set()
        self._find_partners()

    @property
    def in_lockstep(self) -> bool:
        return any(guard.is_in_lockstep for guard in self.of.values())

    def terms(self, stages: range, executor: str, item_bytes: float) -> JobTerms:
        guards = {index: self.of[index] for index in stages if index in self.of}
        return JobTerms(
            executor,
            {index: guard.precautions(executor, first=index == stages.start) for index, guard in guards.items()},
            {index: guard.era for index, guard in guards.items()},
            executor != "inline" and any(guard.is_speculative for guard in guards.values()),
            item_bytes,
        )

    def accept(self, stages: range, terms: JobTerms, outcome: Outcome, items: Sequence[Any]) -> bool:
        """Return whether a job's result counts. A speculative one must be the first of its stages to be judged."""
        accepted = True
        for index, timing in zip(stages, outcome.timings, strict=False):
            if guard := self.of.get(index):
                look = outcome.looks.get(index)
                guard.saw(timing.seconds / max(1, timing.values), look and look.seconds, drew=index in outcome.drew)
                if terms.precautions[index].pauses:
                    guard.fanned_out(outcome.paused, terms.item_bytes)
                    accepted &= not (outcome.paused and terms.precautions[index].gives_up)
                if terms.executor == "inline":
                    guard.ran_inline(look and look.after)
                elif accepted and (terms.executor != "thread" or guard.is_speculative):
                    accepted = guard.accepts(terms.eras[index], look and (look.before, look.after), items)
                self._tell(index, guard, terms.executor)
        return accepted

    def disagree_with_tuner(self) -> bool:
        """Return whether `instruct` has something to tell."""
        return self._instructed != self._findings()

    def instruct(self, budget: int, note: Callable[[str], object]) -> None:
        """Hold or release each stage, and keep it off threads unless they can have their own copies."""
        for index, guard in self.of.items():
            tuner = self._tuner.stages[index]
            if guard.held != tuner.held:
                tuner.hold(guard.held)
            if guard.held and (guard.carries or guard.is_held_for_good):
                note(f"Stage {guard.stage.name} takes its items one after another, because {guard.held}.")
            if (guard.draws or tuner.placement.executor == "thread") and (why := guard.why_not_threads(budget)):
                tuner.keep_off_threads(why)
            tuner.follows, tuner.least_task_seconds = not guard.may_change, guard.task_seconds
        self._instructed = self._findings()

    def _findings(self) -> object:
        """Return all that `instruct` goes by. Small differences in a look's cost do not count."""
        return [
            (each.held, each.generation, each.draws, each.is_in_lockstep, int(100 * each.task_seconds).bit_length())
            for each in self.of.values()
        ]

    def _tell(self, index: int, guard: Guard, executor: str) -> None:
        if not guard.carries or index in self._told:
            return
        self._told.add(index)
        stage = guard.stage
        if executor != "inline" and not guard.held:
            self._trace.warn(
                f"Stage {stage.name} changes {guard.carries}, of which each worker process has a copy, so it may give "
                "other results than a plain loop. For random numbers, use map(fn, rng=True)."
            )
        elif stage.version is None:
            self._trace.emit(CarriesState(stage.name, guard.carries))

    def _find_partners(self) -> None:
        """Group the stages that share state. A loop takes each item through all of them before the next."""
        movable = {at: each for at, each in self.of.items() if each.stage.executor in ("auto", "inline")}
        movable = {at: each for at, each in movable.items() if not each.stays_away}
        pairs = itertools.combinations(movable, 2)
        sharing = sorted(at for a, b in pairs if movable[a].shares_state_with(movable[b]) for at in (a, b))
        group = [each for at, each in movable.items() if sharing and sharing[0] <= at <= sharing[-1]]
        for guard in group:
            guard.join(group)
