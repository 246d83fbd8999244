"""Flat binary with a sidecar, and the SpikeInterface folder that wraps the same bytes."""

import contextlib
import functools
import struct
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.checkpoint.sink import Counts, Stored
from headrace.recordings.sidecar import (
    FOLDER_EVENTS,
    SYNC_HEADER,
    RecordingSidecar,
    flat_events,
    flat_layout,
    folder_layout,
)
from headrace.recordings.writers.base import OutputBlock, RecordingSink, write_json
from headrace.recordings.writers.downstream import (
    kilosort_probe,
    needs_time_vector,
    spikeinterface_annotations,
    spikeinterface_class,
    spikeinterface_ids,
    spikeinterface_properties,
    time_pieces,
)
from headrace.storage import revalidation
from headrace.storage.local import PAGE, DirectFile, File, bytes_of, file_system, is_remote
from headrace.storage.network_file import NetworkFile
from headrace.units import format_size

_SEAM = 2 * PAGE


class FlatFileSpec(NamedTuple):
    """The place and the size of a flat file, and how its bytes are divided among the tasks."""

    path: Path
    header: bytes  # Whole pages.
    row_bytes: int
    rows: int
    task_rows: int
    staging: Path

    @property
    def size(self) -> int:
        return len(self.header) + self.rows * self.row_bytes

    @property
    def seams(self) -> Path | None:
        shares_pages = self.task_rows < self.rows and self.task_rows * self.row_bytes % PAGE
        return self.staging / f"{self.path.name}.seams" if shares_pages else None

    @property
    def seams_size(self) -> int:
        return -(-self.rows // self.task_rows) * _SEAM

    def cuts(self, row: int) -> tuple[int, int, int, int]:
        """Return where the task at this row starts, where its whole pages start and stop, and where it stops."""
        start, stop = (len(self.header) + min(at, self.rows) * self.row_bytes for at in (row, row + self.task_rows))
        first = min(start + -start % PAGE, stop)
        return start, first, max(first, stop - stop % PAGE), stop

    def is_reserved(self) -> bool:
        sizes = {self.path: self.size} | ({self.seams: self.seams_size} if self.seams else {})
        return all((status := revalidation.stat(path)) and status.st_size == size for path, size in sizes.items())


class FlatFile:
    """One file of rows that tasks on many machines fill. No two tasks write the same page of it.

    A client with a cache of its own may send a whole page for a part of one, and so undo another's write. Most tasks
    are whole pages anyway. Where they are not, each leaves its ends in two pages of its own in NAME.seams, for `join`.
    Opening the file changes no byte, since other machines may have written theirs already.
    """

    def __init__(self, part: FlatFileSpec, *, durable: bool) -> None:
        self._part, self._durable, self._kind = part, durable, file_system(part.path)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self._open())
            self._file.reserve(part.size)
            self._seams = stack.enter_context(File(part.seams, write=True, read=False)) if part.seams else None
            if self._seams:
                self._seams.reserve(part.seams_size)
            self.close = stack.pop_all().close

    def write(self, row: int, rows: Any) -> None:
        part, view = self._part, bytes_of(rows)
        start, first, last, _ = part.cuts(row)
        if row == 0:
            self._file.write_at(part.header, 0)
        if not self._seams:
            self._file.write_at(view, start)
            return
        self._file.write_at(view[first - start : last - start], first)
        ends = (bytes(end).ljust(PAGE, b"\0") for end in (view[: first - start], view[last - start :]))
        self._seams.write_at(b"".join(ends), row // part.task_rows * _SEAM)

    def sync(self) -> None:
        for file in filter(None, (self._file, self._seams)):
            file.sync()

    def join(self) -> None:
        """Copy the tasks' ends from the seams into the file, once every task is written."""
        if not self._seams:
            return
        with File(self._part.path, write=True, read=False) as file:
            place, run = 0, b""
            for offset, piece in self._ends():
                if offset != place + len(run) or len(run) >= PAGE:
                    file.write_at(run, place)
                    place, run = offset, b""
                run += piece
            file.write_at(run, place)
            if self._durable:
                file.sync()

    def way(self) -> str | None:
        """Return a sentence on how the file was written, or None if there was no choice."""
        if not isinstance(self._file, NetworkFile):
            return None
        ways = self._file.ways
        if not ways.direct.written and not ways.cached.written:
            return None
        names = ["in direct writes", "through the client's cache"]
        chosen, other = ways.direct, ways.cached
        if ways.best is ways.cached or not ways.direct.written:
            chosen, other, names = other, chosen, names[::-1]
        if chosen.rate and other.rate:
            why = f": {format_size(chosen.rate)}/s, against {format_size(other.rate)}/s {names[1]}"
        else:
            why = ", with too little to compare another way" if ways.direct.written else ", the only way open to it"
        return f"{self._part.path.name} went to network storage ({self._kind}) {names[0]}{why}."

    def _open(self) -> File:
        path = self._part.path
        if self._part.header:  # Its writes are too small to be worth a wait each.
            return File(path, write=True, read=False)
        if is_remote(self._kind):
            return NetworkFile(path)
        # Unsynced samples would otherwise pile up, and every checkpoint would take longer than the last.
        return DirectFile(path) if self._durable else File(path, write=True, read=False)

    def _ends(self) -> Iterator[tuple[int, bytes]]:
        part = self._part
        assert part.seams
        revalidation.exists(part.seams)  # Other machines have written to it.
        with part.seams.open("rb", buffering=1 << 20) as seams:
            for row in range(0, part.rows, part.task_rows):
                (start, first, last, stop), seam = part.cuts(row), seams.read(_SEAM)
                yield start, seam[: first - start]
                yield last, seam[PAGE : PAGE + stop - last]


class FlatSink(RecordingSink):
    """The sink for interleaved samples in one file, with the sync channels and a sidecar beside it."""

    format = "binary"
    layout = staticmethod(flat_layout)
    _events_file = staticmethod(flat_events)
    _files: Sequence[FlatFile] = ()

    @property
    def names(self) -> Sequence[str]:
        companions = (self._probe_file(self.path), self._events_file(self.path))
        return [path.name for path in (*companions, *reversed(self.layout(self.path)))]

    @property
    def size(self) -> tuple[int, int]:
        return self.raw_size, self.raw_size

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        return all(part.is_reserved() for part in self._parts(folder))

    def open(self, folder: Path, *, durable: bool) -> None:
        self._folder, self._files = folder, ()
        for part in self._parts(folder):
            if part.path.parent != folder:
                revalidation.make_folder(part.path.parent)
            self._files = [*self._files, FlatFile(part, durable=durable)]

    def write(self, key: str, block: OutputBlock) -> Counts:
        for file, rows in zip(self._files, block.parts, strict=False):
            file.write(block.start, rows)
        return {"clipped": block.space.clipped}

    def flush(self) -> None:
        for file in self._files:
            file.sync()

    def commit(self, stored: Stored) -> None:
        self._complete(RecordingSidecar(self.metadata, self.provenance, stored))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # On a network, closing may be what reports a failed write.
            for file in self._files:
                stack.callback(file.close)
                if way := file.way():
                    self.note(way)

    def _complete(self, description: RecordingSidecar) -> None:
        for file in self._files:
            file.join()
        path = self._folder / self.path.name
        write_json(self.layout(path).sidecar, description.to_json())
        if probe := kilosort_probe(self.metadata):
            write_json(self._probe_file(path), probe)
        if self.events is not None:
            self.events.save(self._events_file(path))

    @staticmethod
    def _probe_file(path: Path) -> Path:
        return path.with_name(f"{path.name}.probe.json")

    def _parts(self, folder: Path) -> list[FlatFileSpec]:
        metadata, layout = self.metadata, self.layout(folder / self.path.name)
        part = functools.partial(FlatFileSpec, rows=metadata.samples, task_rows=self.task_rows, staging=folder)
        parts = [part(layout.samples, b"", metadata.channels * metadata.dtype.itemsize)]
        if sync := len(metadata.sync_ids):
            fields = {"descr": metadata.sync_dtype.str, "fortran_order": False, "shape": (metadata.samples, sync)}
            header = b"\x93NUMPY\x01\x00" + struct.pack("<H", SYNC_HEADER - 10) + repr(fields).encode()
            parts.append(part(layout.sync, header.ljust(SYNC_HEADER - 1) + b"\n", sync * metadata.sync_dtype.itemsize))
        return parts


class FolderSink(FlatSink):
    """The sink for a folder that SpikeInterface loads, which holds the same flat file."""

    format = "folder"
    layout = staticmethod(folder_layout)

    @property
    def names(self) -> Sequence[str]:
        return [self.path.name]

    @staticmethod
    def _probe_file(path: Path) -> Path:
        return path / "kilosort_probe.json"  # SpikeInterface would take a probe.json for its own.

    @staticmethod
    def _events_file(path: Path) -> Path:
        return path / FOLDER_EVENTS

    def commit(self, stored: Stored) -> None:
        super().commit(stored)
        self.note_on_times()
        metadata, folder = self.metadata, self._folder / self.path.name
        properties = spikeinterface_properties(metadata)
        (folder / "properties").mkdir(exist_ok=True)
        for name, values in properties.items():
            np.save(folder / "properties" / f"{name}.npy", values)
        if metadata.probe:
            probes = {"specification": "probeinterface", "version": "0.5.0", "probes": [metadata.probe]}
            for name in ("probegroup.json", "probe.json"):  # SpikeInterface 0.104 knows only the second.
                write_json(folder / name, probes)
        if needs_time_vector(metadata):
            with (folder / "times_cached_seg0.npy").open("wb") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": (metadata.samples,)}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(piece.data for piece in time_pieces(metadata))
        traces = {
            "file_paths": [self.layout(folder).samples.name],
            "sampling_frequency": metadata.rate,
            "num_channels": metadata.channels,
            "dtype": metadata.dtype.str,
            "channel_ids": spikeinterface_ids(metadata),
            "t_starts": None if metadata.start_time is None or needs_time_vector(metadata) else [metadata.start_time],
            "time_axis": 0,
            "file_offset": 0,
            "is_filtered": metadata.filtered,
        }
        write_json(folder / "binary.json", self._extractor("binaryrecordingextractor.BinaryRecordingExtractor", traces))
        write_json(
            folder / "si_folder.json", self._extractor("binaryfolder.BinaryFolderRecording", {"folder_path": "."})
        )

    def _extractor(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        described = {"kwargs": arguments, "annotations": spikeinterface_annotations(self.metadata), "properties": {}}
        return {**spikeinterface_class(name), **described, "relative_paths": True}
