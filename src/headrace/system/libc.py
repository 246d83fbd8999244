"""The C library, with the types of its calls on memory. Call `typed` only on a system that has mmap."""

import ctypes
import functools
import sys

_SPAN = (ctypes.c_void_p, ctypes.c_size_t)
_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "mmap": (*_SPAN, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long),
    "munmap": _SPAN,
    "madvise": (*_SPAN, ctypes.c_int),
    "malloc": (ctypes.c_size_t,),
    "free": (ctypes.c_void_p,),
    "fallocate": (ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long),
    "process_vm_writev": (ctypes.c_int, *_SPAN, *_SPAN, ctypes.c_ulong),
}
MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def typed(*, keeps_gil: bool = False) -> ctypes.CDLL:
    library = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(None, use_errno=True)
    for name, arguments in _ARGUMENTS.items():
        if hasattr(library, name):
            getattr(library, name).argtypes = arguments
    library.mmap.restype = library.malloc.restype = ctypes.c_void_p
    return library


LINUX = typed() if sys.platform == "linux" else None  # For the calls that only it has.
