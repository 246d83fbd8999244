"""Builds the nodes that carry out a logical plan, and shares the memory budget among their runs.

source -> maps -> batch -> maps            one run: a batch is a position in the plan
source -> filter | batch -> maps           two runs: what a batch holds is known only after the filter
stream | shard | shuffle | maps            one run reads the splits, and another follows the nodes that keep order
"""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from headrace.checkpoint.fingerprints.digests import digest
from headrace.datasets.batching import Buckets, Grouping, GroupingInPlace
from headrace.datasets.collate import Collate
from headrace.datasets.content_digests import NAMED
from headrace.datasets.logical_plan import (
    STREAM_WINDOW_ROWS,
    Batch,
    Cutoff,
    LogicalPlan,
    Mixture,
    Pack,
    PlanSource,
    RandomAccessSource,
    Repeat,
    Request,
    RowTypes,
    Shape,
    SourceReader,
    SplitSource,
    Step,
)
from headrace.datasets.mixing import MixNode
from headrace.datasets.nodes import Node, Seeds
from headrace.datasets.open_budget import lean_if_tight, open_sources
from headrace.datasets.ordering import Ordering, Shard, Shuffle
from headrace.datasets.packing import Packing
from headrace.datasets.plan_facts import is_pinned_to_first_epoch, length_of, order_digest, seed_of
from headrace.datasets.selection import base_of, view_of
from headrace.datasets.shuffling import ShuffleNode
from headrace.datasets.slicing import CutoffNode, RepeatNode
from headrace.datasets.source_feeds import SourceFeed, UncountedFeed
from headrace.datasets.staged import NodeFeed, StagedNode
from headrace.datasets.streaming import SplitFeed, StreamNode, StrideNode, divides_splits, reach_in
from headrace.datasets.subsets import with_rounds
from headrace.datasets.window_memory import window_memory
from headrace.engine.budget import ask_for, held_already, too_small
from headrace.engine.options import Allowance, Options
from headrace.engine.plan import Failure, Stage
from headrace.engine.relay import Relay
from headrace.engine.resource_pool import ResourcePool
from headrace.engine.state.snapshot import share_state
from headrace.engine.trace import Trace
from headrace.engine.workers.base import describe
from headrace.errors import UsageError
from headrace.system.process import footprint
from headrace.units import count

_SPARE_BYTES = 12_000_000  # The least that runs need beside their sources' windows.
_FRAGMENTS_BYTES = 48_000_000  # What a write takes to turn values into fragments.
_AMPLE_BYTES = 64_000_000  # For each CPU, with which no task need be smaller than its reader would like.
_CODE_BYTES = 60_000_000  # Of Arrow, that a conversion touches.
_USERS_SHARE = 4  # A run with a user's function gets so many times the memory of one without.
_READ_AHEAD_BYTES = 64_000_000  # The most that a stream holds in rows that it has read ahead.
_READY_BYTES = 12_000_000  # For each CPU, of uncounted records that are ready ahead or still in use.
_NODE_NAMES = {MixNode: "mix", Packing: "pack", ShuffleNode: "shuffle", StreamNode: "stream", StrideNode: "stream"}
_NODE_NAMES |= {CutoffNode: "take", RepeatNode: "repeat"}
_sampled: "weakref.WeakKeyDictionary[PlanSource, tuple[int, dict[str, str]]]" = weakref.WeakKeyDictionary()


class PhysicalPlan:
    """The nodes and runs that carry out a logical plan. `node` gives its values.

    `last` are stages to follow the plan's own. `writing` gives a write's own memory, once the sources are open.
    With `for_loop`, the caller passes each value through `finishers`, which may then take the place of `last`.
    """

    def __init__(
        self,
        logical_plan: LogicalPlan,
        options: Options,
        shape: Shape,
        last: Sequence[Stage] = (),
        writing: Callable[[], int] = lambda: 0,
        *,
        for_loop: bool = False,
    ) -> None:
        self.logical_plan, self._options, self._shape = logical_plan, options, shape
        self._for_loop, self.finishers = for_loop, list[Callable[[Any], Any]]()
        self._runs: list[StagedNode] = []
        self._in_windows = 0  # The bytes that are set aside for shuffle windows.
        self._given_seeds: set[StagedNode] = set()
        self._allowance = Allowance.of(dataclasses.replace(options, cpus=None), Trace())
        self.budget = self._allowance.memory
        self.code = footprint().mapped + _CODE_BYTES if options.whole_process else 0
        self.relay = Relay()
        self._opened = open_sources(logical_plan, options, may_defer=not shape.written)
        self._held, self._lean = sum(each.held for each in self._opened.values()), lean_if_tight(self.budget)
        builtin = any(each.builtin for each in self._opened.values())
        for note in (note for each in self._opened.values() for note in each.notes):
            self.relay.notes.note(note)
        self._writing, self.before = writing(), self._held_before()
        self.node = self._build(logical_plan, (), functions_follow=False)
        self.before = self._held_before()  # Readers may have loaded their kernels.
        if builtin and (room := self._room() - _SPARE_BYTES - self._writing) < 0:
            raise too_small(self.budget - room, self._allowance, self.before)
        self._lean = lean_if_tight(self.budget, self.budget - self._room())
        if self.finishers:
            self.finishers += [stage.function for stage in last]
        elif last:
            self.node = self._staged(self.node, ())
            self.node.stages += last
        on_gpus = [names[0] for run in self._runs if (names := [stage.name for stage in run.stages if stage.gpus])]
        if len(on_gpus) > 1:
            self.relay.notes.note(
                f"Stages {on_gpus[0]} and {on_gpus[1]} are parted by batch, pack or mix, so each has GPU processes of "
                "its own, and their own cache on a device. They take turns with it. Side by side, they would share one."
            )
        several = len(self._runs) > 1 or shape.written
        self._pool = ResourcePool(options.cpus or self._allowance.cpus) if several else None
        self.spare = self._share_out(written=shape.written)

    @property
    def is_uncounted(self) -> bool:
        """Whether it reads a source that had not been counted, and so cannot begin in the middle of that at once."""
        return any(each.estimate is not None for each in self._opened.values())

    def length(self) -> int:
        """Return the number of values in an epoch, for a plan whose `uncounted` names nothing."""
        self._count_sources()
        return int(length_of(self.logical_plan))

    def positions(self) -> int | None:
        """Return how many positions the run that counts as progress has, if that is known."""
        feed, plan = self._runs[0].feed, self.logical_plan
        is_cut = any(isinstance(step, (Cutoff, Repeat)) for step in plan.steps)
        if isinstance(plan.source, Mixture) or not isinstance(feed, SourceFeed) or is_cut or self.is_uncounted:
            return None
        records = feed.ordering.count(feed.source.length, *feed.ordering.place())
        return -(-feed.batch.kept(records) // feed.batch.rows) if feed.batch else records

    def keep_to(self, positions: Sequence[range]) -> None:
        """Have later passes read only these runs of the one source's positions. Each starts where a batch does."""
        feed = self._runs[0].feed
        assert isinstance(feed, (SourceFeed, SplitFeed))
        feed.only = positions

    def options_within(self, memory: int | None) -> Options:
        """Return the options of a run that has this share of the budget."""
        return dataclasses.replace(self._options, memory=memory, whole_process=False, code=self.code, pool=self._pool)

    def uneven(self) -> str | None:
        """Return what makes ranks advance through their records at different rates, if anything does."""
        if cause := self.logical_plan.uncounted_step():
            return cause
        for source, ordering in self.logical_plan.sources():
            if isinstance(source, SplitSource) and divides_splits(source, ordering):
                return f"the splits of {source!r}"
        return 'on_error="skip"' if self._options.on_error == "skip" else None

    def unordered(self) -> str | None:
        """Return what keeps the records that all ranks have consumed from being a prefix of one order."""
        plan = self.logical_plan
        for step in plan.all_steps():
            if isinstance(step, Shuffle) or (isinstance(step, Batch) and step.bucket_by is not None):
                return "a shuffle window" if isinstance(step, Shuffle) else "bucket_by"
            if isinstance(step, Cutoff):
                return "take or skip after a step"
        return "a stream" if any(isinstance(source, SplitSource) for source, _ in plan.sources()) else None

    def training_shards(self) -> list[Shard]:
        """Return the shards whose ranks are to take equally many steps."""
        return [shard for shard in self.logical_plan.shards() if shard.equal and shard.rank_and_world()[1] > 1]

    def draw_seeds(self) -> Seeds:
        """Return the seeds of each run that draws from the global generators, or None where no run does."""
        seeds = [run.draw_seeds if run.draws or run in self._given_seeds else None for run in self._runs]
        return seeds if any(seeds) else None

    def set_draw_seeds(self, seeds: Seeds) -> None:
        """Have later passes draw as they did in the plan whose `draw_seeds` these are."""
        for run, each in zip(self._runs, seeds or (), strict=False):
            if each:
                run.draw_seeds = list(each)
                self._given_seeds.add(run)

    def sample_items(self) -> None:
        """Take the digests of sources that live in memory, before a loop can change their items in place."""
        for source in (base_of(each) for each, opened in self._opened.items() if opened.estimate is None):
            if _sampled.get(source, (None,))[0] != source.length:
                _sampled[source] = source.length, source.contents(files=False)

    @functools.cached_property
    def contents(self) -> list[dict[str, str]]:
        """The digests of each source that tell a changed or misplaced shard. Taking them reads from every file."""
        self._count_sources()
        self.sample_items()
        digests = []
        for source, _ in self.logical_plan.sources():
            stored = source.contents(files=True)
            # The likeness of items that name files holds their folder, which may change.
            names_files = any(name.startswith(NAMED) for name in stored)
            outline = {"outline": digest(source.length if names_files else source.likeness())}
            digests.append(_sampled.get(base_of(source), (0, {}))[1] | stored | outline)
        return digests

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """The digests of the data and the order that a state rests on, without functions, paths or ranks."""
        self._count_sources()
        data = [source.likeness() for source, _ in self.logical_plan.sources()]
        return {"data": digest(data), "order": order_digest(self.logical_plan)}

    def _count_sources(self) -> None:
        if self.is_uncounted:
            open_sources(self.logical_plan, self._options)

    def _build(self, logical_plan: LogicalPlan, path: tuple[int, ...], *, functions_follow: bool) -> Node:
        estimate = None if isinstance(logical_plan.source, Mixture) else self._opened[logical_plan.source].estimate
        logical_plan = with_rounds(logical_plan) if estimate is None else logical_plan
        source, steps = logical_plan.source, list(logical_plan.steps)

        def shape_before(rest: Sequence[Step]) -> Shape:
            """Return the form of a batch that `rest` follows. A function gets NumPy, unless the loop gets Arrow."""
            rest = [step for step in rest if not isinstance(step, (Cutoff, Repeat, Shard))]
            if (self._shape.kind == "arrow" and not self._shape.written) or not (functions_follow or rest):
                return self._shape
            written = self._shape.written
            return Shape("numpy", written or functions_follow or any(map(_is_map, rest)), written)

        node: Node
        if isinstance(source, Mixture):
            seed, follow = (source.seed, *path), functions_follow or bool(steps)
            parts = [
                self._build(each, (*path, at), functions_follow=follow) for at, each in enumerate(source.logical_plans)
            ]
            node = MixNode(parts, source, self.relay.notes.note)
        elif isinstance(source, SplitSource):
            seed = (*seed_of(logical_plan), *path)
            node = self._streamed(source, logical_plan.ordering, seed)
        else:
            seed = (*seed_of(logical_plan), *path)
            maps, batch = self._planned_batch(source, steps, estimate or logical_plan.ordering.total(source.length))
            steps = steps[len(maps) + bool(batch) :]
            shape = shape_before(steps)
            request = Request(
                batch,
                shape if batch and not maps else None,
                steps[0].column if steps and isinstance(steps[0], Pack) and not batch else None,
                scattered=bool(logical_plan.ordering.shuffle),
                uncounted=estimate is not None,
                array_column=_array_column(logical_plan.steps),
                for_loop=self._for_loop and not (path or maps or steps),
            )
            node = self._fed(source, logical_plan.ordering, request, seed)
            node.stages += [dataclasses.replace(stage, grouped=True) for stage in maps]
            if batch:
                collated = isinstance(node.feed, SourceFeed) and node.feed.reader.collates
                node.stages += _batch_stages(batch, shape, logical_plan.row_types(len(maps)), collated=collated)
        for at, step in enumerate(steps):
            if isinstance(step, Pack):
                node = Packing(node, step)
            elif isinstance(step, Shuffle):
                node = self._shuffled(node, step, (step.seed, *path, "step"))
            elif isinstance(step, Cutoff):
                is_pinned = is_pinned_to_first_epoch(logical_plan, len(logical_plan.steps) - len(steps) + at)
                node = CutoffNode(node, step, is_pinned=is_pinned)
                if is_pinned:
                    window = int(min(STREAM_WINDOW_ROWS, max(1, step.count(math.inf))))
                    node = self._shuffled(node, Shuffle(0, window), (*seed, "slice", at))
                    node.first_epoch = 1
            elif isinstance(step, Repeat):
                node = RepeatNode(node, step)
            elif isinstance(step, Shard):
                node = StrideNode(node, None, Ordering(shard=step))
            elif isinstance(step, Batch):
                in_place = self._shape.written and not self.logical_plan.sequential()
                node = self._staged((GroupingInPlace if in_place else Grouping)(node, step), seed)
                types = logical_plan.row_types(len(logical_plan.steps) - len(steps) + at)
                node.stages += _batch_stages(step, shape_before(steps[at + 1 :]), types, collated=False)
            else:
                node = self._staged(node, seed)
                node.stages.append(step)
        return node

    def _fed(
        self, source: RandomAccessSource, ordering: Ordering, request: Request, seed: tuple[int, ...]
    ) -> StagedNode:
        """Return the run that reads a source's records."""
        reader = source.reader(request)
        self.finishers += [reader.finish] if reader.finish else []
        for note in reader.notes:
            self.relay.notes.note(note)
        feed: SourceFeed
        if request.uncounted:
            cpus = self._options.cpus or self._allowance.cpus
            memory = min(_READY_BYTES * (cpus + 1), max(0, self._room() // 4))
            feed = UncountedFeed(source, ordering, reader, request.batch, memory=memory // 2)
        else:
            if not source.layout and ordering.shuffle and ordering.shuffle.window:
                self.relay.notes.note(f"{source!r} is read at random and shuffled in full, so window= has no effect.")
            feed, memory = (
                SourceFeed(source, ordering, reader, request.batch),
                self._window_memory(source, ordering, reader),
            )
        self._runs.append(node := StagedNode(feed, seed, memory, traced=self._shape.written))
        return node

    def _streamed(self, source: SplitSource, ordering: Ordering, seed: tuple[int, ...]) -> Node:
        """Return the nodes that read a stream, keep this rank's share of it, and shuffle that."""
        self._runs.append(
            reads := StagedNode(SplitFeed(source), seed, min(_READ_AHEAD_BYTES, max(0, self._room() // 8)))
        )
        node: Node = StreamNode(source, ordering, reads, reach_in(self.logical_plan) if self._shape.written else None)
        if ordering.shard:
            node = StrideNode(node, source, ordering)
        return self._shuffled(node, ordering.shuffle, seed) if ordering.shuffle else node

    def _shuffled(self, node: Node, shuffle: Shuffle, seed: tuple[int | str, ...]) -> ShuffleNode:
        """Return a shuffle of a node's values. Their size is not known, so all windows share half of the budget."""
        plan = self.logical_plan
        windows = sum(isinstance(step, (Shuffle, Cutoff)) for step in plan.all_steps())
        windows += sum(isinstance(source, SplitSource) and bool(order.shuffle) for source, order in plan.sources())
        memory = max(0, self._room() + self._in_windows - self._writing) // (2 * windows)
        self._in_windows += memory
        return ShuffleNode(
            node,
            shuffle.window or STREAM_WINDOW_ROWS,
            seed,
            memory,
            lambda more: self._ask_for(5 * windows * more // 2),
        )

    def _staged(self, node: Node, seed: tuple[int, ...]) -> StagedNode:
        if not isinstance(node, StagedNode):
            name = _NODE_NAMES.get(type(node), "group")
            self._runs.append(node := StagedNode(NodeFeed(node, name), seed, traced=self._shape.written))
        return node

    def _planned_batch(
        self, source: RandomAccessSource, steps: Sequence[Step], length: int
    ) -> tuple[list[Stage], Batch | None]:
        """Return a batch whose records are known beforehand, with the maps before it, so that one run does all."""
        maps: list[Stage] = []
        for step in steps:
            if isinstance(step, Batch):
                may_lose_rows = self._options.on_error == "skip" and (maps or source.fallible)
                too_few_to_share = maps and length < 4 * step.rows * self._allowance.cpus
                row_by_row = may_lose_rows or too_few_to_share or share_state([stage.function for stage in maps])
                return ([], None) if row_by_row else (maps, step)
            if not isinstance(step, Stage) or step.kind != "map" or step.timeout or step.gpus or step.memory:
                break
            maps.append(step)
        return [], None

    def _held_before(self) -> int:
        """Return what Python and its libraries take of a budget for the whole process, with code not yet paged in."""
        held = held_already(self._options, self._allowance)
        return held and held - self._held + _CODE_BYTES

    def _ask_for(self, more: int) -> str:
        return ask_for(self.budget + more, self._allowance, self.before)

    def _room(self) -> int:
        return self.budget - self.before - self._held - self._in_windows - sum(run.fixed_memory for run in self._runs)

    def _window_memory(self, source: RandomAccessSource, ordering: Ordering, reader: SourceReader) -> int:
        room = self._room() - _SPARE_BYTES - self._writing
        if not source.layout:
            return 0
        place = (0, 1)  # Under Lightning, a loader is made before its rank can be known.
        with contextlib.suppress(UsageError):
            place = ordering.place()
        ordering = dataclasses.replace(ordering, shuffle=ordering.shuffle or view_of(source, ordering, 0)[1].shuffle)
        ordering = dataclasses.replace(ordering, shard=ordering.shard and Shard(*place, ordering.shard.equal))
        notes, functions = self.relay.notes, self.logical_plan.runs_functions()
        return window_memory(source, ordering, self.budget, room, self._ask_for, notes, reader, functions=functions)

    def _share_out(self, *, written: bool) -> int:
        """Give each run its share of the budget, and return the share of the run that writes."""
        weights = [1 if all(stage.builtin for stage in run.stages) else _USERS_SHARE for run in self._runs]
        room = self._room()
        spare = max(2 * room // (sum(weights) + 2), min(_FRAGMENTS_BYTES, 2 * room // 3)) if written else 0
        each = max(1, (room - spare) // sum(weights))
        alone = len(self._runs) == 1 and not written and not self._held and not self._in_windows
        self.relay.budget = None if alone else self.budget
        for run, weight in zip(self._runs, weights, strict=True):
            memory = self._options.memory if alone else each * weight + run.fixed_memory
            if isinstance(run.feed, SourceFeed):
                run.feed.room = min(1.0, each * weight / (self._options.cpus or self._allowance.cpus) / _AMPLE_BYTES)
            run.options = self.options_within(memory)
            run.trace = self.relay.branch(
                [stage.name for stage in run.stages],
                counted=run is self._runs[0] and not written,
                consumed=run is self._runs[-1] and not written,
                fed=isinstance(run.feed, NodeFeed),
            )
        return spare


def warn_of_skipped(trace: Trace, failures: Sequence[Failure], listing: str) -> None:
    first = failures[0]
    trace.warn(
        f"Skipped {count(len(failures), 'item')} that failed. The first was item {first.item}, in stage "
        f"{first.stage}: {describe(first.error)}\n{listing} lists them all."
    )


def _array_column(steps: Sequence[Step]) -> object:
    """Return the column that the first step to change a row would rather have as arrays, if there is one."""
    changing = (step for step in steps if isinstance(step, (Batch, Pack)) or _is_map(step))
    return getattr(next(changing, None), "array_column", None)


def _is_map(step: Step) -> bool:
    return isinstance(step, Stage) and step.kind != "filter"


def _batch_stages(batch: Batch, shape: Shape, types: RowTypes, *, collated: bool) -> list[Stage]:
    stages = []
    if batch.bucket_by is not None and collated:
        stages.append(Stage("buckets", list, "flat_map", memory=0, executor="inline", builtin=True))
    elif batch.bucket_by is not None:
        ours = not callable(batch.bucket_by)
        buckets = Buckets(batch.size, batch.bucket_by)
        stages.append(Stage("buckets", buckets, "flat_map", memory=0, executor="inline", builtin=ours))
    if batch.collate and not collated:
        stages.append(Stage("collate", batch.collate))
    elif not collated:
        stages.append(Stage("batch", Collate(batch.pad, shape, types), memory=0, executor="thread", builtin=True))
    return stages
