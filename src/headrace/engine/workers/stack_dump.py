"""Says where a worker is, without harming it.

A worker process is asked through a socket, and a thread of its own answers with the GIL held. Without an answer,
faulthandler's signal is used. That can crash a process whose Python code is running, so it is kept for one that is
about to be killed, or in which a native call holds the GIL.
"""

import _thread
import contextlib
import faulthandler
import linecache
import os
import re
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable

import psutil

from headrace.engine.workers import local
from headrace.system import stacks
from headrace.transport.links import NO_SIGPIPE

_DEADLINE = struct.Struct("d")
_PATIENCE = 1.0  # Seconds.
_PLACE = re.compile(r'^  File "(.*)", line (\d+), in .*$', re.MULTILINE)


def describe(stack: "stacks.Stack") -> str:
    """Describe a stack as a traceback does, from where the engine called the stage."""
    return _with_source(_places(stack))


def answer_on(descriptor: int) -> None:
    """Have this worker process write its stack to the descriptor when asked, and if it crashes."""
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(signal.SIGUSR1, descriptor, all_threads=True)
    if stacks.readable():
        os.set_blocking(descriptor, True)  # It is not, if the driver has a default timeout for sockets.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A thread is born with its maker's.
        with contextlib.suppress(RuntimeError):  # With no thread to spare, there is still the signal.
            _thread.start_new_thread(_answer, (descriptor,))  # Unknown to `threading`, so that stages do not count it.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.register_at_fork(before=_excuse_our_thread)


def ask(connection: socket.socket, pid: int, send_signal: Callable[[int], None], *, doomed: bool = False) -> str:
    """Return the worker's stack. One thread at a time may ask or listen."""
    before = _activity(pid)[1]
    with contextlib.suppress(OSError):
        connection.send(_DEADLINE.pack(time.monotonic() + _PATIENCE), NO_SIGPIPE)
    if answer := listen(connection, _PATIENCE):
        return _with_source(answer)
    state, cpu = _activity(pid)
    # One that is stopped, or starved of a CPU, is silent too.
    held = state == psutil.STATUS_SLEEPING or (state != psutil.STATUS_STOPPED and cpu - before > 0.1 * _PATIENCE)
    if not (doomed or (held and stacks.readable())):
        return f"  (Its stack cannot be read safely now. The process is {state}.)"
    send_signal(signal.SIGUSR1)
    return listen(connection, 2 * _PATIENCE)


def listen(connection: socket.socket, patience: float) -> str:
    text, waiting = b"", select.poll()
    with contextlib.suppress(OSError, ValueError):
        waiting.register(connection, select.POLLIN)
        while waiting.poll(50 if text else patience * 1000) and (more := connection.recv(65536)):
            text += more
    return text.decode(errors="replace").partition("\nExtension modules:")[0].strip()


def _activity(pid: int) -> tuple[str, float]:
    try:
        process = psutil.Process(pid)
        return process.status(), sum(process.cpu_times()[:2])
    except psutil.Error:
        return "gone", 0


def _answer(descriptor: int) -> None:
    with contextlib.suppress(OSError, struct.error):  # The driver has closed its end.
        while True:
            (deadline,) = _DEADLINE.unpack(os.read(descriptor, _DEADLINE.size))
            names = {thread.ident: thread.name for thread in threading.enumerate() if thread.ident}
            found = (f"Thread {names[ident]}:\n{_places(stack)}\n" for ident, stack in stacks.stacks_of(names).items())
            text = "".join(found).encode(errors="replace")
            if time.monotonic() < deadline:  # A late answer would be taken for that to the next question.
                os.write(descriptor, text)


def _places(stack: "stacks.Stack") -> str:
    """Return the stack's lines without reading a file, since each read would give up the GIL and come late."""
    frames = [traceback.FrameSummary(code.co_filename, line, code.co_name, line="") for code, line in reversed(stack)]
    ours = [at for at, frame in enumerate(frames) if frame.filename == local.__file__]
    return "".join(traceback.format_list(frames[max(ours, default=0) :])).rstrip() or "  (Its stack cannot be read.)"


def _with_source(places: str) -> str:
    return _PLACE.sub(lambda at: f"{at[0]}\n    {linecache.getline(at[1], int(at[2])).strip()}".rstrip(), places)


def _excuse_our_thread() -> None:
    """Silence Python's warning about a fork beside threads. Our thread holds no lock while it waits."""
    if sys.version_info >= (3, 12) and threading.active_count() == 1:
        warnings.filterwarnings("ignore", rf"This process \(pid={os.getpid()}\) is multi-threaded", DeprecationWarning)
