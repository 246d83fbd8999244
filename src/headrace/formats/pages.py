"""Finds how large a Parquet column's pages are, which the footer does not say.

Writers aim for 1 MB, but pyarrow looks only after every 1,024 values, so a page of images can be 100 MB.
"""

from pathlib import Path
from typing import Any

from headrace.storage.local import reader_of

_NEXT_I32 = 0x15  # In Thrift's compact form: the next field, which is a 32-bit integer.
_HEADER_BYTES = 16


def largest_first_page(path: Path, chunk: Any) -> int:
    """Return the uncompressed size of the chunk's dictionary page or of its first data page, whichever is larger."""
    starts = [chunk.data_page_offset, chunk.dictionary_page_offset if chunk.has_dictionary_page else 0]
    sizes = [0]
    with reader_of(path) as file:
        for start in filter(lambda start: 0 < start < path.stat().st_size, starts):
            file.read_into(header := bytearray(_HEADER_BYTES), start)
            sizes.append(_uncompressed_size(header))
    return min(max(sizes), int(chunk.total_uncompressed_size))


def _uncompressed_size(header: bytearray) -> int:
    """Return a page header's second field, which follows the one byte of its type. It is a zigzag varint."""
    if header[0] != _NEXT_I32 or header[2] != _NEXT_I32:
        return 0  # The decoder will say what is wrong.
    value = 0
    for place, byte in enumerate(header[3:8]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return value >> 1
