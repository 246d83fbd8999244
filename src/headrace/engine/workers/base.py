"""The one protocol behind inline, thread and process workers, and what goes into a job and comes out of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from headrace.engine.plan import Chunk
from headrace.engine.reads import Reads
from headrace.engine.state.draws import Mode
from headrace.engine.state.snapshot import Digests, Watch
from headrace.engine.trace import Timing


class Precautions(NamedTuple):
    """What a worker does around a user's function in one job. `state/guard.py` decides it."""

    copies_input: bool = False
    unaliases: bool = False
    verifies: bool = False  # It looks at the function's state after the job.
    draws: Mode | None = None
    generation: int = 0  # A worker whose copy of the function is of another needs a new one.
    alone: bool = False  # Each item passes the job's later stages before the next begins, and none runs beside it.
    first_only: bool = False  # The rest of the job is handed back, so that a look can follow its first item.
    pauses: bool = False  # A `flat_map` stops at an item that gives more than `Limits.item_bytes`.
    pauses_early: bool = False  # Or at one that is not done after a moment, since it may never be.
    gives_up: bool = False  # The job is then dropped, since its generator cannot go on elsewhere.


class StateCheck(NamedTuple):
    """How a function's state differed from the one that its worker was given, before and after a job."""

    before: Digests
    after: Digests
    seconds: float

    @classmethod
    def after_job(cls, watch: Watch) -> "StateCheck":
        return cls(watch.drift, watch.look(), watch.seconds)


class Limits(NamedTuple):
    """The terms of one job. Where a stage passes its seconds or its size, the rest of the task is handed back."""

    seconds: float
    size: int
    seed: tuple[int, ...] = ()  # Of the pass that the job belongs to. A worker outlives passes, so it comes each time.
    precautions: Mapping[int, Precautions] = {}
    draw_seeds: Sequence[int] = ()
    item_bytes: float = math.inf  # The most that the pieces of one item may take at once.


@dataclass
class Outcome:
    chunk: Chunk
    timings: list[Timing] = field(default_factory=list)  # One for each stage that had something to do.
    rest: list[tuple[int, Chunk]] = field(default_factory=list)  # What follows `chunk`, and the stage that it awaits.
    queued: float = 0.0
    source_ended: bool = False
    built: dict[int, int] = field(default_factory=dict)  # The bytes that each class stage took, if built just now.
    scratch: int | None = None  # From a process of its own: the most that any job has added to it.
    resident: int = 0  # What that process holds between jobs.
    looks: dict[int, StateCheck] = field(default_factory=dict)  # For each stage that was to be verified.
    drew: set[int] = field(default_factory=set)  # The stages that drew from a global generator.
    paused: int | None = None  # If the last stage stopped in the middle of an item: the bytes that this has given.
    helped: float = 0.0  # The CPU time of native libraries' own threads during an inline job.
    reads: Reads = field(default_factory=dict)  # The files and variables that the user's code read.


class Unplaceable(Exception):
    """A stage cannot run in this kind of worker. Nothing is lost: the job can run elsewhere."""

    def __init__(self, stage: int, why: str) -> None:
        super().__init__(stage, why)
        self.stage, self.why = stage, why


class Interrupted(Exception):
    """The run is closing."""


class Recalled(Exception):
    """A job was stopped to keep the budget. It runs again later."""


class Worker(Protocol):
    def kept_to(self, cores: Callable[..., AbstractContextManager[frozenset[int]]]) -> AbstractContextManager[None]:
        """Pin the calls within the block. `cores` leases them, given the worker's NUMA node and its last cores."""

    def prepare(self, stages: Sequence[int]) -> None:
        """Do whatever is slow and needed only once."""

    def run(self, stages: range, chunk: Chunk, limits: Limits) -> Outcome:
        """Run a job. An item's error comes back in the chunk. A raised one, except `Unplaceable`, ends the run."""

    def interrupt(self) -> None:
        """Make `run` end soon, where that is possible. Another thread calls this."""

    def close(self) -> None: ...


def pass_on(outcome: Outcome, stage: int, given: Chunk, tried: int, *, skip: bool) -> None:
    """Complete an outcome whose chunk a stage has just made from the first values of `given`."""
    if outcome.chunk.failures and not skip:
        outcome.rest.clear()  # The run ends at this item. What follows it, earlier stages' failures included, is moot.
    elif tried < len(given.keys):
        outcome.rest.insert(0, (stage, Chunk(given.keys[tried:], given.values[tried:], given.failures)))
    else:
        outcome.chunk.failures += given.failures


def is_class_stage(function: Callable[..., Any]) -> bool:
    """Return whether it is a class whose instances can be called. Any other, such as `str`, is the function."""
    return (
        isinstance(function, type)
        and function is not type
        and any("__call__" in vars(base) for base in function.__mro__)
    )


def as_path(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
