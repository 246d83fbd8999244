"""The plan and the source for anything that has a length and can be indexed."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from headrace.engine.plan import Chunk, Stage, Task, Work


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class RangePlan:
    """Every item is a position, so a task may be any run of them."""

    length: int

    def task(self, position: int, span: int) -> Task:
        indices = range(position, min(position + span, self.length))
        return Task(f"{indices.start}-{indices.stop}", indices, len(indices))


def items_work(sequence: Indexed, stages: Sequence[Stage]) -> Work:
    plan = RangePlan(len(sequence))
    return Work(plan, [_source(sequence), *stages], begin=lambda task: Chunk(task.selection, task.selection))


def _source(sequence: Any) -> Stage:
    array = getattr(sys.modules.get("numpy"), "ndarray", list)
    if type(sequence) in (list, tuple, range, str, bytes, array):
        read = functools.partial(_slice, sequence)
        return Stage("items", read, "chunk", memory=0, executor="inline", builtin=True)
    # A data set often keeps an open file with one position, so threads do not share it. Processes each get a copy.
    if getattr(sequence, "__getitems__", None):
        return Stage("items", functools.partial(_get_items, sequence), "chunk", shareable=False)
    return Stage("items", functools.partial(_get_item, sequence), shareable=False)


def _slice(sequence: Any, indices: Sequence[int]) -> Any:
    return sequence[indices[0] : indices[-1] + 1]


def _get_items(sequence: Any, indices: Sequence[int]) -> Any:
    return sequence.__getitems__(list(indices))


def _get_item(sequence: Any, index: int) -> Any:
    return sequence[index]
