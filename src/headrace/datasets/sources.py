"""The two protocols by which anyone's rows enter a pipeline, and the adapters that give them to a plan.

An `IndexedSource` can read any row by its number, so it is shuffled and sharded exactly. A `StreamSource` can only read
on from a place, so it is shuffled through a window. Both are public, in `headrace.extend`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.datasets import content_digests
from headrace.datasets.items import SequenceSource
from headrace.datasets.logical_plan import Opened, Request, RowTypes, SourceReader, SplitSource
from headrace.errors import InputError, UsageError

if TYPE_CHECKING:
    import pyarrow as pa

Rows: TypeAlias = "Sequence[Any] | pa.RecordBatch | pa.Table"  # Arrow's rows become dicts.


class IndexedSource(Protocol):
    """Rows that can be read in any order. Pass one to `headrace.items`.

    Each worker gets a copy of it, so open a file or a connection on first use. It may also have `files`, the paths that
    it reads: a write then never replaces them, and both writes and loaders' states notice when they change.
    """

    def __len__(self) -> int:
        """Return the number of rows."""

    def read(self, indices: Sequence[int]) -> Rows:
        """Return one row for each index, in the same order. Indices may be in any order."""

    def identity(self) -> object:
        """Return JSON values that change when the rows do. Leave out folders and times, so that data may be moved."""


class StreamSource(Protocol):
    """Rows that can only be read in order, in one or more independent splits. Pass one to `headrace.stream`.

    It may also have `files`, as an `IndexedSource` may, and a `set_epoch(epoch)`, which is called before `read`.
    """

    def splits(self) -> Sequence[Any]:
        """Return one object for each part that can be read by itself, such as a file, always in the same order."""

    def read(self, split: Any, state: Any) -> Iterator[tuple[Rows, Any]]:
        """Yield a split's rows in chunks, each with the state from which reading would go on after it.

        A state is a few JSON values, such as a byte offset, and None is the split's start. Several splits are read at
        once, and one split's chunks may be asked for from different threads in turn. Rows must be the same each time,
        and be new objects. A chunk should hold up to about 1 MB.
        """

    def identity(self) -> object:
        """Return JSON values that change when the rows do. Leave out folders and times, so that data may be moved."""


def is_stream_source(value: object) -> bool:
    return _has_methods(value, "splits", "read")


def is_indexed_source(value: object) -> bool:
    return _has_methods(value, "__len__", "read") and not _has_methods(value, "__getitem__")


def adapted(source: IndexedSource | StreamSource) -> "IndexedAdapter | StreamAdapter":
    """Return a source of either kind as a plan's source."""
    if is_stream_source(source):
        return StreamAdapter(cast(StreamSource, source))
    return IndexedAdapter(cast(IndexedSource, source))


def as_list(rows: Rows) -> list[Any]:
    """Return what a source has read as a list of rows."""
    if hasattr(rows, "to_pylist"):
        return cast(list[Any], rows.to_pylist())
    if isinstance(rows, Mapping | str | bytes) or hasattr(rows, "columns"):  # A loop would give names or letters.
        raise UsageError(
            f"A source's read gave a {type(rows).__name__} in place of a list of rows. Give [row, ...], or "
            "pyarrow.table(columns). A stream yields ([row, ...], state)."
        )
    return list(rows)


def chunks_of(source: StreamSource, split: Any, state: Any) -> Iterator[tuple[list[Any], Any]]:
    """Yield a split's chunks from a state on, each as a list of rows and the state after it."""
    for chunk in source.read(split, state):
        if not isinstance(chunk, tuple | list) or len(chunk) != 2:
            raise UsageError(f"{type(source).__name__}.read gave {chunk!r:.60}. Yield pairs: ([row, ...], state).")
        yield as_list(chunk[0]), chunk[1]


def require_identity(source: object) -> None:
    if not _has_methods(source, "identity"):
        raise UsageError(
            f"A {type(source).__name__} has no identity(), by which a resumed job recognises its rows. "
            "Add one that returns JSON values, such as the data's name and version."
        )


class _Adapter:
    """What a plan asks of any source, answered from a source's `identity` and `files`."""

    layout = None
    row_types = RowTypes()

    def __init__(self, source: IndexedSource | StreamSource) -> None:
        require_identity(source)
        self._described = source

    @property
    def files(self) -> Sequence[Path]:
        return [Path(path) if isinstance(path, str) else path for path in getattr(self._described, "files", ())]

    def open(self, cpus: int, memory: int) -> Opened:
        return Opened()

    def likeness(self) -> object:
        return self._described.identity()

    def contents(self, *, files: bool) -> dict[str, str]:
        return content_digests.of_files(self.files) if files and self.files else {}

    def identity(self) -> object:
        try:
            return [self._described.identity(), [file_identity(path) for path in self.files]]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


class IndexedAdapter(_Adapter):
    """An `IndexedSource` as a plan's source. It is read as a data set with `__getitems__` is."""

    fallible = True

    def __init__(self, source: IndexedSource) -> None:
        super().__init__(source)
        self._rows = _IndexedRows(source)

    def __repr__(self) -> str:
        return f"items({type(self._described).__name__} of {self.length:,})"

    @property
    def length(self) -> int:
        return len(self._rows)

    def reader(self, request: Request) -> SourceReader:
        return SequenceSource(self._rows).reader(request)

    def rows(self) -> "_IndexedRows":
        return self._rows

    def likeness(self) -> object:
        return [self.length, super().likeness()]


class _IndexedRows:
    def __init__(self, source: IndexedSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if len(rows := as_list(self._source.read(indices))) != len(indices):
            raise InputError(f"{type(self._source).__name__}.read gave {len(rows)} rows for {len(indices)} indices.")
        return rows


class StreamAdapter(_Adapter, SplitSource):
    """A `StreamSource` as a plan's source."""

    def __init__(self, source: StreamSource) -> None:
        super().__init__(source)
        self._source = source

    def __repr__(self) -> str:
        return f"stream({type(self._source).__name__})"

    @functools.cached_property
    def _splits(self) -> list[Any]:
        return list(self._source.splits())

    @property
    def length(self) -> int:
        return len(self._splits)

    def read(self, split: int, state: Any, epoch: int) -> Iterator[tuple[list[Any], Any]]:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)
        yield from chunks_of(self._source, self._splits[split], state)

    def likeness(self) -> object:
        return [self.length, super().likeness()]


def _has_methods(value: object, *names: str) -> bool:
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in names)
