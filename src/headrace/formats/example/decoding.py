"""Turns serialized `tf.train.Example` messages into Arrow columns.

The messages carry no schema, and store a single value as a list of one. So a survey of all the records decides each
feature's type once, and every row is then decoded to it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.datasets.permutation import Indices
from headrace.errors import InputError, UsageError
from headrace.formats.example import kernels
from headrace.formats.example.encoding import encode_examples
from headrace.formats.example.kernels import BYTES, FLOATS, INTEGERS
from headrace.formats.example.tfds import Declared, declared_for
from headrace.tables.flat_types import is_list, is_permuted
from headrace.tables.schemas import chosen

_types = pa.types
_USUAL_TYPES = {0: pa.null(), BYTES: pa.binary(), FLOATS: pa.float32(), INTEGERS: pa.int64()}
_KIND_NAMES = {BYTES: "bytes", FLOATS: "floats", INTEGERS: "integers"}
_NOTHING = np.empty(0, np.int64)
_FAULTS = {
    kernels.MALFORMED: "is not a tf.train.Example. Read other messages with a format of your own",
    kernels.SEQUENCE: "is a tf.train.SequenceExample, or another message, and only tf.train.Example is read",
    kernels.TOO_MANY: f"takes its file past {kernels.MOST_FEATURES:,} features or 1 MB of names, which is the most",
}

Locate = Callable[[int], str]
"""A function that names one of some messages, by its file and its number there."""


class Tally(NamedTuple):
    """What a survey has seen of one feature, in the records that have it."""

    kinds: int
    fewest: int
    most: int
    size: int

    def merged(self, other: "Tally") -> "Tally":
        if not (self.kinds and other.kinds):
            return self if self.kinds else other
        fewest, most = min(self.fewest, other.fewest), max(self.most, other.most)
        return Tally(self.kinds | other.kinds, fewest, most, self.size + other.size)


@dataclass
class ExampleSurvey:
    """What is known of some records once they have been walked."""

    rows: int = 0
    size: int = 0
    largest: int = 0
    features: dict[str, Tally] = field(default_factory=dict)

    def decoded_bytes(self, names: Sequence[str]) -> int:
        return sum(self.features[name].size for name in names if name in self.features) + 8 * len(names) * self.rows


class _NameTable:
    """The names of features, as the kernels look them up. A survey adds to them."""

    def __init__(self) -> None:
        self._slots, self._names = np.zeros(kernels.SLOTS, np.int32), np.zeros(kernels.NAME_BYTES, np.uint8)
        self._ends, self.known = np.zeros(kernels.MOST_FEATURES + 1, np.int64), 0

    def walk(self, starts: Indices, stops: Indices, tallies: Indices, found: Indices, locate: Locate) -> None:
        table = self._slots, self._names, self._ends, self.known
        fault, row, self.known = kernels.find_features(starts, stops, *table, tallies, found)
        if fault:
            raise InputError(f"{locate(row)} {_FAULTS[fault]}.")

    def names(self) -> list[bytes]:
        return [self._names[self._ends[at] : self._ends[at + 1]].tobytes() for at in range(self.known)]


class ExampleSurveyor:
    """Surveys the messages of one file, some at a time."""

    def __init__(self, origin: object) -> None:
        self._origin, self._table, self._survey = origin, _NameTable(), ExampleSurvey()
        self._tallies = np.zeros((kernels.MOST_FEATURES, kernels.TALLIES), np.int64)

    def add(self, starts: Indices, stops: Indices) -> None:
        """Walk the next messages, which lie between these addresses."""
        survey, sizes = self._survey, stops - starts
        self._table.walk(
            starts, stops, self._tallies.ravel(), _NOTHING, lambda at: place(self._origin, survey.rows + at)
        )
        survey.rows, survey.size = survey.rows + len(starts), survey.size + int(sizes.sum())
        survey.largest = int(sizes.max(initial=survey.largest))

    def finish(self) -> ExampleSurvey:
        for name, tally in zip(self._table.names(), self._tallies[: self._table.known].tolist(), strict=True):
            try:
                self._survey.features[name.decode()] = Tally(*tally)
            except UnicodeDecodeError:
                raise InputError(f"{self._origin} holds no tf.train.Example: {name[:20]!r} is no name.") from None
        return self._survey


def place(origin: object, record: int) -> str:
    return f"Record {record:,} of {origin}"


class _Feature(NamedTuple):
    """How a feature's values make a column."""

    name: str
    kind: int
    type: pa.DataType
    absent: object = None  # The value that stands for None.


class ExampleDecoder:
    """Decodes the chosen features, to the types that the user states, that TFDS declares, or that the surveys show."""

    def __init__(
        self,
        surveys: Sequence[tuple[object, ExampleSurvey]],
        columns: Sequence[str] | None,
        stated: Mapping[str, pa.DataType],
        declared: Mapping[str, Declared],
    ) -> None:
        tallies: dict[str, Tally] = {}
        for origin, survey in surveys:
            for name, tally in survey.features.items():
                tallies[name] = merged = tallies[name].merged(tally) if name in tallies else tally
                if merged.kinds.bit_count() > 1 and (columns is None or name in columns):
                    kinds = " and ".join(words for kind, words in _KIND_NAMES.items() if merged.kinds >> kind & 1)
                    raise InputError(
                        f"With {origin}, the feature {name!r} holds both {kinds}. Leave it out with columns=, or "
                        "read the files separately."
                    )
        names, origin = sorted(tallies), surveys[0][0]
        if any(survey.rows for _, survey in surveys):
            chosen(names, [*(columns or ()), *stated], origin)
        self._features = [
            _feature(name, tallies.get(name, Tally(0, 0, 0, 0)), stated.get(name), declared_for(name, declared), origin)
            for name in columns or names
        ]
        self.schema = pa.schema([(feature.name, feature.type) for feature in self._features])
        self._table = _table_of(self.schema.names, origin)

    def decode(self, starts: Indices, stops: Indices, locate: Locate) -> pa.RecordBatch:
        """Return the messages that lie between these addresses as rows."""
        found = np.zeros((len(self._features), 2 * len(starts)), np.int64)
        self._table.walk(starts, stops, _NOTHING, found.ravel(), locate)
        arrays = [_column(feature, own, locate) for feature, own in zip(self._features, found, strict=True)]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def _table_of(names: Sequence[str], origin: object) -> _NameTable:
    """Return a table of these names, in their order, which learns them from a message that has each."""
    table = _NameTable()
    _message, starts, stops = encode_examples(pa.record_batch({name: [0] for name in names}), 0, 0)
    tallies = np.zeros(kernels.TALLIES * (len(names) + 1), np.int64)
    table.walk(starts, stops, tallies, _NOTHING, lambda _: f"The records of {origin} and the files after it")
    return table


def _feature(
    name: str, tally: Tally, stated: pa.DataType | None, declared: Declared | None, origin: object
) -> _Feature:
    kind = max(0, tally.kinds.bit_length() - 1)
    if stated is not None:
        if why := _misfit(stated, kind, tally):
            raise UsageError(f"schema= makes {name!r} {stated}, and in {origin} or a file after it {why}. Change it.")
        return _Feature(name, kind, stated)
    usual = _USUAL_TYPES[kind]
    if declared and kind:
        if not _misfit(exact := declared.type(usual), kind, tally):
            return _Feature(name, kind, exact, declared.absent)
        if declared.shape and (declared.repeats or kind != BYTES):
            return _Feature(name, kind, pa.list_(usual))
    return _Feature(name, kind, usual if not kind or tally.fewest == tally.most == 1 else pa.list_(usual))


def _levels(kind: pa.DataType) -> tuple[list[pa.DataType], pa.DataType]:
    """Return a type's lists, from the outside in, and the type of their values."""
    lists, kind = [], kind.storage_type if isinstance(kind, pa.FixedShapeTensorType) and not is_permuted(kind) else kind
    while is_list(kind):
        lists.append(kind)
        kind = kind.value_type
    return lists, kind


def _misfit(wanted: pa.DataType, kind: int, tally: Tally) -> str | None:
    """Return why a feature's values cannot have this type, if the survey shows that."""
    lists, leaf = _levels(wanted)
    if not all(_types.is_fixed_size_list(each) and each.list_size for each in lists[1:]):
        return "its values are one flat list, so only the outer list may vary in length"
    is_bytes = leaf in (pa.binary(), pa.large_binary(), pa.string(), pa.large_string())
    is_number = _types.is_floating(leaf) or _types.is_integer(leaf) or _types.is_boolean(leaf)
    if kind and not (is_bytes if kind == BYTES else _types.is_floating(leaf) if kind == FLOATS else is_number):
        return f"it holds {_KIND_NAMES[kind]}"
    if kind and (not lists or _types.is_fixed_size_list(lists[0])):
        if not {tally.fewest, tally.most} <= {0, math.prod(each.list_size for each in lists)}:
            return f"it has from {tally.fewest:,} to {tally.most:,} values in a record"
    return None


def _column(feature: _Feature, found: Indices, locate: Locate) -> pa.Array:
    rows = len(found) // 2
    offsets, valid = np.empty(rows + 1, np.int64), np.empty(rows, bool)
    if (size := kernels.read_values(found, feature.kind, offsets, valid, 0, 0)) < 0:
        raise InputError(
            f"{locate(0)}, or one soon after it, has a feature {feature.name!r} unlike that of the other records. "
            "Leave it out with columns=."
        )
    if not feature.kind:
        return pa.nulls(rows, feature.type)
    numbers, content = np.zeros(1 + offsets[-1] * (feature.kind != FLOATS), np.int64), np.empty(size, np.uint8)
    kernels.read_values(found, feature.kind, offsets, valid, numbers.ctypes.data + 8, content.ctypes.data)
    lists, leaf = _levels(feature.type)
    if feature.kind == BYTES:
        buffers = [None, pa.py_buffer(numbers), pa.py_buffer(content)]
        values = pa.Array.from_buffers(pa.large_binary(), len(numbers) - 1, buffers)
    else:  # An unsigned number is stored as the signed one with the same bits.
        integers = numbers[1:].view(np.uint64 if leaf == pa.uint64() else np.int64)
        values = pa.array(content.view(np.float32) if feature.kind == FLOATS else integers)
    try:
        return _shaped(feature, lists, values.cast(leaf), offsets, valid, locate)
    except pa.ArrowException as error:
        raise InputError(
            f"{locate(0)}, or one soon after it, has a value of {feature.name!r} that is not {leaf} ({error}). "
            "Choose another type for it with schema=."
        ) from error


def _shaped(
    feature: _Feature, lists: list[pa.DataType], values: pa.Array, offsets: Indices, valid: Any, locate: Locate
) -> pa.Array:
    """Return the column whose rows have the values between these offsets."""
    varies = bool(lists) and not _types.is_fixed_size_list(lists[0])
    size, counts = math.prod(each.list_size for each in lists[varies:]), np.diff(offsets)
    if (wrong := np.flatnonzero(counts % size if varies else (counts != size) & (counts != 0))).size:
        raise InputError(
            f"{locate(int(wrong[0]))} has {counts[wrong[0]]:,} values of {feature.name!r}, which do not make a "
            f"{feature.type}. Choose another type for it with schema=."
        )
    for each in reversed(lists[varies:]):
        values = pa.FixedSizeListArray.from_arrays(values, type=each)
    if varies:
        mask = None if valid.all() else pa.array(~valid)
        maker, width = (pa.LargeListArray, "int64") if _types.is_large_list(lists[0]) else (pa.ListArray, "int32")
        return maker.from_arrays(pa.array(offsets // size).cast(width), values, type=lists[0], mask=mask)
    if len(values) < len(counts):
        values = values.take(pa.array(offsets[:-1] // size, mask=counts == 0))
    if feature.absent is not None:
        values = pc.if_else(pc.equal(values, pa.scalar(feature.absent, values.type)), None, values)
    return values if values.type == feature.type else pa.ExtensionArray.from_storage(feature.type, values)
