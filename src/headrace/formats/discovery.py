"""Finds the files that a source names, and their format."""

import dataclasses
import glob
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.errors import InputError, UsageError
from headrace.formats.folders import data_in, is_cache, missing_shards, walk
from headrace.formats.media_folder.layout import MediaFiles, arranged
from headrace.formats.media_folder.listing import SUFFIXES, MediaListing, kind_of, list_folder, list_paths
from headrace.formats.splits import UNNAMED, chosen_split, keywords_in, named_splits
from headrace.formats.zarr import zarr_stores
from headrace.storage.objects import listing as objects
from headrace.storage.objects.paths import ObjectPath, locate
from headrace.storage.objects.store import concurrently
from headrace.storage.urls import is_object, is_url
from headrace.tables.partitions import Partitions, partition_of
from headrace.tables.read_options import ReadOptions
from headrace.tables.record_format import (
    RecordFiles,
    RecordFormat,
    TableFormat,
    format_by_name,
    format_named,
    format_of,
)

_NO_OPTIONS = ReadOptions()
_MEDIA_FORMATS = {"imagefolder": "image", "audiofolder": "audio"}


def find(
    sources: Sequence[str | os.PathLike[str]],
    storage_options: Mapping[str, Any] | None = None,
    *,
    split: str | None = None,
    config: str | None = None,
    format: str | None = None,
    options: ReadOptions = _NO_OPTIONS,
) -> RecordFiles | MediaFiles:
    """Return the images or the audio that these paths, patterns and URLs name, or else the files of records."""
    places, stated = _places(sources, storage_options), _MEDIA_FORMATS.get(str(format).lower())
    may_be_media = bool(stated or format is None)
    if may_be_media and len(places) == 1 and (listing := _media_in(places[0], stated)):
        return arranged(listing, split, config, options)
    matches = concurrently(_matches, places) if isinstance(places[0], ObjectPath) else list(map(_matches, places))
    named = [path for found in matches for path in found]
    if may_be_media and (listing := list_paths(named, stated)):
        return arranged(listing, split, config, options, is_picked=True)
    is_plural = len(places) > 1 or glob.has_magic(str(places[0]))
    if may_be_media and is_plural and named[0].is_dir() and _media_in(named[0], stated):
        raise UsageError(
            f"{named[0]} is a folder of images or audio, and must be named alone. Name the folder that holds all the "
            "classes and splits, name the files with a pattern, or combine several sources with mix."
        )
    if stated:
        raise InputError(f"{places[0]} holds no {stated} file. Their names end in {', '.join(SUFFIXES[stated])}.")
    return _files_of(places, matches, split, config, format, options)


def _places(sources: Sequence[str | os.PathLike[str]], storage_options: Mapping[str, Any] | None) -> list[str | Path]:
    places = [locate(each, storage_options) if is_url(each) else os.path.expanduser(each) for each in sources]
    if {isinstance(place, ObjectPath) for place in places} == {True, False}:
        raise UsageError("The list holds both URLs and local paths. Give one kind, or combine two sources with mix.")
    return places


def _media_in(place: str | Path, stated: str | None) -> MediaListing | None:
    """Return the listing of a folder of media. An object whose name says what it is costs no request."""
    if not isinstance(place, ObjectPath):
        return list_folder(Path(os.path.abspath(place)), stated) if os.path.isdir(place) else None
    if "://" in place.key or glob.has_magic(place.key) or format_by_name(place):
        return None
    try:
        return list_folder(place, stated)
    except PermissionError:  # It may be an object that can be read, in a bucket that cannot be listed.
        return None


def _files_of(
    places: Sequence[str | Path],
    matches: Sequence[Sequence[Path]],
    split: str | None,
    config: str | None,
    format: str | None,
    options: ReadOptions,
) -> RecordFiles:
    search, is_remote = _Search(None if format is None else format_named(format), split, config), is_object(places[0])
    for place, found in zip(places, matches, strict=True):
        search.add(place, found)
    if not (paths := search.finish(places[0])):  # A saved data set with no rows has no files.
        return RecordFiles(format_named("arrow"), ())
    kind = search.format or _one_format(objects.telling(paths, format_by_name) if is_remote else paths)
    if kind.name == "text" and not search.format and (options.delimiter or options.header is not None):
        kind = format_named("csv")
    partitions = Partitions.of([partition_of(search.parts[path][:-1]) for path in paths], options.types)
    if partitions and options.schema:
        own = [field for field in options.schema if field.name not in partitions.values]
        options = dataclasses.replace(options, schema=pa.schema(own) if own else None)
    if idle := [name for name in options.stated() if not isinstance(kind, TableFormat) or name not in kind.takes]:
        raise UsageError(f"{paths[0]} is read as {kind.title}, for which {idle[0]}= means nothing. Leave it out.")
    if isinstance(kind, TableFormat):
        if (complete := kind.with_companions(paths)) is not paths:
            paths, partitions = list(complete), None
        kind = kind.with_options(options) if options.stated() else kind
    return RecordFiles(kind, tuple(paths), search.columns, tuple(search.notes), partitions)


class _Search:
    """The files that a source's names have given so far."""

    def __init__(self, format: RecordFormat | None, split: str | None, config: str | None) -> None:
        self.format, self._split, self._config = format, split, config
        self.parts: dict[Path, tuple[str, ...]] = {}  # Of each file's path, below the folder that the user named.
        self.columns: list[str] | None = None
        self.notes: list[str] = []
        self._paths: list[Path] = []
        self._named: set[Path] = set()  # Those that were named outright, or by a pattern.

    def add(self, place: str | Path, matches: Sequence[Path]) -> None:
        """Add what one of the user's names stands for."""
        parts = (Path(place).absolute() if isinstance(place, str) else place).parts
        fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        fixed = len(parts) if matches[0].parts == parts else fixed
        for match in matches:
            found = self._in_folder(match, self._split) if (is_folder := match.is_dir()) else [match]
            self._named.update(() if is_folder else found)
            self._paths += found
            self.parts |= {path: path.parts[min(fixed, len(path.parts) - 1) :] for path in found}

    def finish(self, origin: object) -> list[Path]:
        """Return the files. Those that the user has picked are all read, unless a split is chosen among them."""
        if self._config is not None and self._named:
            raise UsageError("config= chooses among the files of a folder. Name the data set's folder.")
        if self._split is None or not self._named:
            return self._paths
        kept = set(chosen_split(named_splits({path: self.parts[path] for path in self._named}), self._split, origin))
        return [path for path in self._paths if path in kept or path not in self._named]

    def _in_folder(self, folder: Path, split: str | None) -> list[Path]:
        splits, columns, notes, unused = data_in(folder, self.format, self._config)
        if split is not None and list(splits) == [UNNAMED] and (own := keywords_in(folder.name)):
            splits = dict.fromkeys(own, splits[UNNAMED])
        chosen = chosen_split(splits, split, folder)
        self.columns, self.notes = columns or self.columns, [*self.notes, *notes, *missing_shards(chosen)]
        if media := next(filter(None, (kind_of(path.name) for path in unused)), None):
            self.notes.append(f'{folder} is read as tables. format="{media}folder" reads its {media} files instead.')
        if left := sorted(set(splits.get(UNNAMED, ())) - set(chosen)):
            self.notes.append(f"In {folder}, {len(left):,} of the files are of no split, such as {left[0].name}.")
        is_dict = (folder / "dataset_dict.json").exists()
        return [path for each in chosen for path in self._in_folder(each, None)] if is_dict else chosen


def _one_format(paths: Sequence[Path]) -> RecordFormat:
    kinds = {format_of(path): path for path in reversed(paths)}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{second} and {first} are different kinds of file. Choose one kind, with a pattern or a list."
        )
    return next(iter(kinds))


def looks_like_records(path: Path) -> bool:
    """Return whether it holds records rather than a recording, whose folder may well hold JSON and `.npy` files too."""
    if path.is_dir() and (stores := zarr_stores(path)):
        return not (stores[0].parent / "traces_seg0").exists()
    if path.is_dir():
        names = (Path(name) for _, _, names in walk(path, None) for name in names)
        suffixes = {
            name.suffix.lower(): format_by_name(name) or kind_of(name.name) for name in itertools.islice(names, 10_000)
        }
        recorded = path.suffix == ".zarr" or not suffixes.keys().isdisjoint((".bin", ".dat", ".raw", ".cbin", ".meta"))
        is_megatron = {".bin", ".idx"} <= suffixes.keys()
        return (path / "dataset_dict.json").exists() or is_megatron or (not recorded and any(suffixes.values()))
    if path.suffix.lower() == ".bin" and not glob.has_magic(str(path)):
        return path.with_suffix(".idx").exists()
    if not path.exists():
        return glob.has_magic(str(path)) or format_by_name(path) is not None
    try:
        return bool(kind_of(path.name) or format_of(path)) and not path.name.endswith(
            (".bin.json", ".dat.json", "binary.json")
        )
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
    elif name and os.path.exists(f"{name}.idx"):  # Megatron names a data set by what its two files' names share.
        return [Path(f"{name}.idx").absolute()]
    elif not glob.has_magic(name):
        raise InputError(f"{name or 'An empty path'} does not exist.")
    else:
        found += (Path(each).absolute() for each in glob.glob(name, recursive=True))
    found = [path for path in sorted(found) if not (path.name[0] == "_" or is_cache(path.name) or _unfinished(path))]
    if "**" in name:
        found = [path for path in found if not path.is_dir()]
    if not found:
        raise InputError(
            f"No file matches {name}" + ("." if os.path.isabs(name) or is_url(name) else f" in {Path.cwd()}.")
        )
    return found


def _unfinished(path: Path) -> bool:
    return any(each.suffix == ".partial" for each in path.parents) or (path.suffix == ".partial" and path.is_dir())
