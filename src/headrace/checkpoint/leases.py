"""Keeps two runs off the same part of an output, with plain files: no `flock`, and no atomic append.

A run writes its lease and then reads the others', so of two rivals at least one sees the other.
"""

import contextlib
import os
import random
import socket
import stat
import threading
import time
from pathlib import Path
from typing import NamedTuple

from headrace.engine.parts import WHOLE, Part, overlap
from headrace.engine.trace import Trace
from headrace.errors import OutputError
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, Format, Rule, whole
from headrace.storage.local import replace_file
from headrace.storage.urls import is_object
from headrace.system.batch_schedulers import INDICES
from headrace.system.process import pid_space, start_mark
from headrace.units import format_seconds

LEASE = 90.0  # Seconds. Network file systems may show a file's time a minute late.
_TRIES = 5
_PART = Rule("a part", lambda it: isinstance(it, list) and len(it) == 2 and all(map(COUNT.holds, it)) and it[0] < it[1])
CLAIM = Format(
    "headrace-claim",
    1,
    {"host": str, "space": str, "pid": whole(1, 2**31 - 1), "start": (str, None), "part": _PART, "brief": bool},
)
_given_up: set[str] = set()  # This process's leases that storage would not let it remove. They keep nobody here out.


class Owner(NamedTuple):
    """A run that holds a lease on an output, or on a part of it."""

    host: str
    space: str
    pid: int
    start: str | None
    part: Part
    brief: bool = False  # It is beginning or finishing the output for all its parts, so a rival waits for it.

    @property
    def is_local(self) -> bool:
        return self.space == pid_space()

    def __str__(self) -> str:
        part = f" (part {self.part[0]}/{self.part[1]})" if self.part != WHOLE else ""
        return f"process {self.pid} on {self.host}{part}"


class Busy(OutputError):
    """The error for an output on which another run holds a lease."""

    rival: Owner


def living_owners(folder: Path, now: float) -> dict[Path, Owner]:
    """Return the runs that hold leases. `now` is by the file system's clock, which stamps them."""
    return {path: owner for path, owner in _leases(folder, now).items() if owner}


def _leases(folder: Path, now: float) -> dict[Path, Owner | None]:
    """Return the owner of each lease in a folder, or None for one that is dead or damaged."""
    leases: dict[Path, Owner | None] = {}
    for path in [path for path in revalidation.inside(folder) if path.name.startswith("owner-")]:
        if not (found := _read_lease(path)):
            continue
        age, fields = now - found[0], CLAIM.recall(path, found[1])
        owner = Owner._make(map(fields.get, Owner._fields))._replace(part=tuple(fields["part"])) if fields else None
        lives = owner and (start_mark(owner.pid) == owner.start if owner.is_local else age < LEASE)
        leases[path] = owner if owner and lives and path.name not in _given_up else None
    return leases


def _read_lease(path: Path) -> tuple[float, bytes] | None:
    """Return a lease's time and content. On a network, one that is being narrowed fails as if it were released."""
    for _ in range(_TRIES):
        try:
            status = path.stat()
            return status.st_mtime, path.read_bytes() if stat.S_ISREG(status.st_mode) else b""
        except OSError as error:
            if not revalidation.is_gone(error):
                raise
        if path.name not in revalidation.names(path.parent):
            break
    return None


class Lease:
    """A hold on an output or on a part of it. It makes its folder, and a thread renews it until `release`."""

    def __init__(self, folder: Path, attempt: str, part: Part, output: object, *, brief: bool = False) -> None:
        self.path, self._output = folder / f"owner-{attempt}.json", output
        self.owner = Owner(socket.gethostname(), pid_space(), os.getpid(), start_mark(os.getpid()), part, brief)
        self._released, self._lost = threading.Event(), False
        self._writing = threading.Lock()
        _given_up.discard(self.path.name)
        try:
            self._acquire()
        except BaseException:
            self._remove()
            raise
        self._renewing = threading.Thread(target=self._renew, name="headrace-claim", daemon=True)
        self._renewing.start()

    def narrow(self, part: Part) -> None:
        """Give up all of the output but this part."""
        with self._writing:
            self.owner = self.owner._replace(part=part, brief=False)
            self._write()

    def check(self) -> None:
        if self._lost:
            raise OutputError(f"Another run has taken over {self._output}, or its work was removed.")

    def release(self) -> None:
        self._released.set()
        self._renewing.join()
        self._remove()

    def _remove(self) -> None:
        _given_up.add(self.path.name)
        self.path.unlink(missing_ok=True)
        _given_up.remove(self.path.name)

    def _acquire(self) -> None:
        for left in reversed(range(_TRIES)):
            try:
                leases = _leases(self.path.parent, self._write())
            except OSError as error:
                if left and revalidation.is_gone(error):  # Another run has just tidied the folder away.
                    continue
                raise
            mine, part = self.path, self.owner.part
            rivals = {path: it for path, it in leases.items() if it and path != mine and overlap(it.part, part)}
            if not rivals:
                for dead in (path for path, owner in leases.items() if not owner):
                    dead.unlink(missing_ok=True)
                return
            if min(rivals) < mine:  # Of those that start together, all but one step back.
                mine.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, 0.1))
        rival = min(rivals.values(), key=lambda owner: owner.brief)
        wait = "" if rival.is_local else f" If it has died, its claim ends within {format_seconds(LEASE)}."
        if (
            self.owner.part == WHOLE
            and not self.owner.brief
            and any(os.environ.get(name, "").isdigit() for name in INDICES)
        ):
            wait += ' In a job array, pass part="auto" (--part auto).'
        busy = Busy(f"Another run is writing {self._output}: {rival}. Wait for it, or stop it.{wait}")
        busy.rival = rival
        raise busy

    def _write(self) -> float:
        """Write the lease's file, and return the file system's time."""
        revalidation.make_folder(self.path.parent)
        replace_file(self.path, CLAIM.encode(self.owner._asdict()), durable=False)
        return self.path.stat().st_mtime

    def _touch(self) -> None:
        if not is_object(self.path):
            os.utime(self.path)
            return
        with self._writing:  # Only writing it again changes an object's time.
            self.path.write_bytes(self.path.read_bytes())

    def _renew(self) -> None:
        while not self._lost and not self._released.wait(LEASE / 10):
            try:
                self._touch()
            except OSError as error:
                with contextlib.suppress(OSError):  # Storage that is away for a moment takes nothing from us.
                    self._lost = revalidation.is_gone(error) and not revalidation.exists(self.path)


class Backoff:
    """Waits between tries at a claim. `unattended` is for a job that nobody is there to start again."""

    def __init__(self, trace: Trace, *, unattended: bool) -> None:
        self._trace, self._unattended = trace, unattended
        self._began, self._pause = time.monotonic(), 0.02

    def wait(self, busy: Busy, *, whoever: bool = False) -> None:
        """Pause if the rival is soon to leave, or may have died on another machine. Otherwise raise `busy`."""
        waited = time.monotonic() - self._began
        may_be_dead = self._unattended and not busy.rival.is_local and waited < 1.1 * LEASE
        if not (whoever or busy.rival.brief or may_be_dead):
            raise busy
        if waited > 10:
            self._trace.warn(f"Waiting for {busy.rival}, which holds the output, to end or to lose its claim.")
        time.sleep(random.SystemRandom().uniform(0, self._pause))
        self._pause = min(2 * self._pause, 4.0)
