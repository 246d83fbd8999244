"""A recording's metadata as the programs that read our outputs want it: SpikeInterface and Kilosort."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.metadata import Metadata

_TIME_PIECE_ROWS = 1 << 16


def spikeinterface_properties(metadata: Metadata) -> dict[str, NDArray[Any]]:
    derived = {
        "gain_to_uV": metadata.gains,
        "offset_to_uV": metadata.offsets
        if metadata.offsets is not None or metadata.gains is None
        else np.zeros(metadata.channels),
        "inter_sample_shift": metadata.sample_shifts,
        "group": None if metadata.shanks is None else np.unique(metadata.shanks, return_inverse=True)[1],
        "location": None if metadata.probe else metadata.positions,
        "used": metadata.used,
    }
    properties = {name: values for name, values in derived.items() if values is not None}
    for name, listed in metadata.properties.items():
        if "physical_unit" not in name or metadata.gains is not None:  # A step that changes the units drops the gains.
            values = np.array(listed)
            properties[name] = values.astype(float) if values.dtype.hasobject else values  # JSON has null for NaN.
    return properties


def needs_time_vector(metadata: Metadata) -> bool:
    """Return whether only a time for each sample can give the clock. Other programs need times that never go back."""
    return bool(metadata.stretches) and metadata.is_in_order


def time_pieces(metadata: Metadata) -> Iterator[NDArray[np.float64]]:
    """Yield the time of every sample, a little at a time."""
    for start in range(0, metadata.samples, _TIME_PIECE_ROWS):
        yield metadata.times(start, min(start + _TIME_PIECE_ROWS, metadata.samples))


def spikeinterface_ids(metadata: Metadata) -> list[Any]:
    return list(map(int, metadata.channel_ids)) if metadata.integer_ids else list(metadata.channel_ids)


def spikeinterface_annotations(metadata: Metadata) -> dict[str, Any]:
    return {**metadata.annotations, "is_filtered": metadata.filtered}


def spikeinterface_class(name: str) -> dict[str, str]:
    """Return how SpikeInterface names a reader. Version 0.104 warns of any other version, and later ones never do."""
    return {"class": f"spikeinterface.core.{name}", "module": "spikeinterface", "version": "0.104.0"}


def kilosort_probe(metadata: Metadata) -> dict[str, Any] | None:
    """Return the used contacts as Kilosort 4's `load_probe` reads them, or None if the channels have no positions."""
    if metadata.positions is None:
        return None
    shanks = (
        np.zeros(metadata.channels, int)
        if metadata.shanks is None
        else np.unique(metadata.shanks, return_inverse=True)[1]
    )
    used = np.arange(metadata.channels) if metadata.used is None else np.flatnonzero(metadata.used)
    return {
        "chanMap": used.tolist(),
        "xc": metadata.positions[used, 0].tolist(),
        "yc": metadata.positions[used, 1].tolist(),
        "kcoords": shanks[used].tolist(),
        "n_chan": metadata.channels,
    }
