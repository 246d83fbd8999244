"""`SignalSource`: what a reader provides, whether it is built in or comes from another package."""

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.engine.checksums import array_identity
from headrace.errors import UsageError
from headrace.recordings import chunk_cache
from headrace.recordings.metadata import Metadata

_SHARED_CHUNK_ROWS = 8192
_EXCERPT_ROWS = 64


class Clock(NamedTuple):
    """Where a file lies in the run that recorded it. Files of one run that follow on are joined without being asked."""

    run: str
    first_sample: int | None


class SignalSource(abc.ABC):
    """The samples of one unbroken recording, which can be read at any place.

    A subclass sets `metadata` and `files`, and defines `read`. The rest is optional. Headrace calls `read` from several
    threads at once, and pickles the source for other processes and machines.
    """

    metadata: Metadata
    """The rate, the length, the type and the channels, and whatever else is known of them."""
    files: Sequence[Path] = ()
    """Every file that it reads, with the samples' file first. No output may replace one of them."""
    notes: Sequence[str] = ()
    """Sentences that the user is warned with when the recording is opened by its path."""
    scratch_bytes: int = 0
    """The most that one read allocates besides `out`. It counts in the memory budget."""
    chunk_bounds: Sequence[int] | None = None
    """For samples that are stored in compressed chunks: each chunk's first sample, and last the number of samples.

    Headrace then asks only for whole chunks, and decodes each once in a run.
    """
    sync: "SignalSource | None" = None
    """The sync channels, as the channels of another source, if they are stored apart from the samples."""
    sync_columns: Sequence[int] = ()
    """The columns of `out` that hold the sync channels, if they are not the last ones."""
    clock: Clock | None = None
    """Where it lies in its run, if the run may have several files."""
    events: Callable[[], NDArray[Any]] | None = None
    """A function that returns the recording's own events, as `make_events` does, in place of its sync lines' edges."""
    in_memory: bool = False
    """Whether a read is only a copy from memory. If not, outputs that are written together share one reading."""

    @abc.abstractmethod
    def read(self, start: int, stop: int, out: NDArray[Any]) -> None:
        """Fill `out` with the samples from `start` up to `stop`.

        `out` is contiguous, and has the metadata's type. It has a row for each sample, and `columns` columns.
        """

    @property
    def name(self) -> str:
        """What messages and an output's provenance call it."""
        return self.files[0].name if self.files else type(self).__name__

    @property
    def columns(self) -> int:
        """The width of `out`: the channels, and then the sync channels unless `sync` has them."""
        return self.metadata.channels + (0 if self.sync else len(self.metadata.sync_ids))

    @property
    def chunk_rows(self) -> int:
        """The rows of `out` in `read_chunk`, which are by default those of the longest chunk."""
        return int(np.diff(self.chunk_bounds or ()).max(initial=1))

    def read_chunk(self, index: int, out: NDArray[Any]) -> None:
        """Fill the first rows of `out` with one of the chunks that `chunk_bounds` gives. The rest is scratch."""
        assert self.chunk_bounds
        start, stop = self.chunk_bounds[index : index + 2]
        self.read(start, stop, out[: stop - start])

    def identity(self) -> Any:
        """Return JSON that changes whenever the samples do. A write resumes only while it stays the same.

        By default it covers the files, and a few samples that tell apart the streams of one file.
        """
        if not self.files:
            raise UsageError(
                f"{self.name} has no files, so a write cannot tell whether its samples have changed. "
                "Set its files, or define its identity()."
            )
        chunks, middle = SourceChunks(self), self.metadata.samples // 2
        excerpt = np.empty((min(_EXCERPT_ROWS, self.metadata.samples - middle), self.columns), self.metadata.dtype)
        chunks.fill(excerpt, middle)
        return [type(self).__qualname__, *map(file_identity, self.files), array_identity(excerpt)]

    def prepare(self) -> None:  # noqa: B027
        """Import and compile whatever `read` needs, so that the memory budget can take it into account."""

    def may_wait(self) -> bool:
        """Return whether a read is likely to wait for storage, and so deserves threads of its own."""
        return False


@dataclass(frozen=True)
class SourceChunks:
    """A source's rows in the form that the chunk cache holds them. Equal sources share their chunks."""

    source: SignalSource

    def __hash__(self) -> int:
        return hash(self.source) if isinstance(self.source, Hashable) else id(self.source)

    @cached_property
    def columns(self) -> int:
        return self.source.columns

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.metadata.dtype

    @property
    def compressed(self) -> bool:
        return self.source.chunk_bounds is not None

    @property
    def scratch(self) -> int:
        return self.source.scratch_bytes

    @cached_property
    def bounds(self) -> Sequence[int]:
        """The first row of each chunk, and the end. A plain file has chunks only for outputs that share its reading."""
        samples = self.source.metadata.samples
        return self.source.chunk_bounds or [*range(0, samples, self.chunk_rows), samples]

    @cached_property
    def chunk_rows(self) -> int:
        return self.source.chunk_rows if self.compressed else _SHARED_CHUNK_ROWS * min(max(256 // self.columns, 1), 8)

    def decode(self, index: int, into: NDArray[Any]) -> None:
        if self.compressed:
            self.source.read_chunk(index, into)
        else:
            start, stop = self.bounds[index : index + 2]
            self.source.read(start, stop, into[: stop - start])

    def fill(self, rows: NDArray[Any], start: int) -> None:
        """Read these rows, through the run's cache if it holds this source's chunks."""
        if self.compressed or chunk_cache.is_cached(self):
            chunk_cache.fill(self, rows, start)
        else:
            self.source.read(start, start + len(rows), rows)
