"""A plan as a list of items and the stages that each passes through alone, as `write_each` needs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.datasets.logical_plan import (
    LogicalPlan,
    Mixture,
    SplitSource,
)
from headrace.datasets.open_budget import lean_if_tight, open_sources
from headrace.datasets.plan_facts import seed_of
from headrace.datasets.selection import SelectedSource
from headrace.engine.options import Allowance, Options
from headrace.engine.plan import Stage
from headrace.engine.trace import Trace
from headrace.errors import UsageError
from headrace.system.process import footprint, release_freed_memory


class ListedItems(NamedTuple):
    items: Any
    indices: Sequence[int]  # Of those to do.
    stages: Sequence[Stage]
    seed: tuple[int, ...]
    held: int  # The memory that opening the source has taken.
    lean: object  # See `lean_if_tight`.


def listed(logical_plan: LogicalPlan, options: Options) -> ListedItems:
    """Return a plan's items and stages, for work that treats each item alone."""
    source, stages = logical_plan.source, tuple(step for step in logical_plan.steps if isinstance(step, Stage))
    if isinstance(source, SplitSource):
        raise UsageError("write_each needs all its items beforehand. Use write, or hr.items(list(...)) for the stream.")
    if isinstance(source, Mixture) or len(stages) < len(logical_plan.steps):
        raise UsageError(
            "write_each makes an output for each item, so it cannot follow batch, pack, mix or a shuffle window. "
            "Use write, or give hr.items a list of groups."
        )
    allowance, (rank, world) = (
        Allowance.of(dataclasses.replace(options, cpus=None), Trace()),
        logical_plan.ordering.place(),
    )
    lean = lean_if_tight(allowance.memory)  # Already now, since opening may make a cache.
    before = footprint().private
    open_sources(logical_plan, options)
    opened = source.open(allowance.cpus, allowance.memory)
    release_freed_memory()
    held = max(opened.held, footprint().private - before)
    # Every item is written, whatever the shard's mode, and the outputs do not depend on an order.
    records = source.records(0) if isinstance(source, SelectedSource) else range(source.length)
    indices = (records if isinstance(records, range) else sorted(set(records.tolist())))[rank::world]
    return ListedItems(source.rows(), indices, stages, (*seed_of(logical_plan), 0), held, lean)
