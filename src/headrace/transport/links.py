"""What an end of a channel needs from a transport, and the helpers for sockets that both transports share.

A `SendLink` sends and a `ReceiveLink` receives. Each is used under its end's lock.
"""

import contextlib
import enum
import selectors
import socket
import sys
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from headrace.transport.pickling import Message

if TYPE_CHECKING:
    from numpy.typing import NDArray

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_LONGEST_SLEEP_SECONDS = 86_400.0  # System calls overflow on long timeouts, so a longer wait is several.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
T = TypeVar("T")


class CloseMode(enum.Enum):
    """What the peer learns when a link is closed."""

    CLOSE = enum.auto()  # The peer is told that all went well.
    ABANDON = enum.auto()  # The peer sees the end vanish.
    FORGET = enum.auto()  # Another process carries on with the end, and the peer sees nothing.


class Link(Protocol):
    fallback_reason: str | None

    def arena_bytes(self) -> int: ...

    def settled(self) -> bool:
        """Return whether another process could carry on from here."""

    def interrupt(self) -> None:
        """Wake a thread that waits in the link, which is about to be closed. Called without the lock."""

    def close(self, close_mode: CloseMode) -> None: ...


class SendLink(Link, Protocol):
    def send(self, message: Message, deadline: float) -> None:
        """Send all of the message or none of it."""

    def empty(self, shape: tuple[int, ...], dtype: Any, size: int) -> "NDArray[Any]": ...


class ReceiveLink(Link, Protocol):
    def receive(self, deadline: float) -> tuple[bytes | memoryview, Sequence[object], int]:
        """Return the next pickle, its buffers, and the size of both."""

    def fileno(self) -> int: ...


def stop_reading(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def hang_up(connection: socket.socket, close_mode: CloseMode) -> None:
    if close_mode is not CloseMode.FORGET:
        with contextlib.suppress(OSError):  # A shutdown reaches the peer even if another process has a stray copy.
            connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def seconds_until(deadline: float) -> float:
    """Return how long the next sleep may last. A deadline is a time on the monotonic clock, or infinity."""
    return min(max(deadline - monotonic(), 0.0), _LONGEST_SLEEP_SECONDS)


def wait_for(connection: socket.socket, deadline: float, *, writing: bool = False) -> bool:
    """Return whether the socket became ready by the deadline."""
    with _Selector() as selector:
        selector.register(connection, selectors.EVENT_WRITE if writing else selectors.EVENT_READ)
        while not selector.select(seconds_until(deadline)):
            if monotonic() >= deadline:
                return False
    return True


def quiet_at_exit(finalizer: Callable[[T], None]) -> Callable[[T], None]:
    """Wrap a finalizer so that it may fail at exit, when its globals can be None. The system then frees the rest."""
    exiting = sys.is_finalizing

    def quietly(owner: T) -> None:
        try:
            finalizer(owner)
        except Exception:
            if not exiting():
                raise

    return quietly
