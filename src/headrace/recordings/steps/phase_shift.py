"""`phase_shift`: delays each channel by a fraction of a sample.

Its taps depend on the filters beside it, so `recordings/fusion.py` designs them.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from headrace.errors import UsageError
from headrace.recordings import scaling
from headrace.recordings.metadata import Metadata
from headrace.recordings.steps.base import Block, SignalStep, warn_of_digital_channels

if TYPE_CHECKING:
    from headrace.recordings.fusion import OperationBuilder

_LONGEST_SHIFT_SAMPLES = 256


class PhaseShift(SignalStep):
    """Delays each channel by its shift, by default that of its ADC. The signal is zero beyond its ends."""

    name, hides_bad_channels = "phase_shift", True

    def __init__(self, metadata: Metadata, shifts: ArrayLike | None) -> None:
        if shifts is None and metadata.sample_shifts is None:
            raise UsageError(
                "phase_shift needs each channel's ADC delay, and this recording does not say it. Read the recording "
                "with its Neuropixels metadata, or pass phase_shift(shifts), in samples."
            )
        try:
            delays = np.array(metadata.sample_shifts if shifts is None else shifts, np.float64)
        except (TypeError, ValueError):
            delays = np.empty(0)
        if delays.shape != (metadata.channels,) or not (np.abs(delays) <= _LONGEST_SHIFT_SAMPLES).all():
            raise UsageError(
                f"shifts must be one number for each of the {metadata.channels} channels, of at most "
                f"{_LONGEST_SHIFT_SAMPLES} samples."
            )
        warn_of_digital_channels(metadata)
        left = None if metadata.sample_shifts is None else metadata.sample_shifts - delays
        super().__init__(replace(metadata, sample_shifts=left))
        self.text = "phase_shift()" if shifts is None else "phase_shift(shifts)"
        self._delays, self.parameters, self.conversion = delays, delays.tolist(), scaling.about_zero(metadata)

    def apply(self, block: Block, start: int) -> ArrayLike:
        length = 2 * (len(block) + _LONGEST_SHIFT_SAMPLES)
        turns = np.exp(-2j * np.pi * np.fft.rfftfreq(length)[:, None] * self._delays)
        return np.fft.irfft(np.fft.rfft(block, length, axis=0) * turns, length, axis=0)[: len(block)]

    def lower(self, builder: "OperationBuilder") -> None:
        builder.fuse_shift(self._delays)
