"""Cuts the rest of an uncompressed file without reading it, so that threads read their pieces side by side.

Each cut is a guess from the text just before it, since a line end may lie within quotes. A piece that starts where a
record does, and that parses whole, proves the guess at its end. Any other piece is cut again in its turn.
"""

from collections.abc import Iterator

from headrace.errors import InputError
from headrace.formats.text import cutting, flat
from headrace.formats.text.cutting import Cut, Cutter, line_ends
from headrace.formats.text.scanning import FileScan
from headrace.formats.text.streams import Plain

_WINDOWS = (256, 8)  # The text before a cut that is looked at: first a small share of a piece, and then a larger one.
_MOST_STARTS = 8


class Spans:
    """What follows one piece of a file. `accept` and `cut_again` must be called in order, once for each span."""

    def __init__(self, scan: FileScan, after: Cut) -> None:
        self._scan, self._size = scan, scan.index.size
        self._position, self._line = after.start + len(after.raw), after.line + after.lines - 1

    def __iter__(self) -> Iterator[range]:
        start = self._position
        while 2 * (self._size - start) > 3 * cutting.PIECE_BYTES:
            yield range(start, start := self._guess(start + cutting.PIECE_BYTES))
        yield range(start, self._size)

    def read(self, span: range) -> Cut:
        """Return a span's text. Its first line's number is not known yet."""
        raw = self._read(span.start, span.stop)
        return Cut(span.start, 0, raw, 1 + line_ends(raw), span.stop == self._size)

    def accept(self, span: range, lines: int) -> int | None:
        """Take a span that has parsed whole, and return its first line, or None if it did not start with a record."""
        if span.start != self._position:
            return None
        line, self._position, self._line = self._line, span.stop, self._line + lines - 1
        return line

    def cut_again(self, span: range) -> Cut | None:
        """Take the whole records up to a span's end, or one that goes beyond it. Return None if that has been done."""
        if span.stop <= self._position:
            return None
        scan, text, ended = self._scan, self._read(self._position, span.stop), span.stop == self._size
        if raw := text[: scan.layout.boundary(text, self._line, ended)]:
            cut = Cut(self._position, self._line, raw, 1 + line_ends(raw), ended)
        else:
            cutter = Cutter(Plain(scan.source, self._position), scan.allow_growth, is_utf8=True, line=self._line)
            cut = next(cutter.pieces(scan.layout.boundary))
        self._position, self._line = cut.start + len(cut.raw), cut.line + cut.lines - 1
        return cut

    def _guess(self, stop: int) -> int:
        dialect = self._scan.index.dialect
        for share in _WINDOWS:
            text = self._read(start := stop - cutting.PIECE_BYTES // share, stop)
            if (end := text.rfind(b"\n") + 1) and not (dialect and dialect.quoted and b'"' in text):
                return start + end
            first = 0
            for _ in range(_MOST_STARTS if dialect and end else 0):  # From within a value, quotes seldom pair up.
                first = text.find(b"\n", first) + 1
                if first < end and dialect and (found := flat.csv_boundary(text[first:], dialect.delimiter)):
                    return start + first + found
        return stop

    def _read(self, start: int, stop: int) -> bytes:
        if len(text := Plain(self._scan.source, start).read(stop - start)) < stop - start:
            raise InputError(f"{self._scan.source} changed while it was being read. Wait until it has been written.")
        return text
