"""Flat binary with a sidecar, and the SpikeInterface folder that wraps the same bytes."""

import contextlib
import functools
import struct
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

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
from headrace.recordings.writers.flat_file import FlatFile, Part
from headrace.storage import revalidation


class FlatSink(RecordingSink):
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

    def _parts(self, folder: Path) -> list[Part]:
        metadata, layout = self.metadata, self.layout(folder / self.path.name)
        part = functools.partial(Part, rows=metadata.samples, task_rows=self.task_rows, staging=folder)
        parts = [part(layout.samples, b"", metadata.channels * metadata.dtype.itemsize)]
        if sync := len(metadata.sync_ids):
            fields = {"descr": metadata.sync_dtype.str, "fortran_order": False, "shape": (metadata.samples, sync)}
            header = b"\x93NUMPY\x01\x00" + struct.pack("<H", SYNC_HEADER - 10) + repr(fields).encode()
            parts.append(part(layout.sync, header.ljust(SYNC_HEADER - 1) + b"\n", sync * metadata.sync_dtype.itemsize))
        return parts


class FolderSink(FlatSink):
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
