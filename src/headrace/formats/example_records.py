"""`format="example"`: the `tf.train.Example` messages in ArrayRecord files, which are otherwise read as bytes."""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.datasets.windows import ReaderMemory
from headrace.formats.arrayrecord import ArrayRecord
from headrace.formats.example.decoding import ExampleDecoder, ExampleSurvey, ExampleSurveyor, place
from headrace.formats.example.surveys import Surveyed, survey_all
from headrace.formats.example.tfds import declared_beside, declared_for
from headrace.formats.tfrecord import TFRecord
from headrace.storage.byte_source import ByteSource, ByteSources, byte_sources
from headrace.storage.urls import is_object
from headrace.tables.blocks import batch_overhead
from headrace.tables.data import RecordData
from headrace.tables.decoded_rows import DecodedRows
from headrace.tables.record_format import HEAD_BYTES, TableFormat
from headrace.tables.schemas import reading
from headrace.tables.stores import TableStore, in_groups

if TYPE_CHECKING:
    from headrace.formats.arrayrecord.reader import ArrayRecordFiles

_PIECE_BYTES, _PIECE_CELLS = 2 << 20, 1 << 16


class ExampleRecords(TableFormat):
    """Examples in either of TFDS's containers. A file's name never chooses it, since those formats come first."""

    name, title, suffixes = "example", "tf.train.Example", ArrayRecord.suffixes + TFRecord.suffixes
    takes = ("schema",)

    def has_name(self, name: str) -> bool:
        return (ArrayRecord().has_name(name) and not name.endswith(".json")) or TFRecord().has_name(name)

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        with reading(sources[0], "its start"):
            is_array_record = sources[0].read(0, HEAD_BYTES).startswith(ArrayRecord.magic)
        if not (is_array_record or ArrayRecord().has_name(sources[0].name)):
            return TFRecord().with_options(self.options).open_table(sources, columns, threads, budget)
        stored = _open(sources)
        blocks = _ExampleBlocks(stored, columns, self.options.types, threads, budget)
        store = TableStore(DecodedRows(blocks.schema, str(sources), blocks.take)) if stored.random_access else None
        return RecordData(
            stored.length, blocks.schema, store, blocks, notes=stored.notes, sources=stored.sources, files=blocks.files
        )


class _ExampleBlocks:
    """The decoded records of some ArrayRecord files, by number or block by block."""

    def __init__(
        self,
        stored: "ArrayRecordFiles",
        columns: Sequence[str] | None,
        types: Mapping[str, pa.DataType],
        threads: int,
        budget: OpenBudget,
    ) -> None:
        self._stored, sources = stored, stored.sources
        self._block_starts, self._file_starts = np.cumsum([0, *stored.counts]), np.array([0, *stored.stops])
        self.files = (np.searchsorted(self._file_starts, self._block_starts[:-1], side="right") - 1).tolist()
        budget.need(stored.cursor_bytes, f"Decoding a block of {sources}")
        declared, surveys = declared_beside(sources[0].path), []
        if declared and stored.length and len({source.path.parent for source in sources}) == 1:
            surveys = [_surveyed(stored, range(1), sources[self.files[0]])]  # TFDS gives each record every feature.
        if not (surveys and all(declared_for(name, declared) for name in surveys[0].features)):
            surveys = [survey for survey, _ in survey_all(sources, _survey, threads, budget)]
        self._decoder = ExampleDecoder(list(zip(sources, surveys, strict=False)), columns, types, declared)
        self.schema, self.counts, self.spans = self._decoder.schema, stored.counts, stored.spans
        decoded = sum(survey.decoded_bytes(self.schema.names) for survey in surveys)
        widening = decoded / max(1, sum(survey.size + 8 * survey.rows for survey in surveys))
        self.sizes = [int(size * widening) + 1 for size in stored.sizes]
        self._most_rows = max(
            1, min(_PIECE_CELLS // max(1, len(self.schema)), _PIECE_BYTES // (stored.record_bytes + 1))
        )
        self.cursor_bytes = stored.cursor_bytes + min(max(self.sizes, default=0), int(_PIECE_BYTES * widening))
        decoding = self.cursor_bytes + 40 * _PIECE_CELLS
        self.readers = ReaderMemory(decoding, self.cursor_bytes, 0, batch_overhead(self.schema), _PIECE_BYTES)

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        first = self._block_starts[block]
        for batch in self._stored.read(block):
            for records in in_groups(batch[0], self._most_rows):
                yield self._decoded(records, first + np.arange(len(records)))
                first += len(records)

    def take(self, rows: Indices) -> Iterator[pa.RecordBatch]:
        for part in in_groups(rows, self._most_rows):
            yield self._decoded(pa.array(self._stored.take(part), pa.large_binary()), part)

    def _decoded(self, records: pa.Array, rows: Indices) -> pa.RecordBatch:
        def locate(at: int) -> str:
            file = int(np.searchsorted(self._file_starts, rows[at], side="right")) - 1
            return place(self._stored.sources[file], rows[at] - self._file_starts[file])

        return self._decoder.decode(*_addresses(records), locate)


def _open(sources: ByteSources) -> "ArrayRecordFiles":
    from headrace.formats.arrayrecord.reader import ArrayRecordFiles  # Other formats need not load its kernels.

    return ArrayRecordFiles(sources)


def _survey(source: ByteSource) -> Surveyed:
    stored = _open(byte_sources([source.path]) if is_object(source.path) else ByteSources([source]))
    with stored.sources.expecting(stored.sources.whole()):
        return _surveyed(stored, range(len(stored.counts)), source), np.empty(0, np.int64)


def _surveyed(stored: "ArrayRecordFiles", blocks: range, source: ByteSource) -> ExampleSurvey:
    surveyor = ExampleSurveyor(source)
    for batch in itertools.chain.from_iterable(map(stored.read, blocks)):
        surveyor.add(*_addresses(batch[0]))
    return surveyor.finish()


def _addresses(records: pa.Array) -> tuple[Indices, Indices]:
    """Return the addresses between which the values of a large binary array lie."""
    _, offsets, content = records.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(records) + 1, 8 * records.offset) + (
        content.address if content else 0
    )
    return bounds[:-1], bounds[1:]
