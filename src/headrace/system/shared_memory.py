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
import weakref

from headrace.system import libc

PAGE = mmap.PAGESIZE
ONE = (1).to_bytes(8, sys.byteorder)

_MFD_CLOEXEC = 1
_EFD_SEMAPHORE = 1
_MADV_REMOVE = 9
_PUNCH_HOLE_KEEP_SIZE = 3
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
# Of the top byte of an entry in the page map: present or swapped, and not the file's.
_IS_OURS = bytes(bool(top & 0xC0) and not top & 0x20 for top in range(256))


def create(size: int) -> int:
    """Return the descriptor of a sparse file in memory. It is not in /dev/shm, whose size does not limit it."""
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
    """Return the machine's memory. The kernel would accept a larger shared file, and kill a process as it fills."""
    return PAGE * os.sysconf("SC_PHYS_PAGES")


def create_semaphore() -> int:
    """Return a descriptor that is readable while its count is above zero. Writing ONE adds one; reading takes one."""
    return _checked(libc.typed().eventfd(0, _EFD_SEMAPHORE | os.O_CLOEXEC | os.O_NONBLOCK))


def resident_bytes(descriptor: int) -> int:
    return os.fstat(descriptor).st_blocks * 512


def punch(descriptor: int, start: int, size: int) -> None:
    """Give pages of the file back to the system, whether or not they are mapped here."""
    libc.typed().fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, start, size)


def fence() -> None:
    """Order this thread's reads and writes of shared memory: those before it, then those after it."""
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
    """Return a view of mapped memory, which is unmapped once the view and everything made from it are gone."""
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
        """Allocate pages now, so that a lack of memory is an error here, and not SIGBUS in the middle of a copy."""
        failed = self._libc.madvise(self.address + offset, size, _MADV_POPULATE_WRITE)
        if failed and ctypes.get_errno() in (errno.ENOMEM, errno.EFAULT):  # Before Linux 5.14: EINVAL, and faults.
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    def discard(self, offset: int, size: int) -> None:
        """Give pages back to the system. Every process then reads zeros there."""
        self._libc.madvise(self.address + offset, size, _MADV_REMOVE)


class PrivatePages:
    """A mapping of a shared file that this process reads in place, while its writes go to pages of its own.

    Until `detach`, the pages that it has not written follow the file.
    """

    def __init__(self, address: int, size: int, memory: object) -> None:
        self.address, self.size, self._memory = address, size, weakref.ref(memory)

    @classmethod
    def map(cls, descriptor: int, start: int, size: int) -> tuple["PrivatePages", memoryview]:
        """Map part of a file, which stays mapped while the view, or anything made from it, lives."""
        address = libc.typed().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, start)
        if address == libc.MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        libc.typed().madvise(address, size, _MADV_POPULATE_READ)  # Faults cost more, above all inside a system call.
        view = view_of_mapping(address, size)
        return cls(address, size, view.obj), view

    def written(self) -> int:
        """Return the bytes in the pages that have become this process's own."""
        wanted = 8 * -(-self.size // PAGE)
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), wanted, 8 * (self.address // PAGE))
        if len(entries) != wanted:
            raise OSError(errno.EIO, "the page map is cut short")
        return PAGE * entries[7::8].translate(_IS_OURS).count(1)

    def detach(self) -> bool:
        """Copy every page, if anything still views them, and return whether it did."""
        if (memory := self._memory()) is None:
            return False
        if libc.typed().madvise(ctypes.addressof(memory), self.size, _MADV_POPULATE_WRITE):  # type: ignore[arg-type]
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return True


@functools.cache
def private_pages_obstacle() -> str | None:
    """Return why `PrivatePages` fails here, or None. This tries it, since it takes Linux 5.14 and sandboxes differ."""
    try:
        with open(create(2 * PAGE), "wb", buffering=0) as file:
            file.write(b"a" * 2 * PAGE)
            pages, view = PrivatePages.map(file.fileno(), 0, 2 * PAGE)
            view[0] = view[PAGE]
            written = pages.written()
            pages.detach()
            punch(file.fileno(), 0, 2 * PAGE)
            return None if written == PAGE and view == b"a" * 2 * PAGE else "private pages do not behave as on Linux"
    except OSError as error:
        return f"private pages cannot be checked or copied ({error.strerror or error})"
