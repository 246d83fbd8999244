"""`astype`: changes the type of the samples, and keeps their microvolts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from headrace.engine.options import positive_number
from headrace.errors import UsageError, warn
from headrace.recordings.metadata import FLOAT32, INT16, UINT16, Metadata, sample_type
from headrace.recordings.scaling import (
    HALF_RANGE,
    PHYSICAL_GAIN,
    PHYSICAL_OFFSET,
    Affine,
    Conversion,
    gains_of,
    silence,
)
from headrace.recordings.steps.base import Block, SignalStep, call_text

if TYPE_CHECKING:
    from headrace.recordings.fusion import OperationBuilder

_WHITE_NOISE_BITS = 200.0  # Kilosort's size for whitened noise in int16, which leaves room for 160 times as much.
_LEAST_NOISE_BITS = 20.0  # Rounding adds an error of 1.4% to noise of this size.


class AsType(SignalStep):
    """Rounds samples to an integer type, half to even and saturating, or leaves them unrounded as float32."""

    name, is_row_wise, hides_bad_channels = "astype", True, True

    def __init__(self, metadata: Metadata, dtype: DTypeLike, gain: float | None = None) -> None:
        kind, gain = sample_type(dtype), None if gain is None else positive_number(gain, "gain")
        after, self.conversion = _cast(metadata, kind, gain)
        super().__init__(after)
        self.text = call_text("astype", repr(kind.name), gain=(gain, None))

    def apply(self, block: Block, start: int) -> Block:
        if self.conversion and (change := self.conversion.before):
            block = np.asarray(block * change.scale + change.shift, FLOAT32)
        if self.metadata.dtype == FLOAT32:
            return block
        limits = np.iinfo(self.metadata.dtype)
        return np.asarray(np.clip(np.rint(np.nan_to_num(block)), limits.min, limits.max))

    def lower(self, builder: "OperationBuilder") -> None:
        if self.metadata.dtype != FLOAT32:
            builder.cast(self.metadata.dtype)


def unrounded(steps: Sequence[SignalStep]) -> list[SignalStep]:
    """Return these steps, made to give what a later step would get from them."""
    last = next((step for step in reversed(steps) if not step.keeps_samples), None)
    return [*steps] if last is None or isinstance(last, AsType) else [*steps, AsType(steps[-1].metadata, FLOAT32)]


def check_rounding(metadata: Metadata, before: Sequence[SignalStep], dtype: DTypeLike) -> None:
    """Refuse a change of type that would round the signal away, and warn of one that may."""
    if metadata.dtype != FLOAT32 or (name := sample_type(dtype).name) == "float32" or metadata.noise_size is not None:
        return
    gain, is_mapped = float(np.abs(gains_of(metadata)).min()), any(step.runs_user_code for step in before)
    if gain in (1e3, 1e6):
        message = (
            f"astype({name!r}) would round these samples to whole {'milli' * (gain == 1e3)}volts. Give the µV that one "
            f"bit is to stand for, as in astype({name!r}, gain=0.195)."
        )
        if gain == 1e6 and not is_mapped:
            raise UsageError(message)
        warn(message)
    elif sizes := [step.metadata.noise_size for step in before if step.metadata.noise_size]:
        if sizes[-1] < _LEAST_NOISE_BITS:
            warn(
                f"astype({name!r}) rounds whitened noise of size {sizes[-1]:g} to a few levels, unless the function "
                f"after it has scaled it. If not, use astype({name!r}, gain={sizes[-1] / 200:g})."
            )


def _cast(metadata: Metadata, dtype: np.dtype[Any], gain: float | None = None) -> tuple[Metadata, Conversion | None]:
    """Return the metadata after a change of type, and what the samples need first for the new type to hold them."""
    ones, zero = np.ones(metadata.channels), float(np.median(silence(metadata)))
    scale, shift = ones, 0 * ones
    if gain is not None:
        scale = gains_of(metadata) / gain
        shift = HALF_RANGE * (dtype == UINT16) - silence(metadata) * scale
    elif dtype not in (FLOAT32, metadata.dtype):
        if metadata.noise_size is not None and metadata.noise_size < _LEAST_NOISE_BITS:
            scale = ones * _WHITE_NOISE_BITS / metadata.noise_size
        if dtype == INT16 and zero >= HALF_RANGE / 2:
            shift = ones * -HALF_RANGE
        elif (
            dtype == UINT16
            and zero < HALF_RANGE / 2
            and (metadata.gains is not None or metadata.noise_size is not None)
        ):
            shift = ones * HALF_RANGE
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
