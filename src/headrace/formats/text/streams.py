"""A file's bytes, plain or gzip, from any place. No file stays open between reads, since many streams are idle."""

import copy
import threading
import zlib
from typing import Any, Protocol

from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource

FEED_BYTES = 1 << 18


class ByteStream(Protocol):
    position: int

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer only at the end."""


def unreadable(source: ByteSource, error: OSError) -> InputError:
    return InputError(f"{source} cannot be read: {error.strerror}.")


class Plain:
    def __init__(self, source: ByteSource, position: int = 0) -> None:
        self._source = source
        self.position = position

    def read(self, size: int) -> bytes:
        try:
            data = self._source.read(self.position, size)
        except OSError as error:
            raise unreadable(self._source, error) from error
        self.position += len(data)
        return data


class Gzip:
    """A gzip stream that, unlike the standard library's, can be forked, to come back to a place cheaply."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._offset = 0  # Of the first compressed byte that zlib has not taken.
        self._input = b""
        self._output = b""
        self._member: Any = None
        self.position = 0

    def read(self, size: int) -> bytes:
        parts, self._output = [self._output[:size]], self._output[size:]
        missing = size - len(parts[0])
        while missing and (part := self._inflate(missing)) is not None:
            parts.append(part)
            missing -= len(part)
        self.position += size - missing
        return b"".join(parts)

    def skip(self, size: int) -> None:
        while size > 0 and (data := self.read(min(size, 4 * FEED_BYTES))):
            size -= len(data)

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
                    stream.skip(self._places[len(self._found)] - stream.position)
                    self._found.append(stream.fork())
        return self._found[number].fork()

    def offer(self, number: int, stream: Gzip) -> None:
        """Take the end of one block as the start of the next, so that reading in order inflates nothing twice."""
        if number == len(self._found) < len(self._places) and stream.position == self._places[number]:
            with self._lock:
                if number == len(self._found):
                    self._found.append(stream.fork())
