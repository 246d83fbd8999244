"""Writes tables as one file: Parquet, Arrow, ArrayRecord, a tar, TFRecord, or the format of a registered sink."""

import contextlib
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.checkpoint.sink import Sink, Stored
from headrace.datasets.arrow import with_filled_nulls
from headrace.errors import InputError, OutputError, UsageError
from headrace.storage.scratch import scratch_folder
from headrace.storage.urls import is_object
from headrace.system.plugins import registered
from headrace.tables.blocks import ARRAY_BYTES
from headrace.tables.dictionary_types import types_within, without_dictionaries
from headrace.tables.joining import GROUP_BYTES, Joined

Encoder = Callable[[Path, pa.Schema, Iterable[pa.Table]], None]
_ENCODER_BYTES, _FOOTER_ENTRY_BYTES, _PIECE_BYTES = 4000, 1200, 1 << 20
_HEAD_ROWS = 16


@dataclass(frozen=True)
class SinkEncoder:
    """Writes a file through a registered `Sink`. That gets the rows in numbered groups, which all have one schema."""

    kind: type[Sink[pa.Table]]
    name: str

    def __call__(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        with tempfile.TemporaryDirectory(dir=scratch_folder() if is_object(path) else path.parent) as folder:
            with contextlib.closing(sink := self.kind(path.with_name(self.name))):
                sink.open(Path(folder), durable=False)
                number = -1
                for number, table in enumerate(tables):
                    sink.write(f"{number:08}", table)
                if number < 0:
                    sink.write(f"{0:08}", schema.empty_table())
                sink.commit(Stored({}, {}))
            if not (made := Path(folder, self.name)).is_file():
                raise OutputError(f"{self.kind.__name__}.commit left no file at self.folder / self.path.name.")
            if is_object(path):
                _upload(made, path)
            else:
                made.replace(path)


def encoder_for(path: Path) -> Encoder:
    """Return the built-in encoder for a file's suffix, or else that of the latest registered sink."""
    if encoder := _ENCODERS.get(path.suffix.lower().partition("-")[0]):
        return encoder
    sinks = {suffix: kind for kind in registered(Sink) for suffix in kind.suffixes}
    if suffix := max(filter(path.name.lower().endswith, sinks), key=len, default=None):
        return SinkEncoder(sinks[suffix], path.name.replace("{shard}", "0"))  # type: ignore[type-abstract]
    raise UsageError(f"The name {path.name} does not say what to write. End it with {', '.join([*_ENCODERS, *sinks])}.")


def for_shard(encoder: Encoder, joined: Joined, rows: range) -> Encoder:
    """Return the encoder of one file's rows. A tar takes its suffixes and its rows' numbers from the whole output."""
    if encoder is not _tar:
        return encoder
    from headrace.formats.archives.writer import member_columns

    groups = joined.groups(joined.rows[:_HEAD_ROWS])
    with contextlib.closing(groups):
        columns = member_columns(next(groups, None) or pa.Table.from_batches([], joined.schema))
    return functools.partial(_tar, columns=columns, first_row=rows.start)


def keeps_values(encoder: Encoder) -> bool:
    """Return whether its files give back the very columns and values that were written."""
    return encoder in (_parquet, _arrow, _array_record)


def join_memory(encoder: Encoder, size: float, *, remote: bool = False, columns: int = 0) -> int:
    """Return the memory for joining rows of so many bytes: a group, its pieces, and its encoded form.

    In object storage, add the pieces that are fetched ahead, and the parts that are being sent. Each of the `columns`
    has its objects in every piece, its encoder, and in Parquet an entry in the footer for each group.
    """
    group = min(size, GROUP_BYTES)
    each = _ENCODER_BYTES + 2 * ARRAY_BYTES * math.ceil(group / _PIECE_BYTES)
    each += _FOOTER_ENTRY_BYTES * math.ceil(size / GROUP_BYTES) * (encoder is _parquet)
    return int(((7 if encoder is _array_record else 5) + 2.5 * remote) * group) + columns * each


def check_fits(encoder: Encoder, schema: pa.Schema) -> None:
    """Raise if the format cannot hold these columns, long before the file is written."""
    if encoder is _array_record and len(schema):
        if len(schema) > 1 or not (pa.types.is_binary(schema[0].type) or pa.types.is_large_binary(schema[0].type)):
            raise InputError(
                f"ArrayRecord holds bytes, and these rows have the columns {schema.names}. Make bytes of each, as with "
                ".map(lambda row: json.dumps(row).encode()), or write Parquet or Arrow."
            )
    elif encoder is _tar:
        from headrace.formats.archives.writer import member_columns

        member_columns(pa.Table.from_batches([], schema))
    elif encoder is _tfrecord:
        from headrace.formats.tfrecord import encode_records

        encode_records(pa.record_batch([pa.nulls(0, field.type) for field in schema], schema))
    elif encoder is _parquet:
        import pyarrow.parquet as pq

        try:
            pq.ParquetWriter(pa.MockOutputStream(), _for_parquet(schema)).close()
        except pa.ArrowException as error:
            raise InputError(f"Parquet cannot hold these columns ({error}). Write .arrow, or convert them.") from error


def try_rows(encoder: Encoder, table: pa.Table) -> None:
    """Raise if the format cannot hold the first of these rows, where that depends on values and not on types alone."""
    if encoder not in (_tar, _tfrecord) or any(pa.null() in types_within(kind) for kind in table.schema.types):
        return  # A column of nulls may yet get its type.
    from headrace.formats.archives.writer import member_columns, write_tar
    from headrace.formats.tfrecord import encode_records

    head = table.slice(0, _HEAD_ROWS)
    if encoder is _tar:
        write_tar(pa.MockOutputStream(), member_columns(head), [head], 0)
    else:
        encode_records(head.combine_chunks().to_batches()[0])


def _parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    import pyarrow.parquet as pq

    stored = _for_parquet(schema)
    with _created(path) as file, pq.ParquetWriter(file, stored, compression="zstd", write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(with_filled_nulls(table, stored), row_group_size=table.num_rows)
            del table  # Before the next is read.


def _for_parquet(schema: pa.Schema) -> pa.Schema:
    """Return the schema with a map for each struct that has no fields, which Parquet cannot hold."""

    def stored(kind: pa.DataType) -> pa.DataType:
        if not any(pa.types.is_struct(each) and not each.num_fields for each in types_within(kind)):
            return kind
        if pa.types.is_list(kind):
            return pa.list_(stored(kind.value_type))
        if pa.types.is_struct(kind) and kind.num_fields:
            return pa.struct([field.with_type(stored(field.type)) for field in kind])
        return pa.map_(pa.string(), pa.string()) if pa.types.is_struct(kind) else kind

    return pa.schema([field.with_type(stored(field.type)) for field in schema], schema.metadata)


def _arrow(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write an Arrow file without compression, so that it can be read in place."""
    plain = without_dictionaries(schema)  # A file has one for a column, which is not known before its last row.
    with _created(path) as file, pa.ipc.new_file(file, plain) as writer:
        for table in tables:
            writer.write_table(table if plain == schema else table.cast(plain))
            del table


def _array_record(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    from headrace.formats.arrayrecord.writer import write_array_record

    def records(column: pa.Array) -> list[bytes]:
        if column.null_count:
            raise InputError("ArrayRecord cannot hold a null. Filter those rows out.")
        return list(column.to_pylist())

    batches = (records(chunk) for table in tables for chunk in table.column(0).chunks)
    if not is_object(path):
        write_array_record(path, batches)
        return
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:  # The official writer needs a file.
        write_array_record(local := Path(folder, "records"), batches)
        _upload(local, path)


def _tar(
    path: Path, schema: pa.Schema, tables: Iterable[pa.Table], columns: Sequence[Any] = (), first_row: int = 0
) -> None:
    from headrace.formats.archives.writer import write_tar

    with path.open("wb") as file:
        write_tar(file, columns, tables, first_row)


def _tfrecord(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    from headrace.formats.tfrecord import encode_records

    with path.open("wb") as file:
        for table in tables:
            file.writelines(map(encode_records, table.to_batches()))
            del table


def _upload(local: Path, path: Path) -> None:
    with local.open("rb") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)


def _created(path: Path) -> Any:
    return path.open("wb") if is_object(path) else pa.OSFile(str(path), "wb")


def prepare(encoder: Encoder) -> None:
    if encoder is _array_record:
        from headrace.system.extras import need

        need("array_record.python.array_record_module", "arrayrecord", "Writing ArrayRecord")


_ENCODERS: dict[str, Encoder] = {
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".array_record": _array_record,
    ".tar": _tar,
    ".tfrecord": _tfrecord,
    ".tfrecords": _tfrecord,
}
