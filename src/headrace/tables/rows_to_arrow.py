"""Makes Arrow tables of the values that are to be written, and finds the types that hold them all."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.datasets.arrow import plain_type, record_batch, typed_rows
from headrace.datasets.collate import columns_of
from headrace.datasets.logical_plan import RowTypes
from headrace.errors import InputError
from headrace.tables.dictionary_types import types_within, with_wide_dictionaries


def table_of(values: list[Any], *, batched: bool, schema: pa.Schema | None, types: RowTypes) -> pa.Table | None:
    """Return the values as a table, or None for no rows.

    `schema` is the source's, where rows reach the output unchanged. `types` has the stored columns in any case.
    """
    types = RowTypes(schema, types.columns)
    if batched or (values and _is_table(values[0])):
        made = (_of_batch(each, types) if batched or _is_table(each) else _of_rows([each], types) for each in values)
        tables = [table for table in made if table.num_rows]
    elif values and schema is not None and isinstance(values[0], Mapping):
        tables = [pa.table(typed_rows(values, types))]
    else:
        tables = [table for table in [_of_rows(values, types)] if table.num_rows]
    return joined(tables, schema and with_wide_dictionaries(schema)) if tables else None


def narrowed(table: pa.Table, is_tokens: Callable[[str], bool]) -> pa.Table:
    """Return the table with its columns of tokens in the narrowest types that hold their values."""
    for at, field in enumerate(table.schema):
        listed = pa.types.is_list(field.type)
        if is_tokens(field.name) and (field.type.value_type if listed else field.type) == pa.int64():
            low, high = (
                each or 0 for each in pc.min_max(pc.list_flatten(table[at]) if listed else table[at]).as_py().values()
            )
            names = ("int8", "int16", "int32") if low < 0 else ("uint8", "uint16", "int32", "uint32")
            fitting = (name for name in names if np.iinfo(name).min <= low and high <= np.iinfo(name).max)
            kind = pa.type_for_alias(next(fitting, "int64"))
            table = table.set_column(at, field.name, table[at].cast(pa.list_(kind) if listed else kind))
    return table


def rough_size(value: Any, depth: int = 8) -> int:
    """Return about the size of a value's content. Unlike its memory, that is the same whichever worker made it."""
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if depth and isinstance(value, (list, tuple)):
        return len(value) and len(value) * rough_size(value[-1], depth - 1)
    if depth and isinstance(value, Mapping):
        return sum(rough_size(each, depth - 1) for each in value.values())
    if isinstance(value, np.ndarray):
        return value.nbytes
    shape = getattr(value, "shape", None)  # As of a tensor or a table.
    return 8 * math.prod(filter(None, shape)) if isinstance(shape, tuple) else 8


def joined(tables: Sequence[pa.Table], schema: pa.Schema | None = None) -> pa.Table:
    """Join tables in new buffers. A slice would take some of its neighbours' bytes into the file, and those vary."""
    last = None
    for table in tables:
        if table.schema != last:
            schema, last = widened(schema, with_wide_dictionaries(table.schema)), table.schema
    whole = pa.concat_tables([cast(table, schema) for table in tables])
    return pa.Table.from_arrays(list(map(_copied, whole.columns)), schema=schema)


def _copied(column: pa.ChunkedArray) -> Any:
    if _is_view(column.type):  # Joining views keeps every buffer that any of them lay in.
        return pa.concat_arrays(column.cast(pa.large_binary()).chunks).cast(pa.binary_view()).view(column.type)
    if column.type.num_fields and any(map(_is_view, types_within(column.type))):
        return pa.array(column.to_pylist(), column.type)
    return pa.concat_arrays(column.chunks)


def _is_view(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string_view(kind) or pa.types.is_binary_view(kind))


def widened(schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    if not schema or not other or schema == other:
        return schema or other
    if sorted(schema.names) != sorted(other.names):
        raise InputError(
            f"Earlier rows have the columns {schema.names}, and later ones {other.names}. Give all the same."
        )
    with contextlib.suppress(pa.ArrowException):
        return pa.unify_schemas([schema, other], promote_options="permissive")
    try:
        return pa.schema([_widened_field(field, other.field(field.name)) for field in schema], schema.metadata)
    except pa.ArrowException as error:
        raise InputError(f"Later rows differ in type from earlier ones: {error}. Convert them with map.") from error


def _widened_field(*fields: pa.Field) -> pa.Field:
    """Return a field that holds them all. A stored layout that only some rows fitted gives way to the plain one."""
    with contextlib.suppress(pa.ArrowException):
        return pa.unify_schemas([pa.schema([each]) for each in fields], promote_options="permissive")[0]
    plain = [pa.schema([each.with_type(plain_type(each.type))]) for each in fields]
    return pa.unify_schemas(plain, promote_options="permissive")[0]


def cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table.replace_schema_metadata(schema.metadata)
    try:
        return table.select(schema.names).cast(schema)
    except pa.ArrowException as error:
        raise InputError(f"The rows have no type in common: {error}. Convert them with map.") from error


def _of_rows(rows: Any, types: RowTypes) -> pa.Table:
    if len(rows) and isinstance(rows[0], Mapping) and rows[0]:
        return pa.table(record_batch(columns_of(rows), types))
    if len(rows) and (rows[0] is None or isinstance(rows[0], (tuple, Mapping))):
        raise InputError(f"A row to be written is {rows[0]!r:.80}. Have the last function return a dict of columns.")
    name = "record" if len(rows) and isinstance(rows[0], (bytes, bytearray)) else "value"
    return pa.table(record_batch({name: rows}))


def _is_table(value: Any) -> bool:
    """Return whether it is Arrow's table or batch, or a data frame."""
    return isinstance(value, (pa.RecordBatch, pa.Table)) or (
        hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
    )


def _without_index(frame: Any) -> Any:
    """Return a frame with its labels as columns and no bare row numbers, which Arrow keeps only if uneven."""
    names = frame.index.names
    bare = list(names) == [None] and frame.index.dtype.kind in "iu"
    return frame.reset_index(drop=bare or all(name in frame.columns for name in names))


def _of_batch(batch: Any, types: RowTypes) -> pa.Table:
    if isinstance(batch, Mapping):
        return pa.table(record_batch(batch, types))
    if _is_table(batch) or hasattr(batch, "__arrow_c_stream__"):
        return pa.table(_without_index(batch) if _is_table(batch) and hasattr(batch, "reset_index") else batch)
    if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0:
        return _of_rows(batch, types)
    raise InputError(f"A batch to be written is {batch!r:.80}. Have the last function return a dict of columns.")
