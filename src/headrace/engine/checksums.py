"""Checksums of arrays, for fingerprints and for telling whether a stage has changed."""

import zlib
from typing import Any

import numpy as np


def array_identity(array: np.ndarray[Any, Any]) -> list[Any]:
    """Return a checksum of a whole array, taken in slabs so that no copy of the whole is made."""
    rows, checksum = np.atleast_1d(array), 0
    step = max(1, (1 << 20) // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        checksum = zlib.crc32(
            np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data, checksum
        )
    return [array.shape, array.dtype.str, checksum]
