"""Chooses the transport. The sender does, and its greeting tells the receiver, so that it never waits for an answer."""

import os
import socket
import struct
import warnings
from typing import NoReturn

from headrace.errors import HeadraceWarning, UsageError
from headrace.system import shared_memory
from headrace.transport.arena import HEAD_SIZE, Arena, ArenaBlock, Descriptor
from headrace.transport.errors import ChannelError, no_message, receiver_ended, sender_ended
from headrace.transport.links import NO_SIGPIPE, CloseMode, ReceiveLink, SendLink, hang_up, stop_reading, wait_for
from headrace.transport.shared import SharedReceiveLink, SharedSendLink
from headrace.transport.stream import SocketReceiveLink, SocketSendLink

SHARED_MEMORY, SOCKET = "shared-memory", "socket"
_VARIABLE = "HEADRACE_TRANSPORT"

_PROTOCOL = b"headrace-channel-1"
# The protocol, the capacity, the first block of records, and why there is no shared memory.
_GREETING = struct.Struct(f"<{len(_PROTOCOL)}sQ5Q256s")


def open_send_link(connection: socket.socket, capacity: int) -> SendLink:
    choice = os.environ.get(_VARIABLE) or SHARED_MEMORY
    if choice not in (SHARED_MEMORY, SOCKET):
        raise UsageError(f'{_VARIABLE} is "{choice}". Set it to "{SHARED_MEMORY}" or "{SOCKET}", or leave it unset.')
    try:
        reason = f"{_VARIABLE} is set to {SOCKET}"
        if choice == SHARED_MEMORY:
            try:
                return _open_shared_send_link(connection, capacity)
            except ConnectionError:
                raise
            except (OSError, ChannelError) as error:
                reason = str(error.__cause__ or error)
        connection.sendall(_GREETING.pack(_PROTOCOL, capacity, 0, 0, 0, 0, 0, reason.encode()), NO_SIGPIPE)
    except ConnectionError:
        raise receiver_ended(cleanly=None) from None
    return SocketSendLink(connection, reason, capacity)


def _open_shared_send_link(connection: socket.socket, capacity: int) -> SendLink:
    arena = Arena(Descriptor(shared_memory.create(HEAD_SIZE)), capacity)
    doorbell = Descriptor(shared_memory.create_semaphore())
    link = SharedSendLink(connection, arena, doorbell)
    greeting = _GREETING.pack(_PROTOCOL, capacity, *link.first, b"")
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("2i", arena.file.number, doorbell.number))
    connection.sendmsg([greeting], [rights], NO_SIGPIPE)
    return link


class Greeting:
    """The receiver's link until the sender's greeting has been read."""

    fallback_reason: str | None = None

    def __init__(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        self._connection = connection

    def open_receive_link(self, deadline: float) -> ReceiveLink:
        if not wait_for(self._connection, deadline):
            raise no_message()
        return _open_receive_link(self._connection)

    def receive(self, deadline: float) -> NoReturn:
        raise no_message()

    def fileno(self) -> int:
        return self._connection.fileno()

    def arena_bytes(self) -> int:
        return 0

    def settled(self) -> bool:
        return False

    def interrupt(self) -> None:
        stop_reading(self._connection)

    def close(self, close_mode: CloseMode) -> None:
        hang_up(self._connection, close_mode)


def _open_receive_link(connection: socket.socket) -> ReceiveLink:
    greeting, descriptors = _read_greeting(connection)
    if not greeting:
        raise sender_ended(cleanly=False)
    if len(greeting) != _GREETING.size or not greeting.startswith(_PROTOCOL):
        raise ChannelError("The other end is not a Headrace channel of this version. Run one version on both sides.")
    _, capacity, *first, text = _GREETING.unpack(greeting)
    if reason := text.rstrip(b"\0").decode(errors="replace"):
        return SocketReceiveLink(connection, reason)
    try:
        if len(descriptors) != 2:
            raise OSError("its descriptors did not arrive, as when `ulimit -n` is reached")
        return SharedReceiveLink(connection, Arena(descriptors[0], capacity), descriptors[1], ArenaBlock(*first))
    except OSError as error:
        raise ChannelError(
            f"Cannot open the sender's shared memory: {error}. Raise the limit, or set {_VARIABLE}={SOCKET}."
        ) from error


def _read_greeting(connection: socket.socket) -> tuple[bytes, list[Descriptor]]:
    try:
        if not hasattr(socket, "recv_fds"):
            return connection.recv(_GREETING.size), []
        greeting, numbers, _, _ = socket.recv_fds(connection, _GREETING.size, 2)
    except ConnectionError:
        return b"", []
    for number in numbers:
        os.set_inheritable(number, False)
    return greeting, [Descriptor(number) for number in numbers]


def warn_of_fallback(reason: str | None) -> None:
    """Warn the caller's caller, if there is a reason."""
    if reason:
        message = f"This channel copies its messages through a socket, which is slower than shared memory: {reason}."
        warnings.warn(message, HeadraceWarning, stacklevel=3)
