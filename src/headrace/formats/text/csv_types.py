"""Settles the type of each column of some CSV files, from the kinds of cell that their surveys have found."""

import itertools
from collections.abc import Sequence

import pyarrow as pa

from headrace.formats.text import cells
from headrace.formats.text.index import Files


def decimal_commas(files: Files, notes: list[str]) -> list[bool]:
    """Return for each file whether its commas are decimal marks."""
    # Only semicolons vouch for that. Elsewhere "6,22" is as likely a list of two labels.
    semicolons = [bool(index.dialect and index.dialect.delimiter == ";") for _, index in files]
    commas = any(
        "comma" in kinds and not cells.obstacles(kinds.keys(), True)
        for _, index in itertools.compress(files, semicolons)
        for kinds in index.kinds.values()
    )
    if commas:
        notes.append(f"{next(itertools.compress(files, semicolons))[0]}: commas in numbers are read as decimal marks.")
    return [commas and each for each in semicolons]


def type_of(name: str, files: Files, commas: Sequence[bool], notes: list[str]) -> pa.DataType:
    seen = [(path, index.kinds.get((name,), {})) for path, index in files]
    kinds = {kind for _, found in seen for kind in found}
    blame = [
        (path, found[kind])
        for (path, found), has_commas in zip(seen, commas, strict=True)
        for kind in cells.WORTH_SHOWING
        if kind in cells.obstacles(found.keys(), has_commas) and (kind != "bool" or kinds & cells.NUMBERS)
    ]
    chosen = pa.string() if blame else cells.type_of(kinds)
    if chosen != pa.string():
        if "missing" in kinds:
            path = next(path for path, found in seen if "missing" in found)
            notes.append(f"{path}: in column {name!r}, marks such as NA, null and #DIV/0! are read as missing values.")
    elif kinds & {*cells.NUMBERS, "styled"}:
        path, sighting = blame[0] if blame else next((path, found["long"]) for path, found in seen if "long" in found)
        notes.append(
            f"{path}, line {sighting.line}: column {name!r} is read as text, since {sighting.example} "
            "would be changed or guessed at if it were read as a number."
        )
    return chosen
