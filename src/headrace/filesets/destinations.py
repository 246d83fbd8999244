"""The places of a `write_each`'s outputs: which are the job's own, and which may be replaced."""

import bisect
import functools
import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.checkpoint.inputs import tree_of
from headrace.engine.item_paths import paths_among, paths_in
from headrace.engine.items import is_plain
from headrace.errors import OutputError, UsageError
from headrace.filesets.fingerprint import Stamp, has_same_label, stamp_of
from headrace.filesets.history import FOLDER, ItemHistory, ItemRecord, is_inside
from headrace.filesets.input_guard import InputGuard
from headrace.filesets.name_set import NameSet, name_hash
from headrace.filesets.saving import is_folder
from headrace.filesets.template import ItemKeys, NameTemplate
from headrace.storage.local import path_resolver


class OutputPlaces:
    """Names each item's output, and judges what is in its place. It travels to a cluster's workers without `history`.

    `files` are inputs that no item names, and `held` the files whose paths the user's code holds.
    """

    def __init__(
        self,
        sequence: Any,
        items: ItemKeys,
        template: NameTemplate,
        files: Sequence[str],
        held: Sequence[str],
        by_place: bool,
    ) -> None:
        self.sequence, self.items, self.template = sequence, items, template
        self._files, self._held, self._by_place = files, held, by_place
        self.left_out: list[int] = []  # The items that are this job's own outputs.
        self.lists_inputs = bool(items.files) or is_plain(sequence)  # Or else the run finds the files that items name.
        self.history, self._real_path = ItemHistory(), path_resolver()
        self.guard = InputGuard(template, self._inputs)
        self._folder_from_root = functools.lru_cache(1024)(self._from_root)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.sequence, self.items, self.template, self._files, self._held, self._by_place
        return OutputPlaces, arguments, {"left_out": self.left_out}

    def key(self, index: int) -> str:
        return self.template.name(self.items[index])

    def path(self, name: str) -> str:
        return os.path.join(self.template.root, name)

    def number(self, index: int) -> int:
        """Return an item's place among those that are inputs."""
        return index - bisect.bisect(self.left_out, index)

    def indices(self) -> Iterator[int]:
        """Yield the index of every item that is an input, also of those of other shards."""
        return itertools.filterfalse(set(self.left_out).__contains__, range(len(self.sequence)))

    def stamp(self, index: int, item: Any, outputs: Iterable[str], known: Stamp | None = None) -> Stamp:
        return stamp_of(item, index if self._by_place else None, known, list(map(self.path, outputs)))

    def folder_of(self, paths: Iterable[str]) -> str | None:
        """Return the folder of the first of an item's files, from the root, so that both may move together."""
        return next((self._folder_from_root(os.path.dirname(path.rstrip(os.sep))) for path in paths), None)

    @functools.cached_property
    def input_folders(self) -> set[str | None]:
        return {self.folder_of(paths_in(self.sequence[index])) for index in self.indices()}

    @functools.cached_property
    def keys(self) -> NameSet:
        """The keys of all items. It raises where two have the same."""

        def checked(index: int) -> str:
            if not is_inside(key := self.key(index)):
                raise UsageError(
                    f"The output of {self._label(index)} would be {key}, which is no place below the root."
                )
            return key

        keys = NameSet(map(checked, self.indices()))
        repeated, firsts = keys.repeated(), dict[str, int]()
        for index in self.indices() if repeated else ():
            if name_hash(key := self.key(index)) in repeated and (first := firsts.setdefault(key, index)) != index:
                raise SameOutput(
                    f"{self._label(first)} and {self._label(index)} would both be written to {self.path(key)}. "
                    "Tell them apart in the template, with {parent}, {name} or {index}."
                )
        return keys

    def leave_out_own_outputs(self) -> str | None:
        """Find the items that this job wrote, as a pattern may match them too, and return the name of the first."""
        files, prefix = self.items.files, os.path.join(self.template.root, "")
        real = functools.lru_cache(1024)(lambda folder: os.path.join(os.path.realpath(folder), ""))
        first = None
        for index in range(len(files)) if files and self.history else ():
            folder, name = os.path.split(files.text(index).rstrip(os.sep)) if files else ("", "")
            if real(folder).startswith(prefix) and (name := real(folder)[len(prefix) :] + name) in self._recorded:
                self.left_out.append(index)
                first = first or name
        if first and len(self.left_out) == len(self.sequence):
            raise self.guard.refusal(first)
        return first

    def is_output(self, path: str) -> bool:
        """Return whether the job writes at an absolute path, or has written there, or in a folder above it."""
        prefix, real = os.path.join(self.template.root, ""), self._real_path(path)
        parts = real[len(prefix) :].split(os.sep) if real.startswith(prefix) else []
        names = itertools.accumulate(parts, os.path.join)
        return any(name == FOLDER or name in self.keys or name in self._recorded for name in names)

    def refuse_to_replace(self, index: int, name: str, record: ItemRecord | None, *, overwrite: bool) -> None:
        """Raise unless what is in the place of one of an item's outputs may go."""
        path, ours = self.path(name), bool(record and name in record.outputs)
        if self.guard.is_input(name, ours=ours) and not (record and ours and self._names_its_output(index, record)):
            raise self.guard.refusal(name)
        if ours:
            return
        if path in self._held or path in self._files_of_data_set:
            raise self.guard.refusal(name)
        if is_folder(path):
            if os.listdir(path):
                raise OutputError(f"{path} is a folder with other files in it, and is never replaced. Move it.")
        elif not overwrite:
            raise OutputError(
                f"{path} already exists, and this job did not write it for this item. "
                "Move it, choose another template, or pass overwrite=True to replace it and do every item again."
            )

    def refuse_if_added_to(self, record: ItemRecord) -> None:
        """Raise if an output that is a folder holds more than was written there, since it is replaced whole."""
        for name, size in record.outputs.items():
            if size and is_folder(path := self.path(name)) and size_of_output(path) > size:
                latest = max(tree_of(path), key=lambda entry: entry[2])[0]
                raise OutputError(
                    f"{path} holds more than this job wrote there (the newest file is {latest}), and doing its item "
                    "again would delete that. Move out what you want to keep, or remove the folder."
                )

    @functools.cached_property
    def _recorded(self) -> NameSet:
        return NameSet(name for record in self.history.values() for name in record.outputs)

    @functools.cached_property
    def _files_of_data_set(self) -> set[str]:
        """The files that a lazy data set names or has open. Finding them may take long, so it is seldom asked for."""
        is_lazy = not self.lists_inputs and not self._files
        return set(map(os.path.realpath, CodeIdentity(self.sequence).files)) if is_lazy else set()

    def _names_its_output(self, index: int, record: ItemRecord) -> bool:
        """Return whether the item, such as a pair of a source and a target, named this output before there was one."""
        item = self.sequence[index]
        names_it = any(os.path.abspath(path) in map(self.path, record.outputs) for path in paths_in(item))
        return names_it and bool(record.stamp) and has_same_label(stamp_of(item, None, record.stamp), record.stamp)

    def _inputs(self) -> Iterator[str]:
        yield from self._files
        if files := self.items.files:
            yield from map(files.text, self.indices())
        elif is_plain(self.sequence):
            yield from paths_among(self.sequence)

    def _from_root(self, folder: str) -> str:
        real = os.path.realpath(folder)
        try:
            return os.path.relpath(real, self.template.root)
        except ValueError:  # They lie on different drives.
            return real

    def _label(self, index: int) -> str:
        return self.items.files.texts[index] if self.items.files else f"item {index}"


class SameOutput(UsageError, OutputError):
    """The template gives two items one name."""


def size_of_output(path: str) -> int:
    status = os.lstat(path)
    return sum(size for _, size, _ in tree_of(path)) if stat.S_ISDIR(status.st_mode) else status.st_size


def is_in_place(root: str, record: ItemRecord) -> bool:
    try:
        return all(size_of_output(os.path.join(root, name)) == size for name, size in record.outputs.items())
    except OSError:
        return False
