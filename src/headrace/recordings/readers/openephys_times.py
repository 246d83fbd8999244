"""The clock and the TTL events of an Open Ephys stream.

From version 0.6, `sample_numbers.npy` counts samples since acquisition began, and `timestamps.npy` has seconds on the
main stream's clock. Before, those were `timestamps.npy` and `synchronized_timestamps.npy`.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.recordings import timing
from headrace.recordings.events import make_events
from headrace.recordings.metadata import Metadata
from headrace.storage.documents import Misfit, read_text

_NUMBERS = ("sample_numbers.npy", "timestamps.npy")
_SECONDS = ("timestamps.npy", "synchronized_timestamps.npy")
_STATES = ("states.npy", "channel_states.npy")
_MOST_DRIFT = 0.01  # Between two streams' clocks. Timestamps that stray further were not synchronized throughout.


def clock(data: Path, metadata: Metadata, notes: list[str]) -> tuple[int | None, dict[str, Any]]:
    """Return the number of the first sample, and the fields of `Metadata` that give each sample its time."""
    numbers, seconds = _column(data.parent, _NUMBERS, "iu"), _column(data.parent, _SECONDS, "f")
    holds, rate = f"{data} holds {metadata.samples:,} samples", metadata.rate
    if len(numbers) > metadata.samples:
        listing = next(name for name in _NUMBERS if data.with_name(name).exists())
        notes.append(f"{holds}, and {listing} lists {len(numbers):,}. If it was not cut on purpose, copy it again.")
    numbers, seconds = numbers[: metadata.samples], seconds[: metadata.samples]
    first = int(numbers[0]) if len(numbers) else _announced_start(data)
    counted = timing.clock_fields(numbers, rate, ticks_per_second=rate)
    jumps = [each for each in counted.get("stretches", ()) if each.gap]
    if dropped := round(sum(each.gap for each in jumps if each.gap > 0) * rate):
        notes.append(f"{holds}, and by their numbers {dropped:,} more were dropped among them. See its gaps.")
    if any(each.gap < 0 for each in jumps):
        notes.append(f"The sample numbers of {data} go back. Its times follow them: see its gaps.")
    if not counted and first is not None:
        counted = {"start_time": first / rate}
    return first, _synchronized(seconds, numbers, rate, {each.sample for each in jumps}) or counted


def _synchronized(seconds: NDArray[Any], numbers: NDArray[Any], rate: float, jumps: set[float]) -> dict[str, Any]:
    """Return the fields that the timestamps give, or none if the stream was not synchronized. They then hold -1."""
    if len(seconds) < max(2, len(numbers)) or not 0 <= seconds[0] < seconds[-1] < np.inf:
        return {}
    if len(numbers):
        counted = (int(numbers[-1]) - int(numbers[0])) / rate
        if abs(seconds[len(numbers) - 1] - seconds[0] - counted) > _MOST_DRIFT * counted:
            return {}
    fields = timing.clock_fields(seconds, rate)
    if not fields or not jumps <= {each.sample for each in fields["stretches"]}:
        return {}
    if len(numbers):  # The GUI corrects the timestamps at sync pulses, and no sample is lost there.
        fields["stretches"] = tuple(it if it.sample in jumps else it._replace(gap=0.0) for it in fields["stretches"])
    return fields


def _announced_start(data: Path) -> int | None:
    """Return the first sample's number as sync_messages.txt gives it, which may be a block of samples early."""
    if not (named := re.fullmatch(r".*?-([0-9]+)\.(.+)", data.parent.name)):
        return None
    source, stream = named[1], re.escape(named[2])
    line = rf"(?:\({source}\) - {stream} @ \S+ Hz|Id: {source} subProcessor: {stream} start time): ([0-9]{{1,18}})\b"
    with contextlib.suppress(OSError, Misfit):
        if found := re.search(line, read_text(data.parents[2] / "sync_messages.txt")):
            return int(found[1])
    return None


def ttl_events(data: Path, metadata: Metadata, first_sample: int | None) -> Callable[[], NDArray[Any]] | None:
    """Return a function that reads the stream's TTL events, or None if it has none."""
    folders = sorted((data.parents[2] / "events" / data.parent.name).glob("TTL*"))
    folders = [folder for folder in folders if len(_column(folder, _STATES, "i"))]
    return functools.partial(_read_events, folders, data, metadata, first_sample) if folders else None


def _read_events(folders: Sequence[Path], data: Path, metadata: Metadata, first_sample: int | None) -> NDArray[Any]:
    """Return the events within the recording. One that fell among dropped samples gets the next sample."""
    pairs = [(_column(folder, _STATES, "i"), _column(folder, _NUMBERS, "iu")) for folder in folders]
    if first_sample is None or not all(len(at) for _, at in pairs):
        raise InputError(
            f"The events in {folders[0].parent} cannot be placed: their sample numbers, or those of {data.name}, are "
            "missing or damaged. Copy the whole recording folder again."
        )
    states = np.concatenate([own[: len(at)] for own, at in pairs]).astype(np.int32)
    at = np.concatenate([at[: len(own)] for own, at in pairs]).astype(np.int64)
    numbers = _column(data.parent, _NUMBERS, "iu")[: metadata.samples]
    numbers = numbers if len(numbers) else np.array([first_sample])
    listed = np.minimum(np.searchsorted(numbers, at.astype(numbers.dtype)), len(numbers) - 1)
    early = numbers[listed].astype(np.int64) - at  # It is negative past the last number, where a crash cut them short.
    samples = listed - np.minimum(early, 0)
    times = metadata.times_at(samples) - np.maximum(early, 0) / metadata.rate
    inside = (at >= first_sample) & (samples < metadata.samples) & (states != 0)
    return make_events(samples[inside], times[inside], np.abs(states[inside]), states[inside] > 0)


def _column(folder: Path, names: Sequence[str], kinds: str) -> NDArray[Any]:
    """Map the first of these files that holds such numbers. The result is empty if there is none.

    The length comes from the file's size, since the GUI writes it into the header only when recording stops.
    """
    for path in (folder / name for name in names if (folder / name).is_file()):
        # The header is a Python literal, and each step in reading it fails in its own way.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.kind in kinds and shape[1:] in ((), (1,)):
                return np.memmap(
                    path, dtype, "r", file.tell(), ((path.stat().st_size - file.tell()) // dtype.itemsize,)
                )
    return np.empty(0)
