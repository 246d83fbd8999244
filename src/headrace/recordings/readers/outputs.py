"""Headrace's own outputs: flat binary, a SpikeInterface folder, and Zarr."""

import functools
import struct
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from headrace.engine.fingerprint import digest
from headrace.errors import InputError
from headrace.recordings import sidecar as stored
from headrace.recordings.readers.candidate import Candidate
from headrace.recordings.sidecar import Layout, Sidecar
from headrace.recordings.source import FileSource, Rows, Source, Table, cut_rows, rows_room
from headrace.recordings.workspace import Workspace


def find_output(path: Path) -> tuple[Layout, Sidecar] | None:
    """From the output itself, its sidecar, or a file in its folder."""
    if path.is_dir():
        layouts = [stored.folder_layout(path), stored.zarr_layout(path)]
    elif path.name in ("headrace.json", "binary.json", "si_folder.json", "traces_cached_seg0.raw", "zarr.json"):
        return find_output(path.parent)
    else:
        layouts = [stored.flat_layout(path.with_suffix("") if path.suffix == ".json" else path)]
    return next(((layout, found) for layout in layouts if (found := stored.read_sidecar(layout.sidecar))), None)


def candidate(layout: Layout, sidecar: Sidecar) -> Candidate:
    flat = layout == stored.flat_layout(layout.samples)
    path = layout.samples if flat else layout.samples.parent
    return Candidate(path.name, path, functools.partial(_open, path, layout, sidecar))


def _open(path: Path, layout: Layout, sidecar: Sidecar) -> Source:
    if damage := stored.find_damage(layout, sidecar):
        raise InputError(f"{path} is not whole: {damage}. Copy it again, or write it again with overwrite=True.")
    facts = sidecar.facts
    if sidecar.chunk_rows:
        return _ZarrSource(path, layout, sidecar, sidecar.chunk_rows)
    sync = Table(layout.sync, len(facts.sync_ids), facts.sync_dtype, stored.SYNC_HEADER) if facts.sync_ids else None
    metadata = [layout.sidecar, *([path] if path.is_dir() else [])]
    return FileSource(facts, Table(layout.samples, facts.channels, facts.dtype), metadata, sync_table=sync)


class _ZarrSource(Source):
    """Decodes chunks straight into the workspace. Through the zarr library they would lie outside the budget."""

    def __init__(self, path: Path, layout: Layout, sidecar: Sidecar, chunk_rows: int) -> None:
        self.facts, self.name, self.files = sidecar.facts, path.name, [path]
        self._layout, self._chunk_rows, self._job = layout, chunk_rows, sidecar.stored.fingerprint

    def room(self, rows: int) -> int:
        # Whole chunks, which reach past both ends, and as much again as one for its compressed form.
        return rows_room(self.facts, rows + 3 * self._chunk_rows)

    def prepare(self) -> None:
        import numcodecs.blosc  # noqa: F401

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        size = self._chunk_rows
        chunks = range(start // size, -(-stop // size))
        whole = cut_rows(self.facts, len(chunks) * size, space)
        for folder, rows in zip(self._layout[:2], whole, strict=True):
            for at, index in enumerate(chunks if rows.size else ()):
                _decode(stored.zarr_chunk(folder, index), rows[at * size : (at + 1) * size])
        return Rows(*(rows[start - chunks[0] * size : stop - chunks[0] * size] for rows in whole))

    def identity(self) -> Any:
        chunks = (path.stat() for path in sorted(self._layout.samples.glob("c.*")))
        return [self._job, digest([(chunk.st_size, chunk.st_mtime_ns) for chunk in chunks])]


def _decode(path: Path, into: NDArray[Any]) -> None:
    from numcodecs import blosc

    try:
        packed = path.read_bytes()
        # Blosc trusts the sizes in its header, and would read past the end of a file that is cut.
        if struct.unpack_from("<4xI4xI", packed) != (into.nbytes, len(packed)):
            raise RuntimeError("its size is wrong")
        blosc.decompress(packed, into)
    except (OSError, RuntimeError, struct.error) as error:
        raise InputError(f"The chunk {path} cannot be read ({error}). Copy it again, or write it again.") from error
