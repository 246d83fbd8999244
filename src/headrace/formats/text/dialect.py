"""How a CSV file is written: its delimiter, its quoting, and where its header is."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace.formats.text.cutting import LineError, excerpt, last_line_end, line_ends

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "vertical bars"}
MOST_COLUMNS = 500_000
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 1 << 15
_DECLARATION = re.compile(rb'"?sep=([\t -~])"?[,;\t]*(?:\r\n|\n|\r|\Z)', re.IGNORECASE)
_NUMBER = re.compile(rb"[-+]?(?:\d++[.,]?\d*+|[.,]\d++)(?:[eE][-+]?\d++)?")


class QuoteError(LineError):
    """Quotes that do not pair up as CSV's rules say."""


class _Patterns(NamedTuple):
    record: re.Pattern[bytes]
    field: re.Pattern[bytes]
    sound_records: re.Pattern[bytes]
    broken_record: re.Pattern[bytes]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False
    """Spaces follow each delimiter, and belong to no value."""

    @functools.cached_property
    def _patterns(self) -> _Patterns:
        mark = re.escape(self.delimiter)
        space = "" if self.delimiter == " " else " *+"
        opening = f'{space if self.padded else ""}"' if self.quoted else "(?!)"
        inside = '[^"]*+(?>""[^"]*+)*+'
        bare = rf"[^{mark}\r\n]*+"
        sound = f'(?>{opening}{inside}"{space}|(?!{opening}){bare})'
        # This one matches anything, for titles and for trying a delimiter that may be wrong.
        loose = rf'(?>{opening}{inside}(?:\Z|"{space}(?![^{mark}\r\n]))|{bare})'
        sources = (
            rf"(?!\Z)({loose}(?>{mark}{loose})*+)(?:\r\n|\n|\r|\Z)",
            rf"(?:\A|{mark})({loose})",
            rf"(?>{sound}(?>{mark}{sound})*+(?:\r\n|\n|\r(?!\Z)))*+",
            rf"{sound}(?>{mark}{sound})*+[^\r\n]",
        )
        return _Patterns(*(re.compile(source.encode()) for source in sources))

    def records(self, text: bytes, start: int = 0) -> Iterator[re.Match[bytes]]:
        """Yield a match for each record. Group 1 is the record without its line end."""
        return self._patterns.record.finditer(text, start)

    def fields(self, record: bytes) -> list[bytes]:
        """Return a record's fields, with their quotes."""
        mark = self.delimiter.encode()
        return self._patterns.field.findall(mark + record)[1:] if b'"' in record else record.split(mark)

    def bare(self, field: bytes) -> bytes:
        """Return a field without quotes or padding."""
        field = field.strip()
        quoted = self.quoted and len(field) > 1 and field[:1] == field[-1:] == b'"'
        return field[1:-1].replace(b'""', b'"').strip() if quoted else field

    def boundary(self, text: bytes, line: int, ended: bool) -> int:
        """Return where the last whole record ends. It also makes sure that no stray quote swallows rows."""
        closed = text + b"\n" if ended else text
        if not self.quoted or b'"' not in text:
            end = last_line_end(closed, len(closed))
        elif (paired := self._boundary_by_pairs(closed)) is not None:
            end = paired
        else:
            end = next(self._patterns.sound_records.finditer(closed)).end()
            if broken := self._patterns.broken_record.match(closed, end):
                near = excerpt(text[max(end, broken.end() - 40) : broken.end() + 15])
                raise QuoteError(
                    line + line_ends(text[:end]),
                    f"a quoted value goes on after its closing quote, near {near}. "
                    'Close each quote, and write a quote inside a value twice ("").',
                )
        if ended and end < len(closed):
            cause = "a quote opens here and is never closed. Close it, or copy the file again if it was cut short."
            raise QuoteError(line + line_ends(text[:end]), cause)
        return min(end, len(text))

    def _boundary_by_pairs(self, text: bytes) -> int | None:
        """Find the boundary quickly, or return None unless every quote is at the edge of a value or is doubled."""
        codes = np.frombuffer(text, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        edges = np.zeros(256, bool)
        edges[list(f'{self.delimiter}"\r\n'.encode())] = True
        before, after = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
        if not (edges.take(before).all() and edges.take(after).all()):
            return None
        end = last_line_end(text, len(text))
        while (earlier := np.searchsorted(quotes, end)) % 2:
            end = last_line_end(text, int(quotes[earlier - 1]))
        return end


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[bytes]
    used: int
    """How many cells there are up to the last that holds something."""
    openings: set[bytes]
    """What follows the delimiters, quotes aside."""
    after_blank: bool


class Heading(NamedTuple):
    dialect: Dialect
    start: int
    end: int
    cells: list[bytes]
    title: bytes


def find_heading(text: bytes, ended: bool, usual: Dialect) -> Heading | None:
    """Return the header in the first part of a file, or None if the text holds too little to tell."""
    declared = _DECLARATION.match(text)
    start = declared.end() if declared else 0
    if declared:
        usual = replace(usual, delimiter=declared[1].decode())
    others = [] if declared else [mark for mark in DELIMITERS if mark.encode() in text[:_SAMPLE_BYTES]]
    readings = []
    for delimiter in dict.fromkeys([usual.delimiter, *others]):
        # A first look forgives padding, so that it can be found.
        dialect = replace(usual, delimiter=delimiter, padded=delimiter != " ")
        rows = _sample(text, start, ended, dialect)
        if delimiter == usual.delimiter and len(rows) < (1 if ended else 2):
            return None
        if not rows:
            continue
        skipped = _title_rows(rows, delimiter == usual.delimiter)
        header, *body = rows[skipped:]
        fits = [header.used <= len(row.cells) and row.used <= len(header.cells) for row in body] or [True]
        share = sum(fits) / len(fits)
        if delimiter != usual.delimiter and (header.used < 2 or not share):
            continue
        rank = (header.used > 1, fits[0] and share >= 0.5, -skipped, share, header.used, delimiter == usual.delimiter)
        spaced = header.openings == {b" "} and all(row.openings <= {b" "} for row in body[:3])
        dialect = replace(dialect, padded=dialect.padded and spaced)
        title = text[rows[0].start : rows[0].end].strip() if skipped else b""
        readings.append((rank, Heading(dialect, header.start, header.end, header.cells, title), header, body))
    _, heading, header, body = max(readings, key=lambda reading: reading[0])
    if _is_data(header, body):
        raise LineError(
            1 + line_ends(text[: header.start]),
            f"{excerpt(text[header.start : header.end].strip())} looks like data, not like names of columns. "
            "Put a header above it, or give its numbers names that start with a letter.",
        )
    return heading


def _sample(text: bytes, start: int, ended: bool, dialect: Dialect) -> list[_Row]:
    rows: list[_Row] = []
    after_blank = False
    for record in dialect.records(text, start):
        if record.end() == len(text) and not ended:
            break
        fields = dialect.fields(record[1])
        if len(fields) > MOST_COLUMNS and not rows:
            cause = f"the row has more than {MOST_COLUMNS:,} values. Store such a table as .npy, or transposed."
            raise LineError(1 + line_ends(text[: record.start()]), cause)
        cells = [dialect.bare(field) for field in fields]
        used = max((place for place, cell in enumerate(cells, 1) if cell), default=0)
        if used:
            openings = {field[:1] for field in fields[1:used]} - {b"", b'"'}
            rows.append(_Row(record.start(), record.end(), cells, used, openings, after_blank))
        after_blank = not used
        if len(rows) == _SAMPLE_ROWS or (len(rows) > 8 and record.end() > _SAMPLE_BYTES):
            break
    return rows


def _title_rows(rows: list[_Row], usual: bool) -> int:
    """Return how many rows stand above the header.

    In doubt none, so that a row that does not fit is an error, not a loss.
    """
    late = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in reversed(late)).most_common(1)[0][0]
    used = max(row.used for row in rows if len(row.cells) == width)
    first_full = next(row for row in rows if row.used >= used)

    def is_title(row: _Row, following: _Row) -> bool:
        if row.cells[0].startswith(b"#") and len(row.cells) != width:
            return True
        if row.cells[0].startswith((b"# ", b"##")) and following.cells[0].startswith(b"#"):
            return True
        set_apart = first_full.after_blank and row.end <= first_full.start and row.used < used
        return set_apart or 2 * row.used <= used or (used > 2 and sum(map(bool, row.cells)) == 1)

    place = next((place for place, pair in enumerate(itertools.pairwise(rows)) if not is_title(*pair)), 0)
    above, (header, *body) = rows[:place], rows[place:]
    if not above or used < 2 or header.used > width or len(header.cells) < used:
        return 0
    if _NUMBER.fullmatch(header.cells[0]) or _is_data(header, body):
        return 0
    if header.after_blank or _over_numbers(header, body) or all(row.cells[0].startswith(b"#") for row in above):
        return place
    # With nothing but text, the top row may as well be the header of rows that hold the delimiter.
    regular = all(len(row.cells) == width for row in body) and all(sum(map(bool, row.cells)) == 1 for row in above)
    return place if regular and (usual or len(above[0].cells) > 1 or b" " in above[0].cells[0]) else 0


def _over_numbers(header: _Row, body: list[_Row]) -> list[bytes]:
    """Return the row's cells below which there are only numbers."""
    below = zip(header.cells, *(row.cells for row in body[:10]), strict=False)
    return [name for name, *cells in below if any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell)]


def _is_data(header: _Row, body: list[_Row]) -> bool:
    """Return whether the row has a number wherever those below it do, and is no run of years, positions or the like."""
    written = [cell for cell in header.cells if _NUMBER.fullmatch(cell)]
    suspects = written and (_over_numbers(header, body) if body else header.cells)
    if not suspects or not all(map(_NUMBER.fullmatch, suspects)):
        return False
    numbers = [float(cell.replace(b",", b".")) for cell in written]
    starts = (0,) if len(written) == header.used else (0, 1) if len(written) > 1 else ()
    positions = any(written == [b"%d" % (start + n) for n in range(len(written))] for start in starts)
    rising = all(left < right for left, right in itertools.pairwise(numbers))
    years = len(numbers) > 1 and all(1800 <= number < 2200 and number.is_integer() for number in numbers)
    return not (positions or (rising and (years or len(numbers) > 8)))
