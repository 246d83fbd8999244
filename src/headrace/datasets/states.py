"""A loader's place in its data, and the document that stores it."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

from headrace.checkpoint.fingerprints.digests import digest
from headrace.datasets.logical_plan import LogicalPlan
from headrace.datasets.nodes import Cursor
from headrace.datasets.ordering import Ordering, Shard
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.datasets.plan_facts import order_digest
from headrace.errors import InputError, UsageError
from headrace.storage.documents import COUNT, Format

_SHAPE = {
    "fingerprint": {"data": str, "order": str},
    "ranks": [[COUNT]],
    "epoch": COUNT,
    "steps": COUNT,
    "check": str,
    "details?": {"contents": [{str: str}], "skip": COUNT, "peers": ([list], None), "seeds?": list, "check": str},
}
_CHECKED = ("fingerprint", "ranks", "epoch", "at", "steps", "finished")
FORMAT = Format("headrace-loader-state", 1, _SHAPE, "Load another, or use set_epoch.")
_DIFFERENCES = {
    "data": "other data: its columns, its length or its content differ",
    "order": "another order: the seed, the window, the cache, or a filter, pack, bucket_by or mix differs",
}


@dataclass(frozen=True)
class LoaderPosition:
    epoch: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    steps: int = 0  # Values given in this epoch.
    finished: bool = False  # The loop over it has ended.


def stored(physical_plan: PhysicalPlan, place: LoaderPosition) -> dict[str, Any]:
    at, skip, peers = place.cursor
    values = (dict(physical_plan.fingerprint), _ranks(physical_plan), place.epoch, at, place.steps, place.finished)
    fields = dict(zip(_CHECKED, values, strict=True))
    details = {"contents": [dict(each) for each in physical_plan.contents], "skip": skip, "peers": peers}
    if seeds := physical_plan.draw_seeds():
        details["seeds"] = seeds
    check = digest(fields)
    return FORMAT.stamped({**fields, "check": check, "details": {**details, "check": digest([check, details])}})


def restored(physical_plan: PhysicalPlan, document: Any) -> LoaderPosition:
    """Return this rank's place, from its own state or from another rank's, and have the plan draw as it did."""
    details = _opened(document)
    place, seeds = _place_in(physical_plan, document, details), details.get("seeds")
    if (peers := details.get("peers")) and (shards := physical_plan.training_shards()):
        rank, world = shards[0].rank_and_world()
        seeds = peers[rank][2] if len(peers) == world else seeds  # A script may seed each rank differently.
    physical_plan.set_draw_seeds(seeds)
    return place


def has_order_of(document: Any, logical_plan: LogicalPlan) -> bool:
    """Tell whether a state was saved from a plan with this one's order."""
    _opened(document)
    return bool(document["fingerprint"]["order"] == order_digest(logical_plan))


def _place_in(physical_plan: PhysicalPlan, document: Any, details: dict[str, Any]) -> LoaderPosition:
    cursor = Cursor(document.get("at"), details.get("skip", 0), details.get("peers"))
    place = LoaderPosition(document["epoch"], cursor, document["steps"], document["finished"])
    way_out = f"or leave the state out and start afresh with set_epoch({place.epoch + 1})."
    for name, difference in _DIFFERENCES.items():
        if document["fingerprint"][name] != physical_plan.fingerprint[name] and not (
            name == "data" and _moved(physical_plan, details)
        ):
            raise UsageError(f"This state is from {difference}. Build the pipeline as it was, {way_out}")
    if details:
        for (source, _), theirs, ours in zip(
            physical_plan.logical_plan.sources(), details["contents"], physical_plan.contents, strict=True
        ):
            for name in sorted(
                name for name in (theirs.keys() & ours.keys()) - {"outline"} if theirs[name] != ours[name]
            ):
                raise UsageError(
                    f"This state is from other data: in {source!r}, some of the {name} have changed, or changed "
                    f"places. Restore them and their order, {way_out}"
                )
    if cursor.at is None and not place.steps:
        return place
    for (rank, world), (our_rank, our_world) in zip(document["ranks"], _ranks(physical_plan), strict=True):
        if (cause := physical_plan.uneven()) and (rank, world) != (our_rank, our_world):
            if (
                world == our_world
                and not place.finished
                and (found := _place_of_peer(physical_plan, place, rank, our_rank))
            ):
                return found
            why = f"Because of {cause}, ranks advance unevenly. Keep their number"
            why += " and load each one's own state" * (not physical_plan.training_shards())
        elif world != our_world and (cause := physical_plan.unordered()):
            why = f"With {cause}, records are not consumed in order. Keep the number of ranks"
        else:
            continue
        if place.finished:
            return LoaderPosition(place.epoch + 1)
        raise UsageError(
            f"This state is from rank {rank} of {world}, and this is rank {our_rank} of {our_world}. {why}, {way_out}"
        )
    return place


def _moved(physical_plan: PhysicalPlan, details: dict[str, Any]) -> bool:
    """Tell whether the sources differ from a state's at most in the folders of the files that their items name."""
    outlines = [each.get("outline") for each in details.get("contents", ())]
    return outlines == [each["outline"] for each in physical_plan.contents]


def _opened(document: Any) -> dict[str, Any]:
    """Refuse anything but an intact state, and return its details, which an early one lacks."""
    try:
        opened = FORMAT.opened(document, "This state")
    except InputError as error:
        raise UsageError(str(error)) from None
    if not opened:
        given = reprlib.repr(document)
        raise UsageError(f"load_state_dict needs what a Headrace loader's state_dict gave, and got {given:.80}.")
    details = dict(document.get("details", {}))
    details_check = details.pop("check", None)
    try:
        check = digest({name: document.get(name) for name in _CHECKED})
        intact = check == document["check"] and (not details or digest([check, details]) == details_check)
    except (TypeError, ValueError, RecursionError):
        intact = False
    if not intact:
        raise UsageError("This state was changed or damaged after it was saved. Load another, or use set_epoch.")
    return details


def _place_of_peer(
    physical_plan: PhysicalPlan, place: LoaderPosition, rank: int, our_rank: int
) -> LoaderPosition | None:
    """Return where this rank was when another, with which it trains in step, was at `place`."""
    if not (shards := physical_plan.training_shards()):
        return None
    world = shards[0].rank_and_world()[1]
    if rank // world != our_rank // world:  # Another of a DataLoader's workers saved it.
        return None
    if peers := place.cursor.peers:
        at, skip, _ = peers[our_rank % world]
        return LoaderPosition(place.epoch, Cursor(at, skip, peers), place.steps)
    physical_plan.relay.notes.note(
        "The state is another rank's, so the steps that it had taken are read again and passed over."
    )
    return LoaderPosition(place.epoch, Cursor(None, place.steps), place.steps)


def _ranks(physical_plan: PhysicalPlan) -> list[list[int]]:
    plan = physical_plan.logical_plan
    steps = [Ordering(shard=step) for step in plan.all_steps() if isinstance(step, Shard)]
    return [list(ordering.place()) for ordering in (*(each for _, each in plan.sources()), *steps)]
