"""The journal of a write: a folder that says which job it is, and what each attempt at the job has done.

job.json             the job's fingerprint and its number of tasks
done-ATTEMPT.jsonl   a header, and then lines about tasks, which `progress.py` reads
items-ATTEMPT.jsonl  the same for `write_each`, whose lines are about items
owner-ATTEMPT.json   a run's lease: see `leases.py`
fitted-NAME.json     what a fitting pass found

Each attempt has a log of its own, so that no two machines append to one file. Lines are keyed by task, never by worker.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.checkpoint.object_staging import ObjectLog
from headrace.checkpoint.sink import Fingerprint
from headrace.engine.parts import MOST_PARTS
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, INTEGER, NUMBER, Format, encoded, whole
from headrace.storage.local import File, modified_at, replace_file, sync_path
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.urls import is_object
from headrace.system.process import boot_id

_PARTS = (whole(1, MOST_PARTS), None)
JOB = Format(
    "headrace-journal",
    1,
    {
        "fingerprint": {str: str},
        "tasks": (COUNT, None),
        "replaces": {str: [INTEGER]},
        "template?": str,
        "parts?": _PARTS,
    },
)
LOG = Format(
    "headrace-journal-log",
    1,
    {"fingerprint": dict, "durable": bool, "boot": object, "began": NUMBER, "parts": _PARTS, "order?": COUNT},
)
FITTED = Format("headrace-fitted", 1, {"value": object})
# Version 0.1 gave `write_each` documents of its own. They are migrated as they are read, and never written.
_RELEASED_JOB = Format("headrace-items", 1, {"template": str, "code": str, "items": COUNT, "parts": _PARTS})
_RELEASED_LOG = Format("headrace-items-log", 1, {"order": COUNT, "code": str, "durable": bool, "boot": object})


class JobSpec(NamedTuple):
    """What a job is. `code` and `former` are not stored."""

    fingerprint: Fingerprint
    tasks: int | None
    replaces: Mapping[str, list[int]] = {}  # What was in the output's place when the job began. See `Staging.present`.
    template: str | None = None  # Of `write_each`'s names, below its root.
    parts: int | None = None  # Into how many the latest `write_each` divided its items.
    code: Sequence[CodeIdentity] = ()  # Of each of the user's functions that has no version. Their reads are recorded.
    former: Fingerprint | None = None  # What an earlier Headrace gave the same job, where that differs.


class Attempt(NamedTuple):
    """What the header of one log says."""

    path: Path
    fingerprint: Fingerprint
    durable: bool
    trusted: bool  # False where its work was never synced, by a machine that has restarted since or is not this one.
    began: float
    parts: int | None
    watched: bool  # False where it is from a Headrace that recorded neither reads nor state.
    order: int  # Logs of items are read from the lowest to the highest.


class LogKind(NamedTuple):
    """How the logs of a journal are named and grown."""

    prefix: str
    reserved_bytes: int  # Blanks keep room ahead, so that what was finished before a disk filled up is still recorded.


TASK_LOGS, ITEM_LOGS = LogKind("done-", 1 << 15), LogKind("items-", 0)


class Journal:
    """One attempt's handle on a journal. It reads every attempt's log, and appends to its own from any thread."""

    def __init__(self, folder: Path, kind: LogKind = TASK_LOGS) -> None:
        self.folder, self.attempt, self._kind = folder, os.urandom(8).hex(), kind
        self._log: _FileLog | ObjectLog | None = None
        self._header, self._durable = b"", False
        self._folders: Sequence[Path] = ()
        self._appending, self._syncing = threading.Lock(), threading.Lock()

    def job(self) -> JobSpec | None:
        """Return the job that the journal is of, or None if it names none."""
        path = self.folder / "job.json"
        if not (content := revalidation.read(path)):
            return None
        if fields := JOB.recall(path, content):
            return JobSpec(*(fields.get(name) for name in JobSpec._fields[:5]))  # type: ignore[arg-type]
        if fields := _RELEASED_JOB.recall(path, content):
            return JobSpec({"code": fields["code"]}, fields["items"], {}, fields["template"], fields["parts"])
        return None

    def store_job(self, job: JobSpec, *, durable: bool) -> None:
        fields: dict[str, object] = {"fingerprint": job.fingerprint, "tasks": job.tasks, "replaces": job.replaces}
        fields |= {"template": job.template, "parts": job.parts} if job.template else {}
        replace_file(self.folder / "job.json", JOB.encode(fields), durable=durable)

    def begin(self, job: JobSpec, *, durable: bool, clear: Callable[[], None] = lambda: None) -> None:
        """Forget everything, and start on this job. Other parts join as soon as it is stored, so that comes last."""
        for name in revalidation.names(self.folder):
            if name.startswith((self._kind.prefix, "fitted-")):
                (self.folder / name).unlink(missing_ok=True)
        clear()
        self.store_job(job, durable=durable)

    def began_at(self) -> float:
        """Return when the job was begun, in seconds."""
        return modified_at(self.folder / "job.json")

    def logs(self) -> list[Path]:
        return [self.folder / name for name in revalidation.names(self.folder) if name.startswith(self._kind.prefix)]

    def open(
        self,
        fingerprint: Fingerprint,
        *,
        durable: bool,
        parts: int | None = None,
        order: int = 0,
        folders: Sequence[Path] = (),
    ) -> None:
        """Prepare this attempt's log. Its first line makes it, and then syncs `folders` if it is `durable`."""
        self._durable, self._folders = durable or is_object(self.folder), folders
        header = {"fingerprint": fingerprint, "durable": self._durable, "boot": boot_id(), "began": time.time()}
        self._header = LOG.encode(header | {"parts": parts, "watched": True, "order": order}) + b"\n"

    @property
    def has_log(self) -> bool:
        """Whether this attempt has recorded anything."""
        return self._log is not None

    def append(self, lines: Iterable[Mapping[str, object]], *, sync: bool = False) -> None:
        if text := b"".join(encoded(line) + b"\n" for line in lines):
            self.append_encoded(text)
            if sync:
                self.sync()

    def append_encoded(self, text: bytes) -> None:
        with self._appending:
            if not self._log:
                stem = self.folder / f"{self._kind.prefix}{self.attempt}"
                self._log = (
                    ObjectLog(stem) if isinstance(stem, ObjectPath) else _FileLog(stem, self._kind.reserved_bytes)
                )
                for folder in self._folders if self._durable else ():
                    sync_path(folder)
            self._log.append(self._header + text)
            self._header = b""

    def sync(self) -> None:
        with self._syncing:
            if self._log and self._durable:
                self._log.sync()

    def close(self) -> None:
        with self._syncing:
            if self._log:
                self._durable = False  # Nothing is left to sync.
                self._log.close()

    def fitted(self, name: str) -> Any:
        """Return the JSON value that a fitting pass gave, or None."""
        content = revalidation.read(path := self.folder / f"fitted-{name}.json")
        return ((content and FITTED.recall(path, content)) or {}).get("value")

    def keep_fitted(self, name: str, value: object) -> None:
        """Store the result of a fitting pass, unless an attempt has done so already."""
        if self.fitted(name) is None:
            replace_file(self.folder / f"fitted-{name}.json", FITTED.encode({"value": value}), durable=True)


def attempt_in(log: Path, first_line: bytes) -> Attempt | None:
    """Return what a log's first line says, or None if that is damaged."""
    if not (header := LOG.recall(log, first_line)):
        if not (released := _RELEASED_LOG.recall(log, first_line)):
            return None
        header = released | {"fingerprint": {"code": released["code"]}, "began": 0.0, "parts": None}
    trusted = header["durable"] or header["boot"] == boot_id()
    facts = header["began"], header["parts"], bool(header.get("watched")), header.get("order", 0)
    return Attempt(log, header["fingerprint"], header["durable"], trusted, *facts)


class _FileLog:
    def __init__(self, stem: Path, reserved_bytes: int) -> None:
        self._file, self._ahead = File(stem.with_suffix(".jsonl"), write=True), reserved_bytes
        self._size = self._reserved = 0

    def append(self, text: bytes) -> None:
        self._file.write_at(text, self._size)
        self._size += len(text)
        if self._ahead and self._size + self._ahead // 2 > self._reserved:
            with contextlib.suppress(OSError):
                self._file.write_at(b" " * self._ahead, self._size)
                self._reserved = self._size + self._ahead

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()
