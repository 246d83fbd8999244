"""The C library's calls for reading many small pieces of files, as addresses that a kernel calls without the GIL."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.system import libc

USAGE_WORDS, MAJOR_FAULTS = 18, 9  # The size of `struct rusage`, and the place of one field.
_MOST_MAPPINGS = 20_000  # A process may have 65,530, and cannot allocate memory once they are used up.
_reserved: dict[int, int] = {}


class Calls(NamedTuple):
    open: int
    close: int
    pread: int
    preadv2: int
    posix_fadvise: int
    process_vm_writev: int
    getrusage: int
    read_only: int
    no_wait: int
    random: int
    will_need: int
    this_thread: int


def calls() -> Calls | None:
    """Return the calls, or None if they are missing or their arguments are not all passed as 64-bit integers."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 1 << 32:
        return None
    import resource

    try:
        functions = [ctypes.cast(getattr(libc.LINUX, name), ctypes.c_void_p).value or 0 for name in Calls._fields[:7]]
        flags = [os.O_RDONLY | os.O_CLOEXEC, os.RWF_NOWAIT, os.POSIX_FADV_RANDOM, os.POSIX_FADV_WILLNEED]
    except AttributeError:
        return None
    return Calls._make([*functions, *flags, resource.RUSAGE_THREAD])


class FileBeginnings:
    """The beginnings of files, mapped without read-ahead and without descriptors. Only for systems that have `calls`.

    Copy from them with `process_vm_writev`, which fails where touching the memory would raise SIGBUS.
    """

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        import resource

        self._paths, self._sizes = paths, sizes
        self._addresses: NDArray[np.int64] | None = None
        self._lock = threading.Lock()
        self.refusal: str | None = None
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            self.refusal = "the address space is limited (ulimit -v)"
        elif len(paths) + sum(_reserved.copy().values()) > _MOST_MAPPINGS:
            self.refusal = f"there are over {_MOST_MAPPINGS:,} files"
        elif not _can_copy_safely():
            self.refusal = "this system forbids the call process_vm_writev"
        else:
            _reserved[id(self)] = len(paths)
            weakref.finalize(self, _reserved.pop, id(self))

    def addresses(self) -> NDArray[np.int64]:
        """Return the addresses, and map the files at the first call. One that cannot be mapped has the address 0."""
        with self._lock:
            if self._addresses is None:
                found = [_map(path, size) for path, size in zip(self._paths, self._sizes, strict=True)]
                weakref.finalize(self, _unmap, found, self._sizes).atexit = False  # Threads may still be reading.
                self._addresses = np.array(found, np.int64)
            return self._addresses


def readable(places: NDArray[np.int64]) -> tuple[NDArray[np.int64], bytes]:
    """Return those of up to 1,024 rows of (address, size) that can be read, and what lies there."""
    if sys.platform != "linux" or not _can_copy_safely():
        return places[:0], b""
    while len(seen := peek(places)) < places[:, 1].sum():
        places = np.delete(places, np.searchsorted(places[:, 1].cumsum(), len(seen), "right"), axis=0)
    return places, seen


def peek(places: NDArray[np.int64]) -> bytes:
    """Return what lies at places from `readable`, as far as the first that would now raise SIGBUS."""
    if not len(places):
        return b""
    target = ctypes.create_string_buffer(int(places[:, 1].sum()))
    sources = np.ascontiguousarray(places, np.uintp)
    room = (ctypes.c_size_t * 2)(ctypes.addressof(target), len(target))
    copied = libc.typed().process_vm_writev(os.getpid(), sources.ctypes.data, len(places), room, 1, 0)
    return target.raw[: max(0, copied)]


@functools.cache
def _can_copy_safely() -> bool:
    source, target = ctypes.c_char(1), ctypes.c_char(0)
    places = [(ctypes.c_size_t * 2)(ctypes.addressof(byte), 1) for byte in (source, target)]
    return bool(libc.typed().process_vm_writev(os.getpid(), places[0], 1, places[1], 1, 0) == 1)


def _map(path: Path, size: int) -> int:
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        address: int = libc.typed().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address != libc.MAP_FAILED:
            libc.typed().madvise(address, size, mmap.MADV_RANDOM)
            return address
    return 0


def _unmap(addresses: Sequence[int], sizes: Sequence[int]) -> None:
    for address, size in zip(addresses, sizes, strict=True):
        if address:
            libc.typed().munmap(address, size)
