"""What kernels need to work on bare addresses. Nothing here checks a bound."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

SEARCHED_BYTES = 32


@intrinsic  # type: ignore[untyped-decorator]
def at(_: Any, address: Any, dtype: Any) -> Any:
    """Return a pointer to the values of a type that lie at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(types.int64, dtype), emit


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def first_of(_: Any, address: Any, one: Any, other: Any, below: Any) -> Any:
    """Return the place of the first of 32 bytes that is `one`, `other` or less than `below`, or 32 if none is."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, word = ir.IntType(8), ir.IntType(SEARCHED_BYTES)
        vector = ir.VectorType(byte, SEARCHED_BYTES)
        loaded, found = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1), word(0)
        for test, value in zip(("==", "==", "<"), arguments[1:], strict=True):
            single = builder.insert_element(vector(None), builder.trunc(value, byte), word(0))
            spread = builder.shuffle_vector(single, single, ir.VectorType(word, SEARCHED_BYTES)(None))
            found = builder.or_(found, builder.bitcast(builder.icmp_unsigned(test, loaded, spread), word))
        return builder.zext(builder.cttz(found, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(types.int64, types.int64, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def bits_of(_: Any, address: Any, value: Any) -> Any:
    """Return a word whose bit i says whether byte i of 64 has a value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, word = ir.IntType(8), ir.IntType(32)
        vector = ir.VectorType(byte, 64)
        loaded = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        single = builder.insert_element(vector(None), builder.trunc(arguments[1], byte), word(0))
        spread = builder.shuffle_vector(single, single, ir.VectorType(word, 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", loaded, spread), ir.IntType(64))

    return types.int64(types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def count_bits(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit
