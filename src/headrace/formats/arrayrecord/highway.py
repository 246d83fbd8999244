"""HighwayHash-64 with the format's key, which is every checksum in a file."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace.formats.arrayrecord.layout import Bytes, Integers
from headrace.formats.arrayrecord.primitives import kernel, move, pointer, primitive
from headrace.jit.compiler import inline

PACKET = 32

_KEY = np.frombuffer(b"Riegeli/records\n" * 2, "<u8")
_MUL0 = np.array([0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], np.uint64)
_MUL1 = np.array([0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], np.uint64)
# Four vectors of four lanes, and room for the last packet.
_FRESH = np.concatenate([_MUL0 ^ _KEY, _MUL1 ^ (_KEY >> 32 | _KEY << 32), _MUL0, _MUL1, 0 * _KEY]).view(np.int64)
_LAST = 4 * PACKET
_ZIPPER = [half + byte for half in (0, 16) for byte in (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)]
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LANES, _HALVES = ir.VectorType(_I64, 4), ir.VectorType(_I32, 8)


class _State:
    """The hash's state in an array. Its methods emit the steps as portable vector code."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any) -> None:
        self._builder = builder
        self._homes = [pointer(context, builder, kind, array, _I64(PACKET * i), _LANES) for i in range(4)]
        self._vectors = [cgutils.alloca_once_value(builder, builder.load(home, align=8)) for home in self._homes]

    def update(self, packet: Any) -> None:
        add, xor = self._builder.add, self._builder.xor
        v0, v1, mul0, mul1 = map(self._builder.load, self._vectors)
        v1 = add(v1, add(mul0, packet))
        mul0 = xor(mul0, self._low_times_high(v1, v0))
        v0 = add(v0, mul1)
        mul1 = xor(mul1, self._low_times_high(v0, v1))
        v0 = add(v0, self._shuffled(v1, _I8, _ZIPPER))
        v1 = add(v1, self._shuffled(v0, _I8, _ZIPPER))
        for vector, value in zip(self._vectors, (v0, v1, mul0, mul1), strict=True):
            self._builder.store(value, vector)

    def mix_in_size(self, size: Any) -> None:
        """Mix in the size of a last packet that is not whole: each half of v0 grows by it, and each of v1 rotates."""
        b = self._builder
        first = b.insert_element(ir.Constant(_HALVES, None), b.trunc(size, _I32), _I32(0))
        sizes = b.shuffle_vector(first, first, ir.Constant(_HALVES, None))
        b.store(b.add(b.load(self._vectors[0]), b.bitcast(sizes, _LANES)), self._vectors[0])
        halves = b.bitcast(b.load(self._vectors[1]), _HALVES)
        rotated = b.or_(b.shl(halves, sizes), b.lshr(halves, b.sub(ir.Constant(_HALVES, [32] * 8), sizes)))
        b.store(b.bitcast(rotated, _LANES), self._vectors[1])

    def result(self) -> Any:
        b = self._builder
        with cgutils.for_range(b, _I64(4)):
            self.update(self._shuffled(b.load(self._vectors[0]), _I32, [5, 4, 7, 6, 1, 0, 3, 2]))
        v0, v1, mul0, mul1 = map(b.load, self._vectors)
        return b.extract_element(b.add(b.add(v0, v1), b.add(mul0, mul1)), _I32(0))

    def save(self) -> None:
        for vector, home in zip(self._vectors, self._homes, strict=True):
            self._builder.store(self._builder.load(vector), home, align=8)

    def _low_times_high(self, low: Any, high: Any) -> Any:
        b = self._builder
        return b.mul(b.and_(low, ir.Constant(_LANES, [0xFFFFFFFF] * 4)), b.lshr(high, ir.Constant(_LANES, [32] * 4)))

    def _shuffled(self, vector: Any, element: Any, order: list[int]) -> Any:
        b = self._builder
        parts = b.bitcast(vector, ir.VectorType(element, len(order)))
        return b.bitcast(b.shuffle_vector(parts, parts, ir.Constant(ir.VectorType(_I32, len(order)), order)), _LANES)


@primitive
def _absorb(_: Any, state: Any, data: Any, at: Any, packets: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        hashing = _State(context, builder, state, arguments[0])
        first = pointer(context, builder, data, arguments[1], arguments[2], _LANES)
        with cgutils.for_range(builder, arguments[3]) as loop:
            hashing.update(builder.load(builder.gep(first, [loop.index]), align=1))
        hashing.save()
        return context.get_dummy_value()

    return types.void(state, data, types.int64, types.int64), emit


@primitive
def _finish(_: Any, state: Any, rest: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        hashing = _State(context, builder, state, arguments[0])
        with builder.if_then(builder.icmp_signed(">", arguments[1], _I64(0))):
            hashing.mix_in_size(arguments[1])
            hashing.update(builder.load(pointer(context, builder, state, arguments[0], _I64(_LAST), _LANES), align=8))
        return hashing.result()

    return types.int64(state, types.int64), emit


def new_state() -> Integers:
    return _FRESH.copy()


@inline
def _conclude(state: Integers, data: Bytes, at: int, size: int) -> Any:
    _absorb(state, data, at, size >> 5)
    stop, rest = at + size, size & 31
    odd = rest & 3
    move(state, _LAST, data, stop - rest, rest - odd)
    if rest >= 16:
        move(state, _LAST + 28, data, stop - 4, 4)
    elif odd:
        move(state, _LAST + 16, data, stop - odd, 1)
        move(state, _LAST + 17, data, stop - odd + (odd >> 1), 1)
        move(state, _LAST + 18, data, stop - 1, 1)
    return _finish(state, rest)


@inline
def checksum(state: Integers, data: Bytes, at: int, size: int) -> Any:
    """Return the checksum of `data[at:at + size]`, as a signed number. `state` is only scratch space."""
    move(state, 0, _FRESH, 0, _LAST + PACKET)
    return _conclude(state, data, at, size)


@kernel
def extend(state: Integers, data: Bytes) -> Any:
    """Add `data`, and return the checksum of all so far. Only the last piece may hold a part of a packet."""
    return _conclude(state, data, 0, len(data))
