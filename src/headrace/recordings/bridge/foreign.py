"""Steps that stay with SpikeInterface, as a source. Beneath them may lie sources of ours, which feed them."""

import contextlib
import functools
import io
import pickle
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import spikeinterface
from numpy.typing import NDArray
from spikeinterface.core import BaseRecording

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.engine.checksums import array_identity
from headrace.errors import InputError
from headrace.recordings.bridge.introspection import raw_files, segments_of
from headrace.recordings.bridge.translation import events_unless_in_sync
from headrace.recordings.metadata import Metadata
from headrace.recordings.source import PartSpan, Rows, SignalNode, cut_rows
from headrace.recordings.tasks import tables_of
from headrace.recordings.workspace import Workspace

_CALL_ROWS = 8192  # Of the fastest input. Less than SpikeInterface's second, so that its copies take less memory.
_LONGEST_CALL = 1 << 17
_EXCERPT_ROWS = 64
_SYNC_ROWS = 4096
_MOST_COPIES = 10  # Of a call's samples, in float64, that one of SpikeInterface's own steps holds at once.
# Threads take turns in code that may be safe only in processes, which are SpikeInterface's default. One lock serves
# all, since several recordings may share a reader. Where that leaves CPUs idle, the engine moves to processes.
_TURN = threading.RLock()


@dataclass(frozen=True)
class ForeignSteps:
    """A summary of a tree of SpikeInterface's segments. That of a step is the sum of its inputs' and its own."""

    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    digests: tuple[str, ...] = ()
    paths: tuple[Path, ...] = ()
    feeds: tuple[SignalNode, ...] = ()
    readers: tuple[tuple[Any, Any, int], ...] = ()  # Segments that hold files, each with its recording and its index.
    rates: tuple[float, ...] = ()
    flows: tuple[float, ...] = ()  # Values in a second.
    margins: tuple[float, ...] = ()  # In seconds.
    chunks: tuple[float, ...] = ()  # How many seconds its readers decode at a time.
    unsteady: tuple[str, ...] = ()  # Steps whose samples may depend on where a call starts and ends.
    unshareable: tuple[str, ...] = ()  # Steps that are not known to be safe in threads.
    kept: tuple[Any, ...] = field(default=(), repr=False)  # Recordings, to which segments refer only weakly.

    def __add__(self, other: "ForeignSteps") -> "ForeignSteps":
        return ForeignSteps(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class ForeignNode(SignalNode):
    """A segment of SpikeInterface's. `beside` has as many samples, and gives their sync channels, events and times."""

    def __init__(
        self, segment: Any, metadata: Metadata, theirs: ForeignSteps, beside: SignalNode | None = None
    ) -> None:
        self.segment, self.metadata, self.theirs, self._beside = segment, metadata, theirs, beside
        if beside:
            self.tables, self.events = tables_of(beside), events_unless_in_sync(beside)
        self.parts, self.foreign = theirs.feeds, list(dict.fromkeys(theirs.names))
        self.notes = [*(note for part in self.parts for note in part.notes), *theirs.notes]
        self.name = ", ".join([*(part.name for part in self.parts), *dict.fromkeys(path.name for path in theirs.paths)])
        self.name = self.name or self.foreign[0]
        self.least_task_rows = self._call_rows()

    @functools.cached_property
    def files(self) -> Sequence[Path]:  # type: ignore[override]
        own = [file for path in self.theirs.paths for file in (raw_files(path) if path.is_dir() else [path])]
        return [*own, *(file for part in self.parts for file in part.files)]

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        rows, calls = cut_rows(self.metadata, stop - start, space), max(1, round((stop - start) / self.least_task_rows))
        for call in range(calls):
            first, last = ((stop - start) * each // calls for each in (call, call + 1))
            rows.samples[first:last] = self._traces(start + first, start + last)
        for first in range(start, stop, _SYNC_ROWS) if self.metadata.sync_ids else ():
            assert self._beside
            with space.briefly():
                sync = self._beside.read(first, min(first + _SYNC_ROWS, stop), space).sync
                rows.sync[first - start :][: len(sync)] = sync
        return rows

    def room(self, rows: int) -> int:
        return super().room(rows) + (self._beside.room(_SYNC_ROWS) if self._beside and self.metadata.sync_ids else 0)

    def placements(self) -> Sequence[PartSpan]:
        return [PartSpan(self._beside, 0, 0, self.metadata.samples)] if self._beside else []

    def most_unknown_memory(self) -> int | None:
        seconds = 1.5 * self.least_task_rows / self.metadata.rate + 2 * sum(self.theirs.margins)
        return None if self.theirs.unshareable else int(_MOST_COPIES * 8 * seconds * max(self.theirs.flows))

    def excerpt(self) -> bytes:
        middle = self.metadata.samples // 2
        return self._traces(middle, min(middle + _EXCERPT_ROWS, self.metadata.samples)).tobytes()

    def identity(self) -> Any:
        files = [file_identity(path) for path in dict.fromkeys(self.theirs.paths) if not path.is_dir()]
        feeds = [[part.identity(), part.metadata.samples] for part in self.parts]
        return [spikeinterface.__version__, self.theirs.digests, self.least_task_rows, files, self._sampled, feeds]

    def prepare(self) -> None:
        for part in (*self.parts, *([self._beside] if self._beside and self.metadata.sync_ids else [])):
            part.prepare()

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _StepPickler(file, self.theirs.readers).dump(
            (self.segment, self.metadata, replace(self.theirs, kept=()), self._beside)
        )
        return _unpickle, (file.getvalue(),)

    @functools.cached_property
    def _sampled(self) -> list[Any]:
        """Digests of a few samples, which stand for the files where a reader is given a whole folder."""
        if self.theirs.paths and not any(path.is_dir() for path in self.theirs.paths):
            return []
        sampled = []
        for segment, _, _ in self.theirs.readers:
            samples = int(segment.get_num_samples())
            for start in (max(0, samples - _EXCERPT_ROWS) * quarter // 4 for quarter in range(5)):
                try:
                    with _TURN:
                        traces = segment.get_traces(start, min(start + _EXCERPT_ROWS, samples), slice(None))
                except Exception as error:  # It has no errors of its own.
                    raise InputError(
                        f"The get_traces of {self.foreign[0]} failed at sample {start:,} ({type(error).__name__}: "
                        f"{error}). Check that step, and its files."
                    ) from error
                sampled.append(array_identity(np.asarray(traces)))
        return sampled

    def _traces(self, start: int, stop: int) -> NDArray[Any]:
        with _TURN if self.theirs.unshareable else contextlib.nullcontext():
            traces = np.asarray(self.segment.get_traces(start, stop, slice(None)))
        if traces.shape != (stop - start, self.metadata.channels):
            raise InputError(
                f"{self.foreign[-1]} was asked for samples {start:,} to {stop:,} of {self.metadata.channels} channels, "
                f"and its get_traces gave an array of shape {traces.shape}. Check that step, and its files."
            )
        return traces

    def _call_rows(self) -> int:
        """Return a length at which margins and stored chunks are not computed many times over. It is never tuned."""
        theirs = self.theirs
        if theirs.unsteady:
            return max(1, int(self.metadata.rate))  # As its own `save` does, which then gives the same samples.
        usual = _CALL_ROWS * min(max(256 // self.metadata.channels, 1), 8) / max(theirs.rates)
        margins, chunk = min(6 * sum(theirs.margins), 4 * usual), max(theirs.chunks, default=0)
        seconds = max(usual, margins, min(chunk, _LONGEST_CALL / max(theirs.rates)))
        return max(1, round(seconds * self.metadata.rate))


class _StepPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A step goes as it is, with all that it has fitted or drawn. A reader is opened anew, by SpikeInterface."""

    def __init__(self, file: io.BytesIO, readers: Sequence[tuple[Any, Any, int]]) -> None:
        super().__init__(file)
        self._readers = {id(segment): (recording, index) for segment, recording, index in readers if recording}

    def reducer_override(self, thing: Any) -> Any:
        if id(thing) in self._readers:
            return _segment_of, self._readers[id(thing)]
        if isinstance(thing, weakref.ref) and (thing() is None or isinstance(thing(), BaseRecording)):
            owner = thing()
            return _StandIn, (owner and (owner.sampling_frequency, owner.channel_ids, owner.get_dtype()),)
        return super().reducer_override(thing)


class _StandIn:
    """A replacement for a segment's weak reference to its recording, with the rate, the ids and the type."""

    def __init__(self, plain: tuple[Any, ...] | None) -> None:
        self._plain = plain

    def __call__(self) -> Any:
        return self._plain and BaseRecording(*self._plain)


def _segment_of(recording: Any, index: int) -> Any:
    return segments_of(recording)[index]


def _unpickle(pickled: bytes) -> ForeignNode:
    return ForeignNode(*pickle.loads(pickled))


class WholeRecording:
    """A segment for a recording whose own `get_traces` must be called."""

    def __init__(self, recording: Any, index: int) -> None:
        self._recording, self._index = recording, index

    def get_num_samples(self) -> int:
        return int(self._recording.get_num_samples(self._index))

    def get_traces(self, start: int, stop: int, channels: slice) -> Any:
        return self._recording.get_traces(segment_index=self._index, start_frame=start, end_frame=stop)
