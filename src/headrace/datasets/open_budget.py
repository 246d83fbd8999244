"""Keeps the opening of sources within the budget: scanning text, parsing footers and listing batches take memory too.

Each reader estimates a step before it takes it, so a source that cannot fit is refused while the budget still holds.

Under a tight budget, Arrow also allocates from the system. Its own allocator is faster, but keeps tens of megabytes for
each thread. That choice belongs to the whole process, so it lasts only as long as a run needs it.
"""

import dataclasses
import sys
import weakref
from typing import Any

from headrace.datasets.logical_plan import LogicalPlan, Opened, PlanSource, SlowToCount
from headrace.datasets.ordering import Ordering
from headrace.engine.budget import ask_for, held_already
from headrace.engine.options import Allowance, Options
from headrace.engine.trace import Trace
from headrace.errors import BudgetError
from headrace.system.process import release_freed_memory
from headrace.units import format_size

# An ordinary file opens within this. Under a smaller budget it is still opened, for its refusal to name the exact need.
_LEAST_BYTES = 20_000_000
_READING_BYTES = 60_000_000  # What reading usually takes beside what opening did: two windows, and the run's own.
_AMPLE_BYTES, _SMALL_BYTES = 2_000_000_000, 200_000_000


class NoRoomToOpen(BudgetError):
    """A step of opening a source that would pass the budget."""

    what, step_bytes, total_bytes = "", 0, 0


class OpenBudget:
    """The memory that one source may take while it is opened, and how much of that it keeps."""

    def __init__(self, limit: int = sys.maxsize) -> None:
        self._limit = max(limit, _LEAST_BYTES)
        self.held = 0
        self.shares = 1  # How many steps may be under way at once.

    @property
    def room(self) -> int:
        """The bytes that one step may take."""
        return (self._limit - self.held) // self.shares

    def need(self, size: int, what: str) -> None:
        """Refuse a step that would take `size` bytes for a while, unless there is room. `what` names the step."""
        if size > self.room:
            raise self._refusal(size, what)

    def hold(self, size: int, what: str, *, later: int = 0) -> None:
        """Count bytes that stay in use for as long as the source lives. `later` more are known to follow."""
        if self.held + size + later > self._limit:
            raise self._refusal(size + later, what)
        self.held += size

    def _refusal(self, size: int, what: str) -> NoRoomToOpen:
        total = self.held + size
        error = NoRoomToOpen(
            f"{what} takes about {format_size(total)}, and there is room for {format_size(self._limit)}. "
            "Give it more memory."
        )
        error.what, error.step_bytes, error.total_bytes = what, size, total
        return error


def open_sources(logical_plan: LogicalPlan, options: Options, *, may_defer: bool = False) -> dict[PlanSource, Opened]:
    """Open each of the plan's sources within the run's budget. Call it before asking for a length or a type.

    With `may_defer`, a source that the plan reads whole and in order is not counted, if that would take long.
    """
    allowance = Allowance.of(dataclasses.replace(options, cpus=None), Trace())
    lean, opened, cpus = lean_if_tight(allowance.memory), dict[PlanSource, Opened](), options.cpus or allowance.cpus
    before = held_already(options, allowance)
    counted = {source for source, ordering in logical_plan.sources() if ordering != Ordering() or not may_defer}
    for source, _ in logical_plan.sources():
        held = sum(each.held for other, each in opened.items() if other is not source)
        try:
            room = allowance.memory - before - held
            deferred = source not in counted and isinstance(source, SlowToCount) and source.open_uncounted(cpus, room)
            opened[source] = deferred or source.open(cpus, room)
        except NoRoomToOpen as error:
            advice = ask_for(before + held + error.total_bytes + _READING_BYTES, allowance, before)
            raise BudgetError(
                f"{error.what} takes about {format_size(error.total_bytes)}, which a budget of "
                f"{format_size(allowance.memory)} has no room for. {advice}."
            ) from None
    del lean
    return opened


class _Lean:
    """A token that has Arrow allocate from the system for as long as it exists. Buffers may outlive it."""

    def __init__(self, arrow: Any) -> None:
        self.crowded = False  # Whether Arrow needs much of some run's budget.
        self.usual = usual = arrow.default_memory_pool()
        arrow.set_memory_pool(arrow.system_memory_pool())
        usual.release_unused()
        weakref.finalize(self, arrow.set_memory_pool, usual)


_shared: "weakref.WeakValueDictionary[None, _Lean]" = weakref.WeakValueDictionary()


def lean_if_tight(budget: int, held: int = 0) -> object:
    """Switch Arrow to the system's allocator if the budget is tight, for as long as the result is kept.

    `held` is what Arrow is known to need of the budget.
    """
    if "pyarrow" not in sys.modules or budget >= max(_AMPLE_BYTES, 3 * held):
        return None
    lean = _shared.get(None) or _shared.setdefault(None, _Lean(sys.modules["pyarrow"]))
    lean.crowded |= budget < max(_SMALL_BYTES, 3 * held)
    return lean


def usual_pool() -> Any:
    """Return Arrow's own allocator while the system's stands in for it, and otherwise None.

    It is for work that frees thousands of large buffers between small lasting ones. glibc would reuse none of them.
    """
    return lean.usual if (lean := _shared.get(None)) else None


def after_decoding() -> None:
    """Give back the aligned buffers that a decoder has freed. glibc seldom reuses them, and they outgrow the rows."""
    if (lean := _shared.get(None)) and lean.crowded:
        release_freed_memory()
