"""Our sources as SpikeInterface's segments: beneath a step of its own, or as a recording for the user."""

import inspect
import pickle
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from spikeinterface.core import BaseRecording, BaseRecordingSegment

from headrace.engine.options import Options
from headrace.recordings.bridge import portable
from headrace.recordings.bridge.clocks import time_arguments
from headrace.recordings.bridge.versions import set_probe
from headrace.recordings.chunk_cache import Caches
from headrace.recordings.source import SignalNode
from headrace.recordings.tasks import is_foreign, tables_of
from headrace.recordings.windows import Windows
from headrace.recordings.workspace import Workspaces
from headrace.recordings.writers.downstream import (
    spikeinterface_annotations,
    spikeinterface_ids,
    spikeinterface_properties,
)

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_PIECE_ROWS, _LONGEST_PIECE = 1 << 13, 1 << 16


def _traces(source: SignalNode, start: int | None, stop: int | None, channels: Any) -> NDArray[Any]:
    """Compute samples in the calling thread, since SpikeInterface has its own workers. `stop` may lie past the end."""
    metadata = source.metadata
    start, stop, _ = slice(start, stop).indices(metadata.samples)
    chosen = slice(None) if channels is None else channels if isinstance(channels, slice) else np.asarray(channels)
    traces = np.empty((max(0, stop - start), np.arange(metadata.channels)[chosen].size), metadata.dtype)
    if not len(traces):
        return traces
    pieces = _pieces(source, start, stop)
    workspaces = Workspaces(source.room(min(len(traces), pieces.rows)))
    for first, last in map(pieces.span, range(len(pieces))):
        space = workspaces.take()
        traces[first - start : last - start] = source.read(first, last, space).samples[:, chosen]
        del space  # Back to the pool, for the next piece.
    return traces


def _pieces(source: SignalNode, start: int, stop: int) -> Windows:
    """Split a call into blocks, so that one small workspace serves. A step of theirs within it gets the call whole."""
    if is_foreign(source):
        return Windows(start, stop, _LONGEST_PIECE, -start)
    block = getattr(source, "block_rows", _PIECE_ROWS)
    least = max(each.least_task_rows * source.metadata.rate / each.metadata.rate for each in source.walk())
    return Windows(start, stop, block * max(1, round(least / block)), getattr(source, "grid_offset", 0))


class FeedSegment(BaseRecordingSegment):  # type: ignore[misc]
    """Takes the place of a segment that we compute ourselves."""

    def __init__(self, source: SignalNode, replaced: Any) -> None:
        super().__init__(source.metadata.rate, replaced.get_times_kwargs()["t_start"])
        self.num_channels, self._source, self._replaced = source.metadata.channels, source, replaced
        self._parent_extractor = replaced._parent_extractor

    def get_num_samples(self) -> int:
        return self._source.metadata.samples

    def get_traces(
        self, start_frame: int | None = None, end_frame: int | None = None, channel_indices: Any = None
    ) -> Any:
        return _traces(self._source, start_frame, end_frame, channel_indices)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_replaced" not in vars(self):
            raise AttributeError(name)
        return getattr(self._replaced, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_replaced"}


class Exported:
    """A chain that plain `pickle` can carry, lambdas and all."""

    def __init__(self, chain: "Chain", folder: Path | None = None) -> None:
        self.chain, self.folder = chain, folder
        self._caches = Caches(table for table in tables_of(chain) if table.compressed)
        self._ready, self._lock = False, threading.Lock()

    def traces(self, start: int | None, stop: int | None, channels: Any) -> NDArray[Any]:
        with self._lock:
            if not self._ready:
                self.chain.prepare()
                _fit(self.chain)
                self._ready = True
        with self._caches.in_use():
            return _traces(self.chain, start, stop, channels)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            _fit(self.chain)  # Once, and not in each worker.
        return _load, (cloudpickle.dumps(self.chain), self.folder)


def _load(pickled: bytes, folder: Path | None) -> Exported:
    return Exported(pickle.loads(pickled), folder)


def _unpickle(pickled: bytes) -> Exported:
    """Open a pickle of version 0.1, which names this function."""
    from headrace.api.pickling import load_recording

    return Exported(load_recording(pickled)._chain())


def _fit(chain: "Chain") -> None:
    from headrace.recordings import fitting

    fitting.fit(chain, Options())


class HeadraceSegment(BaseRecordingSegment):  # type: ignore[misc]
    def __init__(self, exported: Exported) -> None:
        super().__init__(**time_arguments(exported.chain.metadata))
        self.exported = exported

    def get_num_samples(self) -> int:
        return self.exported.chain.metadata.samples

    def get_traces(
        self, start_frame: int | None = None, end_frame: int | None = None, channel_indices: Any = None
    ) -> Any:
        return self.exported.traces(start_frame, end_frame, channel_indices)


class HeadraceRecording(BaseRecording):  # type: ignore[misc]
    """A chain of ours as a recording of SpikeInterface's.

    SpikeInterface's pickles name this class and its argument, so both must keep their names.
    """

    def __init__(self, exported: Exported) -> None:
        from probeinterface import Probe

        metadata = exported.chain.metadata
        super().__init__(metadata.rate, spikeinterface_ids(metadata), metadata.dtype)
        self.add_recording_segment(HeadraceSegment(exported))
        if metadata.probe:
            set_probe(self, Probe.from_dict(metadata.probe))
        elif metadata.positions is not None and len(np.unique(metadata.positions, axis=0)) == metadata.channels:
            self.set_dummy_probe_from_locations(np.array(metadata.positions))
        for name, values in spikeinterface_properties(metadata).items():
            self.set_property(name, np.array(values))
        self.annotate(**spikeinterface_annotations(metadata))
        self._kwargs = {"exported": exported}

    def check_serializability(self, type: str) -> bool:
        """Its JSON is a stand-in's. To note where a saved copy came from, SpikeInterface is left to pickle it."""
        return type != "json" or portable.is_asked_for_elsewhere(by_default=True)

    def to_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Describe it by SpikeInterface's own classes where it is to be opened elsewhere, and otherwise lazily."""
        given = inspect.signature(super().to_dict).bind(*arguments, **options).arguments
        if not portable.is_asked_for_elsewhere(by_default=bool(given.get("recursive"))):
            return dict(super().to_dict(**given))
        exported = self._kwargs["exported"]
        stand_in = portable.stand_in(exported.chain, exported.folder)
        described = stand_in.to_dict(**given | {"recursive": True})
        labels = super().to_dict(**given | {"relative_to": None})  # With whatever has been set on it since.
        own = ("class", "module", "version", "kwargs", "relative_paths")
        return {**described, **{name: value for name, value in labels.items() if name not in own}}
