"""Parquet files. A block is a row group, decoded a page at a time."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.formats.footers import Footer, Footers, read_footer
from headrace.formats.pages import largest_first_page
from headrace.formats.schemas import CommonSchema, reading
from headrace.storage.objects.paths import ObjectFile, ObjectPath
from headrace.storage.objects.store import AT_ONCE, concurrently
from headrace.tables.blocks import batch_overhead

if TYPE_CHECKING:
    from headrace.storage.objects.remote import Remote

_BATCH_BYTES = 1 << 20
_SAMPLED_ROWS = 64
_PAGE_BYTES = 2_500_000  # What a column's reader holds: a page, packed and unpacked, and its dictionary.
_LARGE_VALUE_BYTES = 1500  # From here on, the 1,024 values that pyarrow puts in a page are well over its aim.
_STORED_COLUMN_BYTES, _READ_COLUMN_BYTES = (
    3000,
    7000,
)  # A reader's objects for each of a file's columns, and each that is read.
_COLUMN_BATCH_BYTES = 1000  # A batch is large enough that its values outweigh Arrow's objects.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}


class _Survey(NamedTuple):
    footer: Footer
    schema: pa.Schema
    groups: list[Any]
    leaves: list[int]  # The stored columns that make up the chosen ones.
    sampled: dict[int, int]  # What a row decodes to, from the row group on in which that was measured.


class ParquetBlocks:
    def __init__(
        self,
        paths: Sequence[Path],
        columns: Sequence[str] | None,
        remote: "Remote | None" = None,
        budget: OpenBudget | None = None,
    ) -> None:
        self._budget = budget or OpenBudget()
        self._pages: dict[
            str, tuple[int, int]
        ] = {}  # For a column of large values: its largest chunk, and that one's page.
        self._reader_bytes = self._decoding_bytes = self._batch_bytes = 0
        self.counts: list[int] = []
        self.sizes: list[int] = []
        self.cursor_bytes = 0
        self._groups: list[tuple[Path, int, list[int]]] = []
        self._spans: list[NDArray[np.int64]] = []
        self._footers = Footers()
        self._versions: dict[Path, tuple[int, int]] = {}
        self._columns, self._remote, common = columns, remote, CommonSchema(columns)
        step = 4 * AT_ONCE if remote else 1
        for some in (paths[start : start + step] for start in range(0, len(paths), step)):
            for path, survey in zip(some, concurrently(self._survey, some, AT_ONCE // 2), strict=True):
                with reading(path, "its footer"):
                    common.places(path, survey.schema, has_rows=any(group.num_rows for group in survey.groups))
                    self._footers.add(path, survey.footer)
                    sampled = 0
                    for number, group in enumerate(survey.groups):
                        if group.num_rows:
                            sampled = survey.sampled.get(number, sampled)
                            self._add(path, number, group, survey.leaves, sampled)
        self.schema = common.schema
        usual = self._reader_bytes <= 1.5 * self.cursor_bytes
        self.readers = ReaderMemory(
            self._decoding_bytes,
            self._reader_bytes,
            0 if usual else self._reader_bytes,
            batch_overhead(self.schema),
            max(1, self._batch_bytes),
        )

    def _survey(self, path: Path) -> _Survey:
        with reading(path, "its footer"):
            self._check(path)
            footer = read_footer(path, self._budget)
        with reading(path, "its footer"), _opened(path, footer.metadata) as file:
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
                    self._budget.need(pages, f"Sampling {len(leaves):,} columns of {path}")
                    spans = [(path, *_span(group.column(leaf))) for leaf in leaves]
                    with self._remote.glancing(spans) if self._remote else contextlib.nullcontext():
                        sampled[number] = self._row_bytes(path, file, number, leaves)
        return _Survey(footer, schema, groups, leaves, sampled)

    def _row_bytes(self, path: Path, file: pq.ParquetFile, number: int, leaves: list[int]) -> int:
        """Return what a row of the group decodes to, judged by the first few. Each might be as large as the group."""

        def mean_of(rows: int) -> int:
            sample = next(file.reader.iter_batches(rows, [number], leaves, use_threads=False))
            return int(sample.nbytes // sample.num_rows)

        group = file.metadata.row_group(number)
        copies = 3 * min(_SAMPLED_ROWS, group.num_rows)  # The decoder's buffers double as they grow.
        if copies * group.total_byte_size > self._budget.room:
            self._budget.need(copies * mean_of(1), f"Sampling the rows of {path}")
        return mean_of(_SAMPLED_ROWS)

    def _check(self, path: Path) -> None:
        version = (status := path.stat()).st_size, status.st_mtime_ns
        if self._versions.setdefault(path, version) != version:
            raise InputError(f"{path} has changed since it was opened. Call records again.")

    def _add(self, path: Path, number: int, group: Any, leaves: list[int], sampled: int) -> None:
        chunks = [group.column(leaf) for leaf in leaves]
        size = max(sum(map(_decoded_size, chunks)), sampled * group.num_rows)
        pages = sum(map(_usual_pages, chunks))
        self._groups.append((path, number, leaves))
        if self._remote:
            self._spans.append(np.array([*self._footers.spans(path, number), *map(_span, chunks)], np.int64))
        self.counts.append(group.num_rows)
        self.sizes.append(size)
        self.cursor_bytes = max(self.cursor_bytes, pages + 2 * min(size, max(_BATCH_BYTES, size // group.num_rows)))

        self._batch_bytes = max(_BATCH_BYTES, _COLUMN_BATCH_BYTES * len(leaves))
        large = [page for chunk in chunks if (page := self._large_page(path, chunk))]
        objects = _STORED_COLUMN_BYTES * group.num_columns + _READ_COLUMN_BYTES * len(leaves)
        # A large page is held as it was stored, uncompressed, and once more if it is a dictionary.
        reader = pages + 3 * sum(large) + objects + 2 * min(size, max(self._batch_bytes, size // group.num_rows))
        self._reader_bytes = max(self._reader_bytes, reader)
        self._decoding_bytes = max(self._decoding_bytes, reader + max(large, default=0))

    def _large_page(self, path: Path, chunk: Any) -> int:
        """Return about how large the chunk's pages are, if they are larger than usual. Few chunks are looked into."""
        size = chunk.total_uncompressed_size
        if size < _PAGE_BYTES or size < _LARGE_VALUE_BYTES * chunk.num_values:
            return 0
        looked_at, page = self._pages.get(chunk.path_in_schema, (0, 0))
        if size > 1.25 * looked_at:
            looked_at, page = self._pages[chunk.path_in_schema] = size, max(page, largest_first_page(path, chunk))
        return min(size, page * max(size, looked_at) // looked_at) if page > _PAGE_BYTES else 0

    def spans(self, block: int) -> list[tuple[Path, int, int]]:
        return [(self._groups[block][0], start, stop) for start, stop in self._spans[block].tolist()]

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        (path, number, leaves), count, given = self._groups[block], self.counts[block], 0
        rows, names = max(1, self._batch_bytes * count // max(1, self.sizes[block])), self.schema.names
        with reading(path, "its footer"):
            self._check(path)
            metadata, place = self._footers.of_group(path, number, count)
        with reading(path, f"row group {number}"), _opened(path, metadata) as file:
            for batch in file.reader.iter_batches(min(rows, count, 1 << 17), [place], leaves, use_threads=False):
                batch.validate(full=True)
                given += batch.num_rows
                yield batch if batch.schema.names == names else batch.select(names)
        if given != count:
            raise InputError(
                f"{path} is damaged: row group {number} holds {given:,} of its {count:,} rows. Copy it again."
            )


class _Uncopied:
    """pyarrow takes any buffer from `read`, where a file's own would copy it once more, into `bytes`."""

    closed = False

    def __init__(self, file: ObjectFile) -> None:
        self._file, self.seek, self.tell, self.close = file, file.seek, file.tell, file.close

    def read(self, size: int) -> memoryview:
        content = np.empty(size, np.uint8).data
        return content[: self._file.readinto(content)]


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[Any]:
    """What pyarrow takes. It may word a failed request as damage."""
    if not isinstance(path, ObjectPath):
        yield path
        return
    with path.open() as file:
        try:
            yield _Uncopied(file)
        except Exception as error:
            if file.failure and file.failure is not error:
                raise file.failure from None
            raise


@contextlib.contextmanager
def _opened(path: Path, metadata: Any) -> Iterator[Any]:
    options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
    with _readable(path) as source, pq.ParquetFile(source, metadata=metadata, **options) as file:
        yield file


def _span(chunk: Any) -> tuple[int, int]:
    first, dictionary = chunk.data_page_offset, chunk.has_dictionary_page and chunk.dictionary_page_offset
    start = dictionary if 0 < dictionary < first else first
    return start, start + chunk.total_compressed_size


def _usual_pages(chunk: Any) -> int:
    return int(min(chunk.total_uncompressed_size + chunk.total_compressed_size, _PAGE_BYTES))


def _decoded_size(chunk: Any) -> int:
    """The stored size says little, since a dictionary or runs may shrink a column a hundredfold."""
    if width := _WIDTHS.get(chunk.physical_type):
        return int(chunk.num_values * width)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * _typical_length(chunk)) + 4 * chunk.num_values)


def _typical_length(chunk: Any) -> int:
    if chunk.has_dictionary_page and (statistics := chunk.statistics) and statistics.has_min_max:
        return (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    return 0


def _hides_its_size(chunk: Any) -> bool:
    """Whether it may be long texts that repeat. Writers leave long ones out of the statistics, or cut them."""
    if chunk.physical_type in _WIDTHS or not chunk.has_dictionary_page:
        return False
    small_dictionary = chunk.data_page_offset - chunk.dictionary_page_offset < 256 and 0 < _typical_length(chunk) < 32
    mostly_plain = chunk.total_uncompressed_size > max(8 << 20, 64 * chunk.num_values)
    return not (small_dictionary or mostly_plain)
