"""NWB. Each task compresses one HDF5 chunk into a file of its own, and `commit` puts them into the file as they are."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from headrace.checkpoint.sink import Counts, Stored
from headrace.recordings.events import EVENT
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.readers.outputs import EVENTS, SAMPLES, SYNC, read_nwb_sidecar
from headrace.recordings.sidecar import Encoding, RecordingSidecar
from headrace.recordings.source import Rows, rows_room
from headrace.recordings.workspace import Workspace, room
from headrace.recordings.writers import nwb_layout
from headrace.recordings.writers.base import OutputBlock, RecordingSink, contiguous
from headrace.recordings.writers.downstream import needs_time_vector, time_pieces
from headrace.recordings.writers.staged_chunks import StagedChunks
from headrace.system.extras import need

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_LEVEL = 1
_LAYOUT_BYTES = 30_000_000  # What pynwb takes to lay a file out, with the copy of its schema.


class NwbSink(RecordingSink):
    format = "nwb"
    packing = "compress"

    def __init__(self, path: Path, chain: "Chain", task_rows: int, encoding: Encoding) -> None:
        super().__init__(path, chain, task_rows, encoding)
        need("h5py", "nwb", f"Writing {path.name}")
        self._chain, self._session = chain, nwb_layout.checked_metadata(encoding.metadata)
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
        nwb_layout.new_file(self._session, self._chain, "")  # A mistake in the metadata must not wait for the end.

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
        contents = nwb_layout.laid_out(self._session, self._chain, sidecar, self.note)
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
        """Each chunk's file is closed as it is written."""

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
    rows = nwb_layout.COLUMN_ROWS
    return (np.arange(start, min(start + rows, total)) for start in range(0, total, rows))
