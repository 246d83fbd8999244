"""What finding files needs of object storage, in few requests. All that it gives is pinned."""

import glob
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from headrace.errors import InputError
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.store import concurrently


def named(path: ObjectPath) -> ObjectPath | None:
    """Return the object or the prefix with just this name, or None if the name is a pattern."""
    if not _wildcards(path)[0] and (pinned := path.pinned()).exists():
        return pinned
    if not any(_wildcards(path)):
        raise InputError(f"{path} does not exist.")
    return None


def matching(pattern: ObjectPath) -> list[ObjectPath]:
    wildcards = _wildcards(pattern)
    if (levels := len(wildcards) - wildcards.index(True)) > len(pattern.parents):
        raise InputError(f"{pattern} has a wildcard in its bucket's name. Name the bucket.")
    found = pattern.parents[levels - 1].glob("/".join(pattern.parts[-levels:]), hidden=False)
    return [each for each in concurrently(ObjectPath.pinned, list(found)) if each.exists()]


def telling(paths: Sequence[Path], kind_by_name: Callable[[Path], object]) -> list[Path]:
    """Return those whose first bytes are worth a request: one for each kind of name.

    Any other shows when it is opened.
    """
    if gone := [path for path in paths if not path.is_file()]:
        raise InputError(f"{gone[0]} does not exist.")
    return list({kind_by_name(path): path for path in reversed(paths)}.values())[::-1]


def walk(folder: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    inside = list(folder.iterdir())
    folders = [each.name for each in inside if each.is_dir()]
    yield folder, folders, [each.name for each in inside if each.is_file()]
    for name in folders:
        yield from walk(folder / name)


def _wildcards(path: ObjectPath) -> list[bool]:
    """Return whether each part has a wildcard. In a web address, "?" starts the query."""
    return [glob.has_magic(part.partition("?")[0] if "://" in path.key else part) for part in path.parts]
