"""The journal's lines about the items of a `write_each`, and what they add up to over all attempts.

The journal is in `ROOT/.headrace/TEMPLATE/`. An item's key is its output's name. A line says that the item has `begun`
to put some names in place, is `done`, or has `failed`. "Begun" is safe on disk before any name is touched. So an output
is always known to be ours, and never counts as finished while it may be another version's. Other lines hold what the
user's code has read: see `dependencies.py`. There may be millions of lines, so only an index of them is held.
"""

import array
import bisect
import contextlib
import dataclasses
import json
import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.checkpoint.fingerprints.digests import digest
from headrace.checkpoint.journal import ITEM_LOGS, Journal, attempt_in
from headrace.filesets.name_set import NameSet, name_hash
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, PATH, decoded, is_intact
from headrace.storage.local import File

FOLDER = ".headrace"
_FAILURE = {"item": object, "piece": [object], "stage": str, "error": str, "traceback": str}
_LINE = {
    "key?": str,
    "begun?": [PATH],
    "failed?": _FAILURE,
    "done?": {PATH: COUNT},
    "stamp?": list,
    "number?": COUNT,
    "folder?": PATH,
    "rests_on?": COUNT,
    "reads?": {str: str},
    "serial?": COUNT,
    "pattern?": str,
    "confirmed?": str,
    "stateful?": str,
}
_KEY = re.compile(rb'\{"key":("(?:[^"\\]|\\.)*")(,"done":)?')
# Nearly every line that a rerun reads is of this form, which fits `_LINE` and is far quicker to check.
_TEXT, _WHOLE = rb'"[^"\\]{1,4000}"', rb"\d{1,18}"
_PLAINLY_DONE = re.compile(
    rb'\{"key":%(t)b,"done":\{(%(t)b:%(n)b,?)*\},"stamp":\[%(t)b(,\[%(t)b,%(n)b\d?,%(t)b\])*\],"number":%(n)b'
    rb'(,"folder":%(t)b)?(,"rests_on":%(n)b)?,"crc":"\w{8}"\}\n' % {b"t": _TEXT, b"n": _WHOLE}
)
_OPEN_LOGS, _OPEN_ITEMS = 8, 4096


@dataclasses.dataclass(eq=False)
class ItemLog:
    """One attempt's log, with what it says of no item in particular."""

    path: Path
    order: int
    code: str
    trusted: bool  # False where its items were never synced, by a machine that has restarted or is not this one.
    watched: bool  # False where it is from a Headrace that recorded no reads.
    stateful: str = ""  # Words on a stage that carried state from item to item.
    confirmed: set[str] = dataclasses.field(default_factory=set)  # See `ItemReads`.

    def shared_reads(self) -> Iterator[dict[str, Any]]:
        """Yield the lines with reads that no one item owns."""
        for line in lines_of(self.path):
            if line.startswith(b'{"serial":') and (entry := _entry(line)) and "reads" in entry:
                yield entry


class ItemRecord(NamedTuple):
    """What the journal says of one item."""

    code: str | None = None  # None unless it is finished.
    stamp: Any = None  # Of the input from which it was last finished.
    outputs: Mapping[str, int] = {}  # Each name that is ours, with its size if it was finished.
    failures: tuple[dict[str, Any], ...] = ()
    logs: tuple[ItemLog, ...] = ()  # Those that all this was read from. The first is where it was last finished.
    number: int | None = None  # Its place among the items, when it was finished.
    folder: str | None = None  # That its input lay in, from the root.
    reads: Mapping[str, str] = {}  # The files that were read for it alone.
    rests_on: int = 0  # How many lines of shared reads its log had when it was finished.
    lost: bool = False  # Whether it was finished in a log that is not trusted.


_NOTHING = ItemRecord()


class ItemHistory:
    """The records of all items, merged over `logs`, which are in the order of their attempts."""

    def __init__(self, logs: Sequence[ItemLog] = ()) -> None:
        self.logs = logs
        self._files: dict[int, File] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._files)
        places = array.array("q")  # For each line that counts: its key's hash, its log, its offset and its length.
        for number, log in enumerate(logs):
            _index(log, number, places)
        self._places, self._keys = places, np.frombuffer(places, np.int64)[::4]
        order = np.argsort(self._keys, kind="stable")
        self._order, self._hashes = order.data, self._keys[order].data  # Views, which index faster than arrays.

    @classmethod
    def read(cls, folder: Path) -> "ItemHistory":
        """Return what all attempts so far have recorded in the journal in a folder."""
        attempts = (attempt_in(path, next(lines_of(path), b"")) for path in Journal(folder, ITEM_LOGS).logs())
        ordered = sorted(filter(None, attempts), key=lambda it: (it.order, it.path))
        return cls(
            [ItemLog(it.path, it.order, it.fingerprint.get("code", ""), it.trusted, it.watched) for it in ordered]
        )

    @property
    def next_order(self) -> int:
        """The order of a log that is to be read after all of these."""
        return self.logs[-1].order + 1 if self.logs else 0

    def __bool__(self) -> bool:
        return bool(len(self._hashes))

    def close(self) -> None:
        """Close the logs that are open. A later look opens them again."""
        with self._lock:
            _close_all(self._files)

    def get(self, key: str) -> ItemRecord | None:
        return self._records(name_hash(key)).get(key) if self else None

    def items(self, *, without: NameSet | None = None) -> Iterator[tuple[str, ItemRecord]]:
        """Yield each key with its record, but for the keys in `without`."""
        hashes, firsts = np.unique(self._keys, return_index=True)
        hashes = hashes[np.argsort(firsts)]  # In the order of the logs, which is the quickest to read.
        for each in hashes if without is None else hashes[~np.isin(hashes, without.hashes)]:
            yield from self._records(int(each)).items()

    def values(self) -> Iterator[ItemRecord]:
        return (record for _, record in self.items())

    def _records(self, wanted: int) -> dict[str, ItemRecord]:
        first = bisect.bisect_left(self._hashes, wanted)
        rows = self._order[first : bisect.bisect_right(self._hashes, wanted, first)]
        records: dict[str, ItemRecord] = {}
        settled: dict[
            str, ItemLog
        ] = {}  # Other logs of the same order did the item at the same time, and do not count.
        for row in rows:
            _, number, offset, length = self._places[4 * row : 4 * row + 4]
            log, line = self.logs[number], _entry(self._read(number, offset, length))
            if not line or (key := line.get("key")) is None:
                continue
            if (other := settled.get(key, log)) is not log and other.order == log.order:
                continue
            records[key] = _after(records.get(key, _NOTHING), line, log)
            if records[key].code:
                settled[key] = log
        return records

    def _read(self, number: int, offset: int, length: int) -> bytes:
        with self._lock:
            try:
                if number not in self._files:
                    if len(self._files) == _OPEN_LOGS:
                        self._files.pop(next(iter(self._files))).close()
                    self._files[number] = File(self.logs[number].path)
                self._files[number].read_into(line := bytearray(length), offset)
            except OSError as error:
                if not revalidation.is_gone(error):
                    raise
                return b""
        return bytes(line)


def journal_of(root: str, template: str) -> Journal:
    return Journal(Path(root, FOLDER, digest(template)[:12]), ITEM_LOGS)


def journals_in(root: Path) -> list[Journal]:
    return [Journal(path.parent, ITEM_LOGS) for path in sorted(root.glob(f"{FOLDER}/*/job.json"))]


def open_log(journal: Journal, code: str, order: int, *, durable: bool) -> None:
    """Prepare an attempt's log. A run with nothing to do leaves none."""
    journal.open({"code": code}, durable=durable, order=order, folders=[journal.folder, *journal.folder.parents[:3]])


def close_log(journal: Journal) -> None:
    """Mark an attempt's log as complete, so that it is trusted after a restart even if it was never synced."""
    try:
        journal.append([{"closed": True}] * journal.has_log, sync=True)
    finally:
        journal.close()


def done_line(
    key: str,
    outputs: Mapping[str, int],
    stamp: list[Any] | None,
    number: int,
    folder: str | None,
    reads: Mapping[str, str],
    rests_on: int,
) -> dict[str, Any]:
    """Return the line that marks an item as finished. `ItemRecord` says what its fields are."""
    optional = {"folder": folder, "reads": reads, "rests_on": rests_on}
    line = {"key": key, "done": outputs, "stamp": stamp, "number": number}
    return line | {name: value for name, value in optional.items() if value}


def _index(log: ItemLog, number: int, places: "array.array[int]") -> None:
    """Add the places of a log's lines about items, without most of those that a later line has made moot."""
    unfinished: dict[int, list[int]] = {}
    offset = 0
    for line in lines_of(log.path):
        offset += len(line)
        if not (match := _KEY.match(line)):
            if not line.startswith(b'{"serial":') and (entry := _entry(line)):
                log.trusted |= bool(entry.get("closed"))
                log.stateful = entry.get("stateful", log.stateful)
                log.confirmed.update([entry["confirmed"]] if "confirmed" in entry else ())
            continue
        try:
            key = name_hash(json.loads(match[1]) if b"\\" in match[1] else match[1][1:-1].decode())
        except ValueError:
            continue
        place = key, number, offset - len(line), len(line)
        if match[2] and is_intact(line):
            unfinished.pop(key, None)
            places.extend(place)
            continue
        unfinished.setdefault(key, []).extend(place)
        if len(unfinished) > _OPEN_ITEMS:
            places.extend(number for each in unfinished.values() for number in each)
            unfinished.clear()
    places.extend(number for each in unfinished.values() for number in each)


def _after(old: ItemRecord, line: Mapping[str, Any], log: ItemLog) -> ItemRecord:
    if "done" in line and "stamp" in line:
        return ItemRecord(
            log.code if log.trusted else None,
            line["stamp"],
            _inside(line["done"]),
            logs=(log,),
            number=line.get("number"),
            folder=line.get("folder"),
            reads=line.get("reads", {}),
            rests_on=line.get("rests_on", 0),
            lost=not log.trusted,
        )
    failures, logs = (old.failures, old.logs) if log in old.logs else ((), (*old.logs, log))
    failures += (line["failed"],) if "failed" in line else ()
    outputs = {**old.outputs, **_inside(dict.fromkeys(line.get("begun", ()), 0))}
    return ItemRecord(None, old.stamp, outputs, failures, logs, folder=old.folder)


def _inside(outputs: dict[str, int]) -> dict[str, int]:
    """Return the outputs that lie below the root. Stale ones are deleted, so a damaged line must name no others."""
    return {name: size for name, size in outputs.items() if is_inside(name)}


def is_inside(name: str) -> bool:
    parts = name.split(os.sep)
    return parts[0] not in ("", os.curdir, FOLDER) and os.pardir not in parts and not os.path.splitdrive(name)[0]


def lines_of(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from file
    except OSError as error:
        if not revalidation.is_gone(error):
            raise


def _entry(line: bytes) -> dict[str, Any] | None:
    """Return a line's fields. One that a kill has cut short only means that its item runs again."""
    with contextlib.suppress(ValueError):
        if _PLAINLY_DONE.fullmatch(line) and is_intact(line):
            fields: dict[str, Any] = json.loads(line.decode())
            return fields
        return decoded(line, _LINE)
    return None


def _close_all(files: dict[int, File]) -> None:
    while files:
        files.popitem()[1].close()
