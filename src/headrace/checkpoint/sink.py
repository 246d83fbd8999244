"""What an output format must do. The engine adds the journal, ownership, and appearing all at once."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from headrace.errors import OutputError
from headrace.storage import revalidation
from headrace.storage.documents import COUNT
from headrace.storage.local import sync_path
from headrace.system.plugins import plugin_kind

Value = TypeVar("Value")
Fingerprint = Mapping[str, str]  # A digest for each thing that a result depends on, such as "input" and "steps".
Counts = Mapping[str, int]  # Figures that add up over tasks, such as "clipped".
STORED_SHAPE = {"fingerprint": {str: str}, "counts": {str: COUNT}, "reads?": {str: str}, "stateful?": str}


class EmptyOutputError(OutputError):
    """The new output must not take the old one's place, now or later, so what was staged is discarded."""


class Stored(NamedTuple):
    """What a finished output says of the job that made it."""

    fingerprint: Fingerprint
    counts: Counts
    damage: str | None = None
    reads: Mapping[str, str] = {}  # A digest of each file and variable that the user's code read. See `engine.reads`.
    stateful: str = ""  # Words on a stage that carried state from item to item.

    def to_json(self) -> dict[str, Any]:
        """Return the fields for a sidecar, in `STORED_SHAPE`."""
        optional = {"reads": dict(sorted(self.reads.items())), "stateful": self.stateful}
        return {"fingerprint": self.fingerprint, "counts": self.counts, **{k: v for k, v in optional.items() if v}}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Stored":
        return cls(fields["fingerprint"], fields["counts"], None, fields.get("reads", {}), fields.get("stateful", ""))


@plugin_kind
class Sink(ABC, Generic[Value]):
    """An output format. It stores the value of each task under a key, and then joins them into the output.

    It works only in `folder`, where it leaves the output under the name that `path` has. Headrace then moves that into
    place. A new format defines `write` and `commit`, and the other methods only where their defaults do not suit it.
    """

    suffixes: ClassVar[Sequence[str]] = ()  # A pipeline that is written to such a name uses a registered sink.
    folder: Path

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def write(self, key: str, value: Value) -> Counts | None:
        """Store a value in `folder`, and return any figures that add up over tasks.

        Calls come from any thread or machine, in any order. Writing a key twice, even at once, leaves the same bytes.
        """

    @abstractmethod
    def commit(self, stored: Stored) -> None:
        """Complete `folder / path.name`, once every key is written, perhaps by other instances. It may be repeated."""

    def open(self, folder: Path, *, durable: bool) -> None:
        """Start to work in a folder, which may hold what earlier attempts wrote."""
        self.folder = folder

    def flush(self) -> None:
        """Make every write that has returned durable."""
        for path in (*self.folder.rglob("*"), self.folder):
            with contextlib.suppress(FileNotFoundError):  # A write that is under way may have renamed it.
                sync_path(path)

    def close(self) -> None:
        """Release whatever is open. It may be called twice."""

    @property
    def names(self) -> Sequence[str]:
        """Every file or folder that this format may put beside `path`, with `path`'s own name last."""
        return [self.path.name]

    def has_name(self, name: str) -> bool:
        """Return whether the output may have a file of that name, even if `names` cannot list it yet."""
        return name in self.names

    @property
    def size(self) -> tuple[int, int]:
        """The least and the most bytes that the output will need, where that is known."""
        return 0, 0

    def stored(self) -> Stored | None:
        """Return what `commit` was given for the output that is at `path`, if the format keeps that."""
        return None

    def strangers(self) -> list[str]:
        """Return the names in the folder at `path` that are no part of an output, and so are somebody's own files."""
        return sorted(revalidation.names(self.path))

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        """Return whether what earlier attempts wrote for these keys is still there."""
        return True
