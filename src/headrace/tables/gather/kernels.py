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
# How `pad_rows` and `pack_rows` convert: not at all, or from one of these to int64.
WIDENED = tuple(map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4")))
AS_IS = -1
_AHEAD = 4  # Rows between a prefetch and its use.
_PART_TOKENS = 256
_PAGE_BYTES = 4096  # No system has smaller pages.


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
def _convert(target: Any, source: Any, count: Any, stride: Any, conversion: Any) -> None:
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
            _convert(target, source, count, stride, conversion)
            target, count = target + count * stride, width - count
            if stride == 8:
                _fill(target, count, bits, np.int64)
            elif stride == 4:
                _fill(target, count, bits, np.int32)
            elif stride == 2:
                _fill(target, count, bits, np.int16)
            else:
                _fill(target, count, bits, np.int8)


@inline
def _search(bounds: Any, rows: Any, length: Any, found: Any) -> Any:
    """Find the document in which each row starts, and return whether all the rows exist.

    All go down a level together, so that their cache misses overlap.
    """
    size = len(bounds) - 1
    for index in range(len(rows)):
        found[index] = 0
        if not 0 <= rows[index] < bounds[size] // length:
            return False
    while size > 1:
        half = size >> 1
        for index in range(len(rows)):
            found[index] += half * (bounds[found[index] + half] <= rows[index] * length)
        size -= half
    return True


@Kernel
def pack_rows(bounds: Any, addresses: Any, rows: Any, firsts: Any, job: Any, batch: Any, places: Any) -> Any:
    """Copy packed rows of tokens, as int64, into a batch, or return -1 if one does not exist.

    Document i lies at `addresses[i]`, and takes the places from `bounds[i]` to `bounds[i + 1]`. `firsts` is scratch
    space, a number for each row. `job` has a row's length, a token's bytes, its conversion, the separator, and whether
    that is added or is among the tokens. `batch` is the `id` of the array of tokens, and `places` that of the array of
    positions, or 0.
    """
    length, value_bytes, conversion, separator, added, is_separated = job[0], job[1], job[2], job[3], job[4], job[5]
    if not _search(bounds, rows, length, firsts):
        return -1
    for index in range(len(rows)):
        ahead = min(index + 1, len(rows) - 1)
        coming = addresses[firsts[ahead]] + (rows[ahead] * length - bounds[firsts[ahead]]) * value_bytes
        tokens = at(batch + ARRAY_DATA_OFFSET_BYTES, np.int64)[0] + index * length * 8
        positions = at(at((places or batch) + ARRAY_DATA_OFFSET_BYTES, np.int64)[0] + index * length * 8, np.int64)
        document, start, done = firsts[index], rows[index] * length, 0
        while done < length:
            left = bounds[document + 1] - start - done
            count = min(left - added, length - done)
            source = addresses[document] + (start + done - bounds[document]) * value_bytes
            for part in range(0, count, _PART_TOKENS):  # The next row is fetched bit by bit, while this is written.
                some = min(_PART_TOKENS, count - part)
                _prefetch_row(coming + (done + part) * value_bytes, some * value_bytes)
                _convert(tokens + 8 * (done + part), source + part * value_bytes, some, 8, conversion)
            if added and done + count < length:
                at(tokens, np.int64)[done + count] = separator
                count += 1
            if places:
                for place in range(count):
                    positions[done + place] = place
            document, done = document + 1, done + count
        if places and is_separated:
            for place in range(1, length):
                positions[place] = 0 if at(tokens, np.int64)[place - 1] == separator else positions[place - 1] + 1
    return 0


@Kernel
def touch_rows(bounds: Any, addresses: Any, rows: Any, firsts: Any, job: Any) -> Any:
    """Read a byte from each page that `pack_rows` would read, and return their sum, or -1 if a row does not exist."""
    length, value_bytes, added, total = job[0], job[1], job[4], 0
    if not _search(bounds, rows, length, firsts):
        return -1
    for index in range(len(rows)):
        document, place, stop = firsts[index], rows[index] * length, (rows[index] + 1) * length
        while place < stop:
            source = addresses[document] + (place - bounds[document]) * value_bytes
            end = source + (min(bounds[document + 1] - added, stop) - place) * value_bytes
            while source < end:
                total += at(source, np.uint8)[0]
                source = (source | _PAGE_BYTES - 1) + 1
            document += 1
            place = bounds[document]
    return total
