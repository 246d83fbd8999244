"""Writes an ArrayRecord file through the official library."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.errors import InputError, OutputError, UsageError
from headrace.formats.arrayrecord.index import read_index
from headrace.formats.arrayrecord.transposed import official
from headrace.storage.byte_source import byte_source


def write_array_record(path: Path, batches: Iterable[list[bytes]], *, options: str = "group_size:1") -> None:
    """Write the records with the official writer's `options`. A failure leaves no file, which would look finished."""
    library = official("Writing ArrayRecord")
    path = path.absolute()
    path.open("wb").close()  # The library's errors have no number.
    try:
        try:
            with _as_output_error(path):
                writer = library.ArrayRecordWriter(os.fsencode(path), options)
        except ValueError as error:
            raise UsageError(f"ArrayRecord's writer does not accept the options {options!r}: {error}") from error
        written = 0
        try:
            for batch in batches:
                if odd := [record for record in batch if not isinstance(record, bytes)]:
                    raise UsageError(
                        f"An ArrayRecord file holds bytes, not {type(odd[0]).__name__}. Encode them first."
                    )
                with _as_output_error(path):
                    for record in batch:
                        writer.write(record)
                written += len(batch)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                writer.close()
            raise
        with _as_output_error(path):
            writer.close()
            # The library writes in the background, and this does not rest on its reporting each failure there.
            if (found := read_index(byte_source(path)).length) != written:
                raise RuntimeError(f"it holds {found:,} of the {written:,} records")
    except BaseException:
        path.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def _as_output_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, InputError) as error:
        for number in errno.errorcode:  # The library gives only the system's words.
            if f"failed: {os.strerror(number)};" in str(error):
                raise OSError(number, os.strerror(number), str(path)) from error
        raise OutputError(f"{path} could not be written: {error}") from error
