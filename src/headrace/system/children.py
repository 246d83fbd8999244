"""Sets a worker up: ties it to its parent's life, pins it to cores or a NUMA node, and sets its folder."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from headrace.system import libc, procfs

_PR_SET_PDEATHSIG = 1
_CLONE_FS = 0x200
CAN_PIN = hasattr(os, "sched_setaffinity")


def end_with_parent(parent: int) -> None:
    """End this process when its parent ends. On Linux the kernel does it, so not even a native call can delay it."""
    if not libc.LINUX or libc.LINUX.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0):
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:  # It went before we asked.
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def numa_nodes(allowed: frozenset[int], root: Path = Path("/")) -> list[frozenset[int]]:
    """Return the allowed CPUs by node, or as one group where the system does not say."""
    nodes = []
    for file in sorted((root / "sys/devices/system/node").glob("node*/cpulist")):
        if cpus := _listed_in(file) & allowed:
            nodes.append(cpus)
    return nodes or [allowed]


@functools.cache
def siblings_of(cpu: int) -> frozenset[int]:
    """Return the other hardware threads of a CPU's core."""
    try:
        return _listed_in(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) - {cpu}
    except OSError:
        return frozenset()


def _listed_in(file: Path) -> frozenset[int]:
    ranges = (part.partition("-") for part in file.read_text().strip().split(",") if part)
    return frozenset(cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1))


def choose_node(nodes: list[frozenset[int]], taken: list[tuple[frozenset[int], int]], cpus: int) -> frozenset[int]:
    """Return the least loaded node that is large enough, given each other worker's node and CPU count."""
    roomy = [node for node in nodes if len(node) >= cpus]
    if not roomy:
        return frozenset().union(*nodes)
    return min(roomy, key=lambda node: (cpus + sum(used for where, used in taken if where == node)) / len(node))


def pin(cpus: frozenset[int]) -> None:
    """Pin every thread of this process: affinity belongs to a thread, and native pools outlive their jobs."""
    for thread in (procfs.thread_ids("self") or [0]) if CAN_PIN else ():
        with contextlib.suppress(OSError):  # It has ended, or the job has lost those CPUs.
            os.sched_setaffinity(thread, cpus)


@contextlib.contextmanager
def pinned_thread(cpus: frozenset[int]) -> Iterator[None]:
    """Pin the calling thread for a block. Afterwards, the threads that it started meanwhile are set free too."""
    if not CAN_PIN:
        yield
        return
    before, threads = os.sched_getaffinity(0), procfs.thread_ids("self")
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        for thread in {0, *procfs.thread_ids("self")}.difference(threads):
            with contextlib.suppress(OSError):
                if not thread or os.sched_getaffinity(thread) == cpus:
                    os.sched_setaffinity(thread, before)


def work_in(folder: str) -> bool:
    """Give this thread, and all that it starts, a working directory of its own. Return False if that fails."""
    try:
        if os.path.samefile(folder, os.curdir):
            return True
        if not libc.LINUX or libc.LINUX.unshare(_CLONE_FS):
            return False
        os.chdir(folder)
    except OSError:
        return False
    return True
