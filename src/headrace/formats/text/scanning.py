"""The one pass over a file that makes its index. It holds a few pieces at a time."""

import contextlib
import functools
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import InputError
from headrace.formats.text import cells, json_lines
from headrace.formats.text.cutting import PIECE_BYTES, WINDOWS, Cut, Cutter, LineError, encoding_of, excerpt, to_utf8
from headrace.formats.text.delimited import CsvLayout, name_columns, survey_memory
from headrace.formats.text.dialect import DELIMITERS, MOST_COLUMNS, Dialect, Heading, QuoteError, find_heading
from headrace.formats.text.index import (
    PLACE_BYTES,
    FileIdentity,
    PieceSurvey,
    TextIndex,
    TextPiece,
    identify,
    load,
    store,
)
from headrace.formats.text.streams import ByteStream, Gzip, Plain
from headrace.storage.byte_source import ByteSource
from headrace.units import count, format_size

Syntax = Literal["jsonl", "csv"]
T = TypeVar("T")
R = TypeVar("R")

_CHECKED_AFTER_A_FAULT = 256_000_000
_TEXT_TIMES = 6  # Cutting and surveying hold so many bytes for each byte of text.
_HEADING_COLUMN_BYTES = 1500  # Finding the header splits up to nine rows.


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


def index_file(source: ByteSource, syntax: Syntax, threads: int, budget: OpenBudget) -> tuple[FileIdentity, TextIndex]:
    identity = identify(source)
    if index := load(identity, budget):
        return identity, index
    compressed = Plain(source).read(2) == b"\x1f\x8b"
    if source.path.suffix.lower() == ".gz" and not compressed:
        raise InputError(f"{source} does not start like a gzip file. Copy it again or, if it is plain text, rename it.")
    usual = Dialect("," if ".csv" in map(str.lower, source.path.suffixes[-2:]) else "\t") if syntax == "csv" else None
    scan = _Scan(
        source, TextIndex(identity.size, compressed), threads if compressed or identity.size > 1 << 21 else 1, budget
    )
    try:
        index = scan.run(usual)
    except LineError as error:
        if compressed and scan.stream.position:
            # Damage garbles the text long before a checksum tells of it, and is the cause to name.
            Gzip(source).skip(_CHECKED_AFTER_A_FAULT)
        raise error.at(source) from error.__cause__
    if identify(source)[:4] != identity[:4]:
        raise InputError(f"{source} changed while it was being read. Wait until it has been written.")
    store(identity, index)
    return identity, index


class _Scan:
    def __init__(self, source: ByteSource, index: TextIndex, threads: int, budget: OpenBudget) -> None:
        self._budget = budget
        self._source = source
        self._index = index
        self._threads = threads
        self._remarks: dict[str, int] = {}
        self._encoded_from = 1
        self.stream: ByteStream = Gzip(source) if index.compressed else Plain(source)

    def run(self, usual: Dialect | None) -> TextIndex:
        index = self._index
        cutter = Cutter(self.stream, self._allow_growth)
        index.encoding = cutter.encoding
        if usual:
            try:
                self._delimited(cutter, usual)
            except QuoteError as error:
                if not index.dialect or index.dialect.delimiter != "\t":
                    raise
                return self._without_quoting(error)
        else:
            json_lines.check_start(cutter.text)
            self._survey(cutter, json_lines.boundary, self._survey_json)
            index.names = list(index.weights)
        if index.encoding not in (None, "utf-8"):
            index.notes.append(f"the text is read as {index.encoding}")
        index.notes += [f"{remark}, from line {line} on" for remark, line in self._remarks.items()]
        return index

    def _without_quoting(self, error: QuoteError) -> TextIndex:
        """Scan again with quotes as ordinary characters, since many programs write TSV with no quoting at all."""
        again = _Scan(self._source, TextIndex(self._index.size, self._index.compressed), self._threads, self._budget)
        try:
            index = again.run(Dialect("\t", quoted=False))
        except LineError as other:
            raise (other if other.line > error.line + 1 else error) from None
        index.notes.append(f"quotes are read as ordinary characters, since they do not pair up at line {error.line}")
        return index

    def _delimited(self, cutter: Cutter, usual: Dialect) -> None:
        index = self._index
        while not (heading := self._heading(cutter, usual)):
            if cutter.ended:
                return
            cutter.grow()
        index.dialect = dialect = heading.dialect
        cutter.take(heading.start)
        dialect.boundary(cutter.text[: heading.end - heading.start], cutter.line, True)
        header = cutter.take(heading.end - heading.start)
        encoding = encoding_of(header, cutter.encoding)
        self._agree(encoding, header.line)
        index.header = [cell.decode(WINDOWS if encoding == WINDOWS else "utf-8").strip() for cell in heading.cells]
        if not any(index.header):
            raise LineError(header.line, "the header has no names. Name the columns.")
        if heading.title:
            index.notes.append(f"the header is line {header.line}, and {excerpt(heading.title)} above it is skipped")
        if dialect.delimiter != usual.delimiter:
            index.notes.append(f"values are separated by {DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))}")
        if dialect.padded:
            index.notes.append("spaces round values are dropped, which makes the file slower to read")
        self._survey(cutter, dialect.boundary, functools.partial(self._survey_csv, CsvLayout(index)))
        for place, (written, name) in enumerate(zip(index.header, name_columns(index.header), strict=True), 1):
            if written or index.kinds.get((name,), {}).keys() - {"empty", "padded"}:
                index.names.append(name)
                if name != written:
                    index.notes.append(f"column {place} has no name of its own, and is called {name!r}")
        if any(cells.kind_of(name) in cells.NUMBERS for name in index.names):
            index.notes.append(f"the numbers in line {header.line} are read as names of columns")
        elif index.pieces and all(kinds.keys() <= {"text", *cells.NEUTRAL} for kinds in index.kinds.values()):
            index.notes.append(
                f"every column holds text, so nothing shows that line {header.line} is a header. It is read as one, "
                f"with the names {excerpt(', '.join(index.names))}. If it is a row, put a header above it"
            )

    def _heading(self, cutter: Cutter, usual: Dialect) -> Heading | None:
        first = cutter.text.partition(b"\n")[0].partition(b"\r")[0]
        columns = min(1 + max(first.count(mark.encode()) for mark in DELIMITERS), MOST_COLUMNS)
        if columns * _HEADING_COLUMN_BYTES > self._budget.room:
            self._need(
                _TEXT_TIMES * len(cutter.text) + survey_memory(len(cutter.text), columns) + PLACE_BYTES * columns,
                f"{columns:,} columns",
            )
        return find_heading(cutter.text, cutter.ended, usual)

    def _survey_csv(self, layout: CsvLayout, text: bytes, line: int) -> PieceSurvey:
        columns = len(self._index.header)
        self._need(_TEXT_TIMES * len(text) + survey_memory(len(text), columns), count(columns, "column"))
        return layout.survey(text, line)

    def _survey_json(self, text: bytes, line: int) -> PieceSurvey:
        room = self._budget.room - self._index.nbytes - _TEXT_TIMES * len(text)
        size, keys = json_lines.survey_memory(text, room)
        self._need(
            _TEXT_TIMES * len(text) + size, f"{count(keys, 'key')} in {format_size(len(text))} from line {line:,} on"
        )
        return json_lines.survey(text, line)

    def _need(self, size: int, of: str) -> None:
        self._budget.need(size + self._index.nbytes, f"Scanning {self._source}, which has {of},")

    def _allow_growth(self, cutter: Cutter, size: int) -> None:
        if _TEXT_TIMES * size > self._budget.room:
            length = len(cutter.text) + cutter.rest_of_line()
            size = max(size, 2 * length + PIECE_BYTES)  # The text doubles until it holds the record.
            self._need(_TEXT_TIMES * size, f"a record of {format_size(length)} or more at line {cutter.line:,}")

    def _survey(
        self, cutter: Cutter, boundary: Callable[[bytes, int, bool], int], survey: Callable[[bytes, int], PieceSurvey]
    ) -> None:
        def look(cut: Cut) -> tuple[TextPiece, str | None, PieceSurvey]:
            encoding = encoding_of(cut, cutter.encoding)
            found = survey(to_utf8(cut.raw, encoding), cut.line)
            weight = sum(found.weights.values())
            piece = TextPiece(cut.start, len(cut.raw), cut.line, found.rows, weight, zlib.crc32(cut.raw), found.untidy)
            return piece, encoding, found

        index = self._index
        with contextlib.closing(in_order(look, cutter.pieces(boundary), self._threads)) as surveys:
            for piece, encoding, found in surveys:
                self._agree(encoding, piece.line)
                if piece.rows:
                    index.pieces.append(piece)
                for place, kinds in found.kinds.items():
                    known = index.kinds.setdefault(place, {})
                    for kind, sighting in kinds.items():
                        known.setdefault(kind, sighting)
                for name, weight in found.weights.items():
                    index.weights[name] = index.weights.get(name, 0) + weight
                for remark, line in found.remarks.items():
                    self._remarks.setdefault(remark, line)
                if not index.dialect:
                    json_lines.prune(index, piece.line)

    def _agree(self, encoding: str | None, line: int) -> None:
        known = self._index.encoding
        if encoding and not known:
            self._index.encoding, self._encoded_from = encoding, line
        elif encoding and encoding != known:
            cause = f"from here the text is {encoding}, but from line {self._encoded_from} it was {known}."
            raise LineError(line, f"{cause} Save all of it as UTF-8.")
