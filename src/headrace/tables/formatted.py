"""Gives the rows of a `datasets.Dataset` as `with_format` shows them: as tensors or arrays, of the types it chooses.

The data set's own indexing takes about 0.1 ms a row. So columns of text, numbers and lists of numbers are gathered
in bulk, and converted to whatever the data set shows in its first row. Only other columns, and nulls, are left to it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.collate import Collate, pad_of
from headrace.datasets.logical_plan import Batch, Shape
from headrace.datasets.permutation import Indices
from headrace.tables.columns import number_rows, python_values
from headrace.tables.flat_types import is_list, number_type
from headrace.tables.rows import ArrowRows
from headrace.tables.stores import TableStore, in_groups

Convert = Callable[[Any], Any]


def formatted_columns(dataset: Any, names: Sequence[str]) -> list[str]:
    """Return those of the columns that the data set shows as arrays. A table format keeps the stored types."""
    if dataset.format["type"] in (None, "python", "arrow", "pyarrow", "pandas", "pd", "polars", "pl"):
        return []
    return [name for name in names if dataset.format["columns"] is None or name in dataset.format["columns"]]


def with_columns(dataset: Any, names: Sequence[str]) -> Any:
    """Return the data set with those columns alone, each in the format that it had."""
    narrowed = dataset.with_format(None).select_columns(list(names))
    if not (formatted := formatted_columns(dataset, names)):
        return narrowed
    kind, options = dataset.format["type"], dataset.format["format_kwargs"]
    return narrowed.with_format(kind, formatted, output_all_columns=True, **options)


class FormattedStore(TableStore):
    def __init__(self, rows: ArrowRows, dataset: Any) -> None:
        super().__init__(rows)
        self._dataset, self._formatted = dataset, formatted_columns(dataset, self._names)
        first, shown = rows.select(np.arange(1)), with_columns(dataset, self._formatted)[0]
        in_bulk = set(dataset.format["format_kwargs"]) <= {"dtype"}
        self._converters = {
            name: _converter(first.array(self._names.index(name)), shown[name]) if in_bulk else None
            for name in self._formatted
        }
        self._alone: dict[str, Any] = {}

    def values(self, rows: Indices) -> list[Any]:
        selection, names = self._rows.select(rows), self._keys()
        columns = [self._shown(name, selection.array(column), rows) for column, name in enumerate(names)]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def batches(self, rows: Indices, batch: Batch, shape: Shape) -> list[Any]:
        made = super().batches(rows, batch, shape)
        if shape.kind == "arrow":
            return made
        for name, convert in self._converters.items():
            pad = pad_of(batch.pad, name)
            for each, part in zip(made, in_groups(rows, batch.size), strict=True):
                values = each[name]
                if convert and isinstance(values, np.ndarray) and _keeps_padding(convert, pad):
                    each[name] = convert(values)
                elif convert not in (str, np.str_):
                    shown = self._shown(name, self._rows.select(part).array(self._names.index(name)), part)
                    each |= Collate(None if pad is None else {name: pad}, shape)([{name: value} for value in shown])
        return made

    def _shown(self, name: str, array: pa.Array, rows: Indices) -> list[Any]:
        if name not in self._converters:
            return python_values(name, array)
        if (convert := self._converters[name]) in (str, np.str_):
            return [text if text is None else convert(text) for text in array.to_pylist()]
        if convert and (numbers := number_rows(array)) is not None:
            return [convert(np.array(row)) for row in numbers]
        if name not in self._alone:
            self._alone[name] = with_columns(self._dataset, [name])
        return [self._alone[name][row][name] for row in rows.tolist()]


def _converter(stored: pa.Array, shown: Any) -> Convert | None:
    """Return what turns a column's values into the likes of `shown`, or None where only the data set knows."""
    if type(shown) in (str, np.str_):
        return type(shown) if stored.type in (pa.string(), pa.large_string()) else None
    element = stored.type.value_type if is_list(stored.type) else stored.type
    if (number_type(element) is None and element != pa.bool_()) or number_rows(stored) is None:
        return None
    if isinstance(shown, (np.ndarray, np.number, np.bool_)):
        return functools.partial(_as_array, shown.dtype, isinstance(shown, np.generic))
    torch = sys.modules.get("torch")
    return functools.partial(_as_tensor, shown.dtype) if torch and isinstance(shown, torch.Tensor) else None


def _as_array(dtype: np.dtype[Any], scalars: bool, array: Any) -> Any:
    array = array.astype(dtype, copy=False)
    return array[()] if scalars else array


def _as_tensor(dtype: Any, array: Any) -> Any:
    return sys.modules["torch"].from_numpy(array).to(dtype)


def _keeps_padding(convert: Convert, pad: float | None) -> bool:
    """Return whether the shown type holds the padding, as bool or a narrow `dtype=` may not."""
    return not pad or bool(convert(np.array([pad]))[0].item() == pad)
