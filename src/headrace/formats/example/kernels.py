"""The wire format of `tf.train.Example`, and the frames that TFRecord puts round each message.

An Example's field 1 holds a map, whose entries each have a name (field 1) and a Feature (field 2). A Feature holds one
list, and the number of that field is the list's kind. The list's field 1 has the values, and numbers may be packed.

A frame is the message's length in 8 bytes, a checksum of those, the message, and a checksum of that. Each checksum is
a CRC-32C that has been rotated and offset.
"""

from typing import Any

import numpy as np

from headrace.formats.arrayrecord.primitives import kernel
from headrace.jit.addresses import at, copy_bytes
from headrace.jit.compiler import inline

BYTES, FLOATS, INTEGERS = 1, 2, 3
HEADER_BYTES, FRAME_BYTES = 12, 16
MOST_FEATURES, NAME_BYTES, SLOTS = 10_000, 1 << 20, 1 << 15
MALFORMED, SEQUENCE, TOO_MANY, BAD_LENGTH, BAD_CONTENT = 1, 2, 3, 4, 5
KINDS, FEWEST, MOST, SIZE, TALLIES = 0, 1, 2, 3, 4  # What a survey keeps of each feature. KINDS is a set of bits.


def _crc_tables() -> Any:
    tables = np.empty((8, 256), np.uint32)
    crc = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * np.uint32(0x82F63B78)
        table[:] = crc
    return tables.ravel()


CRC_TABLES = _crc_tables()


@inline
def _checksum(tables: Any, start: int, stop: int) -> Any:
    """Return the masked CRC-32C of the bytes between two addresses."""
    crc: Any = 0xFFFFFFFF
    while start + 8 <= stop:
        word, crc = at(start, np.int64)[0] ^ crc, 0
        for byte in range(8):
            crc ^= tables[np.uint64(256 * (7 - byte) + (word >> 8 * byte & 255))]
        start += 8
    for place in range(start, stop):
        crc = crc >> 8 ^ tables[(crc ^ at(place, np.uint8)[0]) & 255]
    crc ^= 0xFFFFFFFF
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


@kernel
def find_frames(tables: Any, base: int, size: int, bounds: Any) -> tuple[int, int, int]:
    """Check the whole frames in `size` bytes, as many as `bounds` has room for, and note where each starts and stops.

    Return their number, the fault of the next, and the size of the next if it is only partly there.
    """
    place = bounds[0] = 0
    for count in range(len(bounds) - 1):
        if place + HEADER_BYTES > size:
            return count, 0, 0
        start, length = base + place + HEADER_BYTES, at(base + place, np.int64)[0]
        if _checksum(tables, base + place, start - 4) != at(start - 4, np.uint32)[0] or not 0 <= length < 1 << 62:
            return count, BAD_LENGTH, 0
        if place + length + FRAME_BYTES > size:
            return count, 0, length + FRAME_BYTES
        if _checksum(tables, start, start + length) != at(start + length, np.uint32)[0]:
            return count, BAD_CONTENT, 0
        place = bounds[count + 1] = place + length + FRAME_BYTES
    return len(bounds) - 1, 0, 0


@kernel
def seal_frames(tables: Any, starts: Any, stops: Any) -> None:
    """Write the frame round each message, given the addresses between which it lies."""
    for row in range(len(starts)):
        start, stop = starts[row], stops[row]
        at(start - HEADER_BYTES, np.int64)[0] = stop - start
        at(start - 4, np.uint32)[0] = _checksum(tables, start - HEADER_BYTES, start - 4)
        at(stop, np.uint32)[0] = _checksum(tables, start, stop)


@inline
def _varint(place: int, stop: int) -> tuple[int, int]:
    """Return the number at an address, and where it ends. That is past `stop` if it is unfinished."""
    value: Any = 0
    for byte in range(min(10, stop - place)):
        bits = np.int64(at(place + byte, np.uint8)[0])
        value |= (bits & 127) << 7 * byte
        if bits < 128:
            return value, place + byte + 1
    return 0, stop + 1


@inline
def _field(place: int, stop: int) -> tuple[int, int, int]:
    """Return the number of the length-delimited field at an address and the bounds of its content, or else zeros."""
    tag = np.int64(at(place, np.uint8)[0])
    length, start = _varint(place + 1, stop)
    if tag & 0x87 != 2 or not 0 <= length <= stop - start:
        return 0, 0, 0
    return np.int64(tag >> 3), start, start + length  # type: ignore[return-value]


@inline
def _values(place: int, end: int, numbers: int, content: int, filled: int) -> tuple[int, int, int]:
    """Return a Feature's kind, its number of values and their bytes. The kind is 0 for none, and -1 for a fault.

    Unless `numbers` is 0, integers are stored there, and floats and byte strings from `filled` on in `content`. For a
    string, `numbers` gets the offset of its end.
    """
    kind = count = size = 0
    while place < end:
        own, place, stop = _field(place, end)
        if not BYTES <= own <= INTEGERS or (kind != 0 and kind != own):
            return -1, 0, 0
        kind = own
        while place < stop:
            tag = at(place, np.uint8)[0]
            if kind == INTEGERS and tag == 0x08:
                first, last = place + 1, _varint(place + 1, stop)[1]
            elif kind == FLOATS and tag == 0x0D:
                first, last = place + 1, place + 5
            else:
                number, first, last = _field(place, stop)
                if number != 1:
                    return -1, 0, 0
            if last > stop or (kind == FLOATS and (last - first) % 4):
                return -1, 0, 0
            if kind == INTEGERS:
                while first < last:
                    value, first = _varint(first, last)
                    if numbers:
                        at(numbers, np.int64)[count] = value
                    count += 1
                if first > last:
                    return -1, 0, 0
            else:
                if numbers:
                    copy_bytes(content + filled + size, first, last - first)
                size += last - first
                if numbers and kind == BYTES:
                    at(numbers, np.int64)[count] = filled + size
                count += 1 if kind == BYTES else (last - first) // 4
            place = last
    return kind, count, size


@inline
def _slot(slots: Any, names: Any, ends: Any, start: int, stop: int) -> int:
    """Return the slot of a hash table that holds a name, or the empty one where it belongs."""
    slot, length = 0, stop - start
    for place in range(start, stop):
        slot = (slot + at(place, np.uint8)[0]) * 0x9E3779B1 >> 7 & 0xFFFFFFF
    while True:
        slot = (slot + 1) & (SLOTS - 1)
        if not slots[slot]:
            return slot
        first, same = ends[slots[slot] - 1], 0
        if ends[slots[slot]] - first == length:
            while same < length and names[first + same] == at(start, np.uint8)[same]:
                same += 1
            if same == length:
                return slot


@kernel
def find_features(
    starts: Any, stops: Any, slots: Any, names: Any, ends: Any, known: int, tallies: Any, found: Any
) -> tuple[int, int, int]:
    """Walk the messages between these addresses. Return a fault, the message that has it, and the number of names.

    `slots`, `names` and `ends` are a table of `known` names. A survey passes `tallies`, which are updated, and has new
    names added. Otherwise `found` gets, for each name and message, the addresses between which the Feature lies.
    """
    for row in range(len(starts)):
        place = starts[row]
        while place < stops[row]:
            number, place, stop = _field(place, stops[row])
            if number != 1:
                return SEQUENCE if number == 2 else MALFORMED, row, known
            while place < stop:
                number, place, end = _field(place, stop)
                if number != 1:
                    return MALFORMED, row, known
                name = name_end = first = last = 0
                while place < end:
                    number, start, place = _field(place, end)
                    if number == 1:
                        name, name_end = start, place
                    elif number == 2 and not first:
                        first, last = start, place
                    else:
                        return MALFORMED, row, known
                slot = _slot(slots, names, ends, name, name_end)
                if not len(tallies):
                    if slots[slot]:  # Of two entries with one name, the later counts.
                        cell = 2 * ((slots[slot] - 1) * len(starts) + row)
                        found[cell], found[cell + 1] = first, last
                    continue
                if not slots[slot]:
                    if known == MOST_FEATURES or ends[known] + name_end - name > NAME_BYTES:
                        return TOO_MANY, row, known
                    for byte in range(name_end - name):
                        names[ends[known] + byte] = at(name, np.uint8)[byte]
                    ends[known + 1] = ends[known] + name_end - name
                    known = slots[slot] = known + 1
                kind, count, size = _values(first, last, 0, 0, 0)
                if kind < 0:
                    return MALFORMED, row, known
                if kind:
                    cell = TALLIES * (slots[slot] - 1)
                    tallies[cell + FEWEST] = min(tallies[cell + FEWEST], count) if tallies[cell + KINDS] else count
                    tallies[cell + MOST] = max(tallies[cell + MOST], count)
                    tallies[cell + KINDS] |= 1 << kind
                    tallies[cell + SIZE] += size + (0 if kind == FLOATS else 8 * count)
    return 0, 0, known


@kernel
def read_values(found: Any, kind: int, offsets: Any, valid: Any, numbers: int, content: int) -> int:
    """Fill in where each row's values start, and return the bytes of their `content`, or -1 for a fault.

    Call it first with `numbers` 0, to learn the sizes, and then with the addresses of arrays of those sizes.
    """
    filled = offsets[0] = 0
    for row in range(len(valid)):
        target = numbers + 8 * offsets[row] if numbers else 0
        own, count, size = _values(found[2 * row], found[2 * row + 1], target, content, filled)
        if own != 0 and own != kind:
            return -1
        valid[row], offsets[row + 1] = own != 0, offsets[row] + count
        filled += size
    return filled


@inline
def _varint_bytes(value: int) -> int:
    size = 10 if value < 0 else 1
    while value > 127:
        value, size = value >> 7, size + 1
    return size


@inline
def _put_varint(place: int, value: int) -> int:
    while not 0 <= value <= 127:
        at(place, np.uint8)[0] = value & 127 | 128
        value, place = value >> 7 & 0x1FFFFFFFFFFFFFF, place + 1
    at(place, np.uint8)[0] = value
    return place + 1


@inline
def _field_bytes(length: int) -> int:
    return 1 + _varint_bytes(length) + length


@inline
def _put_head(place: int, number: int, length: int) -> int:
    at(place, np.uint8)[0] = number << 3 | 2
    return _put_varint(place + 1, length)


@kernel
def start_messages(places: Any, lengths: Any, writing: int) -> None:
    """Move each place past the head of a message whose entries take so many bytes, and write that head if asked."""
    for row in range(len(places)):
        if writing:
            _put_head(places[row], 1, lengths[row])
        places[row] += _field_bytes(lengths[row]) - lengths[row]


@kernel
def put_entries(
    name: int, name_bytes: int, kind: int, offsets: Any, valid: Any, numbers: Any, content: int, places: Any, write: int
) -> None:
    """Move each row's place past its entry of one feature, and write that entry if asked.

    `numbers` has the integers, or the offsets of the byte strings in `content`. Floats lie in `content`.
    """
    for row in range(len(valid)):
        if not valid[row]:
            continue
        first, last = offsets[row], offsets[row + 1]
        size = 4 * (last - first) if kind == FLOATS else 0
        for value in range(first, first if kind == FLOATS else last):
            if kind == INTEGERS:
                size += _varint_bytes(numbers[value])
            else:
                size += _field_bytes(numbers[value + 1] - numbers[value])
        is_packed = kind != BYTES and last > first
        listed = _field_bytes(size) if is_packed else size
        entry, place = _field_bytes(name_bytes) + _field_bytes(_field_bytes(listed)), places[row]
        places[row] += _field_bytes(entry)
        if not write:
            continue
        place = _put_head(_put_head(place, 1, entry), 1, name_bytes)
        copy_bytes(place, name, name_bytes)
        place = _put_head(_put_head(place + name_bytes, 2, _field_bytes(listed)), kind, listed)
        place = _put_head(place, 1, size) if is_packed else place
        if kind == FLOATS:
            copy_bytes(place, content + 4 * first, size)
            continue
        for value in range(first, last):
            if kind == INTEGERS:
                place = _put_varint(place, numbers[value])
            else:
                length = numbers[value + 1] - numbers[value]
                place = _put_head(place, 1, length)
                copy_bytes(place, content + numbers[value], length)
                place += length
