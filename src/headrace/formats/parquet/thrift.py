"""Finds where a value ends in Thrift's compact encoding, which is that of Parquet's footers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.jit.compiler import Kernel, inline

_FALSE, _BYTE, _I16, I32, I64, _DOUBLE, _BINARY, LIST, _SET, _MAP, STRUCT = range(2, 13)
_DEEPEST = 32
_FIELDS = -1  # In place of the number of values that are left, which a struct does not state.


def end_of(content: NDArray[np.uint8], at: int, kind: int) -> int:
    """Return where a value ends. Raise ValueError if it is unfinished, or holds a kind that Parquet does not use."""
    end = _skipping()(content, at, kind, np.empty(2 * _DEEPEST, np.int64))
    if not at <= end <= len(content):
        raise ValueError(f"no value ends after byte {at:,}")
    return end


def integer(number: int) -> bytes:
    """Return the encoding of a number that is not negative."""
    parts = [2 * number >> shift & 127 for shift in range(0, number.bit_length() + 1, 7)]
    return bytes([*(part | 128 for part in parts[:-1]), parts[-1]])


@functools.cache
def _skipping() -> Callable[..., int]:
    return Kernel(_skip).prepare(np.frombuffer(b"", np.uint8), 0, 0, np.empty(0, np.int64))


@inline
def _number(content: Any, at: int) -> tuple[int, int]:
    """Return a number's low 49 bits, and where it ends, which is past the content if it is unfinished."""
    value: Any = 0
    for place in range(min(len(content) - at, 10)):
        byte = np.int64(content[at + place])
        value |= (byte & 127) << (7 * place) if place < 7 else 0
        if byte < 128:
            return value, at + place + 1
    return 0, len(content) + 1


def _skip(content: Any, at: int, kind: int, stack: Any) -> int:
    """Return where a value ends, or -1. For each open list or struct, `stack` has the values left and their kind."""
    top = 0
    while kind <= _FALSE or at < len(content):
        if kind == _BYTE or kind == _DOUBLE:  # noqa: SIM109
            at += 1 if kind == _BYTE else 8
        elif _I16 <= kind <= _BINARY:
            size, at = _number(content, at)
            at += size if kind == _BINARY else 0
        elif kind > _FALSE:
            if top == len(stack) or kind == _MAP or kind > STRUCT:
                return -1
            left, inner = _FIELDS, 0
            if kind != STRUCT:
                left, inner, at = content[at] >> 4, max(content[at] & 15, _BYTE), at + 1  # There, a truth takes a byte.
                if left == 15:
                    left, at = _number(content, at)
            stack[top], stack[top + 1] = left, inner
            top += 2
        kind = 0
        while not kind:
            if not top:
                return at
            if stack[top - 2] > 0:
                stack[top - 2] -= 1
                kind = stack[top - 1]
            elif stack[top - 2] == 0:
                top -= 2
            elif at >= len(content):
                return -1
            else:
                kind, at = content[at] & 15, at + 1
                if not kind:
                    top -= 2
                elif content[at - 1] < 16:  # The field's number follows.
                    at = _number(content, at)[1]
    return -1
