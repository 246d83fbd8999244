"""The records of many ArrayRecord files, by number or block by block."""

import threading
from bisect import bisect_right
from collections.abc import Generator, Iterator

import numpy as np
import pyarrow as pa

from headrace.datasets.windows import ReaderMemory
from headrace.errors import UsageError
from headrace.formats.arrayrecord import decoding, singles, streaming, transposed
from headrace.formats.arrayrecord.fetching import Fetcher, RangeFetcher
from headrace.formats.arrayrecord.index import OFFSET, RUN, ChunkIndex, read_index
from headrace.formats.arrayrecord.layout import BROTLI, CHUNK, FILE, SNAPPY, Fault, Integers, Table
from headrace.formats.arrayrecord.planning import distinct, plan
from headrace.formats.arrayrecord.unpacking import unpack
from headrace.storage.byte_source import ByteSources, SourceRange
from headrace.storage.objects.store import concurrently
from headrace.units import count

_PIECE = 2 << 20  # The bytes that `take` reads and decodes at a time.
_WASTE = 32 << 10  # Random access may decode this much besides each record. Shuffled orders depend on it.
_LARGE = 2 * RUN  # A chunk above this size is streamed.
_MOST_CHUNKS = 4096


class _Scratch(threading.local):
    """A thread's buffer, kept because fresh memory would cost more in page faults than the reading does."""

    def __init__(self) -> None:
        self.raw = np.empty(_PIECE + _PIECE // 4, np.uint8)


_scratch = _Scratch()


class ArrayRecordFiles:
    """The records of some files. It holds four bytes for each chunk and no open file, and any thread may read."""

    schema = pa.schema([pa.field("record", pa.large_binary())])

    def __init__(self, sources: ByteSources) -> None:
        indexes = concurrently(read_index, list(sources), sources.at_once)
        if any(index.transposed for index in indexes):
            sources = sources.as_files("transposed chunks can only be read from a file")
        self.sources, self._paths = sources, [source.local_path or source.path for source in sources]
        self._files = _file_table(indexes)
        self.stops: list[int] = self._files["stop"].tolist()
        self._positions = np.concatenate([np.empty(0, np.uint32), *(index.positions for index in indexes)])
        self._fetcher = Fetcher(self._paths, self._files) if sources.mappable else RangeFetcher(sources)
        self._singles = any(self.stops) and all(map(singles.suits, indexes))
        self._official = transposed.OfficialReaders()

        self.length = sum(index.length for index in indexes)
        self.record_bytes = sum(index.decoded for index in indexes) // max(self.length, 1)
        waste = sum((index.group - 1) * (index.decoded + OFFSET * index.length) for index in indexes)
        self.random_access = waste <= _WASTE * self.length
        self.counts: list[int] = [size for index in indexes for size in index.block_counts.tolist()]
        self.sizes: list[int] = [size for index in indexes for size in index.block_sizes.tolist()]
        self.cursor_bytes = max(map(_cursor_bytes, indexes), default=0)
        self.readers = ReaderMemory(self.cursor_bytes, self.cursor_bytes)
        self._block_starts = np.cumsum([0, *self.counts])

        self.notes: list[str] = []
        if slow := [path for path, index in zip(self._paths, indexes, strict=True) if index.transposed]:
            transposed.require(slow[0])
            self.notes.append(
                f"Transposed chunks, in {count(len(slow), 'file')} such as {slow[0].name}, are read through the "
                "array-record library, which is slower. Files written without the transpose option do not need it."
            )
        if self.random_access and (handicap := self._fetcher.handicap):
            self.notes.append(f"Scattered ArrayRecord chunks are read with a call each, which is slower: {handicap}.")

    def take(self, indices: Integers) -> list[bytes]:
        """Return the records with these numbers, in this order."""
        indices = np.ascontiguousarray(indices, np.int64)
        scattered = len(indices) > 1 and indices[-1] - indices[0] != len(indices) - 1
        if not (scattered and self._singles) or (mapped := self._fetcher.mapped()) is None or not mapped.all():
            return self._take(indices)
        found, left = singles.take(mapped, self._files, self._positions, indices, _scratch.raw)
        for place, record in zip(left.tolist(), self._take(indices[left]) if len(left) else (), strict=True):
            found[place] = record
        return found

    def _take(self, indices: Integers) -> list[bytes]:
        """Return the records with these numbers, and decode no chunk twice."""
        wanted, ranks = np.empty_like(indices), np.empty_like(indices)
        size = distinct(indices, order := indices.argsort(), wanted, ranks)
        if size and not 0 <= wanted[0] <= wanted[size - 1] < self.length:
            outside = wanted[0] if wanted[0] < 0 else wanted[size - 1]
            raise UsageError(f"There is no record {outside:,} among {count(self.length, 'record')}.")
        found, places = [b""] * size, order if size == len(indices) else np.arange(size)
        for part in self._parts(wanted[:size]):
            ours, places = np.split(places, [len(part if isinstance(part, list) else part.starts)])
            if isinstance(part, list):
                for place, record in zip(ours.tolist(), part, strict=True):
                    found[place] = record
            else:
                unpack(*part, found, ours)
        return found if size == len(indices) else [found[rank] for rank in ranks.tolist()]

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        """Yield a block's records. A block is one large chunk, or a run of small ones."""
        for array in self._arrays(block):
            yield pa.RecordBatch.from_arrays([array], schema=self.schema)

    def spans(self, block: int) -> list[SourceRange]:
        start, stop = self._block_starts[block : block + 2].tolist()
        file = self._files[number := self._file_of(start)]
        first, last = (file["first_chunk"] + (record - file["start"]) // file["group"] for record in (start, stop - 1))
        return [(self.sources[number], int(self._positions[first]), int(self._positions[last + 1]))]

    def _arrays(self, block: int) -> Iterator[pa.Array]:
        start, stop = self._block_starts[block : block + 2].tolist()
        number = self._file_of(start)
        file = self._files[number]
        if self.sizes[block] > _LARGE and 1 < stop - start <= file["group"] and not file["transposed"]:
            try:
                large = streaming.LargeChunk(self._fetcher, self._plan(number, np.array([start]))[0][0])
                if large.can_stream:
                    yield from large.arrays()
                    return
            except Fault as fault:
                raise fault.in_records(self._paths[number]) from None
        step = max(1, (stop - start) * RUN // self.sizes[block])
        # All at once, so that an unfinished read holds its records and no scratch space.
        for array in [_as_array(part) for part in self._parts(np.arange(start, stop))]:
            for first in range(0, len(array), step):
                yield array.slice(first, step)

    def _parts(self, wanted: Integers) -> Iterator[decoding.Located | list[bytes]]:
        """Yield the records with these ascending numbers. Each part must be copied before the next is asked for."""
        while len(wanted):
            number = self._file_of(int(wanted[0]))
            file = self._files[number]
            if file["transposed"]:
                taken = wanted.searchsorted(file["stop"])
                self._fetcher.check(number)
                records = (wanted[:taken] - file["start"]).tolist()
                yield self._official.read(self._paths[number], int(file["stop"] - file["start"]), records)
            else:
                chunks, rows, runs = self._plan(number, wanted)
                taken = chunks[-1]["rows_stop"]
                try:
                    for data, run in decoding.decoded(self._fetcher.fetch(chunks, runs, _scratch.raw), chunks):
                        yield decoding.records(data, run, rows)
                except Fault as fault:
                    raise fault.in_records(self._paths[fault.chunk["file"]]) from None
            wanted = wanted[taken:]

    def _plan(self, number: int, wanted: Integers) -> tuple[Table, Integers, int]:
        chunks, rows = np.empty(min(len(wanted), _MOST_CHUNKS), CHUNK), np.empty_like(wanted)
        planned, runs = plan(self._files, number, self._positions, wanted, _PIECE, chunks, rows)
        return chunks[:planned], rows, runs

    def _file_of(self, record: int) -> int:
        return bisect_right(self.stops, record)


def _as_array(part: decoding.Located | list[bytes]) -> pa.Array:
    if not isinstance(part, list):
        return part.array()
    return decoding.binary_array(np.cumsum([0, *map(len, part)]), np.frombuffer(b"".join(part), np.uint8))


def _file_table(indexes: list[ChunkIndex]) -> Table:
    files = np.zeros(len(indexes), FILE)
    for name in ("group", "largest", "transposed", "stamp_at", "stamp"):
        files[name] = [getattr(index, name) for index in indexes]
    files["mean"] = [index.decoded // max(1, len(index.positions) - 1) for index in indexes]
    files["stop"] = np.cumsum([index.length for index in indexes])
    files["start"][1:] = files["stop"][:-1]
    files["first_chunk"][1:] = np.cumsum([len(index.positions) for index in indexes[:-1]])
    return files


def _cursor_bytes(index: ChunkIndex) -> int:
    size = int(index.block_sizes.max(initial=0))
    if size <= _LARGE or index.group == 1 or index.transposed or index.codec == SNAPPY:
        return 3 * size  # As stored, decompressed and cut into records.
    buffers = streaming.BUFFERS + (RUN if index.codec == BROTLI else 0)
    batch = max(streaming.BATCH, 2 * index.decoded // index.length)
    return index.window + buffers + 2 * batch + OFFSET * index.group
