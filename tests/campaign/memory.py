"""Memory as the budget counts it, from outside: anonymous and shared memory, of a driver and all its workers."""

import contextlib
import gc
import os
import re
from pathlib import Path

import pyarrow as pa

from headrace.system.process import release_freed_memory
from tests.campaign.forks import in_fork


def measured(function, *, maps_files=True):
    """How it ended in a fork, and the most that it added. Whatever it imports or compiles must have been already.

    The fork could grow unseen into what this process has freed, and a thread's heap cannot be made to give that back.
    So no thread here may have held much.

    Where it maps no files, the system's own high-water mark adds what came and went between two looks.
    """
    gc.collect()
    pa.default_memory_pool().release_unused()
    release_freed_memory()
    before = peak = footprint(os.getpid())

    def look(pid):
        nonlocal peak
        peak = max(peak, footprint(pid, if_above=peak))

    def marked():
        value, status = function(), _read("self/status")
        return value, 0 if maps_files else _sum(status, "VmHWM") - _sum(status, "RssFile")

    ending = in_fork(marked, look)
    ending.value, mark = ending.value or (None, 0)
    return ending, max(peak, mark) - before


def footprint(driver, *, if_above=0):
    """Shared pages count once. That is slow to work out, so it is left undone where the sum cannot pass `if_above`."""
    command = _read(f"{driver}/cmdline")
    # A child that has not yet started its own program shows its parent's memory.
    processes = [driver, *(pid for pid in _children(driver) if _read(f"{pid}/cmdline") != command)]
    sizes = [(_sum(text := _read(f"{pid}/status"), "RssAnon"), _sum(text, "RssShmem")) for pid in processes]
    private, shared = map(sum, zip(*sizes, strict=True))
    if shared and private + shared > if_above:
        return private + sum(_sum(_read(f"{pid}/smaps_rollup"), "Pss_Shmem") for pid in processes)
    return private + shared


def _children(pid):
    with contextlib.suppress(OSError):
        threads = [thread.name for thread in Path(f"/proc/{pid}/task").iterdir()]
        return {int(child) for thread in threads for child in _read(f"{pid}/task/{thread}/children").split()}
    return ()


def _sum(text, field):
    return sum(int(kibibytes) << 10 for kibibytes in re.findall(rf"^{field}:\s*(\d+)", text, re.MULTILINE))


def _read(name):
    with contextlib.suppress(OSError), open(f"/proc/{name}") as file:
        return file.read()
    return ""
