"""The files of other acquisition systems, through neo's raw readers: stored integers, with their gains and offsets.

The first half recognizes a file by its name and its first bytes. The second reads it, and mends what neo gets wrong.
"""

import contextlib
import functools
import importlib
import inspect
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import digest, file_identity
from headrace.errors import HeadraceError, InputError
from headrace.recordings import timing
from headrace.recordings.metadata import UINT16, Metadata, nearest_sample_type
from headrace.recordings.readers import hdf5, nwb
from headrace.recordings.readers.files import FileSource, SampleTable
from headrace.recordings.readers.labels import MICROVOLTS
from headrace.recordings.readers.signal_format import SignalFormat, StreamSegment
from headrace.recordings.signal_source import Clock, SignalSource
from headrace.storage.documents import Misfit
from headrace.system import compat
from headrace.system.extras import need

_HDF5 = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 64
_HDF5_READERS = ("Maxwell", "Biocam", "MEArec", "NIX")
_CALL_VALUES = 1 << 20  # neo makes a new array for each call, which must stay small beside the budget.
_OPTIONS = {  # Each goes to the readers that take it.
    "gap_tolerance_ms": 0.0,  # Any gap starts a segment.
    "keep_original_times": True,
    "ignore_integrity_checks": True,  # Intan's gaps are read from its timestamps.
    "load_nev": False,
    "load_spiketrains": False,
    "progress_bar": False,
}
_MAPPED = ("Intan", "Blackrock", "Neuralynx", "Plexon", "NeuroScope", "RawMCS")  # They only copy from mapped files.
_TURN = threading.RLock()  # The others may share a position in a file, so threads take turns in them.
_ELECTRODE_STREAMS = re.compile(r"RH[DS]2000 amplifier channel|Signals CH|trodes|NeuroNexus .*\(pri\) Data")
_INPUTS = re.compile(r"ainp|^AUX|^ADC")
_INTAN_DIGITAL = "USB board digital input channel"
# The files in a folder that belong to a recording. Elsewhere they are those with its name.
_FOLDER_FILES = {
    "Neuralynx": r".*\.ncs",
    "OpenEphys": r".*\.(continuous|openephys)",
    "Tdt": r".*\.(tbk|tev|tsq|tdx|sev)",
    "AlphaOmega": r".*\.(mpx|lsx)",
    "Med": r".*\.(tdat|tidx|tmet)",
    "Intan": r"info\.rh[ds]|(amp|aux|analog|board|digital|supply|vdd|time|stim|dc).*\.dat",
}
_NAMED_SUFFIXES = {
    "BrainVision": (".vhdr", ".eeg", ".dat"),
    "NeuroScope": (".xml", ".dat", ".lfp", ".eeg"),
    "Axona": (".set", ".bin"),
}


class _Vendor(NamedTuple):
    """A format that neo reads, and how its files are recognized."""

    reader: str  # As neo names it, without "RawIO".
    suffixes: str  # They are this format's alone. The first is the usual one.
    magic: bytes | None = None  # A pattern for the start of a file.
    is_folder: bool = False  # Whether the files of a folder are one recording.


_VENDORS = (
    _Vendor("Intan", ".rhd", rb"\x02\x27\x91\xc6"),
    _Vendor("Intan", ".rhs", rb"\xac\x27\x91\xd6"),
    _Vendor("Blackrock", ".ns6 .ns5 .ns4 .ns3 .ns2 .ns1", rb"NEURALCD|NEURALSG|BRSMPGRP"),
    _Vendor("Neuralynx", ".ncs", rb"######## Neuralynx", is_folder=True),
    _Vendor("Plexon", ".plx", rb"PLEX"),
    _Vendor("Plexon2", ".pl2", rb"(?s:.{10})PLEXON"),
    _Vendor("OpenEphys", ".continuous .openephys", rb"header\.format = 'Open Ephys", is_folder=True),
    _Vendor("SpikeGadgets", ".rec", rb"(<\?xml[^>]*>\s*)?<Configuration"),
    _Vendor("Spike2", ".smr", rb"(?s:..)\(C\) CED 87"),
    _Vendor("Ced", ".smrx"),
    _Vendor("Tdt", ".tbk .tev .tsq .tdx .sev", is_folder=True),
    _Vendor("AlphaOmega", ".mpx .lsx", is_folder=True),
    _Vendor("Biocam", ".brw"),
    _Vendor("NIX", ".nix"),
    _Vendor("NeuroExplorer", ".nex", rb"NEX1"),
    _Vendor("Axon", ".abf", rb"ABF[ 2]"),
    _Vendor("Axograph", ".axgx .axgd", rb"AxGr|axgx"),
    _Vendor("EDF", ".edf", rb"0 {7}"),
    _Vendor("BrainVision", ".vhdr", rb"Brain ?Vision Data Exchange"),
    _Vendor("Micromed", ".trc", rb"\* MICROMED"),
    _Vendor("WinEdr", ".edr"),
    _Vendor("WinWcp", ".wcp"),
    _Vendor("Med", ".medd"),
)
_BY_SUFFIX = {suffix: each for each in _VENDORS for suffix in each.suffixes.split()}
# Their suffixes, .raw and .dat, are those of many headerless files.
_BY_HEADER = {
    rb"MC_DataTool binary conversion": "RawMCS",
    rb"(BCI2000V= ?\S+ )?HeaderLen= *[0-9]+ SourceCh=": "BCI2000",
}
_OTHER_HEADERS = {
    rb"\x93NUMPY": "a NumPy array. Name it .npy",
    rb"(RIFF|RF64)(?s:.{4})WAVE|fLaC": "an audio file. Decode it, and pass the array with rate=",
    rb"MATLAB [0-9.]+ MAT-file": "a MATLAB file. Load it, and pass the array with rate=",
    rb"PK\x03\x04|\x1f\x8b\x08[\x00\x08]|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY&SY|7z\xbc\xaf": "an archive. Unpack it",
    rb"NEURALEV|BREVENTS": "a Blackrock file of spikes and events. Give the .ns5 or .ns6 file beside it",
    rb"PAR1|ARROW1": "a table. Open it with hr.records",
    rb"[\xf9-\xfe]\xff\xff\xff[\x01\x02\x04\x08]\0\0\0\x02\0\0\0": "an .mda file. Open it with SpikeInterface",
    rb"NEX5": "a NeuroExplorer .nex5 file. Save it as .nex",
    rb"TDSm": "a TDMS file. Load it, and pass the array with rate=",
}


class VendorFormat(SignalFormat):
    """Every format that neo reads, known by a file's suffix and its first bytes."""

    def find(self, path: Path) -> list[StreamSegment]:
        if path.is_dir():
            return _among([path]) if path.suffix == ".medd" else []
        return _by_header(path) if path.is_file() and path.suffix != ".npy" else []

    def find_in(self, folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
        return _among(files)


def _by_header(path: Path) -> list[StreamSegment]:
    """Return the streams of a file that has a header. The list is empty if it has none."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    suffix, named = path.suffix.lower(), _BY_SUFFIX.get(path.suffix.lower())
    if head.startswith(_HDF5) and not named:
        return nwb.NwbFormat().find(path) if nwb.is_nwb(path) else _other_hdf5(path)
    shown = next((each for each in _VENDORS if each.magic and re.match(each.magic, head)), None)
    if named and shown in (named, None):
        is_one_channel = named.reader == "Neuralynx"
        return _segments(named.reader, path.parent if named.is_folder and not is_one_channel else path)
    if shown:
        raise InputError(
            f"{path} starts with a header of {shown.reader}'s, and so is not a headerless file. Give a file of samples "
            f"under its own name, which ends in {shown.suffixes.split()[0]}."
        )
    for magic, reader in _BY_HEADER.items():
        if re.match(magic, head):
            return _segments(reader, path)
    if suffix == ".nev":  # It holds spikes and events, and stands for the continuous signals beside it.
        alike = [each for each in path.parent.iterdir() if each.stem == path.stem or each.suffix.lower() == ".ncs"]
        if found := _among(sorted(alike)):
            return found
    for magic, what in _OTHER_HEADERS.items():
        if re.match(magic, head):
            raise InputError(f"{path} is not a headerless file of samples: it is {what}.")
    return []


def described_beside(path: Path, *, only_if_needed: bool = False) -> list[StreamSegment]:
    """Return the streams of a file whose header is another file. The list is empty if there is none.

    With `only_if_needed`, it is also empty for files that hold nothing but interleaved samples.
    """
    if only_if_needed and path.suffix in (".dat", ".lfp", ".eeg", ".xdat"):
        return []
    if path.suffix == ".dat" and re.match("amp|aux|analog|board|digital|supply|time", path.name):
        for header in filter(Path.is_file, map(path.with_name, ("info.rhd", "info.rhs"))):
            found = _segments("Intan", header)
            return found if path.name.startswith("amp") else [each._replace(is_default=False) for each in found]
    if path.suffix in (".eeg", ".dat") and path.with_suffix(".vhdr").is_file():
        return _segments("BrainVision", path.with_suffix(".vhdr"))
    if path.suffix in (".bin", ".set") and all(path.with_suffix(each).is_file() for each in (".bin", ".set")):
        return _segments("Axona", path.with_suffix(".set"))
    if named := re.fullmatch(r"(.+?)(_data|_timestamp)?\.xdat(\.json)?", path.name):
        if (header := path.with_name(f"{named[1]}.xdat.json")).is_file():
            return _segments("NeuroNexus", header)
    if path.suffix == ".eeg" and path.with_name(f"{path.name}.ent").is_file():
        return _segments("Elan", path)
    if path.suffix in (".dat", ".xml", ".lfp", ".eeg") and _is_neuroscope(path.with_suffix(".xml")):
        return _segments("NeuroScope", path)
    return []


def _among(files: Sequence[Path]) -> list[StreamSegment]:
    """Return the streams of the vendors' files in a folder. Suffixes that other kinds of data have do not count."""
    found: dict[tuple[str, Path], None] = {}
    for file in files:
        if (named := _BY_SUFFIX.get(file.suffix.lower())) and named.reader not in ("SpikeGadgets", "NIX"):
            found[named.reader, file.parent if named.is_folder else file] = None
    streams = [each for reader, path in found for each in _segments(reader, path)]
    for file in files:
        if file.name.endswith((".raw.h5", ".rec")):
            streams += _by_header(file)
        elif file.name.endswith((".xdat.json", ".xml", ".set")):
            streams += described_beside(file)
    return streams


def _is_neuroscope(xml: Path) -> bool:
    if not xml.is_file() or not any(xml.with_suffix(suffix).is_file() for suffix in (".dat", ".lfp", ".eeg")):
        return False
    with xml.open("rb") as file:
        return b"<acquisitionSystem>" in file.read(1 << 16)


def _other_hdf5(path: Path) -> list[StreamSegment]:
    with hdf5.opened(path) as file:  # MaxWell's software may put several recordings of each well in one file.
        names = sorted({name for well in file["wells"].values() for name in well}) if "wells" in file else []
    if len(names) > 1:
        return [each for name in names for each in _segments("Maxwell", path, name)]
    problems = []
    for reader in _HDF5_READERS:
        try:
            return _segments(reader, path)
        except InputError as error:
            problems.append(f"\n  {reader}: {error.__cause__ or error}"[:300])
    raise InputError(
        f"{path} is an HDF5 file, and neither NWB nor one that neo reads. Open it with h5py, and pass its array with "
        f"rate=. neo's readers said:{''.join(problems)}"
    )


class _NeoInput(NamedTuple):
    """The files that one of neo's readers is made from. It stands for the reader in other processes."""

    reader: str
    path: Path
    files: tuple[Path, ...]
    version: str  # It changes when the files do.
    recording: str | None = None  # Its name, in a MaxWell file that holds several.


@contextlib.contextmanager
def _asking_neo(reader: str, path: Path) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # It has few errors of its own, and fails wherever a file first surprises it.
        raise InputError(
            f"{path} cannot be read by neo's {reader} reader ({type(error).__name__}: {error!s:.500}). "
            "If that names a package, install it. If the file is cut or damaged, copy it again."
        ) from error


@functools.lru_cache(4)
def _parsed(given: _NeoInput) -> Any:
    """Return neo's reader, with the header parsed."""
    name, path = given.reader, given.path
    need("neo.rawio", "neo", f"Reading {path.name}")
    kind = getattr(importlib.import_module(f"neo.rawio.{name.lower()}rawio"), f"{name}RawIO")
    taken = inspect.signature(kind).parameters
    options: dict[str, Any] = {key: value for key, value in _OPTIONS.items() if key in taken}
    if name == "Neuralynx":  # Its files of spikes and events are not wanted, and may be large.
        path, options["include_filenames"] = given.files[0].parent, [file.name for file in given.files]
    elif name == "Blackrock":
        options["nsx_to_load"] = int(path.suffix[-1])
    elif name == "Tdt":  # neo takes a folder for a tank of blocks, and a file for its own block.
        path = next((file for file in given.files if file.suffix.lower() == ".tsq"), given.files[0])
    elif name == "Maxwell":
        options["rec_name"] = given.recording
    elif name == "Plexon2":
        options["pl2_dll_file_path"] = _plexon_library(path)
    with _asking_neo(name, given.path), _TURN, warnings.catch_warnings(action="ignore"):
        reader = kind(str(path), **options)
        reader.parse_header()
    return reader


def _plexon_library(path: Path) -> Path:
    """Return the library for PL2 files. neo would download it and run it, which is for the user to decide."""
    folder = Path.home() / ".plexon_dlls_for_neo"
    if not (library := folder / "PL2FileReader.dll").is_file():
        raise InputError(
            f"{path} is a PL2 file, which neo reads with Plexon's own library, under Wine. Put {library.name} from "
            f"Plexon's SDK in {folder} and install zugbruecke, or convert the file to .plx with PlexUtil."
        )
    return library


def _files(reader: str, path: Path) -> list[Path]:
    if path.is_dir() or (reader == "Intan" and path.stem == "info"):
        listed = path.rglob("*") if reader == "Med" else (path if path.is_dir() else path.parent).iterdir()
        return sorted(each for each in listed if re.fullmatch(_FOLDER_FILES[reader], each.name, re.IGNORECASE))
    others = [path.with_suffix(suffix) for suffix in _NAMED_SUFFIXES.get(reader, ())]
    others.append(path.with_name(path.name.replace(".xdat.json", "_data.xdat")))
    return sorted({path, *filter(Path.is_file, others)})


def _segments(reader: str, path: Path, recording: str | None = None) -> list[StreamSegment]:
    """Return each segment of each stream that the reader of this name finds in a file or a folder."""
    files = [Path(os.path.abspath(each)) for each in _files(reader, path) if not each.name.startswith(".")]
    given = _NeoInput(
        reader, Path(os.path.abspath(path)), tuple(files), digest([*map(file_identity, files)]), recording
    )
    parsed, found = _parsed(given), []
    with _asking_neo(reader, path):
        segments = [(block, at) for block in range(parsed.block_count()) for at in range(parsed.segment_count(block))]
        for index, stream in enumerate(parsed.header["signal_streams"]):
            name = "/".join(filter(None, [recording, str(stream["name"] or stream["id"])]))
            found += [
                StreamSegment(
                    name, path, functools.partial(_open, given, at, index), bool(_ELECTRODE_STREAMS.fullmatch(name))
                )
                for at in segments
                if parsed.get_signal_size(*at, index)
            ]
    if not found:
        raise InputError(
            f"{path} holds no continuous signal that neo's {reader} reader finds. Give the raw data's file."
        )
    return found


@dataclass(frozen=True, kw_only=True)
class _NeoTable(SampleTable):
    """One segment of one stream, which neo reads."""

    given: _NeoInput
    segment: tuple[int, int]  # Its block, and its place there.
    stream: int
    rows: int
    bits: tuple[int, ...] = ()  # Where the stream is digital lines: the bit that each has in the one column.

    @property
    def name(self) -> str:
        is_first = self.segment == (0, 0)
        return self.given.path.name + ("" if is_first else f" (segment {self.segment[1]})")

    @property
    def scratch(self) -> int:
        return 8 * _CALL_VALUES

    def identity(self) -> Any:
        return [self.given.version, self.segment, self.stream, *filter(None, [self.given.recording])]

    def prepare(self) -> None:
        _parsed(self.given)

    def may_wait(self) -> bool:
        return False  # Putting the samples in order is work for a CPU.

    def read(self, start: int, out: NDArray[Any]) -> None:
        reader, step = _parsed(self.given), max(1, _CALL_VALUES // max(self.columns, len(self.bits)))
        with (
            _asking_neo(self.given.reader, self.path),
            contextlib.nullcontext() if self.given.reader in _MAPPED else _TURN,
        ):
            for at in range(0, len(out), step):
                piece = out[at : at + step]
                first, last = start + at, start + at + len(piece)
                if self.bits and reader.file_format == "header-attached":
                    blocks = compat.intan_blocks(reader, _INTAN_DIGITAL)
                    words = blocks[np.divmod(np.arange(first, last), blocks.shape[1])]
                    piece[:, 0] = words & sum(1 << bit for bit in self.bits)
                    continue
                values = reader.get_analogsignal_chunk(*self.segment, first, last, self.stream)
                if self.bits:
                    values = ((values != 0) << np.array(self.bits, UINT16)).sum(axis=1, keepdims=True, dtype=UINT16)
                piece[:] = values.reshape(piece.shape)


def _open(given: _NeoInput, segment: tuple[int, int], stream: int) -> SignalSource:
    reader = _parsed(given)
    with _asking_neo(given.reader, given.path):
        channels, rows = _channels(reader, stream), int(reader.get_signal_size(*segment, stream))
        dtype, notes = nearest_sample_type(np.dtype(channels["dtype"][0]), given.path.name)
        table = _NeoTable(given.files[0], len(channels), dtype, given=given, segment=segment, stream=stream, rows=rows)
        names = next((it for it in (channels["name"], channels["id"]) if len(set(it)) == len(it)), range(len(channels)))
        ids = np.array([*map(str, names)])
        is_input = np.array([bool(_INPUTS.search(name)) for name in ids])
        is_input &= not is_input.all()
        gains, offsets = _microvolts(given.reader, channels)
        is_scaled = np.isfinite(gains + offsets)
        fields = _clock(reader, given.reader, segment, stream, rows)
        if given.reader == "NeuroScope":
            fields |= _neuroscope_fields(reader, len(channels))
        elif given.reader == "Tdt":
            _check_tdt_store(given, str(reader.header["signal_streams"]["name"][stream]))
        if is_scaled[~is_input].all():
            fields |= {"gains": gains[~is_input], "offsets": offsets[~is_input] if offsets[~is_input].any() else None}
        fields |= {"sync_ids": tuple(ids[is_input].tolist()), "sync_dtype": dtype}
        fields["sync_scales"] = {str(ids[at]): (gains[at], offsets[at]) for at in np.flatnonzero(is_input & is_scaled)}
        if digital := None if is_input.any() else _intan_digital_inputs(reader, table):
            fields |= {"sync_ids": ("DIGITAL-IN",), "sync_dtype": UINT16}
        metadata = Metadata(samples=rows, dtype=dtype, channel_ids=tuple(ids[~is_input].tolist()), **fields)
    if missing := round(sum(gap.stop - gap.start for gap in metadata.gaps) * metadata.rate):
        notes.append(f"By the timestamps of {given.path.name}, {missing:,} samples are missing in it. See its gaps.")
    # Intan's software starts a new file every few minutes, named for the time, and counts on.
    run = re.sub(r"_[0-9]{6}_[0-9]{6}(?=\.rh[ds]$|/info\.rh[ds]$)", "", str(given.path))
    clock = Clock(run, round((metadata.start_time or 0) * metadata.rate))
    inputs = np.flatnonzero(is_input).tolist()
    return FileSource(metadata, table, given.files, notes, sync_table=digital, sync_columns=inputs, clock=clock)


def _channels(reader: Any, stream: int) -> Any:
    channels = reader.header["signal_channels"]
    return channels[channels["stream_id"] == reader.header["signal_streams"]["id"][stream]]


def _microvolts(reader: str, channels: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each channel's µV per bit and µV at zero. They are NaN where it does not measure a voltage."""
    units = [re.sub("(?i)^volts?$", "V", str(each).strip()) for each in channels["units"]]
    if reader == "Plexon":  # neo leaves the units blank.
        units = [each or "mV" for each in units]
    elif reader == "Tdt" and np.dtype(channels["dtype"][0]).kind == "f":  # neo says µV, which holds only for integers.
        units = ["V"] * len(units)
    elif reader == "BCI2000":  # neo drops the decimals of its gains.
        units = [""] * len(units)
    factors = np.array([MICROVOLTS.get(each, np.nan) for each in units])
    return channels["gain"] * factors, channels["offset"] * factors


def _neuroscope_fields(reader: Any, channels: int) -> dict[str, Any]:
    """Return what neo leaves in the XML: the channel groups, the skipped channels, and the rate of an LFP file."""
    root, shanks, used = ElementTree.parse(reader.xml_file_path), np.full(channels, -1), np.ones(channels, bool)
    groups = root.findall("anatomicalDescription/channelGroups/group")
    for shank, group in enumerate(groups):
        for channel in group.findall("channel"):
            if (index := int(channel.text or 0)) < channels:
                shanks[index], used[index] = shank, channel.get("skip") != "1"
    shanks[shanks < 0] = len(groups)
    fields = {"shanks": shanks if shanks.any() else None, "used": used}
    if Path(reader.data_file_path).suffix == ".dat":
        return fields
    if not (rate := root.findtext("fieldPotentials/lfpSamplingRate")):
        raise Misfit("its XML has no lfpSamplingRate")
    return fields | {"rate": float(rate)}


def _check_tdt_store(given: _NeoInput, store: str) -> None:
    """Raise where neo would read this store's samples from the `.sev` files of another."""
    firsts = [file.name for file in given.files if re.search(r"_[cC]h1\.sev$", file.name)]
    if len(firsts) == 1 and f"_{store}_" not in firsts[0]:
        raise InputError(
            f"neo would read the store {store} of {given.path} from {firsts[0]}, which belongs to another store. "
            f"To read {store}, put the block's other files in a folder without the .sev files."
        )


def _clock(reader: Any, name: str, segment: tuple[int, int], stream: int, rows: int) -> dict[str, Any]:
    rate = float(reader.get_signal_sampling_rate(stream))
    if not np.isfinite(start := float(reader.get_signal_t_start(*segment, stream))):
        raise Misfit("its start time is not a number")
    fields = {"rate": rate, "start_time": start}
    if name == "Intan":  # neo starts each file at zero. Slower streams have a sample for every few timestamps.
        ticks = reader.get_intan_timestamps()
        every, fastest = (
            max(1, round(len(ticks) / rows)),
            float(reader.header["signal_channels"]["sampling_rate"].max()),
        )
        fields = {
            "rate": fastest / every,
            **timing.clock_fields(ticks[::every][:rows], fastest / every, ticks_per_second=fastest),
        }
    elif name == "SpikeGadgets":  # neo ignores each packet's sample number, and so its start and its dropped packets.
        fields |= timing.clock_fields(compat.spikegadgets_ticks(reader), rate, ticks_per_second=rate)
    return fields


def _intan_digital_inputs(reader: Any, table: _NeoTable) -> _NeoTable | None:
    """Return the digital inputs as one word, to go with the amplifiers' samples as their sync channel."""
    names = [*map(str, reader.header["signal_streams"]["name"])]
    if _INTAN_DIGITAL not in names or not _ELECTRODE_STREAMS.fullmatch(names[table.stream]):
        return None
    stream = names.index(_INTAN_DIGITAL)
    bits = tuple(int(reader.native_channel_order[each]) for each in _channels(reader, stream)["id"])
    return _NeoTable(
        table.path, 1, UINT16, given=table.given, segment=table.segment, stream=stream, rows=table.rows, bits=bits
    )
