"""A file's bytes, plain or compressed, from any place. No file stays open between reads, as many are idle."""

import codecs
import copy
import io
import os
import tempfile
import threading
import weakref
import zlib
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, cast

from headrace.errors import InputError, OutputError
from headrace.storage.byte_source import ByteSource
from headrace.storage.compression import COMPRESSIONS, MAGIC_BYTES, Unpacking, codec_of, without_compression
from headrace.storage.scratch import scratch_folder

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

FEED_BYTES = 1 << 18
_NEAR_BYTES = 16 << 20  # Threads that read in order ask for places that are no further out of turn.


class ByteStream(Protocol):
    position: int

    @property
    def stored_position(self) -> int:
        """About how many of the file's own bytes have been used."""

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer only at the end."""


def unreadable(source: ByteSource, error: OSError) -> InputError:
    return InputError(f"{source} cannot be read: {error.strerror}.")


class Plain:
    def __init__(self, source: ByteSource, position: int = 0) -> None:
        self._source = source
        self.position = position

    @property
    def stored_position(self) -> int:
        return self.position

    def read(self, size: int) -> bytes:
        try:
            data = self._source.read(self.position, size)
        except OSError as error:
            raise unreadable(self._source, error) from error
        self.position += len(data)
        return data


class _PlainFile(io.RawIOBase):
    """A source as a file for a library to read."""

    def __init__(self, source: ByteSource) -> None:
        self.stream = Plain(source)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.stream.read(len(view))
        view[: len(data)] = data
        return len(data)


class Unpacked:
    """What a compressed file holds, from its start."""

    def __init__(self, source: ByteSource, codec: str) -> None:
        self._file = _PlainFile(source)
        self._reader = Unpacking(cast(BinaryIO, io.BufferedReader(self._file, FEED_BYTES)), codec, source)
        self.position = 0

    @property
    def stored_position(self) -> int:
        return self._file.stream.position

    def read(self, size: int) -> bytes:
        self.position += len(data := self._reader.read(size))
        return data


class Recoded:
    """Text in an encoding that the user has stated, as UTF-8."""

    def __init__(self, stream: ByteStream, encoding: str, origin: object) -> None:
        self._stream, self._encoding, self._origin = stream, encoding, origin
        self._decoder, self._text, self._lines, self._ended = codecs.getincrementaldecoder(encoding)(), b"", 1, False
        self.position = 0

    @property
    def stored_position(self) -> int:
        return self._stream.stored_position

    def read(self, size: int) -> bytes:
        while len(self._text) < size and not self._ended:
            self._ended = not (data := self._stream.read(max(size, FEED_BYTES)))
            try:
                self._text += (more := self._decoder.decode(data, self._ended).encode())
            except UnicodeError as error:
                line = self._lines + data[: getattr(error, "start", 0)].count(b"\n")
                raise InputError(
                    f"{self._origin}, line {line}: this is not {self._encoding}. Check encoding=."
                ) from error
            self._lines += more.count(b"\n")
        text, self._text = self._text[:size], self._text[size:]
        self.position += len(text)
        return text


def codec_in(source: ByteSource) -> str | None:
    """Return how a file is compressed, whatever its name says."""
    if not (codec := codec_of(Plain(source).read(MAGIC_BYTES))) and without_compression(source.name) != source.name:
        named = COMPRESSIONS[source.path.suffix.lower()]
        raise InputError(
            f"{source} does not start like a {named} file. Copy it again or, if it is plain text, rename it."
        )
    return codec


def opened(source: ByteSource, encoding: str | None = None) -> ByteStream:
    """Return a file's text from its start, unpacked, and recoded if it has a stated encoding other than UTF-8."""
    stream: ByteStream = Unpacked(source, codec) if (codec := codec_in(source)) else Plain(source)
    return Recoded(stream, encoding, source) if encoding else stream


def skip(stream: ByteStream, size: int) -> None:
    while size > 0 and (data := stream.read(min(size, 4 * FEED_BYTES))):
        size -= len(data)


class Rereadable:
    """Any range of a text that can only be decoded from its start.

    Reads in order, or nearly so, take one pass. At the first sign of a shuffle, all of it goes to a temporary file.
    """

    def __init__(self, source: ByteSource, encoding: str | None, end: int) -> None:
        self._source, self._encoding, self._end = source, encoding, end
        self._stream: ByteStream | None = None
        self._passed: list[tuple[int, bytes]] = []  # What lay just before a range that came out of turn.
        self._copy: BinaryIO | None = None
        self._has_jumped = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Rereadable, (self._source, self._encoding, self._end)

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            if not self._copy and (data := self._in_order(start, size)) is not None:
                return data
            self._copy = self._copy or self._copied()
        if hasattr(os, "pread"):
            return os.pread(self._copy.fileno(), size, start)
        with self._lock:
            self._copy.seek(start)
            return self._copy.read(size)

    def _in_order(self, start: int, size: int) -> bytes | None:
        for number, (first, data) in enumerate(self._passed):
            if first <= start and start + size <= first + len(data):
                before, after = (first, data[: start - first]), (start + size, data[start - first + size :])
                self._passed[number : number + 1] = [part for part in (before, after) if part[1]]
                return data[start - first : start - first + size]
        stream = self._stream if self._stream and self._stream.position <= start else None
        if start - (stream.position if stream else 0) > _NEAR_BYTES:
            if self._has_jumped:
                return None
            self._has_jumped = True  # A rank, or a run that resumes, begins in the middle.
        stream = stream or opened(self._source, self._encoding)
        skip(stream, start - _NEAR_BYTES - stream.position)
        self._passed = [part for part in self._passed if 0 < start - part[0] <= 2 * _NEAR_BYTES]
        self._passed += [(stream.position, stream.read(start - stream.position))] if start > stream.position else []
        data = stream.read(size)
        self._stream = stream if stream.position < self._end else None
        return data

    def _copied(self) -> BinaryIO:
        self._stream, self._passed, stream = None, [], opened(self._source, self._encoding)
        try:
            copy = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
            weakref.finalize(self, copy.close)
            copy.writelines(iter(lambda: stream.read(4 * FEED_BYTES), b""))
            copy.flush()
        except InputError:
            raise
        except OSError as error:
            raise OutputError(
                f"To be shuffled, {self._source} is unpacked to {scratch_folder()}, which failed: {error.strerror}. "
                'Set TMPDIR to a larger disk, or pass cache="FOLDER".'
            ) from error
        return copy


class Gzip:
    """A gzip stream that, unlike the standard library's, can be forked, to come back to a place cheaply."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._offset = 0  # Of the first compressed byte that zlib has not taken.
        self._input = b""
        self._output = b""
        self._member: Any = None
        self.position = 0

    @property
    def stored_position(self) -> int:
        return self._offset

    def read(self, size: int) -> bytes:
        parts, self._output = [self._output[:size]], self._output[size:]
        missing = size - len(parts[0])
        while missing and (part := self._inflate(missing)) is not None:
            parts.append(part)
            missing -= len(part)
        self.position += size - missing
        return b"".join(parts)

    def fork(self) -> "Gzip":
        """Return an independent stream at the same place. It holds about 40 kB."""
        other = copy.copy(self)
        other._input = b""
        if self._member:
            other._member = self._member.copy()
            # A copy keeps the last input alive until it is fed again.
            other._output += other._feed(0)
        return other

    def _inflate(self, limit: int) -> bytes | None:
        self._input = self._input or Plain(self._source, self._offset).read(FEED_BYTES)
        ended = not self._input
        if not self._member:
            if ended:
                return None
            self._keep(self._input.lstrip(b"\0"))  # Tape archivers pad with zeros.
            if not self._input:
                return b""
            self._member = zlib.decompressobj(zlib.MAX_WBITS | 16)
        part = self._feed(limit)
        if ended and self._member and not part:
            raise InputError(
                f"{self._source} is cut short: its gzip data stops at byte {self._offset:,}. Copy it again."
            )
        return part

    def _feed(self, limit: int) -> bytes:
        member = self._member
        try:
            part: bytes = member.decompress(self._input, limit)
        except zlib.error as error:
            raise InputError(
                f"{self._source} is damaged: its gzip data is wrong at or before byte "
                f"{self._offset + len(self._input):,} ({str(error).rpartition(': ')[2]}). Copy it again."
            ) from error
        self._keep(member.unused_data if member.eof else member.unconsumed_tail)
        if member.eof:
            self._member = None
        return part

    def _keep(self, rest: bytes) -> None:
        self._offset += len(self._input) - len(rest)
        self._input = rest


class RestartPoints:
    """Streams at fixed places of one gzip file. Each is found when a read first passes it, and then kept."""

    def __init__(self, source: ByteSource, places: list[int]) -> None:
        self._source = source
        self._places = places
        self._found: list[Gzip] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RestartPoints, (self._source, self._places)

    def stream(self, number: int) -> Gzip:
        while number >= len(self._found):
            with self._lock:
                if number >= len(self._found):
                    stream = self._found[-1].fork() if self._found else Gzip(self._source)
                    skip(stream, self._places[len(self._found)] - stream.position)
                    self._found.append(stream.fork())
        return self._found[number].fork()

    def offer(self, number: int, stream: Gzip) -> None:
        """Take the end of one block as the start of the next, so that reading in order inflates nothing twice."""
        if number == len(self._found) < len(self._places) and stream.position == self._places[number]:
            with self._lock:
                if number == len(self._found):
                    self._found.append(stream.fork())
