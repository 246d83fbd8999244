"""Measures a process, and tells whether one that was seen earlier still lives."""

import ctypes
import functools
import mmap
import os
import re
import socket
import time
from typing import NamedTuple

import psutil

from headrace.system import libc, procfs

_FIELDS = re.compile(rb"VmHWM:\s*(\d+).*?VmRSS:\s*(\d+).*?RssAnon:\s*(\d+).*?RssShmem:\s*(\d+)", re.DOTALL)
_BLOCK, _MOST_BLOCKS = 1 << 20, 128  # Twice what glibc may keep at the end of a heap.


class _HeapSurvey(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


class Footprint(NamedTuple):
    """The memory of a process, in bytes. Without /proc, all counts as private, and the peak is its present size."""

    peak: int
    resident: int
    private: int
    shared: int

    @property
    def mapped(self) -> int:
        """The bytes that are mapped from files: libraries' code, and any data."""
        return self.resident - self.private - self.shared

    @property
    def private_peak(self) -> int:
        """The peak less what is now mapped from files and shared memory."""
        return self.peak - (self.resident - self.private)


def footprint(pid: int | None = None) -> Footprint:
    """Return the memory of a process, which is all zero if it has gone."""
    if match := _FIELDS.search(procfs.read(f"{pid or 'self'}/status")):
        return Footprint(*(int(kibibytes) << 10 for kibibytes in match.groups()))
    try:
        resident = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        resident = 0
    return Footprint(resident, resident, resident, 0)


_recycled_bytes = 0


def recycle_freed_memory(size: int) -> None:
    """Have glibc reuse freed blocks up to this size, as it does by itself once a program has freed one so large.

    Otherwise threads hand back every temporary array, and stall each other faulting it in again.
    """
    global _recycled_bytes
    if size > _recycled_bytes:  # A second block of that size would come from the heap, and have to be cleared.
        _recycled_bytes = size
        bytes(size)  # Never touched, so it takes no memory.


def release_freed_memory() -> None:
    """Have glibc hand back the pages of what has been freed. Other allocators do so by themselves."""
    if trim := getattr(libc.LINUX, "malloc_trim", None):
        trim(0)


def release_thread_heap(freed: int) -> None:
    """Hand back the end of this thread's heap, which `release_freed_memory` cannot. It has at most `freed` bytes.

    glibc has no call for that. So this borrows the free space, and has the system drop its pages.
    """
    if not libc.LINUX:
        return
    library, blocks = libc.typed(keeps_gil=True), list[int]()  # Or each call would wait behind busy threads.
    try:
        while len(blocks) < min(freed // _BLOCK, _MOST_BLOCKS) and (block := library.malloc(_BLOCK)):
            blocks.append(block)
            library.madvise(block + -block % mmap.PAGESIZE, _BLOCK - mmap.PAGESIZE, mmap.MADV_DONTNEED)
    finally:
        for block in blocks:
            library.free(block)


def freed_memory() -> int:
    """Return the unused bytes in glibc's heaps, or zero for other allocators. This walks the heaps, so ask seldom."""
    if not (survey := getattr(libc.LINUX, "mallinfo2", None)):
        return 0
    survey.restype = _HeapSurvey
    return int(survey().free)


def cpu_seconds() -> float:
    """Return the CPU time of all this process's threads, and of the programs that it has run to their end."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def seconds_queued() -> float:
    """Return how long this thread has been ready to run with no CPU free, or zero where the system does not say."""
    fields = procfs.read("thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def start_mark(pid: int) -> str | None:
    """Return a mark that tells a process from a later one with the same id, or None if it has ended."""
    if stat := procfs.stat(str(pid)):
        # Ticks since the boot, which unlike a date do not move when the clock is set.
        return None if stat.state in "ZX" else str(stat.started)
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(round(process.create_time()))
    except psutil.Error:
        return None


@functools.cache
def boot_id() -> str:
    """Return an id that changes when the machine restarts, and so when unsynced bytes may have been lost."""
    return (
        procfs.read("sys/kernel/random/boot_id").decode().strip() or f"{socket.gethostname()}-{psutil.boot_time():.0f}"
    )


def pid_space() -> str:
    """Return a text that two processes share only if a process id means the same to both, unlike two containers."""
    try:
        return f"{boot_id()} {os.readlink(f'{procfs.ROOT}/self/ns/pid')}"
    except OSError:
        return boot_id()
