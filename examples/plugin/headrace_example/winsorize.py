"""A fitted step: limits each channel to a few standard deviations about its mean over the whole recording.

    hr.recording("run_g0").highpass(300).winsorize(8).write("clean.bin")
    headrace preprocess run_g0 clean.bin --highpass 300 --winsorize 8

Before the first block is written, Headrace shows every block to the estimator. That pass runs in parallel, on a cluster
too, and resumes if it is stopped. Its result is stored with the job and with the output.
"""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import headrace as hr
from headrace.extend import Estimator, Metadata, SignalStep, register


class Moments(Estimator):
    """Finds each channel's mean and standard deviation."""

    excerpts = None  # It sees every block. With (10, 100), it would see from 10 to 100 of them.

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def scratch_bytes(self, rows: int) -> int:
        """Return the size of the float64 copy that `var` makes, for the memory budget."""
        return 8 * rows * self.channels

    def observe(self, block: NDArray[np.float32], start: int) -> Mapping[str, ArrayLike]:
        """Summarize one block. Many calls run at once, so it returns what it finds, and keeps nothing."""
        return {
            "rows": len(block),
            "mean": block.mean(axis=0, dtype=np.float64),
            "variance": block.var(axis=0, dtype=np.float64),
        }

    def finish(self, observations: Iterable[Mapping[str, NDArray[Any]]]) -> dict[str, Any]:
        """Pool the summaries. They come one at a time, in the order of the recording."""
        rows, mean, squares = 0, np.zeros(self.channels), np.zeros(self.channels)
        for seen in observations:
            added, change = int(seen["rows"]), seen["mean"] - mean
            share = added / (rows + added)
            squares += seen["variance"] * added + change**2 * rows * share
            rows, mean = rows + added, mean + change * share
        if not np.isfinite(squares).all():
            raise hr.InputError("winsorize cannot be fitted to NaN or infinity. Leave that channel out with select().")
        return {"mean": mean, "deviation": np.sqrt(squares / rows)}


@register
class Winsorize(SignalStep):
    """Limit each channel to this many standard deviations about its mean."""

    name = "winsorize"

    def __init__(self, metadata: Metadata, deviations: float) -> None:
        if not isinstance(deviations, numbers.Real) or not 0 < deviations < np.inf:
            raise hr.UsageError(f"winsorize needs a number of standard deviations above 0, and got {deviations!r}.")
        super().__init__(metadata)  # The type and the units stay as they are.
        self.deviations = deviations
        self.estimator = Moments(metadata.channels)

    def apply(self, block: NDArray[np.float32], start: int) -> NDArray[np.float32]:
        """Clip the block in place. `statistics` is what `finish` returned, with lists in place of its arrays."""
        mean, deviation = (np.array(self.statistics[name], np.float32) for name in ("mean", "deviation"))
        return np.clip(block, mean - self.deviations * deviation, mean + self.deviations * deviation, out=block)
