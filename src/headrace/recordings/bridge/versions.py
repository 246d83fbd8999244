"""What differs between the versions of SpikeInterface, from 0.104 on."""

from typing import Any

import spikeinterface

# From 0.105, segments are public, their times are private, and a probe is set in place.
IS_BEFORE_105 = tuple(map(int, spikeinterface.__version__.split(".")[:2])) < (0, 105)


def segments_of(recording: Any) -> list[Any]:
    return list(getattr(recording, "_recording_segments" if IS_BEFORE_105 else "segments", ()))


def has_time_vector(segment: Any) -> bool:
    if hasattr(segment, "has_time_vector"):
        return bool(segment.has_time_vector())
    return segment.get_times_kwargs()["time_vector"] is not None


def drop_time_vector(segment: Any) -> None:
    setattr(segment, "time_vector" if IS_BEFORE_105 else "_time_vector", None)


def set_probe(recording: Any, probe: Any) -> None:
    recording.set_probe(probe, **({"in_place": True} if IS_BEFORE_105 else {}))
