"""SpikeInterface's steps that we have kernels for. Each function takes its input, its segment and its options.

A segment's own numbers are what its `get_traces` uses, so they decide. Any doubt leaves the step with SpikeInterface.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.recordings.bridge.built import Built, Unrecognised
from headrace.recordings.steps.bad_channels import InterpolateWithWeights
from headrace.recordings.steps.decimate import Decimate
from headrace.recordings.steps.filter import Butterworth, FilterStep, Notch
from headrace.recordings.steps.local_reference import LocalReference
from headrace.recordings.steps.phase_shift import PhaseShift
from headrace.recordings.steps.reference import Reference
from headrace.recordings.steps.selection import Select, Slice
from headrace.recordings.steps.whiten import WhitenWithMatrix

_SHORTEST_SHIFT_MARGIN = 128  # With less, SpikeInterface's taper shows in its result.
Options = Mapping[str, Any]


def _expect(**options: tuple[Any, Any]) -> None:
    """Raise unless each option, given as its value and the only value that we follow, has that one."""
    for name, (value, followed) in options.items():
        if not (value is followed or (np.isscalar(value) and value == followed)):
            raise Unrecognised(f"it has {name}={value!r}" if np.isscalar(value) else f"it is given {name}")


def _filter_input(built: Built, segment: Any) -> Built:
    _expect(direction=(segment.direction, "forward-backward"), add_reflect_padding=(segment.add_reflect_padding, False))
    return built.rounded(unless=(PhaseShift,))  # Beside a filter, a phase shift needs far fewer taps.


def _butterworth(built: Built, segment: Any, options: Options) -> Built:
    from scipy.signal import iirfilter

    _expect(
        ftype=(options.get("ftype", "butter"), "butter"),
        filter_mode=(segment.filter_mode, "sos"),
        coeff=(options.get("coeff"), None),
    )
    band = options.get("band", [options[name] for name in ("freq_min", "freq_max") if name in options])
    edges, order = [float(edge) for edge in np.ravel(band)], options.get("filter_order", 5)
    kind = options.get("btype", "bandpass" if len(edges) == 2 else "highpass")
    design = iirfilter(order, np.squeeze(edges), fs=built.metadata.rate, btype=kind, ftype="butter", output="sos")
    if kind not in ("bandpass", "highpass") or not np.array_equal(design, segment.coeff):
        raise Unrecognised("its coefficients are not those of its options")
    return _filter_input(built, segment).then(Butterworth, kind, edges, order)


def _notch(built: Built, segment: Any, options: Options) -> Built:
    from scipy.signal import iirnotch

    frequency, q = options["freq"], options["q"]
    if not np.array_equal(iirnotch(frequency / (0.5 * built.metadata.rate), q), segment.coeff):
        raise Unrecognised("its coefficients are not those of its options")
    return _filter_input(built, segment).then(Notch, frequency, q)


def _phase_shift(built: Built, segment: Any, options: Options) -> Built:
    _expect(method=(getattr(segment, "method", "fft"), "fft"))
    if segment.margin < _SHORTEST_SHIFT_MARGIN and segment.margin < 0.02 * built.metadata.rate:
        raise Unrecognised(f"it has margin_ms={options['margin_ms']}")
    if built.metadata.dtype.kind == "u":
        raise Unrecognised("its input is unsigned")
    return built.rounded(unless=(FilterStep,)).then(PhaseShift, segment.sample_shifts)


def _reference(built: Built, segment: Any, options: Options) -> Built:
    operator, channels = "median" if segment.operator == "median" else "mean", built.metadata.channels
    if segment.reference == "local":
        neighbours = [np.flatnonzero(weights) for weights in segment.local_kernel]
        text = f"reference({operator!r}, radius={tuple(map(float, options['local_radius']))})"
        return built.rounded().then(LocalReference, operator, neighbours, text)
    _expect(reference=(segment.reference, "global"), ref_channel_ids=(segment.ref_channel_indices, None))
    labels = None
    if segment.group_indices is not None:
        if not np.array_equal(np.sort(np.concatenate(segment.group_indices)), np.arange(channels)):
            raise Unrecognised("its groups do not hold every channel once")
        labels = np.empty(channels, int)
        for label, members in enumerate(segment.group_indices):
            labels[members] = label
    return built.then(Reference, operator, labels)  # It rounds its input itself.


def _select(built: Built, segment: Any, options: Options) -> Built:
    indices = np.asarray(segment._parent_channel_indices)
    return built if np.array_equal(indices, np.arange(built.metadata.channels)) else built.then(Select, indices)


def _slice(built: Built, segment: Any, options: Options) -> Built:
    return built.then(Slice, segment.start_frame, segment.end_frame)


def _astype(built: Built, segment: Any, options: Options) -> Built:
    source, target = built.metadata.dtype, np.dtype(segment.dtype)
    if source.kind == "f":
        _expect(round=(bool(segment.round), target.kind != "f"))
    elif not np.can_cast(source, target):
        raise Unrecognised(f"it wraps {source} into {target}")
    return built.rounded()


def _whiten(built: Built, segment: Any, options: Options) -> Built:
    matrix = segment.W * (1 if segment.int_scale is None else segment.int_scale)
    return built.rounded().then(WhitenWithMatrix, matrix, segment.M)


def _interpolate(built: Built, segment: Any, options: Options) -> Built:
    bad = np.asarray(segment._bad_channel_indices, int)
    weights = np.zeros((bad.size, built.metadata.channels))
    weights[:, segment._good_channel_indices] = np.asarray(segment._weights).T
    return built.rounded().then(InterpolateWithWeights, weights, bad) if bad.size else built


def _decimate(built: Built, segment: Any, options: Options) -> Built:
    built, antialias = built.rounded(), bool(getattr(segment, "_antialias", False))
    if antialias:
        _expect(decimation_offset=(segment._decimation_offset, 0))
    elif built.metadata.dtype.kind == "f" and np.dtype(segment._dtype).kind != "f":
        raise Unrecognised("it truncates floats")
    elif segment._decimation_offset:
        built = built.then(Slice, segment._decimation_offset, None)
    return built.then(Decimate, segment._decimation_factor, antialias)


def _resample(built: Built, segment: Any, options: Options) -> Built:
    if not hasattr(segment, "_up"):
        raise Unrecognised("before SpikeInterface 0.105 it uses another filter")
    if segment._up != 1 or segment._has_gaps:
        raise Unrecognised("its samples have gaps" if segment._has_gaps else "its new rate does not divide the old")
    return built.rounded().then(Decimate, segment._down, True)


class Known(NamedTuple):
    segment: str  # The name of its class.
    build: Callable[[Built, Any, Options], Built]
    options: str | None  # All that it may have. None where the rest only say how its numbers were found.


_FILTER = "recording dtype margin_ms filter_order ftype filter_mode coeff add_reflect_padding direction"
_BANDS = f"{_FILTER} freq_min freq_max btype ignore_low_freq_error"
_SELECT = Known("ChannelSliceRecordingSegment", _select, None)
_INTERPOLATE = Known("InterpolateBadChannelsSegment", _interpolate, None)
# By the class of the recording, under spikeinterface.
STEPS = {
    "core.channelslice.ChannelSliceRecording": _SELECT,
    "core.frameslicerecording.FrameSliceRecording": Known(
        "FrameSliceRecordingSegment", _slice, "recording parent_recording start_frame end_frame"
    ),
    "preprocessing.astype.AstypeRecording": Known("AstypeRecordingSegment", _astype, "recording dtype round"),
    "preprocessing.common_reference.CommonReferenceRecording": Known(
        "CommonReferenceRecordingSegment",
        _reference,
        "recording dtype reference groups operator ref_channel_ids local_radius min_local_neighbors",
    ),
    "preprocessing.decimate.DecimateRecording": Known(
        "DecimateRecordingSegment", _decimate, "recording dtype margin_ms decimation_factor decimation_offset antialias"
    ),
    "preprocessing.depth_order.DepthOrderRecording": _SELECT,
    "preprocessing.detect_bad_channels.DetectAndRemoveBadChannelsRecording": _SELECT,
    "preprocessing.filter.BandpassFilterRecording": Known("FilterRecordingSegment", _butterworth, _BANDS),
    "preprocessing.filter.FilterRecording": Known("FilterRecordingSegment", _butterworth, f"{_FILTER} band btype"),
    "preprocessing.filter.HighpassFilterRecording": Known("FilterRecordingSegment", _butterworth, _BANDS),
    "preprocessing.filter.NotchFilterRecording": Known("FilterRecordingSegment", _notch, f"{_FILTER} freq q"),
    "preprocessing.interpolate_bad_channels.DetectAndInterpolateBadChannelsRecording": _INTERPOLATE,
    "preprocessing.interpolate_bad_channels.InterpolateBadChannelsRecording": _INTERPOLATE,
    "preprocessing.phase_shift.PhaseShiftRecording": Known(
        "PhaseShiftRecordingSegment", _phase_shift, "recording dtype margin_ms inter_sample_shift method n_taps"
    ),
    "preprocessing.resample.ResampleRecording": Known(
        "ResampleRecordingSegment",
        _resample,
        "recording dtype margin_ms resample_rate gap_tolerance_ms max_denominator",
    ),
    "preprocessing.whiten.WhitenRecording": Known("WhitenRecordingSegment", _whiten, None),
}
