"""Describes a recording of ours by SpikeInterface's own classes, for a place where Headrace is not installed."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spikeinterface import core

from headrace.checkpoint.fingerprints.digests import digest
from headrace.engine.options import Options
from headrace.errors import warn
from headrace.recordings.readers.files import SampleTable, file_source_of
from headrace.recordings.sidecar import Encoding
from headrace.recordings.writers.downstream import needs_time_vector, spikeinterface_ids
from headrace.units import format_size

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_DEFAULT_FOLDER = "headrace_recordings"
_SENDERS = ("run_sorter_container", "run_sorter_jobs")  # They pass the description to another installation.
_DESCRIBING = ("to_dict", "dump", "dump_to_json", "check_serializability", "check_if_json_serializable")


def is_asked_for_elsewhere(*, by_default: bool) -> bool:
    """Return whether a description is wanted for another installation. `by_default` answers for the user's own call.

    SpikeInterface makes the same call, `to_dict`, to send a recording to a container and to note where a saved copy
    came from. Only the first is worth writing all samples for, and only the caller tells them apart.
    """
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if module.startswith("spikeinterface.") and name not in _DESCRIBING and not name.startswith("<"):
            return name in _SENDERS
        if not module.startswith(("spikeinterface.", "headrace.")):
            break
    return by_default


def stand_in(chain: "Chain", folder: Path | None) -> Any:
    """Return a recording of SpikeInterface's own with the same samples. They are written unless a file has them."""
    from headrace.recordings import jobs

    source, metadata = chain.source, chain.metadata
    if (file := file_source_of(source)) and not chain.steps and not needs_time_vector(metadata):
        table = file.table
        end = table.offset + metadata.samples * table.columns * table.dtype.itemsize
        if type(table) is SampleTable and not file.sync_columns and table.file.size == end:
            whole = core.BinaryRecordingExtractor(
                [table.path],
                metadata.rate,
                table.dtype,
                num_channels=table.columns,
                t_starts=None if metadata.start_time is None else [metadata.start_time],
                file_offset=table.offset,
            )
            return core.ChannelSliceRecording(whole, list(range(metadata.channels)), spikeinterface_ids(metadata))
    if folder is None:
        parent = core.get_global_tmp_folder() if core.is_set_global_tmp_folder() else Path(_DEFAULT_FOLDER).absolute()
        folder = Path(parent) / digest([source.identity(), chain.recipe()[0], metadata.to_json()])[:16]
        if not folder.exists():
            size = format_size(metadata.samples * metadata.channels * metadata.dtype.itemsize)
            warn(
                f"Writing the samples ({size}) to {folder}, so that SpikeInterface can read them without Headrace. "
                "Keep that folder while you use the description. to_spikeinterface(folder=...) chooses another."
            )
    jobs.write(chain, folder, Encoding("folder"), Options())
    return core.BinaryFolderRecording(folder)
