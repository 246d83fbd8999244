"""What a record format provides, how a file's format is told, and the files of one source."""

import abc
import functools
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSources, byte_source, byte_sources
from headrace.tables.data import RecordData

HEAD_BYTES = 64
_COLUMN_BYTES = 1200  # Our own objects for each column: its name, its field and its forms.


class TableFormat(abc.ABC):
    """A format that opens all the files of a source together, so that one kernel call can gather from any of them."""

    name: str
    title: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    bare = False
    """Whether a record is the value of its one column, and no dict."""
    cached_as_is = False
    """Whether `cache="FOLDER"` copies its files, rather than its rows to an Arrow file."""

    def has_name(self, name: str) -> bool:
        """Return whether a file of this name has the format. A shard's number may follow, as in x.ar-00003-of-00016."""
        return f".{name.lower().rpartition('.')[2].partition('-')[0]}" in self.suffixes and "." in name

    @abc.abstractmethod
    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        """Open the chosen columns of all the files, on up to so many threads and within the budget."""


@dataclass(frozen=True)
class RecordFiles:
    """The files of one source, in order, with their format."""

    format: TableFormat
    paths: tuple[Path, ...]
    columns: Sequence[str] | None = None
    """Those that a saved data set was set to show."""
    notes: tuple[str, ...] = ()

    def open(
        self, columns: Sequence[str] | None = None, threads: int = 1, budget: OpenBudget | None = None
    ) -> RecordData:
        budget = budget or OpenBudget()
        data = self.format.open_table(byte_sources(self.paths), columns or self.columns, threads, budget)
        if data.length and data.schema is not None and not len(data.schema):
            raise InputError(
                f"{self.paths[0]} has rows, but no columns or keys, so there is nothing to read. Leave it out."
            )
        if data.schema:
            budget.hold(_COLUMN_BYTES * len(data.schema), f"Opening {self.paths[0]}, of {len(data.schema):,} columns,")
        return replace(data, notes=[*self.notes, *data.sources.notes, *data.notes])


def formats() -> Iterator[TableFormat]:
    """Yield every known format."""
    yield from _built_in()


@functools.cache
def _built_in() -> Sequence[TableFormat]:
    """Return the built-in formats. They rest on this layer as a plug-in does, and so are loaded by name."""
    built_in: Sequence[TableFormat] = importlib.import_module("headrace.formats").BUILT_IN
    return built_in


def format_named(name: str) -> TableFormat:
    return next(each for each in formats() if each.name == name)


def format_by_name(path: Path) -> TableFormat | None:
    """Return the format that a file's name says it has, if any."""
    name = path.name
    return next((each for each in formats() if each.has_name(name)), None)


def format_of(path: Path) -> TableFormat:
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
        f"{path} is not {format_titles()}. Text files are known by their names, such as x.jsonl or x.csv.gz."
    )


def format_titles() -> str:
    """Return the known formats in words, for a message."""
    *others, last = (each.title for each in formats())
    return f"{', '.join(others)} or {last}"
