"""Keeps Parquet's footers in a fixed amount of memory.

    version, schema | rows | row group | row group | ... | the writer's notes

The first files' are kept as pyarrow has parsed them. Of the others, only where each row group is described is kept.
To read one, a footer that lists it alone is put together, so the cost never depends on how many more its file has.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.storage.byte_source import ByteReader, ByteSource

_PARSED_BYTES, _FRAME_BYTES = 8 << 20, 4 << 20
_GUESS = 1 << 16  # Most footers are shorter, and so take one read.
_PARSED_TIMES = 16  # What pyarrow takes to parse a footer, for each of its bytes.
_END = 8  # The footer's length, and the magic.
_NEXT_FIELD = _ONE_VALUE = 16
_NEXT_I32 = 0x15  # In Thrift's compact form: the next field, which is a 32-bit integer.
_HEADER_BYTES = 16  # Of a page's header, as far as its sizes.


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    content: bytes
    start: int


class _FooterParts(NamedTuple):
    head: range
    groups: NDArray[np.int64]  # Where each begins, and the last ends.
    tail: range
    frame: tuple[bytes, bytes] | None  # The head and the tail, which most files share.


def read_footer(source: ByteSource, budget: OpenBudget | None = None) -> Footer:
    size = source.size
    with source.open() as file:
        ending = _read(file, range(max(0, size - _GUESS), size))
        length = int.from_bytes(ending[-_END:-4], "little") + _END
        if len(ending) < length <= size and ending.endswith(b"PAR1"):
            if budget:
                budget.need(_PARSED_TIMES * length, f"Parsing the footer of {source}")
            ending = _read(file, range(size - length, size - len(ending))) + ending
    return Footer(pq.read_metadata(pa.BufferReader(ending)), ending[-length:-_END], size - length)


class Footers:
    def __init__(self) -> None:
        self._parsed: dict[ByteSource, pq.FileMetaData] = {}
        self._parts: dict[ByteSource, _FooterParts] = {}
        self._frames: dict[tuple[bytes, bytes], tuple[bytes, bytes]] = {}
        self._parsed_bytes = self._frame_bytes = 0

    def add(self, source: ByteSource, footer: Footer) -> None:
        if source in self._parsed or source in self._parts:
            return
        size = 2 * len(footer.content) + 1000 * (footer.metadata.num_columns + 1) * (footer.metadata.num_row_groups + 1)
        if self._parsed_bytes + size <= _PARSED_BYTES or not (bounds := _bounds(footer)):
            self._parsed[source] = footer.metadata
            self._parsed_bytes += size
            return
        frame = footer.content[: bounds[0]], footer.content[bounds[-1] :]
        if frame not in self._frames and self._frame_bytes < _FRAME_BYTES:
            self._frames[frame] = frame
            self._frame_bytes += sum(map(len, frame))
        start, stop = footer.start, footer.start + len(footer.content)
        head, tail = range(start, start + bounds[0]), range(start + bounds[-1], stop)
        self._parts[source] = _FooterParts(head, start + np.array(bounds[1:]), tail, self._frames.get(frame))

    def spans(self, source: ByteSource, number: int) -> list[list[int]]:
        """Return the range of the footer that `of_group` will read for this row group alone, if any."""
        return [parts.groups[number : number + 2].tolist()] if (parts := self._parts.get(source)) else []

    def of_group(self, source: ByteSource, number: int, rows: int) -> tuple[pq.FileMetaData, int]:
        """Return metadata that has this row group, and the group's number there."""
        if not (parts := self._parts.get(source)):
            return self._parsed[source], number
        from headrace.formats.parquet import thrift

        with source.open() as file:
            head, tail = parts.frame or (_read(file, parts.head), _read(file, parts.tail))
            group = _read(file, range(*parts.groups[number : number + 2]))
        content = head + thrift.integer(rows) + bytes([_NEXT_FIELD | thrift.LIST, _ONE_VALUE | thrift.STRUCT])
        content += group + tail
        return pq.read_metadata(pa.BufferReader(content + len(content).to_bytes(4, "little") + b"PAR1")), 0


def _read(file: ByteReader, span: range) -> bytes:
    content = bytearray(len(span))
    return bytes(content[: file.read_into(content, span.start)])


def _bounds(footer: Footer) -> list[int] | None:
    """Return where the number of rows begins, where each row group does, and where the last ends.

    It is None unless the fields come in their order, as every known writer has them.
    """
    from headrace.formats.parquet import thrift  # It needs Numba, which few sources should wait for.

    content, starts, at = np.frombuffer(footer.content, np.uint8), list[int](), 0
    try:
        for kind in (thrift.I32, thrift.LIST, thrift.I64, thrift.LIST):
            if content[at] != _NEXT_FIELD | kind:
                return None
            starts.append(at + 1)
            at = thrift.end_of(content, at + 1, kind)
        first = starts[3] + 1
        bounds = [starts[2], thrift.end_of(content, first, thrift.I32) if content[starts[3]] >> 4 == 15 else first]
        for _ in range(footer.metadata.num_row_groups):
            bounds.append(thrift.end_of(content, bounds[-1], thrift.STRUCT))
    except (ValueError, IndexError):
        return None
    return bounds if bounds[-1] == at else None


def largest_first_page(source: ByteSource, chunk: pq.ColumnChunkMetaData) -> int:
    """Return the uncompressed size of the chunk's dictionary page or of its first data page, whichever is larger.

    The footer does not say. Writers aim for 1 MB, but pyarrow looks only after every 1,024 values, so a page of images
    can be 100 MB.
    """
    starts = [chunk.data_page_offset, chunk.dictionary_page_offset if chunk.has_dictionary_page else 0]
    sizes = [0]
    with source.open() as file:
        for start in filter(lambda start: 0 < start < source.size, starts):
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
