"""Puts what the run's processes and GPUs use on its timeline. It has no thread: it looks when an event comes by.

("cpu", process), ("queued", process)    seconds on a CPU, and waiting for one; the caller's process is number 0
("alive", process)                       seconds for which it was watched
"read", "written"                        bytes
("gpu", index), ("gpu seen", index)      seconds for which a GPU was busy, and for which it was watched
"""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Hashable, Iterable

from headrace.engine.reports.timeline import Timeline
from headrace.system import nvml, usage

MOST_PROCESSES = 64  # With tracks of their own. Any later ones share the next number.
_TRAFFIC = ("read", "written")
_INTERVAL_SECONDS = 0.1
_GPU_INTERVAL_SECONDS = 0.25
_MOST_COST_SHARE = 1 / 1000  # The most that looking takes of the time, however many processes and threads there are.


class UsageSampler:
    """Reads the counters of the processes and GPUs that it follows, each time that `sample` is called."""

    def __init__(self, timeline: Timeline) -> None:
        self.due = _INTERVAL_SECONDS / 2
        self.pids = [os.getpid()]  # By number.
        self._timeline, self._time, self._gpu_time, self._gpu_due = timeline, 0.0, 0.0, 0.0
        self._living = {os.getpid(): 0}
        self.gpus: list[int] = []
        self._gpu_names: set[str] = set()
        self._counts = self._baseline(os.getpid())

    def follow(self, pids: Iterable[int]) -> None:
        for pid in pids:
            if pid not in self._living:
                self._living[pid] = len(self.pids)
                self._counts |= self._baseline(pid)  # It may have served an earlier pass.
                if pid in self._living and len(self.pids) < MOST_PROCESSES:
                    self.pids.append(pid)

    def follow_gpus(self, names: Iterable[str], now: float) -> None:
        for name in names:
            if name not in self._gpu_names:
                self._gpu_names.add(name)
                if (device := nvml.find(name)) and device.index not in self.gpus:
                    self.gpus.append(device.index)
                    self._gpu_time = now

    def sample(self, now: float) -> None:
        started, before, add = time.thread_time(), self._counts, self._timeline.add
        watched = list(reversed(self._living))  # This process last.
        readings = self._read(watched)
        for pid, way in itertools.product(set(watched) - set(self._living), _TRAFFIC):
            # Linux adds a child's bytes to its parent's when it has gone, and most have been counted.
            before[self.pids[0], way] = before.get((self.pids[0], way), 0) + before.get((pid, way), 0)
        for key, (track, value) in readings.items():
            add(track, self._time, now, max(0.0, value - before.get(key, 0)))  # A new thread began at zero.
        for number in set(self._living.values()):
            add(("alive", number), self._time, now, now - self._time)
        self._counts = {key: value for key, (_, value) in readings.items()}
        self._time, self.due = now, now + max(_INTERVAL_SECONDS, (time.thread_time() - started) / _MOST_COST_SHARE)
        if self.gpus and now >= self._gpu_due:
            self._sample_gpus(now)

    def _baseline(self, pid: int) -> dict[Hashable, float]:
        return {key: value for key, (_, value) in self._read([pid]).items()}

    def _read(self, pids: Iterable[int]) -> dict[Hashable, tuple[Hashable, float]]:
        """Return each counter's value, with the track that it feeds."""
        readings: dict[Hashable, tuple[Hashable, float]] = {}
        for pid in pids:
            number = self._living[pid]
            if (cpu := usage.cpu_seconds(pid)) is None:
                del self._living[pid]
                continue
            readings[pid, "cpu"] = ("cpu", number), cpu
            for track, size in zip(_TRAFFIC, usage.bytes_moved(pid) or (), strict=False):
                readings[pid, track] = track, size
            for thread in [pid] if number else [each.native_id for each in threading.enumerate()]:
                if thread and (queued := usage.queued_seconds(pid, thread)) is not None:
                    readings[pid, thread] = ("queued", number), queued
        return readings

    def _sample_gpus(self, now: float) -> None:
        started, since = time.perf_counter(), self._gpu_time
        for index in self.gpus:
            if (share := nvml.busy_share(index)) is not None:
                self._timeline.add(("gpu", index), since, now, share * (now - since))
                self._timeline.add(("gpu seen", index), since, now, now - since)
        self._gpu_time, self._gpu_due = (
            now,
            now + max(_GPU_INTERVAL_SECONDS, (time.perf_counter() - started) / _MOST_COST_SHARE),
        )


def callers_gpus() -> list[str]:
    """Return the GPU that the caller's training step runs on, if it has begun to use one."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    with contextlib.suppress(AttributeError, RuntimeError):
        if cuda and cuda.is_initialized():
            return [f"GPU-{cuda.get_device_properties(cuda.current_device()).uuid}"]
    return []
