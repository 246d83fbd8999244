"""Opens one segment of a SpikeInterface recording, with its channels' labels as it has them now."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from spikeinterface.core import BaseRecording, concatenate_recordings

from headrace.errors import InputError, UsageError, warn
from headrace.recordings.bridge.built import Built
from headrace.recordings.bridge.clocks import clock_of
from headrace.recordings.bridge.objects import held, library_name, lineage
from headrace.recordings.bridge.versions import has_time_vector, segments_of
from headrace.recordings.bridge.walking import Walk
from headrace.recordings.metadata import Metadata, nearest_sample_type
from headrace.recordings.readers.headerless import StatedLayout, check_agrees
from headrace.recordings.readers.labels import labelled
from headrace.recordings.readers.segments import Segment
from headrace.recordings.source import Relabelled
from headrace.recordings.steps.phase_shift import PhaseShift
from headrace.units import count

_KEEPS_SCALE = re.compile(
    r"core\.|preprocessing\.(astype|clip|common_reference|decimate|depth_order|detect_bad_channels|filter|phase_shift"
    r"|interpolate_bad_channels|remove_artifacts|resample|silence_periods|zero_channel_pad)|sortingcomponents\.motion"
)


def open_recording(recording: Any, stream: str | None, segment: Segment, given: StatedLayout) -> Built:
    name, segments = type(recording).__name__, recording.get_num_segments()
    if stream is not None:
        raise UsageError("A SpikeInterface recording is one stream. Choose it in its reader, and leave out stream=.")
    if segment == "all" and segments > 1:
        recording, segments = concatenate_recordings([recording]), 1
    index = segment if isinstance(segment, int) else 0
    if index >= segments or (segment is None and segments > 1):
        raise InputError(
            f"This {name} has {count(segments, 'segment')}. Choose one, as in segment=0, or join them with "
            'segment="all".'
        )
    if not recording.get_num_samples(index) or not recording.get_num_channels():
        raise InputError(f"This {name} holds no samples. Check its files, and its slices.")

    walk, top = Walk(recording), segments_of(recording)[index]
    built = walk.segment(index)
    metadata, notes = labelled(
        built.metadata,
        np.asarray(recording.channel_ids),
        {key: recording.get_property(key) for key in recording.get_property_keys()},
        {key: recording.get_annotation(key, copy=False) for key in recording.get_annotation_keys()},
        recording.get_probegroup() if recording.has_probe() else None,
    )
    metadata = replace(metadata, rate=recording.sampling_frequency, **_clock(walk, top, built.metadata))
    metadata = replace(metadata, noise_size=_whitened_size(recording) or metadata.noise_size)
    if metadata.used is None and walk.unused_ids:
        metadata = replace(
            metadata, used=np.array([each not in walk.unused_ids for each in recording.channel_ids.tolist()])
        )
    shifted = any((library_name(each) or "").endswith(".PhaseShiftRecording") for each in lineage(recording))
    if (
        shifted and metadata.sample_shifts is not None
    ):  # It leaves the property as it was, which invites a second shift.
        metadata = replace(metadata, sample_shifts=np.zeros(metadata.channels))
    if (delays := walk.file_delays(top)) is not None:
        metadata = metadata if shifted else replace(metadata, sample_shifts=delays)
        notes.append("The ADC delays are those that the file's metadata gives. SpikeInterface's reader gave others.")
    if walk.has_sync and not metadata.sync_ids:
        notes.append("The sync channels cannot follow this chain's change of samples. Take them from the raw file.")
    if any(isinstance(step, PhaseShift) for each in built.as_source().walk() for step in getattr(each, "steps", ())):
        notes.append("phase_shift runs as a filter, which follows SpikeInterface's FFT up to 0.45 of the sample rate.")
    for note in nearest_sample_type(np.dtype(recording.get_dtype()), name)[1]:
        warn(note)
        notes.append(note)

    beneath = built.source.metadata
    if shift := (metadata.start_time or 0) - (
        built.metadata.start_time or 0
    ):  # Events are timed by the source's clock.
        beneath = replace(beneath, start_time=(beneath.start_time or 0) + shift)
    noted = Relabelled([built.source], beneath)
    noted.notes = [*noted.notes, *notes]
    check_agrees(Relabelled([noted], metadata), given)
    return Built(noted, built.steps).labelled(metadata)


def _whitened_size(recording: Any) -> float | None:
    """Return the size of its noise, if it is whitened and the steps after that keep the samples' scale."""
    name = library_name(recording) or ""
    if name.endswith(".WhitenRecording"):
        return float(recording._kwargs.get("int_scale") or 1)
    if not _KEEPS_SCALE.match(name):
        return None
    inputs = [each for value in recording._kwargs.values() for each in held(value, BaseRecording)]
    sizes = set(map(_whitened_size, inputs))
    return sizes.pop() if len(sizes) == 1 else None


def _clock(walk: Walk, top: Any, ours: Metadata) -> dict[str, Any]:
    """Return the fields in which SpikeInterface's clock replaces ours. Its joins, and some readers, forget the time."""
    theirs, counted = clock_of(top, ours.rate), walk.counted_seconds(top)
    if has_time_vector(top):
        return theirs
    is_counted = counted is not None and abs(theirs.get("start_time", 0) - counted) * ours.rate < 0.5
    return {} if is_counted and ours.start_time is not None else {"start_time": theirs.get("start_time")}
