"""Finds the files that a source names, and their format."""

import glob
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.errors import InputError, UsageError
from headrace.storage.documents import PATH, Damaged, Misfit, checked, read_json
from headrace.storage.objects import listing as objects
from headrace.storage.objects.paths import ObjectPath, locate
from headrace.storage.objects.store import concurrently
from headrace.storage.urls import is_url
from headrace.tables.caches import CACHE_PREFIX
from headrace.tables.record_format import RecordFiles, format_by_name, format_named, format_of, format_titles
from headrace.tables.sidecar import read_sidecar


def find(sources: Sequence[str | os.PathLike[str]], storage_options: Mapping[str, Any] | None = None) -> RecordFiles:
    """Return the files that these paths, patterns and URLs name, which must all have one format."""
    paths, columns, notes = list[Path](), None, list[str]()
    places = [locate(each, storage_options) if is_url(each) else os.path.expanduser(each) for each in sources]
    if (remote := {isinstance(place, ObjectPath) for place in places}) == {True, False}:
        raise UsageError("The list holds both URLs and local paths. Give one kind, or combine two sources with mix.")
    for matches in concurrently(_matches, places) if True in remote else map(_matches, places):
        for path in matches:
            if not path.is_dir():
                paths.append(path)
            elif saved := _saved_dataset(path):
                paths += saved[0]
                columns = saved[1]
            else:
                paths += _folder(path, notes)
    if not paths:  # A saved data set with no rows has no files.
        return RecordFiles(format_named("arrow"), ())
    kinds = {
        format_of(path): path for path in reversed(objects.telling(paths, format_by_name) if True in remote else paths)
    }
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{second} and {first} are different kinds of file. Choose one kind, with a pattern or a list."
        )
    return RecordFiles(next(iter(kinds)), tuple(paths), columns, tuple(notes))


def looks_like_records(path: Path) -> bool:
    """Return whether it holds records rather than a recording, whose folder may well hold JSON and `.npy` files too."""
    if path.is_dir():
        names = (Path(name) for _, _, names in _walk(path, None) for name in names)
        suffixes = {name.suffix.lower(): format_by_name(name) for name in itertools.islice(names, 10_000)}
        recorded = path.suffix == ".zarr" or not suffixes.keys().isdisjoint((".bin", ".dat", ".raw", ".cbin", ".meta"))
        return (path / "dataset_dict.json").exists() or (not recorded and any(suffixes.values()))
    if not path.exists():
        return glob.has_magic(str(path)) or format_by_name(path) is not None
    try:
        return bool(format_of(path)) and not path.name.endswith((".bin.json", ".dat.json", "binary.json"))
    except InputError:
        return False


def _matches(place: str | Path) -> list[Path]:
    name, found = str(place), list[Path]()
    if isinstance(place, ObjectPath):
        if (exact := objects.named(place)) is not None:
            return [exact]
        found += objects.matching(place)
    elif name and os.path.lexists(name):
        return [Path(name).absolute()]
    elif not glob.has_magic(name):
        raise InputError(f"{name or 'An empty path'} does not exist.")
    else:
        found += (Path(each).absolute() for each in glob.glob(name, recursive=True))
    found = [path for path in sorted(found) if not path.name.startswith(("_", CACHE_PREFIX)) and not _unfinished(path)]
    if "**" in name:
        found = [path for path in found if not path.is_dir()]
    if not found:
        raise InputError(
            f"No file matches {name}" + ("." if os.path.isabs(name) or is_url(name) else f" in {Path.cwd()}.")
        )
    return found


def _unfinished(path: Path) -> bool:
    return any(each.suffix == ".partial" for each in path.parents) or (path.suffix == ".partial" and path.is_dir())


def _saved_dataset(folder: Path) -> tuple[list[Path], list[str] | None] | None:
    """Return the files and shown columns that `save_to_disk` wrote. Other Arrow files there are later caches."""
    if splits := read_json(folder / "dataset_dict.json", {"splits": [str]}):
        names = ", ".join(str(folder / split) for split in splits["splits"])
        raise InputError(f"{folder} holds several splits. Name one: {names}.")
    state = read_json(folder / "state.json")
    if not (isinstance(state, dict) and "_data_files" in state):
        if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            raise InputError(
                f"{folder / 'state.json'} is damaged, so the data set's files are not known. Save it again."
            )
        return None
    try:
        checked(state, {"_data_files": [{"filename": PATH}], "_format_columns?": ([str], None)})
    except Misfit as misfit:
        raise Damaged(folder / "state.json", misfit, "Save the data set again.") from None
    files = [folder / each["filename"] for each in state["_data_files"]]
    return files, None if state.get("_output_all_columns") else state.get("_format_columns") or None


def _folder(folder: Path, notes: list[str]) -> list[Path]:
    found, others = list[Path](), list[Path]()
    for parent, folders, names in _walk(folder, _unreadable):
        for name in (name.removesuffix(".partial") for name in folders if name.endswith(".partial")):
            if name not in names and format_by_name(parent / name) and (parent / f"{name}.partial" / "sealed").exists():
                raise InputError(f"{parent / name} is still being moved into place. Wait, or run its job again.")
        folders[:] = [name for name in folders if not name.startswith((".", "_")) and not name.endswith(".partial")]
        if saved := _saved_dataset(parent) if "state.json" in names else None:
            found += saved[0]
            folders.clear()
            continue
        for path in (parent / name for name in names if not name.startswith((".", "_", CACHE_PREFIX))):
            (found if format_by_name(path) else others).append(path)
    data = sorted([path for path in found if path.suffix.lower() != ".json"] or found)  # Beside data, it describes it.
    if not data:
        raise InputError(
            f"{folder} holds no file whose name says that it is {format_titles()}. Name the files with a pattern."
        )
    for path in data:
        if "00000" in path.name and (written := read_sidecar(path)):
            if gone := [name for name in written[1] if not path.with_name(Path(name).name).exists()]:
                raise InputError(
                    f"{path.with_name(Path(gone[0]).name)} was written with {path.name}, and is missing. "
                    "Restore it, or read the files that are left with a pattern."
                )
    if left := sorted({*found, *others} - set(data)):
        notes.append(f"In {folder}, {len(left):,} of the files were not taken for data, such as {left[0].name}.")
    if any("=" in part for part in data[0].relative_to(folder).parent.parts):
        notes.append(f"The folders in {folder} are named like partitions. Their names do not become columns.")
    return data


def _walk(folder: Path, on_error: Callable[[OSError], None] | None) -> Iterator[tuple[Path, list[str], list[str]]]:
    if isinstance(folder, ObjectPath):
        yield from objects.walk(folder)
    else:
        for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=on_error is not None):
            yield Path(parent), folders, names


def _unreadable(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
