"""The receiving half of the shared-memory transport."""

import contextlib
import os
import select
import socket
from collections.abc import Sequence
from time import monotonic
from typing import Any

from headrace.system.shared_memory import PAGE, SharedMapping, fence
from headrace.transport.arena import (
    CLOSED,
    COLD,
    IDLE_LESS_RETURNED,
    LENT_AT_CLOSE,
    RECEIVED,
    RECEIVER_STATE,
    RETURNED,
    SENDER_STATE,
    WAKE_AT,
    WARM,
    Arena,
    ArenaBlock,
    Descriptor,
)
from headrace.transport.errors import no_message, sender_ended
from headrace.transport.leases import lease
from headrace.transport.links import NO_SIGPIPE, Parting
from headrace.transport.shared import JUMP, RECORD, RECORD_SIZE, REFERENCE, STATES, SharedLink
from headrace.transport.waiting import seconds_until

_SPIN_SECONDS = 40e-6  # A few times what it costs to sleep and be woken.
_MOST_WAITS_BETWEEN_SPINS = 256


class _Returns:
    """Gives blocks back to the sender, from any thread, for as long as arrays outlive the channel."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.kept: dict[int, ArenaBlock] = {}
        self.reusable = True

    def __call__(self, block: ArenaBlock, mapping: SharedMapping) -> None:
        arena, (slot, _, _, offset, size) = self._arena, block
        words = arena.words
        self.kept.pop(slot, None)
        # A sender that sends no more never looks at its idle pages, so the limit on them is kept from this side too.
        room = arena.idle_limit - words[IDLE_LESS_RETURNED] - words[RETURNED]
        if arena.held[slot]:
            room = size
        elif words[SENDER_STATE] or words[RECEIVER_STATE] or not self.reusable or room < size // 4:
            room = 0
        if room < size:
            room -= room % PAGE
            mapping.discard(offset + room, size - room)
        if room:  # With only some of its pages, a block counts as whole, which errs on the safe side.
            words[RETURNED] += size
        fence()
        arena.returned[slot] = WARM if room else COLD

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kept": self.kept.copy()}


class SharedInlet(SharedLink):
    def __init__(self, connection: socket.socket, arena: Arena, bell: Descriptor, first: ArenaBlock) -> None:
        self._returns = _Returns(arena)
        self._received = 0
        self._woke_at = 0
        self._waits_until_spin = 0
        self._backoff = 0
        self._selectable: select.epoll | None = None
        super().__init__(connection, arena, bell, first)

    def _attach(self) -> None:
        super()._attach()
        self._poller.register(self._bell.number, select.POLLIN)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_selectable": None}

    def fileno(self) -> int:
        if self._selectable is None:
            selectable = select.epoll()
            selectable.register(self._bell.number, select.EPOLLIN)
            selectable.register(self._connection, select.EPOLLIN)
            self._selectable = selectable
        return self._selectable.fileno()

    def locate(self, address: int, size: int) -> tuple[int, int] | None:
        return self._arena.locate(address, size)

    def receive(self, deadline: float) -> tuple[bytes | memoryview, Sequence[Any], int]:
        events = self._poller.poll(0) or self._wait(deadline)
        if events[0][0] != self._bell.number and len(events) == 1:
            self._check_end()
        size, length, count = RECORD.unpack_from(self._records, self._position)
        while size == JUMP:
            self._jump()
            size, length, count = RECORD.unpack_from(self._records, self._position)
        start = self._position + RECORD_SIZE
        stop = start + length
        data: bytes | memoryview = self._records[start:stop].tobytes()
        # Whatever can fail comes before the record is consumed.
        references = self._references(stop, count) if count else ()
        # No call comes between these lines, so Ctrl-C cannot either.
        self._position = stop + count * REFERENCE.size if count else stop
        self._words[RECEIVED] = self._received = self._received + size + RECORD_SIZE
        os.read(self._bell.number, 8)  # It takes a lock in the kernel, which is the fence before the next line.
        if self._woke_at < self._words[WAKE_AT]:
            self._wake_sender()
        if not count:
            return data, (), size
        buffers = []
        for block, mapping, used in references:
            self._returns.kept[block.slot] = block
            buffers.append(lease(block, mapping, used, self._returns))
        return data or buffers.pop().data, buffers, size

    def _wake_sender(self) -> None:
        if self._woke_at < (wake_at := self._words[WAKE_AT]) <= self._received:
            with contextlib.suppress(OSError):
                self._connection.send(b"\0", NO_SIGPIPE)
            self._woke_at = wake_at

    def _references(self, start: int, count: int) -> list[tuple[ArenaBlock, SharedMapping, int]]:
        packed = self._records[start : start + count * REFERENCE.size]
        return [
            (ArenaBlock(slot, segment, segment_size, offset, size), self._arena.mapping(segment, segment_size), used)
            for slot, segment, segment_size, offset, size, used in REFERENCE.iter_unpack(packed)
        ]

    def _jump(self) -> None:
        ((block, _, _),) = self._references(self._position + RECORD_SIZE, 1)
        finished, self._block, self._records, self._position = self._block, block, self._arena.view(block), 0
        self._returns(finished, self._arena.mapping(finished.segment, finished.segment_size))

    def _wait(self, deadline: float) -> list[tuple[int, int]]:
        """Spins for a moment if that has been catching messages, and then sleeps."""
        poll = self._poller.poll
        if self._waits_until_spin:
            self._waits_until_spin -= 1
        elif (now := monotonic()) < deadline:
            stop = now + _SPIN_SECONDS
            while monotonic() < stop:
                if events := poll(0):
                    self._backoff = 0
                    return events
            self._waits_until_spin = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MOST_WAITS_BETWEEN_SPINS)
        self._wake_sender()  # In case Ctrl-C cut the last `receive` short.
        while not (events := poll(1000 * seconds_until(deadline))):
            if monotonic() >= deadline:
                raise no_message()
        return events

    def _check_end(self) -> None:
        """The socket has hung up. The last message may have rung the bell since the look at it."""
        if len(self._poller.poll(0)) == 1:
            self._discard_leftovers()
            raise sender_ended(cleanly=self._words[SENDER_STATE] == CLOSED)

    def _discard_leftovers(self) -> None:
        """With the sender gone, one kept array would hold on to the whole arena, so all else is given up."""
        hung_up = any(number != self._bell.number and event & select.POLLHUP for number, event in self._poller.poll(0))
        if not hung_up or self._words[LENT_AT_CLOSE] or not self._returns.reusable:
            return
        self._returns.reusable = False
        kept = sorted((block.segment + block.offset, block.size) for block in self._returns.kept.copy().values())
        self._arena.discard_all_but(kept)

    def close(self, parting: Parting) -> None:
        try:
            if parting is not Parting.FORGET:
                self._words[RECEIVER_STATE] = STATES[parting]
                self._discard_leftovers()
        finally:
            if self._selectable:
                self._selectable.close()
            super().close(parting)
