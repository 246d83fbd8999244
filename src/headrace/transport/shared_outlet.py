"""The sending half of the shared-memory transport."""

import os
import socket
import weakref
from time import monotonic
from typing import TYPE_CHECKING, Any

from headrace.system.shared_memory import ONE, SharedMapping, fence
from headrace.transport.allocator import Allocator
from headrace.transport.arena import (
    CLOSED,
    LENT_AT_CLOSE,
    OPEN,
    RECEIVED,
    RECEIVER_STATE,
    SENDER_STATE,
    WAKE_AT,
    Arena,
    ArenaBlock,
    Descriptor,
)
from headrace.transport.errors import no_room, receiver_ended
from headrace.transport.leases import lease
from headrace.transport.links import Parting
from headrace.transport.pickling import SMALLEST_BUFFER, Buffer, Message, copy_into
from headrace.transport.shared import JUMP, RECORD, RECORD_SIZE, REFERENCE, STATES, SharedLink
from headrace.transport.waiting import seconds_until

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHAIN_BLOCK = 128 << 10
_LONGEST_INLINE_PICKLE = 32 << 10
_JUMP_SIZE = RECORD_SIZE + REFERENCE.size


class SharedOutlet(SharedLink):
    def __init__(self, connection: socket.socket, arena: Arena, bell: Descriptor) -> None:
        self._allocator = Allocator(arena)
        self.first = self._allocator.allocate(_CHAIN_BLOCK)
        self._sent = 0
        self._room_until = arena.capacity  # `_sent` may grow to this without a look at the receiver's count.
        self._lent = 0
        # By address, the arrays from `empty` that have not been sent, with their blocks and sizes.
        self._unsent: dict[int, tuple[ArenaBlock, int, weakref.ref[NDArray[Any]]]] = {}
        super().__init__(connection, arena, bell, self.first)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unsent": {}}

    def send(self, message: Message, deadline: float) -> None:
        pieces, buffers, length, size = message
        if self._poller.poll(0):
            self._hear_receiver()
        sent = self._sent + size + RECORD_SIZE
        if sent > self._room_until:
            self._wait_for_room(size + RECORD_SIZE, deadline)
        if buffers or length > _LONGEST_INLINE_PICKLE:
            self._send_with_blocks(message, sent)
            return
        stop = self._position + RECORD_SIZE + length
        if stop + _JUMP_SIZE > len(self._records):
            stop = self._jump(RECORD_SIZE + length)
        self._records[self._position : stop] = RECORD.pack(size, length, 0) + b"".join(pieces)
        # No call comes between these lines, so Ctrl-C cannot either.
        self._position, self._sent = stop, sent
        os.write(self._bell.number, ONE)

    def _send_with_blocks(self, message: Message, sent: int) -> None:
        pieces, buffers, length, size = message
        inline = b"".join(pieces) if length <= _LONGEST_INLINE_PICKLE else b""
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
        os.write(self._bell.number, ONE)

    def _jump(self, length: int) -> int:
        """Moves the chain to a block with room for a record, and returns where that record will stop."""
        block = self._allocator.allocate(max(_CHAIN_BLOCK, length + _JUMP_SIZE))
        records = self._arena.view(block)
        jump = RECORD.pack(JUMP, 0, 1) + REFERENCE.pack(*block, 0)
        self._records[self._position : self._position + _JUMP_SIZE] = jump
        self._block, self._records, self._position = block, records, 0
        return length

    def _wait_for_room(self, charge: int, deadline: float) -> None:
        words, capacity = self._words, self._arena.capacity
        needed = min(
            self._sent + charge - capacity, self._sent
        )  # One larger than the capacity waits for all before it.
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
        """The address of a buffer that is the whole of an array from `empty`. Its parts are copied like any other."""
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
        """The sender's last view of an array from `empty` is gone. Runs in any thread."""
        arena = self._arena
        unsent = self._unsent.pop(mapping.address + block.offset, None)
        arena.held[block.slot] = 0
        self._lent -= 1
        if arena.words[SENDER_STATE] == OPEN:
            self._allocator.dropped.append(block.slot)
        elif unsent:
            mapping.discard(block.offset, block.size)

    def close(self, parting: Parting) -> None:
        try:
            if parting is not Parting.FORGET:
                self._words[LENT_AT_CLOSE] = self._lent
                self._words[SENDER_STATE] = STATES[parting]
                self._allocator.discard_idle()
        finally:
            super().close(parting)
