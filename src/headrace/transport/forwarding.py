"""Passes arrays that one channel has brought on to another process, where they lie, with no copy.

    forwarder --- descriptors of the arenas, on a socket ---> guest     who maps each array privately, so the
              --- Envelope: a pickle, with ArenaSpans ------->          original survives whatever it does
              <-- Envelope: the reply, with Unchanged --------          for arrays that come back as they went
              <-- Left ---------------------------------------          it has dropped or copied all it was shown

The forwarder holds the originals until then, so their blocks cannot be reused under the guest.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from headrace.system import shared_memory
from headrace.system.shared_memory import PAGE, PrivatePages
from headrace.transport.channel import Receiver
from headrace.transport.links import NO_SIGPIPE
from headrace.transport.pickling import Buffer, Encoded, Message, decode, encode, numpy, sendable
from headrace.transport.shared import SharedReceiveLink

_SMALLEST_BYTES = 1 << 20  # Below this, a copy costs less than a mapping.
_MOST_ARRAYS = 32  # Arrays in one message, each of which takes a descriptor for a moment.
_FAULT_AROUND_BYTES = 64 << 10  # What Linux maps around a fault.
_COPIES_PER_WRITE = 6  # A page that is copied by a fault costs about this many copied in bulk.


class ArenaSpan(NamedTuple):
    start: int
    size: int


class Unchanged(NamedTuple):
    number: int  # Among the message's spans.


class Envelope(NamedTuple):
    pickled: bytes
    buffers: Sequence[Any]  # Each is data, an ArenaSpan or an Unchanged.
    may_return: bool = False


class Left(NamedTuple):
    costly: bool  # Whether it wrote or kept so much that a copy would have been cheaper.


class ForwardingRefused(NamedTuple):
    """The answer to an envelope whose arrays cannot be mapped. Nothing follows it."""

    why: str


class Forwarded:
    """One message on the forwarder's side. Send `message`. If it has `originals`, keep it until the guest has left.

    Arrays come back uncopied only with `may_return`, since they may then share memory with the forwarder's others.
    """

    def __init__(self, obj: object, sources: Iterable[Receiver], side: socket.socket, *, may_return: bool) -> None:
        message = pieces, buffers, length, size = encode(obj, True)
        self.message: object = Encoded(message)
        self.originals: list[Buffer] = []
        if size - length < max(_SMALLEST_BYTES, 2 * length):  # In an envelope, the pickle is copied again.
            return
        with contextlib.ExitStack() as stack:
            sources, descriptors, parts = list(sources), list[int](), list[Any]()
            for buffer in buffers:
                if len(descriptors) < _MOST_ARRAYS and (found := _find(buffer, sources)):
                    stack.callback(os.close, found[0])
                    descriptors.append(found[0])
                    parts.append(ArenaSpan(found[1], buffer.nbytes))
                else:
                    parts.append(sendable(buffer))
            if descriptors and _send_descriptors(side, descriptors):
                self.message = Envelope(b"".join(pieces), parts, may_return)
                self.originals = [
                    each for each, part in zip(buffers, parts, strict=True) if isinstance(part, ArenaSpan)
                ]
        for original in self.originals:  # What a process has not mapped is missing from its count of memory.
            _as_bytes(original)[::_FAULT_AROUND_BYTES].max()

    def open(self, reply: Any) -> Any:
        if not isinstance(reply, Envelope):
            return reply
        parts = [_as_bytes(self.originals[x.number]) if isinstance(x, Unchanged) else x for x in reply.buffers]
        return decode(reply.pickled, parts)


class Visit:
    """One envelope on the guest's side. Raises OSError if its arrays cannot be mapped."""

    def __init__(self, envelope: Envelope, side: socket.socket) -> None:
        self._pickled, self._may_return, self._parts = envelope.pickled, envelope.may_return, list(envelope.buffers)
        self._pages: list[PrivatePages] = []
        self._written = 0
        places = [at for at, part in enumerate(self._parts) if isinstance(part, ArenaSpan)]
        descriptors = socket.recv_fds(side, 1, len(places))[1]
        try:
            if len(descriptors) != len(places):
                raise OSError("their descriptors did not arrive, as when `ulimit -n` is reached")
            if why := shared_memory.private_pages_obstacle():
                raise OSError(why)
            for at, descriptor in zip(places, descriptors, strict=True):
                pages, view = PrivatePages.map(descriptor, *self._parts[at])
                self._pages.append(pages)
                self._parts[at] = view
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._views = [self._parts[at] for at in places]  # While these live, no other array can have their addresses.
        _visits.add(self)

    def open(self) -> Any:
        return decode(self._pickled, [_as_bytes(x) if isinstance(x, memoryview) else x for x in self._parts])

    def wrap(self, reply: object) -> object:
        """Return what to send for the reply."""
        message: Message = encode(reply, True)
        pieces, buffers, _, _ = message
        written = [_written(pages) for pages in self._pages]
        self._written = sum(written)
        unchanged = {
            (pages.address, pages.size): Unchanged(number)
            for number, pages in enumerate(self._pages)
            if self._may_return and not written[number]
        }
        parts = [unchanged.get((_address(buffer), buffer.nbytes)) or sendable(buffer) for buffer in buffers]
        if any(isinstance(part, Unchanged) for part in parts):
            return Envelope(b"".join(pieces), parts)
        return Encoded(message)

    def leave(self) -> Left:
        """Let go of the forwarder's arrays. Call it once the request and the reply have been dropped."""
        self._parts, self._views = [], []
        copied = self._written + self.detach()
        _visits.discard(self)
        return Left(_COPIES_PER_WRITE * copied > sum(pages.size for pages in self._pages))

    def detach(self) -> int:
        return sum(pages.size for pages in self._pages if pages.detach())


def is_visiting() -> bool:
    return bool(_visits)


def _written(pages: PrivatePages) -> int:
    try:
        return pages.written()
    except OSError:  # As when the function has used up the descriptors.
        return pages.size


def _as_bytes(buffer: Buffer) -> Any:
    return numpy().ndarray(buffer.nbytes, "u1", buffer)


def _address(buffer: Buffer) -> int:
    """Return a buffer's address, or zero if it is small or not in one piece."""
    if buffer.nbytes < _SMALLEST_BYTES or not (isinstance(buffer, memoryview) or buffer.flags.c_contiguous):
        return 0
    return int(_as_bytes(buffer).__array_interface__["data"][0])


def _find(buffer: Buffer, sources: Iterable[Receiver]) -> tuple[int, int] | None:
    if not (address := _address(buffer)) or address % PAGE:
        return None
    links = (source._link for source in sources if isinstance(source._link, SharedReceiveLink))
    return next(filter(None, (link.locate(address, buffer.nbytes) for link in links)), None)


def _send_descriptors(side: socket.socket, descriptors: list[int]) -> bool:
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))
    try:
        side.sendmsg([b"\0"], [rights], NO_SIGPIPE)
    except OSError:  # A copy needs none. If the guest has gone, sending that will say so.
        return False
    return True


def _before_fork() -> None:
    """Copy the forwarded arrays, since the child may outlive the visit."""
    for visit in _visits.copy():
        visit.detach()


_visits: set[Visit] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
