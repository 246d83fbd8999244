"""Opens JSON Lines and CSV files as blocks of rows."""

import contextlib
import difflib
import functools
import zlib
from collections.abc import Generator, Sequence

import pyarrow as pa

from headrace.datasets.open_budget import NoRoomToOpen, OpenBudget
from headrace.datasets.windows import ReaderMemory
from headrace.errors import InputError
from headrace.formats.text import delimited, json_lines
from headrace.formats.text import index as text_index
from headrace.formats.text.cutting import LineError, to_utf8
from headrace.formats.text.index import FileIdentity, TextIndex, TextPiece, forget, identify, load
from headrace.formats.text.scanning import Syntax, in_order, index_file
from headrace.formats.text.streams import FEED_BYTES, ByteStream, Gzip, Plain, RestartPoints
from headrace.storage.byte_source import ByteSource, ByteSources, SourceRange
from headrace.system.process import release_freed_memory
from headrace.tables.blocks import batch_overhead
from headrace.units import count

MOST_RESTART_POINTS = 512
_MOST_THREADS = 8
_MOST_NOTES = 20
_GZIP_RUN_BYTES = 8 << 20


def open_text(
    syntax: Syntax, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
) -> "TextBlocks":
    """Return the files' rows as blocks. Each file is scanned once, unless its index was kept."""
    if any(source.name.lower().endswith(".gz") for source in sources):
        sources.expect_rereads("gzip cannot be read by ranges", _GZIP_RUN_BYTES)
    unscanned = [source for source in sources if not load(identify(source))] if sources.prefetcher else []
    if any(source.size >= text_index.KEPT_FROM_BYTES for source in unscanned):
        sources.notes.append(
            f"{sources}: text has no index, so it is fetched once to be scanned, and again for its rows. "
            "Later runs on this machine skip the scan."
        )
    with sources.expecting((source, 0, source.size) for source in unscanned):
        return TextBlocks(
            syntax, list(sources), _indexes(list(sources), syntax, min(threads, _MOST_THREADS), budget), columns
        )


def _indexes(
    sources: Sequence[ByteSource], syntax: Syntax, threads: int, budget: OpenBudget
) -> list[tuple[FileIdentity, TextIndex]]:
    """Return each file's index. When a piece is too large for one thread's share of the budget, fewer threads go on."""
    found: list[tuple[FileIdentity, TextIndex]] = []
    while rest := sources[len(found) :]:
        across, within = (threads, 1) if len(rest) >= 2 * threads else (1, threads)
        budget.shares = threads + (threads > 1)  # One more piece is cut while those are surveyed.
        scan = functools.partial(index_file, syntax=syntax, threads=within, budget=budget)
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
    """The rows of some text files. A block is a piece of about 1 MB or, where there is much gzip, a run of those."""

    def __init__(
        self,
        syntax: Syntax,
        sources: Sequence[ByteSource],
        found: Sequence[tuple[FileIdentity, TextIndex]],
        columns: Sequence[str] | None,
    ) -> None:
        self._syntax, self._sources = syntax, sources
        self._identities = [identity for identity, _ in found]
        self._indexes = [index for _, index in found]
        files = [(source.path, index) for source, index in zip(sources, self._indexes, strict=True)]
        self.names = list(dict.fromkeys(name for index in self._indexes for name in index.names))
        chosen = self.names if columns is None else self._known(columns, sources)
        notes = [f"{source}: {note}." for source, index in files for note in index.notes]
        if syntax == "csv":
            self.schema = delimited.settle(files, chosen, notes)
        else:
            self.schema = json_lines.Settler(files, self._text_at).settle(chosen, notes)
        self.notes = _shortened(notes)

        run = -(-sum(len(index.pieces) for index in self._indexes if index.compressed) // MOST_RESTART_POINTS)
        self._blocks: list[tuple[int, int, Sequence[TextPiece]]] = []
        self._restarts: dict[int, RestartPoints] = {}
        self.sizes: list[int] = []
        self.cursor_bytes = 0
        width = sum(map(_width, self.schema.types))
        varying = [field.name for field in self.schema if not pa.types.is_primitive(field.type)]
        for file, index in enumerate(self._indexes):
            step = run if index.compressed and index.pieces else 1
            runs = [index.pieces[first : first + step] for first in range(0, len(index.pieces), step)]
            self._blocks += [(file, number, pieces) for number, pieces in enumerate(runs)]
            if index.compressed:
                self._restarts[file] = RestartPoints(self._sources[file], [pieces[0].start for pieces in runs])
            share = sum(index.weights.get(name, 0) for name in varying) / max(1, sum(index.weights.values()))
            self.sizes += [sum(p.rows * width + int(p.weight * share) for p in pieces) for pieces in runs]
            most = max((p.rows * width + (p.weight if varying else 0) for p in index.pieces), default=0)
            self.cursor_bytes = max(self.cursor_bytes, most + (2 * FEED_BYTES if index.compressed else 0))
        self.counts = [sum(piece.rows for piece in pieces) for _, _, pieces in self._blocks]

        pieces = [piece for index in self._indexes for piece in index.pieces]
        widest = max((len(index.header) for index in self._indexes), default=0)
        parser = (
            delimited.parser_memory(widest, len(self.schema))
            if syntax == "csv"
            else json_lines.KEY_BYTES * len(self.schema)
        )
        # The text is read and copied for Arrow, whose parser makes tokens of it and then columns.
        decoding = parser + 5 * max((piece.length for piece in pieces), default=0) + 2 * self.cursor_bytes
        batch_bytes = max(1, max(self.sizes, default=0) // max(1, run))
        self.readers = ReaderMemory(decoding, self.cursor_bytes, 0, batch_overhead(self.schema), batch_bytes)

    def read(self, block: int) -> Generator[pa.RecordBatch, None, None]:
        file, number, pieces = self._blocks[block]
        index = self._indexes[file]
        self._check_size(file)
        restarts = self._restarts.get(file)
        stream = restarts.stream(number) if restarts else Plain(self._sources[file])
        for piece in pieces:
            text = self._text(file, stream, piece)
            if restarts and isinstance(stream, Gzip):
                restarts.offer(number + 1, stream)
            try:
                batch = self._parse(index, text, piece)
            except LineError as error:
                raise error.at(self._sources[file]) from error
            del text
            if batch.num_rows != piece.rows:
                raise self._changed(file, piece.line)
            yield batch

    def _parse(self, index: TextIndex, text: bytes, piece: TextPiece) -> pa.RecordBatch:
        if not len(self.schema):
            return _no_columns(piece.rows)
        parse = delimited.CsvLayout(index).parse if self._syntax == "csv" else json_lines.parse
        return parse(text, piece, self.schema)

    def spans(self, block: int) -> list[SourceRange]:
        file, _, pieces = self._blocks[block]
        start, stop = pieces[0].start, pieces[-1].start + pieces[-1].length
        return [] if self._indexes[file].compressed else [(self._sources[file], start, stop)]

    def _known(self, columns: Sequence[str], sources: Sequence[ByteSource]) -> Sequence[str]:
        known = set(self.names)
        for name in columns:
            if name not in known and (known or any(index.pieces for index in self._indexes)):
                folded = {other.casefold(): other for other in self.names}
                near = difflib.get_close_matches(str(name).casefold(), folded, 1)
                listed = ", ".join(map(repr, self.names[:20])) + (", ..." if len(self.names) > 20 else "")
                hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
                raise InputError(f"{sources[0]} has no column {name!r}.{hint} The columns are: {listed or 'none'}.")
        return list(dict.fromkeys(columns))

    def _text(self, file: int, stream: ByteStream, piece: TextPiece) -> bytes:
        if isinstance(stream, Gzip):
            stream.skip(piece.start - stream.position)
        else:
            stream.position = piece.start
        raw = stream.read(piece.length)
        if len(raw) != piece.length or zlib.crc32(raw) != piece.checksum:
            raise self._changed(file, piece.line)
        return to_utf8(raw, self._indexes[file].encoding)

    def _text_at(self, file: int, line: int) -> bytes:
        index, source = self._indexes[file], self._sources[file]
        piece = next(piece for piece in index.pieces if piece.line == line)
        return self._text(file, Gzip(source) if index.compressed else Plain(source), piece)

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


def _shortened(notes: list[str]) -> list[str]:
    """Return the notes, with what is said of many files said once."""
    alike: dict[str, list[str]] = {}
    for note in notes:
        alike.setdefault(note.partition(": ")[2], []).append(note)
    short = [same[0] + (f" So too in {len(same) - 1:,} more." if same[1:] else "") for same in alike.values()]
    rest = [f"{len(short) - _MOST_NOTES:,} more notes of this sort are left out."] if short[_MOST_NOTES:] else []
    return short[:_MOST_NOTES] + rest
