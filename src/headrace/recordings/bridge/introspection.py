"""Looks into SpikeInterface's objects: their classes, their inputs, their times, and what their samples depend on.

What differs between its versions, from 0.104 on, is here too.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import spikeinterface
from spikeinterface.core import BaseRecording, BaseRecordingSegment
from spikeinterface.core.motion import Motion

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.recordings.readers.outputs import find_output
from headrace.recordings.timing import clock_fields

_NOT_SAMPLES = ("_parent_extractor", "_time_vector", "_t_start", "time_vector", "t_start")
_DEEPEST = 3
# From 0.105, segments are public, their times are private, and a probe is set in place.
IS_BEFORE_105 = tuple(map(int, spikeinterface.__version__.split(".")[:2])) < (0, 105)


def library_name(thing: object) -> str | None:
    """Return its class as a path under spikeinterface, or None for a class from elsewhere or a patched object."""
    package, _, module = type(thing).__module__.partition(".")
    patched = "get_traces" in vars(thing) or getattr(type(thing).get_traces, "__module__", "").split(".")[0] != package  # type: ignore[attr-defined]
    return f"{module}.{type(thing).__qualname__}" if package == "spikeinterface" and not patched else None


def held(value: Any, kind: type) -> list[Any]:
    """Return the value, or its items, where they are of that kind."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, kind)]


def lineage(recording: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield the recordings that it draws on, and then itself."""
    seen = set() if seen is None else seen
    if id(recording) not in seen:
        seen.add(id(recording))
        for value in (*getattr(recording, "_kwargs", {}).values(), getattr(recording, "_parent", None)):
            for parent in held(value, BaseRecording):
                yield from lineage(parent, seen)
        yield recording


def describe(recording: Any, segment: Any, files: list[Path], inputs: Collection[Any] = ()) -> str:
    """Return a digest of a step's code and numbers, and of all beneath it but `inputs`. Paths go into `files`."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, BaseRecording):
            return describe(value, None, files)
        if isinstance(value, BaseRecordingSegment):
            return None if any(value is each for each in inputs) else [type(value), state(value)]
        if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            return [plain(name, item) for item in value]
        if isinstance(value, dict):
            return {key: plain(str(key), item) for key, item in value.items()}
        if isinstance(value, Motion):  # Its first use leaves interpolators in it.
            return plain(name, value.to_dict())
        if isinstance(value, np.memmap) and value.filename:
            return [plain("path", value.filename), value.offset, value.shape, value.strides]
        is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and ("path" in name or "file" in name))
        if is_path and os.path.exists(value):
            files.append(Path(value).absolute())
            return "path"
        return value

    def state(segment: Any) -> Any:
        # Its own options do not say everything, such as a property that it has read. Its readers hold much else.
        simple = (bool, int, float, str, np.ndarray, np.generic, np.dtype, BaseRecordingSegment)
        return {
            name: plain(name, value)
            for name, value in vars(segment).items()
            if name not in _NOT_SAMPLES and "cache" not in name
            if isinstance(value, simple) or not library_name(segment)
        }

    given = getattr(recording, "_kwargs", {}).items()
    options = {name: plain(name, value) for name, value in given if not (inputs and held(value, BaseRecording))}
    return CodeIdentity([type(recording), options, segment and [type(segment), state(segment)]]).digest


def raw_files(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    """Yield the files that a reader of this folder may need, and not the outputs that have been written into it."""
    entries = sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []
    outputs = tuple(
        each.name.removesuffix(".json") for each in entries if each.suffix in (".json", ".nwb") and find_output(each)
    )
    for entry in entries:
        if entry.name.startswith(outputs) or entry.suffix == ".partial" or f"{entry.stem}.cbin" in outputs:
            continue
        if not entry.is_dir():
            yield entry
        elif depth and not find_output(entry):
            yield from raw_files(entry, depth - 1)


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


def clock_of(segment: Any, rate: float) -> dict[str, Any]:
    """Return the fields of `Metadata` that give a segment's times. Zero is what one with no clock of its own says."""
    if has_time_vector(segment):
        return clock_fields(_SegmentTimes(segment), rate)  # type: ignore[arg-type]
    return {"start_time": start} if (start := float(segment.get_start_time())) else {}


class _SegmentTimes:
    """A segment's vector of times, of which only what is asked for is read."""

    def __init__(self, segment: Any) -> None:
        self._segment, self.dtype = segment, np.asarray(segment.sample_index_to_time(0)).dtype

    def __len__(self) -> int:
        return int(self._segment.get_num_samples())

    def __getitem__(self, samples: Any) -> Any:
        return self._segment.sample_index_to_time(samples)
