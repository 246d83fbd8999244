"""Reads text files in order before they have an index, so that the first rows come at once and each is parsed once.

    the first piece   is surveyed, and gives the schema
    the next 48 MB    are parsed before any row is given, and spots from all over the files are tried too
    all the rest      is parsed as it is needed

Each piece is parsed straight into the schema, with quick checks that a survey would not have changed that. If anything
contradicts the schema before the first row, the files are indexed instead. Later, a type may only widen without loss.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import BudgetError, InputError, warn
from headrace.formats.text import cells, cutting
from headrace.formats.text import index as text_index
from headrace.formats.text.columns import settle
from headrace.formats.text.cutting import Cut, LineError, line_ends
from headrace.formats.text.dialect import QuoteError
from headrace.formats.text.index import TextIndex, identify, is_kept
from headrace.formats.text.scanning import TEXT_TIMES, FileScan, Reading, Surveyed, in_order
from headrace.formats.text.spans import Spans
from headrace.formats.text.streams import codec_in
from headrace.storage.byte_source import ByteSources
from headrace.tables.blocks import Commit, DecodedBlock, Decodings
from headrace.tables.schemas import widest

LOOK_AHEAD_BYTES = 48 << 20
_SLOWNESS = {"bzip2": 12, "xz": 4}  # How many times as long a byte takes as it does plain.
_SPOTS, _SPOT_BYTES = 16, 1 << 16
_PREFETCH_BYTES = 256 << 20
_SETTLING = {"text", "code", "styled"}  # No other cell makes numbers of a column that has one of these.


def open_uncounted(
    reading: Reading, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
) -> "UncountedText | None":
    """Return the files' blocks, or None if an index is as quick, or is needed to settle their types or name a fault."""
    unscanned = (source.size for source in sources if not is_kept(reading.identify(source)))
    if not any(size >= text_index.KEPT_FROM_BYTES for size in itertools.accumulate(unscanned)):
        return None
    for quoted in (True, False):
        try:
            return UncountedText(reading, sources, columns, threads, budget, quoted=quoted)
        except _Unquoted:
            continue
        except (_Unsettled, InputError, BudgetError):
            break
    return None


class _Unsettled(Exception):
    """The first piece does not tell the types of all the rows."""


class _Unquoted(Exception):
    """A TSV file's quotes are ordinary characters."""


class _Piece(NamedTuple):
    scan: FileScan
    file: int
    cut: Cut
    progress: float


class _Span(NamedTuple):
    """A piece that is yet to be read, and whose ends are guesses."""

    scan: FileScan
    file: int
    spans: Spans
    span: range
    progress: float
    check: Callable[[], None]  # It raises if the file has changed.


class _Known(NamedTuple):
    """What the surveys so far have shown. It is replaced whole, since threads read it."""

    schema: pa.Schema
    settled: frozenset[str]  # The columns whose type no cell can change.


class UncountedText:
    """The `UncountedBlocks` of some text files."""

    def __init__(
        self,
        reading: Reading,
        sources: ByteSources,
        columns: Sequence[str] | None,
        threads: int,
        budget: OpenBudget,
        *,
        quoted: bool,
    ) -> None:
        self._reading, self.sources, self._columns, self._quoted = reading, sources, columns, quoted
        self._ends = list(itertools.accumulate(source.size for source in sources))
        self._budget, self._size, self._pid = budget, self._ends[-1], os.getpid()
        self._evidence: dict[int, TextIndex] = {}  # By file, for those that have shown something new.
        self._known, self._is_open = _Known(pa.schema([]), frozenset()), False
        self._tidy_pieces = 0  # How many in a row have needed no survey.
        self.notes: list[str] = []
        self.held = self.decoding_bytes = 0
        self._first_pass = self._look_ahead(max(1, min(threads, budget.room // (4 * TEXT_TIMES * cutting.PIECE_BYTES))))
        self.schema, self._is_open = self._known.schema, True

    def decodings(self) -> Decodings:
        first, self._first_pass = self._first_pass if self._pid == os.getpid() else None, None
        blocks, pieces = first or ([], self._pieces())
        while blocks:
            yield functools.partial(_decoded_already, blocks.pop(0))
        yield from (functools.partial(self._decode, piece) for piece in pieces)

    def _look_ahead(self, threads: int) -> tuple[list[DecodedBlock], Iterator[_Piece | _Span]] | None:
        """Settle the schema, and return the first blocks and the pieces after them, unless the budget has no room."""
        pieces, blocks, rows, size, progress = self._pieces(), list[DecodedBlock](), 0, 0, 0.0

        def early(left: int) -> Iterator[_Piece | _Span]:
            while left > 0 and (piece := next(pieces, None)):
                size = len(piece.span if isinstance(piece, _Span) else piece.cut.raw)
                self.decoding_bytes = max(self.decoding_bytes, TEXT_TIMES * size)
                left -= size * _SLOWNESS.get(piece.scan.index.codec or "", 1)
                yield piece

        for most, workers in ((1, 1), (LOOK_AHEAD_BYTES, threads)):
            with contextlib.closing(in_order(self._decode, early(most), workers)) as commits:
                for commit in commits:
                    blocks.append(block := commit())
                    rows, size, progress = (
                        rows + len(block.batch),
                        size + block.batch.get_total_buffer_size(),
                        block.progress,
                    )
                    if 4 * size > self._budget.room:
                        blocks.clear()
            if not rows or not len(self._known.schema):
                raise _Unsettled
        if progress < 1:
            self._try_spots()
        self.row_bytes, self.length = size / rows, round(rows / progress)
        self.held = size if 4 * size <= self._budget.room else 0
        return (blocks, pieces) if self.held else None

    def _try_spots(self) -> None:
        """Raise `_Unsettled` if rows from elsewhere in the files do not fit the schema."""
        sources, ends, tried = self.sources, self._ends, {0}
        begun = functools.lru_cache(1)(self._begun)
        for place in (self._size * number // _SPOTS for number in range(1, _SPOTS + 1)):
            file = bisect.bisect_left(ends, place)
            codec = codec_in(source := sources[file])
            if codec and (file in tried or (codec in _SLOWNESS and len(tried) > 2)):
                continue
            scan, cut = begun(file)
            if cut and file not in tried:
                self._decode(_Piece(scan, file, cut, 0))()
            tried.add(file)
            if cut and not (scan.index.codec or self._reading.recoded_from or scan.index.syntax.startswith("json ")):
                offset = max(cut.start, place - (ends[file] - source.size) - _SPOT_BYTES)
                self._try_spot(scan, file, source.read(offset, _SPOT_BYTES), at_end=place == ends[file])

    def _begun(self, file: int) -> tuple[FileScan, Cut | None]:
        scan = FileScan(self.sources[file], self._reading, self._budget, quoted=self._quoted)
        with self._explaining(scan):
            return scan, next(scan.cuts(), None)

    def _try_spot(self, scan: FileScan, file: int, text: bytes, *, at_end: bool) -> None:
        lines = text[text.find(b"\n") + 1 : None if at_end else text.rfind(b"\n") + 1]
        if scan.index.encoding in (None, "utf-8") and lines.strip():
            try:
                commit = self._decode(_Piece(scan, file, Cut(-1, -len(text), lines, 1 + line_ends(lines), at_end), 0))
            except (InputError, _Unquoted):  # It may have begun within a quoted value.
                return
            commit()

    def _pieces(self) -> Iterator[_Piece | _Span]:
        sources, before, expected = self.sources, 0, 0
        with contextlib.ExitStack() as fetching:
            for file in range(len(sources)):
                if sources.prefetcher and file == expected:
                    expected = 1 + min(bisect.bisect(self._ends, before + _PREFETCH_BYTES), len(sources) - 1)
                    fetching.close()
                    ahead = map(sources.__getitem__, range(file, expected))
                    fetching.enter_context(sources.expecting((each, 0, each.size) for each in ahead))
                yield from self._pieces_of(file, before)
                before = self._ends[file]

    def _pieces_of(self, file: int, before: int) -> Iterator[_Piece | _Span]:
        source = self.sources[file]
        identity, scan = identify(source), FileScan(source, self._reading, self._budget, quoted=self._quoted)

        def check() -> None:
            if identify(source)[:4] != identity[:4]:
                raise InputError(f"{source} changed while it was being read. Wait until it has been written.")

        with self._explaining(scan):
            for cut in scan.cuts():
                done = identity.size if cut.is_last else min(scan.stream.stored_position, identity.size - 1)
                yield _Piece(scan, file, cut, (before + done) / self._size)
                is_quick = self._tidy_pieces > 1 and scan.is_read_as_stored and not self.sources.prefetcher
                if is_quick and cut.raw.endswith(b"\n") and identity.size - done > cutting.PIECE_BYTES:
                    for span in (spans := Spans(scan, cut)):
                        yield _Span(scan, file, spans, span, (before + span.stop) / self._size, check)
                    return
        check()

    def _decode(self, piece: _Piece | _Span) -> Commit:
        if isinstance(piece, _Span):
            return self._decode_span(piece)
        with self._explaining(piece.scan):
            parsed = self._parsed(piece.scan, piece.cut)
            if not piece.scan.is_at_an_end(piece.cut):
                self._tidy_pieces = self._tidy_pieces + 1 if parsed else 0
            if parsed:
                return functools.partial(self._commit_parsed, piece, *parsed)
            return functools.partial(self._commit_surveyed, piece, piece.scan.survey(piece.cut))

    def _parsed(self, scan: FileScan, cut: Cut) -> tuple[str | None, pa.RecordBatch] | None:
        """Return a piece's encoding and its rows, unless it needs a survey."""
        known = self._known
        if not len(known.schema) or scan.is_at_an_end(cut):
            return None
        text, encoding = scan.text_of(cut)
        if len(text) > 2 * cutting.PIECE_BYTES:
            scan.check_room(text, cut.line)
        is_whole = self._columns is None
        batch = scan.layout.parse_unsurveyed(text, cut.lines, known.schema, known.settled, is_whole=is_whole)
        return None if batch is None else (encoding, batch)

    def _decode_span(self, piece: _Span) -> Commit:
        cut, parsed = piece.spans.read(piece.span), None
        if cut.is_last:
            piece.check()
        elif cut.raw.endswith(b"\n"):
            with contextlib.suppress(LineError):  # It is met again, once the line's number is known.
                parsed = self._parsed(piece.scan, cut)
        return functools.partial(self._commit_span, piece, cut._replace(raw=b""), parsed)

    def _commit_span(self, piece: _Span, cut: Cut, parsed: tuple[str | None, pa.RecordBatch] | None) -> DecodedBlock:
        scan, file, spans, span, progress, _ = piece
        if parsed and (line := spans.accept(span, cut.lines)):
            return self._commit_parsed(_Piece(scan, file, cut._replace(line=line), progress), *parsed)
        with self._explaining(scan):
            again = spans.cut_again(span)
        if again:
            return self._decode(_Piece(scan, file, again, progress))()
        return DecodedBlock(pa.RecordBatch.from_pylist([], self._known.schema), file, progress)

    def _commit_parsed(self, piece: _Piece, encoding: str | None, batch: pa.RecordBatch) -> DecodedBlock:
        with self._explaining(piece.scan):
            piece.scan.agree(encoding, piece.cut.line)
        return DecodedBlock(batch, piece.file, piece.progress)

    def _commit_surveyed(self, piece: _Piece, surveyed: Surveyed) -> DecodedBlock:
        scan = piece.scan
        with self._explaining(scan):
            scan.record(surveyed)
            del scan.index.pieces[1:]
            self._learn(piece, scan.finished())
            schema, text = self._known.schema, scan.text_of(piece.cut)[0]
            has_rows = surveyed.piece.rows and len(schema)
            batch = (
                scan.layout.parse(text, surveyed.piece, schema) if has_rows else pa.RecordBatch.from_pylist([], schema)
            )
        return DecodedBlock(batch, piece.file, piece.progress)

    def _learn(self, piece: _Piece, index: TextIndex) -> None:
        """Settle the schema anew if a file's surveys have shown anything that no earlier one has."""
        seen = {fact for each in self._evidence.values() for fact in _facts(each)}
        if not index.doubts and len(self._known.schema) and seen.issuperset(_facts(index)):
            return
        self._evidence[piece.file] = _copied(index)
        files = [(self.sources[file].path, each) for file, each in sorted(self._evidence.items())]
        schema, self.notes = settle(files, self._reading, self._columns)
        settled = set(self._reading.options.types)
        if self._reading.syntax == "csv":
            kinds = {name: {kind for _, each in files for kind in each.kinds.get((name,), ())} for name in schema.names}
            settled |= {name for name in kinds if kinds[name] & _SETTLING}
            if not self._is_open and any(kinds[name] <= cells.NEUTRAL for name in kinds.keys() - settled):
                raise _Unsettled  # An empty cell is a null among numbers, and "" among text.
        if len(self._known.schema) and schema != self._known.schema:
            self._check_widening(piece, self._known.schema, schema)
        self._known = _Known(schema, frozenset(settled))

    def _check_widening(self, piece: _Piece, earlier: pa.Schema, schema: pa.Schema) -> None:
        if not self._is_open:
            raise _Unsettled
        where = f"{piece.scan.source}, from line {piece.cut.line} on"
        way_out = "Pass schema=, or have the files scanned first, as len(loader) or `headrace info` does"
        for field in schema:
            old = earlier.field(field.name).type if field.name in earlier.names else None
            if old == field.type:
                continue
            change = f"column {field.name!r} is " + ("new" if old is None else f"{field.type}, and so far it was {old}")
            if old is not None and widest(old, field.type) != field.type:
                raise InputError(f"{where}: {change}. The rows so far were read before that could be known. {way_out}.")
            warn(f"{where}: {change}. No value is changed. For one type throughout: {way_out[0].lower()}{way_out[1:]}.")

    @contextlib.contextmanager
    def _explaining(self, scan: FileScan) -> Iterator[None]:
        try:
            yield
        except QuoteError as error:
            if scan.may_be_unquoted and not self._is_open:
                raise _Unquoted if len(self.sources) == 1 else _Unsettled from None
            hint = " If quotes are ordinary characters, pass quoted=False." * scan.may_be_unquoted
            raise LineError(error.line, error.cause + hint).at(scan.source) from None
        except LineError as error:
            raise error.at(scan.source) from error.__cause__


def _decoded_already(block: DecodedBlock) -> Commit:
    return lambda: block


def _facts(index: TextIndex) -> set[tuple[object, ...]]:
    """Return all of an index that bears on the schema."""
    delimiter = index.dialect and index.dialect.delimiter
    kinds = {(place, kind, delimiter) for place, kinds in index.kinds.items() for kind in kinds}
    return kinds | {tuple(index.names) if index.syntax == "csv" else ()}


def _copied(index: TextIndex) -> TextIndex:
    return dataclasses.replace(index, kinds={place: dict(kinds) for place, kinds in index.kinds.items()})
