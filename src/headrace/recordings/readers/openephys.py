"""Open Ephys binary: `structure.oebin` lists streams, each a `continuous.dat` of interleaved int16."""

import contextlib
import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.recordings.metadata import INT16, MOST_CHANNELS, RATE, Metadata
from headrace.recordings.readers import openephys_settings, openephys_times
from headrace.recordings.readers.candidate import Candidate, DamagedMetadata
from headrace.recordings.readers.labels import MICROVOLTS
from headrace.recordings.source import Clock, FileSource, SampleTable, SignalSource
from headrace.storage.documents import NUMBER, PATH, Misfit, checked, parse_json, read_text, whole

STRUCTURE, DATA = "structure.oebin", "continuous.dat"
_AUX, _ADC = 1, 2  # A channel's type, which the GUI stores from version 1.0.
_FINEST_INPUT_MICROVOLTS = 0.1  # Per bit. Those of boards and cards have 5 or more.
_STREAM = {
    "sample_rate": RATE,
    "num_channels": whole(1, MOST_CHANNELS),
    "channels": [{"channel_name": str, "bit_volts": NUMBER, "units?": (str, None)}],
}


def candidates(structure: Path, *, name_node: bool = False) -> list[Candidate]:
    """`name_node` tells apart the same stream in several record nodes."""
    try:
        streams = parse_json(read_text(structure), {"continuous": [{"folder_name": PATH}]})["continuous"]
    except Misfit as misfit:
        raise DamagedMetadata(structure, misfit) from None
    folders = [stream["folder_name"].strip("/\\") for stream in streams]
    node = f"{structure.parent.parent.parent.name}#" if name_node else ""
    files = [structure.parent / "continuous" / folder / DATA for folder in folders]
    return [
        Candidate(node + folder, data, functools.partial(_open, structure, stream, data))
        for folder, stream, data in zip(folders, streams, files, strict=True)
    ]


def _open(structure: Path, stream: dict[str, Any], data: Path) -> SignalSource:
    if not os.path.isfile(data):
        raise InputError(f"{structure} describes {data}, which is missing. Copy the whole recording folder.")
    try:
        channels = checked(stream := _with_numbers(stream), _STREAM)["channels"]
        names = [channel["channel_name"] for channel in channels]
        if len(names) != stream["num_channels"]:
            raise Misfit(f"num_channels is {stream['num_channels']}, and it lists {len(names)} channels")
        is_daq = re.search("NI-?DAQ", f"{data.parent.name} {stream.get('source_processor_name')}") is not None
        inputs = [is_daq or _is_input(channel) for channel in channels]
        gains = [_gain(channel, is_input) for channel, is_input in zip(channels, inputs, strict=True)]
        # Sync lines, and the inputs that a headstage's stream has beside its electrodes, are set aside.
        has_electrodes = not all(inputs)
        aside = [at for at, name in enumerate(names) if "SYNC" in name or (has_electrodes and inputs[at])]
        kept = sorted(set(range(len(names))).difference(aside))
        metadata = Metadata(
            float(stream["sample_rate"]),
            _count_samples(data, len(names)),
            INT16,
            tuple(names[at] for at in kept),
            gains=np.take(gains, kept) if kept else None,
            sync_ids=tuple(names[at] for at in aside),
            sync_scales={names[at]: (gains[at], 0.0) for at in aside if "SYNC" not in names[at]},
        )
        if not np.isfinite(gains).all():
            raise Misfit("its bit_volts are too large")
    except Misfit as misfit:
        raise DamagedMetadata(structure, misfit) from None
    settings, notes = _settings_file(structure), list[str]()
    if has_electrodes:
        metadata = replace(metadata, **openephys_settings.probe_fields(settings, data, stream, kept, notes))
    first_sample, timed = openephys_times.clock(data, metadata, notes)
    metadata = replace(metadata, **timed)
    return FileSource(
        metadata,
        SampleTable(data, len(names), INT16),
        [structure, settings, *data.parent.glob("*.npy")],
        notes,
        aside=() if kept == list(range(len(kept))) else aside,
        # The count of samples starts again with each experiment.
        clock=Clock(f"{os.path.abspath(structure.parent.parent)}#{data.parent.name}", first_sample),
        events=openephys_times.ttl_events(data, metadata, first_sample),
    )


def _with_numbers(value: Any, key: str = "") -> Any:
    """Programs that convert other formats to this one write some numbers as text, or with a point."""
    if isinstance(value, dict):
        return {name: _with_numbers(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    with contextlib.suppress(ValueError, OverflowError):
        if key in ("sample_rate", "num_channels", "bit_volts") and isinstance(value, (str, float)):
            return int(number) if (number := float(value)).is_integer() else number
    return value


def _is_input(channel: dict[str, Any]) -> bool:
    """Whether a channel is an accelerometer, an analogue input or a sync line, and so no electrode."""
    return channel.get("type") in (_AUX, _ADC) or re.search("AUX|ADC|SYNC", channel["channel_name"]) is not None


def _gain(channel: dict[str, Any], is_input: bool) -> float:
    """Return the µV per bit. The GUI measures electrodes in µV and inputs in volts, often with blank units."""
    units, bit_volts = channel.get("units") or "uV", float(channel["bit_volts"])
    # It also labels some inputs wrongly: a headstage's AUX inputs, at 37.4 µV per bit, as 0.0000374 mV.
    is_mislabelled = not channel.get("units") or bit_volts * MICROVOLTS.get(units, 1e6) < _FINEST_INPUT_MICROVOLTS
    return bit_volts * MICROVOLTS.get("V" if is_input and is_mislabelled else units, 1.0)


def _count_samples(data: Path, columns: int) -> int:
    size = data.stat().st_size
    samples, extra = divmod(size, 2 * columns)
    if extra:
        raise InputError(
            f"{data} holds {size:,} bytes, which is not a whole number of {columns}-channel samples: it is cut. "
            f"Copy it again, or if the recording crashed, shorten it to its {samples:,} whole samples "
            f"({size - extra} bytes)."
        )
    return samples


def _settings_file(structure: Path) -> Path:
    experiment = structure.parent.parent
    number = re.fullmatch(r"experiment([0-9]+)", experiment.name)
    return experiment.parent / (f"settings_{number[1]}.xml" if number and number[1] != "1" else "settings.xml")
