"""Gives a column's rows as NumPy arrays that lie in Arrow's own memory, for stages that work on pixels or samples."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.tables.flat_types import is_list, is_permuted, number_type


class ArrayViews:
    """The rows of one validated array of tensors, or of numbers in lists that may be nested."""

    def __init__(self, array: pa.Array) -> None:
        tensor = array.type if isinstance(array.type, pa.FixedShapeTensorType) else None
        self._shape = tuple(tensor.shape) if tensor else None
        self._levels: list[Any] = []  # For each level of lists, its offsets, or its fixed size and its own offset.
        while isinstance(array, pa.ExtensionArray) or (is_list(array.type) and not array.null_count):
            if isinstance(array, pa.ExtensionArray):
                array = array.storage
                continue
            is_fixed = pa.types.is_fixed_size_list(array.type)
            self._levels.append((array.type.list_size, array.offset) if is_fixed else array.offsets.to_numpy())
            array = array.values
        is_plain = self._levels and number_type(array.type) and not array.null_count
        self._values = array.to_numpy() if is_plain and not (tensor and is_permuted(tensor)) else None

    def row(self, index: int) -> NDArray[Any] | None:
        """Return a read-only view, or None if the row is ragged, or the array holds nulls or no numbers."""
        if self._values is None:
            return None
        start, stop, shape = index, index + 1, []
        for level in self._levels:
            if isinstance(level, tuple):
                size, offset = level
                start, stop = (start + offset) * size, (stop + offset) * size
            else:
                offsets = level[start : stop + 1]
                size = int(offsets[1] - offsets[0]) if stop > start else 0
                if len(offsets) > 2 and (offsets[1:] - offsets[:-1] != size).any():
                    return None
                start, stop = int(offsets[0]), int(offsets[-1])
            shape.append(size)
        view: NDArray[np.generic] = self._values[start:stop].reshape(self._shape or shape)
        return view
