"""mtscomp's `.cbin`. Each task compresses one chunk into a file of its own, and `commit` joins them.

SpikeGLX's own rows, unchanged, make an archive: the sync channels are its last columns, and a `.meta` lies beside it.
"""

import hashlib
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.checkpoint.sink import Counts, Stored
from headrace.errors import UsageError
from headrace.recordings.sidecar import Encoding, RecordingSidecar, cbin_index
from headrace.recordings.source import Rows
from headrace.recordings.workspace import Workspace
from headrace.recordings.writers.base import OutputBlock, contiguous, write_json
from headrace.recordings.writers.binary import FlatSink
from headrace.recordings.writers.flat_file import Part
from headrace.recordings.writers.spikeglx_meta import archived_meta
from headrace.recordings.writers.staged_chunks import StagedChunks
from headrace.storage.local import File

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_LEVEL = 1  # Nearly all of what mtscomp's level 6 saves, in an eighth of the time.
_STRIP = 32  # Channels that are transposed at a time.


class CbinSink(FlatSink):
    format = "cbin"
    packing = "compress"

    def __init__(self, path: Path, chain: "Chain", task_rows: int, encoding: Encoding) -> None:
        super().__init__(path, chain, task_rows, encoding)
        raw_meta, content = archived_meta(chain) or (None, None)
        self._meta: bytes | None = content
        self._is_archive, beside = raw_meta is not None, path.with_suffix(".meta")
        if raw_meta and beside.is_file() and (beside.samefile(raw_meta) or beside.read_bytes() == self._meta):
            self._meta = None  # It is there already, as when the archive lies beside its raw file.
        elif raw_meta and beside.is_file() and path.with_suffix(".bin").exists():
            raise UsageError(f"{beside} describes another recording, and {path.name} needs that name. Choose another.")

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, *["archive"] * self._is_archive]

    @property
    def names(self) -> Sequence[str]:
        return [*[self.path.with_suffix(".meta").name] * bool(self._meta), cbin_index(self.path).name, *super().names]

    @property
    def size(self) -> tuple[int, int]:
        return 2 * self.raw_size // 5, 2 * self.raw_size  # The chunks, and then the file that joins them.

    def stored(self) -> Stored | None:
        stored, meta = super().stored(), self.path.with_suffix(".meta")
        return (
            stored._replace(damage=f"{meta.name} is missing") if stored and self._meta and not meta.exists() else stored
        )

    def memory_outside(self) -> int:
        return self.room() + 4 * self.task_rows * _STRIP * self.metadata.dtype.itemsize + 1_000_000

    def encode(self, rows: Rows, space: Workspace) -> Sequence[Any]:
        packer, pieces = zlib.compressobj(_LEVEL), []
        strips = [rows.samples[:, start : start + _STRIP] for start in range(0, self.metadata.channels, _STRIP)]
        for strip in [*strips, rows.sync] if self._is_archive and rows.sync.size else strips:
            if self._differences:
                strip = np.diff(strip, axis=0, prepend=strip.dtype.type(0))
            pieces.append(packer.compress(np.ascontiguousarray(strip.T).data))
        return [[*pieces, packer.flush()], contiguous(rows.sync, len(rows.sync), space)]

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        return super().holds(folder, keys) and StagedChunks(folder, self.path.name).holds(keys)

    def open(self, folder: Path, *, durable: bool) -> None:
        super().open(folder, durable=durable)
        self._chunks = StagedChunks(folder, self.path.name)
        self._chunks.open(durable=durable)

    def write(self, key: str, block: OutputBlock) -> Counts:
        self._chunks.write(block.start, block.parts[0])
        return super().write(key, OutputBlock(block.start, block.parts[1:], block.space))

    def flush(self) -> None:
        super().flush()
        self._chunks.flush()

    def commit(self, stored: Stored) -> None:
        metadata, path = self.metadata, self._folder / self.path.name
        starts, offsets = range(0, metadata.samples, self.task_rows), [0]
        checksum = hashlib.sha1(usedforsecurity=False)
        columns = metadata.channels + len(metadata.sync_ids) * self._is_archive
        with File(path, write=True, read=False) as file:
            for packed in self._chunks.read(starts):
                file.write_at(packed, offsets[-1])
                checksum.update(packed)
                offsets.append(offsets[-1] + len(packed))
            file.resize(offsets[-1])
        index = {
            "algorithm": "zlib",
            "chunk_bounds": [*starts, metadata.samples],
            "chunk_offsets": offsets,
            "chunk_order": "F",
            "comp_level": _LEVEL,
            "do_spatial_diff": False,
            "do_time_diff": self._differences,
            "dtype": metadata.dtype.name,
            "n_channels": columns,
            "sample_rate": metadata.rate,
            "sha1_compressed": checksum.hexdigest(),
            "sha1_uncompressed": None,  # It needs the samples in order. Each chunk has zlib's checksum of them.
            "shape": [metadata.samples, columns],
            "version": "1.0",
        }
        write_json(cbin_index(path), index)
        if self._meta:
            path.with_suffix(".meta").write_bytes(self._meta)
        storage = {"archive": True} if self._is_archive else {}
        self._complete(RecordingSidecar(metadata, self.provenance, stored, packed_bytes=offsets[-1], storage=storage))

    @property
    def _differences(self) -> bool:
        """The differences of floats would not add up to the same samples again."""
        return self.metadata.dtype.kind != "f"

    def _parts(self, folder: Path) -> list[Part]:
        return super()._parts(folder)[1:]
