"""Finds the files that a function names in its code or in the values that it captures.

They count even if the function is never seen to open them, since a compiled library or a cache may hide that. For a
name that it puts together as text, as in `f"{root}/{number}.png"`, there is a pattern of the files that it may mean.
"""

import contextlib
import glob
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from types import CodeType
from typing import Any

from headrace.engine.code import is_library, is_standard
from headrace.engine.reads import WRITTEN, Reads, is_data_folder, may_be_data, may_name_file, status_of
from headrace.system import bytecode

_MOST_FOLDERS = 32  # In which the names that the code spells out are looked for.


class Mentions:
    """The paths, and the texts that may be paths, met in one pass over a function."""

    def __init__(self) -> None:
        self._held: dict[Any, list[str | PurePath]] = {}  # By the attribute or key that holds them, if there is one.
        self._in_data_sets: list[str | PurePath] = []
        self._constants: set[str] = set()
        self._templates: set[tuple[str | None, str]] = set()  # See `path_templates_in`.
        self._tables: set[tuple[Any, ...]] = set()
        self._named: dict[str, list[str | PurePath]] = {}  # By the last variable, attribute or key on the way.
        self.count = 0  # Of the names that were added.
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
        self.count += 1
        if trail and isinstance(trail[-1], str) and len(names := self._named.setdefault(trail[-1], [])) < _MOST_FOLDERS:
            names.append(name)
        if any(self._holders):
            self._in_data_sets.append(name)

    def add_table(self, keys: Iterable[Any]) -> None:
        """Note a dict that holds names. If the code spells out none of its keys, it may use any."""
        self._tables.add(tuple(keys))

    def add_code(self, code: CodeType) -> None:
        """Note the names that a function's code spells out."""
        for text, is_string in bytecode.texts_in(code):
            self._words.add(text)
            if is_string:
                self._constants.add(text)
        self._templates.update(bytecode.path_templates_in(code))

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
        words = self._words.union(*filter(self._words.isdisjoint, self._tables))
        held = itertools.chain.from_iterable(names for word, names in self._held.items() if word in words)
        spelled = sorted(filter(may_name_file, self._constants))
        found, folders = {}, []
        for name in dict.fromkeys([*held, *spelled]):
            if isinstance(name, PurePath) or may_name_file(name):
                if os.path.isdir(path := os.path.expanduser(name)):
                    folders.append(path)
                elif isinstance(name, PurePath) or os.path.isfile(path):
                    found[path] = status_of(path)
        for folder, name in itertools.product(folders[:_MOST_FOLDERS], spelled):
            if os.path.isfile(path := os.path.join(folder, name.lstrip("/"))):
                found[path] = status_of(path)
        trees = {*filter(is_data_folder, folders), *map(str, filter(_is_folder, self._in_data_sets))}
        logs = open_for_writing() if found else set()
        files = {
            f"file:{path}": WRITTEN if os.path.realpath(path) in logs else status
            for path, status in found.items()
            if may_be_data(path)
        }
        return files | {f"tree:{path}": "" for path in trees if may_be_data(path)}

    def patterns(self) -> list[str]:
        """Return a glob pattern for each name that the code puts together."""
        held = itertools.chain.from_iterable(self._named.values())
        folders = list(itertools.islice(filter(os.path.isdir, held), _MOST_FOLDERS)) if self._templates else []
        patterns = set()
        for holder, template in self._templates:
            has_suffix = bool(bytecode.WITH_SUFFIX.fullmatch(template))
            if not template.startswith("/") or _is_folder(os.path.dirname(template.partition("*")[0])):
                patterns.update([template] * (has_suffix and "*" in template))
            # Where no variable says which folder it starts from, only a suffix shows that it is a file's name.
            starts = filter(os.path.isdir, self._named[holder]) if holder in self._named else folders * has_suffix
            patterns.update(glob.escape(os.fspath(start)) + template for start in starts if template.startswith("/"))
        return sorted(patterns)


def _is_folder(name: str | PurePath) -> bool:
    """Return whether a name is a folder's, and is meant as one, unlike "." or "/home" among the words of a corpus."""
    return os.path.isdir(name) and len(PurePath(name).parts) > (2 if isinstance(name, str) else 0)


def open_for_writing() -> set[str]:
    """Return the files that this process writes as it goes, such as its log."""
    return _open_files("w", "a", "a+")


def open_for_reading() -> set[str]:
    return _open_files("r")


def _open_files(*modes: str) -> set[str]:
    import psutil

    return {file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") in modes}
