"""The conformance suite of `RecordFormat`. Give it a file of up to a few thousand rows."""

import contextlib
import io
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import cloudpickle

from headrace.datasets.sources import IndexedSource, StreamSource, as_list, is_indexed_source, is_stream_source
from headrace.errors import InputError
from headrace.extend.testing.sources import check_indexed_source, check_stream_source
from headrace.storage.byte_source import ByteReader, ByteSource, byte_source
from headrace.tables.record_format import RecordFormat


def check_record_format(format: RecordFormat, path: Path | str, rows: Sequence[Any]) -> None:
    """Raise `AssertionError` unless `format` reads exactly `rows` from the file, wherever its bytes lie."""
    path = Path(path)
    _require(not isinstance(format, type), "Pass an instance of the format, and not its class.")
    _require(bool(format.name and format.suffixes), "A format needs a name and at least one suffix.")
    _require(isinstance(format.suffixes, tuple), 'Write the suffixes as a tuple, as in (".fasta",).')
    for suffix in format.suffixes:
        is_sound = format.has_name(f"data{suffix}") and suffix == suffix.lower() and not suffix.isalnum()
        _require(is_sound, f'Write {suffix!r} as in ".fasta".')
    _require(format.has_name(path.name), f"The name {path.name} does not end in one of the format's suffixes.")
    _require(not format.has_name("notes.unrelated"), "The format claims a name that is not its own.")
    content = path.read_bytes()
    _require(not format.magic or content.startswith(format.magic), f"{path.name} does not start with the magic.")
    format = pickle.loads(cloudpickle.dumps(format))

    sources = [format.open(byte_source(path))]
    try:
        sources.append(format.open(_BytesInMemory(path.name, content)))  # These stand for object storage.
    except FileNotFoundError as error:
        raise AssertionError("The format opens source.path. Read the source, or open source.local_copy().") from error
    for source in sources:
        if is_stream_source(source):
            check_stream_source(cast(StreamSource, source), rows)
        else:
            _require(is_indexed_source(source), f"open gives a {type(source).__name__}, which is no kind of source.")
            check_indexed_source(cast(IndexedSource, source), rows)
    with tempfile.TemporaryDirectory() as folder:
        moved = format.open(byte_source(Path(shutil.copy(path, folder))))
        identities = [source.identity() for source in (*sources, moved)]
        _require(identities[1:] == identities[:-1], "The identity depends on where the file lies, or on its time.")
        for size in {1, len(content) // 2, len(content) - 1}:
            (cut := Path(folder, f"cut-{size}-{path.name}")).write_bytes(content[:size])
            _check_cut(format, cut)


def _check_cut(format: RecordFormat, path: Path) -> None:
    """Check that a file that was cut short either reads, where the format cannot tell, or is refused by name."""
    try:
        source = format.open(byte_source(path))
        if is_stream_source(source):
            stream = cast(StreamSource, source)
            for split in stream.splits():
                list(stream.read(split, None))
        elif length := len(indexed := cast(IndexedSource, source)):
            as_list(indexed.read(range(length)))
    except InputError as error:
        _require(path.name in str(error), f"The error for a file that is cut short does not name it: {error}")
    except Exception as error:
        raise AssertionError(f"A file that is cut short gives {error!r}. Raise InputError, naming the file.") from error


class _MemoryReader(io.BytesIO):
    def read_into(self, buffer: Any, offset: int) -> int:
        self.seek(offset)
        return self.readinto(buffer)


class _BytesInMemory(ByteSource):
    def __init__(self, name: str, content: bytes) -> None:
        self.path, self._content = Path("in memory", name), content

    def version(self) -> tuple[int, int, int, int]:
        return len(self._content), 0, 0, 0

    @contextlib.contextmanager
    def open(self) -> Iterator[ByteReader]:
        yield _MemoryReader(self._content)

    def may_wait(self, offset: int) -> bool:
        return False

    def copy_to(self, target: Path) -> None:
        target.write_bytes(self._content)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
