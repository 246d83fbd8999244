"""Chooses the cores that a job is kept to. The scheduler has already decided that there are enough."""

import contextlib
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator

import psutil

from headrace.system.children import siblings_of
from headrace.system.limits import allowed_cpus

_LOOK_EVERY = 0.25  # Seconds.


class Cores:
    def __init__(self) -> None:
        self.allowed = allowed_cpus()
        self._held: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._busy: set[int] = set()
        self._idle_seconds: list[float] = []
        self._looked = 0.0

    @contextlib.contextmanager
    def lease(self, count: int, node: frozenset[int], last: frozenset[int]) -> Iterator[frozenset[int]]:
        """Lease cores that no other job has. It prefers those within `node`, idle ones, and those used `last`."""
        held, chosen = self._held, set[int]()

        def rank(core: int) -> tuple[int, ...]:
            beside = sum(held[sibling] for sibling in siblings_of(core))
            return held[core], core not in node, beside, core in self._busy, core not in last

        with self._lock:
            if count < len(self.allowed):
                self._look()
            for _ in range(min(count, len(self.allowed))):
                chosen.add(core := min((core for core in self._order if core not in chosen), key=rank))
                held[core] += 1
        try:
            yield frozenset(chosen)
        finally:
            with self._lock:
                held.subtract(chosen)

    @functools.cached_property
    def _order(self) -> list[int]:
        """Order the cores from a random start, so that runs that begin together do not choose alike."""
        cores = sorted(self.allowed)
        start = int.from_bytes(os.urandom(2)) % len(cores)
        return cores[start:] + cores[:start]

    def _look(self) -> None:
        """Note which cores are busy, since the kernel cannot move a pinned job away from another program."""
        if (elapsed := time.monotonic() - self._looked) > _LOOK_EVERY:
            idle = [times.idle + getattr(times, "iowait", 0) for times in psutil.cpu_times(percpu=True)]
            pairs = enumerate(zip(idle, self._idle_seconds, strict=False))
            self._busy = {core for core, (now, before) in pairs if now - before < elapsed / 2}
            self._idle_seconds, self._looked = idle, time.monotonic()
