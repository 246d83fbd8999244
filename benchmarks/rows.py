"""What a group of benchmarks is written with.

    group = Group("Sorting")

    @group.row("A million floats", at_least=2, aim=4, seconds=10, needs=["scipy"])
    def floats(bench):
        times = bench.interleave({"ours": ours, "theirs": theirs, "copy": copy})
        agree(answers["ours"] == answers["theirs"])
        return Comparison(times["ours"], times["theirs"], "SciPy", limit=("a copy", times["copy"]))

A contender is a function that does the job once and returns its seconds. Rows that share data or a measurement get it
from a function of `bench` under `functools.cache`. Peers are imported inside functions, since they may be missing.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from headrace.system.limits import cpu_limit

CPUS = cpu_limit().amount
Contender = Callable[[], float]


class Skip(Exception):
    """The row cannot run on this machine, and why."""


class Mismatch(Exception):
    """The contenders gave different answers."""


def agree(same: object, difference: str = "the answers differ") -> None:
    if not same:
        raise Mismatch(difference)


def seconds_of(function: Callable[..., object], *arguments: object, **options: object) -> float:
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


@dataclasses.dataclass(frozen=True)
class Bench:
    """What every row is given. `folder` is empty when the group starts, and is removed when it ends."""

    folder: Path
    quick: bool = False
    rounds: int | None = None

    def size(self, full, quick):
        return quick if self.quick else full

    def interleave(self, contenders: Mapping[str, Contender], rounds: int = 3) -> dict[str, list[float]]:
        """Each contender's seconds. They take turns, so that a slow minute on the machine falls on all of them."""
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.rounds or self.size(rounds, 1)):
            for name, run in contenders.items():
                seconds[name].append(run())
        return seconds

    def fastest(self, settings: Mapping[str, Contender], rounds: int = 1) -> str:
        """The name of the peer's best settings. Give it a short excerpt of the job. A quick run takes the first."""
        if self.quick or len(settings) == 1:
            return next(iter(settings))
        seconds = dataclasses.replace(self, rounds=None).interleave(settings, rounds)
        return min(seconds, key=lambda name: statistics.median(seconds[name]))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each side's seconds in every round, for the same work. The ratio is theirs over ours, so more is better.

    `limit` names what nothing could beat, with its seconds for that work. With `work`, such as `(4.0, "GB")`, the
    times are shown as rates.
    """

    ours: list[float]
    theirs: list[float]
    peer: str
    limit: tuple[str, list[float]] | None = None
    work: tuple[float, str] | None = None
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Figure:
    """The result of a check that has no peer, and whether it meets the check's target, if there is one."""

    text: str
    met: bool | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """`seconds` is about how long it takes on two cores. `needs` are importable modules, and `programs` are on PATH.

    An `isolated` row has a peer that would contact outside addresses, so it is skipped where nothing can stop that.
    """

    measure: Callable[[Bench], Comparison | Figure]
    name: str
    title: str
    seconds: float
    compares: bool
    at_least: float | None = None
    aim: float | None = None
    target: str = ""
    needs: Sequence[str] = ()
    programs: Sequence[str] = ()
    isolated: bool = False
    slow: bool = False


@dataclasses.dataclass
class Group:
    """Rows that share a fresh process. `isolated` holds for each of them."""

    title: str
    isolated: bool = False
    rows: list[Row] = dataclasses.field(default_factory=list)

    def row(self, title: str, *, seconds: float, name: str = "", compares: bool = True, **details):
        """Adds a function that returns a `Comparison`. `details` are the fields of `Row`."""
        details = {"isolated": self.isolated, **details}

        def add(measure):
            self.rows.append(Row(measure, name or measure.__name__, title, seconds, compares, **details))
            return measure

        return add

    def check(self, title: str, **details):
        """Adds a function that returns a `Figure`. A `slow` one runs only when it is asked for."""
        return self.row(title, compares=False, **details)
