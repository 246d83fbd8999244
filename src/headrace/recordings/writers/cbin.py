"""mtscomp's `.cbin`. Each task compresses one chunk into a file of its own, and `commit` joins them.

SpikeGLX's own rows, unchanged, make an archive: the sync channels are its last columns, and a `.meta` lies beside it.
That is the raw file's own, with its sizes changed where only a part is kept.
"""

import hashlib
import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.checkpoint.sink import Counts, Stored
from headrace.errors import UsageError
from headrace.recordings.gap_filling import Filled
from headrace.recordings.metadata import INT16, Metadata
from headrace.recordings.readers.files import spikeglx_meta_of
from headrace.recordings.sidecar import Encoding, RecordingSidecar, cbin_index
from headrace.recordings.source import Concatenation, Relabelled, Rows, SignalNode
from headrace.recordings.steps.selection import Slice
from headrace.recordings.workspace import Workspace
from headrace.recordings.writers.base import OutputBlock, StagedChunks, contiguous, write_json
from headrace.recordings.writers.binary import FlatFileSpec, FlatSink
from headrace.storage.local import File

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_LEVEL = 1  # Nearly all of what mtscomp's level 6 saves, in an eighth of the time.
_STRIP = 32  # Channels that are transposed at a time.


class CbinSink(FlatSink):
    """The sink for a `.cbin` and its `.ch`."""

    format = "cbin"
    packing = "compress"

    def __init__(self, path: Path, chain: "Chain", task_rows: int, encoding: Encoding) -> None:
        super().__init__(path, chain, task_rows, encoding)
        raw_meta, content = _archived_meta(chain) or (None, None)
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
        """Whether differences are stored. Those of floats would not add up to the same samples again."""
        return self.metadata.dtype.kind != "f"

    def _parts(self, folder: Path) -> list[FlatFileSpec]:
        return super()._parts(folder)[1:]


def _archived_meta(chain: "Chain") -> tuple[Path, bytes] | None:
    """Return the raw `.meta` and the archive's. Return None unless the chain holds SpikeGLX's own rows, unchanged."""
    metadata, raw = chain.metadata, [source for source in chain.walk() if not source.parts]
    if not all(map(_keeps_rows, chain.walk())) or metadata.dtype != INT16:
        return None
    if (metadata.channels, metadata.sync_ids) != (raw[0].metadata.channels, raw[0].metadata.sync_ids):
        return None
    path = spikeglx_meta_of(raw[0])
    assert path
    content = path.read_bytes()
    size = metadata.samples * (metadata.channels + len(metadata.sync_ids)) * INT16.itemsize
    if len(raw) == 1 and re.search(rb"(?m)^fileSizeBytes=%d\s*$" % size, content):
        return path, content
    return path, _resized(content, size, metadata)


def _keeps_rows(source: SignalNode) -> bool:
    if not source.parts:
        return spikeglx_meta_of(source) is not None
    if (steps := getattr(source, "steps", None)) is not None:
        return all(isinstance(step, Slice) for step in steps)
    return isinstance(source, (Concatenation, Filled, Relabelled))


def _resized(content: bytes, size: int, metadata: Metadata) -> bytes:
    fields: dict[str, object] = {"fileSizeBytes": size, "fileTimeSecs": metadata.samples / metadata.rate, "fileSHA1": 0}
    if metadata.start_time is not None and b"firstSample=" in content:
        fields["firstSample"] = round(metadata.start_time * metadata.rate)
    for key, value in fields.items():
        line = f"{key}={value}".encode()
        content, found = re.subn(rb"(?m)^%b=[^\r\n]*" % key.encode(), line, content)
        content = content if found else content.rstrip() + b"\n" + line + b"\n"
    return content
