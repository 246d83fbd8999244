"""Decodes a range of a FLAC file's samples (RFC 9639), about twice as fast as libsndfile and without the GIL.

It takes what encoders write by default: blocks of one size, up to 24 bits, and predictors up to order 12. Every frame's
checksum is verified. For anything else, or at any doubt, it gives nothing, and libsndfile has the last word.
Positions are in bits from the start of the file, and no position can lead to a read outside it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.jit import simd
from headrace.jit.addresses import at
from headrace.jit.compiler import Kernel, inline

_MOST_ORDER = 12
_FIXED_PREDICTORS = ((0, 0, 0, 0), (1, 0, 0, 0), (2, -1, 0, 0), (3, -3, 1, 0), (4, -6, 4, -1))
_SAMPLE_BITS = (0, 8, 12, -1, 16, 20, 24, 32)
_LEFT_SIDE, _SIDE_RIGHT, _MID_SIDE = 8, 9, 10
_PEEKED_BITS = 56


class FlacFile(NamedTuple):
    data: bytes
    first_frame: int  # In bytes.
    block_size: int
    channels: int
    bits: int

    @classmethod
    def of(cls, data: bytes) -> "FlacFile | None":
        """Return the file, or None unless it is FLAC of a kind that the kernel takes."""
        if len(data) < 42 or data[:4] != b"fLaC" or data[4] & 0x7F or data[8:10] != data[10:12]:
            return None
        place, is_last = 4, False
        while not is_last and place + 4 <= len(data):
            is_last, place = data[place] > 0x7F, place + 4 + int.from_bytes(data[place + 1 : place + 4])
        layout, block_size = int.from_bytes(data[20:22]), int.from_bytes(data[8:10])
        channels, bits = (layout >> 9 & 7) + 1, (layout >> 4 & 31) + 1
        return cls(data, place, block_size, channels, bits) if bits in (8, 16, 24) and block_size >= 16 else None

    def read(self, start: int, stop: int) -> NDArray[np.float32] | None:
        """Return those samples, with a column for each channel, or None."""
        kernel, checksums = prepared()
        samples = np.empty((self.channels, stop - start), np.float32)
        block = np.zeros((self.channels + 1, _MOST_ORDER + self.block_size), np.int64)
        file = (np.frombuffer(self.data, np.uint8).ctypes.data, len(self.data))
        return samples.T if kernel(file, self.first_frame, self.bits, start, checksums, block, samples) else None


@functools.cache
def prepared() -> tuple[Callable[..., Any], NDArray[np.int64]]:
    """Return the machine code, and the CRC-16 of each byte when 0 to 7 zero bytes follow it."""
    rows, values = [], np.arange(256, dtype=np.int64) << 8
    for _ in range(8):
        for _ in range(8):
            values = (values << 1 ^ (values >> 15) * 0x8005) & 0xFFFF
        rows.append(values)
    table = np.array(rows)
    return Kernel(_decode).prepare((0, 0), 0, 0, 0, table, table, np.empty((1, 1), np.float32)), table


@intrinsic  # type: ignore[untyped-decorator]
def _big_endian(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1))

    return types.uint64(types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def _leading_zeros(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctlz(arguments[0], ir.IntType(1)(0))


@inline
def _peek(file: Any, position: int) -> Any:
    """Return a word that begins with the bits from there on."""
    byte = min(position >> 3, file[1] - 8)
    return _big_endian(file[0] + byte) << np.uint64(min(position - 8 * byte, 63))


@inline
def _first_bits(word: Any, count: int) -> Any:
    return np.int64(word >> np.uint64(1) >> np.uint64(63 - count))


@inline
def _unsigned(file: Any, position: int, count: int) -> Any:
    return _first_bits(_peek(file, position), count)


@inline
def _signed(file: Any, position: int, count: int) -> Any:
    return np.int64(_peek(file, position)) >> (64 - count) if count else 0


def _decode(file: Any, first_frame: int, bits: int, start: int, checksums: Any, block: Any, samples: Any) -> bool:
    (channels, count), block_size, step = samples.shape, block.shape[1] - _MOST_ORDER, np.float32(1 / (1 << bits - 1))
    byte, done = _seek(file, first_frame, start // block_size, channels, bits), 0
    while done < count:
        position, number, size, coupling = _header(file, byte, channels, bits)
        skipped = start + done - number * block_size
        if position < 0 or size > block_size or skipped >= size or skipped < 0 or (done and skipped):
            return False
        for channel in range(channels):
            is_side = coupling >= _LEFT_SIDE and channel == (coupling != _SIDE_RIGHT)
            values, factors = simd.row_of(block, channel), simd.row_of(block, channels)
            position = _subframe(file, position, bits + is_side, size, values, factors)
            if position < 0:
                return False
        end = (position + 7 >> 3) + 2
        if end > file[1] or _checksum(file, byte, end, checksums):
            return False
        if coupling >= _LEFT_SIDE:
            _uncouple(simd.row_of(block, 0), simd.row_of(block, 1), size, coupling)
        taken = min(size - skipped, count - done)
        for channel in range(channels):
            values, target = simd.row_of(block, channel), simd.row_of(samples, channel)
            for each in range(taken):
                target[done + each] = np.float32(np.int32(values[_MOST_ORDER + skipped + each])) * step
        byte, done = end, done + taken
    return True


@inline
def _seek(file: Any, low: int, wanted: int, channels: int, bits: int) -> Any:
    """Return the byte at which the frame of that number seems to begin, by bisection."""
    high, data = file[1] - 1, at(file[0], np.uint8)
    while wanted and low + 1 < high:
        middle = byte = (low + high) // 2
        number = -1
        while byte < high:
            if data[byte] == 0xFF and data[byte + 1] == 0xF8:
                position, found, _, _ = _header(file, byte, channels, bits)
                if position >= 0:
                    number = found
                    break
            byte += 1
        if number == wanted:
            return byte
        low, high = (byte, high) if 0 <= number < wanted else (low, middle)
    return low


@inline
def _header(file: Any, byte: int, channels: int, bits: int) -> tuple[int, int, int, int]:
    """Return the position after a frame's header or else -1, its number, its samples, and its channels' code."""
    word, position = _unsigned(file, 8 * byte, 32), 8 * byte + 32
    size_code, rate_code, coupling, depth = word >> 12 & 15, word >> 8 & 15, word >> 4 & 15, word >> 1 & 7
    fits = (2 if _LEFT_SIDE <= coupling <= _MID_SIDE else coupling + 1) == channels and size_code > 0 and rate_code < 15
    if word >> 16 != 0xFFF8 or word & 1 or not fits or (depth and _SAMPLE_BITS[depth] != bits):
        return -1, 0, 0, 0
    ones = min(_leading_zeros(~_peek(file, position)), 7)  # The number is coded as a character is in UTF-8.
    number = _unsigned(file, position, 8) & 0x7F >> ones
    for each in range(1, ones):
        number = number << 6 | _unsigned(file, position + 8 * each, 8) & 0x3F
    position += 8 * max(1, ones)
    size = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
    if 6 <= size_code <= 7:
        size = _unsigned(file, position, 8 * (size_code - 5)) + 1
        position += 8 * (size_code - 5)
    position += 8 + (0 if rate_code < 12 else 8 if rate_code == 12 else 16)
    checksum = 0
    for each in range(8 * byte, position, 8):
        checksum ^= _unsigned(file, each, 8)
        for _ in range(8):
            checksum = (checksum << 1 ^ (checksum >> 7) * 7) & 0xFF
    return -1 if checksum else position, number, size, coupling


@inline
def _subframe(file: Any, position: int, bits: int, size: int, values: Any, factors: Any) -> int:
    """Decode one channel into `values`, from `_MOST_ORDER` on. Return the position after it, or -1."""
    kind, wasted = _unsigned(file, position, 7), 0
    if _unsigned(file, position + 7, 1):
        wasted = _leading_zeros(_peek(file, position + 8)) + 1
    position, bits = position + 8 + wasted, bits - wasted
    is_fixed, is_linear = 8 <= kind <= 12, 32 <= kind < 32 + _MOST_ORDER
    order = 1 if kind == 0 else size if kind == 1 else kind - 8 if is_fixed else kind - 31
    if bits < 1 or order > size or not (kind <= 1 or is_fixed or is_linear):
        return -1
    for each in range(order):
        values[_MOST_ORDER + each] = _signed(file, position, bits)
        position += bits
    for each in range(size if kind == 0 else 0):
        values[_MOST_ORDER + each] = values[_MOST_ORDER]
    if kind > 1:
        shift = 0
        for each in range(_MOST_ORDER):
            factors[each] = _FIXED_PREDICTORS[order][each] if is_fixed and each < 4 else 0
        if is_linear:
            precision, shift = _unsigned(file, position, 4) + 1, _signed(file, position + 4, 5)
            if precision == 16 or shift < 0:
                return -1
            for each in range(order):
                factors[each] = _signed(file, position + 9 + each * precision, precision)
            position += 9 + order * precision
        position = _predict(file, position, size, values, factors, order, shift)
    for each in range(size if wasted else 0):
        values[_MOST_ORDER + each] <<= wasted
    return position


@inline
def _predict(file: Any, position: int, size: int, values: Any, factors: Any, order: int, shift: int) -> int:
    """Add each Rice-coded residual to its prediction. Each waits for its last result, so in one loop they overlap."""
    width, partitions = 4 + _unsigned(file, position, 2), 1 << _unsigned(file, position + 2, 4)
    if width > 5 or size % partitions or size // partitions < order:
        return -1
    position, place = position + 6, _MOST_ORDER + order
    last = values[place - 1]
    for partition in range(1, partitions + 1):
        parameter, raw_bits = _unsigned(file, position, width), -1
        position += width
        if parameter == (1 << width) - 1:
            raw_bits, position = _unsigned(file, position, 5), position + 5
        stop = _MOST_ORDER + partition * (size // partitions)
        while place < stop:
            word = _peek(file, position)
            zeros = _leading_zeros(word)
            if raw_bits >= 0:
                residual, position = _signed(file, position, raw_bits), position + raw_bits
            else:
                if zeros + parameter < _PEEKED_BITS:
                    low = _first_bits(word << np.uint64(zeros + 1), parameter)
                else:
                    zeros = 0
                    while not _unsigned(file, position + zeros, 1):
                        zeros += 1
                        if position + zeros > 8 * file[1]:
                            return -1
                    low = _unsigned(file, position + zeros + 1, parameter)
                folded, position = zeros << parameter | low, position + zeros + 1 + parameter
                residual = folded >> 1 ^ -(folded & 1)
            total = _terms(values, place, factors, 1) + factors[4] * values[place - 5]
            if order > 5:
                total += _terms(values, place, factors, 5)
            if order > 8:
                total += _terms(values, place, factors, 8) + factors[11] * values[place - 12]
            values[place] = last = residual + (total + factors[0] * last >> shift)
            place += 1
    return position


@inline
def _terms(values: Any, place: int, factors: Any, first: int) -> Any:
    return (
        factors[first] * values[place - first - 1]
        + factors[first + 1] * values[place - first - 2]
        + factors[first + 2] * values[place - first - 3]
    )


@inline
def _uncouple(left: Any, right: Any, size: int, coupling: int) -> None:
    for each in range(_MOST_ORDER, _MOST_ORDER + size):
        first, second = left[each], right[each]
        if coupling == _MID_SIDE:
            first = (first << 1 | second & 1) + second >> 1
        left[each] = first + second if coupling == _SIDE_RIGHT else first
        right[each] = second if coupling == _SIDE_RIGHT else first - second


@inline
def _checksum(file: Any, start: int, stop: int, table: Any) -> int:
    """Return the CRC-16 of those bytes, which is zero where they end with their own."""
    data, checksum, whole = at(file[0], np.uint8), 0, stop - (stop - start) % 8
    for byte in range(start, whole, 8):
        word, checksum = np.int64(_big_endian(file[0] + byte)) ^ checksum << 48, 0
        for each in range(8):
            checksum ^= simd.row_of(table, each)[word >> 8 * each & 0xFF]
    for byte in range(whole, stop):
        checksum = checksum << 8 & 0xFFFF ^ table[0, checksum >> 8 ^ data[byte]]
    return checksum
