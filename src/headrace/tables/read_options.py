"""What a user may state about files, where Headrace would otherwise guess it."""

import codecs
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import UsageError

TOKEN_COLUMN = "input_ids"
_PYTHON_TYPES = {str: pa.string(), bytes: pa.binary(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `headrace.records` that a format acts on. None leaves the choice to the format."""

    schema: pa.Schema | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | tuple[str, ...] | None = None
    quoted: bool | None = None
    skip_lines: tuple[int, ...] | None = None

    @classmethod
    def parse(
        cls,
        schema: object = None,
        encoding: object = None,
        delimiter: object = None,
        header: object = None,
        quoted: object = None,
        skip_lines: object = None,
    ) -> "ReadOptions":
        if quoted is not None and not isinstance(quoted, bool):
            raise UsageError(f"quoted is {quoted!r}. Give False if quotes are ordinary characters, or True.")
        return cls(
            None if schema is None else _schema(schema),
            None if encoding is None else _encoding(encoding),
            None if delimiter is None else _delimiter(delimiter),
            header if header is None or isinstance(header, bool) else _names(header),
            quoted,
            None if skip_lines is None else _lines(skip_lines),
        )

    @property
    def types(self) -> dict[str, pa.DataType]:
        """The stated type of each column that has one."""
        return {field.name: field.type for field in self.schema or ()}

    def stated(self) -> dict[str, str]:
        """Return those that were given, as text for a fingerprint."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        values["schema"] = self.schema and {name: str(kind) for name, kind in self.types.items()}
        return {name: repr(value) for name, value in values.items() if value is not None}


def _schema(schema: Any) -> pa.Schema:
    schema = getattr(schema, "arrow_schema", schema)  # As the features of a Hugging Face data set have.
    if isinstance(schema, pa.Schema):
        return schema
    types = schema if isinstance(schema, Mapping) else {TOKEN_COLUMN: schema}
    return pa.schema([(str(name), _type(kind)) for name, kind in types.items()])


def _type(kind: Any) -> pa.DataType:
    if isinstance(kind, pa.DataType):
        return kind
    for python, arrow in _PYTHON_TYPES.items():
        if kind is python or (isinstance(kind, str) and kind == python.__name__):
            return arrow
    try:
        return pa.type_for_alias(kind) if isinstance(kind, str) else pa.from_numpy_dtype(np.dtype(kind or object))
    except (TypeError, ValueError, pa.ArrowException):
        raise UsageError(
            f'schema= holds {kind!r:.60}, which is no type. Give a pyarrow.Schema, or a dict such as {{"zip": str, '
            '"score": "float32"}.'
        ) from None


def _encoding(encoding: Any) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise UsageError(f'encoding is {encoding!r}. Give one that Python knows, such as "cp1251".') from None


def _delimiter(delimiter: object) -> str:
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if not isinstance(delimiter, str) or len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise UsageError(f'delimiter is {delimiter!r}. Give one ASCII character, such as ";" or "\\t".')
    return delimiter


def _names(header: object) -> tuple[str, ...]:
    names = tuple(header) if isinstance(header, Iterable) and not isinstance(header, str) else ()
    if not names or not all(name and isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(
            f"header is {header!r:.60}. Give True, False, or the columns' names for a file that has none, each once."
        )
    return names


def _lines(lines: object) -> tuple[int, ...]:
    numbers = tuple(lines) if isinstance(lines, Iterable) else (None,)
    if not all(isinstance(number, int) and (number > 0 or number == -1) for number in numbers):
        raise UsageError(f"skip_lines is {lines!r:.60}. Give a list of line numbers, counted from 1. The last is -1.")
    return tuple(sorted(set(numbers)))
