"""The inside of a worker process: loads stages and runs jobs until its driver closes the channel."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import traceback
from typing import Any, NamedTuple

from headrace.engine.code import settings_used
from headrace.engine.plan import Chunk, Failure, Stage
from headrace.engine.shipment import Parcel
from headrace.engine.workers import Limits, LocalWorker, Outcome, Unplaceable, describe
from headrace.errors import HeadraceError
from headrace.host.children import end_with_parent, pin
from headrace.host.process import footprint
from headrace.transport.channel import Receiver, Sender
from headrace.transport.errors import MessageError
from headrace.transport.pickling import decode, encode, refer_to_received_classes


class Job(NamedTuple):
    stages: range
    chunk: Chunk
    limits: Limits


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
    refer_to_received_classes()
    server = _Server(skip=settings["skip"])
    with (
        contextlib.suppress(EOFError, BrokenPipeError),
        Receiver(socket.socket(fileno=inbound)) as receiver,
        Sender(socket.socket(fileno=outbound), settings["capacity"], cloudpickle=True) as sender,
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
            reply = self._load(request) if isinstance(request, Parcel) else self._run(request)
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

    def _load(self, request: Parcel) -> Outcome | Unplaceable:
        try:
            stage = self._stages[request.stage] = request.open()
        except Exception as error:
            return Unplaceable(0, f"its function cannot be unpickled in a worker ({describe(error)})")
        settings = settings_used(stage.function)
        self._worker.prepare([request.stage])
        return Outcome(Chunk((), ()), resident=footprint().private, settings=settings)

    def _run(self, job: Job) -> Outcome:
        before = footprint()
        outcome = self._worker.run(job.stages, job.chunk, job.limits)
        after = footprint()
        peak = after.private_peak if after.peak > before.peak else after.private
        outcome.resident = max(before.private, after.private - sum(timing.size for timing in outcome.timings[-1:]))
        outcome.scratch = self._scratch = max(self._scratch, peak - outcome.resident)
        outcome.built = {}  # They are part of `resident`.
        for chunk in (outcome.chunk, *(rest for _, rest in outcome.rest)):
            chunk.failures = [Failure(each.item, each.stage, _portable(each.error)) for each in chunk.failures]
        return outcome


def _reason(error: MessageError) -> str:
    return describe(error.__cause__ or error)


class _Rebuilt:
    """Unpickles as the error, without calling its constructor, which need not take the error's own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args, vars(self._error))


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(state)
    return error


def _portable(error: BaseException) -> Any:
    """What to pickle for the error to arrive with the same words, and with its traceback as a note."""
    words, note = describe(error), "In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    error.add_note(note)
    for form in (error, _Rebuilt(error)):
        with contextlib.suppress(Exception):
            copy = decode(b"".join(encode(form, True)[0]), ())
            if describe(copy) == words and note in copy.__notes__:
                return form
    stand_in = RuntimeError(words)
    stand_in.add_note(note)
    return stand_in
