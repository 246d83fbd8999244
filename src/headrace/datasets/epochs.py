"""What one epoch of a plan gives this rank: its own values, a stated number of them, or as many as the others."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

from headrace.checkpoint.fingerprints.digests import digest
from headrace.datasets.equal_steps import EqualSteps, Reserve, Steps
from headrace.datasets.nodes import Cursor, State, StreamChunks, drain
from headrace.datasets.ordering import Membership
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.datasets.states import LoaderPosition
from headrace.engine.plan import Stage
from headrace.errors import InputError
from headrace.system import launchers
from headrace.units import count


def rest_of_epoch(
    physical_plan: PhysicalPlan, place: LoaderPosition, steps: int | None
) -> Generator[Steps, None, None]:
    """Yield the values that follow `place`. With `steps`, the whole epoch has exactly that many."""
    if place.finished:
        return
    at, skip, _ = place.cursor
    if steps is None:
        member, chunks = group_to_agree_in(physical_plan), physical_plan.node.chunks(place.epoch, at)
    else:
        member, chunks = None, _counted(physical_plan, place.epoch, at, steps - place.steps + skip, steps)
    with contextlib.closing(chunks):
        reserve = Reserve(chunks, at)
        reserve.skip(skip)
        if member:
            name = _name_of_loop(physical_plan, place.epoch)
            yield from EqualSteps(reserve, member, name, place.steps, physical_plan).steps()
            return
        if reserve.count:
            yield _alone(*reserve.take(reserve.count))
        for _, values, after in chunks:
            yield _alone(values, after)


def group_to_agree_in(physical_plan: PhysicalPlan) -> Membership | None:
    """Return this rank's place in the process group, if ranks must agree on their steps. Warn if they cannot."""
    if not (cause := physical_plan.uneven()) or not (shards := physical_plan.training_shards()):
        return None
    member = shards[0].membership()
    if member and all(shard.world is None for shard in shards):
        return member
    (rank, world), *others = {shard.rank_and_world() for shard in shards}
    if member and not others and not member.world % world:
        return Membership(rank, world, member.store, process=member.rank)
    lack = "these shards do not divide the process group's ranks" if member else "there is no torch.distributed group"
    physical_plan.relay.notes.warn(
        f"Because of {cause}, ranks may take different numbers of steps, and then distributed training hangs. "
        f"They cannot agree, since {lack}. Pass loader(steps=N) for exactly N on every rank, or "
        'shard(mode="eval") if ranks need not keep step.'
    )
    return None


def _counted(physical_plan: PhysicalPlan, epoch: int, at: State, left: int, steps: int) -> StreamChunks:
    """Yield `left` more values, and start the data again whenever it runs out."""
    node = physical_plan.node
    while left > 0:
        before = left
        with contextlib.closing(node.chunks(epoch, at)) as chunks:
            for chunk in chunks:
                del chunk.values[left:]
                left -= len(chunk.values)
                yield chunk
                if not left:
                    drain(node, chunks)
                    return
        if at is None and left == before:
            raise InputError(f"steps is {steps:,}, and the pipeline gives nothing on this rank.")
        at = None
        physical_plan.relay.notes.warn(
            f"The data ran out before the {count(steps, 'step')} of an epoch, so its first values came again."
        )


def _name_of_loop(physical_plan: PhysicalPlan, epoch: int) -> str:
    """Return what the same loop is called on every rank, whichever other loops each has run."""
    logical_plan, worker = physical_plan.logical_plan, launchers.dataloader_worker()
    steps = [step.kind if isinstance(step, Stage) else type(step).__name__ for step in logical_plan.all_steps()]
    return digest([[source.length for source, _ in logical_plan.sources()], steps, epoch, worker and worker.id])


def _alone(values: list[Any], after: Callable[[int], State]) -> Steps:
    return Steps(values, lambda count: Cursor(after(count)))
