"""Finds the objects of a JSON file that does not have one on each line: an array, or objects spread over lines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.formats.text.cutting import LineError, excerpt, line_ends
from headrace.formats.text.index import Syntax

_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"\t\t")  # Within a string, a tab is as wrong as a line's end.


def syntax_of(text: bytes) -> Syntax:
    """Return how a JSON file that starts with this text holds its rows."""
    start = text[:4096].lstrip()
    if start.startswith(b"[") and start[1:].lstrip()[:1] in (b"{", b"]"):
        return "json array"
    is_open = start.startswith(b"{") and start.splitlines()[0].rstrip().endswith((b"{", b"[", b","))
    return "json objects" if is_open and start.splitlines()[1:] and start.splitlines()[1][:1] != b"{" else "jsonl"


def boundary(text: bytes, line: int, ended: bool, *, in_array: bool) -> int:
    """Return where the last whole object ends. The text starts between two objects."""
    if not ended:
        return int(_objects(text)[1].max(initial=0))
    if in_array and not text.rstrip().endswith(b"]"):
        raise LineError(line + line_ends(text.rstrip()), "the file ends before its array does. Copy it again.")
    return len(text)


def as_lines(text: bytes, line: int, *, in_array: bool) -> tuple[bytes, Sequence[int]]:
    """Return a piece's objects as JSON Lines, and the number of the line on which each began."""
    starts, stops = _objects(text)
    for start, stop in zip([0, *stops.tolist()], [*starts.tolist(), len(text)], strict=True):
        allowed = (b"", b",", b"]") if stop == len(text) else (b"", b",")
        if (gap := b"".join(text[start:stop].split())) not in (allowed if in_array else (b"",)):
            at = line + line_ends(text[: stop - len(text[start:stop].lstrip(b" \t\r\n,"))])
            if gap.startswith(b"]"):
                raise LineError(at, "more follows the end of the array. Give one array, or an object on each line.")
            what = "an object that never ends" if gap.lstrip(b",").startswith(b"{") else "no object"
            raise LineError(at, f'{excerpt(gap.lstrip(b","))} is {what}. Write each row like {{"value": ...}}.')
    flat = text.translate(_ON_ONE_LINE)
    numbers = line + np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")).searchsorted(starts)
    return b"\n".join(map(flat.__getitem__, map(slice, starts.tolist(), stops.tolist()))), numbers.tolist()


def _objects(text: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return where the outermost whole objects start and stop."""
    plain = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    codes = np.frombuffer(plain, np.uint8)
    braces = np.flatnonzero((codes == ord("{")) | (codes == ord("}")))
    braces = braces[np.flatnonzero(codes == ord('"')).searchsorted(braces) % 2 == 0]  # Not those in strings.
    opens = codes[braces] == ord("{")
    depths = np.where(opens, 1, -1).cumsum()
    stops = braces[~opens & (depths == 0)] + 1
    return braces[opens & (depths == 1)][: len(stops)], stops
