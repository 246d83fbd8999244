"""What can be told of a plan whose sources are open, without running it."""

import dataclasses
import math

from headrace.checkpoint.fingerprints.digests import digest
from headrace.datasets.logical_plan import (
    STREAM_WINDOW_ROWS,
    Batch,
    Cutoff,
    LogicalPlan,
    Mixture,
    Pack,
    Repeat,
    SplitSource,
)
from headrace.datasets.mixing import mixed_length
from headrace.datasets.ordering import Ordering, Shard, Shuffle
from headrace.datasets.selection import SelectedSource
from headrace.datasets.subsets import with_rounds
from headrace.datasets.tokenizing import Tokenize
from headrace.engine.plan import Stage


def length_of(logical_plan: LogicalPlan) -> float:
    """Return the number of values in an epoch on this rank, for a plan whose steps leave that known."""
    logical_plan = with_rounds(logical_plan)
    length: float
    if isinstance(source := logical_plan.source, Mixture):
        length = mixed_length(source, [int(length_of(each)) for each in source.logical_plans])
    else:
        ordering = logical_plan.ordering
        length = ordering.count(ordering.total(source.length), *ordering.place())
    for step in logical_plan.steps:
        if isinstance(step, Cutoff):
            length = step.count(length)
        elif isinstance(step, Repeat):
            length *= step.times or (math.inf if length else 0)
        elif isinstance(step, Batch) and length < math.inf:
            length = -(-step.kept(int(length)) // step.size)
        elif isinstance(step, Shard) and length < math.inf:
            length = Ordering(shard=step).count(int(length), *Ordering(shard=step).place())
    return length


def is_pinned_to_first_epoch(logical_plan: LogicalPlan, steps: int) -> bool:
    """Tell whether a `take` or a `skip` after so many steps chooses among shuffled rows.

    It then gives the same rows in every epoch, or else rows that were held out in one would be trained on in the next.
    """
    before = dataclasses.replace(logical_plan, steps=logical_plan.steps[:steps])
    return before.is_shuffled() and not before.batched() and not before.is_endless() and bool(before.ordering.rounds)


def seed_of(logical_plan: LogicalPlan) -> tuple[int, ...]:
    """Return the seed that, with the epoch, keys the generators that functions get."""
    return (logical_plan.ordering.shuffle.seed if logical_plan.ordering.shuffle else 0,)


def order_digest(logical_plan: LogicalPlan) -> str:
    """Return a digest of all that decides which values a plan gives in which order, apart from functions and ranks."""
    order, sizes = [_order_settings(each) for each in logical_plan.walk()], []
    if any(isinstance(step, Pack) for step in logical_plan.all_steps()):  # Its place counts a tokenizer's tokens.
        stages = (step for step in logical_plan.all_steps() if isinstance(step, Stage))
        order += [[stage.version] for stage in stages if isinstance(stage.function, Tokenize)]
    for step in logical_plan.all_steps():
        if isinstance(step, Batch):
            sizes.append(step.size)
        # After these, a place within a batch, or among batches, is stored.
        elif sizes and (isinstance(step, (Shuffle, Cutoff)) or (isinstance(step, Stage) and step.kind == "flat_map")):
            order.append(list(sizes))
    return digest(order)


def _order_settings(logical_plan: LogicalPlan) -> list[object]:
    source, ordering = logical_plan.source, logical_plan.ordering
    steps: list[object] = []
    for step in logical_plan.steps:
        if isinstance(step, Pack):
            steps.append(["pack", step.length, *map(str, step.settings[1:])])
        elif isinstance(step, Batch) and step.bucket_by is not None:
            steps.append(
                ["buckets", step.size, step.drop_last, None if callable(step.bucket_by) else str(step.bucket_by)]
            )
        elif isinstance(step, Shuffle):
            steps.append(["shuffle", step.seed, step.window])
        elif isinstance(step, (Cutoff, Repeat)):
            steps.append([type(step).__name__, *vars(step).values()])
        elif isinstance(step, Stage) and step.kind != "map":
            steps.append([step.kind, step.version] if step.builtin and step.version else step.kind)
    steps += source.settings() if isinstance(source, SelectedSource) else []
    if isinstance(source, Mixture):
        return [steps, [weight / sum(source.weights) for weight in source.weights], source.seed, source.until]
    blocks: object = None
    if isinstance(source, SplitSource):
        blocks = ["stream", ordering.shuffle and (ordering.shuffle.window or STREAM_WINDOW_ROWS)]
    elif layout := source.layout:
        window = ordering.window(layout)
        blocks = [layout.counts.tolist(), window, layout.side_by_side(window)] if ordering.shuffle else True
    return [steps, ordering.shuffle and ordering.shuffle.seed, ordering.fixed_share, blocks]
