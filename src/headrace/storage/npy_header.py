"""The header of a `.npy` file, checked against the file's size."""

import io
import math
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from headrace.errors import InputError
from headrace.system.syntax import parse_safely

HEADER_BYTES = 1 << 17


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    def array(self, content: Any) -> np.ndarray[Any, Any]:
        """Return the array that lies within the bytes of the whole file."""
        return np.ndarray(self.shape, self.dtype, content, self.offset, order="F" if self.fortran else "C")


def read_header(start: bytes, size: int, name: object) -> Header:
    """Return the header, from the first `HEADER_BYTES` of a file of that size."""
    try:
        header = parse_safely(lambda: _parsed(start))
    except Exception as error:  # The header is a Python literal, and each step in reading it fails in its own way.
        problem = str(error)[:200] or "it is nested too deeply"  # Python's parser says that with a bare MemoryError.
        raise InputError(f"{name} is cut short or damaged, in its header: {problem}. Copy or make it again.") from None
    if header.dtype.hasobject or not header.shape:
        held = "Python objects, which only unpickling could read" if header.shape else "one value, and no rows"
        raise InputError(f"{name} holds {held}. Load it yourself, and pass it to items.")
    if (promised := header.offset + math.prod(header.shape) * header.dtype.itemsize) != size:
        raise InputError(
            f"{name} is cut short or damaged: its header promises {promised:,} bytes, and it has {size:,}. "
            "Copy or make it again."
        )
    return header


def mapped(path: Path) -> np.memmap[Any, Any]:
    with path.open("rb") as file:
        shape, fortran, dtype, offset = read_header(file.read(HEADER_BYTES), path.stat().st_size, path)
    return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")


def _parsed(start: bytes) -> Header:
    version = npy.read_magic(io.BytesIO(start))
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError("it is of version {}.{}, and 3.0 is the latest that can be read".format(*version))
    length = struct.Struct("<H" if version == (1, 0) else "<I")
    at = npy.MAGIC_LEN + length.size
    end = at + length.unpack_from(start, npy.MAGIC_LEN)[0]
    if end > len(start):
        raise ValueError(f"it is to end at byte {end:,}, past the file's end or the limit of {HEADER_BYTES:,}")
    # NumPy has no public reader for version 3, which is version 2 in UTF-8.
    text = start[at:end].decode("utf-8" if version == (3, 0) else "latin-1").encode("ascii", "backslashreplace")
    with warnings.catch_warnings(action="ignore"):  # Of old spellings, which it still reads.
        shape, fortran, dtype = npy.read_array_header_2_0(io.BytesIO(struct.pack("<I", len(text)) + text), len(text))
    if dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"no array has the type {dtype}")
    np.broadcast_to(np.empty((), [("", "V0")]), shape)  # NumPy's own limits on a shape, with nothing allocated.
    if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise ValueError(f"no array has the shape {shape}")
    return Header(tuple(map(int, shape)), fortran, dtype, end)
