"""Turns SpikeInterface's times into a recording's clock, and back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.bridge.versions import has_time_vector
from headrace.recordings.metadata import Metadata
from headrace.recordings.timing import clock_fields
from headrace.recordings.writers.downstream import needs_time_vector


def clock_of(segment: Any, rate: float) -> dict[str, Any]:
    """Return the fields of `Metadata` that give a segment's times. Zero is what one with no clock of its own says."""
    if has_time_vector(segment):
        return clock_fields(_SegmentTimes(segment), rate)  # type: ignore[arg-type]
    return {"start_time": start} if (start := float(segment.get_start_time())) else {}


def time_arguments(metadata: Metadata) -> dict[str, Any]:
    """Return the arguments that give a new segment this clock."""
    times = {"time_vector": _TimeVector(metadata)} if needs_time_vector(metadata) else {"t_start": metadata.start_time}
    return {"sampling_frequency": metadata.rate, **times}


class _SegmentTimes:
    """A segment's vector of times, of which only what is asked for is read."""

    def __init__(self, segment: Any) -> None:
        self._segment, self.dtype = segment, np.asarray(segment.sample_index_to_time(0)).dtype

    def __len__(self) -> int:
        return int(self._segment.get_num_samples())

    def __getitem__(self, samples: Any) -> Any:
        return self._segment.sample_index_to_time(samples)


class _TimeVector:
    """The time of each sample, computed when it is asked for. As an array, an hour at 30 kHz would take 864 MB."""

    ndim, dtype = 1, np.dtype("float64")

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self.shape, self.size = metadata, (metadata.samples,), metadata.samples

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        (index,) = index if isinstance(index, tuple) else (index,)
        if isinstance(index, slice) or index is Ellipsis:
            return self._metadata.times_at(
                np.arange(*(index if index is not Ellipsis else slice(None)).indices(self.size))
            )
        samples = np.asarray(index)
        samples = np.flatnonzero(samples) if samples.dtype == bool else samples
        if ((samples < -self.size) | (samples >= self.size)).any():
            raise IndexError(f"There are only {self.size:,} samples.")
        return self._metadata.times_at(samples % self.size)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __add__(self, seconds: Any) -> Any:
        return self[:] + seconds

    def __sub__(self, seconds: Any) -> Any:
        return self[:] - seconds
