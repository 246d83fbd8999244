"""A pipeline as data: its source, the order to read it in, and its steps."""

import abc
import contextlib
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from headrace.datasets.ordering import Ordering, Shard, Shuffle
from headrace.datasets.orders import Order
from headrace.datasets.permutation import Indices, key_of
from headrace.datasets.windows import BlockLayout
from headrace.engine.plan import Stage
from headrace.errors import UsageError

Pad = float | Mapping[Any, float] | None


@dataclass(frozen=True)
class Batch:
    size: int
    pad: Pad = None
    drop_last: bool = False
    collate: Callable[[list[Any]], Any] | None = None
    bucket_by: Any = None  # A column, or a function of a row.

    @property
    def rows(self) -> int:
        """The rows that are taken together: one batch, or the pool that is sorted by length and cut into batches."""
        return self.size if self.bucket_by is None else self.size * min(100, max(8, 16384 // self.size))

    def kept(self, rows: int) -> int:
        return rows - rows % self.size if self.drop_last else rows


@dataclass(frozen=True)
class Pack:
    length: int
    column: Any
    separator: int | None = None
    positions: bool = False
    whole: bool = False
    pad: int | None = None
    is_separated: bool = False  # The tokens hold their separators already, and the source's rows are no documents.

    @property
    def settings(self) -> list[Any]:
        """The fields for a fingerprint. Those that the first release lacked count only where they are used."""
        length, column, *later = vars(self).values()
        return [length, column, *(later if self != Pack(length, column, is_separated=self.is_separated) else ())]


@dataclass(frozen=True)
class Cutoff:
    """A `take` or a `skip` of values that cannot be found by arithmetic."""

    start: int
    stop: int | None

    def count(self, length: float) -> float:
        return max(0, (length if self.stop is None else min(length, self.stop)) - self.start)


@dataclass(frozen=True)
class Repeat:
    times: int | None


@dataclass(frozen=True)
class Shape:
    """What a batch is to be made of."""

    kind: Literal["numpy", "torch", "arrow"] = "numpy"
    ragged: bool = False  # Whether rows that differ in length may stay a list, because a function gets them first.
    written: bool = False  # Whether it goes to a file, and not to a loop.


@dataclass(frozen=True)
class StoredColumn:
    """The type that a source's column has, which its Python values no longer tell."""

    field: Any  # Arrow's.
    dtype: Any = None  # NumPy's, for a column of numbers or of lists of them.
    shape: tuple[int, ...] | None = None  # Of every row, where the type fixes that.
    places: Any = None  # For a permuted tensor, where each element lies in the flat row.
    categories: Any = None  # Those of an ordered dictionary, in their order.
    depth: int = 0  # How many lists lie round each number.
    guessed: bool = False  # Whether the values have another name now, and so may be something else.


@dataclass(frozen=True)
class RowTypes:
    """What rows were stored as. A column gets its stored type back wherever that holds its values."""

    schema: Any = None  # The source's, for as long as no function can have changed a row.
    columns: Mapping[Any, StoredColumn] = field(default_factory=dict)
    metadata: Any = None  # That of the source's schema, where pandas and `datasets` keep their own types.

    def after_map(self) -> "RowTypes":
        return replace(self, schema=None)

    def with_replaced(self, columns: Mapping[Any, StoredColumn]) -> "RowTypes":
        """Return the types with some columns made anew, of which the features that `datasets` stored no longer hold."""
        metadata = dict(self.metadata or {})
        with contextlib.suppress(LookupError, TypeError, ValueError):
            stored = json.loads(metadata.pop(b"huggingface"))
            kept = {name: each for name, each in dict(stored["info"]["features"]).items() if name not in columns}
            metadata[b"huggingface"] = json.dumps({"info": {"features": kept}}).encode()
        return replace(self, columns={**self.columns, **columns}, metadata=metadata or None)

    def with_renamed(self, columns: Mapping[Any, Any]) -> "RowTypes":
        """Return the types with a guess for each column of Python floats that has a new name, or none.

        It is the type of the stored floats of its depth that the rows no longer have, if those agree. Integers get
        no guess, since a count that was taken for an int8 would wrap round in the user's arithmetic.
        """
        guesses = {}
        for name in columns.keys() - self.columns.keys() if self.columns else ():
            if (depth := _depth_of_floats(columns[name])) is not None:
                stored = (each for old, each in self.columns.items() if old not in columns and each.depth == depth)
                floats = {each.dtype: each for each in stored if each.dtype is not None and each.dtype.kind == "f"}
                if len(floats) == 1:
                    dtype, column = floats.popitem()
                    guesses[name] = StoredColumn(column.field.with_nullable(True), dtype, depth=depth, guessed=True)
        return replace(self, columns={**self.columns, **guesses}) if guesses else self


def _depth_of_floats(values: Any) -> int | None:
    """Return how many lists lie round the first number in the rows, or None unless that is a Python float."""
    for value in values if isinstance(values, (list, tuple)) else ():
        if not isinstance(value, (list, tuple, type(None))):
            return 0 if type(value) is float else None
        if value:
            return None if (depth := _depth_of_floats(value)) is None else depth + 1
    return None


@dataclass(frozen=True)
class Request:
    """What a plan would like a source to do beyond giving rows. Its `SourceReader` says how much of it is done."""

    batch: Batch | None = None  # Each value is then a list of `batch.rows` rows.
    shape: Shape | None = None  # Given where no step comes between the source and that batch.
    column: Any = None  # The one that is to be packed. Only it and other lists of numbers are needed, as arrays.
    scattered: bool = False
    uncounted: bool = False  # The records are read in order, as `open_uncounted` has allowed.
    array_column: Any = None  # One whose tensors or nested lists the first stage takes as read-only arrays.
    for_loop: bool = False  # The batches go straight to a loop, which can call the reader's `finish`.


class Picked(NamedTuple):
    """Some records of a source that is read by blocks, as blocks of their own."""

    records: range | Indices
    layout: BlockLayout
    is_sorted: bool


class Growth(Protocol):
    """A pass over records that are counted as they are read."""

    @property
    def known(self) -> int:
        """How many records are ready, or have been. Until the end, that is more than all that have been asked for."""

    @property
    def coming(self) -> int:
        """About how many more there are. It is zero only at the end."""

    @property
    def failed(self) -> bool:
        """Whether asking for a record after the known ones will raise."""

    def release(self, stop: int) -> None:
        """Note that no record before `stop` will be asked for again."""


class SourceReader:
    """A source's first stage. This one is given record numbers, or with a batch, lists of them."""

    by_position = False  # Whether it is given the position in the order of each value's first record instead.
    least_rows = 1  # For one call to be worth its cost.
    most_rows = 1 << 30  # A call cannot be cut short, so it must be small enough for the largest rows.
    collates = False  # Whether it gives finished batches; with `bucket_by`, lists of them.
    finish: Callable[[Any], Any] | None = None  # Makes a batch of each value, in the loop's own thread.
    notes: Sequence[str] = ()
    decoders = 1 << 30  # For a source that is read by blocks: how many the budget lets it decode at once.
    spill_folder: str | None = None  # Where its windows go, if the budget has no room for them.

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.name: Callable[[Any], Any] = lambda key: key  # What messages call a record.

    def begin(self, order: Order, picked: Picked | None = None) -> None:
        """Prepare for a pass over the records in `order`, which with `picked` counts only those."""

    def begin_uncounted(self, start: int, memory: int) -> Growth:
        """Prepare for a pass in order from a record on, which holds up to about `memory`. A position is a record."""
        raise NotImplementedError

    def end(self) -> None:
        """Release what a pass held, however it ended."""


class _Recognizable(Protocol):
    """What a plan asks of every source: how to open it, and how a state or a write tells that it is the same."""

    @property
    def length(self) -> int: ...

    @property
    def layout(self) -> BlockLayout | None:
        """The blocks that its records can only be decoded in, if there are any."""

    @property
    def files(self) -> Sequence[Path]: ...

    @property
    def row_types(self) -> RowTypes: ...

    def open(self, cpus: int, memory: int) -> "Opened":
        """Do whatever is slow, the first time that it is called."""

    def likeness(self) -> object:
        """Return JSON that tells it from other data at a glance, and is the same after a move."""

    def contents(self, *, files: bool) -> dict[str, str]:
        """Return named digests for a loader's state: with `files` of what is stored, and else of what is in memory."""

    def identity(self) -> object:
        """Return JSON that changes with any change to it."""


class RandomAccessSource(_Recognizable, Protocol):
    """A plan's source whose `length` counts records, which an `Ordering` arranges one by one."""

    @property
    def fallible(self) -> bool:
        """Whether reading runs the user's code, whose failures may be skipped."""

    def reader(self, request: Request) -> SourceReader: ...

    def rows(self) -> Any:
        """Return the records as something with `len` and indexing."""


@runtime_checkable
class SlowToCount(Protocol):
    """A source that can be read in order without the pass over it that its `length` takes."""

    def open_uncounted(self, cpus: int, memory: int) -> "Opened | None":
        """Open it for that alone, or return None if it must be opened in full, or has been."""


class SplitSource(_Recognizable):
    """A plan's source whose `length` counts splits, each of which can only be read in order."""

    is_users_code = False  # Then it is read in the caller's thread, and a write records the files that it opens.

    @abc.abstractmethod
    def read(self, split: int, state: Any, epoch: int) -> Iterator[tuple[list[Any], Any]]:
        """Yield the rows of a split that follow `state`, in chunks, each with the state after it."""


PlanSource = RandomAccessSource | SplitSource


@dataclass(frozen=True)
class Opened:
    held: int = 0  # Bytes, for as long as the source lives.
    notes: Sequence[str] = ()
    builtin: bool = False  # Whether reading it runs only our code, whose memory is known beforehand.
    estimate: int | None = None  # About how many records it has, if they have not been counted.


@dataclass(frozen=True)
class Mixture:
    logical_plans: tuple["LogicalPlan", ...]
    weights: tuple[float, ...]
    seed: int
    until: Literal["first", "all"]


# A shuffle or a shard is a step only where it cannot order the source.
Step = Stage | Batch | Pack | Cutoff | Repeat | Shuffle | Shard
STREAM_WINDOW_ROWS = 8192  # Where a shuffle of a stream names no window. Saved states rest on it.


@dataclass(frozen=True, repr=False)
class LogicalPlan:
    source: PlanSource | Mixture
    ordering: Ordering = field(default_factory=Ordering)
    steps: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        source, ordering = self.source, self.ordering
        order = [".shuffle()"] * bool(ordering.shuffle) + [".shard()"] * bool(ordering.shard)
        start = f"mix({list(source.logical_plans)})" if isinstance(source, Mixture) else repr(source)
        return "".join(
            [start, *order[:: -1 if ordering.fixed_share else 1], *(f".{_named(step)}" for step in self.steps)]
        )

    def shuffled(self, shuffle: Shuffle) -> "LogicalPlan":
        """Return the plan with its source shuffled, or with a shuffle window after steps that regroup the records.

        Steps that take one record at a time give the same in any order, so a shuffle passes back through them.
        """
        is_shuffled = all(ordering.shuffle for _, ordering in self.sources())
        regrouping = list(filter(_regroups, self.all_steps() if is_shuffled else self.steps))
        if isinstance(regrouping[-1], Shuffle) if regrouping else is_shuffled:
            raise UsageError("This pipeline is shuffled already. Call shuffle once.")
        if regrouping and isinstance(regrouping[-1], Cutoff):
            shuffle = replace(shuffle, window=shuffle.window or STREAM_WINDOW_ROWS)
        if regrouping and not shuffle.window:
            raise UsageError(
                f"shuffle orders a source's records. Call it before {_named(regrouping[0])}, or pass window=N to mix N "
                "of the values that follow at a time."
            )
        if regrouping:
            return replace(self, steps=(*self.steps, shuffle))
        if not isinstance(source := self.source, Mixture):
            return replace(self, ordering=Ordering(shuffle, self.ordering.shard, bool(self.ordering.shard)))
        logical_plans = tuple(
            each
            if all(ordering.shuffle for _, ordering in each.sources())
            else each.shuffled(replace(shuffle, seed=key_of(shuffle.seed, at)))
            for at, each in enumerate(source.logical_plans)
        )
        return replace(self, source=replace(source, logical_plans=logical_plans))

    def sharded(self, shard: Shard) -> "LogicalPlan":
        """Return the plan with its source divided among ranks, whichever steps it has, so no rank repeats work.

        After a `take` or a `skip` that is a step, it is the values of that which are divided.
        """
        after = max((at for at, step in enumerate(self.steps, 1) if isinstance(step, Cutoff)), default=0)
        if self.shards() and (after or not isinstance(self.source, Mixture)):
            raise UsageError(
                "This pipeline is sharded already, and sharding it again would lose records. Call shard once."
            )
        if after:
            return replace(self, steps=(*self.steps[:after], shard, *self.steps[after:]))
        if isinstance(source := self.source, Mixture):
            return replace(
                self, source=replace(source, logical_plans=tuple(each.sharded(shard) for each in source.logical_plans))
            )
        return replace(self, ordering=replace(self.ordering, shard=shard))

    def shards(self) -> list[Shard]:
        """Return those of its sources, and those that are steps."""
        steps = [step for step in self.all_steps() if isinstance(step, Shard)]
        return [*(ordering.shard for _, ordering in self.sources() if ordering.shard), *steps]

    def row_types(self, steps: int) -> RowTypes:
        """Return the types that rows have after so many of the plan's steps."""
        if isinstance(self.source, Mixture):
            first, *others = (
                logical_plan.row_types(len(logical_plan.steps)) for logical_plan in self.source.logical_plans
            )
            shared = {
                name: column
                for name, column in first.columns.items()
                if all(name in each.columns and each.columns[name].field.type == column.field.type for each in others)
            }
            types = RowTypes(first.schema if all(each.schema == first.schema for each in others) else None, shared)
        else:
            types = self.source.row_types
        for step in self.steps[:steps]:
            keeps_rows = step.kind == "filter" if isinstance(step, Stage) else not isinstance(step, (Batch, Pack))
            types = types if keeps_rows else types.after_map()
            if isinstance(step, Stage) and step.column_types:
                types = types.with_replaced(step.column_types)
        return types

    def with_pack_as_step(self) -> "LogicalPlan":
        """Return the plan with the stored tokens that it reads in order packed by a step, or else the plan itself.

        The rows are the same, except that a shard then divides documents.
        """
        if isinstance(source := self.source, Mixture):
            parts = tuple(each.with_pack_as_step() for each in source.logical_plans)
            same = all(map(operator.is_, parts, source.logical_plans))
            return self if same else replace(self, source=replace(source, logical_plans=parts))
        if self.ordering.shuffle or not (found := getattr(source, "unpacked", None)):
            return self
        return LogicalPlan(found[0], self.ordering, (found[1], *self.steps))

    def with_tail(self) -> "LogicalPlan":
        """Return the plan with shards that drop no record, and that stay this process's wherever it is sent."""

        def kept(shard: Shard) -> Shard:
            return Shard(*Ordering(shard=shard).place(), equal=False)

        steps = tuple(kept(step) if isinstance(step, Shard) else step for step in self.steps)
        if isinstance(source := self.source, Mixture):
            logical_plans = tuple(each.with_tail() for each in source.logical_plans)
            return replace(self, source=replace(source, logical_plans=logical_plans), steps=steps)
        shard = self.ordering.shard and kept(self.ordering.shard)
        return replace(self, ordering=replace(self.ordering, shard=shard), steps=steps)

    def batched(self) -> bool:
        """Tell whether the plan's values are batches. After a `flat_map` they count as rows."""
        for step in reversed(self.steps):
            if _regroups(step) and not isinstance(step, (Shuffle, Cutoff)):
                return isinstance(step, Batch)
        return isinstance(self.source, Mixture) and self.source.logical_plans[0].batched()

    def is_endless(self) -> bool:
        """Tell whether a `repeat` makes the plan's values go on for ever."""
        for step in reversed(self.steps):
            if step == Repeat(None) or (isinstance(step, Cutoff) and step.stop is not None):
                return isinstance(step, Repeat)
        if not isinstance(source := self.source, Mixture):
            return False
        return (all if source.until == "first" else any)(each.is_endless() for each in source.logical_plans)

    def walk(self) -> Iterator["LogicalPlan"]:
        """Yield the plans that are mixed into this one, and then this one."""
        if isinstance(self.source, Mixture):
            for logical_plan in self.source.logical_plans:
                yield from logical_plan.walk()
        yield self

    def sources(self) -> Iterator[tuple[PlanSource, Ordering]]:
        return ((each.source, each.ordering) for each in self.walk() if not isinstance(each.source, Mixture))

    def all_steps(self) -> list[Step]:
        return [step for logical_plan in self.walk() for step in logical_plan.steps]

    def runs_functions(self) -> bool:
        """Return whether any step calls the user's code."""
        steps = self.all_steps()
        return any(not step.builtin if isinstance(step, Stage) else getattr(step, "collate", None) for step in steps)

    def sequential(self) -> str | None:
        """Return the first step of a write that depends on all the values before it. A last `pack` does not count."""
        if isinstance(self.source, Mixture):
            return "mix"
        uneven = None
        if isinstance(source := self.source, SplitSource):
            if source.length == 1 or self.ordering != Ordering():
                return "reading a stream" + " that is shuffled or sharded" * (source.length > 1)
            uneven = "a stream"
        for at, step in enumerate(self.steps, 1):
            if not isinstance(step, (Stage, Batch, Pack)):
                return _named(step)
            if isinstance(step, Pack) and (step.whole or at < len(self.steps)):
                return "pack(whole=True)" if step.whole else f"pack before {_named(self.steps[at])}"
            if isinstance(step, Batch) and uneven:
                return f"{_named(step)} after {uneven}"
            if not isinstance(step, Stage) or step.kind != "map":
                uneven = _named(step)
        return None

    def is_shuffled(self) -> bool:
        steps = self.all_steps()
        return any(ordering.shuffle for _, ordering in self.sources()) or any(isinstance(it, Shuffle) for it in steps)

    def uncounted(self) -> str | None:
        """Return what keeps the number of values from being known beforehand: a stream, or else a step."""
        streams = (repr(source) for source, _ in self.sources() if isinstance(source, SplitSource))
        mixed = (each.is_endless() for each in self.walk() if each is not self)
        endless = "repeat()" if self.is_endless() or any(mixed) else None
        return next(streams, None) or self.uncounted_step() or endless

    def uncounted_step(self) -> str | None:
        """Return the first step that gives a number of values which is not known beforehand."""
        for step in self.all_steps():
            if isinstance(step, Pack):
                return "pack"
            if isinstance(step, Stage) and step.kind != "map":
                return f"stage {step.name}"
        return None


def _regroups(step: Step) -> bool:
    return step.kind == "flat_map" if isinstance(step, Stage) else not isinstance(step, (Repeat, Shard))


def _named(step: Step) -> str:
    if isinstance(step, Shuffle):
        return f"shuffle(window={step.window})"
    if isinstance(step, Cutoff):
        return f"skip({step.start})" if step.stop is None else f"take({step.stop})"
    if isinstance(step, (Repeat, Shard)):
        return f"repeat({step.times or ''})" if isinstance(step, Repeat) else "shard()"
    if isinstance(step, Stage):
        return f"{step.name}()" if step.builtin else f"{step.kind}({step.name})"
    return f"batch({step.size})" if isinstance(step, Batch) else f"pack({step.length})"
