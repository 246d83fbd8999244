"""The one pass over a file that makes its index. It holds a few pieces at a time."""

import contextlib
import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol, TypeVar

import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import InputError
from headrace.formats.text import cells, json_framing, json_lines
from headrace.formats.text.cutting import (
    PIECE_BYTES,
    WINDOWS,
    Cut,
    Cutter,
    LineError,
    encoding_of,
    excerpt,
    line_ends,
    to_utf8,
    without_lines,
)
from headrace.formats.text.delimited import CsvLayout, name_columns, survey_memory
from headrace.formats.text.dialect import DELIMITERS, Dialect, QuoteError
from headrace.formats.text.heading import MOST_COLUMNS, Heading, find_heading
from headrace.formats.text.index import (
    PLACE_BYTES,
    FileIdentity,
    PieceSurvey,
    Syntax,
    TextIndex,
    TextPiece,
    identify,
    load,
    store,
)
from headrace.formats.text.plain import PlainLayout
from headrace.formats.text.streams import codec_in, opened, skip
from headrace.storage.byte_source import ByteSource
from headrace.storage.compression import without_compression
from headrace.tables.read_options import ReadOptions
from headrace.units import format_size

T = TypeVar("T")
R = TypeVar("R")

TEXT_TIMES = 6  # Cutting and surveying hold so many bytes for each byte of text.
_CHECKED_AFTER_A_FAULT = 256_000_000
_HEADING_COLUMN_BYTES = 1500  # Finding the header splits up to nine rows.


class Layout(Protocol):
    """One file's way of writing rows. Each text is a piece of whole records, in UTF-8, that starts at `line`."""

    def boundary(self, text: bytes, line: int, ended: bool) -> int:
        """Return where the last whole record in a text ends."""

    def survey_memory(self, text: bytes, room: int) -> tuple[int, str]:
        """Return what a survey takes beside copies of the text, and words for what makes it so."""

    def survey(self, text: bytes, line: int, *, is_first: bool, is_last: bool) -> PieceSurvey: ...

    def parse(self, text: bytes, piece: TextPiece, schema: pa.Schema) -> pa.RecordBatch:
        """Return the rows of a piece that has been surveyed, and that the schema therefore fits."""

    def parse_unsurveyed(
        self, text: bytes, lines: int, schema: pa.Schema, settled: Collection[str], *, is_whole: bool
    ) -> pa.RecordBatch | None:
        """Return the rows of up to so many lines, or None unless a survey would surely leave the schema as it is."""


def layout_of(index: TextIndex) -> Layout:
    if index.syntax == "csv":
        return CsvLayout(index)
    return PlainLayout() if index.syntax == "text" else json_lines.JsonLayout(index.syntax)


class Reading(NamedTuple):
    """How the files of one source are to be read."""

    syntax: Syntax
    options: ReadOptions

    @property
    def recoded_from(self) -> str | None:
        return None if self.options.encoding in (None, "utf-8", "utf-8-sig") else self.options.encoding

    def identify(self, source: ByteSource) -> FileIdentity:
        return identify(source, repr([self.syntax, dataclasses.replace(self.options, schema=None).stated()]))


def in_order(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Yield what `map` would, on threads. The first fault in the items' order is the one raised."""
    if threads <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    source = iter(items)
    with ThreadPoolExecutor(threads, "headrace-scan") as pool:
        try:
            while True:
                try:
                    pending.append(pool.submit(function, next(source)))
                except StopIteration:
                    break
                except Exception:
                    for future in pending:
                        yield future.result()
                    raise
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def index_file(
    source: ByteSource, reading: Reading, threads: int, budget: OpenBudget
) -> tuple[FileIdentity, TextIndex]:
    identity = reading.identify(source)
    if index := load(identity, budget):
        return identity, index
    try:
        index = _scanned(source, reading, threads, budget)
    except LineError as error:
        if codec_in(source):  # Damage garbles the text long before a checksum tells of it, and is the cause to name.
            skip(opened(source), _CHECKED_AFTER_A_FAULT)
        raise error.at(source) from error.__cause__
    if identify(source)[:4] != identity[:4]:
        raise InputError(f"{source} changed while it was being read. Wait until it has been written.")
    store(identity, index)
    return identity, index


def _scanned(source: ByteSource, reading: Reading, threads: int, budget: OpenBudget) -> TextIndex:
    """Scan a file, and again with quotes as ordinary characters if they prove to be that."""
    scan = FileScan(source, reading, budget)
    try:
        return scan.run(threads)
    except QuoteError as error:
        if not scan.may_be_unquoted:
            raise
        try:
            index = FileScan(source, reading, budget, quoted=False).run(threads)
        except LineError as other:
            raise (other if other.line > error.line + 1 else error) from None
        index.notes.append(f"quotes are read as ordinary characters, since they do not pair up at line {error.line}")
        return index


class Surveyed(NamedTuple):
    piece: TextPiece
    encoding: str | None
    survey: PieceSurvey


class FileScan:
    """A pass over one file. `cuts` and `record` must be called in order. Any thread may call `text_of` and `survey`."""

    layout: Layout

    def __init__(self, source: ByteSource, reading: Reading, budget: OpenBudget, *, quoted: bool = True) -> None:
        self.source, self._reading, self._budget, self._quoted = source, reading, budget, quoted
        self.index = TextIndex(source.size, codec_in(source), reading.syntax)
        self.index.skipped = [line for line in reading.options.skip_lines or () if line > 0]
        self.stream = opened(source, reading.recoded_from)
        self._remarks: dict[str, int] = {}
        self._declared: str | None = None
        self._encoded_from, self._header_line, self._first = 1, 0, 0

    @property
    def may_be_unquoted(self) -> bool:
        return bool(self.index.dialect and self.index.dialect.may_be_unquoted)

    @property
    def is_read_as_stored(self) -> bool:
        """Whether any piece's text is just the file's bytes, and its lines need no numbers to be parsed."""
        is_changed = self.index.codec or self._reading.recoded_from or self._reading.options.skip_lines
        return not is_changed and self._declared in (None, "utf-8") and not self.index.syntax.startswith("json ")

    def run(self, threads: int) -> TextIndex:
        threads = threads if self.index.codec or self.index.size > 1 << 21 else 1
        with contextlib.closing(in_order(self.survey, self.cuts(), threads)) as surveys:
            for surveyed in surveys:
                self.record(surveyed)
        return self.finished()

    def cuts(self) -> Iterator[Cut]:
        """Read the header, if there is one, and yield the pieces."""
        index, options = self.index, self._reading.options
        cutter = Cutter(self.stream, self.allow_growth, is_utf8=options.encoding is not None)
        index.encoding = self._declared = cutter.encoding
        if index.syntax == "csv" and not self._read_header(cutter):
            return
        if index.syntax == "jsonl":
            index.syntax = json_framing.syntax_of(cutter.text)
            cutter.take(cutter.text.index(b"[") + 1 if index.syntax == "json array" else 0)
        self.layout, self._first = layout_of(index), cutter.take(0).start
        is_whole = index.syntax != "json array"
        for cut in cutter.pieces(self.layout.boundary):
            if cut.is_last and -1 in (options.skip_lines or ()) and (text := to_utf8(cut.raw, self._declared).rstrip()):
                index.skipped.append(cut.line + line_ends(text))
            is_whole |= cutter.ended and not cutter.text
            yield cut
        if not is_whole:
            self.layout.boundary(b"", cutter.line, True)

    def text_of(self, cut: Cut) -> tuple[bytes, str | None]:
        """Return a piece's text in UTF-8, and the encoding that it shows, if any."""
        encoding = encoding_of(cut, self._declared)
        return without_lines(to_utf8(cut.raw, encoding), cut.line, self.index.skipped), encoding

    def check_room(self, text: bytes, line: int) -> None:
        copies = TEXT_TIMES * len(text)
        size, what = self.layout.survey_memory(text, self._budget.room - self.index.nbytes - copies)
        where = f" in {format_size(len(text))} from line {line:,} on" * (self.index.syntax != "csv")
        self._need(copies + size, what + where)

    def survey(self, cut: Cut) -> Surveyed:
        text, encoding = self.text_of(cut)
        self.check_room(text, cut.line)
        found = self.layout.survey(text, cut.line, is_first=cut.start == self._first, is_last=cut.is_last)
        weight = sum(found.weights.values())
        piece = TextPiece(cut.start, len(cut.raw), cut.line, found.rows, weight, zlib.crc32(cut.raw), found.untidy)
        return Surveyed(piece, encoding, found)

    def is_at_an_end(self, cut: Cut) -> bool:
        """Return whether a piece is one of those in which a survey looks for rows that are no data."""
        return self.index.syntax == "csv" and (cut.is_last or cut.start == self._first)

    def record(self, surveyed: Surveyed) -> None:
        index, (piece, encoding, found) = self.index, surveyed
        self.agree(encoding, piece.line)
        if piece.rows:
            index.pieces.append(piece)
        index.doubts += found.doubts
        for place, kinds in found.kinds.items():
            known = index.kinds.setdefault(place, {})
            for kind, sighting in kinds.items():
                known.setdefault(kind, sighting)
        for name, weight in found.weights.items():
            index.weights[name] = index.weights.get(name, 0) + weight
        for remark, line in found.remarks.items():
            self._remarks.setdefault(remark, line)
        if index.syntax.startswith("json"):
            json_lines.prune(index, piece.line)

    def agree(self, encoding: str | None, line: int) -> None:
        """Raise if a piece's encoding is not that of the earlier ones."""
        known = self.index.encoding
        if encoding and not known:
            self.index.encoding, self._encoded_from = encoding, line
        elif encoding and encoding != known:
            cause = f"from here the text is {encoding}, but from line {self._encoded_from} it was {known}."
            raise LineError(line, f"{cause} Save all of it as UTF-8.")

    def finished(self) -> TextIndex:
        """Return the index of what has been recorded so far, with its columns' names and all its notes."""
        index = dataclasses.replace(self.index, names=list(self.index.weights), notes=list(self.index.notes))
        if index.syntax == "csv":
            self._name_columns(index)
        if index.encoding not in (None, "utf-8"):
            index.notes.append(f"the text is read as {index.encoding}")
        index.notes += [f"{remark}, from line {line} on" for remark, line in self._remarks.items()]
        return index

    def _read_header(self, cutter: Cutter) -> bool:
        """Take the header from the cutter, and return False if the file is empty."""
        index, options = self.index, self._reading.options
        has_tabs = without_compression(self.source.name).lower().endswith((".tsv", ".tab", ".txt"))
        delimiter, quoted = "\t" if has_tabs or not self._quoted else ",", self._quoted and options.quoted is not False
        usual = Dialect(delimiter, quoted, is_quoting_stated=options.quoted is not None)
        while not (heading := self._heading(cutter, usual)):
            if cutter.ended:
                return False
            cutter.grow()
        index.dialect = dialect = heading.dialect
        cutter.take(heading.start)
        dialect.boundary(cutter.text[: heading.end - heading.start], cutter.line, True)
        header = cutter.take(heading.end - heading.start)
        encoding = encoding_of(header, cutter.encoding)
        self.agree(encoding, header.line)
        written = (cell.decode(WINDOWS if encoding == WINDOWS else "utf-8").strip() for cell in heading.cells)
        index.header = list(options.header if isinstance(options.header, tuple) else written)
        if not any(index.header):
            raise LineError(header.line, "the header has no names. Name the columns.")
        self._header_line = header.line if options.header is None and header.raw else 0
        if options.header is None and not header.raw:
            index.notes.append("its first line is a row like the others, so its columns are column_1 and so on")
        if heading.title:
            index.notes.append(f"the header is line {header.line}, and {excerpt(heading.title)} above it is skipped")
        if dialect.delimiter != usual.delimiter and not options.delimiter:
            index.notes.append(f"values are separated by {DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))}")
        if dialect.padded:
            index.notes.append("spaces round values are dropped, which makes the file slower to read")
        return True

    def _name_columns(self, index: TextIndex) -> None:
        index.names = []
        for place, (written, name) in enumerate(zip(index.header, name_columns(index.header), strict=True), 1):
            if written or index.kinds.get((name,), {}).keys() - {"empty", "padded"}:
                index.names.append(name)
                if name != written:
                    index.notes.append(f"column {place} has no name of its own, and is called {name!r}")
        if not (line := self._header_line):
            return
        if any(cells.kind_of(name) in cells.NUMBERS for name in index.names):
            index.notes.append(f"the numbers in line {line} are read as names of columns")
        elif index.pieces and all(kinds.keys() <= {"text", *cells.NEUTRAL} for kinds in index.kinds.values()):
            index.notes.append(
                f"every column holds text, so nothing shows that line {line} is a header. It is read as one, "
                f"with the names {excerpt(', '.join(index.names))}. If it is a row, pass header=False"
            )

    def _heading(self, cutter: Cutter, usual: Dialect) -> Heading | None:
        first = cutter.text[: cutter.text.find(b"\n")].partition(b"\r")[0]
        columns = min(1 + max(first.count(mark.encode()) for mark in DELIMITERS), MOST_COLUMNS)
        if columns * _HEADING_COLUMN_BYTES > self._budget.room:
            self._need(
                TEXT_TIMES * len(cutter.text) + survey_memory(len(cutter.text), columns) + PLACE_BYTES * columns,
                f"{columns:,} columns",
            )
        text = cutter.text
        if self.index.skipped:  # Lines that are left out keep their lengths here, so that offsets hold.
            lines = enumerate(text.splitlines(keepends=True), 1)
            text = b"".join(_blanked(line) if number in self.index.skipped else line for number, line in lines)
        return find_heading(text, cutter.ended, usual, self._reading.options)

    def _need(self, size: int, of: str) -> None:
        self._budget.need(size + self.index.nbytes, f"Scanning {self.source}, which has {of},")

    def allow_growth(self, cutter: Cutter, size: int) -> None:
        """Raise if the budget has no room for a record that makes the cutter's text this long."""
        if TEXT_TIMES * size > self._budget.room:
            length = len(cutter.text) + cutter.rest_of_line()
            size = max(size, 2 * length + PIECE_BYTES)  # The text doubles until it holds the record.
            self._need(TEXT_TIMES * size, f"a record of {format_size(length)} or more at line {cutter.line:,}")


def _blanked(line: bytes) -> bytes:
    return line[len(line.rstrip(b"\r\n")) :].rjust(len(line))
