"""Decodes a region of a JPEG with the libjpeg-turbo that Pillow has loaded, through its public C interface.

The library checks the version and the size of the structure that it is handed, so the offsets below are either right
or never used. It reports an error by a function that must not return, so each call is made under `setjmp`.
"""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from headrace.jit.addresses import at
from headrace.jit.compiler import inline
from headrace.system import compat

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
_STD_ERROR, _CREATE, _MEM_SRC, _READ_HEADER, _START, _CROP, _SKIP, _READ, _DESTROY = range(len(_FUNCTIONS))

# From jpeglib.h, for version 6b on a 64-bit processor. Fields are counted in 32-bit words.
_VERSION, _STRUCTURE_BYTES = 62, 632
_SCALE_NUM, _SCALE_DENOM, _OUTPUT_WIDTH, _OUTPUT_HEIGHT, _OUTPUT_COMPONENTS = 17, 18, 34, 35, 37
_ERROR_EXIT, _OUTPUT_MESSAGE = 0, 2  # In the error manager, counted in pointers.

# A decoder's state is the structure, and then these, at offsets in bytes.
_ERROR_MANAGER, _ARGUMENTS, _JUMP_BUFFER = 1024, 1536, 2048
STATE_BYTES = _ERROR_MANAGER + _JUMP_BUFFER + 1024  # The call that fills the manager has its jump buffer beyond that.
_ROWS_AT_ONCE = 16
_MARGIN_PIXELS = 8  # Colour is interpolated between neighbours, which the first and last columns of a region lack.
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def library() -> NDArray[np.int64]:
    """Return the address of each function, or an empty array where Pillow has another library or hides it."""
    loaded = ctypes.CDLL(compat.pillow_extension())
    found: list[Any] = [getattr(loaded, f"jpeg_{name}", None) for name in _FUNCTIONS]
    return np.array([ctypes.cast(each, ctypes.c_void_p).value for each in found] if all(found) else [], np.int64)


def _defined(module: Any, name: str, kind: Any) -> tuple[Any, Any]:
    """Return a function that is private to the module, and a builder for its body unless it has one already."""
    function = cgutils.get_or_insert_function(module, kind, name)
    if function.blocks:
        return function, None
    function.linkage = "internal"
    function.attributes.add("noinline")
    return function, ir.IRBuilder(function.append_basic_block())


@intrinsic  # type: ignore[untyped-decorator]
def _escape(_: Any) -> Any:
    """Return the address of an error handler, which makes the `_guarded` call that it is under return -1."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        handler, body = _defined(builder.module, "headrace_jpeg_escape", ir.FunctionType(ir.VoidType(), [_I64]))
        if body:
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32])
            buffer = body.inttoptr(body.add(handler.args[0], _I64(_JUMP_BUFFER)), cgutils.voidptr_t)
            body.call(cgutils.get_or_insert_function(builder.module, kind, "_longjmp"), [buffer, _I32(1)])
            body.unreachable()
        return builder.ptrtoint(handler, _I64)

    return types.int64(), emit


@intrinsic  # type: ignore[untyped-decorator]
def _guarded(_: Any, function: Any, state: Any, first: Any, second: Any) -> Any:
    """Return the unsigned result of `function(state, first, second)`, or -1 if it escaped."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        guard, body = _defined(builder.module, "headrace_jpeg_guard", ir.FunctionType(_I64, [_I64] * 4))
        if body:
            kind = ir.FunctionType(_I32, [cgutils.voidptr_t])
            set_jump = cgutils.get_or_insert_function(builder.module, kind, "_setjmp")
            set_jump.attributes.add("returns_twice")
            buffer = body.inttoptr(body.add(guard.args[1], _I64(_JUMP_BUFFER)), cgutils.voidptr_t)
            with body.if_then(body.icmp_signed("!=", body.call(set_jump, [buffer]), _I32(0))):
                body.ret(_I64(-1))
            callee = body.inttoptr(guard.args[0], ir.FunctionType(_I32, [_I64] * 3).as_pointer())
            body.ret(body.zext(body.call(callee, guard.args[1:]), _I64))
        return builder.call(guard, arguments)

    return types.int64(types.int64, types.int64, types.int64, types.int64), emit


@inline
def decode_region(
    functions: Any, state: Any, file: int, size: int, reduction: int, shape: Any, region: Any, pixels: Any
) -> tuple[int, int]:
    """Decode at least the columns and rows `region` of the reduced image, whose width, height and channels are `shape`.

    Return the first column and the width of what is now at `pixels`. The width is 0 after any error or warning.
    """
    manager = state + _ERROR_MANAGER
    _guarded(functions[_STD_ERROR], manager, 0, 0)
    at(manager, np.int64)[_ERROR_EXIT] = at(manager, np.int64)[_OUTPUT_MESSAGE] = _escape()
    at(state, np.int64)[0] = manager
    if _guarded(functions[_CREATE], state, _VERSION, _STRUCTURE_BYTES) < 0:
        return 0, 0
    found = _decode(functions, state, file, size, reduction, shape, region, pixels)
    _guarded(functions[_DESTROY], state, 0, 0)
    return found


@inline
def _decode(
    functions: Any, state: int, file: int, size: int, reduction: int, shape: Any, region: Any, pixels: int
) -> tuple[int, int]:
    (width, height, channels), (left, right, top, bottom), fields = shape, region, at(state, np.uint32)
    if _guarded(functions[_MEM_SRC], state, file, size) < 0 or _guarded(functions[_READ_HEADER], state, 1, 0) != 1:
        return 0, 0
    fields[_SCALE_NUM], fields[_SCALE_DENOM] = 1, reduction
    if _guarded(functions[_START], state, 0, 0) < 0:
        return 0, 0
    if fields[_OUTPUT_WIDTH] != width or fields[_OUTPUT_HEIGHT] != height or fields[_OUTPUT_COMPONENTS] != channels:
        return 0, 0
    arguments = state + _ARGUMENTS
    columns, rows = at(arguments, np.int32), at(arguments, np.int64)
    columns[0] = max(0, left - _MARGIN_PIXELS)
    columns[1] = min(width, right + _MARGIN_PIXELS) - columns[0]
    if _guarded(functions[_CROP], state, arguments, arguments + 4) < 0:
        return 0, 0
    left, width, row = columns[0], columns[1], top
    if top and _guarded(functions[_SKIP], state, top, 0) != top:
        return 0, 0
    while row < bottom:
        wanted = min(_ROWS_AT_ONCE, bottom - row)
        for each in range(wanted):
            rows[each] = pixels + (row - top + each) * width * channels
        read = _guarded(functions[_READ], state, arguments, wanted)
        if read <= 0:
            return 0, 0
        row += read
    return left, width
