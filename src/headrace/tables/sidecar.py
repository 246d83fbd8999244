"""The document beside written records, by which a job recognises its own finished output."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from headrace.checkpoint.sink import STORED_SHAPE, Stored
from headrace.storage import revalidation
from headrace.storage.documents import COUNT, NAME, Format, Rule
from headrace.tables.skipped_rows import SKIP_SHAPE, Skip

_PIECE = Rule("two counts", lambda it: isinstance(it, list) and len(it) == 2 and all(map(COUNT.holds, it)))
_SHAPE = {
    **STORED_SHAPE,
    "files": {NAME: COUNT},
    "skipped?": [SKIP_SHAPE],
    "layout?": {"schema": str, "pieces": [[_PIECE]]},
}
FORMAT = Format("headrace-records", 1, _SHAPE, "Restore it, or remove it: the records can be read without it.")


class FragmentLayout(NamedTuple):
    """How an output's rows lay in its fragments, so that a rerun can redo some tasks and read the others back."""

    encoded_schema: str
    pieces: Sequence[Sequence[Sequence[int]]]  # For each task, the rows and the size in memory of each of its pieces.

    @property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.encoded_schema)))


class RecordSidecar(NamedTuple):
    """What is stored beside written records: their job, their files, and the rows that were skipped."""

    stored: Stored
    files: Mapping[str, int]  # The size of each.
    skipped: Sequence[Skip] = ()
    layout: FragmentLayout | None = None  # Kept only where rows were skipped.

    @property
    def shards(self) -> list[str]:
        """The files' names, in the order of their rows."""
        return sorted(self.files, key=lambda name: (len(name), name))

    def text(self) -> bytes:
        fields = {**self.stored.to_json(), "files": self.files}
        if self.skipped and self.layout:
            fields["skipped"] = [skip._asdict() for skip in self.skipped]
            fields["layout"] = {"schema": self.layout.encoded_schema, "pieces": self.layout.pieces}
        return json.dumps(FORMAT.stamped(fields), indent=1, sort_keys=True).encode()


def sidecar_of(path: Path) -> Path:
    """Return the sidecar's path. It is hidden, so that readers of the folder pass over it."""
    return path.with_name(f".{path.name}.json")


def read_sidecar(path: Path) -> RecordSidecar | None:
    """Return the sidecar of an output, or of the first of its shards, with any damage to the files that it lists."""
    if not (document := FORMAT.read(sidecar_of(path))):
        return None
    damage = None
    for file, (name, size) in zip(
        revalidation.beside(path, [*document["files"]]), document["files"].items(), strict=True
    ):
        if not file.is_file() or file.stat().st_size != size:
            damage = f"{name} {'has changed in size' if file.exists() else 'is missing'}"
    layout = document.get("layout")
    return RecordSidecar(
        Stored.from_json(document)._replace(damage=damage),
        document["files"],
        list(map(Skip.from_json, document.get("skipped", ()))),
        layout and FragmentLayout(layout["schema"], layout["pieces"]),
    )
