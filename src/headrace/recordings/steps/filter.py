"""`bandpass`, `highpass`, `lowpass` and `notch`: filters that run forwards and backwards, and so shift no phase.

Neighbouring filters and phase shifts share one kernel, which `recordings/fusion.py` puts together.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from headrace.engine.options import positive_number, whole_number
from headrace.errors import UsageError
from headrace.recordings import filters, scaling
from headrace.recordings.metadata import Metadata
from headrace.recordings.steps.base import Block, SignalStep, centred, warn_of_digital_channels

if TYPE_CHECKING:
    from headrace.recordings.fusion import OperationBuilder

_HIGHEST_ORDER = 16
_LOWEST_FREQUENCY = 1e-7  # Of the sample rate: 0.003 Hz at 30 kHz, with a margin of 40 minutes.


class FilterStep(SignalStep):
    """Runs a designed filter. After one that passes 0 Hz, the type and the offsets still hold."""

    hides_bad_channels = True

    def __init__(self, metadata: Metadata, design: filters.Filter, numbers: list[float], *, keeps_level: bool) -> None:
        if keeps_level:
            warn_of_digital_channels(metadata)
        super().__init__(replace(metadata if keeps_level else centred(metadata), filtered=True))
        self._design, self.margin = design, design.margin
        self.parameters = [*numbers, "level"] if keeps_level and scaling.silence(metadata).any() else numbers

    def apply(self, block: Block, start: int) -> ArrayLike:
        return self._design.apply(block)

    def lower(self, builder: "OperationBuilder") -> None:
        builder.fuse_filter(self._design)


class Butterworth(FilterStep):
    """A Butterworth filter, whose `kind` is "bandpass", "highpass" or "lowpass"."""

    name = "butterworth"

    def __init__(self, metadata: Metadata, kind: str, frequencies: Sequence[float], order: int) -> None:
        order = whole_number(order, "order", least=1)
        if order > _HIGHEST_ORDER:
            raise UsageError(
                f"order is {order}, and the highest is {_HIGHEST_ORDER}. Both passes apply it, so 5 is steep."
            )
        edges = [_frequency(metadata, kind, frequency) for frequency in frequencies]
        if len(edges) == 2 and edges[0] >= edges[1]:
            raise UsageError(f"bandpass needs low below high, and got {edges[0]:g} and {edges[1]:g} Hz. Swap them.")
        design = getattr(filters, kind)(*(edge / metadata.rate for edge in edges), order)
        super().__init__(metadata, design, edges, keeps_level=kind == "lowpass")
        self.text = f"{kind}({', '.join(f'{edge:g}' for edge in edges)}{f', order={order}' * (order != 5)})"


class Notch(FilterStep):
    """Removes a band that is `frequency / q` wide."""

    name = "notch"

    def __init__(self, metadata: Metadata, frequency: float, q: float) -> None:
        frequency, q = _frequency(metadata, "notch", frequency), positive_number(q, "q")
        if not _LOWEST_FREQUENCY * metadata.rate <= frequency / q < metadata.rate / 2:
            raise UsageError(f"q={q:g} makes the notch {frequency / q:g} Hz wide, which cannot be built. 30 is usual.")
        super().__init__(metadata, filters.notch(frequency / metadata.rate, q), [frequency, q], keeps_level=True)
        self.text = f"notch({frequency:g}, q={q:g})"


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
