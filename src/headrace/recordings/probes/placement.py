"""Gives each channel of a recording its contact, from any description of a probe."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.errors import UsageError, warn
from headrace.recordings.metadata import Metadata, probe_document
from headrace.recordings.probes.files import ChannelMap, kilosort_map, read_probe_file
from headrace.recordings.readers.labels import MICROMETRES
from headrace.storage.documents import Misfit
from headrace.units import count

_NEUROPIXELS_CHANNELS = 384  # Their files have one more, for sync.
_APART_MICROMETRES = 250  # Between shanks that a file puts in the same place.
_LISTED = 8


class ChannelContacts(NamedTuple):
    """The channels that have a contact, or None for all, and the fields of their `Metadata`."""

    kept: NDArray[np.int64] | None
    fields: dict[str, Any]


def place(probe: Any, shanks: ArrayLike | None, metadata: Metadata) -> ChannelContacts:
    """Return the placement that positions, a probeinterface probe or group, or the path of a probe file give."""
    from probeinterface import Probe, ProbeGroup

    if isinstance(probe, (str, os.PathLike)):
        probe = read_probe_file(probe)
    elif isinstance(probe, Mapping):  # As Kilosort's load_probe returns one.
        try:
            probe = kilosort_map("the dict", probe, first=0)
        except Misfit as misfit:
            raise UsageError(f"with_probe takes a dict as Kilosort's probe, and {misfit}.") from None
    if shanks is not None and np.shape(shanks) != (metadata.channels,):
        raise UsageError(f"shanks must be one label for each of the {metadata.channels} channels.")
    kept, fields = np.arange(metadata.channels), dict[str, Any]()
    if isinstance(probe, ChannelMap):
        kept, probe, fields["used"] = _from_map(probe, metadata)
    elif isinstance(probe, (Probe, ProbeGroup)):
        probe = _in_channel_order([probe] if isinstance(probe, Probe) else probe.probes, metadata.channels)
    else:
        probe = _probe_at(probe, metadata.channels)
    if shanks is not None:
        probe.set_shank_ids(np.asarray(shanks)[kept])
    fields |= {"positions": _micrometres(probe), "shanks": _numbered(_labels(probe)), "probe": probe_document(probe)}
    return ChannelContacts(None if len(kept) == metadata.channels else kept, fields)


def _micrometres(probe: Any) -> NDArray[np.float64]:
    places, unit = probe.contact_positions, MICROMETRES.get(str(probe.si_units))
    if not unit or places.dtype.kind not in "iuf" or not np.isfinite(places).all():
        raise UsageError("The probe's contact_positions must all be numbers, and its si_units one of um, mm and m.")
    return np.asarray(places * unit, np.float64)


def _labels(probe: Any) -> NDArray[np.str_]:
    return np.zeros(probe.get_contact_count(), int).astype(str) if probe.shank_ids is None else probe.shank_ids


def _numbered(labels: NDArray[Any]) -> NDArray[np.int64]:
    """Return shanks' own numbers if they have them, and else their ranks."""
    texts = [str(label).removesuffix(".0") for label in labels]
    if all(text.isdecimal() and len(text) < 10 for text in texts):
        return np.array([*map(int, texts)], np.int64)
    return np.unique(labels, return_inverse=True)[1]


def _in_channel_order(probes: list[Any], channels: int) -> Any:
    """Return one probe with a contact for each channel. Probes with no wiring take the channels in turn."""
    starts = np.cumsum([0, *(probe.get_contact_count() for probe in probes)])
    wirings = [
        np.arange(start, stop) if probe.device_channel_indices is None else probe.device_channel_indices
        for probe, start, stop in zip(probes, starts, starts[1:], strict=False)
    ]
    wiring, ndim = np.concatenate([np.empty(0, int), *wirings]), max((probe.ndim for probe in probes), default=2)
    wired = np.flatnonzero(wiring >= 0)
    if ndim != 2 or not np.array_equal(np.sort(wiring[wired]), np.arange(channels)):
        raise UsageError(
            f"The probe has {wired.size} wired contacts in {ndim} dimensions. It needs one for each of channels "
            f"0 to {channels - 1}, in 2. Check its device_channel_indices, or select() the channels that it has."
        )
    order = wired[np.argsort(wiring[wired])]
    return probes[0].get_slice(order) if len(probes) == 1 else _merged(probes, order)


def _merged(probes: list[Any], order: NDArray[np.int64]) -> Any:
    """Return these contacts of several probes as one probe, in which no two of them share a shank."""
    from probeinterface import Probe

    owners = np.concatenate([np.full(probe.get_contact_count(), index) for index, probe in enumerate(probes)])[order]
    labels = np.concatenate([_numbered(_labels(probe)) for probe in probes])[order]
    sizes = [
        {name: size * MICROMETRES.get(probe.si_units, 1.0) for name, size in each.items()}
        for probe in probes
        for each in probe.contact_shape_params
    ]
    merged = Probe(ndim=2, si_units="um")
    merged.set_contacts(
        _set_apart(np.concatenate([*map(_micrometres, probes)])[order], owners, "The probes of the group"),
        shapes=np.concatenate([probe.contact_shapes for probe in probes])[order],
        shape_params=[sizes[index] for index in order],
        shank_ids=np.unique(np.column_stack([owners, labels]), axis=0, return_inverse=True)[1].reshape(-1),
    )
    return merged


def _set_apart(positions: NDArray[np.float64], groups: NDArray[Any], subject: str) -> NDArray[np.float64]:
    """Return the positions, with the groups side by side if each has its own origin. They would pass for neighbours."""
    distinct = len(np.unique(positions, axis=0))
    if distinct == len(np.unique(np.column_stack([positions, groups]), axis=0)):
        return positions
    pitch = np.ptp(positions[:, 0]) + _APART_MICROMETRES
    warn(f"{subject} have contacts in the same places, so each is moved {pitch:g} µm further along x than the last.")
    return positions + np.outer(np.unique(groups, return_inverse=True)[1], [pitch, 0])


def _from_map(found: ChannelMap, metadata: Metadata) -> tuple[NDArray[np.int64], Any, NDArray[np.bool_]]:
    """Return the channels that have a position, their probe, and which of them are used."""
    channels, spanned = metadata.channels, int(found.channels.max()) + 1
    has_sync = spanned % _NEUROPIXELS_CHANNELS == 0 and channels == spanned + spanned // _NEUROPIXELS_CHANNELS
    if spanned > channels or not (channels in (spanned, found.total) or has_sync):
        way_out = "Check that it is the right probe, or select() the channels that it has"
        if found.channels.min() == 1 and spanned == channels + 1:
            way_out = "Its channels seem to count from 1: make them count from 0"
        raise UsageError(
            f"{found.name} maps {count(len(found.channels), 'channel')}, up to index {spanned - 1}, and the recording "
            f"has {channels}. {way_out}."
        )
    positions, used, shanks = np.full((channels, 2), np.nan), np.zeros(channels, bool), np.zeros(channels, np.int64)
    positions[found.channels], used[found.channels] = found.positions, found.used
    shanks[found.channels] = _numbered(found.shanks)
    if metadata.positions is not None and np.array_equal(metadata.positions[used, :2], positions[used]):
        unlisted = ~np.isin(np.arange(channels), found.channels)  # The recording knows where those are.
        positions[unlisted] = metadata.positions[unlisted, :2]
        shanks[unlisted] = 0 if metadata.shanks is None else metadata.shanks[unlisted]
    placed = np.isfinite(positions).all(axis=1)
    if not used.any() or not placed[used].all():
        raise UsageError(f"{found.name} must use at least one channel, and give each that it uses an x and a y.")
    # Maps often park the channels that they do not use on one spot.
    _, site, sharers = np.unique(np.column_stack([positions, shanks]), axis=0, return_inverse=True, return_counts=True)
    kept = np.flatnonzero(used | (placed & (sharers[site.reshape(-1)] == 1)))
    if len(kept) < channels:
        dropped = np.setdiff1d(np.arange(channels), kept).tolist()
        listed = ", ".join(map(str, dropped[:_LISTED])) + ", ..." * (len(dropped) > _LISTED)
        warn(
            f"with_probe leaves out {count(len(dropped), 'channel')} to which {found.name} gives no position: {listed}."
        )
    apart = _set_apart(positions[kept], shanks[kept], f"The shanks of {found.name}")
    if len(np.unique(apart, axis=0)) < len(kept):
        raise UsageError(f"{found.name} puts two channels of a shank in the same place. Give each its own x and y.")
    probe = _probe_at(apart, len(kept))
    probe.set_shank_ids(shanks[kept])
    return kept, probe, (used if metadata.used is None else used & metadata.used)[kept]


def _probe_at(positions: Any, channels: int) -> Any:
    from probeinterface import Probe

    try:
        places = np.array(positions, np.float64)
    except (TypeError, ValueError):
        places = np.empty(0)
    if places.shape != (channels, 2) or not np.isfinite(places).all() or len(np.unique(places, axis=0)) < channels:
        raise UsageError(
            f"with_probe needs a different (x, y) in µm for each of the {channels} channels, a probeinterface probe "
            "or group, or the path of a probe's .json, .mat or .prb file."
        )
    probe = Probe(ndim=2, si_units="um")
    probe.set_contacts(places, shapes="circle", shape_params={"radius": 5})
    return probe
