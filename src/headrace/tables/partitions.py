"""Makes columns of the folders that a file lies in, where those are named as Hive names them: `lang=en/year=2024`."""

import dataclasses
import functools
import re
import urllib.parse
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from headrace.errors import InputError
from headrace.tables.blocks import Blocks, Commit, DecodedBlock, Decodings, UncountedBlocks
from headrace.tables.data import RecordData
from headrace.tables.rows import ArrowRows

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FOLDER = re.compile(r"([^=]+)=(.*)")


def partition_of(folders: Sequence[str]) -> dict[str, str | None]:
    """Return the columns that these folders' names give, as text."""
    pairs = (map(urllib.parse.unquote, found.groups()) for name in folders if (found := _FOLDER.fullmatch(name)))
    return {name: None if value == _NULL else value for name, value in pairs}


@dataclass(frozen=True)
class Partitions:
    """The value of each partition column for each file. A file's own column of the same name counts instead."""

    values: dict[str, list[str | None]]
    stated: dict[str, pa.DataType]

    @classmethod
    def of(cls, files: Sequence[dict[str, str | None]], stated: dict[str, pa.DataType]) -> "Partitions | None":
        names = dict.fromkeys(name for file in files for name in file)
        values = {name: [file.get(name) for file in files] for name in names}
        return cls(values, {name: stated[name] for name in names if name in stated}) if names else None

    @functools.cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The values in their types: whole numbers where all are written as such, and otherwise text."""
        columns = {}
        for name, values in self.values.items():
            numbers = all(value is None or _WHOLE_NUMBER.fullmatch(value) for value in values)
            kind = self.stated.get(name, pa.int64() if numbers else pa.string())
            try:
                columns[name] = pa.array(values, pa.string()).cast(kind)
            except pa.ArrowException as error:
                raise InputError(f"The folders named {name}=... are not {kind} ({error}). Change schema=.") from error
        return columns

    def stored(self, columns: Sequence[str] | None) -> list[str] | None:
        """Return those of the chosen columns that are to be read from the files, or None for all."""
        return [name for name in columns or () if name not in self.values] or None

    def widened(self, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
        added = [pa.field(name, values.type) for name, values in self.columns.items() if name not in schema.names]
        whole = pa.schema([*schema, *added], schema.metadata)
        return whole if columns is None else pa.schema(map(whole.field, columns))

    def filled(self, batch: pa.RecordBatch, file: int, schema: pa.Schema) -> pa.RecordBatch:
        """Return a file's batch with the columns of a `widened` schema."""
        own, rows = set(batch.schema.names), batch.num_rows
        arrays = [batch[name] if name in own else pa.repeat(self.columns[name][file], rows) for name in schema.names]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def added_to(self, data: RecordData, columns: Sequence[str] | None) -> RecordData:
        if data.schema is None or data.bare:
            return dataclasses.replace(data, notes=[*data.notes, "Its records have no columns to add partitions to."])
        schema = self.widened(data.schema, columns)
        added = [name for name in schema.names if name not in data.schema.names]
        if data.blocks:
            blocks = _PartitionedBlocks(data.blocks, self, data.files, schema)
            return dataclasses.replace(data, schema=schema, store=None, blocks=blocks, partitions=added)
        assert data.rows
        data.mapping.fill(data.sources.whole())
        batches = [self.filled(*each, schema) for each in zip(data.rows.batches, data.files, strict=True)]
        rows = RecordData.of_rows(ArrowRows(schema, batches, data.rows.origin), data.mapping, data.sources)
        held = sum(batch[name].get_total_buffer_size() for batch in batches for name in added)
        return dataclasses.replace(rows, notes=data.notes, partitions=added, held=held)

    def added_to_uncounted(self, blocks: UncountedBlocks, columns: Sequence[str] | None) -> UncountedBlocks:
        return _PartitionedUncounted(blocks, self, columns)


class _PartitionedBlocks:
    """Blocks with partition columns. Their sizes leave those out, since shuffles are built on them."""

    def __init__(self, blocks: Blocks, partitions: Partitions, files: Sequence[int], schema: pa.Schema) -> None:
        self._blocks, self._partitions, self._files, self.schema = blocks, partitions, files, schema
        self.counts, self.sizes, self.spans = blocks.counts, blocks.sizes, blocks.spans
        self.cursor_bytes, self.readers = blocks.cursor_bytes, blocks.readers

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        for batch in self._blocks.read(block):
            yield self._partitions.filled(batch, self._files[block], self.schema)


class _PartitionedUncounted:
    def __init__(self, blocks: UncountedBlocks, partitions: Partitions, columns: Sequence[str] | None) -> None:
        self._blocks, self._partitions, self._columns = blocks, partitions, columns
        self.schema, self.notes, self.sources = partitions.widened(blocks.schema, columns), blocks.notes, blocks.sources
        self.row_bytes, self.length = blocks.row_bytes + 16 * len(partitions.values), blocks.length
        self.decoding_bytes, self.held = blocks.decoding_bytes, blocks.held

    def decodings(self) -> Decodings:
        for decode in self._blocks.decodings():
            yield functools.partial(self._decode, decode)

    def _decode(self, decode: Callable[[], Commit]) -> Commit:
        return functools.partial(self._commit, decode())

    def _commit(self, commit: Commit) -> DecodedBlock:
        block = commit()
        schema = self._partitions.widened(block.batch.schema, self._columns)
        return block._replace(batch=self._partitions.filled(block.batch, block.file, schema))
