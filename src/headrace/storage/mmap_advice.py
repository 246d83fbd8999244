"""Tells the system how mapped files will be read. Where it cannot be told, reading is only slower when cold."""

import contextlib
import mmap
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from headrace.system import libc

Region = tuple[int, int]  # An address and a size.


def expect_reads(regions: Iterable[Region], *, scattered: bool) -> None:
    """Scattered reads fetch one page each. Otherwise the system reads far ahead of every fault."""
    _advise(regions, "MADV_RANDOM" if scattered else "MADV_NORMAL")


def fetch(regions: Iterable[Region]) -> None:
    """Starts reading all of them at once, and does not wait."""
    _advise(regions, "MADV_WILLNEED")


def drop_pages(regions: Iterable[Region]) -> None:
    """Unmap the pages of these mapped files until they are next read. Any other memory would lose its content."""
    _advise(regions, "MADV_DONTNEED")


def _advise(regions: Iterable[Region], advice: str) -> None:
    if hasattr(mmap, advice):
        call, code = libc.typed().madvise, getattr(mmap, advice)
        for address, size in regions:
            if size:
                call(address - address % mmap.PAGESIZE, size + address % mmap.PAGESIZE, code)


def pages_fetched() -> int:
    """From storage, for this thread so far."""
    if sys.platform != "linux":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return max(usage.ru_majflt, 0) + usage.ru_inblock * 512 // mmap.PAGESIZE


def regions_of(paths: Collection[Path]) -> list[Region]:
    """Where another library has mapped these files."""
    mapped = mapped_files() if paths else {}
    return [region for name in {os.fsencode(path.resolve()) for path in paths} for region in mapped.get(name, ())]


def mapped_files() -> dict[bytes, list[Region]]:
    """By their real paths. One that has been removed is no longer listed under its own."""
    found: dict[bytes, list[Region]] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, *rest = line.split(maxsplit=5)
            start, stop = (int(each, 16) for each in span.split(b"-"))
            found.setdefault(rest[-1], []).append((start, stop - start))
    return found
