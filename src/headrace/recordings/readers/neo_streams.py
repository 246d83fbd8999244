"""The streams of a vendor's file, as neo's raw readers give them: stored integers, with their gains and offsets."""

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
from headrace.recordings.readers.candidate import Candidate
from headrace.recordings.readers.labels import MICROVOLTS
from headrace.recordings.source import Clock, FileSource, SampleTable, SignalSource
from headrace.storage.documents import Misfit
from headrace.system.extras import need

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


class _Input(NamedTuple):
    """What a reader is made from. It stands for the reader in other processes."""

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
def _parsed(given: _Input) -> Any:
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
    """neo would download a Windows library and run it, which is for the user to decide."""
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


def candidates(reader: str, path: Path, recording: str | None = None) -> list[Candidate]:
    """Return each segment of each stream that the reader of this name finds in a file or a folder."""
    files = [Path(os.path.abspath(each)) for each in _files(reader, path) if not each.name.startswith(".")]
    given = _Input(reader, Path(os.path.abspath(path)), tuple(files), digest([*map(file_identity, files)]), recording)
    parsed, found = _parsed(given), []
    with _asking_neo(reader, path):
        segments = [(block, at) for block in range(parsed.block_count()) for at in range(parsed.segment_count(block))]
        for index, stream in enumerate(parsed.header["signal_streams"]):
            name = "/".join(filter(None, [recording, str(stream["name"] or stream["id"])]))
            found += [
                Candidate(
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
    given: _Input
    segment: tuple[int, int]  # Its block, and its place there.
    stream: int
    rows: int
    bits: tuple[int, ...] = ()  # Where the stream is digital lines: the bit that each has in the one column.

    @functools.cached_property
    def bounds(self) -> Sequence[int]:
        return [*range(0, self.rows, self.chunk_rows), self.rows]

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

    def _read(self, rows: NDArray[Any], start: int) -> None:
        reader, step = _parsed(self.given), max(1, _CALL_VALUES // max(self.columns, len(self.bits)))
        with (
            _asking_neo(self.given.reader, self.path),
            contextlib.nullcontext() if self.given.reader in _MAPPED else _TURN,
        ):
            for at in range(0, len(rows), step):
                piece = rows[at : at + step]
                first, last = start + at, start + at + len(piece)
                if self.bits and reader.file_format == "header-attached":
                    # For any range, neo would copy the words of the whole file.
                    blocks = reader._raw_data[_INTAN_DIGITAL]
                    words = blocks[np.divmod(np.arange(first, last), blocks.shape[1])]
                    piece[:, 0] = words & sum(1 << bit for bit in self.bits)
                    continue
                values = reader.get_analogsignal_chunk(*self.segment, first, last, self.stream)
                if self.bits:
                    values = ((values != 0) << np.array(self.bits, UINT16)).sum(axis=1, keepdims=True, dtype=UINT16)
                piece[:] = values.reshape(piece.shape)


def _open(given: _Input, segment: tuple[int, int], stream: int) -> SignalSource:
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
    aside = np.flatnonzero(is_input).tolist()
    return FileSource(metadata, table, given.files, notes, sync_table=digital, aside=aside, clock=clock)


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


def _check_tdt_store(given: _Input, store: str) -> None:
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
        packets, at = reader._raw_memmap, reader._timestamp_byte
        fields |= timing.clock_fields(packets[:, at : at + 4].view("<u4")[:, 0], rate, ticks_per_second=rate)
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
