"""Keeps microvolts true through a step: which steps need other units than the stored ones, and how to get there.

A sample `x` of a channel stands for `x * gain + offset` µV. Most recordings have one gain and no offset, and their
steps run on the stored numbers as they are.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import warn
from headrace.recordings.facts import FLOAT32, INT16, UINT16, Facts

_HALF_RANGE = 32768.0  # Where offset binary has its zero.
_WHITE_NOISE_BITS = 200.0  # Kilosort's size for whitened noise in int16, which leaves room for 160 times as much.
_LEAST_NOISE_BITS = 20.0  # Rounding adds an error of 1.4% to noise of this size.
_COARSEST_GAIN = 1000.0  # In µV per unit. Floats with such a gain are millivolts or volts.


class Affine(NamedTuple):
    """The change `x * scale + shift`, with a number of each kind for each channel."""

    scale: NDArray[np.float64]
    shift: NDArray[np.float64]


class Conversion(NamedTuple):
    """What is done to the samples before a step, and after it."""

    before: Affine | None = None
    after: Affine | None = None


def gains_of(facts: Facts) -> NDArray[np.float64]:
    return np.ones(facts.channels) if facts.gains is None else np.where(facts.gains == 0, 1.0, facts.gains)


def zero_levels(facts: Facts) -> NDArray[np.float64]:
    """Return the sample that stands for 0 µV in each channel, as far as the offsets say."""
    return np.zeros(facts.channels) if facts.offsets is None else -facts.offsets / gains_of(facts)


def silence(facts: Facts) -> NDArray[np.float64]:
    """Return the sample that stands for silence in each channel. Unsigned samples with no offsets are offset binary."""
    is_offset_binary = facts.dtype == UINT16 and facts.offsets is None
    return np.full(facts.channels, _HALF_RANGE) if is_offset_binary else zero_levels(facts)


def about_zero(facts: Facts) -> Conversion | None:
    """Return the way round a step that takes the sample 0 for silence. Return None where it is."""
    zeros, ones = zero_levels(facts), np.ones(facts.channels)
    return Conversion(Affine(ones, -zeros), Affine(ones, zeros)) if zeros.any() else None


def in_microvolts(facts: Facts, groups: NDArray[np.int64] | None = None) -> Conversion | None:
    """Return the way round a reference over each group of channels. Return None where they share their units."""
    gains, zeros = gains_of(facts), zero_levels(facts)
    groups = np.zeros(facts.channels, np.int64) if groups is None else groups
    leaders = np.unique(groups, return_index=True)[1][groups]
    if np.array_equal(gains, gains[leaders]) and np.array_equal(zeros, zeros[leaders]):
        return None
    ratios = gains / np.abs(gains).min()  # The finest channels stay whole numbers.
    return Conversion(Affine(ratios, -zeros * ratios), Affine(1 / ratios, np.zeros(facts.channels)))


def cast(facts: Facts, dtype: np.dtype[Any]) -> tuple[Facts, Conversion | None]:
    """Return the facts after a change of type, and what the samples need first so that the new type can hold them."""
    scale, shift, zero = 1.0, 0.0, float(np.median(silence(facts)))
    if dtype not in (FLOAT32, facts.dtype):
        if facts.noise_size is not None and facts.noise_size < _LEAST_NOISE_BITS:
            scale = _WHITE_NOISE_BITS / facts.noise_size
        elif facts.dtype == FLOAT32 and np.abs(gains_of(facts)).min() >= _COARSEST_GAIN:
            warn(
                f"astype({dtype.name!r}) rounds these samples to steps of {np.abs(gains_of(facts)).min():,.0f} µV, "
                "since they are floats in volts or millivolts. Leave them as float32."
            )
        if dtype == INT16 and zero >= _HALF_RANGE / 2:
            shift = -_HALF_RANGE
        elif dtype == UINT16 and zero < _HALF_RANGE / 2 and (facts.gains is not None or facts.noise_size is not None):
            shift = _HALF_RANGE
    if (scale, shift) == (1, 0):
        return replace(facts, dtype=dtype), None
    gains, ones = gains_of(facts) / scale, np.ones(facts.channels)
    offsets = (0 if facts.offsets is None else facts.offsets) - shift * gains
    after = replace(
        facts,
        dtype=dtype,
        gains=facts.gains if scale == 1 else gains,
        offsets=None if np.abs(offsets / gains).max() < 0.01 else offsets,
        noise_size=facts.noise_size and facts.noise_size * scale,
    )
    return after, Conversion(Affine(ones * scale, ones * shift))
