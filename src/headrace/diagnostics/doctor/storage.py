"""Times a folder's storage. Writes count until they are synced, and reads bypass this machine's cache.

The scratch file loses its name as soon as it is open, so that not even a kill leaves it behind.
"""

import contextlib
import errno
import functools
import itertools
import mmap
import os
import random
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from headrace.storage.local import PAGE, DirectFile, File, file_system, is_remote
from headrace.system.limits import memory_limit

WRITERS, READERS = 4, 16
_BLOCK_BYTES = 1 << 20
_MOST_BYTES = 1 << 30
_LEAST_BYTES = WRITERS * _BLOCK_BYTES
_FILES_LOOKED_AT = 2000

Measurements = Iterator[dict[str, Any]]


def measure_storage(scratch: Path, seconds: float) -> Measurements:
    """Yield the figures of the folder that `scratch` would be in, as each is learnt."""
    folder = scratch.parent
    try:
        if not stat.S_ISDIR(folder.stat().st_mode):
            yield {"refused": "is not a folder"}
            return
    except OSError as error:
        yield {"refused": "does not exist" if isinstance(error, FileNotFoundError) else f"fails: {error.strerror}"}
        return
    kind, free = file_system(folder), shutil.disk_usage(folder).free
    yield {"file_system": kind, "remote": is_remote(kind), "free_bytes": free}
    if not seconds:
        return
    # Other jobs are writing too, and a file system in memory takes the job's.
    room = min(_MOST_BYTES, free // 4, memory_limit().amount // 4) // _BLOCK_BYTES * _BLOCK_BYTES
    try:
        if free < 4 * _LEAST_BYTES and os.access(folder, os.W_OK):
            raise OSError(errno.ENOSPC, "too little space is free")
        yield from _with_scratch(scratch, max(room, _LEAST_BYTES), seconds)
    except OSError as error:
        yield {"problem": f"it cannot be written to: {error.strerror}"}
        if largest := _largest_file(folder):
            yield {"read_from": str(largest[1])}
            with File(largest[1]) as file:
                yield from _reads(file, min(largest[0], _MOST_BYTES), seconds)


def _with_scratch(path: Path, room: int, seconds: float) -> Measurements:
    with contextlib.ExitStack() as stack:
        file, direct = stack.enter_context(File(path, write=True)), stack.enter_context(DirectFile(path))
        with contextlib.suppress(PermissionError):  # Windows keeps an open file's name. The parent removes it.
            path.unlink()
        block, pool = mmap.mmap(-1, _BLOCK_BYTES), stack.enter_context(ThreadPoolExecutor(WRITERS))
        block.write(os.urandom(_BLOCK_BYTES))  # Storage that compresses would flatter zeros.

        def in_turn(start: int, stop: int, target: File = file) -> None:
            for offset in range(start, stop, _BLOCK_BYTES):
                target.write_at(block, offset)

        def at_once(start: int, stop: int) -> None:
            direct.reserve(stop)
            bounds = [start + (stop - start) * index // WRITERS for index in range(WRITERS + 1)]
            list(pool.map(functools.partial(in_turn, target=direct), bounds, bounds[1:]))

        def mapped(start: int, stop: int) -> None:
            file.reserve(stop)
            with mmap.mmap(file.fileno(), stop - start, offset=start) as view:
                for _ in range(start, stop, _BLOCK_BYTES):
                    view.write(block)
                view.flush()

        size, speed = _write(file, in_turn, room, seconds)
        yield {"sequential_write": speed}
        yield from _reads(file, size, seconds)
        yield {"parallel_write": _write(file, at_once, room, seconds)[1]}
        # Last, since running out of space under a mapping kills the process.
        yield {"mmap_write": _write(file, mapped, room, seconds)[1]}


def _write(file: File, fill: Callable[[int, int], None], room: int, seconds: float) -> tuple[int, float]:
    """Return the bytes written, and their rate.

    It syncs in growing rounds, since a cache would take minutes' worth of writes in a second.
    """
    file.resize(0)
    file.sync()
    started, done, step = time.perf_counter(), 0, _LEAST_BYTES
    while True:
        fill(done, done + step)
        file.sync()
        done, taken = done + step, time.perf_counter() - started
        step = int(min(3 * done, room - done, done / taken * (seconds - taken))) // _LEAST_BYTES * _LEAST_BYTES
        if step <= 0:
            return done, done / taken


def _reads(file: File, size: int, seconds: float) -> Measurements:
    def rate(offsets: Iterator[int], length: int, threads: int) -> float:
        def read(_: int) -> int:
            buffer, reads = bytearray(length), 0
            for offset in offsets:  # Each is taken once, so none is found in the cache.
                reads += bool(file.read_into(buffer, offset))
                if time.perf_counter() > started + seconds:
                    break
            return reads

        file.drop_cached(size, read_ahead=length > PAGE)
        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(read, range(threads))) / (time.perf_counter() - started)

    yield {"reads_cached": not file.drop_cached(size, read_ahead=True)}
    yield {
        "sequential_read": _BLOCK_BYTES * rate(iter(range(0, size - _BLOCK_BYTES + 1, _BLOCK_BYTES)), _BLOCK_BYTES, 1)
    }
    pages = range(0, size - PAGE + 1, PAGE)
    shuffled = random.Random(0).sample(pages, min(len(pages), 100_000))
    yield {"random_reads": rate(iter(shuffled), PAGE, 1)}
    yield {"parallel_random_reads": rate(reversed(shuffled), PAGE, READERS)}


def _largest_file(folder: Path) -> tuple[int, Path] | None:
    """Return the size and path of the largest of the first files found on this file system, if it can be timed."""
    found, device, deadline = [], folder.stat().st_dev, time.monotonic() + 1
    paths = (Path(parent, name) for parent, folders, names in os.walk(folder) for name in (*names, *folders))
    for path in itertools.islice(paths, _FILES_LOOKED_AT):
        with contextlib.suppress(OSError):
            facts = path.lstat()
            if stat.S_ISREG(facts.st_mode) and facts.st_dev == device and os.access(path, os.R_OK):
                found.append((facts.st_size, path))
        if time.monotonic() > deadline:
            break
    return largest if found and (largest := max(found))[0] >= _BLOCK_BYTES else None
