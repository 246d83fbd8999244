"""What the sinks for recordings share."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from headrace.checkpoint.sink import Sink, Stored
from headrace.recordings.events import FoundEvents
from headrace.recordings.sidecar import (
    FOLDER_EVENTS,
    ZARR_EVENTS,
    ZARR_TRACES,
    Encoding,
    OutputPaths,
    Provenance,
    RecordingSidecar,
    find_damage,
    read_sidecar,
)
from headrace.recordings.source import Rows, rows_room
from headrace.recordings.workspace import Workspace
from headrace.storage import revalidation
from headrace.storage.local import sync_path, write_whole
from headrace.storage.objects.paths import pinned

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

_PARTS = re.compile(
    r"(headrace|binary|si_folder|probe|kilosort_probe|probegroup|provenance|annotations|zarr)\.json"
    r"|(traces|times)_cached_seg\d+\.(raw|npy)|(traces|times|sync)_seg\d+|sync\.npy|properties|channel_ids|t_starts"
    r"|\.z(group|attrs|metadata)|provenance\.pkl|\.DS_Store"
)


@dataclass
class OutputBlock:
    """A task's result on its way to a sink."""

    start: int
    parts: Sequence[Any]  # The samples and the sync channels, as the sink's `encode` made them.
    space: Workspace  # Where they lie.


class RecordingSink(Sink[OutputBlock]):
    """An output format. Its job sets the final `metadata`, `provenance` and `events` before `commit`."""

    format: ClassVar[str]
    packing: ClassVar[str] = "pack"  # What reports call `encode`.

    def __init__(self, path: Path, chain: "Chain", task_rows: int, encoding: Encoding) -> None:
        self.path, self.metadata, self.provenance, self.task_rows = path, chain.metadata, Provenance([], []), task_rows
        self.events: FoundEvents | None = None
        self.note: Callable[[str], object] = lambda text: None  # Adds to the report.

    @staticmethod
    def layout(path: Path) -> OutputPaths:
        raise NotImplementedError

    @property
    def identity(self) -> list[Any]:
        """JSON for all that the stored bytes depend on, besides the samples."""
        return [self.format, self.task_rows]

    @property
    def raw_size(self) -> int:
        metadata = self.metadata
        return metadata.samples * (
            metadata.channels * metadata.dtype.itemsize + len(metadata.sync_ids) * metadata.sync_dtype.itemsize
        )

    def room(self) -> int:
        """Return the bytes of workspace that `encode` takes."""
        return rows_room(self.metadata, self.task_rows)

    def memory_outside(self) -> int:
        """Return the bytes that `encode` allocates outside the workspace."""
        return 0

    def prepare(self) -> None:
        """Imports what it needs, so that the budget can take that into account."""

    def encode(self, rows: Rows, space: Workspace) -> Sequence[Any]:
        """Return a task's rows as `write` takes them. This is the part of writing that is work for a CPU."""
        return [contiguous(part, len(part), space) for part in rows]

    def note_on_times(self) -> None:
        """Say so if other programs cannot be given the samples' times."""
        if not self.metadata.is_in_order:
            self.note(
                f"The clock of {self.path.name} goes back where its parts join, so other programs get evenly spaced "
                "times from its start. Headrace reads each part's own times."
            )

    def sidecar(self) -> RecordingSidecar | None:
        """Return the description of the finished output that is at `path`, if there is one."""
        return read_sidecar(self.layout(pinned(self.path)).sidecar)

    def stored(self) -> Stored | None:
        sidecar = self.sidecar()
        return sidecar and sidecar.stored._replace(damage=find_damage(self.layout(pinned(self.path)), sidecar))

    def strangers(self) -> list[str]:
        """Return what neither we nor SpikeInterface put in a recording's folder, such as a sorter's results."""
        names = sorted(path.name for path in pinned(self.path).iterdir())
        recognised = {"headrace.json", "si_folder.json", ZARR_TRACES}.intersection(names)
        others = [name for name in names if not (recognised and _PARTS.fullmatch(name))]
        events = ZARR_EVENTS if ZARR_TRACES in names else FOLDER_EVENTS  # A user's own may well have that name.
        if events in others and (sidecar := self.sidecar()) and sidecar.provenance.events is not None:
            others.remove(events)
        return others


def contiguous(part: NDArray[Any], rows: int, space: Workspace) -> NDArray[Any]:
    """Return the part as one contiguous array of that many rows, with zeros after its own."""
    if part.flags.c_contiguous and len(part) == rows:
        return part
    whole = space.cut((rows, part.shape[1]), part.dtype)
    whole[: len(part)], whole[len(part) :] = part, 0
    return whole


def write_json(path: Path, document: dict[str, Any]) -> None:
    """Write a line for each field, which stays short enough to read however many channels there are."""
    fields = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    path.write_bytes(f"{{\n{fields}\n}}\n".encode())


class StagedChunks:
    """The folder NAME.chunks in staging, with a file for each task, named by its first sample."""

    def __init__(self, staging: Path, name: str) -> None:
        self._folder, self._durable = staging / f"{name}.chunks", False

    def holds(self, keys: Collection[str]) -> bool:
        return {key.partition("-")[0] for key in keys}.issubset(revalidation.names(self._folder))

    def open(self, *, durable: bool) -> None:
        self._durable = durable
        revalidation.make_folder(self._folder)

    def write(self, start: int, pieces: Iterable[Any]) -> None:
        write_whole(self._folder / str(start), pieces, durable=self._durable)

    def flush(self) -> None:
        sync_path(self._folder)

    def read(self, starts: Iterable[int]) -> Iterator[bytes]:
        revalidation.names(self._folder)  # Other machines have written some of them.
        return ((self._folder / str(start)).read_bytes() for start in starts)
