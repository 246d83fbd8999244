"""Finds the files that a function names in its code or in the values that it captures.

They count even if the function is never seen to open them, since a compiled library or a cache may hide that.
"""

import contextlib
import dis
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from headrace.engine.code import is_library, is_standard
from headrace.engine.reads import WRITTEN, Reads, is_data_folder, may_be_data, status_of

_FILE_NAME = re.compile(r"[^\n\0]{0,1000}(/[^\n\0]{0,255}|\w\.\w{1,12})")
_MOST_FOLDERS = 32  # In which the names that the code spells out are looked for.


class Mentions:
    """The paths, and the texts that may be paths, met in one pass over a function."""

    def __init__(self) -> None:
        self._held: dict[Any, list[str | PurePath]] = {}  # By the attribute or key that holds them, if there is one.
        self._in_data_sets: list[str | PurePath] = []
        self._constants: set[str] = set()
        self._words: set[Any] = {None}  # The attributes and keys that the code spells out.
        self._holders: list[bool] = []  # For each library's object around the present value, whether it is indexed.

    def add(self, name: str | PurePath, trail: Sequence[Any]) -> None:
        """Note a name that is reached through a variable and then through the attributes and keys of `trail`."""
        if (
            trail and isinstance(trail[-1], str) and trail[-1].endswith("__file__")
        ):  # The script counts as code, without its comments.
            return
        is_field = len(trail) > 1 and not self._holders and isinstance(trail[-1], str)
        self._held.setdefault(trail[-1] if is_field else None, []).append(name)
        if any(self._holders):
            self._in_data_sets.append(name)

    def add_code(self, steps: Sequence[dis.Instruction]) -> None:
        """Note the names that a function's instructions spell out."""
        for step in steps:
            values = step.argval if isinstance(step.argval, tuple) else [step.argval]
            texts = [value for value in values if isinstance(value, str)]
            self._words.update(texts)
            self._constants.update(texts if step.opname == "LOAD_CONST" else ())

    @contextlib.contextmanager
    def within(self, holder: Any) -> Iterator[None]:
        """Go into an object. A library may use any field of its own objects, and a user only those that are named."""
        file = getattr(sys.modules.get(type(holder).__module__), "__file__", None) or ""
        if is_installed := is_library(file) and not is_standard(file):
            self._holders.append(hasattr(type(holder), "__getitem__"))
        try:
            yield
        finally:
            if is_installed:
                self._holders.pop()

    def files(self) -> Reads:
        """Return the present status of each file. Text counts only if it names one, since it may be anything."""
        held = itertools.chain.from_iterable(names for word, names in self._held.items() if word in self._words)
        spelled = sorted(filter(_FILE_NAME.fullmatch, self._constants))
        found, folders = {}, []
        for name in dict.fromkeys([*held, *spelled]):
            if isinstance(name, PurePath) or _FILE_NAME.fullmatch(name):
                if os.path.isdir(path := os.path.expanduser(name)):
                    folders.append(path)
                elif isinstance(name, PurePath) or os.path.isfile(path):
                    found[path] = status_of(path)
        for folder, name in itertools.product(folders[:_MOST_FOLDERS], spelled):
            if os.path.isfile(path := os.path.join(folder, name.lstrip("/"))):
                found[path] = status_of(path)
        trees = {*filter(is_data_folder, folders), *map(str, filter(_is_folder, self._in_data_sets))}
        logs = _open_for_writing() if found else set()
        files = {
            f"file:{path}": WRITTEN if os.path.realpath(path) in logs else status
            for path, status in found.items()
            if may_be_data(path)
        }
        return files | {f"tree:{path}": "" for path in trees if may_be_data(path)}


def _is_folder(name: str | PurePath) -> bool:
    """Return whether a name is a folder's, and is meant as one, unlike "." or "/home" among the words of a corpus."""
    return os.path.isdir(name) and len(PurePath(name).parts) > (2 if isinstance(name, str) else 0)


def _open_for_writing() -> set[str]:
    """Return the files that this process writes as it goes, such as its log."""
    import psutil

    return {file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") in ("w", "a", "a+")}
