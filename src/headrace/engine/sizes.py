"""Estimates how much memory values hold, in microseconds and without importing their libraries."""

import gc
import itertools
import sys
from collections.abc import Sequence
from typing import Any

_SAMPLED = 8


def size_of_all(values: Sequence[Any]) -> int:
    """Estimate the bytes of all the values from a few of them."""
    sample = values if len(values) <= 3 else (values[0], values[len(values) // 2], values[-1])
    return sum(map(size_of, sample)) * len(values) // len(sample) if len(sample) else 0


def size_of(value: Any, depth: int = 5) -> int:
    if type(value) in (int, float, str, bytes) or depth == 0:
        return sys.getsizeof(value) + 8
    try:
        if isinstance(size := getattr(value, "nbytes", None), int):
            return size + 128
        if isinstance(value, dict):
            parts, total = value.values(), len(value)
            sample = list(itertools.islice(parts, 8 * _SAMPLED))  # Unlike a list's, its values differ in kind.
        elif isinstance(value, (list, tuple)):
            sample, total = list(value[:: len(value) // _SAMPLED + 1]), len(value)
        else:
            # Its attributes, whether it keeps them in a dict or in slots.
            sample = [part for part in gc.get_referents(value)[: 8 * _SAMPLED] if not callable(part)]
            total = len(sample)
        return sys.getsizeof(value) + sum(size_of(part, depth - 1) for part in sample) * total // (len(sample) or 1)
    except Exception:  # Looking at a user's object runs the user's code. Its footprint is measured in any case.
        return 0
