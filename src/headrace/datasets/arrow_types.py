"""Gives values that passed through Python the Arrow types that they were stored as, wherever that changes no value.

A function sees an int8 as an `int`, and a category as a `str`. Arrow would infer int64 and string from those. NumPy
values and tensors carry a type of their own, which is the function's choice, and is kept.
"""

import contextlib
import datetime
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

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
