"""Arrow IPC files and streams. Plain ones are read where they lie; compressed ones are decoded by blocks."""

import bisect
import contextlib
import itertools
import struct
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.windows import ReaderMemory
from headrace.formats.flatbuffers import FlatBuffersTable
from headrace.formats.mapped import Maps
from headrace.formats.schemas import CommonSchema, reading
from headrace.tables.blocks import batch_overhead
from headrace.tables.rows import ArrowRows

_NO_MARKER = (  # The format lets a writer leave it out, and a cut file then looks whole.
    "the stream does not end with its end marker. If its writer leaves that out, append the bytes FFFFFFFF00000000"
)
_SERIAL = pa.ipc.IpcReadOptions(use_threads=False)
_HEADER, _BUFFERS, _COMPRESSION = 2, 2, 3  # A message's field, and two of a record batch's.
_MOST_SHRUNK = 40_000  # More than zstd or LZ4 achieves, so a larger claim is damage.


class _File(NamedTuple):
    path: Path
    buffer: pa.Buffer
    places: list[int]

    @property
    def indexed(self) -> bool:
        return bool(self.buffer[:6].to_pybytes() == b"ARROW1")

    def batches(self, only: int | None = None) -> Generator[tuple[int, pa.RecordBatch], None, None]:
        """Those with rows, each with its number. Their buffers are long enough, but their offsets are unchecked."""
        with reading(self.path, "its schema or its footer"):
            source = pa.BufferReader(self.buffer)
            reader = (pa.ipc.open_file if self.indexed else pa.ipc.open_stream)(source, options=_SERIAL)
        number = only or 0
        while True:
            with reading(self.path, f"record batch {number}"):
                batch = self._indexed(reader, number) if self.indexed else self._streamed(reader, source)
                if batch is None:
                    return
                batch.validate()
            if batch.num_rows:
                yield number, batch
            if only is not None:
                return
            number += 1

    def _indexed(self, reader: Any, number: int) -> Any:
        return reader.get_batch(number) if number < reader.num_record_batches else None

    def _streamed(self, reader: Any, source: Any) -> Any:
        before = source.tell()
        try:
            return reader.read_next_batch()
        except StopIteration:
            # pyarrow takes a cut between two batches, or a length that has become zero, for the end.
            if source.tell() - before < 4 or self.buffer[source.tell() - 4 :].to_pybytes() != bytes(4):
                raise ValueError(_NO_MARKER) from None
            return None

    @property
    def known_batches(self) -> int:
        """How many batches it is known to have. A stream does not say."""
        return int(pa.ipc.open_file(self.buffer).num_record_batches) if self.indexed else 0

    def largest_decoded(self) -> int:
        """Return what its largest batch decodes to, without decoding any. It is zero unless it is compressed."""
        largest = 0
        with contextlib.suppress(pa.ArrowException, OSError, struct.error):  # Decoding will name the damage.
            for message in pa.ipc.MessageReader.open_stream(self.buffer[8 if self.indexed else 0 :]):
                if message.type == "record batch":
                    batch = FlatBuffersTable.root(message.metadata.to_pybytes()).table(_HEADER)
                    if not (batch and batch.table(_COMPRESSION)):
                        break
                    body, size = memoryview(message.body), 0
                    for start, length in batch.structs(_BUFFERS, "<qq"):
                        claimed = struct.unpack_from("<q", body, start)[0] if length else 0  # Each begins with it.
                        size += claimed if 0 <= claimed <= _MOST_SHRUNK * length else 0
                    largest = max(largest, size)
        return largest

    def holds(self, batch: pa.RecordBatch) -> bool:
        """Whether the batch lies in the map, and was not decoded out of it."""
        start, stop = self.buffer.address, self.buffer.address + self.buffer.size
        buffers = (buffer for column in batch.columns for buffer in column.buffers())
        return all(start <= buffer.address < stop for buffer in buffers if buffer is not None and buffer.size)


class IpcBlocks:
    """A block is a record batch of a file, or a whole stream, which has no index."""

    def __init__(self, schema: pa.Schema, files: Sequence[_File]) -> None:
        self.schema, self.cursor_bytes = schema, 0
        self.counts: list[int] = []
        self.sizes: list[int] = []
        self._blocks: list[tuple[_File, int | None]] = []
        stored, batches = schema, 0
        for file in files:
            for index, (number, batch) in enumerate(file.batches()):
                if file.indexed or not index:
                    self._blocks.append((file, number if file.indexed else None))
                    self.counts.append(0)
                    self.sizes.append(0)
                self.counts[-1] += batch.num_rows
                self.sizes[-1] += batch.select(file.places).get_total_buffer_size()
                self.cursor_bytes = max(self.cursor_bytes, batch.get_total_buffer_size())
                stored, batches = batch.schema, batches + 1
        reader = self.cursor_bytes + 2 * batch_overhead(stored)  # It decodes all the columns, whichever are chosen.
        streamed = any(only is None for _, only in self._blocks)
        batch_bytes = sum(self.sizes) // batches if streamed else max(self.sizes, default=0)
        decoding = reader + streamed * self.cursor_bytes  # A stream's last batch lives until the next is decoded.
        self.readers = ReaderMemory(decoding, reader, 0, batch_overhead(schema), max(1, batch_bytes))

    def spans(self, block: int) -> list[tuple[Path, int, int]]:
        return []

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        file, only = self._blocks[block]
        for number, whole in file.batches(only):
            with reading(file.path, f"record batch {number}"):
                (batch := whole.select(file.places)).validate(full=True)
            yield batch


def open_ipc(
    paths: Sequence[Path], columns: Sequence[str] | None, maps: Maps, budget: OpenBudget
) -> ArrowRows | IpcBlocks:
    common, files, packed = CommonSchema(columns), list[_File](), False
    batches, numbers, firsts = list[pa.RecordBatch](), list[int](), list[int]()
    for path in paths:
        with maps.opening(path) as buffer:
            file = _File(path, buffer, [])
            with reading(path, "its schema or its footer"):
                schema = (pa.ipc.open_file if file.indexed else pa.ipc.open_stream)(buffer).schema
                schema.names  # noqa: B018  # A name that is not UTF-8 shows only now.
                known = file.known_batches
            what = f"Opening {path}, of {len(schema):,} columns,"
            # A batch lives until the next has been decoded.
            budget.need(3 * batch_overhead(schema) + min(2, known or 2) * file.largest_decoded(), what)
            found = file.batches()
            first = next(found, None)
            file.places.extend(common.places(path, schema, has_rows=first is not None))
            files.append(file)
            firsts.append(len(batches))
            packed |= first is not None and not file.holds(first[1])
            each = batch_overhead(common.schema)
            for number, batch in itertools.chain([first], found) if first and not packed else ():
                budget.hold(each, what, later=each * max(0, known - number - 1))
                batches.append(batch.select(file.places))
                numbers.append(number)
            first = None
            found.close()
    if packed:
        return IpcBlocks(common.schema, files)

    def origin(chunk: int) -> str:
        path = paths[bisect.bisect_right(firsts, chunk) - 1]
        return f"{path} (record batch {numbers[chunk]})" if numbers else str(path)

    return ArrowRows(common.schema, batches, origin)
