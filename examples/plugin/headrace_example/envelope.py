"""A signal step: each channel's root mean square in a sliding window, as is used to find ripples or bursts.

    hr.recording("run_g0").bandpass(150, 250).envelope(20).write("ripples.bin")
    headrace preprocess run_g0 ripples.bin --bandpass 150 250 --envelope 20

Headrace cuts the recording into blocks, adds the margins, runs `apply` on them in parallel, and trims the margins.
"""

import dataclasses
import numbers

import numpy as np
from numpy.typing import NDArray

import headrace as hr
from headrace.extend import Metadata, SignalStep, register


@register
class Envelope(SignalStep):
    """Give the root mean square over a window of this many milliseconds."""

    name = "envelope"  # It becomes `Recording.envelope` and `--envelope`.

    def __init__(self, metadata: Metadata, milliseconds: float, *, squared: bool = False) -> None:
        # The constructor runs at once, so this is the place to refuse bad arguments.
        if not isinstance(milliseconds, numbers.Real) or not 0 < milliseconds <= 1000:
            raise hr.UsageError(f"envelope needs a window of up to 1000 milliseconds, and got {milliseconds!r}.")
        self.squared = squared

        # The window reaches this far to either side, so each block needs that many more rows at each end.
        self.margin = round(milliseconds / 1000 * metadata.rate / 2)

        # Blocks hold the stored numbers. Microvolts are those times the gains, plus the offsets.
        self.gains = np.ones(metadata.channels) if metadata.gains is None else metadata.gains
        self.offsets = np.zeros(metadata.channels) if metadata.offsets is None else metadata.offsets

        # The output is float32 in microvolts, or in their squares, which have no gain.
        has_gains = metadata.gains is not None and not squared
        gains = np.ones(metadata.channels) if has_gains else None
        super().__init__(dataclasses.replace(metadata, dtype=np.dtype("float32"), gains=gains, offsets=None))

    def scratch_bytes(self, rows: int) -> int:
        """Return the size of the three float64 arrays that `apply` holds at once, for the memory budget."""
        return 3 * 8 * (rows + 2 * self.margin + 1) * self.metadata.channels

    def apply(self, block: NDArray[np.float32], start: int) -> NDArray[np.float64]:
        """Return a row for each row of the block. Those in the margins are thrown away, so they may be wrong."""
        width = 2 * self.margin + 1
        power = np.square(block * self.gains + self.offsets)

        # A block has no margin beyond the recording's own ends. There the signal counts as zero.
        sums = np.pad(power, [(self.margin + 1, self.margin), (0, 0)])
        np.cumsum(sums, axis=0, out=sums)
        np.subtract(sums[width:], sums[:-width], out=power)
        power /= width
        return power if self.squared else np.sqrt(power, out=power)
