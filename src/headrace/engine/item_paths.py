"""Finds the files that items name, such as an image and its mask, so that a write knows them as its inputs."""

import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

_LONGEST_PATH = 4096
_LONGEST_ROW = 64  # A longer list is taken for data, unless it starts with a path.
_NAMELESS = frozenset({type(None), bool, int, float, bytes})


def paths_in(
    item: Any, is_file: Callable[[str], bool] = os.path.isfile, depth: int = 3, *, only_text: bool = False
) -> Iterator[str]:
    """Yield the paths that an item is or holds, such as an image's and its mask's.

    Text counts where it names a file. A word that happens to name a folder does not.
    """
    if isinstance(item, str):
        if len(item) < _LONGEST_PATH and is_file(item):
            yield item
    elif isinstance(item, os.PathLike):
        if not only_text:
            yield os.fsdecode(item)
    elif depth and (parts := _parts_of(item)):
        if len(parts) <= _LONGEST_ROW or isinstance(item, dict) or any(paths_in(next(iter(parts)), is_file, depth - 1)):
            for part in parts:
                if type(part) not in _NAMELESS:
                    yield from paths_in(part, is_file, depth - 1, only_text=only_text)


def paths_among(sequence: Any) -> Iterator[str]:
    """Yield the paths in all the items of a plain sequence. Ordinary text costs no call to the file system."""
    if isinstance(sequence, (range, str, bytes)) or getattr(getattr(sequence, "dtype", None), "kind", "O") not in "OU":
        return

    @functools.lru_cache(1024)
    def is_folder(text: str) -> bool:
        return os.path.isdir(text)

    @functools.cache
    def names_here() -> frozenset[str]:
        try:
            return frozenset({os.curdir, os.pardir, *map(str.casefold, os.listdir())})
        except OSError:
            return frozenset()

    def is_file(text: str) -> bool:
        if os.path.isabs(text):
            return is_folder(os.path.dirname(text)) and os.path.isfile(text)
        return text.partition("/")[0].partition(os.sep)[0].casefold() in names_here() and os.path.isfile(text)

    for item in sequence:
        if type(item) not in _NAMELESS:
            yield from paths_in(item, is_file)


def _parts_of(item: Any) -> Any:
    if isinstance(item, (tuple, list)):
        return item
    if isinstance(item, dict):
        return item.values()
    if (numpy := sys.modules.get("numpy")) and isinstance(item, numpy.ndarray):
        return item.ravel().tolist() if item.dtype.kind in "OU" else ()
    if hasattr(type(item), "__dataclass_fields__"):
        return [getattr(item, name, None) for name in item.__dataclass_fields__]
    return () if isinstance(item, (type, types.ModuleType)) else getattr(item, "__dict__", {}).values()
