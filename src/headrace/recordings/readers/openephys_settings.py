"""Finds the probe of an Open Ephys stream in `settings.xml`, and the hardware channel that each column holds.

A channel keeps its name through Channel Maps and Record Nodes, so its number says which it is. Plugins count from 0 or
from 1, though. The signal chain settles that, and stands in for names that have no number.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.readers import neuropixels
from headrace.recordings.readers.neuropixels import Multiplexing
from headrace.storage.documents import Misfit, read_text

_FASTEST_LF_HZ = 10_000
_SHANK_PITCH_MICROMETRES = 250
_TABLES = ("SELECTED_ELECTRODES", "CHANNELS")


class _Probe(NamedTuple):
    """A probe's element, and the attributes of its tables that name one stream's channels, in hardware order."""

    element: Element
    keys: list[str]

    @property
    def part(self) -> str:
        return self.element.get("probe_part_number") or self.element.get("probePartNumber") or ""

    @property
    def serial(self) -> str | None:
        return self.element.get("probe_serial_number") or self.element.get("probeSerialNumber")

    def table(self, tag: str) -> list[str] | None:
        found = self.element.find(tag)
        return None if found is None else [found.attrib[key] for key in self.keys]


def probe_fields(
    settings: Path, data: Path, stream: dict[str, Any], kept: list[int], notes: list[str]
) -> dict[str, Any]:
    """Return the fields of `Metadata` for the `kept` channels of a stream in structure.oebin, if it is a probe's."""
    if not (settings.is_file() or re.search("Neuropix|OneBox", data.parent.name)):
        return {}
    try:
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", read_text(settings)))
        return _probe_fields(root, data, stream, [stream["channels"][at] for at in kept])
    except OSError as error:
        problem = error.strerror
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        problem = str(error) if isinstance(error, Misfit) else f"{type(error).__name__}: {error}"
    notes.append(f"Positions, shanks and ADC shifts are unknown, because {settings} cannot be used: {problem}.")
    return {}


def _probe_fields(root: Element, data: Path, stream: dict[str, Any], columns: list[dict[str, Any]]) -> dict[str, Any]:
    named = re.fullmatch(r".*?-([0-9]+)\.(.+)", data.parent.name)
    source_id, name = named.groups() if named else ("", data.parent.name)
    name, source_id = str(stream.get("stream_name") or name), str(stream.get("source_processor_id", source_id))
    processors = {_node_id(each): each for each in root.iter("PROCESSOR")}
    sources = [processors[source_id]] if source_id in processors else [*processors.values()]
    if not (found := next(((it, probe) for it in sources if (probe := _probe_of(it, name))), None)):
        if re.search("Neuropix|OneBox", data.parent.name) and "ONIX" not in data.parent.name:
            raise Misfit(f"it lists no probe's channels for the stream {name!r}")
        return {}
    source, probe = found
    probe, references = _with_reference_channels(probe)
    whole = _contacts(probe, _version(root))
    node = re.search(r"([0-9]+)$", data.parents[4].name) if len(data.parents) > 4 else None
    path = _path(root, source, processors.get(str(stream.get("recorded_processor_id", node and node[1]))))
    channels = _hardware_channels(columns, whole, probe.part, _replayed(path, name, len(probe.keys)))

    contacts, known = neuropixels.sliced(whole, channels), neuropixels.catalogued(probe.part)
    _annotate(contacts, probe, name, channels)
    fields: dict[str, Any] = {"used": ~np.isin(channels, references)}
    if not known or not (table := known.annotations.get("adc_sampling_table")):
        return fields | neuropixels.probe_metadata(contacts, channels, None)
    multiplexing, rate = Multiplexing.from_table(table, len(probe.keys)), float(stream["sample_rate"])
    shifts = multiplexing.shifts(has_lf=neuropixels.has_lf_band(known), is_lf=rate < _FASTEST_LF_HZ, rate=rate)
    return fields | neuropixels.probe_metadata(contacts, channels, multiplexing) | {"sample_shifts": shifts[channels]}


def _with_reference_channels(probe: _Probe) -> tuple[_Probe, list[int]]:
    """Return the probe with an entry for every hardware channel, and the channels that its tables left out.

    Some versions of the plugin leave out a 1.0 probe's reference channel. It is placed in its neighbour's bank.
    """
    numbers = [int(key[2:].partition("_")[0]) for key in probe.keys]
    if not (missing := sorted(set(range(max(numbers))).difference(numbers))):
        return probe, []
    known, banks = neuropixels.catalogued(probe.part), probe.table("CHANNELS")
    if not (known and banks and _has_plain_banks(probe)):
        raise Misfit(f"it gives no position for channel {missing[0]} of the probe {probe.part!r:.40}")
    element, count = copy.deepcopy(probe.element), max(numbers) + 1
    for number in missing:
        nearest = int(np.abs(np.subtract(numbers, number)).argmin())
        electrodes = np.array([numbers[nearest], number]) + count * int(banks[nearest])
        x, y = np.diff(known.contact_positions[electrodes], axis=0)[0]
        steps = {"CHANNELS": 0, "SELECTED_ELECTRODES": np.diff(electrodes)[0], "ELECTRODE_XPOS": x, "ELECTRODE_YPOS": y}
        for table in (each for each in element if each.tag in steps):
            table.set(f"CH{number}", f"{float(table.attrib[probe.keys[nearest]]) + steps[table.tag]:g}")
    return _Probe(element, [f"CH{number}" for number in range(count)]), missing


def _has_plain_banks(probe: _Probe) -> bool:
    """Return whether each bank holds the next electrode for every channel, in the channels' order."""
    return neuropixels.has_lf_band(neuropixels.catalogued(probe.part)) and probe.part != "NP1110"


def _annotate(contacts: Any, probe: _Probe, stream: str, channels: NDArray[np.int64]) -> None:
    """Add what the settings say of the probe, under probeinterface's names."""
    said = probe.element.attrib
    is_named = said.get("custom_probe_name", probe.serial) != probe.serial
    name = said["custom_probe_name"] if is_named else _probe_name(stream)
    contacts.annotate(serial_number=probe.serial, name=name, part_number=probe.part)
    contacts.annotate(**{key: said[key] for key in ("slot", "port", "dock") if key in said})
    for key, attribute in (("ap_gain", "apGainValue"), ("lf_gain", "lfpGainValue")):
        if gain := re.fullmatch("([0-9]{1,9})x", said.get(attribute, "")):
            contacts.annotate(**{key: float(gain[1])})
    if probe.element.find("SELECTED_ELECTRODES") is None:
        contacts.annotate_contacts(settings_channel_key=np.array(probe.keys)[channels])


def _probe_name(stream: str) -> str:
    return re.sub("-(AP|LFP)$", "", stream)


def _node_id(processor: Element) -> str:
    return processor.get("nodeId") or processor.get("NodeId") or ""


def _version(root: Element) -> list[int]:
    return [*map(int, re.findall("[0-9]{1,9}", root.findtext("INFO/VERSION") or "1"))]


def _probes(source: Element) -> Iterator[_Probe]:
    for element in source.iter():
        table = next((found for tag in _TABLES if (found := element.find(tag)) is not None), None)
        if table is not None and element.get("isEnabled", "1") == "1":
            keys = [re.fullmatch("CH([0-9]{1,5})(?:_([0-9]))?", key) for key in table.attrib]
            ordered = sorted((int(key[2] or 0), int(key[1]), key[0]) for key in keys if key)
            if (probe := _Probe(element, [key for _, _, key in ordered])).keys and probe.part:
                yield probe


def _probe_of(source: Element, name: str) -> _Probe | None:
    """Return the probe whose stream has this name. A source lists its probes and their streams in the same order."""
    probes, groups = list(_probes(source)), list[list[str]]()
    if not probes:
        return None
    for each in source.findall("STREAM"):
        own = each.get("name", "")
        if groups and (own.endswith("-LFP") or float(each.get("sample_rate", 0)) == 2500):
            groups[-1].append(own)
        elif "Probe" in own if "ONIX" in source.get("name", "") else not own.endswith("ADC"):
            groups.append([own])
    if source.find("STREAM") is None:  # Before version 0.6, streams are only numbered.
        for probe in probes:
            known, start = neuropixels.catalogued(probe.part), sum(map(len, groups))
            groups.append([str(start), *[str(start + 1)] * (not known or neuropixels.has_lf_band(known))])
    if (index := next((at for at, group in enumerate(groups) if name in group), None)) is None:
        return None
    label = _probe_name(name)
    called = [it for it in probes if label in (it.element.get("custom_probe_name"), it.serial)]
    called += [it for it in probes if label.upper().endswith(f"-{it.element.tag}")]  # As ONIX names its docks.
    if len(called) == 1:
        return called[0]
    if len(probes) < len(groups):  # A probe with a base for each shank has a stream for each.
        probes = [
            probe._replace(keys=[key for key in probe.keys if key.partition("_")[2] == shank])
            for probe in probes
            for shank in sorted({key.partition("_")[2] for key in probe.keys})
        ]
    if len(probes) != len(groups):
        raise Misfit(f"it lists {len(probes)} probes, and streams for {len(groups)}")
    return probes[index]


def _contacts(probe: _Probe, version: list[int]) -> Any:
    """Return a probeinterface probe with a contact for each hardware channel."""
    known = neuropixels.catalogued(probe.part)
    banks, x, y = (probe.table(tag) for tag in ("CHANNELS", "ELECTRODE_XPOS", "ELECTRODE_YPOS"))
    if banks and x and y:
        labels = (bank.partition(":")[2] or key.partition("_")[2] for bank, key in zip(banks, probe.keys, strict=True))
        shanks = np.array([int(label or 0) for label in labels], np.int64)
        positions = np.array([x, y], np.float64).T
        if version < [0, 6]:  # Its plugin adds the distance between shanks to the depth too.
            positions[:, 1] -= _SHANK_PITCH_MICROMETRES * shanks
        return neuropixels.contacts_at(probe.part, positions, shanks)
    if known and (selected := probe.table("SELECTED_ELECTRODES")):
        electrodes = np.array(selected, np.int64)
    elif known and banks and _has_plain_banks(probe):
        electrodes = np.arange(len(banks)) + len(banks) * np.array(banks, np.int64)
    else:
        raise Misfit(f"it gives no positions for the probe {probe.part!r:.40}")
    if len(np.intersect1d(electrodes, np.arange(known.get_contact_count()))) < len(electrodes):
        raise Misfit(f"its electrodes are not those of the probe {probe.part!r}")
    return neuropixels.sliced(known, electrodes)


def _path(root: Element, source: Element, node: Element | None) -> list[Element]:
    """Return the processors that a stream passes from its source to a Record Node, or none if that is not known."""
    order = [*root.iter("PROCESSOR")]
    inputs: dict[Element, list[Element]] = {}
    for chain in root.iter("SIGNALCHAIN"):
        last = list[Element]()
        for each in chain:
            if each.tag == "SWITCH":  # What follows is the second branch of the Splitter with this place in the file.
                last = order[int(each.attrib["number"]) :][:1]
            elif each.tag == "PROCESSOR":
                merged = {merger.get(side) for merger in each.iter("MERGER") for side in ("NodeA", "NodeB")}
                inputs[each], last = [*last, *(it for it in order if _node_id(it) in merged)], [each]
    paths, seen = [] if node is None else [[node]], set[Element]()
    while paths:
        if (path := paths.pop())[0] is source:
            return path
        earlier = [each for each in inputs.get(path[0], ()) if each not in seen]
        seen.update(earlier)
        paths += [[each, *path] for each in earlier]
    return []


def _replayed(path: Sequence[Element], name: str, count: int) -> list[int] | None:
    """Return the hardware channels that reach the disk, by the Channel Maps on the way and the node's selection."""
    if not path:
        return None
    channels = list(range(count + 1))  # A sync line may follow the electrodes.
    for processor in path:
        streams = processor.findall("STREAM")
        if (index := next((at for at, it in enumerate(streams) if it.get("name") == name), None)) is None:
            continue
        parameters = next(iter(streams[index].findall("PARAMETERS")), streams[index]).attrib
        own = processor.findall("CUSTOM_PARAMETERS/STREAM")
        if "Channel Map" in processor.get("name", "") and parameters.get("enable_stream") != "0" and index < len(own):
            taken = [int(it.attrib["index"]) for it in own[index].findall("CH") if it.get("enabled") != "0"]
            channels = [channels[at] for at in taken if at < len(channels)]
        elif processor is path[-1]:
            state = next((it.get("recording_state", "") for it in own if it.get("name") == name), "")
            left_out = {at for at, flag in enumerate(state) if flag == "0"}
            left_out |= {
                int(number) - 1 for number in re.findall("[0-9]+", parameters.get("channels", ""))
            }  # From 1.0.
            channels = [channel for at, channel in enumerate(channels) if at not in left_out]
    return [channel for channel in channels if channel < count]


def _hardware_channels(
    columns: list[dict[str, Any]], whole: Any, part: str, replayed: list[int] | None
) -> NDArray[np.int64]:
    count = whole.get_contact_count()
    named = [re.fullmatch("(?:AP|LFP|CH) ?([0-9]{1,5})", column["channel_name"]) for column in columns]
    numbers = np.array([int(each[1]) for each in named if each], np.int64)
    if len(np.unique(numbers)) == len(columns):
        readings = [each for each in (numbers - 1, numbers) if each.min() >= 0 and each.max() < count]
        # A node's selection may have changed since the settings were saved. Plugins that count from 0 name electrodes.
        readings.sort(key=lambda each: (not _has_electrodes(columns, whole, part, each), each.tolist() != replayed))
        if readings:
            return readings[0]
    if replayed is None or not len(columns) == len(replayed) == len(set(replayed)):
        raise Misfit(f"its probe has {count} channels, and it does not say which the stream's {len(columns)} are")
    return np.array(replayed)


def _has_electrodes(columns: list[dict[str, Any]], whole: Any, part: str, channels: NDArray[np.int64]) -> bool:
    """Return whether structure.oebin names the electrodes that these channels are connected to."""
    try:
        electrodes = [
            next(entry["value"][0] for entry in column["channel_metadata"] if entry["name"] == "electrode_index")
            for column in columns
        ]
        return np.allclose(
            neuropixels.catalogued(part).contact_positions[electrodes], whole.contact_positions[channels]
        )
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        return False
