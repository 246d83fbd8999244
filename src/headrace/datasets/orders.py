"""An order says which record comes at each position. It is made of segments, which can be cut and joined."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from headrace.datasets.permutation import Indices, Permutation


class Base(Protocol):
    def at(self, positions: range) -> Indices: ...


class Natural:
    def at(self, positions: range) -> Indices:
        return np.arange(positions.start, positions.stop, positions.step)


@dataclass(frozen=True)
class Among:
    """Evenly spaced records, shuffled among themselves."""

    records: range
    permutation: Permutation

    def at(self, positions: range) -> Indices:
        return self.records.start + self.records.step * self.permutation.at(positions)


class Rounds:
    """One order of `length` records after another. Record i of round r has the number `r * length + i`."""

    def __init__(self, length: int, base_of: Callable[[int], Base]) -> None:
        self._length, self._base_of = length, functools.lru_cache(maxsize=4)(base_of)

    def at(self, positions: range) -> Indices:
        found, length = [np.empty(0, np.int64)], self._length
        while positions:
            start = positions.start - positions.start % length
            within = range(positions.start - start, min(length, positions.stop - start), positions.step)
            found.append(start + self._base_of(start // length).at(within))
            positions = positions[len(within) :]
        return np.concatenate(found)


@dataclass(frozen=True)
class Mapped:
    """Another order, with each of its numbers replaced by that of the record which it stands for."""

    order: "Order"
    records_of: Callable[[Indices], Indices]

    def at(self, positions: range) -> Indices:
        return self.records_of(self.order.records(positions.start, positions.stop)[:: positions.step])


class OrderSegment(NamedTuple):
    base: Base
    positions: range


class Order:
    def __init__(self, stretches: Iterable[OrderSegment]) -> None:
        self.stretches = [stretch for stretch in stretches if stretch.positions]
        self._starts = [0, *itertools.accumulate(len(stretch.positions) for stretch in self.stretches)]
        self.length = self._starts[-1]

    def parts(self, start: int, stop: int) -> Iterator[tuple[int, OrderSegment]]:
        """Yield what lies between two positions, each part with the number of the segment that it is from."""
        for number in range(bisect.bisect_right(self._starts, start) - 1, len(self.stretches)):
            if (first := self._starts[number]) >= stop:
                return
            base, positions = self.stretches[number]
            yield number, OrderSegment(base, positions[max(start - first, 0) : stop - first])

    def cut(self, start: int, stop: int | None = None) -> "Order":
        return Order(part for _, part in self.parts(start, self.length if stop is None else stop))

    def among(self, runs: Iterable[range]) -> "Order":
        """Return the order of some runs of positions. Those that touch are cut as one, to keep windows whole."""
        merged: list[range] = []
        for run in runs:
            merged.append(range(merged.pop().start, run.stop) if merged and merged[-1].stop == run.start else run)
        return Order(part for run in merged for _, part in self.parts(run.start, run.stop))

    def records(self, start: int, stop: int) -> Indices:
        found = [base.at(positions) for _, (base, positions) in self.parts(start, stop)]
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, np.int64), *found])

    def plain(self) -> range | None:
        """Return all the records as a range, or None if they need looking up."""
        if len(self.stretches) == 1 and isinstance(self.stretches[0].base, Natural):
            return self.stretches[0].positions
        return None


def share_of(length: int, rank: int, world: int) -> tuple[int, int]:
    """Return where a rank's contiguous share starts and stops. The first ranks may have one more than the rest."""
    each, extra = divmod(length, world)
    return rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra)
