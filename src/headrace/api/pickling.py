"""Opens the recordings that version 0.1 pickled, which SpikeInterface keeps in the folders of sorters and analyzers.

Those pickles name classes that are gone. Each of their objects is therefore loaded as a plain record of its fields, and
the recording is made again by the public calls that made it first.
"""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from headrace.api.recording import Recording, recording
from headrace.errors import InputError, UsageError

_LOCAL_REFERENCE = re.compile(r"reference\('\w+'(, by='shank')?, radius=\(?(.*?)\)+")
_WAY_OUT = (
    "Make it again with hr.recording(...) and its steps. A sorter's folder opens without it, by "
    "spikeinterface.sorters.read_sorter_folder(folder, register_recording=False)."
)


class _PickledObject:
    """An object of version 0.1. Its class has the former name, and pickle fills in its fields."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "_PickledObject":
        record = super().__new__(cls)
        record.arguments = arguments
        return record


class _ReleasedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("headrace.") and not module.startswith(("headrace.api.", "headrace.errors")):
            return type(name, (_PickledObject,), {})
        return super().find_class(module, name)


def _rebuild(make: type, arguments: bytes) -> Recording:
    """Open a plain pickle of version 0.1, which names this module and this function."""
    if make is not Recording:
        raise UsageError("Headrace 0.1 pickled this pipeline. Build it again: its loaders' saved states still load.")
    return load_recording(arguments)


def load_recording(pickled: bytes) -> Recording:
    """Return the recording of a pickled chain, or of a pickled pair of a source and its steps."""
    stored = _ReleasedUnpickler(io.BytesIO(pickled)).load()
    return _chain(*stored) if isinstance(stored, tuple) else _source(stored)


def _chain(source: Any, steps: list[Any]) -> Recording:
    made = _source(source)
    for step in steps:
        made = _checked(_apply(made, step), step.after, step.text)
    return made


def _source(source: Any) -> Recording:
    match type(source).__name__:
        case "Chain":
            return _chain(*source.arguments)
        case "ArraySource":
            made = recording(source._array, rate=source.facts.rate)
        case "Concatenation":
            made = recording([_source(part) for part in source.parts])
        case "SyncSource" if (sync := _source(source.parts[0]).sync) is not None:
            made = sync
        case "FileSource" | "_OurZarr" if isinstance(path := source.table.path, Path):
            store = next((folder for folder in path.parents[:1] if folder.suffix == ".zarr"), path)
            if source.metadata:  # The files that describe it.
                made = recording(store)
            else:
                made = recording(store, rate=source.facts.rate, channels=source.table.columns, dtype=source.table.dtype)
        case _:
            raise _unsupported("a source that came from SpikeInterface or from object storage")
    return _checked(made, source.facts, source.name)


def _apply(made: Recording, step: Any) -> Recording:
    name = step.text.partition("(")[0]
    match type(step).__name__, step.parameters:
        case "Filtering", [frequency, q] if name == "notch":
            return made.notch(frequency, q)
        case "Filtering", edges if name in ("bandpass", "highpass", "lowpass"):
            order = re.search(r"order=(\d+)", step.text)
            filtered: Recording = getattr(made, name)(*edges, order=int(order[1]) if order else 5)
            return filtered
        case "Shifting", _:
            return made.phase_shift(step.shifts)
        case "Referencing", _:
            return made.reference("median" if step.median else "mean", step.groups)
        case "LocalReferencing", _ if ring := _LOCAL_REFERENCE.fullmatch(step.text):
            radius = [0.0, *map(float, ring[2].split(","))][-2:]
            return made.reference("median" if step.median else "mean", "shank" if ring[1] else None, radius=radius)
        case "Selecting", _:
            return made.select(step.indices)
        case "Slicing", _:
            return made.slice(step.start, step.start + step.after.samples)
        case "Decimating", _:
            return made.decimate(step.factor, antialias=step.reach > 0)
        case "Casting", _:
            return made.astype(step.after.dtype)
        case "Placing", [positions, shanks]:
            return made.with_probe(np.array(positions), shanks)
        case "Mapping", _:
            return made.map(step.function, step.margin, version=step.version)
        case "Blanking", [level, jump, proportion]:
            return made.blank_saturation(level, jump=jump, proportion=proportion)
        case "Mixing", {"radius": radius, "scale": scale, "seed": seed}:
            return made.whiten(radius, scale=scale, seed=seed)
        case "Interpolating", [dict() as settings, _, sigma]:
            return made.interpolate_bad_channels(_bad_channels(step), sigma=sigma, **settings)
        case "Destriping", [settings, _, highpass]:
            return made.destripe(_bad_channels(step), highpass=highpass, **settings)
    raise _unsupported(f"the step {step.text}")


def _bad_channels(step: Any) -> dict[str, str] | None:
    """Return the bad channels that were given or found. They are None where they were still to be detected."""
    return dict(step.fit.found["bad_channels"]) if step.fit.found else None


def _checked(made: Recording, stored: Any, name: str) -> Recording:
    if (made.rate, made.samples, tuple(made.channel_ids)) != (stored.rate, stored.samples, stored.channel_ids):
        raise InputError(
            f"Headrace 0.1 pickled a recording in which {name} gave {stored.samples:,} samples at {stored.rate:g} Hz, "
            f"on channels from {stored.channel_ids[0]!r}. It now gives {made!r}. {_WAY_OUT}"
        )
    return made


def _unsupported(part: str) -> UsageError:
    return UsageError(
        f"Headrace 0.1 pickled this recording with {part}, which cannot be made from the pickle. {_WAY_OUT}"
    )
