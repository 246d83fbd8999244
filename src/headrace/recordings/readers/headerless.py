"""Samples that come with no description of their own: a bare binary file, a `.npy` file, or an array."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError, UsageError
from headrace.recordings.facts import FLOAT32, INT16, UINT16, Facts, numbered
from headrace.recordings.sidecar import flat_layout
from headrace.recordings.source import ArraySource, FileSource, Source, Table

_NEARBY = 8  # A wrong count usually forgets, or adds, a few sync or auxiliary channels.
_MOST_CHANNELS = 65536


class Described(NamedTuple):
    """What the user has said of the samples."""

    rate: float | None
    channels: int | None
    dtype: np.dtype[Any] | None


def open_binary(path: Path, given: Described, notes: list[str]) -> Source:
    if given.rate is None or given.channels is None:
        expected = "structure.oebin two folders up" if path.name == "continuous.dat" else path.with_suffix(".meta").name
        sidecar = flat_layout(path).sidecar
        ours = f"{sidecar.name} is damaged or is not Headrace's" if sidecar.exists() else f"no {sidecar.name}"
        raise InputError(
            f"{path} has no metadata: there is no {expected}, and {ours}. Restore it, or describe the "
            "samples, as in rate=30000, channels=385 (--rate 30000 --channels 385)."
        )
    channels, dtype, size = given.channels, given.dtype or INT16, path.stat().st_size
    if channels > _MOST_CHANNELS:
        raise UsageError(f"channels is {channels:,}, and the most is {_MOST_CHANNELS:,}. Is that the sample count?")
    samples, extra = divmod(size, channels * dtype.itemsize)
    likelier = _likelier_channels(path, size, channels, dtype)
    fix = likelier and f"Pass channels={likelier} (--channels {likelier})."
    if extra:
        exact = (
            likelier and f"It is exactly {size // dtype.itemsize // likelier:,} samples of {likelier} channels. {fix}"
        )
        raise InputError(
            f"{path} holds {size:,} bytes, which is not a whole number of {channels}-channel {dtype.name} samples.\n"
            + (
                exact
                or "Check channels= and dtype= (--channels, --dtype). If they are right, it is cut: copy it again."
            )
        )
    if likelier:
        notes.append(f"{path.name} is read as {channels} channels, but its samples line up better as {likelier}. {fix}")
    return FileSource(Facts(given.rate, samples, dtype, numbered(channels)), Table(path, channels, dtype), notes=notes)


def _likelier_channels(path: Path, size: int, channels: int, dtype: np.dtype[Any]) -> int | None:
    """A count that fits the size better, or under which each sample is clearly more like its channel's last."""
    nearby = range(max(1, channels - _NEARBY), channels + _NEARBY + 1)
    fitting = sorted(
        (count for count in nearby if size % (count * dtype.itemsize) == 0), key=lambda n: abs(n - channels)
    )
    if channels < 4 * _NEARBY:  # Among few channels, a neighbour may well be more alike, and many counts fit by chance.
        return None if channels in fitting else next(iter(fitting), None)
    with np.errstate(all="ignore"):
        values = np.fromfile(path, dtype, 1 << 17).astype(np.float64)
        if len(values) < 16 * channels:
            return None if channels in fitting else next(iter(fitting), None)
        roughness = {count: np.abs(values[count:] - values[:-count]).mean() for count in {*fitting, channels}}
    best = min(fitting, key=roughness.__getitem__, default=channels)
    if roughness[best] < 0.8 * roughness[channels]:
        return best
    smooth = roughness[channels] < 0.8 * roughness[best]  # Then the count is right, and the file is cut.
    return None if channels in fitting or smooth else next(iter(fitting), None)


def open_array(array: NDArray[Any], given: Described, name: str = "The array") -> Source:
    array = array[:, None] if array.ndim == 1 else array
    return ArraySource(array, _array_facts(array, given, name))


def open_npy(path: Path, given: Described) -> Source:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers ({error}). Copy it again.") from None
    if not array.flags.c_contiguous:
        return open_array(array, given, str(path))
    facts = _array_facts(array[:, None] if array.ndim == 1 else array, given, str(path))
    return FileSource(facts, Table(path, facts.channels, facts.dtype, array.offset))


def _array_facts(array: NDArray[Any], given: Described, name: str) -> Facts:
    if array.ndim != 2 or not 0 < array.shape[1] <= _MOST_CHANNELS:
        raise UsageError(f"{name} has shape {array.shape}, and a recording is (samples, channels). Try its transpose.")
    if array.dtype not in (INT16, UINT16, FLOAT32):
        raise UsageError(f'{name} holds {array.dtype}. Samples are int16, uint16 or float32: use .astype("float32").')
    if given.rate is None:
        raise UsageError(f"{name} does not say its sample rate. Pass it, as in rate=30000.")
    return Facts(given.rate, len(array), array.dtype, numbered(array.shape[1]))
