"""Tells a URL from a path, and shows it without its secrets."""

import os
import re

from headrace.errors import UsageError

_URL = re.compile(r"(?:\w+::)*([A-Za-z][A-Za-z0-9+.-]+)://")  # One letter is a drive.
_THROUGH_PATH = re.compile(r"(s3a?|gc?s|az|abfss?|https?|hf|s?ftp):/", re.IGNORECASE)  # It has lost a slash.


def is_object(path: object) -> bool:
    """Return whether it is an `ObjectPath`, without importing that, since workers must start quickly."""
    return hasattr(type(path), "store")


def is_url(name: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(text := text_of(name)) or _THROUGH_PATH.match(text))


def text_of(name: str | os.PathLike[str]) -> str:
    return str(name) if is_object(name) else os.fsdecode(name)


def split(url: str) -> tuple[str, str]:
    """Return a URL's scheme, and what follows the two slashes."""
    match = _URL.match(url) or _THROUGH_PATH.match(url)
    assert match
    return match[1].lower(), url[match.end() :]


def shown(url: str) -> str:
    """Return a URL without a password, or the query that signs a web address."""
    url = re.sub(r"(:/{1,2})[^/:@]*:[^@]*@", r"\1", url)
    return url.partition("?")[0] if re.search(r"\bhttps?:/", url) else url


def refuse_url(name: str | os.PathLike[str], asker: str, way_out: str = "Name a local path.") -> None:
    """Raise if `name` is a URL, on behalf of what needs a file system and would take the scheme for a folder."""
    if is_url(name):
        raise UsageError(f"{shown(text_of(name))} is a URL, and {asker} needs a mounted file system. {way_out}")
