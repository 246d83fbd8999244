"""Makes Arrow record batches of columns and rows that are Python or NumPy values."""

import datetime
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.arrow_types import NanosecondTime, as_stored, filled_type, plain_type, with_categories
from headrace.datasets.containers import map_leaves
from headrace.datasets.logical_plan import RowTypes, StoredColumn
from headrace.errors import InputError


def record_batch(columns: Mapping[Any, Any], types: RowTypes | None = None) -> pa.RecordBatch:
    """Return the columns as a batch. Those that `types` knows get their stored types, where those hold the values."""
    stored = types.with_renamed(columns).columns if types else {}
    arrays = {str(name): _array(name, values, stored.get(name)) for name, values in columns.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise InputError(f"The columns of a batch differ in length: {lengths}. Give each one value for each row.")
    required = {name for name in arrays if name in stored and not stored[name].field.nullable}
    fields = [(name, each.type, name not in required or each.null_count > 0) for name, each in arrays.items()]
    return pa.RecordBatch.from_arrays(list(arrays.values()), schema=pa.schema([pa.field(*each) for each in fields]))


def typed_rows(rows: Sequence[Mapping[Any, Any]], types: RowTypes) -> pa.RecordBatch:
    """Return a batch of rows that are still as their source gave them."""
    schema = types.schema
    names = set(schema.names)
    if any(row.keys() != names for row in rows):
        raise InputError(f"A filter changed the columns of a row, which were {schema.names}. Do that in a map.")
    columns = {}
    for field in schema:
        values = [row[field.name] for row in rows]
        encoded = isinstance(field.type, (pa.BaseExtensionType, pa.DictionaryType, pa.UnionType, pa.Time64Type))
        columns[field.name] = values if encoded else pa.array(values, field.type)
    batch = record_batch(columns, types)
    return with_filled_nulls(batch, filled_schema(batch.schema, types))


def filled_schema(schema: pa.Schema, types: RowTypes) -> pa.Schema:
    """Return the schema with stored types for whatever held only nulls and empty lists.

    If its columns are then those of the source, it gets the source's metadata too.
    """
    stored = {name: column.field.type for name, column in types.columns.items()}
    fields = [each.with_type(filled_type(each.type, stored.get(each.name, each.type))) for each in schema]
    same = types.metadata and {each.name: plain_type(each.type) for each in fields} == {
        name: plain_type(kind) for name, kind in stored.items()
    }
    return pa.schema(fields, schema.metadata or (types.metadata if same else None))


def with_filled_nulls(rows: Any, schema: pa.Schema) -> Any:
    """Return a table or a record batch in the schema that `filled_schema` gave for it."""
    if rows.schema == schema:
        return rows

    def filled(column: Any, kind: pa.DataType) -> Any:
        return pa.nulls(len(column), kind) if pa.types.is_null(column.type) else pa.array(column.to_pylist(), kind)

    pairs = zip(rows.columns, schema.types, strict=True)
    return type(rows).from_arrays([each if each.type == to else filled(each, to) for each, to in pairs], schema=schema)


def _array(name: Any, values: Any, stored: StoredColumn | None) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, (str, bytes, Mapping)) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise InputError(
            f"Column {name!r} of a batch is one {type(values).__name__}. After batch, give a list or an array for each."
        )
    try:
        values = _host(values)
        if stored is None:
            return _inferred(values)
        array = as_stored(values, plain_type(stored.field.type) if stored.guessed else stored.field.type, _inferred)
        ordered = stored.categories is not None and pa.types.is_dictionary(array.type)
        return with_categories(array, stored.categories) if ordered else array
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise InputError(f"Column {name!r} has no Arrow type ({error}). Convert its values with map.") from error


def _inferred(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray):
        return _nested(values)
    try:
        return _of_list(values)
    except (pa.ArrowException, TypeError):  # Only now is it worth a look for tensors deep within the values.
        return _of_list(map_leaves(list(values), _is_array, _as_lists))


def _of_list(values: Sequence[Any]) -> pa.Array:
    first = next((value for value in values if value is not None), None)
    if hasattr(first, "ndim") and not isinstance(first, np.generic):  # pyarrow takes only NumPy, in one dimension.
        values = [_host(value) for value in values]
        if any(getattr(value, "ndim", 1) != 1 for value in values):
            parts = [pa.nulls(1) if value is None else _nested(np.asarray(value)[None]) for value in values]
            schemas = [pa.schema([("", kind)]) for kind in dict.fromkeys(part.type for part in parts)]
            kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
            return pa.concat_arrays([part.cast(kind) for part in parts])
    if getattr(first, "unit", None) == "ns" and isinstance(first, (datetime.datetime, datetime.timedelta)):
        inferred = pa.array([first]).type  # These are pandas's times, and pyarrow would round them to microseconds.
        return pa.array(values, pa.timestamp("ns", inferred.tz) if hasattr(inferred, "tz") else pa.duration("ns"))
    if isinstance(first, datetime.time) and NanosecondTime in map(type, values):
        extra = [getattr(value, "nanosecond", 0) for value in values]
        whole = pa.array(values, pa.time64("ns")).cast(pa.int64()).fill_null(0).to_numpy()
        return pa.array(whole + extra, pa.time64("ns"), mask=np.array([value is None for value in values]))
    if type(first) is datetime.date and any(isinstance(value, datetime.datetime) for value in values):
        raise TypeError("some values are dates, and others have a time of day too")  # pyarrow would drop the times.
    if isinstance(first, datetime.datetime):
        if len({value.tzinfo is None for value in values if isinstance(value, datetime.datetime)}) > 1:
            raise TypeError("some times have a time zone, and others have none")  # pyarrow would follow the first.
    try:
        return pa.array(values)
    except OverflowError:
        return pa.array(values, pa.uint64())


def _nested(array: np.ndarray[Any, Any]) -> pa.Array:
    """Lists, not fixed-size lists, since the next batch may have another width."""
    nested = pa.array(array.reshape(-1).astype(array.dtype.newbyteorder("="), copy=False))
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(int(np.prod(array.shape[:axis])) + 1) * array.shape[axis]
        nested = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), nested)
    return nested


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "dtype")


def _as_lists(array: Any) -> Any:
    """Return an array as what Arrow takes within a list or a dict: a scalar, or lists of one-dimensional arrays."""
    array = np.asarray(_host(array))
    return array[()] if array.ndim < 2 else list(map(_as_lists, array))


def _host(value: Any) -> Any:
    """Return a tensor as a NumPy array. Arrow lacks bfloat16 and float8, and float32 holds each of their values."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        in_numpy = not value.is_floating_point() or value.dtype in (torch.float16, torch.float64)
        dense = value.detach().to_dense()
        return (dense if in_numpy else dense.float()).numpy(force=True)
    if _is_array(value) and hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):  # JAX's, for one.
        value = np.asarray(value)
    narrow = isinstance(value, (np.ndarray, np.generic)) and value.dtype.type.__module__ == "ml_dtypes"
    return value.astype(np.float32) if narrow and "float" in value.dtype.name else value


def as_record_batch(batch: Any) -> Any:
    """What a function made of a batch. Only a dict of columns has a form in Arrow."""
    return record_batch(batch) if isinstance(batch, Mapping) else batch
