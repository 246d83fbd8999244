"""How a CSV file is written: its delimiter and its quoting."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headrace.formats.text import flat
from headrace.formats.text.cutting import LineError, excerpt, last_line_end, line_ends

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "vertical bars"}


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
    is_quoting_stated: bool = False

    @property
    def may_be_unquoted(self) -> bool:
        """Whether its quotes may yet prove to be ordinary characters. Many programs write TSV with no quoting."""
        return self.delimiter == "\t" and self.quoted and not self.is_quoting_stated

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
            rf"{sound}(?>{mark}{sound})*+[^{mark}\r\n]",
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
        is_quick = len(text) in flat.WORTH_A_KERNEL and b"\r" not in text[text.rfind(b"\n") + 1 :]
        return (flat.csv_boundary(text, self.delimiter) or None) if is_quick else None
