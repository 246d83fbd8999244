"""The source behind `records`."""

import dataclasses
import functools
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.checkpoint.fingerprints.digests import digest, file_identity
from headrace.datasets import content_digests as contents
from headrace.datasets.items import SequenceSource, sample_of
from headrace.datasets.logical_plan import Opened, Request, RowTypes, SourceReader
from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.windows import BlockLayout
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSources
from headrace.system import compat
from headrace.system.limits import cpu_limit, memory_limit
from headrace.system.process import release_freed_memory
from headrace.tables.caches import arrow_copy, copied_files, in_memory
from headrace.tables.data import RecordData
from headrace.tables.dictionary_types import has_dictionary, types_within
from headrace.tables.formatted import FormattedStore, formatted_columns
from headrace.tables.live import Transformed, files_of, is_dataset, open_live
from headrace.tables.mapping import MappedFiles
from headrace.tables.reading import RecordReader
from headrace.tables.record_format import RecordFiles, TableFormat
from headrace.tables.stored_types import stored_columns

_NEGLIGIBLE_BYTES = 2_000_000  # Every run leaves this much to spare.


class Records:
    """A pipeline's source of records. `origin` is files, or a live table, and is opened on first use."""

    fallible = False

    def __init__(self, origin: Any, columns: Sequence[str] | None, cache: Path | str | None) -> None:
        self._origin, self._columns, self._cache = origin, columns, cache
        self._data: RecordData | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._origin, self._columns, self._cache)

    def __repr__(self) -> str:
        if not isinstance(origin := self._origin, RecordFiles):
            return f"records({type(origin).__name__} of {len(origin):,})"
        return f"records({origin})"

    @property
    def data(self) -> RecordData:
        if not self._data:
            self.open(cpu_limit().amount, memory_limit().amount)
        assert self._data
        return self._data

    @property
    def length(self) -> int:
        return self.data.length

    @functools.cached_property
    def layout(self) -> BlockLayout | None:
        if self.data.store or not (blocks := self.data.blocks):
            return None
        return BlockLayout(
            np.array(blocks.counts, np.int64), np.array(blocks.sizes, np.int64), blocks.cursor_bytes, blocks.readers
        )

    @property
    def files(self) -> Sequence[Path]:
        return self._origin.paths if isinstance(self._origin, RecordFiles) else files_of(self._origin)

    @functools.cached_property
    def row_types(self) -> RowTypes:
        if self.data.schema is None or self.data.bare:
            return RowTypes()
        types = RowTypes(self.data.schema, stored_columns(self.data), self.data.schema.metadata)
        return types.after_map() if isinstance(self.data.store, FormattedStore) else types

    def open(self, cpus: int, memory: int) -> Opened:
        with self._lock:
            if not self._data:
                self._data = self._formatted(self._opened(cpus, memory))
        data = self._data
        fetching = data.sources.reserve_memory(memory, by_blocks=not data.store)
        return Opened(data.held + fetching, data.notes, builtin=True)

    def _opened(self, cpus: int, memory: int) -> RecordData:
        budget = OpenBudget(memory)
        if isinstance(self._cache, Path):
            data = self._open_cache(self._cache, cpus, budget)
        else:
            data = self._open_origin(cpus, budget)
            if self._cache:
                return in_memory(data, repr(self), memory - budget.held)
        if budget.held < _NEGLIGIBLE_BYTES:
            return data
        release_freed_memory()
        return dataclasses.replace(data, held=budget.held)

    def _open_origin(self, cpus: int, budget: OpenBudget) -> RecordData:
        if isinstance(origin := self._origin, RecordFiles):
            return origin.open(self._columns, cpus, budget)
        return RecordData.of_rows(open_live(origin, self._columns), MappedFiles(files_of(origin)), ByteSources())

    def _open_cache(self, folder: Path, cpus: int, budget: OpenBudget) -> RecordData:
        key, files = digest(self.identity()), self._origin if isinstance(self._origin, RecordFiles) else None
        format = files.format if files and isinstance(files.format, TableFormat) else None
        if files and format and format.cached_as_is:
            copy = copied_files(files, folder, key)
            data = copy.open(self._columns, cpus, budget)
        else:
            copy = arrow_copy(lambda: self._open_origin(cpus, budget), folder, key, repr(self), budget)
            data = copy.open(None, cpus, budget)
            if format and format.bare and data.rows:
                data = RecordData.of_rows(data.rows, data.mapping, data.sources, bare=True)
        return dataclasses.replace(data, notes=[f"{self!r} is read from its cache on disk, {copy.paths[-1]}."])

    def _formatted(self, data: RecordData) -> RecordData:
        if (
            data.rows
            and data.length
            and is_dataset(self._origin)
            and formatted_columns(self._origin, data.rows.schema.names)
        ):
            return dataclasses.replace(data, store=FormattedStore(data.rows, self._origin))
        return data

    def reader(self, request: Request) -> SourceReader:
        return RecordReader(self.data, request, repr(self))

    def rows(self) -> Any:
        if not self.data.store:
            raise InputError(f'{self!r} cannot be read one record at a time. Pass cache="memory" or cache="FOLDER".')
        return _Rows(self)

    def likeness(self) -> Any:
        data = self.data
        if not data.length:
            return None
        data.mapping.glance()
        if data.rows:
            samples = [_text(data.rows.select(np.array(sample_of(data.length))).record_batch())]
        elif data.store:
            samples = [_bytes_of(row) for row in data.store.values(np.array(sample_of(data.length)))]
        else:
            assert data.blocks
            blocks = np.flatnonzero(data.blocks.counts)[[0, -1]].tolist()
            samples = [_text(data.first_batch(block).slice(0, 16)) for block in blocks]
        columns = data.schema and [[field.name, str(field.type)] for field in data.schema]
        return [data.length, columns, [zlib.crc32(sample) for sample in samples]]

    def contents(self, *, files: bool) -> dict[str, str]:
        if not files:
            return {}
        origin = self._origin
        return contents.of_files(origin.paths) if isinstance(origin, RecordFiles) else contents.of_rows(_Rows(self))

    def identity(self) -> Any:
        origin = self._origin
        try:
            if isinstance(origin, RecordFiles):
                return [[file_identity(path) for path in origin.paths], self._columns or origin.columns]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if is_dataset(origin):
            return [compat.dataset_fingerprint(origin), len(origin), self._columns or origin.format["columns"]]
        checksum = 0
        for batch in self._open_origin(1, OpenBudget()).batches():
            checksum = zlib.crc32(batch.serialize(), checksum)
            for column in batch.columns:  # Dictionaries are not part of a serialised batch.
                if has_dictionary(column.type):
                    checksum = zlib.crc32(repr(column.to_pylist()).encode(), checksum)
        return [str(origin.schema), self._columns, checksum]


class TransformedRecords(SequenceSource):
    """A data set that is read through its own indexing, and recognised by the table beneath."""

    def __init__(self, dataset: Any, columns: Sequence[str] | None) -> None:
        super().__init__(Transformed(dataset, columns))
        self._stored = Records(dataset.with_format(None), None, None)

    def open(self, cpus: int, memory: int) -> Opened:
        return Opened(notes=["The data set transforms or decodes its rows, so it is read through its own indexing."])

    def likeness(self) -> Any:
        return self._stored.likeness()

    def contents(self, *, files: bool) -> dict[str, str]:
        return self._stored.contents(files=files)


class _Rows:
    cheap_to_index = True  # Or it might be moved to processes, each of which would import Arrow and the kernels.

    def __init__(self, records: Records) -> None:
        self._records = records

    def __len__(self) -> int:
        return self._records.length

    def __getitem__(self, index: int) -> Any:
        data = self._records.data
        assert data.store
        data.mapping.glance()
        return data.store.values(np.array([range(len(self))[index]]))[0]


def _text(batch: pa.RecordBatch) -> bytes:
    """Return text that is the same under any version of pyarrow, and with pandas, which shows times its own way."""
    timeless = [column for column in batch.columns if not any(map(pa.types.is_temporal, types_within(column.type)))]
    storages = [column.storage if isinstance(column, pa.ExtensionArray) else column for column in timeless]
    return ascii([column.to_pylist() for column in storages]).encode()


def _bytes_of(row: Any) -> bytes:
    if isinstance(row, dict):
        return b"".join(map(_bytes_of, row.values()))
    return row if isinstance(row, bytes) else bytes(row.tobytes())
