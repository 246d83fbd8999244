"""The kernels. They work on addresses, so one call serves every column and any number of record batches.

`locate` is the only one that reads offsets from a file, and it checks each. The others trust what it gives.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.jit.addresses import at, copy_bytes
from headrace.jit.compiler import Kernel, inline
from headrace.system.compat import ARRAY_DATA_OFFSET_BYTES

# What `locate` knows of one column in one record batch.
FIELDS = OFFSETS, OFFSET_BYTES, VALUES, VALUE_COUNT, VALIDITY, FIRST_BIT = range(6)
# How `pad_rows` converts: not at all, or from one of these to int64.
WIDENED = tuple(map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4")))
AS_IS = -1
_AHEAD = 4  # Rows between a prefetch and its use.


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(types.int64), emit


@inline
def _bit(address: Any, index: Any) -> Any:
    return (at(address + (index >> 3), np.uint8)[0] >> (index & 7)) & 1


@inline
def _prefetch_row(address: Any, size: Any) -> None:
    for line in range(0, min(size, 1024), 64):
        _prefetch(address + line)


@Kernel
def locate(
    starts: Any, table: Any, forms: Any, rows: Any, chunks: Any, addresses: Any, lengths: Any, valid: Any
) -> Any:
    """Find each row's values in each column. Return -1, or `column * len(rows) + index` where offsets are wrong.

    `forms` has each column's bytes for a value and, where that is fixed, its values in a row. For a column of bits,
    the bytes are zero and the "address" is the bit itself.
    """
    for index in range(len(rows)):
        low, size = 0, len(starts) - 1
        while size > 1:
            half = size >> 1
            low += half * (starts[low + half] <= rows[index])
            size -= half
        chunks[index] = low
    for column in range(len(forms)):
        value_bytes, fixed = forms[column, 0], forms[column, 1]
        for index in range(len(rows)):
            entry, row = column * (len(starts) - 1) + chunks[index], rows[index] - starts[chunks[index]]
            present = table[entry, VALIDITY] == 0 or _bit(table[entry, VALIDITY], table[entry, FIRST_BIT] + row) == 1
            if table[entry, OFFSET_BYTES] == 0:
                first, last = row * fixed, (row + 1) * fixed
            elif not present:
                first = last = 0
            elif table[entry, OFFSET_BYTES] == 4:
                narrow = at(table[entry, OFFSETS] + 4 * row, np.int32)
                first, last = np.int64(narrow[0]), np.int64(narrow[1])
            else:
                wide = at(table[entry, OFFSETS] + 8 * row, np.int64)
                first, last = wide[0], wide[1]
            if not 0 <= first <= last <= table[entry, VALUE_COUNT]:
                return column * len(rows) + index
            if value_bytes:
                addresses[column, index] = table[entry, VALUES] + first * value_bytes
            else:
                addresses[column, index] = _bit(table[entry, VALUES], table[entry, FIRST_BIT] + row)
            lengths[column, index], valid[column, index] = last - first, present
    return -1


@Kernel
def join_rows(addresses: Any, lengths: Any, value_bytes: Any, target: Any) -> None:
    """Copy one column's rows, end to end."""
    for index in range(len(addresses)):
        if index + _AHEAD < len(addresses):
            _prefetch_row(addresses[index + _AHEAD], lengths[index + _AHEAD] * value_bytes)
        copy_bytes(target, addresses[index], lengths[index] * value_bytes)
        target += lengths[index] * value_bytes


@Kernel
def scatter_rows(addresses: Any, lengths: Any, places: Any, value_bytes: Any, target: Any) -> None:
    """Copy runs of values, each to its own place in the target."""
    for index in range(len(addresses)):
        if index + _AHEAD < len(addresses):
            _prefetch_row(addresses[index + _AHEAD], lengths[index + _AHEAD] * value_bytes)
        copy_bytes(target + places[index] * value_bytes, addresses[index], lengths[index] * value_bytes)


@inline
def _widen(target: Any, source: Any, count: Any, dtype: Any) -> None:
    wide, narrow = at(target, np.int64), at(source, dtype)
    for index in range(count):
        wide[index] = narrow[index]


@inline
def _fill(target: Any, count: Any, bits: Any, dtype: Any) -> None:
    values = at(target, dtype)
    for index in range(count):
        values[index] = bits


@Kernel
def pad_rows(addresses: Any, lengths: Any, jobs: Any, size: Any, targets: Any, widths: Any) -> None:
    """Copy rows into batches of `size`, each with a width and a target, the `id` of an array, for each job.

    A job is a column, its bytes for a value, its conversion, and the bits of its padding.
    """
    rows = addresses.shape[1]
    for job in range(len(jobs)):
        column, value_bytes, conversion, bits = jobs[job, 0], jobs[job, 1], jobs[job, 2], jobs[job, 3]
        stride = value_bytes if conversion == AS_IS else 8
        for index in range(rows):
            if index + _AHEAD < rows:
                _prefetch_row(addresses[column, index + _AHEAD], lengths[column, index + _AHEAD] * value_bytes)
            batch = index // size
            width, source, count = widths[job, batch], addresses[column, index], lengths[column, index]
            target = (
                at(targets[job, batch] + ARRAY_DATA_OFFSET_BYTES, np.int64)[0] + (index - batch * size) * width * stride
            )
            if conversion == AS_IS:
                copy_bytes(target, source, count * stride)
            elif conversion == 0:
                _widen(target, source, count, np.int8)
            elif conversion == 1:
                _widen(target, source, count, np.uint8)
            elif conversion == 2:
                _widen(target, source, count, np.int16)
            elif conversion == 3:
                _widen(target, source, count, np.uint16)
            elif conversion == 4:
                _widen(target, source, count, np.int32)
            else:
                _widen(target, source, count, np.uint32)
            target, count = target + count * stride, width - count
            if stride == 8:
                _fill(target, count, bits, np.int64)
            elif stride == 4:
                _fill(target, count, bits, np.int32)
            elif stride == 2:
                _fill(target, count, bits, np.int16)
            else:
                _fill(target, count, bits, np.int8)
