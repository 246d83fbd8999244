"""Chooses the columns of some text files, and settles their types over all the files."""

import difflib
import functools
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from headrace.errors import InputError
from headrace.formats.text import csv_types
from headrace.formats.text.cutting import LineError
from headrace.formats.text.index import Files
from headrace.formats.text.json_types import Settler
from headrace.formats.text.scanning import Reading
from headrace.tables.schemas import check_alike

_MOST_NOTES = 20


def settle(
    files: Files,
    reading: Reading,
    columns: Sequence[str] | None,
    texts_at: Callable[[int, int], Iterable[bytes]] = lambda file, line: (),
) -> tuple[pa.Schema, list[str]]:
    """Return the schema of the chosen columns, and notes on what was guessed. `texts_at` is as for `Settler`."""
    stated, origins = reading.options.types, dict[str, object]()
    notes = [f"{path}: {note}." for path, index in files for note in index.notes]
    for path, index in files:
        if index.pieces and index.names != list(origins):
            check_alike(path, index.names, origins, columns)
        origins |= {name: path for name in index.names if name not in origins}
        for doubt in index.doubts:
            if not all(name in stated for name in doubt.columns):
                raise LineError(doubt.line, doubt.cause).at(path)
    if origins or any(index.pieces for _, index in files):
        for name in (*(columns or ()), *(stated if reading.syntax != "jsonl" else ())):
            if name not in origins and (name not in stated or reading.syntax != "jsonl"):
                raise _unknown(name, list(origins), files)
    names = list(dict.fromkeys([*origins, *stated] if columns is None else columns))
    for path, index in files:
        if index.pieces and (absent := [name for name in names if (name,) not in index.kinds]):
            notes.append(f"{path}: no row has {absent[0]!r}, so its values are missing.")
    type_of: Callable[..., pa.DataType] = Settler(files, texts_at).type_of if reading.syntax == "jsonl" else _text
    if reading.syntax == "csv":
        filled = [(path, index) for path, index in files if index.pieces]
        type_of = functools.partial(csv_types.type_of, files=filled, commas=csv_types.decimal_commas(filled, notes))
    return pa.schema([(name, stated.get(name) or type_of(name, notes=notes)) for name in names]), _shortened(notes)


def _text(name: str, notes: list[str]) -> pa.DataType:
    return pa.string()


def _unknown(name: str, names: list[str], files: Files) -> InputError:
    folded = {other.casefold(): other for other in names}
    near = difflib.get_close_matches(str(name).casefold(), folded, 1)
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
    return InputError(f"{files[0][0]} has no column {name!r}.{hint} The columns are: {listed or 'none'}.")


def _shortened(notes: list[str]) -> list[str]:
    """Return the notes, with what is said of many files said once."""
    alike: dict[str, list[str]] = {}
    for note in notes:
        alike.setdefault(note.partition(": ")[2], []).append(note)
    short = [same[0] + (f" So too in {len(same) - 1:,} more." if same[1:] else "") for same in alike.values()]
    rest = [f"{len(short) - _MOST_NOTES:,} more notes of this sort are left out."] if short[_MOST_NOTES:] else []
    return short[:_MOST_NOTES] + rest
