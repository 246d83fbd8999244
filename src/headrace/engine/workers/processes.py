"""The driver's side of a worker process: hands it jobs, and replaces it when it dies or hangs."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from headrace.engine.plan import Chunk, Failure
from headrace.engine.trace import Timing
from headrace.engine.workers.base import Interrupted, Limits, Outcome, Recalled, Unplaceable, describe
from headrace.engine.workers.child import Child, ProcessSettings
from headrace.engine.workers.gpu_loans import Borrow, GiveBack, present_loan
from headrace.engine.workers.per_value import item_by_item
from headrace.engine.workers.serialized_stages import Parcel, SerializedStages
from headrace.engine.workers.server import Fatal, JobRequest
from headrace.errors import HeadraceError
from headrace.system import termination
from headrace.transport.errors import ChannelError, MessageError
from headrace.transport.forwarding import Forwarded, ForwardingRefused
from headrace.units import format_seconds

_ATTEMPTS = 3


class WorkerDied(HeadraceError):
    """The failure of an item that ended the process that ran it."""


class ItemTimeout(HeadraceError, TimeoutError):
    """The failure of an item that ran past its stage's `timeout`."""


class ProcessSlot:
    """The place of one worker process, which successive children fill."""

    def __init__(self, terms: ProcessSettings) -> None:
        self.terms = terms
        self.child: Child | None = None
        self.resident = 0
        self.interrupted = False

    def vacate(self) -> None:
        child, self.child = self.child, None
        if child:
            child.close()


class ProcessWorker:
    def __init__(
        self,
        serialized: SerializedStages,
        post: ProcessSlot,
        warn: Callable[[str], None],
        note: Callable[[str], None],
        lane: int = 0,
    ) -> None:
        self._note = note
        self.threads, self.cpus = post.terms.threads, post.terms.cpus
        self.ever_pinned = False
        self._serialized, self._post, self._warn, self._lane, self._skip = serialized, post, warn, lane, post.terms.skip
        self._cores = self._last_cores = frozenset[int]()
        self._recalled = False

    @property
    def pid(self) -> int | None:
        child = self._post.child
        return child.process.pid if child else None

    @property
    def resident(self) -> int:
        return self._post.resident

    def stack(self) -> str:
        child = self._post.child
        return child.stack() if child else ""

    @contextlib.contextmanager
    def kept_to(self, cores: Callable[..., AbstractContextManager[frozenset[int]]]) -> Iterator[None]:
        self.ever_pinned = True
        with cores(self.cpus, self._last_cores) as self._cores:
            try:
                yield
            finally:
                self._last_cores, self._cores = self._cores, frozenset()

    def prepare(self, stages: Sequence[int]) -> None:
        deaths = 0
        while missing := self._missing(stages):
            try:
                self._load(missing[0])
            except WorkerDied as death:
                if (deaths := deaths + 1) == _ATTEMPTS:
                    raise Unplaceable(missing[0], f"its workers cannot start: {death}") from None

    def run(self, stages: range, chunk: Chunk, limits: Limits) -> Outcome:
        if not self._timed(stages) and (len(stages) > 1 or len(chunk.keys) > 1):
            try:
                outcome = self._job(stages, Chunk(chunk.keys, chunk.values), limits)  # Failures so far stay here.
            except WorkerDied as death:
                self._warn_of(death, stages)
            else:
                last = outcome.rest[-1][1] if outcome.rest else outcome.chunk
                if self._skip or not last.failures:
                    last.failures += chunk.failures
                return outcome
        return self._carefully(stages, chunk, limits)

    def interrupt(self) -> None:
        self._post.interrupted = True
        if child := self._post.child:
            child.kill()

    def recall(self) -> None:
        """End the present job, through no fault of its items. Another thread calls this."""
        if child := self._post.child:
            self._recalled = True
            child.kill()

    def close(self) -> None:
        self._post.vacate()

    def _missing(self, stages: Sequence[int]) -> list[int]:
        child, generations = self._post.child, self._serialized.generations
        loaded = child.loaded if child and not child.lost else {}
        return [stage for stage in stages if loaded.get(stage) != generations.get(stage, 0)]

    def _timed(self, stages: range) -> bool:
        return any(self._serialized.stages[stage].timeout for stage in stages)

    def _carefully(self, stages: range, chunk: Chunk, limits: Limits) -> Outcome:
        """Run each item through each stage alone, so that a crash or a timeout falls on one item in one stage."""
        try:
            return self._in_steps([range(stage, stage + 1) for stage in stages], chunk, limits)
        except Unplaceable:
            if len(stages) == 1:
                raise
        return self._in_steps([stages], chunk, limits)  # What passes between the stages cannot leave the worker.

    def _in_steps(self, steps: Sequence[range], chunk: Chunk, limits: Limits) -> Outcome:
        whole = Outcome(chunk, scratch=0)
        for step in steps:
            if whole.chunk.keys:
                item_by_item(whole, step.start, functools.partial(self._alone, step, limits), limits, skip=self._skip)
        return whole

    def _alone(self, stages: range, limits: Limits, one: Chunk) -> Outcome:
        started, timeout = (
            time.perf_counter(),
            self._serialized.stages[stages.start].timeout,
        )  # A timed stage never fuses.
        error: HeadraceError
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._job(stages, one, limits, timeout)
            except ItemTimeout as late:
                error = late
                break
            except WorkerDied as death:
                error = WorkerDied(f"{_ATTEMPTS} workers in turn died on this item. The last {death}")
                if attempt < _ATTEMPTS:
                    self._warn_of(death, stages)
        failure = Failure(one.keys[0], self._names(stages), error)
        return Outcome(Chunk((), (), [failure]), [Timing(1, time.perf_counter() - started, 0.0)])

    def _names(self, stages: range) -> str:
        return " or ".join(self._serialized.stages[stage].name for stage in stages)

    def _warn_of(self, death: WorkerDied, stages: range) -> None:
        cause = str(death).partition("\n")[0]
        self._warn(f"A worker in stage {self._names(stages)} {cause} It was replaced, and its work was tried again.")

    def _load(self, index: int) -> None:
        post, parcel = self._post, self._serialized.parcel(index)
        if not post.child or post.child.lost:
            post.vacate()
            self._recalled = False
            try:
                post.child = Child(post.terms)
            except (OSError, ChannelError) as error:
                raise Unplaceable(index, f"its workers cannot start ({describe(error)})") from error
            self._serialized.routes.add(link.receiver for link in post.child.links)
        child = post.child
        self._ask(parcel, range(index, index + 1))
        child.loaded[index] = parcel.generation
        sender, receiver, _ = child.links[self._lane]
        if reason := sender.fallback_reason or receiver.fallback_reason:
            self._warn(f"Worker processes exchange data over a socket, which is slower than shared memory: {reason}")

    def _job(self, stages: range, chunk: Chunk, limits: Limits, timeout: float | None = None) -> Outcome:
        self.prepare(stages)
        return self._ask(JobRequest(stages, chunk, limits), stages, timeout)

    def _ask(self, request: Parcel | JobRequest, stages: range, timeout: float | None = None) -> Outcome:
        post, child = self._post, self._post.child
        assert child
        blamed, what = stages[0], "input cannot be pickled"
        try:
            if post.interrupted:
                child.kill()
                raise Interrupted
            link, routes = child.links[self._lane], self._serialized.routes
            sent = routes.forward((self._cores or self.cpus, request), stages, link.side)
            link.sender.send(sent.message)
            blamed, what = stages[-1], "result cannot be unpickled"
            reply = self._reply_to(sent, stages, child, timeout)
        except MessageError as error:
            raise Unplaceable(blamed, f"its {what} ({describe(error.__cause__ or error)})") from error
        except (ItemTimeout, EOFError, BrokenPipeError) as error:
            ending = error if isinstance(error, ItemTimeout) else WorkerDied(child.cause_of_death())
            child.kill()
            # A scheduler's signal reaches the workers too, and maybe first. That is no fault of their items.
            if termination.is_shutting_down(
                patience=1 if -(child.process.returncode or 0) in termination.SIGNALS else 0
            ):
                raise Interrupted from None
            if post.interrupted or self._recalled:
                raise Interrupted() if post.interrupted else Recalled() from None
            raise ending from None
        if isinstance(reply, ForwardingRefused):
            routes.refused = True
            self._note(f"Arrays are copied on their way between workers, because {reply.why}.")
            return self._ask(request, stages, timeout)
        if isinstance(reply, Unplaceable):
            raise Unplaceable(stages[reply.stage], reply.why)
        if isinstance(reply, Fatal):
            raise reply.error from reply.cause
        assert isinstance(reply, Outcome)
        post.resident = reply.resident
        return reply

    def _reply_to(self, sent: Forwarded, stages: range, child: Child, timeout: float | None) -> Any:
        if not sent.originals:
            return self._wait_for_reply(child, timeout)
        try:
            reply = self._wait_for_reply(child, timeout)
        except MessageError:
            self._wait_for_reply(child, None)
            raise
        if not isinstance(reply, ForwardingRefused):
            self._serialized.routes.learn(stages, self._wait_for_reply(child, None))
        return sent.open(reply)

    def _wait_for_reply(self, child: Child, timeout: float | None) -> Any:
        """Wait for the reply, and borrow GPUs for the worker. This thread holds them, since it is never killed."""
        deadline, loan, borrowed = time.monotonic() + (timeout or math.inf), present_loan(), False
        try:
            while isinstance(message := child.receive(self._lane, deadline), (Borrow, GiveBack)):
                assert loan
                if borrowed := isinstance(message, Borrow):
                    asked = time.monotonic()
                    child.links[self._lane].sender.send(loan.borrow(message[0]))
                    deadline += time.monotonic() - asked
                else:
                    loan.give_back()
            return message
        except TimeoutError:
            stack = child.stack(doomed=True)
            late = ItemTimeout(f"It ran past the timeout of {format_seconds(timeout or 0)}, here:\n{stack}")
            child.kill()
            child.cause_of_death()  # Waits until it has let go of whatever it held.
            raise late from None
        finally:
            if loan and borrowed:
                loan.give_back()
