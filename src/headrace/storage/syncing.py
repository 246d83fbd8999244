"""Makes many files durable in little more time than one."""

import contextlib
import ctypes
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from headrace.storage import local
from headrace.system import libc

_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_AT_ONCE = 32


def sync_files(paths: Sequence[str]) -> None:
    """Make files durable. A folder stands for itself and all that is in it."""
    files = [file for path in paths for file in _files_in(path)]
    for start in range(0, len(files), _AT_ONCE):
        with contextlib.ExitStack() as stack:
            # Only Windows needs the right to write, which a saver may have taken away.
            batch = files[start : start + _AT_ONCE]
            opened = [stack.enter_context(local.File(Path(file), write=os.name == "nt")) for file in batch]
            # With all of them on their way, the first commit of the file system's journal covers the rest.
            if libc.LINUX and len(opened) > 1:
                for file in opened:
                    libc.LINUX.sync_file_range(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
            for file in opened:
                file.sync()


def _files_in(path: str) -> Iterator[str]:
    if stat.S_ISLNK(mode := os.lstat(path).st_mode):
        return
    if not stat.S_ISDIR(mode):
        yield path
        return
    for name in os.listdir(path):
        yield from _files_in(os.path.join(path, name))
    local.sync_path(Path(path))
