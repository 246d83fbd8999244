"""Reads files of transposed chunks, whose layout is not documented, through the official library."""

import os
import threading
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.system.extras import need

_KEPT_OPEN = 64
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"


def official(purpose: str) -> Any:
    return need("array_record.python.array_record_module", "arrayrecord", purpose)


def require(path: Path) -> Any:
    return official(f"{path} has transposed chunks. Reading them")


class OfficialReaders:
    """The readers that were used last, which are kept since opening one reads its file's whole index."""

    def __init__(self) -> None:
        self._readers: dict[Path, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return OfficialReaders, ()

    def read(self, path: Path, length: int, records: list[int]) -> list[bytes]:
        """Return the records with these ascending numbers, from a file that holds `length`."""
        try:
            reader = self._reader(path)
            if not reader.ok() or reader.num_records() != length:
                reader.close()  # Raises the cause, where it has one.
                raise RuntimeError("the official reader does not find its records")
            found: list[bytes] = reader.read(records)
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            with self._lock:
                self._readers.pop(path, None)
            raise InputError(
                f"{path} is damaged among records {records[0]:,} to {records[-1]:,}: {error}. "
                "Copy the file again, or write it anew."
            ) from error
        return found

    def _reader(self, path: Path) -> Any:
        with self._lock:
            reader = self._readers.pop(path, None)
            if reader is None:
                reader = require(path).ArrayRecordReader(os.fsencode(path), _RANDOM_ACCESS, file_reader_buffer_size=1)
            self._readers[path] = reader
            if len(self._readers) > _KEPT_OPEN:
                del self._readers[next(iter(self._readers))]
            return reader
