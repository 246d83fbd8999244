"""Neuropixels acquisitions, laid out as SpikeGLX and the Open Ephys GUI write them."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np

from tests.recordings.made import RATE


class Hardware(NamedTuple):
    """A probe as it was configured. Each array has an entry for each hardware channel."""

    part: str
    electrodes: np.ndarray
    shanks: np.ndarray
    sites: np.ndarray  # In µm from the first shank's left edge and its lowest row.
    turns: np.ndarray  # When the channel is converted, within one sample.
    has_lf: bool

    @property
    def count(self):
        return len(self.turns)

    def delays(self, band="ap"):
        """In samples. The LF band takes one more turn in each AP sample."""
        return self.turns / (self.turns.max() + 1 + (self.has_lf and band == "ap"))


def neuropixels_1(banks=0, count=384):
    """With 276 channels, it is option 4 of phase 3A."""
    channels = np.arange(count)
    electrodes = channels + count * np.asarray(banks)
    sites = np.column_stack([np.take([27, 59, 11, 43], electrodes % 4), electrodes // 2 * 20])
    return Hardware("PRB_1_4_0480_1", electrodes, 0 * channels, sites, channels // 2 % 12, has_lf=True)


def neuropixels_2(electrodes=range(384), shanks=0):
    electrodes, shanks = np.array(electrodes), np.broadcast_to(shanks, 384)
    sites = np.column_stack([27 + electrodes % 2 * 32 + 250 * shanks, electrodes // 2 * 15])
    return Hardware("NP2013", electrodes, shanks, sites, np.arange(384) // 2 % 16, has_lf=False)


def unlisted(count=128):
    """Two shanks of three columns, whose ADCs idle in some turns."""
    channels = np.arange(count)
    sites = np.column_stack([9.5 + channels // 2 % 3 * 21 + channels % 2 * 250, channels // 6 * 17.5])
    return Hardware("NP9001", channels, channels % 2, sites, channels * 5 % 12, has_lf=True)


def assert_placed(recording, probe, channels):
    """Programs differ on where x is zero, so only that is left free."""
    sites = probe.sites[channels]
    np.testing.assert_allclose(recording.positions - [recording.positions[0, 0] - sites[0, 0], 0], sites, atol=1e-9)
    np.testing.assert_array_equal(recording.shanks, probe.shanks[channels])


def _table(header, rows, separator=" "):
    return f"({header})" + "".join(f"({separator.join(map(str, row))})" for row in rows)


def microvolts_per_bit(probe, gains):
    return 0.6e6 / 512 / np.asarray(gains) if probe.has_lf else np.full(probe.count, 0.62e6 / 2048 / 100)


def meta_fields(probe, saved=None, *, band="ap", gains=500, unused=(), own_tables=True):
    """What a .meta says of a probe. Without `own_tables` it is as SpikeGLX wrote it before 2023."""
    count, lf, channels = probe.count, probe.count * probe.has_lf, np.arange(probe.count)
    saved, gains = channels if saved is None else np.asarray(saved), np.broadcast_to(gains, count)
    indices = [*(saved + count * (band == "lf")), count + lf]
    names = [*(f"{band.upper()}{n}" for n in saved), "SY0"]
    fields = {
        "acqApLfSy": f"{count},{lf},1",
        "imSampRate": RATE if band == "ap" else RATE / 12,
        "nSavedChans": len(indices),
        "snsApLfSy": f"{len(saved)},0,1" if band == "ap" else f"0,{len(saved)},1",
        "snsSaveChanSubset": ",".join(map(str, indices)),
        "typeThis": "imec",
        "~snsChanMap": _table(f"{count},{lf},1", [[f"{it};{n}:{n}"] for it, n in zip(names, indices, strict=True)]),
    }
    banks = probe.electrodes // count
    if count == 276:
        rows = zip(channels, banks, 0 * banks, gains, gains // 2, strict=True)
        fields |= {"imProbeOpt": 4, "imAiRangeMax": 0.6, "~imroTbl": _table("513180531,4,276", rows)}
    elif probe.has_lf:
        rows = zip(channels, banks, 0 * banks, gains, gains // 2, 0 * banks + 1, strict=True)
        fields |= {"imDatPrb_pn": probe.part, "imAiRangeMax": 0.6, "imMaxInt": 512}
        fields["~imroTbl"] = _table(f"0,{count}", rows)
    else:
        rows = zip(channels, probe.shanks, banks, 0 * banks, probe.electrodes, strict=True)
        fields |= {"imDatPrb_pn": probe.part, "imAiRangeMax": 0.62, "imMaxInt": 2048}
        fields["~imroTbl"] = _table("2013,384", rows)
    shanks, flags = probe.shanks[saved], [int(n not in unused) for n in saved]
    if not own_tables:
        rows = zip(shanks, probe.electrodes[saved] % 2, probe.electrodes[saved] // 2, flags, strict=True)
        return fields | {"~snsShankMap": _table("4,2,640", rows, ":")}
    x, z = ([f"{each:g}" for each in axis] for axis in (probe.sites[saved] - np.outer(shanks, [250, 0])).T)
    turns = [np.flatnonzero(probe.turns == turn) for turn in range(probe.turns.max() + 1)]
    adcs = max(map(len, turns))
    return fields | {
        "~snsGeomMap": _table(f"{probe.part},4,250,70", zip(shanks, x, z, flags, strict=True), ":"),
        "~muxTbl": _table(f"{adcs},{len(turns)}", [[*[count] * (adcs - len(turn)), *turn] for turn in turns]),
    }


def write_spikeglx(folder, fields, rows, name="run_g0_t0.imec0.ap", first=0):
    folder.mkdir(parents=True, exist_ok=True)
    rows.tofile(path := folder / f"{name}.bin")
    fields = {"fileName": f"D:/{name}.bin", "fileSizeBytes": rows.nbytes, "firstSample": first} | fields
    path.with_suffix(".meta").write_text("".join(f"{key}={value}\n" for key, value in fields.items()))
    return path


class ChannelMap(NamedTuple):
    """For each stream that it changes: the input of each output, and the outputs that are disabled."""

    orders: dict
    disabled: dict = {}  # noqa: RUF012


class RecordNode(NamedTuple):
    number: int
    left_out: dict = {}  # noqa: RUF012  For each stream, the places of the channels that are not saved.


class Splitter(NamedTuple):
    """Its first branch. The rest of the chain is its second."""

    branch: list


@dataclass
class OpenEphys:
    """A signal chain from one Neuropixels source. `saved[node][stream]` is the hardware channel of each column."""

    probes: dict
    chain: list
    version: str = "0.6.7"
    first_number: int = 1  # In the channels' names.
    saved: dict = field(default_factory=dict)

    def __post_init__(self):
        self.streams = {
            name + band: probe
            for name, probe in self.probes.items()
            for band in (["-AP", "-LFP"] if probe.has_lf else [""])
        }
        self.settings = Element("SETTINGS")
        SubElement(SubElement(self.settings, "INFO"), "VERSION").text = self.version
        self._signals = SubElement(self.settings, "SIGNALCHAIN")
        editor = SubElement(self._processor("Neuropix-PXI", 100), "EDITOR")
        editor = SubElement(editor, "CUSTOM_PARAMETERS") if self.version >= "1" else editor
        for port, probe in enumerate(self.probes.values(), 1):
            self._probe(editor, port, probe)
        self._follow(self.chain, {name: list(range(probe.count)) for name, probe in self.streams.items()})

    def _processor(self, name, number=None):
        added = SubElement(self._signals, "PROCESSOR", name=name, nodeId=str(number or 200 + len(self._signals)))
        for stream in self.streams:
            SubElement(SubElement(added, "STREAM", name=stream, sample_rate=str(_rate(stream))), "PARAMETERS")
        return added

    def _probe(self, editor, port, probe):
        element = SubElement(editor, "NP_PROBE", port=str(port), probe_part_number=probe.part)
        banks = probe.electrodes // 384
        banks = banks if probe.has_lf else [f"{bank}:{shank}" for bank, shank in zip(banks, probe.shanks, strict=True)]
        x, y = (probe.sites - [0 if probe.has_lf else 19, 0]).T
        for tag, values in (("CHANNELS", banks), ("ELECTRODE_XPOS", x), ("ELECTRODE_YPOS", y)):
            SubElement(element, tag, {f"CH{n}": str(values[n]) for n in np.argsort(y, kind="stable")})

    def _follow(self, chain, channels):
        for link in chain:
            if isinstance(link, Splitter):
                place = len(self._signals.findall("PROCESSOR"))
                self._processor("Splitter")
                self._follow(link.branch, channels)
                SubElement(self._signals, "SWITCH", number=str(place))
            elif isinstance(link, ChannelMap):
                channels = self._map(link, channels)
            else:
                self._record(link, channels)

    def _map(self, link, channels):
        custom, after = SubElement(self._processor("Channel Map"), "CUSTOM_PARAMETERS"), {}
        for stream, before in channels.items():
            listed, disabled = SubElement(custom, "STREAM"), link.disabled.get(stream, ())
            order = link.orders.get(stream, range(len(before)))
            for at, index in enumerate(order):
                SubElement(listed, "CH", index=str(index), enabled=str(int(at not in disabled)))
            after[stream] = [before[index] for at, index in enumerate(order) if at not in disabled]
        return after

    def _record(self, node, channels):
        processor, self.saved[node.number] = self._processor("Record Node", node.number), {}
        custom = SubElement(processor, "CUSTOM_PARAMETERS")
        for (stream, arriving), element in zip(channels.items(), processor.findall("STREAM"), strict=True):
            left_out = set(node.left_out.get(stream, ()))
            self.saved[node.number][stream] = [n for at, n in enumerate(arriving) if at not in left_out]
            if self.version >= "1":
                element[0].set("channels", ",".join(str(at + 1) for at in sorted(left_out)))
            else:
                state = "".join(str(int(at not in left_out)) for at in range(len(arriving)))
                SubElement(custom, "STREAM", name=stream, recording_state=state if left_out else "ALL")

    def write(self, root, node, stream, samples, *, recording=1, **times):
        """`samples` has a column for each hardware channel, of which those that reach the node are saved."""
        channels, prefix = self.saved[node][stream], stream.rpartition("-")[2] if self.streams[stream].has_lf else "CH"
        folder = root / f"Record Node {node}" / "experiment1" / f"recording{recording}"
        listed = [{"channel_name": f"{prefix}{n + self.first_number}", "bit_volts": 0.195} for n in channels]
        described = {"stream_name": stream, "source_processor_id": 100, "recorded_processor_id": node}
        data = write_stream(folder, f"Neuropix-PXI-100.{stream}", listed, samples[:, channels], described, **times)
        ElementTree(self.settings).write(folder.parents[1] / "settings.xml")
        return data


def _rate(stream):
    return RATE / 12 if stream.endswith("LFP") else float(RATE)


def write_stream(folder, name, channels, rows, described=(), *, numbers=None, seconds=None, edges=None, old=False):
    """Add a stream to a `recordingN` folder. `edges` are sample numbers and states, and `old` is version 0.5."""
    (inner := folder / "continuous" / name).mkdir(parents=True)
    rows.tofile(inner / "continuous.dat")
    entry = {"folder_name": f"{name}/", "sample_rate": _rate(name), "num_channels": len(channels), "channels": channels}
    structure = folder / "structure.oebin"
    earlier = json.loads(structure.read_text())["continuous"] if structure.exists() else []
    structure.write_text(json.dumps({"continuous": [*earlier, entry | dict(described)]}))
    counted = "timestamps.npy" if old else "sample_numbers.npy"
    if numbers is not None:
        np.save(inner / counted, numbers)
        seconds = np.full(len(numbers), -1.0) if seconds is None else seconds
        np.save(inner / ("synchronized_timestamps.npy" if old else "timestamps.npy"), seconds)
    if edges is not None:
        (events := folder / "events" / name / ("TTL_1" if old else "TTL")).mkdir(parents=True)
        np.save(events / counted, np.array(edges[0], np.int64))
        np.save(events / ("channel_states.npy" if old else "states.npy"), np.array(edges[1], np.int16))
    return inner / "continuous.dat"
