"""Keeps `write_each` from replacing its inputs, and the results of other inputs that have the same names."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator

from headrace.errors import OutputError
from headrace.filesets.fingerprint import Stamp, has_same_content
from headrace.filesets.name_set import NameSet
from headrace.filesets.template import NameTemplate


class InputGuard:
    """Knows the inputs that lie where outputs may. `listing` gives those that are known before the run.

    Outputs are named from the root. The inputs are looked at only once something is about to be replaced.
    """

    def __init__(self, template: NameTemplate, listing: Callable[[], Iterable[str]]) -> None:
        self._template, self._listing = template, listing
        self._prefix = os.path.join(template.root, "")
        self._real_folder = functools.lru_cache(1024)(os.path.realpath)
        self._met: set[str] = set()  # Real paths of inputs that the run has come across.
        self._met_folders: set[str] = set()
        self._set_aside: dict[str, tuple[str, str, str]] = {}  # By real path: the item's key, the name, and the link.
        self._lock = threading.RLock()

    def is_input(self, name: str, *, ours: bool) -> bool:
        """Return whether an output's place holds an input. One that is not `ours` may also lie in an input folder."""
        path, (files, folders) = self._real(self._prefix + name), self._listed
        if self.was_read(name) or path in files or path in folders:
            return True
        return not ours and any(folder in files for folder in _folders_above(path))

    def was_read(self, name: str) -> bool:
        """Return whether the run has come across an input in an output's place."""
        return (path := self._real(self._prefix + name)) in self._met or path in self._met_folders

    def refusal(self, name: str) -> OutputError:
        path = self._prefix + name
        return OutputError(f"Writing {self._template.text} would replace the input {path}. Write elsewhere.")

    def set_aside(self, key: str, name: str, link: str) -> None:
        """Keep a file that the job did not write until the run ends, since a later item may prove to read it."""
        with self._lock, contextlib.suppress(OSError):  # A folder, or storage without hard links.
            os.link(self._prefix + name, link)
            self._set_aside[self._real(self._prefix + name)] = key, name, link

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Keep `meet` waiting while outputs are checked and moved into place."""
        with self._lock:
            yield

    def meet(self, paths: Iterable[str], restored: Callable[[list[tuple[str, str]]], None]) -> None:
        """Note files that the job reads. If it has replaced one, put back all that were set aside, and raise.

        `restored` is first given the key and the name of each.
        """
        near = [real for path in paths for real in self._reals(path) if self._may_be_output(real)]
        with self._lock if near else contextlib.nullcontext():
            for real in near:
                if real in self._set_aside:
                    refusal = self.refusal(self._set_aside[real][1])
                    restored([(key, name) for key, name, _ in self._set_aside.values()])
                    for _, name, link in self._set_aside.values():
                        os.replace(link, self._prefix + name)
                    self._set_aside.clear()
                    self._met.add(real)
                    raise refusal
                if real not in self._listed[0]:
                    self._met.add(real)
                    self._met_folders.update(_folders_above(real))

    @functools.cached_property
    def _listed(self) -> tuple[NameSet, set[str]]:
        """The real paths of the inputs, and the folders that hold any."""
        folders: set[str] = set()

        def reals() -> Iterator[str]:
            for real in (real for path in self._listing() for real in self._reals(path)):
                if self._may_be_output(real) and os.path.dirname(real) not in folders:
                    folders.update(_folders_above(real))
                yield real

        return NameSet(reals()), folders

    def _may_be_output(self, real: str) -> bool:
        return real.startswith(self._prefix) or self._has_links

    @functools.cached_property
    def _has_links(self) -> bool:
        """Whether a folder in the root is a link, through which outputs may land anywhere."""
        if os.sep not in self._template.rest.replace("/", os.sep):
            return False
        with contextlib.suppress(OSError), os.scandir(self._prefix) as entries:
            return any(entry.is_symlink() for entry in entries)
        return False

    def _real(self, path: str) -> str:
        """Return a path without links in its folders. If it is a link itself, replacing it replaces only that."""
        folder, name = os.path.split(path.rstrip(os.sep))
        return os.path.normpath(os.path.join(self._real_folder(folder), name))

    def _reals(self, path: str) -> Iterator[str]:
        with contextlib.suppress(ValueError):  # No file has such a name.
            yield self._real(path)
            if os.path.islink(path):
                yield os.path.realpath(path)


class Namesakes:
    """Collects the finished items whose input now lies in another folder, to tell a move from other data."""

    def __init__(self, template: NameTemplate) -> None:
        self._template = template
        self._counts: collections.Counter[bool] = collections.Counter()
        self._example: tuple[str, str, str] | None = None
        self._still_there = False

    def see(self, output: str, old_folder: str, old: Stamp, path: str, new: Stamp) -> None:
        self._counts[same := has_same_content(old, new)] += 1
        if not same and not self._still_there:
            folder = os.path.normpath(os.path.join(self._template.root, old_folder))
            self._still_there = os.path.isdir(folder)
            self._example = (output, folder, path) if self._still_there or not self._example else self._example

    def refuse(self) -> None:
        """Raise unless the old folder is gone, and most files are what they were."""
        if self._example and (self._still_there or self._counts[False] >= self._counts[True]):
            output, folder, path = self._example
            raise OutputError(
                f"{os.path.join(self._template.root, output)} was made from a file in {folder}, and would be replaced "
                f"by the result of {path}, which is another file. Write to another folder, or put {{parent}} in the "
                "template. To replace it and do every item again, pass overwrite=True."
            )


def _folders_above(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path
