"""Designs Butterworth and notch filters, and works out the margin and the precision that each one needs.

The filters are those of `scipy.signal.butter` and `iirnotch`. They are derived here directly as polynomials in
`z - 1`, which avoids both the cancellation in converting SciPy's coefficients and the second that its import takes.
"""

import cmath
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# How much of the impulse response may lie beyond the margin: 0.07 LSB of a full-scale 16-bit signal.
_TAIL = 2e-6


@dataclass(frozen=True)
class Section:
    """With `d = z - 1`: `gain * (d^2 + slope * d + level * z) / (d^2 + denominator[0] * d + denominator[1])`.

    Of first order: `gain * (d + slope) / (d + denominator[0])`. Unlike coefficients of `z`, these stay precise for
    poles near 1, which is where low cut-offs put them.
    """

    denominator: tuple[float, ...]
    gain: float
    slope: float = 0
    level: float = 0

    def zeros_at(self, delta: Any) -> Any:
        if len(self.denominator) == 1:
            return self.gain * (delta + self.slope)
        return self.gain * (delta * (delta + self.slope) + self.level * (delta + 1))

    def apply(self, signal: NDArray[np.float64]) -> NDArray[np.float64]:
        """Filter forwards along the first axis, from the state that a constant first row would have left."""
        delta = np.poly1d([1, -1])
        zeros, poles = np.array(self.zeros_at(delta)), np.array(np.poly1d([1, *self.denominator])(delta))
        order = len(self.denominator)
        inputs = np.pad(signal, [(order, 0), (0, 0)], "edge")
        outputs = inputs * (zeros.sum() / poles.sum())
        for row in range(order, len(inputs)):
            outputs[row] = zeros[::-1] @ inputs[row - order : row + 1] - poles[:0:-1] @ outputs[row - order : row]
        return np.asarray(outputs[order:])

    @property
    def poles(self) -> tuple[complex, ...]:
        """The section's poles, each less 1."""
        if len(self.denominator) == 1:
            return (complex(-self.denominator[0]),)
        return _roots(*self.denominator)


@dataclass(frozen=True)
class Filter:
    sections: tuple[Section, ...]

    @property
    def gain(self) -> float:
        return math.prod(section.gain for section in self.sections)

    @property
    def padding(self) -> int:
        """The samples that `sosfiltfilt` adds at each end."""
        return 3 * (sum(len(section.denominator) for section in self.sections) + 1)

    def response(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the gain of both passes together, at fractions of the sample rate."""
        delta = np.expm1(2j * np.pi * frequencies)
        gains = [section.zeros_at(delta) / np.polyval((1.0, *section.denominator), delta) for section in self.sections]
        return np.asarray(np.abs(np.prod(gains, axis=0)) ** 2)

    def apply(self, signal: NDArray[Any]) -> NDArray[np.float64]:
        """Filter along the first axis as `sosfiltfilt` does. This is the kernel's twin in NumPy, and is slow."""
        padding = min(self.padding, len(signal) - 1)
        values = np.pad(np.asarray(signal, np.float64), [(padding, padding), (0, 0)], "reflect", reflect_type="odd")
        for _ in range(2):
            for section in self.sections:
                values = section.apply(values)
            values = values[::-1]
        return values[padding : padding + len(signal)]

    @functools.cached_property
    def margin(self) -> int:
        """The samples after which every pole's share of the impulse response has died away."""
        poles = [pole for section in self.sections for pole in section.poles]
        longest = float(self.padding + 1)
        for index, pole in enumerate(poles):
            # In logarithms, because products over many close poles underflow.
            residue = sum(_log_size(section.zeros_at(pole)) for section in self.sections)
            residue -= sum(_log_size(pole - other) for at, other in enumerate(poles) if at != index)
            decay = _decay(pole)
            longest = max(longest, 1 + (residue + math.log(2 / -math.expm1(-decay) / _TAIL)) / decay)
        return math.ceil(longest / 16) * 16

    @functools.cached_property
    def needs_float64(self) -> bool:
        """Whether float32 could be off by more than about 0.1 LSB on a full-scale 16-bit signal."""
        sensitivity = 0.0
        for section in self.sections:
            pole = min(section.poles, key=_decay)
            if _decay(pole) < 0.008:  # Rounding errors in the state outlive too many samples.
                return True
            delta = cmath.exp(1j * cmath.phase(1 + pole)) - 1  # Where a rounded coefficient matters most.
            terms = float(np.polyval((1.0, *section.denominator), abs(delta)))
            sensitivity += terms / abs(complex(np.polyval((1.0, *section.denominator), delta)))
        return bool(sensitivity > 40 or self.gain < 1e-12)


def _log_size(value: complex) -> float:
    return math.log(max(abs(value), 1e-30))


def _decay(pole: complex) -> float:
    """Return by how many nepers a pole's response falls with each sample."""
    return max(-0.5 * math.log1p(max(2 * pole.real + abs(pole) ** 2, -0.999999)), 1e-15)


def _roots(a: complex, b: complex) -> tuple[complex, complex]:
    """Return the roots of `x^2 + a x + b`, the smaller first, without cancellation."""
    spread = cmath.sqrt(a * a - 4 * b)
    larger = max(-a + spread, -a - spread, key=abs) / 2
    return b / larger, larger


def _second_order(a: float, b: float, gain: float, slope: float = 0, level: float = 0) -> Section:
    """Return the section for the analogue denominator `s^2 + a s + b`, by the transform `s = (z - 1) / (z + 1)`.

    That leaves the numerator `s^2` with neither term, gives `s` a slope of 2, and gives 1 a level of 4.
    """
    scale = 1 + a + b
    return Section(((2 * a + 4 * b) / scale, 4 * b / scale), gain / scale, slope, level)


def _prototype_pairs(order: int) -> list[complex]:
    """Return one pole from each conjugate pair of the analogue Butterworth filter, the least resonant first."""
    return [-cmath.exp(1j * math.pi * step / (2 * order)) for step in range(order % 2 + 1, order, 2)]


def highpass(frequency: float, order: int) -> Filter:
    """Return a Butterworth high-pass. Frequencies, here and below, are fractions of the sample rate."""
    w = math.tan(math.pi * frequency)
    real = [Section((2 * w / (1 + w),), 1 / (1 + w))] * (order % 2)
    return Filter((*real, *(_second_order(-2 * p.real * w, w * w, 1) for p in _prototype_pairs(order))))


def lowpass(frequency: float, order: int) -> Filter:
    w = math.tan(math.pi * frequency)
    real = [Section((2 * w / (1 + w),), w / (1 + w), slope=2)] * (order % 2)
    return Filter((*real, *(_second_order(-2 * p.real * w, w * w, w * w, level=4) for p in _prototype_pairs(order))))


def bandpass(low: float, high: float, order: int) -> Filter:
    lower, upper = math.tan(math.pi * low), math.tan(math.pi * high)
    width, product = upper - lower, lower * upper
    sections = [_second_order(width, product, width, slope=2)] * (order % 2)
    for pole in _prototype_pairs(order):
        # The slow poles get the zeros at 0 Hz and the fast ones those at Nyquist, so each pair passes the band flat.
        slow, fast = _roots(-pole * width, product)
        sections.append(_second_order(-2 * slow.real, abs(slow) ** 2, 1))
        sections.append(_second_order(-2 * fast.real, abs(fast) ** 2, width * width, level=4))
    return Filter(tuple(sections))


def notch(frequency: float, q: float) -> Filter:
    width = math.tan(math.pi * frequency / q)
    gain, depth = 1 / (1 + width), 4 * math.sin(math.pi * frequency) ** 2
    return Filter((Section((gain * (2 * width + depth), gain * depth), gain, level=depth),))
