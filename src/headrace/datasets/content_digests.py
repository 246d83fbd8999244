"""Digests of a source's content, by which a loader's state tells that a shard has changed or changed places.

None depends on a folder or a time, so a data set may be moved. Each has a name, and a state is compared only on the
names that both sides have. Stored states rest on these digests: to sample in another way, use another name.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from headrace.checkpoint.fingerprints.digests import digest
from headrace.engine.item_paths import paths_among
from headrace.engine.items import is_plain
from headrace.storage.objects.store import AT_ONCE, concurrently

NAMED = "named files"  # The start of the name of a digest of files that items name.
_WHOLE_BYTES = 64 << 20  # Files that hold no more than this together are read whole.
_PIECE_BYTES = 8192
_PIECES, _PIECES_OF_A_FILE = 2048, (2, 64)  # In all, and the least and the most of one file.
_NAMES, _ROWS = 4096, 128  # How many items are sampled, where they are single values and where they are not.
_TABLE_ROWS = 1024
_SIZED_ITEMS = 1 << 15  # How many items have their files' sizes compared.
_DEPTH = 3


def of_files(paths: Sequence[Path]) -> dict[str, str]:
    """Return a digest of each file's size and of pieces from all over it, in the files' order."""
    least, most = _PIECES_OF_A_FILE
    pieces = min(max(_PIECES // max(1, len(paths)), least), most)

    def sampled(index: int) -> str:
        size = sizes[index]
        content = hashlib.sha256(str(size).encode())
        with paths[index].open("rb") as file:
            if whole or size <= pieces * _PIECE_BYTES:
                while piece := file.read(1 << 18):
                    content.update(piece)
            else:  # The first bytes are mostly a header that all shards share.
                for number in range(1, pieces + 1):
                    file.seek(size * number // pieces - _PIECE_BYTES)
                    content.update(file.read(_PIECE_BYTES))
        return content.hexdigest()

    try:
        sizes = concurrently(lambda path: path.stat().st_size, paths, _at_once())
        whole = sum(sizes) <= _WHOLE_BYTES
        return {"files": digest(concurrently(sampled, range(len(paths)), _at_once()))}
    except OSError:  # A source that is cached outlives its files, and an item may name a file that is to be made.
        return {}


def of_named_files(sequence: Any) -> dict[str, str]:
    """Return a digest of the files that a sequence's items name, or that a data set lists, if there are any.

    Its name holds their number, so that files which the job itself makes meanwhile raise no alarm.
    """
    names: list[str] = []
    for _, values in _held(sequence):
        if not _is_array(values) or (type(values) is np.ndarray and values.dtype.kind in "OU"):
            is_file = functools.cache(os.path.isfile)
            # A first look spares a long list of anything else the rest.
            if any(map(is_file, paths_among(list(_spread(values, _ROWS))))):
                names += filter(is_file, paths_among(list(_spread(values, _SIZED_ITEMS))))
    if not names or not (content := of_files([Path(name) for name in _spread(names, _NAMES)])):
        return {}
    sizes = [(os.path.basename(name), os.path.getsize(name)) for name in names] if len(names) > _NAMES else []
    return {f"{NAMED} ({len(names):,})": digest([content, sizes])}


def of_items(sequence: Any) -> dict[str, str]:
    """Return digests of items from all over a sequence."""
    digests = {}
    for name, values in _held(sequence):
        with contextlib.suppress(Exception):  # An array of another library's may refuse, as a closed file does.
            single = isinstance(values, Sequence) and isinstance(values[0], (str, PurePath, int, float))
            sample = list(_spread(values, _NAMES if single else _ROWS))
            if not any(value is None for value in sample) or values is sequence:  # Or it is a cache, yet to be filled.
                digests[name] = digest([_outline(value, _DEPTH) for value in sample])
    return digests


def of_rows(table: Any) -> dict[str, str]:
    """Return a digest of rows from all over a table, which are looked at one at a time since they may be large."""
    return {"items": digest([_outline(row, _DEPTH) for row in _spread(table, _TABLE_ROWS)])}


def of_value(value: object) -> str:
    """Return a short digest that tells most values apart, in microseconds."""
    return f"{zlib.crc32(ascii(_outline(value, _DEPTH)).encode()):08x}"


def _at_once() -> int:
    return AT_ONCE if threading.main_thread().is_alive() else 1  # No thread starts for a checkpoint at exit.


def _held(sequence: Any) -> Iterable[tuple[str, Any]]:
    """Return the lists and arrays that stand for a sequence, with their names.

    A data set's own indexing may draw random numbers or take long, so those that it holds stand for it.
    """
    return [("items", sequence)] if is_plain(sequence) or _is_array(sequence) else _columns(sequence, "items", _DEPTH)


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


def _spread(sequence: Any, most: int) -> Iterator[Any]:
    length = len(sequence)
    if _is_array(sequence) and type(sequence) is not np.ndarray:
        most = min(most, 16)  # Each may be a large read from storage.
    indices = range(length) if length <= most else ((length - 1) * index // (most - 1) for index in range(most))
    return (sequence[index] for index in indices)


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
