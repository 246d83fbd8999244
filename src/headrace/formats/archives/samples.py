"""Groups an archive's members into samples, keeps the index of where they lie, and reads samples as rows."""

import abc
import array
import contextlib
import copy
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource
from headrace.storage.disk_cache import cache_folder, read_entry, write_entry
from headrace.storage.objects.store import AT_ONCE, concurrently
from headrace.tables.schemas import chosen

KEY = "__key__"
Row = dict[str, Any]
Member = tuple[str, Sequence[int]]
"""A file's name in an archive, and its place there: an offset, a length, its unpacked size, and a format's own."""

_FORMAT = "headrace-archive-index 1"  # Raise it with any change to how members are listed or grouped.
_KEPT_FROM_BYTES = 1 << 20
_GAP_BYTES, _RUN_BYTES = 16 << 10, 4 << 20  # Members closer than the first are read together, up to the second.
_MOST_SUFFIXES, _MOST_CELLS_FOR_A_MEMBER = 1000, 32
_TABLE_SUFFIXES, _FEW_TABLES = {"csv", "tsv", "jsonl", "ndjson", "parquet", "arrow", "tar"}, 16
_NO_DATA = re.compile(r"^__[^/]*__/|(^|/)(__MACOSX|\.git|\.ipynb_checkpoints|PaxHeaders?(\.\d+)?)/")
_CLUTTER = {"Thumbs.db", "desktop.ini", "README.md", "README.txt", "LICENSE.md", "LICENSE.txt"}


def split_name(name: str) -> tuple[str, str] | None:
    """Return a member's key and its suffix in lower case, or None if it belongs to no sample."""
    while name.startswith(("./", "/")):
        name = name.partition("/")[2]
    folder, slash, file = name.rpartition("/")
    stem, _, suffix = file.partition(".")
    if not stem or not suffix or file in _CLUTTER or (slash and _NO_DATA.search(name)):
        return None
    return folder + slash + stem, suffix.lower()


def _label(content: bytes) -> int | str:
    try:
        return int(content)
    except ValueError:
        return _text(content).strip()


def _text(content: bytes) -> str:
    return content.decode().removeprefix("\ufeff")


def _array(content: bytes) -> NDArray[Any]:
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _label),
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": _array,
}


def decoded(content: bytes, key: str, suffix: str, archive: object) -> Any:
    """Return a member's value, as the last part of its suffix says. Any other content stays bytes."""
    if not (decode := DECODERS.get(suffix.rpartition(".")[2])):
        return content
    try:
        return decode(content)
    except Exception as error:  # NumPy's header is a Python literal, and each step in reading it fails in its own way.
        raise InputError(
            f"{key}.{suffix} in {archive} cannot be decoded: {str(error)[:200].rstrip('.')}. Mend it, or leave "
            f"{suffix!r} out with columns=."
        ) from None


@contextlib.contextmanager
def reading(source: ByteSource) -> Iterator[None]:
    """Turn a read that fails within the `with` block into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from error


@dataclass(frozen=True)
class SampleIndex:
    """Where each sample's members lie. Samples are in the order of their first members."""

    suffixes: list[str]
    notes: list[str]
    places: NDArray[np.int64]  # By sample and suffix. The offset is -1 where a sample lacks the suffix.
    key_bounds: NDArray[np.int64]
    keys: bytes

    @classmethod
    def of(cls, members: Iterable[Member], archive: ByteSource) -> Self:
        """Group members, in any order. A key that comes with all its suffixes again begins another sample."""
        latest, columns, keys = dict[str, int](), dict[str, int](), list[str]()
        held, repeats = list[int](), list[tuple[int, int]]()  # The first has a bit for each suffix of each sample.
        cells, places, left_out = array.array("q"), array.array("q"), list[str]()
        for name, place in members:
            if not (parts := split_name(name)):
                left_out += [name] * (not left_out and not re.search(r"(^|/)(\.[^./]|__)", name))
                continue
            column = columns.setdefault(parts[1], len(columns))
            if column == _MOST_SUFFIXES:
                raise _too_many_suffixes(columns, archive)
            if (sample := latest.get(parts[0])) is None or held[sample] >> column & 1:
                repeats += [] if sample is None else [(sample, len(keys))]
                sample = latest[parts[0]] = len(keys)
                keys.append(parts[0])
                held.append(0)
            held[sample] |= 1 << column
            cells.extend((sample, column))
            places.extend(place)
        if len(keys) * len(columns) > _MOST_CELLS_FOR_A_MEMBER * (count := len(cells) // 2):
            raise _too_many_suffixes(columns, archive)
        if left_out and not keys:
            raise no_samples(archive, left_out[0])
        if odd := [keys[first] for first, again in repeats if held[first] != held[again]]:
            raise InputError(
                f"{archive} holds some files of the sample {odd[0]!r} twice, as after tar -r or -u, so it is unclear "
                "which belong together. Unpack it, and pack it again."
            )
        notes = [f"In {archive.name}, some files are of no sample, such as {name}." for name in left_out]
        notes += [f"In {archive.name}, several samples have the key {keys[at]!r}." for at, _ in repeats[:1]]
        table = np.full((len(keys), len(columns), len(places) // count if count else 3), -1, np.int64)
        table[cells[::2], cells[1::2]] = np.reshape(places, (count, table.shape[2]))
        encoded = [key.encode() for key in keys]
        return cls(list(columns), notes, table, np.cumsum([0, *map(len, encoded)]), b"".join(encoded))

    @classmethod
    def kept(cls, archive: ByteSource, members: Callable[[], Iterable[Member]]) -> Self:
        """Return the index that an earlier run kept for this version of the archive, or make one and keep it."""
        path, version = str(archive.path.absolute()), archive.version()
        if version[0] < _KEPT_FROM_BYTES or not (folder := cache_folder()):
            return cls.of(members(), archive)
        # Named by the path alone, so that a file that is often rewritten leaves one entry.
        entry = folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.archive-index"
        origin = json.dumps([_FORMAT, path, version]).encode()
        if (body := read_entry(entry, origin)) is not None:
            head, _, rest = body.partition(b"\n")
            suffixes, notes, shape = json.loads(head)
            arrays = io.BytesIO(rest)
            places = np.frombuffer(arrays.read(8 * int(np.prod(shape))), np.int64).reshape(shape)
            return cls(suffixes, notes, places, np.frombuffer(arrays.read(8 * shape[0] + 8), np.int64), arrays.read())
        index = cls.of(members(), archive)
        head = json.dumps([index.suffixes, index.notes, index.places.shape]).encode()
        body = b"".join([head, b"\n", index.places.tobytes(), index.key_bounds.tobytes(), index.keys])
        write_entry(entry, body, "An index", origin)
        return index

    def key(self, sample: int) -> str:
        return self.keys[self.key_bounds[sample] : self.key_bounds[sample + 1]].decode()

    def rows(
        self,
        samples: Sequence[int],
        columns: Sequence[str],
        fetch: Callable[[list[Member]], Iterable[bytes]],
        archive: ByteSource,
    ) -> list[Row]:
        """Return samples as rows. `fetch` gives the content of members, which it gets in the order of their offsets."""
        wanted = [(at, suffix) for at, suffix in enumerate(self.suffixes) if suffix in columns]
        rows, cells, blank = list[Row](), list[tuple[list[int], Row, str]](), dict.fromkeys([KEY, *columns])
        for sample in samples:
            rows.append(row := {**blank, KEY: self.key(sample)})
            places = self.places[sample].tolist()
            cells += [(places[at], row, suffix) for at, suffix in wanted if places[at][0] >= 0]
        cells.sort(key=lambda cell: cell[0][0])
        contents = fetch([(f"{row[KEY]}.{suffix}", place) for place, row, suffix in cells])
        for (_, row, suffix), content in zip(cells, contents, strict=True):
            row[suffix] = decoded(content, row[KEY], suffix, archive)
        return rows


def no_samples(archive: object, example: str) -> InputError:
    return InputError(f"{archive} holds no sample, but only files such as {example}. Name each file as KEY.SUFFIX.")


def _too_many_suffixes(suffixes: Collection[str], archive: object) -> InputError:
    return InputError(
        f"The names in {archive} have too many different suffixes to be columns, such as {list(suffixes)[-1]!r}. A "
        "suffix is all that follows a name's first dot. Rename the files, or unpack them and read the folder."
    )


def columns_among(suffixes: Collection[str], samples: int, columns: Sequence[str] | None, first: object) -> list[str]:
    """Return the suffixes to read, given those of all the archives of a source and their number of samples."""
    if suffixes and samples <= _FEW_TABLES and {each.split(".")[-1] for each in suffixes} <= _TABLE_SUFFIXES:
        raise InputError(f"{first} holds .{min(suffixes)} files, and no samples. Unpack it, and read those.")
    if len(suffixes) > _MOST_SUFFIXES:
        raise _too_many_suffixes(suffixes, first)
    if samples:
        chosen([KEY, *sorted(suffixes)], columns, first)
    return [name for name in columns or sorted(suffixes) if name != KEY]


class IndexedArchive(abc.ABC):
    """The samples of an archive whose members can each be read alone. It is indexed when it is first counted."""

    columns: Sequence[str] | None = None
    """The suffixes that each row has, if not the archive's own."""

    def __init__(self, source: ByteSource) -> None:
        self.source, self._version = source, self._size_and_time(source)
        self._index: SampleIndex | None = None

    @abc.abstractmethod
    def members(self) -> Iterable[Member]:
        """Return the files in the archive, in the order in which they are stored."""

    def content(self, name: str, place: Sequence[int], stored: bytes) -> bytes:
        """Return a member's content, given the bytes that lie at its place."""
        return stored

    @property
    def notes(self) -> list[str]:
        return self.index.notes

    @property
    def index(self) -> SampleIndex:
        if self._index is None:  # Python 3.11's cached_property would let only one archive be indexed at a time.
            with reading(self.source):
                self._index = SampleIndex.kept(self.source, self.members)
        return self._index

    @property
    def nbytes(self) -> int:
        return self.index.places.nbytes + self.index.key_bounds.nbytes + len(self.index.keys)

    @property
    def largest_row_bytes(self) -> int:
        wanted = [at for at, suffix in enumerate(self.index.suffixes) if not self.columns or suffix in self.columns]
        return int(self.index.places[:, wanted, 2].sum(axis=1).max(initial=0))

    def __len__(self) -> int:
        return len(self.index.places)

    def read(self, indices: Sequence[int]) -> list[Row]:
        columns = sorted(self.index.suffixes) if self.columns is None else self.columns
        with reading(self.source):
            return self.index.rows(indices, columns, self._fetch, self.source)

    def identity(self) -> object:
        return [self._version[0], zlib.crc32(self.index.keys), zlib.crc32(self.index.places.tobytes())]

    @staticmethod
    def aligned(archives: Sequence["IndexedArchive"], columns: Sequence[str] | None) -> list["IndexedArchive"]:
        """Return copies whose rows all have the chosen columns, or else the suffixes of every archive."""
        suffixes = {suffix for archive in archives for suffix in archive.index.suffixes}
        shared = columns_among(suffixes, sum(map(len, archives)), columns, archives[0].source)
        copies = list(map(copy.copy, archives))
        for each in copies:
            each.columns = shared
        return copies

    @staticmethod
    def _size_and_time(source: ByteSource) -> tuple[int, int]:
        size, _, modified, _ = source.version()  # A copy on another machine may see another inode.
        return size, modified

    def _fetch(self, members: list[Member]) -> list[bytes]:
        runs: list[tuple[int, int, list[Member]]] = []
        for member in members:
            start, stop = member[1][0], member[1][0] + member[1][1]
            if runs and start <= runs[-1][1] + _GAP_BYTES and stop <= runs[-1][0] + _RUN_BYTES:
                runs[-1] = runs[-1][0], max(stop, runs[-1][1]), runs[-1][2]
            else:
                runs.append((start, stop, []))
            runs[-1][2].append(member)

        def read_run(run: tuple[int, int, list[Member]]) -> list[bytes]:
            start, stop, within = run
            stored = self.source.read(start, stop - start)
            if len(stored) < stop - start:
                raise self._changed()
            return [self.content(name, at, stored[at[0] - start : at[0] - start + at[1]]) for name, at in within]

        if self._size_and_time(self.source) != self._version:
            raise self._changed()
        contents = concurrently(read_run, runs, 1 if self.source.local_path else AT_ONCE)
        return [content for run in contents for content in run]

    def _changed(self) -> InputError:
        return InputError(f"{self.source} has changed since it was opened. Call records again.")
