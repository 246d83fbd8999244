"""Turns a pattern, a folder or some paths into a sorted list of files."""

import contextlib
import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any, overload

from headrace.errors import InputError, UsageError
from headrace.storage.urls import is_url, shown


class FileList(Sequence[Path]):
    """A list of paths, kept as text, which takes a fifth of the memory.

    Relative paths stay relative while the working directory is `home`, where they were listed, and are absolute
    elsewhere.
    """

    cheap_to_index = True
    home: str | None = None

    def __init__(self, texts: list[str], base: str, folder: str | None = None) -> None:
        self.texts = texts
        self.base = base  # The folder that `{parent}` starts below.
        self.folder = folder  # The only one that its pattern can match in, if so.

    def __len__(self) -> int:
        return len(self.texts)

    @overload
    def __getitem__(self, index: int) -> Path: ...

    @overload
    def __getitem__(self, index: slice) -> list[Path]: ...

    def __getitem__(self, index: int | slice) -> Path | list[Path]:
        away = self._away()
        if isinstance(index, slice):
            return [Path(*away, text) for text in self.texts[index]]
        return Path(*away, self.texts[index])

    def text(self, index: int) -> str:
        """Return a path as text, which is quicker than making a `Path`."""
        return os.path.join(*self._away(), self.texts[index]) if self.home else self.texts[index]

    def as_released(self) -> "FileList":
        """Return the list with only the attributes that version 1 fingerprints were taken of."""
        return FileList(self.texts, self.base, self.folder)

    def name_of(self, index: int) -> Path:
        return self[index]

    def _away(self) -> tuple[str, ...]:
        with contextlib.suppress(FileNotFoundError):  # The working directory may have been removed.
            if not self.home or os.getcwd() == self.home:
                return ()
        return (self.home or "",)


def list_files(source: Any) -> FileList:
    if (text := path_text(source)) is not None:
        texts, base, folder = _expand(text)
    elif isinstance(source, Iterable):
        texts = []
        for entry in source:
            if not (text := path_text(entry)):
                raise UsageError(f"files needs paths, and got {entry!r} among them. For other things, use hr.items.")
            # A path that does not exist is kept, to fail by name. Only text can be a pattern.
            is_pattern = isinstance(entry, str) and _has_wildcard(text) and not os.path.lexists(text)
            texts += _expand(text)[0] if is_pattern or is_url(text) else [text]
        base, folder = common_base(texts), None
    else:
        raise UsageError(f'files needs a pattern such as "tiles/*.laz", a folder, or paths, and got {source!r}.')
    # As paths sort, part by part. No name holds a zero, and it sorts before all that one can hold.
    files = FileList(sorted(texts, key=lambda text: text.replace(os.sep, "\0")), base, folder)
    if not all(map(os.path.isabs, texts)):
        files.home = os.getcwd()
    return files


def path_text(value: Any) -> str | None:
    return os.path.expanduser(os.fsdecode(value)) if isinstance(value, (str, bytes, os.PathLike)) else None


def common_base(texts: Iterable[str]) -> str:
    """Return the folder that holds all these paths or, if they lie side by side in it, the one above."""
    folders = {os.path.abspath(folder) for folder in set(map(os.path.dirname, texts))}
    try:
        return os.path.commonpath(list(folders)) if len(folders) > 1 else os.path.dirname(min(folders, default=""))
    except ValueError:
        raise UsageError("The files lie on several drives. Run one job for each.") from None


def _expand(text: str) -> tuple[list[str], str, str | None]:
    if is_url(text):
        raise InputError(f"{shown(text)} is an address, and files reads only mounted storage. Use hr.items(addresses).")
    if os.path.lexists(text) and not os.path.isdir(text):
        return [text], common_base([text]), os.path.dirname(os.path.abspath(text))
    # What exists under its own name is not a pattern, even with brackets in it.
    parts = PurePath(text).parts
    fixed = max(at for at in range(len(parts) + 1) if not at or os.path.isdir(PurePath(*parts[:at])))
    if not text or (fixed < len(parts) and not _has_wildcard(parts[fixed])):
        raise InputError(f"{Path(*parts[: fixed + 1]).absolute() if text else 'An empty path'} does not exist.")
    folder, rest = str(PurePath(*parts[:fixed])) if fixed else "", parts[fixed:] or ("*",)
    pattern = os.path.join(glob.escape(folder), *rest)
    folders = {match.rstrip(os.sep) for match in glob.iglob(pattern + os.sep, recursive=True)}
    found = set[str]()
    if fixed == len(parts) or not text.endswith(("/", os.sep)):
        found = {match for match in glob.iglob(pattern, recursive=True) if match.rstrip(os.sep) not in folders}
    if not found and fixed < len(parts):
        found = folders - {folder}  # Such as "*.zarr".
    if not found:
        hint = 'It does not look in folders below, as "**/" would. ' * ("**" not in rest)
        raise InputError(f"No file matches {os.path.join(os.path.abspath(folder), *rest)}. {hint}Check the pattern.")
    folder = os.path.abspath(folder)
    if len(rest) > 1 or rest[0] == "**":
        return list(found), folder, None
    return list(found), os.path.dirname(folder), folder


def _has_wildcard(text: str) -> bool:
    return any(mark in text for mark in "*?[")
