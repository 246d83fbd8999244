"""Turns the tuner's choices and the budget into pools of workers and the scheduler's limits."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from headrace.engine.budget import Budget
from headrace.engine.plan import Work
from headrace.engine.pools import Employer, Pool
from headrace.engine.scheduler import INLINE, Demand, Scheduler
from headrace.engine.trace import Placed, Throttled, Trace
from headrace.engine.tuner import Placement, Tuner
from headrace.engine.workers import LocalWorker, Worker
from headrace.host.children import choose_node, numa_nodes
from headrace.host.limits import allowed_cpus

if TYPE_CHECKING:
    from headrace.engine.processes import ProcessWorker, Shipment


class Staffing:
    """Every method is called under the run's lock."""

    def __init__(
        self,
        work: Work,
        scheduler: Scheduler,
        budget: Budget,
        tuner: Tuner,
        trace: Trace,
        employer: Employer,
        *,
        skip: bool,
        warn: Callable[[str], None],
    ) -> None:
        self.pools: dict[Hashable, Pool] = {}
        self.placements: list[Placement] = []
        self.widths = [1] * len(work.stages)
        self.inline = LocalWorker(dict(enumerate(work.stages)), skip=skip)
        self.has_inline = True
        self.copies = 2  # Of a task's data at once.
        self._work, self._scheduler, self._budget, self._tuner = work, scheduler, budget, tuner
        self._trace, self._employer, self._skip, self._warn = trace, employer, skip, warn
        self._announced: dict[int, Placed] = {}

    def update(self, length: int | None, *, first_task: bool) -> None:
        for index, tuner in enumerate(self._tuner.stages):
            pool = self.pools.get(self._pool_key(index, tuner.awaited)) if tuner.awaited else None
            if pool and pool.usable:
                tuner.move_to_processes()
        self.placements = self._tuner.placements()
        keys = [self._pool_key(index, placement) for index, placement in enumerate(self.placements)]
        members: defaultdict[Hashable, list[tuple[int, Placement]]] = defaultdict(list)
        for index, tuner in enumerate(self._tuner.stages):
            if keys[index] != INLINE:
                self.inline.forget(index)
            for placement in filter(None, (self.placements[index], tuner.awaited)):
                if placement.executor != "inline":
                    members[self._pool_key(index, placement)].append((index, placement))
        self.copies = 3 if any(placement.executor == "process" for placement in self.placements) else 2
        self._size_pools(members, math.inf if length is None else length)
        self.has_inline = INLINE in keys

        scheduler = self._scheduler
        scheduler.workers = {INLINE: 1} | {key: pool.usable for key, pool in self.pools.items()}
        scheduler.demands = [self._demand(index, key) for index, key in enumerate(keys)]
        self.widths = [max(1, scheduler.workers[key]) for key in keys]
        workers = sum(self.pools[key].width for key in set(keys) - {INLINE})
        # Ordered results wait for their turn, and uneven tasks must not leave workers idle meanwhile.
        scheduler.window = max(1, workers if self._work.fixed_grid else 3 * workers)
        if first_task and self._budget.unmeasured:
            scheduler.window = 1
        for index, placement in enumerate(self.placements):
            width = 1 if keys[index] == INLINE else self.pools[keys[index]].width
            placed = Placed(index, placement.executor, width, placement.reason)
            if self._announced.get(index) != placed:
                self._announced[index] = placed
                self._trace.emit(placed)

    def process_workers(self) -> Iterator["ProcessWorker"]:
        for key, pool in self.pools.items():
            if isinstance(key, tuple) and key[0] == "process":
                yield from (slot.worker for slot in pool.slots)  # type: ignore[misc]

    def close(self) -> list[threading.Thread]:
        """Returns the threads, which end when their present jobs do."""
        self.inline.close()
        for pool in self.pools.values():
            pool.close()
        return [thread for pool in self.pools.values() for thread in pool.threads]

    def _size_pools(self, members: dict[Hashable, list[tuple[int, Placement]]], tasks: float) -> None:
        """Each pool gets one worker, and then more in turn for as long as a worker and its task fit."""
        budget, task = self._budget, max(1, self._budget.task(1, copies=self.copies))
        wanted, cost = {}, {}
        for key, staff in members.items():
            stages, process = [index for index, _ in staff], staff[0][1].executor == "process"
            fans_out = any(stage.kind == "flat_map" for stage in self._work.stages[: max(stages)])
            wanted[key] = max(1, int(min(max(each.workers for _, each in staff), math.inf if fans_out else tasks)))
            cost[key] = budget.worker(stages, process=process)
            if process and not budget.process:
                wanted[key] = min(wanted[key], budget.unseen_processes())
            elif not process and budget.unmeasured.issuperset(stages):
                wanted[key] = 1
            if key not in self.pools:
                make = functools.partial(self._make_process, self._threads(stages[0])) if process else self._make_thread
                self.pools[key] = Pool(self._work.stages[stages[0]].name, make, self._employer, slow_start=process)
            self.pools[key].stages = stages

        widths, spent = dict.fromkeys(wanted, 1), sum(cost.values())
        growing = [key for key in wanted if wanted[key] > 1]
        while growing:
            for key in growing[:]:
                if spent + cost[key] + (widths[key] + 1) * task > budget.total:
                    if members[key][0][1].cpus:
                        self._trace.emit(Throttled(wanted[key], widths[key]))
                    growing.remove(key)
                    continue
                widths[key] += 1
                spent += cost[key]
                if widths[key] == wanted[key]:
                    growing.remove(key)
        self._scheduler.memory = budget.total - spent
        for key, pool in self.pools.items():
            pool.resize(widths.get(key, 0))

    def _demand(self, index: int, key: Hashable) -> Demand:
        stage = self._work.stages[index]
        return Demand(
            key,
            self.placements[index].cpus,
            stage.gpus,
            scratch=self._budget.scratch[index] + int(self._budget.bytes_each),
            fans_out=stage.kind == "flat_map",
            apart=index if stage.timeout else None,  # It goes item by item, which its neighbours need not.
        )

    def _threads(self, index: int) -> int:
        return max(1, self._work.stages[index].cpus)

    def _pool_key(self, index: int, placement: Placement | None) -> Hashable:
        if placement is None or placement.executor == "inline":
            return INLINE
        if placement.executor == "process":
            return ("process", self._threads(index))  # Native libraries fix their thread counts as they load.
        return ("thread", placement.cpus, placement.workers) if placement.cpus else ("storage", index)

    def _make_thread(self) -> Worker:
        return LocalWorker(dict(enumerate(self._work.stages)), skip=self._skip)

    def _make_process(self, threads: int) -> Worker:
        from headrace.engine.processes import ProcessWorker

        taken = [(worker.cpus, worker.threads) for worker in self.process_workers()]
        cpus = choose_node(numa_nodes(allowed_cpus()), taken, threads)
        capacity = self._budget.channel
        return ProcessWorker(
            self._shipment, skip=self._skip, threads=threads, cpus=cpus, capacity=capacity, warn=self._warn
        )

    @functools.cached_property
    def _shipment(self) -> "Shipment":
        from headrace.engine.processes import Shipment  # Only runs that use processes pay for the transport.

        return Shipment(self._work.stages)
