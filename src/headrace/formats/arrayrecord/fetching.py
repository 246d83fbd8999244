"""Reads chunks from many files, of which none stays open. Each of three ways leaves what it cannot do to the next.

1. Small scattered chunks are copied from mappings, many with one call, for as long as they are in the page cache.
2. A kernel reads the others, and lets storage fetch all that are cold at once.
3. Python reads the rest. That is the portable way, and the one in which a failure comes with its cause.

Only the operating system touches the mappings, so a file that is cut short gives an error and never SIGBUS.
"""

import os
from collections.abc import Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.formats.arrayrecord.layout import STAMP, Bytes, Integers, Table, unreadable
from headrace.formats.arrayrecord.primitives import address, call, kernel, prefetch, word
from headrace.jit.compiler import inline
from headrace.storage import scattered_reads
from headrace.storage.byte_source import ByteSources
from headrace.storage.local import File
from headrace.storage.scattered_reads import MAJOR_FAULTS, USAGE_WORDS

_CALLS = scattered_reads.calls()
LIBC = np.array(_CALLS or [], np.int64)
_OPEN, _CLOSE, _PREAD, _PREADV2, _ADVISE, _COPY, _USAGE, _READ_ONLY, _NO_WAIT, _RANDOM, _WILL_NEED, _THREAD = range(12)
_LONGEST_READ = 1 << 30
SMALL = 1 << 14  # From this size on, a call for each piece costs little.
_AT_ONCE = 128  # Chunks in one copy.
_PREFETCHED = 1024  # Bytes of each.


class Fetcher:
    """A reader of chunks from local files, in the three ways."""

    def __init__(self, paths: Sequence[Path], files: Table) -> None:
        self._paths, self._files = paths, files
        names = [os.fsencode(path) + b"\0" for path in paths]
        self._names = np.frombuffer(b"".join(names), np.uint8).copy()
        files["name"] = [*accumulate(map(len, names), initial=0)][:-1]
        self._mappings = scattered_reads.FileBeginnings(paths, (files["stamp_at"] + STAMP).tolist()) if _CALLS else None
        self.handicap = self._mappings.refusal if self._mappings else "the faster ways need 64-bit Linux"

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self._paths, self._files)

    def fetch(self, chunks: Table, runs: int = 1, room: Bytes | None = None) -> Bytes:
        """Return the chunks' bytes, each at its `at`, in `room` if they fit there.

        The chunks are in the files' order, and lie in `runs` unbroken stretches.
        """
        size = chunks[-1]["at"] + chunks[-1]["span"]
        raw = room[:size] if room is not None and size <= len(room) else np.empty(size, np.uint8)
        done = 0
        if runs > 1 and len(raw) < runs * SMALL and (mapped := self.mapped()) is not None:
            vectors, usage = np.empty(4 * _AT_ONCE + 2, np.int64), np.empty(USAGE_WORDS, np.int64)
            done = _copy(LIBC, os.getpid(), mapped, self._files, chunks, raw, vectors, usage)
        if done == len(chunks):
            return raw
        chunks = chunks[done:]
        if not _CALLS or _read(LIBC, self._names, self._files, chunks, raw, np.empty(2, np.int64)):
            left = chunks[chunks["fetched"] == 0][["file", "position", "span", "at"]].tolist()
            for number, pieces in groupby(left, lambda piece: piece[0]):
                self._read_plainly(number, [piece[1:] for piece in pieces], raw)
        return raw

    def mapped(self) -> Integers | None:
        """Return the files' addresses, where the system can copy from them."""
        return self._mappings.addresses() if self._mappings and not self.handicap else None

    def check(self, number: int) -> None:
        """Raise unless the file is still the one that was indexed."""
        self._read_plainly(number, [], np.empty(0, np.uint8))

    def _read_plainly(self, number: int, pieces: list[tuple[int, int, int]], raw: Bytes) -> None:
        path, stamp = self._paths[number], np.zeros(1, np.int64)
        runs: list[list[int]] = []
        for position, span, at in pieces:
            if runs and position - runs[-1][0] == runs[-1][1] == at - runs[-1][2]:
                runs[-1][1] += span
            else:
                runs.append([position, span, at])
        try:
            with File(path) as file:
                file.read_into(stamp, int(self._files[number]["stamp_at"]))
                same = stamp[0] == self._files[number]["stamp"]
                if same and all(file.read_into(raw[at : at + span], position) == span for position, span, at in runs):
                    return
            size = path.stat().st_size
        except OSError as error:
            raise unreadable(path, error) from error
        raise InputError(
            f"{path} has been cut short or replaced since it was opened: it now holds {size:,} bytes, and its index "
            f"is no longer at byte {int(self._files[number]['stamp_at']):,}. Run again once nothing writes to it."
        )


class RangeFetcher:
    """A reader of chunks from sources that the system cannot open by name. Neighbours share a request."""

    handicap = None

    def __init__(self, sources: ByteSources) -> None:
        self._sources = sources

    def fetch(self, chunks: Table, runs: int = 1, room: Bytes | None = None) -> Bytes:
        size = chunks[-1]["at"] + chunks[-1]["span"]
        raw = room[:size] if room is not None and size <= len(room) else np.empty(size, np.uint8)
        file, position, at, span = (chunks[name].astype(np.int64) for name in ("file", "position", "at", "span"))
        joined = (np.diff(file) == 0) & (np.diff(position) == span[:-1]) & (np.diff(at) == span[:-1])
        firsts = np.flatnonzero(~np.concatenate([[False], joined]))
        pieces = np.column_stack([file[firsts], position[firsts], at[firsts], np.add.reduceat(span, firsts)]).tolist()
        self._sources.read_many(
            (self._sources[number], start, raw.data[to : to + n]) for number, start, to, n in pieces
        )
        return raw

    def mapped(self) -> None:
        return None

    def check(self, number: int) -> None:
        """Do nothing, since every request checks the version."""


@kernel
def _read(libc: Integers, names: Bytes, files: Table, chunks: Table, raw: Bytes, scratch: Integers) -> int:
    """Read chunks and mark them, and return the number left.

    The first pass takes what is in the page cache, and asks for exactly the rest, which storage can then fetch all at
    once. The second waits for it.
    """
    left = len(chunks)
    for waiting in range(2):
        start = 0
        while left and start < len(chunks):
            stop, missing = start, False
            while stop < len(chunks) and chunks[stop]["file"] == chunks[start]["file"]:
                missing |= chunks[stop]["fetched"] == 0
                stop += 1
            file: Any = files[chunks[start]["file"]]
            first, start = start, stop
            if not missing:
                continue
            descriptor = np.int32(call(libc[_OPEN], address(names, file.name), libc[_READ_ONLY], 0, 0, 0, 0))
            if descriptor < 0:
                return left
            call(libc[_ADVISE], descriptor, 0, 0, libc[_RANDOM], 0, 0)
            got = call(libc[_PREAD], descriptor, address(scratch, 0), STAMP, file.stamp_at, 0, 0)
            same, cached = got == STAMP and scratch[0] == file.stamp, True
            while same and first < stop:
                chunk: Any = chunks[first]
                size, last = chunk.span, first + 1
                while last < stop and chunks[last]["position"] == chunk.position + size and size < _LONGEST_READ:
                    size += chunks[last]["span"]
                    last += 1
                got = 0
                if chunk.fetched:
                    pass
                elif waiting:
                    got = call(libc[_PREAD], descriptor, address(raw, chunk.at), size, chunk.position, 0, 0)
                else:
                    if cached:  # Some file systems never say yes, so one refusal is enough.
                        scratch[0], scratch[1] = address(raw, chunk.at), size
                        got = call(
                            libc[_PREADV2], descriptor, address(scratch, 0), 1, chunk.position, libc[_NO_WAIT], 0
                        )
                        cached = got == size
                    if not cached:
                        call(libc[_ADVISE], descriptor, chunk.position, size, libc[_WILL_NEED], 0, 0)
                if got == size:
                    left -= last - first
                    for i in range(first, last):
                        chunks[i]["fetched"] = 1
                first = last
            call(libc[_CLOSE], descriptor, 0, 0, 0, 0, 0)
    return left


@inline
def major_faults(libc: Integers, usage: Integers) -> Any:
    call(libc[_USAGE], libc[_THREAD], address(usage, 0), 0, 0, 0, 0)
    return usage[MAJOR_FAULTS]


@inline
def expect(start: int, size: int) -> None:
    """Tell the processor that the memory at this address will soon be copied."""
    for line in range(start & -64, start + min(size, _PREFETCHED), 64):
        prefetch(line)


@inline
def copied(libc: Integers, process: int, vectors: Integers, used: int, target: int, size: int) -> Any:
    """Return whether all of `vectors[2:used]`, which are pairs of an address and a length, came to the address
    `target`.
    """
    vectors[0], vectors[1] = target, size
    return call(libc[_COPY], process, address(vectors, 16), used // 2 - 1, address(vectors, 0), 1, 0) == size


@kernel
def _copy(
    libc: Integers,
    process: int,
    mapped: Integers,
    files: Table,
    chunks: Table,
    raw: Bytes,
    vectors: Integers,
    usage: Integers,
) -> int:
    """Give the number of chunks copied. It stops once it has had to wait for storage, so it begins with few.

    In `raw` they must follow one another, with room for its stamp before each file's first.
    """
    faults, done, step = major_faults(libc, usage), 0, 1
    while done < len(chunks):
        stop, used, size = min(done + step, len(chunks)), 2, 0
        for i in range(done, stop):
            chunk: Any = chunks[i]
            base = mapped[chunk.file]
            if not base:
                return done
            if i == 0 or chunk.file != chunks[i - 1]["file"]:
                vectors[used], vectors[used + 1] = base + files[chunk.file]["stamp_at"], STAMP
                prefetch(vectors[used])
                used, size = used + 2, size + STAMP
            vectors[used], vectors[used + 1] = base + chunk.position, chunk.span
            used, size = used + 2, size + chunk.span
            expect(base + chunk.position, chunk.span)
        at = chunks[stop - 1]["at"] + chunks[stop - 1]["span"] - size
        if not copied(libc, process, vectors, used, address(raw, at), size):
            return done
        for i in range(done, stop):
            chunk = chunks[i]
            if i == 0 or chunk.file != chunks[i - 1]["file"]:
                if word(raw, chunk.at - STAMP) != files[chunk.file]["stamp"]:
                    return i
        done, step = stop, min(2 * step, _AT_ONCE)
        if major_faults(libc, usage) != faults:
            break
    return done
