"""Compressed chunks that wait in files of their own, since their place in one file is known only at the end."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from headrace.storage import revalidation
from headrace.storage.local import sync_path, write_whole


class StagedChunks:
    """The folder NAME.chunks in staging, with a file for each task, named by its first sample."""

    def __init__(self, staging: Path, name: str) -> None:
        self._folder, self._durable = staging / f"{name}.chunks", False

    def holds(self, keys: Collection[str]) -> bool:
        return {key.partition("-")[0] for key in keys}.issubset(revalidation.names(self._folder))

    def open(self, *, durable: bool) -> None:
        self._durable = durable
        revalidation.make_folder(self._folder)

    def write(self, start: int, pieces: Iterable[Any]) -> None:
        write_whole(self._folder / str(start), pieces, durable=self._durable)

    def flush(self) -> None:
        sync_path(self._folder)

    def read(self, starts: Iterable[int]) -> Iterator[bytes]:
        revalidation.names(self._folder)  # Other machines have written some of them.
        return ((self._folder / str(start)).read_bytes() for start in starts)
