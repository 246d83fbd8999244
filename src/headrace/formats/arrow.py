"""Arrow IPC files and streams. Plain ones are read where they lie, and compressed ones are decoded by blocks.

Where the mapping has to be filled, only the batches and columns of a plain file that are read are ever fetched. A
stream has no index, and a compressed file must be decoded to be measured, so those are fetched whole.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import struct
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource, ByteSources, SourceRange
from headrace.storage.objects.retries import StorageError
from headrace.tables.blocks import batch_overhead
from headrace.tables.data import RecordData
from headrace.tables.mapping import MappedFiles, mapping_of
from headrace.tables.record_format import TableFormat
from headrace.tables.rows import ArrowRows, Selection
from headrace.tables.schemas import CommonSchema, conformed, reading

_NO_MARKER = (  # The format lets a writer leave it out, and a cut file then looks whole.
    "the stream does not end with its end marker. If its writer leaves that out, append the bytes FFFFFFFF00000000"
)
_SERIAL = pa.ipc.IpcReadOptions(use_threads=False)
_HEADER, _BUFFERS, _COMPRESSION = 2, 2, 3  # A message's field, and two of a record batch's.
_DICTIONARIES, _BATCHES = 2, 3  # The footer's fields.
_MAGIC = b"ARROW1"
_END_BYTES = 4 + len(_MAGIC)  # The footer's length, and the magic again.
_AHEAD_BYTES = 8 << 20
_MOST_SHRUNK = 40_000  # More than zstd or LZ4 achieves, so a larger claim is damage.


class Arrow(TableFormat):
    name, title, magic = "arrow", "Arrow", (_MAGIC, b"\xff" * 4)
    suffixes = (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream")
    takes = ("schema",)

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        mapping = mapping_of(sources)
        open_files = functools.partial(_open, sources, columns, self.options.types, mapping, budget)
        if not mapping.complete:
            if data := _open_unfilled(open_files, sources, mapping, budget):
                sources.note_copy("Arrow is read in place")
                return data
            mapping.fill(sources.whole())
            sources.note_copy("an Arrow stream or compressed file cannot be read by ranges", "all of it")
        return open_files()


class _IpcFile(NamedTuple):
    """One mapped file or stream. `places` are those of the chosen columns."""

    source: ByteSource
    buffer: pa.Buffer
    places: list[int]

    @property
    def indexed(self) -> bool:
        return bool(self.buffer[:6].to_pybytes() == _MAGIC)

    def batches(self, only: int | None = None) -> Generator[tuple[int, pa.RecordBatch], None, None]:
        """Yield the batches with rows, each with its number.

        Their buffers are long enough, but their offsets are unchecked."""
        with reading(self.source, "its schema or its footer"):
            source = pa.BufferReader(self.buffer)
            reader = (pa.ipc.open_file if self.indexed else pa.ipc.open_stream)(source, options=_SERIAL)
        number = only or 0
        while True:
            with reading(self.source, f"record batch {number}"):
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
        """Return whether the batch lies in the map, and was not decoded out of it."""
        start, stop = self.buffer.address, self.buffer.address + self.buffer.size
        buffers = (buffer for column in batch.columns for buffer in column.buffers())
        return all(start <= buffer.address < stop for buffer in buffers if buffer is not None and buffer.size)


class IpcBlocks:
    """Batches that are decoded or converted, as blocks. A block is a file's record batch, or a whole stream."""

    def __init__(self, schema: pa.Schema, files: Sequence[_IpcFile], conversions: int) -> None:
        self.schema, self.cursor_bytes = schema, 0
        self.counts: list[int] = []
        self.sizes: list[int] = []
        self._blocks: list[tuple[_IpcFile, int | None]] = []
        self.files: list[int] = []
        stored, batches = schema, 0
        for place, file in enumerate(files):
            for index, (number, batch) in enumerate(file.batches()):
                if file.indexed or not index:
                    self._blocks.append((file, number if file.indexed else None))
                    self.files.append(place)
                    self.counts.append(0)
                    self.sizes.append(0)
                self.counts[-1] += batch.num_rows
                self.sizes[-1] += batch.select(file.places).get_total_buffer_size() + 8 * conversions * batch.num_rows
                self.cursor_bytes = max(self.cursor_bytes, batch.get_total_buffer_size())
                stored, batches = batch.schema, batches + 1
        reader = self.cursor_bytes + 2 * batch_overhead(stored)  # It decodes all the columns, whichever are chosen.
        streamed = any(only is None for _, only in self._blocks)
        batch_bytes = sum(self.sizes) // batches if streamed else max(self.sizes, default=0)
        decoding = reader + streamed * self.cursor_bytes  # A stream's last batch lives until the next is decoded.
        self.readers = ReaderMemory(decoding, reader, 0, batch_overhead(schema), max(1, batch_bytes))

    def spans(self, block: int) -> list[SourceRange]:
        return []

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        file, only = self._blocks[block]
        for number, whole in file.batches(only):
            with reading(file.source, f"record batch {number}"):
                (batch := whole.select(file.places)).validate(full=True)
            yield conformed(batch, self.schema, file.source)


def _open(
    sources: ByteSources,
    columns: Sequence[str] | None,
    types: Mapping[str, pa.DataType],
    mapping: MappedFiles,
    budget: OpenBudget,
) -> RecordData:
    common, files, packed = CommonSchema(columns, types), list[_IpcFile](), False
    batches, numbers, firsts = list[pa.RecordBatch](), list[int](), list[int]()
    for source in sources:
        with mapping.opening(source) as buffer:
            file = _IpcFile(source, buffer, [])
            with reading(source, "its schema or its footer"):
                schema = (pa.ipc.open_file if file.indexed else pa.ipc.open_stream)(buffer).schema
                schema.names  # noqa: B018  # A name that is not UTF-8 shows only now.
                known = file.known_batches
            what = f"Opening {source}, of {len(schema):,} columns,"
            # A batch lives until the next has been decoded.
            budget.need(3 * batch_overhead(schema) + min(2, known or 2) * file.largest_decoded(), what)
            found = file.batches()
            first = next(found, None)
            file.places.extend(common.add(source, schema, has_rows=first is not None))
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
    schema = common.finish(sources)
    if packed or common.conversions:
        blocks = IpcBlocks(schema, files, common.conversions)
        return dataclasses.replace(RecordData.of_blocks(blocks, sources, blocks.files), mapping=mapping)
    owners = [bisect.bisect_right(firsts, chunk) - 1 for chunk in range(len(batches))]

    def origin(chunk: int) -> str:
        return f"{sources[owners[chunk]]} (record batch {numbers[chunk]})" if numbers else str(sources)

    rows = ArrowRows(schema, [conformed(batch, schema, sources) for batch in batches], origin)
    return dataclasses.replace(RecordData.of_rows(rows, mapping, sources), files=owners)


def _open_unfilled(
    open_files: Callable[[], RecordData], sources: ByteSources, mapping: MappedFiles, budget: OpenBudget
) -> RecordData | None:
    """Return rows that fill the mapping as they are read, or None if the files cannot be opened by their metadata."""
    held, buffers = budget.held, dict[ByteSource, pa.Buffer]()
    for source in sources:
        with mapping.opening(source) as buffer:
            buffers[source] = buffer
    try:
        _fill_metadata(buffers, mapping)
        if (data := open_files()).rows:
            filling = RecordData.of_rows(_FillingRows(data.rows, buffers, mapping), mapping, sources)
            return dataclasses.replace(filling, files=data.files)
    except StorageError:
        raise
    except (InputError, ValueError, struct.error):
        pass  # With all its bytes, it either opens or gives the true cause.
    budget.held = held
    return None


def _fill_metadata(buffers: dict[ByteSource, pa.Buffer], mapping: MappedFiles) -> None:
    """Fill in the footers, and then the dictionaries and the header of each batch, which the footers list."""
    views = {source: memoryview(buffer) for source, buffer in buffers.items()}
    mapping.fill((each, at, at + _END_BYTES) for each in views for at in (0, max(0, len(views[each]) - _END_BYTES)))
    if any(bytes(view[: len(_MAGIC)]) != _MAGIC for view in views.values()):
        raise ValueError("a stream has no footer")
    footers = {
        source: len(view) - _END_BYTES - struct.unpack_from("<I", view, -_END_BYTES)[0]
        for source, view in views.items()
    }
    mapping.fill((source, max(0, start), len(views[source])) for source, start in footers.items())
    ranges: list[SourceRange] = []
    for source, start in footers.items():
        footer = FlatBuffersTable.root(bytes(views[source][start:]))
        # For each message, a footer has its offset and the sizes of its two parts.
        ranges += [(source, at, at + header + body) for at, header, body in footer.structs(_DICTIONARIES, "<qi4xq")]
        ranges += [(source, at, at + header) for at, header, _ in footer.structs(_BATCHES, "<qi4xq")]
    if not all(0 <= start <= stop <= len(views[source]) for source, start, stop in ranges):
        raise ValueError("a footer is damaged")
    mapping.fill(ranges)


class _FillingRows(ArrowRows):
    """Rows whose batches lie in an unfilled mapping, and are zeros until a row of theirs is selected."""

    def __init__(self, rows: ArrowRows, buffers: dict[ByteSource, pa.Buffer], mapping: MappedFiles) -> None:
        super().__init__(rows.schema, rows.batches, rows.origin)
        self._mapping, self._files = mapping, sorted(buffers.items(), key=lambda file: file[1].address)
        self._addresses = [buffer.address for _, buffer in self._files]
        self._batch_bytes = [
            sum(stop - start for _, start, stop in self._ranges(chunk)) for chunk in range(len(self.batches))
        ]
        self._missing = np.ones(len(self.batches), bool)

    def select(self, rows: Indices) -> Selection:
        chunks = np.unique(np.searchsorted(self.starts[1:-1], rows, side="right"))
        if len(rows) and (wanted := chunks[self._missing[chunks]].tolist()):
            if chunks[-1] - chunks[0] < len(chunks):  # They are read in order, so the next ones come too.
                room = _AHEAD_BYTES
                while wanted[-1] + 1 < len(self.batches) and (room := room - self._batch_bytes[wanted[-1] + 1]) > 0:
                    wanted.append(wanted[-1] + 1)
            self._mapping.fill(each for chunk in wanted for each in self._ranges(chunk))
            self._missing[wanted] = False
        return super().select(rows)

    def _ranges(self, chunk: int) -> Iterator[SourceRange]:
        for buffer in (each for column in self.batches[chunk].columns for each in column.buffers() if each):
            source, whole = self._files[bisect.bisect_right(self._addresses, buffer.address) - 1]
            if not 0 <= (start := buffer.address - whole.address) <= whole.size - buffer.size:
                raise ValueError("a buffer was decoded, and does not lie in the file")
            yield source, start, start + buffer.size


class FlatBuffersTable(NamedTuple):
    """A table of Arrow's metadata, for the few fields that pyarrow does not show.

    A field is named by its number in the schema. Damage raises `struct.error`.
    """

    content: bytes
    start: int

    @classmethod
    def root(cls, content: bytes) -> "FlatBuffersTable":
        return cls(content, struct.unpack_from("<I", content)[0])

    def table(self, field: int) -> "FlatBuffersTable | None":
        return None if (at := self._target(field)) is None else FlatBuffersTable(self.content, at)

    def structs(self, field: int, form: str) -> list[tuple[Any, ...]]:
        """Return a vector of structs, each unpacked by the `struct` format."""
        if (at := self._target(field)) is None:
            return []
        size = struct.calcsize(form) * self._number("<I", at)
        return list(struct.iter_unpack(form, self.content[at + 4 : at + 4 + size]))

    def _target(self, field: int) -> int | None:
        fields, slot = self.start - self._number("<i", self.start), 4 + 2 * field
        if slot >= self._number("<H", fields) or not (offset := self._number("<H", fields + slot)):
            return None
        return self.start + offset + self._number("<I", self.start + offset)

    def _number(self, form: str, at: int) -> int:
        return int(struct.unpack_from(form, self.content, at)[0])
