"""Some of a source's records as a source of their own: what `take`, `skip`, `select`, `split` and `sample` make.

Only record numbers are worked out, so such a source is shuffled, sharded and resumed as any other is.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.batching import field_of
from headrace.datasets.logical_plan import Opened, Picked, RandomAccessSource, Request, RowTypes, SourceReader
from headrace.datasets.ordering import Ordering, Shuffle
from headrace.datasets.permutation import Indices, Permutation, fractions, key_of
from headrace.datasets.windows import BlockLayout
from headrace.errors import UsageError

Records = range | Indices
_GATHERED_BYTES = 32 << 20  # Records out of order are collected from their blocks in runs of this size.
_AT_ONCE = 1 << 20


class Choice(Protocol):
    def count(self, length: int) -> int:
        """Return how many records it chooses of so many."""

    def records(self, source: RandomAccessSource, epoch: int) -> Records: ...

    def settings(self) -> list[object]:
        """Return JSON that starts with the method's name, and changes with the choice."""


@dataclass(frozen=True)
class Span:
    """The records from `start` to `stop`. With a `shuffle`, they are counted in the order of its epoch 0."""

    start: int
    stop: int | None
    shuffle: Shuffle | None = None

    def count(self, length: int) -> int:
        return len(range(length)[self.start : self.stop])

    def records(self, source: RandomAccessSource, epoch: int) -> Records:
        span = range(source.length)[self.start : self.stop]
        if not self.shuffle:
            return span
        _, ordering, picked = view_of(source, Ordering(self.shuffle), 0)
        order = ordering.order(source.length, picked.layout if picked else source.layout, 0, (0, 1), ())
        parts = (order.records(start, min(start + _AT_ONCE, span.stop)) for start in span[::_AT_ONCE])
        return np.concatenate([np.empty(0, np.int64), *parts])

    def settings(self) -> list[object]:
        return ["skip" if self.stop is None else "take", self.start, self.stop, repr(self.shuffle)]


@dataclass(frozen=True, eq=False)
class Listed:
    indices: Indices

    def count(self, length: int) -> int:
        if len(self.indices) and not -length <= self.indices.min() <= self.indices.max() < length:
            worst = self.indices.max() if self.indices.max() >= length else self.indices.min()
            raise UsageError(f"select names the record {worst:,}, and there are {length:,}. They count from 0.")
        return len(self.indices)

    def records(self, source: RandomAccessSource, epoch: int) -> Records:
        return self.indices % max(1, source.length)

    def settings(self) -> list[object]:
        return ["select", _digest(self.indices)]


@dataclass(frozen=True)
class Part:
    """One of the random parts that `split` cuts. It lies between two shares of a shuffled order, and is in order."""

    low: float
    high: float
    seed: int

    def count(self, length: int) -> int:
        return round(self.high * length) - round(self.low * length)

    def records(self, source: RandomAccessSource, epoch: int) -> Records:
        length = source.length
        span, is_ours = range(round(self.low * length), round(self.high * length)), np.zeros(length, bool)
        permutation = Permutation(length, key_of(self.seed, "split"))
        for start in range(0, len(span), _AT_ONCE):
            is_ours[permutation.at(span[start : start + _AT_ONCE])] = True
        return np.flatnonzero(is_ours)

    def settings(self) -> list[object]:
        return ["split", self.low, self.high, self.seed]


@dataclass(frozen=True, eq=False)
class Draws:
    """Records that are drawn with replacement, anew in each epoch. `weights` is an array, or a column's name."""

    weights: NDArray[np.float64] | str
    size: int | None
    seed: int
    _sums: list[NDArray[np.float64]] = field(default_factory=list)

    def count(self, length: int) -> int:
        if not isinstance(self.weights, str) and len(self.weights) != length:
            raise UsageError(f"sample got {len(self.weights):,} weights for {length:,} records. Give one for each.")
        return length if self.size is None else self.size

    def records(self, source: RandomAccessSource, epoch: int) -> Records:
        if not self._sums:
            weights = _column(source, self.weights) if isinstance(self.weights, str) else self.weights
            self._sums.append(np.cumsum(checked_weights(weights)))
        sums, draws = self._sums[0], fractions(key_of(self.seed, "sample", epoch), 0, self.count(source.length))
        return np.searchsorted(sums / sums[-1], draws, side="right")

    def settings(self) -> list[object]:
        return [
            "sample",
            self.weights if isinstance(self.weights, str) else _digest(self.weights),
            self.size,
            self.seed,
        ]


def checked_weights(weights: Any) -> NDArray[np.float64]:
    try:
        values = np.array(weights if hasattr(weights, "__len__") else list(weights), np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise UsageError("sample needs one weight for each record: numbers that are zero or more, and not all zero.")
    return values


class SelectedSource:
    """The records of another source that a `Choice` names. With `in_any_order`, a shuffle follows."""

    def __init__(self, source: RandomAccessSource, choice: Choice, *, in_any_order: bool = False) -> None:
        self.source, self.choice, self.in_any_order = source, choice, in_any_order
        self.base: RandomAccessSource = source.base if isinstance(source, SelectedSource) else source
        self.draws: bool = isinstance(choice, Draws) or (isinstance(source, SelectedSource) and source.draws)
        self.is_shuffled: bool = bool(getattr(choice, "shuffle", None) or getattr(source, "is_shuffled", False))
        self._records = functools.lru_cache(maxsize=2)(self._worked_out)
        self._picked = functools.lru_cache(maxsize=2)(self._in_blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(SelectedSource, in_any_order=self.in_any_order), (self.source, self.choice)

    def __repr__(self) -> str:
        return f"{self.source!r}.{self.choice.settings()[0]}()"

    @property
    def length(self) -> int:
        return self.choice.count(self.source.length)

    @property
    def layout(self) -> BlockLayout | None:
        return picked.layout if (picked := self.picked(0)) else None

    @property
    def files(self) -> Sequence[Path]:
        return self.base.files

    @property
    def row_types(self) -> RowTypes:
        return self.base.row_types

    @property
    def fallible(self) -> bool:
        return self.base.fallible

    def open(self, cpus: int, memory: int) -> Opened:
        opened = self.base.open(cpus, memory)
        notes, records, picked = list(opened.notes), self.records(0), self.picked(0)
        if picked and not picked.is_sorted and len(picked.layout.counts) > 1:
            notes.append(
                f"{self!r} takes records out of order from blocks, so those are decoded many times. It is faster to "
                'sort the indices, or to pass records(..., cache="FOLDER").'
            )
        held = 0 if isinstance(records, range) else records.nbytes * (1 + bool(picked)) * (1 + 2 * self.draws)
        return replace(opened, held=opened.held + held, notes=notes)

    def records(self, epoch: int) -> Records:
        """Return the number that each of its records has in the base."""
        return self._records(epoch if self.draws else 0)

    def picked(self, epoch: int) -> Picked | None:
        """Return its records as blocks, where the base is read by blocks."""
        return self._picked(epoch if self.draws else 0)

    def settings(self) -> list[object]:
        return [*(self.source.settings() if isinstance(self.source, SelectedSource) else ()), self.choice.settings()]

    def reader(self, request: Request) -> SourceReader:
        return self.base.reader(replace(request, scattered=request.scattered or self.draws or self.is_shuffled))

    def rows(self) -> Any:
        return self.base.rows()

    def likeness(self) -> object:
        return self.base.likeness()

    def contents(self, *, files: bool) -> dict[str, str]:
        return self.base.contents(files=files)

    def identity(self) -> object:
        return self.base.identity()

    def _worked_out(self, epoch: int) -> Records:
        self.choice.count(self.source.length)
        own = self.choice.records(self.source, epoch)
        if not isinstance(self.source, SelectedSource):
            return own
        picked = self.source.picked(epoch) if getattr(self.choice, "shuffle", None) else None
        return _among(picked.records if picked else self.source.records(epoch), own)

    def _in_blocks(self, epoch: int) -> Picked | None:
        if not (layout := self.base.layout):
            return None
        records = self.records(epoch)
        run = max(1, int(_GATHERED_BYTES / layout.record_bytes))
        is_sorted = isinstance(records, range) or bool((records[1:] >= records[:-1]).all())
        if not is_sorted and (len(records) <= run or not (self.in_any_order or self.draws)):
            counts = np.diff([*range(0, len(records), run), len(records)])
            sizes, readers = (counts * layout.record_bytes).astype(np.int64), layout.readers
            gathered = 2 * int(sizes.max())
            readers = readers._replace(decoding=readers.decoding + gathered, paused=gathered, whole_below=0)
            return Picked(records, BlockLayout(counts, sizes, gathered, readers), False)
        ends = layout.starts + layout.counts
        if isinstance(records, range):
            counts = np.diff(np.clip(ends - records.start, 0, len(records)), prepend=0)
        else:
            counts = np.diff(np.searchsorted(records := records if is_sorted else np.sort(records), ends), prepend=0)
        sizes = (layout.sizes * (counts / np.maximum(1, layout.counts))).astype(np.int64)
        return Picked(records, replace(layout, counts=counts, sizes=sizes), True)


def base_of(source: Any) -> Any:
    """Return the source that holds a source's records."""
    return source.base if isinstance(source, SelectedSource) else source


def view_of(
    source: RandomAccessSource, ordering: Ordering, epoch: int
) -> tuple[RandomAccessSource, Ordering, Picked | None]:
    """Return the base of a source, the ordering that its chosen records need in an epoch, and their blocks."""
    if not isinstance(source, SelectedSource):
        return source, ordering, None
    picked = source.picked(epoch)
    was_sorted = picked is not None and picked.records is not source.records(epoch)
    if was_sorted:
        ordering = replace(ordering, shuffle=ordering.shuffle or Shuffle(key_of(repr(source.settings())), None))
    elif (
        source.is_shuffled and not epoch and not ordering.fixed_share
    ):  # They come as they did before they were chosen.
        ordering = replace(ordering, shuffle=None)
    return source.base, ordering, picked


def record_numbers(source: RandomAccessSource, ordering: Ordering, epoch: int) -> Callable[[Indices], Indices] | None:
    """Return a function from the numbers in an order to the base's records, or None if they are the same."""
    if not isinstance(source, SelectedSource):
        return None if ordering.rounds == 1 else lambda numbers: numbers % source.length
    records = picked.records if (picked := source.picked(epoch)) else source.records(epoch)
    return lambda numbers: np.asarray(_among(records, numbers % len(records)))


def _among(records: Records, places: Records) -> Records:
    if isinstance(places, range):
        return records[places.start : places.stop]
    return records.start + places if isinstance(records, range) else records[places]


def _column(source: RandomAccessSource, name: str) -> Any:
    """Return one column of a source's records, reading that alone where the source can."""
    base = base_of(source)
    if hasattr(base, "column"):
        values = base.column(name)
    else:
        rows = base.rows()
        values = np.array([field_of(rows[index], name, "sample") for index in range(base.length)])
    return values[source.records(0)] if isinstance(source, SelectedSource) else values


def _digest(array: NDArray[Any]) -> str:
    return hashlib.blake2b(np.ascontiguousarray(array).data, digest_size=16).hexdigest()
