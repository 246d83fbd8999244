"""Ties what the user's code reads to the items whose results rest on it, and tells a rerun which of those are stale.

A function may keep what it has read, so every item that is finished after a read rests on it. The exception is a file
named after one item, such as `labels/a.txt` for `images/a.jpg`, which is that item's own. Its pattern, `labels/*.txt`,
must first be confirmed by a second item: `weights-0.pt` is no file of item 0's.
"""

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from headrace.checkpoint.fingerprints.read_log import ReadLog, UnseenReads, changed_since
from headrace.engine.reads import WRITTEN, Reads
from headrace.filesets.history import ItemHistory, ItemLog, ItemRecord
from headrace.filesets.name_set import NameSet

Line = dict[str, Any]

_WORD = re.compile(r"\d+|[^\W\d_]+")
_MOST_WORDS = 16  # At the end of a path, among which an item's name is looked for.
_LONGEST_NAME = 255


class OwnReads:
    """The files that are one item's alone: those that it names, and those that are named after it."""

    def __init__(self, item: Any, paths: Sequence[str], is_output: Callable[[str], bool]) -> None:
        self.paths, self.log = paths, ReadLog(is_output=is_output)
        self._name = str(item) if type(item) is int or (type(item) is str and len(item) < _LONGEST_NAME) else ""

    def names(self) -> Iterator[str]:
        """Yield what its other files may be named after: a path without its suffixes, a stem, or its own value."""
        for folder, name in map(os.path.split, self.paths):
            yield os.path.join(folder, stem := name.partition(".")[0])
            yield _without_zeros(stem)
        if self._name and not self.paths:
            yield _without_zeros(self._name)


class ItemReads:
    """The reads of one run. `store` is given the journal's lines, in their order."""

    def __init__(
        self, is_output: Callable[[str], bool], store: Callable[[list[Line]], None], patterns: Sequence[str] = ()
    ) -> None:
        self._unseen = UnseenReads(patterns, is_output)
        self.count = 0  # Of the lines of shared reads so far.
        self._log, self.store = ReadLog(is_output=is_output), store
        self._patterns: dict[str, str | None] = {}  # The first name that each was seen with, or None once confirmed.
        self._reads_neighbours = False  # Whether an item has been seen to read another's input.
        self._lock = threading.Lock()

    def hold(self, reads: Reads) -> Reads:
        """Note what the code names before it runs, and return the entries for that."""
        self.carry(entries := self._log.add(reads))
        return entries

    def add_unseen(self) -> Reads:
        """Note the files that compiled code may have read, before items are done, and return their entries."""
        entries: Reads = {}
        self._unseen.settle(lambda reads: entries.update(self.hold(reads)))
        return entries

    def carry(self, entries: Mapping[str, str]) -> None:
        """Take over entries from an earlier run, or from a cluster's driver."""
        with self._lock:
            self._share(dict(entries))

    def add(self, reads: Reads, items: Sequence[OwnReads] = ()) -> None:
        """Note what one job has read, on its way through these items."""
        self._unseen.see(reads)
        with self._lock:
            paths = {path for item in items for path in item.paths}
            others = {key: seen for key, seen in reads.items() if not _is_within(key, paths)}
            if others and not self._reads_neighbours:
                kinds = set(map(_kind_of, paths))
                self._reads_neighbours = any(_kind_of(_path_of(key)) in kinds for key in others if _is_file(key))
            if self._reads_neighbours and len(items) > 1:  # There is no telling which of them read which.
                self._share(self._log.add(reads))
                return
            owners: dict[str, list[OwnReads]] = {}
            for item in items if others else ():
                for name in item.names():
                    owners.setdefault(name, []).append(item)
            shared = {key: seen for key, seen in others.items() if not self._give_to_owner(key, seen, owners)}
            self._share(self._log.add(shared))

    def _give_to_owner(self, key: str, seen: str, owners: Mapping[str, list[OwnReads]]) -> bool:
        found = next((it for it in _names_in(_path_of(key)) if it[0] in owners), None) if _is_file(key) else None
        if not found:
            return False
        name, pattern = found
        for item in owners[name]:
            entries = item.log.add({key: seen})
        first = self._patterns.setdefault(pattern, name)
        if first == name:
            self._share(entries, pattern=pattern)
        elif first is not None:
            self._patterns[pattern] = None
            self.store([{"confirmed": pattern}])
        return True

    def _share(self, entries: Reads, **more: str) -> None:
        if entries:
            self.store([{"serial": self.count, "reads": entries, **more}])
            self.count += 1


class Staleness:
    """Tells whether what a finished item's code read still holds. `held` is what that code holds now."""

    def __init__(self, history: ItemHistory, held: Reads, is_output: Callable[[str], bool]) -> None:
        self._held, self._is_output = held, is_output
        self._limits: dict[ItemLog, tuple[float, str]] = {}
        self._history = history
        self._written: NameSet | None = None
        self._lock = threading.Lock()

    def why(self, record: ItemRecord) -> str | None:
        """Return a sentence that names what has changed, or None."""
        if (log := record.logs[0]) not in self._limits:
            with self._lock:
                self._limits[log] = self._limits.get(log) or self._limit(log)
        limit, sentence = self._limits[log]
        return sentence if record.rests_on > limit else self._changed(record.reads)

    def holding(self, log: ItemLog) -> Iterator[Reads]:
        """Yield a log's shared reads, as far as they still hold."""
        for line in log.shared_reads():
            if line["serial"] < self._limits[log][0] and line.get("pattern") not in log.confirmed:
                yield line["reads"]

    def _limit(self, log: ItemLog) -> tuple[float, str]:
        """Return how many of a log's lines of shared reads still hold, and why the next does not."""
        if not log.watched:
            with contextlib.suppress(FileNotFoundError):
                if why := changed_since(self._held, log.path.stat().st_mtime):
                    return -1, why
        count = 0
        for line in log.shared_reads():
            if line["serial"] != count:
                break
            if line.get("pattern") not in log.confirmed and (why := self._changed(line["reads"])):
                return count, why
            count += 1
        return count, "The journal's record of what the job's code has read is damaged."

    def _changed(self, entries: Mapping[str, str]) -> str | None:
        for key, entry in entries.items():
            log = ReadLog(is_output=self._is_output)
            log.load({key: entry})
            if (why := log.changed()) and key not in self._written_by_the_job():
                return why
        return None

    def _written_by_the_job(self) -> NameSet:
        """Return the files that the code has written as well as read, such as a cache. They are no inputs."""
        if self._written is None:
            entries = (line["reads"].items() for log in self._history.logs for line in log.shared_reads())
            self._written = NameSet(key for key, entry in itertools.chain.from_iterable(entries) if entry == WRITTEN)
        return self._written


def _is_file(key: str) -> bool:
    return key.startswith("file:")


def _path_of(key: str) -> str:
    return os.path.abspath(key.partition(":")[2])


def _kind_of(path: str) -> tuple[str, str]:
    return os.path.dirname(path), os.path.splitext(path)[1]


def _is_within(key: str, paths: set[str]) -> bool:
    """Return whether a read is of one of these paths, or of something in one that is a folder."""
    if not paths or key.startswith(("variable:", "package:")):
        return False
    path = _path_of(key)
    while path not in paths:
        if path == (path := os.path.dirname(path)):
            return False
    return True


def _names_in(path: str) -> Iterator[tuple[str, str]]:
    """Yield each run of whole words near a path's end, longest and last first, with the pattern around it."""
    words = list(_WORD.finditer(path))[-_MOST_WORDS:]
    for last in reversed(words):
        yield path[: last.end()], f"*{path[last.end() :]}"
    for length in range(len(words), 0, -1):
        for first, last in reversed(list(zip(words, words[length - 1 :], strict=False))):
            if os.sep not in (name := path[first.start() : last.end()]):
                yield _without_zeros(name), f"{path[: first.start()]}*{path[last.end() :]}"


def _without_zeros(name: str) -> str:
    return name.lstrip("0") or "0" if name.isdigit() else name
