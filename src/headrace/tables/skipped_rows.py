"""Keeps the rows that `on_error="skip"` left out on record: in each task's fragment, and then in the sidecar."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.datasets.logical_plan import Batch, LogicalPlan, Mixture, Pack, Repeat, SplitSource
from headrace.datasets.sections import Grid
from headrace.datasets.selection import view_of
from headrace.engine.plan import Failure
from headrace.engine.reports.serialization import StoredError
from headrace.engine.workers.base import as_path, describe
from headrace.storage.documents import COUNT

SKIP_SHAPE = {"key": [COUNT], "stage": str, "item": (COUNT, str), "error": str, "position": (COUNT, None)}
_ERROR_CHARACTERS = 300
_SLAB_RECORDS = 1 << 16
_BATCH_STAGES = ("batch", "buckets", "collate")


class Skip(NamedTuple):
    """A row, a piece or a batch that failed, and is missing from the output."""

    key: tuple[int, ...]  # Its record's number, and then its place in each `flat_map`.
    stage: str
    item: int | str
    error: str
    position: int | None = None  # Of its record in the source's order, where it can be tried again alone.

    @classmethod
    def of(cls, failure: Failure) -> "Skip":
        item = failure.item if type(failure.item) is int else str(failure.item)
        error = describe(failure.error).partition("\n")[0][:_ERROR_CHARACTERS]
        return cls(tuple(map(int, as_path(failure.key))), failure.stage, item, error)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Skip":
        return cls(tuple(fields["key"]), fields["stage"], fields["item"], fields["error"], fields["position"])

    def failure(self) -> Failure:
        """Return it as a report lists it. Of the error there are only the words."""
        name, _, message = self.error.partition(": ")
        error = type(name, (StoredError,), {})(message) if name.isidentifier() else StoredError(self.error)
        return Failure(self.item, self.stage, error, self.key)


def distinct(skips: Iterable[Skip]) -> list[Skip]:
    """Return each once, sorted. A pass that resumes may meet again the failures at which the last one ended."""
    return sorted({skip[:3]: skip for skip in skips}.values(), key=lambda skip: (*skip[:2], str(skip.item)))


def separable_steps(logical_plan: LogicalPlan) -> int:
    """Return how many of the first steps give the same for some of the records as they do among all of them."""
    count = 0
    while count < len(logical_plan.steps) and not isinstance(logical_plan.steps[count], Pack):
        if LogicalPlan(logical_plan.source, logical_plan.ordering, logical_plan.steps[: count + 1]).sequential():
            break
        count += 1
    return count


class Skips:
    """Hears a stream's failures, which come ahead of its values, and hands each to the task that it belongs to."""

    def __init__(self, logical_plan: LogicalPlan, grid: Grid) -> None:
        self._logical_plan, self._grid = logical_plan, grid
        self._heard: list[Skip] = []
        self._placed: list[Skip] = []
        self._lock = threading.Lock()
        later = logical_plan.steps[separable_steps(logical_plan) :]
        self._inseparable = {getattr(step, "name", "") for step in later}
        self._inseparable.update(_BATCH_STAGES if any(isinstance(step, Batch) for step in later) else ())

    def hear(self, failure: Failure) -> None:
        with self._lock:
            self._heard.append(Skip.of(failure))

    def take(self, task: int) -> list[Skip]:
        """Return those of a task that has ended. Where each task goes on from the last, that is all so far."""
        with self._lock:
            heard, self._heard = self._heard, []
        if not heard and not self._placed:
            return []
        placed, self._placed = [*self._placed, *self._with_positions(heard, task)], []
        if self._logical_plan.sequential():
            return placed
        ours = self._grid.positions(task)
        self._placed = [skip for skip in placed if skip.position is not None and skip.position not in ours]
        return [skip for skip in placed if skip.position is None or skip.position in ours]

    def _with_positions(self, skips: Sequence[Skip], task: int) -> list[Skip]:
        source, ordering = self._logical_plan.source, self._logical_plan.ordering
        wanted = {skip.key[0] for skip in skips if skip.stage not in self._inseparable}
        if isinstance(source, Mixture) or not wanted or Repeat in map(type, self._logical_plan.steps):
            return list(skips)
        if not isinstance(source, SplitSource):
            ordering = view_of(source, ordering, 0)[1]
        order, found = ordering.order(source.length, source.layout, 0, ordering.place(), []), dict[int, int]()
        start, step = max(0, task - 1) * self._grid.each, min(_SLAB_RECORDS, 4 * self._grid.each)
        while start < order.length and len(found) < len(wanted):
            records = order.records(start, min(start + step, order.length))
            found |= {int(records[at]): start + int(at) for at in np.flatnonzero(np.isin(records, list(wanted)))}
            start, step = start + step, _SLAB_RECORDS
        return [
            skip if skip.stage in self._inseparable else skip._replace(position=found.get(skip.key[0]))
            for skip in skips
        ]
