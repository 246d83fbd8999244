"""The description that is stored with every output, and where each format keeps it and its other parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from headrace._version import __version__
from headrace.checkpoint.sink import STORED_SHAPE, Stored
from headrace.recordings.codecs import COMPRESSORS
from headrace.recordings.metadata import STORED, Metadata
from headrace.storage.documents import COUNT, LARGEST_OURS, Damaged, Format, one_of, read_json, whole

_SIZE = (whole(1, 1 << 62), None)
_SHAPE = {
    "inputs": [str],
    "steps": [str],
    "fitted?": [dict],
    "input_samples?": [COUNT],
    "events?": (COUNT, None),
    "storage?": {"zarr_format?": whole(2, 3), "codec?": {"id": one_of(*COMPRESSORS)}, "archive?": bool},
    **STORED_SHAPE,
    "chunk_rows": _SIZE,
    "packed_bytes?": _SIZE,
    **STORED,
}
FORMAT = Format("headrace-recording", 1, _SHAPE, "Restore it, or remove it and write the output again.")
SYNC_HEADER = 4096  # Bytes before the samples in a sync file: a .npy header, padded to a page.
ZARR_TRACES, ZARR_SYNC, ZARR_EVENTS = "traces_seg0", "sync_seg0", "events"
ZARR_COLUMN_ROWS = 1 << 17  # The most in a chunk of times or of events.
FOLDER_EVENTS = "events.npy"


FormatName = Literal["binary", "folder", "zarr", "cbin", "nwb"]


class Encoding(NamedTuple):
    """How the user has asked for an output to be stored. None leaves the choice to its name."""

    format: str | None = None
    codec: Any = None
    zarr_format: int | None = None
    metadata: Mapping[str, Any] | None = None  # NWB's description of the session.


class OutputPaths(NamedTuple):
    """The files or folders in which an output keeps its samples, its sync channels and its sidecar."""

    samples: Path
    sync: Path
    sidecar: Path


def flat_layout(path: Path) -> OutputPaths:
    return OutputPaths(path, path.with_name(f"{path.name}.sync.npy"), path.with_name(f"{path.name}.json"))


def folder_layout(path: Path) -> OutputPaths:
    return OutputPaths(path / "traces_cached_seg0.raw", path / "sync.npy", path / "headrace.json")


def found_zarr_layout(path: Path) -> OutputPaths:
    """Return the layout of the store that is at `path`, in whichever format it is."""
    is_second = not (path / "zarr.json").exists() and (path / ".zattrs").exists()
    return OutputPaths(path / ZARR_TRACES, path / ZARR_SYNC, path / (".zattrs" if is_second else "zarr.json"))


def flat_events(path: Path) -> Path:
    return path.with_name(f"{path.name}.events.npy")


def cbin_index(path: Path) -> Path:
    return path.with_suffix(".ch")


def zarr_chunk_name(zarr_format: int, *indices: object) -> str:
    return "c." * (zarr_format == 3) + ".".join(map(str, indices))


class Provenance(NamedTuple):
    """The inputs and the steps that an output was made from."""

    inputs: list[str]
    steps: list[str]
    fitted: Sequence[dict[str, Any]] = ()  # The statistics of each step that fits any.
    input_samples: Sequence[int] = ()  # Of each input, by which times in a joined output can be traced back.
    events: int | None = None  # How many are stored with the output. None where none were looked for.


class RecordingSidecar(NamedTuple):
    """The description that is stored with an output: its metadata, its provenance and its job."""

    metadata: Metadata
    provenance: Provenance
    stored: Stored
    chunk_rows: int | None = None  # In Zarr.
    packed_bytes: int | None = None  # Of a .cbin.
    storage: Mapping[str, Any] = {}  # What else a format must know to read its samples, such as their codec.

    @property
    def zarr_format(self) -> int:
        return int(self.storage.get("zarr_format", 3))

    def to_json(self) -> dict[str, Any]:
        """Return it with no date in it, so that the same job gives the same bytes."""
        fields = {
            "written_by": f"headrace {__version__}",
            **self.provenance._asdict(),
            **self.stored.to_json(),
            "chunk_rows": self.chunk_rows,
            "packed_bytes": self.packed_bytes,
            **({"storage": dict(self.storage)} if self.storage else {}),
            **self.metadata.to_json(),
        }
        if self.provenance.events is None:
            del fields["events"]
        return FORMAT.stamped(fields)


def read_sidecar(path: Path) -> RecordingSidecar | None:
    """Return the sidecar in this file, or None where the file is absent or is not one of ours."""
    document = read_json(path, largest=LARGEST_OURS)
    if path.name == "zarr.json" and isinstance(document, dict) and isinstance(document.get("attributes"), dict):
        document = document["attributes"].get("headrace")
    elif path.name == ".zattrs" and isinstance(document, dict):
        document = document.get("headrace")
    return parse_sidecar(document, path)


def parse_sidecar(document: Any, path: Path) -> RecordingSidecar | None:
    """Return the sidecar that was stored at `path` as this JSON value. Return None if it is not one of ours."""
    if not (fields := FORMAT.opened(document, path)):
        return None
    try:
        metadata = Metadata.from_json(fields)
    except ValueError as error:
        raise Damaged(path, error, FORMAT.way_out) from None
    provenance = Provenance(**{name: fields[name] for name in Provenance._fields if name in fields})
    stored = Stored.from_json(fields)
    metadata = replace(metadata, noise_size=metadata.noise_size or _whitened_size(metadata, provenance))
    return RecordingSidecar(
        metadata, provenance, stored, fields["chunk_rows"], fields.get("packed_bytes"), fields.get("storage", {})
    )


def _whitened_size(metadata: Metadata, provenance: Provenance) -> float | None:
    """Return the scale of the whitening that gave an output's floats, which older sidecars have only in its fit."""
    scaling = [text for text in provenance.steps if text.startswith(("whiten(", "map(", "spikeinterface:"))]
    fits = [found for found in provenance.fitted if scaling and found.get("step") == scaling[-1]]
    scale = fits[-1].get("scale") if fits and metadata.dtype.kind == "f" and metadata.gains is None else None
    return float(scale) if isinstance(scale, (int, float)) and 0 < scale < 1e30 else None


def zarr_chunks(array: Path, sidecar: RecordingSidecar) -> list[Path]:
    """Return the files of an output's array that hold its chunks."""
    return sorted(array.glob("[0-9]*.0" if sidecar.zarr_format == 2 else "c.*"))


def find_damage(layout: OutputPaths, sidecar: RecordingSidecar) -> str | None:
    """Return what is missing or cut, as a phrase."""
    metadata = sidecar.metadata
    if sidecar.packed_bytes and not cbin_index(layout.samples).exists():
        return f"{cbin_index(layout.samples).name} is missing"
    parts = [(layout.samples, sidecar.packed_bytes or metadata.samples * metadata.channels * metadata.dtype.itemsize)]
    if metadata.sync_ids and not sidecar.storage.get("archive"):
        parts.append(
            (layout.sync, SYNC_HEADER + metadata.samples * len(metadata.sync_ids) * metadata.sync_dtype.itemsize)
        )
    for path, size in parts:
        if not path.exists():
            return f"{path.name} is missing"
        if sidecar.chunk_rows:
            expected, found = -(-metadata.samples // sidecar.chunk_rows), len(zarr_chunks(path, sidecar))
            if found != expected:
                return f"{path.name} holds {found:,} chunks in place of {expected:,}"
            name = ".zarray" if sidecar.zarr_format == 2 else "zarr.json"
            described = read_json(path / name, {"shape": [COUNT]})
            if not described or described["shape"][:1] != [metadata.samples]:
                return f"the {name} of {path.name} does not give its {metadata.samples:,} samples"
        elif path.stat().st_size != size:
            return f"{path.name} holds {path.stat().st_size:,} bytes in place of {size:,}"
    return None
