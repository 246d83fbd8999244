"""The driver's side of a worker process: starts it, hands it jobs, and replaces it when it dies or hangs.

    driver thread --channel--> fresh interpreter (worker_main)
                  <-channel---
                  <---pipe---- its stack, on a crash or on request

Workers share no queue and no lock, so the death of one, at any moment, harms no other.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from headrace.engine import native
from headrace.engine.plan import Chunk, Failure
from headrace.engine.shipment import Parcel, Shipment
from headrace.engine.trace import Timing
from headrace.engine.worker_main import Fatal, Job
from headrace.engine.workers import Limits, Outcome, Unplaceable, describe, pass_on
from headrace.errors import HeadraceError
from headrace.host.process import start_mark
from headrace.transport.channel import Receiver, Sender
from headrace.transport.errors import ChannelError, MessageError
from headrace.units import format_seconds

_ATTEMPTS = 3
_BOOT = """import json, signal, sys
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
settings = json.loads(sys.argv.pop())
sys.path[:], sys.argv[:] = settings["path"], settings["argv"]
from headrace.engine.worker_main import main
main(settings)"""


class WorkerDied(HeadraceError):
    """The failure of an item that ended the process that ran it."""


class ItemTimeout(HeadraceError, TimeoutError):
    """The failure of an item that ran past its stage's `timeout`."""


class Interrupted(Exception):
    """The run is closing."""


class ProcessWorker:
    def __init__(
        self,
        shipment: Shipment,
        *,
        skip: bool,
        threads: int,
        cpus: frozenset[int],
        capacity: int,
        warn: Callable[[str], None],
    ) -> None:
        self.threads, self.cpus, self.resident = threads, cpus, 0
        self._shipment, self._skip, self._capacity, self._warn = shipment, skip, capacity, warn
        self._child: _Child | None = None
        self._interrupted = False

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.process.pid if child else None

    def stack(self) -> str:
        child = self._child
        return child.stack() if child else ""

    def prepare(self, stages: Sequence[int]) -> None:
        for stage in stages:
            deaths = 0
            while not (self._child and stage in self._child.loaded):
                try:
                    self._load(stage)
                except WorkerDied as death:
                    if (deaths := deaths + 1) == _ATTEMPTS:
                        raise Unplaceable(stage, f"its workers cannot start: {death}") from None

    def run(self, stages: range, chunk: Chunk, limits: Limits) -> Outcome:
        timed = any(self._shipment.stages[stage].timeout for stage in stages)
        if not timed and (len(stages) > 1 or len(chunk.keys) > 1):
            try:
                outcome = self._job(stages, Chunk(chunk.keys, chunk.values), limits)  # Failures so far stay here.
            except WorkerDied as death:
                self._warn_of(death, stages)
            else:
                last = outcome.rest[-1][1] if outcome.rest else outcome.chunk
                if self._skip or not last.failures:
                    last.failures += chunk.failures
                return outcome
        # Each item through each stage separately, so that a crash or a timeout falls on one item in one stage.
        whole = Outcome(chunk, scratch=0)
        for stage in stages:
            if whole.chunk.keys:
                self._one_by_one(stage, whole, limits)
        return whole

    def interrupt(self) -> None:
        self._interrupted = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _one_by_one(self, stage: int, whole: Outcome, limits: Limits) -> None:
        keys, values, failures = list[Any](), list[Any](), list[Failure]()
        given, total = whole.chunk, Timing(0, 0.0, 0.0)
        for key, value in zip(given.keys, given.values, strict=True):
            part = self._alone(stage, key, value, limits)
            keys += part.chunk.keys
            values += part.chunk.values
            failures += part.chunk.failures
            _, seconds, cpu, size, _ = part.timings[0] if part.timings else Timing(1, 0.0, 0.0)
            total = Timing(
                total.values + 1, total.seconds + seconds, total.cpu + cpu, total.size + size, max(total.largest, size)
            )
            whole.queued += part.queued
            whole.source_ended |= part.source_ended
            whole.scratch, whole.resident = max(whole.scratch or 0, part.scratch or 0), self.resident
            if (failures and not self._skip) or total.seconds > limits.seconds or total.size > limits.size:
                break
        whole.chunk = Chunk(keys, values, failures)
        whole.timings.append(total)
        pass_on(whole, stage, given, total.values, skip=self._skip)

    def _alone(self, stage: int, key: Any, value: Any, limits: Limits) -> Outcome:
        started, (name, timeout) = time.perf_counter(), self._named(stage)
        error: HeadraceError
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._job(range(stage, stage + 1), Chunk([key], [value]), limits, timeout)
            except ItemTimeout as late:
                error = late
                break
            except WorkerDied as death:
                error = WorkerDied(f"{_ATTEMPTS} workers in turn died on this item. The last {death}")
                if attempt < _ATTEMPTS:
                    self._warn_of(death, range(stage, stage + 1))
        return Outcome(Chunk((), (), [Failure(key, name, error)]), [Timing(1, time.perf_counter() - started, 0.0)])

    def _named(self, stage: int) -> tuple[str, float | None]:
        return self._shipment.stages[stage].name, self._shipment.stages[stage].timeout

    def _warn_of(self, death: WorkerDied, stages: range) -> None:
        names = " or ".join(self._named(stage)[0] for stage in stages)
        cause = str(death).partition("\n")[0]
        self._warn(f"A worker in stage {names} {cause} It was replaced, and its work was tried again.")

    def _load(self, stage: int) -> None:
        parcel = self._shipment.parcel(stage)
        if not self._child:
            try:
                self._child = _Child(skip=self._skip, threads=self.threads, cpus=self.cpus, capacity=self._capacity)
            except (OSError, ChannelError) as error:
                raise Unplaceable(stage, f"its workers cannot start ({describe(error)})") from error
        child = self._child
        self._ask(parcel, range(stage, stage + 1))
        child.loaded.add(stage)
        if difference := self._shipment.difference(stage, child.settings):
            if self._shipment.stages[stage].executor == "auto" and not self._shipment.stages[stage].timeout:
                raise Unplaceable(stage, difference)
            self._warn(f"Stage {self._named(stage)[0]} may give other results in processes: {difference}.")
        if reason := child.sender.fallback_reason or child.receiver.fallback_reason:
            self._warn(f"Worker processes exchange data over a socket, which is slower than shared memory: {reason}")

    def _job(self, stages: range, chunk: Chunk, limits: Limits, timeout: float | None = None) -> Outcome:
        self.prepare(stages)
        return self._ask(Job(stages, chunk, limits), stages, timeout)

    def _ask(self, request: Parcel | Job, stages: range, timeout: float | None = None) -> Outcome:
        child = self._child
        assert child
        blamed, what = stages[0], "input cannot be pickled"
        try:
            if self._interrupted:
                child.kill()
                raise Interrupted
            child.sender.send(request)
            blamed, what = stages[-1], "result cannot be unpickled"
            reply = child.wait_for_reply(timeout)
        except MessageError as error:
            raise Unplaceable(blamed, f"its {what} ({describe(error.__cause__ or error)})") from error
        except (ItemTimeout, EOFError, BrokenPipeError) as error:
            ending = error if isinstance(error, ItemTimeout) else WorkerDied(child.cause_of_death())
            child.kill()
            self.close()
            raise Interrupted() if self._interrupted else ending from None
        if isinstance(reply, Unplaceable):
            raise Unplaceable(stages[reply.stage], reply.why)
        if isinstance(reply, Fatal):
            raise reply.error from reply.cause
        self.resident, child.settings = reply.resident, reply.settings
        return reply


def _interpreter_flags() -> list[str]:
    """Such as -O, which changes what a function does. multiprocessing passes them on in the same way."""
    return list(getattr(subprocess, "_args_from_interpreter_flags", list)())


def _recycling(capacity: int) -> dict[str, str]:
    """Has glibc keep a job's freed arrays for the next, instead of returning them and faulting them in again."""
    return {"MALLOC_MMAP_THRESHOLD_": str(min(capacity, 32 << 20)), "MALLOC_TRIM_THRESHOLD_": str(capacity)}


class _Child:
    """One life of a worker process. Made and closed by one thread, whose end would also end the process."""

    def __init__(self, *, skip: bool, threads: int, cpus: frozenset[int], capacity: int) -> None:
        if os.name != "posix":
            raise OSError("worker processes need Linux or macOS")
        self.loaded: set[int] = set()
        self.settings: dict[str, str] = {}
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            pairs = []
            for _ in range(3):
                near, far = socket.socketpair()
                pairs.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
            (outbound, inbound, self._stacks), descriptors = zip(*pairs, strict=True)
            settings = {
                "path": [entry for entry in sys.path if isinstance(entry, str)],
                "argv": sys.argv[:1],
                "parent": os.getpid(),
                "cpus": sorted(cpus),
                "descriptors": descriptors,
                "capacity": capacity,
                "skip": skip,
            }
            self.sender = ours.enter_context(Sender(outbound, capacity, cloudpickle=True))
            self.receiver = ours.enter_context(Receiver(inbound))
            # In a group of its own, Ctrl-C reaches only the driver, and ending a worker ends what it has started.
            self.process = subprocess.Popen(
                [sys.executable, *_interpreter_flags(), "-P", "-c", _BOOT, json.dumps(settings)],
                env={**_recycling(capacity), **os.environ, **dict.fromkeys(native.VARIABLES, str(threads))},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
            )
            self._ends = ours.pop_all()

    def wait_for_reply(self, timeout: float | None) -> Outcome | Unplaceable | Fatal:
        deadline = time.monotonic() + (timeout or float("inf"))
        while True:
            # A child of the worker may keep the channel open, so the worker's own end is looked for too.
            ended = self._has_ended()
            with contextlib.suppress(TimeoutError):
                reply: Outcome | Unplaceable | Fatal = self.receiver.recv(min(0.5, max(0, deadline - time.monotonic())))
                return reply
            if ended:
                raise EOFError
            if timeout and time.monotonic() >= deadline:
                raise ItemTimeout(f"It ran past the timeout of {format_seconds(timeout)}, here:\n{self.stack()}")

    def stack(self) -> str:
        self._signal(os.kill, signal.SIGUSR1)
        return self._read_stack(0.5)

    def cause_of_death(self) -> str:
        if not self._wait_for_end(2):
            return "closed its channel."
        self.kill()  # Whatever it has left running.
        code = self.process.wait()
        if code >= 0:
            return f"exited with code {code}."
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", which is often the system out of memory" if -code == signal.SIGKILL else ""
        return f"was killed by {name}{hint}.\n{self._read_stack(0)}".rstrip()

    def kill(self) -> None:
        self._signal(os.killpg, signal.SIGKILL)

    def close(self) -> None:
        self._ends.close()
        self._wait_for_end(2)  # Time for its exit handlers, and for its stages to close their files.
        self.kill()  # It, or whatever it has left running.
        self.process.wait()

    def _wait_for_end(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.process.returncode is None and not self._has_ended():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def _has_ended(self) -> bool:
        return start_mark(self.process.pid) is None  # Without reaping it, so that its group's id stays its own.

    def _signal(self, send: Callable[[int, int], None], number: int) -> None:
        if self.process.returncode is None:  # Once it is reaped, its id may be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.process.pid, number)

    def _read_stack(self, patience: float) -> str:
        text, waiting = b"", select.poll()
        with contextlib.suppress(OSError, ValueError):
            waiting.register(self._stacks, select.POLLIN)
            while waiting.poll(50 if text else patience * 1000) and (more := self._stacks.recv(65536)):
                text += more
        return text.decode(errors="replace").partition("\nExtension modules:")[0].strip()
