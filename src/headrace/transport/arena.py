"""The layout of a channel's shared file, as both ends see it.

    | words | returned[slot] | held[slot] | segment | gap | segment | gap | ...

The file is sparse and only grows, a segment at a time. A block is a run of pages in one segment, and has a slot in
the two tables while it is in use. Every word has one end that writes it, so there is no lock for a process to die in.
"""

import contextlib
import os
from typing import Any, NamedTuple

from headrace.system.finalizers import quiet_at_exit
from headrace.system.shared_memory import PAGE, SharedMapping, punch
from headrace.transport.errors import no_memory

SLOTS = 8 << 20
HEAD_SIZE = PAGE + 2 * SLOTS

# The words, by index. Those that change often have a cache line of their own.
SENDER_STATE, RECEIVER_STATE, LENT_AT_CLOSE = 0, 1, 2
WAKE_AT = 16  # The sender sleeps until RECEIVED reaches this.
RECEIVED = 32  # Bytes of messages, ever.
RETURNED = 48  # Bytes of blocks that the receiver returned with their pages, ever.
IDLE_LESS_RETURNED = 64  # The sender's half of the count of idle bytes.

OPEN, CLOSED, ABANDONED = 0, 1, 2  # The state of an end. A killed one stays open.
WARM, COLD = 1, 2  # A block is returned with its pages, or without.

_IDLE_MARGIN = 512 << 10


class ArenaBlock(NamedTuple):
    slot: int
    segment: int  # Where the segment starts in the file.
    segment_size: int
    offset: int  # Within the segment.
    size: int


class Descriptor:
    """A file descriptor that is closed at most once, and that travels with an end to a child process."""

    def __init__(self, number: int) -> None:
        self.number = number

    def close(self) -> None:
        number, self.number = self.number, -1
        if number >= 0:
            os.close(number)

    __del__ = quiet_at_exit(close)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _adopt, (DupFd(self.number),)


def _adopt(duplicate: Any) -> Descriptor:
    number = duplicate.detach()
    os.set_inheritable(number, False)
    return Descriptor(number)


class Arena:
    """One process's view of the file. What is mapped stays valid after the descriptor is closed."""

    def __init__(self, file: Descriptor, capacity: int) -> None:
        self.file = file
        self.capacity = capacity
        self.idle_limit = capacity + _IDLE_MARGIN
        head = SharedMapping(file.number, 0, HEAD_SIZE).view
        self.words = head[:PAGE].cast("q")
        self.returned = head[PAGE : PAGE + SLOTS]  # WARM or COLD, once the receiver is done with the block.
        self.held = head[PAGE + SLOTS :]  # 1 while the sender has an array in the block.
        self.mappings: dict[int, SharedMapping] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.file, self.capacity)

    def mapping(self, segment: int, size: int) -> SharedMapping:
        mapping = self.mappings.get(segment)
        if mapping is None:
            try:
                mapping = self.mappings[segment] = SharedMapping(self.file.number, segment, size)
            except OSError as error:
                raise no_memory(size, error) from error
        return mapping

    def view(self, block: ArenaBlock) -> memoryview:
        _, segment, segment_size, offset, size = block
        return self.mapping(segment, segment_size).view[offset : offset + size]

    def locate(self, address: int, size: int) -> tuple[int, int] | None:
        """From any thread: a new descriptor of the file, and where these bytes are in it, if they are."""
        for segment, mapping in self.mappings.copy().items():
            if 0 <= address - mapping.address <= len(mapping.view) - size:
                with contextlib.suppress(OSError):
                    duplicate = os.dup(number := self.file.number)
                    if self.file.number == number:  # Or it has been closed, and the number may be another file's.
                        return duplicate, segment + address - mapping.address
                    os.close(duplicate)
        return None

    def discard_all_but(self, kept: list[tuple[int, int]]) -> None:
        """Gives up the pages of every segment, apart from these sorted pairs of a start in the file and a size."""
        position = HEAD_SIZE
        for start, size in [*kept, (os.fstat(self.file.number).st_size, 0)]:
            if start > position:
                punch(self.file.number, position, start - position)
            position = max(position, start + size)

    def close(self) -> None:
        self.file.close()
        self.mappings = {}
