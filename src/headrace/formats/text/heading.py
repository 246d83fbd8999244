"""Finds a CSV file's delimiter and header in its first rows, and tells whether it has a header at all."""

import itertools
import re
import statistics
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from headrace.formats.text.cutting import LineError, excerpt, line_ends
from headrace.formats.text.dialect import DELIMITERS, Dialect
from headrace.tables.read_options import ReadOptions

MOST_COLUMNS = 500_000
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 1 << 15
_DECLARATION = re.compile(rb'"?sep=([\t -~])"?[,;\t]*(?:\r\n|\n|\r|\Z)', re.IGNORECASE)
_DIGITS = re.compile(rb"\d+")
_NUMBER = re.compile(rb"[-+]?(?:\d++[.,]?\d*+|[.,]\d++)(?:[eE][-+]?\d++)?")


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
    """Where the rows begin. In a file with no header, that is `start`."""
    cells: list[bytes]
    title: bytes


def find_heading(text: bytes, ended: bool, usual: Dialect, options: ReadOptions) -> Heading | None:
    """Return the header in the first part of a file, or None if the text holds too little to tell."""
    declared = _DECLARATION.match(text)
    start = declared.end() if declared else 0
    if stated := options.delimiter or (declared and declared[1].decode()):
        usual = replace(usual, delimiter=stated)
    others = [] if stated else [mark for mark in DELIMITERS if mark.encode() in text[:_SAMPLE_BYTES]]
    readings = []
    for delimiter in dict.fromkeys([usual.delimiter, *others]):
        # A first look forgives padding, so that it can be found.
        dialect = replace(usual, delimiter=delimiter, padded=delimiter != " ")
        rows = _sample(text, start, ended, dialect)
        if delimiter == usual.delimiter and len(rows) < (1 if ended else 2):
            return None
        if not rows:
            continue
        skipped = _title_rows(rows, delimiter == usual.delimiter, options) if options.header in (None, True) else 0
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
    if isinstance(options.header, tuple):
        names = [name.encode() for name in options.header]
        return heading._replace(end=heading.end if header.cells == names else heading.start, cells=names)
    is_data = options.header is None and (_is_data(header, body) or _is_like_the_rest(header, body))
    if options.header is False or (is_data and _is_surely_data(header, body)):
        width = max(len(row.cells) for row in (header, *body))
        return heading._replace(end=heading.start, cells=[b"column_%d" % place for place in range(1, width + 1)])
    if is_data:
        raise LineError(
            1 + line_ends(text[: header.start]),
            f"{excerpt(text[header.start : header.end].strip())} looks like data, not like a header. If it is a row, "
            "pass header=False or header=[names] (--header no). If it names the columns, pass header=True.",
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


def _title_rows(rows: list[_Row], usual: bool, options: ReadOptions) -> int:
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
    if len(above[0].cells) == 1 and (options.header or (b" " in header.openings and b" " not in above[0].cells[0])):
        return 0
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
    numbers = list(map(_value, written))
    starts = (0,) if len(written) == header.used else (0, 1) if len(written) > 1 else ()
    positions = any(written == [b"%d" % (start + n) for n in range(len(written))] for start in starts)
    if positions and len(written) == header.used <= 3 and body and all(map(bytes.isdigit, body[0].cells)):
        positions = not 0 <= int(body[0].cells[0]) - numbers[0] <= 1  # A graph's sorted edges begin so too.
    rising = all(left < right for left, right in itertools.pairwise(numbers))
    years = len(numbers) > 1 and all(1800 <= number < 2200 and number.is_integer() for number in numbers)
    return not (positions or (rising and (years or len(numbers) > 8)))


def _columns(header: _Row, body: list[_Row]) -> list[tuple[bytes, list[bytes]]]:
    """Return each of the row's cells that holds something, with the cells below it that do."""
    others = [row.cells for row in body if row.cells != header.cells]
    below = ([cells[at] for cells in others if at < len(cells) and cells[at]] for at in range(len(header.cells)))
    return [(name, cells) for name, cells in zip(header.cells, below, strict=True) if name and cells]


def _is_like_the_rest(header: _Row, body: list[_Row]) -> bool:
    """Return whether a row over nothing but text has a label that recurs, a sentence, or a name like those below it."""
    if len(body) < 2 or _over_numbers(header, body):
        return False
    for name, cells in _columns(header, body):
        is_label = name in cells and 2 * len(set(cells)) <= len(cells)
        typical = statistics.median(len(cell.split()) for cell in cells)
        is_sentence = len(name.split()) > 4 and typical > 4 and not name.rstrip().endswith((b"?", b":", b")"))
        shapes = {_DIGITS.sub(b"0", cell) for cell in (name, *cells)}
        is_stopped = name.endswith((b".", b"!")) and name.lower() != b"no."
        is_sentence |= is_stopped and 5 * sum(cell.endswith((b".", b"!", b"?")) for cell in cells) > 4 * len(cells)
        is_path = b"/" in name and all(cell.startswith(name[: name.index(b"/") + 1]) for cell in cells)
        if is_label or is_sentence or is_path or (len(shapes) == 1 and _DIGITS.search(name)):
            return True
    return False


def _is_surely_data(header: _Row, body: list[_Row]) -> bool:
    """Return whether a row that looks like data cannot be names, such as doses or the numbers of samples."""
    numeric = set(_over_numbers(header, body))
    columns = _columns(header, body)
    if len(body) < 4 or not numeric:
        return False
    labels = [name in cells for name, cells in columns if name not in numeric]
    values = [
        [_value(cell) for cell in (name, *cells) if _NUMBER.fullmatch(cell)]
        for name, cells in columns
        if name in numeric
    ]
    firsts = [first for first, *_ in values]
    is_ordered = firsts in (sorted(set(firsts)), sorted(set(firsts), reverse=True))
    fitting = [2 * min(rest) - max(rest) <= first <= 2 * max(rest) - min(rest) for first, *rest in values]
    return all(fitting) and (any(labels) if labels else not is_ordered)


def _value(number: bytes) -> float:
    return float(number.replace(b",", b"."))
