"""Finds the recordings in a folder and in all the folders below it."""

import os
from pathlib import Path

from headrace.errors import InputError
from headrace.recordings.readers import cbin, nwb, openephys, outputs, spikeglx, vendors, zarr_store
from headrace.recordings.readers.candidate import Candidate

_LEVELS_ALWAYS_SEARCHED = 5  # Enough for SESSION/Record Node/experiment/recording.
_MOST_ENTRIES = 200_000  # No deeper level is begun after these, so that a whole disk is not searched by mistake.


def search(folder: Path) -> list[Candidate]:
    """Return the recordings in or below a folder, of which there is at least one."""
    for inner in (absolute := Path(os.path.abspath(folder)), absolute.parent):
        if inner.name == "continuous" and (structure := inner.parent / openephys.STRUCTURE).is_file():
            if found := [each for each in openephys.candidates(structure) if each.data.is_relative_to(absolute)]:
                return found
    if folder.suffix == ".medd":
        return vendors.among([folder])
    files, stores, levels = _walk(folder)
    # What was made from a recording counts only where there is nothing else, so that writing one changes nothing.
    found = _acquired(files) or vendors.among(files) or _converted(folder, files, stores)
    if not found and levels:
        raise InputError(
            f"{folder} holds no recording in its first {levels} levels, and has too many files to search further. "
            "Give a folder that is nearer to the data."
        )
    return at_least_one(found, folder)


def at_least_one(found: list[Candidate], where: Path) -> list[Candidate]:
    if not found:
        raise InputError(
            f"{where} holds no SpikeGLX .meta file, no Open Ephys continuous stream, no NWB or vendor's file and no "
            "finished Headrace output. For a headerless file, give the file itself with rate= and channels= "
            "(--rate, --channels)."
        )
    return found


def _acquired(files: list[Path]) -> list[Candidate]:
    structures = [file for file in files if file.name == openephys.STRUCTURE]
    several_nodes = len({structure.parent.parent.parent for structure in structures}) > 1
    found = [each for structure in structures for each in openephys.candidates(structure, name_node=several_nodes)]
    return found + spikeglx.candidates(files)


def _converted(folder: Path, files: list[Path], stores: list[Path]) -> list[Candidate]:
    """Return the folder's own outputs, or else its `.cbin` files, or else whatever was saved anywhere below it."""
    present = set(files)
    sidecars = [
        file for file in files if file.suffix == ".json" and (file.parent == folder or file.with_suffix("") in present)
    ]
    ours = [outputs.candidate(*output) for file in sidecars if (output := outputs.find_output(file))]
    if found := [each for each in ours if each.data.parent == folder]:
        return found
    if found := [cbin.candidate(file) for file in files if file.suffix == ".cbin" and not outputs.find_output(file)]:
        return found
    for path in (*stores, *(file for file in files if file.suffix.lower() == ".nwb" or file.name == "binary.json")):
        if output := outputs.find_output(path):
            ours.append(outputs.candidate(*output))
        elif path.suffix.lower() == ".nwb":
            ours += nwb.candidates(path)
        elif path.with_name("si_folder.json").is_file() and path.is_file():
            from headrace.recordings.bridge import saved_candidates

            ours += saved_candidates(path.parent)
        elif zarr_store.is_store(path) and any(path.glob("traces_seg0")):
            ours += zarr_store.candidates(path)
    return ours


def _walk(folder: Path) -> tuple[list[Path], list[Path], int | None]:
    """Return the files and the Zarr stores below a folder, and how many levels were searched if that was not all."""
    files, stores, level, seen, depth = list[Path](), list[Path](), [folder], {os.path.realpath(folder)}, 0
    while level:
        if depth >= _LEVELS_ALWAYS_SEARCHED and len(files) + len(seen) > _MOST_ENTRIES:
            return files, stores, depth
        entries, level, depth = [entry for each in level for entry in list(os.scandir(each))], [], depth + 1
        for entry in entries:
            if entry.name.startswith(".") or entry.name.endswith(".partial"):
                continue
            if entry.name.endswith(".zarr"):
                stores.append(Path(entry.path))
            elif not entry.is_dir() or entry.name.endswith(".medd"):
                files.append(Path(entry.path))
            elif os.access(entry.path, os.R_OK | os.X_OK) and (real := os.path.realpath(entry.path)) not in seen:
                seen.add(real)  # A link may lead back up.
                level.append(Path(entry.path))
    return files, stores, None
