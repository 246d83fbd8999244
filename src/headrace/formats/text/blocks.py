"""Opens text files as blocks of rows, by way of an index of each."""

import contextlib
import functools
import zlib
from collections.abc import Generator, Iterator, Sequence

import pyarrow as pa

from headrace.datasets.open_budget import NoRoomToOpen, OpenBudget
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.formats.text import delimited, json_lines
from headrace.formats.text import index as text_index
from headrace.formats.text.columns import settle
from headrace.formats.text.cutting import LineError, to_utf8, without_lines
from headrace.formats.text.index import FileIdentity, TextIndex, TextPiece, forget, identify, is_kept
from headrace.formats.text.scanning import Reading, in_order, index_file, layout_of
from headrace.formats.text.streams import FEED_BYTES, ByteStream, Gzip, Plain, Rereadable, RestartPoints, opened, skip
from headrace.storage.byte_source import ByteSource, ByteSources, SourceRange
from headrace.storage.compression import DECODER_BYTES, without_compression
from headrace.system.process import release_freed_memory
from headrace.tables.blocks import batch_overhead
from headrace.units import count

MOST_RESTART_POINTS = 512
MOST_THREADS = 8
_COMPRESSED_RUN_BYTES = 8 << 20
# Files that cannot be restarted in the middle are a block each if there are so many, or fewer that hold this much.
_MANY_FILES, _SEVERAL_FILES, _MOST_UNPACKED_BYTES = 64, 8, 16 << 30


def open_text(
    reading: Reading, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
) -> "TextBlocks":
    """Return the files' rows as blocks. Each file is scanned once, unless its index was kept."""
    if any(without_compression(source.name) != source.name for source in sources):
        sources.expect_rereads("compressed text cannot be read by ranges", _COMPRESSED_RUN_BYTES)
    unscanned = [source for source in sources if not is_kept(reading.identify(source))] if sources.prefetcher else []
    if any(source.size >= text_index.KEPT_FROM_BYTES for source in unscanned):
        sources.notes.append(
            f"{sources}: text has no index, so it is fetched once to be scanned, and again for its rows. "
            "Later runs on this machine skip the scan."
        )
    with sources.expecting((source, 0, source.size) for source in unscanned):
        found = _indexes(list(sources), reading, min(threads, MOST_THREADS), budget)
        return TextBlocks(reading, list(sources), found, columns)


def _indexes(
    sources: Sequence[ByteSource], reading: Reading, threads: int, budget: OpenBudget
) -> list[tuple[FileIdentity, TextIndex]]:
    """Return each file's index. When a piece is too large for one thread's share of the budget, fewer threads go on."""
    found: list[tuple[FileIdentity, TextIndex]] = []
    while rest := sources[len(found) :]:
        across, within = (threads, 1) if len(rest) >= 2 * threads else (1, threads)
        budget.shares = threads + (threads > 1)  # One more piece is cut while those are surveyed.
        scan = functools.partial(index_file, reading=reading, threads=within, budget=budget)
        try:
            with contextlib.closing(in_order(scan, rest, across)) as scanned:
                for identity, index in scanned:
                    budget.hold(index.nbytes, f"Indexing {count(len(found) + 1, 'file')} from {sources[0]} on")
                    found.append((identity, index))
        except NoRoomToOpen as error:
            if threads == 1:
                raise
            threads = max(1, min(threads - 1, budget.room * budget.shares // error.step_bytes - 1))
        finally:
            budget.shares = 1
            release_freed_memory()
    return found


class TextBlocks:
    """The rows of some text files. A block is a piece of about 1 MB or, where much is compressed, a run of those."""

    def __init__(
        self,
        reading: Reading,
        sources: Sequence[ByteSource],
        found: Sequence[tuple[FileIdentity, TextIndex]],
        columns: Sequence[str] | None,
    ) -> None:
        self._reading, self._sources = reading, sources
        self._identities = [identity for identity, _ in found]
        self._indexes = [index for _, index in found]
        files = [(source.path, index) for source, index in zip(sources, self._indexes, strict=True)]
        self.schema, self.notes = settle(files, reading, columns, self._texts_at)

        recoded = reading.recoded_from
        gzipped = {file for file, index in enumerate(self._indexes) if index.codec == "gzip" and not recoded}
        serial = {file for file, index in enumerate(self._indexes) if (index.codec or recoded) and file not in gzipped}
        unpacked = sum(piece.length for file in serial for piece in self._indexes[file].pieces)
        by_file = len(serial) >= (_SEVERAL_FILES if unpacked > _MOST_UNPACKED_BYTES else _MANY_FILES)
        run = -(-sum(len(self._indexes[file].pieces) for file in gzipped) // MOST_RESTART_POINTS)
        self._blocks: list[tuple[int, int, Sequence[TextPiece]]] = []
        self._restarts: dict[int, RestartPoints] = {}
        self._rereadable: dict[int, Rereadable] = {}
        self.sizes: list[int] = []
        self.cursor_bytes = 0
        width = sum(map(_width, self.schema.types))
        varying = [field.name for field in self.schema if not pa.types.is_primitive(field.type)]
        for file, index in enumerate(self._indexes):
            step = max(1, run if file in gzipped else len(index.pieces) if file in serial and by_file else 1)
            runs = [index.pieces[first : first + step] for first in range(0, len(index.pieces), step)]
            self._blocks += [(file, number, pieces) for number, pieces in enumerate(runs)]
            if file in gzipped:
                self._restarts[file] = RestartPoints(self._sources[file], [pieces[0].start for pieces in runs])
            elif file in serial and len(runs) > 1:
                end = index.pieces[-1].start + index.pieces[-1].length
                self._rereadable[file] = Rereadable(self._sources[file], recoded, end)
            share = sum(index.weights.get(name, 0) for name in varying) / max(1, sum(index.weights.values()))
            self.sizes += [sum(p.rows * width + int(p.weight * share) for p in pieces) for pieces in runs]
            most = max((p.rows * width + (p.weight if varying else 0) for p in index.pieces), default=0)
            decoder = 2 * FEED_BYTES if file in gzipped else DECODER_BYTES.get(index.codec or "", 0) * (step > 1)
            self.cursor_bytes = max(self.cursor_bytes, most + decoder)
        self.counts = [sum(piece.rows for piece in pieces) for _, _, pieces in self._blocks]
        self.files = [file for file, _, _ in self._blocks]

        pieces = [piece for index in self._indexes for piece in index.pieces]
        widest = max((len(index.header) for index in self._indexes), default=0)
        parser = (
            delimited.parser_memory(widest, len(self.schema))
            if reading.syntax == "csv"
            else json_lines.KEY_BYTES * len(self.schema)
        )
        # The text is read and copied for Arrow, whose parser makes tokens of it and then columns.
        decoding = parser + 5 * max((piece.length for piece in pieces), default=0) + 2 * self.cursor_bytes
        decoding += max((DECODER_BYTES.get(self._indexes[file].codec or "", 0) for file in serial), default=0)
        longest = max((len(pieces) for _, _, pieces in self._blocks), default=1)
        batch_bytes = max(1, max(self.sizes, default=0) // longest)
        self.readers = ReaderMemory(decoding, self.cursor_bytes, 0, batch_overhead(self.schema), batch_bytes)

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        file, _, pieces = self._blocks[block]
        self._check_size(file)
        layout, texts = layout_of(self._indexes[file]), self._texts(block)
        for piece in pieces:
            try:
                batch = layout.parse(next(texts), piece, self.schema) if len(self.schema) else _no_columns(piece.rows)
            except LineError as error:
                raise error.at(self._sources[file]) from error
            if batch.num_rows != piece.rows:
                raise self._changed(file, piece.line)
            yield batch

    def spans(self, block: int) -> list[SourceRange]:
        file, _, pieces = self._blocks[block]
        start, stop = pieces[0].start, pieces[-1].start + pieces[-1].length
        return [] if self._indexes[file].codec or self._reading.recoded_from else [(self._sources[file], start, stop)]

    def _texts(self, block: int) -> Iterator[bytes]:
        file, number, pieces = self._blocks[block]
        if rereadable := self._rereadable.get(file):
            yield from (self._checked(file, piece, rereadable.read(piece.start, piece.length)) for piece in pieces)
            return
        restarts = self._restarts.get(file)
        stream = restarts.stream(number) if restarts else self._stream(file)
        for piece in pieces:
            raw = [_read(stream, piece)]
            if restarts and isinstance(stream, Gzip):
                restarts.offer(number + 1, stream)
            yield self._checked(file, piece, raw.pop())  # A block that is half read holds no text.

    def _texts_at(self, file: int, line: int) -> Iterator[bytes]:
        stream, pieces = self._stream(file), self._indexes[file].pieces
        return (self._checked(file, piece, _read(stream, piece)) for piece in pieces if piece.line == line)

    def _stream(self, file: int) -> ByteStream:
        source, recoded = self._sources[file], self._reading.recoded_from
        return opened(source, recoded) if self._indexes[file].codec or recoded else Plain(source)

    def _checked(self, file: int, piece: TextPiece, raw: bytes) -> bytes:
        if len(raw) != piece.length or zlib.crc32(raw) != piece.checksum:
            raise self._changed(file, piece.line)
        index = self._indexes[file]
        return without_lines(to_utf8(raw, index.encoding), piece.line, index.skipped)

    def _check_size(self, file: int) -> None:
        if identify(self._sources[file]).size != self._indexes[file].size:
            raise self._changed(file, None)

    def _changed(self, file: int, line: int | None) -> InputError:
        forget(self._identities[file])
        what = "its size differs" if line is None else f"the rows from line {line} on differ"
        return InputError(f"{self._sources[file]} has changed since it was opened: {what}. Open it again.")


def _width(type_: pa.DataType) -> int:
    """Return the bytes that a row takes even where it has no value."""
    if pa.types.is_struct(type_):
        return sum(_width(field.type) for field in type_)
    return 4 if pa.types.is_string(type_) or pa.types.is_list(type_) else 16 if pa.types.is_decimal(type_) else 8


def _no_columns(rows: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_struct_array(pa.Array.from_buffers(pa.struct([]), rows, [None], children=[]))


def _read(stream: ByteStream, piece: TextPiece) -> bytes:
    if isinstance(stream, Plain):
        stream.position = piece.start
    skip(stream, piece.start - stream.position)
    return stream.read(piece.length)
