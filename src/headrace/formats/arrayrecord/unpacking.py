"""Makes Python's `bytes` of many records, each in its place in a list.

The GIL is what limits readers of small records, so it is held only to allocate them, and they are filled without it.
"""

import ctypes

import numpy as np

from headrace.formats.arrayrecord.layout import Bytes, Integers
from headrace.formats.arrayrecord.primitives import address, call, kernel
from headrace.jit.compiler import inline

_NAMES = "PyGILState_Ensure PyGILState_Release PyBytes_FromStringAndSize PyBytes_AsString PyList_SetItem PyErr_Clear"
_FUNCTIONS = [*(getattr(ctypes.pythonapi, name) for name in _NAMES.split()), ctypes.memmove]
API = np.array([ctypes.cast(function, ctypes.c_void_p).value for function in _FUNCTIONS], np.int64)
_TAKE_GIL, _LEAVE_GIL, _NEW, _CONTENT, _SET, _FORGET_ERROR, _COPY = range(7)


def unpack(data: Bytes, starts: Integers, offsets: Integers, target: list[bytes], places: Integers) -> None:
    """Record k lies at `starts[k]`, has the size that `offsets` gives it, and goes to `target[places[k]]`.

    No place may be named twice, and no other thread may see `target` meanwhile.
    """
    if not _unpack(API, data, starts, offsets, id(target), places, np.empty_like(starts)):
        raise MemoryError


@inline
def allot(api: Integers, offsets: Integers, target: int, places: Integers, contents: Integers) -> bool:
    """Put unfilled records in the list at `target`, and where their bytes belong in `contents`."""
    held = call(api[_TAKE_GIL], 0, 0, 0, 0, 0, 0)
    for k in range(len(places)):
        record = call(api[_NEW], 0, offsets[k + 1] - offsets[k], 0, 0, 0, 0)
        if record == 0:
            call(api[_FORGET_ERROR], 0, 0, 0, 0, 0, 0)
            call(api[_LEAVE_GIL], held, 0, 0, 0, 0, 0)
            return False
        contents[k] = call(api[_CONTENT], record, 0, 0, 0, 0, 0)
        call(api[_SET], target, places[k], record, 0, 0, 0)
    call(api[_LEAVE_GIL], held, 0, 0, 0, 0, 0)
    return True


@inline
def fill(api: Integers, content: int, data: Bytes, start: int, size: int) -> None:
    call(api[_COPY], content, address(data, start), size, 0, 0, 0)


@kernel
def _unpack(
    api: Integers, data: Bytes, starts: Integers, offsets: Integers, target: int, places: Integers, contents: Integers
) -> bool:
    if not allot(api, offsets, target, places, contents):
        return False
    for k in range(len(starts)):
        fill(api, contents[k], data, starts[k], offsets[k + 1] - offsets[k])
    return True
