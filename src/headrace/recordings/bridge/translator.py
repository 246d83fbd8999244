"""Translates one segment of a SpikeInterface recording, from its readers up. Each step becomes ours or stays theirs."""

import copy
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from spikeinterface.core import BaseRecording, BaseRecordingSegment, concatenate_recordings

from headrace.errors import InputError, UsageError, warn
from headrace.recordings.bridge import native_readers, native_steps
from headrace.recordings.bridge.exported import FeedSegment, HeadraceRecording, HeadraceSegment
from headrace.recordings.bridge.foreign import ForeignNode, ForeignSteps, WholeRecording
from headrace.recordings.bridge.introspection import (
    clock_of,
    describe,
    drop_time_vector,
    has_time_vector,
    held,
    library_name,
    lineage,
    segments_of,
)
from headrace.recordings.bridge.translation import (
    Translation,
    Unrecognised,
    bare_metadata,
    joined_sync,
    sync_after,
    sync_only,
    with_sync_beside,
    with_sync_of,
)
from headrace.recordings.metadata import Metadata, joined, nearest_sample_type
from headrace.recordings.readers.headerless import StatedLayout, check_agrees
from headrace.recordings.readers.labels import labelled
from headrace.recordings.readers.segments import Segment, describe_gap
from headrace.recordings.source import Concatenation, Relabelled
from headrace.recordings.steps.phase_shift import PhaseShift
from headrace.units import count

_KEEPS_SCALE = re.compile(
    r"core\.|preprocessing\.(astype|clip|common_reference|decimate|depth_order|detect_bad_channels|filter|phase_shift"
    r"|interpolate_bad_channels|remove_artifacts|resample|silence_periods|zero_channel_pad)|sortingcomponents\.motion"
)
_JOIN, _APPEND, _CHOOSE = (f"core.segmentutils.{name}SegmentRecording" for name in ("Concatenate", "Append", "Select"))
_PHASE_SHIFT, _DELAYS = "preprocessing.phase_shift.PhaseShiftRecording", "inter_sample_shift"
_SAME_DELAY_SAMPLES = 0.075  # Less than one of the 13 steps in a sample of Neuropixels 1.0.
# Above a step of theirs these stay theirs too, since they tell it which samples it need not compute.
_PLUMBING = (_JOIN, "core.channelslice.ChannelSliceRecording", "core.frameslicerecording.FrameSliceRecording")
# Other readers may share a file position, and the two exceptions have thread pools that must not be entered twice.
_THREAD_SAFE = re.compile(r"core\.|preprocessing\.(?!phase_shift|deepinterpolation)")
# The modules whose steps give the same samples however they are called, given their margins.
_STEADY = re.compile(
    r"(core|extractors)\.|preprocessing\.(astype|average_across_direction|clip|common_reference|correct_lsb|decimate"
    r"|directional_derivative|filter_gaussian|highpass_spatial_filter|interpolate_bad_channels|normalize_scale"
    r"|phase_shift|rectify|resample|scale|unsigned_to_signed|whiten|zero_channel_pad)\."
)


def open_recording(recording: Any, stream: str | None, segment: Segment, given: StatedLayout) -> Translation:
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

    translator, top = _Translator(recording), segments_of(recording)[index]
    translated = translator.segment(index)
    metadata, notes = labelled(
        translated.metadata,
        np.asarray(recording.channel_ids),
        {key: recording.get_property(key) for key in recording.get_property_keys()},
        {key: recording.get_annotation(key, copy=False) for key in recording.get_annotation_keys()},
        recording.get_probegroup() if recording.has_probe() else None,
    )
    metadata = replace(metadata, rate=recording.sampling_frequency, **_clock(translator, top, translated.metadata))
    metadata = replace(metadata, noise_size=_whitened_size(recording) or metadata.noise_size)
    if metadata.used is None and translator.unused_ids:
        metadata = replace(
            metadata, used=np.array([each not in translator.unused_ids for each in recording.channel_ids.tolist()])
        )
    shifted = any((library_name(each) or "").endswith(".PhaseShiftRecording") for each in lineage(recording))
    if (
        shifted and metadata.sample_shifts is not None
    ):  # It leaves the property as it was, which invites a second shift.
        metadata = replace(metadata, sample_shifts=np.zeros(metadata.channels))
    if (delays := translator.file_delays(top)) is not None:
        metadata = metadata if shifted else replace(metadata, sample_shifts=delays)
        notes.append("The ADC delays are those that the file's metadata gives. SpikeInterface's reader gave others.")
    if translator.has_sync and not metadata.sync_ids:
        notes.append("The sync channels cannot follow this chain's change of samples. Take them from the raw file.")
    if any(
        isinstance(step, PhaseShift) for each in translated.as_source().walk() for step in getattr(each, "steps", ())
    ):
        notes.append("phase_shift runs as a filter, which follows SpikeInterface's FFT up to 0.45 of the sample rate.")
    for note in nearest_sample_type(np.dtype(recording.get_dtype()), name)[1]:
        warn(note)
        notes.append(note)

    beneath = translated.source.metadata
    if shift := (metadata.start_time or 0) - (
        translated.metadata.start_time or 0
    ):  # Events are timed by the source's clock.
        beneath = replace(beneath, start_time=(beneath.start_time or 0) + shift)
    noted = Relabelled([translated.source], beneath)
    noted.notes = [*noted.notes, *notes]
    check_agrees(Relabelled([noted], metadata), given)
    return Translation(noted, translated.steps).labelled(metadata)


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


def _clock(translator: "_Translator", top: Any, ours: Metadata) -> dict[str, Any]:
    """Return the fields in which SpikeInterface's clock replaces ours. Its joins, and some readers, forget the time."""
    theirs, counted = clock_of(top, ours.rate), translator.counted_seconds(top)
    if has_time_vector(top):
        return theirs
    is_counted = counted is not None and abs(theirs.get("start_time", 0) - counted) * ours.rate < 0.5
    return {} if is_counted and ours.start_time is not None else {"start_time": theirs.get("start_time")}


class _Translator:
    """The translation of one SpikeInterface recording, in which each of its segments is built once."""

    def __init__(self, recording: Any) -> None:
        self._top = recording
        self._owners: dict[int, tuple[Any, int]] = {}
        self._translated: dict[int, Translation] = {}
        self._besides: dict[int, Translation | None] = {}
        self.unused_ids: set[Any] = set()  # Of the channels that our own readers know to be unused.
        self._file_delays: dict[int, NDArray[np.float64] | None] = {}
        self.has_sync = False  # Whether any of its files has sync channels.
        for each in lineage(recording):
            if library_name(each) != _CHOOSE:  # That one lends its parent's segments.
                self._owners |= {id(segment): (each, index) for index, segment in enumerate(segments_of(each))}

    def segment(self, index: int) -> Translation:
        top, segment = self._top, segments_of(self._top)[index]
        ordinary = type(top).get_traces is BaseRecording.get_traces and "get_traces" not in vars(top)
        if ordinary and id(segment) in self._owners:
            return self._build(segment)
        whole, paths, why = WholeRecording(top, index), list[Path](), "it has a get_traces of its own"
        digest = describe(top, segment, paths)
        known = ForeignSteps(
            digests=(digest, str(index)),
            paths=tuple(paths),
            unsteady=(why,),
            unshareable=(why,),
            readers=((whole, None, 0),),
        )
        metadata, beside = with_sync_beside(
            self._beside(segment) if id(segment) in self._owners else None, _metadata(top, whole)
        )
        return Translation(ForeignNode(whole, metadata, known + _named(top, why), beside))

    def counted_seconds(self, segment: Any) -> float | None:
        """Return the start time that SpikeInterface gives a segment whose clock only counts from a join or a file."""
        if id(segment) not in self._owners:
            return None
        recording, inputs = self._owners[id(segment)][0], self._inputs(segment)
        if library_name(recording) == _JOIN or not inputs:
            return None if clock_of(segment, recording.sampling_frequency) else 0.0
        skipped = vars(segment).get("start_frame", 0) + vars(segment).get("_decimation_offset", 0)
        below = self.counted_seconds(inputs[0])
        return None if below is None else below + skipped / self._owners[id(inputs[0])][0].sampling_frequency

    def file_delays(self, segment: Any) -> NDArray[np.float64] | None:
        """Return the ADC delays that the files give a segment's channels, where SpikeInterface's reader gave others.

        It does after CatGT, and after some Channel Maps. Return None where they agree, or the user has set their own.
        """
        if id(segment) in self._owners and id(segment) not in self._file_delays:
            self._file_delays[id(segment)] = self._find_file_delays(segment)
        return self._file_delays.get(id(segment))

    def _find_file_delays(self, segment: Any) -> NDArray[np.float64] | None:
        recording, inputs = self._owners[id(segment)][0], self._inputs(segment)
        if (theirs := recording.get_property(_DELAYS)) is None:
            return None
        if not inputs:
            ours = self._build(segment).metadata.sample_shifts
            if ours is None or np.allclose(theirs, ours, 0, _SAME_DELAY_SAMPLES):
                return None
            as_read = type(recording)(**recording._kwargs).get_property(_DELAYS)
            return ours if np.array_equal(theirs, as_read) else None
        chosen, below = vars(segment).get("_parent_channel_indices", slice(None)), [*map(self.file_delays, inputs)]
        inherited = self._owners[id(inputs[0])][0].get_property(_DELAYS)
        if below[0] is None or not all(np.array_equal(below[0], each) for each in below):  # type: ignore[arg-type]
            return None
        return below[0][chosen] if np.array_equal(theirs, inherited[chosen]) else None

    def _with_file_delays(self, segment: Any, recording: Any, inputs: list[Any]) -> Any:
        """Return the segment, or a copy that shifts by the files' delays if it is a phase shift by the wrong ones."""
        if library_name(recording) != _PHASE_SHIFT or recording._kwargs[_DELAYS] is not None or len(inputs) != 1:
            return segment
        if (delays := self.file_delays(inputs[0])) is None:
            return segment
        shifted = type(recording)(**recording._kwargs | {_DELAYS: delays})
        index = self._owners[id(segment)][1]
        self._owners[id(corrected := segments_of(shifted)[index])] = shifted, index
        return corrected

    def _build(self, segment: Any) -> Translation:
        if id(segment) not in self._translated:
            inputs = [] if "get_traces" in vars(segment) else self._inputs(segment)
            run = self._with_file_delays(segment, self._owners[id(segment)][0], inputs)
            recording, index = self._owners[id(run)]
            try:
                translated = self._ours(run, recording, inputs)
            except Unrecognised as why:
                translated = self._theirs(run, recording, index, inputs, str(why))
            self._translated[id(segment)] = translated = (
                translated if inputs else self._with_its_clock(translated, segment, recording)
            )
        return self._translated[id(segment)]

    def _with_its_clock(self, leaf: Translation, segment: Any, recording: Any) -> Translation:
        """Return a reader with SpikeInterface's times where it has any, and keep what else ours has found."""
        self.has_sync |= bool(leaf.metadata.sync_ids)
        if leaf.metadata.used is not None:
            self.unused_ids.update(recording.channel_ids[~leaf.metadata.used].tolist())
        if isinstance(leaf.source, ForeignNode) or not (clock := clock_of(segment, leaf.metadata.rate)):
            return leaf
        source = Relabelled([leaf.source], replace(leaf.source.metadata, **clock))
        return Translation(
            source, tuple(it.relabelled(replace(it.metadata, **clock), it.parameters) for it in leaf.steps)
        )

    def _beside(self, segment: Any) -> Translation | None:
        """Return the sync channels, the events and the times of a segment, straight from the files beneath it."""
        if id(segment) not in self._besides:
            recording, inputs = self._owners[id(segment)][0], self._inputs(segment)
            found = None
            if not inputs and "get_traces" not in vars(segment):
                leaf = self._build(segment)
                found = None if isinstance(leaf.source, ForeignNode) else sync_only(leaf)
            elif inputs and library_name(recording) == _JOIN:
                parts = [part for each in inputs if (part := self._beside(each))]
                found = joined_sync(parts) if len(parts) == len(inputs) else None
            elif inputs and (below := self._beside(inputs[0])):
                found = sync_after(below, segment, _metadata(recording, segment))
            self._besides[id(segment)] = found
        return self._besides[id(segment)]

    def _inputs(self, segment: Any) -> list[Any]:
        inputs = (each for value in vars(segment).values() for each in held(value, BaseRecordingSegment))
        return [each for each in inputs if id(each) in self._owners]

    def _ours(self, segment: Any, recording: Any, inputs: list[Any]) -> Translation:
        name, kind, metadata = library_name(recording), library_name(segment), _metadata(recording, segment)
        if type(recording) is HeadraceRecording and type(segment) is HeadraceSegment:
            return native_readers.exported(segment, metadata)
        if not name or not kind:
            raise Unrecognised("it is not SpikeInterface's own class, or has been changed")
        parts = [self._build(each) for each in inputs]
        if name == _APPEND and len(parts) == 1:
            return (
                parts[0]
                if parts[0].metadata.rate == metadata.rate
                else Translation(parts[0].as_part(_as_part(metadata, parts[0])))
            )
        if name in _PLUMBING and all(isinstance(part.source, ForeignNode) and not part.steps for part in parts):
            raise Unrecognised("")
        if not (name == _JOIN or name in native_steps.STEPS or kind in native_readers.READERS):
            raise Unrecognised(f"Headrace has no {'kernel for it' if parts else 'reader for its format'}")
        if metadata.dtype != recording.get_dtype():
            raise Unrecognised(f"its samples are {recording.get_dtype()}")
        try:
            if name == _JOIN:
                kinds = {
                    (len(it.metadata.sync_ids), it.metadata.sync_dtype, *it.metadata.sync_scales.values())
                    for it in parts
                }
                whole = Concatenation(
                    [part.as_part(_as_part(metadata, part, keep_sync=len(kinds) == 1)) for part in parts]
                )
                whole.notes = [*whole.notes, *_breaks(recording, inputs)]
                return Translation(whole)
            if kind in native_readers.READERS:
                return native_readers.READERS[kind](segment, recording, metadata)
            translated = _step(native_steps.STEPS[name], parts, segment, recording).typed(metadata.dtype)
        except UsageError as error:
            raise Unrecognised(f"Headrace's own step would refuse it ({str(error).partition('. ')[0]})") from None
        except (AttributeError, KeyError) as error:
            raise Unrecognised(f"this version of SpikeInterface has changed it ({error})") from None
        if (translated.metadata.samples, translated.metadata.channels) != (metadata.samples, metadata.channels):
            raise Unrecognised("its size is not that of its options")
        return translated

    def _theirs(self, segment: Any, recording: Any, index: int, inputs: list[Any], why: str) -> Translation:
        """Return a copy of the segment, with each input that we can compute replaced. The user's is not changed."""
        # Time vectors reach a step through its input, and a source of ours gives it none.
        whole = not inputs or any(has_time_vector(each) and not _ignores_times(segment) for each in inputs)
        metadata, paths, name = _metadata(recording, segment), list[Path](), library_name(segment)
        known, stand_ins = ForeignSteps(), {}
        for each in () if whole else inputs:
            part = self._build(each)
            if isinstance(part.source, ForeignNode) and not part.steps:
                stand_ins[id(each)], known = part.source.segment, known + part.source.theirs
            else:
                stand_ins[id(each)] = FeedSegment(source := part.as_source(), each)
                beneath = [each.least_task_rows / each.metadata.rate for each in source.walk() if each.foreign]
                known += ForeignSteps(feeds=(source,), chunks=tuple(beneath)) + _pace(
                    source.metadata.rate, source.metadata.channels
                )
        clone = segment if whole else _with_inputs(segment, stand_ins)
        # The times would go to every worker, and only resampling takes its length from them.
        if not whole and _ignores_times(segment) and "resample" not in str(name):
            drop_time_vector(clone)
        margins = (vars(segment).get(key) for key in ("margin", "_margin", "margin_samples"))
        margin = max((each for each in margins if isinstance(each, (int, np.integer))), default=0)
        opaque = (whole and inputs) or any(held(value, BaseRecording) for value in vars(segment).values())
        safe = not opaque and _THREAD_SAFE.match(name or "")
        known += ForeignSteps(
            digests=(describe(recording, segment, paths, () if whole else inputs), str(index)),
            paths=tuple(paths),
            readers=((segment, recording if name else None, index),) * whole,
            margins=(margin / max((*known.rates, metadata.rate)),),
            chunks=tuple(_stored_chunks(segment, metadata)),
            unsteady=() if _STEADY.match(name or "") and not opaque else (type(recording).__name__,),
            unshareable=() if safe else (type(recording).__name__,),
        )
        named = _named(recording, why)
        if whole and inputs:
            named += ForeignSteps(
                notes=(f"So do the steps beneath {type(recording).__name__}, whose times it may need.",)
            )
        if library_name(recording) == _JOIN:
            named += ForeignSteps(notes=tuple(_breaks(recording, inputs)))
        metadata = replace(metadata, **clock_of(segment, metadata.rate))
        if library_name(recording) == _JOIN:
            metadata = replace(metadata, **_clock_of_join(metadata, [self._build(each) for each in inputs]))
        metadata, beside = with_sync_beside(self._beside(segment) if inputs else None, metadata)
        return Translation(ForeignNode(clone, metadata, known + named, beside))


def _ignores_times(segment: Any) -> bool:
    """Return whether its `get_traces` is known not to ask for them. Motion correction lies outside these packages."""
    return (library_name(segment) or "").startswith(("core.", "preprocessing."))


def _metadata(recording: Any, segment: Any) -> Metadata:
    dtype = np.dtype(recording.get_dtype())
    if dtype.kind not in "biuf":
        raise UsageError(f"{type(recording).__name__} holds {dtype}, and samples must be real numbers.")
    dtype = nearest_sample_type(dtype, "")[0]
    return bare_metadata(recording.sampling_frequency, segment.get_num_samples(), dtype, recording.get_num_channels())


def _as_part(metadata: Metadata, part: Translation, *, keep_sync: bool = True) -> Metadata:
    """Return the metadata of a join with the length and the clock of one part, whose own rate may differ a little."""
    own = with_sync_of(
        bare_metadata(metadata.rate, part.metadata.samples, metadata.dtype, metadata.channels), part.metadata
    )
    return own if keep_sync else replace(own, sync_ids=(), sync_dtype=metadata.sync_dtype, sync_scales={})


def _clock_of_join(metadata: Metadata, parts: list[Translation]) -> dict[str, Any]:
    whole = joined([_as_part(metadata, part) for part in parts])
    return {"start_time": whole.start_time, "stretches": whole.stretches}


def _step(known: native_steps.NativeStep, parts: list[Translation], segment: Any, recording: Any) -> Translation:
    options = recording._kwargs
    if type(segment).__name__ != known.segment or len(parts) != 1:
        raise Unrecognised("this version of SpikeInterface has changed it")
    if known.options and (unknown := sorted(options.keys() - set(known.options.split()))):
        raise Unrecognised(f"it has the option {unknown[0]}")
    return known.build(parts[0], segment, options)


def _named(recording: Any, why: str) -> ForeignSteps:
    name = type(recording).__name__
    note = f"{name} runs through SpikeInterface's own get_traces, because {why}."
    named = ForeignSteps((name,), (note,)) if why else ForeignSteps()
    return named + ForeignSteps(kept=(recording,)) + _pace(recording.sampling_frequency, recording.get_num_channels())


def _pace(rate: float, channels: int) -> ForeignSteps:
    return ForeignSteps(rates=(rate,), flows=(rate * channels,))


def _with_inputs(segment: Any, stand_ins: dict[int, Any]) -> Any:
    clone = copy.copy(segment)
    for name, value in vars(segment).items():
        if id(value) in stand_ins:
            vars(clone)[name] = stand_ins[id(value)]
        elif isinstance(value, dict) and held(value, BaseRecordingSegment):
            vars(clone)[name] = {key: stand_ins.get(id(item), item) for key, item in value.items()}
        elif held(value, BaseRecordingSegment) and isinstance(value, (list, tuple)):
            vars(clone)[name] = [stand_ins.get(id(item), item) for item in value]
    return clone


def _stored_chunks(segment: Any, metadata: Metadata) -> list[float]:
    """Return the seconds in a chunk of each HDF5 or Zarr array of samples that it holds."""
    arrays = (value for value in vars(segment).values() if type(value).__module__.startswith(("h5py", "zarr")))
    return [
        array.chunks[0] / metadata.rate
        for array in arrays
        if getattr(array, "chunks", None) and len(array.shape) == 2 and array.shape[0] == metadata.samples
    ]


def _breaks(recording: Any, segments: list[Any]) -> list[str]:
    """Return what a join hides. The user has asked for it, so lost time is only noted, but other channels warn."""
    first, *others = map(_traits, recording._kwargs["recording_list"])
    notes, rate = [], recording.sampling_frequency
    for index, other in enumerate(others, 1):
        if unlike := " and ".join(name for name in first if not np.array_equal(first[name], other[name])):
            notes.append(
                f"Recordings 0 and {index} of a concatenation differ in their {unlike}. The result has the first's."
            )
            warn(notes[-1])
    for index, (before, after) in enumerate(itertools.pairwise(segments)):
        if later := float(after.get_start_time()):  # Zero is what a segment with no time of its own says.
            gap = round((later - float(before.get_start_time())) * rate) - int(before.get_num_samples())
            if problem := describe_gap(gap, rate, f"segment {index}", f"segment {index + 1}"):
                notes.append(f"Joined although {problem}.")
    return notes


def _traits(recording: Any) -> dict[str, Any]:
    """Return what should agree in a join. SpikeInterface compares only the ids, which two banks share."""
    return {
        "gains": recording.get_property("gain_to_uV"),
        "offsets": recording.get_property("offset_to_uV"),
        "positions": recording.get_channel_locations() if recording.has_probe() else recording.get_property("location"),
        "rates": recording.sampling_frequency,
    }
