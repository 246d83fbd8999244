"""An NWB file that Headrace wrote, which holds its own sidecar. Its chunks are decoded outside HDF5, and so at once."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import file_identity
from headrace.errors import InputError
from headrace.recordings.events import EVENT, make_events
from headrace.recordings.readers.zarr_tables import ZarrTable
from headrace.recordings.sidecar import RecordingSidecar, parse_sidecar
from headrace.recordings.source import FileSource, SignalSource
from headrace.storage.documents import LARGEST_OURS, Misfit, parse_json
from headrace.storage.local import File
from headrace.system.extras import need

SAMPLES, SYNC, EVENTS = "acquisition/ElectricalSeries", "acquisition/sync", "acquisition/events"
SIDECAR = "scratch/headrace"


def read_nwb_sidecar(path: Path) -> RecordingSidecar | None:
    """Return None for another program's file, and for one whose samples have since been stored in another way."""
    if not path.is_file():
        return None
    try:
        with _opened(path) as file:
            if SIDECAR not in file or file[SIDECAR].id.get_storage_size() > LARGEST_OURS:
                return None
            sidecar = parse_sidecar(parse_json(file[SIDECAR].asstr()[()]), path)
            return sidecar if sidecar and _is_as_written(file, sidecar) else None
    except (OSError, KeyError, TypeError, AttributeError, UnicodeError, Misfit):
        return None


def open_nwb_output(path: Path, sidecar: RecordingSidecar) -> SignalSource:
    tables = []
    with _opened(path) as file:
        for name, (columns, dtype) in _series(sidecar).items():
            dataset, places = file[f"{name}/data"], dict[int, tuple[int, int]]()
            dataset.id.chunk_iter(functools.partial(_remember, places))
            tables.append(_ChunkTable(path, columns, dtype, 0, len(dataset), dataset.chunks, name, places))
    total = sidecar.provenance.events
    events = None if total is None else functools.partial(_read_events, path, total)
    return FileSource(sidecar.metadata, tables[0], sync_table=tables[1] if tables[1:] else None, events=events)


@dataclass(frozen=True)
class _ChunkTable(ZarrTable):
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
        with File(self.path) as file:
            file.read_into(packed := bytearray(size), offset)
        planes = np.frombuffer(isal_zlib.decompress(packed, bufsize=into.nbytes), np.uint8)
        for at, plane in enumerate(planes.reshape(self.dtype.itemsize, *self.chunk_shape)):
            into.view(np.uint8)[:, at :: self.dtype.itemsize] = plane


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = need("h5py", "nwb", f"Reading {path.name}")
    with path.open("rb") as raw, h5py.File(raw) as file:  # By name, HDF5 would clash with the user's own handle.
        yield file


def _remember(places: dict[int, tuple[int, int]], chunk: Any) -> None:
    places[chunk.chunk_offset[0]] = chunk.byte_offset, chunk.size


def _series(sidecar: RecordingSidecar) -> dict[str, tuple[int, np.dtype[Any]]]:
    metadata = sidecar.metadata
    sync = {SYNC: (len(metadata.sync_ids), metadata.sync_dtype)} if metadata.sync_ids else {}
    return {SAMPLES: (metadata.channels, metadata.dtype), **sync}


def _is_as_written(file: Any, sidecar: RecordingSidecar) -> bool:
    for name, (columns, dtype) in _series(sidecar).items():
        data = file[f"{name}/data"]
        found = (data.shape, data.chunks, data.dtype, data.compression, data.shuffle, data.fletcher32)
        if found != ((sidecar.metadata.samples, columns), (sidecar.chunk_rows, columns), dtype, "gzip", True, False):
            return False
    return True


def _read_events(path: Path, total: int) -> NDArray[Any]:
    try:
        with _opened(path) as file:
            return make_events(*(file[f"{EVENTS}/{name}"][:] if total else [] for name in EVENT.names or ()))
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"The events in {path} cannot be read ({error}). Copy the file again.") from error
