"""An object, or a prefix, that stands in for a `Path`, so that finding, journals and sidecars are written once.

It has those of `Path`'s methods that make sense without renames and appends. A folder exists while an object lies
under it. It is no file name: `os.fspath` raises, so nothing can take it for a local folder called "s3:".
"""

import errno
import fnmatch
import functools
import glob
import io
import os
import posixpath
import stat
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NoReturn

from headrace.errors import UsageError
from headrace.storage.objects import clients
from headrace.storage.objects.clients import Address
from headrace.storage.objects.ranges import Ranges
from headrace.storage.objects.retries import ABSENT, failure
from headrace.storage.objects.spans import RangeRead
from headrace.storage.objects.store import AT_ONCE, Entry, ObjectStore, concurrently
from headrace.storage.urls import is_url, split, text_of

_LikePath = Path if TYPE_CHECKING else object  # Its insides differ in each version of Python, so none is inherited.


def locate(name: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Path:
    """Return a URL as an `ObjectPath`, and anything else as an absolute path."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise UsageError('storage_options must be a dict of options for fsspec, such as {"anon": True}.')
    if isinstance(name, ObjectPath):
        return name
    if not is_url(text := text_of(name)):
        return Path(os.path.expanduser(text)).absolute()
    if (parts := split(text))[0] == "file":
        return Path("/", parts[1].removeprefix("localhost/"))
    address, key = clients.parse(text, storage_options or {})
    return ObjectPath(_Client(address), key)


def resolved(path: Path) -> Path:
    """Return where a path's links point, even if that is nowhere yet."""
    return path if isinstance(path, ObjectPath) else Path(os.path.realpath(path))


def pinned(path: Path) -> Path:
    """Return a path in object storage as one look finds it now, and any other as it is."""
    return path.pinned() if isinstance(path, ObjectPath) else path


class _Client:
    """A store's client, which connects on first use, and again in another process."""

    def __init__(self, address: Address) -> None:
        self.address, self.place = address, address.place()
        self._connected: tuple[int, ObjectStore] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Client, (self.address,)

    @property
    def store(self) -> ObjectStore:
        if not self._connected or self._connected[0] != os.getpid():
            self._connected = os.getpid(), clients.connect(self.address)
        return self._connected[1]


class _Snapshot:
    """Every object at or under `root`, as one listing saw them."""

    def __init__(self, root: str, entries: dict[str, Entry]) -> None:
        self.root, self.entries = root, entries

    def covers(self, key: str) -> bool:
        return key == self.root or key.startswith(f"{self.root}/")

    @functools.cached_property
    def folders(self) -> dict[str, set[str]]:
        """The names in each."""
        folders: dict[str, set[str]] = {}
        for key in self.entries:
            while key != self.root:
                key, _, name = key.rpartition("/")
                if name in (names := folders.setdefault(key, set())):
                    break
                names.add(name)
        return folders


class ObjectPath(_LikePath):  # type: ignore[valid-type,misc]
    """The path of an object, or of a prefix.

    One that came from a listing, or from `pinned`, keeps what was seen: it answers without a request, and its ranges
    are of that version of the object, or an error.
    """

    def __init__(self, client: _Client, key: str, seen: _Snapshot | None = None, ranges: Ranges | None = None) -> None:
        self._client, self.key, self._ranges = client, key, ranges
        self._seen = seen if seen and seen.covers(key) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectPath, (self._client, self.key, self._seen)

    def __fspath__(self) -> NoReturn:
        raise UsageError(f"{self} is in object storage, and this needs a mounted file system. Name a local path.")

    def __str__(self) -> str:
        return self.store.url(self.key)

    def __repr__(self) -> str:
        return f"ObjectPath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectPath) and self.key == other.key and self._place == other._place

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Any) -> bool:
        """Compare as paths sort, which is not as their texts do."""
        return self.parts < tuple(other.parts)

    def __truediv__(self, name: Any) -> "ObjectPath":
        return self._at(f"{self.key}/{name}")

    @property
    def store(self) -> ObjectStore:
        return self._client.store

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.key.split("/"))

    @property
    def name(self) -> str:
        return (str(self) if "://" in self.key else self.key).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "ObjectPath":
        above, slash, _ = self.key.rpartition("/")
        return self._at(above) if slash and not above.endswith(":/") else self

    @property
    def parents(self) -> list["ObjectPath"]:
        return [] if (parent := self.parent) is self else [parent, *parent.parents]

    def with_name(self, name: str) -> "ObjectPath":
        if self.parent is self:
            raise UsageError(f"{self} is a whole bucket. Name something in it.")
        return self.parent / name

    def with_suffix(self, suffix: str) -> "ObjectPath":
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: Any) -> bool:
        inside = isinstance(other, ObjectPath) and f"{self.key}/".startswith(f"{other.key}/")
        return inside and self._place == other._place

    def relative_to(self, other: Any) -> PurePosixPath:
        return PurePosixPath(*self.parts[len(other.parts) :])

    def absolute(self) -> "ObjectPath":
        return self

    def resolve(self) -> "ObjectPath":
        """Return it without "//", "." and "..", which some stores take as a file system does, and others as a name."""
        return self if "://" in self.key else self._at(posixpath.normpath(self.key))

    def samefile(self, other: Any) -> bool:
        return bool(self == other)

    def is_absolute(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def entry(self) -> Entry | None:
        return self._seen.entries.get(self.key) if self._seen else self.store.entry(self.key)

    def is_file(self) -> bool:
        return self.entry() is not None

    def is_dir(self) -> bool:
        return self.key in self._seen.folders if self._seen else bool(self.store.listing(self.key, deep=True, enough=1))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> os.stat_result:
        """Return an object's status. Its version stands for the inode, and for the parts of a second."""
        if not (entry := self.entry()):
            raise failure(str(self), ABSENT)
        mark, seconds = zlib.crc32(entry.version.encode()), entry.modified
        times = {f"st_{each}time_ns": seconds * 10**9 + mark % 10**9 for each in "amc"}
        return os.stat_result((stat.S_IFREG, mark, 0, 1, 0, 0, entry.size, seconds, seconds, seconds), times)

    def pinned(self) -> "ObjectPath":
        """Return this object, or all that lies under this prefix, as it is now.

        Paths that are made from it know that too.
        """
        if self._seen:
            return self
        try:
            if entry := self.store.entry(self.key):
                return self._known(self.key, entry)
        except OSError as error:
            if error.errno != errno.EACCES or not self.is_dir():  # What lies under a prefix may be all that is allowed.
                raise
        found = self.store.listing(self.key, deep=True)
        return self._with(self.key, {f"{self.key}/{name}": entry for name, entry in found.items() if entry})

    def beside(self, names: Sequence[str]) -> list["ObjectPath"]:
        """Return what has these names in its folder, pinned. Many are found in one listing."""
        paths = [self.with_name(name) for name in names]
        if len(paths) > AT_ONCE and not self.parent._seen:
            listed = {path.key: path for path in self.parent.iterdir()}
            paths = [listed.get(each.key) or self._with(each.key, {}) for each in paths]
        return concurrently(ObjectPath.pinned, paths)

    def objects(self) -> list["ObjectPath"]:
        """Return the object itself if it is one, or else all that lie under it, however deep."""
        seen = self.pinned()._seen
        assert seen
        if self.key in seen.entries:
            return [self._known(self.key, seen.entries[self.key])]
        keys = (key for key in seen.entries if key.startswith(f"{self.key}/"))
        return [ObjectPath(self._client, key, seen) for key in keys]

    def iterdir(self) -> Iterator["ObjectPath"]:
        if self._seen:
            return (self / name for name in sorted(self._seen.folders.get(self.key, ())))
        found = self.store.listing(self.key, deep=False).items()
        return (self._known(f"{self.key}/{name}", entry) if entry else self / name for name, entry in found if name)

    def glob(self, pattern: str, *, hidden: bool = True) -> Iterator["ObjectPath"]:
        """Yield the matches. Without `hidden`, a wildcard passes over names that start with a dot, as in a shell."""
        return iter(self._matching(pattern.split("/"), hidden))

    def rglob(self, pattern: str) -> Iterator["ObjectPath"]:
        return self.glob(f"**/{pattern}")

    def through(self, ranges: Ranges) -> "ObjectPath":
        """Return the same object, with its ranges read by these."""
        return ObjectPath(self._client, self.key, self._seen, ranges)

    def read_bytes(self) -> bytes:
        if self._seen and not self.entry():
            raise failure(str(self), ABSENT)
        return self.store.read(self.key)

    def open(self, mode: str = "rb") -> Any:
        """Open it. With "wb" this is a context manager, and the object appears whole if its block ends well."""
        return self.store.writing(self.key) if mode == "wb" else ObjectFile(self.pinned(), self._ranges or Ranges())

    def write_bytes(self, content: Any) -> int:
        self.store.write(self.key, content := bytes(content))
        return len(content)

    def unlink(self, missing_ok: bool = True) -> None:
        self.store.delete([self.key])

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing, since a folder needs no making."""

    def rmdir(self) -> None:
        self.store.remove_folder(self.key)

    @property
    def _place(self) -> tuple[str, str]:
        return self._client.place

    def _at(self, key: str) -> "ObjectPath":
        return ObjectPath(self._client, key, self._seen)

    def _known(self, key: str, entry: Entry) -> "ObjectPath":
        return self._with(key, {key: entry})

    def _with(self, key: str, entries: dict[str, Entry]) -> "ObjectPath":
        return ObjectPath(self._client, key, _Snapshot(key, entries))

    def _matching(self, parts: Sequence[str], hidden: bool) -> list["ObjectPath"]:
        if not parts:
            return [self]
        first, *rest = parts
        if not glob.has_magic(first):
            return (self / first)._matching(rest, hidden) if rest or (self / first).exists() else []
        here = self.pinned() if first == "**" else self
        inside = [each for each in here.iterdir() if hidden or first[0] == "." or each.name[:1] != "."]
        if first == "**":
            deeper = (found for each in inside if each.is_dir() for found in each._matching(parts, hidden))
            return [*here._matching(rest or ["*"], hidden), *deeper]
        inside = [each for each in inside if fnmatch.fnmatchcase(each.name, first)]
        if not rest:
            return inside
        return [each for found in concurrently(lambda path: path._matching(rest, hidden), inside) for each in found]


class ObjectFile(io.RawIOBase):
    """An open object. A read is a request unless it was foreseen. `failure` outlasts a library's rewording."""

    def __init__(self, path: ObjectPath, ranges: Ranges) -> None:
        self._path, self._ranges, self._size, self._position = path, ranges, path.stat().st_size, 0
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        self._position += (size := self.read_into(buffer, self._position))
        return size

    def read_into(self, buffer: Any, offset: int) -> int:
        """Fill `buffer` from `offset` on, unless the object ends first, and return the number of bytes read."""
        if not (size := max(0, min(memoryview(buffer).nbytes, self._size - offset))):
            return 0
        try:
            self._ranges.read([RangeRead(self._path, offset, memoryview(buffer).cast("B")[:size])])
        except OSError as error:
            self.failure = error
            raise
        return size
