"""Notices rows of a CSV file that are no data: units or a second header at its top, and totals at its end."""

import math
import re
from collections.abc import Mapping

import pyarrow as pa

from headrace.formats.text import cells

_MOST_TOP_ROWS, _SAMPLE_ROWS, _FEWEST_NUMBERS = 3, 50, 3
_TOTAL = re.compile(
    r"((grand|sub|overall)[ -]?)?(totals?|totale|totaal|totalt|sum|summe|somme|suma|gesamt(summe|ergebnis)?"
    r"|mean|average)( g[eé]n[eé]ral| result)?:?",
    re.IGNORECASE,
)
_NUMERIC = cells.NUMBERS | {"styled", "code", "longest"}

Columns = Mapping[str, pa.Array]


def extra_header_rows(columns: Columns) -> tuple[int, list[str]]:
    """Return how many of the first rows have words, and no number, where all later rows have numbers, and where."""
    kinds = {name: _kinds(column.slice(0, _SAMPLE_ROWS)) for name, column in columns.items()}
    for rows in range(1, _MOST_TOP_ROWS + 1):
        numeric = [name for name, each in kinds.items() if _are_numbers(each[rows:], _FEWEST_NUMBERS - 1)]
        if any(kind in _NUMERIC for name in numeric for kind in kinds[name][:rows]):
            break
        later = (name for name, each in kinds.items() if name not in numeric and "text" in each[rows : rows + 1])
        if any(_are_numbers(kinds[name][_MOST_TOP_ROWS:], _FEWEST_NUMBERS) for name in later):
            continue
        if worded := [name for name in numeric if "text" in kinds[name][:rows]]:
            return rows, worded
    return 0, []


def total_rows(columns: Columns, *, are_all: bool) -> tuple[int, list[str]]:
    """Return how many of the last rows sum up the others, and the column that says so. `are_all` is of the file."""
    tails = {name: column[-_SAMPLE_ROWS:] for name, column in columns.items()}
    kinds = {name: _kinds(tail) for name, tail in tails.items()}
    length, found, labelled = len(next(iter(tails.values()))), 0, []
    for back in range(1, min(_MOST_TOP_ROWS, length - 2) + 1):
        labels = [name for name, tail in tails.items() if _is_total_label(tail.to_pylist(), length - back)]
        if labels and any(each[-back] in _NUMERIC for each in kinds.values()):
            found, labelled = back, labels[:1]
    if found or not are_all or length <= _FEWEST_NUMBERS:
        return found, labelled
    first = next(iter(tails))
    *above, label = (cell.strip().lower() for cell in tails[first].to_pylist())
    numeric = [name for name, each in kinds.items() if name != first and each[-1] in cells.NUMBERS]
    is_unnamed = label in ("", "all") and label not in above
    return (1, [first]) if is_unnamed and any(_ends_with_its_sum(columns[name]) for name in numeric) else (0, [])


def _kinds(column: pa.Array) -> list[str]:
    return [cells.kind_of(cell.strip()) for cell in column.to_pylist()]


def _are_numbers(kinds: list[str], fewest: int) -> bool:
    written = [kind for kind in kinds if kind not in cells.NEUTRAL]
    return len(written) >= fewest and _NUMERIC.issuperset(written)


def _is_total_label(labels: list[str], row: int) -> bool:
    """Return whether a cell says that its row is a total, where that is not one of the column's usual values."""
    return bool(_TOTAL.fullmatch(labels[row].strip())) and labels[row] not in labels[:row]


def _ends_with_its_sum(column: pa.Array) -> bool:
    try:
        *parts, total = (value or 0 for value in cells.clean(column, pa.float64(), decimal_commas=True).to_pylist())
    except pa.ArrowInvalid:
        return False
    return sum(map(bool, parts)) > 1 and math.isclose(math.fsum(parts), total, rel_tol=1e-4)
