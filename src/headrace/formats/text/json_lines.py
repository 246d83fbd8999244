"""JSON: surveys a piece, and parses a piece.

Python's json module says what a line means. Arrow's parser stands in for it wherever the two are sure to agree.
"""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from headrace.datasets.arrow import plain_type
from headrace.formats.text import flat, json_framing
from headrace.formats.text.cutting import LineError, arrow_input, excerpt, last_line_end, line_ends
from headrace.formats.text.index import PLACE_BYTES, PieceSurvey, Place, Sighting, Syntax, TextIndex, TextPiece
from headrace.tables.dictionary_types import types_within
from headrace.tables.flat_types import is_list
from headrace.units import count

MOST_KEYS = 5_000
_DEEPEST = 60
_SAFE_DEPTH = 2000
_SAMPLED_KEYS = 500
_MOST_CELLS = 10**7
_EXACT = 2**53
KEY_BYTES = 3000  # What Arrow's parser takes for each different key.
_CELL_BYTES = 18  # And for each key in each object, also where that object lacks it.
_ITEM_BYTES = 40  # What Python's takes for an item of a list.

UNREADABLE = {
    "surrogate": "half of a UTF-16 pair, which is no character",
    "enormous": "an integer of more than 38 digits",
    "deep": f"values nested more than {_DEEPEST} deep",
    "sprawling": f"objects with more than {MOST_KEYS:,} different keys",
}


class JsonLayout:
    """One file's way of holding objects. Any other than JSON Lines is made into that, a piece at a time."""

    def __init__(self, syntax: Syntax) -> None:
        self._is_framed, self._in_array = syntax != "jsonl", syntax == "json array"

    def boundary(self, text: bytes, line: int, ended: bool) -> int:
        if self._is_framed:
            return json_framing.boundary(text, line, ended, in_array=self._in_array)
        return len(text) if ended else last_line_end(text, len(text))

    def survey_memory(self, text: bytes, room: int) -> tuple[int, str]:
        size, keys = _survey_memory(text, room)
        return size, count(keys, "key")

    def survey(self, text: bytes, line: int, *, is_first: bool, is_last: bool) -> PieceSurvey:
        lines, numbers = self._as_lines(text, line)
        with contextlib.suppress(pa.ArrowException, RecursionError):
            if found := _survey_by_arrow(lines, line):
                return found
        found = _survey_by_python(lines, numbers)
        if found.rows:
            slow = "NaN, Infinity, huge numbers or lines, mixed types or very many keys make the file slower to read"
            found.remarks[slow] = line
        return found

    def survey_exactly(self, text: bytes, line: int) -> PieceSurvey:
        """Survey a piece slowly, and exactly as to the line where each kind of value first shows."""
        return _survey_by_python(*self._as_lines(text, line))

    def parse(self, text: bytes, piece: TextPiece, schema: pa.Schema) -> pa.RecordBatch:
        lines, numbers = self._as_lines(text, piece.line)
        with contextlib.suppress(pa.ArrowException):
            return _one_batch(_parse(lines, schema, "ignore"))
        rows = [row for _, row in _objects(lines, numbers, json.JSONDecoder())]
        return pa.record_batch([_column(field, rows, piece.line) for field in schema], schema=schema)

    def parse_unsurveyed(
        self, text: bytes, lines: int, schema: pa.Schema, settled: Collection[str], *, is_whole: bool
    ) -> pa.RecordBatch | None:
        """Return the rows, or None unless they are sure to fit the schema. `is_whole` is whether that has every key."""
        if self._is_framed:
            text = self._as_lines(text, 1)[0]
            lines = 1 + line_ends(text)
        if (batch := flat.json_batch(text, lines, schema, is_whole=is_whole)) is not None:
            return batch
        has_objects = any(pa.types.is_struct(kind) for field in schema for kind in types_within(field.type))
        strict = is_whole or has_objects  # Arrow would drop an unknown key from a nested object too.
        if not (rows := _count_objects(text)) or (not strict and _nests_deeply(text, rows)):
            return None
        with contextlib.suppress(pa.ArrowException):
            batch = _one_batch(_parse(text, schema, "error" if strict else "ignore"))
            if batch.num_rows == rows and not any(map(_may_be_rounded, batch.columns)):
                return batch
        return None

    def _as_lines(self, text: bytes, line: int) -> tuple[bytes, Iterable[int]]:
        if self._is_framed:
            return json_framing.as_lines(text, line, in_array=self._in_array)
        return text, itertools.count(line)


def _survey_memory(text: bytes, room: int) -> tuple[int, int]:
    """Return the most that surveying takes beside copies of the text, and the most different keys that it may have.

    The quicker bounds are tried first, and the keys are counted only if those are more than `room`.
    """

    def memory(objects: int, keys: int, items: int) -> tuple[int, int]:
        cells = int(objects * min(keys, _most_keys(objects)))
        return (KEY_BYTES + PLACE_BYTES) * keys + _CELL_BYTES * cells + _ITEM_BYTES * max(0, items), keys

    codes = np.frombuffer(text, np.uint8)
    objects = int(np.count_nonzero(codes == ord("{")))
    if (bound := memory(objects, len(text) // 6, len(text) // 2))[0] <= room:
        return bound
    colons, commas = (int(np.count_nonzero(codes == ord(mark))) for mark in ":,")
    if (bound := memory(objects, colons, commas))[0] <= room:
        return bound
    # Text may hold any number of braces and commas, so only those outside strings count now.
    plain = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    codes = np.frombuffer(plain, np.uint8)
    quotes = codes == ord('"')
    outside = ~np.logical_xor.accumulate(quotes)
    objects, colons, commas = (int(np.count_nonzero((codes == ord(mark)) & outside)) for mark in "{:,")
    keys = _count_keys(codes, np.flatnonzero(quotes), np.flatnonzero((codes == ord(":")) & outside))
    if keys > 2 * _most_keys(objects):  # Python surveys it, and makes no columns.
        return 2 * PLACE_BYTES * keys + _ITEM_BYTES * commas, keys
    return memory(objects, keys, commas - colons)


def _most_keys(objects: int) -> float:
    """Return how many different keys Arrow is given, among so many objects."""
    return max(_MOST_CELLS / max(objects, 1), MOST_KEYS / 5)


def _count_keys(codes: NDArray[np.uint8], quotes: NDArray[np.intp], colons: NDArray[np.intp]) -> int:
    """Return how many different strings stand before the colons, to judge by their lengths and last 32 bytes."""
    seen = np.empty(0, np.uint64)
    for start in range(0, len(colons) if len(quotes) > 1 else 0, 1 << 15):
        after = quotes.searchsorted(colons[start : start + (1 << 15)])
        first, last = quotes[after - 2], quotes[after - 1]
        hashes = (last - first).astype(np.uint64)
        for back in range(1, min(33, int((last - first).max()))):
            hashes = hashes * np.uint64(1_000_003) + codes[np.maximum(first, last - back)]
        seen = np.union1d(seen, hashes)
    return len(seen)


def _survey_by_arrow(text: bytes, line: int) -> PieceSurvey | None:
    rows = _count_objects(text)
    if not rows or _nests_deeply(text, rows) or _keys_sprawl(text):
        return None
    table = _parse(text)
    if table.num_rows != rows:
        return None
    found = PieceSurvey(rows)
    seen = Sighting(line)
    for name, column in zip(table.column_names, table.columns, strict=True):
        found.weights[name] = column.get_total_buffer_size()
        for place, kind in _kinds_of_array((name,), column.combine_chunks()):
            if not kind:
                return None
            found.kinds.setdefault(place, {})[kind] = seen
    return found


def _nests_deeply(text: bytes, rows: int) -> bool:
    """Return whether values nest so deeply that some versions of Arrow would overflow the stack."""
    codes = np.frombuffer(text, np.uint8)
    opens = codes | 0x20 == ord("{")  # Square brackets become curly ones.
    if np.count_nonzero(opens) - rows < _SAFE_DEPTH:
        return False
    lines = np.r_[0, np.flatnonzero(codes == ord("\n")), len(codes)]
    if np.diff(np.flatnonzero(opens).searchsorted(lines)).max() < _SAFE_DEPTH:
        return False
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    brackets = np.flatnonzero((codes | 0x20 == ord("{")) | (codes | 0x20 == ord("}")))
    brackets = brackets[np.flatnonzero(codes == ord('"')).searchsorted(brackets) % 2 == 0]  # Not those in strings.
    return bool(np.where(codes[brackets] | 0x20 == ord("{"), 1, -1).cumsum().max(initial=0) > _SAFE_DEPTH)


def _keys_sprawl(text: bytes) -> bool:
    """Return whether objects serve as maps. Arrow makes a column of every key, which would take too much memory."""
    codes = np.frombuffer(text, np.uint8)
    objects, colons = int(np.count_nonzero(codes == ord("{"))), np.flatnonzero(codes == ord(":"))
    most = _most_keys(objects)
    if len(colons) <= most:
        return False

    def keys(colons: NDArray[np.intp]) -> Counter[bytes]:
        ends = colons - 1 - (codes.take(colons - 1) == ord(" "))
        ends = ends[(codes.take(ends) == ord('"')) & (codes.take(ends - 1) != ord("\\"))]
        return Counter(text[text.rfind(b'"', 0, end) : end] for end in ends.tolist())

    # Only where a sample holds enough keys that it does not repeat are all of them counted.
    sample = colons[np.random.default_rng(0).choice(len(colons), _SAMPLED_KEYS, replace=False)]
    rare = sum(times == 1 for times in keys(sample).values())
    return rare * len(colons) / _SAMPLED_KEYS > most / 2 and len(keys(colons)) > most


def _count_objects(text: bytes) -> int | None:
    """Return the number of lines, or None unless each is in braces. Arrow ignores lines, and may crash on `null`."""
    codes = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(codes[:-1] == ord("\n"))
    if text.startswith(b"{") and len(ends) and (codes.take(ends + 1) == ord("{")).all():
        if (codes.take(ends - 1 - (codes.take(ends - 1) == ord("\r"))) == ord("}")).all():
            return len(ends) + 1
    lines = [line for line in map(bytes.strip, text.splitlines()) if line]
    return len(lines) if all(line.startswith(b"{") and line.endswith(b"}") for line in lines) else None


def _kinds_of_array(place: Place, array: pa.Array) -> Iterator[tuple[Place, str | None]]:
    """Yield each place and kind. That is None where Arrow may have rounded an integer, or values are too deep."""
    type_ = array.type
    if len(place) > _DEEPEST:
        yield place, None
    elif pa.types.is_struct(type_):
        yield place, "object"
        for number, field in enumerate(type_):
            yield from _kinds_of_array((*place, field.name), array.field(number))
    elif pa.types.is_list(type_):
        yield place, "list"
        yield from _kinds_of_array((*place, None), array.values)
    elif pa.types.is_integer(type_) or pa.types.is_floating(type_):
        for extreme in pc.min_max(array).as_py().values():
            if isinstance(extreme, float):
                yield place, "float" if abs(extreme) < _EXACT else None
            else:
                yield from ((place, kind) for kind in _kinds_of_integer(extreme))
    else:
        # Arrow takes strings that look like dates for timestamps.
        yield place, "null" if pa.types.is_null(type_) else "bool" if pa.types.is_boolean(type_) else "text"


def _kinds_of_integer(value: int) -> list[str]:
    if abs(value) <= _EXACT:
        kind = "int"
    elif -(2**63) <= value < 2**64:
        kind = "long" if value < 2**63 else "unsigned"
    else:
        kind = "huge" if abs(value) < 10**38 else "enormous"
    return [kind, "negative"] if value < 0 else [kind]


def _survey_by_python(text: bytes, numbers: Iterable[int]) -> PieceSurvey:
    found, number = PieceSurvey(), 0
    repeats: list[bool] = []

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            repeats.append(True)
        return value

    def visit(place: Place, value: Any) -> int:
        weight = 8
        if len(place) > _DEEPEST:
            kinds = ["deep"]
        elif isinstance(value, str):
            kinds = ["text" if _is_text(value) else "surrogate"]
            weight = 4 + len(value.encode(errors="replace"))
        elif isinstance(value, dict):
            kinds = ["object" if all(map(_is_text, value)) else "surrogate"]
        elif isinstance(value, int):
            kinds = ["bool"] if isinstance(value, bool) else _kinds_of_integer(value)
        else:
            kinds = ["null" if value is None else "float" if isinstance(value, float) else "list"]
        seen = found.kinds.setdefault(place, {})
        for kind in kinds:
            if kind not in seen:
                seen[kind] = Sighting(number, "..." if kind == "deep" else _example(value))
        if kinds == ["object"]:
            weight = sum(visit((*place, key), item) for key, item in value.items())
        elif kinds == ["list"]:
            weight = 4 + sum(visit((*place, None), item) for item in value)
        return weight

    for number, row in _objects(text, numbers, json.JSONDecoder(object_pairs_hook=unique)):
        found.rows += 1
        if repeats:
            found.remarks.setdefault("where an object has a key twice, the last value is read", number)
        for name, value in row.items():
            if not _is_text(name):
                raise LineError(number, f"the key {name!r} holds {UNREADABLE['surrogate']}. Rename it.")
            found.weights[name] = found.weights.get(name, 0) + visit((name,), value)
    return found


def _example(value: Any) -> str:
    try:
        return excerpt(json.dumps(value))[1:-1]
    except RecursionError:
        return "..."


def _is_text(value: str) -> bool:
    return value.isascii() or value.encode(errors="replace").decode() == value


def _objects(text: bytes, numbers: Iterable[int], decoder: json.JSONDecoder) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the object of each line that is not blank."""
    for number, written in zip(numbers, text.splitlines(), strict=False):
        # Files that were joined with `cat` keep their byte-order marks.
        if not (source := written.decode().lstrip("\ufeff")).strip():
            continue
        try:
            row = decoder.decode(source)
        except json.JSONDecodeError as error:
            near = excerpt(source[max(0, error.pos - 40) : error.pos + 20])
            cause = f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}), near {near}."
            raise LineError(number, f"{cause} Each line must hold one whole object: mend or remove it.") from error
        except (ValueError, RecursionError) as error:
            raise LineError(number, "a number is too long, or the nesting too deep. Remove the line.") from error
        if not isinstance(row, dict):
            raise LineError(number, f'{excerpt(source)} is not an object. Write each row like {{"value": ...}}.')
        yield number, row


def prune(index: TextIndex, line: int) -> None:
    """Forget the keys of objects that serve as maps, which would make the index grow with the file."""
    if len(index.kinds) <= MOST_KEYS:
        return
    keys: dict[Place, list[Place]] = {}
    for place in index.kinds:
        keys.setdefault(place[:1], []).append(place)
    if len(keys) > 20 * MOST_KEYS:
        raise LineError(line, f"the rows have over {20 * MOST_KEYS:,} different keys. Store such keys as values.")
    for column, places in keys.items():
        if len(places) > MOST_KEYS or "sprawling" in index.kinds[column]:
            first = min(sighting.line for sighting in index.kinds[column].values())
            index.kinds[column]["sprawling"] = Sighting(first, "...")
            for place in places[1:]:
                del index.kinds[place]


def _column(field: pa.Field, rows: Sequence[dict[str, Any]], line: int) -> pa.Array:
    values = [_as_type(row.get(field.name), field.type) for row in rows]
    try:
        if pa.types.is_temporal(field.type) or pa.types.is_integer(field.type):  # Only a cast is sure to check these.
            with contextlib.suppress(OverflowError):
                return pa.array(values).cast(field.type)
        return pa.array(values, field.type)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        cause = f"from here on, a value of {field.name!r} is no {field.type} ({error}). Change schema=."
        raise LineError(line, cause) from error


def _as_type(value: Any, kind: pa.DataType) -> Any:
    """Return a value with JSON in place of whatever is no string where the type has one."""
    if value is None or isinstance(value, str):
        return value
    if plain_type(kind) == pa.string():
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _as_type(value.get(field.name), field.type) for field in kind}
    if isinstance(value, list) and is_list(kind) and not pa.types.is_primitive(kind.value_type):
        return [_as_type(item, kind.value_type) for item in value]
    return value


def _may_be_rounded(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_may_be_rounded, array.flatten()))
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.values)
    return pa.types.is_floating(array.type) and any(abs(v or 0) >= _EXACT for v in pc.min_max(array).as_py().values())


def _one_batch(table: pa.Table) -> pa.RecordBatch:
    (batch,) = table.combine_chunks().to_batches()
    return batch


def _parse(text: bytes, schema: pa.Schema | None = None, other_keys: str = "infer") -> pa.Table:
    table = pyarrow.json.read_json(
        arrow_input(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 3),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior=other_keys),
    )
    table.validate()  # Some versions lose the nulls at the start of a list.
    return table
