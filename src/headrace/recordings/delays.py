"""Designs the taps that delay each channel by a fraction of a sample."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.filters import Filter
from headrace.recordings.kernels.strips import ROWS_AT_ONCE, Delay

_TOP = 0.45  # Of the sample rate. An exact delay up to Nyquist would need endless taps.
_TOLERANCE = 6e-6  # Of the signal that the chain lets through: 0.2 LSB at full scale.
_REACH = 2048  # An end rings as 1 / distance, which is below 1e-4 of its jump from here on.
_TAPER = 256


def design_delay(shifts: NDArray[np.float64], filters: Sequence[Filter], samples: int, dtype: Any) -> Delay:
    """As short as the band that `filters` keep allows."""
    length, beta = _shortest_window(tuple(filters))
    distinct, kinds = np.unique(shifts, return_inverse=True)
    lag = min(0, math.floor(-distinct[-1] - length / 2) + 1)
    count = _round_up(max(1, math.ceil(length / 2 - distinct[0]) - lag))
    taps = _windowed_sinc(np.arange(lag, lag + count)[:, None] + distinct, length, beta)

    if samples > _REACH:
        reach, taper = _REACH, 0.5 + 0.5 * np.cos(np.pi * np.arange(_TAPER) / _TAPER)
    else:
        reach, taper = samples, np.ones(_round_up(samples))
    half = max(reach, count - lag) + 2 * ROWS_AT_ONCE
    ringing = _sinc(np.arange(-half, half + 1)[:, None] - distinct)
    ringing[half - lag - np.arange(count)] -= taps
    return Delay(taps.astype(dtype), ringing.astype(dtype), kinds.astype(np.int64), taper.astype(dtype), reach, lag)


def delay_window(delay: Delay, start: int, stop: int, samples: int) -> tuple[int, int]:
    """The input that the output from `start` to `stop` depends on."""
    first, last = start + delay.lag, stop + max(0, delay.lag + len(delay.taps))
    if start < delay.reach:
        first, last = 0, max(last, delay.taper.size)
    if stop > samples - delay.reach:
        first, last = min(first, samples - delay.taper.size), samples
    return max(first, 0), min(last, samples)


@functools.lru_cache(64)
def _shortest_window(filters: tuple[Filter, ...]) -> tuple[int, float]:
    """The length and the shape of a Kaiser window. Closed forms on a coarse grid give every machine the same taps."""
    frequencies = np.linspace(0, 0.5, 501)
    kept = math.prod((kept.response(frequencies) for kept in filters), start=np.ones(frequencies.size))
    # Above the top, a filter's leakage is still heard; an unfiltered band is given up.
    weight = kept if kept[frequencies > _TOP].max() < 1e-3 else np.where(frequencies <= _TOP, kept, 0)
    betas = np.arange(4, 14, 0.5)
    for length in range(2 * ROWS_AT_ONCE, 129, ROWS_AT_ONCE):
        worst = np.zeros(betas.size)
        for fraction in (0.25, 0.5):
            offsets = np.arange(length) - length // 2 + fraction
            taps = _windowed_sinc(offsets[:, None], length, betas)
            response = np.einsum("ft,tb->fb", np.exp(2j * np.pi * np.outer(frequencies, offsets)), taps)
            worst = np.maximum(worst, (np.abs(response - 1) * weight[:, None]).max(axis=0))
        if worst.min() <= _TOLERANCE * weight.max():
            break
    return length, float(betas[worst.argmin()])


def _windowed_sinc(offsets: NDArray[Any], length: int, beta: float | NDArray[Any]) -> NDArray[np.float64]:
    inside = np.clip(1 - (2 * offsets / length) ** 2, 0, None)
    return np.where(inside > 0, _sinc(offsets) * np.i0(beta * np.sqrt(inside)) / np.i0(beta), 0)


def _sinc(offsets: NDArray[Any]) -> NDArray[np.float64]:
    """Exactly zero at whole offsets, so that a whole shift copies samples."""
    return np.asarray(np.where(offsets == np.rint(offsets), offsets == 0, np.sinc(offsets)))


def _round_up(count: int) -> int:
    return -(-count // ROWS_AT_ONCE) * ROWS_AT_ONCE
