"""Joins the files of a format that opens one file at a time into one source. That is how a plug-in's format is read."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from headrace.checkpoint.fingerprints.digests import CodeIdentity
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
from headrace.errors import InputError, UsageError
from headrace.storage.byte_source import byte_source, decompressed
from headrace.tables.record_format import RecordFiles
from headrace.tables.schemas import chosen


def concatenated(files: RecordFiles, columns: Sequence[str] | None) -> IndexedAdapter | StreamAdapter:
    """Return the files as a pipeline's source. The first is opened now, to see whether it is a stream."""
    opened = _OpenFiles(files, columns)
    return _StreamOfFiles(_ChainedSplits(opened)) if is_stream_source(opened.first) else _RowsOfFiles(_Indexed(opened))


class _OpenFiles:
    """What the format makes of each file."""

    def __init__(self, files: RecordFiles, columns: Sequence[str] | None) -> None:
        self.files, self._columns = files, columns
        self.first = self._open(0)

    @functools.cached_property
    def sources(self) -> list[IndexedSource | StreamSource]:
        sources = [self.first, *map(self._open, range(1, len(self.files.paths)))]
        if len(set(map(is_stream_source, sources))) > 1:
            raise UsageError(f"{self.opener} gives streams for some files and not for others. Read them separately.")
        return sources

    @property
    def opener(self) -> str:
        return f"{type(self.files.format).__name__}.open"

    def chosen_columns(self, rows: Rows, file: int) -> list[Any]:
        """Return the rows as a list, with the chosen columns alone."""
        values = as_list(rows)
        if partitions := self.files.partitions:
            added = {name: column[file].as_py() for name, column in partitions.columns.items()}
            values = [{**row, **added, **row} if isinstance(row, Mapping) else row for row in values]
        if self._columns is None:
            return values
        for row in values:
            if not isinstance(row, Mapping):
                raise UsageError(f"The records of {self.files.paths[file]} have no columns. Leave out columns=.")
            chosen(list(row), self._columns, self.files.paths[file])
        return [{name: row[name] for name in self._columns} for row in values]

    def identity(self) -> object:
        identities = [source.identity() for source in self.sources]
        return [self.files.format.name, self._columns, identities, *self.files.settings()]

    def _open(self, file: int) -> IndexedSource | StreamSource:
        path = self.files.paths[file]
        try:
            source = self.files.format.open(decompressed(byte_source(path)))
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
        found = {}
        for file, wanted in by_file.items():
            source = cast(IndexedSource, self.opened.sources[file])
            rows = self.opened.chosen_columns(source.read([index - self._starts[file] for index in wanted]), file)
            if len(rows) != len(wanted):
                raise InputError(f"{type(source).__name__}.read gave {len(rows)} rows for {len(wanted)} indices.")
            found[file] = iter(rows)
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
        self._record_files = source.opened.files

    def __repr__(self) -> str:
        return f"records({self._record_files})"

    def identity(self) -> object:
        """Include the format's code, since the rows that a write stores depend on it."""
        return [super().identity(), CodeIdentity(self._record_files.format).digest]


class _StreamOfFiles(StreamAdapter):
    def __init__(self, source: _ChainedSplits) -> None:
        super().__init__(source)
        self._record_files = source.opened.files

    def __repr__(self) -> str:
        return f"records({self._record_files})"

    def identity(self) -> object:
        return [super().identity(), CodeIdentity(self._record_files.format).digest]
