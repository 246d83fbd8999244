"""The nodes of a recording's graph: a leaf for each `SignalSource`, and the joins and views above the leaves.

Every node reads into a task's workspace, and declares beforehand how much that takes. A chain of steps is one too.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, UsageError
from headrace.recordings.metadata import Metadata, joined, sample_type
from headrace.recordings.signal_source import Clock, SignalSource, SourceChunks
from headrace.recordings.workspace import Workspace, room


class Rows(NamedTuple):
    """The same times of the channels and of the sync channels. Each row is contiguous."""

    samples: NDArray[Any]
    sync: NDArray[Any]


class PartSpan(NamedTuple):
    """A run of a part's samples, and where it lies in the source that draws on that part."""

    part: "SignalNode"
    first: int  # In the part.
    start: int  # In the whole.
    length: int

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        """Return the rows that lie from `start` to `stop` in the whole."""
        shift = self.first - self.start
        with space.counting((start, stop), shift=shift):
            return self.part.read(start + shift, stop + shift, space)


class SignalNode:
    """Samples that can be read into a workspace, from a source or from other nodes, which are its `parts`."""

    metadata: Metadata
    name: str  # For messages and provenance.
    files: Sequence[Path] = ()  # All that it reads, metadata included. No output may replace them.
    parts: Sequence["SignalNode"] = ()
    notes: Sequence[str] = ()  # What its reader had to warn of.
    tables: Sequence[SourceChunks] = ()  # The stored samples that it reads itself.
    clock: Clock | None = None
    # It returns the source's own `EVENT`s, in its own samples and times. They stand in for the edges of its sync lines.
    events: Callable[[], NDArray[Any]] | None = None
    least_task_rows = 0  # Where shorter reads would mostly be margins.
    foreign: Sequence[str] = ()  # The steps of another library that it runs.

    def room(self, rows: int) -> int:
        """Return the bytes of workspace that `read` takes for that many rows."""
        return rows_room(self.metadata, rows)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        raise NotImplementedError

    def identity(self) -> Any:
        """Return JSON that changes when the samples do."""
        raise NotImplementedError

    def may_wait(self) -> bool:
        """Return whether reading is likely to wait for storage, and so deserves threads of its own."""
        return False

    def prepare(self) -> None:
        """Compile and import whatever `read` needs."""

    def most_unknown_memory(self) -> int | None:
        """Return a generous bound on what a read allocates outside its workspace, or None if there is none."""
        return 0

    def excerpt(self) -> bytes:
        """Return a few samples, if a copy of this node in another process might give others."""
        return b""

    def placements(self) -> Sequence[PartSpan]:
        """Return where the samples of its parts lie among its own. Return none where that cannot be said."""
        is_whole = len(self.parts) == 1 and self.parts[0].metadata.samples == self.metadata.samples
        return [PartSpan(self.parts[0], 0, 0, self.metadata.samples)] if is_whole else []

    def walk(self) -> Iterator["SignalNode"]:
        """Yield the nodes that this one draws on, and then itself."""
        for part in self.parts:
            yield from part.walk()
        yield self


def rows_room(metadata: Metadata, rows: int) -> int:
    return room((rows, metadata.channels), metadata.dtype) + room((rows, len(metadata.sync_ids)), metadata.sync_dtype)


def cut_rows(metadata: Metadata, rows: int, space: Workspace) -> Rows:
    return Rows(
        space.cut((rows, metadata.channels), metadata.dtype),
        space.cut((rows, len(metadata.sync_ids)), metadata.sync_dtype),
    )


class InputNode(SignalNode):
    """A leaf of the graph. It reads a `SignalSource` into the workspace, and sets its sync channels apart."""

    def __init__(self, source: SignalSource) -> None:
        metadata = getattr(source, "metadata", None)
        if not isinstance(metadata, Metadata) or not isinstance(metadata.dtype, np.dtype):
            raise UsageError(f"{type(source).__name__} must set metadata to a Metadata, whose dtype is a numpy.dtype.")
        sample_type(metadata.dtype)
        self.source, self.metadata, self.name, self.files = source, metadata, source.name, source.files
        self.notes, self.clock, self.events = source.notes, source.clock, source.events
        self._samples, self._sync = SourceChunks(source), source.sync and SourceChunks(source.sync)
        self.tables = [] if source.in_memory else [each for each in (self._samples, self._sync) if each]

    def room(self, rows: int) -> int:
        metadata = self.metadata
        sync = room((rows, len(metadata.sync_ids)), metadata.sync_dtype)
        apart = rows_room(metadata, rows) if self.source.sync_columns else sync
        return room((rows, self._samples.columns), metadata.dtype) + apart

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        metadata = self.metadata
        raw = space.cut((stop - start, self._samples.columns), metadata.dtype)
        self._samples.fill(raw, start)
        if sync_columns := self.source.sync_columns:
            rows = cut_rows(metadata, stop - start, space)
            np.take(raw, np.delete(np.arange(raw.shape[1]), sync_columns), axis=1, out=rows.samples, mode="clip")
            np.take(raw, sync_columns, axis=1, out=rows.sync, mode="clip")
            return rows
        if not self._sync:
            return Rows(raw[:, : metadata.channels], raw[:, metadata.channels :][:, : len(metadata.sync_ids)])
        sync = space.cut((stop - start, self._sync.columns), self._sync.dtype)
        self._sync.fill(sync, start)
        return Rows(raw, sync)

    def identity(self) -> Any:
        return self.source.identity()

    def prepare(self) -> None:
        self.source.prepare()

    def may_wait(self) -> bool:
        return self.source.may_wait()


class Wrapper(SignalNode):
    """A node that draws on others. Fingerprints hold its class's name, so a subclass must keep its name."""

    def __init__(self, parts: Sequence[SignalNode], metadata: Metadata) -> None:
        self.parts, self.metadata = parts, metadata
        self.name = ", ".join(part.name for part in parts)
        self.files = [file for part in parts for file in part.files]
        self.notes = [note for part in parts for note in part.notes]

    def identity(self) -> Any:
        return [type(self).__name__, *(part.identity() for part in self.parts)]

    def may_wait(self) -> bool:
        return any(part.may_wait() for part in self.parts)

    def prepare(self) -> None:
        for part in self.parts:
            part.prepare()


class SyncSource(Wrapper):
    """Another source's sync channels, as channels."""

    def __init__(self, whole: SignalNode) -> None:
        super().__init__([whole], whole.metadata.of_sync())

    def room(self, rows: int) -> int:
        return self.parts[0].room(rows)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        sync = self.parts[0].read(start, stop, space).sync
        return Rows(sync, sync[:, :0])


class Relabelled(Wrapper):
    """The same samples, with other metadata."""

    def room(self, rows: int) -> int:
        return self.parts[0].room(rows)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        rows = self.parts[0].read(start, stop, space)
        return Rows(rows.samples, rows.sync[:, : len(self.metadata.sync_ids)])


class Concatenation(Wrapper):
    """Parts that have the same channels, end to end."""

    def __init__(self, parts: Sequence[SignalNode]) -> None:
        for part in parts[1:]:
            _check_alike(parts[0], part)
        self._starts = [0, *itertools.accumulate(part.metadata.samples for part in parts)]
        super().__init__(parts, joined([part.metadata for part in parts]))
        self._placements = [
            PartSpan(it, 0, at, it.metadata.samples) for it, at in zip(parts, self._starts, strict=False)
        ]

    def placements(self) -> Sequence[PartSpan]:
        return self._placements

    def room(self, rows: int) -> int:
        return rows_room(self.metadata, rows) + max(part.room(min(rows, part.metadata.samples)) for part in self.parts)

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        starts = self._starts
        first, last = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop) - 1
        if first == last:
            return self._placements[first].read(start, stop, space)
        whole = cut_rows(self.metadata, stop - start, space)
        for index in range(first, last + 1):
            begin, end = max(start, starts[index]), min(stop, starts[index + 1])
            with space.briefly():
                rows = self._placements[index].read(begin, end, space)
                for into, values in zip(whole, rows, strict=True):
                    into[begin - start : end - start] = values
        return whole


def _check_alike(first: SignalNode, other: SignalNode) -> None:
    def traits(metadata: Metadata) -> dict[str, Any]:
        numbers = {"channels": metadata.channels, "sync channels": len(metadata.sync_ids), "rate": metadata.rate}
        arrays = {
            name: getattr(metadata, name) for name in ("gains", "offsets", "positions", "shanks", "sample_shifts")
        }
        arrays["channel ids"] = [name.rpartition("#")[2] for name in metadata.channel_ids]
        arrays["scales of sync channels"] = [metadata.sync_scales.get(name, (1, 0)) for name in metadata.sync_ids]
        return {**numbers, "dtype": metadata.dtype.name, **arrays, "sync dtype": metadata.sync_dtype.name}

    for (trait, ours), theirs in zip(traits(first.metadata).items(), traits(other.metadata).values(), strict=True):
        if not np.array_equal(ours, theirs):
            values = f" ({ours!s} and {theirs!s})" if np.isscalar(ours) else ""
            raise InputError(
                f"{first.name} and {other.name} cannot be joined: they differ in {trait.replace('_', ' ')}{values}. "
                "Process them separately."
            )
