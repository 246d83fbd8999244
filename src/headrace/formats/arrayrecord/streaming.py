"""Decodes one large chunk a little at a time, so that a shuffle can hold many open.

One checksum covers the whole chunk, so it is read twice: no record is given out before all of it has been verified.
"""

import io
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.formats.arrayrecord import highway
from headrace.formats.arrayrecord.chunks import add_up, strip
from headrace.formats.arrayrecord.decoding import DecompressedStream, binary_array
from headrace.formats.arrayrecord.fetching import Fetcher, RangeFetcher
from headrace.formats.arrayrecord.index import OFFSET, read_varint
from headrace.formats.arrayrecord.layout import (
    BAD_BLOCK,
    BAD_CODEC,
    BAD_DATA,
    BAD_HEADER,
    BAD_KIND,
    BAD_LENGTH,
    BAD_SIZES,
    BAD_STREAM,
    BLOCK,
    BROTLI,
    CHUNK_HEADER,
    HEAD,
    LONGEST_VARINT,
    PLAIN,
    SNAPPY,
    UNCOMPRESSED,
    ZSTD,
    Bytes,
    Fault,
    one_chunk,
)

BATCH = 1 << 19
_READ = 4 * BLOCK
BUFFERS = 4 * _READ  # Of the file's bytes, here and in the decompressor.


class LargeChunk:
    def __init__(self, fetcher: Fetcher | RangeFetcher, chunk: np.void) -> None:
        self._fetcher, self._chunk = fetcher, chunk
        head = next(self._stripped(2 * BLOCK))[: HEAD.size].copy()
        if len(head) < HEAD.size:
            raise Fault(BAD_LENGTH, chunk)
        stated, self._size, self._checksum, kind, self._decoded, self._codec = HEAD.unpack(head.data)
        if highway.extend(highway.new_state(), head[8:CHUNK_HEADER]) != stated:
            raise Fault(BAD_HEADER, chunk)
        if kind & 255 != PLAIN:
            raise Fault(BAD_KIND, chunk)
        if kind >> 8 != int(chunk["count"]) or self._decoded > int(chunk["largest"]) or not self._size:
            raise Fault(BAD_LENGTH, chunk)

    @property
    def can_stream(self) -> bool:
        return bool(self._codec != SNAPPY)

    def arrays(self) -> Generator[pa.Array, None, None]:
        checksums = [checksum for _, checksum in self._data()]
        if checksums[-1] != self._checksum:
            raise Fault(BAD_DATA, self._chunk)
        if self._codec not in (UNCOMPRESSED, ZSTD, BROTLI):
            raise Fault(BAD_CODEC, self._chunk)
        source = _Source(self._again(checksums))
        source.read(1)
        stored, count = self._number(source), int(self._chunk["count"])
        if stored > self._size:
            raise Fault(BAD_LENGTH, self._chunk)
        sizes = _Source(iter([np.frombuffer(source.read(stored), np.uint8)]))
        size = self._number(sizes) if self._codec else stored
        if size > LONGEST_VARINT * count or (self._codec and self._number(source) != self._decoded):
            raise Fault(BAD_LENGTH, self._chunk)
        offsets = np.empty(count + 1, np.int64)
        if not add_up(self._take(DecompressedStream(sizes, self._codec), size, last=True), offsets, self._decoded):
            raise Fault(BAD_SIZES, self._chunk)

        values, start = DecompressedStream(source, self._codec), 0
        while start < count:
            ahead = offsets[start : start + BATCH // OFFSET]
            stop = start + max(1, int(ahead.searchsorted(ahead[0] + BATCH, "right")) - 1)
            part = offsets[start : stop + 1] - offsets[start]
            yield binary_array(part, self._take(values, int(part[-1]), last=stop == count))
            start = stop

    def _take(self, stream: DecompressedStream, size: int, *, last: bool) -> Bytes:
        data = stream.take(size)
        if data is None or (last and not stream.has_ended()):
            raise Fault(BAD_STREAM, self._chunk)
        return data

    def _number(self, source: "_Source") -> int:
        digits = source.read(1)
        while len(digits) < LONGEST_VARINT and digits[-1:] >= b"\x80" and (digit := source.read(1)):
            digits += digit
        try:
            return read_varint(digits, 0)[0]
        except ValueError:
            raise Fault(BAD_LENGTH, self._chunk) from None

    def _again(self, checksums: list[int]) -> Iterator[Bytes]:
        """Yield the data again, as long as it is what was verified."""
        for (piece, checksum), verified in zip(self._data(), checksums, strict=True):
            if checksum != verified:
                raise Fault(BAD_DATA, self._chunk)
            yield piece

    def _data(self) -> Iterator[tuple[Bytes, int]]:
        """Yield the data in pieces, each with the checksum of the data up to its end."""
        state, left, skip = highway.new_state(), self._size, CHUNK_HEADER
        rest = np.empty(0, np.uint8)
        for stripped in self._stripped(_READ):
            piece = np.concatenate([rest, stripped[skip:]])[:left]
            whole = left if len(piece) == left else len(piece) - len(piece) % highway.PACKET
            piece, rest, left, skip = piece[:whole], piece[whole:], left - whole, 0
            yield piece, highway.extend(state, piece)
            if not left:
                return
        raise Fault(BAD_LENGTH, self._chunk)

    def _stripped(self, step: int) -> Iterator[Bytes]:
        position, stop = int(self._chunk["position"]), int(self._chunk["position"] + self._chunk["span"])
        while position < stop:
            end = min(stop, position - position % BLOCK + step)
            raw = self._fetcher.fetch(one_chunk(file=int(self._chunk["file"]), position=position, span=end - position))
            if (kept := strip(highway.new_state(), raw, position)) < 0:
                raise Fault(BAD_BLOCK, self._chunk)
            yield raw[:kept]
            position = end


class _Source(io.RawIOBase):
    """A file for a decompressor to read, made of pieces."""

    def __init__(self, pieces: Iterator[Bytes]) -> None:
        self._pieces, self._piece = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size and (part := self._next(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        part = self._next(len(buffer))
        memoryview(buffer)[: len(part)] = part
        return len(part)

    def _next(self, most: int) -> memoryview:
        while not self._piece and (piece := next(self._pieces, None)) is not None:
            self._piece = piece.data
        part, self._piece = self._piece[:most], self._piece[most:]
        return part
