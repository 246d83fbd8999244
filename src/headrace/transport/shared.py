"""What the two ends of the shared-memory transport have in common.

    sender --- records, in a chain of blocks ---> receiver      each a pickle, and the blocks that hold its buffers
           --- the bell, one count a record ---->               so the receiver sleeps, and misses nothing
           <-- a mark for each block returned ---               in the arena's table
           <-- a byte on the socket -------------               when a sleeping sender has room again

A record counts only once its bell has rung, so a sender that dies leaves no torn message. The socket hangs up when
either process ends, however it ends.
"""

import select
import socket
import struct
from typing import Any

from headrace.system.shared_memory import resident_bytes
from headrace.transport.arena import ABANDONED, CLOSED, Arena, ArenaBlock, Descriptor
from headrace.transport.links import Parting, hang_up, stop_reading

# The message's size, the bytes of pickle that follow, and the count of references after those. With no pickle in the
# record, the last reference holds it.
RECORD = struct.Struct("<QII")
RECORD_SIZE = RECORD.size
REFERENCE = struct.Struct("<6Q")  # A block, and the bytes used in it.
JUMP = 0  # As a size: the chain goes on in the block that the one reference names.

STATES = {Parting.CLOSE: CLOSED, Parting.ABANDON: ABANDONED}


class SharedLink:
    fallback_reason: str | None = None

    def __init__(self, connection: socket.socket, arena: Arena, bell: Descriptor, first: ArenaBlock) -> None:
        self._connection = connection
        self._arena = arena
        self._bell = bell
        self._block = first  # Where the next record is.
        self._position = 0
        self._attach()

    def _attach(self) -> None:
        """Makes what belongs to one process."""
        self._connection.setblocking(False)
        self._connection.set_inheritable(False)
        self._words = self._arena.words
        self._records = self._arena.view(self._block)
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_words", "_records", "_poller")}

    def __setstate__(self, state: dict[str, Any]) -> None:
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

    def close(self, parting: Parting) -> None:
        hang_up(self._connection, parting)
        self._bell.close()
        self._arena.close()
        del self._records, self._words
