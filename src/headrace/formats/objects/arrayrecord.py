"""ArrayRecord's chunks, fetched by ranges."""

import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np

from headrace.formats.arrayrecord.index import read_index
from headrace.formats.arrayrecord.layout import Bytes, Table
from headrace.formats.arrayrecord.reader import ArrayRecordFiles
from headrace.storage.objects.remote import Remote
from headrace.storage.objects.spans import RangeRead
from headrace.storage.objects.store import concurrently
from headrace.storage.scratch import scratch_folder


def open_array_record(remote: Remote) -> ArrayRecordFiles:
    indexes = concurrently(read_index, remote.paths)
    if not any(index.transposed for index in indexes):
        return ArrayRecordFiles(remote.paths, indexes, _Fetcher(remote))
    folder = Path(tempfile.mkdtemp(prefix="headrace-", dir=scratch_folder()))
    try:
        copies = [folder / f"{number}-{path.name}" for number, path in enumerate(remote.paths)]
        for path, copy in zip(remote.paths, copies, strict=True):
            remote.download(path, copy)
        files = ArrayRecordFiles(copies, indexes)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
    remote.notes.append(remote.copy_note("transposed chunks can only be read from a file", "all of it"))
    remote.is_local = True
    return files


class _Fetcher:
    handicap = None

    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def fetch(self, chunks: Table, runs: int = 1, room: Bytes | None = None) -> Bytes:
        size = chunks[-1]["at"] + chunks[-1]["span"]
        raw = room[:size] if room is not None and size <= len(room) else np.empty(size, np.uint8)
        file, position, at, span = (chunks[name].astype(np.int64) for name in ("file", "position", "at", "span"))
        joined = (np.diff(file) == 0) & (np.diff(position) == span[:-1]) & (np.diff(at) == span[:-1])
        firsts = np.flatnonzero(~np.concatenate([[False], joined]))
        pieces = np.column_stack([file[firsts], position[firsts], at[firsts], np.add.reduceat(span, firsts)]).tolist()
        paths, into = self._remote.paths, raw.data
        self._remote.ranges.read(
            [RangeRead(paths[number], start, into[to : to + n]) for number, start, to, n in pieces]
        )
        return raw

    def check(self, number: int) -> None:
        """Every request does."""
