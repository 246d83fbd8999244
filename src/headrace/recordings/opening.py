"""Works out what a path is, by asking each format in turn, and opens it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from headrace.checkpoint.progress import unfinished_work
from headrace.errors import InputError
from headrace.recordings.bridge import SpikeInterfaceFolderFormat
from headrace.recordings.readers import headerless, outputs, vendors
from headrace.recordings.readers.cbin import CbinFormat
from headrace.recordings.readers.headerless import StatedLayout, check_agrees
from headrace.recordings.readers.nwb import NwbFormat
from headrace.recordings.readers.openephys import OpenEphysFormat
from headrace.recordings.readers.segments import Segment, choose_stream, only_segment, open_segments
from headrace.recordings.readers.signal_format import (
    DamagedMetadata,
    SignalFormat,
    StreamSegment,
    at_least_one,
    companion,
)
from headrace.recordings.readers.spikeglx import SpikeGlxFormat
from headrace.recordings.readers.zarr_store import SpikeInterfaceZarrFormat
from headrace.recordings.sidecar import flat_layout
from headrace.recordings.source import InputNode, SignalNode
from headrace.storage import revalidation
from headrace.storage.urls import is_object
from headrace.system.plugins import registered

_LEVELS_ALWAYS_SEARCHED = 5  # Enough for SESSION/Record Node/experiment/recording.
_MOST_ENTRIES = 200_000  # No deeper level is begun after these, so that a whole disk is not searched by mistake.
_OUTPUTS, _CBIN, _VENDORS = outputs.OutputFormat(), CbinFormat(), vendors.VendorFormat()
_ACQUIRED = (OpenEphysFormat(), SpikeGlxFormat())
_SAVED = (SpikeInterfaceZarrFormat(), SpikeInterfaceFolderFormat())
_NWB = NwbFormat()


def formats_for(path: Path) -> Iterator[SignalFormat]:
    """Yield the formats that are asked about a path, in order. The first that finds anything has it."""
    yield from (each for each in (_OUTPUTS, *_SAVED, *_ACQUIRED, _CBIN, _NWB) if each.matches(path))
    if path.suffix or not path.is_dir():  # Looking for plug-ins takes time, and a plain folder is searched anyway.
        yield from (each for each in _plugins() if each.matches(path))
    yield _VENDORS  # It refuses the headers that it knows and cannot read, which a plug-in may.


def _plugins() -> list[SignalFormat]:
    return [each() for each in registered(SignalFormat)]  # type: ignore[abstract]


def may_be_url(path: Path) -> bool:
    """Return whether a recording of this name can be read from object storage. It makes no request."""
    return path.suffix.lower() == ".zarr" or any(each.suffixes and each.matches(path) for each in _plugins())


def open_path(path: Path, stream: str | None, segment: Segment, given: StatedLayout) -> SignalNode:
    """Return the stream and the segments that the user has chosen from a file or a folder."""
    try:
        source = _open(path, stream, segment, given)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    check_agrees(source, given)
    return source


def find(path: Path, *, is_described: bool = False) -> list[StreamSegment]:
    """Return every recording that `path` is, describes or holds. The list is empty for a file with no metadata.

    `is_described` says that the user has given a rate and channels, so that a bare file needs no vendor's header.
    """
    if is_object(path):
        return _find_in_object_store(path)
    if not path.is_file() or os.path.exists(flat_layout(path).sidecar):
        revalidation.renew(path)  # It may be an output that another machine has just written, or written again.
    if not path.exists():
        _check_finished(path)
    if path.suffix == ".ch":
        path = companion(path, ".cbin")
    for each in formats_for(path):
        if found := each.find(path):
            return found
    if path.is_dir() or path.name == "settings.xml":
        return _search(path if path.is_dir() else path.parent)
    if path.suffix == ".json" and not path.name.endswith(".xdat.json"):
        raise InputError(
            f"{path} cannot be read as a recording. It is not a sidecar that Headrace wrote, or it is damaged. "
            "Give the data file."
        )
    return vendors.described_beside(path, only_if_needed=is_described) if path.is_file() else []


def _check_finished(path: Path) -> None:
    """Raise if `path` is an output that is still being written, or does not exist."""
    if work := unfinished_work(path):
        raise InputError(f"{path} is not finished: {work.done:,} of {work.tasks:,} tasks are done. Run its job again.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")


def _find_in_object_store(path: Path) -> list[StreamSegment]:
    is_whole_store = path.exists() and outputs.has_zarr_root(path)
    if not is_whole_store:
        _check_finished(path)
    for each in [_OUTPUTS] if is_whole_store else _plugins():
        if each.matches(path) and (found := each.find(path)):
            return found
    raise InputError(
        f"{path} is in object storage, where the only recordings that can be read are Zarr outputs of Headrace. "
        "Download it, or mount its storage."
    )


def _search(folder: Path) -> list[StreamSegment]:
    """Return the recordings in or below a folder, of which there is at least one."""
    files, levels = _walk(folder)
    # What was made from a recording counts only where there is nothing else, so that writing one changes nothing.
    found = (
        _found_by(_ACQUIRED, folder, files)
        or _found_by([*_plugins(), _VENDORS], folder, files)
        or _OUTPUTS.find_directly_in(folder, files)
        or _CBIN.find_in(folder, files)
        or _saved_anywhere(folder, files)
    )
    if not found and levels:
        raise InputError(
            f"{folder} holds no recording in its first {levels} levels, and has too many files to search further. "
            "Give a folder that is nearer to the data."
        )
    return at_least_one(found, folder)


def _found_by(formats: Sequence[SignalFormat], folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
    return [segment for each in formats for segment in each.find_in(folder, files)]


def _saved_anywhere(folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
    """Return the outputs below a folder, and then what other programs have saved there in the same formats."""
    ours = _OUTPUTS.find_in(folder, files)
    taken = {each.path for each in ours}
    others = [file for file in files if taken.isdisjoint((file, file.parent))]
    return ours + _found_by([_NWB, *_SAVED], folder, others)


def _walk(folder: Path) -> tuple[list[Path], int | None]:
    """Return the files and the stores below a folder, and how many levels were searched if that was not all."""
    files, level, seen, depth = list[Path](), [folder], {os.path.realpath(folder)}, 0
    while level:
        if depth >= _LEVELS_ALWAYS_SEARCHED and len(files) + len(seen) > _MOST_ENTRIES:
            return files, depth
        entries, level, depth = [entry for each in level for entry in list(os.scandir(each))], [], depth + 1
        for entry in entries:
            if entry.name.startswith(".") or entry.name.endswith(".partial"):
                continue
            if not entry.is_dir() or entry.name.endswith((".zarr", ".medd")):
                files.append(Path(entry.path))
            elif os.access(entry.path, os.R_OK | os.X_OK) and (real := os.path.realpath(entry.path)) not in seen:
                seen.add(real)  # A link may lead back up.
                level.append(Path(entry.path))
    return files, None


def _open(path: Path, stream: str | None, segment: Segment, given: StatedLayout) -> SignalNode:
    data, notes = path, []
    try:
        if found := find(path, is_described=given.rate is not None and given.channels is not None):
            segments = choose_stream(found, path, stream)
            data = only.path if (only := only_segment(segments, segment)) else path
            return open_segments(segments, path, segment)
    except DamagedMetadata as damage:
        is_described = given.rate is not None and given.channels is not None
        if not is_described or data.is_dir() or data == damage.path or data.suffix == ".cbin":
            raise
        notes.append(
            f"{data.name} is read as a headerless file, because {damage.path.name} is damaged: {damage.problem}."
        )
    if not notes and (stream is not None or segment not in (None, 0, "all")):
        raise InputError(f"{path} has no metadata, and so no streams or segments. Leave out stream= and segment=.")
    if not data.is_file():
        raise InputError(f"{data} is not an ordinary file. A recording is read at many places at once.")
    is_npy = data.suffix == ".npy"
    return InputNode(headerless.open_npy(data, given) if is_npy else headerless.open_binary(data, given, notes))
