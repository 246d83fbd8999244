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
    """Say whether reads are scattered, and so fetch one page each. Otherwise the system reads far ahead."""
    _advise(regions, "MADV_RANDOM" if scattered else "MADV_NORMAL")


def fetch(regions: Iterable[Region]) -> None:
    """Start reading all the regions at once, and do not wait."""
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
    """Return how many pages this thread has fetched from storage so far."""
    if sys.platform != "linux":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return max(usage.ru_majflt, 0) + usage.ru_inblock * 512 // mmap.PAGESIZE


def regions_of(paths: Collection[Path]) -> list[Region]:
    """Return where another library has mapped these files."""
    mapped = mapped_files() if paths else {}
    return [region for name in {os.fsencode(path.resolve()) for path in paths} for region in mapped.get(name, ())]


def mapped_files() -> dict[bytes, list[Region]]:
    """Return this process's mappings by their files' real paths. A removed file is not listed under its own."""
    found: dict[bytes, list[Region]] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, *rest = line.split(maxsplit=5)
            start, stop = (int(each, 16) for each in span.split(b"-"))
            found.setdefault(rest[-1], []).append((start, stop - start))
    return found
