"""To and from SpikeInterface, which is imported only once one of its recordings is at hand, or is asked for.

A lazy chain of its steps goes in, and a node with steps of ours comes out. Start with `translator.py`. The readers and
steps that we run ourselves are in `native_readers.py` and `native_steps.py`, and `foreign.py` runs the rest through
SpikeInterface. `exported.py` goes the other way.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.errors import InputError
from headrace.recordings.bridge.translation import Translation
from headrace.recordings.metadata import MOST_CHANNELS, RATE
from headrace.recordings.readers.headerless import StatedLayout
from headrace.recordings.readers.segments import Segment
from headrace.recordings.readers.signal_format import SignalFormat, StreamSegment
from headrace.recordings.source import SignalNode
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


def translate(recording: Any, stream: str | None, segment: Segment, given: StatedLayout) -> Translation:
    """Return a source, and the steps of ours that follow it."""
    from headrace.recordings.bridge.translator import open_recording

    return open_recording(recording, stream, segment, given)


def as_source(source: SignalNode, steps: tuple[Any, ...]) -> SignalNode:
    return Translation(source, steps).as_part()


def to_spikeinterface(chain: "Chain", folder: Path | None = None) -> Any:
    need("spikeinterface.core", "spikeinterface", "to_spikeinterface()")
    from headrace.recordings.bridge.exported import ExportedChain, HeadraceRecording

    return HeadraceRecording(ExportedChain(chain, folder))


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It has no errors of its own.
        raise InputError(
            f"SpikeInterface cannot open {folder} as a recording ({type(error).__name__}: {error}). Copy it again."
        ) from error


class SpikeInterfaceFolderFormat(SignalFormat):
    """A binary folder that SpikeInterface has saved, which is opened through SpikeInterface."""

    def find(self, path: Path) -> list[StreamSegment]:
        is_theirs = (path / "si_folder.json").is_file() and not (path / "headrace.json").exists()
        return _saved_segments(path) if is_theirs else []

    def find_in(self, folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
        return [each for file in files if file.name == "binary.json" for each in self.find(file.parent)]


def _saved_segments(folder: Path) -> list[StreamSegment]:
    core = need("spikeinterface.core", "spikeinterface", f"Reading {folder}, which SpikeInterface has saved,")
    with _reading(folder):
        for path in folder.glob("*.json"):
            if path.name in ("binary.json", "si_folder.json", "probe.json", "probegroup.json"):
                parse_json(read_text(path))  # SpikeInterface has no limits of its own.
        described = read_json(folder / "binary.json", {"kwargs": dict}) or {"kwargs": {}}
        checked(described["kwargs"], _BINARY)
        recording = core.read_binary_folder(folder)

    def open_segment(index: int) -> SignalNode:
        with _reading(folder):
            return translate(recording, None, index, StatedLayout(None, None, None)).as_part()

    return [
        StreamSegment(folder.name, folder / f"traces_cached_seg{index}.raw", functools.partial(open_segment, index))
        for index in range(recording.get_num_segments())
    ]
