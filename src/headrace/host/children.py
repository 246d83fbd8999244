"""Ties a worker process to its parent's life, and to one NUMA node."""

import os
import signal
import threading
import time
from pathlib import Path

from headrace.host import storage

_PR_SET_PDEATHSIG = 1


def end_with_parent(parent: int) -> None:
    """On Linux the kernel does it, so even a native call that holds the GIL cannot delay it."""
    if not storage.LIBC or storage.LIBC.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0):
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:  # It went before we asked.
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def numa_nodes(allowed: frozenset[int], root: Path = Path("/")) -> list[frozenset[int]]:
    """The allowed CPUs, by node. One group where the system does not say."""
    nodes = []
    for file in sorted((root / "sys/devices/system/node").glob("node*/cpulist")):
        ranges = (part.partition("-") for part in file.read_text().strip().split(",") if part)
        cpus = frozenset(cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1))
        if cpus & allowed:
            nodes.append(cpus & allowed)
    return nodes or [allowed]


def choose_node(nodes: list[frozenset[int]], taken: list[tuple[frozenset[int], int]], cpus: int) -> frozenset[int]:
    """The least loaded node that is large enough, given each other worker's node and CPU count."""
    roomy = [node for node in nodes if len(node) >= cpus]
    if not roomy:
        return frozenset().union(*nodes)
    return min(roomy, key=lambda node: (cpus + sum(used for where, used in taken if where == node)) / len(node))


def pin(cpus: frozenset[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
