"""Joins the files of a format that opens one file at a time into one source, as tars and plug-ins need."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.datasets.logical_plan import Opened, Request, SourceReader
from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.sources import (
    IndexedAdapter,
    IndexedSource,
    Rows,
    StreamAdapter,
    StreamSource,
    as_list,
    chunks_of,
    is_indexed_source,
    is_stream_source,
    require_identity,
)
from headrace.engine.plan import Stage
from headrace.errors import InputError, UsageError
from headrace.storage.byte_source import byte_source, decompressed
from headrace.storage.local import file_system, is_remote
from headrace.storage.objects.store import AT_ONCE, concurrently
from headrace.tables.record_format import RecordFiles
from headrace.tables.schemas import chosen

_LOCAL_AT_ONCE = 4  # Enough to keep a disk busy. More threads only contend for the GIL.
_LEAST_READ_BYTES, _MOST_READ_BYTES = 1 << 20, 4 << 20
_MOST_NOTES = 5


def concatenated(files: RecordFiles, columns: Sequence[str] | None) -> IndexedAdapter | StreamAdapter:
    """Return the files as a pipeline's source. The first is opened now, to see whether it is a stream."""
    opened = _OpenFiles(files, columns)
    return _StreamOfFiles(_ChainedSplits(opened)) if is_stream_source(opened.first) else _RowsOfFiles(_Indexed(opened))


class _OpenFiles:
    """What the format makes of each file. A source may have `nbytes`, the memory that it holds, and `notes`."""

    def __init__(self, files: RecordFiles, columns: Sequence[str] | None) -> None:
        self.files, self._columns = files, columns
        self.first = self._open(0)

    @functools.cached_property
    def sources(self) -> Sequence[IndexedSource | StreamSource]:
        sources = [self.first, *concurrently(self._open, range(1, len(self.files.paths)), self.at_once)]
        if len(kinds := dict(zip(map(is_stream_source, sources), self.files.paths, strict=True))) > 1:
            raise UsageError(
                f"{self.opener} gives streams for some files and not for others: {kinds[True]} can only be read in "
                f"order, and {kinds[False].name} in any order. Read them separately, or store them all alike."
            )
        if False in kinds:  # A format may put off making its index until the rows are counted.
            concurrently(len, cast(list[IndexedSource], sources), self.at_once)
        stored = self.files.partitions.stored(self._columns) if self.files.partitions else self._columns
        return self.files.format.align(sources, stored)

    @functools.cached_property
    def is_remote(self) -> bool:
        """Whether each read waits for a server."""
        return is_remote(file_system(self.files.paths[0]))

    @property
    def at_once(self) -> int:
        """How many files are opened at the same time."""
        return AT_ONCE if self.is_remote else _LOCAL_AT_ONCE

    @property
    def opener(self) -> str:
        return f"{type(self.files.format).__name__}.open"

    def summary(self, memory: int) -> Opened:
        """Open every file, and return what they hold of a budget, with their notes."""
        held = sum(getattr(source, "nbytes", 0) for source in self.sources)
        OpenBudget(memory).hold(held, f"The index of {self.files}")
        notes = dict.fromkeys(note for source in self.sources for note in getattr(source, "notes", ()))
        return Opened(held, [*self.files.notes, *itertools.islice(notes, _MOST_NOTES)])

    def chosen_columns(self, rows: Rows, file: int) -> list[Any]:
        """Return the rows as a list, with the chosen columns alone."""
        values = as_list(rows)
        if partitions := self.files.partitions:
            added = {name: column[file].as_py() for name, column in partitions.columns.items()}
            values = [{**row, **added, **row} if isinstance(row, Mapping) else row for row in values]
        if self._columns is None:
            return values
        wanted = set(self._columns)
        for row in values:
            if not isinstance(row, Mapping):
                raise UsageError(f"The records of {self.files.paths[file]} have no columns. Leave out columns=.")
            if not row.keys() >= wanted:
                chosen(list(row), self._columns, self.files.paths[file])
        return [{name: row[name] for name in self._columns} for row in values]

    def identity(self) -> object:
        identities = concurrently(lambda source: source.identity(), self.sources, self.at_once * self.is_remote)
        return [self.files.format.name, self._columns, identities, *self.files.settings()]

    def _open(self, file: int) -> IndexedSource | StreamSource:
        path = self.files.paths[file]
        try:
            stored = byte_source(path)
            source = self.files.format.open(stored if self.files.format.unpacks else decompressed(stored))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
        if not (is_indexed_source(source) or is_stream_source(source)):
            raise UsageError(
                f"{self.opener} gave a {type(source).__name__}. Return an IndexedSource or a StreamSource."
            )
        require_identity(source)
        return source


class _Indexed:
    """The rows of several `IndexedSource`s, end to end."""

    def __init__(self, opened: _OpenFiles) -> None:
        self.opened, self.files = opened, opened.files.paths

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(cast(IndexedSource, source)) for source in self.opened.sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, indices: Sequence[int]) -> Rows:
        by_file: dict[int, list[int]] = {}
        for index in indices:
            by_file.setdefault(bisect.bisect_right(self._starts, index) - 1, []).append(index)

        def read_file(file: int) -> Iterator[Any]:
            source, wanted = cast(IndexedSource, self.opened.sources[file]), by_file[file]
            rows = self.opened.chosen_columns(source.read([index - self._starts[file] for index in wanted]), file)
            if len(rows) != len(wanted):
                raise InputError(f"{type(source).__name__}.read gave {len(rows)} rows for {len(wanted)} indices.")
            return iter(rows)

        at_once = AT_ONCE if self.opened.is_remote and self.opened.files.format.thread_safe else 1
        found = dict(zip(by_file, concurrently(read_file, list(by_file), at_once), strict=True))
        return [next(found[bisect.bisect_right(self._starts, index) - 1]) for index in indices]

    def identity(self) -> object:
        return self.opened.identity()


class _ChainedSplits:
    """The splits of several `StreamSource`s, each with the number of its file."""

    def __init__(self, opened: _OpenFiles) -> None:
        self.opened, self.files = opened, opened.files.paths

    def splits(self) -> list[tuple[int, Any]]:
        sources = cast(list[StreamSource], self.opened.sources)
        return [(file, split) for file, source in enumerate(sources) for split in source.splits()]

    def read(self, split: tuple[int, Any], state: Any) -> Iterator[tuple[Rows, Any]]:
        file, within = split
        for rows, after in chunks_of(cast(StreamSource, self.opened.sources[file]), within, state):
            yield self.opened.chosen_columns(rows, file), after

    def identity(self) -> object:
        return self.opened.identity()


class _RowsOfFiles(IndexedAdapter):
    def __init__(self, source: _Indexed) -> None:
        super().__init__(source)
        self._opened, self._record_files = source.opened, source.opened.files

    def __repr__(self) -> str:
        return f"records({self._record_files})"

    def open(self, cpus: int, memory: int) -> Opened:
        opened = self._opened.summary(memory)
        largest = [getattr(source, "largest_row_bytes", 0) for source in self._opened.sources]
        path = self._record_files.paths[largest.index(max(largest))]
        OpenBudget(memory - opened.held).need(2 * max(largest), f"Reading the largest row of {path}")
        return opened

    def reader(self, request: Request) -> SourceReader:
        if not self._record_files.format.thread_safe:
            return super().reader(request)
        read, waits = self.rows().__getitems__, self._opened.is_remote
        stage = Stage("read", read, "map" if request.batch else "chunk", executor="thread", builtin=True)
        reader = SourceReader(dataclasses.replace(stage, cpus=0) if waits else stage)
        row_bytes = max(1, sum(path.stat().st_size for path in self.files) // max(1, self.length))
        reader.least_rows, reader.most_rows = min(_LEAST_READ_BYTES // row_bytes, 256), _MOST_READ_BYTES // row_bytes
        return reader

    def identity(self) -> object:
        """Include the format's code, since the rows that a write stores depend on it."""
        return [super().identity(), CodeIdentity(self._record_files.format).digest]


class _StreamOfFiles(StreamAdapter):
    def __init__(self, source: _ChainedSplits) -> None:
        super().__init__(source)
        self._opened, self._record_files = source.opened, source.opened.files

    def __repr__(self) -> str:
        return f"records({self._record_files})"

    def open(self, cpus: int, memory: int) -> Opened:
        return self._opened.summary(memory)

    def identity(self) -> object:
        return [super().identity(), CodeIdentity(self._record_files.format).digest]
