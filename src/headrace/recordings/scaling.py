"""Keeps microvolts true through a step: which steps need other units than the stored ones, and how to get there.

A sample `x` of a channel stands for `x * gain + offset` µV. Most recordings have one gain and no offset, and their
steps run on the stored numbers as they are.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.metadata import FLOAT32, INT16, UINT16, Metadata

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


def gains_of(metadata: Metadata) -> NDArray[np.float64]:
    return np.ones(metadata.channels) if metadata.gains is None else np.where(metadata.gains == 0, 1.0, metadata.gains)


def zero_levels(metadata: Metadata) -> NDArray[np.float64]:
    """Return the sample that stands for 0 µV in each channel, as far as the offsets say."""
    return np.zeros(metadata.channels) if metadata.offsets is None else -metadata.offsets / gains_of(metadata)


def silence(metadata: Metadata) -> NDArray[np.float64]:
    """Return the sample that stands for silence in each channel. Unsigned samples with no offsets are offset binary."""
    is_offset_binary = metadata.dtype == UINT16 and metadata.offsets is None
    return np.full(metadata.channels, _HALF_RANGE) if is_offset_binary else zero_levels(metadata)


def about_zero(metadata: Metadata) -> Conversion | None:
    """Return the way round a step that takes the sample 0 for silence. Return None where it is."""
    zeros, ones = zero_levels(metadata), np.ones(metadata.channels)
    return Conversion(Affine(ones, -zeros), Affine(ones, zeros)) if zeros.any() else None


def in_microvolts(metadata: Metadata, groups: NDArray[np.int64] | None = None) -> Conversion | None:
    """Return the way round a reference over each group of channels. Return None where they share their units."""
    gains, zeros = gains_of(metadata), zero_levels(metadata)
    groups = np.zeros(metadata.channels, np.int64) if groups is None else groups
    leaders = np.unique(groups, return_index=True)[1][groups]
    if np.array_equal(gains, gains[leaders]) and np.array_equal(zeros, zeros[leaders]):
        return None
    ratios = gains / np.abs(gains).min()  # The finest channels stay whole numbers.
    return Conversion(Affine(ratios, -zeros * ratios), Affine(1 / ratios, np.zeros(metadata.channels)))


def cast(metadata: Metadata, dtype: np.dtype[Any], gain: float | None = None) -> tuple[Metadata, Conversion | None]:
    """Return the facts after a change of type, and what the samples need first so that the new type can hold them."""
    ones, zero = np.ones(metadata.channels), float(np.median(silence(metadata)))
    scale, shift = ones, 0 * ones
    if gain is not None:
        scale = gains_of(metadata) / gain
        shift = _HALF_RANGE * (dtype == UINT16) - silence(metadata) * scale
    elif dtype not in (FLOAT32, metadata.dtype):
        if metadata.noise_size is not None and metadata.noise_size < LEAST_NOISE_BITS:
            scale = ones * _WHITE_NOISE_BITS / metadata.noise_size
        if dtype == INT16 and zero >= _HALF_RANGE / 2:
            shift = ones * -_HALF_RANGE
        elif (
            dtype == UINT16
            and zero < _HALF_RANGE / 2
            and (metadata.gains is not None or metadata.noise_size is not None)
        ):
            shift = ones * _HALF_RANGE
    if gain is None and (scale == 1).all() and not shift.any():
        return replace(metadata, dtype=dtype), None
    gains = gains_of(metadata) / scale if gain is None else ones * gain
    offsets = (0 if metadata.offsets is None else metadata.offsets) - shift * gains
    properties = dict(metadata.properties)
    if PHYSICAL_GAIN in properties:
        physical = np.array(properties[PHYSICAL_GAIN], float) / scale
        level = np.array(properties.get(PHYSICAL_OFFSET, 0), float) - shift * physical
        for name, values in {PHYSICAL_GAIN: physical, PHYSICAL_OFFSET: level}.items():
            properties[name] = [None if np.isnan(each) else each for each in values.tolist()]
    after = replace(
        metadata,
        dtype=dtype,
        gains=metadata.gains if gain is None and (scale == 1).all() else gains,
        offsets=None if np.abs(offsets / gains).max() < 0.01 else offsets,
        noise_size=metadata.noise_size and metadata.noise_size * float(np.abs(scale).min()),
        properties=properties,
    )
    return after, Conversion(Affine(scale, shift))
