"""Keeps microvolts true through a step: which steps need other units than the stored ones, and how to get there.

A sample `x` of a channel stands for `x * gain + offset` µV. Most recordings have one gain and no offset, and their
steps run on the stored numbers as they are.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.facts import FLOAT32, INT16, UINT16, Facts

_HALF_RANGE = 32768.0  # Where offset binary has its zero.
_WHITE_NOISE_BITS = 200.0  # Kilosort's size for whitened noise in int16, which leaves room for 160 times as much.
LEAST_NOISE_BITS = 20.0  # Rounding adds an error of 1.4% to noise of this size.
PHYSICAL_GAIN, PHYSICAL_OFFSET = "gain_to_physical_unit", "offset_to_physical_unit"  # SpikeInterface's properties.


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


def cast(facts: Facts, dtype: np.dtype[Any], gain: float | None = None) -> tuple[Facts, Conversion | None]:
    """Return the facts after a change of type, and what the samples need first so that the new type can hold them."""
    ones, zero = np.ones(facts.channels), float(np.median(silence(facts)))
    scale, shift = ones, 0 * ones
    if gain is not None:
        scale = gains_of(facts) / gain
        shift = _HALF_RANGE * (dtype == UINT16) - silence(facts) * scale
    elif dtype not in (FLOAT32, facts.dtype):
        if facts.noise_size is not None and facts.noise_size < LEAST_NOISE_BITS:
            scale = ones * _WHITE_NOISE_BITS / facts.noise_size
        if dtype == INT16 and zero >= _HALF_RANGE / 2:
            shift = ones * -_HALF_RANGE
        elif dtype == UINT16 and zero < _HALF_RANGE / 2 and (facts.gains is not None or facts.noise_size is not None):
            shift = ones * _HALF_RANGE
    if gain is None and (scale == 1).all() and not shift.any():
        return replace(facts, dtype=dtype), None
    gains = gains_of(facts) / scale if gain is None else ones * gain
    offsets = (0 if facts.offsets is None else facts.offsets) - shift * gains
    properties = dict(facts.properties)
    if PHYSICAL_GAIN in properties:
        physical = np.array(properties[PHYSICAL_GAIN], float) / scale
        level = np.array(properties.get(PHYSICAL_OFFSET, 0), float) - shift * physical
        for name, values in {PHYSICAL_GAIN: physical, PHYSICAL_OFFSET: level}.items():
            properties[name] = [None if np.isnan(each) else each for each in values.tolist()]
    after = replace(
        facts,
        dtype=dtype,
        gains=facts.gains if gain is None and (scale == 1).all() else gains,
        offsets=None if np.abs(offsets / gains).max() < 0.01 else offsets,
        noise_size=facts.noise_size and facts.noise_size * float(np.abs(scale).min()),
        properties=properties,
    )
    return after, Conversion(Affine(scale, shift))
