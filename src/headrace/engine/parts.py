"""The arithmetic of parts: `(i, n)` is the i-th of n equal runs of an output's tasks."""

import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

Part = tuple[int, int]
WHOLE = (0, 1)
MOST_PARTS = 1_000_000


def numbers_in(part: Part, tasks: int) -> range:
    return range(part[0] * tasks // part[1], (part[0] + 1) * tasks // part[1])


def overlap(one: Part, other: Part) -> bool:
    (i, n), (j, m) = one, other
    return i * m < (j + 1) * n and j * n < (i + 1) * m


class Missing(NamedTuple):
    """The parts and the tasks that are not done yet, each as runs of numbers from the first to the last."""

    tasks: list[tuple[int, int]]
    parts: list[tuple[int, int]]
    of: int | None  # How many parts the latest run had.

    @classmethod
    def among(cls, done: Collection[int], tasks: int, of: int | None) -> "Missing":
        edges = [-1, *sorted(number for number in done if number < tasks), tasks]
        gaps = [(before + 1, after - 1) for before, after in itertools.pairwise(edges) if after - before > 1]
        parts = [(((first + 1) * of - 1) // tasks, ((last + 1) * of - 1) // tasks) for first, last in gaps if of]
        return cls(gaps, _joined(parts), of)


def _joined(runs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, last in runs:
        if joined and first <= joined[-1][1] + 1:
            first = joined.pop()[0]
        joined.append((first, last))
    return joined
