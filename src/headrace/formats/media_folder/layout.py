"""Reads splits and classes from the names of the folders that hold images or audio.

A class may well be called "train" or "test_tube", so one folder's name never makes a split. The folders of one depth
decide together.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import InputError, UsageError
from headrace.formats.media_folder.listing import (
    ListedFolder,
    MediaListing,
    common_depth,
    file_count,
    list_folder,
    may_hold_media,
)
from headrace.formats.splits import ALL, UNNAMED, CardRule, card_rule, chosen_names, is_keyword, keywords_in
from headrace.storage.objects.paths import ObjectPath
from headrace.tables.read_options import ReadOptions
from headrace.units import count

_FolderSplits = dict[str, list[ListedFolder]]
_MOST_FOLDERS_FOR_A_SPLIT = 4  # Among more than so many, a folder that is called "train" is a class.


@dataclass(frozen=True)
class MediaFiles:
    """The images or the audio of one split, in the order of their rows."""

    root: Path
    kind: str
    folders: Sequence[ListedFolder]
    labels: Sequence[int] = ()  # Each folder's.
    classes: list[str] | None = None
    metadata: Sequence[tuple[str, ...]] = ()  # The tables that give the rows, if there are any.
    other_splits: Sequence[ListedFolder] = ()  # Files that those tables may name, and whose rows are left out.
    options: ReadOptions = ReadOptions()  # noqa: RUF009
    notes: Sequence[str] = ()


def arranged(
    listing: MediaListing, split: str | None, config: str | None, options: ReadOptions, *, is_picked: bool = False
) -> MediaFiles:
    """Return one split's files with their labels.

    With `is_picked`, the user has named each file. All are then read in that order, unless a split is chosen.
    """
    root = listing.root
    splits, depths = _divided(listing, None if is_picked and not config else card_rule(root, config))
    if list(splits) == [UNNAMED] and split is not None and (own := keywords_in(root.name)):
        splits = dict.fromkeys(own, splits[UNNAMED])
    splits = dict(sorted(splits.items()))
    names = chosen_names(splits, ALL if is_picked and split is None else split, root, _in_words)
    chosen = _unique(folder for name in names for folder in splits[name])
    if tables := [each for each in listing.metadata if any(_describes(each, folder) for folder in chosen)]:
        taken = set(map(id, chosen))
        others = [each for each in _unique(*splits.values()) if id(each) not in taken]
        others = [folder for folder in others if any(_describes(table, folder) for table in tables)]
        return MediaFiles(root, listing.kind, chosen, (), None, tables, others, options, listing.notes)
    if stated := list(options.stated()):
        raise UsageError(f"{root} is read as {listing.kind} files, for which {stated[0]}= means nothing. Leave it out.")

    def class_of(folder: ListedFolder) -> str | None:
        return next((part for depth, part in enumerate(folder.parts) if depth not in depths), None)

    classes = _classes({name: _classes_among(folders, class_of) for name, folders in splits.items()})
    classes = _with_classes_of_sibling(listing, classes) if classes and len(splits) == 1 else classes
    notes, numbers = list(listing.notes), {name: number for number, name in enumerate(classes)}
    if not is_picked:  # As torchvision sorts them, one split after another.
        turns = {id(folder): turn for turn, name in enumerate(names) for folder in splits[name]}
        chosen.sort(key=lambda it: (turns[id(it)], numbers.get(class_of(it) or "", -1), "/".join(it.parts)))
    elif split in (None, ALL):
        chosen = list(listing.folders)
    labelled = [folder for folder in chosen if class_of(folder) in numbers]
    has_labels = all(numbers.keys() & _classes_among(splits[name], class_of) for name in names)
    if not has_labels or (is_picked and len(labelled) < len(chosen)):
        if labelled:
            notes.append(f"In {root}, too many of the files are in no class's folder, so the rows have no label.")
        return MediaFiles(root, listing.kind, chosen, notes=notes)
    if loose := [folder for folder in chosen if class_of(folder) not in numbers]:
        notes.append(f"In {root}, files that are in no class's folder were left out: {_in_words(loose)}.")
    labels = [numbers[class_of(folder) or ""] for folder in labelled]
    return MediaFiles(root, listing.kind, labelled, labels, classes, notes=notes)


def _divided(listing: MediaListing, rule: CardRule | None) -> tuple[_FolderSplits, set[int]]:
    """Return the splits, and the depths at which a folder's name is no class's."""
    folders = listing.folders
    if rule and (splits := _by_card(folders, rule)):
        depth = min(_shared_depth(each) for each in splits.values())
        return splits, set(range(depth))
    shared = _shared_depth(folders)
    for depth in (shared, shared + 1):
        if _are_splits(folders, depth, is_top=depth == shared):
            splits = {}
            for folder in folders:
                name = folder.parts[depth] if len(folder.parts) > depth else UNNAMED
                for each in sorted(keywords_in(name)) or [name]:
                    splits.setdefault(each, []).append(folder)
            inner = min((_shared_depth(each) for each in splits.values() if len(each) > 1), default=0)
            return splits, set(range(max(inner, depth + 1))) if depth == shared else {*range(shared), depth}
    if own := {split for part in folders[0].parts[:shared] if is_keyword(part) for split in keywords_in(part)}:
        return {split: list(folders) for split in own}, set(range(shared))
    return _by_file_names(folders) or {UNNAMED: list(folders)}, set(range(_shared_depth(folders, keeps_last=True)))


def _shared_depth(folders: Sequence[ListedFolder], *, keeps_last: bool = False) -> int:
    """Return how many folders lie above all of these. With `keeps_last`, one that holds them alone may be a class."""
    depth = common_depth([folder.parts for folder in folders])
    return max(0, depth - 1) if keeps_last and all(len(each.parts) == depth for each in folders) else depth


def _are_splits(folders: Sequence[ListedFolder], depth: int, *, is_top: bool) -> bool:
    names = {folder.parts[depth] for folder in folders if len(folder.parts) > depth}
    if all(map(keywords_in, names)):
        return len(names) > 1 or (bool(names) and is_top)
    exact = set(filter(is_keyword, names))
    is_nested = not any(len(folder.parts) == depth + 1 and folder.parts[depth] in exact for folder in folders)
    are_few = len(names) <= _MOST_FOLDERS_FOR_A_SPLIT * len(exact)
    if len({split for name in exact for split in keywords_in(name)}) > 1:
        return are_few or (is_top and is_nested)
    return are_few and is_top and is_nested


def _by_card(folders: Sequence[ListedFolder], rule: CardRule) -> _FolderSplits:
    splits: _FolderSplits = {}
    for folder in folders:
        places = {Path(name): at for at, name in enumerate(map(os.fsdecode, folder.names))}
        for split, paths in (rule({path: (*folder.parts, path.name) for path in places}) or {}).items():
            own = folder if len(paths) == len(places) else folder.subset(sorted(places[path] for path in paths))
            splits.setdefault(split, []).append(own)
    return splits


def _by_file_names(folders: Sequence[ListedFolder]) -> _FolderSplits | None:
    """Return the splits that the files' names speak of, if each speaks of one and there are several."""
    splits: _FolderSplits = {}
    for folder in folders:
        places = dict[str, list[int]]()
        for at, name in enumerate(folder.names):
            if len(own := keywords_in(os.fsdecode(name))) != 1:
                return None
            places.setdefault(own.pop(), []).append(at)
        for split, indices in places.items():
            splits.setdefault(split, []).append(folder.subset(indices))
    return splits if len(splits) > 1 else None


def _classes_among(folders: Sequence[ListedFolder], class_of: Callable[[ListedFolder], str | None]) -> set[str]:
    """Return the classes of a split. It has none if most of its files lie outside their folders."""
    loose = file_count(folder for folder in folders if class_of(folder) is None)
    return set() if 2 * loose > file_count(folders) else set(filter(None, map(class_of, folders)))


def _classes(of_splits: Mapping[str, set[str]]) -> list[str]:
    """Return the training split's classes in order, and after them those that only other splits have.

    A split with one folder of another name, such as test/unknown/, has no labels.
    """
    first = of_splits.get("train") or set()
    later = [names for names in of_splits.values() if len(names) > 1 or not first]
    return sorted(first) + sorted(set().union(*later) - first)


def _with_classes_of_sibling(listing: MediaListing, classes: list[str]) -> list[str]:
    """Return the classes of a split's folder that was named alone, numbered as in the training folder beside it."""
    root = listing.root
    if not keywords_in(root.name) - {"train"}:
        return classes
    with contextlib.suppress(OSError, InputError):  # The user may have access to this folder alone.
        for train in (root.parent / name for name in _subfolders(root.parent) if keywords_in(name) == {"train"}):
            if set(classes) & set(names := _subfolders(train)):
                first = {name for name in names if name in classes or list_folder(train / name, listing.kind)}
                return sorted(first) + sorted(set(classes) - first)
    return classes


def _subfolders(folder: Path) -> list[str]:
    if isinstance(folder, ObjectPath):
        names = [name for name, entry in folder.store.listing(folder.key, deep=False).items() if name and not entry]
    else:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir()]
    return sorted(filter(may_hold_media, names))


def _describes(table: tuple[str, ...], folder: ListedFolder) -> bool:
    return folder.parts[: len(table) - 1] == table[:-1]


def _unique(*groups: Iterable[ListedFolder]) -> list[ListedFolder]:
    return list({id(folder): folder for group in groups for folder in group}.values())


def _in_words(folders: Sequence[ListedFolder]) -> str:
    return f"{count(file_count(folders), 'file')}, such as {next(folders[0].paths())}"
