"""The layout of a channel's shared file, as both ends see it, and the sender's allocator of its blocks.

    | words | returned[slot] | held[slot] | segment | gap | segment | gap | ...

The file is sparse and only grows, a segment at a time. A block is a run of pages in one segment, and has a slot in
the two tables while it is in use. Every word has one end that writes it, so there is no lock for a process to die in.
"""

import bisect
import contextlib
import os
from collections import deque
from typing import Any, NamedTuple

from headrace.system.shared_memory import PAGE, SharedMapping, fence, machine_bytes, punch
from headrace.transport.errors import ChannelError, no_memory
from headrace.transport.links import quiet_at_exit
from headrace.units import format_size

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

_IDLE_MARGIN_BYTES = 512 << 10
_SMALLEST_SEGMENT_BYTES = 16 << 20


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

    def __reduce__(self) -> tuple[object, ...]:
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
        self.idle_limit = capacity + _IDLE_MARGIN_BYTES
        head = SharedMapping(file.number, 0, HEAD_SIZE).view
        self.words = head[:PAGE].cast("q")
        self.returned = head[PAGE : PAGE + SLOTS]  # WARM or COLD, once the receiver is done with the block.
        self.held = head[PAGE + SLOTS :]  # 1 while the sender has an array in the block.
        self.mappings: dict[int, SharedMapping] = {}

    def __reduce__(self) -> tuple[object, ...]:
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
        """Return a new descriptor of the file and where these bytes lie in it, or None. Any thread may call it."""
        for segment, mapping in self.mappings.copy().items():
            if 0 <= address - mapping.address <= len(mapping.view) - size:
                with contextlib.suppress(OSError):
                    duplicate = os.dup(number := self.file.number)
                    if self.file.number == number:  # Or it has been closed, and the number may be another file's.
                        return duplicate, segment + address - mapping.address
                    os.close(duplicate)
        return None

    def discard_all_but(self, kept: list[tuple[int, int]]) -> None:
        """Give up the pages of every segment, apart from these sorted pairs of a start in the file and a size."""
        position = HEAD_SIZE
        for start, size in [*kept, (os.fstat(self.file.number).st_size, 0)]:
            if start > position:
                punch(self.file.number, position, start - position)
            position = max(position, start + size)

    def close(self) -> None:
        self.file.close()
        self.mappings = {}


class Extents:
    """Free ranges, in order and merged. The lowest that fits is taken, which keeps the pages in use few and cached."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        self.total = 0

    def add(self, start: int, size: int) -> None:
        ranges, stop = self.ranges, start + size
        first = last = bisect.bisect(ranges, (start, stop))
        if last < len(ranges) and ranges[last][0] == stop:
            stop = ranges[last][1]
            last += 1
        if first and ranges[first - 1][1] == start:
            first -= 1
            start = ranges[first][0]
        ranges[first:last] = [(start, stop)]
        self.total += size

    def take(self, size: int) -> int | None:
        for index, (start, stop) in enumerate(self.ranges):
            if stop - start >= size:
                self.ranges[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                self.total -= size
                return start
        return None

    def take_last(self, most: int) -> tuple[int, int]:
        """Take and return the start and size of up to `most` bytes from the top."""
        start, stop = self.ranges.pop()
        if stop - start > most:
            self.ranges.append((start, stop - most))
            start = stop - most
        self.total -= stop - start
        return start, stop - start


class Allocator:
    """The sender's record of the free parts of the arena. Reusing pages is several times faster than new ones.

    It is used under the sender's lock, apart from `dropped`, which any thread may append to.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._warm = Extents()  # Free, with pages.
        self._cold = Extents()  # Free, without.
        self._segments: list[tuple[int, int]] = []
        self._end = HEAD_SIZE
        self._blocks: dict[int, ArenaBlock] = {}
        self._holders: dict[int, int] = {}  # Only of blocks that both ends have held.
        self._free_slots: list[int] = []
        self._slots = 0
        self._collected = 0
        self.dropped: deque[int] = deque()  # Slots that the sender has let go of.

    def allocate(self, size: int) -> ArenaBlock:
        size = -(-size // PAGE) * PAGE
        # In a steady stream, the block that came back is the one that is wanted.
        returned = self._arena.returned
        marks = returned[: self._slots].tobytes()
        slot = marks.find(WARM)
        if slot >= 0 and (block := self._blocks[slot]).size == size and slot not in self._holders and not self.dropped:
            returned[slot] = 0
            self._collected += size
            self._arena.words[IDLE_LESS_RETURNED] = self._warm.total - self._collected
            fence()
            return block
        self._collect()
        if not self._free_slots and self._slots == SLOTS:
            raise ChannelError(f"The receiver keeps {SLOTS:,} arrays of this channel. Drop or copy some of them.")
        start = self._warm.take(size)
        if start is None:
            start = self._take_cold(size)
        self._trim(self._arena.idle_limit)
        if self._free_slots:
            slot = self._free_slots.pop()
        else:
            slot = self._slots
            self._slots += 1
        segment, segment_size = self._segment(start)
        block = self._blocks[slot] = ArenaBlock(slot, segment, segment_size, start - segment, size)
        return block

    def share(self, block: ArenaBlock) -> None:
        """Note that the receiver gets a block that the sender holds too. It is free when both have let go."""
        self._holders[block.slot] = 2

    def free(self, slot: int, *, warm: bool = True) -> None:
        if self._holders.pop(slot, 1) == 2:
            self._holders[slot] = 1
            return
        _, segment, _, offset, size = self._blocks.pop(slot)
        (self._warm if warm else self._cold).add(segment + offset, size)
        self._free_slots.append(slot)

    def discard_idle(self) -> None:
        self._collect()
        self._trim(0)

    def _collect(self) -> None:
        while self.dropped:
            self.free(self.dropped.popleft())
        returned = self._arena.returned
        marks = returned[: self._slots].tobytes()
        for mark in (WARM, COLD):
            slot = marks.find(mark)
            while slot >= 0:
                returned[slot] = 0
                if mark == WARM:
                    self._collected += self._blocks[slot].size
                self.free(slot, warm=mark == WARM)
                slot = marks.find(mark, slot + 1)
        fence()

    def _take_cold(self, size: int) -> int:
        # Idle pages that are too scattered to serve make way for the new ones, so the total does not creep up.
        self._trim(max(self._arena.idle_limit - size, 0))
        start = self._cold.take(size)
        if start is None:
            start = self._grow(size)
        mapping, offset = self._locate(start)
        try:
            mapping.populate(offset, size)
        except OSError as error:
            mapping.discard(offset, size)
            self._cold.add(start, size)
            raise no_memory(size, error) from error
        return start

    def _grow(self, size: int) -> int:
        """Add a segment and take `size` from its start. Doubling keeps mappings few, however many arrays are kept."""
        if size > machine_bytes():
            raise ChannelError(
                f"An array of {format_size(size)} is larger than this machine's memory. Send it in parts."
            )
        start = self._end
        try:
            segment_size = self._map(max(size, _SMALLEST_SEGMENT_BYTES, start - HEAD_SIZE))
        except ChannelError:
            segment_size = self._map(size)
        self._end = start + segment_size + PAGE  # The gap keeps free ranges from merging across segments.
        self._segments.append((start, segment_size))
        if segment_size > size:
            self._cold.add(start + size, segment_size - size)
        return start

    def _map(self, size: int) -> int:
        try:
            os.ftruncate(self._arena.file.number, self._end + size)
        except OSError as error:
            raise no_memory(size, error) from error
        self._arena.mappings.pop(self._end, None)  # Left by an attempt that Ctrl-C cut short.
        self._arena.mapping(self._end, size)
        return size

    def _trim(self, limit: int) -> None:
        while self._warm.total > limit:
            start, size = self._warm.take_last(-((limit - self._warm.total) // PAGE) * PAGE)
            mapping, offset = self._locate(start)
            mapping.discard(offset, size)
            self._cold.add(start, size)
        self._arena.words[IDLE_LESS_RETURNED] = self._warm.total - self._collected

    def _segment(self, start: int) -> tuple[int, int]:
        return self._segments[bisect.bisect(self._segments, (start + 1,)) - 1]

    def _locate(self, start: int) -> tuple[SharedMapping, int]:
        segment, size = self._segment(start)
        return self._arena.mapping(segment, size), start - segment
