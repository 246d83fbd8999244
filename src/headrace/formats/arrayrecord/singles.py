"""A short way for scattered records that each have a small, uncompressed chunk, where waiting for memory is the cost.

Such a record's size follows from the index. So all are allocated first, in the order in which they will be freed. Then
a few at a time are copied, verified and filled in within the processor's cache, while the next few are on their way.

It reports no faults. Whatever is not as expected, or not in the page cache, is left to the general way.
"""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.arrayrecord.chunks import examine
from headrace.formats.arrayrecord.fetching import LIBC, SMALL, copied, expect, major_faults
from headrace.formats.arrayrecord.highway import new_state
from headrace.formats.arrayrecord.index import ChunkIndex
from headrace.formats.arrayrecord.layout import (
    BLOCK,
    BLOCK_HEADER,
    CHUNK,
    CHUNK_HEADER,
    STAMP,
    UNCOMPRESSED,
    Bytes,
    Integers,
    Table,
)
from headrace.formats.arrayrecord.primitives import address, kernel, prefetch, word
from headrace.formats.arrayrecord.unpacking import API, allot, fill
from headrace.jit.compiler import inline
from headrace.storage.scattered_reads import USAGE_WORDS

_AT_ONCE = 32
_FRAME = CHUNK_HEADER + 2  # With the codec, and the length of the record's size.
_SOURCE = np.dtype([(name, np.int64) for name in ("file", "entry", "position", "span")], align=True)


def suits(index: ChunkIndex) -> bool:
    """Return whether most of a file's records can be taken this way."""
    plain = index.group == 1 and index.codec == UNCOMPRESSED and not index.transposed
    stored = int(index.positions[-1]) - int(index.positions[0])
    unpadded = stored < index.decoded + 2 * _FRAME * index.length + BLOCK
    return not index.length or (plain and unpadded and 2 * stored < SMALL * index.length)


def take(
    mapped: Integers, files: Table, positions: NDArray[Any], indices: Integers, room: Bytes
) -> tuple[list[bytes], Integers]:
    """Return the records with these numbers, and the places among them that must still be replaced."""
    assert len(room) >= _AT_ONCE * (STAMP + SMALL)
    count = len(indices)
    found, places = [b""] * count, np.arange(count)
    tables = np.empty(count, _SOURCE), np.empty(count + 1, np.int64), np.empty(count, np.int64)
    vectors, usage = np.empty(4 * _AT_ONCE + 2, np.int64), np.empty(USAGE_WORDS, np.int64)
    scratch = room, np.empty(1, CHUNK), new_state(), vectors, usage
    left = _take(LIBC, API, os.getpid(), mapped, files, positions, indices, id(found), places, *tables, *scratch)
    if left < 0:
        raise MemoryError
    return found, places[:left]


@inline
def _find(files: Table, positions: NDArray[Any], indices: Integers, sources: Table, offsets: Integers) -> None:
    """Fill in where each chunk is, and the `offsets` that the records should have. One that is left has no span."""
    for k in range(len(indices)):
        low, high = 0, len(files) - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if files[middle]["stop"] <= indices[k] else (low, middle)
        file: Any = files[low]
        entry = file.first_chunk + indices[k] - file.start if file.start <= indices[k] < file.stop else -1
        sources[k]["file"], sources[k]["entry"] = low, entry
        prefetch(address(positions, entry * positions.itemsize))
    offsets[0] = 0
    for k in range(len(indices)):
        source: Any = sources[k]
        source.position = source.span = size = 0
        if source.entry >= 0:
            source.position = positions[source.entry]
            source.span = positions[source.entry + 1] - source.position
            rest = source.span - _FRAME - BLOCK_HEADER * (-source.position & (BLOCK - 1) < source.span)
            size = rest - 1 if rest <= 128 else rest - 2  # Less the bytes that state it.
            if size < 0 or source.span > SMALL:
                source.span = size = 0
        offsets[k + 1] = offsets[k] + size


@kernel
def _take(
    libc: Integers,
    api: Integers,
    process: int,
    mapped: Integers,
    files: Table,
    positions: NDArray[Any],
    indices: Integers,
    target: int,
    places: Integers,
    sources: Table,
    offsets: Integers,
    contents: Integers,
    raw: Bytes,
    chunks: Table,
    state: Integers,
    vectors: Integers,
    usage: Integers,
) -> int:
    """Give the number left, whose places then begin `places`, or -1 if there is no memory.

    It stops once it has had to wait for storage, so it begins with few.
    """
    _find(files, positions, indices, sources, offsets)
    if not allot(api, offsets, target, places, contents):
        return -1
    chunk: Any = chunks[0]
    faults, count, done, left, step = major_faults(libc, usage), len(indices), 0, 0, 1
    while done < count:
        stop, used, size = min(done + step, count), 2, 0
        for k in range(done, stop):
            source: Any = sources[k]
            if k == done or source.file != sources[k - 1]["file"]:
                vectors[used], vectors[used + 1] = mapped[source.file] + files[source.file]["stamp_at"], STAMP
                used, size = used + 2, size + STAMP
            vectors[used], vectors[used + 1] = mapped[source.file] + source.position, source.span
            used, size = used + 2, size + source.span
        if not copied(libc, process, vectors, used, address(raw, 0), size):
            break
        at, same = 0, False
        for k in range(done, stop):
            if k + step < count:
                source = sources[k + step]
                expect(mapped[source.file] + source.position, source.span)
            source, size = sources[k], offsets[k + 1] - offsets[k]
            if k == done or source.file != sources[k - 1]["file"]:
                at, same = at + STAMP, word(raw, at) == files[source.file]["stamp"]
            chunk.at, chunk.position, chunk.span = at, source.position, source.span
            chunk.count, chunk.largest = 1, files[source.file]["largest"]
            sound = same and not examine(state, raw, chunk)
            if sound and chunk.codec == UNCOMPRESSED and not chunk.sizes_decoded and chunk.values_decoded == size:
                fill(api, contents[k], raw, chunk.values_at, size)
            else:
                places[left], left = k, left + 1
            at += source.span
        done, step = stop, min(2 * step, _AT_ONCE)
        if major_faults(libc, usage) != faults:
            break
    for k in range(done, count):
        places[left], left = k, left + 1
    return left
