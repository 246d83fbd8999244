"""Holds one page as plain data, with what both renderers need to show its text safely and to save it.

Times are seconds from the start of the run, and any text may be hostile.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.engine.causes.ranking import RankedVerdict
from headrace.engine.causes.verdict import Verdict
from headrace.errors import OutputError
from headrace.storage.local import replace_file
from headrace.storage.urls import refuse_url
from headrace.units import printable

# A few states have a colour of their own: busy, queued (for a CPU), storage, lock, gil, moving (data between
# processes), startup, starved, blocked, waiting and idle. Any other word is given a spare colour.
State = str
Unit = Literal["cpus", "bytes", "bytes/s", "share", "count"]
_REORDERING = re.compile(r"[\u202a-\u202e\u2066-\u2069]")


class PhaseVerdict(NamedTuple):
    """The verdict on one span of a job."""

    start: float
    stop: float
    verdict: Verdict


class TimeSpan(NamedTuple):
    """A span of time in which a lane was in one state, or in one mixture of states."""

    start: float
    stop: float
    state: State
    detail: str = ""  # Such as the function that was running.
    mix: Mapping[State, float] | None = None  # Where several states shared it: each one's share. `state` is the chief.


class Lane(NamedTuple):
    """One row of the timeline."""

    group: str  # Such as a process. Lanes of one group are drawn together.
    name: str  # Such as a thread or a stage.
    spans: Sequence[TimeSpan]  # In order, and not overlapping.


class Series(NamedTuple):
    """One curve in a plot."""

    plot: str  # Such as "CPU", "Memory" or "I/O". Series of one plot share its axis.
    name: str
    unit: Unit
    points: Sequence[tuple[float, float]]  # Each value holds from its time until the next, or the end of the run.
    limit: float | None = None  # Drawn as a dashed line, such as the CPUs allowed.


class PageTable(NamedTuple):
    """A titled table of text."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Page:
    """Everything that a report's page shows. A part that is empty is left out."""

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


def visible(text: str) -> str:
    """Return the text with every character spelled out that would hide, or reorder, the text around it."""
    return _REORDERING.sub(lambda match: ascii(match[0])[1:-1], printable(text))


def save(path: str | os.PathLike[str], content: bytes) -> None:
    refuse_url(path, "a report")
    target = Path(os.path.expanduser(path))
    try:
        if target.exists() and not target.is_file():  # A device or a pipe must stay what it is.
            target.write_bytes(content)
        else:
            replace_file(Path(os.path.realpath(target)), content, durable=False)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OutputError(
            f"The report cannot be written to {target}: {reason}. Name a file in a folder that you can write to."
        ) from error
