"""Cuts a pool of rows into batches whose rows are alike in length, so that little of each is padding."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.datasets.permutation import Indices, hashes, key_of, shuffled
from headrace.errors import UsageError


def arrange(lengths: Any, size: int) -> Indices:
    """The rows' new order. Whole batches are shuffled, and a short one stays last. Saved states rest on this."""
    order, whole = np.argsort(lengths, kind="stable"), len(lengths) // size
    key = key_of(int(hashes(0, order * len(order) + np.arange(len(order))).sum()))
    return np.concatenate(
        [order[: whole * size].reshape(whole, size)[shuffled(whole, key)].ravel(), order[whole * size :]]
    )


@dataclass(frozen=True)
class Buckets:
    size: int
    by: Any

    def __call__(self, rows: Sequence[Any]) -> list[list[Any]]:
        order = arrange(np.array([self._length(row) for row in rows]), self.size).tolist()
        return [[rows[index] for index in order[at : at + self.size]] for at in range(0, len(order), self.size)]

    def _length(self, row: Any) -> Any:
        return length_of(self.by(row) if callable(self.by) else field_of(row, self.by, "bucket_by"))


def length_of(value: Any) -> float:
    """A number stands for itself."""
    if isinstance(value, numbers.Real) or getattr(value, "ndim", 1) == 0:
        return float(value)
    if value is not None and not hasattr(value, "__len__"):
        raise UsageError(f"bucket_by needs a number or something with a length, and got {value!r:.80}.")
    return 0 if value is None else len(value)


def field_of(row: Any, name: Any, asker: str) -> Any:
    try:
        return row[name]
    except (LookupError, TypeError):
        have = f"the columns are {list(row)}" if isinstance(row, Mapping) else f"a row is a {type(row).__name__}"
        raise UsageError(f"{asker} names the column {name!r}, and {have}.") from None
