"""Cuts a stream into pieces of whole records, and turns them into UTF-8."""

import codecs
import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import InputError
from headrace.formats.text import flat
from headrace.formats.text.streams import ByteStream
from headrace.storage.byte_source import ByteSource
from headrace.units import format_size

PIECE_BYTES = 1 << 20
LONGEST_RECORD = 256_000_000
WINDOWS = "windows-1252"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    **dict.fromkeys((b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"\x1f\x8b"), "compressed twice"),
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"version https://git-lfs": "a Git LFS pointer",
}
# Western text has few accented letters in a row, and seldom a pair of them that is valid UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]")


class LineError(Exception):
    """A fault at a line. Whoever knows the file's name makes an `InputError` of it."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line = line
        self.cause = cause

    def at(self, path: Path | ByteSource) -> InputError:
        return InputError(f"{path}, line {self.line}: {self.cause}")


class Cut(NamedTuple):
    start: int
    line: int
    raw: bytes
    lines: int  # At most, counting one that does not end.
    is_last: bool = False


class Cutter:
    """A cursor whose `text` has been read and not yet taken. ASCII's characters are single bytes there."""

    def __init__(
        self, stream: ByteStream, allow: Callable[["Cutter", int], None], *, is_utf8: bool = False, line: int = 1
    ) -> None:
        """Begin at a line of the stream. `allow` is told how large the text is about to grow, and may raise."""
        self._allow, start = allow, stream.position
        head = b"" if start else stream.read(256)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise LineError(1, f"this is not text: it is {what}. Unpack, fetch or export the data first.")
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        self.encoding = _MARKS.get(mark) or ("utf-8" if is_utf8 else _unmarked_utf16(head))
        """None where only the content can tell."""
        self.text = b""
        self.line = line
        self.ended = False
        self._stream = stream
        self._start = start + len(mark)
        self._wide = codecs.getincrementaldecoder(self.encoding)() if self.encoding not in (None, "utf-8") else None
        self._add(head[len(mark) :])
        self._fill()

    def grow(self) -> None:
        """Read on, for a record that has not ended yet."""
        if len(self.text) > LONGEST_RECORD:
            raise LineError(
                self.line,
                f"the record that starts here is longer than {format_size(LONGEST_RECORD)}. "
                "Look for a quote that is never closed, or split the record.",
            )
        self._allow(self, len(self.text) + max(len(self.text), PIECE_BYTES))
        self._read(max(len(self.text), PIECE_BYTES))

    def rest_of_line(self) -> int:
        """Return how many more bytes the line has that `text` ends in. They are dropped, which ends the cutting."""
        size = 0
        while size < LONGEST_RECORD and (data := self._stream.read(PIECE_BYTES)):
            if (end := data.find(b"\n")) >= 0:
                return size + end
            size += len(data)
        return size

    def take(self, size: int) -> Cut:
        text, self.text = self.text[:size], self.text[size:]
        raw = text.decode().encode(str(self.encoding)) if self._wide else text
        cut = Cut(self._start, self.line, raw, 1 + line_ends(text), self.ended and not self.text.strip())
        self._start += len(cut.raw)
        self.line += cut.lines - 1
        return cut

    def pieces(self, boundary: Callable[[bytes, int, bool], int]) -> Iterator[Cut]:
        """Yield the pieces. `boundary(text, line, ended)` says where the last whole record ends."""
        while True:
            self._fill()
            if not self.text:
                return
            if size := boundary(self.text, self.line, self.ended):
                yield self.take(size)
            else:
                self.grow()

    def _fill(self) -> None:
        while not self.ended and len(self.text) < PIECE_BYTES:
            self._read(max(PIECE_BYTES - len(self.text), PIECE_BYTES // 16))

    def _read(self, size: int) -> None:
        data = self._stream.read(size)
        self.ended = len(data) < size
        self._add(data)

    def _add(self, data: bytes) -> None:
        try:
            self.text += self._wide.decode(data, self.ended).encode() if self._wide else data
        except UnicodeDecodeError as error:
            before = self.text + error.object[: error.start].decode(str(self.encoding)).encode()
            cause = f"this is not valid {self.encoding}, so the file is cut or damaged. Save it again."
            raise LineError(self.line + line_ends(before), cause) from error


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) <= len(head) // 8:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def to_utf8(raw: bytes, encoding: str | None) -> bytes:
    return raw if encoding in (None, "utf-8") else raw.decode(str(encoding)).encode()


def encoding_of(cut: Cut, declared: str | None) -> str | None:
    """Return a piece's encoding, or None for ASCII, which says nothing of the rest of the file."""
    raw = cut.raw
    if declared not in (None, "utf-8"):
        return declared
    if b"\0" in raw and (zeros := raw.find(bytes(16))) >= 0:
        cause = "a run of zero bytes stands here, so the file is damaged or is not text. Copy it again."
        raise LineError(cut.line + line_ends(raw[:zeros]), cause)
    if raw.isascii():
        return declared
    with contextlib.suppress(pa.ArrowInvalid):
        string_of(raw).validate(full=True)  # Unlike Python, it needs neither the GIL nor a copy.
        return "utf-8"
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        if declared or _NOT_WESTERN.search(raw):
            cause = f"byte 0x{raw[error.start]:02X} is not UTF-8, nor is the file Windows-1252. Pass its encoding=."
            raise LineError(cut.line + line_ends(raw[: error.start]), cause) from error
        return WINDOWS
    return "utf-8"


def line_ends(text: bytes) -> int:
    if len(text) in flat.WORTH_A_KERNEL:
        return flat.line_ends(text)
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def last_line_end(text: bytes, stop: int) -> int:
    """Return the place after the last line end before `stop`, or 0. A CR at the very end may be half of a CRLF."""
    return text.rfind(b"\n", 0, stop) + 1 or text.rfind(b"\r", 0, min(stop, len(text) - 1)) + 1


def arrow_input(text: bytes) -> pa.BufferReader:
    """Return a copy of the text between two line ends, for Arrow to read.

    Arrow drops a BOM at the very start. And its own threads free the input, which for Python's memory needs the GIL
    and can abort an interpreter that is exiting.
    """
    buffer = pa.allocate_buffer(len(text) + 2)
    view = memoryview(buffer).cast("B")
    view[0] = view[-1] = ord("\n")
    view[1:-1] = text
    return pa.BufferReader(buffer)


def string_of(text: bytes) -> pa.Array:
    """Return an array of one string, without a copy. `pa.array` would import pandas where it is installed."""
    return pa.StringArray.from_buffers(1, pa.py_buffer(np.array([0, len(text)], np.int32)), pa.py_buffer(text))


def without_lines(text: bytes, first: int, numbers: Collection[int]) -> bytes:
    """Return a text that starts at line `first`, with the lines of these numbers made blank."""
    if not numbers or not any(0 <= number - first <= line_ends(text) for number in numbers):
        return text
    lines = enumerate(text.splitlines(keepends=True), first)
    return b"".join(line[len(line.rstrip(b"\r\n")) :] if number in numbers else line for number, line in lines)


def excerpt(text: bytes | str) -> str:
    """Return the start of the text, in quotes, for a message."""
    shown = text[:240].decode(errors="replace") if isinstance(text, bytes) else text
    return repr(shown if len(shown) <= 60 else shown[:57] + "...")
