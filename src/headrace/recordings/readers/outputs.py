"""Headrace's own outputs: flat binary, a SpikeInterface folder, Zarr, `.cbin` and NWB.

An NWB output holds its own sidecar. Its chunks are decoded outside HDF5, and so in parallel.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import digest, file_identity
from headrace.errors import InputError
from headrace.recordings import sidecar as stored
from headrace.recordings.codecs import DEFAULT_CODEC, Codec
from headrace.recordings.events import EVENT, load_events, make_events
from headrace.recordings.readers import cbin
from headrace.recordings.readers.files import FileSource, SampleTable
from headrace.recordings.readers.signal_format import SignalFormat, StreamSegment
from headrace.recordings.readers.zarr_store import BloscTable, CodecTable, ZarrTable, decode_blosc
from headrace.recordings.sidecar import OutputPaths, RecordingSidecar, parse_sidecar
from headrace.recordings.signal_source import SignalSource
from headrace.storage.documents import LARGEST_OURS, Misfit, parse_json
from headrace.system.extras import need

_IN_A_FOLDER = ("headrace.json", "binary.json", "si_folder.json", "traces_cached_seg0.raw", "zarr.json", ".zattrs")
SAMPLES, SYNC, EVENTS = "acquisition/ElectricalSeries", "acquisition/sync", "acquisition/events"
SIDECAR = "scratch/headrace"


class OutputFormat(SignalFormat):
    """Any finished output of Headrace, which its sidecar describes."""

    def find(self, path: Path) -> list[StreamSegment]:
        return [output_segment(*output)] if (output := find_output(path)) else []

    def find_directly_in(self, folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
        """Return the flat outputs that are in the folder itself, and not below it."""
        sidecars = (file for file in files if file.suffix == ".json" and file.parent == folder)
        return [each for file in sidecars for each in self.find(file) if each.path.parent == folder]

    def find_in(self, folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
        present = set(files)
        flat = [file for file in files if file.suffix == ".json" and file.with_suffix("") in present]
        whole = [file for file in files if file.suffix.lower() in (".zarr", ".nwb") or file.name == "binary.json"]
        return [each for file in (*flat, *whole) for each in self.find(file)]


def find_output(path: Path) -> tuple[OutputPaths, RecordingSidecar] | None:
    """Return the output that `path` is, describes or is a part of."""
    if path.is_dir():
        layouts = [stored.folder_layout(path), stored.found_zarr_layout(path)]
    elif path.name in _IN_A_FOLDER:
        return find_output(path.parent)
    elif path.suffix.lower() == ".nwb" and not stored.flat_layout(path).sidecar.exists():
        return (OutputPaths(path, path, path), found) if (found := read_nwb_sidecar(path)) else None
    else:
        layouts = [stored.flat_layout(path.with_suffix("") if path.suffix == ".json" else path)]
    return next(((layout, found) for layout in layouts if (found := stored.read_sidecar(layout.sidecar))), None)


def is_archive_of_another(data: Path, files: Collection[Path]) -> bool:
    """Return whether `data` is an archive whose input is among these files, and which would so count twice."""
    if data.suffix != ".cbin" or not (output := find_output(data)) or not output[1].storage.get("archive"):
        return False
    return any(file.name in output[1].provenance.inputs and file != data for file in files)


def has_zarr_root(path: Path) -> bool:
    """Return whether a store has the document that is written last, in either format."""
    return stored.found_zarr_layout(path).sidecar.exists()


def output_segment(layout: OutputPaths, sidecar: RecordingSidecar) -> StreamSegment:
    """Return the one segment of an output that `find_output` has found."""
    if layout.sidecar == layout.samples:
        return StreamSegment(layout.samples.name, layout.samples, functools.partial(_open_nwb, layout.samples, sidecar))
    flat = layout == stored.flat_layout(layout.samples)
    path = layout.samples if flat else layout.samples.parent
    return StreamSegment(path.name, path, functools.partial(_open, path, layout, sidecar))


def _open(path: Path, layout: OutputPaths, sidecar: RecordingSidecar) -> SignalSource:
    if damage := stored.find_damage(layout, sidecar):
        raise InputError(f"{path} is not whole: {damage}. Copy it again, or write it again with overwrite=True.")
    if sidecar.chunk_rows:
        return _open_zarr(path, layout, sidecar)
    metadata, metadata_files = sidecar.metadata, [layout.sidecar, *([path] if path.is_dir() else [])]
    samples, sync, meta, events = SampleTable(layout.samples, metadata.channels, metadata.dtype), None, None, None
    is_archive = bool(sidecar.storage.get("archive"))
    if metadata.sync_ids and not is_archive:
        sync = SampleTable(layout.sync, len(metadata.sync_ids), metadata.sync_dtype, stored.SYNC_HEADER)
    if sidecar.packed_bytes:
        samples, columns = cbin.open_table(path), metadata.channels + len(metadata.sync_ids) * is_archive
        if (samples.bounds[-1], samples.columns, samples.dtype) != (metadata.samples, columns, metadata.dtype):
            raise InputError(f"{path} is not what {layout.sidecar.name} describes. Copy the output again.")
        meta = path.with_suffix(".meta") if is_archive and path.with_suffix(".meta").is_file() else None
        metadata_files += [stored.cbin_index(path), *filter(None, [meta])]
    if sidecar.provenance.events is not None:
        metadata_files.append(path / stored.FOLDER_EVENTS if path.is_dir() else stored.flat_events(path))
        events = functools.partial(load_events, metadata_files[-1])
    return FileSource(metadata, samples, metadata_files, sync_table=sync, events=events, spikeglx_meta=meta)


def _open_zarr(path: Path, layout: OutputPaths, sidecar: RecordingSidecar) -> SignalSource:
    metadata, key = sidecar.metadata, stored.zarr_chunk_name(sidecar.zarr_format, "{}", "{}")

    def table(array: Path, columns: int, dtype: np.dtype[Any], codec: Codec) -> SampleTable:
        shape = (sidecar.chunk_rows or 1, columns)
        if codec.name == "blosc":
            return BloscTable(array, columns, dtype, 0, metadata.samples, shape, key)
        return CodecTable(array, columns, dtype, 0, metadata.samples, shape, key, codec=codec)

    codec = Codec(sidecar.storage.get("codec", DEFAULT_CODEC.config))
    samples = table(layout.samples, metadata.channels, metadata.dtype, codec)
    sync = table(layout.sync, len(metadata.sync_ids), metadata.sync_dtype, DEFAULT_CODEC) if metadata.sync_ids else None
    total = sidecar.provenance.events
    events = None if total is None else functools.partial(_zarr_events, path, sidecar.zarr_format, total)
    return _ZarrOutput(metadata, samples, [layout.sidecar, path], sync_table=sync, events=events, sidecar=sidecar)


def _zarr_events(store: Path, zarr_format: int, total: int) -> NDArray[Any]:
    rows, pieces = max(1, min(total, stored.ZARR_COLUMN_ROWS)), [np.empty(0, EVENT)]
    for index in range(-(-total // rows)):
        pieces.append(np.empty(rows, EVENT))
        for name in EVENT.names or ():
            path = store / stored.ZARR_EVENTS / name / stored.zarr_chunk_name(zarr_format, index)
            try:
                pieces[-1][name] = decode_blosc(path.read_bytes(), np.empty(rows, EVENT[name]))
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(f"The events in {path} cannot be read ({error}). Copy the store again.") from error
    return np.concatenate(pieces)[:total]


@dataclass(eq=False, kw_only=True)
class _ZarrOutput(FileSource):
    """A Zarr output, which is identified by the job that wrote it."""

    sidecar: RecordingSidecar

    def identity(self) -> Any:
        chunks = (path.stat() for path in stored.zarr_chunks(self.table.path, self.sidecar))
        job = {**self.sidecar.stored.fingerprint, **self.sidecar.stored.reads}
        return [job, digest([(chunk.st_size, chunk.st_mtime_ns) for chunk in chunks])]


def read_nwb_sidecar(path: Path) -> RecordingSidecar | None:
    """Return None for another program's file, and for one whose samples have since been stored in another way."""
    if not path.is_file():
        return None
    try:
        with _opened_hdf5(path) as file:
            if SIDECAR not in file or file[SIDECAR].id.get_storage_size() > LARGEST_OURS:
                return None
            sidecar = parse_sidecar(parse_json(file[SIDECAR].asstr()[()]), path)
            return sidecar if sidecar and _is_as_written(file, sidecar) else None
    except (OSError, KeyError, TypeError, AttributeError, UnicodeError, Misfit):
        return None


def _open_nwb(path: Path, sidecar: RecordingSidecar) -> SignalSource:
    tables = []
    with _opened_hdf5(path) as file:
        for name, (columns, dtype) in _nwb_series(sidecar).items():
            dataset, places = file[f"{name}/data"], dict[int, tuple[int, int]]()
            dataset.id.chunk_iter(functools.partial(_remember, places))
            tables.append(_NwbTable(path, columns, dtype, 0, len(dataset), dataset.chunks, name, places))
    total = sidecar.provenance.events
    events = None if total is None else functools.partial(_nwb_events, path, total)
    return FileSource(sidecar.metadata, tables[0], sync_table=tables[1] if tables[1:] else None, events=events)


@dataclass(frozen=True)
class _NwbTable(ZarrTable):
    """An HDF5 dataset in chunks of whole rows, under the shuffle and gzip filters."""

    series: str = ""
    places: dict[int, tuple[int, int]] = field(default_factory=dict, compare=False)  # By a chunk's first row.

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def scratch(self) -> int:
        return 3 * self.chunk_rows * self.columns * self.dtype.itemsize

    def identity(self) -> Any:
        return [file_identity(self.path), self.series]

    def _decode_piece(self, index: int, column: int, into: NDArray[Any]) -> None:
        offset, size = self.places[self.bounds[index]]
        self.file.read_into(packed := bytearray(size), offset)
        planes = np.frombuffer(isal_zlib.decompress(packed, bufsize=into.nbytes), np.uint8)
        for at, plane in enumerate(planes.reshape(self.dtype.itemsize, *self.chunk_shape)):
            into.view(np.uint8)[:, at :: self.dtype.itemsize] = plane


@contextlib.contextmanager
def _opened_hdf5(path: Path) -> Iterator[Any]:
    h5py = need("h5py", "nwb", f"Reading {path.name}")
    with path.open("rb") as raw, h5py.File(raw) as file:  # By name, HDF5 would clash with the user's own handle.
        yield file


def _remember(places: dict[int, tuple[int, int]], chunk: Any) -> None:
    places[chunk.chunk_offset[0]] = chunk.byte_offset, chunk.size


def _nwb_series(sidecar: RecordingSidecar) -> dict[str, tuple[int, np.dtype[Any]]]:
    metadata = sidecar.metadata
    sync = {SYNC: (len(metadata.sync_ids), metadata.sync_dtype)} if metadata.sync_ids else {}
    return {SAMPLES: (metadata.channels, metadata.dtype), **sync}


def _is_as_written(file: Any, sidecar: RecordingSidecar) -> bool:
    for name, (columns, dtype) in _nwb_series(sidecar).items():
        data = file[f"{name}/data"]
        found = (data.shape, data.chunks, data.dtype, data.compression, data.shuffle, data.fletcher32)
        if found != ((sidecar.metadata.samples, columns), (sidecar.chunk_rows, columns), dtype, "gzip", True, False):
            return False
    return True


def _nwb_events(path: Path, total: int) -> NDArray[Any]:
    try:
        with _opened_hdf5(path) as file:
            return make_events(*(file[f"{EVENTS}/{name}"][:] if total else [] for name in EVENT.names or ()))
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"The events in {path} cannot be read ({error}). Copy the file again.") from error
