"""What a process has used so far. On Linux, asking keeps the GIL: to let go of it could cost a wait of 5 ms."""

import ctypes
import os
import re
import sys
import time

import psutil

_LIBC = ctypes.PyDLL(None) if sys.platform == "linux" else None
_TRAFFIC = re.compile(rb"rchar: (\d+)\nwchar: (\d+)\n.*?read_bytes: (\d+)\n", re.DOTALL)


def cpu_seconds(pid: int) -> float | None:
    """Return the CPU time of all a process's threads, or None if it has gone."""
    try:
        if pid == os.getpid():
            return time.process_time()
        if _LIBC:
            clock = ctypes.c_int()
            return None if _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)) else time.clock_gettime(clock.value)
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    except (OSError, psutil.Error):
        return None


def bytes_moved(pid: int) -> tuple[int, int] | None:
    """Return the bytes that a process has read and written, or None where the system does not say."""
    if match := _TRAFFIC.search(_read(f"/proc/{pid}/io")):
        asked, written, fetched = map(int, match.groups())
        return max(asked, fetched), written  # A mapped file is fetched without being asked for.
    try:
        counters = psutil.Process(pid).io_counters()
    except (AttributeError, OSError, ValueError, psutil.Error):
        return None
    return counters.read_bytes, counters.write_bytes


def queued_seconds(pid: int, thread: int) -> float | None:
    """Return how long a thread has been ready to run with no CPU free for it."""
    fields = _read(f"/proc/{pid}/task/{thread}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else None


def _read(path: str) -> bytes:
    if not _LIBC or (descriptor := _LIBC.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    try:
        buffer = ctypes.create_string_buffer(512)
        _LIBC.read(descriptor, buffer, ctypes.c_size_t(len(buffer) - 1))
        return buffer.value
    finally:
        _LIBC.close(descriptor)
