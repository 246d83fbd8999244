"""Joins two processes that were started separately, through a socket file that exists only until they meet."""

import contextlib
import errno
import os
import socket
import stat
import struct
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from headrace.errors import HeadraceWarning, UsageError
from headrace.transport.channel import DEFAULT_CAPACITY, Receiver, Sender
from headrace.transport.end import deadline_after
from headrace.transport.errors import ChannelError
from headrace.transport.handshake import warn_of_fallback
from headrace.transport.links import NO_SIGPIPE, seconds_until, wait_for
from headrace.units import parse_size

_WELCOME = b"H"  # From the listener to the one sender that it admits.
_RETRY_SECONDS, _LOCK_SECONDS = 0.02, 2.0
_LONGEST_ADDRESS_BYTES = 100
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def listen(path: str | os.PathLike[str], *, timeout: float | None = None) -> Receiver:
    """Wait until a process of the same user calls `connect(path)`, and return the receiving end."""
    deadline, path = deadline_after(timeout), _checked(path)
    with _listening(path) as server:
        while wait_for(server, deadline):
            if receiver := _admit(server.accept()[0], path, deadline):
                break
        else:
            raise TimeoutError(f"No sender connected to {path} within {timeout} s. Call hr.connect with that path.")
    warn_of_fallback(receiver.fallback_reason)
    return receiver


def connect(
    path: str | os.PathLike[str], capacity: float | str = DEFAULT_CAPACITY, *, timeout: float | None = 60
) -> Sender:
    """Wait until a process of the same user calls `listen(path)`, and return the sending end."""
    deadline, path, size = deadline_after(timeout), _checked(path), parse_size(capacity, "capacity")
    while not (connection := _knock(path, deadline)):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"Nobody listened at {path} within {timeout} s. Call hr.listen with that path.")
        time.sleep(min(_RETRY_SECONDS, seconds_until(deadline)))
    sender = Sender(connection, size, movable=True)
    warn_of_fallback(sender.fallback_reason)
    return sender


def _checked(path: str | os.PathLike[str]) -> Path:
    if not hasattr(socket, "AF_UNIX"):
        raise ChannelError("This system has no Unix sockets. Pass an end of hr.channel to a child process instead.")
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise UsageError(f"path is {path!r}. Give the name of a socket file, in a folder that both processes see.")
    return Path(os.fsdecode(path)).absolute()


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """Yield a name for the path that fits a socket's address, which holds about 100 bytes."""
    if len(bytes(path)) <= _LONGEST_ADDRESS_BYTES or not os.path.isdir("/proc/self/fd"):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _check_own_socket(path: Path) -> None:
    status = path.lstat()
    if not stat.S_ISSOCK(status.st_mode):
        raise UsageError(f"{path} exists and is not a socket. Choose another path.")
    if status.st_uid != os.geteuid():
        raise _stranger(path, status.st_uid)


def _stranger(path: Path, user: int) -> ChannelError:
    return ChannelError(f"{path} belongs to user {user}, and a channel joins processes of one user. Choose another.")


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as server, contextlib.ExitStack() as stack:
        with _alone_in(path.parent):
            try:
                _bind(server, path)
            except OSError as error:
                raise ChannelError(f"Cannot listen at {path}: {error}. Use a short name in a local folder.") from error
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o600)  # Nobody can connect before `listen`, so the mode that it was born with admits nobody.
            server.listen()
        yield server


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Lock a folder, since a socket that does not yet listen looks like a dead one, which a rival would remove.

    Any program may lock a folder, and some storage has no locks, so neither keeps a listener out.
    """
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # A fork may have kept the handle.
                    break
                time.sleep(_RETRY_SECONDS)
        yield


def _bind(server: socket.socket, path: Path) -> None:
    with _address(path) as address:
        try:
            server.bind(address)
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        _check_own_socket(path)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(address) != errno.ECONNREFUSED:
                raise ChannelError(f"Another process is listening at {path}. Choose another path.")
        path.unlink()  # Left by a listener that was killed.
        server.bind(address)


def _admit(connection: socket.socket, path: Path, deadline: float) -> Receiver | None:
    """Return the receiver for a connection, or None for another user or a caller that leaves without a word."""
    with contextlib.ExitStack() as on_failure:
        receiver = on_failure.enter_context(Receiver(connection, movable=True))
        if (user := peer_user(connection)) not in (None, os.geteuid()):
            warnings.warn(f"Refused a connection to {path} from user {user}.", HeadraceWarning, stacklevel=3)
            return None
        try:
            connection.send(_WELCOME, NO_SIGPIPE)
            receiver._meet(deadline)
        except (ConnectionError, EOFError, TimeoutError):
            return None
        on_failure.pop_all()
    return receiver


def _knock(path: Path, deadline: float) -> socket.socket | None:
    """Return a connection that a listener has admitted, or None if there is none to be had yet."""
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        try:
            _check_own_socket(path)
            with _address(path) as address:
                connection.connect(address)
            if (user := peer_user(connection)) is not None and user != os.geteuid():
                raise _stranger(path, user)
            if not wait_for(connection, deadline) or connection.recv(1) != _WELCOME:
                return None
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            return None
        except OSError as error:
            raise ChannelError(f"Cannot connect to {path}: {error}. Check the path, and the user.") from error
        on_failure.pop_all()
    return connection


def peer_user(connection: socket.socket) -> int | None:
    """Return the peer's user id, or None where the system does not tell and only the file's mode guards the socket."""
    if sys.platform != "linux" or not hasattr(socket, "SO_PEERCRED"):
        return None
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return int(user)
