"""Digests of a source's content, by which a loader's state tells that a shard has changed or changed places.

None depends on a folder or a time, so a data set may be moved. Each has a name, and a state is compared only on the
names that both sides have. Stored states rest on these digests: to sample in another way, use another name.
"""

import contextlib
import hashlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from headrace.engine.fingerprint import digest
from headrace.engine.items import is_plain
from headrace.host.objects.store import AT_ONCE, concurrently

_PIECE_BYTES = 8192
_PIECES, _PIECES_OF_A_FILE = 2048, (2, 64)  # In all, and the least and the most of one file.
_NAMES, _ROWS = 4096, 128  # How many items are sampled, where they are single values and where they are not.
_DEPTH = 3


def of_files(paths: Sequence[Path]) -> dict[str, str]:
    """Return a digest of each file's size and of pieces from all over it, in the files' order."""
    least, most = _PIECES_OF_A_FILE
    pieces = min(max(_PIECES // max(1, len(paths)), least), most)

    def sampled(path: Path) -> str:
        size = path.stat().st_size
        content = hashlib.sha256(str(size).encode())
        with path.open("rb") as file:
            if size <= pieces * _PIECE_BYTES:
                content.update(file.read())
            else:  # The first bytes are mostly a header that all shards share.
                for piece in range(1, pieces + 1):
                    file.seek(size * piece // pieces - _PIECE_BYTES)
                    content.update(file.read(_PIECE_BYTES))
        return content.hexdigest()

    at_once = AT_ONCE if threading.main_thread().is_alive() else 1  # No thread starts for a checkpoint at exit.
    try:
        return {"files": digest(concurrently(sampled, paths, at_once))}
    except OSError:  # A source that is cached outlives its files, and an item may name a file that is to be made.
        return {}


def of_named_files(sequence: Any) -> dict[str, str]:
    """Return a digest of the files that a list's items name, if they name any."""
    if type(sequence) not in (list, tuple) or not sequence or not isinstance(sequence[0], (str, PurePath)):
        return {}
    names = _spread(sequence, _NAMES)
    if not all(isinstance(name, (str, PurePath)) and os.path.isfile(name) for name in names):
        return {}
    return of_files([Path(name) for name in names])


def of_items(sequence: Any) -> dict[str, str]:
    """Return digests of items from all over a sequence.

    A data set's own indexing may draw random numbers or take long, so the lists and arrays that it holds stand for it.
    """
    held = [("items", sequence)] if is_plain(sequence) or _is_array(sequence) else _columns(sequence, "items", _DEPTH)
    digests = {}
    for name, values in held:
        with contextlib.suppress(Exception):  # An array of another library's may refuse, as a closed file does.
            single = type(values) in (list, tuple) and isinstance(values[0], (str, PurePath, int, float))
            sample = _spread(values, _NAMES if single else _ROWS)
            if not any(value is None for value in sample) or values is sequence:  # Or it is a cache, yet to be filled.
                digests[name] = digest([_outline(value, _DEPTH) for value in sample])
    return digests


def _columns(dataset: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the lists and arrays that have a value for each item of a data set, or that list its files."""
    for attribute, value in getattr(dataset, "__dict__", {}).items():
        place = f"{name}.{attribute}"
        parts = [(place, value)]
        if type(value) in (list, tuple) and value and not isinstance(value[0], (str, PurePath)):
            parts += [(f"{place}[{at}]", part) for at, part in enumerate(value[:_ROWS]) if _is_dataset(part)]
        for place, part in parts:
            with contextlib.suppress(Exception):  # Asking for a length runs the user's code.
                if type(part) in (list, tuple) or _is_array(part):
                    if len(part) == len(dataset) or _names_a_file(part[0]):
                        yield place, part
                elif depth and _is_dataset(part):
                    yield from _columns(part, place, depth - 1)


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return is_indexed and kind.__module__ != "builtins" and not (_is_array(value) and len(value.shape) == 0)


def _is_array(value: Any) -> bool:
    """Tell whether it is an array of NumPy, torch, HDF5, Zarr or the like."""
    return all(hasattr(type(value), name) for name in ("shape", "dtype", "__array__"))


def _names_a_file(value: Any) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str) and os.sep in value)


def _spread(sequence: Any, most: int) -> list[Any]:
    length = len(sequence)
    if _is_array(sequence) and type(sequence) is not np.ndarray:
        most = min(most, 16)  # Each may be a large read from storage.
    indices = range(length) if length <= most else ((length - 1) * index // (most - 1) for index in range(most))
    return [sequence[index] for index in indices]


def _outline(value: Any, depth: int) -> Any:
    """Return a little JSON that tells most values apart, however large they are. A path counts by its last part."""
    if isinstance(value, (str, PurePath)):
        return str(value)[-100:].rpartition(os.sep)[2]
    if isinstance(value, bytes):
        return value[-64:].hex()
    if value is None or isinstance(value, (int, float)):
        return f"{value:x}" if type(value) is int else str(value)
    if _is_array(value):
        with contextlib.suppress(TypeError, RuntimeError):  # A tensor may have no NumPy form.
            if (array := np.asarray(value)).dtype.kind in "biufcSU":
                return [_outline(each, 0) for each in array.flat[:: array.size // 8 + 1].tolist()]
    if depth and type(value) in (dict, list, tuple):
        parts = itertools.islice(value.values() if isinstance(value, dict) else value, 8)
        return [len(value), *(_outline(part, depth - 1) for part in parts)]
    return type(value).__name__
