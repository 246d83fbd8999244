"""Makes a batch of rows: arrays for numbers, padded where that was asked for, and lists for the rest."""

import contextlib
import functools
import math
import numbers
import operator
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.datasets.logical_plan import Pad, RowTypes, Shape, StoredColumn
from headrace.errors import InputError, UsageError

_NUMBERS = (bool, int, float, complex, np.bool_, np.number)
IGNORED_LABEL = -100  # The target that torch's losses leave out.
_LABELS = re.compile(r"(.*_)?(labels|label_ids)|label", re.IGNORECASE)
_MASKS = re.compile(r"(.*_)?(masks?|token_type_ids)", re.IGNORECASE)


class StackedRows(list[Any]):
    """The rows of a batch, whose values in some columns are the parts of an array that is ready to be that column."""

    def __init__(self, rows: Sequence[Any], stacked: dict[Any, NDArray[Any]]) -> None:
        super().__init__(rows)
        self.stacked = stacked

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (list(self),)  # Or the pixels would be sent twice.


@dataclass(frozen=True)
class Collate:
    pad: Pad
    shape: Shape
    types: RowTypes = field(default_factory=RowTypes)

    def __call__(self, rows: Sequence[Any]) -> Any:
        first, stacked = rows[0], rows.stacked if isinstance(rows, StackedRows) else {}
        if isinstance(first, Mapping):
            columns = columns_of(rows)
            check_pad(self.pad, list(columns))
            if self.shape.kind == "arrow":
                return self._record_batch(rows, columns)
            return self._columns(columns, stacked)
        if isinstance(first, tuple):
            if any(not isinstance(row, tuple) or len(row) != len(first) for row in rows):
                raise InputError("The rows of a batch are tuples of different lengths. Pass batch(collate=...).")
            named = hasattr(first, "_fields") and not isinstance(self.pad, Mapping)
            names = first._fields if named else range(len(first))  # type: ignore[attr-defined]
            columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
            plain = {name: each for name, each in columns.items() if not isinstance(each[0], Mapping)}
            made = self._columns(plain, stacked)
            parts = [made[name] if name in made else self(values) for name, values in columns.items()]
            return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
        if isinstance(self.pad, Mapping) and self.pad:
            raise UsageError(f"pad names the columns {list(self.pad)}, and these rows have none. Give one number.")
        return self._columns({None: list(rows)}, {})[None]

    def _columns(self, columns: dict[Any, list[Any]], stacked: Mapping[Any, Any]) -> dict[Any, Any]:
        stored = self.types.with_renamed(columns).columns
        return {
            name: stacked[name] if name in stacked else self._column(name, values, stored.get(name))
            for name, values in columns.items()
        }

    def _record_batch(self, rows: Sequence[Any], columns: dict[Any, list[Any]]) -> Any:
        from headrace.datasets.arrow import filled_schema, record_batch, typed_rows, with_filled_nulls

        typed = columns
        if (schema := self.types.schema) is not None:
            typed = dict(zip(schema.names, typed_rows(rows, self.types).columns, strict=True))
        padded = {
            name: self._column(name, values, self.types.columns.get(name))
            for name, values in columns.items()
            if pad_of(self.pad, name) is not None and not _is_fixed(self.types.columns.get(name), values)
        }
        padded = {name: each for name, each in padded.items() if not isinstance(each, list)}
        # A padded column is plain lists, as it is with no function.
        types = RowTypes(None, {name: each for name, each in self.types.columns.items() if name not in padded})
        batch = record_batch(typed | padded, types)
        # In a file, that waits until all the rows have been seen.
        return batch if self.shape.written else with_filled_nulls(batch, filled_schema(batch.schema, types))

    def _column(self, name: Any, values: list[Any], stored: StoredColumn | None) -> Any:
        if all(isinstance(value, _NUMBERS) for value in values):
            arrays = self._arrays([values], stored)
            return values if arrays is None else arrays[0]
        if (pad := pad_of(self.pad, name)) is not None and _is_fixed(stored, values):
            pad = None
        torch = sys.modules.get("torch")
        if torch and all(isinstance(value, torch.Tensor) for value in values):
            return stack(name, values, pad, self.shape)
        if stored and stored.dtype is None and all(type(value) is list and not value for value in values):
            return values  # Lists of text, say, that happen to be empty.
        if (arrays := self._arrays(values, stored)) is None:
            return values
        if stored and stored.shape and all(map(_is_python, values)):  # A tensor's row is a flat list.
            if {array.shape for array in arrays} == {(math.prod(stored.shape),)}:
                arrays = [
                    each.reshape(stored.shape) if stored.places is None else each[stored.places] for each in arrays
                ]
        return stack(name, arrays, pad, self.shape)

    def _arrays(self, values: Sequence[Any], stored: StoredColumn | None) -> list[NDArray[Any]] | None:
        """Return an array of each value, or None unless all are numbers.

        Python's numbers have no width, so they get the stored type if it holds them all. NumPy's keep their own.
        """
        dtype, arrays = stored.dtype if stored else None, []
        for value in values:
            if (array := _numeric(value, unsigned=dtype is not None and dtype.kind == "u")) is None:
                return None
            arrays.append(array)
        if dtype is None or all(array.dtype == dtype for array in arrays) or not all(map(_is_python, values)):
            return arrays
        # A model expects float32 to stay that, even where a function's arithmetic needs rounding. A file does not.
        rounding = dtype == np.float32 and not self.shape.written and not (stored and stored.guessed)
        for kind in {array.dtype for array in arrays}:
            if not _fits(np.concatenate([each for each in arrays if each.dtype == kind], axis=None), dtype, rounding):
                return arrays
        return [array.astype(dtype) for array in arrays]


def _is_python(value: Any) -> bool:
    """Return whether it is a list of Python's own numbers, to judge by the first."""
    while isinstance(value, (list, tuple)):
        value = value[0] if value else 0
    return type(value) in (bool, int, float)


def _fits(array: NDArray[Any], dtype: np.dtype[Any], rounding: bool) -> bool:
    if not array.size:
        return True
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        return np.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= np.iinfo(dtype).max
    if array.dtype.kind != dtype.kind:
        return False
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if rounding:
        return np.array_equal(np.isinf(narrow), np.isinf(array))
    return np.array_equal(narrow, array, equal_nan=True)


def _is_fixed(stored: StoredColumn | None, values: Sequence[Any]) -> bool:
    """Return whether the rows still have the one size that their stored type allows, and so are never padded."""
    if not stored or stored.shape is None:
        return False
    if not stored.shape:
        return all(value is None or isinstance(value, _NUMBERS) for value in values)
    shapes = {stored.shape, (math.prod(stored.shape),)}
    try:
        return any({tuple(np.shape(value)) for value in values if value is not None} == {shape} for shape in shapes)
    except ValueError:
        return False


def columns_of(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    names = rows[0].keys()
    for row in rows:
        if not isinstance(row, Mapping) or row.keys() != names:
            other = f"the columns {list(row)}" if isinstance(row, Mapping) else f"the type {type(row).__name__}"
            raise InputError(f"One row has the columns {list(names)}, and another {other}. Give all rows the same.")
    return {name: [row[name] for row in rows] for name in names}


def rows_of(batch: Any) -> list[Any]:
    if hasattr(batch, "to_pylist"):
        return list(batch.to_pylist())
    if not isinstance(batch, (Mapping, tuple)):
        return list(batch)
    columns = list(batch.values() if isinstance(batch, Mapping) else batch)
    lengths = [-1 if isinstance(each, (str, bytes)) else operator.length_hint(each, -1) for each in columns]
    if len(set(lengths)) > 1 or -1 in lengths:
        raise InputError(f"unbatch needs columns of one length, and a batch has {batch!r:.200}.")
    rows = zip(*columns, strict=True)
    return [dict(zip(batch, row, strict=True)) for row in rows] if isinstance(batch, Mapping) else list(rows)


def is_labels(name: Any) -> bool:
    return bool(_LABELS.fullmatch(str(name)))


def pad_of(pad: Pad, name: Any) -> float | None:
    """Return a column's padding. One value for all is a token, which must not become a target or fill a mask."""
    if isinstance(pad, Mapping):
        return pad.get(name)
    if pad is None:
        return None
    if is_labels(name):
        return IGNORED_LABEL
    return 0 if _MASKS.fullmatch(str(name)) else pad


def check_pad(pad: Pad, names: Sequence[Any]) -> None:
    if isinstance(pad, Mapping) and (unknown := [name for name in pad if name not in names]):
        raise UsageError(f"pad names the column {unknown[0]!r}, and the columns are {list(names)}.")


def padded_type(name: Any, dtype: np.dtype[Any], pad: float | None) -> np.dtype[Any]:
    """Return the type of a padded column: its own, or int64 where the padding does not fit that."""
    if pad is None or dtype.kind in "fc":
        return dtype
    if not (isinstance(pad, numbers.Integral) or float(pad).is_integer()):
        raise UsageError(
            f"{_subject(name)} whole numbers, which cannot be padded with {pad}. Pass pad={{column: value}}."
        )
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if dtype == np.uint64 and not low <= pad <= high:
        raise UsageError(
            f"{_subject(name)} uint64 values, which cannot be padded with {pad}. Pass pad={{column: value}}."
        )
    return dtype if low <= pad <= high else np.dtype(np.int64)


def ragged_error(name: Any, shortest: Any, longest: Any) -> InputError:
    example = "pad=0" if name is None else f"pad=0 or pad={{{name!r}: 0}}"
    return InputError(
        f"{_subject(name)} rows of different lengths ({shortest} and {longest}) in one batch, which cannot make an "
        f'array. Pass batch(..., {example}), or keep them as they are with collate=list or loader(format="arrow").'
    )


def stack(name: Any, arrays: Sequence[Any], pad: float | None, shape: Shape) -> Any:
    """Stack arrays or tensors into one. Padding goes at the end of every dimension."""
    shapes = sorted({tuple(array.shape) for array in arrays})
    full = [array for array in arrays if 0 not in array.shape]  # An empty list has no type or depth to go by.
    if len({array.ndim for array in full}) > 1 or (len(shapes) > 1 and pad is None):
        if shape.ragged:
            return list(arrays)
        raise ragged_error(name, *(each[0] if len(each) == 1 else each for each in (shapes[0], shapes[-1])))
    like = (full or arrays)[0]
    size = (len(arrays), *map(max, zip(*(each for each in shapes if len(each) == like.ndim), strict=True)))
    pad = pad if like.ndim else None
    if not isinstance(like, np.ndarray):
        torch = sys.modules["torch"]
        kind = functools.reduce(torch.promote_types, {each.dtype for each in full or arrays})
        if pad is not None and not (kind.is_floating_point or kind.is_complex):
            kind = getattr(torch, padded_type(name, np.dtype(str(kind).removeprefix("torch.")), pad).name)
        if len(shapes) == 1:
            return torch.stack(list(arrays)).to(kind)
        batch = like.new_full(size, pad, dtype=kind)
    else:
        dtype = np.result_type(*{array.dtype for array in full or arrays})
        if dtype.kind == "f" and all(array.dtype.kind in "iu" for array in full) and full:  # uint64 with signed ones.
            if any(array.min() < 0 for array in full):
                return list(arrays)
            dtype = np.dtype(np.uint64)
        dtype = padded_type(name, dtype, pad)
        if len(shapes) == 1:
            return np.array(arrays, dtype)
        batch = np.full(size, pad, dtype)
    for row, array in zip(batch, arrays, strict=True):
        if 0 not in array.shape:
            row[tuple(map(slice, array.shape))] = array
    return batch


def _numeric(value: Any, *, unsigned: bool) -> NDArray[Any] | None:
    """Return it as an array, or None unless it holds only numbers, and an array holds them exactly."""
    if not isinstance(value, (np.ndarray, list, tuple)):
        if not (hasattr(value, "__array__") and hasattr(value, "__dlpack__") and hasattr(value, "dtype")):
            return None
        try:
            value = np.asarray(value)  # JAX's or TensorFlow's.
        except (TypeError, RuntimeError):
            return None
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biufc" and not np.ma.is_masked(value) else None
    if not value:
        return np.empty(0, np.int64)
    if isinstance(value[0], (str, bytes, Mapping)):
        return None
    try:
        array = np.array(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype == np.float64 and array.size and np.abs(array).max() >= 2**53:
        exact = np.array(value, object).ravel().tolist()
        if any(isinstance(each, int) and abs(each) >= 2**53 for each in exact):
            if unsigned and all(isinstance(each, int) for each in exact):  # Both above 2**63 and below it.
                with contextlib.suppress(OverflowError):
                    return np.array(value, np.uint64)
            return None
    return array if array.dtype.kind in "biufc" else None


def _subject(name: Any) -> str:
    return "The items are" if name is None else f"Column {name!r} has"
