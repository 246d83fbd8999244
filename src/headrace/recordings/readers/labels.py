"""Turns what SpikeInterface knows of a recording's channels, in memory or in its Zarr, into metadata."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.metadata import Metadata, probe_document

_NUMBERS = {"gain_to_uV": "gains", "offset_to_uV": "offsets", "inter_sample_shift": "sample_shifts"}
# The probe holds the first. The others are a cache, which SpikeInterface would trust after steps that outdate it.
_DERIVED = ("contact_vector", "noise_level_std_", "noise_level_mad_", "noise_level_rms_")
MICROVOLTS = {"nV": 1e-3, "uV": 1.0, "µV": 1.0, "\u03bcV": 1.0, "mV": 1e3, "V": 1e6}
MICROMETRES = {"um": 1.0, "mm": 1e3, "m": 1e6}
_PROBE_ANNOTATIONS = ("is_filtered", "probes_info", "planar_contour")  # The probe, or `filtered`, holds these.


def labelled(
    metadata: Metadata, ids: NDArray[Any], properties: Mapping[str, Any], annotations: Mapping[str, Any], probes: Any
) -> tuple[Metadata, list[str]]:
    """Return the metadata with these labels, and notes on what is lost. `probes` is a `ProbeGroup`, or None."""
    fields: dict[str, Any] = {}
    others, lost = {}, []
    for name, values in properties.items():
        values = np.asarray(values)
        if name in _NUMBERS and values.ndim == 1 and values.dtype.kind in "iuf" and np.isfinite(values).all():
            fields[_NUMBERS[name]] = values
        elif name == "used" and values.ndim == 1 and values.dtype.kind == "b":
            fields["used"] = values
        elif not str(name).startswith(_DERIVED):
            if (listed := _listed(values)) is not None and _is_file_name(name):
                others[name] = listed
            else:
                lost.append(name)
    if not np.any(fields.get("offsets", 0)):
        fields["offsets"] = None
    if probes is not None:
        fields |= _probe_metadata(probes)
        others.pop("location", None)
    elif (location := np.asarray(others.get("location", ()), float)).ndim == 2 and np.isfinite(location).all():
        fields["positions"] = location[:, :2]
    kept = {}
    for name, value in annotations.items():
        if not name.endswith(_PROBE_ANNOTATIONS):
            try:
                kept[name] = json.loads(json.dumps(value, allow_nan=False, default=lambda each: each.tolist()))
            except (TypeError, ValueError, AttributeError):
                lost.append(name)
    metadata = replace(
        metadata,
        channel_ids=tuple(each.decode() if isinstance(each, bytes) else str(each) for each in ids.tolist()),
        integer_ids=ids.dtype.kind in "iu",
        filtered=bool(annotations.get("is_filtered")),
        properties=dict(sorted(others.items())),
        annotations=kept,
        **fields,
    )
    return metadata, [f"These properties and annotations are not carried over: {', '.join(map(str, lost))}."] * bool(
        lost
    )


def _is_file_name(name: object) -> bool:
    """Return whether a property can be stored under its name."""
    return isinstance(name, str) and name.isprintable() and name[:1] not in ("", ".") and not set(name) & set("/\\:")


def _listed(values: NDArray[Any]) -> list[Any] | None:
    if values.dtype.kind == "O" and all(isinstance(each, str) for each in values.flat):
        values = values.astype(str)
    if values.dtype.kind == "f" and not np.isinf(values).any():
        values = np.where(np.isnan(values), None, values.astype(object))  # type: ignore[call-overload]
    elif values.dtype.kind not in "biuUT":
        return None
    return list(values.tolist())


def _probe_metadata(probes: Any) -> dict[str, Any]:
    from probeinterface import Probe

    contacts, first = probes.to_numpy(complete=True), probes.probes[0]
    # Before 0.105, SpikeInterface keeps the contacts in any order, each with its channel.
    channels = contacts["device_channel_indices"]
    order = (
        np.argsort(channels, kind="stable")[np.count_nonzero(channels < 0) :] if channels.max() >= 0 else slice(None)
    )
    contacts = contacts[order]
    positions = np.column_stack([contacts["x"], contacts["y"]]) * MICROMETRES.get(first.si_units, 1.0)
    names = contacts["shank_ids"] if "shank_ids" in contacts.dtype.names else np.zeros(len(contacts), int).astype(str)
    pairs = np.column_stack([contacts["probe_index"], np.unique(names, return_inverse=True)[1]])
    shanks = np.unique(pairs, axis=0, return_inverse=True)[1].reshape(-1)
    if all(name.isdecimal() for name in names) and np.unique(names).size == shanks.max() + 1:
        shanks = names.astype(int)  # The probe's own numbers, where they tell its shanks apart.
    document = None
    if len(probes.probes) == 1 and np.array_equal(first.contact_positions[:, :2], contacts[["x", "y"]].tolist()):
        document = probe_document(Probe.from_dict(first.to_dict()))
    else:
        with contextlib.suppress(ValueError):  # Where their contacts overlap, the positions alone are kept.
            shape = [name for name in contacts.dtype.names if name not in ("probe_index", "probe_id", "contact_ids")]
            probe = Probe.from_numpy(contacts[shape])
            probe.set_shank_ids(shanks.astype(str))
            document = probe_document(probe)
    return {"positions": positions, "shanks": shanks, "probe": document}
