"""One life of a worker process, as its driver sees it.

    driver thread --channel--> fresh interpreter (main.py)          one pair of channels for each job that it
                  <-channel---                                      can hold at once
                  <--socket--> its stack, on a crash or on request
                  <--socket--- what it logs, if the program has set up logging

Workers share no queue and no lock, so the death of one, at any moment, harms no other.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headrace.engine.workers import logs, native_threads, stack_dump
from headrace.engine.workers.server import DriverConnection
from headrace.system import compat
from headrace.system.process import start_mark
from headrace.transport.channel import Receiver, Sender

_BOOT = """import json, signal, sys
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
settings = json.loads(sys.argv.pop())
sys.path[:], sys.argv[:] = settings["path"], settings["argv"]
from headrace.engine.worker_main import main
main(settings)"""


class ProcessSettings(NamedTuple):
    """The settings that a worker process is started with."""

    skip: bool
    threads: int  # For native libraries' pools.
    cpus: frozenset[int]  # Where it may run, except during a job that is kept to some cores.
    capacity: int  # Of each channel.
    lanes: int = 1  # More than one only for the owner of a GPU.
    environment: Mapping[str, str] = {}


class Child:
    """One worker process. It also ends when the thread that made it does."""

    def __init__(self, terms: ProcessSettings) -> None:
        if os.name != "posix":
            raise OSError("worker processes need Linux or macOS")
        self.loaded: dict[int, int] = {}  # The generation of each stage that it has.
        self.links: list[DriverConnection] = []
        self.lost = False  # Whether it has been killed or found dead.
        self._cause: str | None = None
        self._inquest = threading.Lock()  # Of two that wait for its words, one would wait for ever.
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            descriptors = []

            def connection() -> socket.socket:
                near, far = socket.socketpair()
                descriptors.append(theirs.enter_context(far).fileno())
                return ours.enter_context(near)

            self._stacks = connection()
            for _ in range(terms.lanes):
                sender = ours.enter_context(Sender(connection(), terms.capacity, cloudpickle=True))
                self.links.append(DriverConnection(sender, ours.enter_context(Receiver(connection())), connection()))
            logging = logs.setup_to_share()
            logged = connection() if logging else None
            settings = {
                "logging": logging,
                "path": [entry for entry in sys.path if isinstance(entry, str)],
                "argv": sys.argv[:1],
                "parent": os.getpid(),
                "cpus": sorted(terms.cpus),
                "descriptors": descriptors,
                "capacity": terms.capacity,
                "skip": terms.skip,
            }
            threads = dict.fromkeys(native_threads.VARIABLES, str(terms.threads))
            # It inherits the mask, so that asking for its stack cannot end an interpreter that is slow to start.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            # In a group of its own, Ctrl-C reaches only the driver, and ending a worker ends what it has started.
            self.process = subprocess.Popen(
                [sys.executable, *compat.interpreter_flags(), "-P", "-c", _BOOT, json.dumps(settings)],
                env={**_recycling(terms.capacity), **os.environ, **threads, **terms.environment},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
            )
            self._logs = logged and logs.Listener(socket.socket(fileno=logged.detach()))
            self._ends = ours.pop_all()

    def receive(self, lane: int, deadline: float) -> Any:
        """Return the next message. Raise EOFError if the process ends first, and TimeoutError if time runs out."""
        while True:
            # A child of the worker may keep the channel open, so the worker's own end is looked for too.
            ended = self._has_ended()
            with contextlib.suppress(TimeoutError):
                return self.links[lane].receiver.recv(min(0.5, max(0, deadline - time.monotonic())))
            if ended:
                raise EOFError
            if time.monotonic() >= deadline:
                raise TimeoutError

    def stack(self, *, doomed: bool = False) -> str:
        with self._inquest:
            send = functools.partial(self._signal, os.kill)
            return stack_dump.ask(self._stacks, self.process.pid, send, doomed=doomed)

    def cause_of_death(self) -> str:
        with self._inquest:
            self._cause = self._cause or self._find_cause()
            return self._cause

    def kill(self) -> None:
        self.lost = True
        self._signal(os.killpg, signal.SIGKILL)

    def close(self) -> None:
        self._ends.close()
        self._wait_for_end(2)  # Time for its exit handlers, and for its stages to close their files.
        self.kill()  # It, or whatever it has left running.
        self.process.wait()
        if self._logs:
            self._logs.close()

    def _find_cause(self) -> str:
        if not self._wait_for_end(2):
            return "closed its channel."
        self.kill()  # Whatever it has left running.
        code = self.process.wait()
        if code >= 0:
            return f"exited with code {code}.\n{stack_dump.listen(self._stacks, 0)}".rstrip()
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", which is often the system out of memory" if -code == signal.SIGKILL else ""
        return f"was killed by {name}{hint}.\n{stack_dump.listen(self._stacks, 0)}".rstrip()

    def _wait_for_end(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.process.returncode is None and not self._has_ended():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def _has_ended(self) -> bool:
        return start_mark(self.process.pid) is None  # Without reaping it, so that its group's id stays its own.

    def _signal(self, send: Callable[[int, int], None], number: int) -> None:
        if self.process.returncode is None:  # Once it is reaped, its id may be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.process.pid, number)


def _recycling(capacity: int) -> dict[str, str]:
    """Have glibc keep a job's freed arrays for the next, instead of returning them and faulting them in again."""
    return {"MALLOC_MMAP_THRESHOLD_": str(min(capacity, 32 << 20)), "MALLOC_TRIM_THRESHOLD_": str(capacity)}
