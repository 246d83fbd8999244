"""Turns the tuner's choices and the budget into pools of workers and the scheduler's limits."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from headrace.engine.ambient import Ambient
from headrace.engine.budget import Budget
from headrace.engine.plan import Work
from headrace.engine.pools import Employer, Pool
from headrace.engine.scheduler import INLINE, Demand, Scheduler
from headrace.engine.trace import Placed, Throttled, Trace
from headrace.engine.tuner import Placement, Tuner
from headrace.engine.workers import LocalWorker, Unplaceable, Worker
from headrace.host.children import choose_node, numa_nodes
from headrace.host.limits import allowed_cpus
from headrace.host.process import recycle_freed_memory
from headrace.units import format_size

if TYPE_CHECKING:
    from headrace.engine.processes import ProcessWorker
    from headrace.engine.shipment import Shipment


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
        self._work, self._scheduler, self._budget, self._tuner = work, scheduler, budget, tuner
        self._trace, self._employer, self._skip, self._warn = trace, employer, skip, warn
        self._ambient = Ambient.capture()
        self._announced: dict[int, Placed] = {}

    def update(self, length: int | None, *, first_task: bool) -> None:
        for index, tuner in enumerate(self._tuner.stages):
            self._check_portable(index)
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
        self._budget.copies = 3 if any(placement.executor == "process" for placement in self.placements) else 2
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
        room = scheduler.memory // (2 * max(1, 3 * workers) * self._budget.copies)
        self._budget.piece_bytes = max(1, min(max(each.task_bytes for each in self.placements), room))
        for index, placement in enumerate(self.placements):
            width = 1 if keys[index] == INLINE else self.pools[keys[index]].width
            placed = Placed(index, placement.executor, width, placement.reason)
            if self._announced.get(index) != placed:
                self._announced[index] = placed
                self._trace.emit(placed)

    def refuse(self, problem: Unplaceable) -> None:
        """Keeps a stage out of processes from now on."""
        tuner = self._tuner.stages[problem.stage]
        if not tuner.barred:
            tuner.bar(problem.why)
            if not tuner.cheap:
                say = self._trace.warn if tuner.stage.executor == "process" else self._trace.note
                say(f"Stage {tuner.stage.name} stays in this process, because {problem.why}.")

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

    def _check_portable(self, index: int) -> None:
        """Before any worker starts for a stage: whether it can be pickled, and what its copies will take."""
        tuner, budget = self._tuner.stages[index], self._budget
        if budget.shipped[index] or not (tuner.awaited or tuner.placement.executor == "process"):
            return
        try:
            budget.shipped[index] = self._shipment.parcel(index).size
            each = budget.worker([index], process=True) + budget.peak(1)
            if tuner.awaited and 2 * each > budget.total:
                raise Unplaceable(index, f"two worker processes of {format_size(each)} do not fit the budget")
        except Unplaceable as problem:
            self.refuse(problem)

    def _size_pools(self, members: dict[Hashable, list[tuple[int, Placement]]], tasks: float) -> None:
        """Each pool gets one worker, and then more in turn for as long as a worker and its task fit."""
        budget, task = self._budget, max(1, self._budget.peak(1))
        wanted, cost = {}, {}
        for key, staff in members.items():
            stages, process = [index for index, _ in staff], staff[0][1].executor == "process"
            fans_out = any(stage.kind == "flat_map" for stage in self._work.stages[: max(stages)])
            wanted[key] = max(1, int(min(max(each.workers for _, each in staff), math.inf if fans_out else tasks)))
            cost[key] = budget.worker(stages, process=process)
            if process and not budget.process:
                wanted[key] = min(wanted[key], budget.unseen_processes(stages))
            elif not process and (budget.unmeasured.issuperset(stages) or budget.unbuilt.intersection(stages)):
                wanted[key] = 1
            if key not in self.pools:
                make = functools.partial(self._make_process, self._threads(stages[0])) if process else self._make_thread
                self.pools[key] = Pool(
                    self._work.stages[stages[0]].name, make, self._employer, self._ambient, slow_start=process
                )
            self.pools[key].stages = stages

        # The caller's loop variable holds the last result while the next is made.
        widths, spent = dict.fromkeys(wanted, 1), sum(cost.values()) + int(budget.value_bytes[-1])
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
        least = sum(cost.values()) + max(budget.scratch) + int(max(budget.value_bytes))
        if least > budget.total and not self._work.fixed_grid:
            stages = [index for index, size in enumerate(budget.scratch) if size > budget.total / 2]
            budget.report_too_large(stages or [index for staff in members.values() for index, _ in staff], least)
        for key, pool in self.pools.items():
            pool.resize(widths.get(key, 0))

    def _demand(self, index: int, key: Hashable) -> Demand:
        stage = self._work.stages[index]
        return Demand(
            key,
            self.placements[index].cpus,
            stage.gpus,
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
        if not self._work.fixed_grid:
            recycle_freed_memory(min(self._budget.channel, 16 << 20))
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
        from headrace.engine.shipment import Shipment  # Only runs that use processes pay for these imports.

        return Shipment(self._work.stages, self._ambient)
