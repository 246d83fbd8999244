"""The life of one end of a channel: its lock, its closing, and its move to a child process."""

import contextlib
import gc
import math
import numbers
import os
import threading
import types
import weakref
from time import monotonic
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from headrace.errors import UsageError
from headrace.system import compat
from headrace.transport.arena import Descriptor
from headrace.transport.handshake import SHARED_MEMORY, SOCKET
from headrace.transport.links import CloseMode, Link, quiet_at_exit, seconds_until

LinkT = TypeVar("LinkT", bound=Link)

CLOSED = "is closed."
_MOVED = "was passed to another process, which moved it. Make a channel for each child."
_NOT_PASSED = "belongs to the parent process. To use it in a child, pass it among the Process's args."
_TAKEN = "is in use in another process, which had it from the same fork. Make a channel for each child."


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, (float, int, numbers.Real)) or not timeout >= 0:
        raise UsageError(f"timeout is {timeout!r}. Give seconds, from zero up, or None to wait for ever.")
    return monotonic() + timeout


class End(Generic[LinkT]):
    """What a `Sender` and a `Receiver` share: one link, used under a lock, in one process at a time."""

    def __init__(self, link: LinkT, *, movable: bool) -> None:
        self._link = link
        self._movable = movable
        self._lock = threading.Lock()
        self._ready = False  # Used in this process, and not over: the one check on the fast path.
        self._over: str | None = None
        self._close_mode: CloseMode | None = None  # How to close the link, until that is done.
        self._claim: Descriptor | None = None  # After a plain fork: a pipe with one byte, for the first to use the end.
        self._last_size = 0
        _ends[id(self)] = self

    @property
    def transport(self) -> str:
        """What carries the messages: "shared-memory" or "socket"."""
        return SOCKET if self.fallback_reason else SHARED_MEMORY

    @property
    def fallback_reason(self) -> str | None:
        """Why `transport` is not shared memory, or None if it is."""
        return self._link.fallback_reason

    @property
    def last_size(self) -> int:
        """The bytes in the last message through this end."""
        return self._last_size

    @property
    def arena_bytes(self) -> int:
        """The shared memory that the channel holds now: messages on their way, arrays that are kept, and idle pages."""
        return 0 if self._over else self._link.arena_bytes()

    def close(self) -> None:
        """End the channel. Messages already sent still arrive, and received arrays stay valid."""
        self._shut(CloseMode.CLOSE, CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # A stream that an error cut short must not look finished.
        self._shut(CloseMode.ABANDON if kind else CloseMode.CLOSE, CLOSED)

    @quiet_at_exit
    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The end may be half made.
            self._shut(CloseMode.ABANDON, CLOSED)

    def __repr__(self) -> str:
        state = "closed" if self._over else self.transport
        return f"<{type(self).__name__} {state}>"

    def _wait_for_lock(self, deadline: float) -> bool:
        while not self._lock.acquire(timeout=seconds_until(deadline)):
            if monotonic() >= deadline:
                raise TimeoutError(f"Another thread was using this {type(self).__name__} the whole time.")
        return True

    def _get_ready(self) -> None:
        """Claim the end for this process, or raise if it is unusable. The caller holds the lock."""
        if self._claim and not self._over:
            if not os.read(self._claim.number, 1):
                self._over, self._close_mode = _TAKEN, CloseMode.FORGET
            self._claim = None
        self._ready = True
        if self._over:
            self._ready = False
            raise self._unusable()

    def _unusable(self) -> UsageError:
        return UsageError(f"This {type(self).__name__} {self._over}")

    def _shut(self, close_mode: CloseMode, why: str) -> None:
        if self._over:
            return
        self._over, self._close_mode, self._ready = why, CloseMode.FORGET if self._claim else close_mode, False
        if self._lock.locked() and self._close_mode in (CloseMode.CLOSE, CloseMode.ABANDON):
            self._link.interrupt()
        self._finish()

    def _finish(self) -> None:
        """Close the link, unless a thread is inside it: that one does so on its way out."""
        if self._lock.acquire(False):
            try:
                close_mode, self._close_mode, self._claim = self._close_mode, None, None
                if close_mode:
                    self._link.close(close_mode)
            finally:
                self._lock.release()

    def _can_move(self) -> bool:
        return self._movable and not self._over and not self._lock.locked() and self._link.settled()

    def _options(self) -> dict[str, object]:
        """Return the attributes that move with the end."""
        return {}

    def __reduce__(self) -> tuple[object, ...]:
        name, spawn = type(self).__name__, compat.spawn_in_progress()
        if spawn is None:
            raise UsageError(
                f"A {name} can be pickled only as an argument of a multiprocessing.Process. "
                "To reach a process that is already running, use hr.listen and hr.connect."
            )
        if self._over:
            raise self._unusable()
        if not self._can_move():
            raise UsageError(f"This {name} is in the middle of a message. Pass it on when that has been received.")
        self._get_ready()
        self._over, self._ready = _MOVED, False
        weakref.finalize(spawn, self._link.close, CloseMode.FORGET)  # A copy that stayed would hide the child's death.
        return _arrive, (type(self), self._link, self._options())


def _arrive(kind: type[End[Any]], link: Link, options: dict[str, object]) -> End[Any]:
    end = kind.__new__(kind)
    End.__init__(end, link, movable=True)
    vars(end).update(options)
    return end


# A fork copies every end, and only one copy may live on. An end that the Process refers to goes to the child, and the
# rest stay. A plain os.fork says nothing, so an end that is still unused goes to whichever process uses it first.

_ends: weakref.WeakValueDictionary[int, End[Any]] = weakref.WeakValueDictionary()
_fork = threading.local()
_MOST_OBJECTS = 100_000  # That are searched for ends.
_NOT_SEARCHED = (type, types.ModuleType, types.FrameType, str, bytes, int, float)


def _all_ends() -> list[End[Any]]:
    return [end for reference in _ends.valuerefs() if (end := reference())]


def _ends_within(process: object) -> list[End[Any]]:
    """Return the ends that a `multiprocessing.Process` refers to, however deeply."""
    found, seen, queue = [], {id(process)}, list[Any]([process])
    for obj in queue:
        if issubclass(type(obj), End):
            found.append(obj)
            continue
        # A function brings what it has captured, but not every global of its module.
        is_function = type(obj) is types.FunctionType
        referents = [obj.__closure__, obj.__defaults__] if is_function else gc.get_referents(obj)
        for referent in referents[: _MOST_OBJECTS // 10]:
            is_new = id(referent) not in seen and not issubclass(type(referent), _NOT_SEARCHED)
            if is_new and len(queue) < _MOST_OBJECTS:
                seen.add(id(referent))
                queue.append(referent)
    return found


def _before_fork() -> None:
    _fork.moving, _fork.shared = [], []
    movable = [end for end in _all_ends() if end._can_move()]
    if not movable:
        return
    if (process := compat.process_being_forked()) is not None:
        _fork.moving = [end for end in _ends_within(process) if end in movable]
        return
    for end in movable:
        if not end._ready:
            if not end._claim:
                end._claim, writer = map(Descriptor, os.pipe())
                os.write(writer.number, b"\0")
                writer.close()
            _fork.shared.append(end)


def _in_parent() -> None:
    for end in _fork.moving:
        end._shut(CloseMode.FORGET, _MOVED)
    _fork.moving = _fork.shared = []


def _in_child() -> None:
    for end in _all_ends():
        end._lock = threading.Lock()
        if end._over:
            end._close_mode = end._close_mode and CloseMode.FORGET
            end._finish()
        elif end not in _fork.moving and end not in _fork.shared:
            end._shut(CloseMode.FORGET, _NOT_PASSED)
    _fork.moving = _fork.shared = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
