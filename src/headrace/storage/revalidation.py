"""Looks at files that other machines change. A network file system answers from caches that may be a minute old.

Two calls reach the server. A listing does, and renews what is cached of each name in it, "no such file" included.
On NFS, opening a file does too. So each look here lists the folder, and then opens the file. On local storage it is
the plain call.
"""

import contextlib
import errno
import functools
import os
import stat as modes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from headrace.storage.local import file_system, is_remote
from headrace.storage.urls import is_object

if TYPE_CHECKING:
    from headrace.storage.objects.paths import ObjectPath
T = TypeVar("T")
_ATTEMPTS = 5  # Another machine may replace or remove a name between the listing and the look.


def is_gone(error: BaseException | None) -> bool:
    """Return whether an error means that there is no such file, or that another machine has removed it."""
    return isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def names(folder: Path) -> list[str]:
    """Return a folder's names, or none if it is absent. Until the next change, plain calls are up to date too."""
    if is_object(folder):
        return [path.name for path in folder.iterdir()]
    for attempt in range(2):
        try:
            return os.listdir(folder)
        except OSError as error:
            if not is_gone(error):
                raise
        if attempt or folder == folder.parent or not _is_shared(folder.parent) or not _is_listed(folder):
            break
    return []


def inside(folder: Path) -> list[Path]:
    """Return the paths in a folder. In object storage, looking at them takes no further request."""
    return list(folder.iterdir()) if is_object(folder) else [folder / name for name in names(folder)]


def beside(path: Path, names: Sequence[str]) -> list[Path]:
    """Return the paths with these names in its folder. In object storage, looking at them takes no further request."""
    return [*cast("ObjectPath", path).beside(names)] if is_object(path) else [path.with_name(name) for name in names]


def present_beside(path: Path, wanted: Sequence[str]) -> list[Path]:
    """Return those of `beside` that exist, from one listing.

    A plain look may still find one that has been moved away.
    """
    folder, paths = path.parent, beside(path, wanted)
    if is_object(folder):
        return [each for each in paths if each.exists()]
    listed = _listed(folder, wanted) if _is_shared(folder) else set(wanted)
    return [each for each in paths if each.name in listed and os.path.lexists(each)]


def exists(path: Path) -> bool:
    """Return what an up-to-date `os.path.lexists` would."""
    return path.exists() if is_object(path) else _look(path, os.lstat) is not None


def renew(path: Path) -> None:
    """Bring plain calls up to date: on it, on what is beside it, and on what is in it."""
    if not is_object(path) and _is_shared(path.parent) and exists(path):
        with contextlib.suppress(PermissionError):
            names(path)


def stat(path: Path) -> os.stat_result | None:
    """Return what an up-to-date `os.lstat` would, or None if the path does not exist."""
    return _look(path, _stat_by_opening if _is_shared(path.parent) else os.lstat)


def read(path: Path) -> bytes | None:
    """Return a file's up-to-date content, or None if it does not exist."""
    return _look(path, type(path).read_bytes)


def make_folder(path: Path) -> None:
    """Make a folder with its parents. Other machines may be making it at the same time."""
    for left in reversed(range(_ATTEMPTS)):
        try:
            path.mkdir()
            return
        except FileExistsError:
            if exists(path) and path.is_dir():
                return
            if not left:
                raise
            names(path)  # If another machine has removed it, the server's refusal clears what is cached of it.
        except OSError as error:
            if not left or not is_gone(error) or path == path.parent:
                raise
            make_folder(path.parent)


def _look(path: Path, call: Callable[[Path], T]) -> T | None:
    shared = not is_object(path) and _is_shared(path.parent)  # A store has no cache to see past.
    for _ in range(_ATTEMPTS if shared else 1):
        if shared and not _is_listed(path):
            return None
        try:
            return call(path)
        except OSError as error:
            if not is_gone(error):
                raise
    return None


def _is_listed(path: Path) -> bool:
    return path.name in ("", os.pardir) or bool(_listed(path.parent, [path.name]))


def _listed(folder: Path, wanted: Sequence[str]) -> set[str]:
    """Return which names may exist. If the folder cannot be listed or may ignore case, only a plain call can tell."""
    try:
        present = set(map(str.casefold, names(folder)))
    except PermissionError:
        return set(wanted)
    return {name for name in wanted if name.casefold() in present}


def _stat_by_opening(path: Path) -> os.stat_result:
    status = os.lstat(path)
    if not modes.S_ISREG(status.st_mode):
        return status
    with contextlib.suppress(PermissionError), path.open("rb", buffering=0) as file:
        return os.fstat(file.fileno())
    return status


@functools.lru_cache(256)
def _is_shared(folder: Path) -> bool:
    return is_remote(file_system(folder))
