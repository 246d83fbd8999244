"""Decides, for a run, whether a job's large arrays are forwarded from the worker that made them, or copied."""

import socket
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from headrace.engine.plan import Stage
from headrace.transport.channel import Receiver
from headrace.transport.forwarding import Forwarded, Left

_PATIENCE = 5  # Costly jobs in a row. A GPU's process keeps the first few results of some stages.


class Routes:
    """Knows which workers' arrays each stage may take without a copy. Any thread may call it."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._sources: weakref.WeakSet[Receiver] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.refused = False
        self._stages, self._costly = stages, Counter[int]()

    def add(self, sources: Iterable[Receiver]) -> None:
        """Add the channels from a new worker."""
        with self._lock:
            self._sources.update(sources)

    def forward(self, request: object, stages: range, side: socket.socket) -> Forwarded:
        worthwhile = not self.refused and self._costly[stages.start] < _PATIENCE
        # Whatever runs in this process gets arrays of its own, as it would from any worker.
        travels_on = any(_always_in_a_process(stage) for stage in self._stages[stages.stop : stages.stop + 1])
        return Forwarded(request, self._living() if worthwhile else (), side, may_return=travels_on)

    def learn(self, stages: range, left: Left) -> None:
        """Learn from a job. A stage that writes over its input, or keeps it, is better off with a copy."""
        self._costly[stages.start] = self._costly[stages.start] + 1 if left.costly else 0

    def _living(self) -> Iterator[Receiver]:
        with self._lock:
            sources = list(self._sources)
        yield from sources


def _always_in_a_process(stage: Stage) -> bool:
    return bool(stage.gpus) or stage.executor == "process" or (stage.isolated and stage.executor == "auto")
