"""Turns Arrow arrays of any type into what rows and batches hold. It is the kernels' specification, too."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.arrow import NanosecondTime
from headrace.datasets.collate import stack
from headrace.datasets.logical_plan import Shape
from headrace.errors import InputError
from headrace.tables.flat_types import fixed_shape, is_list, number_type

ARRAY_ROWS = {b"headrace.rows": b"arrays"}  # The metadata of a field that gives NumPy arrays in rows, and not lists.
_NANOSECOND_TIMES = pa.time64("ns")


def row_values(field: pa.Field, array: pa.Array) -> list[Any]:
    """Return what each row holds of a column."""
    if field.metadata == ARRAY_ROWS and (rows := number_rows(array)) is not None:
        return [row.copy() for row in rows]
    return python_values(field.name, array)


def python_values(name: str, array: pa.Array) -> list[Any]:
    """Return the values as pyarrow's `to_pylist` gives them, but with the nanoseconds of times of day."""
    values: list[Any]
    if not array.null_count and _is_exact(array.type):
        values = array.to_numpy().tolist()
    elif (
        not array.null_count
        and is_list(array.type)
        and _is_exact(array.type.value_type)
        and not array.flatten().null_count
    ):
        values = _split(array.flatten().to_numpy().tolist(), _lengths(array))
    else:
        try:
            values = _times(array) if array.type == _NANOSECOND_TIMES else array.to_pylist()
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise InputError(
                f"Column {name!r}, of type {array.type}, has a value that Python's types cannot hold ({error}). "
                'Leave it out with columns=, or use batch(...).loader(format="arrow").'
            ) from error
    return values


def batch_column(name: str, array: pa.Array, pad: float | None, shape: Shape) -> Any:
    """Return an array if all values are numbers, and otherwise a list, with None for nulls."""
    rows = number_rows(array)
    if rows is None:
        return python_values(name, array)
    if isinstance(rows, np.ndarray) and rows.ndim == 1:
        return rows.copy()
    return stack(name, list(rows), pad if fixed_shape(array.type) is None else None, shape)


def number_rows(array: pa.Array) -> Any:
    """Return one array whose first axis is the rows, or a list of arrays, or None unless all values are numbers."""
    kind = array.type
    if array.null_count:
        return None
    if pa.types.is_dictionary(kind):
        return number_rows(array.dictionary_decode())
    if isinstance(kind, pa.FixedShapeTensorType):
        return None if array.storage.flatten().null_count else array.to_numpy_ndarray()
    if isinstance(kind, pa.BaseExtensionType):
        return number_rows(array.storage) if is_list(kind.storage_type) else None
    if pa.types.is_boolean(kind) or number_type(kind) is not None:
        return array.to_numpy(zero_copy_only=False)
    if not (is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)):
        return None
    if (inner := number_rows(array.flatten())) is None:
        return None
    lengths = _lengths(array)
    if not isinstance(inner, np.ndarray):  # Its lists differ in length. Within each row they may still be alike.
        parts = _split(inner, lengths)
        if any(len({each.shape for each in part}) > 1 for part in parts):
            return None
        return [np.array(part, inner[0].dtype) for part in parts]
    if len(set(lengths)) == 1:
        return inner.reshape(len(lengths), lengths[0], *inner.shape[1:])
    return _split(inner.copy(), lengths)


def _times(array: pa.Array) -> list[Any]:
    pairs = zip(array.to_pylist(), array.view(pa.int64()).to_pylist(), strict=True)
    return [NanosecondTime.after_midnight(count) if count and count % 1000 else time for time, count in pairs]


def _is_exact(kind: pa.DataType) -> bool:
    return number_type(kind) is not None and not pa.types.is_float16(kind)


def _lengths(array: pa.Array) -> list[int]:
    if pa.types.is_fixed_size_list(array.type):
        return [array.type.list_size] * len(array)
    lengths: list[int] = (np.diff(array.offsets.to_numpy()) if is_list(array.type) else array.sizes.to_numpy()).tolist()
    return lengths


def _split(values: Any, lengths: list[int]) -> list[Any]:
    return [values[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
