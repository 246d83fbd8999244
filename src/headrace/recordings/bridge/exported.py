"""Our recordings as SpikeInterface's: a segment beneath one of its own steps, or a whole recording for the user.

For a place where Headrace is not installed, such as a sorter's container, a recording is described by SpikeInterface's
own classes.
"""

import inspect
import pickle
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from spikeinterface import core
from spikeinterface.core import BaseRecording, BaseRecordingSegment

from headrace.checkpoint.fingerprints.digests import digest
from headrace.engine.options import Options
from headrace.errors import warn
from headrace.recordings.bridge.introspection import set_probe
from headrace.recordings.chunk_cache import Caches
from headrace.recordings.metadata import Metadata
from headrace.recordings.readers.files import SampleTable, file_source_of
from headrace.recordings.sidecar import Encoding
from headrace.recordings.source import SignalNode
from headrace.recordings.tasks import is_foreign, tables_of
from headrace.recordings.windows import Windows
from headrace.recordings.workspace import Workspaces
from headrace.recordings.writers.downstream import (
    needs_time_vector,
    spikeinterface_annotations,
    spikeinterface_ids,
    spikeinterface_properties,
)
from headrace.units import format_size

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_PIECE_ROWS, _LONGEST_PIECE = 1 << 13, 1 << 16
_DEFAULT_FOLDER = "headrace_recordings"
_SENDERS = ("run_sorter_container", "run_sorter_jobs")  # They pass the description to another installation.
_DESCRIBING = ("to_dict", "dump", "dump_to_json", "check_serializability", "check_if_json_serializable")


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
    """A segment that we compute ourselves, in place of the input of one of SpikeInterface's steps."""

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


class ExportedChain:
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


def _load(pickled: bytes, folder: Path | None) -> ExportedChain:
    return ExportedChain(pickle.loads(pickled), folder)


def _unpickle(pickled: bytes) -> ExportedChain:
    """Open a pickle of version 0.1, which names this function."""
    from headrace.api.pickling import load_recording

    return ExportedChain(load_recording(pickled)._chain())


def _fit(chain: "Chain") -> None:
    from headrace.recordings import fitting

    fitting.fit(chain, Options())


class HeadraceSegment(BaseRecordingSegment):  # type: ignore[misc]
    """The one segment of a `HeadraceRecording`."""

    def __init__(self, exported: ExportedChain) -> None:
        super().__init__(**_time_arguments(exported.chain.metadata))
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

    def __init__(self, exported: ExportedChain) -> None:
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
        """Return whether it can be stored in this way. JSON is offered only where a stand-in is worth writing."""
        return type != "json" or _is_asked_for_elsewhere(by_default=True)

    def to_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Describe it by SpikeInterface's own classes where it is to be opened elsewhere, and otherwise lazily."""
        given = inspect.signature(super().to_dict).bind(*arguments, **options).arguments
        if not _is_asked_for_elsewhere(by_default=bool(given.get("recursive"))):
            return dict(super().to_dict(**given))
        exported = self._kwargs["exported"]
        stand_in = _stand_in(exported.chain, exported.folder)
        described = stand_in.to_dict(**given | {"recursive": True})
        labels = super().to_dict(**given | {"relative_to": None})  # With whatever has been set on it since.
        own = ("class", "module", "version", "kwargs", "relative_paths")
        return {**described, **{name: value for name, value in labels.items() if name not in own}}


def _time_arguments(metadata: Metadata) -> dict[str, Any]:
    """Return the arguments that give a new segment this clock."""
    times = {"time_vector": _TimeVector(metadata)} if needs_time_vector(metadata) else {"t_start": metadata.start_time}
    return {"sampling_frequency": metadata.rate, **times}


class _TimeVector:
    """The time of each sample, computed when it is asked for. As an array, an hour at 30 kHz would take 864 MB."""

    ndim, dtype = 1, np.dtype("float64")

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self.shape, self.size = metadata, (metadata.samples,), metadata.samples

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        (index,) = index if isinstance(index, tuple) else (index,)
        if isinstance(index, slice) or index is Ellipsis:
            return self._metadata.times_at(
                np.arange(*(index if index is not Ellipsis else slice(None)).indices(self.size))
            )
        samples = np.asarray(index)
        samples = np.flatnonzero(samples) if samples.dtype == bool else samples
        if ((samples < -self.size) | (samples >= self.size)).any():
            raise IndexError(f"There are only {self.size:,} samples.")
        return self._metadata.times_at(samples % self.size)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __add__(self, seconds: Any) -> Any:
        return self[:] + seconds

    def __sub__(self, seconds: Any) -> Any:
        return self[:] - seconds


def _is_asked_for_elsewhere(*, by_default: bool) -> bool:
    """Return whether a description is wanted for another installation. `by_default` answers for the user's own call.

    SpikeInterface makes the same call, `to_dict`, to send a recording to a container and to note where a saved copy
    came from. Only the first is worth writing all samples for, and only the caller tells them apart.
    """
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if module.startswith("spikeinterface.") and name not in _DESCRIBING and not name.startswith("<"):
            return name in _SENDERS
        if not module.startswith(("spikeinterface.", "headrace.")):
            break
    return by_default


def _stand_in(chain: "Chain", folder: Path | None) -> Any:
    """Return a recording of SpikeInterface's own with the same samples. They are written unless a file has them."""
    from headrace.recordings import jobs

    source, metadata = chain.source, chain.metadata
    if (file := file_source_of(source)) and not chain.steps and not needs_time_vector(metadata):
        table = file.table
        end = table.offset + metadata.samples * table.columns * table.dtype.itemsize
        if type(table) is SampleTable and not file.sync_columns and table.file.size == end:
            whole = core.BinaryRecordingExtractor(
                [table.path],
                metadata.rate,
                table.dtype,
                num_channels=table.columns,
                t_starts=None if metadata.start_time is None else [metadata.start_time],
                file_offset=table.offset,
            )
            return core.ChannelSliceRecording(whole, list(range(metadata.channels)), spikeinterface_ids(metadata))
    if folder is None:
        parent = core.get_global_tmp_folder() if core.is_set_global_tmp_folder() else Path(_DEFAULT_FOLDER).absolute()
        folder = Path(parent) / digest([source.identity(), chain.recipe()[0], metadata.to_json()])[:16]
        if not folder.exists():
            size = format_size(metadata.samples * metadata.channels * metadata.dtype.itemsize)
            warn(
                f"Writing the samples ({size}) to {folder}, so that SpikeInterface can read them without Headrace. "
                "Keep that folder while you use the description. to_spikeinterface(folder=...) chooses another."
            )
    jobs.write(chain, folder, Encoding("folder"), Options())
    return core.BinaryFolderRecording(folder)
