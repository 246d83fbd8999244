"""The few requests that Headrace makes of a store, for any file system that fsspec knows."""

import contextlib
import datetime
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, TypeVar

from headrace.storage.objects.retries import (
    ABSENT,
    CHANGED,
    CUT,
    NO_RANGES,
    Absent,
    FailureCause,
    RequestRefused,
    failure,
    retried,
)
from headrace.storage.scratch import scratch_folder
from headrace.storage.urls import shown

T = TypeVar("T")
R = TypeVar("R")
Deliver = Callable[[int, bytes], None]  # Takes some bytes and their offset. After a retry, it gets them again.

AT_ONCE = 16
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")
_VERSIONS = ("ETag", "etag", "generation", "blob_id", *_TIMES)


class Entry(NamedTuple):
    size: int
    modified: int  # In whole seconds, since a listing and a header round it differently.
    version: str  # Changes with the content.


def concurrently(function: Callable[[T], R], items: Sequence[T], at_once: int = AT_ONCE) -> list[R]:
    """Map a function that waits for a server, on threads. The first failure, in the items' order, ends it."""
    if min(len(items), at_once) <= 1:
        return [function(item) for item in items]
    pool, results, interrupted = ThreadPoolExecutor(at_once, "headrace-request"), list[R](), False
    try:
        for start in range(0, len(items), 4096):  # A future takes two kilobytes.
            results += pool.map(function, items[start : start + 4096])
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=True)
    return results


class ObjectStore:
    """A store whose keys are paths as its file system spells them. `origin` precedes a key that starts with "/"."""

    def __init__(self, scheme: str, origin: str, options: Mapping[str, Any], system: Any) -> None:
        self.scheme, self.origin, self.options, self.system = scheme, origin, options, system

    def url(self, key: str) -> str:
        return shown(key if "://" in key else f"{self.scheme}://{self.origin}{key if self.origin else key.lstrip('/')}")

    def entry(self, key: str) -> Entry | None:
        """Return an object's size and version, or None if no object has this key."""
        try:
            found = self._ask(key, lambda: self.system.info(key))
        except Absent:
            return None
        if found["type"] != "directory" and found.get("size") is None:
            raise failure(
                self.url(key), FailureCause("its server does not tell its size", "Download it", errno.ENOTSUP)
            )
        return None if found["type"] == "directory" else _entry(found)

    def listing(self, key: str, *, deep: bool, enough: int | None = None) -> dict[str, Entry | None]:
        """Return what lies under `key`, by relative name.

        None is a folder, which only a listing that is not deep has.
        """

        def request() -> list[Any]:
            self.system.invalidate_cache()
            return list(self.system.find(key, detail=True).values() if deep else self.system.ls(key, detail=True))

        try:
            found = self._ask(key, request)
        except Absent:
            return {}
        prefix = f"{key.strip('/')}/".lstrip("/")
        named = ((each["name"].strip("/"), each) for each in found)
        return {
            name[len(prefix) :]: None if each["type"] == "directory" else _entry(each)
            for name, each in named
            if name.startswith(prefix)
        }

    def read(self, key: str) -> bytes:
        return bytes(self._ask(key, lambda: self.system.cat_file(key)))

    def read_range(self, key: str, entry: Entry, start: int, stop: int, deliver: Deliver) -> None:
        """Deliver a range of the object, in the version that `entry` describes."""

        def request() -> None:
            try:
                content = self.system.cat_file(key, start=start, end=stop)
                # fsspec has no conditional read. Asked afterwards, this vouches for the bytes.
                self.system.invalidate_cache(key)
                now = _entry(self.system.info(key))
            except FileNotFoundError:
                raise RequestRefused(CHANGED) from None
            comparable = now.version.partition(" ")[0] == entry.version.partition(" ")[0]
            if now.size != entry.size or (comparable and now.version != entry.version):
                raise RequestRefused(CHANGED)
            if len(content) != stop - start:
                raise RequestRefused(CUT if len(content) < stop - start else NO_RANGES)
            deliver(start, content)

        self._ask(key, request)

    def write(self, key: str, content: bytes) -> None:
        self._making(key, lambda: self.system.pipe_file(key, content))

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[BinaryIO]:
        """Give a file for an object of any size. The object appears when the block ends without an error."""
        with tempfile.TemporaryFile(dir=scratch_folder()) as spool:
            yield spool

            def request() -> None:
                spool.seek(0)
                with self.system.open(key, "wb") as target:
                    shutil.copyfileobj(spool, target)

            self._making(key, request)

    def copy(self, source: str, target: str, size: int) -> None:
        def request() -> None:
            try:
                self.system.cp_file(source, target)
            except NotImplementedError:
                with self.system.open(source, "rb") as old, self.system.open(target, "wb") as new:
                    shutil.copyfileobj(old, new)

        self._making(target, request)

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects. Those that are absent are no error."""

        def delete_one(key: str) -> None:
            with contextlib.suppress(Absent):
                self._ask(key, lambda: self.system.rm_file(key))

        concurrently(delete_one, keys)

    def tidy(self, key: str) -> None:
        """Remove what is left of a folder besides its objects."""
        if not self.listing(key, deep=True):
            with contextlib.suppress(OSError):
                self._ask(key, lambda: self.system.rm(key, recursive=True))

    def remove_folder(self, key: str) -> None:
        """Remove a folder, if the store has real folders and this one is empty."""
        if not self.listing(key, deep=False) and self._ask(key, lambda: self.system.isdir(key)):
            self._ask(key, lambda: self.system.rmdir(key))

    def _making(self, key: str, request: Callable[[], object]) -> None:
        try:
            self._ask(key, request)
        except Absent:  # This store has real folders.
            self._ask(key, lambda: self.system.makedirs(key.rpartition("/")[0], exist_ok=True))
            self._ask(key, request)

    def _ask(self, key: str, request: Callable[[], T]) -> T:
        return retried(request, self.url(key), self._diagnose)

    def _diagnose(self, error: Exception) -> FailureCause:
        status = getattr(error, "status", None) or getattr(error, "code", None)
        if isinstance(error, (FileNotFoundError, NotADirectoryError, IsADirectoryError)):
            # The file system for HTTP calls every failure so.
            cause = error.__cause__
            return self._diagnose(cause) if isinstance(cause, Exception) and not isinstance(cause, KeyError) else ABSENT
        if isinstance(error, PermissionError) or status in (401, 403):
            return FailureCause("access is denied", "Check the credentials, and what they allow", errno.EACCES)
        if isinstance(status, int) and status >= 400:
            passing = status in (408, 429, 500, 502, 503, 504)
            return ABSENT if status == 404 else FailureCause(f"the server answered {status}", passing=passing)
        if isinstance(error, TimeoutError) or "Timeout" in type(error).__name__:
            return FailureCause("no reply came in time", passing=True)
        if isinstance(error, NotImplementedError):
            return FailureCause(f"{self.scheme}:// cannot do that", "Use another kind of storage", errno.ENOTSUP)
        passing = not isinstance(error, (ValueError, TypeError, KeyError, AttributeError))
        way_out = "" if passing else "Check the URL, the endpoint and storage_options="
        return FailureCause(scrubbed(f"{type(error).__name__}: {error}", self.options), way_out, passing=passing)


def scrubbed(text: str, options: Mapping[str, Any]) -> str:
    """Return a library's words, without anything that may be a credential."""
    hidden = ("key", "secret", "token", "pass", "credential", "auth", "string")
    ours = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "FSSPEC_"))}
    for name, value in {**ours, **options}.items():
        if isinstance(value, Mapping):
            text = scrubbed(text, value)
        elif isinstance(value, str) and len(value) > 3 and any(word in str(name).lower() for word in hidden):
            text = text.replace(value, "***")
    return " ".join(map(shown, text.split())).rstrip(".")


def _entry(found: Mapping[str, Any]) -> Entry:
    def first(names: Sequence[str]) -> tuple[str, Any]:
        name = next((name for name in names if found.get(name)), "")
        value = found.get(name)
        return name, value.timestamp() if isinstance(value, datetime.datetime) else value

    modified = first(_TIMES)[1]
    if isinstance(modified, str):
        with contextlib.suppress(ValueError):
            modified = datetime.datetime.fromisoformat(modified).timestamp()
    seconds = int(modified) if isinstance(modified, (int, float)) else 0
    return Entry(found.get("size") or 0, seconds, "{} {}".format(*first(_VERSIONS)))
