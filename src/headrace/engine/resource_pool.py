"""The CPUs and GPUs of a whole pipeline, from which each of its runs takes what a job needs.

`pack`, `mix` and a batch after a filter part a pipeline into runs that feed one another. Each run's scheduler keeps its
own jobs within the limits, and this pool keeps all of them within the limits together.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from headrace.engine.scheduler import ROUNDING

_LOOK_SECONDS = 0.05  # How often a waiting job sees whether its run has closed.


@dataclass(eq=False)
class _Reservation:
    run: object
    cpus: float = 0
    device: int | None = None


class ResourcePool:
    """The shared CPUs and devices. Jobs get them in the order in which they asked, so no run starves another."""

    def __init__(self, cpus: int) -> None:
        self.cpus = cpus
        self.changed = threading.Condition()
        self.held: list[_Reservation] = []
        self.waiting: list[_Reservation] = []

    def fits(self, asked: _Reservation) -> bool:
        """Return whether it can be granted. One run's jobs may share a device, as their scheduler has fitted them."""
        earlier = self.waiting[: self.waiting.index(asked)]
        if asked.device is not None:
            if any(each.device == asked.device and each.run is not asked.run for each in (*self.held, *earlier)):
                return False
        held = sum(each.cpus for each in self.held)
        has_cpus = held < ROUNDING or held + asked.cpus <= self.cpus + ROUNDING
        return not asked.cpus or (has_cpus and not any(each.device is None for each in earlier))


class JobResources:
    """What one job holds of the pool. It gives all of that back at the end of a `with` block."""

    def __init__(self, pool: ResourcePool, run: object, check: Callable[[], None]) -> None:
        """`check` raises an error once the run has closed."""
        self._pool, self._check = pool, check
        self._own, self._loan = _Reservation(run), _Reservation(run)
        self._cpus = 0.0

    def __enter__(self) -> "JobResources":
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool.changed:
            self._pool.held = [each for each in self._pool.held if each not in (self._own, self._loan)]
            self._pool.changed.notify_all()

    def acquire(self, cpus: float, device: int | None) -> float:
        """Wait for the job's CPUs and its device, and return the seconds that this took."""
        self._cpus = self._own.cpus = cpus
        self._own.device, asked = device, time.perf_counter()
        if cpus or device is not None:
            self._wait_for(self._own)
        return time.perf_counter() - asked

    def pause(self) -> None:
        """Free its CPUs, since it is about to wait for a device that it borrows."""
        with self._pool.changed:
            self._own.cpus = 0
            self._pool.changed.notify_all()

    def borrow(self, device: int) -> None:
        self._loan.device = device
        self._wait_for(self._loan)

    def give_back(self) -> None:
        """Free the borrowed device. The job takes its CPUs back at once, even if that passes the limit for a while."""
        with self._pool.changed:
            self._pool.held = [each for each in self._pool.held if each is not self._loan]
            self._own.cpus = self._cpus
            self._pool.changed.notify_all()

    def _wait_for(self, reservation: _Reservation) -> None:
        pool = self._pool
        with pool.changed:
            pool.waiting.append(reservation)
            try:
                while not pool.fits(reservation):
                    self._check()
                    pool.changed.wait(_LOOK_SECONDS)
                pool.held.append(reservation)
            finally:
                pool.waiting.remove(reservation)
                pool.changed.notify_all()
