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
    """A plan in which every item is a position, so that a task may be any run of them."""

    length: int

    def task(self, position: int, span: int) -> Task:
        indices = range(position, min(position + span, self.length))
        return Task(f"{indices.start}-{indices.stop}", indices, len(indices))


def items_work(sequence: Indexed, stages: Sequence[Stage]) -> Work:
    plan = RangePlan(len(sequence))
    return Work(plan, [source_stage(sequence), *stages], begin=lambda task: Chunk(task.selection, task.selection))


def is_plain(sequence: Any) -> bool:
    """Return whether indexing the sequence is cheap, and runs none of the user's code."""
    array = getattr(sys.modules.get("numpy"), "ndarray", list)
    return (
        type(sequence) in (list, tuple, range, str, bytes, array) or getattr(sequence, "cheap_to_index", False) is True
    )


def source_stage(sequence: Any) -> Stage:
    """Return the stage that turns indices into items."""
    if is_plain(sequence):
        read = functools.partial(pick, sequence)
        lends = not isinstance(sequence, range)
        return Stage("items", read, "chunk", memory=0, executor="inline", builtin=True, lends_values=lends)
    # A data set often keeps an open file with one position, so threads do not share it. Processes each get a copy.
    if getattr(sequence, "__getitems__", None):
        return Stage("items", functools.partial(get_items, sequence), "chunk", shareable=False)
    return Stage("items", functools.partial(get_item, sequence), shareable=False)


def pick(sequence: Any, indices: Sequence[int]) -> Any:
    """Return the items at these indices. A range is taken as a slice, so the sequence must be a plain one."""
    if isinstance(indices, range) and indices.step > 0:
        return sequence[indices.start : indices.stop : indices.step]
    return [sequence[index] for index in indices]


def get_items(sequence: Any, indices: Sequence[int]) -> Any:
    return sequence.__getitems__(list(indices))


def get_item(sequence: Any, index: int) -> Any:
    return sequence[index]
