"""Follows a tree of processes from outside, and files what it and the probes see in a History."""

import contextlib
import functools
import itertools
import re
import time
from collections import deque
from pathlib import Path

from headrace.diagnostics.history import Cell, Frame, History, MountPoint, Process, Thread, TimeSlice
from headrace.diagnostics.injected.probe import DUMP_SIGNAL
from headrace.diagnostics.probe_pipe import Inbox, parse_frame, parse_name
from headrace.diagnostics.process_deltas import LiveProcess, LiveThread, is_python, title
from headrace.system import cgroups, procfs

_BUDGET = 0.008  # Of the command's CPUs, for looking.
_WAKINGS = 20  # Of a probe that is still without the GIL. One turn among running threads takes fewer.
_PATIENCE = 3.0  # Seconds in which to see them.


class Observer:
    def __init__(self, history: History, inbox: Inbox, root: int, began: float, strangers: set[int]) -> None:
        """`strangers` are the processes that were there before the command."""
        self.history, self._inbox, self._began = history, inbox, began
        self.live: dict[int, LiveProcess] = {}
        self._gone: deque[LiveProcess] = deque(maxlen=256)  # Their last lines may still be on the way.
        self._strays: dict[int, dict[bytes, Frame]] = {}  # The places of some that ended before they were found.
        self._known = strangers | {root}
        self._numbers = itertools.count(1)
        self._newest = b""
        self._looked = self._thorough = self._tidied = self._grouped = self._cost = 0.0
        self._cpu = self._orphaned_cpu = 0.0
        self._quotas: dict[Path, tuple[float, int, int]] = {}  # In CPUs, with its periods and those throttled.
        self._parse_frame = functools.lru_cache(20_000)(parse_frame)
        if stat := procfs.stat(str(root)):
            self._adopt(root, stat)

    @property
    def pause(self) -> float:
        """Until the next look. A short run needs many, and a wide one makes each dear."""
        affordable = self._cost / (_BUDGET * min(self.history.cpus, 4))
        return min(max(min(0.025 + 0.015 * self._looked, 0.1), affordable), 2.0)

    def look(self, last: bool = False) -> None:
        spent, now = time.thread_time(), time.monotonic() - self._began
        seconds = now - self._looked
        piece = self.history.at(now - seconds / 2)
        piece.seconds += seconds
        thorough = last or now - self._thorough >= (0.08 if now < 5 else 0.19)
        newest = procfs.newest_id()
        if news := newest != self._newest or not newest:
            self._newest = newest
            piece.births += self.find_newcomers()
        for process in list(self.live.values()):
            self._look_at(process, piece, now, seconds, thorough, news)
        if thorough:
            total = self._orphaned_cpu + sum(process.cpu for process in self.live.values())
            piece.cpu += max(total - self._cpu, 0)
            self._cpu = max(total, self._cpu)
            piece.memory = max(piece.memory, sum(process.memory.private for process in self.live.values()))
            piece.swapped = max(piece.swapped, sum(process.swapped for process in self.live.values()))
            self._look_at_quotas(piece, now, now - self._thorough)
            self._thorough = now
        self._looked = now
        self._read_inbox()
        if now - self._tidied > 2:
            self._tidied = now
            if self.history.tidy({thread.number for p in self.live.values() for thread in p.threads.values()}):
                for process in (*self.live.values(), *self._gone):
                    process.stacks.clear()
        self._cost += 0.2 * (min(time.thread_time() - spent, 3 * self._cost + 1e-3) - self._cost)

    def ask_the_silent(self) -> None:
        """Gets the stacks of processes whose probe cannot get the GIL, because a native call holds it.

        faulthandler can crash a process whose Python code is running. So one whose probe is always slow to get its
        turn, among many busy threads, is left alone. So is one that was only stopped, or starved of a CPU: a probe that
        waits for the GIL wakes again and again, and says nothing.
        """
        now = time.monotonic() - self._began
        silent = [p for p in self.live.values() if p.probe and now - p.heard > max(1, 10 * p.usual_gap)]
        suspects = [(process, process.heard, process.probe_turns()) for process in silent[:16]]
        while suspects and time.monotonic() - self._began < now + _PATIENCE:
            time.sleep(0.03)
            turns = {process.pid: process.probe_turns() for process, _, _ in suspects}
            self.look()
            for suspect in list(suspects):
                process, heard, before = suspect
                # While an interpreter shuts down, the handler may be gone at any moment.
                gone = process.pid not in self.live or self._is_ending(process)
                if process.heard != heard or gone or procfs.is_stopped(process.pid):
                    suspects.remove(suspect)
                elif not before or turns[process.pid] >= before + _WAKINGS:  # Some kernels do not count them.
                    suspects.remove(suspect)
                    self._ask(process)

    def _is_ending(self, process: LiveProcess) -> bool:
        return bool(self.history.processes[process.number].exiting)

    def _ask(self, process: LiveProcess) -> None:
        if procfs.signal_thread(process.pid, process.probe, DUMP_SIGNAL):
            stacks = dict(self._inbox.take_dump())
            for thread in process.threads.values():
                if stack := stacks.get(thread.ident):
                    self._file_stack(thread, self.history.index_of(stack), self._looked, self._looked - process.heard)

    def find_newcomers(self) -> int:
        ids = procfs.process_ids()
        fresh = {pid: stat for pid in ids - self._known if (stat := procfs.stat(str(pid)))}
        self._known, before = ids, len(self.live)
        for pid, stat in sorted(fresh.items(), key=lambda item: (item[1].started, item[0])):
            # One whose parent has already ended is known by its environment.
            if stat.parent in self.live or procfs.inherited(pid, str(self._inbox.folder)):
                self._adopt(pid, stat)
        return len(self.live) - before

    def _adopt(self, pid: int, stat: procfs.Stat) -> None:
        parent = self.live.get(stat.parent)
        process = self.live[pid] = LiveProcess(next(self._numbers), pid, stat)
        self.history.processes[process.number] = Process(pid, parent.number if parent else None, stat.name)
        self._name(process)
        self._add_thread(process, pid)

    def _name(self, process: LiveProcess) -> None:
        words = procfs.command_line(process.pid)
        process.named = bool(words)
        if words:
            record = self.history.processes[process.number]
            record.python = is_python(process.pid)
            record.name = title(words) if record.python else process.stat.name

    def _add_thread(self, process: LiveProcess, tid: int) -> LiveThread:
        thread = process.threads[tid] = LiveThread(next(self._numbers), process.pid, tid)
        first = tid == process.pid
        name = "main" if first else "native thread"
        self.history.threads[thread.number] = Thread(process.number, tid, name, first, self._looked)
        return thread

    def _look_at(
        self, process: LiveProcess, piece: TimeSlice, now: float, seconds: float, thorough: bool, news: bool
    ) -> None:
        young = len(process.threads) == 1 and not process.probe
        if news or thorough:
            for tid in procfs.thread_ids(process.pid):
                if tid != process.probe and tid not in process.threads:
                    self._add_thread(process, tid)
        if thorough or young or process.pid not in process.threads:
            before, stat = process.stat, procfs.stat(str(process.pid))
            if stat is None or stat.started != before.started:
                return self._bury(process, now)
            process.stat = stat
            if stat.name != before.name or not process.named:
                self._name(process)
            if thorough and process.pid in process.threads:
                self._look_at_memory(process, piece.cells[process.threads[process.pid].number], before, now)
        for thread in list(process.threads.values()):
            cell = piece.cells[thread.number]
            alive = thread.look(cell, seconds, process.interpreter, thorough)
            if not alive or (thread.wait and thread.wait.kind == "exit"):
                if not alive or thread.tid != process.pid:
                    process.retire(thread.tid)
                self.history.threads[thread.number].ended = self.history.threads[thread.number].ended or now
                cell.alive -= seconds if alive else 0
            elif thread.wait:
                key = thread.wait.kind, self._place(process, thread.wait.path)
                cell.waits[key] = cell.waits.get(key, 0) + 1
            cell.mapped = process.mapped or cell.mapped

    def _look_at_memory(self, process: LiveProcess, cell: Cell, before: procfs.Stat, now: float) -> None:
        if memory := procfs.memory(process.pid):
            cell.private_change += abs(memory.private - process.memory.private)
            cell.shared_change += abs(memory.shared - process.memory.shared)
            process.memory = memory
        major = process.stat.major_faults - before.major_faults
        if major:
            process.swapped = procfs.swapped(process.pid)
        faulting = major or process.stat.faults - before.faults > 20
        if now >= process.maps_due and (faulting or (process.probe and not process.interpreter)):
            spent = time.thread_time()
            process.interpreter, file = procfs.mappings(process.pid)
            process.mapped = self._place(process, file) or None
            process.maps_due = now + min((time.thread_time() - spent) * 200 * len(self.live) ** 0.5, 5)

    def _place(self, process: LiveProcess, path: str) -> str:
        if not path.startswith("/"):
            return ""
        process.mounts = process.mounts or procfs.mounts(process.pid)
        if mount := procfs.mount_of(path, process.mounts):
            self.history.places[mount] = MountPoint(mount, process.mounts[mount], path)
        return mount

    def _bury(self, process: LiveProcess, now: float) -> None:
        del self.live[process.pid]
        self._gone.append(process)
        self._known.discard(process.pid)
        parent = process.stat.parent
        if parent not in self.live and all(other.pid != parent for other in self._gone):  # Or it has passed upwards.
            self._orphaned_cpu += process.cpu
        for thread in process.threads.values():
            if record := self.history.threads.get(thread.number):
                record.ended = record.ended or now

    def _look_at_quotas(self, piece: TimeSlice, now: float, seconds: float) -> None:
        if now >= self._grouped:  # A process may move to another group.
            self._grouped = now + min(max(now, 0.3), 30)
            groups = {procfs.read(str(pid), "cgroup"): pid for pid in self.live}
            found = {
                file.with_name("cpu.stat"): quota
                for pid in groups.values()
                for quota, file in cgroups.cpu_quotas(Path("/"), str(pid))
            }
            self._quotas = {file: (quota, *self._quotas.get(file, (0, -1, -1))[1:]) for file, quota in found.items()}
        worst = 0.0
        for file, (quota, periods, throttled) in self._quotas.items():
            with contextlib.suppress(OSError, KeyError):
                counts = {name: int(value) for name, value in re.findall(r"nr_(\w+) (\d+)", file.read_text())}
                self._quotas[file] = quota, counts["periods"], counts["throttled"]
                if periods >= 0 and counts["throttled"] > throttled:
                    worst = max(worst, (counts["throttled"] - throttled) / max(counts["periods"] - periods, 1))
                    piece.quota = min(quota, piece.quota or quota)
        piece.throttled += worst * seconds

    def _read_inbox(self) -> None:
        for line in self._inbox.lines():
            with contextlib.suppress(ValueError, KeyError, SyntaxError, TypeError):  # Its definitions were lost.
                kind, pid, rest = line.split(b" ", 2)
                process = self.live.get(int(pid)) or next((p for p in self._gone if p.pid == int(pid)), None)
                if process is None and kind == b"H":  # It began since we last listed processes.
                    self.history.at(self._looked).births += self.find_newcomers() or 1
                    process = self.live.get(int(pid))
                if process:
                    self._hear(process, kind, rest)
                else:
                    self._hear_stray(int(pid), kind, rest)

    def _hear_stray(self, pid: int, kind: bytes, rest: bytes) -> None:
        if kind == b"H":
            self._strays[pid] = {}
            if len(self._strays) > 256:
                del self._strays[next(iter(self._strays))]
        elif kind == b"F":
            number, text = rest.split(b" ", 1)
            self._strays[pid][number] = self._parse_frame(text)
        elif kind == b"S":
            _, stamp, seconds, numbers = rest.split(b" ", 3)
            index = self._index_of(numbers, self._strays[pid])
            self.history.at(float(stamp) - self._began).strays.add_stack(index, float(seconds))

    def _index_of(self, numbers: bytes, places: dict[bytes, Frame]) -> int:
        frames = (places[number] for number in numbers.split())
        return self.history.index_of(tuple(f for f in frames if not f.file.startswith(str(self._inbox.folder))))

    def _hear(self, process: LiveProcess, kind: bytes, rest: bytes) -> None:
        history = self.history
        if kind == b"S":
            tid, stamp, seconds, numbers = rest.split(b" ", 3)
            if (index := process.stacks.get(numbers)) is None:
                if len(process.stacks) > 2000:
                    process.stacks.clear()
                index = process.stacks[numbers] = self._index_of(numbers, process.frames)
            if (heard := float(stamp) - self._began) != process.heard:
                process.usual_gap += 0.2 * (float(seconds) - process.usual_gap)
            process.heard = heard
            self._file_stack(process.thread(int(tid)), index, process.heard, float(seconds))
        elif kind == b"F":
            number, text = rest.split(b" ", 1)
            if number in process.frames:  # The probe has started its numbering again.
                process.stacks.clear()
            process.frames[number] = self._parse_frame(text)
        elif kind == b"G":
            stamp, seconds = rest.split()
            for piece, share in history.spread(float(stamp) - self._began, float(seconds)):
                piece.cells[self._first_of(process)].collecting += share * float(seconds)
        elif kind == b"T":
            tid, ident, name = rest.split(b" ", 2)
            if int(tid) not in process.threads and procfs.stat(f"{process.pid}/task/{int(tid)}"):
                self._add_thread(process, int(tid))
            thread = process.thread(int(tid))
            thread.ident, history.threads[thread.number].name = int(ident), parse_name(name)
        elif kind == b"H":
            self._greet(process, int(rest))
        elif kind == b"X":
            history.processes[process.number].exiting = float(rest) - self._began

    def _first_of(self, process: LiveProcess) -> int:
        number = process.thread(process.pid).number
        return number if number in self.history.threads else 0

    def _greet(self, process: LiveProcess, probe: int) -> None:
        process.probe, process.heard, process.maps_due = probe, self._looked, 0.0
        if mistaken := process.threads.pop(probe, None) or process.ended.pop(probe, None):
            self.history.threads.pop(mistaken.number, None)
            for piece in self.history.slices:
                piece.cells.pop(mistaken.number, None)
        self._name(process)
        record = self.history.processes[process.number]
        record.python = record.probed = True
        record.exiting = None

    def _file_stack(self, thread: LiveThread, index: int, stop: float, seconds: float) -> None:
        self.history.threads[thread.number].stack = index
        for piece, share in self.history.spread(stop, seconds):
            piece.cells[thread.number].add_stack(index, share * seconds)
