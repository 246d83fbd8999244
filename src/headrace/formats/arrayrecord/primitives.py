"""What the kernels are made of. None of it checks bounds: each kernel does that before it touches a byte."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.formats.arrayrecord.layout import LONGEST_VARINT
from headrace.jit.compiler import Kernel, inline

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel that is compiled at its first call. Numbers must be ints, and arrays flat and contiguous."""
    source = Kernel(function)
    prepared: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        key = tuple([getattr(argument, "dtype", None) for argument in arguments])
        if key not in prepared:
            prepared[key] = source.prepare(*arguments)
        return prepared[key](*arguments)

    return run


def primitive(define: Callable[..., Any]) -> Callable[..., Any]:
    registered: Callable[..., Any] = intrinsic(define)
    return registered


def pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, points_to: Any = _I8) -> Any:
    """Return a pointer to the place that lies `at` bytes into `array`."""
    start = builder.bitcast(context.make_array(kind)(context, builder, array).data, _I8.as_pointer())
    return builder.bitcast(builder.gep(start, [at]), points_to.as_pointer())


@primitive
def word(_: Any, data: Any, at: Any) -> Any:
    """Return the eight bytes at `data[at]`, as a signed little-endian number."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(pointer(context, builder, data, arguments[0], arguments[1], _I64), align=1)

    return types.int64(data, types.int64), emit


@primitive
def address(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ptrtoint(pointer(context, builder, data, *arguments), _I64)

    return types.int64(data, types.int64), emit


@primitive
def move(_: Any, target: Any, to: Any, source: Any, at: Any, size: Any) -> Any:
    """Copy `size` bytes. The two places may overlap."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        places = pointer(context, builder, target, *arguments[:2]), pointer(context, builder, source, *arguments[2:4])
        cgutils.raw_memmove(builder, *places, arguments[4], 1)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.int64), emit


@primitive
def call(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """Call the C function at an address. Arguments beyond those that it takes are ignored."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64] * 6)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int64(*[types.int64] * 7), emit


@primitive
def prefetch(_: Any, place: Any) -> Any:
    """Ask the processor for the memory at an address. It cannot fault."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        reading, second_level, data = _I32(0), _I32(2), _I32(1)
        builder.call(function, [builder.inttoptr(arguments[0], _I8.as_pointer()), reading, second_level, data])
        return context.get_dummy_value()

    return types.void(types.int64), emit


@inline
def varint(data: Any, at: int, stop: int) -> tuple[int, int]:
    """Return the number at `data[at:stop]` and where it ends.

    The number is -1 where it is unfinished or over 49 bits.
    """
    value: Any = 0
    for place in range(min(stop - at, LONGEST_VARINT)):
        byte = np.int64(data[at + place])
        if place < 7:
            value |= (byte & 127) << (7 * place)
        elif byte & 127:
            break
        if byte < 128:
            return value, at + place + 1
    return -1, stop
