"""The job's side of `with hr.gpu()`. Every job has a loan, which is taken up only if its function asks."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Borrow(NamedTuple):
    """A worker process sends this to ask for a device, and then waits for its index."""

    stage: str


class GiveBack(NamedTuple):
    """A worker process sends this to return its device. There is no answer."""


class Loan:
    """A job's right to borrow a device. Nested blocks share one slot, and so do the threads of one job."""

    def __init__(self, borrow: Callable[[str | None], int], give_back: Callable[[], None]) -> None:
        self.borrow, self.give_back = borrow, give_back
        self.over = False  # Its job has ended. A suspended generator may leave its block later than that.
        self.used = False
        self._lock = threading.Lock()
        self._blocks = self._index = 0

    @contextlib.contextmanager
    def block(self) -> Iterator[int]:
        from headrace.engine.workers import cuda

        with self._lock:
            if outermost := not self._blocks:
                self._index, self.used = self.borrow(None), True
            self._blocks += 1
        try:
            with cuda.using(self._index) if outermost else contextlib.nullcontext():
                yield self._index
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks and not self.over:
                    self.give_back()


class _Present:
    """The current loan. A worker process runs one job at a time, so there even a new thread finds it."""

    of_thread: contextvars.ContextVar[Loan | None] = contextvars.ContextVar("headrace-loan", default=None)
    of_process: Loan | None = None


def present_loan() -> Loan | None:
    loan = _Present.of_thread.get() or _Present.of_process
    return loan if loan and not loan.over else None


@contextlib.contextmanager
def offering(loan: Loan, *, to_all_threads: bool = False) -> Iterator[None]:
    token = _Present.of_thread.set(loan)
    if to_all_threads:
        _Present.of_process = loan
    try:
        yield
    finally:
        loan.over = True
        _Present.of_thread.reset(token)
