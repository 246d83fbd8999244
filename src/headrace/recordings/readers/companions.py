"""Finds the files that belong to a recording by their names, also where IBL has given each a UUID of its own."""

import glob
import re
from pathlib import Path

_UUID = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)


def plain_stem(path: Path) -> str:
    """Return a file's name without its suffix and its UUID."""
    return _UUID.sub("", path.stem)


def companion(path: Path, suffix: str) -> Path:
    """Return the file beside `path` that has the same name and this suffix. It may not exist."""
    if (exact := path.with_suffix(suffix)).exists():
        return exact
    stem = plain_stem(path)
    alike = path.parent.glob(f"{glob.escape(stem)}.*")
    found = [each for each in alike if (plain_stem(each), each.suffix.lower()) == (stem, suffix)]
    return found[0] if len(found) == 1 else exact
