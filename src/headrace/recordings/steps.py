"""The steps that a user can ask for: their arguments, checked, and what each does to a recording's facts."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from headrace.engine.options import one_of, positive_number, whole_number
from headrace.errors import UsageError, warn
from headrace.recordings import filters, scaling
from headrace.recordings.marks import DIGITAL_WORD
from headrace.recordings.metadata import FLOAT32, INT16, UINT16, Metadata, sample_type

_HIGHEST_ORDER = 16
_LONGEST_SHIFT = 256
_LOWEST_FREQUENCY = 1e-7  # Of the sample rate: 0.003 Hz at 30 kHz, with a margin of 40 minutes.
_LARGEST_FACTOR = 10_000


@dataclass(eq=False)
class Fit:
    """A step's statistics. They are found when first needed, once for all the recordings that share the step."""

    kind: Literal["bad_channels", "whitening"] | None = None  # None where they were given.
    settings: dict[str, Any] = field(default_factory=dict)
    found: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Step:
    text: str  # As the user would write it.
    after: Metadata
    parameters: Any = None  # With `text`, all that its result depends on, as JSON.
    fit: Fit | None = None
    conversion: scaling.Conversion | None = None  # Where it cannot run on the stored numbers as they are.


@dataclass(frozen=True, eq=False, kw_only=True)
class Filtering(Step):
    design: filters.Filter


@dataclass(frozen=True, eq=False, kw_only=True)
class Shifting(Step):
    shifts: NDArray[np.float64]


@dataclass(frozen=True, eq=False, kw_only=True)
class Referencing(Step):
    median: bool
    groups: NDArray[np.int64]  # For each channel.


@dataclass(frozen=True, eq=False, kw_only=True)
class Selecting(Step):
    indices: NDArray[np.int64]


@dataclass(frozen=True, eq=False, kw_only=True)
class Slicing(Step):
    start: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Decimating(Step):
    factor: int
    reach: int  # Of its filter, to either side. Zero for none.


@dataclass(frozen=True, eq=False)
class Placing(Step):
    """It gives the channels a probe."""


@dataclass(frozen=True, eq=False)
class Casting(Step):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class MapStep(Step):
    function: Callable[..., Any] = field(repr=False)
    margin: int
    version: str | None


def butterworth(metadata: Metadata, kind: str, frequencies: Sequence[float], order: int) -> Step:
    order = whole_number(order, "order", least=1)
    if order > _HIGHEST_ORDER:
        raise UsageError(f"order is {order}, and the highest is {_HIGHEST_ORDER}. Both passes apply it, so 5 is steep.")
    edges = [_frequency(metadata, kind, frequency) for frequency in frequencies]
    if len(edges) == 2 and edges[0] >= edges[1]:
        raise UsageError(f"bandpass needs low below high, and got {edges[0]:g} and {edges[1]:g} Hz. Swap them.")
    design = getattr(filters, kind)(*(edge / metadata.rate for edge in edges), order)
    text = f"{kind}({', '.join(f'{edge:g}' for edge in edges)}{f', order={order}' * (order != 5)})"
    if kind == "lowpass":
        return _keeping_level(text, metadata, edges, design)
    return Filtering(text, replace(centred(metadata), filtered=True), edges, design=design)


def notch(metadata: Metadata, frequency: float, q: float) -> Step:
    frequency, q = _frequency(metadata, "notch", frequency), positive_number(q, "q")
    if not _LOWEST_FREQUENCY * metadata.rate <= frequency / q < metadata.rate / 2:
        raise UsageError(f"q={q:g} makes the notch {frequency / q:g} Hz wide, which cannot be built. 30 is usual.")
    design = filters.notch(frequency / metadata.rate, q)
    return _keeping_level(f"notch({frequency:g}, q={q:g})", metadata, [frequency, q], design)


def _keeping_level(text: str, metadata: Metadata, parameters: list[float], design: filters.Filter) -> Step:
    """Return a filter that passes 0 Hz, after which the type and the offsets still hold."""
    warn_of_digital_channels(metadata)
    has_level = bool(scaling.silence(metadata).any())
    return Filtering(text, replace(metadata, filtered=True), parameters + ["level"] * has_level, design=design)


def phase_shift(metadata: Metadata, shifts: ArrayLike | None) -> Step:
    if shifts is None and metadata.sample_shifts is None:
        raise UsageError(
            "phase_shift needs each channel's ADC delay, and this recording does not say it. Read the recording with "
            "its Neuropixels metadata, or pass phase_shift(shifts), in samples."
        )
    try:
        delays = np.array(metadata.sample_shifts if shifts is None else shifts, np.float64)
    except (TypeError, ValueError):
        delays = np.empty(0)
    if delays.shape != (metadata.channels,) or not (np.abs(delays) <= _LONGEST_SHIFT).all():
        raise UsageError(
            f"shifts must be one number for each of the {metadata.channels} channels, "
            f"of at most {_LONGEST_SHIFT} samples."
        )
    warn_of_digital_channels(metadata)
    left = None if metadata.sample_shifts is None else metadata.sample_shifts - delays
    text = "phase_shift()" if shifts is None else "phase_shift(shifts)"
    after = replace(metadata, sample_shifts=left)
    return Shifting(text, after, delays.tolist(), conversion=scaling.about_zero(metadata), shifts=delays)


def reference(metadata: Metadata, operator: str, by: str | ArrayLike | None) -> Step:
    one_of(operator, "The reference", ("median", "mean"))
    groups, text = groups_of(metadata, by), f"reference({operator!r}{by_text(by)})"
    after = centred(metadata)
    conversion = scaling.in_microvolts(metadata, groups)
    return Referencing(text, after, groups.tolist(), conversion=conversion, median=operator == "median", groups=groups)


def groups_of(metadata: Metadata, by: str | ArrayLike | None) -> NDArray[np.int64]:
    if isinstance(by, str):
        one_of(by, "by", ("shank", None))
        if metadata.shanks is None:
            raise UsageError(
                'by="shank" needs a probe, and this recording has none. Pass by= a label for each channel.'
            )
    labels = np.zeros(metadata.channels) if by is None else _array(metadata.shanks if isinstance(by, str) else by)
    if labels.shape != (metadata.channels,) or labels.dtype.hasobject:
        raise UsageError(f'by must be "shank", or one label for each of the {metadata.channels} channels.')
    return np.unique(labels, return_inverse=True)[1].astype(np.int64)


def by_text(by: str | ArrayLike | None) -> str:
    return "" if by is None else f", by={by!r}" if isinstance(by, str) else ", by=labels"


def select(metadata: Metadata, indices: Any) -> Step:
    chosen = channel_indices(metadata, indices, "select")
    return Selecting(f"select({chosen.size} channels)", metadata.select(chosen), chosen.tolist(), indices=chosen)


def channel_indices(metadata: Metadata, indices: Any, name: str, *, may_be_empty: bool = False) -> NDArray[np.int64]:
    if isinstance(indices, slice):
        try:
            indices = range(metadata.channels)[indices]
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} cannot use {indices}: {error}.") from None
    chosen = np.atleast_1d(_array(indices))
    if chosen.dtype == bool and chosen.shape == (metadata.channels,):
        chosen = np.flatnonzero(chosen)
    elif chosen.dtype.kind == "U" and chosen.ndim == 1:
        if unknown := [str(each) for each in chosen if each not in metadata.channel_ids]:
            raise UsageError(f"There is no channel {unknown[0]!r}. The ids start with {metadata.channel_ids[0]!r}.")
        chosen = np.array([metadata.channel_ids.index(each) for each in chosen])
    if may_be_empty and np.shape(chosen) == (0,) and (chosen.dtype.kind == "i" or not len(indices)):
        return np.empty(0, np.int64)
    if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu":
        raise UsageError(f"{name} needs at least one channel: indices, ids, a slice, or a bool for each channel.")
    if outside := [int(index) for index in chosen if not -metadata.channels <= int(index) < metadata.channels]:
        raise UsageError(f"There is no channel {outside[0]}: this recording has 0 to {metadata.channels - 1}.")
    chosen = chosen.astype(np.int64) % metadata.channels
    if np.unique(chosen).size < chosen.size:
        raise UsageError(f"{name} names channel {np.bincount(chosen).argmax()} more than once. Name each once.")
    return chosen


def sample_range(metadata: Metadata, start: int | None, stop: int | None) -> tuple[int, int]:
    first, last = 0 if start is None else start, metadata.samples if stop is None else stop
    whole = all(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in (first, last))
    if not whole or not 0 <= first <= last <= metadata.samples:
        raise UsageError(
            f"Samples {first} to {last} are not a range within this recording, which has {metadata.samples:,}. "
            "Give whole numbers of samples, not seconds."
        )
    return int(first), int(last)


def slice_samples(metadata: Metadata, start: int | None, stop: int | None) -> Step:
    start, stop = sample_range(metadata, start, stop)
    if start == stop:
        raise UsageError(f"slice({start}, {stop}) leaves no samples. Give a stop above the start.")
    return Slicing(f"slice({start}, {stop})", metadata.sliced(start, stop), start=start)


def decimate(metadata: Metadata, factor: int, antialias: bool = True) -> Step:
    factor = whole_number(factor, "factor", least=1)
    if factor > _LARGEST_FACTOR:
        raise UsageError(f"factor is {factor:,}, and the largest is {_LARGEST_FACTOR:,}. Decimate in two steps.")
    reach = 10 * factor if one_of(antialias, "antialias", (True, False)) and factor > 1 else 0
    if reach and reach >= metadata.samples:
        raise UsageError(
            f"decimate({factor}) needs more than {reach:,} samples for its filter, and this recording has "
            f"{metadata.samples:,}. The factor is not a rate: from 30 kHz, decimate(12) gives 2.5 kHz."
        )
    if reach:
        warn_of_digital_channels(metadata)
    text = call_text("decimate", str(factor), antialias=(bool(antialias), True))
    return Decimating(text, metadata.decimated(factor), factor=factor, reach=reach)


def unrounded(steps: Sequence[Step]) -> list[Step]:
    """These steps, giving what a later step would get from them."""
    last = next((step for step in reversed(steps) if not isinstance(step, (Placing, Selecting, Slicing))), None)
    return [*steps] if last is None or isinstance(last, Casting) else [*steps, astype(steps[-1].after, FLOAT32)]


def unprocessed(metadata: Metadata, steps: Sequence[Step]) -> list[Step]:
    """Steps that choose the same channels and times from the source, and change no sample."""
    kept: list[Step] = []
    factor = 1
    for step in steps:
        match step:
            case Selecting():
                kept.append(select(metadata, step.indices))
            case Slicing():
                stop = min((step.start + step.after.samples) * factor, metadata.samples)
                kept.append(slice_samples(metadata, step.start * factor, stop))
            case Placing(after=placed):
                after = replace(metadata, positions=placed.positions, shanks=placed.shanks, probe=placed.probe)
                kept.append(replace(step, after=after))
            case Decimating():
                factor *= step.factor
        metadata = kept[-1].after if kept else metadata
    return kept


def call_text(name: str, *first: str, **options: tuple[Any, Any]) -> str:
    """Each option is its value and its default, and is shown where they differ."""
    shown = [
        f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
        for key, (value, default) in options.items()
        if not np.array_equal(value, default)
    ]
    return f"{name}({', '.join([*first, *shown])})"


def astype(metadata: Metadata, dtype: DTypeLike, gain: float | None = None) -> Step:
    kind, gain = sample_type(dtype), None if gain is None else positive_number(gain, "gain")
    after, conversion = scaling.cast(metadata, kind, gain)
    return Casting(call_text("astype", repr(kind.name), gain=(gain, None)), after, conversion=conversion)


def check_rounding(metadata: Metadata, before: Sequence[Step], dtype: DTypeLike) -> None:
    """Refuse a change of type that would round the signal away, and warn of one that may."""
    if metadata.dtype != FLOAT32 or (name := sample_type(dtype).name) == "float32" or metadata.noise_size is not None:
        return
    gain, is_mapped = float(np.abs(scaling.gains_of(metadata)).min()), any(isinstance(step, MapStep) for step in before)
    if gain in (1e3, 1e6):
        message = (
            f"astype({name!r}) would round these samples to whole {'milli' * (gain == 1e3)}volts. Give the µV that one "
            f"bit is to stand for, as in astype({name!r}, gain=0.195)."
        )
        if gain == 1e6 and not is_mapped:
            raise UsageError(message)
        warn(message)
    elif sizes := [step.after.noise_size for step in before if step.after.noise_size]:
        if sizes[-1] < scaling.LEAST_NOISE_BITS:
            warn(
                f"astype({name!r}) rounds whitened noise of size {sizes[-1]:g} to a few levels, unless the function "
                f"for map has scaled it. If that has not, use astype({name!r}, gain={sizes[-1] / 200:g})."
            )


def map_blocks(metadata: Metadata, function: Callable[..., Any], margin: int, version: object) -> Step:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"map needs a function of one array, and got {function!r}.")
    margin = whole_number(margin, "margin")
    text = f"map({getattr(function, '__name__', type(function).__name__)}{f', margin={margin}' * bool(margin)})"
    after = replace(metadata, noise_size=None)  # The function may scale them.
    return MapStep(text, after, function=function, margin=margin, version=None if version is None else str(version))


def _array(values: Any) -> NDArray[Any]:
    """Empty where they make none, for the caller's own check to refuse."""
    try:
        return np.asarray(values)
    except ValueError:
        return np.empty(0)


def _frequency(metadata: Metadata, step: str, frequency: float) -> float:
    frequency = positive_number(frequency, f"The frequency for {step}")
    if frequency >= metadata.rate / 2 * (1 - 2 * _LOWEST_FREQUENCY):
        raise UsageError(
            f"{step} at {frequency:g} Hz is not below the Nyquist frequency: {metadata.rate / 2:g} Hz, half of this "
            f"recording's rate of {metadata.rate:g} Hz. Choose a lower cut-off, or check that the rate and the stream "
            "are the ones you mean."
        )
    if frequency < _LOWEST_FREQUENCY * metadata.rate:
        raise UsageError(
            f"{step} at {frequency:g} Hz is too low. The lowest is {_LOWEST_FREQUENCY * metadata.rate:g} Hz."
        )
    return frequency


def centred(metadata: Metadata) -> Metadata:
    """After a step that takes out the level."""
    warn_of_digital_channels(metadata)
    dtype, properties = INT16 if metadata.dtype == UINT16 else metadata.dtype, dict(metadata.properties)
    if scaling.PHYSICAL_OFFSET in properties:
        properties[scaling.PHYSICAL_OFFSET] = [0.0] * metadata.channels
    return replace(metadata, dtype=dtype, offsets=None, properties=properties)


def warn_of_digital_channels(metadata: Metadata) -> None:
    if digital := [name for name in metadata.channel_ids if DIGITAL_WORD.fullmatch(name)]:
        message = f"{digital[0]} holds digital lines, which this step destroys. select() the analogue channels first."
        warn(message)
