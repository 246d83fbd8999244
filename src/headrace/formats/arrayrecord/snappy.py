"""Snappy, decoded in a kernel: pyarrow's decoder takes one stream a call, and a stream is often one small record."""

from typing import Any

import numpy as np

from headrace.formats.arrayrecord.layout import Bytes, Table
from headrace.formats.arrayrecord.primitives import kernel, move, varint
from headrace.jit.compiler import inline

BEST_RATIO = 22  # Three bytes can stand for 64.
_SHORT = 16  # A copy of a fixed size needs no call.


@inline
def _decode(raw: Bytes, at: int, stop: int, out: Bytes, start: int, end: int) -> bool:
    stated, at = varint(raw, at, stop)
    if stated != end - start:
        return False
    to = start
    while at < stop:
        tag: Any = np.int64(raw[at])
        kind, size = tag & 3, (tag >> 2) + 1
        extra = max(size - 60, 0) if kind == 0 else 1 << (kind - 1)
        at += 1
        if extra > stop - at:
            return False
        number: Any = 0
        for place in range(extra):
            number |= np.int64(raw[at + place]) << (8 * place)
        at += extra
        if kind == 0:  # Bytes as they are.
            if extra:
                size = number + 1
            if size > stop - at or size > end - to:
                return False
            if size <= _SHORT <= min(stop - at, end - to):
                move(out, to, raw, at, _SHORT)
            else:
                move(out, to, raw, at, size)
            at += size
        else:  # Bytes that lie `number` back in the output.
            if kind == 1:
                size, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
            if number == 0 or number > to - start or size > end - to:
                return False
            if size <= number and size <= _SHORT <= end - to:
                move(out, to, out, to - number, _SHORT)
            elif size <= number:
                move(out, to, out, to - number, size)
            else:
                for place in range(to, to + size):
                    out[place] = out[place - number]
        to += size
    return to == end


@kernel
def decode(raw: Bytes, chunks: Table, out: Bytes) -> int:
    """Fill `out` with the chunks' sizes and values, and point the chunks there. Return a damaged chunk, or -1."""
    to = 0
    for i in range(len(chunks)):
        chunk: Any = chunks[i]
        sizes = chunk.sizes_at, chunk.sizes_stored, chunk.sizes_decoded
        values = chunk.values_at, chunk.values_stored, chunk.values_decoded
        chunk.sizes_at, chunk.values_at = to, to + chunk.sizes_decoded
        for at, stored, decoded in (sizes, values):
            if decoded and not _decode(raw, at, at + stored, out, to, to + decoded):
                return i
            to += decoded
    return -1
