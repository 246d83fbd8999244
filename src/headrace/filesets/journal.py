"""The journal of `write_each`: which items are finished, from which input and code, and which outputs are ours.

    ROOT/.headrace/TEMPLATE/job.json             the template, and the latest run's code and number of items
                            items-ATTEMPT.jsonl  a header, then lines about items; only its attempt appends to it
                            owner-ATTEMPT.json   see `engine.outputs.ownership`
                            staging-ATTEMPT/     outputs that are being saved

An item's key is its output's name. A line says that the item has `begun` to put some names in place, is `done`, or has
`failed`. "Begun" is safe on disk before any name is touched. So an output is always known to be ours, and never
counts as finished while it may be another version's. Other lines hold what the user's code has read: see `reading`.
"""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import digest
from headrace.engine.parts import MOST_PARTS
from headrace.filesets.journal_reader import FOLDER, ItemHistory, Log, lines_of
from headrace.filesets.stamps import Stamp
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, Format, encoded, whole
from headrace.storage.local import File, replace_file, sync_path
from headrace.system.process import boot_id

JOB = Format("headrace-items", 1, {"template": str, "code": str, "items": COUNT, "parts": (whole(1, MOST_PARTS), None)})
LOG = Format("headrace-items-log", 1, {"order": COUNT, "code": str, "durable": bool, "boot": object})


class ItemsJobSpec(NamedTuple):
    template: str  # Below the root.
    code: str
    items: int
    parts: int | None = None  # Into how many the latest run divided them.


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.attempt = folder, os.urandom(8).hex()
        self.root = folder.parents[1]
        self.staging = folder / f"staging-{self.attempt}"
        self.order = self._size = 0  # Its log is read after those of lower order.
        self._log: File | None = None
        self._header: dict[str, Any] = {}
        self._lock, self._syncing = threading.Lock(), threading.Lock()

    @classmethod
    def of(cls, root: str, template: str) -> "Ledger":
        return cls(Path(root, FOLDER, digest(template)[:12]))

    def job(self) -> ItemsJobSpec | None:
        path = self.folder / "job.json"
        fields = JOB.recall(path, content) if (content := revalidation.read(path)) else None
        return ItemsJobSpec(*(fields[name] for name in ItemsJobSpec._fields)) if fields else None

    def history(self) -> ItemHistory:
        """Return what all attempts so far have recorded. This attempt's log will be read after theirs."""
        logs = []
        for path in (self.folder / name for name in revalidation.names(self.folder) if name.startswith("items-")):
            if header := LOG.recall(path, next(lines_of(path), b"")):
                trusted = header["durable"] or header["boot"] == boot_id()
                logs.append(Log(path, header["order"], header["code"], trusted, bool(header.get("watched"))))
                self.order = max(self.order, header["order"] + 1)
        return ItemHistory(sorted(logs, key=lambda log: (log.order, log.path)))

    def begin(self, job: ItemsJobSpec, *, durable: bool) -> None:
        if self.job() != job:
            replace_file(self.folder / "job.json", JOB.encode(job._asdict()), durable=durable)
        self.join(job.code, self.order, durable=durable)

    def join(self, code: str, order: int, *, durable: bool) -> None:
        self._header = {"order": order, "code": code, "durable": durable, "boot": boot_id(), "watched": True}

    def append(self, lines: Iterable[Mapping[str, Any]], *, sync: bool = False) -> None:
        """Add lines, from any thread. The log is made by its first, so a run with nothing to do leaves none."""
        if text := b"".join(encoded(line) + b"\n" for line in lines):
            self.append_encoded(text)
            if sync:
                self.sync()

    def append_encoded(self, text: bytes) -> None:
        with self._lock:
            if not self._log:
                self._log = File(self.folder / f"items-{self.attempt}.jsonl", write=True)
                for folder in (self.folder, *self.folder.parents[:3]) if self._header["durable"] else ():
                    sync_path(folder)
            text = text if self._size else LOG.encode(self._header) + b"\n" + text
            self._log.write_at(text, self._size)
            self._size += len(text)

    def sync(self) -> None:
        with self._syncing:
            if self._log and self._header["durable"]:
                self._log.sync()

    def close(self) -> None:
        if self._log:
            try:
                self.append([{"closed": True}], sync=True)
            finally:
                with self._syncing:
                    log, self._log = self._log, None
                    log.close()


def done_line(
    key: str,
    outputs: Mapping[str, int],
    stamp: Stamp | None,
    number: int,
    folder: str | None,
    reads: Mapping[str, str],
    rests_on: int,
) -> dict[str, Any]:
    """Return the line that marks an item as finished. `Record` says what its fields are."""
    optional = {"folder": folder, "reads": reads, "rests_on": rests_on}
    line = {"key": key, "done": outputs, "stamp": stamp, "number": number}
    return line | {name: value for name, value in optional.items() if value}


def ledgers_in(root: Path) -> list[Ledger]:
    return [Ledger(path.parent) for path in sorted(root.glob(f"{FOLDER}/*/job.json"))]
