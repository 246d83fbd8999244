"""Staging and the journal's log in object storage, which can neither rename nor append.

The output is built under the same prefix as on a disk, and is then copied into place by the server. That takes a
request for each object, so what makes it look finished is deleted first and copied last.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

from headrace.checkpoint.staging import SEAL, Staging
from headrace.errors import OutputError
from headrace.storage import revalidation
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.store import concurrently

_LOG_BYTES = 1 << 16
_SAMPLE = 1 << 16


class ObjectStaging(Staging):
    """The staging folder of an output in object storage."""

    output: ObjectPath
    folder: ObjectPath
    files: ObjectPath

    def check_is_ours(self) -> None:
        if (plain := self.output.resolve()) != self.output:  # Some stores write to the one, and list only the other.
            raise OutputError(f'{self.output} holds "//", "." or "..", which stores differ about. Write to {plain}.')
        super().check_is_ours()

    def bytes_free(self) -> None:
        """A store has no size."""

    def make_files(self) -> None:
        """A store has no folders."""

    def clear_files(self) -> None:
        _delete(self.files.objects())
        self.files.store.tidy(self.files.key)

    def time(self, attempt: str) -> float:
        return 0

    def sync_files(self, *, synced_before: float) -> None:
        """A store answers a write only once it is durable."""

    def present(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return what has these names, with a mark for each object in it, so that what is left can be recognised."""
        found = {path.name: sorted(map(_mark, path.objects())) for path in self._beside(names)}
        return {name: marks for name, marks in found.items() if marks}

    def seal(self, names: Sequence[str], *, durable: bool) -> None:
        staged = {path.name for path in self.files.pinned().iterdir()}
        if self.output.name not in staged:
            raise OutputError(
                f"{self.files / self.output.name} was written, but its store does not list it. Run the job again."
            )
        made = [name for name in names if name in staged]
        self._seal.write_bytes(SEAL.encode({"made": made, "replaces": self.present(names)}))

    def publish(self, *, durable: bool) -> None:
        made, replaces = self._read_seal()
        if made:
            staged, old_marks = self.files.pinned(), set(itertools.chain(*replaces.values()))
            sources = {
                self.output.parent / each.relative_to(staged): each
                for name in made
                for each in (staged / name).objects()
            }
            there = [each for path in self._beside([*{*made, *replaces}]) for each in path.objects()]
            old, new = ([each for each in there if (_mark(each) in old_marks) == is_old] for is_old in (True, False))
            ours = concurrently(lambda path: path in sources and _is_copy(path, sources[path]), new)
            for path in (path for path, is_ours in zip(new, ours, strict=True) if not is_ours):
                raise self._appeared(path)
            for wave in reversed(self._waves(old)):
                _delete(wave)
            for wave in self._waves(sources.keys() - new):
                concurrently(
                    lambda path: path.store.copy(sources[path].key, path.key, sources[path].stat().st_size), wave
                )
            # Before anything staged goes, since a rerun could then no longer tell the copies for what they are.
            self._seal.write_bytes(SEAL.encode({"made": [], "replaces": {}}))
        self.clear()

    def clear(self) -> None:
        self.clear_files()
        left = [path for path in self.folder.objects() if not path.name.startswith("owner-")]
        last = ("job.json", self._seal.name)
        _delete([path for path in left if path.name not in last])
        for name in last:
            _delete([path for path in left if path.name == name])

    def _names(self) -> list[str]:
        """Return the names in the folder. Some servers go on listing a folder that has been emptied."""
        return [path.name for path in self.folder.iterdir() if path.exists()]

    def _beside(self, names: Sequence[str]) -> list[ObjectPath]:
        return cast(list[ObjectPath], revalidation.beside(self.output, names))

    def _waves(self, paths: Iterable[ObjectPath]) -> list[list[ObjectPath]]:
        """Group objects in the order of copying: companions, data, and the documents on those, the topmost last."""

        def turn(path: ObjectPath) -> tuple[bool, bool, int]:
            is_document = path.suffix == ".json" or path.name in (".zarray", ".zattrs", ".zgroup")
            describes = path.is_relative_to(self.output) and is_document
            return path.is_relative_to(self.output), describes, -len(path.parts) * describes

        return [list(wave) for _, wave in itertools.groupby(sorted(paths, key=turn), turn)]


class ObjectLog:
    """An attempt's log. A new line rewrites its latest object, and each object begins with the first line."""

    def __init__(self, stem: ObjectPath) -> None:
        self._stem, self._number = stem, 0
        self._content = b""

    def append(self, text: bytes) -> None:
        if len(self._content) > _LOG_BYTES:
            self._number, self._content = self._number + 1, self._content.partition(b"\n")[0] + b"\n"
        self._content += text
        self._stem.with_name(f"{self._stem.name}-{self._number}.jsonl").write_bytes(self._content)

    def sync(self) -> None:
        """A store answers a write only once it is durable."""

    def close(self) -> None:
        """Each line is stored as it comes."""


def _delete(paths: Sequence[ObjectPath]) -> None:
    if paths:
        paths[0].store.delete([path.key for path in paths])


def _mark(path: ObjectPath) -> int:
    return int.from_bytes(hashlib.sha256(ascii([path.key, *(path.entry() or ())]).encode()).digest()[:7])


def _is_copy(path: ObjectPath, source: ObjectPath) -> bool:
    """Return whether one object is a copy of another. One made in parts, or encrypted, has another version."""
    ours, theirs = source.entry(), path.entry()
    if not ours or not theirs or ours.size != theirs.size:
        return False

    def samples(each: ObjectPath) -> list[bytes]:
        with each.open() as file:
            starts = sorted({max(0, ours.size - _SAMPLE) * part // 2 for part in range(3)})
            return [file.read(_SAMPLE) for start in starts if file.seek(start) >= 0]

    return ours.version == theirs.version or samples(path) == samples(source)
