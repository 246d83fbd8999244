"""Plain data for one report. Times are seconds from the start of the run, and any text may be hostile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.engine.causes.ranking import RankedVerdict
from headrace.engine.causes.verdict import Verdict

# A few states have a colour of their own: busy, queued (for a CPU), storage, lock, gil, moving (data between
# processes), startup, starved, blocked, waiting and idle. Any other word is given a spare colour.
State = str
Unit = Literal["cpus", "bytes", "bytes/s", "share", "count"]


class PhaseVerdict(NamedTuple):
    """The verdict on one span of a job."""

    start: float
    stop: float
    verdict: Verdict


class TimeSpan(NamedTuple):
    start: float
    stop: float
    state: State
    detail: str = ""  # Such as the function that was running.
    mix: Mapping[State, float] | None = None  # Where several states shared it: each one's share. `state` is the chief.


class Lane(NamedTuple):
    group: str  # Such as a process. Lanes of one group are drawn together.
    name: str  # Such as a thread or a stage.
    spans: Sequence[TimeSpan]  # In order, and not overlapping.


class Series(NamedTuple):
    plot: str  # Such as "CPU", "Memory" or "I/O". Series of one plot share its axis.
    name: str
    unit: Unit
    points: Sequence[tuple[float, float]]  # Each value holds from its time until the next, or the end of the run.
    limit: float | None = None  # Drawn as a dashed line, such as the CPUs allowed.


class PageTable(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Page:
    """Whatever is left empty is left out."""

    title: str
    seconds: float
    verdict: Verdict
    facts: Mapping[str, str] = field(default_factory=dict)  # A few short figures for the head of the page.
    findings: Sequence[RankedVerdict] = ()  # The most important first.
    phases: Sequence[PhaseVerdict] = ()
    lanes: Sequence[Lane] = ()
    series: Sequence[Series] = ()
    stacks: Mapping[tuple[str, ...], float] = field(default_factory=dict)  # Frames, outermost first: seconds there.
    tables: Sequence[PageTable] = ()
    notes: Sequence[str] = ()  # Line breaks are kept, so a stack can be one.
