"""Tells the data in a folder from what lies beside it: descriptions, caches, checksums and unfinished outputs."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.errors import InputError
from headrace.formats.example.tfds import tfds_splits
from headrace.formats.splits import Splits, cached_splits, card_splits, keywords_in, named_splits
from headrace.formats.zarr import zarr_stores
from headrace.storage.byte_source import byte_source
from headrace.storage.compression import without_compression
from headrace.storage.documents import PATH, Damaged, Misfit, checked, read_json
from headrace.storage.objects import listing as objects
from headrace.storage.objects.paths import ObjectPath
from headrace.tables.caches import CACHE_PREFIX
from headrace.tables.record_format import RecordFormat, format_by_name, format_named, format_of, format_titles
from headrace.tables.sidecar import read_sidecar

_CACHE = re.compile(rf"{CACHE_PREFIX}.*|cache-[0-9a-f]{{16}}(_\d+_of_\d+)?\.arrow")
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|(md5|sha\d*|check)sums?)(?![._ -]\d+\.json)([._ -].*)?"
    r"|(notice|citation|authors|changelog|requirements)([._ -]\D*)?"
    r"|(.*[._-])?(config|schema|dataset_infos?|dataset_dict|croissant|datapackage|tokenizer)\.json",
    re.IGNORECASE,
)
ANY_CONTENT = (".json", ".txt", ".text", ".bin", ".idx")  # As often a description, or a model, as data.
_SHARD_DESCRIPTION = re.compile(  # What the tools that make tars and TFRecord leave beside them.
    r".*(label|class|synset|vocab|size|stats|info|meta|index|nshards|dataset_type|templates).*\.(json|txt)",
    re.IGNORECASE,
)
_ABOUT_DATA = ("metadata", "meta", "info", "manifest", "stats", "state")
_SHARD_COUNT = re.compile(r"\d+-of-(\d+)")
_KEY = re.compile(rb'"([^"\\]{1,80})"\s*:')
_MOST_LOOKS = 16


class FolderData(NamedTuple):
    splits: Splits
    columns: list[str] | None = None  # Those that a saved data set was set to show.
    notes: Sequence[str] = ()
    unused: Sequence[Path] = ()  # The files that were not taken for data.


def is_cache(name: str) -> bool:
    """Return whether a file is a copy that `cache=` or a `datasets` transform has left beside the data."""
    return bool(_CACHE.fullmatch(name))


def is_description(name: str) -> bool:
    """Return whether a file's name says that it describes data, as a README or a list of checksums does."""
    return bool(_DESCRIPTION.fullmatch(without_compression(name)))


def data_in(folder: Path, stated: RecordFormat | None, config: str | None) -> FolderData:
    """Return the files of data in a folder and below it, by split. A saved `DatasetDict` gives folders."""
    if listed := read_json(folder / "dataset_dict.json", {"splits": [str]}):
        return FolderData({name: [folder / name] for name in listed["splits"]})
    if alone := _saved_dataset(folder):
        return FolderData({"": alone[0]}, alone[1])
    if (not stated or stated.name == "zarr") and (stores := zarr_stores(folder)):
        return FolderData(named_splits({path: path.relative_to(folder).parts for path in stores}))
    files = sorted(_files(folder))
    if shards := tfds_splits(files, stated):
        return FolderData(shards)
    parts = {path: path.relative_to(folder).parts for path in files}
    if splits := card_splits(folder, parts, config):
        return FolderData({name: _data_among(paths, stated) or paths for name, paths in splits.items()})
    if not (data := _data_among(files, stated)):
        raise InputError(
            f"{folder} holds no file whose name says that it is {format_titles()}. Name the files with a pattern, "
            "or pass format= (--format)."
        )
    _check_complete(data)
    left = sorted(set(files) - set(data))
    notes = [f"In {folder}, {len(left):,} of the files were not taken for data, such as {it.name}." for it in left[:1]]
    splits = cached_splits(folder, data) or named_splits({path: parts[path] for path in data})
    return FolderData(splits, None, notes, left)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in walk(folder, _unreadable):
        for name in (name.removesuffix(".partial") for name in folders if name.endswith(".partial")):
            if name not in names and format_by_name(parent / name) and (parent / f"{name}.partial" / "sealed").exists():
                raise InputError(f"{parent / name} is still being moved into place. Wait, or run its job again.")
        folders[:] = [name for name in folders if not name.startswith((".", "_")) and not name.endswith(".partial")]
        if saved := _saved_dataset(parent) if "state.json" in names else None:
            yield from saved[0]
            folders.clear()
            continue
        caches = ("cache-", "tmp") if "dataset_info.json" in names else ()
        yield from (parent / name for name in names if not name.startswith((".", "_", *caches)) and not is_cache(name))


def _data_among(files: Sequence[Path], stated: RecordFormat | None) -> list[Path]:
    """Return the files whose suffixes say that they are data, and any that are shards of the same data."""
    if not stated and (archives := {path for path in files if getattr(format_by_name(path), "is_archive", False)}):
        others = _data_among([path for path in files if path not in archives], None)
        are_shards = all(_is_marked(path) or ".tfrec" in path.name for path in archives)
        are_about_them = all(are_shards and _SHARD_DESCRIPTION.fullmatch(path.name) for path in others)
        return sorted(archives) if are_about_them else others
    known = [path for path in files if format_by_name(path)]
    plain = [path for path in known if not without_compression(path.name).lower().endswith(ANY_CONTENT)]
    doubtful = [path for path in files if not is_description(path.name)]
    if stated:
        data = [path for path in {*plain, *doubtful} if stated.has_name(path.name)] or doubtful
    else:
        unsure = [path for path in doubtful if format_by_name(path)]
        data = _shards_beside(plain, unsure) or plain or _likeliest(unsure)
    taken, looks = set(data), 0
    names = {(path.parent, name) for path in data for name in (path.name.lower(), _stem(path))}
    patterns = {(folder, _pattern(name)) for folder, name in names}
    has_json = any(format_by_name(path) is format_named("jsonl") for path in data[:1])
    for path in (each for each in doubtful if data and each not in taken):
        named, stem = format_by_name(path), _stem(path)
        if (path.parent, stem) in names or (stated and named and named.name != stated.name):
            continue  # It goes with a file of data, as its checksum or its index does.
        is_json = has_json and named is format_named("jsonl")
        if (path.parent, _pattern(stem)) in patterns or (is_json and _has_rows_like(path, data[0])):
            taken.add(path)
        elif not path.suffix and (looks := looks + 1) <= _MOST_LOOKS and _is_like(path, data[0]):
            taken.add(path)
            patterns.add((path.parent, _pattern(stem)))
    return sorted(taken)


def _shards_beside(plain: Sequence[Path], files: Sequence[Path]) -> list[Path]:
    """Return files of a doubtful suffix that are named as shards or splits, where none of a surer suffix is."""
    if not plain or any(_is_marked(path) for path in plain):
        return []
    others = [path for path in plain if _stem(path) not in _ABOUT_DATA]
    kinds = set(map(format_by_name, others))
    files = [path for path in sorted({*files} - {*plain}) if format_by_name(path) not in kinds]
    if counted := [path for path in files if _SHARD_COUNT.search(path.name)]:
        return counted
    shards = [path for path in files if _is_marked(path) and ".json" in path.suffixes]
    if len(shards) == 1 and not keywords_in(shards[0].name):
        return []
    if shards and others:
        raise InputError(
            f"{shards[0]} and {others[0]} may each be the data. Choose one kind, with a pattern or format=."
        )
    return shards


def _is_marked(path: Path) -> bool:
    return _pattern(_stem(path)) != _stem(path) or bool(_SHARD_COUNT.search(path.name) or keywords_in(path.name))


def _likeliest(files: Sequence[Path]) -> list[Path]:
    """Return the data among files whose suffixes leave that open. Numbered shards and splits come before the rest."""
    marked = [path for path in files if _is_marked(path)] or files
    kinds = {format_by_name(path) for path in [each for each in marked if each.name.lower() != "notes.txt"] or marked}
    data = [path for path in files if format_by_name(path) in kinds]
    described = [path for path in data if _stem(path) not in _ABOUT_DATA]
    return described or data


def _stem(path: Path) -> str:
    return os.path.splitext(without_compression(path.name.lower()))[0]


def _pattern(name: str) -> str:
    """Return what the names of one set of shards have in common."""
    return re.sub(r"\d+", "#", name)


def _has_rows_like(path: Path, shard: Path) -> bool:
    """Return whether a JSON file begins with mostly the same keys as a shard of JSON Lines does."""
    from headrace.formats.text.streams import opened

    ours, theirs = (set(_KEY.findall(opened(byte_source(each)).read(1 << 16))[:8]) for each in (path, shard))
    return 2 * len(ours & theirs) > len(ours)


def _is_like(path: Path, shard: Path) -> bool:
    """Return whether a file's first bytes show a shard's format, as those of Hive's nameless files do."""
    with contextlib.suppress(InputError):
        return format_of(path) is format_by_name(shard)
    return False


def _check_complete(data: Sequence[Path]) -> None:
    """Refuse a folder that holds a shard twice, or lacks one that a write of ours has made."""
    seen: dict[tuple[Path, str], Path] = {}
    for path in data:
        if (other := seen.setdefault((path.parent, without_compression(path.name)), path)) is not path:
            raise InputError(
                f"{path} and {other.name} beside it would give each row twice. Choose one kind, with a pattern."
            )
        if "00000" in path.name and (written := read_sidecar(path)):
            if gone := [name for name in written[1] if not path.with_name(Path(name).name).exists()]:
                raise InputError(
                    f"{path.with_name(Path(gone[0]).name)} was written with {path.name}, and is missing. "
                    "Restore it, or read the files that are left with a pattern."
                )


def missing_shards(paths: Sequence[Path]) -> Iterator[str]:
    """Yield a sentence for each set of shards whose names count more of them than there are."""
    matches = ((path, _SHARD_COUNT.search(path.name)) for path in paths)
    sets = Counter((path.parent / path.name[: found.start()], int(found[1])) for path, found in matches if found)
    for (start, wanted), present in sets.items():
        if present < wanted:
            yield f"Of the {wanted:,} shards {start}*, only {present:,} are there, and are read."


def _saved_dataset(folder: Path) -> tuple[list[Path], list[str] | None] | None:
    """Return the files and shown columns that `save_to_disk` wrote. Other Arrow files there are later caches."""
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


def walk(folder: Path, on_error: Callable[[OSError], None] | None) -> Iterator[tuple[Path, list[str], list[str]]]:
    if isinstance(folder, ObjectPath):
        yield from objects.walk(folder)
    else:
        for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=on_error is not None):
            yield Path(parent), folders, names


def _unreadable(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
