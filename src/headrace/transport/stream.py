"""The transport for where there is no shared memory: every byte goes through the socket.

A frame is a header, the size of each buffer, the pickle and the buffers. What the socket will not take at once waits
in a backlog, up to the capacity, and a thread writes it out. That thread lives only while there is a backlog.
"""

import math
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from headrace.transport.errors import ChannelError, no_message, no_room, receiver_ended, sender_ended, torn
from headrace.transport.links import NO_SIGPIPE, CloseMode, hang_up, seconds_until, stop_reading, wait_for
from headrace.transport.pickling import Message, copy_into, numpy
from headrace.units import format_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

_HEADER = struct.Struct("<QQ")  # The bytes of pickle, and the count of buffers.
_GOODBYE = _HEADER.pack(0, 0)

_receiver_gone = partial(receiver_ended, cleanly=None)


class _SocketLink:
    def __init__(self, connection: socket.socket, reason: str) -> None:
        connection.setblocking(False)
        connection.set_inheritable(False)
        self._connection = connection
        self.fallback_reason: str | None = reason

    def arena_bytes(self) -> int:
        return 0


class SocketSendLink(_SocketLink):
    def __init__(self, connection: socket.socket, reason: str, capacity: int) -> None:
        super().__init__(connection, reason)
        self._capacity = capacity
        self._changed = threading.Condition()
        self._backlog: deque[tuple[memoryview, int]] = deque()  # What is left of each frame, and its whole size.
        self._waiting = 0
        self._failure: Callable[[], Exception] | None = None
        self._interrupted = False
        self._close_mode: CloseMode | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return SocketSendLink, (self._connection, self.fallback_reason, self._capacity)

    def settled(self) -> bool:
        return not self._backlog

    def empty(self, shape: tuple[int, ...], dtype: Any, size: int) -> "NDArray[Any]":
        try:
            array: NDArray[Any] = numpy().empty(shape, dtype)
        except MemoryError as error:
            raise ChannelError(f"There is no memory for an array of {format_size(size)}. Send it in parts.") from error
        return array

    def send(self, message: Message, deadline: float) -> None:
        pieces, buffers, length, size = message
        with self._changed:
            while self._waiting and self._waiting + size > self._capacity and not self._interrupted:
                if not self._changed.wait(seconds_until(deadline)) and monotonic() >= deadline:
                    raise no_room(size, self._waiting, self._capacity)
        sizes = [buffer.nbytes for buffer in buffers]
        head = _HEADER.pack(length, len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes)
        frame, start = memoryview(bytearray(len(head) + size)), 0
        for part, part_size in zip((head, *pieces, *buffers), (len(head), *map(len, pieces), *sizes), strict=True):
            copy_into(frame[start : (start := start + part_size)], part)
        if self._interrupted:
            raise _receiver_gone()
        if failure := self._post(frame):
            raise failure()

    def _post(self, frame: memoryview) -> Callable[[], Exception] | None:
        """Write the frame or queue it, or return what stands in the way."""
        with self._changed:
            if self._failure:
                return self._failure
            self._backlog.append((frame, len(frame)))
            self._waiting += len(frame)
            if len(self._backlog) == 1:
                try:
                    self._write()
                finally:
                    if self._backlog:
                        # Not a daemon: the process does not end before its messages have left.
                        threading.Thread(target=self._drain, name="headrace-channel", daemon=False).start()
            return self._failure

    def _write(self) -> None:
        """Write what the socket takes at once of the oldest frame."""
        rest, size = self._backlog[0]
        self._failure = torn  # It stays so if Ctrl-C comes between the write and the note of it.
        try:
            rest = rest[self._connection.send(rest, NO_SIGPIPE) :]
            self._failure = None
        except BlockingIOError:
            self._failure = None
        except OSError:
            self._failure = _receiver_gone
        finally:
            if self._failure:
                self._backlog.clear()
                self._waiting = 0
            elif rest:
                self._backlog[0] = (rest, size)
            else:
                self._backlog.popleft()
                self._waiting -= size
            self._changed.notify_all()

    def _drain(self) -> None:
        while wait_for(self._connection, math.inf, writing=True):
            with self._changed:
                self._write()
                if not self._backlog:
                    if self._close_mode:
                        hang_up(self._connection, self._close_mode)
                    return

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self, close_mode: CloseMode) -> None:
        if close_mode is CloseMode.FORGET:  # After a fork, the lock may be held by a thread that is not here.
            self._connection.close()
            return
        with self._changed:
            if close_mode is CloseMode.CLOSE:
                self._post(memoryview(_GOODBYE))
            self._close_mode = close_mode
            if not self._backlog:
                hang_up(self._connection, close_mode)


class SocketReceiveLink(_SocketLink):
    def __init__(self, connection: socket.socket, reason: str) -> None:
        super().__init__(connection, reason)
        # The frame so far outlives a timeout. Nothing beyond it is read, so `select` never misses a message.
        self._parts: list[memoryview] = []
        self._filled = 0
        self._failure: Callable[[], Exception] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return SocketReceiveLink, (self._connection, self.fallback_reason)

    def settled(self) -> bool:
        return not self._filled and len(self._parts) < 2 and not self._failure

    def fileno(self) -> int:
        return self._connection.fileno()

    def receive(self, deadline: float) -> tuple[bytes | memoryview, Sequence[object], int]:
        if self._failure:
            raise self._failure()
        length, count = _HEADER.unpack(self._read(0, _HEADER.size, deadline))
        if not length:
            self._failure = partial(sender_ended, cleanly=True)
            raise self._failure()
        head = self._read(1, 8 * count + length, deadline)
        sizes = struct.unpack_from(f"<{count}Q", head)
        buffers = [self._read(index, size, deadline) for index, size in enumerate(sizes, 2)]
        self._parts, self._filled = [], 0
        return head[8 * count :], buffers, length + sum(sizes)

    def _read(self, index: int, size: int, deadline: float) -> memoryview:
        """Return the frame's part of that index, which an earlier call may have read, or begun to."""
        if index == len(self._parts):
            self._parts, self._filled = [*self._parts, memoryview(bytearray(size))], 0
        part = self._parts[index]
        while index == len(self._parts) - 1 and self._filled < size:
            self._failure = torn  # It stays so if Ctrl-C comes between the read and the note of it.
            try:
                count = self._connection.recv_into(part[self._filled :])
            except BlockingIOError:
                self._failure = None
                if not wait_for(self._connection, deadline):
                    raise no_message() from None
                continue
            except ConnectionError:
                count = 0
            if not count:
                self._failure = partial(sender_ended, cleanly=False)
                raise self._failure()
            self._filled += count
            self._failure = None
        return part

    def interrupt(self) -> None:
        stop_reading(self._connection)

    def close(self, close_mode: CloseMode) -> None:
        self._parts = []
        hang_up(self._connection, close_mode)
