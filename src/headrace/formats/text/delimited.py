"""CSV and TSV: surveys a piece, and parses a piece."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from headrace.datasets.open_budget import usual_pool
from headrace.formats.text import cells, flat, summary_rows
from headrace.formats.text.cutting import PIECE_BYTES, LineError, arrow_input, excerpt, line_ends, string_of
from headrace.formats.text.dialect import DELIMITERS, Dialect, QuoteError
from headrace.formats.text.index import PLACE_BYTES, Doubt, PieceSurvey, Sighting, TextIndex, TextPiece
from headrace.tables.blocks import ARRAY_BYTES
from headrace.units import count

_CONVERTED = (pa.int64(), pa.float64(), pa.bool_())  # Arrow's reader makes these, where the cells are plain.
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

    def boundary(self, text: bytes, line: int, ended: bool) -> int:
        return self._dialect.boundary(text, line, ended)

    def survey_memory(self, text: bytes, room: int) -> tuple[int, str]:
        return survey_memory(len(text), len(self._names)), count(len(self._names), "column")

    def survey(self, text: bytes, line: int, *, is_first: bool, is_last: bool) -> PieceSurvey:
        survey = PieceSurvey()
        as_text = dict.fromkeys(self._names, pa.string())
        try:
            columns = [] if self._dialect.padded else self._parse(text, as_text)
        except pa.ArrowInvalid:
            columns = []
        self._refuse_stray_quotes(text, line, len(columns[0]) if columns else 0)
        if not columns or self._may_have_filler(dict(zip(self._names, columns, strict=True))):
            short: list[int] = []
            tidied = b"\n".join(record for _, record in self._rows(text, line, survey.remarks, short))
            survey.untidy = not columns or bool(survey.remarks)
            columns = self._parse(tidied, as_text)
            self._check_short_rows(text, line, short, columns[self._needed - 1], is_last=is_last)
        survey.rows, named = len(columns[0]), dict(zip(self._names, columns, strict=True))
        if survey.rows:
            survey.weights = {name: column.get_total_buffer_size() for name, column in named.items()}
            self._classify(named, text, line, survey)
            some = dict(itertools.islice(named.items(), _MANY_COLUMNS))
            survey.doubts = self._doubts(some, text, line, is_first=is_first, is_last=is_last)
        return survey

    def parse(self, text: bytes, piece: TextPiece, schema: pa.Schema) -> pa.RecordBatch:
        if piece.untidy:
            text = b"\n".join(record for _, record in self._rows(text, piece.line, {}))
        own, plain = set(self._names), pa.string()
        wanted = {field.name: field.type for field in schema if field.name in own}
        read_as = {name: kind if self._arrow_can_convert(name, kind) else plain for name, kind in wanted.items()}
        parsed = dict(zip(read_as, self._parse(text, read_as), strict=True))
        columns = [
            self._converted(parsed[field.name], field, piece.line)
            if field.name in own
            else pa.nulls(piece.rows, field.type)
            for field in schema
        ]
        return pa.record_batch(columns, schema=schema)

    def parse_unsurveyed(
        self, text: bytes, lines: int, schema: pa.Schema, settled: Collection[str], *, is_whole: bool
    ) -> pa.RecordBatch | None:
        """Return the rows, or None unless they surely fit the schema. No cell changes a `settled` column's type."""
        types = dict(zip(schema.names, schema.types, strict=True))
        if self._dialect.padded or (is_whole and len(types) < self._needed) or not types.keys() <= set(self._names):
            return None
        numeric = [name for name, kind in types.items() if kind in _CONVERTED and name not in settled]
        if types.keys() - {*numeric, *settled}:
            return None
        places = {name: place for place, name in enumerate(types)}
        slots = [places.get(name, -1) for name in self._names]
        if not (found := flat.csv_cells(text, lines, self._dialect.delimiter, self._dialect.quoted, slots)):
            return None
        columns = {}
        with contextlib.suppress(LineError):
            self._refuse_stray_quotes(text, 1, len(found[0].tags))
            for field, each in zip(schema, found, strict=True):
                column = each.numbers(field.type) if field.type in flat.NUMBER_TYPES else None
                if column is None and (column := each.strings()) is None:
                    return None
                columns[field.name] = column
                if column.type != field.type and field.name in numeric and not cells.are_plain(column, field.type):
                    return None
            if not self._may_have_filler(columns):
                return pa.record_batch(
                    [self._converted(columns[field.name], field, 1) for field in schema], schema=schema
                )
        return None

    def _arrow_can_convert(self, name: str, kind: pa.DataType) -> bool:
        kinds = self._kinds.get((name,), {}).keys()
        fits = not cells.obstacles(kinds - {"bool"}, False) and cells.type_of(kinds) in (kind, pa.string(), pa.int64())
        return (
            kind in _CONVERTED
            and fits
            and not cells.needs_cleaning(kinds)
            and ("bool" in kinds) <= (kind == pa.bool_())
        )

    def _converted(self, column: pa.Array, field: pa.Field, line: int) -> pa.Array:
        if column.type == field.type:
            return column
        try:
            with contextlib.suppress(pa.ArrowInvalid):
                return column.cast(field.type)
            return cells.clean(column, field.type, decimal_commas=self._dialect.delimiter == ";")
        except pa.ArrowException as error:
            raise LineError(
                line, f"from here on, column {field.name!r} is not {field.type} ({error}). Change schema=."
            ) from error

    def _refuse_stray_quotes(self, text: bytes, line: int, rows: int) -> None:
        """Raise if quotes in a TSV file join lines that are each a whole row. There are `rows` with those quotes."""
        if not self._dialect.may_be_unquoted or self._needed < 2 or b'"' not in text:
            return
        for match in self._dialect.records(text) if rows < line_ends(text) + (text[-1:] not in b"\r\n") else ():
            if (lines := match[1].splitlines())[1:] and {each.count(b"\t") for each in lines if each} == {
                self._needed - 1
            }:
                cause = "a quote joins lines that are each a whole row. Pass quoted=False, or quoted=True to join them."
                raise QuoteError(line + line_ends(text[: match.start()]), cause)

    def _check_short_rows(self, text: bytes, line: int, offsets: list[int], last: pa.Array, *, is_last: bool) -> None:
        """Raise unless the rows that stop early seem to leave off optional columns, rather than to be damaged."""
        records = [next(self._dialect.records(text, offset)) for offset in offsets]
        filled = (cells.kind_of(cell.strip()) for cell in last.to_pylist()) if len(records) == 1 else ("text",) * 2
        is_optional = len(list(itertools.islice((kind for kind in filled if kind not in cells.NUMBERS), 2))) > 1
        for record, following in itertools.zip_longest(records, records[1:]):
            fields = self._dialect.fields(record[1])
            if self._dialect.may_be_unquoted and any(b"\t" in field for field in fields):
                is_whole = record[1].count(b"\t") == self._needed - 1 and not line_ends(record[1])
                cause = "quotes round a tab leave the row short. Pass quoted=False, or quoted=True to keep the tab."
                raise (QuoteError if is_whole else LineError)(line + line_ends(text[: record.start()]), cause)
            is_cut = is_last and record.end() == len(text) and record[0] == record[1]
            rest = self._dialect.fields(following[1]) if following and following.start() == record.end() else []
            is_broken = len(fields) + len(rest) - 1 == self._needed and not (
                _is_number(fields[0]) and _is_number(rest[0])
            )
            if is_cut or is_broken or not is_optional or (len(fields) == 1 and not _is_number(fields[0])):
                raise LineError(line + line_ends(text[: record.start()]), self._misfit(record[1], len(fields)))

    def _doubts(
        self, columns: dict[str, pa.Array], text: bytes, line: int, *, is_first: bool, is_last: bool
    ) -> list[Doubt]:
        top, worded = summary_rows.extra_header_rows(columns) if is_first else (0, [])
        bottom, labelled = summary_rows.total_rows(columns, are_all=is_first) if is_last else (0, [])
        rows = list(itertools.islice(self._rows(text, line, {}), None if bottom else top))

        def doubt(found: list[tuple[int, bytes]], what: str, names: list[str]) -> Doubt:
            numbers = [line + line_ends(text[:offset]) for offset, _ in found]
            return Doubt(
                numbers[0],
                f"{excerpt(found[0][1])} looks like {what}, not like data. Leave it out with skip_lines={numbers} "
                f"(--skip-lines), or keep it with schema={{{', '.join(f'{name!r}: str' for name in names)}}}.",
                names,
            )

        return [
            *([doubt(rows[:top], "units or a second header", worded)] if top else []),
            *([doubt(rows[-bottom:], "a total", labelled)] if bottom else []),
        ]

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

    def _may_have_filler(self, columns: dict[str, pa.Array]) -> bool:
        """Return whether some row is blank in these columns, or repeats the header."""
        if len(self._names) == 1:
            return False
        header = dict(zip(self._names, self._header, strict=True))
        numbers = [column for column in columns.values() if column.type != pa.string()]
        if numbers:  # A name is no number.
            return all(column.null_count for column in numbers)
        for filler in (dict.fromkeys(columns, b""), header):
            rows = None
            for name, column in columns.items():
                trimmed = pc.utf8_trim(column if rows is None else column.take(rows), " \t\ufeff")
                same = pc.indices_nonzero(pc.equal(trimmed, string_of(filler[name])[0]))
                rows = same if rows is None else rows.take(same)
                if not len(rows):
                    break
            else:
                return True
        return False

    def _rows(
        self, text: bytes, line: int, remarks: dict[str, int], short: list[int] | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Yield each row's offset, and the row as Arrow wants it. This is the slow way, for pieces that are untidy.

        The offsets of the rows that stop early are added to `short`.
        """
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
            if any(map(dialect.bare, fields[width:])):
                raise LineError(line + line_ends(text[: match.start()]), self._misfit(record, len(fields)))
            if len(fields) < self._needed and short is not None:
                remark("rows that stop early have nothing in their last columns", match.start())
                short.append(match.start())
            if dialect.padded or len(fields) != width:
                fields = [field.strip(b" ") for field in fields] if dialect.padded else fields
                record = mark.join(fields[:width]) + mark * (width - len(fields))
            yield match.start(), record or b'""'

    def _misfit(self, record: bytes, found: int) -> str:
        marks = DELIMITERS.get(self._dialect.delimiter, repr(self._dialect.delimiter))
        way_out = f"Put quotes round values that hold {marks}" if found > self._needed else "Complete or remove the row"
        return (
            f"the row has {count(found, 'value')} separated by {marks}, but the header has {self._needed:,}: "
            f"{excerpt(record)}. {way_out}, or pass skip_lines=."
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
                    kind: sighting(name, int(np.argmax(each & bit > 0)))
                    if kind in cells.WORTH_SHOWING
                    else Sighting(line)
                    for kind, bit in _kinds_in(any_)
                    if kind not in known
                }


def _is_number(field: bytes) -> bool:
    return cells.kind_of(field.strip(b' "').decode()) in cells.NUMBERS


def _block_size(text: bytes, columns: int) -> int:
    """Return a size that fits the processor's cache. No block may end in a CR, or Arrow drops a quoted CRLF's LF."""
    least = max(1 << 17, 4096 * columns)
    return next((n for n in range(least, least + 64) if b"\r" not in text[n - 2 :: n]), len(text) + 3)


@functools.cache
def _kinds_in(bits: int) -> list[tuple[str, int]]:
    return [(kind, 1 << place) for place, kind in enumerate(cells.KINDS) if bits >> place & 1]
