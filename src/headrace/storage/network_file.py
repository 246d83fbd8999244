"""Large writes to a network file system, by whichever way proves faster there. The bytes are the same either way."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.storage.local import DirectFile, bytes_of

TRIAL_BYTES = 32 << 20
_MARGIN = 1.15  # Direct writes take less CPU and leave no cache behind, so the other way must be clearly faster.


@dataclass
class Way:
    begun: int = 0  # In bytes.
    written: int = 0
    seconds: float = 0.0

    @property
    def rate(self) -> float | None:
        """The bytes written in a second, or None until its trial has ended."""
        return self.written / self.seconds if self.written >= TRIAL_BYTES and self.seconds else None


class Ways:
    """A choice among ways of writing, by a trial on the job's own writes. It goes on timing the faster one."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.direct, self.cached = Way(), Way()
        self._clock, self._lock = clock, threading.Lock()
        # Writes that overlap share the time. `_share` is what one that was in flight all along would have been given.
        self._in_flight, self._share, self._time = 0, 0.0, 0.0

    @property
    def best(self) -> Way:
        direct, cached = self.direct.rate, self.cached.rate
        return self.cached if direct and cached and cached > _MARGIN * direct else self.direct

    @contextlib.contextmanager
    def timing(self, size: int, *, may_be_direct: bool) -> Iterator[Way]:
        with self._lock:
            untried = (way for way in (self.direct, self.cached) if way.begun < TRIAL_BYTES)
            way = next(untried, self.best) if may_be_direct else self.cached
            way.begun += size
            began = self._advance(1)
        try:
            yield way
        finally:
            with self._lock:
                way.seconds += self._advance(-1) - began
                way.written += size

    def _advance(self, joining: int) -> float:
        now = self._clock()
        self._share += (now - self._time) / self._in_flight if self._in_flight else 0
        self._in_flight, self._time = self._in_flight + joining, now
        return self._share


class NetworkFile(DirectFile):
    """A file on a server. Direct writes won on GlusterFS, but some servers commit each, and some clients refuse."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, bypass=True)
        self.ways = Ways()

    def write_at(self, buffer: Any, offset: int) -> None:
        view = bytes_of(buffer)
        with self.ways.timing(len(view), may_be_direct=self._can_bypass(view, offset)) as way:
            self._write_all(view, offset, self._write_some if way is self.ways.direct else self._write_cached)
