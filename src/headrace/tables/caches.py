"""Copies a source to memory or to a folder, where `cache=` asks for it. Any record of a copy can be read alone."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import BudgetError, OutputError
from headrace.storage.byte_source import ByteSources, byte_source
from headrace.storage.local import replacing
from headrace.storage.objects.retries import StorageError
from headrace.tables.blocks import batch_overhead
from headrace.tables.data import LoadableStore, RecordData
from headrace.tables.dictionary_types import with_wide_dictionaries
from headrace.tables.mapping import MappedFiles
from headrace.tables.record_format import RecordFiles, format_named
from headrace.tables.rows import ArrowRows
from headrace.units import format_size

CACHE_PREFIX = "headrace-cache-"  # A copy that `cache=` made is never taken for more data.
_CACHE_FORMAT = f"{CACHE_PREFIX}1"  # Part of each copy's name, so another version makes its own.


def in_memory(data: RecordData, name: str, room: int) -> RecordData:
    """Return a copy of the records in memory, unless it would take more than `room` bytes."""

    def checked(size: int) -> int:
        if size > room:
            raise BudgetError(
                f'With cache="memory", {name} takes {format_size(size)} or more, and the budget has room for '
                f'{format_size(max(0, room))}. Pass a larger memory=, fewer columns=, or cache="FOLDER".'
            )
        return size

    if isinstance(data.store, LoadableStore):
        held = checked(data.store_bytes)
        data = replace(data, store=data.store.loaded(), sources=ByteSources())
    else:
        batches, held, overhead = [], 0, batch_overhead(data.schema)
        decoding = data.blocks.readers.decoding if data.blocks else 0
        checked(decoding)
        for batch in data.batches():
            batches.append(batch)
            held += batch.get_total_buffer_size() + overhead
            checked(held + decoding)
        rows = ArrowRows(data.schema, batches, lambda _: name)
        data = replace(RecordData.of_rows(rows, MappedFiles(), ByteSources(), bare=data.bare), notes=data.notes)
    return replace(data, held=held, notes=[*data.notes, f"{name} is cached in memory, in {format_size(held)}."])


def copied_files(files: RecordFiles, folder: Path, key: str) -> RecordFiles:
    """Return copies of the files in the folder, for a format that can read any record alone as it is.

    `key` changes with the source. Processes that race each write a whole copy, and one of them stays.
    """
    copies = []
    for number, path in enumerate(files.paths):
        copies.append(copy := folder / f"{_CACHE_FORMAT}-{key}-{number}{path.suffix.lower()}")
        if not copy.exists():
            with _making(copy) as temporary:
                byte_source(path).copy_to(temporary)
    return RecordFiles(files.format, tuple(copies), files.columns)


def arrow_copy(
    open_source: Callable[[], RecordData], folder: Path, key: str, name: str, budget: OpenBudget
) -> RecordFiles:
    """Return an uncompressed Arrow copy of a source in the folder. The source is opened only to make the copy."""
    if not (copy := folder / f"{_CACHE_FORMAT}-{key}.arrow").exists():
        data = open_source()
        budget.need(data.blocks.readers.decoding if data.blocks else 0, f"Decoding a block of {name}")
        # A stream, unlike a file, can change its dictionaries.
        schema = with_wide_dictionaries(data.schema)
        with _making(copy) as temporary, pa.ipc.new_stream(str(temporary), schema) as writer:
            for batch in data.batches():
                writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=schema))
        budget.held = 0
    return RecordFiles(format_named("arrow"), (copy,))


@contextlib.contextmanager
def _making(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=True) as temporary:
            yield temporary
    except StorageError:
        raise
    except OSError as error:
        raise OutputError(
            f"Cannot write the cache {path}: {error.strerror or error}. Choose another folder."
        ) from error
