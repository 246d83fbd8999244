"""What an end needs from a transport. An outlet sends and an inlet receives; each is used under its end's lock."""

import contextlib
import enum
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from headrace.transport.pickling import Message

if TYPE_CHECKING:
    from numpy.typing import NDArray

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Parting(enum.Enum):
    CLOSE = enum.auto()  # The peer is told that all went well.
    ABANDON = enum.auto()  # The peer sees the end vanish.
    FORGET = enum.auto()  # Another process carries on with the end, and the peer sees nothing.


class Link(Protocol):
    fallback_reason: str | None

    def arena_bytes(self) -> int: ...

    def settled(self) -> bool:
        """Whether another process could carry on from here."""

    def interrupt(self) -> None:
        """Wakes a thread that waits in the link, which is about to be closed. Called without the lock."""

    def close(self, parting: Parting) -> None: ...


class Outlet(Link, Protocol):
    def send(self, message: Message, deadline: float) -> None:
        """Sends all of the message or none of it."""

    def empty(self, shape: tuple[int, ...], dtype: Any, size: int) -> "NDArray[Any]": ...


class Inlet(Link, Protocol):
    def receive(self, deadline: float) -> tuple[bytes | memoryview, Sequence[Any], int]:
        """The pickle, its buffers, and the size of both."""

    def fileno(self) -> int: ...


def stop_reading(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def hang_up(connection: socket.socket, parting: Parting) -> None:
    if parting is not Parting.FORGET:
        with contextlib.suppress(OSError):  # A shutdown reaches the peer even if another process has a stray copy.
            connection.shutdown(socket.SHUT_RDWR)
    connection.close()
