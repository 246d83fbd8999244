"""Opens a probe file: probeinterface's JSON, Kilosort's JSON or `.mat`, or a `.prb`."""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.recordings.metadata import MOST_CHANNELS, probe_document
from headrace.recordings.probes.literals import assigned_value
from headrace.storage.documents import LARGEST, Misfit, parse_json, read_text
from headrace.system.extras import need

_LARGEST_PRB_BYTES = 2_000_000
_MAT_VARIABLES = ("chanMap", "chanMap0ind", "xcoords", "ycoords", "xc", "yc", "kcoords", "shankInd", "connected")
_LOADMAT = (
    "import pickle, sys, scipy.io; pickle.dump(scipy.io.loadmat(sys.argv[1], simplify_cells=True), sys.stdout.buffer)"
)
_WAYS_OUT = {
    ".mat": "Save chanMap, xcoords and ycoords in it, as Kilosort's createChannelMapFile does",
    ".prb": "Give each of its channel_groups its channels and their geometry, as plain values",
    ".json": "Give Kilosort's chanMap, xc and yc, or save a probe with probeinterface's write_probeinterface",
}


class ChannelMap(NamedTuple):
    """A sorter's map. Each array has an entry for each channel that it lists."""

    name: str
    channels: NDArray[np.int64]
    positions: NDArray[np.float64]  # A channel that is not used may have NaN.
    shanks: NDArray[Any]
    used: NDArray[np.bool_]
    total: int | None  # How many channels the recording has, where the file says.


def read_probe_file(name: "str | os.PathLike[str]") -> Any:
    """Return a `ChannelMap`, or a probeinterface `ProbeGroup`."""
    path = Path(name).expanduser()
    suffix = path.suffix.lower() if path.suffix.lower() in _WAYS_OUT else ".json"
    try:
        return {".mat": _read_mat, ".prb": _read_prb, ".json": _read_json}[suffix](path)
    except OSError as error:
        raise InputError(f"Cannot read the probe {path}: {error.strerror}.") from error
    except Misfit as misfit:
        others = "" if suffix == path.suffix.lower() else ". Other probe files must be named .mat or .prb"
        raise InputError(f"{path} is not a probe: {misfit}. {_WAYS_OUT[suffix]}{others}.") from None


def _read_json(path: Path) -> Any:
    from probeinterface import ProbeGroup

    document = parse_json(read_text(path), dict)
    if "probes" not in document:
        return kilosort_map(path.name, document, first=0)
    try:
        probes = ProbeGroup.from_dict(document)
        for probe in probes.probes:  # Some damage shows only when it is used.
            probe_document(probe.get_slice(np.arange(probe.get_contact_count())))
        return probes
    except Exception as error:  # It has no errors of its own.
        raise Misfit(f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from error


def _read_mat(path: Path) -> ChannelMap:
    if not path.is_file() or path.stat().st_size > LARGEST:
        read_text(path)  # It says what is wrong.
    with path.open("rb") as file:
        is_hdf5 = file.read(516)[512:] == b"\x89HDF"  # Version 7.3.
    library = need("h5py" if is_hdf5 else "scipy.io", "matlab", f"Reading {path.name}")
    try:
        variables = _hdf5_variables(library, path) if is_hdf5 else _older_variables(path)
    except Exception as error:  # Neither has errors of its own.
        raise Misfit(f"it is not a MATLAB file, or is damaged ({error})") from error
    # The variables may have been saved as the fields of a struct.
    structs = [each for each in (variables, *variables.values()) if isinstance(each, Mapping)]
    found = next((each for each in structs if "xcoords" in each or "xc" in each), variables)
    if "chanMap" not in found and "chanMap0ind" in found:
        return kilosort_map(path.name, {**found, "chanMap": found["chanMap0ind"]}, first=0)
    return kilosort_map(path.name, found, first=1)


def _older_variables(path: Path) -> Any:
    """Return the variables of a `.mat` before 7.3. SciPy can crash on a damaged one, so it runs in a process apart."""
    done = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", "-c", _LOADMAT, path], capture_output=True, check=False
    )
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "SciPy's reader crashed")
    return pickle.loads(done.stdout)


def _hdf5_variables(h5py: Any, path: Path) -> dict[str, Any]:
    def variables(group: Any) -> dict[str, Any]:
        present = (name for name in _MAT_VARIABLES if isinstance(group.get(name), h5py.Dataset))
        return {name: group[name][()] for name in present if group[name].size <= MOST_CHANNELS}

    with h5py.File(path, "r") as file:
        return {name: variables(each) for name, each in file.items() if isinstance(each, h5py.Group)} | variables(file)


def kilosort_map(source: str, fields: Mapping[str, Any], first: int) -> ChannelMap:
    """Return the map that Kilosort's variables give. `first` is the first channel's number: 1 in MATLAB, else 0."""

    def column(*names: str, rows: int | None = None, default: float | None = None) -> NDArray[np.float64]:
        name = next((name for name in names if fields.get(name) is not None), None)
        if name is None and default is None:
            raise Misfit(f"it lacks {' or '.join(names)}")
        values = np.full(rows or 0, default) if name is None else _numbers(fields[name], name).ravel()
        if rows is not None and len(values) != rows:
            raise Misfit(f"its {name} has {len(values):,} entries, and its chanMap {rows:,}")
        return values

    listed = column("chanMap")
    x, y = column("xc", "xcoords", rows=len(listed)), column("yc", "ycoords", rows=len(listed))
    shanks = column("kcoords", "shankInd", rows=len(listed), default=0)
    used = column("connected", rows=len(listed), default=1) > 0
    if first and 0 in listed:  # No MATLAB index is 0, so Python wrote it.
        first = 0
    shanks = np.nan_to_num(shanks, nan=np.nanmin([*shanks, 1]))
    channels = _channel_numbers(listed - first, "chanMap")
    return ChannelMap(source, channels, np.column_stack([x, y]), shanks, used, _total(fields.get("n_chan")))


def _read_prb(path: Path) -> ChannelMap:
    """Return the map in a `.prb`. A channel that has a position, and is not in its group's `channels`, is unused."""
    groups, names = assigned_value(read_text(path, _LARGEST_PRB_BYTES), "channel_groups", ignored_keys=["graph"])
    if not isinstance(groups, dict) or not groups or not all(isinstance(each, dict) for each in groups.values()):
        raise Misfit("its channel_groups is not a dict of dicts")
    rows, unlisted = [], dict[int, Any]()
    for label, group in groups.items():
        if missing := [key for key in ("channels", "geometry") if group.get(key) is None]:
            raise Misfit(f"its group {label!r} has no {missing[0]}")
        listed, geometry = _channel_numbers(_numbers(group["channels"], "channels"), "channels"), group["geometry"]
        if not isinstance(geometry, dict):  # It is a list, in the order of the channels.
            places = _numbers(geometry, "geometry")
            geometry = dict(zip(listed, places, strict=True)) if places.shape[:1] == listed.shape else {}
        keys = _channel_numbers(_numbers(list(geometry), "geometry"), "geometry").tolist() if geometry else []
        sites = {key: _numbers(site, "geometry") for key, site in zip(keys, geometry.values(), strict=True)}
        if lacking := [each for each in (*listed.tolist(), *sites) if np.shape(sites.get(each, ())) != (2,)]:
            raise Misfit(f"the geometry of its group {label!r} has no (x, y) for channel {lacking[0]}")
        rows += [(channel, sites[channel], str(label), True) for channel in listed.tolist()]
        unlisted |= {channel: (channel, site, str(label), False) for channel, site in sites.items()}
    taken = {row[0] for row in rows}
    rows += [row for channel, row in unlisted.items() if channel not in taken]
    channels, positions, shanks, used = (np.array(column) for column in zip(*rows, strict=True))
    channels = _channel_numbers(channels, "channel_groups")
    return ChannelMap(path.name, channels, positions, shanks, used, _total(names.get("total_nb_channels")))


def _total(value: Any) -> int | None:
    return int(value) if isinstance(value, (int, np.integer)) else None


def _numbers(values: Any, name: str) -> NDArray[np.float64]:
    try:
        with warnings.catch_warnings(action="error"):
            return np.array(sorted(values) if isinstance(values, set) else values, np.float64)
    except (TypeError, ValueError, OverflowError, Warning):
        raise Misfit(f"its {name} is not an array of numbers") from None


def _channel_numbers(values: NDArray[Any], name: str) -> NDArray[np.int64]:
    if values.ndim != 1 or not values.size or not np.isin(values, np.arange(MOST_CHANNELS)).all():
        raise Misfit(f"its {name} is not a list of channel numbers")
    numbers, counts = np.unique(values, return_counts=True)
    if counts.max() > 1:
        raise Misfit(f"its {name} lists a channel twice (index {numbers[counts.argmax()]:.0f})")
    return values.astype(np.int64)
