"""The inside of a worker process: loads stages and runs jobs until its driver closes the channel."""

import contextlib
import dataclasses
import faulthandler
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any, NamedTuple

import cloudpickle

from headrace.engine.plan import Chunk, Stage
from headrace.engine.workers import LocalWorker, Outcome, Unplaceable, describe
from headrace.errors import HeadraceError
from headrace.host.children import end_with_parent, pin
from headrace.host.process import footprint
from headrace.transport.channel import Receiver, Sender
from headrace.transport.errors import MessageError


class Load(NamedTuple):
    stage: int
    pickled: bytes


class Job(NamedTuple):
    stages: range
    chunk: Chunk


class Fatal(NamedTuple):
    """Pickling drops an exception's cause, so the two travel side by side."""

    error: BaseException
    cause: BaseException | None


def main(settings: dict[str, Any]) -> None:
    end_with_parent(settings["parent"])
    pin(frozenset(settings["cpus"]))
    inbound, outbound, stacks = settings["descriptors"]
    for descriptor in (inbound, outbound, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=True)
    server = _Server(skip=settings["skip"])
    with (
        Receiver(socket.socket(fileno=inbound)) as receiver,
        Sender(socket.socket(fileno=outbound), settings["capacity"], cloudpickle=True) as sender,
        contextlib.suppress(EOFError, BrokenPipeError),
    ):
        while True:
            server.serve(receiver, sender)


class _Server:
    def __init__(self, *, skip: bool) -> None:
        self._stages: dict[int, Stage] = {}
        self._worker = LocalWorker(self._stages, skip=skip, cap_threads=False)  # The environment caps them here.
        self._scratch = 0

    def serve(self, receiver: Receiver, sender: Sender) -> None:
        """One request. Its data is let go on return, not while waiting for the next."""
        reply: Outcome | Unplaceable | Fatal
        try:
            request = receiver.recv()
            reply = self._load(request) if isinstance(request, Load) else self._run(request)
        except MessageError as error:
            reply = Unplaceable(0, f"its input cannot be unpickled in a worker ({_reason(error)})")
        except HeadraceError as error:
            reply = Fatal(_portable(error), error.__cause__ and _portable(error.__cause__))
        for stream in (sys.stdout, sys.stderr):  # The worker may be killed before a buffer fills.
            with contextlib.suppress(Exception):
                stream.flush()
        try:
            sender.send(reply)
        except MessageError as error:
            sender.send(Unplaceable(-1, f"its result cannot be pickled ({_reason(error)})"))

    def _load(self, request: Load) -> Outcome | Unplaceable:
        try:
            self._stages[request.stage] = pickle.loads(request.pickled)
        except Exception as error:
            return Unplaceable(0, f"its function cannot be unpickled in a worker ({describe(error)})")
        self._worker.prepare([request.stage])
        return Outcome(Chunk((), ()), resident=footprint().private)

    def _run(self, job: Job) -> Outcome:
        before = footprint()
        outcome = self._worker.run(job.stages, job.chunk)
        after = footprint()
        peak = after.private_peak if after.peak > before.peak else after.private
        outcome.resident = max(before.private, after.private - outcome.timings[-1].size)
        outcome.scratch = self._scratch = max(self._scratch, peak - outcome.resident)
        outcome.built = {}  # They are part of `resident`.
        failures = outcome.chunk.failures
        failures[:] = [dataclasses.replace(failure, error=_portable(failure.error)) for failure in failures]
        return outcome


def _reason(error: MessageError) -> str:
    return describe(error.__cause__ or error)


def _portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note, in a form that is sure to survive pickling."""
    note = "In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # Typically a constructor that does not take the error's own `args`.
        copy = RuntimeError(describe(error))
    copy.add_note(note)
    return copy
