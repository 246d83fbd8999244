"""Who is at the other end of a Unix socket."""

import socket
import struct
import sys

_CREDENTIALS = struct.Struct("iII")  # process, user, group


def peer_user(connection: socket.socket) -> int | None:
    """The peer's user id, or None where the system does not tell, and only the socket file's mode guards it."""
    if sys.platform != "linux" or not hasattr(socket, "SO_PEERCRED"):
        return None
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return int(user)
