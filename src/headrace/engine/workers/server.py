"""Inside a worker process: answers the driver's requests, which load a stage or run a job."""

import contextlib
import functools
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.engine.plan import Chunk, Failure, Stage
from headrace.engine.state.draws import seed_afresh
from headrace.engine.workers.base import Limits, Outcome, Unplaceable, describe
from headrace.engine.workers.local import LocalWorker
from headrace.engine.workers.logs import LogSender
from headrace.engine.workers.offload import Offloader
from headrace.engine.workers.per_value import one_by_one
from headrace.engine.workers.serialized_stages import Parcel
from headrace.errors import HeadraceError
from headrace.system.children import pin
from headrace.system.process import footprint
from headrace.transport.channel import Receiver, Sender
from headrace.transport.errors import MessageError
from headrace.transport.forwarding import Envelope, ForwardingRefused, Visit
from headrace.transport.pickling import decode, encode


class DriverConnection(NamedTuple):
    sender: Sender
    receiver: Receiver
    side: socket.socket  # For the descriptors of forwarded arrays.


class JobRequest(NamedTuple):
    stages: range
    chunk: Chunk
    limits: Limits
    # For the owner of a GPU:
    parks: bool = False  # The next stage is on a GPU too.
    needs_room: bool = False  # Free the device's cache first.
    leaves_room: bool = False  # Free it afterwards.


class Fatal(NamedTuple):
    """An error that ends the run. Pickling drops an exception's cause, so the two travel side by side."""

    error: BaseException
    cause: BaseException | None


Reply = Outcome | Unplaceable | Fatal
Answer = Callable[[frozenset[int], Parcel | JobRequest], Reply]  # Each request comes with the CPUs that it may use.


def serve(link: DriverConnection, answer: Answer) -> None:
    """Answer one request. Its data is let go on return, not while waiting for the next."""
    if visit := _respond(link, answer):
        link.sender.send(visit.leave())


def _respond(link: DriverConnection, answer: Answer) -> Visit | None:
    visit = None
    try:
        request = link.receiver.recv()
        if isinstance(request, Envelope):
            try:
                visit = Visit(request, link.side)
            except OSError as error:
                link.sender.send(ForwardingRefused(str(error)))
                return None
            request = visit.open()
        reply = answer(*request)
    except MessageError as error:
        reply = unreadable(error)
    for stream in (sys.stdout, sys.stderr):  # The worker may be killed before a buffer fills.
        with contextlib.suppress(Exception):
            stream.flush()
    try:
        link.sender.send(visit.wrap(reply) if visit else reply)
    except MessageError as error:
        link.sender.send(unsendable(error))
    return visit


def unreadable(error: MessageError) -> Unplaceable:
    return Unplaceable(0, f"its input cannot be unpickled in a worker ({_reason(error)})")


def unsendable(error: MessageError) -> Unplaceable:
    return Unplaceable(-1, f"its result cannot be pickled ({_reason(error)})")


class Server:
    _cpus: frozenset[int] = frozenset()  # What the process was last kept to. A function may have changed it since.

    def __init__(
        self, stages: dict[int, Stage], worker: LocalWorker, *, skip: bool, offloader: Offloader | None = None
    ) -> None:
        self._stages, self._worker, self._skip, self._offloader = stages, worker, skip, offloader
        self._scratch = 0

    def answer(self, cpus: frozenset[int], request: Parcel | JobRequest) -> Reply:
        if cpus != Server._cpus:
            pin(cpus)
            Server._cpus = cpus
        try:
            return self._load(request) if isinstance(request, Parcel) else self._measured(request)
        except Unplaceable as problem:
            return problem
        except HeadraceError as error:
            return Fatal(portable(error), error.__cause__ and portable(error.__cause__))

    def _load(self, request: Parcel) -> Outcome:
        try:
            stage = request.open()
        except Exception as error:
            raise Unplaceable(0, f"its function cannot be unpickled in a worker ({describe(error)})") from None
        self._stages[request.stage] = stage
        self._worker.forget(request.stage)
        self._worker.prepare([request.stage])
        if LogSender.present:
            LogSender.present.take_over()
        seed_afresh()
        return Outcome(Chunk((), ()), resident=footprint().private)

    def _measured(self, job: JobRequest) -> Outcome:
        before = footprint()
        outcome = self._run(job)
        after = footprint()
        peak = after.private_peak if after.peak > before.peak else after.private
        outcome.resident = max(before.private, after.private - sum(timing.size for timing in outcome.timings[-1:]))
        outcome.scratch = self._scratch = max(self._scratch, peak - outcome.resident)
        if self._offloader:
            self._offloader.learn(job.stages, outcome)
        outcome.built = {}  # They are part of `resident`.
        for chunk in (outcome.chunk, *(rest for _, rest in outcome.rest)):
            chunk.failures = [Failure(each.item, each.stage, portable(each.error)) for each in chunk.failures]
        return outcome

    def _run(self, job: JobRequest) -> Outcome:
        offloader = (
            self._offloader if self._offloader and self._offloader.suits(job.stages, len(job.chunk.keys)) else None
        )

        if offloader or (len(job.stages) > 1 and self._stages[job.stages.start].isolated):
            # What is handed back has then not been begun, and nothing half made leaves the worker.
            offload = functools.partial(offloader.offload, job.stages) if offloader else None
            return one_by_one(self._worker, job.stages, job.chunk, job.limits, skip=self._skip, then=offload)
        return self._worker.run(job.stages, job.chunk, job.limits)


def _reason(error: MessageError) -> str:
    return describe(error.__cause__ or error)


class _Rebuilt:
    """Stands for an error whose constructor need not take its own `args`, and unpickles as that error."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args, vars(self._error))


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(state)
    return error


def portable(error: BaseException) -> Any:
    """Return what to pickle for the error to arrive with the same words, and with its traceback as a note."""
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
