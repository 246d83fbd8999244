"""Decides, for one stage, whether a job's result is what a plain loop would have given, and where the next may run.

    workers, each with a copy --a copy changes--> held: in order, in the caller --it stops changing--> new copies

A job on a copy counts if the copy began and ended with the caller's state. By induction that is the state which a loop
would have had, provided that jobs are judged in the order of their items. Any other job is dropped, and runs again.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from headrace.engine.plan import Stage
from headrace.engine.state.copies import FunctionTemplate
from headrace.engine.state.snapshot import Digests, Watch, shown
from headrace.engine.state.values import ATOMS, is_compared_by_identity
from headrace.engine.workers.base import Precautions, describe, is_class_stage
from headrace.errors import UsageError
from headrace.transport.errors import MessageError
from headrace.units import format_size

_MOST_CHANGES = 3  # After the first item. A flag or a small cache settles within these, and a counter never does.
_QUIET_JOBS = 4  # With no change, after which workers get new copies.
_WORK_PER_LOOK = 20  # How many times as long as a look at its state a stage should work between two.
_SLOW_ITEM_SECONDS = 0.005  # Beside this, seeding the global generators just in case costs about 1%.
_FASTER = (
    "To let it use more CPUs, keep nothing from item to item: return what it learns, and make scratch space inside it. "
    'If each worker may have a copy of its own, pass executor="process"'
)


class Guard:
    """Guards one stage's state. Its methods need the run's lock. `watches` are those of the inline worker."""

    def __init__(self, stage: Stage, index: int, watches: dict[int, Watch], *, copies_input: bool) -> None:
        self.stage, self._index, self._watches, self._copies_input = stage, index, watches, copies_input
        self._own = watches[index] = Watch(stage.function)  # For a class stage, that of the class alone.
        self._is_class = is_class_stage(stage.function)
        self._chosen = stage.executor != "auto"
        self.stays_away = not self._chosen and bool(stage.gpus or stage.timeout)  # It can never run in the caller.
        self.partners: list[Guard] = []  # The stages with which it has state in common, and those between them.
        self.held: str | None = None  # Why its items go in order, to one worker.
        self.carries: str | None = None  # A variable that it has changed after its first item.
        self.draws = self._own.latest.draws
        self.era = 0  # A job that was handed to a worker in an earlier one does not count.
        self.generation = 0  # Of the copies.
        self.look_seconds = 0.0
        self.jobs = self._changes = self._misses = self._quiet = 0
        self._writes_to_partner = False
        self._for_good = self._unlooked = self._slow = self._is_paused = self._has_ended_an_item = False
        self._looked = 0.0
        self._expected: Digests = {}
        self._seen: Digests = {}
        self._template: FunctionTemplate | None = None
        self._copied = -1  # The template's generation.
        found = self._own.latest
        if self.stays_away:
            self.held = "its first items show whether it carries state" if self._is_judged else None
        elif self._chosen:
            pass
        elif found.opaque:
            self._hold_opaque(found.opaque)
        elif stage.isolated and (variable := found.rebinds or found.fills):
            self._hold(f"its code may change {variable}")

    @property
    def may_change(self) -> bool:
        return self._is_class or self._own.latest.may_change

    @property
    def is_speculative(self) -> bool:
        """Whether a worker's result must wait for those of all earlier items, and may then be dropped."""
        return self.may_change and not (self._chosen or self.stays_away)

    @property
    def is_held_for_good(self) -> bool:
        return self._for_good

    @property
    def task_seconds(self) -> float:
        """How long a job should last for the look after it to cost little."""
        return _WORK_PER_LOOK * self.look_seconds

    @property
    def needs_instance(self) -> bool:
        """Whether the caller's instance of a class stage has state that a new one would lack."""
        return bool(self._is_class and (self._seen or self._unlooked))

    @property
    def is_in_lockstep(self) -> bool:
        """Whether each item must pass all the partners before the next begins."""
        first_items = bool(self.partners) and self.partners[0].jobs < 2
        return first_items or any(each._changes or each._writes_to_partner for each in self.partners)

    @property
    def _is_judged(self) -> bool:
        """Whether a change of state matters. A class stage that cannot run in the caller has its own by design."""
        return self.may_change and not (self._is_class and (self.stays_away or self.stage.executor == "process"))

    def precautions(self, executor: str, *, first: bool) -> Precautions:
        """Return what a worker in that place must do for its next job. `first` is whether the job begins here."""
        if executor == "inline":
            due = self.jobs < 2 or time.perf_counter() - self._looked > self.task_seconds
            verifies = due and not (self._for_good and self.carries)
        else:
            verifies = executor != "thread" and self.jobs < 8 if self._chosen else True
        local = executor in ("inline", "thread")
        may_be_dropped = first and executor == "thread" and self.is_speculative
        probes = not self.jobs or (self._slow and not local)
        gives_up = not local or (executor == "thread" and self.is_speculative)
        pauses = self.stage.kind == "flat_map" and not (gives_up and (self._chosen or self.stays_away))
        return Precautions(
            copies_input=local and (self._copies_input or may_be_dropped),
            unaliases=self.may_change or self.stage.kind == "flat_map",
            verifies=verifies and self._is_judged,
            draws=None if executor == "thread" else "keyed" if self.draws else "probed" if probes else "watched",
            generation=self.generation,
            alone=self.is_in_lockstep or bool(self.stays_away and self.held),
            first_only=executor == "inline" and not self.jobs and self._is_judged,
            pauses=pauses,
            pauses_early=executor == "inline" and not self._has_ended_an_item,
            gives_up=pauses and gives_up,
        )

    def saw(self, seconds: float, look_seconds: float | None, *, drew: bool) -> None:
        """Take a job's figures: the time for one of its items, and for the look after it."""
        self.draws |= drew
        self._slow = seconds > _SLOW_ITEM_SECONDS
        if look_seconds is not None:
            self.look_seconds = min(look_seconds, 2 * self.look_seconds or look_seconds)

    def fanned_out(self, paused: int | None, most: float) -> None:
        """Take how a job of a `flat_map` ended: in the middle of an item that has given so many bytes, or after one."""
        self._is_paused = paused is not None
        self._has_ended_an_item |= paused is None
        if paused and paused > most:
            self._hold(
                f"one item gives more than {format_size(int(most))}, so its pieces are taken as they are needed. To "
                "let it use more CPUs, give it smaller items, or the run more memory=",
                for_good=True,
            )

    def ran_inline(self, drift: Digests | None) -> None:
        """Take the state after a job in the caller, or None if nobody looked."""
        self._unlooked = drift is None and self._is_judged
        if drift is not None:
            self._looked = time.perf_counter()
            if variable := _difference(drift, self._seen):
                self._seen = drift
                self._changed(variable)
            elif self.held:
                self._quiet += 1
                self._release_if_settled()
        elif self.held and not self.may_change:
            self.held = None
        self.jobs += 1

    def accepts(self, era: int, drifts: tuple[Digests, Digests] | None, items: Sequence[Any]) -> bool:
        """Judge a worker's job by its copy's state before and after. Return whether its result counts."""
        if self._chosen or self.stays_away:
            self._ran_away(drifts)
            return True
        if era == self.era and (self._unlooked or time.perf_counter() - self._looked > 0.02 + 5 * self.task_seconds):
            self._look_at_original()
        if era == self.era and self._is_given_itself(items):
            self._hold(f"its items are objects that it has captured as well. {_FASTER}", for_good=True)
        if era != self.era:
            return False
        before, after = drifts or (self._expected, self._expected)
        if variable := _difference(after, self._expected):
            self._misses += 1
            self._hold(f"it changes {variable}. {_FASTER}", for_good=self._misses > _MOST_CHANGES)
        elif before == after:  # Otherwise the copy has only now caught up with the caller's, by running an item.
            self.jobs += 1
            return True
        return False

    def needs_new_workers(self) -> bool:
        """Take in what the script has changed between two passes. Return whether new copies will not do for that."""
        if self._for_good or self.stays_away:
            return False
        changed = _difference(self._watch.look(), self._seen) is not None
        if changed and not self._is_class:
            self._copy_anew()
        return changed and self._is_class and not self.carries

    def why_not_threads(self, budget: int) -> str | None:
        """Prepare the threads' copies, or return why there can be none."""
        found = self._own.latest
        if self._chosen:
            return None
        if self.draws:
            return "it draws from a global random generator, which threads would share"
        if found.rebinds:
            return f"threads would share {found.rebinds}, which it assigns to"
        if found.walks_a_set and found.may_change:
            return "it goes by the order of a set, which a copy may not keep. Use sorted"
        if self._copied == self.generation or not found.may_change:
            return None
        try:
            template = FunctionTemplate(self.stage.function, found)
            if 3 * template.size > budget:
                return (
                    f"a copy of the {format_size(template.size)} that it has captured does not fit the budget for each "
                    "thread. Threads share an array after array.flags.writeable = False"
                )
            if variable := template.still_shared():
                return f"threads would share {variable}, which it reaches through a class or an import"
        except MessageError as error:
            return f"what it has captured cannot be copied for each thread ({describe(error.__cause__ or error)})"
        self._template, self._copied = template, self.generation
        return None

    def why_not_processes(self) -> str | None:
        fixed = os.environ.get("PYTHONHASHSEED", "").isdecimal()
        if self._own.latest.hashes and not (fixed or self._chosen or self.stays_away):
            return (
                "it goes by hash() or by the order of a set, which differ from process to process. Use zlib.crc32 or "
                "sorted, or set PYTHONHASHSEED"
            )
        return None

    @property
    def copy_bytes(self) -> int:
        return self._template.size if self._template else 0

    def shares_state_with(self, other: "Guard") -> bool:
        return self._own.latest.overlaps(other._own.latest)

    def join(self, partners: list["Guard"]) -> None:
        """Take its partners. If its code changes what another reads, however late, all stay in lockstep for good."""
        self.partners, written = partners, self._own.latest.written
        theirs = (each._own.latest.mutable for each in partners if each is not self)
        if variable := next((mutable[key] for mutable in theirs for key in written & mutable.keys()), None):
            self._writes_to_partner = True
            for each in partners:
                each._hold(f"stage {self.stage.name} may change {shown(variable)}, which another reads", for_good=True)

    def for_thread(self) -> Callable[..., Any]:
        """Return a function for one thread. Any thread may call this."""
        template = self._template
        return template.copy() if template else self.stage.function

    def forget_instance(self) -> None:
        self._watches[self._index] = self._own

    @property
    def _watch(self) -> Watch:
        return self._watches[self._index]

    def _look_at_original(self) -> None:
        """Look at the original, which the script, another stage or an unchecked inline job may have changed."""
        drift, by_itself = self._watch.look(), self._unlooked
        self._looked, self._unlooked = time.perf_counter(), False
        self.look_seconds = self.look_seconds or self._watch.seconds
        if variable := _difference(drift, self._seen):
            self._seen = drift
            self._changed(variable, by_itself=by_itself)

    def _is_given_itself(self, items: Sequence[Any]) -> bool:
        """Return whether the items are captured objects, which a copy of the function would not know again."""
        if isinstance(items, range) or not len(items) or type(items[0]) in ATOMS:
            return False
        known = self._watch.latest.mutable
        return is_compared_by_identity(items[0]) and any(id(item) in known for item in items)

    def _changed(self, variable: str, *, by_itself: bool = True) -> None:
        self._changes += bool(self.jobs)
        if self.jobs and by_itself:
            self.carries = self.carries or variable
        opaque = not self._is_class and self._watch.latest.opaque
        if self._chosen:
            self._for_good = bool(self.carries)
        elif opaque:
            self._hold_opaque(opaque)
        elif self.jobs:
            who = "it carries state from item to item in" if by_itself else "the run has seen a change in"
            self._hold(f"{who} {variable}. {_FASTER}", for_good=self._changes > _MOST_CHANGES)
        else:
            self._hold(f"its first item has changed {variable}")

    def _ran_away(self, drifts: tuple[Digests, Digests] | None) -> None:
        """Judge a job that stands whatever its state did: one with a GPU, a timeout, or an executor that was named."""
        if drifts and self.jobs and (self.held or drifts[0] or drifts[1] != self._expected):
            if variable := _difference(drifts[1], drifts[0] or self._expected):
                self._changes += 1
                if self.held:
                    self.carries = variable
                    self.held = f"it carries state from item to item in {variable}. {_FASTER}"
                elif self._changes > _MOST_CHANGES and self.stays_away:
                    raise UsageError(
                        f"Stage {self.stage.name} has begun to change {variable} from item to item, and each of its "
                        "workers has a copy of that. Keep nothing from item to item, or, if that is no harm, pass "
                        'executor="process".'
                    )
                else:
                    self.carries = variable
        if drifts and not self.jobs:
            self._expected = drifts[1]
        self.jobs += 1
        if self.held and not self._changes and (self.jobs > 1 or not self._expected):
            self.held = None

    def _hold_opaque(self, what: str) -> None:
        self._hold(
            f"it has captured {what}, which cannot be copied. To let it use more CPUs, make it a class that opens "
            'such things in its constructor. If threads may share it, pass executor="thread"',
            for_good=True,
        )

    def _hold(self, why: str, *, for_good: bool = False) -> None:
        if not self._chosen and not self._for_good:
            self.held, self._for_good, self._quiet = why, for_good, 0
            self.era += 1
            for partner in self.partners:
                if not partner.held and self.jobs:
                    partner._hold(f"it has state in common with stage {self.stage.name}, or lies between two that have")

    def _release_if_settled(self) -> None:
        if self._for_good or self._is_paused or self._quiet < (_QUIET_JOBS if self._changes else 1):
            return
        if self._is_class:  # A worker's own instance must come to the same state by running an item.
            self._expected = self._seen
        else:
            self._copy_anew()
        self.held = None

    def _copy_anew(self) -> None:
        self._watch.rebase()
        self._seen = self._expected = {}
        self.generation += 1


def _difference(drift: Digests, other: Digests) -> str | None:
    """Return the first variable that two states differ in."""
    return next((shown(name) for name in {**drift, **other} if drift.get(name, -1) != other.get(name, -1)), None)
