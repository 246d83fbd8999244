"""Describes a source's columns, so that their types can be restored after rows have been Python objects."""

from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.logical_plan import StoredColumn
from headrace.tables.data import RecordData
from headrace.tables.flat_types import fixed_shape, is_permuted, numbers_within


def stored_columns(data: RecordData) -> dict[str, StoredColumn]:
    assert data.schema is not None
    ordered = [at for at, field in enumerate(data.schema) if pa.types.is_dictionary(field.type) and field.type.ordered]
    categories = _categories(data, ordered) if ordered and data.length else {}
    return columns_of_schema(data.schema, categories)


def columns_of_schema(schema: pa.Schema, categories: dict[int, pa.Array] | None = None) -> dict[str, StoredColumn]:
    categories = categories or {}
    return {
        field.name: StoredColumn(field, dtype, fixed_shape(field.type), _places(field.type), categories.get(at), depth)
        for at, field in enumerate(schema)
        for dtype, depth in [numbers_within(field.type)]
    }


def _places(kind: pa.DataType) -> Any:
    if not (isinstance(kind, pa.FixedShapeTensorType) and is_permuted(kind)):
        return None
    numbered = pa.fixed_shape_tensor(pa.int64(), kind.shape, permutation=kind.permutation)
    row = pa.array([np.arange(kind.storage_type.list_size)], numbered.storage_type)
    return pa.ExtensionArray.from_storage(numbered, row).to_numpy_ndarray()[0]


def _categories(data: RecordData, columns: list[int]) -> dict[int, pa.Array]:
    """Return the dictionaries that those columns have in the source's first rows."""
    if data.rows:
        batch = data.rows.select(np.arange(1)).record_batch()
    else:
        assert data.blocks
        batch = data.first_batch(int(np.flatnonzero(data.blocks.counts)[0]))
    return {at: batch.column(at).dictionary for at in columns}
