"""Turns the bytes of many chunks into records, with a few calls for all of them."""

import functools
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.formats.arrayrecord import snappy
from headrace.formats.arrayrecord.chunks import MARK, gather, join, locate, verify
from headrace.formats.arrayrecord.highway import new_state
from headrace.formats.arrayrecord.layout import BAD_STREAM, SNAPPY, UNCOMPRESSED, ZSTD, Bytes, Fault, Integers, Table

# Streams that follow one another decompress in one call, which does not say where each one's output ends.
# So a stream of these bytes is put after each, and they must turn up where the lengths say. No file can foresee them.
_MARK = os.urandom(MARK)
_MARK_WORD = int.from_bytes(_MARK, "little", signed=True)
# Memory for a stated size above both of these is allocated only as the output really comes.
_BELIEVED_BYTES, _BELIEVED_RATIO = 16 << 20, 30
_STEP = 1 << 18


def decoded(raw: Bytes, chunks: Table) -> Iterator[tuple[Bytes, Table]]:
    """Yield each verified run of chunks that share a codec, and the bytes that they now point into.

    It uses up `raw`.
    """
    fault, where, mixed = verify(new_state(), raw, chunks)
    if fault:
        raise Fault(fault, chunks[where])
    changes = (np.flatnonzero(np.diff(chunks["codec"])) + 1).tolist() if mixed else []
    for start, stop in pairwise([0, *changes, len(chunks)]):
        run = chunks[start:stop]
        codec = int(run[0]["codec"])
        if codec == UNCOMPRESSED:
            yield raw, run
        else:
            yield (_from_snappy(raw, run) if codec == SNAPPY else _from_streams(raw, run, codec)), run


class Located(NamedTuple):
    """Records that have been verified, and not yet copied."""

    data: Bytes
    starts: Integers
    offsets: Integers

    def array(self) -> pa.Array:
        """Return the records as an array that holds no more memory than they need."""
        gather(*self, target := np.empty(self.offsets[-1], np.uint8))
        return binary_array(self.offsets, target)


def records(data: Bytes, chunks: Table, rows: Integers) -> Located:
    """Return the rows that the chunks ask for."""
    count = int(chunks[-1]["rows_stop"] - chunks[0]["rows_start"])
    starts, offsets = np.empty(count, np.int64), np.empty(count + 1, np.int64)
    fault, where = locate(data, chunks, _MARK_WORD, rows, starts, offsets)
    if fault:
        raise Fault(fault, chunks[where])
    return Located(data, starts, offsets)


def binary_array(offsets: Integers, values: Bytes) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


class DecompressedStream:
    """The output of compressed streams that follow one another in a file. A damaged stream ends early."""

    def __init__(self, source: Any, codec: int) -> None:
        self._errors: tuple[type[Exception], ...] = ()
        self._reader: Any = source
        if codec == ZSTD:
            import zstandard  # pyarrow's streams refuse the larger windows that a writer may choose.

            decompressor = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
            self._reader = decompressor.stream_reader(source, read_size=_STEP, read_across_frames=True)
            self._errors = (zstandard.ZstdError,)
        elif codec != UNCOMPRESSED:
            self._reader = pa.CompressedInputStream(source, "brotli")
            self._errors = (OSError, pa.ArrowInvalid)

    def fill(self, buffer: Bytes) -> bool:
        """Fill the buffer, and return whether there were enough bytes."""
        filled = 0
        try:
            while filled < len(buffer) and (got := self._reader.readinto(buffer[filled:])):
                filled += got
        except self._errors:
            return False
        return filled == len(buffer)

    def take(self, size: int) -> Bytes | None:
        """Return the next bytes, if there are enough.

        Memory grows with what the stream really holds, whatever `size` is.
        """
        buffer, filled = np.empty(min(size, _BELIEVED_BYTES), np.uint8), 0
        while self.fill(buffer[filled:]):
            if (filled := len(buffer)) == size:
                return buffer
            buffer.resize(min(size, 2 * filled), refcheck=False)
        return None

    def has_ended(self) -> bool:
        try:
            return not self._reader.read(1)
        except self._errors:
            return False


def _from_snappy(raw: Bytes, chunks: Table) -> Bytes:
    sizes = chunks["sizes_decoded"] + chunks["values_decoded"]
    if (impossible := sizes > snappy.BEST_RATIO * chunks["span"]).any():
        raise Fault(BAD_STREAM, chunks[impossible.argmax()])
    out = np.empty(sizes.sum(), np.uint8)
    if (where := snappy.decode(raw, chunks, out)) >= 0:
        raise Fault(BAD_STREAM, chunks[where])
    return out


def _from_streams(raw: Bytes, chunks: Table, codec: int) -> Bytes:
    end, size = join(raw, chunks, _mark(codec))
    if (data := _decompressed(raw[chunks[0]["at"] : end], size, codec)) is not None:
        return data
    starts = chunks["at"].tolist()
    sizes = np.diff(chunks["values_at"] + chunks["values_decoded"] + MARK, prepend=0).tolist()
    alone = (_decompressed(raw[a:b], n, codec) for a, b, n in zip(starts, [*starts[1:], end], sizes, strict=True))
    raise Fault(BAD_STREAM, chunks[next((i for i, output in enumerate(alone) if output is None), 0)])


@functools.cache
def _mark(codec: int) -> Bytes:
    return np.frombuffer(pa.compress(_MARK, "zstd" if codec == ZSTD else "brotli", asbytes=True), np.uint8).copy()


def _decompressed(stored: Bytes, size: int, codec: int) -> Bytes | None:
    """Return the decompressed bytes, or None unless there are exactly `size` of them."""
    if codec == ZSTD and size <= max(_BELIEVED_BYTES, _BELIEVED_RATIO * len(stored)):
        try:
            return np.frombuffer(pa.decompress(stored, size, "zstd"), np.uint8)
        except (OSError, pa.ArrowInvalid):
            return None
    stream = DecompressedStream(pa.BufferReader(stored), codec)
    data = stream.take(size)
    return data if data is not None and stream.has_ended() else None
