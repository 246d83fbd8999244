"""What a record format provides, how a file's format is told, and the files of one source."""

import abc
import contextlib
import copy
import functools
import importlib
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.sources import IndexedSource, Rows, StreamSource
from headrace.errors import InputError, UsageError
from headrace.storage.byte_source import ByteSource, ByteSources, byte_source, byte_sources
from headrace.storage.compression import COMPRESSIONS
from headrace.system.plugins import plugin_kind, registered
from headrace.tables.blocks import UncountedBlocks
from headrace.tables.data import RecordData
from headrace.tables.partitions import Partitions
from headrace.tables.read_options import ReadOptions

HEAD_BYTES = 64
_AFTER_SUFFIX = re.compile(rf"(-\d+-of-\d+)?({'|'.join(map(re.escape, COMPRESSIONS))})?$")
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_COLUMN_BYTES = 1200  # Our own objects for each column: its name, its field and its forms.


@plugin_kind
class RecordFormat(abc.ABC):
    """A kind of file that `headrace.records` can read. Subclass it, and decorate the class with `register`.

    Headrace finds the files, unpacks those that end in .gz, .zst, .bz2 or .xz, and joins their rows. The class is made
    with no arguments, and must be picklable.
    """

    name: str
    """A short word for it, such as "fasta"."""
    suffixes: tuple[str, ...]
    """How its files' names end, in lower case, such as (".fasta", ".fa")."""
    magic: tuple[bytes, ...] = ()
    """How its files begin, within 64 bytes. With this, a file that is named outright may have any suffix."""
    unpacks = False
    """Whether `open` takes a compressed file as it is. Otherwise that is first unpacked into a temporary file."""
    thread_safe = False
    """Whether several threads may read one `IndexedSource` of it at once. Otherwise each worker gets its own copy."""
    is_archive = False
    """Whether its files may hold anything, so that in a folder they are the data only where nothing else is."""

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.name

    def has_name(self, name: str) -> bool:
        """Return whether a file of this name has the format. A shard's number and a compression's suffix may follow."""
        return _AFTER_SUFFIX.sub("", name.lower(), 1).endswith(self.suffixes)

    @abc.abstractmethod
    def open(self, source: ByteSource) -> IndexedSource | StreamSource:
        """Return one file's rows. Raise `headrace.InputError`, with the file's name, if it is damaged."""

    def align(self, sources: Sequence[Any], columns: Sequence[str] | None) -> Sequence[IndexedSource | StreamSource]:
        """Return the sources to read in place of those that `open` gave for all the files.

        Override it to give every row the same columns, or to read only `columns`, which is None for all.
        """
        return sources


class TableFormat(RecordFormat):
    """A format that can also open all the files of a source together, so that one kernel gathers from any of them.

    The built-in formats are of this kind. They give Arrow's columns, and declare the memory that decoding takes.
    """

    bare = False
    """Whether a record is the value of its one column, and no dict."""
    cached_as_is = False
    """Whether `cache="FOLDER"` copies its files, rather than its rows to an Arrow file."""
    takes: tuple[str, ...] = ()
    """The fields of `ReadOptions` that it acts on."""
    options = ReadOptions()

    def with_options(self, options: ReadOptions) -> Self:
        other = copy.copy(self)
        other.options = options
        return other

    def with_companions(self, paths: Sequence[Path]) -> Sequence[Path]:
        """Return the files with those that they cannot be read without, such as an index."""
        return paths

    def as_tokens(self, paths: Sequence[Path], column: object) -> tuple["TableFormat", bool] | None:
        """Return the format in which `pack` finds the files' documents, and whether they are one run of tokens."""
        return None if self.bare else (self, False)

    def open_uncounted(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> UncountedBlocks | None:
        """Open the files for reading in order alone, or return None if `open_table` is as quick or is needed."""
        return None

    def has_name(self, name: str) -> bool:
        """Return whether a file of this name has the format. Anything may follow a dash, as in x.ar-00003."""
        return f".{name.lower().rpartition('.')[2].partition('-')[0]}" in self.suffixes and "." in name

    @abc.abstractmethod
    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        """Open the chosen columns of all the files, on up to so many threads and within the budget."""

    def open(self, source: ByteSource) -> IndexedSource | StreamSource:
        data = self.open_table(ByteSources([source]), None, 1, OpenBudget())
        return (_StoredRecords if data.store else _BlockRecords)(self, source, data)


class _OneFile:
    """One file of a `TableFormat`. A copy opens the file again."""

    def __init__(self, format: TableFormat, source: ByteSource, data: RecordData) -> None:
        self._format, self._source, self._data = format, source, data

    def __reduce__(self) -> tuple[object, ...]:
        return self._format.open, (self._source,)

    def identity(self) -> object:
        size = self._source.size
        offsets = (max(0, size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return [size, zlib.crc32(b"".join(self._source.read(offset, _SAMPLE_BYTES) for offset in offsets))]


class _StoredRecords(_OneFile):
    def __len__(self) -> int:
        return self._data.length

    def read(self, indices: Sequence[int]) -> Rows:
        assert self._data.store
        self._data.mapping.check()
        return self._data.store.values(np.array(indices, np.int64))


class _BlockRecords(_OneFile):
    """A file's blocks as a stream. Each is a split, and a state is the number of its rows that have been read."""

    def splits(self) -> range:
        assert self._data.blocks
        return range(len(self._data.blocks.counts))

    def read(self, split: int, state: int | None) -> Iterator[tuple[Rows, int]]:
        assert self._data.blocks
        done, stop = state or 0, 0
        with contextlib.closing(self._data.blocks.read(split)) as batches:
            for batch in batches:
                if (stop := stop + batch.num_rows) > done:
                    rest = batch.slice(max(0, batch.num_rows - (stop - done)))
                    yield (rest.column(0).to_pylist() if self._data.bare else rest), stop


@dataclass(frozen=True)
class RecordFiles:
    """The files of one source, in order, with their format."""

    format: RecordFormat
    paths: tuple[Path, ...]
    columns: Sequence[str] | None = None
    """The columns that a saved data set was set to show."""
    notes: tuple[str, ...] = ()
    partitions: Partitions | None = None

    def __str__(self) -> str:
        more = f" and {len(self.paths) - 1:,} more" * (len(self.paths) > 1)
        return f"{self.paths[0].name}{more}" if self.paths else "no files"

    def open(
        self, columns: Sequence[str] | None = None, threads: int = 1, budget: OpenBudget | None = None
    ) -> RecordData:
        """Open them all together, which only a `TableFormat` can do."""
        assert isinstance(self.format, TableFormat)
        budget = budget or OpenBudget()
        columns, partitions = columns or self.columns, self.partitions
        stored = partitions.stored(columns) if partitions else columns
        data = self.format.open_table(byte_sources(self.paths), stored, threads, budget)
        if data.length and data.schema is not None and not len(data.schema):
            raise InputError(
                f"{self.paths[0]} has rows, but no columns or keys, so there is nothing to read. Leave it out."
            )
        if data.schema:
            budget.hold(_COLUMN_BYTES * len(data.schema), f"Opening {self.paths[0]}, of {len(data.schema):,} columns,")
        data = partitions.added_to(data, columns) if partitions else data
        return replace(data, notes=[*self.notes, *data.sources.notes, *data.notes])

    def open_uncounted(self, columns: Sequence[str] | None, threads: int, budget: OpenBudget) -> UncountedBlocks | None:
        """Open them for reading in order alone, if that saves a pass over them."""
        assert isinstance(self.format, TableFormat)
        columns, partitions = columns or self.columns, self.partitions
        stored = partitions.stored(columns) if partitions else columns
        blocks = self.format.open_uncounted(byte_sources(self.paths), stored, threads, budget)
        return partitions.added_to_uncounted(blocks, columns) if partitions and blocks else blocks

    def settings(self) -> list[object]:
        """Return JSON for whatever decides the rows besides the files' content. It is empty where nothing does."""
        stated = self.format.options.stated() if isinstance(self.format, TableFormat) else {}
        named = format_by_name(self.paths[0]) if self.paths else None
        is_usual = not named or named.name == self.format.name or bool(self.format.magic)
        return [
            each
            for each in (stated, not is_usual and self.format.name, self.partitions and self.partitions.values)
            if each
        ]


def formats() -> Iterator[RecordFormat]:
    """Yield the built-in formats, and then the registered ones. Only those need a search of the packages."""
    yield from _built_in()
    yield from map(_instance, registered(RecordFormat))


@functools.cache
def _instance(plugin: type[RecordFormat]) -> RecordFormat:
    if not (isinstance(getattr(plugin, "name", None), str) and isinstance(getattr(plugin, "suffixes", None), tuple)):
        raise UsageError(f'{plugin.__name__} needs a name and a tuple of suffixes, such as "fasta" and (".fa",).')
    return plugin()


@functools.cache
def _built_in() -> Sequence[RecordFormat]:
    """Return the built-in formats. They rest on this layer as a plug-in does, and so are loaded by name."""
    built_in: Sequence[RecordFormat] = importlib.import_module("headrace.formats").BUILT_IN
    return built_in


def format_named(name: str) -> RecordFormat:
    """Return the format with this name or suffix."""
    wanted = str(name).lower().lstrip(".")
    if found := next((each for each in formats() if wanted == each.name or f".{wanted}" in each.suffixes), None):
        return found
    raise UsageError(f"format is {name!r}. Give one of: {', '.join(each.name for each in formats())}.")


def format_by_name(path: Path) -> RecordFormat | None:
    """Return the format that a file's name says it has, if any."""
    name = path.name
    return next((each for each in formats() if each.has_name(name)), None)


def format_of(path: Path) -> RecordFormat:
    """Return a file's format, as its first bytes tell it, or else its name. A format with no magic goes by name."""
    try:
        if not path.is_file() and path.exists():
            raise InputError(f"{path} is not an ordinary file, and records are read in place. Save it to a file first.")
        head = byte_source(path).read(0, HEAD_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    named = format_by_name(path)
    if named and (not named.magic or head.startswith(named.magic)):
        return named
    if found := next((each for each in formats() if head.startswith(each.magic)), named):
        return found
    raise InputError(
        f"{path} is not {format_titles()}. Text files are known by their names, such as x.jsonl or x.csv.gz. "
        "For another name, pass format= (--format)."
    )


def format_titles() -> str:
    """Return the known formats in words, for a message."""
    *others, last = (each.title for each in formats())
    return f"{', '.join(others)} or {last}"
