"""Records which tasks of an unfinished output are safely written. It is keyed by task, never by worker.

job.json            the fingerprint and the number of tasks
done-ATTEMPT.jsonl  one for each attempt, so that no two machines append to one file: a header, then tasks
owner-ATTEMPT.json  see `ownership`
fitted-NAME.json    what a fitting pass found
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.checkpoint.fingerprints.read_log import ReadLog
from headrace.checkpoint.object_staging import ObjectLog
from headrace.checkpoint.sink import Counts, Fingerprint
from headrace.engine.parts import MOST_PARTS
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, INTEGER, NUMBER, Format, Misfit, decoded, encoded, whole
from headrace.storage.local import File, modified_at, replace_file
from headrace.storage.objects.store import concurrently
from headrace.storage.objects.urls import is_object
from headrace.system.process import boot_id

JOB = Format("headrace-journal", 1, {"fingerprint": {str: str}, "tasks": (COUNT, None), "replaces": {str: [INTEGER]}})
LOG = Format(
    "headrace-journal-log",
    1,
    {"fingerprint": dict, "durable": bool, "boot": object, "began": NUMBER, "parts": (whole(1, MOST_PARTS), None)},
)
FITTED = Format("headrace-fitted", 1, {"value": object})
_LINE = {
    "tasks": {str: {str: COUNT}},
    "numbers": [COUNT],
    "reads?": {str: str},
    "stateful?": str,
    "undone?": {"tasks": [str], "numbers": [COUNT], "attempts": [str]},  # What those attempts recorded is void.
}
_RESERVE = 1 << 15


class JobSpec(NamedTuple):
    fingerprint: Fingerprint
    tasks: int | None
    replaces: Mapping[str, list[int]] = {}  # What was in the output's place when the job began. See `Staging.present`.
    # The rest is not stored.
    code: Sequence[CodeIdentity] = ()  # Of each of the user's functions that has no version. Their reads are recorded.
    former: Fingerprint | None = None  # What an earlier Headrace gave the same job, where that differs.


class Progress(NamedTuple):
    done: dict[str, Counts]
    numbers: set[int]  # Of those tasks, in the output's order, where its plan has a known length.
    unsynced: bool  # Whether any of it was written with `durable=False`.
    lost: int  # Tasks that were written so, by a machine that has restarted since or is not this one.
    parts: int | None  # Into how many the latest attempt that had a part divided the output.
    reads: dict[str, str]  # What the user's code has read, in all attempts.
    stateful: str  # Words on a stage that has carried state from item to item.
    unwatched: bool  # Whether some tasks are from a Headrace that recorded neither of those.


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.attempt = folder, os.urandom(8).hex()
        self._log: _FileLog | ObjectLog | None = None

    def job(self) -> JobSpec | None:
        fields = self._recall(JOB, "job.json")
        return JobSpec(fields["fingerprint"], fields["tasks"], fields["replaces"]) if fields else None

    def begin(self, job: JobSpec, *, durable: bool, clear: Callable[[], None] = lambda: None) -> None:
        """Forgets everything, and starts on this job. Other parts join as soon as it is named, so that comes last."""
        for name in revalidation.names(self.folder):
            if name.startswith(("done-", "fitted-")):
                (self.folder / name).unlink(missing_ok=True)
        clear()
        fields = {"fingerprint": job.fingerprint, "tasks": job.tasks, "replaces": job.replaces}
        replace_file(self.folder / "job.json", JOB.encode(fields), durable=durable)

    def progress(self, fingerprint: Fingerprint) -> Progress:
        """Merged over all attempts. A line that a kill has cut short only means that its tasks run again."""
        logs = [
            (name, header, list(lines)) for name, header, lines in self._logs() if header["fingerprint"] == fingerprint
        ]
        every = [line for _, _, lines in logs for line in lines]
        undone = [line["undone"] for line in every if "undone" in line]
        done: dict[str, Counts] = {}
        numbers, unsynced, unwatched, lost, parts = set[int](), False, False, set[str](), [(0.0, 0)]
        for attempt, header, lines in logs:
            parts += [(header["began"], header["parts"])] if header["parts"] else []
            tasks = {key: counts for line in lines for key, counts in line["tasks"].items()}
            if not header["durable"] and header["boot"] != boot_id():
                lost.update(tasks)
                continue
            void = [each for each in undone if attempt in each["attempts"]]
            void_tasks = {key for each in void for key in each["tasks"]}
            done |= {key: counts for key, counts in tasks.items() if key not in void_tasks}
            numbers |= {at for line in lines for at in line["numbers"]} - {at for it in void for at in it["numbers"]}
            unsynced |= bool(tasks) and not header["durable"]
            unwatched |= bool(tasks) and not header.get("watched")
        reads = merged_reads(line["reads"] for line in every if "reads" in line)
        stateful = max((line.get("stateful", "") for line in every), default="")
        latest = max(parts)[1] or None
        return Progress(done, numbers, unsynced, len(lost - done.keys()), latest, reads, stateful, unwatched)

    def open(self, fingerprint: Fingerprint, *, durable: bool, parts: int | None = None) -> None:
        """Starts this attempt's log."""
        stem = self.folder / f"done-{self.attempt}"
        durable |= is_object(stem)
        header = {"fingerprint": fingerprint, "durable": durable, "boot": boot_id(), "began": time.time()}
        line = LOG.encode(header | {"parts": parts, "watched": True})
        self._log = ObjectLog(stem) if is_object(stem) else _FileLog(stem.with_suffix(".jsonl"), durable=durable)
        self._log.append(line)

    def record(self, tasks: Mapping[str, Counts], numbers: Sequence[int] = (), **facts: Any) -> None:
        """Mark tasks as done, once their own bytes are as safe as `durable` has promised.

        `facts` are the `reads` and the `stateful` stage that they rest on. Sharing a line, they are lost only together.
        """
        assert self._log
        self._log.append(encoded({"tasks": tasks, "numbers": numbers} | {k: v for k, v in facts.items() if v}))

    def undo(self, tasks: Sequence[str], numbers: Sequence[int]) -> None:
        """Mark tasks as to be done again. It names the attempts so far, since machines' clocks give no order."""
        attempts = {_attempt_of(name) for name in revalidation.names(self.folder) if name.startswith("done-")}
        self.record({}, undone={"tasks": tasks, "numbers": numbers, "attempts": sorted(attempts - {self.attempt})})

    def began_at(self) -> float:
        """Return when the job was begun, in seconds."""
        return modified_at(self.folder / "job.json")

    def fitted(self, name: str) -> Any:
        """The JSON value that a fitting pass gave, or None."""
        return (self._recall(FITTED, f"fitted-{name}.json") or {}).get("value")

    def keep_fitted(self, name: str, value: Any) -> None:
        if self.fitted(name) is None:
            replace_file(self.folder / f"fitted-{name}.json", FITTED.encode({"value": value}), durable=True)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _recall(self, kind: Format, name: str) -> dict[str, Any] | None:
        return kind.recall(self.folder / name, content) if (content := revalidation.read(self.folder / name)) else None

    def _logs(self) -> Iterator[tuple[str, dict[str, Any], Iterator[dict[str, Any]]]]:
        paths = [self.folder / name for name in revalidation.names(self.folder) if name.startswith("done-")]
        contents = concurrently(_content, paths) if is_object(self.folder) else map(_content, paths)
        for path, content in zip(paths, contents, strict=True):
            first, *rest = content.split(b"\n")
            if header := LOG.recall(path, first):
                yield _attempt_of(path.name), header, _whole_lines(rest)


class _FileLog:
    def __init__(self, path: Path, *, durable: bool) -> None:
        self._file, self._durable = File(path, write=True), durable
        self._size = self._reserved = 0

    def append(self, line: bytes) -> None:
        self._file.write_at(line + b"\n", self._size)
        self._size += len(line) + 1
        if self._size + _RESERVE // 2 > self._reserved:
            # Blanks keep room ahead, so that what was finished before a disk filled up can still be recorded.
            with contextlib.suppress(OSError):
                self._file.write_at(b" " * _RESERVE, self._size)
                self._reserved = self._size + _RESERVE
        if self._durable:
            self._file.sync()

    def close(self) -> None:
        self._file.close()


def merged_reads(parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the reads of several runs as one. What they saw differently will match nothing."""
    log = ReadLog()
    for entries in parts:
        log.load(entries)
    return log.entries


def _attempt_of(log: str) -> str:
    return log.partition(".")[0].split("-")[1]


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
