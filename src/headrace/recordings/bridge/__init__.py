"""To and from SpikeInterface. It is imported only once one of its recordings is at hand, or is asked for."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.errors import InputError
from headrace.recordings.bridge.built import Built
from headrace.recordings.metadata import MOST_CHANNELS, RATE
from headrace.recordings.readers.candidate import Candidate, Segment
from headrace.recordings.readers.headerless import Described
from headrace.recordings.source import SignalSource
from headrace.storage.documents import COUNT, checked, parse_json, read_json, read_text, whole
from headrace.system.extras import need

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_BINARY = {
    "sampling_frequency?": RATE,
    **dict.fromkeys(("num_channels?", "num_chan?"), (whole(1, MOST_CHANNELS), None)),
    "file_offset?": COUNT,
    "time_axis?": whole(0, 1),
}


def is_spikeinterface(thing: object) -> bool:
    core = sys.modules.get("spikeinterface.core")
    return core is not None and isinstance(thing, core.BaseRecording)


def translate(recording: Any, stream: str | None, segment: Segment, given: Described) -> Built:
    """Return a source, and the steps of ours that follow it."""
    from headrace.recordings.bridge.opening import open_recording

    return open_recording(recording, stream, segment, given)


def as_source(source: SignalSource, steps: tuple[Any, ...]) -> SignalSource:
    return Built(source, steps).as_part()


def to_spikeinterface(chain: "Chain", folder: Path | None = None) -> Any:
    need("spikeinterface.core", "spikeinterface", "to_spikeinterface()")
    from headrace.recordings.bridge.exported import Exported, HeadraceRecording

    return HeadraceRecording(Exported(chain, folder))


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It has no errors of its own.
        raise InputError(
            f"SpikeInterface cannot open {folder} as a recording ({type(error).__name__}: {error}). Copy it again."
        ) from error


def saved_candidates(folder: Path) -> list[Candidate]:
    """Return the segments of a folder that SpikeInterface has saved."""
    core = need("spikeinterface.core", "spikeinterface", f"Reading {folder}, which SpikeInterface has saved,")
    with _reading(folder):
        for path in folder.glob("*.json"):
            if path.name in ("binary.json", "si_folder.json", "probe.json", "probegroup.json"):
                parse_json(read_text(path))  # SpikeInterface has no limits of its own.
        described = read_json(folder / "binary.json", {"kwargs": dict}) or {"kwargs": {}}
        checked(described["kwargs"], _BINARY)
        recording = core.read_binary_folder(folder)

    def open_segment(index: int) -> SignalSource:
        with _reading(folder):
            return translate(recording, None, index, Described(None, None, None)).as_part()

    return [
        Candidate(folder.name, folder / f"traces_cached_seg{index}.raw", functools.partial(open_segment, index))
        for index in range(recording.get_num_segments())
    ]
