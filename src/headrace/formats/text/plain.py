"""Plain text: each line is a row, in the column `text`, exactly as written. A blank line is an empty row."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from headrace.formats.text.cutting import last_line_end, string_of
from headrace.formats.text.index import PieceSurvey, Sighting, TextPiece


class PlainLayout:
    def boundary(self, text: bytes, line: int, ended: bool) -> int:
        return len(text) if ended else last_line_end(text, len(text))

    def survey_memory(self, text: bytes, room: int) -> tuple[int, str]:
        return 4 * len(text), "very many lines"

    def survey(self, text: bytes, line: int, *, is_first: bool, is_last: bool) -> PieceSurvey:
        rows = len(lines := _lines(text))
        return PieceSurvey(rows, {("text",): {"text": Sighting(line)}}, {"text": lines.get_total_buffer_size()})

    def parse(self, text: bytes, piece: TextPiece, schema: pa.Schema) -> pa.RecordBatch:
        return pa.record_batch([_lines(text).cast(schema.types[0])], schema=schema)

    def parse_unsurveyed(
        self, text: bytes, lines: int, schema: pa.Schema, settled: Collection[str], *, is_whole: bool
    ) -> pa.RecordBatch | None:
        return pa.record_batch([_lines(text).cast(schema.types[0])], schema=schema)


def _lines(text: bytes) -> pa.Array:
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = pc.split_pattern(string_of(text), "\n").values
    return lines[:-1] if text.endswith(b"\n") else lines
