"""The journal's lines about the tasks of an unfinished output, and what they add up to over all attempts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.read_log import merged_reads
from headrace.checkpoint.journal import Journal, attempt_in
from headrace.checkpoint.leases import Owner, living_owners
from headrace.checkpoint.sink import Counts, Fingerprint
from headrace.checkpoint.staging import Staging
from headrace.engine.parts import Missing
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, Misfit, decoded
from headrace.storage.objects.store import concurrently
from headrace.storage.urls import is_object

_LINE = {
    "tasks": {str: {str: COUNT}},
    "numbers": [COUNT],
    "reads?": {str: str},
    "stateful?": str,
    "undone?": {"tasks": [str], "numbers": [COUNT], "attempts": [str]},  # What those attempts recorded is void.
}


class Progress(NamedTuple):
    """What all attempts at a job have done."""

    done: dict[str, Counts]
    numbers: set[int]  # Of those tasks, in the output's order, where its plan has a known length.
    unsynced: bool  # Whether any of it was written with `durable=False`.
    lost: int  # Tasks that were written so, by a machine that has restarted since or is not this one.
    parts: int | None  # Into how many the latest attempt that had a part divided the output.
    reads: dict[str, str]  # What the user's code has read, in all attempts.
    stateful: str  # Words on a stage that has carried state from item to item.
    unwatched: bool  # Whether some tasks are from a Headrace that recorded neither of those.


class Unfinished(NamedTuple):
    """How far an output is, for `headrace status`."""

    done: int
    tasks: int | None
    owners: list[Owner]  # The runs that are at work on it.
    missing: Missing | None


def record_tasks(journal: Journal, tasks: Mapping[str, Counts], numbers: Sequence[int] = (), **facts: object) -> None:
    """Mark tasks as done, once their own bytes are as safe as `durable` has promised.

    `facts` are the `reads` and the `stateful` stage that they rest on. Sharing a line, they are lost only together.
    """
    journal.append([{"tasks": tasks, "numbers": numbers} | {k: v for k, v in facts.items() if v}], sync=True)


def undo_tasks(journal: Journal, tasks: Sequence[str], numbers: Sequence[int]) -> None:
    """Mark tasks as to be done again. The line names the attempts so far, since machines' clocks give no order."""
    attempts = sorted(set(map(_attempt_of, journal.logs())) - {journal.attempt})
    record_tasks(journal, {}, undone={"tasks": tasks, "numbers": numbers, "attempts": attempts})


def read_progress(journal: Journal, fingerprint: Fingerprint) -> Progress:
    """Merge the logs of all attempts. A line that a kill has cut short only means that its tasks run again."""
    paths, logs = journal.logs(), []
    contents = concurrently(_content, paths) if is_object(journal.folder) else map(_content, paths)
    for path, content in zip(paths, contents, strict=True):
        first, *rest = content.split(b"\n")
        if (attempt := attempt_in(path, first)) and attempt.fingerprint == fingerprint:
            logs.append((attempt, list(_whole_lines(rest))))
    every = [line for _, lines in logs for line in lines]
    undone = [line["undone"] for line in every if "undone" in line]
    done: dict[str, Counts] = {}
    numbers, unsynced, unwatched, lost, parts = set[int](), False, False, set[str](), [(0.0, 0)]
    for attempt, lines in logs:
        parts += [(attempt.began, attempt.parts)] if attempt.parts else []
        tasks = {key: counts for line in lines for key, counts in line["tasks"].items()}
        if not attempt.trusted:
            lost.update(tasks)
            continue
        void = [each for each in undone if _attempt_of(attempt.path) in each["attempts"]]
        void_tasks = {key for each in void for key in each["tasks"]}
        done |= {key: counts for key, counts in tasks.items() if key not in void_tasks}
        numbers |= {at for line in lines for at in line["numbers"]} - {at for it in void for at in it["numbers"]}
        unsynced |= bool(tasks) and not attempt.durable
        unwatched |= bool(tasks) and not attempt.watched
    reads = merged_reads(line["reads"] for line in every if "reads" in line)
    stateful = max((line.get("stateful", "") for line in every), default="")
    return Progress(done, numbers, unsynced, len(lost - done.keys()), max(parts)[1] or None, reads, stateful, unwatched)


def unfinished_work(output: Path) -> Unfinished | None:
    """Return how far an output is, or None if no write of it is under way."""
    if output == output.parent:
        return None
    folder = Staging(output).folder
    journal = Journal(folder)
    if not (job := journal.job()):
        return None
    owners = list(living_owners(folder, time.time()).values())
    progress = read_progress(journal, job.fingerprint)
    missing = Missing.among(progress.numbers, job.tasks, progress.parts) if job.tasks else None
    return Unfinished(len(progress.done), job.tasks, owners, missing)


def _attempt_of(log: Path) -> str:
    return log.name.partition(".")[0].split("-")[1]


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        if not revalidation.is_gone(error):
            raise
    return b""


def _whole_lines(lines: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    """Yield a log's lines. One that is damaged may have held reads, so it ends a log that has any."""
    has_reads = any(b'"reads":' in line or b'"stateful":' in line for line in lines)
    for line in lines:
        try:
            yield decoded(line, _LINE)
        except Misfit:
            if has_reads:
                return
