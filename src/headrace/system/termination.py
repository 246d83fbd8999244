"""Lets a job record its work when it is told to end, and makes sure that it then does end.

signal --> the main thread raises Terminated --> every `finally` runs --> the process ends by that signal
       +-> a guard thread: if that takes too long, it lets go of what is held --^
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

GRACE_SECONDS = 5.0  # By default, Slurm kills after 30, SGE after 60, and LSF and PBS Pro after 10.
# SGE warns with the last three, and LSF with SIGUSR2. Left alone, each ends a process at once.
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU") if os.name == "posix"]

# Unlike `signal`, these see a handler that native code has set, and work in any thread.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))

_guards: list["_Guard"] = []  # One at most.
_holdings: dict[object, Callable[[], object]] = {}
_forking = threading.local()


class Terminated(KeyboardInterrupt):
    """A signal to end, which stops a run as Ctrl-C does: what is finished is recorded first."""


def end_by(number: int) -> None:
    """End this process by a signal, as if the signal had never been caught."""
    _set_handler(number, None)
    os.kill(os.getpid(), number)


@contextlib.contextmanager
def graceful_shutdown(
    let_go: Callable[[], object] = lambda: None, *, end: Callable[[int], None] = end_by
) -> Iterator[None]:
    """Turn a signal that would end the process at once into `Terminated`. It acts in the main thread, and may nest.

    If the block is still running `GRACE_SECONDS` seconds after the signal, as behind a long item, another thread calls
    `let_go`, and the process ends there and then. The outermost block's `end` is given the signal, and if it
    returns, the exit code is the one that a shell gives for that signal.
    """
    with contextlib.ExitStack() as stack:
        _holdings[stack] = let_go
        stack.callback(_holdings.pop, stack, None)
        free = [number for number in SIGNALS if not _handler_of(number)]
        if free and not _guards and threading.current_thread() is threading.main_thread():
            stack.enter_context(_Guard(free, end))
        yield


def is_shutting_down(patience: float = 0) -> bool:
    """Return whether this process has been told to end. It can wait, as a scheduler signals processes one by one."""
    return any(guard.told.wait(patience) for guard in list(_guards))


class _Guard:
    def __init__(self, numbers: list[int], end: Callable[[int], None]) -> None:
        self.told = threading.Event()
        self._numbers, self._end, self._received = numbers, end, 0
        self._interrupting, self._ending = False, threading.Lock()
        self._reader, self._writer = socket.socketpair()
        self._thread = threading.Thread(target=self._watch, name="headrace-signals", daemon=True)

    def __enter__(self) -> None:
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self._thread.start()
        # Python's handlers wait for the main thread to leave native code. The byte comes at once.
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if self._wakeup != -1:  # An event loop needs it.
            signal.set_wakeup_fd(self._wakeup)
        _guards.append(self)
        for number in self._numbers:
            signal.signal(number, self._interrupt)
        self._interrupting = True

    def __exit__(self, *_: object) -> None:
        self._interrupting = False
        if self in _guards:  # In a fork it is not.
            if not self._received:
                self.stand_down()
            if self._received:
                self._leave([])
            self._writer.shutdown(socket.SHUT_WR)
            self._thread.join()
        self._reader.close()
        self._writer.close()

    def stand_down(self) -> None:
        _guards.remove(self)
        for number in self._numbers:
            if signal.getsignal(number) == self._interrupt:
                signal.signal(number, signal.SIG_DFL)
        if (present := signal.set_wakeup_fd(-1)) not in (-1, self._writer.fileno()):
            signal.set_wakeup_fd(present)

    def _interrupt(self, number: int, _: object) -> None:
        self._received = self._received or number
        with contextlib.suppress(OSError):
            self._writer.send(bytes([number]))
        if self._interrupting:
            self._interrupting = False  # A second signal must not break off the recording.
            raise Terminated

    def _watch(self) -> None:
        while byte := self._reader.recv(1):
            if byte[0] in self._numbers and signal.getsignal(byte[0]) in (self._interrupt, signal.SIG_DFL):
                self._received = self._received or byte[0]
                self.told.set()
                threading.Event().wait(GRACE_SECONDS)
                self._leave(list(_holdings.values()))

    def _leave(self, holdings: list[Callable[[], object]]) -> None:
        with self._ending:
            try:
                for action in (*holdings, *(stream.flush for stream in (sys.stdout, sys.stderr) if stream)):
                    with contextlib.suppress(Exception):
                        action()
                self._end(self._received)
            finally:
                os._exit(128 + self._received)  # A container's first process outlives its own signals.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if _guards else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_fork() -> None:
    """Drop the guards, since a signal for a stage's own child, as from `Pool.terminate`, must end only that child."""
    for guard in list(_guards):
        guard.stand_down()
    _holdings.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)
