"""Turns the running totals of one live process, and of its threads, into what happened since the last look."""

import itertools
import os
import re
from dataclasses import dataclass, field

from headrace.diagnostics.history import Cell, Frame
from headrace.system import procfs
from headrace.system.procfs_waits import Wait, wait_of

_PYTHON = re.compile(r"python|pypy", re.IGNORECASE)


@dataclass
class LiveThread:
    number: int
    pid: int
    tid: int
    ident: int = 0  # Python's name for it.
    wait: Wait | None = None
    _schedule: procfs.Schedule = procfs.Schedule(0, 0, 0)  # noqa: RUF009 (immutable)
    _stat: procfs.Stat | None = None
    _traffic: procfs.Traffic = procfs.Traffic()  # noqa: RUF009
    _affinity: frozenset[int] = frozenset()
    _advance: float = 0.0  # Time in the queue that we have counted and the kernel has not yet.
    _ran: bool = True
    _new: bool = True

    def look(self, cell: Cell, seconds: float, interpreter: range, thorough: bool) -> bool:
        """Adds the last `seconds` to the cell. False if the thread has gone."""
        task = f"{self.pid}/task/{self.tid}"
        before, now = self._schedule, procfs.schedule(task)
        if now is None:
            return False
        if self._new and (stat := procfs.stat(task)):
            self._new, seconds = False, min(seconds, max(procfs.age(stat), now.cpu + now.queued))
        was_ready = self.wait is None
        if now != before or was_ready or not now.turns:
            self._schedule, self._ran = now, True
            self.wait = wait_of(self.pid, self.tid, interpreter)
        cpu, queued = max(now.cpu - before.cpu, 0), max(now.queued - before.queued, 0)
        repaid = min(queued, self._advance)
        queued, self._advance = queued - repaid, self._advance - repaid
        if was_ready and self.wait is None and before.turns and now.turns - before.turns <= 1:
            if (unexplained := seconds - cpu - queued) > 0.25 * seconds:
                queued, self._advance = queued + unexplained, self._advance + unexplained
        cell.alive += seconds
        cell.cpu += cpu
        cell.queued += queued
        cell.turns += max(now.turns - before.turns, 0)
        if thorough and self._ran:
            self._ran = False
            self._look_closer(task, cell)
        cell.affinity = self._affinity
        return True

    def _look_closer(self, task: str, cell: Cell) -> None:
        self._affinity = procfs.affinity(self.tid) or self._affinity
        if stat := procfs.stat(task):
            before = self._stat or stat._replace(system=0, faults=0, major_faults=0)
            cell.system += stat.system - before.system
            cell.faults += stat.faults - before.faults
            cell.major_faults += stat.major_faults - before.major_faults
            self._stat = stat
        if traffic := procfs.traffic(task):
            for name, now, then in zip(traffic._fields, traffic, self._traffic, strict=True):
                setattr(cell, name, getattr(cell, name) + now - then)
            self._traffic = traffic


@dataclass
class LiveProcess:
    number: int
    pid: int
    stat: procfs.Stat
    threads: dict[int, LiveThread] = field(default_factory=dict)
    ended: dict[int, LiveThread] = field(default_factory=dict)  # Lately: their samples may be on the way.
    named: bool = False  # In the middle of an exec, it has no command line.
    probe: int = 0  # The id of the probe's thread.
    heard: float = 0.0  # When the probe last took a sample.
    usual_gap: float = 0.0  # Between its samples.
    frames: dict[bytes, Frame] = field(default_factory=dict)  # By the probe's numbers.
    stacks: dict[bytes, int] = field(default_factory=dict)
    memory: procfs.Memory = procfs.Memory(0, 0)  # noqa: RUF009
    swapped: int = 0
    interpreter: range = range(0)
    mapped: str | None = None
    mounts: dict[str, str] = field(default_factory=dict)
    maps_due: float = 0.0

    @property
    def cpu(self) -> float:
        return self.stat.user + self.stat.system + self.stat.reaped

    def probe_turns(self) -> int:
        """How often the probe has had a CPU. 0 where that is not known."""
        schedule = procfs.schedule(f"{self.pid}/task/{self.probe}")
        return schedule.turns if schedule else 0

    def retire(self, tid: int) -> None:
        self.ended[tid] = self.threads.pop(tid)
        if len(self.ended) > 256:
            del self.ended[next(iter(self.ended))]

    def thread(self, tid: int) -> LiveThread:
        return self.threads.get(tid) or self.ended[tid]


def is_python(pid: int) -> bool:
    try:
        return bool(_PYTHON.match(os.path.basename(os.readlink(f"/proc/{pid}/exe"))))
    except OSError:
        return False


def inline_code(words: list[str]) -> str:
    """What follows Python's own `-c`, which is not that of a shell or of a script."""
    if not re.fullmatch(r"\S+ -c", title(words)):
        return ""
    start = next((index for index, word in enumerate(words) if _PYTHON.match(os.path.basename(word))), 0)
    return next((code for flag, code in itertools.pairwise(words[start:]) if re.fullmatch(r"-\w*c", flag)), "")


def title(words: list[str]) -> str:
    """The program and its script or module. Other arguments may be secrets, or values from the environment."""
    for index, word in enumerate(words):
        if _PYTHON.match(name := os.path.basename(word)) and not re.search(r"[=\s]", word):
            rest = iter(words[index + 1 :])
            for argument in rest:
                if argument in ("-W", "-X"):
                    next(rest, "")
                elif re.fullmatch(r"-\w*[cm]", argument):
                    return f"{name} -m {next(rest, '')}" if argument.endswith("m") else f"{name} -c"
                elif not argument.startswith("-"):
                    return f"{name} {os.path.basename(argument)}"
            return name
    return os.path.basename(words[0].partition(" ")[0]) if words else ""
