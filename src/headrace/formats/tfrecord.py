"""TFRecord files of `tf.train.Example` messages. The messages themselves are the matter of `example/`.

A file is a run of frames, and has no index. One pass finds its records and their features. After that, any record of a
plain file can be read alone, and a compressed file is one block.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
from isal import isal_zlib
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.formats.example import kernels
from headrace.formats.example.decoding import ExampleDecoder, ExampleSurveyor, place
from headrace.formats.example.encoding import encode_examples
from headrace.formats.example.kernels import CRC_TABLES, FRAME_BYTES, HEADER_BYTES
from headrace.formats.example.surveys import Surveyed, survey_all
from headrace.formats.example.tfds import declared_beside
from headrace.storage.byte_source import ByteSource, ByteSources, SourceRange
from headrace.storage.compression import DECODER_BYTES, Unpacking, codec_of, without_compression
from headrace.tables.blocks import batch_overhead
from headrace.tables.data import RecordData
from headrace.tables.decoded_rows import DecodedRows, by_file, read_ranges
from headrace.tables.record_format import TableFormat
from headrace.tables.schemas import reading
from headrace.tables.stores import TableStore

_NAME = re.compile(r"\.tfrec(ords?)?([-_.]\d+([-_]of[-_]\d+)?)?(\.(zlib|zz|z))?$")
_PIECE_BYTES, _BLOCK_BYTES = 1 << 20, 4 << 20
_PIECE_CELLS = 1 << 16  # Rows times columns. A feature that a record lacks still takes memory.
_LARGEST_RECORD_BYTES = (1 << 31) + FRAME_BYTES


class TFRecord(TableFormat):
    name, title, suffixes = "tfrecord", "TFRecord", (".tfrecord", ".tfrecords", ".tfrec")
    takes = ("schema",)
    is_archive = True

    def has_name(self, name: str) -> bool:
        return bool(_NAME.search(without_compression(name).lower()))

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        files = _TFRecordFiles(sources, columns, self.options.types, threads, budget)
        store = TableStore(DecodedRows(files.schema, str(sources), files.take)) if files.is_plain else None
        return RecordData(sum(files.counts), files.schema, store, files, sources=sources, files=files.files)


def encode_records(batch: pa.RecordBatch) -> bytes:
    """Return the rows as framed `tf.train.Example` records. Any number of such runs, end to end, are a TFRecord file.

    A null is a feature that is left out. A column that an Example cannot hold without loss is a `UsageError`.
    """
    encoded, starts, stops = encode_examples(batch, HEADER_BYTES, FRAME_BYTES - HEADER_BYTES)
    kernels.seal_frames(CRC_TABLES, starts, stops)
    return encoded.tobytes()


class _TFRecordFiles:
    """The records of some files, by number or block by block."""

    def __init__(
        self,
        sources: ByteSources,
        columns: Sequence[str] | None,
        types: Mapping[str, pa.DataType],
        threads: int,
        budget: OpenBudget,
    ) -> None:
        surveyed = survey_all(sources, functools.partial(_survey, sources, budget), threads, budget)
        surveys, self._offsets = [survey for survey, _ in surveyed], [offsets for _, offsets in surveyed]
        declared = declared_beside(sources[0].path)
        self._decoder = ExampleDecoder(list(zip(sources, surveys, strict=True)), columns, types, declared)
        self._sources, self.schema = sources, self._decoder.schema
        self._starts = np.cumsum([0, *(survey.rows for survey in surveys)])
        self._most_rows = max(1, _PIECE_CELLS // max(1, len(self.schema)))
        self.is_plain = all(len(offsets) or not survey.rows for survey, offsets in surveyed)
        self.files: list[int] = []
        self.counts: list[int] = []
        self.sizes: list[int] = []
        self._firsts: list[int] = []
        widening = 1.0
        for file, (survey, offsets) in enumerate(surveyed):
            decoded = survey.decoded_bytes(self.schema.names)
            widening = max(widening, min(8, decoded / max(1, survey.size)))
            marks = np.searchsorted(offsets, np.arange(0, offsets.max(initial=0), _BLOCK_BYTES))
            for first, last in itertools.pairwise(sorted({0, *map(int, marks), survey.rows})):
                share = (offsets[last] - offsets[first]) / offsets[-1] if len(offsets) else 1
                self.files.append(file)
                self.counts.append(last - first)
                self.sizes.append(int(decoded * share) + 1)
                self._firsts.append(first)
        piece = min(_PIECE_BYTES, max(survey.size for survey in surveys)) + max(survey.largest for survey in surveys)
        self.cursor_bytes = int(piece * (2 + widening)) + DECODER_BYTES["gzip"]
        codecs = (_codec(source) for source, offsets in zip(sources, self._offsets, strict=True) if not len(offsets))
        paused = self.cursor_bytes + DECODER_BYTES.get(next(codecs, None) or "", 0)
        self.readers = ReaderMemory(paused + 40 * _PIECE_CELLS, paused, 0, batch_overhead(self.schema), _PIECE_BYTES)

    def spans(self, block: int) -> list[SourceRange]:
        source, offsets, first = self._sources[file := self.files[block]], self._offsets[file], self._firsts[block]
        if not len(offsets):
            return [(source, 0, source.size)]
        return [(source, int(offsets[first]), int(offsets[first + self.counts[block]]))]

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        file, first, given = self.files[block], self._firsts[block], 0
        if len(self._offsets[file]):
            yield from self.take(self._starts[file] + np.arange(first, first + self.counts[block]))
            return
        source = self._sources[file]
        with reading(source, "its records"), _unpacked(source, _codec(source)) as read:
            for frames in _frames_in(read, source, self._most_rows, OpenBudget()):
                yield self._decoder.decode(*frames.messages(), lambda at: place(source, given + at))  # noqa: B023
                given += len(frames.bounds) - 1
        if given != self.counts[block]:
            raise InputError(f"{source} has changed since it was opened. Call records again.")

    def take(self, rows: Indices) -> Iterator[pa.RecordBatch]:
        """Yield the records of plain files that have these ascending numbers, and hold few of their bytes at once."""
        files = np.searchsorted(self._starts, rows, side="right") - 1
        ranges = [self._offsets[file][np.stack([own, own + 1])] for file, own in by_file(rows, self._starts)]
        starts, stops = np.concatenate([np.empty((2, 0), np.int64), *ranges], axis=1)
        ends, first = np.cumsum(sizes := stops - starts), 0
        piece = _PIECE_BYTES if self._sources.mappable else _BLOCK_BYTES  # Its requests are made side by side.
        while first < len(rows):
            last = min(int(np.searchsorted(ends, ends[first] + piece, side="right")), first + self._most_rows)
            part, first = slice(first, last), last
            yield self._decoded(files[part], rows[part], starts[part], sizes[part])

    def _decoded(self, files: Indices, rows: Indices, starts: Indices, sizes: Indices) -> pa.RecordBatch:
        def locate(at: int) -> str:
            return place(self._sources[files[at]], rows[at] - self._starts[files[at]])

        frames = _Frames(read_ranges(self._sources, files, starts, sizes), np.empty(len(rows) + 1, np.int64))
        found, _, _ = kernels.find_frames(CRC_TABLES, frames.content.ctypes.data, len(frames.content), frames.bounds)
        if found < len(rows) or not np.array_equal(np.diff(frames.bounds), sizes):
            raise InputError(
                f"{locate(min(found, len(rows) - 1))} fails its checksum. The file is damaged, or has changed since "
                "it was opened. Copy it again."
            )
        return self._decoder.decode(*frames.messages(), locate)


class _Frames(NamedTuple):
    """Some whole frames, whose checksums hold."""

    content: NDArray[np.uint8]
    bounds: Indices

    def messages(self) -> tuple[Indices, Indices]:
        """Return the addresses between which the messages lie, for as long as this object lives."""
        bounds = self.bounds + self.content.ctypes.data
        return bounds[:-1] + HEADER_BYTES, bounds[1:] - (FRAME_BYTES - HEADER_BYTES)


def _survey(sources: ByteSources, budget: OpenBudget, source: ByteSource) -> Surveyed:
    surveyor, codec, offsets = ExampleSurveyor(source), _codec(source), [np.zeros(1, np.int64)]
    with sources.expecting([(source, 0, source.size)]), _unpacked(source, codec) as read:
        for frames in _frames_in(read, source, _PIECE_CELLS, budget):
            surveyor.add(*frames.messages())
            if not codec:
                offsets.append(offsets[-1][-1] + frames.bounds[1:])
        budget.need(32 * sum(map(len, offsets)), f"Indexing {source}")
    return surveyor.finish(), np.empty(0, np.int64) if codec else np.concatenate(offsets)


def _frames_in(read: Callable[[int], bytes], source: ByteSource, most: int, budget: OpenBudget) -> Iterator[_Frames]:
    """Yield all of a file's frames, up to `most` at a time."""
    content, done = np.empty(0, np.uint8), 0
    while True:
        bounds = np.empty(min(most, len(content) // FRAME_BYTES + 1) + 1, np.int64)
        found, fault, needed = kernels.find_frames(CRC_TABLES, content.ctypes.data, len(content), bounds)
        if found:
            yield _Frames(content, bounds[: found + 1])
            content, done = content[bounds[found] :], done + found
            continue
        if fault == kernels.BAD_LENGTH and not done:
            raise InputError(f"{source} is not TFRecord, or its start is damaged: its first checksum is wrong.")
        if fault:
            raise InputError(f"{place(source, done)} fails its checksum. The file is damaged. Copy it again.")
        if needed > _LARGEST_RECORD_BYTES:
            raise InputError(f"{place(source, done)} takes over 2 GiB, which no tf.train.Example does.")
        budget.need(3 * needed, f"Reading record {done:,} of {source}")
        if not (more := read(max(_PIECE_BYTES, needed - len(content)))):
            if len(content):
                raise InputError(f"{source} is cut short, in record {done:,}. Copy it again, or let its writer finish.")
            return
        content = np.concatenate([content, np.frombuffer(more, np.uint8)])
        del more


def _codec(source: ByteSource) -> str | None:
    """Return a file's compression. TensorFlow leaves it out of the name, and a plain file may begin with any bytes."""
    content = np.frombuffer(head := source.read(0, HEADER_BYTES), np.uint8)
    _, fault, _ = kernels.find_frames(CRC_TABLES, content.ctypes.data, len(head), np.empty(2, np.int64))
    if len(head) == HEADER_BYTES and not fault:
        return None
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return codec_of(head) or ("zlib" if is_zlib else None)


@contextlib.contextmanager
def _unpacked(source: ByteSource, codec: str | None) -> Iterator[Callable[[int], bytes]]:
    """Give a function that reads up to so many more bytes of the file's content, and none only at its end."""
    with source.open() as opened:
        file = cast(BinaryIO, opened)
        yield (
            _Inflating(file, source).read
            if codec == "zlib"
            else Unpacking(file, codec, source).read
            if codec
            else file.read
        )


class _Inflating:
    """A reader of zlib streams that lie end to end."""

    def __init__(self, file: BinaryIO, source: ByteSource) -> None:
        self._file, self._source, self._inflater = file, source, isal_zlib.decompressobj()

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0:
            inflater = self._inflater
            packed = (inflater.unused_data if inflater.eof else inflater.unconsumed_tail) or self._file.read(1 << 17)
            if inflater.eof:
                if not packed:
                    break
                inflater = self._inflater = isal_zlib.decompressobj()
            try:
                parts.append(part := inflater.decompress(packed, size))
            except isal_zlib.IsalError as error:  # type: ignore[misc]
                raise InputError(f"{self._source} is damaged: its zlib data is wrong. Copy it again.") from error
            if not (packed or part or inflater.eof):
                raise InputError(f"{self._source} is cut short: its zlib data stops midway. Copy it again.")
            size -= len(part)
        return b"".join(parts)
