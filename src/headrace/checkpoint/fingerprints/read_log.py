"""Keeps digests of what a job's code has read, and tells a rerun which of those things has changed."""

import fnmatch
import glob
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from headrace.checkpoint.fingerprints.named_files import open_for_writing
from headrace.checkpoint.fingerprints.packages import files_of, package_digest
from headrace.engine.reads import MISSING, WRITTEN, Reads, may_be_data, status_of, variable_digest

UNSTABLE = "unstable"  # It changed while the job ran, so nothing equals it.
_WHOLE_FILE_BYTES, _SAMPLES, _SAMPLE_BYTES = 1 << 16, 3, 8192
_MOST_WRITTEN = 1000  # A function may write a file for each item, and those need not all be stored.
_NOUNS = {
    "file": "The file",
    "folder": "The list of files in",
    "tree": "The folder",
    "glob": "The list of files that match",
    "variable": "The environment variable",
    "package": "The installed package",
}


class ReadLog:
    """The reads of one job, in `entries`: a JSON object that holds names and digests, and never a value.

    `inputs` are files and folders that the job identifies in another way. `is_output` is given an absolute path, and
    says whether the job itself writes there. Neither kind is logged.
    """

    def __init__(
        self, inputs: Iterable[str | os.PathLike[str]] = (), is_output: Callable[[str], bool] = lambda _: False
    ) -> None:
        self.entries: Reads = {}
        self.outputs_read: set[str] = set()  # Existing files that the code has read, and that the job would replace.
        self._inputs, self._is_output = set(map(os.path.abspath, inputs)), is_output
        self._observed: Reads = {}
        self._trees: dict[str, str] = {}  # The key of each, by its absolute path.
        self._began, self._lock = time.time_ns(), threading.Lock()

    def load(self, stored: Mapping[str, str]) -> None:
        """Take in entries that an earlier run or another part has stored, in any order."""
        with self._lock:
            for key, digest in stored.items():
                self._merge(key, digest)

    def add(self, reads: Reads) -> Reads:
        """Take in a `Read` event's or a `CodeIdentity`'s reads, and return the entries that must now be stored."""
        with self._lock:
            new: Reads = {}
            for key, observed in reads.items():
                if key[5:] in self._inputs and key.startswith("file:"):  # Most are, and are not worth remembering.
                    continue
                if tree := self._tree_around(key):  # It covers what is read there, unless the code also writes there.
                    if observed == WRITTEN and not os.path.isdir(key.removeprefix("file:")):
                        new |= {tree: WRITTEN} if self._merge(tree, WRITTEN) else {}
                elif self._observed.get(key) not in (observed, WRITTEN) and (digest := self._entry(key, observed)):
                    self._observed[key] = observed
                    if digest == WRITTEN and key not in self.entries and len(self.entries) > _MOST_WRITTEN:
                        continue
                    if self._merge(key, digest):
                        new[key] = self.entries[key]
            return new

    def changed(self) -> str | None:
        """Return a sentence that names the first entry that no longer holds, or None if all do."""
        for key, digest in list(self.entries.items()):
            digest, _, status = digest.partition("@")
            if digest == WRITTEN or (status and status == _short(status_of(key.removeprefix("file:")))):
                continue
            if self._digest(key) != digest:
                return _sentence(key)
        return None

    def _merge(self, key: str, digest: str) -> bool:
        before = self.entries.get(key)
        if before and before.partition("@")[0] == digest.partition("@")[0]:
            return False
        if before:
            digest = WRITTEN if WRITTEN in (before, digest) else UNSTABLE
        self.entries[key] = digest
        return digest != before

    def _entry(self, key: str, observed: str) -> str | None:
        kind, _, name = key.partition(":")
        if kind in ("variable", "package"):
            return observed
        if self._is_input(path := os.path.abspath(name)):
            return None
        if self._is_output(path):
            if (
                kind in ("file", "protected")
                and observed not in (WRITTEN, MISSING)
                and int(observed.split()[0]) < self._began
            ):
                self.outputs_read.add(path)
            return None
        if kind == "protected":
            return None
        if kind == "tree":
            self._trees[path] = key
        if kind != "file":
            return self._digest(key)
        if observed in (WRITTEN, MISSING):
            return observed
        digest = self._digest(key)
        # With its status, a rerun need not open a file that nothing has touched.
        return f"{digest}@{_short(observed)}" if status_of(name) == observed else UNSTABLE

    def _tree_around(self, key: str) -> str | None:
        """Return the key of the logged folder that holds a file, if there is one."""
        if not (self._trees and key.startswith("file:")):
            return None
        path = os.path.abspath(key.removeprefix("file:"))
        return next((self._trees[str(each)] for each in Path(path).parents if str(each) in self._trees), None)

    def _is_input(self, path: str) -> bool:
        while path not in self._inputs:
            if path == (path := os.path.dirname(path)):
                return False
        return True

    def _digest(self, key: str) -> str:
        kind, _, name = key.partition(":")
        if kind == "variable":
            return variable_digest(name)
        if kind == "package":
            return package_digest(name)
        if kind == "file":
            return file_digest(name)
        if kind == "tree":
            return self._tree_digest(name)
        found = glob.glob(name if kind == "glob" else os.path.join(glob.escape(name), "*"), recursive=True)
        names = sorted(path for path in found if not self._is_output(os.path.abspath(path)))
        return _short(ascii(names))

    def _tree_digest(self, folder: str) -> str:
        """Digest the names, sizes and times of the files below a folder."""
        files = []
        for parent, folders, names in os.walk(folder := os.path.abspath(folder)):
            folders[:] = [name for name in folders if not self._is_output(os.path.join(parent, name))]
            for path in (os.path.join(parent, name) for name in names):
                if not self._is_output(path):
                    files.append((path.removeprefix(folder), status_of(path).split()[1:]))
        return _short(ascii(sorted(files)))


class UnseenReads:
    """Stands in for the files that compiled code opens under names that the user's code puts together.

    Where a run's first tasks are seen to use a file that matches a pattern, the rest will be seen too. Otherwise every
    file that matches counts as read.
    """

    def __init__(self, patterns: Iterable[str], is_output: Callable[[str], bool]) -> None:
        self._patterns, self._is_output, self._began = list(patterns), is_output, time.time_ns()
        self._lock = threading.Lock()

    def see(self, reads: Reads) -> None:
        if self._patterns:
            paths = [os.path.abspath(key.removeprefix("file:")) for key in reads if key.startswith("file:")]
            with self._lock:
                self._patterns = [it for it in self._patterns if not fnmatch.filter(paths, os.path.abspath(it))]

    def settle(self, add: Callable[[Reads], object]) -> None:
        """Call this before any task is journalled as done. The first call passes the files to `add`."""
        with self._lock:
            for pattern in self._patterns:
                logs = open_for_writing()
                paths = (path for path in glob.iglob(pattern) if may_be_data(path) and not path.endswith(".py"))
                paths = (it for it in paths if not self._is_output(os.path.abspath(it)))
                found = {it: status_of(it) for it in paths if not logs or os.path.realpath(it) not in logs}
                reads = {f"file:{path}": seen for path, seen in found.items() if seen not in (WRITTEN, MISSING)}
                if all(int(seen.split()[0]) < self._began for seen in reads.values()):  # Or the code writes them.
                    add(reads)
            self._patterns = []


def merged_reads(parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the reads of several runs as one. What they saw differently will match nothing."""
    log = ReadLog()
    for entries in parts:
        log.load(entries)
    return log.entries


def changed_since(reads: Reads, seconds: float) -> str | None:
    """Return a sentence on what may have changed since a time, for an output that was stored without a log."""
    for key, observed in reads.items():
        kind, _, name = key.partition(":")
        if kind == "variable":
            return f"The job's code uses the environment variable {name}, and the output does not say what it was."
        if kind == "file" and observed not in (WRITTEN, MISSING) and int(observed.split()[1]) > seconds * 1e9:
            return _sentence(key)
        if kind == "tree" and any(file.stat().st_mtime > seconds for file in Path(name).rglob("*")):
            return _sentence(key)
        if kind == "package" and any(file.stat().st_mtime > seconds for file in files_of(name)):
            return _sentence(key)
    return None


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _sentence(key: str) -> str:
    kind, _, name = key.partition(":")
    return f"{_NOUNS.get(kind, kind)} {name}, which the job's code uses, has changed."


def file_digest(path: str) -> str:
    """Digest a small file whole, so that saving it again is no change, and a large one by size, time and samples."""
    if not os.path.isfile(path):
        return MISSING
    try:
        with open(path, "rb") as file:
            status, content = os.fstat(file.fileno()), hashlib.sha256()
            if status.st_size <= _WHOLE_FILE_BYTES:
                content.update(file.read())
            else:
                content.update(f"{status.st_size} {status.st_mtime_ns}".encode())
                for index in range(_SAMPLES):
                    file.seek((status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1))
                    content.update(file.read(_SAMPLE_BYTES))
    except OSError:  # The stage that reads it will say why it cannot.
        return "unreadable"
    return content.hexdigest()[:16]
