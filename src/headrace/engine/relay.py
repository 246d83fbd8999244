"""Presents runs that feed one another, and that outlast a pass, as one run on a new trace for each pass."""

import threading
from collections.abc import Sequence
from typing import Any

from headrace.engine.trace import Began, Consumed, JobEnded, MemorySeen, Noted, Placed, TaskEnded, Trace


class Relay:
    def __init__(self) -> None:
        self.budget: int | None = None  # Of all the runs, where they share one.
        self.trace = Trace()
        self._names: list[str] = []
        self._fed: list[int] = []
        self.lock = threading.RLock()
        self._standing: dict[Any, Any] = {}  # The events that still hold in a later pass.
        self.notes = _Branch(self, 0, ())

    def branch(self, stages: Sequence[str], *, counted: bool, consumed: bool, fed: bool) -> Trace:
        """Return the trace for one run. Only one run's tasks count as progress, and one's results go to the user.

        A run is `fed` where its first stage takes its values from the runs before it.
        """
        self._fed += [len(self._names)] * fed
        muted = (*(() if counted else (TaskEnded,)), *(() if consumed else (Consumed,)))
        branch = _Branch(self, len(self._names), muted)
        for name in stages:
            others = (f"{name} #{number}" for number in range(2, len(self._names) + 3))
            self._names.append(next(each for each in (name, *others) if each not in self._names))
        return branch

    def switch(self, trace: Trace) -> None:
        with self.lock:
            self.trace = trace
            for event in self._standing.values():
                trace.emit(event)

    def pass_on(self, event: Any) -> None:
        with self.lock:
            if isinstance(event, Began):
                if Began in self._standing:
                    return
                event = self._standing[Began] = event._replace(
                    stages=list(self._names), budget=self.budget or event.budget, fed=self._fed
                )
            elif isinstance(event, Placed):
                self._standing[event.stage] = event
            elif isinstance(event, Noted):
                if event in self._standing:
                    return
                self._standing[event] = event
            self.trace.emit(event)


class _Branch(Trace):
    def __init__(self, relay: Relay, first_stage: int, muted: tuple[type, ...]) -> None:
        super().__init__()
        self._relay, self._first_stage, self._muted = relay, first_stage, muted
        self._unchanged = {Consumed, MemorySeen, TaskEnded, *(() if first_stage else (JobEnded,))} - set(muted)

    def is_heard(self, kind: type) -> bool:
        return super().is_heard(kind) or self._relay.trace.is_heard(kind)

    def emit(self, event: Any) -> None:
        if self.listeners:
            super().emit(event)
        if (kind := type(event)) in self._unchanged:  # Each task sends these, and every call counts in cold caches.
            with self._relay.lock:
                for listener in self._relay.trace.listeners[kind]:
                    listener(event)
            return
        if kind in self._muted:
            return
        for name in ("stage", "first_stage") if self._first_stage else ():
            if name in getattr(event, "_fields", ()):
                event = event._replace(**{name: getattr(event, name) + self._first_stage})
        self._relay.pass_on(event)
