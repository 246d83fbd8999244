"""Keeps what is slow to make again, such as kernels, from run to run. The install itself is never written to."""

import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

from headrace.errors import warn
from headrace.storage.local import replace_file

_SEAL = hashlib.sha256().digest_size


@functools.cache
def cache_folder() -> Path | None:
    """Return the first usable of `HEADRACE_CACHE_DIR`, the user's cache folder and a private temporary folder."""
    chosen = os.environ.get("HEADRACE_CACHE_DIR")
    preferred = Path(chosen) if chosen else _user_cache() / "headrace"
    if preferred.is_absolute() or chosen:
        if _writable(preferred):
            return preferred.absolute()
    private = _private_temporary_folder()
    outcome = f"kept in {private} instead" if private else "compiled again in every run"
    warn(f"{preferred} cannot be written, so kernels are {outcome}. Set HEADRACE_CACHE_DIR to a folder of your own.")
    return private


def read_entry(path: Path, made_from: bytes = b"") -> bytes | None:
    """Return an entry, or None if it is absent or damaged, or was written with another `made_from`."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    entry = content[_SEAL:]
    return entry if content[:_SEAL] == hashlib.sha256(made_from + entry).digest() else None


def write_entry(path: Path, entry: bytes, what: str, made_from: bytes = b"") -> None:
    """Write an entry, unsynced, since `read_entry` notices damage. `what` names it in a warning, as "A kernel"."""
    try:
        replace_file(path, hashlib.sha256(made_from + entry).digest() + entry, durable=False)
    except OSError as error:
        message = f"{what} could not be kept in {path.parent} ({error.strerror}), so the next run makes it again."
        warn(message)


def _user_cache() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~"))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def _private_temporary_folder() -> Path | None:
    user = os.getuid() if hasattr(os, "getuid") else None
    try:
        folder = Path(tempfile.gettempdir()) / f"headrace-cache-{user}"
        if not _writable(folder):
            return None
        status = folder.lstat()
    except OSError:
        return None
    # The cache holds code that we will run, so nobody else may be able to put files there.
    return folder if user is None or (status.st_uid == user and not status.st_mode & 0o022) else None


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
