"""Chooses the sink for an output, from its name and the user's options."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.engine.options import one_of
from headrace.errors import UsageError
from headrace.recordings.codecs import choose_codec
from headrace.recordings.sidecar import Encoding
from headrace.recordings.writers.binary import FlatSink, FolderSink
from headrace.recordings.writers.cbin import CbinSink
from headrace.recordings.writers.nwb import NwbSink
from headrace.recordings.writers.zarr_store import ZarrSink
from headrace.storage.objects.paths import resolved
from headrace.storage.urls import is_object

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

AnySink = FlatSink | ZarrSink | NwbSink
_SINKS: dict[str, type[AnySink]] = {each.format: each for each in (FlatSink, FolderSink, ZarrSink, CbinSink, NwbSink)}
_SUFFIXES = {".bin": "binary", ".dat": "binary", ".zarr": "zarr", ".cbin": "cbin", ".nwb": "nwb", "": "folder"}


def make_sink(path: Path, encoding: Encoding, chain: "Chain", task_rows: int) -> AnySink:
    """Return the sink that writes `chain` to `path`, in tasks of that many rows."""
    return _sink_type(path, encoding.format)(_real_path(path), chain, task_rows, encoding)


def check_options(paths: Sequence[Path], encoding: Encoding) -> None:
    """Refuse an option that none of these outputs takes."""
    formats = {_sink_type(path, encoding.format).format for path in paths}
    for option, wanted in (("codec", "zarr"), ("zarr_format", "zarr"), ("metadata", "nwb")):
        if getattr(encoding, option) is not None and wanted not in formats:
            raise UsageError(f"{option}= is for .{wanted} outputs, and {paths[0].name} is not one. Leave it out.")


def least_task_rows(path: Path, encoding: Encoding) -> int:
    """Return the fewest samples that a task should write, for a codec that compresses short chunks less well."""
    return choose_codec(encoding.codec).least_rows if _sink_type(path, encoding.format) is ZarrSink else 0


def sink_identity(sink: AnySink) -> Any:
    """Return JSON for all that the stored bytes depend on, besides the samples."""
    return sink.identity


def _real_path(path: Path) -> Path:
    """Return where an output is written, which for a link is where the link points."""
    real = resolved(path)
    if not real.name or real.is_symlink():
        raise UsageError(f"{path} cannot be an output. Name a file or a new folder.")
    return real


def _sink_type(path: Path, kind: str | None) -> type[AnySink]:
    if is_object(path) and (path.suffix.lower() != ".zarr" or kind not in (None, "zarr")):
        raise UsageError(
            f"{path} is in object storage, where a recording can only be written as Zarr: the other formats are "
            "written in place, at many offsets at once. End the name in .zarr, or name a local path."
        )
    if kind is None and path.suffix.lower() not in _SUFFIXES:
        raise UsageError(
            f"The name {path.name} does not say a format. End it in .bin or .dat (flat binary), .zarr, .cbin or .nwb, "
            'or with no suffix (a SpikeInterface folder). Or pass format="binary", "zarr" or "folder" (--format).'
        )
    if kind in ("cbin", "nwb") and path.suffix != f".{kind}":
        raise UsageError(f"Files of that format end in .{kind}, and {path.name} does not. Name it so.")
    return _SINKS[one_of(kind, "format", _SINKS) if kind else _SUFFIXES[path.suffix.lower()]]
