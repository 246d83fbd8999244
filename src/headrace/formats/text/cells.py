"""Tells what CSV cells hold, chooses the type that changes none of a column's values, and converts to it."""

import contextlib
import math
import re
from collections.abc import Sequence, Set

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.datasets.arrow import plain_type

# What Excel and Google Sheets show for a formula that fails, in English, German, French, Spanish, Italian, Dutch and
# Portuguese, and then what LibreOffice shows.
_FAILED_FORMULAS = (
    "#DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #WERT! #BEZUG! #ZAHL! #NV #VALEUR! #NOM? "
    "#NOMBRE! #¡DIV/0! #¡VALOR! #¡REF! #¿NOMBRE? #¡NUM! #N/D #VALORE! #RIF! #NOME? #DEEL/0! #WAARDE! #VERW! #GETAL! "
    "#NAAM? #N/B #VALOR! #NÚM!"
)
_SPREADSHEET_ERRORS = [*_FAILED_FORMULAS.split(), *(f"Err:{number}" for number in range(501, 541))]
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", *_SPREADSHEET_ERRORS]
TRUE = ["true", "True", "TRUE"]
FALSE = ["false", "False", "FALSE"]

_WHOLE = r"(?:0|[1-9]\d*)"
_POWER = r"(?:[eE][-+]?\d+)"
_SPELLINGS = {
    "empty": "",
    "missing": "|".join(dict.fromkeys(re.sub(r"\d", r"\\d", re.escape(mark)) for mark in MISSING)),
    "bool": "|".join(TRUE + FALSE),
    "int": r"-?(?:0|[1-9]\d{0,14})",
    "plus": r"\+(?:0|[1-9]\d{0,5})",  # Longer ones are telephone numbers.
    "long": r"-?[1-9]\d{15,17}",  # float64 may round these.
    "longest": r"-?[1-9]\d{18}",  # int64 may not hold these.
    "code": r"[-+]?\d+",
    "vast": rf"[-+]?{_WHOLE}(?:\.\d*)?[eE]\+?\d{{3,}}",  # float64 may not hold these.
    "point or thousands": r"[-+]?[1-9]\d{0,2}\.\d{3}",
    "comma or thousands": r"[-+]?[1-9]\d{0,2},\d{3}",
    "point": rf"[-+]?(?:{_WHOLE}\.\d*|\.\d+){_POWER}?",
    "comma": rf"[-+]?{_WHOLE},\d+{_POWER}?",
    "float": rf"[-+]?(?:{_WHOLE}{_POWER}|nan|NaN|NAN|inf|Inf|INF|[Ii]nfinity)",
    "styled": r"[-+($€£]*\d{1,3}(?:[,.' \xa0\u202f]\d{3})*(?:[.,]\d+)?[ \xa0]?[%$€£)]?",
    "text": ".*",
}
KINDS = [*_SPELLINGS, "padded"]
_KIND = re.compile("|".join(f"({spelling})" for spelling in _SPELLINGS.values()), re.ASCII | re.DOTALL)
_BIT = {kind: 1 << place for place, kind in enumerate(KINDS)}
_DIGITS_ALIKE = bytes.maketrans(b"0123456789", b"1" * 10)

INTEGERS = frozenset({"int", "plus", "long"})
POINTS = frozenset({"point", "point or thousands"})
COMMAS = frozenset({"comma", "comma or thousands"})
NUMBERS = INTEGERS | POINTS | COMMAS | {"float"}
WORTH_SHOWING = ("text", "styled", "code", "bool", "comma", "comma or thousands", "point or thousands", "long")
NEUTRAL = frozenset({"empty", "missing", "padded"})


def kind_of(cell: str) -> str:
    match = _KIND.fullmatch(cell) if len(cell) < 300 else None
    return KINDS[match.lastindex - 1] if match and match.lastindex else "text"


def classify(columns: Sequence[pa.Array]) -> NDArray[np.uint32]:
    """Return, for each cell of these equally long columns, a bit for each of the `KINDS` that it is.

    Numbers have few shapes once their digits are made alike, so Python looks at each shape and not at each cell.
    """
    written = cells = pa.concat_arrays(columns)
    data = _characters(cells)
    if b" " in data or b"\t" in data:
        cells = pc.ascii_trim(written, " \t")
        data = _characters(cells)
    offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)
    digits = np.frombuffer(data + b"  ", np.uint8)
    alike = np.frombuffer(bytearray(data.translate(_DIGITS_ALIKE) + b"  "), np.uint8)
    first = offsets[:-1].astype(np.intp)
    lead = digits.take(first)
    first += (lead == ord("-")) | (lead == ord("+"))
    alike[first[digits.take(first) == ord("0")]] = ord("0")
    shapes = pa.StringArray.from_buffers(len(cells), cells.buffers()[1], pa.py_buffer(alike)).dictionary_encode()
    kinds = [kind_of(shape) for shape in shapes.dictionary.to_pylist()]
    bits = np.array([_BIT[kind] for kind in kinds], np.uint32).take(_numbers(shapes.indices))
    if b"Err:" in data or b"/" in data:  # These marks have digits, so their shapes also fit other words.
        doubtful = np.flatnonzero(bits == _BIT["missing"])
        bits[doubtful] = [_BIT["missing" if cell in MISSING else "text"] for cell in cells.take(doubtful).to_pylist()]
    for kind in {"longest", "vast"}.intersection(kinds):
        doubtful = np.flatnonzero(bits == _BIT[kind])
        bits[doubtful] = _by_value(cells.take(doubtful), kind)
    if cells is not written:
        bits[_numbers(pc.binary_length(written)) != np.diff(offsets)] |= _BIT["padded"]
    return bits.reshape(len(columns), -1)


def _characters(cells: pa.Array) -> bytes:
    end = np.frombuffer(cells.buffers()[1], np.int32)[len(cells)]
    return bytes(cells.buffers()[2][:end]) if end else b""


def _numbers(array: pa.Array) -> NDArray[np.int32]:
    # `to_numpy` would import pandas where it is installed.
    return np.frombuffer(array.buffers()[1], np.int32, len(array))


def _by_value(cells: pa.Array, kind: str) -> list[int]:
    if kind == "vast":
        return [_BIT["float" if math.isfinite(float(cell)) else "code"] for cell in cells.to_pylist()]
    with contextlib.suppress(pa.ArrowInvalid):
        cells.cast(pa.int64())
        return [_BIT["long"]]
    return [_BIT["long" if -(2**63) <= int(cell) < 2**63 else "code"] for cell in cells.to_pylist()]


def obstacles(kinds: Set[str], decimal_commas: bool) -> Set[str]:
    """Return the kinds, among those of one file's column, that keep it from being numbers."""
    found = kinds - NUMBERS - NEUTRAL
    if decimal_commas and "point" not in kinds:
        return found | (kinds & POINTS)
    return found | (kinds & COMMAS)


def type_of(kinds: Set[str]) -> pa.DataType:
    """Return the type of a column that has no obstacle but truth values."""
    kinds = kinds - NEUTRAL
    if kinds == {"bool"}:
        return pa.bool_()
    if kinds and kinds <= INTEGERS:
        return pa.int64()
    return pa.float64() if kinds and kinds <= NUMBERS - {"long"} else pa.string()


def are_plain(cells: pa.Array, kind: pa.DataType) -> bool:
    """Return whether all the cells are missing, or leave a column of this type as it is."""
    allowed = {"bool"} if kind == pa.bool_() else INTEGERS if kind == pa.int64() else NUMBERS - COMMAS - {"long"}
    bits = int(np.bitwise_or.reduce(classify([cells]), axis=None))
    return not bits & ~sum(_BIT[each] for each in allowed | NEUTRAL)


def needs_cleaning(kinds: Set[str]) -> bool:
    return bool(kinds & {"padded", "plus", *COMMAS})


def clean(cells: pa.Array, to: pa.DataType, *, decimal_commas: bool) -> pa.Array:
    """Convert cells that Arrow's CSV reader would refuse."""
    if plain_type(to) in (pa.string(), pa.binary()):
        return cells.cast(to)
    cells = pc.ascii_trim(cells, " \t")
    cells = pc.ascii_ltrim(pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells), "+")
    is_fraction = pa.types.is_floating(to) or pa.types.is_decimal(to)
    return (pc.replace_substring(cells, ",", ".") if decimal_commas and is_fraction else cells).cast(to)
