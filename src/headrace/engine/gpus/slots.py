"""A run's GPU slots: which devices they stand for, and the waiting of jobs that borrow one with `hr.gpu()`."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headrace.engine.plan import Stage
from headrace.engine.scheduler import Job, Piece, Scheduler
from headrace.engine.trace import GpuHeld, Trace
from headrace.engine.workers.base import Interrupted
from headrace.errors import UsageError
from headrace.system.gpus import VISIBLE, Gpu, NoGpu, find_gpus, listed_gpus, ordinal_of
from headrace.units import count

_CONTEXT = 600_000_000  # About what a CUDA context with torch's kernels takes of a device's memory.


@dataclass
class _Use:
    stage: int
    waited: float = 0.0
    held: float = 0.0
    since: float | None = None


class GpuSlots:
    """The devices of a run. `borrow` and `give_back` take the run's lock, and the other methods need it held."""

    def __init__(
        self,
        stages: Sequence[Stage],
        declared: int | None,
        scheduler: Scheduler,
        trace: Trace,
        changed: threading.Condition,
        guarded: Callable[[Callable[[], None]], None],
    ) -> None:
        self.devices: list[Gpu] = []
        self.lent = False  # Whether any job has borrowed one.
        self._stages, self._declared, self._scheduler, self._trace = stages, declared, scheduler, trace
        self._changed, self._guarded = changed, guarded
        self._uses: dict[Piece, _Use] = {}
        self._closed = False
        if asking := [stage for stage in stages if stage.gpus]:
            self._find(f"Stage {asking[0].name} has gpus={asking[0].gpus:g}", "leave out the stage's gpus=")
        for stage in asking:
            if stage.executor in ("inline", "thread"):
                raise UsageError(
                    f"Stage {stage.name} has gpus={stage.gpus:g}, so it runs in the process that owns its GPU. "
                    f'Leave out executor="{stage.executor}", or use `with hr.gpu():` inside the function instead.'
                )

    @property
    def most_contexts(self) -> int | None:
        """The number of borrowing processes that leaves half of each device's memory for the work itself."""
        sizes = [device.memory for device in self.devices if device.memory]
        return max(2, min(sizes) // 2 // _CONTEXT) if sizes else None

    def borrow(self, job: Job, name: str) -> int:
        """Wait for a device, and return its index among those that a worker can see."""
        stage = next((index for index in job.stages if self._stages[index].name == name), job.stages.start)

        def ask() -> None:
            if not self.devices:
                self._find(f"Stage {self._stages[stage].name} uses hr.gpu()", "take that block out")
            self.lent = True
            self._scheduler.ask_for_gpu(job)

        with self._changed:
            use, asked = self._uses.setdefault(job.piece, _Use(stage)), time.perf_counter()
            self._guarded(ask)
            while (device := self._scheduler.lent.get(job.piece)) is None:
                if self._closed:
                    raise Interrupted
                self._changed.wait(1)  # Windows sees Ctrl-C only between waits.
            use.since = time.perf_counter()
            use.waited += use.since - asked
            return ordinal_of(self.devices[device], self.devices)

    def give_back(self, job: Job) -> None:
        with self._changed:
            self._stop_clock(self._uses.get(job.piece))
            self._guarded(lambda: self._scheduler.return_gpu(job))

    def lend(self) -> None:
        if self.lent and self._scheduler.lend_gpus():
            self._changed.notify_all()

    def job_ended(self, job: Job) -> GpuHeld | None:
        self._stop_clock(use := self._uses.pop(job.piece, None))
        return GpuHeld(use.stage, use.waited, use.held) if use else None

    def close(self) -> None:
        self._closed = True
        self._changed.notify_all()

    def _stop_clock(self, use: _Use | None) -> None:
        if use and use.since is not None:
            use.held, use.since = use.held + time.perf_counter() - use.since, None

    def _find(self, who: str, without: str) -> None:
        try:
            if self._declared == 0:
                raise NoGpu("the run has gpus=0")
            self.devices = self._named(self._declared) if self._declared else find_gpus()
        except NoGpu as why:
            raise UsageError(
                f"{who}, and there is no GPU: {why}. Run it where there is one (under Slurm, ask with --gpus), or "
                f"{without}. To try it without a GPU, pass gpus=1 to the run, which declares a slot without looking."
            ) from None
        self._scheduler.gpus_held = [0.0] * len(self.devices)

    def _named(self, slots: int) -> list[Gpu]:
        """Return the devices for so many declared slots. None is a device that the environment hides."""
        listed = listed_gpus()
        if listed is None:
            return [Gpu(str(index)) for index in range(slots)]
        if 0 < len(listed) < slots:
            self._trace.warn(f"gpus={slots} is more than the {count(len(listed), 'GPU')} in {VISIBLE}, so slots share.")
        return [Gpu(listed[index % len(listed)] if listed else "") for index in range(slots)]
