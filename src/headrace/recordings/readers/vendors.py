"""Recognizes the files of acquisition systems by their names and their first bytes. `neo_streams.py` reads them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.errors import InputError
from headrace.recordings.readers import hdf5, neo_streams, nwb
from headrace.recordings.readers.candidate import Candidate

_HDF5 = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 64
_HDF5_READERS = ("Maxwell", "Biocam", "MEArec", "NIX")


class _Format(NamedTuple):
    reader: str  # As neo names it, without "RawIO".
    suffixes: str  # They are this format's alone. The first is the usual one.
    magic: bytes | None = None  # A pattern for the start of a file.
    is_folder: bool = False  # Whether the files of a folder are one recording.


_FORMATS = (
    _Format("Intan", ".rhd", rb"\x02\x27\x91\xc6"),
    _Format("Intan", ".rhs", rb"\xac\x27\x91\xd6"),
    _Format("Blackrock", ".ns6 .ns5 .ns4 .ns3 .ns2 .ns1", rb"NEURALCD|NEURALSG|BRSMPGRP"),
    _Format("Neuralynx", ".ncs", rb"######## Neuralynx", is_folder=True),
    _Format("Plexon", ".plx", rb"PLEX"),
    _Format("Plexon2", ".pl2", rb"(?s:.{10})PLEXON"),
    _Format("OpenEphys", ".continuous .openephys", rb"header\.format = 'Open Ephys", is_folder=True),
    _Format("SpikeGadgets", ".rec", rb"(<\?xml[^>]*>\s*)?<Configuration"),
    _Format("Spike2", ".smr", rb"(?s:..)\(C\) CED 87"),
    _Format("Ced", ".smrx"),
    _Format("Tdt", ".tbk .tev .tsq .tdx .sev", is_folder=True),
    _Format("AlphaOmega", ".mpx .lsx", is_folder=True),
    _Format("Biocam", ".brw"),
    _Format("NIX", ".nix"),
    _Format("NeuroExplorer", ".nex", rb"NEX1"),
    _Format("Axon", ".abf", rb"ABF[ 2]"),
    _Format("Axograph", ".axgx .axgd", rb"AxGr|axgx"),
    _Format("EDF", ".edf", rb"0 {7}"),
    _Format("BrainVision", ".vhdr", rb"Brain ?Vision Data Exchange"),
    _Format("Micromed", ".trc", rb"\* MICROMED"),
    _Format("WinEdr", ".edr"),
    _Format("WinWcp", ".wcp"),
    _Format("Med", ".medd"),
)
_BY_SUFFIX = {suffix: each for each in _FORMATS for suffix in each.suffixes.split()}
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


def candidates(path: Path) -> list[Candidate]:
    """Return the streams of a file that has a header. The list is empty if it has none."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    suffix, named = path.suffix.lower(), _BY_SUFFIX.get(path.suffix.lower())
    if suffix == ".nwb" or (head.startswith(_HDF5) and not named):
        if suffix == ".nwb" or nwb.is_nwb(path):
            return nwb.candidates(path)
        return _other_hdf5(path)
    shown = next((each for each in _FORMATS if each.magic and re.match(each.magic, head)), None)
    if named and shown in (named, None):
        is_one_channel = named.reader == "Neuralynx"
        return neo_streams.candidates(named.reader, path.parent if named.is_folder and not is_one_channel else path)
    if shown:
        raise InputError(
            f"{path} starts with a header of {shown.reader}'s, and so is not a headerless file. Give a file of samples "
            f"under its own name, which ends in {shown.suffixes.split()[0]}."
        )
    for magic, reader in _BY_HEADER.items():
        if re.match(magic, head):
            return neo_streams.candidates(reader, path)
    if suffix == ".nev":  # It holds spikes and events, and stands for the continuous signals beside it.
        alike = [each for each in path.parent.iterdir() if each.stem == path.stem or each.suffix.lower() == ".ncs"]
        if found := among(sorted(alike)):
            return found
    for magic, what in _OTHER_HEADERS.items():
        if re.match(magic, head):
            raise InputError(f"{path} is not a headerless file of samples: it is {what}.")
    return []


def described_beside(path: Path, *, only_if_needed: bool = False) -> list[Candidate]:
    """Return the streams of a file whose header is another file. The list is empty if there is none.

    With `only_if_needed`, it is also empty for files that hold nothing but interleaved samples.
    """
    if only_if_needed and path.suffix in (".dat", ".lfp", ".eeg", ".xdat"):
        return []
    if path.suffix == ".dat" and re.match("amp|aux|analog|board|digital|supply|time", path.name):
        for header in filter(Path.is_file, map(path.with_name, ("info.rhd", "info.rhs"))):
            found = neo_streams.candidates("Intan", header)
            return found if path.name.startswith("amp") else [each._replace(is_default=False) for each in found]
    if path.suffix in (".eeg", ".dat") and path.with_suffix(".vhdr").is_file():
        return neo_streams.candidates("BrainVision", path.with_suffix(".vhdr"))
    if path.suffix in (".bin", ".set") and all(path.with_suffix(each).is_file() for each in (".bin", ".set")):
        return neo_streams.candidates("Axona", path.with_suffix(".set"))
    if named := re.fullmatch(r"(.+?)(_data|_timestamp)?\.xdat(\.json)?", path.name):
        if (header := path.with_name(f"{named[1]}.xdat.json")).is_file():
            return neo_streams.candidates("NeuroNexus", header)
    if path.suffix == ".eeg" and path.with_name(f"{path.name}.ent").is_file():
        return neo_streams.candidates("Elan", path)
    if path.suffix in (".dat", ".xml", ".lfp", ".eeg") and _is_neuroscope(path.with_suffix(".xml")):
        return neo_streams.candidates("NeuroScope", path)
    return []


def among(files: Sequence[Path]) -> list[Candidate]:
    """Return the streams of the vendors' files in a folder. Suffixes that other kinds of data have do not count."""
    found: dict[tuple[str, Path], None] = {}
    for file in files:
        if (named := _BY_SUFFIX.get(file.suffix.lower())) and named.reader not in ("SpikeGadgets", "NIX"):
            found[named.reader, file.parent if named.is_folder else file] = None
    streams = [each for reader, path in found for each in neo_streams.candidates(reader, path)]
    for file in files:
        if file.name.endswith((".raw.h5", ".rec")):
            streams += candidates(file)
        elif file.name.endswith((".xdat.json", ".xml", ".set")):
            streams += described_beside(file)
    return streams


def _is_neuroscope(xml: Path) -> bool:
    if not xml.is_file() or not any(xml.with_suffix(suffix).is_file() for suffix in (".dat", ".lfp", ".eeg")):
        return False
    with xml.open("rb") as file:
        return b"<acquisitionSystem>" in file.read(1 << 16)


def _other_hdf5(path: Path) -> list[Candidate]:
    with hdf5.opened(path) as file:  # MaxWell's software may put several recordings of each well in one file.
        names = sorted({name for well in file["wells"].values() for name in well}) if "wells" in file else []
    if len(names) > 1:
        return [each for name in names for each in neo_streams.candidates("Maxwell", path, name)]
    problems = []
    for reader in _HDF5_READERS:
        try:
            return neo_streams.candidates(reader, path)
        except InputError as error:
            problems.append(f"\n  {reader}: {error.__cause__ or error}"[:300])
    raise InputError(
        f"{path} is an HDF5 file, and neither NWB nor one that neo reads. Open it with h5py, and pass its array with "
        f"rate=. neo's readers said:{''.join(problems)}"
    )
