"""Finds the files that items name, and samples them, so that a write knows them as its inputs."""

import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from headrace.storage.objects.urls import is_object

_SAMPLE_BYTES = 8192
_LONGEST_PATH = 4096
_LONGEST_ROW = 64  # A longer list is taken for data, unless it starts with a path.
_NAMELESS = frozenset({type(None), bool, int, float, bytes})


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


def paths_in(
    item: Any, is_file: Callable[[str], bool] = os.path.isfile, depth: int = 3, *, only_text: bool = False
) -> Iterator[str]:
    """Yield the paths that an item is or holds, such as an image's and its mask's.

    Text counts where it names a file. A word that happens to name a folder does not.
    """
    if isinstance(item, str):
        if len(item) < _LONGEST_PATH and is_file(item):
            yield item
    elif isinstance(item, os.PathLike):
        if not only_text:
            yield os.fsdecode(item)
    elif depth and (parts := _parts_of(item)):
        if len(parts) <= _LONGEST_ROW or isinstance(item, dict) or any(paths_in(next(iter(parts)), is_file, depth - 1)):
            for part in parts:
                if type(part) not in _NAMELESS:
                    yield from paths_in(part, is_file, depth - 1, only_text=only_text)


def paths_among(sequence: Any) -> Iterator[str]:
    """Yield the paths in all the items of a plain sequence. Ordinary text costs no call to the file system."""
    if isinstance(sequence, (range, str, bytes)) or getattr(getattr(sequence, "dtype", None), "kind", "O") not in "OU":
        return

    @functools.lru_cache(1024)
    def is_folder(text: str) -> bool:
        return os.path.isdir(text)

    @functools.cache
    def names_here() -> frozenset[str]:
        try:
            return frozenset({os.curdir, os.pardir, *map(str.casefold, os.listdir())})
        except OSError:
            return frozenset()

    def is_file(text: str) -> bool:
        if os.path.isabs(text):
            return is_folder(os.path.dirname(text)) and os.path.isfile(text)
        return text.partition("/")[0].partition(os.sep)[0].casefold() in names_here() and os.path.isfile(text)

    for item in sequence:
        if type(item) not in _NAMELESS:
            yield from paths_in(item, is_file)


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


def _parts_of(item: Any) -> Any:
    if isinstance(item, (tuple, list)):
        return item
    if isinstance(item, dict):
        return item.values()
    if (numpy := sys.modules.get("numpy")) and isinstance(item, numpy.ndarray):
        return item.ravel().tolist() if item.dtype.kind in "OU" else ()
    if hasattr(type(item), "__dataclass_fields__"):
        return [getattr(item, name, None) for name in item.__dataclass_fields__]
    return () if isinstance(item, (type, types.ModuleType)) else getattr(item, "__dict__", {}).values()
