"""The steps that a user can ask for: their arguments, checked, and what each does to a recording's facts."""

import numbers
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from headrace.engine.options import one_of, positive_number, whole_number
from headrace.errors import HeadraceWarning, UsageError
from headrace.recordings import filters
from headrace.recordings.facts import INT16, UINT16, Facts, sample_type

_HIGHEST_ORDER = 16
_LONGEST_SHIFT = 256
_LOWEST_FREQUENCY = 1e-7  # Of the sample rate: 0.003 Hz at 30 kHz, with a margin of 40 minutes.


@dataclass(frozen=True, eq=False)
class Step:
    text: str  # As the user would write it.
    after: Facts
    parameters: Any = None  # With `text`, all that its result depends on, as JSON.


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


@dataclass(frozen=True, eq=False)
class Casting(Step):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Mapping(Step):
    function: Callable[..., Any] = field(repr=False)
    margin: int
    version: str | None


def butterworth(facts: Facts, kind: str, frequencies: Sequence[float], order: int) -> Step:
    order = whole_number(order, "order", least=1)
    if order > _HIGHEST_ORDER:
        raise UsageError(f"order is {order}, and the highest is {_HIGHEST_ORDER}. Both passes apply it, so 5 is steep.")
    edges = [_frequency(facts, kind, frequency) for frequency in frequencies]
    if len(edges) == 2 and edges[0] >= edges[1]:
        raise UsageError(f"bandpass needs low below high, and got {edges[0]:g} and {edges[1]:g} Hz. Swap them.")
    design = getattr(filters, kind)(*(edge / facts.rate for edge in edges), order)
    text = f"{kind}({', '.join(f'{edge:g}' for edge in edges)}{f', order={order}' * (order != 5)})"
    return Filtering(text, replace(_signed(facts), filtered=True), edges, design=design)


def notch(facts: Facts, frequency: float, q: float) -> Step:
    frequency, q = _frequency(facts, "notch", frequency), positive_number(q, "q")
    if not _LOWEST_FREQUENCY * facts.rate <= frequency / q < facts.rate / 2:
        raise UsageError(f"q={q:g} makes the notch {frequency / q:g} Hz wide, which cannot be built. 30 is usual.")
    design = filters.notch(frequency / facts.rate, q)
    return Filtering(
        f"notch({frequency:g}, q={q:g})", replace(_signed(facts), filtered=True), [frequency, q], design=design
    )


def phase_shift(facts: Facts, shifts: ArrayLike | None) -> Step:
    if shifts is None and facts.sample_shifts is None:
        raise UsageError(
            "phase_shift needs each channel's ADC delay, and this recording does not say it. Read the recording with "
            "its Neuropixels metadata, or pass phase_shift(shifts), in samples."
        )
    try:
        delays = np.array(facts.sample_shifts if shifts is None else shifts, np.float64)
    except (TypeError, ValueError):
        delays = np.empty(0)
    if delays.shape != (facts.channels,) or not (np.abs(delays) <= _LONGEST_SHIFT).all():
        raise UsageError(
            f"shifts must be one number for each of the {facts.channels} channels, of at most {_LONGEST_SHIFT} samples."
        )
    _warn_of_digital_channels(facts)
    left = None if facts.sample_shifts is None else facts.sample_shifts - delays
    text = "phase_shift()" if shifts is None else "phase_shift(shifts)"
    return Shifting(text, replace(facts, sample_shifts=left), delays.tolist(), shifts=delays)


def reference(facts: Facts, operator: str, by: str | ArrayLike | None) -> Step:
    one_of(operator, "The reference", ("median", "mean"))
    if isinstance(by, str):
        one_of(by, "by", ("shank", None))
        if facts.shanks is None:
            raise UsageError(
                'by="shank" needs a probe, and this recording has none. Pass by= a label for each channel.'
            )
    labels = np.zeros(facts.channels) if by is None else _array(facts.shanks if isinstance(by, str) else by)
    if labels.shape != (facts.channels,) or labels.dtype.hasobject:
        raise UsageError(f'by must be "shank", or one label for each of the {facts.channels} channels.')
    groups = np.unique(labels, return_inverse=True)[1].astype(np.int64)
    text = f"reference({operator!r}{'' if by is None else f', by={by!r}' if isinstance(by, str) else ', by=labels'})"
    return Referencing(text, _signed(facts), groups.tolist(), median=operator == "median", groups=groups)


def select(facts: Facts, indices: Any) -> Step:
    if isinstance(indices, slice):
        try:
            indices = range(facts.channels)[indices]
        except (TypeError, ValueError) as error:
            raise UsageError(f"select cannot use {indices}: {error}.") from None
    chosen = np.atleast_1d(_array(indices))
    if chosen.dtype == bool and chosen.shape == (facts.channels,):
        chosen = np.flatnonzero(chosen)
    elif chosen.dtype.kind == "U" and chosen.ndim == 1:
        if unknown := [str(name) for name in chosen if name not in facts.channel_ids]:
            raise UsageError(f"There is no channel {unknown[0]!r}. The ids start with {facts.channel_ids[0]!r}.")
        chosen = np.array([facts.channel_ids.index(name) for name in chosen])
    if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu":
        raise UsageError("select needs at least one channel: indices, ids, a slice, or a bool for each channel.")
    if outside := [int(index) for index in chosen if not -facts.channels <= int(index) < facts.channels]:
        raise UsageError(f"There is no channel {outside[0]}: this recording has 0 to {facts.channels - 1}.")
    chosen = chosen.astype(np.int64) % facts.channels
    if np.unique(chosen).size < chosen.size:
        raise UsageError(f"select names channel {np.bincount(chosen).argmax()} more than once. Name each once.")
    return Selecting(f"select({chosen.size} channels)", facts.select(chosen), chosen.tolist(), indices=chosen)


def sample_range(facts: Facts, start: int | None, stop: int | None) -> tuple[int, int]:
    first, last = 0 if start is None else start, facts.samples if stop is None else stop
    whole = all(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in (first, last))
    if not whole or not 0 <= first <= last <= facts.samples:
        raise UsageError(
            f"Samples {first} to {last} are not a range within this recording, which has {facts.samples:,}. "
            "Give whole numbers of samples, not seconds."
        )
    return int(first), int(last)


def slice_samples(facts: Facts, start: int | None, stop: int | None) -> Step:
    start, stop = sample_range(facts, start, stop)
    if start == stop:
        raise UsageError(f"slice({start}, {stop}) leaves no samples. Give a stop above the start.")
    return Slicing(f"slice({start}, {stop})", replace(facts, samples=stop - start), start=start)


def astype(facts: Facts, dtype: DTypeLike) -> Step:
    kind = sample_type(dtype)
    return Casting(f"astype({kind.name!r})", replace(facts, dtype=kind))


def map_blocks(facts: Facts, function: Callable[..., Any], margin: int, version: object) -> Step:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"map needs a function of one array, and got {function!r}.")
    margin = whole_number(margin, "margin")
    text = f"map({getattr(function, '__name__', type(function).__name__)}{f', margin={margin}' * bool(margin)})"
    return Mapping(text, facts, function=function, margin=margin, version=None if version is None else str(version))


def _array(values: Any) -> NDArray[Any]:
    """Empty where they make none, for the caller's own check to refuse."""
    try:
        return np.asarray(values)
    except ValueError:
        return np.empty(0)


def _frequency(facts: Facts, step: str, frequency: float) -> float:
    frequency = positive_number(frequency, f"The frequency for {step}")
    if frequency >= facts.rate / 2 * (1 - 2 * _LOWEST_FREQUENCY):
        raise UsageError(
            f"{step} at {frequency:g} Hz is not below the Nyquist frequency: {facts.rate / 2:g} Hz, half of this "
            f"recording's rate of {facts.rate:g} Hz. Choose a lower cut-off, or check that the rate and the stream are "
            "the ones you mean."
        )
    if frequency < _LOWEST_FREQUENCY * facts.rate:
        raise UsageError(f"{step} at {frequency:g} Hz is too low. The lowest is {_LOWEST_FREQUENCY * facts.rate:g} Hz.")
    return frequency


def _signed(facts: Facts) -> Facts:
    _warn_of_digital_channels(facts)
    return replace(facts, dtype=INT16) if facts.dtype == UINT16 else facts


def _warn_of_digital_channels(facts: Facts) -> None:
    if digital := [name for name in facts.channel_ids if re.fullmatch(r"(nidq|obx\d*)#XD\d+", name)]:
        message = f"{digital[0]} holds digital lines, which this step destroys. select() the analogue channels first."
        warnings.warn(message, HeadraceWarning, stacklevel=2)
