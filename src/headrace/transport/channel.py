"""A channel's two ends, as users hold them."""

import contextlib
import functools
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from headrace.errors import UsageError
from headrace.transport.end import CLOSED, End, deadline_after
from headrace.transport.errors import ChannelError, EndOfChannel
from headrace.transport.handshake import Greeting, open_send_link, warn_of_fallback
from headrace.transport.links import ReceiveLink, SendLink
from headrace.transport.pickling import decode, encode
from headrace.units import parse_size

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

DEFAULT_CAPACITY = "256MB"
_LARGEST_CAPACITY = 1 << 60  # Counts in the arena have 63 bits.


def channel(capacity: float | str = DEFAULT_CAPACITY) -> tuple["Sender", "Receiver"]:
    """Return two ends that carry any picklable object between processes, with arrays through shared memory.

    `capacity` bounds the bytes that are sent and not yet received. Passing an end to a `multiprocessing.Process`
    moves it there.
    """
    size = parse_size(capacity, "capacity")
    with contextlib.ExitStack() as on_failure:
        try:
            near, far = map(on_failure.enter_context, socket.socketpair())
        except OSError as error:
            raise ChannelError(f"Cannot make a channel: {error}. Close others, or raise `ulimit -n`.") from error
        sender = on_failure.enter_context(Sender(near, size, movable=True))
        receiver = on_failure.enter_context(Receiver(far, movable=True))
        receiver._meet(math.inf)
        warn_of_fallback(sender.fallback_reason)
        on_failure.pop_all()
    return sender, receiver


class Sender(End[SendLink]):
    """The sending end of a channel, from `channel` or `connect`. Threads may share it.

    The constructor is internal. It takes over one end of a connected stream socket, does not wait for the peer, and
    leaves it to the caller to warn of `fallback_reason`.
    """

    def __init__(
        self, connection: socket.socket, capacity: int, *, cloudpickle: bool = False, movable: bool = False
    ) -> None:
        try:
            link = open_send_link(connection, min(capacity, _LARGEST_CAPACITY))
        except BaseException:
            connection.close()
            raise
        super().__init__(link, movable=movable)
        self._cloudpickle = cloudpickle

    def _options(self) -> dict[str, object]:
        return {"_cloudpickle": self._cloudpickle}

    def send(self, obj: object, timeout: float | None = None) -> None:
        """Send `obj`, which may be changed as soon as this returns. It waits while the channel is full.

        Raises TimeoutError, with nothing sent, and BrokenPipeError if the receiver has closed or died.
        """
        deadline = math.inf if timeout is None else deadline_after(timeout)
        message = encode(obj, self._cloudpickle)
        locked = True  # Ctrl-C can come between `acquire` and the note of its result.
        try:
            locked = self._lock.acquire(False)
            locked = locked or self._wait_for_lock(deadline)
            if not self._ready:
                self._get_ready()
            self._link.send(message, deadline)
            self._last_size = message[3]
        except BrokenPipeError:
            if self._over:  # Closed by another thread.
                raise self._unusable() from None
            raise
        finally:
            if locked:
                self._lock.release()
            if self._over:
                self._finish()

    def empty(self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: "DTypeLike" = float) -> "NDArray[Any]":
        """Return an array to fill, like `numpy.empty`, that `send` hands over uncopied. Do not use it after that."""
        import numpy as np

        try:
            one = np.empty((), dtype)  # NumPy settles what a dtype such as "U" or "(2,)f4" means.
            kind, lengths = one.dtype, np.broadcast_shapes(shape) + one.shape
            size = np.broadcast_to(one, lengths).nbytes
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot make an array of shape {shape!r} and dtype {dtype!r}: {error}") from error
        if kind.hasobject:
            raise UsageError(f"An array of dtype {kind} holds pointers, so it cannot be shared. Send an ordinary one.")
        try:
            with self._lock:
                if not self._ready:
                    self._get_ready()
                return self._link.empty(lengths, kind, size)
        finally:
            if self._over:
                self._finish()


class Receiver(End[ReceiveLink]):
    """The receiving end of a channel, from `channel` or `listen`. Threads may share it.

    The constructor is internal. It takes over one end of a connected stream socket and does not wait for the peer.
    `transport`, `fallback_reason` and `fileno` hold once the first message has arrived.
    """

    _met = False
    _wakers: frozenset[Callable[[], object]] = frozenset()  # One for each `arecv` that sleeps.

    def __init__(self, connection: socket.socket, *, movable: bool = False) -> None:
        super().__init__(Greeting(connection), movable=movable)

    def _meet(self, deadline: float) -> None:
        if isinstance(self._link, Greeting):
            self._link = self._link.open_receive_link(deadline)
        self._met = True

    def recv(self, timeout: float | None = None) -> Any:
        """Return the next object. Its arrays are the caller's to keep and to change.

        Raises TimeoutError, and EOFError after the last message of a sender that has closed or died.
        """
        deadline = math.inf if timeout is None else deadline_after(timeout)
        locked = True  # As in `send`.
        try:
            locked = self._lock.acquire(False)
            locked = locked or self._wait_for_lock(deadline)
            if not self._ready:
                self._get_ready()
            if not self._met:
                self._meet(deadline)
            data, buffers, self._last_size = self._link.receive(deadline)
        except EOFError:
            if self._over:  # Closed by another thread.
                raise self._unusable() from None
            raise
        finally:
            if locked:
                self._lock.release()
            if self._over:
                self._finish()
        return decode(data, buffers)

    async def arecv(self) -> Any:
        """Return the next object, under asyncio. Cancelling it loses no message."""
        while True:
            with contextlib.suppress(TimeoutError):
                return self.recv(0)
            await self._readable()

    async def _readable(self) -> None:
        import asyncio

        loop, event = asyncio.get_running_loop(), asyncio.Event()
        waker = functools.partial(loop.call_soon_threadsafe, event.set)
        descriptor = socket.dup(self.fileno())  # A loop allows one reader for each descriptor.
        self._wakers |= {waker}
        try:
            loop.add_reader(descriptor, event.set)
            if not self._over:
                await event.wait()
        finally:
            self._wakers -= {waker}
            loop.remove_reader(descriptor)
            socket.close(descriptor)

    def _finish(self) -> None:
        super()._finish()
        for waker in self._wakers if self._over == CLOSED else ():
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                waker()

    def fileno(self) -> int:
        """Return a descriptor for `select`, readable while a message waits or the sender is gone."""
        if self._over:
            raise self._unusable()
        return self._link.fileno()

    def __iter__(self) -> Iterator[Any]:
        """Yield every message, until the sender closes. If it dies instead, this raises EOFError."""
        with contextlib.suppress(EndOfChannel):
            while True:
                yield self.recv()
