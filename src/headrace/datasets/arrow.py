"""Makes Arrow record batches of Python and NumPy values, in the types that they were stored as.

A function sees an int8 as an `int`, and a category as a `str`. Arrow would infer int64 and string from those, so each
gets its stored type back wherever that changes no value. NumPy values and tensors carry a type of their own, which is
the function's choice, and is kept. Start at `record_batch`.
"""

import contextlib
import datetime
import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from headrace.datasets.containers import map_leaves
from headrace.datasets.logical_plan import RowTypes, StoredColumn
from headrace.errors import InputError

_types = pa.types
_INFERABLE = tuple(
    pa.from_numpy_dtype(np.dtype(code)) for code in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8")
)
Infer = Callable[[Any], pa.Array]


class NanosecondTime(datetime.time):
    """A time of day that also keeps the nanoseconds after its last microsecond, which Python's own would drop."""

    nanosecond = 0

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return *super().__reduce_ex__(protocol), vars(self)

    @classmethod
    def after_midnight(cls, nanoseconds: int) -> "NanosecondTime":
        seconds, rest = divmod(nanoseconds, 10**9)
        time = cls(seconds // 3600, seconds // 60 % 60, seconds % 60, rest // 1000)
        time.nanosecond = rest % 1000
        return time


def as_stored(values: Any, stored: pa.DataType, infer: Infer) -> pa.Array:
    """Return the values as an array of the stored type. Any part that does not fit it has the type from `infer`.

    A part that holds only nulls has the null type, since other rows may yet show that the function changed its type.
    """
    if isinstance(values, np.ndarray) and values.dtype != object:
        return _in_stored_layout(infer(values), stored)
    first = next((value for value in values if value is not None), None)
    if first is None:
        return pa.nulls(len(values))
    if hasattr(first, "dtype"):
        return _in_stored_layout(infer(values), stored)
    if isinstance(stored, pa.BaseExtensionType) and _types.is_nested(stored.storage_type):
        return _in_stored_layout(as_stored(values, stored.storage_type, infer), stored)
    if isinstance(stored, pa.BaseExtensionType):  # Python may know it by another class, as it does a UUID.
        array = infer(values)
        return array if array.type == stored else _in_stored_layout(_narrowed(array, stored.storage_type), stored)
    if _types.is_dictionary(stored) or _types.is_run_end_encoded(stored):
        return _in_stored_layout(as_stored(values, stored.value_type, infer), stored)
    if _types.is_union(stored):
        return _unions(values, stored, infer)
    classes = set(map(type, values)) - {type(None)} if _types.is_nested(stored) else ()
    if _types.is_struct(stored) and classes == {dict}:
        return _structs(values, stored, infer)
    if _types.is_map(stored) and classes == {list} and all(map(_is_pair, _flat(values))):
        return _maps(values, stored, infer)
    if _is_list(stored) and classes and classes <= {list, tuple}:
        return _lists(values, stored, infer)
    return _narrowed(infer(values), stored)


def filled_type(kind: pa.DataType, stored: pa.DataType) -> pa.DataType:
    """Return `kind` with the stored type in each place where it has the null type."""
    storage = getattr(stored, "storage_type", stored)
    if _types.is_null(kind):
        return stored
    if _types.is_struct(kind) and _types.is_struct(storage):
        known = {field.name: field.type for field in storage}
        return pa.struct([each.with_type(filled_type(each.type, known.get(each.name, each.type))) for each in kind])
    if _types.is_map(kind) and _types.is_map(storage):
        return pa.map_(kind.key_type, filled_type(kind.item_type, storage.item_type))
    if not (_types.is_list(kind) and _is_list(storage)):
        return kind
    if (items := filled_type(kind.value_type, storage.value_type)) == kind.value_type:
        return kind
    any_length = storage is stored and not _types.is_fixed_size_list(stored)
    return stored if items == storage.value_type and any_length else pa.list_(items)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that has the same values in the usual layout, with no encoding, extension or fixed size."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.list_(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if _types.is_dictionary(kind) or _types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if _is_list(kind):
        return pa.list_(plain_type(kind.value_type))
    if _types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if _types.is_large_string(kind) or _types.is_string_view(kind):
        return pa.string()
    if _types.is_large_binary(kind) or _types.is_binary_view(kind) or _types.is_fixed_size_binary(kind):
        return pa.binary()
    return kind


def with_categories(array: pa.Array, categories: pa.Array) -> pa.Array:
    """Return an ordered dictionary array with its categories in the given order, and any new ones after those."""
    import pyarrow.compute as pc

    new = array.dictionary.filter(pc.invert(pc.is_in(array.dictionary, categories)))
    dictionary = pa.concat_arrays([categories, new])
    indices = pc.index_in(array.dictionary, dictionary).take(array.indices)
    return pa.DictionaryArray.from_arrays(_narrowed(indices, array.type.index_type), dictionary, ordered=True)


def _narrowed(array: pa.Array, stored: pa.DataType) -> pa.Array:
    """Cast inferred scalars to a stored type of their own family, unless a value would change."""
    if array.type == stored or not _same_family(array.type, stored):
        return array
    try:
        narrow = array.cast(stored)
    except pa.ArrowException:
        return array
    if _types.is_floating(stored):  # Arrow's check lets floats round and overflow.
        before, after = (each.to_numpy(zero_copy_only=False) for each in (array, narrow))
        return narrow if np.array_equal(before, after, equal_nan=True) else array
    return narrow


def _same_family(inferred: pa.DataType, stored: pa.DataType) -> bool:
    if _types.is_timestamp(inferred) and _types.is_timestamp(stored):
        return bool(inferred.tz == _zone_through_python(stored.tz))
    families = (_types.is_integer, _types.is_floating, _types.is_decimal, _types.is_date, _types.is_time)
    if any(test(inferred) and test(stored) for test in (*families, _types.is_duration)):
        return True
    return not _types.is_nested(stored) and inferred == plain_type(stored)


@functools.cache
def _zone_through_python(zone: str | None) -> Any:
    """Return the name that a time zone comes back with, which for "+00:00" is "UTC"."""
    return pa.array([pa.scalar(0, pa.timestamp("s", zone)).as_py()]).type.tz


def _in_stored_layout(array: pa.Array, stored: pa.DataType) -> pa.Array:
    """Restore the stored encoding, extension or kind of list, if the values within already have the stored type."""
    if array.type == stored:
        return array
    if isinstance(stored, pa.FixedShapeTensorType) and _has_shape(array, stored):
        size = stored.storage_type.list_size
        array = pa.FixedSizeListArray.from_arrays(array.flatten(recursive=True), size)
    if isinstance(stored, pa.BaseExtensionType):
        storage = _in_stored_layout(array, stored.storage_type)
        return pa.ExtensionArray.from_storage(stored, storage) if storage.type == stored.storage_type else array
    if plain_type(array.type) != plain_type(stored):
        return array
    with contextlib.suppress(pa.ArrowException):  # Lists may have other lengths now, or nulls where none may be.
        if _types.is_dictionary(stored):
            encoded = array.cast(stored.value_type).dictionary_encode()
            indices = _narrowed(encoded.indices, stored.index_type)
            return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, ordered=stored.ordered)
        if _types.is_run_end_encoded(stored) or _types.is_list_view(stored) or _types.is_large_list_view(stored):
            return pa.array(array.to_pylist(), stored)  # Arrow has no cast to these.
        return array.cast(stored)
    return array


def _has_shape(array: pa.Array, tensor: pa.FixedShapeTensorType) -> bool:
    """Return whether every row is nested lists of the tensor's shape and type."""
    if tensor.permutation and list(tensor.permutation) != sorted(tensor.permutation):
        return False
    for size in tensor.shape:
        if not _types.is_list(array.type) or array.null_count or (np.diff(array.offsets.to_numpy()) != size).any():
            return False
        array = array.flatten()
    return bool(array.type == tensor.value_type)


def _lists(values: Sequence[Any], stored: pa.DataType, infer: Infer) -> pa.Array:
    first = next((item for value in filter(None, values) for item in value if item is not None), None)
    if type(first) in (int, float) and stored.value_type in _INFERABLE:  # Tokens, which are worth a quicker way.
        items = _narrowed(infer(values).flatten(), stored.value_type)
    else:
        items = as_stored(_flat(values), stored.value_type, infer)
    lists = pa.ListArray.from_arrays(_offsets(values), items, mask=_nulls(values))
    return _in_stored_layout(lists, stored) if items.type == stored.value_type else lists


def _maps(values: Sequence[Any], stored: pa.MapType, infer: Infer) -> pa.Array:
    if not (pairs := _flat(values)):
        return pa.array(values, stored)
    keys = as_stored([key for key, _ in pairs], stored.key_type, infer)
    items = as_stored([item for _, item in pairs], stored.item_type, infer)
    return pa.MapArray.from_arrays(_offsets(values), keys, items, mask=_nulls(values))


def _structs(values: Sequence[Mapping[Any, Any] | None], stored: pa.StructType, infer: Infer) -> pa.Array:
    names = list(dict.fromkeys(_flat(values)))
    if not names or not all(isinstance(name, str) for name in names):
        return infer(values)
    known, fields, children = {field.name: field for field in stored}, [], []
    for name in names:
        members = [None if value is None else value.get(name) for value in values]
        child = as_stored(members, known[name].type, infer) if name in known else infer(members)
        required = name in known and not known[name].nullable and not child.null_count
        fields.append(pa.field(name, child.type, nullable=not required))
        children.append(child)
    return pa.StructArray.from_arrays(children, fields=fields, mask=_nulls(values))


def _unions(values: Sequence[Any], stored: pa.UnionType, infer: Infer) -> pa.Array:
    """Give each value to the first member of the union that holds it exactly."""

    def member_of(value: Any) -> int | None:
        fits = (value is None or as_stored([value], field.type, infer).type == field.type for field in stored)
        return next((at for at, fit in enumerate(fits) if fit), None)

    chosen = [member for member in map(member_of, values) if member is not None]
    if len(chosen) < len(values):
        return infer(values)
    members, pairs = np.array(chosen), list(zip(values, chosen, strict=True))
    codes, names = pa.array(np.array(stored.type_codes, np.int8)[members]), [field.name for field in stored]
    children = [
        pa.array([value if member == at else None for value, member in pairs], field.type)
        for at, field in enumerate(stored)
    ]
    if stored.mode == "sparse":
        return pa.UnionArray.from_sparse(codes, children, names, stored.type_codes)
    offsets = pa.array(np.arange(len(values), dtype=np.int32))
    return pa.UnionArray.from_dense(codes, offsets, children, names, stored.type_codes)


def _flat(values: Sequence[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(filter(None, values)))


def _offsets(values: Sequence[Any]) -> pa.Array:
    return pa.array([0, *itertools.accumulate(len(value or ()) for value in values)], pa.int32())


def _nulls(values: Sequence[Any]) -> pa.Array | None:
    nulls = [value is None for value in values]
    return pa.array(nulls) if any(nulls) else None


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and value[0] is not None


def _is_list(kind: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists) and not _types.is_map(kind)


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
    """Return the arrays as lists, and not as fixed-size lists, since the next batch may have another width."""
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
    """Return what a function made of a batch as a record batch. Only a dict of columns has a form in Arrow."""
    return record_batch(batch) if isinstance(batch, Mapping) else batch
