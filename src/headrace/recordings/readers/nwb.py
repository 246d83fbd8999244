"""Neurodata Without Borders: each `ElectricalSeries` in the HDF5 file is a stream. Reading it needs only h5py."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.recordings import timing
from headrace.recordings.metadata import RATE, Metadata, numbered
from headrace.recordings.readers import hdf5
from headrace.recordings.readers.files import FileSource
from headrace.recordings.readers.labels import labelled
from headrace.recordings.readers.signal_format import SignalFormat, StreamSegment
from headrace.recordings.signal_source import Clock, SignalSource
from headrace.storage.documents import Misfit

_DEEPEST = 4  # As in processing/ecephys/LFP/ElectricalSeries.
_MOST_ELECTRODES = 1 << 20
_SAMPLES_FOR_RATE = 10_000


def is_nwb(path: Path) -> bool:
    with hdf5.opened(path) as file:
        return "nwb_version" in file.attrs


class NwbFormat(SignalFormat):
    """An NWB file that another program wrote."""

    suffixes = (".nwb",)

    def find(self, path: Path) -> list[StreamSegment]:
        with hdf5.opened(path) as file:
            tops = [top for top in ("acquisition", "processing") if top in file]
            names = [name for top in tops for name in _series(file[top], top, 1)]
        if not names:
            raise InputError(
                f"{path} holds no ElectricalSeries, and so no recording. Give the file that has the raw data."
            )
        return [StreamSegment(name, path, functools.partial(_open, path, name)) for name in names]


def _series(group: Any, name: str, depth: int) -> Iterator[str]:
    if _text(group.attrs.get("neurodata_type")) == "ElectricalSeries":
        yield name
    elif hasattr(group, "keys") and depth < _DEEPEST:
        for key in group:
            if (child := group.get(key)) is not None:  # A link may lead to a file that is absent.
                yield from _series(child, f"{name}/{key}", depth + 1)


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _open(path: Path, name: str) -> SignalSource:
    with hdf5.opened(path) as file:
        series = file[name]
        data = series["data"]
        table, notes = hdf5.open_table(data)
        metadata = Metadata(samples=len(data), dtype=table.dtype, channel_ids=numbered(table.columns), **_clock(series))
        columns = _electrodes(file, series["electrodes"], table.columns)
        if not name.startswith("acquisition"):  # The table describes the raw samples, whose delays may be undone here.
            columns.pop("inter_sample_shift", None)
        # Volts are data * conversion * channel_conversion + offset.
        factors = (
            _decimal(series["channel_conversion"][()]) if "channel_conversion" in series else np.ones(table.columns)
        )
        columns["gain_to_uV"] = _decimal(data.attrs.get("conversion", 1)) * factors * 1e6
        if offset := _decimal(data.attrs.get("offset", 0)):
            columns["offset_to_uV"] = np.full(table.columns, offset * 1e6)
        if columns["gain_to_uV"].shape != (table.columns,):
            raise Misfit(f"the channel_conversion of {name} does not fit its {table.columns} channels")
        metadata, lost = _labelled(metadata, columns)
        session = str(_text(file["session_start_time"][()])) if "session_start_time" in file else str(path)
    first = None if metadata.start_time is None else round(metadata.start_time * metadata.rate)
    return FileSource(metadata, table, [path], notes + lost, clock=Clock(session, first))


def _decimal(values: Any) -> NDArray[np.float64]:
    """Return the numbers that were meant, where a file holds them in single precision."""
    return np.asarray(values).astype(str).astype(np.float64)


def _clock(series: Any) -> dict[str, Any]:
    if "timestamps" not in series:
        start = series["starting_time"]
        fields = {"rate": float(start.attrs["rate"]), "start_time": float(start[()])}
    elif len(times := series["timestamps"]) != len(series["data"]) or len(times) < 2:
        raise Misfit(f"its {series.name} has {len(times):,} timestamps for {len(series['data']):,} samples")
    else:
        steps = np.diff(times[:_SAMPLES_FOR_RATE].astype(np.float64))
        usual = np.quantile(steps, 0.5, method="lower")
        period = steps[np.abs(steps - usual) <= usual / 2].mean() if usual > 0 else np.inf
        rate = float(f"{1 / period:.9g}")
        fields = {"rate": rate, **(timing.clock_fields(times, rate) if rate else {})}
    if not RATE.holds(fields["rate"]) or not np.isfinite(fields.get("start_time", np.nan)):
        raise Misfit(f"its {series.name} has no rate or start time that can be used")
    return fields


def _electrodes(file: Any, region: Any, channels: int) -> dict[str, NDArray[Any]]:
    """Return each column of the electrodes table that has one plain value for each of the series' channels."""
    table = file[region.attrs["table"]]
    if region.shape != (channels,):
        raise Misfit(f"its {region.name} lists {region.size} electrodes for {channels} channels")
    rows, columns = region[()], dict[str, NDArray[Any]]()
    for name, column in table.items():
        is_ragged = f"{name}_index" in table or (name.endswith("_index") and name.removesuffix("_index") in table)
        if is_ragged or getattr(column, "ndim", 0) != 1 or len(column) > _MOST_ELECTRODES:
            continue
        values = column[()][rows]
        if name == "group":  # They are references.
            columns.setdefault("group_name", np.array([file[each].name.rpartition("/")[2] for each in values]))
        elif values.dtype.kind in "biuf":
            columns[name] = values
        elif all(isinstance(each, (bytes, str)) for each in values):
            columns[name] = np.array([*map(_text, values)])
    return columns


def _labelled(metadata: Metadata, columns: dict[str, NDArray[Any]]) -> tuple[Metadata, list[str]]:
    """Add the electrodes' ids, positions on the probe and groups. Other columns become properties."""
    numbers = columns.pop("id")
    names = columns.pop("channel_name", numbers)
    ids = next((each for each in (names, numbers) if len(set(each)) == len(each)), np.arange(metadata.channels))
    if "location" in columns:  # To SpikeInterface, a location is a position.
        columns["brain_area"] = columns.pop("location")
    groups = np.unique(columns.get("group_name", np.zeros(metadata.channels)), return_inverse=True)[1]
    fields: dict[str, Any] = {"shanks": groups} if groups.any() else {}
    positions = np.column_stack([columns.pop(axis, np.full(metadata.channels, np.nan)) for axis in ("rel_x", "rel_y")])
    if positions.dtype.kind in "iuf" and np.isfinite(positions).all():
        fields = {"positions": positions, "shanks": groups}
    metadata, notes = labelled(metadata, ids, columns, {}, None)
    return replace(metadata, **fields), notes
