"""Identifies the installed packages that a job's code comes from."""

import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

from headrace.engine.code import is_library, is_standard


class _Release(NamedTuple):
    version: str
    from_index: bool  # Its version then stands for its code.


def is_installed(module: str) -> bool:
    """Return whether a module belongs to a package that is neither Python, Headrace nor the user's loose files."""
    top = str(module).partition(".")[0]
    if top in sys.stdlib_module_names or top in ("headrace", "__main__") or not (place := _place_of(top)):
        return False
    return is_library(str(place)) and not is_standard(str(place))


def is_users_package(module: str) -> bool:
    """Return whether a module was installed from a folder or a repository, so that it can change within a version."""
    return is_installed(module) and not _release_of(module).from_index


def files_of(module: str) -> list[Path]:
    """Return the source files that count for a module: its own or, in a user's package, all of the package's."""
    if not (place := _place_of(module.partition(".")[0])):
        return []
    if not place.is_dir():
        return [place]
    if not _release_of(module).from_index:
        return sorted(place.rglob("*.py"))
    inner = place.joinpath(*module.split(".")[1:])
    return [file for file in (inner.with_suffix(".py"), inner / "__init__.py") if file.is_file()]


def package_digest(module: str) -> str:
    """Return a digest of the version of a module's package, and of the source files that count for it."""
    content = hashlib.sha256(_release_of(module).version.encode())
    for file in files_of(module):
        content.update(file.read_bytes() if file.suffix == ".py" else b"")  # Binaries differ for each Python.
    return content.hexdigest()[:16]


def _place_of(top: str) -> Path | None:
    """Return a top-level module's file or folder, without importing it."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    places = [*(spec.submodule_search_locations or ()), *[spec.origin] * spec.has_location] if spec else []
    return Path(places[0]) if places and places[0] else None


def _release_of(module: str) -> _Release:
    top = module.partition(".")[0]
    if not (place := _place_of(top)) or not place.parent.is_dir():
        return _Release("", from_index=True)
    return _release_in(str(place.parent), top, place.name, os.stat(place.parent).st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _release_in(site: str, top: str, entry: str, _installed_at: int) -> _Release:
    from importlib.metadata import distributions

    # Most packages are named as their module is. Reading every package's list of files is the slow way.
    found = list(distributions(name=top, path=[site])) or [
        each
        for each in distributions(path=[site])
        if any(f"\n{entry}{end}" in f"\n{each.read_text('RECORD')}" for end in "/,")
        or top in (each.read_text("top_level.txt") or "").split()
    ]
    direct = any(
        each.read_text("direct_url.json") and "conda" not in str(each.read_text("INSTALLER")) for each in found
    )
    return _Release(" ".join(sorted(str(each.version) for each in found)), from_index=bool(found) and not direct)
