"""What one pass learns of a file, and its copy on disk."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import InputError
from headrace.formats.text import cutting
from headrace.formats.text.dialect import Dialect
from headrace.formats.text.streams import unreadable
from headrace.storage.byte_source import ByteSource
from headrace.storage.disk_cache import cache_folder, read_entry, write_entry

# Raise it with any change to how files are cut or what is recorded of them.
_FORMAT = "headrace-text-index 3"
KEPT_FROM_BYTES = 1 << 20
PLACE_BYTES, _PIECE_BYTES = 700, 400  # In memory, for each column or key, and for each piece.
_LOADED_TIMES = 30  # What loading a kept index takes, for each of its bytes.

Syntax = Literal["csv", "text", "jsonl", "json array", "json objects"]
Place = tuple[str | None, ...]
"""A column's name, then the keys that lead into it. None stands for the items of a list."""


class Sighting(NamedTuple):
    """The place where a kind of value first shows. Without an example, the line is only that of its piece."""

    line: int
    example: str = ""


Kinds = dict[Place, dict[str, Sighting]]


class Doubt(NamedTuple):
    """A row that may be no data. It is refused, unless the user states the types of these columns."""

    line: int
    cause: str
    columns: list[str]


class TextPiece(NamedTuple):
    start: int
    length: int
    """Both count bytes of the file, once that is unpacked and recoded."""
    line: int
    rows: int
    weight: int
    """About how many bytes all of its columns decode to."""
    checksum: int
    untidy: bool


@dataclass
class PieceSurvey:
    """What the scan has learnt of one piece."""

    rows: int = 0
    kinds: Kinds = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    untidy: bool = False
    remarks: dict[str, int] = field(default_factory=dict)
    """Each with the first line that it is true of."""
    doubts: list["Doubt"] = field(default_factory=list)


@dataclass
class TextIndex:
    size: int
    codec: str | None
    syntax: Syntax
    encoding: str | None = None
    dialect: Dialect | None = None
    header: list[str] = field(default_factory=list)
    """CSV's, as written."""
    skipped: list[int] = field(default_factory=list)
    """The numbers of the lines that the user has left out."""
    doubts: list[Doubt] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    pieces: list[TextPiece] = field(default_factory=list)
    kinds: Kinds = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        return PLACE_BYTES * max(len(self.kinds), len(self.header)) + _PIECE_BYTES * len(self.pieces)


Files = Sequence[tuple[Path, TextIndex]]


class FileIdentity(NamedTuple):
    path: str
    size: int
    inode: int
    modified: int
    changed: int
    reading: str
    """What the user has stated about it."""


def identify(source: ByteSource, reading: str = "") -> FileIdentity:
    try:
        version = source.version()
    except OSError as error:
        raise unreadable(source, error) from error
    if source.local_path and not source.local_path.is_file():
        raise InputError(f"{source} is not a regular file. Text is read more than once, so save it to a file first.")
    return FileIdentity(str(source.path.absolute()), *version, reading)


def load(identity: FileIdentity, budget: OpenBudget | None = None) -> TextIndex | None:
    """Return a kept index, or None if it is absent, damaged, or of another version of the file or of the format."""
    if not (entry := _entry(identity)) or (body := read_entry(entry, _origin(identity))) is None:
        return None
    if budget:
        budget.need(_LOADED_TIMES * len(body), f"Loading the index of {identity.path}")
    index = json.loads(body)
    index["dialect"] = index["dialect"] and Dialect(**index["dialect"])
    index["pieces"] = [TextPiece(*piece) for piece in index["pieces"]]
    index["doubts"] = [Doubt(*doubt) for doubt in index["doubts"]]
    index["kinds"] = {tuple(at): {kind: Sighting(*seen[kind]) for kind in seen} for at, seen in index["kinds"]}
    return TextIndex(**index)


def is_kept(identity: FileIdentity) -> bool:
    return bool((entry := _entry(identity)) and read_entry(entry, _origin(identity)) is not None)


def store(identity: FileIdentity, index: TextIndex) -> None:
    if not (entry := _entry(identity)):
        return
    dialect = index.dialect and dataclasses.asdict(index.dialect)
    body = json.dumps({**vars(index), "dialect": dialect, "kinds": list(index.kinds.items())}).encode()
    write_entry(entry, body, "An index", _origin(identity))


def forget(identity: FileIdentity) -> None:
    if entry := _entry(identity):
        with contextlib.suppress(OSError):
            entry.unlink()


def _entry(identity: FileIdentity) -> Path | None:
    # Named by the path alone, so that a file that is often rewritten leaves one entry.
    folder = cache_folder() if identity.size >= KEPT_FROM_BYTES else None
    return folder and folder / f"{hashlib.sha256(os.fsencode(identity.path)).hexdigest()[:32]}.text-index"


def _origin(identity: FileIdentity) -> bytes:
    return json.dumps([_FORMAT, identity, cutting.PIECE_BYTES]).encode()
