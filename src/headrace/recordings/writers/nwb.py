"""NWB. Each task compresses one HDF5 chunk into a file of its own, and `commit` puts them into the file as they are.

pynwb lays the file out, with its long datasets only reserved, and the sink then fills them.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from headrace._version import __version__
from headrace.checkpoint.fingerprints.digests import digest
from headrace.checkpoint.sink import Counts, Stored
from headrace.errors import UsageError
from headrace.recordings.events import EVENT
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.readers.files import spikeglx_meta_of
from headrace.recordings.readers.outputs import EVENTS, SAMPLES, SIDECAR, SYNC, read_nwb_sidecar
from headrace.recordings.sidecar import Encoding, RecordingSidecar
from headrace.recordings.source import Rows, rows_room
from headrace.recordings.workspace import Workspace, room
from headrace.recordings.writers.base import OutputBlock, RecordingSink, StagedChunks, contiguous
from headrace.recordings.writers.downstream import needs_time_vector, time_pieces
from headrace.system.extras import need

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_LEVEL = 1
_LAYOUT_BYTES = 30_000_000  # What pynwb takes to lay a file out, with the copy of its schema.
_COLUMN_ROWS = 1 << 16  # In a chunk of times or of events.
_EVENT_COLUMNS = {
    "sample": "The sample of the ElectricalSeries at the edge.",
    "time": "The time of the edge, in seconds.",
    "line": "The digital line.",
    "rising": "Whether the line went high.",
}


class NwbSink(RecordingSink):
    """The sink for an NWB file with one `ElectricalSeries`."""

    format = "nwb"
    packing = "compress"

    def __init__(self, path: Path, chain: "Chain", task_rows: int, encoding: Encoding) -> None:
        super().__init__(path, chain, task_rows, encoding)
        need("h5py", "nwb", f"Writing {path.name}")
        self._chain, self._session = chain, _checked_metadata(encoding.metadata)
        # NWB has one offset for all channels. Where theirs differ, they are added to the samples.
        offsets, gains = self.metadata.offsets, self.metadata.gains
        differ = offsets is not None and np.ptp(offsets) > 1e-9 * np.abs(offsets).max()
        self._added = (
            (offsets / (1 if gains is None else gains)).astype(FLOAT32) if offsets is not None and differ else None
        )

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, json.dumps(self._session, default=str, sort_keys=True)]

    @property
    def names(self) -> Sequence[str]:
        return [self.path.name]

    @property
    def size(self) -> tuple[int, int]:
        return 2 * self.raw_size // 5, 2 * self.raw_size  # The chunks, and then the file that holds them.

    def room(self) -> int:
        metadata = self._stored_metadata
        floats = 0 if self._added is None else room((self.task_rows, metadata.channels), FLOAT32)
        return floats + 2 * rows_room(metadata, self.task_rows)  # With their full shape, and then shuffled.

    def memory_outside(self) -> int:
        return max(self.room() + 1_000_000, _LAYOUT_BYTES)

    def prepare(self) -> None:
        need("pynwb", "nwb", f"Writing {self.path.name}")
        _new_file(self._session, self._chain, "")  # A mistake in the metadata must not wait for the end.

    def sidecar(self) -> RecordingSidecar | None:
        return read_nwb_sidecar(self.path)

    def stored(self) -> Stored | None:
        return (sidecar := self.sidecar()) and sidecar.stored

    def strangers(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())

    def encode(self, rows: Rows, space: Workspace) -> Sequence[Any]:
        if self._added is not None:
            rows = rows._replace(samples=np.add(rows.samples, self._added, out=space.cut(rows.samples.shape, FLOAT32)))
        return [_shuffled_and_deflated(contiguous(part, self.task_rows, space), space) for part in rows if part.size]

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        return all(chunks.holds(keys) for chunks in self._staged(folder).values())

    def open(self, folder: Path, *, durable: bool) -> None:
        self._folder, self._chunks = folder, self._staged(folder)
        for chunks in self._chunks.values():
            chunks.open(durable=durable)

    def write(self, key: str, block: OutputBlock) -> Counts:
        for chunks, packed in zip(self._chunks.values(), block.parts, strict=True):
            chunks.write(block.start, [packed])
        return {"clipped": block.space.clipped}

    def flush(self) -> None:
        for chunks in self._chunks.values():
            chunks.flush()

    def commit(self, stored: Stored) -> None:
        import pynwb

        metadata, starts = self._stored_metadata, range(0, self.metadata.samples, self.task_rows)
        sidecar = RecordingSidecar(metadata, self.provenance, stored, self.task_rows)
        contents = _build_file(self._session, self._chain, sidecar, self.note)
        self.note_on_times()
        if self._added is not None:
            self.note(f"{self.path.name} holds float32, with each channel's offset added: NWB has one offset for all.")
        with _created(self._folder / self.path.name) as file:
            writer = pynwb.NWBHDF5IO(file=file, mode="w")
            writer.write(contents)
            for name, chunks in self._chunks.items():
                dataset = file[f"{name}/data"].id
                for start, packed in zip(starts, chunks.read(starts), strict=True):
                    dataset.write_direct_chunk((start, 0), packed)
            if needs_time_vector(metadata):
                _fill(file[f"{SAMPLES}/timestamps"], time_pieces(metadata))
            if self.events and self.events.total:
                for name in EVENT.names or ():
                    _fill(file[f"{EVENTS}/{name}"], (piece[name] for piece in self.events.pieces()))
                _fill(file[f"{EVENTS}/id"], _counting(self.events.total))

    def close(self) -> None:
        """Do nothing, since each chunk's file is closed as it is written."""

    @property
    def _stored_metadata(self) -> Metadata:
        return self.metadata if self._added is None else replace(self.metadata, dtype=FLOAT32, offsets=None)

    def _staged(self, folder: Path) -> dict[str, StagedChunks]:
        series = (SAMPLES, SYNC)[: 1 + bool(self.metadata.sync_ids)]
        return {name: StagedChunks(folder, name.rpartition("/")[2]) for name in series}


def _shuffled_and_deflated(chunk: NDArray[Any], space: Workspace) -> bytes:
    """Return what HDF5's shuffle and gzip filters make of a chunk. Its own would run in one thread at a time."""
    planes = space.cut((chunk.itemsize, chunk.size), np.dtype("uint8"))
    for plane, source in zip(planes, chunk.reshape(-1, 1).view(np.uint8).T, strict=True):
        plane[:] = source
    return isal_zlib.compress(planes.reshape(-1).data, _LEVEL)


@contextlib.contextmanager
def _created(path: Path) -> Iterator[Any]:
    """Open a new HDF5 file. The job's claim keeps others out, and many network file systems refuse HDF5's lock."""
    import h5py

    try:
        with h5py.File(path, "w", locking=False) as file:
            yield file
    except RuntimeError as error:  # That is how h5py reports some failed writes, such as on a full disk.
        raise OSError(str(error)) from error


def _fill(dataset: Any, pieces: Iterable[NDArray[Any]]) -> None:
    start = 0
    for piece in pieces:
        dataset[start : start + len(piece)] = piece
        start += len(piece)


def _counting(total: int) -> Iterator[NDArray[Any]]:
    rows = _COLUMN_ROWS
    return (np.arange(start, min(start + rows, total)) for start in range(0, total, rows))


def _checked_metadata(session: object) -> dict[str, Any]:
    if session is not None and not isinstance(session, Mapping):
        raise UsageError(f"metadata is {session!r}. It is a dict of the arguments of pynwb's NWBFile.")
    return dict(session or {})


def _new_file(session: Mapping[str, Any], chain: "Chain", identifier: str) -> Any:
    """Return an `NWBFile` that holds only the description of the session."""
    from pynwb import NWBFile
    from pynwb.file import Subject

    fields = {
        "session_description": f"Extracellular recording from {chain.name}",
        "identifier": identifier,
        "was_generated_by": [["headrace", __version__]],
        **{name: value for name, value in session.items() if name != "location"},
    }
    try:
        start = fields.get("session_start_time") or _session_start(chain)[0]
        fields["session_start_time"] = _with_zone(start)
        if isinstance(subject := fields.get("subject"), Mapping):
            born = {"date_of_birth": _with_zone(subject["date_of_birth"])} if "date_of_birth" in subject else {}
            fields["subject"] = Subject(**{**subject, **born})
        elif subject is not None:
            raise TypeError("subject is not a dict")
        if not isinstance(session.get("location", ""), str):
            raise TypeError("location is not text")
        return NWBFile(**fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"NWB does not take this metadata ({error}). It takes the arguments of pynwb's NWBFile, with subject as a "
            "dict of the arguments of Subject, and location as the name of the electrodes' brain area."
        ) from error


def _build_file(
    session: Mapping[str, Any], chain: "Chain", sidecar: RecordingSidecar, note: Callable[[str], object]
) -> Any:
    """Return the whole `NWBFile`, and note what it had to assume."""
    from pynwb import TimeSeries
    from pynwb.ecephys import ElectricalSeries

    metadata, rows = sidecar.metadata, sidecar.chunk_rows or 1
    file = _new_file(session, chain, digest(dict(sidecar.stored.fingerprint)))
    if not session.get("session_start_time"):
        note(
            f"The session's start in the NWB file is {_session_start(chain)[1]}. "
            'To state it, pass metadata={"session_start_time": ...}.'
        )
    unscaled = (
        "The source gave no gains, so the samples are in its own units, and conversion takes one for a microvolt."
    )
    if metadata.gains is None:
        note(unscaled)
    clock: dict[str, Any] = {"starting_time": float(metadata.start_time or 0), "rate": metadata.rate}
    if needs_time_vector(metadata):
        clock = {"timestamps": _reserved((metadata.samples,), "float64", _COLUMN_ROWS)}
    steps = ", ".join(sidecar.provenance.steps)
    series = ElectricalSeries(
        name=_name(SAMPLES),
        description=f"The channels of {chain.name}{f', after {steps}' if steps else ''}.",
        comments=unscaled if metadata.gains is None else "no comments",
        filtering=(steps or "Filtered before it reached Headrace.") if metadata.filtered else None,
        data=_reserved((metadata.samples, metadata.channels), metadata.dtype, rows),
        electrodes=_electrodes(file, metadata, session.get("location", "unknown")),
        **_scale(metadata),
        **clock,
    )
    file.add_acquisition(series)
    if metadata.sync_ids:
        sync = TimeSeries(
            name=_name(SYNC),
            description=f"The sync channels, as they were recorded: {', '.join(metadata.sync_ids)}.",
            data=_reserved((metadata.samples, len(metadata.sync_ids)), metadata.sync_dtype, rows),
            unit="a.u.",
            **({"timestamps": series} if needs_time_vector(metadata) else clock),
        )
        file.add_acquisition(sync)
    if sidecar.provenance.events:
        file.add_acquisition(_events(sidecar.provenance.events))
    if metadata.periods:
        file.invalid_times = _invalid_times(metadata)
    file.add_scratch(json.dumps(sidecar.to_json()), name=_name(SIDECAR), description="Headrace's sidecar, as JSON.")
    return file


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _with_zone(time: Any) -> datetime:
    """Return a `datetime` or its ISO text with a time zone, which is this machine's unless it has one."""
    parsed: datetime = datetime.fromisoformat(time) if isinstance(time, str) else time
    return parsed if parsed.tzinfo else parsed.astimezone()


def _session_start(chain: "Chain") -> tuple[datetime, str]:
    """Return the best guess at when the acquisition's clock read zero, and where it comes from."""
    first = next(source for source in chain.walk() if not source.parts)
    metadata = first.metadata
    if (meta := spikeglx_meta_of(first)) and (found := re.search(rb"fileCreateTime=([-0-9T:]{19})", meta.read_bytes())):
        created = _with_zone(found[1].decode())
        return created - timedelta(seconds=metadata.start_time or 0), "SpikeGLX's, in this machine's time zone"
    if (end := float(metadata.times_at(metadata.samples))) > 1e9:
        return datetime.fromtimestamp(0, UTC), "1970, from which the recording's clock counts"
    if first.files:
        changed = datetime.fromtimestamp(first.files[0].stat().st_mtime, UTC)
        return changed - timedelta(seconds=end), "reckoned from the time of the input's file"
    return datetime.now(UTC), "the time of writing"


def _reserved(shape: tuple[int, ...], dtype: Any, rows: int) -> Any:
    from pynwb import H5DataIO

    layout = {"chunks": (rows, *shape[1:]), "maxshape": (None, *shape[1:])}
    return H5DataIO(shape=shape, dtype=np.dtype(dtype), **layout, compression="gzip", compression_opts=1, shuffle=True)


def _scale(metadata: Metadata) -> dict[str, Any]:
    """Return the fields for volts = data * conversion * channel_conversion + offset."""
    gains = np.ones(1) if metadata.gains is None else metadata.gains
    offset = 0.0 if metadata.offsets is None else float(metadata.offsets[0]) * 1e-6
    if np.ptp(gains) == 0:
        return {"conversion": float(gains[0]) * 1e-6, "offset": offset}
    return {"conversion": 1e-6, "channel_conversion": np.array(gains), "offset": offset}


def _electrodes(file: Any, metadata: Metadata, location: str) -> Any:
    """Add a group for each shank and a row for each channel, and return the region that holds them all."""
    model = ((metadata.probe or {}).get("annotations") or {}).get("model_name")
    device = file.create_device(name="probe", description=str(model or "The device that made the recording."))
    shanks = [0] * metadata.channels if metadata.shanks is None else metadata.shanks.tolist()
    groups = {
        shank: file.create_electrode_group(str(shank), f"Shank {shank}.", location=location, device=device)
        for shank in sorted(set(shanks))
    }
    for index, shank in enumerate(shanks):
        position = () if metadata.positions is None else metadata.positions[index].tolist()
        place = dict(zip(("rel_x", "rel_y", "rel_z"), position, strict=False))
        file.add_electrode(group=groups[shank], location=location, id=index, enforce_unique_id=False, **place)
    for name, description, values in (
        ("channel_name", "The channel's id in the source.", list(metadata.channel_ids)),
        ("inter_sample_shift", "How late the channel is sampled, in samples.", metadata.sample_shifts),
        ("used", "False for a contact that the acquisition marks unused.", metadata.used),
    ):
        if values is not None:
            file.add_electrode_column(name, description, data=np.asarray(values).tolist())
    return file.create_electrode_table_region(list(range(metadata.channels)), "Every channel.")


def _events(total: int) -> Any:
    from hdmf.common import DynamicTable, ElementIdentifiers, VectorData

    rows = min(total, _COLUMN_ROWS)
    return DynamicTable(
        name=_name(EVENTS),
        description="The edges of the digital lines, found at the acquisition's full rate.",
        id=ElementIdentifiers(name="id", data=_reserved((total,), "int64", rows)),
        columns=[
            VectorData(name=name, description=description, data=_reserved((total,), EVENT[name], rows))
            for name, description in _EVENT_COLUMNS.items()
        ],
    )


def _invalid_times(metadata: Metadata) -> Any:
    from hdmf.common import VectorData
    from pynwb.epoch import TimeIntervals

    periods = sorted((*span, kind) for kind, spans in metadata.periods.items() for span in spans)
    starts, stops, kinds = zip(*periods, strict=True)
    columns = {
        "start_time": ("In seconds.", metadata.times_at(starts)),
        "stop_time": ("In seconds.", metadata.times_at(np.subtract(stops, 1)) + 1 / metadata.rate),
        "reason": ("What was done to the samples.", list(kinds)),
    }
    return TimeIntervals(
        name="invalid_times",
        description="Stretches that were blanked, clipped, or filled with zeros.",
        columns=[VectorData(name=name, description=text, data=data) for name, (text, data) in columns.items()],
    )
