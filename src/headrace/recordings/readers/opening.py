"""Works out what a path is, and opens it."""

import math
import os
from pathlib import Path

from headrace.checkpoint.progress import unfinished_work
from headrace.errors import InputError
from headrace.recordings.readers import cbin, folders, headerless, openephys, outputs, spikeglx, vendors, zarr_store
from headrace.recordings.readers.candidate import (
    Candidate,
    DamagedMetadata,
    Segment,
    choose_stream,
    only_segment,
    open_segments,
)
from headrace.recordings.readers.companions import companion
from headrace.recordings.readers.headerless import Described
from headrace.recordings.sidecar import flat_layout
from headrace.recordings.source import SignalSource
from headrace.storage import revalidation
from headrace.storage.objects.urls import is_object


def open_path(path: Path, stream: str | None, segment: Segment, given: Described) -> SignalSource:
    try:
        source = _open(path, stream, segment, given)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    check_agrees(source, given)
    return source


def check_agrees(source: SignalSource, given: Described) -> None:
    """What the user says of a recording that describes itself must be the same."""
    metadata = source.metadata
    columns = metadata.channels + len(metadata.sync_ids)
    if not metadata.samples:
        raise InputError(f"{source.name} holds no samples. If it is a copy, copy it again.")
    for name, said, known, agrees in (
        ("rate", given.rate, metadata.rate, math.isclose(given.rate or 0, metadata.rate, rel_tol=1e-4)),
        ("channels", given.channels, columns, given.channels == columns),
        ("dtype", given.dtype, metadata.dtype, given.dtype == metadata.dtype),
    ):
        if said is not None and not agrees:
            hint = {"channels": " To keep fewer, use select.", "dtype": " To convert it, use astype (--astype)."}
            raise InputError(
                f"{name} is given as {said}, and {source.name} itself says {known}. "
                f"Leave {name}= (--{name}) out: it is for headerless files.{hint.get(name, '')}"
            )


def find(path: Path, *, is_described: bool = False) -> list[Candidate]:
    """Return every recording that `path` is, describes or holds. The list is empty for a file with no metadata.

    `is_described` says that the user has given a rate and channels, so that a bare file needs no vendor's header.
    """
    if not is_object(path) and (not path.is_file() or os.path.exists(flat_layout(path).sidecar)):
        revalidation.renew(path)  # It may be an output that another machine has just written, or written again.
    if not path.exists() or (is_object(path) and not outputs.has_zarr_root(path)):
        if work := unfinished_work(path):
            raise InputError(
                f"{path} is not finished: {work.done:,} of {work.tasks:,} tasks are done. Run its job again."
            )
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if is_object(path):
        if outputs.has_zarr_root(path) and (output := outputs.find_output(path)):
            return [outputs.candidate(*output)]
        raise InputError(
            f"{path} is in object storage, where the only recordings that can be read are Zarr outputs of Headrace. "
            "Download it, or mount its storage."
        )
    if path.suffix == ".ch":
        path = companion(path, ".cbin")
    if output := outputs.find_output(path):
        return [outputs.candidate(*output)]
    if zarr_store.is_store(path):
        return zarr_store.candidates(path)
    if (path / "si_folder.json").is_file() and not (path / "headrace.json").exists():
        from headrace.recordings.bridge import saved_candidates

        return saved_candidates(path)
    if path.is_dir() or path.name == "settings.xml":
        return folders.search(path if path.is_dir() else path.parent)
    if path.suffix.lower() == ".meta":
        return [spikeglx.candidate(path)]
    if path.suffix == ".oebin":
        return folders.at_least_one(openephys.candidates(path), path)
    if path.suffix == ".json" and not path.name.endswith(".xdat.json"):
        raise InputError(
            f"{path} cannot be read as a recording. It is not a sidecar that Headrace wrote, or it is damaged. "
            "Give the data file."
        )
    if path.name == openephys.DATA and (structure := path.parent.parent.parent / openephys.STRUCTURE).is_file():
        return [each for each in openephys.candidates(structure) if each.data == path]
    if path.suffix != ".npy" and (meta := companion(path, ".meta")).is_file():
        return [spikeglx.candidate(meta, path)]
    if path.suffix == ".cbin":
        return [cbin.candidate(path)]
    if path.suffix == ".npy" or not path.is_file():
        return []
    return vendors.candidates(path) or vendors.described_beside(path, only_if_needed=is_described)


def _open(path: Path, stream: str | None, segment: Segment, given: Described) -> SignalSource:
    data, notes = path, []
    try:
        if found := find(path, is_described=given.rate is not None and given.channels is not None):
            segments = choose_stream(found, path, stream)
            data = only.data if (only := only_segment(segments, segment)) else path
            return open_segments(segments, path, segment)
    except DamagedMetadata as damage:
        if (
            given.rate is None
            or given.channels is None
            or data.is_dir()
            or data == damage.path
            or data.suffix == ".cbin"
        ):
            raise
        notes.append(
            f"{data.name} is read as a headerless file, because {damage.path.name} is damaged: {damage.problem}."
        )
    if not notes and (stream is not None or segment not in (None, 0, "all")):
        raise InputError(f"{path} has no metadata, and so no streams or segments. Leave out stream= and segment=.")
    if not data.is_file():
        raise InputError(f"{data} is not an ordinary file. A recording is read at many places at once.")
    return headerless.open_npy(data, given) if data.suffix == ".npy" else headerless.open_binary(data, given, notes)
