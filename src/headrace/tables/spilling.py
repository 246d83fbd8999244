"""Keeps decoded rows in temporary files, for a shuffle whose windows would crowd out the rest of a run."""

import tempfile
import threading
import weakref
from collections.abc import Iterable

import pyarrow as pa

from headrace.errors import OutputError
from headrace.storage.mmap_advice import drop_pages


class Spill:
    """Mapped files in one folder. A file has no name, and goes when the last of its batches does."""

    def __init__(self, folder: str, schema: pa.Schema) -> None:
        self._folder, self._schema = folder, schema
        self._maps: weakref.WeakValueDictionary[int, pa.Buffer] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def keep(self, batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
        """Return equal batches that lie in a file."""
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                with pa.ipc.new_stream(file, self._schema) as writer:
                    for batch in batches:
                        writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=self._schema))
                file.flush()
                with pa.memory_map(f"/dev/fd/{file.fileno()}") as opened:  # Python's own map would keep a descriptor.
                    mapped = opened.read_buffer()
        except OSError as error:
            raise OutputError(
                f"Cannot keep a shuffle's window in {self._folder}: {error.strerror or error}. "
                "Set TMPDIR to a larger disk, or pass a larger memory=."
            ) from error
        with self._lock:
            self._maps[mapped.address] = mapped
        # Through this view the batches keep `mapped` itself alive, and not only the memory that it stands for.
        return list(pa.ipc.open_stream(pa.foreign_buffer(mapped.address, mapped.size, mapped)))

    def drop_pages(self) -> None:
        """Leave the pages that were read to the system's cache, so that the process does not seem to hold them."""
        with self._lock:
            maps = list(self._maps.values())
        drop_pages((each.address, each.size) for each in maps)
