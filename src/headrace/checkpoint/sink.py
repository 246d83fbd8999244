"""What an output format must do. The engine adds the journal, ownership, and appearing all at once."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from headrace.errors import OutputError
from headrace.storage.documents import COUNT

Fingerprint = Mapping[str, str]  # A digest for each thing that a result depends on, such as "input" and "steps".
Counts = Mapping[str, int]  # Figures that add up over tasks, such as "clipped".
STORED_SHAPE = {"fingerprint": {str: str}, "counts": {str: COUNT}, "reads?": {str: str}, "stateful?": str}


class Worthless(OutputError):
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


class Sink(Protocol):
    """Builds an output in a staging folder, under the names that it will have beside `path`.

    One whose names are not all known beforehand also has `has_name(name)`, which says whether one could be its own.
    """

    path: Path

    @property
    def names(self) -> Sequence[str]:
        """Every file or folder that this format may put beside `path`, with `path`'s own name last."""

    @property
    def size(self) -> tuple[int, int]:
        """The least and the most bytes that it will need."""

    def stored(self) -> Stored | None:
        """What is at `path`, if Headrace wrote it."""

    def strangers(self) -> list[str]:
        """The names in the folder at `path` that are no part of an output, and so are somebody's own files."""

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        """Whether what earlier attempts wrote for these tasks is still there."""

    def open(self, folder: Path, *, durable: bool) -> None: ...

    def write(self, key: str, value: Any) -> Counts:
        """From any thread, in any order. Writing a task twice, even at once, leaves the same bytes."""

    def flush(self) -> None:
        """Makes every write that has returned durable."""

    def commit(self, stored: Stored) -> None:
        """Completes the staged output, when every task is written. Safe to repeat."""

    def close(self) -> None: ...
