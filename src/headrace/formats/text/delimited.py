"""CSV and TSV: surveys a piece, settles the columns of all the files, and parses a piece."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from headrace.datasets.open_budget import usual_pool
from headrace.errors import InputError
from headrace.formats.text import cells
from headrace.formats.text.cutting import PIECE_BYTES, LineError, arrow_input, excerpt, line_ends
from headrace.formats.text.dialect import DELIMITERS, Dialect
from headrace.formats.text.index import PLACE_BYTES, PieceSurvey, Sighting, TextIndex, TextPiece
from headrace.tables.blocks import ARRAY_BYTES
from headrace.units import count

Files = Sequence[tuple[Path, TextIndex]]
_WORTH_SHOWING = ("text", "styled", "code", "bool", "comma", "comma or thousands", "point or thousands", "long")
_MANY_COLUMNS = 128
_CELLS_AT_ONCE = 1 << 16  # Classifying takes about 60 bytes for each.
_CONVERTER_BYTES = 8_000  # What Arrow's reader takes for each column that it converts.
_NAME_BYTES = 500  # And for each column of the file, with our own lists of their names.


def parser_memory(columns: int, chosen: int) -> int:
    """Return the bytes that parsing takes for the sake of the columns alone, however few rows there are."""
    return _CONVERTER_BYTES * min(chosen, _group_size(chosen)) + _NAME_BYTES * columns


def survey_memory(size: int, columns: int) -> int:
    """Return what surveying a piece of `size` bytes takes, beside copies of the text."""
    cells = min(size, PIECE_BYTES + 2 * columns) // 2
    return (
        parser_memory(columns, columns)
        + (ARRAY_BYTES + PLACE_BYTES) * columns
        + 16 * cells
        + 60 * min(cells, _CELLS_AT_ONCE)
    )


def _group_size(columns: int) -> int:
    """Return how many columns to convert in one pass over the text."""
    return max(1024, -(-columns // 16))


def name_columns(header: Sequence[str]) -> list[str]:
    """Return a name of its own for each column. The first of several that share a name keeps it."""
    taken = set(header)
    names: dict[str, None] = {}
    numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
    for place, written in enumerate(header, 1):
        name = written
        if not written or written in names:
            stem = written or f"column_{place}"
            choices = itertools.chain([stem], (f"{stem}_{number}" for number in numbers[stem]))
            name = next(choice for choice in choices if choice not in taken)
            taken.add(name)
        names[name] = None
    return list(names)


class CsvLayout:
    """One file's way of writing rows."""

    def __init__(self, index: TextIndex) -> None:
        assert index.dialect
        self._dialect: Dialect = index.dialect
        self._header = [name.encode() for name in index.header]
        self._names = name_columns(index.header)
        self._needed = max(place for place, name in enumerate(index.header, 1) if name)
        self._kinds = index.kinds

    def survey(self, text: bytes, line: int) -> PieceSurvey:
        survey = PieceSurvey()
        as_text = dict.fromkeys(self._names, pa.string())
        try:
            columns = [] if self._dialect.padded else self._parse(text, as_text)
        except pa.ArrowInvalid:
            columns = []
        if not columns or self._may_have_filler(columns):
            tidied = b"\n".join(record for _, record in self._rows(text, line, survey.remarks))
            survey.untidy = not columns or bool(survey.remarks)
            columns = self._parse(tidied, as_text)
        survey.rows = len(columns[0])
        if survey.rows:
            survey.weights = {name: c.get_total_buffer_size() for name, c in zip(self._names, columns, strict=True)}
            self._classify(dict(zip(self._names, columns, strict=True)), text, line, survey)
        return survey

    def parse(self, text: bytes, piece: TextPiece, schema: pa.Schema) -> pa.RecordBatch:
        if piece.untidy:
            text = b"\n".join(record for _, record in self._rows(text, piece.line, {}))
        types = dict(zip(schema.names, schema.types, strict=True))
        plain = pa.string()
        read_as = {name: plain if cells.needs_cleaning(self._kinds[name,].keys()) else types[name] for name in types}
        columns = zip(self._parse(text, read_as), types.values(), strict=True)
        return pa.record_batch([got if got.type == to else cells.clean(got, to) for got, to in columns], schema=schema)

    def _parse(self, text: bytes, types: dict[str, pa.DataType]) -> list[pa.Array]:
        reading = csv.ReadOptions(use_threads=False, column_names=self._names)
        pairs, size = list(types.items()), _group_size(len(types))
        groups = (dict(pairs[start : start + size]) for start in range(0, len(pairs), size))
        return [column for group in groups for column in self._parse_group(text, group, reading)]

    def _parse_group(self, text: bytes, types: dict[str, pa.DataType], reading: csv.ReadOptions) -> list[pa.Array]:
        if b"\0" in text:
            # Some versions of Arrow miss a quote or a delimiter after a NUL. No UTF-8 holds the byte that stands in.
            hidden = self._parse_group(text.replace(b"\0", b"\xff"), types, reading)
            return [pc.replace_substring(c, b"\xff", b"\0") if c.type == pa.string() else c for c in hidden]
        quote = '"' if self._dialect.quoted else False
        parsing = csv.ParseOptions(delimiter=self._dialect.delimiter, quote_char=quote, newlines_in_values=True)
        converting = csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=cells.MISSING,
            true_values=cells.TRUE,
            false_values=cells.FALSE,
        )

        # For each column of text, Arrow reserves as much as the whole block, and then gives most of it back.
        pool = usual_pool() if len(types) > _MANY_COLUMNS and pa.string() in types.values() else None

        def in_blocks(size: int) -> pa.Table:
            reading.block_size = size
            return csv.read_csv(arrow_input(text), reading, parsing, converting, pool)

        try:
            table = in_blocks(_block_size(text, len(self._names)))
        except pa.ArrowInvalid:  # A row may be longer than a block.
            table = in_blocks(len(text) + 3)
        if pool:
            pool.release_unused()
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _may_have_filler(self, columns: list[pa.Array]) -> bool:
        """Return whether some row is blank, or repeats the header."""
        if len(columns) == 1:
            return False
        for filler in (itertools.repeat(b""), self._header):
            rows = None
            for column, value in zip(columns, filler, strict=False):
                trimmed = pc.utf8_trim(column if rows is None else column.take(rows), " \t\ufeff")
                same = pc.indices_nonzero(pc.equal(trimmed, _scalar(value)))
                rows = same if rows is None else rows.take(same)
                if not len(rows):
                    break
            else:
                return True
        return False

    def _rows(self, text: bytes, line: int, remarks: dict[str, int]) -> Iterator[tuple[int, bytes]]:
        """Yield each row's offset, and the row as Arrow wants it. This is the slow way, for pieces that are untidy."""
        dialect, width, mark = self._dialect, len(self._header), self._dialect.delimiter.encode()

        def remark(what: str, offset: int) -> None:
            if what not in remarks:
                remarks[what] = line + line_ends(text[:offset])

        for match in dialect.records(text):
            record = match[1]
            if not record.strip(mark + b" \t") and (width > 1 or mark in record or not record):
                if record:
                    remark("rows of nothing but separators or spaces are skipped", match.start())
                continue
            fields = dialect.fields(record)
            if self._needed > 1 and self._header[0] in fields[0]:
                if [dialect.bare(field.removeprefix(b"\xef\xbb\xbf")) for field in fields] == self._header:
                    remark("rows that repeat the header are skipped", match.start())
                    continue
            if len(fields) < self._needed or any(map(dialect.bare, fields[width:])):
                raise LineError(line + line_ends(text[: match.start()]), self._misfit(record, len(fields)))
            if dialect.padded or len(fields) != width:
                fields = [field.strip(b" ") for field in fields] if dialect.padded else fields
                record = mark.join(fields[:width]) + mark * (width - len(fields))
            yield match.start(), record or b'""'

    def _misfit(self, record: bytes, found: int) -> str:
        marks = DELIMITERS.get(self._dialect.delimiter, repr(self._dialect.delimiter))
        way_out = f"Put quotes round values that hold {marks}" if found > self._needed else "Complete or remove the row"
        return (
            f"the row has {count(found, 'value')} separated by {marks}, but the header has {self._needed:,}: "
            f"{excerpt(record)}. {way_out}."
        )

    def _classify(self, columns: dict[str, pa.Array], text: bytes, line: int, survey: PieceSurvey) -> None:
        offsets: list[int] = []
        rows = self._rows(text, line, {})

        def sighting(name: str, row: int) -> Sighting:
            offsets.extend(offset for offset, _ in itertools.islice(rows, max(0, row + 1 - len(offsets))))
            return Sighting(line + line_ends(text[: offsets[row]]), excerpt(columns[name][row].as_py()))

        undecided = []
        for name, column in columns.items():
            known = self._kinds.get((name,), {})
            if not known and all(cells.kind_of(column[row].as_py().strip(" \t")) == "text" for row in (0, -1)):
                survey.kinds[name,] = {"text": sighting(name, 0)}
            elif "text" not in known:
                undecided.append(name)
        step = max(1, _CELLS_AT_ONCE // survey.rows)
        for names in (undecided[start : start + step] for start in range(0, len(undecided), step)):
            starts = range(0, survey.rows, _CELLS_AT_ONCE)
            bits = np.hstack(
                [cells.classify([columns[name].slice(at, _CELLS_AT_ONCE) for name in names]) for at in starts]
            )
            for name, each, any_ in zip(names, bits, np.bitwise_or.reduce(bits, axis=1).tolist(), strict=True):
                known = self._kinds.get((name,), {})
                survey.kinds[name,] = {
                    kind: sighting(name, int(np.argmax(each & bit > 0))) if kind in _WORTH_SHOWING else Sighting(line)
                    for kind, bit in _kinds_in(any_)
                    if kind not in known
                }


def _block_size(text: bytes, columns: int) -> int:
    """Return a size that fits the processor's cache. No block may end in a CR, or Arrow drops a quoted CRLF's LF."""
    least = max(1 << 17, 4096 * columns)
    return next((n for n in range(least, least + 64) if b"\r" not in text[n - 2 :: n]), len(text) + 3)


@functools.cache
def _kinds_in(bits: int) -> list[tuple[str, int]]:
    return [(kind, 1 << place) for place, kind in enumerate(cells.KINDS) if bits >> place & 1]


def _scalar(value: bytes) -> pa.Scalar:
    # `pa.scalar` would import pandas where it is installed.
    offsets = pa.py_buffer(np.array([0, len(value)], np.int32))
    return pa.StringArray.from_buffers(1, offsets, pa.py_buffer(value))[0]


def settle(files: Files, names: Sequence[str], notes: list[str]) -> pa.Schema:
    """Return the chosen columns' types, over all the files."""
    files = [(path, index) for path, index in files if index.pieces]
    for path, index in files:
        own = set(index.names)
        # A column with no name and no values is dropped from its file, but another file may fill it.
        if absent := [name for name in names if name not in own and (name,) not in index.kinds]:
            other = next((other for other, index in files if absent[0] in index.names), "another file")
            raise InputError(
                f"{path} has no column {absent[0]!r} in its header, but {other} has. "
                "Choose the columns that all the files share with columns=, or read the files separately."
            )
    # Only semicolons vouch for decimal commas. Elsewhere "6,22" is as likely a list of two labels.
    semicolons = [bool(index.dialect and index.dialect.delimiter == ";") for _, index in files]
    commas = any(
        "comma" in kinds and not cells.obstacles(kinds.keys(), True)
        for _, index in itertools.compress(files, semicolons)
        for kinds in index.kinds.values()
    )
    if commas:
        notes.append(f"{next(itertools.compress(files, semicolons))[0]}: commas in numbers are read as decimal marks.")
    return pa.schema([(name, _type(name, files, [commas and s for s in semicolons], notes)) for name in names])


def _type(name: str, files: Files, decimal_commas: Sequence[bool], notes: list[str]) -> pa.DataType:
    seen = [(path, index.kinds[name,]) for path, index in files]
    kinds = {kind for _, found in seen for kind in found}
    blame = [
        (path, found[kind])
        for (path, found), commas in zip(seen, decimal_commas, strict=True)
        for kind in _WORTH_SHOWING
        if kind in cells.obstacles(found.keys(), commas) and (kind != "bool" or kinds & cells.NUMBERS)
    ]
    chosen = pa.string() if blame else cells.type_of(kinds)
    if chosen != pa.string():
        if "missing" in kinds:
            path = next(path for path, found in seen if "missing" in found)
            notes.append(f"{path}: in column {name!r}, marks such as NA and null are read as missing values.")
    elif kinds & {*cells.NUMBERS, "styled"}:
        path, sighting = blame[0] if blame else next((path, found["long"]) for path, found in seen if "long" in found)
        notes.append(
            f"{path}, line {sighting.line}: column {name!r} is read as text, since {sighting.example} "
            "would be changed or guessed at if it were read as a number."
        )
    return chosen
