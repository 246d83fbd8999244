"""The inside of the process that owns a GPU. It sees that device alone, as device 0.

    lanes (a thread each: receive, wait, send) --> queue --> seats (a thread each: compute)

A job that needs the whole device always runs on the first seat, which is the main thread, so its class is built once.
Jobs that share the device need a seat each, and every seat has its own instances and copies.
"""

import contextlib
import os
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from types import FunctionType
from typing import Any, NamedTuple

from headrace.engine.plan import Chunk, Failure, Stage
from headrace.engine.scheduler import ROUNDING
from headrace.engine.state.copies import FunctionTemplate
from headrace.engine.state.snapshot import snapshot_of
from headrace.engine.trace import Timing
from headrace.engine.tuner import gpu_demand
from headrace.engine.workers import cuda
from headrace.engine.workers.base import Outcome
from headrace.engine.workers.local import LocalWorker
from headrace.engine.workers.serialized_stages import Parcel
from headrace.engine.workers.server import DriverConnection, JobRequest, Reply, Server, serve, unreadable, unsendable
from headrace.transport.errors import MessageError
from headrace.transport.pickling import numpy

_BROKEN = 70
_WATCHED = 3  # Results of a stage.


def own_gpu(lanes: Sequence[DriverConnection], stacks: int, *, skip: bool) -> None:
    device = _Device(stacks, skip=skip)
    for lane in lanes:
        threading.Thread(target=device.carry, args=(lane,), daemon=True).start()
    device.sit(0)


class _Request(NamedTuple):
    cpus: frozenset[int]
    body: Parcel | JobRequest
    share: float
    reply: Future[Reply]


class _Device:
    def __init__(self, stacks: int, *, skip: bool) -> None:
        self._stacks, self._skip = stacks, skip
        self._stages: dict[int, Stage] = {}
        self._parcel: Parcel | None = None
        self._templates: dict[int, FunctionTemplate] = {}
        self._queue: deque[_Request] = deque()
        self._changed = threading.Condition()
        self._held, self._seats, self._over = 0.0, 1, False

    def carry(self, link: DriverConnection) -> None:
        with self._fatal(), contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                serve(link, self._submit)
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def sit(self, seat: int) -> None:
        worker = _Synchronised(self._stages, skip=self._skip, copy_of=self._copy_of if seat else None)
        server = _GpuServer(self._stages, worker, skip=self._skip)
        if self._parcel:
            self._parcel.ambient.apply()
        with self._fatal():
            while request := self._take(seat):
                reply = server.answer(request.cpus, request.body)
                if isinstance(request.body, Parcel) and isinstance(reply, Outcome):
                    self._keep_template(request.body.stage)
                request.reply.set_result(reply)
                with self._changed:
                    self._held -= request.share
                    self._changed.notify_all()
                del request, reply

    def _copy_of(self, stage: int) -> Callable[..., Any]:
        function = self._stages[stage].function
        return template.copy() if (template := self._templates.get(stage)) else function

    def _keep_template(self, stage: int) -> None:
        """Pickle a stage that has just been loaded, before any item changes it, for the other seats to copy."""
        function = self._stages[stage].function
        if self._stages[stage].gpus < 1 and (snapshot := snapshot_of(function)).may_change:
            with contextlib.suppress(MessageError):  # It holds something that this process made. Seats share it.
                self._templates[stage] = FunctionTemplate(function, snapshot)

    def _submit(self, cpus: frozenset[int], body: Parcel | JobRequest) -> Reply:
        if isinstance(body, Parcel):
            self._parcel = body._replace(pickled=b"", buffers=())
        if isinstance(body, Parcel) or any(precautions.alone for precautions in body.limits.precautions.values()):
            share = 1.0
        else:
            share = gpu_demand(self._stages[body.stages.start])
        request = _Request(cpus, body, share, Future())
        with self._changed:
            while self._seats < _seats_for(share):
                threading.Thread(target=self.sit, args=(self._seats,), daemon=True).start()
                self._seats += 1
            self._queue.append(request)
            self._changed.notify_all()
        return request.reply.result()

    def _take(self, seat: int) -> _Request | None:
        def fits() -> bool:
            share = self._queue[0].share
            return seat < _seats_for(share) and self._held + share <= 1 + ROUNDING

        with self._changed:
            self._changed.wait_for(lambda: self._over or (self._queue and fits()))
            if self._over:
                return None
            self._held += self._queue[0].share
            self._changed.notify_all()  # The next in line may fit another seat.
            return self._queue.popleft()

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        """End the process and say why. After an error such as an illegal address, every CUDA call would fail."""
        try:
            yield
        except BaseException as error:
            if not self._over:
                os.write(self._stacks, "".join(traceback.format_exception(error)).encode(errors="replace")[-8000:])
                os._exit(_BROKEN)


def _seats_for(share: float) -> int:
    return int(1 / share + ROUNDING)


class _Synchronised(LocalWorker):
    def _settle(self) -> None:
        cuda.synchronise()


class _Reuse:
    """Finds stages that refill one host buffer. Their results are copied, being sent while the next computes.

    The first few are, and their originals are kept, so that only such a stage can give the same memory twice.
    """

    def __init__(self) -> None:
        self._kept: list[Any] = []
        self._seen, self._refills = 0, False

    def guard(self, results: Sequence[cuda.Packed]) -> None:
        if self._seen >= _WATCHED and not self._refills:
            return
        arrays = [array for result in results for array in result.detach()]
        if arrays and not self._refills:
            self._refills = any(numpy().may_share_memory(new, old) for new in arrays[:16] for old in self._kept)
            self._seen += 1
            self._kept = arrays if self._seen < _WATCHED and not self._refills else []


class _GpuServer(Server):
    def __init__(self, stages: dict[int, Stage], worker: LocalWorker, *, skip: bool) -> None:
        super().__init__(stages, worker, skip=skip)
        self._reuse: defaultdict[int, _Reuse] = defaultdict(_Reuse)

    def _run(self, job: JobRequest) -> Outcome:
        """Run a job. All copies to and from the device happen here, within the job's share of it."""
        if job.needs_room:
            cuda.empty_cache(collect=True)
        blamed, explain = job.stages[0], unreadable
        try:
            given = [value.open() if isinstance(value, cuda.Packed) else value for value in job.chunk.values]
            outcome = self._worker.run(job.stages, Chunk(job.chunk.keys, given), job.limits)
            del given
            blamed, explain = job.stages[-1], unsendable
            outcome.chunk.values = [cuda.Packed.of(value, parked=job.parks) for value in outcome.chunk.values]
            if any(not isinstance(self._stages[index].function, FunctionType) for index in job.stages):
                self._reuse[job.stages[-1]].guard(outcome.chunk.values)
        except MessageError as error:
            if not cuda.is_out_of_memory(error):
                raise explain(error) from None
            failure = Failure(job.chunk.keys[0], self._stages[blamed].name, error.__cause__ or error)
            outcome = Outcome(Chunk((), (), [failure]), [Timing(1, 0.0, 0.0)])
        for failure in outcome.chunk.failures:
            traceback.clear_frames(failure.error.__traceback__)  # Their tensors would stay on the device.
        if job.leaves_room:
            cuda.empty_cache()
        return outcome
