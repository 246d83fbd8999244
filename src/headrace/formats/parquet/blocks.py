"""Reads Parquet files. A block is a row group, which is decoded a page at a time."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.formats.parquet.footers import Footer, Footers, largest_first_page, read_footer
from headrace.storage.byte_source import ByteReader, ByteSource, ByteSources, SourceRange
from headrace.storage.objects.store import concurrently
from headrace.tables.blocks import batch_overhead
from headrace.tables.schemas import CommonSchema, conformed, reading

_BATCH_BYTES = 1 << 20
_SAMPLED_ROWS = 64
_PAGE_BYTES = 2_500_000  # What a column's reader holds: a page, packed and unpacked, and its dictionary.
_LARGE_VALUE_BYTES = 1500  # From here on, the 1,024 values that pyarrow puts in a page are well over its aim.
_STORED_COLUMN_BYTES = 3000  # A reader's objects for each of a file's columns.
_READ_COLUMN_BYTES = 7000  # And for each column that is read.
_COLUMN_BATCH_BYTES = 1000  # A batch is large enough that its values outweigh Arrow's objects.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}


class _Survey(NamedTuple):
    footer: Footer
    schema: pa.Schema
    groups: list[pq.RowGroupMetaData]
    leaves: list[int]  # The stored columns that make up the chosen ones.
    sampled: dict[int, int]  # What a row decodes to, from the row group on in which that was measured.


class ParquetBlocks:
    """The row groups of some Parquet files, as blocks."""

    def __init__(
        self, sources: ByteSources, columns: Sequence[str] | None, types: Mapping[str, pa.DataType], budget: OpenBudget
    ) -> None:
        self._budget = budget
        # For each column of large values, the size of its largest chunk and of that chunk's page.
        self._pages: dict[str, tuple[int, int]] = {}
        self._reader_bytes = self._decoding_bytes = self._batch_bytes = 0
        self.counts: list[int] = []
        self.sizes: list[int] = []
        self.cursor_bytes = 0
        self._groups: list[tuple[ByteSource, int, list[int]]] = []
        self._spans: dict[int, NDArray[np.int64]] = {}  # By block.
        self._footers = Footers()
        self._versions: dict[ByteSource, tuple[int, int]] = {}
        self._columns, self._sources, common = columns, sources, CommonSchema(columns, types)
        files, at_once = list(sources), sources.at_once // 2
        step = max(1, 8 * at_once)  # A survey holds a parsed footer, so few are made ahead.
        for some in (files[start : start + step] for start in range(0, len(files), step)):
            for source, survey in zip(some, concurrently(self._survey, some, at_once), strict=True):
                with reading(source, "its footer"):
                    common.add(source, survey.schema, has_rows=any(group.num_rows for group in survey.groups))
                    self._footers.add(source, survey.footer)
                    sampled = 0
                    for number, group in enumerate(survey.groups):
                        if group.num_rows:
                            sampled = survey.sampled.get(number, sampled)
                            self._add(source, number, group, survey.leaves, sampled)
        self.schema = common.finish(sources)
        made = 8 * common.conversions
        self.sizes = [size + made * rows for size, rows in zip(self.sizes, self.counts, strict=True)]
        numbers = {source: number for number, source in enumerate(files)}
        self.files = [numbers[source] for source, _, _ in self._groups]
        usual = self._reader_bytes <= 1.5 * self.cursor_bytes
        self.readers = ReaderMemory(
            self._decoding_bytes,
            self._reader_bytes,
            0 if usual else self._reader_bytes,
            batch_overhead(self.schema),
            max(1, self._batch_bytes),
        )

    def _survey(self, source: ByteSource) -> _Survey:
        with reading(source, "its footer"):
            self._check(source)
            footer = read_footer(source, self._budget)
        with reading(source, "its footer"), _opened(source, footer.metadata) as file:
            schema, metadata, sampled = file.schema_arrow, file.metadata, dict[int, int]()
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            if sum(group.num_rows for group in groups) != metadata.num_rows > 0 or any(g.num_rows < 0 for g in groups):
                raise ValueError(f"its row groups do not add up to its {metadata.num_rows:,} rows")
            names = set(self._columns or schema.names)
            leaves = [leaf for leaf, parts in enumerate(file.reader.column_paths) if parts[0] in names]
            for number, group in enumerate(groups):
                if group.num_rows and group.num_columns <= max(leaves, default=-1):
                    raise ValueError(f"row group {number} lacks columns")
                if group.num_rows and not sampled and any(_hides_its_size(group.column(leaf)) for leaf in leaves):
                    pages = sum(_usual_pages(group.column(leaf)) + _READ_COLUMN_BYTES for leaf in leaves)
                    self._budget.need(pages, f"Sampling {len(leaves):,} columns of {source}")
                    spans = [(source, *_span(group.column(leaf))) for leaf in leaves]
                    with self._sources.glancing(spans):
                        sampled[number] = self._row_bytes(source, file, number, leaves)
        return _Survey(footer, schema, groups, leaves, sampled)

    def _row_bytes(self, source: ByteSource, file: pq.ParquetFile, number: int, leaves: list[int]) -> int:
        """Return what a row of the group decodes to, judged by the first few. Each might be as large as the group."""

        def mean_of(rows: int) -> int:
            sample = next(file.reader.iter_batches(rows, [number], leaves, use_threads=False))
            return int(sample.nbytes // sample.num_rows)

        group = file.metadata.row_group(number)
        copies = 3 * min(_SAMPLED_ROWS, group.num_rows)  # The decoder's buffers double as they grow.
        if copies * group.total_byte_size > self._budget.room:
            self._budget.need(copies * mean_of(1), f"Sampling the rows of {source}")
        return mean_of(_SAMPLED_ROWS)

    def _check(self, source: ByteSource) -> None:
        size, _, modified, _ = source.version()
        version = size, modified
        if self._versions.setdefault(source, version) != version:
            raise InputError(f"{source} has changed since it was opened. Call records again.")

    def _add(
        self, source: ByteSource, number: int, group: pq.RowGroupMetaData, leaves: list[int], sampled: int
    ) -> None:
        chunks = [group.column(leaf) for leaf in leaves]
        size = max(sum(map(_decoded_size, chunks)), sampled * group.num_rows)
        pages = sum(map(_usual_pages, chunks))
        self._groups.append((source, number, leaves))
        if self._sources.prefetcher:
            self._spans[len(self.counts)] = np.array(
                [*self._footers.spans(source, number), *map(_span, chunks)], np.int64
            )
        self.counts.append(group.num_rows)
        self.sizes.append(size)
        self.cursor_bytes = max(self.cursor_bytes, pages + 2 * min(size, max(_BATCH_BYTES, size // group.num_rows)))

        self._batch_bytes = max(_BATCH_BYTES, _COLUMN_BATCH_BYTES * len(leaves))
        large = [page for chunk in chunks if (page := self._large_page(source, chunk))]
        objects = _STORED_COLUMN_BYTES * group.num_columns + _READ_COLUMN_BYTES * len(leaves)
        # A large page is held as it was stored, uncompressed, and once more if it is a dictionary.
        reader = pages + 3 * sum(large) + objects + 2 * min(size, max(self._batch_bytes, size // group.num_rows))
        self._reader_bytes = max(self._reader_bytes, reader)
        self._decoding_bytes = max(self._decoding_bytes, reader + max(large, default=0))

    def _large_page(self, source: ByteSource, chunk: pq.ColumnChunkMetaData) -> int:
        """Return about how large the chunk's pages are, if they are larger than usual. Few chunks are looked into."""
        size = chunk.total_uncompressed_size
        if size < _PAGE_BYTES or size < _LARGE_VALUE_BYTES * chunk.num_values:
            return 0
        looked_at, page = self._pages.get(chunk.path_in_schema, (0, 0))
        if size > 1.25 * looked_at:
            looked_at, page = self._pages[chunk.path_in_schema] = size, max(page, largest_first_page(source, chunk))
        return min(size, page * max(size, looked_at) // looked_at) if page > _PAGE_BYTES else 0

    def count_values(self, block: int, column: str) -> int | None:
        """Return how many values a column of flat lists holds in a block, if the footer tells that for certain."""
        source, number, leaves = self._groups[block]
        with reading(source, "its footer"):
            metadata, place = self._footers.of_group(source, number, self.counts[block])
            every = map(metadata.row_group(place).column, leaves)
            chunks = [chunk for chunk in every if chunk.path_in_schema.startswith(f"{column}.")]
            statistics = chunks[0].statistics if len(chunks) == 1 else None
        # An empty list counts as a value too, and as a null.
        return chunks[0].num_values if statistics and statistics.has_null_count and not statistics.null_count else None

    def spans(self, block: int) -> list[SourceRange]:
        return [(self._groups[block][0], int(start), int(stop)) for start, stop in self._spans.get(block, ())]

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        (source, number, leaves), count, given = self._groups[block], self.counts[block], 0
        rows = max(1, self._batch_bytes * count // max(1, self.sizes[block]))
        with reading(source, "its footer"):
            self._check(source)
            metadata, place = self._footers.of_group(source, number, count)
        with reading(source, f"row group {number}"), _opened(source, metadata) as file:
            for batch in file.reader.iter_batches(min(rows, count, 1 << 17), [place], leaves, use_threads=False):
                batch.validate(full=True)
                given += batch.num_rows
                yield conformed(batch, self.schema, source)
        if given != count:
            raise InputError(
                f"{source} is damaged: row group {number} holds {given:,} of its {count:,} rows. Copy it again."
            )


class _Uncopied:
    """A file for pyarrow, which takes any buffer from `read`. The file's own would copy it once more, into `bytes`."""

    closed = False

    def __init__(self, file: ByteReader) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def close(self) -> None:
        """Leave the file open, for its owner to close."""

    def read(self, size: int) -> memoryview:
        content = np.empty(size, np.uint8).data
        return content[: self._file.readinto(content)]


@contextlib.contextmanager
def _opened(source: ByteSource, metadata: pq.FileMetaData) -> Iterator[pq.ParquetFile]:
    options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
    with contextlib.ExitStack() as stack:
        # pyarrow reads a file that it has opened itself without the GIL.
        readable = source.local_path or _Uncopied(stack.enter_context(source.open()))
        yield stack.enter_context(pq.ParquetFile(readable, metadata=metadata, **options))


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    first, dictionary = chunk.data_page_offset, chunk.has_dictionary_page and chunk.dictionary_page_offset
    start = dictionary if 0 < dictionary < first else first
    return start, start + chunk.total_compressed_size


def _usual_pages(chunk: pq.ColumnChunkMetaData) -> int:
    return int(min(chunk.total_uncompressed_size + chunk.total_compressed_size, _PAGE_BYTES))


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    """Return about what the chunk decodes to.

    The stored size says little, since a dictionary or runs may shrink a column a hundredfold."""
    if width := _WIDTHS.get(chunk.physical_type):
        return int(chunk.num_values * width)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * _typical_length(chunk)) + 4 * chunk.num_values)


def _typical_length(chunk: pq.ColumnChunkMetaData) -> int:
    if chunk.has_dictionary_page and (statistics := chunk.statistics) and statistics.has_min_max:
        return (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    return 0


def _hides_its_size(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether it may be long texts that repeat. Writers leave long ones out of the statistics, or cut them."""
    if chunk.physical_type in _WIDTHS or not chunk.has_dictionary_page:
        return False
    small_dictionary = chunk.data_page_offset - chunk.dictionary_page_offset < 256 and 0 < _typical_length(chunk) < 32
    mostly_plain = chunk.total_uncompressed_size > max(8 << 20, 64 * chunk.num_values)
    return not (small_dictionary or mostly_plain)
