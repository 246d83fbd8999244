"""Keeps the opening of sources within the budget: scanning text, parsing footers and listing batches take memory too.

Each reader estimates a step before it takes it, so a source that cannot fit is refused while the budget still holds.
"""

import dataclasses
import sys

from headrace.datasets.arrow_memory import lean_if_tight
from headrace.datasets.logical_plan import LogicalPlan
from headrace.engine.budget import ask_for, held_already
from headrace.engine.options import Allowance, Options
from headrace.engine.trace import Trace
from headrace.errors import BudgetError
from headrace.units import format_size

# An ordinary file opens within this. Under a smaller budget it is still opened, for its refusal to name the exact need.
_LEAST_BYTES = 20_000_000
_READING_BYTES = 60_000_000  # What reading usually takes beside what opening did: two windows, and the run's own.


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


def open_sources(logical_plan: LogicalPlan, options: Options) -> None:
    """Open each of the recipe's sources within the run's budget. Call it before asking for a length or a type."""
    allowance = Allowance.of(dataclasses.replace(options, cpus=None), Trace())
    lean, held = lean_if_tight(allowance.memory), 0
    before = held_already(options, allowance)
    for source, _ in logical_plan.sources():
        try:
            held += source.open(options.cpus or allowance.cpus, allowance.memory - before - held).held
        except NoRoomToOpen as error:
            advice = ask_for(before + held + error.total_bytes + _READING_BYTES, allowance, before)
            raise BudgetError(
                f"{error.what} takes about {format_size(error.total_bytes)}, which a budget of "
                f"{format_size(allowance.memory)} has no room for. {advice}."
            ) from None
    del lean
