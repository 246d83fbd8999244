"""Turns the tuner's choices and the budget into pools of workers and the scheduler's limits."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from headrace.engine.budget import Budget
from headrace.engine.gpus.slots import GpuSlots
from headrace.engine.guards import Guards
from headrace.engine.plan import Work
from headrace.engine.scheduler import GPU, INLINE, ROUNDING, Demand, Job, Scheduler
from headrace.engine.trace import Placed, Throttled, Trace
from headrace.engine.tuner import Placement, Tuner, gpu_demand
from headrace.engine.workers.base import Unplaceable, Worker
from headrace.engine.workers.local import LocalWorker
from headrace.engine.workers.pools import Pool, PoolOwner
from headrace.engine.workers.thread_context import ThreadContext
from headrace.system import children
from headrace.system.gpus import VISIBLE
from headrace.system.limits import allowed_cpus, process_limit
from headrace.system.process import recycle_freed_memory
from headrace.units import format_size

if TYPE_CHECKING:
    from headrace.engine.workers.processes import ProcessWorker
    from headrace.engine.workers.serialized_stages import SerializedStages

_QUICK = 0.5  # Seconds for an item on a GPU. Beside more, a hand-over is not worth queueing behind a slow item for.
_ROOM_FOR_TWO = 200_000_000


class PoolManager:
    """Owns the pools of a run's workers, and sizes them. Every method is called under the run's lock."""

    def __init__(
        self,
        work: Work,
        scheduler: Scheduler,
        budget: Budget,
        tuner: Tuner,
        gpus: GpuSlots,
        trace: Trace,
        pool_owner: PoolOwner,
        *,
        skip: bool,
    ) -> None:
        self.pools: dict[Hashable, Pool] = {}
        self.placements: list[Placement] = []
        self.widths = [1] * len(work.stages)
        self.inline = LocalWorker(dict(enumerate(work.stages)), skip=skip)
        self.guards = Guards(work, tuner, trace, self.inline.watches)
        self.has_inline = True
        self.recalled = False  # Whether a job has had to be stopped while its stage was being measured.
        self._work, self._scheduler, self._budget, self._tuner = work, scheduler, budget, tuner
        self._gpus, self._trace, self._pool_owner, self._skip = gpus, trace, pool_owner, skip
        self._ambient = ThreadContext.capture()
        self._announced: dict[int, Placed] = {}
        self._probes_left = 4 * len(work.stages)
        self._on_gpus = [index for index, stage in enumerate(work.stages) if stage.gpus]
        # If reading waited until the CPUs had nothing else, they would then idle while the GPU made them more.
        scheduler.primed = min(self._on_gpus, default=0)
        self._coarse = any(stage.isolated or stage.gpus for stage in work.stages)
        if not children.CAN_PIN and any(stage.pinned for stage in work.stages):
            trace.note("This system has no CPU affinity, so cpus= caps only native thread pools.")

    def update(self, length: int | None, *, first_task: bool) -> None:
        self.guards.instruct(self._budget.total, self._trace.note)
        for index in range(len(self._tuner.stages)):
            self._check_portable(index)
        self.guards.instruct(self._budget.total, self._trace.note)  # A stage may have just fallen back on threads.
        for index, tuner in enumerate(self._tuner.stages):
            pool = self.pools.get(self._pool_key(index, tuner.awaited)) if tuner.awaited else None
            if pool and pool.usable:
                tuner.move_to_processes()
        self.placements = self._tuner.placements()
        keys = [self._pool_key(index, placement) for index, placement in enumerate(self.placements)]
        members: defaultdict[Hashable, list[tuple[int, Placement]]] = defaultdict(list)
        for index, tuner in enumerate(self._tuner.stages):
            guard = self.guards.of.get(index)
            if keys[index] != INLINE and not (guard and (guard.needs_instance or self._runs_inline(index))):
                self.inline.forget(index)
                if guard:
                    guard.forget_instance()
            if guard and guard.copy_bytes:
                self._budget.instances[index] = guard.copy_bytes
            for placement in filter(None, (self.placements[index], tuner.awaited)):
                if placement.executor in ("thread", "process"):
                    members[self._pool_key(index, placement)].append((index, placement))
        self._budget.copies = 3 if any(each.executor in ("process", "gpu") for each in self.placements) else 2
        self._size_pools(members, math.inf if length is None else length)
        self.has_inline = INLINE in keys

        scheduler = self._scheduler
        scheduler.workers = {INLINE: 1} | {key: pool.usable for key, pool in self.pools.items()}
        owners = [self.pools[GPU, device] for device in range(len(self._gpus.devices)) if self._on_gpus]
        scheduler.owned = [device for device, pool in enumerate(owners) if not pool.starting]
        scheduler.workers[GPU] = sum(pool.usable for pool in owners)
        scheduler.demands = [self._demand(index, key) for index, key in enumerate(keys)]
        self.widths = [max(1, scheduler.workers[key]) for key in keys]
        widths = [
            self.pools[key].width if key in self.pools else each.workers
            for key, each in zip(keys, self.placements, strict=True)
        ]
        workers = sum(width for key, width in dict(zip(keys, widths, strict=True)).items() if key != INLINE)
        # Ordered results wait for their turn, and uneven tasks must not leave workers idle meanwhile.
        scheduler.window = max(1, workers if self._work.fixed_grid else 3 * workers)
        if self._coarse:
            scheduler.backlog = {index: width + 1 for index, width in enumerate(widths) if index}
        room = scheduler.memory // (2 * max(1, 3 * workers) * self._budget.copies)
        pairs = zip(self._tuner.stages, self.placements, strict=True)
        most = max(each.task_bytes * tuner.task_seconds(each) / each.task_seconds for tuner, each in pairs)
        self._budget.piece_bytes = max(1, min(int(most), room))
        self._budget.item_bytes = max(1, int(self._budget.total / (6 * self._budget.copies * scheduler.cpus)))
        if self.guards.in_lockstep:
            scheduler.window = 1
        self._allow_for_the_unmeasured(first_task=first_task)
        for index, (stage, placement) in enumerate(zip(self._work.stages, self.placements, strict=True)):
            placed = Placed(index, placement.executor, widths[index], placement.reason, stage.cpus, stage.gpus)
            if self._announced.get(index) != placed:
                self._announced[index] = placed
                self._trace.emit(placed)

    def hand(self, job: Job) -> None:
        self.pools[job.demand.pool if job.device is None else (GPU, job.device)].hand(job)

    def probed(self, job: Job) -> bool:
        """Count a job that has ended. Return whether to stop waiting for a stage that no item reaches."""
        if not any(stage in self._scheduler.unknown for stage in job.stages):
            return False
        self._probes_left -= 1
        return self._probes_left <= 0

    def refuse(self, problem: Unplaceable) -> None:
        """Keep a stage out of processes from now on."""
        tuner = self._tuner.stages[problem.stage]
        if not tuner.barred:
            tuner.bar(problem.why)
            if not tuner.cheap:
                self._trace.note(f"Stage {tuner.stage.name} stays in this process, because {problem.why}.")

    def outdated(self) -> str | None:
        """Return the name of a stage whose workers have other settings or state than the caller now has."""
        current = self._ambient.is_current()
        for index, tuner in enumerate(self._tuner.stages):
            guard = self.guards.of.get(index)
            if guard and (guard.needs_new_workers() or not current):
                return tuner.stage.name
            in_process = tuner.awaited or self.placements[index].executor in ("process", "gpu")
            if self._budget.shipped[index] and not tuner.barred and in_process and self._serialized.is_outdated(index):
                return tuner.stage.name
        return None

    def process_workers(self) -> Iterator["ProcessWorker"]:
        for key, pool in self.pools.items():
            if isinstance(key, tuple) and key[0] in ("process", GPU):
                yield from (slot.worker for slot in pool.slots)  # type: ignore[misc]

    def close(self) -> list[threading.Thread]:
        """Close the pools and return their threads, which end when their present jobs do."""
        self.inline.close()
        for pool in self.pools.values():
            pool.close()
        return [thread for pool in self.pools.values() for thread in pool.threads]

    def _allow_for_the_unmeasured(self, *, first_task: bool) -> None:
        """Run the first task alone, unless it is coarse and in a process, which can be stopped if it grows."""
        scheduler, unmeasured = self._scheduler, self._budget.unmeasured
        stoppable = self._coarse and all(self.placements[stage].executor in ("process", "gpu") for stage in unmeasured)
        scheduler.unknown = frozenset(unmeasured if stoppable and self._probes_left > 0 else ())
        scheduler.probes = 1 if self.recalled or scheduler.memory < _ROOM_FOR_TWO else 2
        if first_task and unmeasured:
            if stoppable:
                scheduler.memory //= 4
            else:
                scheduler.window = 1

    def _check_portable(self, index: int) -> None:
        """Check, before any worker starts, that a stage can be pickled and that its copies fit the budget."""
        tuner, budget = self._tuner.stages[index], self._budget
        guard, placement = self.guards.of.get(index), self._tuner.placements()[index]
        if not (tuner.awaited or placement.executor in ("process", "gpu")):
            return
        generation = guard.generation if guard else 0
        if self._serialized.generations.get(index) == generation:
            return
        self._serialized.generations[index] = generation
        try:
            if guard and (why := guard.why_not_processes()):
                raise Unplaceable(index, why)
            budget.shipped[index] = self._serialized.parcel(index).size
            each = budget.worker([index], process=True) + budget.peak(1)
            # An isolated stage keeps its process, unless the copy of its function is what does not fit.
            heavy = tuner.stage.isolated and tuner.stage.executor == "auto" and 2 * budget.shipped[index] > each
            if (
                (tuner.awaited or heavy)
                and 2 * each > budget.total
                and not tuner.stage.gpus
                and not tuner.stage.timeout
            ):
                raise Unplaceable(index, f"two worker processes of {format_size(each)} do not fit the budget")
        except Unplaceable as problem:
            self.refuse(problem)

    def _size_pools(self, members: dict[Hashable, list[tuple[int, Placement]]], tasks: float) -> None:
        """Give each pool one worker, and then more in turn for as long as a worker and its task fit."""
        budget, task = self._budget, max(1, self._budget.peak(1))
        wanted, cost = {}, {}
        for key, staff in members.items():
            stages, process = [index for index, _ in staff], staff[0][1].executor == "process"
            fans_out = any(stage.kind == "flat_map" for stage in self._work.stages[: max(stages)])
            wanted[key] = max(1, int(min(max(each.workers for _, each in staff), math.inf if fans_out else tasks)))
            cost[key] = budget.worker(stages, process=process)
            if process and any(self._tuner.stages[stage].borrowers for stage in stages):
                wanted[key] = self._within_device_memory(wanted[key])
            if process and not budget.knows_process(stages):
                wanted[key] = min(wanted[key], budget.unseen_processes(stages))
            elif not process and (budget.unmeasured.issuperset(stages) or budget.unbuilt.intersection(stages)):
                wanted[key] = 1
            if key not in self.pools:
                make = functools.partial(self._make_process, self._threads(stages[0])) if process else self._make_thread
                self.pools[key] = Pool(
                    self._work.stages[stages[0]].name, make, self._pool_owner, self._ambient, slow_start=process
                )
            if process and (more := wanted[key] - len(self.pools[key].slots)) > 0:
                wanted[key] = self._within_process_limit(len(self.pools[key].slots), more)
            started = self.pools[key].usable if process else 0
            if started > 1 and started * budget.resident(stages) > budget.total:
                budget.report_grown_workers(stages, started)
            self.pools[key].stages = stages
            self.pools[key].cores = max(map(self._cores, stages))

        # The caller's loop variable holds the last result while the next is made.
        inline = [index for index, each in enumerate(self.placements) if each.executor == "inline"]
        first_workers = sum(cost.values()) + self._start_gpu_owners() + sum(budget.instances[each] for each in inline)
        widths, spent = dict.fromkeys(wanted, 1), first_workers + int(budget.value_bytes[-1])
        growing = [key for key in wanted if wanted[key] > 1]
        while growing:
            for key in growing[:]:
                if spent + cost[key] + (widths[key] + 1) * task > budget.total:
                    if members[key][0][1].cpus:
                        self._trace.emit(Throttled(wanted[key], widths[key], cost[key] + task))
                    growing.remove(key)
                    continue
                widths[key] += 1
                spent += cost[key]
                if widths[key] == wanted[key]:
                    growing.remove(key)
        self._scheduler.memory = budget.room = budget.total - spent
        least = first_workers + max(budget.scratch) + int(max(budget.value_bytes))
        if least > budget.total and not self._work.fixed_grid:
            stages = [index for index, size in enumerate(budget.scratch) if size > budget.total / 2]
            placed = [*(index for staff in members.values() for index, _ in staff), *self._on_gpus]
            budget.report_too_large(stages or sorted({*placed, *inline}), least)
        for key, pool in self.pools.items():
            if pool.stages != self._on_gpus:
                pool.resize(widths.get(key, 0))

    def _within_process_limit(self, workers: int, more: int) -> int:
        """Return how many processes a pool of `workers` may have when it wants `more`. It always gets one."""
        starting = sum(len(pool.starting) for pool in self.pools.values())
        limit = process_limit(more, starting, self._budget.total)
        if limit.amount < more and not starting:
            self._trace.note(f"There are fewer worker processes than the CPUs allow, because of {limit.source}.")
        return max(1, workers + limit.amount)

    def _runs_inline(self, stage: int) -> bool:
        return any(job.demand.pool == INLINE and stage in job.stages for job in self._scheduler.running.values())

    def _within_device_memory(self, workers: int) -> int:
        most = self._gpus.most_contexts or workers
        if most < workers:
            self._trace.note(
                f"Only {most} processes use hr.gpu(), because each keeps a CUDA context on the device. "
                "A stage of its own with gpus=1 would need only one."
            )
        return min(workers, most)

    def _start_gpu_owners(self) -> int:
        """Start one process for each device, for the whole run, and return the memory that they hold."""
        if not self._on_gpus:
            return 0
        from headrace.engine.gpus.lanes import GpuLane, GpuProcessSlot
        from headrace.engine.workers.child import ProcessSettings

        stages, pool_owner = [self._work.stages[index] for index in self._on_gpus], self._pool_owner
        lanes = int(2 / min(map(gpu_demand, stages)) + ROUNDING)
        for index, device in enumerate(self._gpus.devices):
            if (GPU, index) not in self.pools:
                threads, capacity = max(stage.cpus for stage in stages), self._budget.channel
                terms = ProcessSettings(self._skip, threads, allowed_cpus(), capacity, lanes, {VISIBLE: device.name})
                post = GpuProcessSlot(terms, lambda: self._gpus.lent)
                crew = iter(
                    [GpuLane(self._serialized, post, lane, pool_owner.warn, pool_owner.note) for lane in range(lanes)]
                )
                pool = Pool(GPU, crew.__next__, pool_owner, self._ambient, slow_start=True)
                pool.stages, self.pools[GPU, index] = self._on_gpus, pool
                pool.resize(lanes)
        return len(self._gpus.devices) * self._budget.worker(self._on_gpus, process=True, lanes=lanes)

    def _demand(self, index: int, key: Hashable) -> Demand:
        stage, cpus = self._work.stages[index], self.placements[index].cpus
        alone, guard = len(self._gpus.devices) == 1, self.guards.of.get(index)
        # A job that is dropped runs again from its input, which a built-in stage may be unable to make twice.
        droppable = guard and guard.is_speculative and self.placements[index].executor == "thread"
        return Demand(
            key,
            cpus,
            gpu_demand(stage),
            self._cores(index),
            ahead=not cpus and (alone or self._tuner.stages[index].seconds_each < _QUICK),
            fans_out=stage.kind == "flat_map",
            in_order=bool(guard and (guard.held or (key == INLINE and guard.may_change))),
            # A timed stage goes item by item, which its neighbours need not.
            apart=index if stage.timeout else "droppable" if droppable else None,
        )

    def _cores(self, index: int) -> int:
        stage, placement = self._work.stages[index], self.placements[index]
        if stage.gpus:
            return stage.cpus if stage.gpus == 1 and stage.cpus > 1 else 0
        # An isolated stage is kept to one as well, or a library that counts its cores would start that many threads.
        full_time = placement.executor == "process" and placement.cpus >= 1 and not self._tuner.stages[index].borrowers
        return stage.cpus if stage.pinned or (stage.isolated and full_time) else 0

    def _threads(self, index: int) -> int:
        return max(1, self._work.stages[index].cpus)

    def _pool_key(self, index: int, placement: Placement | None) -> Hashable:
        if placement is None or placement.executor == "inline":
            return INLINE
        if placement.executor == "gpu":
            return GPU
        if placement.executor == "process":
            guard = self.guards.of.get(index)
            own = index if guard and guard.stays_away and guard.may_change else None  # It may need just one worker.
            return ("process", self._threads(index), own)  # Native libraries fix their thread counts as they load.
        return ("thread", placement.cpus, placement.workers) if placement.cpus else ("storage", index)

    def _make_thread(self) -> Worker:
        if not self._work.fixed_grid:
            recycle_freed_memory(min(self._budget.channel, 16 << 20))
        return LocalWorker(dict(enumerate(self._work.stages)), skip=self._skip, copy_of=self._copy_of)

    def _copy_of(self, index: int) -> Callable[..., Any]:
        guard = self.guards.of.get(index)
        return guard.for_thread() if guard else self._work.stages[index].function

    def _make_process(self, threads: int) -> Worker:
        from headrace.engine.workers.child import ProcessSettings
        from headrace.engine.workers.processes import ProcessSlot, ProcessWorker

        taken = [(worker.cpus, worker.threads) for worker in self.process_workers()]
        cpus = children.choose_node(children.numa_nodes(allowed_cpus()), taken, threads)
        post = ProcessSlot(ProcessSettings(self._skip, threads, cpus, self._budget.channel))
        return ProcessWorker(self._serialized, post, self._pool_owner.warn, self._pool_owner.note)

    @functools.cached_property
    def _serialized(self) -> "SerializedStages":
        from headrace.engine.workers.serialized_stages import (
            SerializedStages,  # Only runs that use processes pay for these imports.
        )

        return SerializedStages(self._work.stages, self._ambient, repeats=self._work.repeats)
