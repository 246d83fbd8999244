"""What there is to do: a plan of tasks, the source that reads them and the stages that they pass through."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

Executor = Literal["auto", "inline", "thread", "process"]


class Task(NamedTuple):
    key: str  # Names the task in journals and sinks. It never depends on workers or machines.
    selection: Any  # What the source reads for it.
    span: int = 1  # How many of the plan's positions it covers.


class Plan(Protocol):
    """A pure function from position to task. Whatever affects results is fixed here."""

    @property
    def length(self) -> int | None:
        """The number of positions. Where it is unknown, the plan ends when the source raises `EndOfSource`."""

    def task(self, position: int, span: int) -> Task:
        """Return the task at `position`. `span` is the size that would run best, which a fixed grid ignores."""


class EndOfSource(Exception):
    """A source of unknown length raises this for the first selection past its end, and for all later ones."""


class Group(tuple[Any, ...]):
    """The key of a batch. It equals the path of its first member."""

    members: Sequence[Any] = ()  # The key of each, for stages that are `grouped`.

    def __str__(self) -> str:
        return f"{self[0] if len(self) == 1 else tuple(self)} and the rest of its batch"


class Pieces(tuple[Any, ...]):
    """An item's name, followed by a value's place in each `flat_map`."""

    def __str__(self) -> str:
        return f"{self[0]}, piece {'-'.join(map(str, self[1:]))}"


@dataclass
class Chunk:
    """What one task carries from stage to stage: values, each with the key that names it in messages."""

    keys: Sequence[Any]
    values: Sequence[Any]
    failures: list["Failure"] = field(default_factory=list)  # When the run is to stop, after all the values.

    def split(self, pieces: int) -> list["Chunk"]:
        size, pieces = len(self.keys), min(pieces, len(self.keys))
        if pieces <= 1:
            return [self]
        bounds = itertools.pairwise(size * index // pieces for index in range(pieces + 1))
        return [Chunk(self.keys[a:b], self.values[a:b], self.failures if b == size else []) for a, b in bounds]


@dataclass(frozen=True)
class Failure:
    item: Any
    stage: str
    error: BaseException
    key: Any = field(default=None, compare=False, repr=False)  # The value's, once `item` has become its name.


@dataclass(frozen=True)
class Stage:
    """A function and what it needs. The first stage of a run is the source: its values are selections."""

    name: str
    function: Callable[..., Any]  # Takes one value. A class is built once for each worker, and then called.
    # What the function returns: one value, whether to keep the value, or several values. With "chunk" it gets all
    # of a task's values at once, and returns as many. With "keyed" it returns a new key and a value.
    kind: Literal["map", "filter", "flat_map", "chunk", "keyed"] = "map"
    cpus: int = 1  # Zero for a stage that only waits for storage.
    gpus: float = 0
    memory: int | None = None  # The peak for one value, beyond `Work.task_memory`. None is measured.
    executor: Executor = "auto"
    timeout: float | None = None
    shareable: bool = True  # Whether several threads may call the one function at once.
    weighed: bool = True  # False where its output lies within `Work.task_memory`.
    builtin: bool = False  # Ours: it starts no native threads, and its HeadraceErrors end the run as they are.
    calls_user: bool = False  # It is ours, and calls the user's code or opens their files, so reads are recorded.
    version: str | None = None  # Stands for the function's code in fingerprints.
    rng: int | None = None  # The function also gets a generator, keyed by `Work.seed`, the value's key and this.
    grouped: bool = False  # Each value is a list under a `Group` key, and the function is mapped over its members.
    pinned: bool = False  # The user declared `cpus`: it gets that many cores, for which it needs a process.
    # Its items are coarse and may crash. "auto" is then a process from the start, in which each item goes through
    # all neighbouring stages before the next begins.
    isolated: bool = False
    eager: bool = False  # "auto" starts in threads, since it is expected to release the GIL.
    is_vectorized: bool = False  # A "map" whose function gets a list of values, and returns as many.
    takes_groups: bool = False  # Where it is `grouped`, `function.of_group(values, generators)` does all the members.
    array_column: Any = None  # A column that it would rather have from the source as arrays than as nested lists.
    column_types: Mapping[Any, Any] | None = field(default=None, compare=False)  # Of those whose shape it fixes.
    least_task_seconds: float = 0  # For a function whose every call costs much, as waking its own threads does.
    takes_key: bool = False  # The function gets the value's key, and then the value.
    lends_values: bool = False  # It gives objects that the user keeps, so the first function after it gets copies.
    recorded: bool = False  # The files and variables that it reads are part of a job's identity.

    @property
    def is_measured(self) -> bool:
        """Whether its memory is watched. That of our own stages is known, unless it depends on what a file holds."""
        return not self.builtin or self.memory is None


@dataclass(frozen=True)
class Work:
    plan: Plan
    stages: Sequence[Stage]
    # A task's selection as its first chunk. By default that is one value, under the task's key.
    begin: Callable[[Task], Chunk] = lambda task: Chunk([task.key], [task.selection])
    task_memory: int = 0  # What each task holds from its first stage to its last.
    fixed_grid: bool = False  # Tasks have one size, their data is all in `task_memory`, and it must fit the budget.
    fixed_memory: int = 0  # What the run holds besides its tasks.
    seed: tuple[int, ...] = ()
    draw_seeds: Sequence[int] = ()  # For the global generators. By default they come from those generators' states.
    repeats: bool = False  # The run may make further passes, and the user's code runs between them.
    # For a plan that grows while it runs: about how many positions are yet to be added. See `Run.wake`.
    coming: Callable[[], int] = lambda: 0
    name: Callable[[Any], Any] = lambda key: key  # What failures and messages call the value with that key.


def named_by(sequence: Any) -> Callable[[Any], Any]:
    """Return a `Work.name` for keys that are indices into a sequence, which may have a method `name_of`."""
    name_of = getattr(sequence, "name_of", None)

    def name(key: Any) -> Any:
        if name_of is None or isinstance(key, Group):
            return key
        return Pieces((name_of(key[0]), *key[1:])) if isinstance(key, tuple) else name_of(key)

    return name
