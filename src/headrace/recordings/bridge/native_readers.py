"""SpikeInterface's readers whose samples we can read ourselves. Each function takes a segment and its recording."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, warn
from headrace.recordings.bridge.translation import Translation, Unrecognised, with_sync_of
from headrace.recordings.metadata import Metadata, numbered
from headrace.recordings.readers import cbin, openephys, outputs, spikeglx, zarr_store
from headrace.recordings.readers.files import ArraySource, FileSource, SampleTable
from headrace.recordings.readers.outputs import find_output
from headrace.recordings.sidecar import ZARR_TRACES, cbin_index
from headrace.recordings.source import InputNode, Relabelled, SignalNode
from headrace.recordings.steps.selection import Select

_OWN_FORMATS = (outputs.OutputFormat(), openephys.OpenEphysFormat(), spikeglx.SpikeGlxFormat(), cbin.CbinFormat())


def _columns(
    table: SampleTable,
    wanted: Any,
    metadata: Metadata,
    metadata_files: list[Path],
    notes: list[str],
    own: FileSource | None = None,
) -> Translation:
    """Return these columns of the table as the channels. `own` is the same file, as our own reader opens it."""
    columns = np.arange(table.columns)[wanted]
    if table.dtype != metadata.dtype or columns.size != metadata.channels:
        raise Unrecognised("its file is not as it describes it")
    if own and (own.table != table or own.metadata.samples != metadata.samples):
        own = None
    kept = np.delete(np.arange(table.columns), own.sync_columns)[: own.metadata.channels] if own else np.empty(0, int)
    whole: SignalNode
    if own and np.isin(columns, kept).all():
        hardware: dict[str, Any] = {"used": own.metadata.used, "sample_shifts": own.metadata.sample_shifts}
        labels = with_sync_of(replace(metadata, channel_ids=numbered(len(kept)), **hardware), own.metadata)
        whole, columns = Relabelled([InputNode(replace(own, notes=notes))], labels), np.searchsorted(kept, columns)
    else:
        is_first = np.array_equal(columns, np.arange(metadata.channels))
        labels = metadata if is_first else replace(metadata, channel_ids=numbered(table.columns))
        whole = InputNode(FileSource(labels, table, metadata_files, notes))
    is_whole = np.array_equal(columns, np.arange(whole.metadata.channels))
    return Translation(whole) if is_whole else Translation(whole).then(Select, columns)


def _own(path: Path) -> FileSource | None:
    """Return the file as our own reader opens it, with the sync channels and the events that SpikeInterface leaves."""
    try:
        found = next(filter(None, (each.find(path) for each in _OWN_FORMATS if each.matches(path))), [])
        source = found[0].open() if len(found) == 1 else None
    except (HeadraceError, OSError):
        return None
    return source if isinstance(source, FileSource) else None


def _binary(segment: Any, recording: Any, metadata: Metadata) -> Translation:
    if segment.time_axis != 0:
        raise Unrecognised("it has time_axis=1")
    table = SampleTable(
        Path(segment.file_path).absolute(), int(segment.num_channels), segment.dtype, int(segment.file_offset)
    )
    return _columns(table, slice(None), metadata, [], [], _own(table.path) if find_output(table.path) else None)


def _array(segment: Any, recording: Any, metadata: Metadata) -> Translation:
    return Translation(InputNode(ArraySource(segment._traces, metadata)))


def _neo(segment: Any, recording: Any, metadata: Metadata) -> Translation:
    """Return SpikeGLX, Open Ephys binary or another interleaved file, at the place that neo gives for it."""
    from neo.rawio.baserawio import BaseRawWithBufferApiIO

    reader = segment.neo_reader
    methods = ("get_analogsignal_chunk", "_get_analogsignal_chunk")
    if any(
        getattr(getattr(reader, name), "__func__", None) is not getattr(BaseRawWithBufferApiIO, name)
        for name in methods
    ):
        raise Unrecognised("Headrace has no reader for its format")
    stream = reader.header["signal_streams"][segment.stream_index]
    buffer = reader.get_analogsignal_buffer_description(segment.block_index, segment.segment_index, stream["buffer_id"])
    if buffer["type"] != "raw" or buffer.get("time_axis", 0) != 0 or segment.inverted_gain:
        raise Unrecognised("its samples are not stored as plain rows")
    path, wanted = Path(buffer["file_path"]).absolute(), reader._stream_buffer_slice[stream["id"]]
    table = SampleTable(path, int(buffer["shape"][1]), np.dtype(buffer["dtype"]), int(buffer["file_offset"]))
    notes = _changed_settings(reader, segment.segment_index, str(stream["name"]))
    meta = path.with_suffix(".meta")
    own = _own(path) if meta.is_file() or path.name == openephys.DATA else None
    return _columns(table, slice(None) if wanted is None else wanted, metadata, [meta], notes, own)


def _changed_settings(reader: Any, segment: int, stream: str) -> list[str]:
    """Warn if this file's settings are not the first file's, by which neo describes all of a SpikeGLX run."""
    described = getattr(reader, "signals_info_dict", {})
    first, own = (described.get((index, stream), {}).get("meta", {}) for index in (0, segment))
    keys = ("imroTbl", "snsSaveChanSubset", "imSampRate", "niSampRate", "niMNGain", "niMAGain", "niAiRangeMax")
    if not (first and own and (changed := [key for key in keys if first.get(key) != own.get(key)])):
        return []
    note = (
        f"Segment {segment} of {stream} was recorded with another {' and '.join(changed)} than segment 0, whose "
        "channels, gains and rate SpikeInterface gives it. To get its own, give its file to hr.recording."
    )
    warn(note)
    return [note]


def _zarr(segment: Any, recording: Any, metadata: Metadata) -> Translation:
    array = segment._timeseries
    if type(array.store).__name__ not in ("LocalStore", "DirectoryStore"):
        if type(getattr(array, "chunk_store", None)).__name__ != "DirectoryStore":  # With consolidated metadata.
            raise Unrecognised("it is not on a mounted file system")
    root = Path(getattr(array.store, "root", None) or array.chunk_store.path).absolute()
    if find_output(root) and array.path == ZARR_TRACES and (own := _own(root)):
        return _columns(own.table, slice(None), metadata, [root], [], own)
    table, notes = zarr_store.open_table(root / array.path)
    return _columns(table, slice(None), metadata, [root], notes)


def _cbin(segment: Any, recording: Any, metadata: Metadata) -> Translation:
    path = Path(recording._kwargs["cbin_file_path"])
    metadata_files = [cbin_index(path), path.with_suffix(".meta")]
    wanted = slice(None if segment._load_sync_channel else -1)
    return _columns(cbin.open_table(path), wanted, metadata, metadata_files, [], _own(path))


def exported(segment: Any, metadata: Metadata) -> Translation:
    """Return a recording of ours that has come back."""
    chain = segment.exported.chain
    part = Translation(chain.source, tuple(chain.steps)).as_part()
    return Translation(Relabelled([part], with_sync_of(replace(metadata, used=chain.metadata.used), chain.metadata)))


# By the class of the segment, under spikeinterface.
READERS: dict[str, Callable[[Any, Any, Metadata], Translation]] = {
    "core.binaryrecordingextractor.BinaryRecordingSegment": _binary,
    "core.numpyextractors.NumpyRecordingSegment": _array,
    "core.zarrextractors.ZarrRecordingSegment": _zarr,
    "extractors.cbin_ibl.CBinIblRecordingSegment": _cbin,
    "extractors.neoextractors.neobaseextractor.NeoRecordingSegment": _neo,
}
