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
from headrace.tables.blocks import UncountedBlocks
from headrace.tables.caches import arrow_copy, copied_files, in_memory
from headrace.tables.data import RecordData
from headrace.tables.dictionary_types import has_dictionary, types_within
from headrace.tables.formatted import FormattedStore, formatted_columns
from headrace.tables.live import Transformed, files_of, is_dataset, open_live
from headrace.tables.mapping import MappedFiles
from headrace.tables.read_options import TOKEN_COLUMN
from headrace.tables.reading import RecordReader, UncountedRecordReader
from headrace.tables.record_format import RecordFiles, TableFormat
from headrace.tables.stored_types import columns_of_schema, stored_columns

_NEGLIGIBLE_BYTES = 2_000_000  # Every run leaves this much to spare.


class Records:
    """A pipeline's source of records. `origin` is files, or a live table, and is opened on first use."""

    fallible = False

    def __init__(self, origin: Any, columns: Sequence[str] | None, cache: Path | str | None) -> None:
        self._origin, self._columns, self._cache = origin, columns, cache
        self._data: RecordData | None = None
        self._uncounted: UncountedBlocks | None = None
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

    @property
    def row_types(self) -> RowTypes:
        if not self._data and self._uncounted:
            return RowTypes(self._uncounted.schema, columns_of_schema(self._uncounted.schema))
        return self._row_types

    @functools.cached_property
    def _row_types(self) -> RowTypes:
        if self.data.schema is None or self.data.bare:
            return RowTypes()
        types = RowTypes(self.data.schema, stored_columns(self.data), self.data.schema.metadata)
        return types.after_map() if isinstance(self.data.store, FormattedStore) else types

    def open_uncounted(self, cpus: int, memory: int) -> Opened | None:
        if self._data or self._cache or not isinstance(origin := self._origin, RecordFiles):
            return None
        with self._lock:
            blocks = self._uncounted = self._uncounted or origin.open_uncounted(self._columns, cpus, OpenBudget(memory))
        if not blocks:
            return None
        held = blocks.held + cpus * blocks.decoding_bytes + blocks.sources.reserve_memory(memory, by_blocks=True)
        return Opened(held, [*origin.notes, *blocks.notes], builtin=True, estimate=blocks.length)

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
        return dataclasses.replace(data, held=data.held + budget.held)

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
        if request.uncounted and self._uncounted:
            return UncountedRecordReader(self._uncounted, request, repr(self))
        return RecordReader(self.data, request, repr(self))

    def column(self, name: str) -> Any:
        """Return one column of all the records, as an array."""
        alone = Records(self._origin, [name], None).data
        if not (alone.rows or alone.blocks):
            assert alone.store
            return np.array([row[name] for row in alone.store.values(np.arange(alone.length))])
        return np.concatenate([[], *(batch[0].to_numpy(zero_copy_only=False) for batch in alone.batches())])

    @property
    def is_run_of_tokens(self) -> bool:
        """Whether its rows are stretches of a file of tokens that does not say where documents end."""
        is_tokens = isinstance(self._origin, RecordFiles) and self._origin.format.name == "tokens"
        return bool(is_tokens and (found := self.as_tokens(TOKEN_COLUMN)) and found[1])

    def as_tokens(self, column: Any) -> tuple["Records", bool] | None:
        """Return the source as one whose documents can be packed by arithmetic, and whether it is one run of tokens."""
        if not isinstance(files := self._origin, RecordFiles):
            return None if is_dataset(files) and files.format["type"] else (self, False)
        assert isinstance(files.format, TableFormat)
        if not (found := files.format.as_tokens(files.paths, column)):
            return None
        same = found[0] is files.format
        return self if same else Records(dataclasses.replace(files, format=found[0]), None, self._cache), found[1]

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
            samples = [_text(data.rows.select(np.array(sample_of(data.length))).record_batch(), data.partitions)]
        elif data.store and (data.bare or not data.blocks):
            samples = [_bytes_of(row) for row in data.store.values(np.array(sample_of(data.length)))]
        else:
            assert data.blocks
            blocks = np.flatnonzero(data.blocks.counts)[[0, -1]].tolist()
            samples = [_text(data.first_batch(block).slice(0, 16), data.partitions) for block in blocks]
        own = [field for field in data.schema or () if field.name not in data.partitions]
        columns = data.schema and [[field.name, str(field.type)] for field in own]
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
                return [list(map(file_identity, origin.paths)), self._columns or origin.columns, *origin.settings()]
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
        self.dataset, self.columns = dataset, columns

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


def _text(batch: pa.RecordBatch, left_out: Sequence[str]) -> bytes:
    """Return text that is the same under any version of pyarrow, and with pandas, which shows times its own way."""
    columns = [column for name, column in zip(batch.schema.names, batch.columns, strict=True) if name not in left_out]
    timeless = [column for column in columns if not any(map(pa.types.is_temporal, types_within(column.type)))]
    storages = [column.storage if isinstance(column, pa.ExtensionArray) else column for column in timeless]
    return ascii([column.to_pylist() for column in storages]).encode()


def _bytes_of(row: Any) -> bytes:
    if isinstance(row, dict):
        return b"".join(map(_bytes_of, row.values()))
    return row if isinstance(row, bytes) else bytes(row.tobytes())
