"""Positional reads and writes, syncing, and what kind of file system a path is on."""

import contextlib
import ctypes
import errno
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from headrace.storage.urls import is_object, split
from headrace.system import libc

_NETWORK = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "afs", "9p", "fuse"),
    *("gfs2", "ocfs2", "pvfs2", "cvfs", "dvs", "virtiofs", "vboxsf"),
)
_WRITE_AND_WAIT = 7  # SYNC_FILE_RANGE_WAIT_BEFORE | WRITE | WAIT_AFTER
_FLUSH_BYTES = 24 << 20

PAGE = 4096


def file_system(path: Path) -> str:
    """Return the type of a path's file system, such as "ext4" or "nfs4". The path need not exist."""
    if is_object(path):
        return f"{split(str(path))[0]}://"
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return "smb" if path.drive.startswith("\\\\") else "unknown"
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # A later mount hides an earlier one.
    return "smb" if "remote" in deepest.opts.split(",") else deepest.fstype


def is_remote(kind: str) -> bool:
    """Return whether each call to this type of file system may wait for a server."""
    return kind.lower().startswith(_NETWORK) or kind.endswith("://")


class File:
    """An open file that many threads read or write at once, each at its own offset.

    Where a file may also be read, NFS fetches a page from the server before it writes a part of it.
    """

    def __init__(self, path: Path, *, write: bool = False, read: bool = True) -> None:
        flags = (os.O_RDWR if read else os.O_WRONLY) | os.O_CREAT if write else os.O_RDONLY
        self._descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666)
        self._cursor = threading.Lock()

    @classmethod
    def of(cls, descriptor: int) -> "File":
        """Return a file that takes the descriptor over."""
        file = cls.__new__(cls)
        file._descriptor, file._cursor = descriptor, threading.Lock()
        return file

    def __enter__(self) -> "File":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def read_into(self, buffer: Any, offset: int) -> int:
        """Fill `buffer`, unless the file ends first. Return the bytes read."""
        view, filled = bytes_of(buffer), 0
        while filled < len(view) and (got := self._read_some(view[filled:], offset + filled)):
            filled += got
        return filled

    def write_at(self, buffer: Any, offset: int) -> None:
        self._write_all(bytes_of(buffer), offset, self._write_some)

    def is_cached(self, offset: int) -> bool:
        """Return whether a read here would return without waiting for storage.

        Return False where the system cannot say.
        """
        try:
            os.preadv(self._descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
        except (OSError, AttributeError, NotImplementedError):
            return False
        return True

    def fileno(self) -> int:
        return self._descriptor

    def drop_cached(self, size: int, *, read_ahead: bool) -> bool:
        """Make the next reads of its first bytes go to the storage, once synced.

        Return False where the system cannot.
        """
        if not hasattr(os, "posix_fadvise"):
            return False
        os.posix_fadvise(self._descriptor, 0, size, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_NORMAL if read_ahead else os.POSIX_FADV_RANDOM)
        return True

    def reserve(self, size: int) -> None:
        """Set the size, and claim the space where that is quick: writes are then faster, and cannot run out."""
        if self.size() == size:  # Doing it again would make a server recall every other client's writes.
            return
        # Not posix_fallocate, which writes to every block where the file system has no such call.
        if size and libc.LINUX and libc.LINUX.fallocate64(self._descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
            if (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(code, os.strerror(code))
        self.resize(size)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def resize(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        getattr(os, "fdatasync", os.fsync)(self._descriptor)

    def _read_some(self, view: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [view], offset)
        with self._cursor, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(view) or 0

    def _write_some(self, view: memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, view, offset)
        with self._cursor:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, view)

    @staticmethod
    def _write_all(view: memoryview, offset: int, write_some: Callable[[memoryview, int], int]) -> None:
        while view:
            written = write_some(view, offset)
            view, offset = view[written:], offset + written


class DirectFile(File):
    """A file for bytes that must reach the disk anyway. Each write waits for it, so `sync` has little left to do.

    Whole pages bypass the page cache on ext4 and XFS, or with `bypass`: that takes no CPU, and no lock on the file.
    """

    def __init__(self, path: Path, *, bypass: bool = False) -> None:
        super().__init__(path, write=True, read=False)
        # A descriptor is told of a failed write-back once only. So writers wait on a second, and `sync` is told too.
        self._second, self._is_direct = -1, False
        try:
            if libc.LINUX and (bypass or file_system(path) in ("ext4", "xfs")):
                with contextlib.suppress(OSError):
                    self._second, self._is_direct = os.open(path, os.O_WRONLY | os.O_DIRECT), True
            if libc.LINUX and not self._is_direct:
                self._second = os.open(path, os.O_WRONLY)
        except BaseException:
            self.close()
            raise
        self._unflushed = 0

    def close(self) -> None:
        descriptor, self._second = self._second, -1
        try:
            super().close()
        finally:
            if descriptor >= 0:
                os.close(descriptor)

    def write_at(self, buffer: Any, offset: int) -> None:
        """Write and sometimes flush.

        A device may take no writes while it empties its cache, so pauses are kept short.
        """
        super().write_at(buffer, offset)
        self._unflushed += memoryview(buffer).nbytes
        if self._is_direct and self._unflushed >= _FLUSH_BYTES:
            self._unflushed = 0
            os.fdatasync(self._second)

    def _can_bypass(self, view: memoryview, offset: int) -> bool:
        if not self._is_direct or view.readonly or not view:
            return False
        return not (ctypes.addressof(ctypes.c_char.from_buffer(view)) | offset | len(view)) % PAGE

    def _write_some(self, view: memoryview, offset: int) -> int:
        if self._can_bypass(view, offset):
            try:
                return os.pwrite(self._second, view, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:  # As when the device's blocks are larger than a page.
                    raise
                self._is_direct = False
        return self._write_cached(view, offset)

    def _write_cached(self, view: memoryview, offset: int) -> int:
        written = super()._write_some(view, offset)
        self._write_back(offset, written)
        return written

    def _write_back(self, offset: int, size: int) -> None:
        start, length = ctypes.c_int64(offset), ctypes.c_int64(size)
        if libc.LINUX and libc.LINUX.sync_file_range(self._second, start, length, _WRITE_AND_WAIT):
            if (code := ctypes.get_errno()) in (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EPERM):
                return
            raise OSError(code, os.strerror(code))


def bytes_of(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")


def write_whole(path: Path, pieces: Iterable[Any], *, durable: bool) -> None:
    """Write a file that another run may be writing too, with the same bytes. So it is never emptied first."""
    if is_object(path):
        path.write_bytes(b"".join(pieces))
        return
    with File(path, write=True, read=False) as file:
        earlier, size = file.size(), 0
        for piece in map(bytes_of, pieces):
            file.write_at(piece, size)
            size += len(piece)
        if earlier > size:
            file.resize(size)
        if durable:
            file.sync()


def path_resolver() -> Callable[[str], str]:
    """Return a `realpath` for very many paths, which follows the links in each folder's path only once."""
    real_folder = functools.lru_cache(1024)(os.path.realpath)

    def real_path(path: str) -> str:
        folder, name = os.path.split(path)
        if name in ("", os.curdir, os.pardir) or os.path.islink(path):
            return os.path.realpath(path)
        return os.path.join(real_folder(folder), name)

    return real_path


def modified_at(path: Path) -> float:
    """Return a file's time in seconds, or infinity where it has none, as when another run has just moved it."""
    try:
        return path.stat().st_mtime if not is_object(path) or path.is_file() else math.inf
    except FileNotFoundError:
        return math.inf


def sync_path(path: Path) -> None:
    """Make a file's bytes, or a folder's names, durable."""
    if is_object(path):  # A store answers a write only once it is durable.
        return
    if not path.is_dir():
        with File(path, write=True) as file:
            file.sync()
        return
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(PermissionError), File(path) as folder:
        try:
            folder.sync()
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[Path]:
    """Give a hidden name to write under. The file gets its own once it is whole, and after a failure is removed."""
    if is_object(path):  # It appears whole by itself.
        yield path
        return
    temporary = path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}")
    try:
        yield temporary
        if durable:
            sync_path(temporary)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def replace_file(path: Path, content: bytes, *, durable: bool) -> None:
    """Replace a file so that readers see the old content or the new, never a part."""
    if is_object(path):
        path.write_bytes(content)
        return
    with replacing(path, durable=False) as temporary, File(temporary, write=True) as file:
        file.write_at(content, 0)
        if durable:
            file.sync()
    if durable:
        sync_path(path.parent)
