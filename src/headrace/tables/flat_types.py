"""The Arrow types whose rows are one run of bytes, which the kernels can therefore gather."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets.arrow import plain_type
from headrace.errors import InputError

_types = pa.types


@dataclass(frozen=True)
class Form:
    type: pa.DataType
    storage: pa.DataType  # The same, unless it is an extension type.
    value_bytes: int  # Zero for bits.
    offset_bytes: int = 0  # Zero where every row has `fixed` values.
    fixed: int = 1
    listed: bool = False  # Whether the values are a child array.
    dtype: np.dtype[Any] | None = None  # Where the values are numbers.
    shape: tuple[int, ...] = ()  # Of a row of fixed size.

    def entry(self, array: pa.Array) -> tuple[int, ...] | None:
        """Return a validated array's row of the kernels' table, or None if nulls lie within its lists."""
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        buffers, offset = [buffer.address if buffer else 0 for buffer in array.buffers()], array.offset
        values, count = buffers[-1], len(array) * self.fixed
        if self.listed:
            if (child := array.values).null_count:
                return None
            values += child.offset * self.value_bytes
            count = len(child) if self.offset_bytes else count
        elif self.offset_bytes:
            count = array.buffers()[2].size if values else 0
        if not self.offset_bytes:
            values += offset * self.fixed * self.value_bytes
        offsets = buffers[1] + offset * self.offset_bytes if self.offset_bytes else 0
        return offsets, self.offset_bytes, values, count, buffers[0] if array.null_count else 0, offset

    def array(self, data: NDArray[Any], lengths: NDArray[np.int64], valid: NDArray[np.bool_]) -> pa.Array:
        """Return an array made from the rows' bytes, end to end."""
        buffers = [None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))]
        if self.offset_bytes:
            offsets = np.concatenate([[0], np.cumsum(lengths)])
            if offsets[-1] >= 1 << (8 * self.offset_bytes - 1):
                raise InputError(
                    f"{len(valid):,} rows of type {self.type} hold too much for Arrow. Use a smaller batch."
                )
            buffers.append(pa.py_buffer(offsets.astype(f"i{self.offset_bytes}")))
        if self.listed:
            child = pa.Array.from_buffers(
                self.storage.value_type, len(data) // self.value_bytes, [None, pa.py_buffer(data)]
            )
            array = pa.Array.from_buffers(self.storage, len(valid), buffers, children=[child])
        else:
            array = pa.Array.from_buffers(self.storage, len(valid), [*buffers, pa.py_buffer(data)])
        return array if self.storage is self.type else pa.ExtensionArray.from_storage(self.type, array)


def form_of(kind: pa.DataType) -> Form | None:
    storage = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    tensor = isinstance(kind, pa.FixedShapeTensorType) and not is_permuted(kind)
    plain = storage is kind or tensor  # Any other extension gives its values a meaning of its own.
    if _types.is_boolean(storage):
        return Form(kind, storage, 0)
    if _types.is_string(storage) or _types.is_binary(storage):
        return Form(kind, storage, 1, 4)
    if _types.is_large_string(storage) or _types.is_large_binary(storage):
        return Form(kind, storage, 1, 8)
    if _is_flat(storage):
        return Form(kind, storage, storage.byte_width, dtype=number_type(storage) if plain else None)
    if not is_list(storage) or not _is_flat(storage.value_type):
        return None
    size, dtype = storage.value_type.byte_width, number_type(storage.value_type) if plain else None
    if _types.is_fixed_size_list(storage):
        shape = tuple(kind.shape) if tensor else (storage.list_size,)
        return Form(kind, storage, size, 0, storage.list_size, True, dtype, shape)
    return Form(kind, storage, size, 8 if _types.is_large_list(storage) else 4, 0, True, dtype)


def is_permuted(kind: pa.FixedShapeTensorType) -> bool:
    return bool(kind.permutation) and list(kind.permutation) != sorted(kind.permutation)


def is_list(kind: pa.DataType) -> bool:
    return bool(_types.is_list(kind) or _types.is_large_list(kind) or _types.is_fixed_size_list(kind))


def fixed_shape(kind: pa.DataType) -> tuple[int, ...] | None:
    """Return the shape that every row of this type has, or None if rows may differ."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape)
    kind = getattr(kind, "storage_type", kind)
    if not _types.is_fixed_size_list(kind):
        return None if _types.is_nested(kind) else ()
    inner = fixed_shape(kind.value_type)
    return None if inner is None else (kind.list_size, *inner)


def number_type(kind: pa.DataType) -> np.dtype[Any] | None:
    letter = "f" if _types.is_floating(kind) else "i" if _types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.byte_width}") if _types.is_floating(kind) or _types.is_integer(kind) else None


def numbers_within(kind: pa.DataType) -> tuple[np.dtype[Any] | None, int]:
    """Return the type of the numbers or truth values that a column holds, and how many lists lie round each."""
    kind, depth = plain_type(kind), 0
    while _types.is_list(kind):
        kind, depth = kind.value_type, depth + 1
    return np.dtype(bool) if _types.is_boolean(kind) else number_type(kind), depth


def _is_flat(kind: pa.DataType) -> bool:
    sized = _types.is_timestamp(kind) or _types.is_date(kind) or _types.is_time(kind) or _types.is_duration(kind)
    return bool(sized or _types.is_decimal(kind) or number_type(kind) is not None)
