"""Settles the type of each key of some JSON files, from the kinds of value that their surveys have found."""

from collections.abc import Callable, Iterable

import pyarrow as pa

from headrace.errors import InputError
from headrace.formats.text.cutting import LineError, excerpt
from headrace.formats.text.index import Files, Place
from headrace.formats.text.json_lines import UNREADABLE, JsonLayout

_NUMBERS = {"int", "negative", "long", "unsigned", "huge", "float"}
_WORDS = {"bool": "true or false", "text": "text", "list": "a list", "object": "an object"}


class Settler:
    """What finds the chosen columns' types, over all the files."""

    def __init__(self, files: Files, texts_at: Callable[[int, int], Iterable[bytes]]) -> None:
        """Gather the files' kinds. `texts_at(file, line)` gives the pieces that start at that line."""
        self._files = files
        self._texts_at = texts_at
        self._notes: list[str] = []
        self._first: dict[Place, dict[str, int]] = {}
        self._inner: dict[Place, list[Place]] = {}
        for number, (_, index) in enumerate(files):
            for place, kinds in index.kinds.items():
                if place not in self._first:
                    self._inner.setdefault(place[:-1], []).append(place)
                first = self._first.setdefault(place, {})
                for kind in kinds:
                    first.setdefault(kind, number)

    def type_of(self, name: str, notes: list[str]) -> pa.DataType:
        self._notes = notes
        return self._type((name,))

    def _type(self, place: Place) -> pa.DataType:
        kinds = [kind for kind in self._first.get(place, ()) if kind != "null"]
        for kind in kinds:
            if kind in UNREADABLE:
                raise self._refusal(place, kind, UNREADABLE[kind])
        if other := next((kind for kind in kinds if _word(kind) != _word(kinds[0])), None):
            self._notes.append(
                f"{self._files[self._first[place][other]][0]}: {_name_of(place)!r} holds both {_word(kinds[0])} and "
                f"{_word(other)}, so it is read as text, with JSON for whatever is no string."
            )
            return pa.string()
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
        return InputError(
            f"{where}: {excerpt(_name_of(place))} holds {what}{shown}{but}. "
            f"Mend the values, read them as JSON with schema={{{place[0]!r}: str}}, or leave them out with columns=."
        )

    def _locate(self, place: Place, kind: str) -> tuple[str, str]:
        number = self._first[place][kind]
        path, index = self._files[number]
        sighting = index.kinds[place][kind]
        if not sighting.example:
            try:
                layout, line = JsonLayout(index.syntax), sighting.line
                found = (
                    layout.survey_exactly(text, line).kinds.get(place, {}) for text in self._texts_at(number, line)
                )
                sighting = next((kinds[kind] for kinds in found if kind in kinds), sighting)
            except LineError as error:
                raise error.at(path) from error
        return f"{path}, line {sighting.line}", sighting.example


def _word(kind: str) -> str:
    return _WORDS.get(kind, "a number")


def _name_of(place: Place) -> str:
    return "".join("[]" if key is None else f".{key}" for key in place)[1:]
