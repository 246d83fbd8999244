"""The shared-memory transport: a link for each end, and what the two have in common.

    sender --- records, in a chain of blocks ---> receiver      each a pickle, and the blocks that hold its buffers
           --- a doorbell, for each record ----->               so the receiver sleeps, and misses nothing
           <-- a mark for each block returned ---               in the arena's table
           <-- a byte on the socket -------------               when a sleeping sender has room again

A record counts only once its doorbell has rung, so a sender that dies leaves no torn message. The socket hangs up when
either process ends, however it ends.
"""

import contextlib
import os
import select
import socket
import struct
import weakref
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from headrace.system.shared_memory import ONE, PAGE, SharedMapping, fence, resident_bytes
from headrace.transport.arena import (
    ABANDONED,
    CLOSED,
    COLD,
    IDLE_LESS_RETURNED,
    LENT_AT_CLOSE,
    OPEN,
    RECEIVED,
    RECEIVER_STATE,
    RETURNED,
    SENDER_STATE,
    WAKE_AT,
    WARM,
    Allocator,
    Arena,
    ArenaBlock,
    Descriptor,
)
from headrace.transport.errors import no_message, no_room, receiver_ended, sender_ended
from headrace.transport.leases import lease
from headrace.transport.links import NO_SIGPIPE, CloseMode, hang_up, seconds_until, stop_reading
from headrace.transport.pickling import SMALLEST_BUFFER, Buffer, Message, copy_into

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The message's size, the bytes of pickle that follow, and the count of references after those. With no pickle in the
# record, the last reference holds it.
RECORD = struct.Struct("<QII")
RECORD_SIZE = RECORD.size
REFERENCE = struct.Struct("<6Q")  # A block, and the bytes used in it.
JUMP = 0  # As a size: the chain goes on in the block that the one reference names.

STATES = {CloseMode.CLOSE: CLOSED, CloseMode.ABANDON: ABANDONED}

_CHAIN_BLOCK_BYTES = 128 << 10
_LONGEST_INLINE_BYTES = 32 << 10
_JUMP_SIZE = RECORD_SIZE + REFERENCE.size
_SPIN_SECONDS = 40e-6  # A few times what it costs to sleep and be woken.
_MOST_WAITS_BETWEEN_SPINS = 256


class SharedLink:
    fallback_reason: str | None = None

    def __init__(self, connection: socket.socket, arena: Arena, doorbell: Descriptor, first: ArenaBlock) -> None:
        self._connection = connection
        self._arena = arena
        self._doorbell = doorbell
        self._block = first  # Where the next record is.
        self._position = 0
        self._attach()

    def _attach(self) -> None:
        """Make what belongs to one process."""
        self._connection.setblocking(False)
        self._connection.set_inheritable(False)
        self._words = self._arena.words
        self._records = self._arena.view(self._block)
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_words", "_records", "_poller")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._attach()

    def arena_bytes(self) -> int:
        try:
            return resident_bytes(self._arena.file.number)
        except OSError:  # Closed.
            return 0

    def settled(self) -> bool:
        return True

    def interrupt(self) -> None:
        stop_reading(self._connection)

    def close(self, close_mode: CloseMode) -> None:
        hang_up(self._connection, close_mode)
        self._doorbell.close()
        self._arena.close()
        del self._records, self._words


class SharedSendLink(SharedLink):
    """The sending half, which allocates the blocks and writes the records."""

    def __init__(self, connection: socket.socket, arena: Arena, doorbell: Descriptor) -> None:
        self._allocator = Allocator(arena)
        self.first = self._allocator.allocate(_CHAIN_BLOCK_BYTES)
        self._sent = 0
        self._room_until = arena.capacity  # `_sent` may grow to this without a look at the receiver's count.
        self._lent = 0
        # By address, the arrays from `empty` that have not been sent, with their blocks and sizes.
        self._unsent: dict[int, tuple[ArenaBlock, int, weakref.ref[NDArray[Any]]]] = {}
        super().__init__(connection, arena, doorbell, self.first)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_unsent": {}}

    def send(self, message: Message, deadline: float) -> None:
        pieces, buffers, length, size = message
        if self._poller.poll(0):
            self._hear_receiver()
        sent = self._sent + size + RECORD_SIZE
        if sent > self._room_until:
            self._wait_for_room(size + RECORD_SIZE, deadline)
        if buffers or length > _LONGEST_INLINE_BYTES:
            self._send_with_blocks(message, sent)
            return
        stop = self._position + RECORD_SIZE + length
        if stop + _JUMP_SIZE > len(self._records):
            stop = self._jump(RECORD_SIZE + length)
        self._records[self._position : stop] = RECORD.pack(size, length, 0) + b"".join(pieces)
        # No call comes between these lines, so Ctrl-C cannot either.
        self._position, self._sent = stop, sent
        os.write(self._doorbell.number, ONE)

    def _send_with_blocks(self, message: Message, sent: int) -> None:
        pieces, buffers, length, size = message
        inline = b"".join(pieces) if length <= _LONGEST_INLINE_BYTES else b""
        filled: list[ArenaBlock] = []
        handed_over: dict[int, Buffer] = {}
        references = []
        try:
            for buffer in buffers:
                address = self._unsent_address(buffer) if self._unsent else None
                if address is None or address in handed_over:
                    filled.append(block := self._allocator.allocate(buffer.nbytes))
                    copy_into(self._arena.view(block)[: buffer.nbytes], buffer)
                else:
                    block, handed_over[address] = self._unsent[address][0], buffer
                references.append(REFERENCE.pack(*block, buffer.nbytes))
            if not inline:
                filled.append(block := self._allocator.allocate(length))
                view, start = self._arena.view(block), 0
                for piece in pieces:
                    copy_into(view[start : (start := start + len(piece))], piece)
                references.append(REFERENCE.pack(*block, length))
            record = b"".join([RECORD.pack(size, len(inline), len(references)), inline, *references])
            stop = self._position + len(record)
            if stop + _JUMP_SIZE > len(self._records):
                stop = self._jump(len(record))
        except BaseException:
            for block in filled:
                self._allocator.free(block.slot)
            raise
        for address, buffer in handed_over.items():
            self._hand_over(address, buffer)
        self._records[self._position : stop] = record
        self._position, self._sent = stop, sent
        os.write(self._doorbell.number, ONE)

    def _jump(self, length: int) -> int:
        """Move the chain to a block with room for a record, and return where that record will stop."""
        block = self._allocator.allocate(max(_CHAIN_BLOCK_BYTES, length + _JUMP_SIZE))
        records = self._arena.view(block)
        jump = RECORD.pack(JUMP, 0, 1) + REFERENCE.pack(*block, 0)
        self._records[self._position : self._position + _JUMP_SIZE] = jump
        self._block, self._records, self._position = block, records, 0
        return length

    def _wait_for_room(self, charge: int, deadline: float) -> None:
        words, capacity = self._words, self._arena.capacity
        # A message that is larger than the capacity waits for all before it.
        needed = min(self._sent + charge - capacity, self._sent)
        while words[RECEIVED] < needed:
            # The receiver writes its count and then reads this, so one of the two sees the other's write.
            words[WAKE_AT] = needed
            fence()
            if words[RECEIVED] >= needed:
                break
            if self._poller.poll(1000 * seconds_until(deadline)):
                self._hear_receiver()
            elif monotonic() >= deadline:
                raise no_room(charge, self._sent - words[RECEIVED], capacity)
        self._room_until = words[RECEIVED] + capacity

    def _hear_receiver(self) -> None:
        try:
            if self._connection.recv(4096):
                return
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        raise receiver_ended(cleanly=self._words[RECEIVER_STATE] == CLOSED)

    def empty(self, shape: tuple[int, ...], dtype: Any, size: int) -> "NDArray[Any]":
        import numpy as np

        if size < SMALLEST_BUFFER:
            return np.empty(shape, dtype)
        block = self._allocator.allocate(size)
        mapping = self._arena.mapping(block.segment, block.segment_size)
        self._arena.held[block.slot] = 1
        self._lent += 1
        array: NDArray[Any] = np.ndarray(shape, dtype, lease(block, mapping, size, self._let_go))
        self._unsent[mapping.address + block.offset] = (block, size, weakref.ref(array))
        return array

    def _unsent_address(self, buffer: Buffer) -> int | None:
        """Return a buffer's address if it is the whole of an array from `empty`. A part is copied like any other."""
        if isinstance(buffer, memoryview) or not buffer.flags.c_contiguous:
            return None
        address: int = buffer.ctypes.data
        entry = self._unsent.get(address)
        return address if entry and entry[1] == buffer.nbytes else None

    def _hand_over(self, address: int, buffer: Buffer) -> None:
        block, _, original = self._unsent.pop(address)
        self._allocator.share(block)
        # A later write would change what the receiver has, so it is made to fail.
        for array in (buffer, getattr(buffer, "base", None), original()):
            if hasattr(array, "flags"):
                array.flags.writeable = False  # type: ignore[union-attr]

    def _let_go(self, block: ArenaBlock, mapping: SharedMapping) -> None:
        """Free the block of an array from `empty`, now that the sender's last view is gone. Any thread may call it."""
        arena = self._arena
        unsent = self._unsent.pop(mapping.address + block.offset, None)
        arena.held[block.slot] = 0
        self._lent -= 1
        if arena.words[SENDER_STATE] == OPEN:
            self._allocator.dropped.append(block.slot)
        elif unsent:
            mapping.discard(block.offset, block.size)

    def close(self, close_mode: CloseMode) -> None:
        try:
            if close_mode is not CloseMode.FORGET:
                self._words[LENT_AT_CLOSE] = self._lent
                self._words[SENDER_STATE] = STATES[close_mode]
                self._allocator.discard_idle()
        finally:
            super().close(close_mode)


class _Returns:
    """The callback that gives blocks back to the sender, from any thread, even after the channel has closed."""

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

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "kept": self.kept.copy()}


class SharedReceiveLink(SharedLink):
    """The receiving half, which reads the records and lends their blocks to the arrays that it returns."""

    def __init__(self, connection: socket.socket, arena: Arena, doorbell: Descriptor, first: ArenaBlock) -> None:
        self._returns = _Returns(arena)
        self._received = 0
        self._woke_at = 0
        self._waits_until_spin = 0
        self._backoff = 0
        self._selectable: select.epoll | None = None
        super().__init__(connection, arena, doorbell, first)

    def _attach(self) -> None:
        super()._attach()
        self._poller.register(self._doorbell.number, select.POLLIN)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_selectable": None}

    def fileno(self) -> int:
        if self._selectable is None:
            selectable = select.epoll()
            selectable.register(self._doorbell.number, select.EPOLLIN)
            selectable.register(self._connection, select.EPOLLIN)
            self._selectable = selectable
        return self._selectable.fileno()

    def locate(self, address: int, size: int) -> tuple[int, int] | None:
        return self._arena.locate(address, size)

    def receive(self, deadline: float) -> tuple[bytes | memoryview, Sequence[object], int]:
        events = self._poller.poll(0) or self._wait(deadline)
        if events[0][0] != self._doorbell.number and len(events) == 1:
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
        os.read(self._doorbell.number, 8)  # It takes a lock in the kernel, which is the fence before the next line.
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
        """Spin for a moment if that has been catching messages, and then sleep."""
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
        """Raise EOFError after the socket has hung up, unless a last message has rung the doorbell meanwhile."""
        if len(self._poller.poll(0)) == 1:
            self._discard_leftovers()
            raise sender_ended(cleanly=self._words[SENDER_STATE] == CLOSED)

    def _discard_leftovers(self) -> None:
        """Free all but the kept arrays once the sender is gone, since one array would hold on to the whole arena."""
        hung_up = any(
            number != self._doorbell.number and event & select.POLLHUP for number, event in self._poller.poll(0)
        )
        if not hung_up or self._words[LENT_AT_CLOSE] or not self._returns.reusable:
            return
        self._returns.reusable = False
        kept = sorted((block.segment + block.offset, block.size) for block in self._returns.kept.copy().values())
        self._arena.discard_all_but(kept)

    def close(self, close_mode: CloseMode) -> None:
        try:
            if close_mode is not CloseMode.FORGET:
                self._words[RECEIVER_STATE] = STATES[close_mode]
                self._discard_leftovers()
        finally:
            if self._selectable:
                self._selectable.close()
            super().close(close_mode)
