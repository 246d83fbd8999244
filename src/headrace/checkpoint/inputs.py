"""Lists and samples the input files of a write."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.storage.urls import is_object

_SAMPLE_BYTES = 8192


class InputFiles:
    """The files and folders that a job reads. Those that items name are kept as text, since they may be many."""

    def __init__(self, paths: Iterable[Path] = (), named: Iterable[str] = ()) -> None:
        self.paths, self.named = list(paths), list(dict.fromkeys(named))

    def __bool__(self) -> bool:
        return bool(self.paths or self.named)

    def __iter__(self) -> Iterator[Path]:
        yield from map(Path, self.named)
        yield from self.paths

    def local_names(self) -> list[str]:
        return [*self.named, *(str(path) for path in self.paths if not is_object(path))]


def sample_of(path: str, size: int) -> str:
    """Return a digest of a file's start, middle and end. For one that cannot be read, it equals no other."""
    content = hashlib.sha256()
    try:
        with open(path, "rb", buffering=_SAMPLE_BYTES) as file:  # Without a buffer, a read may be short.
            if size <= 3 * _SAMPLE_BYTES:
                content.update(file.read(size))
            for offset in (0, size // 2, size - _SAMPLE_BYTES) if size > 3 * _SAMPLE_BYTES else ():
                file.seek(offset)
                content.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return os.urandom(8).hex()
    return content.hexdigest()[:16]


def tree_of(folder: str) -> Iterator[tuple[str, int, int]]:
    """Yield each file below a folder, with its size and its time. Hidden folders, such as a journal's, are left out."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            path = os.path.join(parent, name)
            status = os.stat(path) if os.path.exists(path) else os.lstat(path)
            yield os.path.relpath(path, folder), status.st_size, status.st_mtime_ns
