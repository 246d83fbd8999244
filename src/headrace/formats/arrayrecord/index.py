"""Opens one file: checks its two ends, and reads the index of its chunks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.arrayrecord import decoding
from headrace.formats.arrayrecord.layout import (
    ANY,
    BAD_INDEX,
    BLOCK,
    BLOCK_HEADER,
    BROTLI,
    CHUNK_HEADER,
    HEAD,
    LARGEST,
    LONGEST_VARINT,
    MAGIC,
    SIGNATURE,
    STAMP,
    TRANSPOSED,
    UNCOMPRESSED,
    Bytes,
    Fault,
    Integers,
    Table,
    one_chunk,
    unreadable,
)
from headrace.formats.arrayrecord.primitives import kernel, varint
from headrace.storage.byte_source import ByteReader, ByteSource

RUN = 1 << 20  # Small chunks form blocks of about this size. Shuffled orders depend on it.
OFFSET = 8  # What a decoded record takes besides its bytes.
_POSTSCRIPT = 1024  # Room for its chunk, which is about 110 bytes. The rest of its block is padding.
_LONGEST_ENTRY = 64
_FIRST_CHUNK = len(SIGNATURE)


@dataclass(frozen=True)
class ChunkIndex:
    length: int
    group: int
    decoded: int
    largest: int  # The decoded bytes of a chunk.
    positions: NDArray[Any]  # Of each chunk, and then of the index.
    block_counts: Integers
    block_sizes: Integers
    transposed: bool
    codec: int  # Of the first chunk.
    window: int  # About what a decompressor remembers.
    stamp_at: int
    stamp: int


def read_index(source: ByteSource) -> ChunkIndex:
    try:
        size = source.size
        if source.local_path and not source.local_path.is_file():
            raise InputError(f"{source} is not a regular file. ArrayRecord is read from files on disk.")
        with source.open() as file:
            return _Opening(source.path, file, size).index()
    except OSError as error:
        raise unreadable(source.path, error) from error


class _Opening:
    def __init__(self, path: Path, file: ByteReader, size: int) -> None:
        self._path, self._file, self._size = path, file, size

    def index(self) -> ChunkIndex:
        head = self._read(0, len(SIGNATURE)).tobytes()[: self._size]
        if not SIGNATURE.startswith(head):
            raise InputError(f"{self._path} is not an ArrayRecord file, or is damaged in its first 64 bytes.")
        if self._size < 2 * BLOCK or self._size % BLOCK:
            raise self._unfinished(f"its {self._size:,} bytes are not two or more whole blocks of {BLOCK:,}")
        position = self._index_position()
        try:
            return self._index_at(position)
        except Fault as fault:
            raise fault.in_part(self._path, "its index") from None

    def _index_position(self) -> int:
        position = self._size - BLOCK
        try:
            fields = _fields(self._chunk(self._read(position, _POSTSCRIPT), position, _POSTSCRIPT)[2])
        except Fault:
            fields = {}
        found = fields.get(1)
        if fields.get(2) == MAGIC and isinstance(found, int) and _FIRST_CHUNK <= found < position - CHUNK_HEADER:
            return found
        raise self._unfinished(f"its last block, at byte {position:,}, is not a sound postscript")

    def _index_at(self, position: int) -> ChunkIndex:
        span, (size, _, count, _) = self._size - BLOCK - position, self._peek(position)
        stored = CHUNK_HEADER + size
        if span >= max(stored + stored // (BLOCK - BLOCK_HEADER) * BLOCK_HEADER, count) + 2 * BLOCK:
            raise InputError(
                f"{self._path} goes on long after its index, at byte {position:,}. It is damaged, or several files "
                "were joined into it, whose indexes then do not hold. Pass the separate files."
            )
        raw = self._read(position, span)
        skipped = 0 if position % BLOCK else BLOCK_HEADER
        stamp = int.from_bytes(raw[skipped : skipped + STAMP].tobytes(), "little", signed=True)
        data, chunks, first = self._chunk(raw, position, _LONGEST_ENTRY * len(raw) + BLOCK)
        described = _fields(first).get(1)
        metadata = _fields(described) if isinstance(described, bytes) else {}
        if isinstance(version := metadata.get(1), int) and version != 1:
            raise InputError(f"{self._path} is of ArrayRecord version {version}, and only version 1 can be read.")
        entries = int(chunks[0]["count"]) - 1
        if version != 1 or metadata.get(2, 0) != entries or entries * CHUNK_HEADER > position:
            raise Fault(BAD_INDEX, chunks[0])

        positions = np.empty(entries + 1, np.uint32 if position < 1 << 32 else np.int64)
        counts, sizes = np.empty(entries, np.int64), np.empty(entries, np.int64)  # Only their beginnings are touched.
        length, group, decoded, largest, blocks = _read_entries(data, chunks, positions, counts, sizes)
        if length < 0 or metadata.get(3, 0) != length:
            raise Fault(BAD_INDEX, chunks[0])
        _, kind, _, codec = self._peek(int(positions[0]))
        options = metadata.get(4)
        stated = re.search(rb"window_log:(\d\d)\b", options) if isinstance(options, bytes) else None
        window = 0 if codec == UNCOMPRESSED else 1 << (int(stated[1]) if stated else 22 if codec == BROTLI else 20)
        return ChunkIndex(
            length=length,
            group=group,
            decoded=decoded,
            largest=largest,
            positions=positions,
            block_counts=counts[:blocks].copy(),
            block_sizes=sizes[:blocks].copy(),
            transposed=kind == TRANSPOSED,
            codec=codec,
            window=min(window, largest),
            stamp_at=position + skipped,
            stamp=stamp,
        )

    def _chunk(self, raw: Bytes, position: int, largest: int) -> tuple[Bytes, Table, bytes]:
        """Return a chunk, decoded and checked, with its first record."""
        chunks = one_chunk(position=position, span=len(raw), count=ANY, largest=min(largest, LARGEST), rows_stop=1)
        ((data, _),) = decoding.decoded(raw, chunks)
        first = decoding.records(data, chunks, np.zeros(1, np.int64)).array()
        return data, chunks, first[0].as_py()

    def _peek(self, position: int) -> tuple[int, int, int, int]:
        """Return a chunk's stored size, kind, records and codec.

        They are not yet verified, so they only choose the way.
        """
        raw = self._read(position, HEAD.size + BLOCK_HEADER).tobytes()
        boundary = -position % BLOCK
        raw = raw[:boundary] + raw[boundary + BLOCK_HEADER :]
        _, size, _, kind, _, codec = HEAD.unpack_from(raw)
        return size, kind & 255, kind >> 8, codec

    def _read(self, position: int, size: int) -> Bytes:
        raw = np.zeros(size, np.uint8)  # If the file shrinks meanwhile, the zeros fail a checksum.
        self._file.read_into(raw, position)
        return raw

    def _unfinished(self, evidence: str) -> InputError:
        return InputError(
            f"{self._path} is cut short or damaged at its end: {evidence}. Copy it again, or write it anew and "
            "close the writer. A Riegeli file without ArrayRecord's index cannot be read."
        )


def _fields(message: bytes) -> dict[int, int | bytes]:
    """Return the fields of a protocol buffer of numbers and strings, or none if it is malformed."""
    fields: dict[int, int | bytes] = {}
    at = 0
    try:
        while at < len(message):
            tag, at = read_varint(message, at)
            value, at = read_varint(message, at)
            if tag & 7 == 0:
                fields[tag >> 3] = value
            elif tag & 7 == 2 and at + value <= len(message):
                fields[tag >> 3], at = message[at : at + value], at + value
            else:
                return {}
    except ValueError:
        return {}
    return fields


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `data[at]`, and where it ends."""
    value = 0
    for place, byte in enumerate(data[at : at + LONGEST_VARINT]):
        value |= (byte & 127) << (7 * place)
        if byte < 128:
            return value, at + place + 1
    raise ValueError("an unfinished number")


@kernel
def _read_entries(
    data: Bytes, chunks: Table, positions: NDArray[Any], counts: Integers, sizes: Integers
) -> tuple[int, int, int, int, int]:
    """Give the records (-1 for a bad index), the group, all decoded bytes, the most in a chunk, and the blocks."""
    index: Any = chunks[0]
    entries, sizes_stop = index.count - 1, index.sizes_at + index.sizes_decoded
    size, sizes_at = varint(data, index.sizes_at, sizes_stop)
    at = index.values_at + size
    length = total = largest = blocks = 0
    group, free = 1, _FIRST_CHUNK
    for entry in range(entries):
        size, sizes_at = varint(data, sizes_at, sizes_stop)
        stop = at + size
        position = decoded = count = 0
        while at < stop:
            tag, at = varint(data, at, stop)
            value, at = varint(data, at, stop)
            if tag < 0 or value < 0 or tag & 7:
                return -1, 0, 0, 0, 0
            if tag == 1 << 3:
                position = value
            elif tag == 2 << 3:
                decoded = value
            elif tag == 3 << 3:
                count = value
        if entry == 0:
            group = count
        if position < free or count < 1 or count > group or (count < group and entry < entries - 1):
            return -1, 0, 0, 0, 0
        free = position + max(count, CHUNK_HEADER)  # Writers pad a chunk to a byte for each record.
        if free > index.position or decoded > LARGEST or total > LARGEST << 10:
            return -1, 0, 0, 0, 0
        positions[entry] = position
        length, total, largest = length + count, total + decoded, max(largest, decoded)
        if blocks == 0 or sizes[blocks - 1] + decoded + OFFSET * count > RUN:
            counts[blocks] = sizes[blocks] = 0
            blocks += 1
        counts[blocks - 1] += count
        sizes[blocks - 1] += decoded + OFFSET * count
    positions[entries] = index.position
    return length, group, total, largest, blocks
