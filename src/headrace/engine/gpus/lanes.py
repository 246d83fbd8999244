"""The driver's side of the process that owns a GPU. Each job that it can hold at once has a lane: a worker with its
own channels, so that one item's data travels while another item computes.

Items go one at a time, and so only those that are running are on the device.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

from headrace.engine.plan import Chunk
from headrace.engine.workers.base import Interrupted, Limits, Outcome
from headrace.engine.workers.child import ProcessSettings
from headrace.engine.workers.cuda import is_out_of_memory
from headrace.engine.workers.per_value import item_by_item
from headrace.engine.workers.processes import ProcessSlot, ProcessWorker, WorkerDied
from headrace.engine.workers.serialized_stages import SerializedStages
from headrace.engine.workers.server import JobRequest


class GpuProcessSlot(ProcessSlot):
    def __init__(self, terms: ProcessSettings, shared: Callable[[], bool]) -> None:
        super().__init__(terms)
        self.shared = shared  # Whether other processes use the device too.
        self._changed = threading.Condition()
        self._inside = self._claims = 0

    @contextlib.contextmanager
    def turn(self, *, alone: bool) -> Iterator[None]:
        """Wait for a turn. Lanes go together, unless one needs the process to itself, and then none overtakes it."""
        with self._changed:
            self._claims += alone
            self._changed.wait_for(lambda: not (self._inside if alone else self._claims))
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside, self._claims = self._inside - 1, self._claims - alone
                self._changed.notify_all()


class GpuLane(ProcessWorker):
    _post: GpuProcessSlot

    def __init__(
        self,
        serialized: SerializedStages,
        post: GpuProcessSlot,
        lane: int,
        warn: Callable[[str], None],
        note: Callable[[str], None],
    ) -> None:
        super().__init__(serialized, post, warn, note, lane)
        # All of them, always: what one stage has parked may hold classes that only it brings along.
        self._stages = [index for index, stage in enumerate(serialized.stages) if stage.gpus]

    def prepare(self, stages: Sequence[int]) -> None:
        with self._post.turn(alone=True):
            if self._post.interrupted:
                raise Interrupted
            super().prepare(self._stages)

    def run(self, stages: range, chunk: Chunk, limits: Limits) -> Outcome:
        run = functools.partial(self._item, stages, limits)
        return item_by_item(Outcome(chunk), stages.start, run, limits, skip=self._skip)

    def close(self) -> None:
        with self._post.turn(alone=True):
            self._post.interrupted = True
            super().close()

    def _item(self, stages: range, limits: Limits, one: Chunk) -> Outcome:
        if not self._timed(stages):
            try:
                return self._with_retry(stages, one, limits, None, alone=False)
            except WorkerDied as death:
                self._warn_of(death, stages)
        return self._carefully(stages, one, limits)

    def _job(self, stages: range, chunk: Chunk, limits: Limits, timeout: float | None = None) -> Outcome:
        """Run a job. Where the process may die or be killed, no other item is in it to share the blame."""
        return self._with_retry(stages, chunk, limits, timeout, alone=True)

    def _with_retry(self, stages: range, one: Chunk, limits: Limits, timeout: float | None, *, alone: bool) -> Outcome:
        job = JobRequest(stages, one, limits, parks=stages.stop in self._stages, leaves_room=self._post.shared())
        outcome = self._attempt(job, timeout, alone=alone)
        for failure in outcome.chunk.failures:
            if is_out_of_memory(failure.error):
                self._note(f"Stage {failure.stage} ran out of GPU memory. Such items are tried again, alone.")
                # From the driver's copy, since the first attempt may have changed its input.
                return self._attempt(job._replace(needs_room=True), timeout, alone=True)
        return outcome

    def _attempt(self, job: JobRequest, timeout: float | None, *, alone: bool) -> Outcome:
        while True:
            with self._post.turn(alone=alone):
                if not self._missing(self._stages):
                    return self._ask(job, job.stages, timeout)
            self.prepare(self._stages)
