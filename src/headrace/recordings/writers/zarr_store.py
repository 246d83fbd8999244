"""Zarr as SpikeInterface lays it out. Each task compresses and writes one chunk, and `commit` writes the rest.

The store's documents are made here, in format 2 or 3, so that they are the same whichever zarr library is installed.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.sink import Counts, Stored
from headrace.errors import UsageError
from headrace.recordings.codecs import DEFAULT_CODEC, Codec, choose_codec
from headrace.recordings.events import EVENT
from headrace.recordings.metadata import UINT16
from headrace.recordings.sidecar import (
    ZARR_COLUMN_ROWS,
    ZARR_EVENTS,
    ZARR_SYNC,
    ZARR_TRACES,
    Encoding,
    OutputPaths,
    RecordingSidecar,
    found_zarr_layout,
    zarr_chunk_name,
)
from headrace.recordings.source import Rows
from headrace.recordings.workspace import Workspace
from headrace.recordings.writers.base import OutputBlock, RecordingSink, contiguous
from headrace.recordings.writers.downstream import (
    needs_time_vector,
    spikeinterface_annotations,
    spikeinterface_class,
    spikeinterface_ids,
    spikeinterface_properties,
    time_pieces,
)
from headrace.storage import revalidation
from headrace.storage.local import sync_path, write_whole
from headrace.storage.objects.paths import pinned
from headrace.storage.objects.store import AT_ONCE, concurrently
from headrace.storage.urls import is_object

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_Files = Iterator[tuple[str, Any]]  # Each file's path within the store, and its bytes.


class ZarrSink(RecordingSink):
    """The sink for a Zarr store, in a folder or in object storage."""

    format = "zarr"
    packing = "compress"

    def __init__(self, path: Path, chain: "Chain", task_rows: int, encoding: Encoding) -> None:
        super().__init__(path, chain, task_rows, encoding)
        if encoding.zarr_format not in (None, 2, 3):
            raise UsageError(f"zarr_format is {encoding.zarr_format!r}. It is 2 or 3.")
        # By default it is the latest that this environment's zarr, and so its SpikeInterface, can read.
        self._version = int(encoding.zarr_format or (2 if version("zarr").startswith("2.") else 3))
        self._codec = choose_codec(encoding.codec)
        if self._codec.name == "wavpack" and self.metadata.dtype == UINT16:
            raise UsageError(
                'WavPack cannot store uint16, which this recording holds. Add astype("int16") (--astype int16) as '
                "the last step, or choose another codec."
            )

    def layout(self, path: Path) -> OutputPaths:  # type: ignore[override]
        return found_zarr_layout(pinned(path))

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, *([self._storage] if self._storage else [])]

    @property
    def names(self) -> Sequence[str]:
        return [self.path.name]

    @property
    def size(self) -> tuple[int, int]:
        return self.raw_size // 8, self.raw_size  # Real recordings compress by 1.5 to 5.

    def memory_outside(self) -> int:
        return self._codec.memory(self.room())

    def prepare(self) -> None:
        self._codec.load()

    def encode(self, rows: Rows, space: Workspace) -> Sequence[Any]:
        # Every chunk has the full shape, the last one too. A codec may lose bits, so the sync channels never get it.
        parts = zip(rows, (self._codec, DEFAULT_CODEC), strict=True)
        return [codec.encode(contiguous(part, self.task_rows, space)) for part, codec in parts if part.size]

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        wanted = {self._chunk_name(int(key.partition("-")[0])) for key in keys}
        return all(wanted <= {*revalidation.names(array)} for array in self._arrays(folder))

    def open(self, folder: Path, *, durable: bool) -> None:
        self._folder, self._durable, self._open_arrays = folder, durable, self._arrays(folder)
        for array in self._open_arrays:
            revalidation.make_folder(array)
        if durable:
            sync_path(folder / self.path.name)

    def write(self, key: str, block: OutputBlock) -> Counts:
        for array, packed in zip(self._open_arrays, block.parts, strict=True):
            write_whole(array / self._chunk_name(block.start), [packed], durable=self._durable)
        return {"clipped": block.space.clipped}

    def flush(self) -> None:
        for array in self._open_arrays:
            sync_path(array)

    def commit(self, stored: Stored) -> None:
        self.note_on_times()
        store, made = self._folder / self.path.name, set[Path]()
        files = ((store / name, content) for name, content in self._files(stored))
        at_once = AT_ONCE if is_object(self.path) else 1
        while batch := list(itertools.islice(files, at_once)):
            for folder in sorted({path.parent for path, _ in batch} - made):
                revalidation.make_folder(folder)
                made.add(folder)
            concurrently(lambda file: write_whole(file[0], [file[1]], durable=False), batch, at_once)

    def close(self) -> None:
        """Do nothing, since each chunk's file is closed as it is written."""

    @property
    def _storage(self) -> dict[str, Any]:
        """How the store differs from Zarr 3 with the default codec."""
        return {
            **({"zarr_format": 2} if self._version == 2 else {}),
            **({"codec": self._codec.config} if self._codec != DEFAULT_CODEC else {}),
        }

    def _files(self, stored: Stored) -> _Files:
        """Yield every file but the chunks of samples."""
        metadata, version = self.metadata, self._version
        attributes = {
            "zarr_class_info": spikeinterface_class("zarrextractors.ZarrRecordingExtractor"),
            "sampling_frequency": metadata.rate,
            "num_segments": 1,
            "annotations": spikeinterface_annotations(metadata),
            # The versions of SpikeInterface that read only Zarr 2 know the probe by its earlier name.
            **({"probe" if version == 2 else "probegroup": {"probes": [metadata.probe]}} if metadata.probe else {}),
            "headrace": RecordingSidecar(
                metadata, self.provenance, stored, self.task_rows, storage=self._storage
            ).to_json(),
        }
        yield from _group_files(version, "", attributes)
        for name, columns, dtype, codec in (
            (ZARR_TRACES, metadata.channels, metadata.dtype, self._codec),
            (ZARR_SYNC, len(metadata.sync_ids), metadata.sync_dtype, DEFAULT_CODEC),
        ):
            if columns:
                yield from _array_files(
                    version, name, (metadata.samples, columns), (self.task_rows, columns), dtype, codec
                )
        yield from _small_array_files(version, "channel_ids", np.array(spikeinterface_ids(metadata)))
        if needs_time_vector(metadata):
            yield from self._column("times_seg0", metadata.samples, np.dtype("float64"), time_pieces(metadata))
        elif metadata.start_time is not None:
            yield from _small_array_files(version, "t_starts", np.array([metadata.start_time]))
        yield from _group_files(version, "properties", {})
        for name, values in spikeinterface_properties(metadata).items():
            yield from _small_array_files(version, f"properties/{name}", values)
        if self.events is not None:
            yield from _group_files(version, ZARR_EVENTS, {})
            for name in EVENT.names or ():
                pieces = (piece[name] for piece in self.events.pieces())
                yield from self._column(f"{ZARR_EVENTS}/{name}", self.events.total, EVENT[name], pieces)

    def _column(self, name: str, length: int, dtype: np.dtype[Any], pieces: Iterable[NDArray[Any]]) -> _Files:
        """Yield a one-dimensional array that may be too long to hold."""
        rows = max(1, min(length, ZARR_COLUMN_ROWS))
        yield from _array_files(self._version, name, [length], [rows], dtype, DEFAULT_CODEC)
        waiting, indices = np.empty(0, dtype), itertools.count()
        for piece in itertools.chain(pieces, [np.zeros(-length % rows, dtype)]):
            waiting = np.concatenate([waiting, piece])
            while len(waiting) >= rows:
                yield f"{name}/{zarr_chunk_name(self._version, next(indices))}", DEFAULT_CODEC.encode(waiting[:rows])
                waiting = waiting[rows:]

    def _chunk_name(self, start: int) -> str:
        return zarr_chunk_name(self._version, start // self.task_rows, 0)

    def _arrays(self, folder: Path) -> list[Path]:
        return [folder / self.path.name / name for name in (ZARR_TRACES, ZARR_SYNC)[: 1 + bool(self.metadata.sync_ids)]]


def _group_files(version: int, name: str, attributes: Mapping[str, Any]) -> _Files:
    if version == 2:
        yield _document(name, ".zgroup", {"zarr_format": 2})
        yield _document(name, ".zattrs", attributes)
    else:
        yield _document(name, "zarr.json", {"attributes": attributes, "zarr_format": 3, "node_type": "group"})


def _array_files(
    version: int, name: str, shape: Sequence[int], chunks: Sequence[int], dtype: np.dtype[Any], codec: Codec | None
) -> _Files:
    """Yield the description of an array, whose chunks are written apart."""
    fill = {"U": "", "b": False}.get(dtype.kind, 0)
    common = {"zarr_format": version, "shape": shape, "fill_value": fill}
    if version == 2:
        layout = {"chunks": chunks, "dtype": dtype.str, "order": "C", "dimension_separator": "."}
        yield _document(name, ".zarray", {**common, **layout, "compressor": codec and codec.config, "filters": None})
        return
    is_text = dtype.kind == "U"  # Zarr 3 has no strings of fixed length.
    plain = {"name": "vlen-utf8" if is_text else "bytes", "configuration": {} if is_text else {"endian": "little"}}
    described = {
        "node_type": "array",
        "data_type": "string" if is_text else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": codec.pipeline(dtype) if codec else [plain],
        "attributes": {},
    }
    yield _document(name, "zarr.json", {**common, **described})


def _small_array_files(version: int, name: str, values: NDArray[Any]) -> _Files:
    """Yield a whole array, in one chunk that is not compressed."""
    from numcodecs import VLenUTF8

    yield from _array_files(version, name, values.shape, [max(1, each) for each in values.shape], values.dtype, None)
    is_text = version == 3 and values.dtype.kind == "U"
    content = VLenUTF8().encode(values.astype(object).ravel()) if is_text else values.tobytes()
    if values.size:
        yield f"{name}/{zarr_chunk_name(version, *[0] * values.ndim)}", content


def _document(folder: str, name: str, content: Any) -> tuple[str, bytes]:
    return f"{folder}/{name}".lstrip("/"), json.dumps(content).encode()
