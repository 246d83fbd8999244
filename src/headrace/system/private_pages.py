"""Maps part of a shared file so that this process reads it in place, and its writes go to pages of its own."""

import ctypes
import errno
import functools
import mmap
import os
import weakref

from headrace.system import libc, shared_memory
from headrace.system.shared_memory import PAGE

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
# Of the top byte of an entry in the page map: present or swapped, and not the file's.
_IS_OURS = bytes(bool(top & 0xC0) and not top & 0x20 for top in range(256))


class PrivatePages:
    """Until `detach`, the pages that it has not written follow the file."""

    def __init__(self, address: int, size: int, memory: object) -> None:
        self.address, self.size, self._memory = address, size, weakref.ref(memory)

    @classmethod
    def map(cls, descriptor: int, start: int, size: int) -> tuple["PrivatePages", memoryview]:
        """They stay mapped while the view, or anything made from it, lives."""
        address = libc.typed().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, start)
        if address == libc.MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        libc.typed().madvise(address, size, _MADV_POPULATE_READ)  # Faults cost more, above all inside a system call.
        view = shared_memory.view_of_mapping(address, size)
        return cls(address, size, view.obj), view

    def written(self) -> int:
        """The bytes in the pages that have become this process's own."""
        wanted = 8 * -(-self.size // PAGE)
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), wanted, 8 * (self.address // PAGE))
        if len(entries) != wanted:
            raise OSError(errno.EIO, "the page map is cut short")
        return PAGE * entries[7::8].translate(_IS_OURS).count(1)

    def detach(self) -> bool:
        """Copies every page, if anything still views them, and says whether it did."""
        if (memory := self._memory()) is None:
            return False
        if libc.typed().madvise(ctypes.addressof(memory), self.size, _MADV_POPULATE_WRITE):  # type: ignore[arg-type]
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return True


@functools.cache
def obstacle() -> str | None:
    """Why this system cannot do all that, found by trying: it takes Linux 5.14, and sandboxes differ."""
    try:
        with open(shared_memory.create(2 * PAGE), "wb", buffering=0) as file:
            file.write(b"a" * 2 * PAGE)
            pages, view = PrivatePages.map(file.fileno(), 0, 2 * PAGE)
            view[0] = view[PAGE]
            written = pages.written()
            pages.detach()
            shared_memory.punch(file.fileno(), 0, 2 * PAGE)
            return None if written == PAGE and view == b"a" * 2 * PAGE else "private pages do not behave as on Linux"
    except OSError as error:
        return f"private pages cannot be checked or copied ({error.strerror or error})"
