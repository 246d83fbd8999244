"""Headrace's own outputs: flat binary, a SpikeInterface folder, Zarr, `.cbin` and NWB."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import digest
from headrace.errors import InputError
from headrace.recordings import sidecar as stored
from headrace.recordings.codecs import DEFAULT_CODEC, Codec
from headrace.recordings.events import EVENT, load_events
from headrace.recordings.readers import cbin
from headrace.recordings.readers.candidate import Candidate
from headrace.recordings.readers.nwb_output import open_nwb_output, read_nwb_sidecar
from headrace.recordings.readers.zarr_tables import BloscTable, CodecTable, decode_blosc
from headrace.recordings.sidecar import OutputPaths, RecordingSidecar
from headrace.recordings.source import FileSource, SampleTable, SignalSource

_IN_A_FOLDER = ("headrace.json", "binary.json", "si_folder.json", "traces_cached_seg0.raw", "zarr.json", ".zattrs")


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


def candidate(layout: OutputPaths, sidecar: RecordingSidecar) -> Candidate:
    if layout.sidecar == layout.samples:
        return Candidate(
            layout.samples.name, layout.samples, functools.partial(open_nwb_output, layout.samples, sidecar)
        )
    flat = layout == stored.flat_layout(layout.samples)
    path = layout.samples if flat else layout.samples.parent
    return Candidate(path.name, path, functools.partial(_open, path, layout, sidecar))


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
    return _OurZarr(metadata, samples, [layout.sidecar, path], sync_table=sync, events=events, sidecar=sidecar)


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


@dataclass(frozen=True, eq=False, kw_only=True)
class _OurZarr(FileSource):
    sidecar: RecordingSidecar

    def identity(self) -> Any:
        chunks = (path.stat() for path in stored.zarr_chunks(self.table.path, self.sidecar))
        job = {**self.sidecar.stored.fingerprint, **self.sidecar.stored.reads}
        return [job, digest([(chunk.st_size, chunk.st_mtime_ns) for chunk in chunks])]
