"""Kernels that verify chunks and cut records out of them. Each gives a fault, or SOUND, and the chunk that has it."""

from typing import Any

from headrace.formats.arrayrecord.highway import checksum
from headrace.formats.arrayrecord.layout import (
    ANY,
    BAD_BLOCK,
    BAD_CODEC,
    BAD_DATA,
    BAD_HEADER,
    BAD_KIND,
    BAD_LENGTH,
    BAD_SIZES,
    BAD_STREAM,
    BLOCK,
    BLOCK_HEADER,
    BROTLI,
    CHUNK_HEADER,
    LONGEST_VARINT,
    PLAIN,
    SNAPPY,
    SOUND,
    UNCOMPRESSED,
    ZSTD,
    Bytes,
    Integers,
    Table,
)
from headrace.formats.arrayrecord.primitives import kernel, move, varint, word
from headrace.jit.compiler import inline

MARK = 8  # Bytes, which follow each stream's output where many streams are decompressed as one.


@inline
def _strip(state: Integers, raw: Bytes, at: int, span: int, position: int) -> int:
    stop = at + span
    header = at + (-position & (BLOCK - 1))
    kept = min(header, stop)
    while header < stop:
        if header + BLOCK_HEADER > stop or checksum(state, raw, header + 8, BLOCK_HEADER - 8) != word(raw, header):
            return -1
        size = min(header + BLOCK, stop) - header - BLOCK_HEADER
        move(raw, kept, raw, header + BLOCK_HEADER, size)
        kept += size
        header += BLOCK
    return kept - at


@kernel
def strip(state: Integers, raw: Bytes, position: int) -> int:
    """Remove the block headers from bytes read at `position`. Return the bytes left, or -1 for a damaged header."""
    return _strip(state, raw, 0, len(raw), position)


@inline
def examine(state: Integers, raw: Bytes, chunk: Any) -> int:
    """Check each checksum and length, and find the sizes and the values."""
    at = chunk.at
    length = _strip(state, raw, at, chunk.span, chunk.position)
    if length < CHUNK_HEADER:
        return BAD_BLOCK if length < 0 else BAD_LENGTH
    if checksum(state, raw, at + 8, CHUNK_HEADER - 8) != word(raw, at):
        return BAD_HEADER
    size, count, decoded = word(raw, at + 8), word(raw, at + 24) >> 8, word(raw, at + 32)
    if size < 1 or size > length - CHUNK_HEADER:
        return BAD_LENGTH
    if checksum(state, raw, at + CHUNK_HEADER, size) != word(raw, at + 16):
        return BAD_DATA
    if raw[at + 24] != PLAIN:
        return BAD_KIND
    if chunk.count == ANY and 0 < count <= chunk.span:  # Writers pad a chunk to a byte for each record.
        chunk.count = count
    if count < 1 or count != chunk.count or decoded < 0 or decoded > chunk.largest:
        return BAD_LENGTH

    stop = at + CHUNK_HEADER + size
    codec = raw[at + CHUNK_HEADER]
    sizes_decoded, sizes_at = varint(raw, at + CHUNK_HEADER + 1, stop)
    sizes_stop = values_at = sizes_at + sizes_decoded
    if sizes_decoded < 0 or sizes_stop > stop:
        return BAD_LENGTH
    values_decoded = stop - values_at
    if codec == ZSTD or codec == BROTLI or codec == SNAPPY:  # noqa: SIM109
        sizes_decoded, sizes_at = varint(raw, sizes_at, sizes_stop)
        values_decoded, values_at = varint(raw, values_at, stop)
    elif codec != UNCOMPRESSED:
        return BAD_CODEC
    if values_decoded != decoded or sizes_decoded < count or sizes_decoded > LONGEST_VARINT * count:
        return BAD_LENGTH
    # Every codec leaves so few bytes as they are, at or near its stream's end. Found there, a lone record's size
    # needs no decompressing.
    end = sizes_stop - (codec == BROTLI)
    if count == 1 and sizes_decoded <= end - sizes_at and varint(raw, end - sizes_decoded, end) == (decoded, end):
        sizes_decoded = 0
    chunk.codec = codec
    chunk.sizes_at, chunk.sizes_stored, chunk.sizes_decoded = sizes_at, sizes_stop - sizes_at, sizes_decoded
    chunk.values_at, chunk.values_stored, chunk.values_decoded = values_at, stop - values_at, decoded
    return SOUND


@kernel
def verify(state: Integers, raw: Bytes, chunks: Table) -> tuple[int, int, bool]:
    """Examine each chunk, and say also whether the codecs differ."""
    mixed = False
    for i in range(len(chunks)):
        fault = examine(state, raw, chunks[i])
        if fault != SOUND:
            return fault, i, mixed
        mixed |= chunks[i]["codec"] != chunks[0]["codec"]
    return SOUND, 0, mixed


@kernel
def join(raw: Bytes, chunks: Table, mark: Bytes) -> tuple[int, int]:
    """Close up the compressed streams, with the stream `mark` after each. Return their end and their decoded size.

    Two marks fit in the place of a chunk's header. The chunks then point into the output that is to come.
    """
    end, decoded = chunks[0]["at"], 0
    for i in range(len(chunks)):
        chunk: Any = chunks[i]
        chunk.at = end
        if chunk.sizes_decoded:
            move(raw, end, raw, chunk.sizes_at, chunk.sizes_stored)
            move(raw, end + chunk.sizes_stored, mark, 0, len(mark))
            end += chunk.sizes_stored + len(mark)
            chunk.sizes_at = decoded
            decoded += chunk.sizes_decoded + MARK
        move(raw, end, raw, chunk.values_at, chunk.values_stored)
        move(raw, end + chunk.values_stored, mark, 0, len(mark))
        end += chunk.values_stored + len(mark)
        chunk.values_at = decoded
        decoded += chunk.values_decoded + MARK
    return end, decoded


@kernel
def locate(
    data: Bytes, chunks: Table, mark: int, rows: Integers, starts: Integers, offsets: Integers
) -> tuple[int, int]:
    """Fill in where each wanted row `starts`, and the `offsets` that they would have end to end, as in Arrow.

    Each chunk's rows ascend.
    """
    base = chunks[0]["rows_start"]
    offsets[0] = 0
    for i in range(len(chunks)):
        chunk: Any = chunks[i]
        at, sizes_stop = chunk.sizes_at, chunk.sizes_at + chunk.sizes_decoded
        start, stop = chunk.values_at, chunk.values_at + chunk.values_decoded
        if chunk.codec == ZSTD or chunk.codec == BROTLI:
            if word(data, stop) != mark or (chunk.sizes_decoded and word(data, sizes_stop) != mark):
                return BAD_STREAM, i
        wanted = chunk.rows_start
        for row in range(chunk.count):
            size = chunk.values_decoded
            if chunk.sizes_decoded:
                size, at = varint(data, at, sizes_stop)
            if size < 0 or size > stop - start:
                return BAD_SIZES, i
            if wanted < chunk.rows_stop and rows[wanted] == row:
                starts[wanted - base] = start
                offsets[wanted - base + 1] = offsets[wanted - base] + size
                wanted += 1
            start += size
        if start != stop or at != sizes_stop:
            return BAD_SIZES, i
    return SOUND, 0


@kernel
def gather(data: Bytes, starts: Integers, offsets: Integers, target: Bytes) -> None:
    for k in range(len(starts)):
        move(target, offsets[k], data, starts[k], offsets[k + 1] - offsets[k])


@kernel
def add_up(sizes: Bytes, offsets: Integers, total: int) -> bool:
    """Turn a chunk's sizes into offsets. Return False unless they are as many as the records, and add up to `total`."""
    at = offsets[0] = 0
    for row in range(len(offsets) - 1):
        size, at = varint(sizes, at, len(sizes))
        if size < 0 or size > total - offsets[row]:
            return False
        offsets[row + 1] = offsets[row] + size
    return bool(at == len(sizes) and offsets[-1] == total)
