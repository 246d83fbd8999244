"""Lists the images or the audio under a folder, and tells such a folder from one of tables.

A listing may hold millions of files, so it keeps each folder's names in one string of bytes, and makes no `Path`.
"""

import array
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.errors import InputError
from headrace.formats.folders import ANY_CONTENT, is_cache, is_description
from headrace.storage.byte_source import byte_source
from headrace.storage.compression import without_compression
from headrace.storage.local import file_system, is_remote
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.store import AT_ONCE, Entry, concurrently
from headrace.tables.record_format import formats

SUFFIXES = {
    "image": (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm",
              ".pbm", ".pnm", ".jp2", ".avif"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".au", ".caf", ".w64", ".rf64",
              ".m4a"),
}  # fmt: skip
_KIND_OF = {suffix[1:].encode(): kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}
_NAMES_MEDIA = re.compile(rb"\.(%b)\b" % b"|".join(_KIND_OF), re.IGNORECASE)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TOOLS_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "lost+found")
_DOWNLOADS = (".zip", ".tar", ".tgz", ".h5", ".hdf5")  # What was unpacked, or a model, is often left beside media.
_JSON_LINES = re.compile(rb"[^\n{\[]*\{[^\n]*\}\s*\n\{")
_HEAD_BYTES, _FOOTER_BYTES = 1 << 16, 1 << 20
_MOST_STRAYS = 3  # No more pictures than this, beside text, are taken to illustrate the text.
_MOST_FOLDERS_OF_TEXT = 256  # After so many with no media among them, the search ends.
_MOST_LOOKS = 16


class PackedNames:
    """A list of byte strings, which takes four bytes for each beyond their own."""

    __slots__ = ("_bounds", "joined")

    def __init__(self, names: Sequence[bytes] = ()) -> None:
        # `join` takes 80 bytes for each part while it works.
        self.joined = b"".join(b"".join(names[at : at + 4096]) for at in range(0, len(names), 4096))
        self._bounds = array.array("I", itertools.accumulate(map(len, names), initial=0))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.joined[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[bytes]:
        return (self.joined[start:stop] for start, stop in itertools.pairwise(self._bounds))

    @property
    def nbytes(self) -> int:
        return len(self.joined) + 4 * len(self._bounds)


class ListedFolder(NamedTuple):
    """The files of one kind that lie directly in one folder. Unless the user has listed them, they are sorted."""

    parts: tuple[str, ...]  # Of its path below the listing's root.
    names: PackedNames
    versions: PackedNames  # In object storage, each file's size and version, with a space between them.

    @property
    def prefix(self) -> str:
        """What precedes a name in its file's path below the root."""
        return "".join(f"{part}/" for part in self.parts)

    def paths(self) -> Iterator[str]:
        return map(self.prefix.__add__, map(os.fsdecode, self.names))

    def entry(self, index: int) -> Entry | None:
        if not self.versions:
            return None
        size, _, version = self.versions[index].decode().partition(" ")
        return Entry(int(size), 0, version)

    def subset(self, indices: Sequence[int]) -> "ListedFolder":
        versions = PackedNames([self.versions[index] for index in indices]) if self.versions else self.versions
        return ListedFolder(self.parts, PackedNames([self.names[index] for index in indices]), versions)


class MediaListing(NamedTuple):
    root: Path
    kind: str  # "image" or "audio".
    folders: Sequence[ListedFolder]
    metadata: Sequence[tuple[str, ...]] = ()  # The parts of each table's path below the root.
    notes: Sequence[str] = ()


@dataclass
class _Contents:
    """What one folder holds."""

    parts: tuple[str, ...]
    inodes: tuple[tuple[int, int], ...] = ()  # Its own and those of the folders above it, to notice a loop of links.
    subfolders: list[str] = field(default_factory=list)
    media: dict[str, ListedFolder] = field(default_factory=dict)
    metadata: list[str] = field(default_factory=list)
    has_table: bool = False
    has_text: bool = False
    lone_texts: int = 0  # Files that may be data, and do not share their stem with an image or a sound.
    json_files: list[str] = field(default_factory=list)  # The first few of those that are JSON.


def kind_of(name: str) -> str | None:
    """Return "image" or "audio" if a file's name says that it is one."""
    return _KIND_OF.get(os.fsencode(os.path.splitext(name)[1][1:].lower()))


def file_count(folders: Iterable[ListedFolder]) -> int:
    return sum(len(folder.names) for folder in folders)


def common_depth(paths: Sequence[tuple[str, ...]]) -> int:
    """Return how many leading parts the paths share."""
    first, last = min(paths), max(paths)
    return next((depth for depth, part in enumerate(first) if part != last[depth]), len(first))


def below(root: Path, parts: Iterable[str]) -> Path:
    return functools.reduce(lambda path, part: path / part, parts, root)


def waits_for_server(path: Path) -> bool:
    return isinstance(path, ObjectPath) or is_remote(file_system(path))


def list_folder(root: Path, stated: str | None) -> MediaListing | None:
    """Return the media under a folder, or None if it has none. Unless a kind is stated, it is also None for tables.

    The folders of one depth are listed at the same time. The search ends as soon as it finds a table.
    """
    found, waiting = list[_Contents](), [_Contents(())]
    scan, has_media, has_metadata, texts = functools.partial(_scan, root), False, False, 0
    while waiting:
        size = len(waiting) if has_media else AT_ONCE
        scanned, waiting = concurrently(scan, waiting[:size]), waiting[size:]
        found += scanned
        has_media |= any(each.media for each in scanned)
        has_metadata |= any(each.metadata for each in scanned)
        texts += sum(each.has_text for each in scanned)
        has_table = any(each.has_table for each in scanned) or (texts > _MOST_FOLDERS_OF_TEXT and not has_media)
        if has_table and not (stated or has_metadata):
            return None
        waiting += (_Contents((*each.parts, name), each.inodes) for each in scanned for name in each.subfolders)
    listing = _listing(root, found, stated)
    return listing if not listing or stated or has_metadata or _outweighs_text(listing, found) else None


def list_paths(paths: Sequence[Path], stated: str | None) -> MediaListing | None:
    """Return files that were named outright as a listing of the folder that holds them all, if all are media."""
    if not all(kind_of(path.name) for path in paths) or paths[0].is_dir():
        return None
    depth = common_depth([path.parts[:-1] for path in paths])
    if not depth:
        raise InputError(f"{paths[0]} and {paths[-1]} lie in different buckets. Combine two sources with mix.")
    found = []
    for (parts, kind), run in itertools.groupby(paths, lambda path: (path.parts[depth:-1], kind_of(path.name))):
        inside = list(run)
        if gone := next((path for path in inside if isinstance(path, ObjectPath) and not path.is_file()), None):
            raise InputError(f"{gone} does not exist.")
        entries = (path.entry() for path in inside if isinstance(path, ObjectPath))
        folder = ListedFolder(parts, PackedNames([os.fsencode(path.name) for path in inside]), _versions(entries))
        found.append(_Contents(parts, media={str(kind): folder}))
    if not stated and len({kind for each in found for kind in each.media}) > 1:
        raise InputError(f"{paths[0]} is named with both images and audio. Choose one kind, with a pattern or a list.")
    return _listing(paths[0].parents[len(paths[0].parts) - depth - 1], found, stated)


def _versions(entries: Iterable[Entry | None]) -> PackedNames:
    return PackedNames([f"{entry.size} {entry.version}".encode() for entry in entries if entry])


def _listing(root: Path, found: Sequence[_Contents], stated: str | None) -> MediaListing | None:
    kinds = {kind: [each.media[kind] for each in found if kind in each.media] for kind in SUFFIXES}
    kind = stated or max(kinds, key=lambda kind: file_count(kinds[kind]))
    if not (folders := kinds.pop(kind)):
        return None
    if not stated and any(each.has_name(os.fsdecode(folders[0].names[0])) for each in formats()):
        return None  # A plug-in reads such files.
    notes = [
        f'In {root}, {file_count(left):,} {other} files were left out. format="{other}folder" reads those instead.'
        for other, left in kinds.items()
        if left and not stated
    ]
    metadata = sorted((*each.parts, name) for each in found for name in each.metadata)
    return MediaListing(root, kind, folders, metadata, notes)


def _outweighs_text(listing: MediaListing, found: Sequence[_Contents]) -> bool:
    """Return whether the media are the data, and any text beside them only describes them."""
    if not any(each.has_text for each in found):
        return True
    files = file_count(listing.folders)
    if files <= _MOST_STRAYS or files < 0.9 * sum(each.lone_texts for each in found):
        return False
    doubtful = (below(listing.root, (*each.parts, name)) for each in found for name in each.json_files)
    heads = (byte_source(path).read(0, _HEAD_BYTES) for path in itertools.islice(doubtful, _MOST_LOOKS))
    return not any(map(_JSON_LINES.match, heads))


def _scan(root: Path, contents: _Contents) -> _Contents:
    path, entries = below(root, contents.parts), dict[bytes, Entry | None]()
    if isinstance(path, ObjectPath):
        inside = path.store.listing(path.key, deep=False)
        entries = {os.fsencode(name): entry for name, entry in inside.items() if entry and name}
        names, subfolders = list(entries), [name for name, entry in inside.items() if name and not entry]
    else:
        try:
            status, names, subfolders = path.stat(), [], []
            if (inode := (status.st_dev, status.st_ino)) in contents.inodes:
                return contents
            contents.inodes += (inode,)
            with os.scandir(os.fsencode(path)) as each_entry:
                for entry in each_entry:
                    if entry.is_dir():
                        subfolders.append(os.fsdecode(entry.name))
                    else:
                        names.append(entry.name)
        except OSError as error:
            if not any(part.startswith("_") for part in contents.parts):  # A search for tables never looks there.
                raise InputError(f"Cannot read {path}: {error.strerror}.") from error
            return contents
    if b"zarr.json" in names or b".zarray" in names or (b"state.json" in names and b"dataset_info.json" in names):
        contents.has_table = True
        return contents
    contents.subfolders = sorted(filter(may_hold_media, subfolders))
    _add_files(contents, names, entries, path)
    return contents


def may_hold_media(name: str) -> bool:
    """Return whether a folder of this name is the user's, and not one that a tool has left."""
    return not (name.startswith(".") or name.endswith(".partial") or name in _TOOLS_FOLDERS)


def _add_files(contents: _Contents, names: list[bytes], entries: dict[bytes, Entry | None], folder: Path) -> None:
    by_kind = dict[str | None, list[bytes]]()
    names.sort()
    for name in names:
        if name[0] != ord("."):
            stem, _, suffix = name.rpartition(b".")
            by_kind.setdefault(_KIND_OF.get(suffix.lower()) if stem else None, []).append(name)
    others = by_kind.pop(None, [])
    for kind, own in by_kind.items():
        assert kind
        contents.media[kind] = ListedFolder(contents.parts, PackedNames(own), _versions(map(entries.get, own)))
    if not any(part.startswith("_") for part in contents.parts):
        _add_others(contents, map(os.fsdecode, others), folder)


def _add_others(contents: _Contents, names: Iterable[str], folder: Path) -> None:
    texts, role_of = list[str](), functools.cache(_role)
    for name in names:
        if name in _METADATA and _names_files(folder / name):
            contents.metadata.append(name)
        elif "." in name and name[0] != "_" and (role := role_of(name[name.index(".") :])):
            contents.has_table |= role == "table" and not is_cache(name)
            texts += [name] * (role == "text" and not is_description(name))
    if texts:
        unpaired = {os.fsencode(name).partition(b".")[0] for name in texts}
        unpaired.difference_update(name.partition(b".")[0] for own in contents.media.values() for name in own.names)
        lone = [name for name in texts if os.fsencode(name).partition(b".")[0] in unpaired]
        contents.has_text, contents.lone_texts = True, len(lone)
        contents.json_files = [name for name in lone if name.endswith(".json")][:_MOST_LOOKS]


def _role(suffixes: str) -> Literal["table", "text"] | None:
    """Return whether a name's ending says that the file is a table, or only that it may be one."""
    if not any(each.has_name(f"x{suffixes}") for each in formats()):
        return None
    return "text" if without_compression(f"x{suffixes}").lower().endswith((*ANY_CONTENT, *_DOWNLOADS)) else "table"


def _names_files(table: Path) -> bool:
    """Return whether a table has a column of the names of media files, to judge by its first rows or its footer."""
    source = byte_source(table)
    try:
        if table.suffix == ".parquet":
            return b"file_name" in source.read(max(0, source.size - _FOOTER_BYTES), _FOOTER_BYTES)
        head = source.read(0, _HEAD_BYTES).replace(b"\0", b"")  # UTF-16 then reads as ASCII.
    except OSError as error:
        raise InputError(f"Cannot read {table}: {error.strerror}.") from error
    return b"file_name" in head and bool(_NAMES_MEDIA.search(head))
