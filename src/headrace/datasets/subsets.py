"""Adds `take`, `skip`, `select`, `split`, `sample` and `repeat` to a plan.

Each chooses among the source's records where it can, through `selection.py`. Where earlier steps leave the number of
values open, it is a step, which a node of `slicing.py` carries out.
"""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from headrace.datasets.logical_plan import Cutoff, LogicalPlan, Mixture, Repeat, SlowToCount, SplitSource, Step
from headrace.datasets.ordering import Ordering, Shard, Shuffle
from headrace.datasets.permutation import key_of
from headrace.datasets.selection import Choice, Draws, Listed, Part, SelectedSource, Span
from headrace.engine.plan import Stage
from headrace.errors import UsageError

_MOST_LOOKED_AT = 10_000


def sliced(plan: LogicalPlan, start: int, stop: int | None) -> LogicalPlan:
    """Return the plan of the values from `start` to `stop`. Functions of one value are not called on the others."""
    if not _obstacle(plan):
        return _chosen(plan, Span(start, stop, _shuffle_of(plan)))
    at = len(plan.steps) - len(list(itertools.takewhile(_is_map, reversed(plan.steps))))
    return replace(plan, steps=(*plan.steps[:at], Cutoff(start, stop), *plan.steps[at:]))


def selected(plan: LogicalPlan, choice: Listed | Draws) -> LogicalPlan:
    name = choice.settings()[0]
    if obstacle := _obstacle(plan):
        raise UsageError(f"{name} chooses among a source's records by their numbers, so it cannot follow {obstacle}.")
    has_function = any(isinstance(step, Stage) and not step.builtin for step in plan.steps)
    if isinstance(choice, Draws) and isinstance(choice.weights, str) and has_function:
        raise UsageError(
            f"sample reads the stored column {choice.weights!r}, which the map before it may change. Call sample "
            "before map, or give it the weights as an array."
        )
    if isinstance(choice, Listed) and (shuffle := _shuffle_of(plan)):
        plan = _chosen(plan, Span(0, None, shuffle))
    return _chosen(plan, choice)


def part_of(plan: LogicalPlan, low: float, high: float, seed: int) -> LogicalPlan:
    """Return one part of a `split`. It divides the source's records, so no record's pieces end up in two parts."""
    after = max((at for at, step in enumerate(plan.steps, 1) if isinstance(step, Cutoff)), default=0)
    if isinstance(source := plan.source, Mixture) and not after:
        parts = tuple(part_of(each, low, high, seed) for each in source.logical_plans)
        return replace(plan, source=replace(source, logical_plans=parts))
    if getattr(source, "draws", False) or replace(plan, steps=plan.steps[:after]).batched() * after:
        raise UsageError("A split here would put the same record in several parts. Call split earlier.")
    if not after and not isinstance(source, SplitSource):
        return _chosen(plan, Part(low, high, seed))
    earlier = sum(isinstance(step, Stage) and step.name.startswith("split") for step in plan.all_steps())
    keep = functools.partial(_falls_between, low, high, key_of(seed, "split", earlier).to_bytes(8, "little"))
    name, version = "split" + f" #{earlier + 1}" * bool(earlier), f"{low} {high} {seed}"
    stage = Stage(name, keep, "filter", memory=0, executor="inline", builtin=True, version=version)
    after += sum(isinstance(step, Stage) and step.name.startswith("split") for step in plan.steps[after:])
    return replace(plan, steps=(*plan.steps[:after], stage, *plan.steps[after:]))


def for_a_look(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan of the same values, in which a `take` of the first few records does not need them counted."""
    source = plan.source
    if not isinstance(source, SelectedSource) or plan.ordering != Ordering() or not all(map(_is_map, plan.steps)):
        return plan
    span = source.choice
    is_look = isinstance(span, Span) and span == Span(0, span.stop) and 0 < (span.stop or 0) <= _MOST_LOOKED_AT
    if isinstance(span, Span) and is_look and isinstance(source.source, SlowToCount):
        return LogicalPlan(source.source, steps=(Cutoff(0, span.stop), *plan.steps))
    return plan


def with_rounds(plan: LogicalPlan) -> LogicalPlan:
    """Return the plan with a `repeat` made part of its ordering, if that can be done. Its source must be open."""
    source, at = plan.source, len(list(itertools.takewhile(_is_map, plan.steps)))
    if not isinstance(repeat := plan.steps[at] if plan.steps[at:] else None, Repeat):
        return plan
    if isinstance(source, (Mixture, SplitSource)) or plan.ordering.fixed_share or source.layout:
        return plan
    if getattr(source, "draws", False) or getattr(source, "is_shuffled", False):
        return plan
    return LogicalPlan(source, replace(plan.ordering, rounds=repeat.times), (*plan.steps[:at], *plan.steps[at + 1 :]))


def in_any_order(plan: LogicalPlan) -> LogicalPlan:
    """Return the plan with each shuffled choice of records free to be read in the order that suits its blocks."""
    if isinstance(source := plan.source, Mixture):
        return replace(plan, source=replace(source, logical_plans=tuple(map(in_any_order, source.logical_plans))))
    if isinstance(source, SelectedSource) and plan.ordering.shuffle:
        return replace(plan, source=SelectedSource(source.source, source.choice, in_any_order=True))
    return plan


def _obstacle(plan: LogicalPlan) -> str | None:
    """Return what keeps the plan's values from being its source's records, one for one."""
    if isinstance(plan.source, (Mixture, SplitSource)):
        return "mix" if isinstance(plan.source, Mixture) else "a stream, which has no numbers"
    step = next((step for step in plan.steps if not _is_map(step)), plan.ordering.shard)
    name = step.kind if isinstance(step, Stage) else "take or skip" if isinstance(step, Cutoff) else type(step).__name__
    return f"{name.lower()}. Call it earlier" if step else None


def _shuffle_of(plan: LogicalPlan) -> Shuffle | None:
    """Return the shuffle in whose order records are to be counted, unless an earlier choice has put them in it."""
    return None if getattr(plan.source, "is_shuffled", False) else plan.ordering.shuffle


def _chosen(plan: LogicalPlan, choice: Choice) -> LogicalPlan:
    assert not isinstance(plan.source, (Mixture, SplitSource))
    return replace(plan, source=SelectedSource(plan.source, choice, in_any_order=bool(plan.ordering.shuffle)))


def _is_map(step: Step | Shard) -> bool:
    return isinstance(step, Stage) and step.kind == "map"


def _falls_between(low: float, high: float, key: bytes, row: Any) -> bool:
    """Tell a row's part by its content, since a stream may give its rows in another order in each epoch."""
    digest = hashlib.blake2b(digest_size=8, key=key)
    _add(digest, row)
    return low <= (int.from_bytes(digest.digest(), "little") >> 11) * 2.0**-53 < high


def _add(digest: "hashlib.blake2b", value: Any) -> None:
    if isinstance(value, (str, bytes)):
        digest.update(value.encode(errors="backslashreplace") if isinstance(value, str) else value)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        _add(digest, array.tolist() if array.dtype.hasobject else array.tobytes())
    elif is_dataclass(value):
        _add(digest, [getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, (Mapping, Sequence)):
        for each in value.values() if isinstance(value, Mapping) else value:
            _add(digest, each)
    elif " at 0x" not in repr(value):
        _add(digest, value.name if isinstance(value, PurePath) else str(value))
    else:
        raise UsageError(f"A stream is split by its rows' content, and a {type(value).__name__} shows none of its own.")
    digest.update(b"\0")
