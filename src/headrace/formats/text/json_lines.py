"""JSON Lines: surveys a piece, settles the columns of all the files, and parses a piece.

Python's json module says what a line means. Arrow's parser stands in for it wherever the two are sure to agree.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.text.cutting import LineError, arrow_input, excerpt, last_line_end
from headrace.formats.text.index import PLACE_BYTES, PieceSurvey, Place, Sighting, TextIndex, TextPiece

Files = Sequence[tuple[Path, TextIndex]]

MOST_KEYS = 5_000
_DEEPEST = 60
_SAFE_DEPTH = 2000
_SAMPLED_KEYS = 500
_MOST_CELLS = 10**7
_EXACT = 2**53
KEY_BYTES = 3000  # What Arrow's parser takes for each different key.
_CELL_BYTES = 18  # And for each key in each object, also where that object lacks it.
_ITEM_BYTES = 40  # What Python's takes for an item of a list.

_NUMBERS = {"int", "negative", "long", "unsigned", "huge", "float"}
_UNREADABLE = {
    "surrogate": "half of a UTF-16 pair, which is no character",
    "enormous": "an integer of more than 38 digits",
    "deep": f"values nested more than {_DEEPEST} deep",
    "sprawling": f"objects with more than {MOST_KEYS:,} different keys",
}
_WORDS = {"bool": "true or false", "text": "text", "list": "a list", "object": "an object"}


def boundary(text: bytes, line: int, ended: bool) -> int:
    return len(text) if ended else last_line_end(text, len(text))


def check_start(text: bytes) -> None:
    """Tell a JSON document from JSON Lines, before its one line is read to the end."""
    start = text[:4096].lstrip()
    line = len(text[: text.find(start[:1]) + 1].splitlines())
    if start.startswith(b"[") and start[1:].lstrip()[:1] in (b"{", b"]"):
        raise LineError(line, "the file holds one JSON array, not an object on each line. Convert it: jq -c '.[]'")
    if start.splitlines()[:1] == [b"{"]:
        raise LineError(line, "an object is spread over several lines, not written on one. Convert the file: jq -c .")


def survey_memory(text: bytes, room: int) -> tuple[int, int]:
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


def survey(text: bytes, line: int) -> PieceSurvey:
    try:
        if found := _survey_by_arrow(text, line):
            return found
    except (pa.ArrowException, RecursionError):
        pass
    found = survey_by_python(text, line)
    if found.rows:
        slow = "NaN, Infinity, huge numbers or lines, mixed types or very many keys make the file slower to read"
        found.remarks[slow] = line
    return found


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


def survey_by_python(text: bytes, line: int) -> PieceSurvey:
    """Survey a piece slowly, and exactly as to the line where each kind of value first shows."""
    found = PieceSurvey()
    number = line - 1  # Of the last line that was visited.

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(value := dict(pairs)) < len(pairs):
            found.remarks.setdefault("where an object has a key twice, the last value is read", number + 1)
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

    for number, row in enumerate(_objects(text, line, json.JSONDecoder(object_pairs_hook=unique)), line):
        if row is not None:
            found.rows += 1
            for name, value in row.items():
                if not _is_text(name):
                    raise LineError(number, f"the key {name!r} holds {_UNREADABLE['surrogate']}. Rename it.")
                found.weights[name] = found.weights.get(name, 0) + visit((name,), value)
    return found


def _example(value: Any) -> str:
    try:
        return excerpt(json.dumps(value))[1:-1]
    except RecursionError:
        return "..."


def _is_text(value: str) -> bool:
    return value.isascii() or value.encode(errors="replace").decode() == value


def _objects(text: bytes, line: int, decoder: json.JSONDecoder) -> Iterator[dict[str, Any] | None]:
    """Yield each line's object, and None for a blank line."""
    for number, written in enumerate(text.splitlines(), line):
        # Files that were joined with `cat` keep their byte-order marks.
        if not (source := written.decode().lstrip("\ufeff")).strip():
            yield None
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
        yield row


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


class Settler:
    """What finds the chosen columns' types, over all the files."""

    def __init__(self, files: Files, text_at: Callable[[int, int], bytes]) -> None:
        """Gather the files' kinds. `text_at(file, line)` gives the piece that starts at that line."""
        self._files = files
        self._text_at = text_at
        self._first: dict[Place, dict[str, int]] = {}
        self._inner: dict[Place, list[Place]] = {}
        for number, (_, index) in enumerate(files):
            for place, kinds in index.kinds.items():
                if place not in self._first:
                    self._inner.setdefault(place[:-1], []).append(place)
                first = self._first.setdefault(place, {})
                for kind in kinds:
                    first.setdefault(kind, number)

    def settle(self, names: Sequence[str], notes: list[str]) -> pa.Schema:
        for path, index in self._files:
            if index.pieces and (absent := [name for name in names if (name,) not in index.kinds]):
                other, first = next(file for file in self._files if file[1].names)
                if index.names and set(index.names).isdisjoint(first.names):
                    raise InputError(
                        f"{path} has the keys {', '.join(map(excerpt, index.names[:8]))}, none of which {other} has. "
                        "Leave it out, or read the files separately."
                    )
                notes.append(f"{path}: no row has the key {absent[0]!r}, so its values are missing.")
        return pa.schema([(name, self._type((name,))) for name in names])

    def _type(self, place: Place) -> pa.DataType:
        kinds = [kind for kind in self._first.get(place, ()) if kind != "null"]
        for kind in kinds:
            if kind in _UNREADABLE:
                raise self._refusal(place, kind, _UNREADABLE[kind])
        for kind in kinds:
            if _word(kind) != _word(kinds[0]):
                where, example = self._locate(place, kinds[0])
                raise self._refusal(place, kind, _word(kind), f", but {_word(kinds[0])} ({example}) at {where}")
        if not kinds:
            return pa.null()
        if kinds == ["object"]:
            return pa.struct([(inner[-1], self._type(inner)) for inner in self._inner.get(place, ())])
        if kinds == ["list"]:
            return pa.list_(self._type((*place, None)))
        if kinds[0] not in _NUMBERS:
            return pa.bool_() if kinds == ["bool"] else pa.string()
        if "float" in kinds:
            if large := next((kind for kind in kinds if kind in ("long", "unsigned", "huge")), None):
                where, example = self._locate(place, "float")
                raise self._refusal(place, large, "an integer too large for a float", f", but {example} at {where}")
            return pa.float64()
        if "huge" in kinds or {"unsigned", "negative"} <= set(kinds):
            return pa.decimal128(38, 0)
        return pa.uint64() if "unsigned" in kinds else pa.int64()

    def _refusal(self, place: Place, kind: str, what: str, but: str = "") -> InputError:
        where, example = self._locate(place, kind)
        shown = "" if example == "..." else f" ({example})"
        name = "".join("[]" if key is None else f".{key}" for key in place)[1:]
        return InputError(
            f"{where}: {excerpt(name)} holds {what}{shown}{but}. "
            f"Mend the values, or leave out {place[0]!r} by choosing the others with columns=."
        )

    def _locate(self, place: Place, kind: str) -> tuple[str, str]:
        number = self._first[place][kind]
        path, index = self._files[number]
        sighting = index.kinds[place][kind]
        if not sighting.example:
            try:
                sighting = survey_by_python(self._text_at(number, sighting.line), sighting.line).kinds[place][kind]
            except LineError as error:
                raise error.at(path) from error
        return f"{path}, line {sighting.line}", sighting.example


def _word(kind: str) -> str:
    return _WORDS.get(kind, "a number")


def parse(text: bytes, piece: TextPiece, schema: pa.Schema) -> pa.RecordBatch:
    try:
        (batch,) = _parse(text, schema).combine_chunks().to_batches()
    except pa.ArrowException:
        rows = [row for row in _objects(text, piece.line, json.JSONDecoder()) if row is not None]
        return pa.RecordBatch.from_pylist(rows, schema)
    return batch


def _parse(text: bytes, schema: pa.Schema | None = None) -> pa.Table:
    table = pyarrow.json.read_json(
        arrow_input(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 3),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore"),
    )
    table.validate()  # Some versions lose the nulls at the start of a list.
    return table
