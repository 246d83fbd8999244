"""The source behind `records` for a folder of images or audio. A row holds its file's bytes, which are not decoded."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import pyarrow as pa

from headrace.checkpoint.fingerprints.digests import digest, file_identity
from headrace.datasets import content_digests
from headrace.datasets.logical_plan import Opened, Request, RowTypes, SourceReader
from headrace.datasets.open_budget import OpenBudget
from headrace.engine.plan import Stage, named_by
from headrace.errors import InputError
from headrace.formats.media_folder.layout import MediaFiles
from headrace.formats.media_folder.listing import below, file_count, waits_for_server
from headrace.formats.media_folder.metadata import FileMetadata, read_metadata
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.store import AT_ONCE, Entry, concurrently
from headrace.system.limits import cpu_limit, memory_limit
from headrace.tables.features import ENCODED_FILE, with_features
from headrace.tables.schemas import chosen
from headrace.tables.stored_types import columns_of_schema
from headrace.tables.stores import TableStore
from headrace.units import count

T = TypeVar("T")

_SAMPLED_FILES = 256  # How many files have their content compared before a loader or a write resumes.
_FOLDER_BYTES = 600  # Our own objects for each folder.
_TASK_BYTES = 4 << 20
_ROWS_AT_ONCE = 4096


class MediaRecords:
    """A pipeline's source with a row for each file, or for each row of the tables that name the files."""

    fallible = True  # A file may be gone, or unreadable, and then fails alone.
    layout = None

    def __init__(self, files: MediaFiles, columns: Sequence[str] | None) -> None:
        self._files, self._columns = files, columns
        self._starts = [0, *itertools.accumulate(len(folder.names) for folder in files.folders)]
        self._prefixes = [folder.prefix for folder in files.folders]
        self._places = dict[str, list[int]]()
        for place, prefix in enumerate(self._prefixes):
            self._places.setdefault(prefix, []).append(place)
        self._base = "" if isinstance(files.root, ObjectPath) else os.path.join(files.root, "")
        self._described: FileMetadata | None = None
        self._held, self._lock = 0, threading.Lock()
        if not files.metadata:
            chosen(self._all_columns().names, columns, files.root)

    def __reduce__(self) -> tuple[Any, ...]:
        return MediaRecords, (self._files, self._columns)

    def __repr__(self) -> str:
        return f"records({self._files.root.name}, {count(self._starts[-1], f'{self._files.kind} file')})"

    @property
    def length(self) -> int:
        return self._metadata.rows.length if self._metadata else self._starts[-1]

    @property
    def files(self) -> Sequence[Path]:
        return _Paths(self, self._files)

    @property
    def sampled_files(self) -> list[Path]:
        """The tables, and files from all over the listing."""
        return [*self._tables(), *(self.path_of(index) for index in _spread(self._starts[-1]))]

    @functools.cached_property
    def row_types(self) -> RowTypes:
        schema, files = self._all_columns(), self._files
        schema = pa.schema([schema.field(at) for at in chosen(schema.names, self._columns, files.root)])
        media = {"_type": files.kind.title()}
        features: dict[str, object] = {
            field.name: media if field.type == ENCODED_FILE else {"feature": media, "_type": "List"}
            for field in schema
            if field.name in self._file_columns
        }
        if files.classes:
            features["label"] = {"names": list(map(_readable, files.classes)), "_type": "ClassLabel"}
        schema = with_features(schema, features)
        return RowTypes(schema, columns_of_schema(schema), schema.metadata)

    @property
    def notes(self) -> list[str]:
        unnamed = self._starts[-1] - self.length * len(self._file_columns)
        note = f"In {self._files.root}, there are {unnamed:,} more files than its metadata has rows for."
        is_counted = self._metadata and all(
            self._all_columns().field(it).type == ENCODED_FILE for it in self._file_columns
        )
        return [*self._files.notes, *[note] * bool(is_counted and unnamed > 0)]

    def open(self, cpus: int, memory: int) -> Opened:
        self._open(cpus, memory)
        return Opened(self._held, self.notes, builtin=True)

    def reader(self, request: Request) -> SourceReader:
        """Return a reader of one file at a time, or where each read waits for a server, of many at once."""
        waits = waits_for_server(self._files.root)
        read = self.read_rows if waits or self._metadata else self.read_row
        stage = Stage("read", read, executor="thread", builtin=True, is_vectorized=read != self.read_row)
        reader = SourceReader(dataclasses.replace(stage, grouped=bool(request.batch)))
        if stage.is_vectorized:
            sizes = [self._size_of(index) for index in _spread(self._starts[-1], AT_ONCE)]
            reader.most_rows = max(1, _TASK_BYTES // max(1, *sizes))
            reader.least_rows = min(reader.most_rows, 4 * AT_ONCE) if waits else 1
        reader.name = named_by(self)
        return reader

    def read_row(self, index: int) -> dict[str, Any]:
        if self._metadata:
            return self.read_rows([index])[0]
        place = bisect.bisect_right(self._starts, index) - 1
        files, row = self._files, dict[str, Any]()
        for column in self.row_types.columns:
            if column == "label":
                row[column] = files.labels[place]
            else:
                folder, at = files.folders[place], index - self._starts[place]
                row[column] = self._encoded(self._prefixes[place] + os.fsdecode(folder.names[at]), folder.entry(at))
        return row

    def read_rows(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if not self._metadata:
            return concurrently(self.read_row, indices, self._at_once)
        rows = TableStore(self._metadata.rows).values(np.array(indices, np.int64))
        return concurrently(self._with_files, rows, self._at_once)

    def rows(self) -> Any:
        return _MediaRows(self)

    def name_of(self, index: int) -> object:
        """Return what messages call a row, which is its file."""
        if not self._metadata:
            return self.path_of(index)
        path = TableStore(self._metadata.rows).values(np.array([index]))[0][self._file_columns[0]]
        return self._files.root / path if isinstance(path, str) else index

    def path_of(self, index: int) -> Path:
        """Return a file of the listing, by its number."""
        place = bisect.bisect_right(self._starts, index) - 1
        name = self._files.folders[place].names[index - self._starts[place]]
        return self._files.root / (self._prefixes[place] + os.fsdecode(name))

    def labels(self) -> Any:
        return np.repeat(np.array(self._files.labels, np.int64), np.diff(self._starts))

    def column(self, name: str) -> Any:
        """Return one column of all the records, as an array, without reading their files."""
        schema = self._all_columns()
        at = chosen(schema.names, [name], self._files.root)[0]
        if name in self._file_columns:
            raise InputError(f"Column {name!r} holds files, and not numbers. Name another.")
        if not self._metadata:
            return self.labels()
        return np.concatenate(
            [[], *(batch[at].to_numpy(zero_copy_only=False) for batch in self._metadata.rows.batches)]
        )

    def stored_bytes(self) -> int:
        return sum(sum(sizes) for sizes in self._of_each_file(self._size_of))

    def likeness(self) -> object:
        """Return a digest of every file's name and label, and of the tables' columns."""
        return [self.length, list(self.row_types.columns), self._files.classes, self._names_digest]

    def contents(self, *, files: bool) -> dict[str, str]:
        return content_digests.of_files(self.sampled_files) if files else {}

    def identity(self) -> object:
        """Add every file's size and time, or its version in a store, and the content of some."""
        statuses = hashlib.sha256()
        for found in self._of_each_file(self._status_of):
            statuses.update(repr(found).encode())
        sampled = self.sampled_files if self._base else self._tables()
        samples = concurrently(_identity_of, sampled, self._at_once)
        return [self.likeness(), statuses.hexdigest(), digest(samples), self._files.options.stated()]

    @property
    def _metadata(self) -> FileMetadata | None:
        if self._files.metadata and not self._described:
            self._open(cpu_limit().amount, memory_limit().amount)
        return self._described

    @property
    def _file_columns(self) -> list[str]:
        return self._metadata.file_columns if self._metadata else [self._files.kind]

    @functools.cached_property
    def _at_once(self) -> int:
        return AT_ONCE if waits_for_server(self._files.root) else 1

    @functools.cached_property
    def _names_digest(self) -> str:
        names = hashlib.sha256(repr((self._prefixes, self._starts, list(self._files.labels))).encode())
        for folder in self._files.folders:
            names.update(folder.names.joined)
        for batch in self._metadata.rows.batches if self._metadata else ():
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                    names.update(ascii(row).encode())
        return names.hexdigest()

    def _open(self, cpus: int, memory: int) -> None:
        with self._lock:
            if self._held:
                return
            budget, files = OpenBudget(memory), self._files
            folders = [*files.folders, *files.other_splits]
            listed = sum(each.names.nbytes + each.versions.nbytes + _FOLDER_BYTES for each in folders)
            budget.hold(listed, f"The list of the {file_count(folders):,} files in {files.root}")
            self._described = read_metadata(files, cpus, budget) if files.metadata else None
            self._held = budget.held

    def _tables(self) -> list[Path]:
        return [below(self._files.root, parts) for parts in self._files.metadata]

    def _all_columns(self) -> pa.Schema:
        if not self._metadata:
            return pa.schema([(self._files.kind, ENCODED_FILE), *[("label", pa.int64())] * bool(self._files.classes)])
        schema = self._metadata.rows.schema
        for name in self._file_columns:
            kind = pa.list_(ENCODED_FILE) if hasattr(schema.field(name).type, "value_type") else ENCODED_FILE
            schema = schema.set(schema.get_field_index(name), pa.field(name, kind))
        return schema

    def _with_files(self, row: dict[str, Any]) -> dict[str, Any]:
        def loaded(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(loaded, value))
            return value and self._encoded(value, None if self._base else self._entry_of(value))

        files = self._file_columns
        return {name: loaded(row[name]) if name in files else row[name] for name in self.row_types.columns}

    def _entry_of(self, path: str) -> Entry | None:
        """Return the version of an object that the listing saw, if it saw the object."""
        folder, slash, name = path.rpartition("/")
        for listed in (self._files.folders[place] for place in self._places.get(folder + slash, ())):
            at = bisect.bisect_left(listed.names, wanted := os.fsencode(name))
            if at < len(listed.names) and listed.names[at] == wanted:
                return listed.entry(at)
        return None

    def _encoded(self, path: str, entry: Entry | None) -> dict[str, Any]:
        """Return a file as Hugging Face's struct. Its path is below the root, so rows are the same after a move."""
        if isinstance(root := self._files.root, ObjectPath):
            content = _fetched(root / path, entry)
        else:
            with open(self._base + path, "rb", buffering=0) as file:
                content = file.readall()
        return {"bytes": content, "path": _readable(path)}

    def _of_each_file(self, look: Callable[[int], T]) -> Iterator[list[T]]:
        """Yield what `look` finds for each file of the listing, a few thousand at a time."""
        for start in range(0, self._starts[-1], _ROWS_AT_ONCE):
            indices = range(start, min(start + _ROWS_AT_ONCE, self._starts[-1]))
            yield concurrently(look, indices, self._at_once if self._base else 1)

    def _status_of(self, index: int) -> tuple[int, object]:
        """Return a file's size, and its time or its version. One that is gone fails when it is read."""
        place = bisect.bisect_right(self._starts, index) - 1
        folder, at = self._files.folders[place], index - self._starts[place]
        if entry := folder.entry(at):
            return entry.size, entry.version
        try:
            status = os.stat(self._base + self._prefixes[place] + os.fsdecode(folder.names[at]))
        except OSError:
            return 0, None
        return status.st_size, status.st_mtime_ns

    def _size_of(self, index: int) -> int:
        return self._status_of(index)[0]


class _MediaRows:
    def __init__(self, source: MediaRecords) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.length

    def __getitem__(self, index: int) -> Any:
        return self._source.read_row(range(len(self))[index])


class _Paths(Sequence[Path]):
    """A source's files, each of which becomes a `Path` only when it is asked for."""

    def __init__(self, source: MediaRecords, files: MediaFiles) -> None:
        self._source, self._listed = source, file_count(files.folders)
        self._tables = [below(files.root, parts) for parts in files.metadata]

    def __len__(self) -> int:
        return self._listed + len(self._tables)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> list[Path]: ...
    def __getitem__(self, index: int | slice) -> Path | list[Path]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        return self._source.path_of(at) if at < self._listed else self._tables[at - self._listed]


def _fetched(path: ObjectPath, entry: Entry | None) -> bytes:
    """Return an object in one request, in the version that was listed."""
    if entry is None or not entry.size:
        return path.read_bytes()
    content = bytearray(entry.size)

    def deliver(offset: int, piece: bytes) -> None:
        content[offset : offset + len(piece)] = piece

    path.store.read_range(path.key, entry, 0, entry.size, deliver)
    return bytes(content)


def _identity_of(path: Path) -> object:
    try:
        return file_identity(path)
    except OSError:
        return None


def _spread(length: int, most: int = _SAMPLED_FILES) -> list[int]:
    return sorted({(length - 1) * index // (most - 1) for index in range(most)})


def _readable(name: str) -> str:
    """Return a name as text that Arrow can store, with escapes for any bytes that are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
