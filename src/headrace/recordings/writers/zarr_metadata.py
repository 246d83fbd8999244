"""The documents of a Zarr store, in format 2 or 3. They come out the same whichever zarr library is installed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.codecs import Codec
from headrace.recordings.sidecar import zarr_chunk_name

Files = Iterator[tuple[str, Any]]  # Each file's path within the store, and its bytes.


def group_files(version: int, name: str, attributes: Mapping[str, Any]) -> Files:
    if version == 2:
        yield _document(name, ".zgroup", {"zarr_format": 2})
        yield _document(name, ".zattrs", attributes)
    else:
        yield _document(name, "zarr.json", {"attributes": attributes, "zarr_format": 3, "node_type": "group"})


def array_files(
    version: int, name: str, shape: Sequence[int], chunks: Sequence[int], dtype: np.dtype[Any], codec: Codec | None
) -> Files:
    """Yield the description of an array, whose chunks are written apart."""
    fill = {"U": "", "b": False}.get(dtype.kind, 0)
    common = {"zarr_format": version, "shape": shape, "fill_value": fill}
    if version == 2:
        layout = {"chunks": chunks, "dtype": dtype.str, "order": "C", "dimension_separator": "."}
        yield _document(name, ".zarray", {**common, **layout, "compressor": codec and codec.config, "filters": None})
        return
    is_text = dtype.kind == "U"  # Zarr 3 has no strings of fixed length.
    plain = {"name": "vlen-utf8" if is_text else "bytes", "configuration": {} if is_text else {"endian": "little"}}
    described = {
        "node_type": "array",
        "data_type": "string" if is_text else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": codec.pipeline(dtype) if codec else [plain],
        "attributes": {},
    }
    yield _document(name, "zarr.json", {**common, **described})


def small_array_files(version: int, name: str, values: NDArray[Any]) -> Files:
    """Yield a whole array, in one chunk that is not compressed."""
    from numcodecs import VLenUTF8

    yield from array_files(version, name, values.shape, [max(1, each) for each in values.shape], values.dtype, None)
    is_text = version == 3 and values.dtype.kind == "U"
    content = VLenUTF8().encode(values.astype(object).ravel()) if is_text else values.tobytes()
    if values.size:
        yield f"{name}/{zarr_chunk_name(version, *[0] * values.ndim)}", content


def _document(folder: str, name: str, content: Any) -> tuple[str, bytes]:
    return f"{folder}/{name}".lstrip("/"), json.dumps(content).encode()
