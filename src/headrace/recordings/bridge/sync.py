"""Carries sync channels, events and times round the steps that stay with SpikeInterface, which knows none of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.options import Options
from headrace.errors import InputError
from headrace.recordings.bridge.built import Built, with_sync_of
from headrace.recordings.metadata import Metadata
from headrace.recordings.source import Concatenation, SignalNode
from headrace.recordings.steps.selection import Select, Slice


def without_work(built: Built) -> Built:
    """Return the same sync channels, events and times, with one channel and no step but slices and decimation."""
    from headrace.recordings.steps.decimate import Decimate  # A worker that only reads needs no Numba.

    plain = Built(built.source).then(Select, [0])
    for step in built.steps:
        if isinstance(step, Slice):
            plain = plain.then(Slice, step.offset, step.offset + step.metadata.samples)
        elif isinstance(step, Decimate):
            plain = plain.then(Decimate, step.factor, False)
    return plain


def joined(parts: Sequence[Built]) -> Built | None:
    try:
        return Built(Concatenation([part.as_source() for part in parts]))
    except InputError:
        return None


def following(below: Built, segment: Any, metadata: Metadata) -> Built | None:
    """Return what lies beside a step's output, given what lies beside its input. Return None where that is unknown."""
    from headrace.recordings.steps.decimate import Decimate

    kind, factor = type(segment).__name__, below.metadata.rate / metadata.rate
    if kind == "FrameSliceRecordingSegment":
        below = below.then(Slice, segment.start_frame, segment.end_frame)
    elif kind in ("DecimateRecordingSegment", "ResampleRecordingSegment") and abs(factor - round(factor)) < 1e-9:
        below = below.then(Slice, getattr(segment, "_decimation_offset", 0), None)
        below = below.then(Decimate, round(factor), False) if round(factor) > 1 else below
        if below.metadata.samples == metadata.samples + 1:
            below = below.then(Slice, 0, metadata.samples)
    is_alike = below.metadata.samples == metadata.samples and abs(below.metadata.rate / metadata.rate - 1) < 1e-4
    return below if is_alike else None


def carried(beside: Built | None, metadata: Metadata) -> tuple[Metadata, SignalNode | None]:
    """Return a step's facts with the sync channels and the clock of `beside`, and that as a source if it is needed."""
    from headrace.recordings import edges

    if beside is None:
        return metadata, None
    source = beside.as_source()
    return with_sync_of(metadata, source.metadata), source if source.metadata.sync_ids or edges.has_lines(
        source
    ) else None


def events_unless_in_sync(source: SignalNode) -> Callable[[], NDArray[Any]] | None:
    """Return the source's events as a function, unless it has none or its sync channels hold them all."""
    from headrace.recordings import edges

    if not edges.has_lines(source) or edges.is_in_sync_words(source):
        return None
    return functools.partial(_all_events, source)


def _all_events(source: SignalNode) -> NDArray[Any]:
    from headrace.recordings import edges

    return np.array(edges.digital_events(source, (0, source.metadata.samples), Options()))
