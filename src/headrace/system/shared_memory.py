"""Memory that processes share through a descriptor. It has no name, so nothing is left behind, even by SIGKILL.

Only Linux has it. Elsewhere `create` raises OSError, and the caller uses a socket.
"""

import ctypes
import errno
import functools
import mmap
import os
import sys
import threading

from headrace.system import libc

PAGE = mmap.PAGESIZE
ONE = (1).to_bytes(8, sys.byteorder)

_MFD_CLOEXEC = 1
_EFD_SEMAPHORE = 1
_MADV_REMOVE = 9
_MADV_POPULATE_WRITE = 23
_PUNCH_HOLE_KEEP_SIZE = 3


def create(size: int) -> int:
    """The descriptor of a sparse file in memory. It is not in /dev/shm, whose size does not limit it."""
    if sys.platform != "linux":
        raise OSError("only Linux has memfd_create and eventfd")
    import resource

    # The file grows with what its users keep, so a limit that it could ever meet rules it out from the start.
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if 0 <= limit < 2 * machine_bytes():
        raise OSError(f"`ulimit -f` limits files, those in memory too, to {limit:,} bytes")
    descriptor = _memfd_create()
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _memfd_create() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("headrace")
    # Pythons that are built to run on old systems too, such as conda's, leave it out. The C library has it.
    if not hasattr(libc.typed(), "memfd_create"):
        raise OSError("this system's C library has no memfd_create, which came with glibc 2.27")
    return _checked(libc.typed().memfd_create(b"headrace", _MFD_CLOEXEC))


def machine_bytes() -> int:
    """All the memory there is. The kernel would not refuse a larger shared file, but kill a process as it fills."""
    return PAGE * os.sysconf("SC_PHYS_PAGES")


def create_semaphore() -> int:
    """A descriptor that is readable while its count is above zero. Writing ONE adds one, and reading takes one."""
    return _checked(libc.typed().eventfd(0, _EFD_SEMAPHORE | os.O_CLOEXEC | os.O_NONBLOCK))


def resident_bytes(descriptor: int) -> int:
    return os.fstat(descriptor).st_blocks * 512


def punch(descriptor: int, start: int, size: int) -> None:
    """Gives pages of the file back to the system, whether or not they are mapped here."""
    libc.typed().fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, start, size)


def fence() -> None:
    """Orders this thread's reads and writes of shared memory: those before it, then those after it."""
    # Python has no barrier of its own. A release followed by an acquire is one, on x86 and on ARMv8.
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def _checked(result: int, failure: int | None = -1) -> int:
    if result == failure:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class _Unmapper:
    def __init__(self, address: int, size: int) -> None:
        self._unmap = functools.partial(libc.typed().munmap, address, size)

    def __del__(self) -> None:
        self._unmap()


def view_of_mapping(address: int, size: int) -> memoryview:
    """It is unmapped once this view, and everything made from it, is gone."""
    memory = (ctypes.c_ubyte * size).from_address(address)
    vars(memory)["unmapper"] = _Unmapper(address, size)
    return memoryview(memory).cast("B")


class SharedMapping:
    """Part of a shared file, mapped while `view` or a slice of it lives. Unlike mmap, it holds no descriptor."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._libc = libc.typed()
        address = self._libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, start)
        _checked(address, libc.MAP_FAILED)
        self.address: int = address
        self.view = view_of_mapping(address, size)

    def populate(self, offset: int, size: int) -> None:
        """Allocates pages now, so that a lack of memory is an error here, and not SIGBUS in the middle of a copy."""
        failed = self._libc.madvise(self.address + offset, size, _MADV_POPULATE_WRITE)
        if failed and ctypes.get_errno() in (errno.ENOMEM, errno.EFAULT):  # Before Linux 5.14: EINVAL, and faults.
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    def discard(self, offset: int, size: int) -> None:
        """Gives pages back to the system. Every process then reads zeros there."""
        self._libc.madvise(self.address + offset, size, _MADV_REMOVE)
