"""The CPUs and the memory that this job may really use, and which limit says so."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from headrace.host import batch, cgroups


class Limit(NamedTuple):
    amount: int
    source: str


def cpu_limit(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Limit:
    limits = [Limit(len(allowed_cpus()), "CPU affinity")]
    limits += [Limit(max(1, math.ceil(quota)), str(file)) for quota, file in cgroups.cpu_quotas(root)]
    limits += [Limit(*granted) for granted in batch.granted_cpus(environment)]
    return min(limits, key=lambda limit: limit.amount)


def memory_limit(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Limit:
    """The bytes that this process can still add."""
    used = psutil.Process().memory_info()
    limits = [Limit(psutil.virtual_memory().available, "free memory")]
    limits += [Limit(left, str(file)) for left, file in cgroups.memory_left(root)]
    limits += [Limit(size - used.rss, name) for size, name in batch.granted_memory(environment)]
    limits += _rlimits_left(used.vms, getattr(used, "data", used.rss))
    tightest = min(limits, key=lambda limit: limit.amount)
    return tightest._replace(amount=max(tightest.amount, 0))


def allowed_cpus(pid: int = 0) -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(pid))
    process = psutil.Process(pid or None)
    return frozenset(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(os.cpu_count() or 1))


def _rlimits_left(address_space: int, data: int) -> Iterator[Limit]:
    if sys.platform != "win32":
        import resource

        for kind, used, name in ((resource.RLIMIT_AS, address_space, "-v"), (resource.RLIMIT_DATA, data, "-d")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                # Threads' stacks and heaps take far more address space than memory.
                yield Limit((limit - used) // (3 if kind == resource.RLIMIT_AS else 1), f"ulimit {name}")
