"""A recording's facts as the programs that read our outputs want them: SpikeInterface and Kilosort."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.facts import Facts

_TIME_PIECE_ROWS = 1 << 16


def spikeinterface_properties(facts: Facts) -> dict[str, NDArray[Any]]:
    derived = {
        "gain_to_uV": facts.gains,
        "offset_to_uV": facts.offsets if facts.offsets is not None or facts.gains is None else np.zeros(facts.channels),
        "inter_sample_shift": facts.sample_shifts,
        "group": None if facts.shanks is None else np.unique(facts.shanks, return_inverse=True)[1],
        "location": None if facts.probe else facts.positions,
        "used": facts.used,
    }
    properties = {name: values for name, values in derived.items() if values is not None}
    for name, listed in facts.properties.items():
        if "physical_unit" not in name or facts.gains is not None:  # A step that changes the units drops the gains.
            values = np.array(listed)
            properties[name] = values.astype(float) if values.dtype.hasobject else values  # JSON has null for NaN.
    return properties


def needs_time_vector(facts: Facts) -> bool:
    """Return whether only a time for each sample can give the clock. Other programs need times that never go back."""
    return bool(facts.stretches) and facts.is_in_order


def time_pieces(facts: Facts) -> Iterator[NDArray[np.float64]]:
    """Yield the time of every sample, a little at a time."""
    for start in range(0, facts.samples, _TIME_PIECE_ROWS):
        yield facts.times(start, min(start + _TIME_PIECE_ROWS, facts.samples))


def spikeinterface_ids(facts: Facts) -> list[Any]:
    return list(map(int, facts.channel_ids)) if facts.integer_ids else list(facts.channel_ids)


def spikeinterface_annotations(facts: Facts) -> dict[str, Any]:
    return {**facts.annotations, "is_filtered": facts.filtered}


def spikeinterface_class(name: str) -> dict[str, str]:
    """Return how SpikeInterface names a reader. Version 0.104 warns of any other version, and later ones never do."""
    return {"class": f"spikeinterface.core.{name}", "module": "spikeinterface", "version": "0.104.0"}


def kilosort_probe(facts: Facts) -> dict[str, Any] | None:
    """Return the used contacts as Kilosort 4's `load_probe` reads them, or None if the channels have no positions."""
    if facts.positions is None:
        return None
    shanks = np.zeros(facts.channels, int) if facts.shanks is None else np.unique(facts.shanks, return_inverse=True)[1]
    used = np.arange(facts.channels) if facts.used is None else np.flatnonzero(facts.used)
    return {
        "chanMap": used.tolist(),
        "xc": facts.positions[used, 0].tolist(),
        "yc": facts.positions[used, 1].tolist(),
        "kcoords": shanks[used].tolist(),
        "n_chan": facts.channels,
    }
