"""Kernels that find the cells of tidy CSV and flat JSON Lines, and convert them. They give up on anything unusual.

`text` is an address, and places count from it. Each cell is a start, a stop and a tag, in a row of three tables.
"""

from typing import Any

import numpy as np

from headrace.jit.addresses import SEARCHED_BYTES, at, bits_of, copy_bytes, count_bits, first_of
from headrace.jit.compiler import Kernel, inline

# A cell is absent or null, bare as a number is, a string, or a string with escapes.
TAGS = NULL, BARE, STRING, ESCAPED = range(4)
# `to_numbers` has converted all the cells, or found them sound but too long to convert exactly, or found others.
EXACT, INEXACT, OTHER = range(3)
GAVE_UP = -1

_QUOTE, _BACKSLASH, _LF, _CR, _SPACE, _TAB, _COMMA, _COLON = b'"\\\n\r \t,:'
_OPEN, _CLOSE = b"{}"  # Square brackets differ from these in the bit 0x20 alone.
_ZERO, _MINUS, _PLUS, _POINT, _E, _A, _U = b"0-+.eau"
_NULL = int.from_bytes(b"null", "little")
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_POWERS = 10.0 ** np.arange(23)  # A float holds each of these exactly.


@inline
def _byte(text: Any, place: Any) -> Any:
    return np.int64(at(text + place, np.uint8)[0])


@inline
def _find(text: Any, place: Any, size: Any, one: Any, other: Any, below: Any) -> Any:
    """Return the place of the next byte that is `one`, `other` or less than `below`, or else `size`."""
    while place + SEARCHED_BYTES <= size:
        found = first_of(text + place, one, other, below)
        place += found
        if found < SEARCHED_BYTES:
            return place
    while place < size and _byte(text, place) != one and _byte(text, place) != other and _byte(text, place) >= below:
        place += 1
    return place


@Kernel
def csv_cells(text: Any, size: Any, delimiter: Any, quote: Any, slots: Any, starts: Any, stops: Any, tags: Any) -> Any:
    """Return the number of rows. `slots` has each column's row in the tables, or -1. `quote` is -1 for no quoting."""
    place = row = 0
    while place < size:
        if _byte(text, place) == _LF or _byte(text, place) == _CR:
            place += 1
            continue
        if row == starts.shape[1]:
            return GAVE_UP
        for column in range(len(slots)):
            start, tag = place, STRING
            if place < size and _byte(text, place) == quote:
                start += 1
                stop = _find(text, start, size, quote, quote, 0)
                while stop + 1 < size and _byte(text, stop + 1) == quote:
                    stop, tag = _find(text, stop + 2, size, quote, quote, 0), ESCAPED
                place = stop + 1
            else:
                stop = _find(text, place, size, delimiter, _LF, _CR + 1)
                while stop < size and _byte(text, stop) not in (delimiter, _LF, _CR):
                    stop = _find(text, stop + 1, size, delimiter, _LF, _CR + 1)
                place = stop
            following = _byte(text, place) if place < size else _LF
            if place > size or not (following == delimiter if column + 1 < len(slots) else following in (_LF, _CR)):
                return GAVE_UP
            if slots[column] >= 0:
                starts[slots[column], row], stops[slots[column], row], tags[slots[column], row] = start, stop, tag
            place += 1
        row += 1
    return row


@inline
def _after_spaces(text: Any, place: Any, size: Any) -> Any:
    while place < size and _byte(text, place) in (_SPACE, _TAB):
        place += 1
    return place


@inline
def _string_end(text: Any, place: Any, size: Any) -> Any:
    """Return the place of a JSON string's closing quote, or `size`, and the string's tag."""
    place, tag = _find(text, place, size, _QUOTE, _BACKSLASH, _SPACE), STRING
    while place + 2 < size and _byte(text, place) == _BACKSLASH:
        place, tag = _find(text, place + 2, size, _QUOTE, _BACKSLASH, _SPACE), ESCAPED
    return place if place < size and _byte(text, place) == _QUOTE else size, tag


@inline
def _value_end(text: Any, place: Any, size: Any) -> Any:
    """Return where a value that is no string ends, or `size` if its line does first."""
    depth = 0
    while place < size:
        byte = _byte(text, place)
        if not depth and byte in (_COMMA, _CLOSE, _SPACE):
            return place
        if byte in (_LF, _CR):
            return size
        if byte == _QUOTE:
            place = _string_end(text, place + 1, size)[0]
        depth += (byte | 0x20 == _OPEN) - (byte | 0x20 == _CLOSE)
        place += 1
    return size


@inline
def _slot_of(text: Any, start: Any, stop: Any, names: Any, bounds: Any, guess: Any) -> Any:
    """Return which of the names a key is, or -1. The likeliest is tried first."""
    for turn in range(len(bounds) - 1):
        slot = guess + turn - (len(bounds) - 1) * (guess + turn >= len(bounds) - 1)
        same = bounds[slot + 1] - bounds[slot] == stop - start
        for offset in range(stop - start if same else 0):
            same &= names[bounds[slot] + offset] == _byte(text, start + offset)
        if same:
            return slot
    return -1


@Kernel
def json_cells(text: Any, size: Any, names: Any, bounds: Any, is_whole: Any, starts: Any, stops: Any, tags: Any) -> Any:
    """Return the number of rows. Tags must start as nulls. Other keys than `names` are skipped, unless `is_whole`."""
    place = row = 0
    while place < size:
        if _byte(text, place) in (_LF, _CR):
            place += 1
            continue
        if row == starts.shape[1] or _byte(text, place) != _OPEN:
            return GAVE_UP
        guess, following = 0, _COMMA
        while following == _COMMA:
            key = _after_spaces(text, place + 1, size) + 1
            end, tag = _string_end(text, key, size)
            if end + 2 >= size or tag == ESCAPED or _byte(text, key - 1) != _QUOTE or _byte(text, end + 1) != _COLON:
                return GAVE_UP
            slot, start = _slot_of(text, key, end, names, bounds, guess), _after_spaces(text, end + 2, size)
            if start < size and _byte(text, start) == _QUOTE:
                start += 1
                stop, tag = _string_end(text, start, size)
                place = _after_spaces(text, stop + 1, size)
            else:
                stop, tag = _value_end(text, start, size), BARE
                place = _after_spaces(text, stop, size)
            if place >= size or (tag == BARE and stop == start) or (slot < 0 and is_whole):
                return GAVE_UP
            if slot >= 0:
                is_null = tag == BARE and stop - start == 4 and at(text + start, np.uint32)[0] == _NULL
                starts[slot, row], stops[slot, row], tags[slot, row] = start, stop, NULL if is_null else tag
                guess = slot + 1
            following = _byte(text, place)
        place, row = _after_spaces(text, place + 1, size), row + 1
        if following != _CLOSE or (place < size and _byte(text, place) not in (_LF, _CR)):
            return GAVE_UP
    return row


@inline
def _digits(text: Any, place: Any, stop: Any, value: Any) -> Any:
    """Return where a run of digits ends, and `value` with them after its own. Past 18 digits that has wrapped round."""
    while place < stop and 0 <= _byte(text, place) - _ZERO < 10:
        place, value = place + 1, 10 * value + _byte(text, place) - _ZERO
    return place, value


@Kernel
def to_numbers(text: Any, starts: Any, stops: Any, tags: Any, is_float: Any, target: Any) -> Any:
    """Convert cells that are numbers as JSON writes them. `target` is the address of int64 or float64 values."""
    outcome = EXACT
    for row in range(len(starts)):
        if tags[row] == NULL:
            at(target, np.int64)[row] = 0
            continue
        stop, is_negative = np.int64(stops[row]), _byte(text, starts[row]) == _MINUS
        first = np.int64(starts[row]) + is_negative
        place, value = _digits(text, first, stop, 0)
        digits, power = place - first, 0
        if not digits or (digits > 1 and _byte(text, first) == _ZERO) or digits > (15 if is_float else 18):
            return OTHER
        if is_float and place < stop and _byte(text, place) == _POINT:
            end, value = _digits(text, place + 1, stop, value)
            if end == place + 1:
                return OTHER
            digits, power, place = digits + end - place - 1, place + 1 - end, end
        if is_float and place + 1 < stop and _byte(text, place) | 0x20 == _E:
            sign = _byte(text, place + 1)
            first = place + 1 + (sign in (_MINUS, _PLUS))
            place, exponent = _digits(text, first, stop, 0)
            if not 0 < place - first < 3:
                return OTHER
            power += -exponent if sign == _MINUS else exponent
        if place != stop:
            return OTHER
        if not is_float:
            at(target, np.int64)[row] = -value if is_negative else value
        elif digits > 15 or abs(power) >= len(_POWERS):
            outcome = INEXACT
        else:  # Both factors are exact, so the one rounding is the right one.
            number = value / _POWERS[-power] if power < 0 else value * _POWERS[power]
            at(target, np.float64)[row] = -number if is_negative else number
    return outcome


@inline
def _hexadecimal(text: Any, place: Any, stop: Any) -> Any:
    """Return the code of the escape of four digits at a place, or -1 if there is none."""
    if place + 6 > stop or _byte(text, place) != _BACKSLASH or _byte(text, place + 1) != _U:
        return -1
    code = 0
    for offset in range(2, 6):
        digit, letter = _byte(text, place + offset) - _ZERO, (_byte(text, place + offset) | 0x20) - _A
        if not (0 <= digit < 10 or 0 <= letter < 6):
            return -1
        code = 16 * code + (digit if 0 <= digit < 10 else 10 + letter)
    return code


@inline
def _put_character(target: Any, code: Any) -> Any:
    """Write a character in UTF-8, and return its length."""
    length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    at(target, np.uint8)[0] = code if length == 1 else (0xF00 >> length) & 0xFF | code >> 6 * (length - 1)
    for offset in range(1, length):
        at(target, np.uint8)[offset] = 0x80 | code >> 6 * (length - 1 - offset) & 0x3F
    return length


@Kernel
def to_strings(text: Any, starts: Any, stops: Any, tags: Any, is_json: Any, offsets: Any, target: Any) -> Any:
    """Copy the cells end to end to the address `target`, without their escapes, and return the bytes that they take."""
    size, mark = np.int64(0), _BACKSLASH if is_json else _QUOTE
    offsets[0] = 0
    for row in range(len(starts)):
        place, stop = np.int64(starts[row]), np.int64(stops[row])
        while place < stop and tags[row] != NULL:
            end = _find(text, place, stop, mark, mark, 0) if tags[row] == ESCAPED else stop
            copy_bytes(target + size, text + place, end - place)
            size, place = size + end - place, end + 2
            if end == stop:
                break
            code = np.int64(_UNESCAPED[_byte(text, end + 1)])
            if not code:
                code, place = _hexadecimal(text, end, stop), end + 6
                if code >> 10 == 0x36 and _hexadecimal(text, place, stop) >> 10 == 0x37:
                    code, place = 0x10000 + (code % 1024 << 10) + _hexadecimal(text, place, stop) % 1024, place + 6
                if code < 0 or code >> 11 == 0x1B:  # Half of a UTF-16 pair is no character.
                    return GAVE_UP
            size += _put_character(target + size, code)
        offsets[row + 1] = size
    return size


@inline
def _bits(text: Any, place: Any, size: Any, value: Any) -> Any:
    """Return a bit for each of the next 64 bytes, which is set where the byte has a value."""
    if place + 64 <= size:
        return bits_of(text + place, value)
    bits = np.int64(0)
    for offset in range(size - place):
        bits |= np.int64(_byte(text, place + offset) == value) << offset
    return bits


@Kernel
def csv_boundary(text: Any, size: Any, delimiter: Any) -> Any:
    """Return the place after the last line feed outside quotes, if each quote is at a value's edge or doubled."""
    inside, edge_before, closed_before, wrong, last, last_feeds = 0, 1, 0, 0, 0, 0
    for place in range(0, size, 64):
        quotes, feeds = _bits(text, place, size, _QUOTE), _bits(text, place, size, _LF)
        edges = quotes | feeds | _bits(text, place, size, delimiter) | _bits(text, place, size, _CR)
        edges |= -1 << (size - place) if size - place < 64 else 0
        odd = quotes ^ quotes << 1  # In the end, each bit says whether the quotes up to it are odd in number.
        odd ^= odd << 2
        odd ^= odd << 4
        odd ^= odd << 8
        odd ^= odd << 16
        inside = odd ^ odd << 32 ^ inside >> 63
        closing = quotes & ~inside
        wrong |= quotes & inside & ~(edges << 1 | edge_before) | (closing << 1 | closed_before) & ~edges
        edge_before, closed_before, feeds = edges >> 63 & 1, closing >> 63 & 1, feeds & ~inside
        last, last_feeds = (place, feeds) if feeds else (last, last_feeds)
    end = 0
    for offset in range(64):
        end = last + offset + 1 if last_feeds >> offset & 1 else end
    return GAVE_UP if wrong else end


@Kernel
def line_ends(text: Any, size: Any) -> Any:
    """Return how many lines end, at LF, CR or CRLF."""
    count = return_before = 0
    for place in range(0, size, 64):
        returns = _bits(text, place, size, _CR)
        count += count_bits(returns | _bits(text, place, size, _LF) & ~(returns << 1 | return_before))
        return_before = returns >> 63 & 1
    return count
