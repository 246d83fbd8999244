"""Judges what is in an output's place: the finished output itself, something to replace, or something to refuse."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from headrace.checkpoint.sink import Fingerprint, Sink, Stored
from headrace.checkpoint.staging import SUFFIX
from headrace.errors import OutputError, UsageError
from headrace.storage import revalidation
from headrace.storage.urls import is_object

OVERWRITE = "overwrite=True (--overwrite)"


def refuse_inputs(sink: Sink[Any], staging: Path, inputs: Iterable[Path], *, whole_folders: bool = True) -> None:
    """Raise if the output would replace an input, under any name. Each input and each output is looked at once.

    With `whole_folders`, an input that is a folder may not hold the output either.
    """
    path = sink.path
    ours = [each for each in revalidation.beside(path, [*sink.names, staging.name]) if inputs and each.exists()]
    marks, folders = set(map(_mark, ours)), [each.resolve() for each in ours if each.is_dir()]
    for source in (each for each in (inputs if ours else ()) if is_object(each) == is_object(path)):
        if _mark(source) in marks or (folders and any(map(source.resolve().is_relative_to, folders))):
            if source.exists():
                raise OutputError(f"Writing {path} would replace the input {source}. Choose another output.")
    for source in (each for each in (inputs if whole_folders else ()) if is_object(each) == is_object(path)):
        if source.is_dir() and path.is_relative_to(source.resolve()):
            raise OutputError(f"{path} lies inside the input {source}. Choose another output.")
    if not is_object(path) and path.is_dir() and (path.samefile(os.curdir) or os.path.ismount(path)):
        raise OutputError(f"{path} is in use as a folder. Name an output in it, such as {path / 'clean'}.")


def refuse_overlap(sinks: Sequence[Sink[Any]]) -> None:
    """Raise if two outputs of one call would write the same file, or one would lie inside another."""
    taken: dict[Path, Sink[Any]] = {}
    for sink in sinks:
        for name in (*sink.names, sink.path.name + SUFFIX):
            if (other := taken.setdefault(sink.path.with_name(name), sink)) is not sink:
                raise UsageError(f"{other.path} and {sink.path} would both write {name}. Name one otherwise.")
    for sink, other in itertools.permutations(sinks, 2):  # Shards are not listed before they are made.
        if sink.path.parent == other.path.parent and sink.has_name(other.path.name):
            raise UsageError(f"{sink.path} and {other.path} would both write {other.path.name}. Name one otherwise.")
    for sink in sinks:
        if outer := next((taken[folder] for folder in sink.path.parents if folder in taken), None):
            raise UsageError(f"{sink.path} lies inside the output {outer.path}. Put it beside that one.")


def is_own_path(sink: Sink[Any], real_path: Callable[[str], str], path: str) -> bool:
    """Return whether a path leads to the output, to one of its companions, or into its staging folder."""
    if is_object(sink.path):
        return False
    real, folder = real_path(path), os.path.join(sink.path.parent, "")
    if not real.startswith(folder):
        return False
    name = real[len(folder) :].partition(os.sep)[0]
    return name == sink.path.name + SUFFIX or sink.has_name(name)


def finished_there(
    sink: Sink[Any], differences: Callable[[Fingerprint], str], *, overwrite: bool, replacing: bool
) -> Stored | None:
    """Return the job's finished output, or None where the job may be written.

    `differences` says how another job differs from it. `replacing` says that it was begun over what is there.
    """
    path = sink.path
    present = list(filter(_occupied, revalidation.present_beside(path, sink.names)))
    for folder in (each for each in present if each.is_dir()):
        if strangers := sink.strangers() if folder == path else revalidation.names(folder):
            if not overwrite and (stored := sink.stored()) and not differences(stored.fingerprint):
                continue  # Nothing is to be replaced.
            raise OutputError(
                f"{folder} holds other files, such as {strangers[0]}, and so is never replaced. "
                "Move them, or name a new output."
            )
    if special := [each for each in present if not each.is_dir() and not each.is_file()]:
        raise OutputError(f"{special[0]} is not an ordinary file, and is never replaced. Choose another output.")
    if overwrite or replacing or not present:
        return None
    way_out = f"Choose another name, or pass {OVERWRITE} to replace it."
    if not (stored := sink.stored()):
        raise OutputError(f"{present[-1]} already exists, and is not an output that Headrace finished. {way_out}")
    if path not in present:
        return None  # Companions of an output of ours that has since been deleted.
    if changed := differences(stored.fingerprint):
        raise OutputError(f"{path} already exists, from another job: {changed}. {way_out}")
    if stored.damage:
        raise OutputError(f"{path} is this job's output, but {stored.damage}. Pass {OVERWRITE} to write it again.")
    return stored


def differences(ours: Fingerprint, other: Fingerprint) -> str:
    changed = [name for name in {**ours, **other} if ours.get(name) != other.get(name)]
    hint = " (a function counts with the values that it reads, unless it has a version=)" * (changed == ["steps"])
    return f"its {' and '.join(changed)} changed{hint}" if changed else ""


def _occupied(path: Path) -> bool:
    """Return whether a path holds anything. An empty folder, as from a `mkdir` beforehand, does not."""
    return is_object(path) or not (path.is_dir() and not any(path.iterdir()))


def _mark(path: Path) -> object:
    """Return what all the names of one file have in common."""
    if is_object(path):
        return path.resolve()
    try:
        status = path.stat()
    except (OSError, ValueError):
        return path
    return status.st_dev, status.st_ino
