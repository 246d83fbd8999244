"""Shares a write among a Dask cluster's workers. Only positions go out, and only counts come back.

each worker:  look --> host ..................................... --> its report
                       serve, serve, serve (a bounded window) ... dismiss
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import pickle
import queue
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headrace.cluster.backlog import Backlog, next_group
from headrace.engine.cluster_protocol import RemoteWrite
from headrace.engine.options import Options
from headrace.engine.trace import Delegated, Trace
from headrace.engine.workers.base import describe
from headrace.errors import HeadraceError, StageError, UsageError
from headrace.system.extras import need
from headrace.units import format_size

_ROLL_SECONDS = 0.5  # Between looks at which workers there are.
_START_SECONDS = 15.0  # For which the first workers wait for all to have looked at the storage.
_LEAVE_SECONDS, _WAIT_SECONDS = 3.0, 10.0
_INPUTS_LOOKED_AT = 8
_LARGE_PARCEL = 1 << 20
_DEATHS = 3
_FAILED = "error", "cancelled"


class DaskCluster:
    """The engine's `Cluster`, from a client, a cluster or a scheduler's address."""

    def __init__(self, given: Any) -> None:
        distributed = need("distributed", "cluster", "cluster=")
        if not isinstance(given, (str, distributed.Client)) and not hasattr(given, "scheduler_address"):
            raise UsageError(f'cluster is {given!r:.80}. Give a Dask client, or an address such as "tcp://head:8786".')
        if not given if isinstance(given, str) else getattr(given, "asynchronous", False):
            raise UsageError(f"cluster is {given!r:.80}. Give a scheduler's address, or a client that is not async.")
        self._given = given

    def run(self, write: RemoteWrite, positions: Sequence[int], options: Options, trace: Trace) -> None:
        with self._client() as client:
            _Coordinator(client, write, positions, options, trace).run()

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        from distributed import Client

        if isinstance(self._given, Client):
            yield self._given
            return
        try:
            client = Client(self._given, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"There is no Dask scheduler at {self._given}: {error}. Check the address.") from error
        with client:
            yield client


@dataclasses.dataclass
class _Worker:
    address: str
    cpus: int
    token: str = ""  # Once it has looked.
    turns: int = 0
    hosting: bool = False
    dismissed: bool = False
    groups: list[range] = dataclasses.field(default_factory=list)
    memory_estimate: int = 0
    rate: float = 0.0
    heard: float = 0.0
    fresh: int = 0  # Positions that have ended since then.


class _Coordinator:
    def __init__(
        self, client: Any, write: RemoteWrite, positions: Sequence[int], options: Options, trace: Trace
    ) -> None:
        from headrace.cluster import remote_tasks, serialization

        self._client, self._remote_tasks, self._trace, self._positions = client, remote_tasks, trace, positions
        self._options = dataclasses.replace(options, part=None, cluster=None, progress=False, whole_process=False)
        self._parcel = serialization.pack(write.on_worker)
        inputs = write.inputs
        some = [inputs[at] for at in range(0, len(inputs), max(1, len(inputs) // _INPUTS_LOOKED_AT))]
        seen = {path.absolute(): glimpse for path in some if (glimpse := remote_tasks.glimpse(path))}
        place = os.getcwd(), list(map(os.path.abspath, sys.path)), not all(path.is_absolute() for path in some)
        self._sight = remote_tasks.DriverView(remote_tasks.versions(), write.marker, write.output, seen, *place)
        self._backlog, self._undone = Backlog(len(positions), in_order=write.in_order), len(positions)
        self._workers: dict[str, _Worker] = {}
        self._asked: dict[str, tuple[Any, _Worker | None, Callable[[Any], None]]] = {}  # By the future's key.
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._deaths: Counter[int] = Counter()
        self._gpus: dict[tuple[str, ...], _Worker] = {}
        self._began, self._rolled, self._started = time.monotonic(), 0.0, False
        self._staffed = self._began  # When a worker was last ready.

    def run(self) -> None:
        try:
            while self._undone or any(worker.hosting for worker in self._workers.values()):
                if time.monotonic() - self._rolled > _ROLL_SECONDS:
                    self._call_the_roll()
                self._hand_out()
                self._hear(_ROLL_SECONDS)
        except BaseException:
            with contextlib.suppress(Exception):
                self._stop_all()
            raise
        finally:
            for future, _, _ in self._asked.values():
                future.release()

    def _call_the_roll(self) -> None:
        """Note which workers have come and gone. Dask would keep a task for one that has gone waiting for ever."""
        with self._reaching():
            if self._client.status in ("closing", "closed"):
                raise ConnectionError("its client is closed")
            present: dict[str, int] = self._client.nthreads()
        self._rolled = time.monotonic()
        for address in self._workers.keys() - present.keys():
            self._lose(self._workers[address])
        for address in present.keys() - self._workers.keys() if self._undone else ():
            worker = self._workers[address] = _Worker(address, self._options.cpus or present[address])
            self._ask(worker, functools.partial(self._looked, worker), self._remote_tasks.look, self._sight)
        if not self._asked and not self._workers and self._undone:
            self._ask(None, lambda _: None, os.getpid)  # A cluster that adapts starts its first worker for any task.
        if not self._undone or any(worker.token for worker in self._workers.values()):
            self._staffed = self._rolled
        elif self._rolled - self._staffed > _WAIT_SECONDS:
            why = "The cluster's workers are busy or paused" if self._workers else "The cluster has no workers"
            self._trace.warn(f"{why}. Waiting for one, as after cluster.scale(...).")

    def _has(self, worker: _Worker) -> bool:
        return self._workers.get(worker.address) is worker

    def _hand_out(self) -> None:
        ready = [worker for worker in self._workers.values() if worker.token and not worker.dismissed]
        if not self._started and len(ready) < len(self._workers) and time.monotonic() - self._began < _START_SECONDS:
            return
        self._started = bool(ready) or self._started
        for worker in ready if not self._undone else ():
            self._dismiss(worker, at_once=False)
        cpus = sum(worker.cpus for worker in ready)
        while self._backlog.left and ready:  # In turn, so that a few long items are spread over all.
            ready = [worker for worker in ready if self._send_group(worker, self._undone * worker.cpus / cpus)]

    def _send_group(self, worker: _Worker, fair: float) -> bool:
        held = sum(map(len, worker.groups))
        size = next_group(
            held=held, cpus=worker.cpus, memory_estimate=worker.memory_estimate, rate=worker.rate, fair=fair
        )
        if not size or not self._has(worker) or not (group := self._backlog.take(worker.token, size)):
            return False
        worker.groups.append(group)
        if not worker.hosting and not self._start_engine(worker):
            return False
        positions, served = self._positions[group.start : group.stop], functools.partial(self._served, worker, group)
        self._ask(worker, served, self._remote_tasks.serve, worker.token, worker.turns, positions, int(fair) - held)
        worker.turns += 1
        return True

    def _start_engine(self, worker: _Worker) -> bool:
        """Start the write on a worker, and return False if it has gone."""
        parcel = self._parcel
        if len(parcel) > _LARGE_PARCEL:  # It holds the user's data, which goes straight to the worker.
            try:
                parcel = self._client.scatter(parcel, workers=[worker.address], direct=True, hash=False)
            except Exception as error:
                self._call_the_roll()
                if not self._has(worker):
                    return False
                raise UsageError(
                    f"The job's {format_size(len(parcel))} cannot be sent straight to the worker at {worker.address}: "
                    f"{describe(error)}. Run the driver where it can reach the workers, or keep that data in a file."
                ) from error
        worker.hosting, worker.heard, hosted = True, time.monotonic(), functools.partial(self._hosted, worker)
        self._ask(worker, hosted, self._remote_tasks.host, worker.token, parcel, self._options, self._sight)
        return True

    def _dismiss(self, worker: _Worker, *, at_once: bool) -> None:
        worker.dismissed = True
        if worker.hosting:
            self._ask(worker, lambda _: None, self._remote_tasks.dismiss, worker.token, at_once)

    def _ask(self, worker: _Worker | None, then: Callable[[Any], None], function: Any, *arguments: Any) -> None:
        key, answers = f"headrace-{function.__name__}-{os.urandom(8).hex()}", self._answers
        # Packed, since Dask looks into every list and tuple among a task's arguments. It keeps futures as they are.
        packed = [each if hasattr(each, "add_done_callback") else _Packed(each) for each in arguments]
        with self._reaching():
            workers = [worker.address] if worker else None
            future = self._client.submit(_call, function, *packed, key=key, workers=workers, priority=1)
        self._asked[key] = future, worker, then
        future.add_done_callback(lambda _: answers.put(key))

    def _hear(self, patience: float) -> None:
        keys = []
        with contextlib.suppress(queue.Empty):
            keys.append(self._answers.get(timeout=patience))
            while True:
                keys.append(self._answers.get_nowait())
        results = self._gather(keys)
        for key in keys:
            if key in self._asked:  # Those of a worker that has been lost are not.
                future, worker, then = self._asked.pop(key)
                try:
                    if key in results:
                        then(results[key])
                    elif worker:
                        self._fail(worker, future)
                finally:
                    future.release()

    def _gather(self, keys: Sequence[str]) -> dict[str, Any]:
        """Fetch results. That of a worker which has just died never comes, so the roll is called meanwhile.

        A request is abandoned, and ends when its futures are released. To cancel it would break all of the client's
        later ones, since Dask joins them.
        """

        async def gather(futures: dict[str, Any]) -> Any:
            return await self._client.gather(futures, errors="skip", asynchronous=True)

        requested: set[str] = set()
        while True:
            futures = {key: self._asked[key][0] for key in keys if key in self._asked}
            if not (futures := {key: future for key, future in futures.items() if future.status == "finished"}):
                return {}
            with self._reaching():
                if futures.keys() != requested:
                    requested = set(futures)
                    request = asyncio.run_coroutine_threadsafe(gather(futures), self._client.loop.asyncio_loop)
                if concurrent.futures.wait([request], _ROLL_SECONDS).done:
                    results = request.result()  # For a future that was cancelled meanwhile, Dask gives None.
                    return {key: results[key] for key, future in futures.items() if future.status not in _FAILED}
            self._call_the_roll()

    def _looked(self, worker: _Worker, answer: str | HeadraceError) -> None:
        if isinstance(answer, HeadraceError):
            raise answer
        worker.token = answer

    def _served(self, worker: _Worker, group: range, served: Any) -> None:
        if served is None:
            worker.dismissed = True  # Its host is about to say why.
            return
        worker.groups.remove(group)
        self._undone -= len(group)
        worker.memory_estimate, worker.fresh = served.memory_estimate, worker.fresh + len(group)
        if (seconds := time.monotonic() - worker.heard) > 0.1:
            worker.rate, worker.heard, worker.fresh = worker.fresh / seconds, worker.heard + seconds, 0
        for event in (*pickle.loads(served.failures), *served.ended):
            self._trace.emit(event)
        self._tell(served.notes)
        for gpu in served.gpus:
            other, self._gpus[gpu] = self._gpus.get(gpu, worker), worker
            if other is not worker and self._has(other):
                self._trace.warn(
                    f"Several workers on {gpu[0]} use the same GPUs, each as if it were alone. Start one worker for "
                    "each machine, or give each its own CUDA_VISIBLE_DEVICES."
                )

    def _hosted(self, worker: _Worker, hosted: Any) -> None:
        worker.hosting = False
        self._tell(hosted.notes)
        if hosted.error:
            error, *cause = pickle.loads(hosted.error)
            error.add_note(f"On the worker at {worker.address}.")
            raise error from next(iter(cause), None)
        if hosted.report:
            self._trace.emit(Delegated(worker.address, hosted.report))
        else:
            self._lose(worker)

    def _tell(self, notes: Sequence[tuple[str, bool]]) -> None:
        for text, warns in notes:
            (self._trace.warn if warns else self._trace.note)(text)

    def _fail(self, worker: _Worker, future: Any) -> None:
        from distributed import KilledWorker

        with self._reaching():
            error = future.exception() if future.status == "error" else None
        if error is None or isinstance(error, KilledWorker):
            self._call_the_roll()  # Every future is also cancelled when the client closes or loses its scheduler.
            if self._has(worker):
                self._lose(worker)
            return
        way_out = "Install Headrace there, with the driver's Python." if not worker.token else "Run the job again."
        raise UsageError(f"The worker at {worker.address} failed: {describe(error)}. {way_out}") from error

    def _lose(self, worker: _Worker) -> None:
        del self._workers[worker.address]
        for key in [key for key, (_, asked, _) in self._asked.items() if asked is worker]:
            self._asked.pop(key)[0].release()
        self._backlog.give_back(worker.token, worker.groups)
        if not worker.groups:
            return
        self._trace.warn(f"The worker at {worker.address} has gone. Others do its tasks, and its report is lost.")
        self._deaths.update(number for group in worker.groups for number in group)
        if self._deaths.most_common(1)[0][1] >= _DEATHS:
            raise StageError(
                f"{_DEATHS} workers ended while they held the same task. Look in their logs. If they ran out of "
                'memory, pass a lower memory=. If a stage crashes, give it executor="process", which names the item. '
                "If their time was up, run the job again: it does only what is left."
            )

    def _stop_all(self) -> None:
        """Give the workers a moment to journal what they have done, and to stop writing."""
        hosts = {key for key in self._asked if key.startswith("headrace-host-")}
        for worker in self._workers.values():
            self._dismiss(worker, at_once=True)
        deadline = time.monotonic() + _LEAVE_SECONDS
        while hosts := {key for key in hosts if not self._asked[key][0].done()}:
            self._answers.get(timeout=max(0, deadline - time.monotonic()))

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"The Dask scheduler cannot be reached: {describe(error)}. What the workers had done is kept, so run "
                "the job again on a cluster that is up."
            ) from error


class _Packed:
    def __init__(self, value: Any) -> None:
        self.value = value


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*(each.value if isinstance(each, _Packed) else each for each in arguments))
