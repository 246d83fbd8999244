"""The edges of digital lines: how they are held, and how an output stores them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.errors import InputError
from headrace.storage import npy_header

EVENT = np.dtype([("sample", "<i8"), ("time", "<f8"), ("line", "<i4"), ("rising", "?")])


def make_events(sample: ArrayLike, time: ArrayLike, line: ArrayLike, rising: ArrayLike) -> NDArray[Any]:
    """Return an array of `EVENT`, in the order of its samples."""
    events = np.empty(np.size(sample), EVENT)
    events["sample"], events["time"], events["line"], events["rising"] = sample, time, line, rising
    return events[np.argsort(events["sample"], kind="stable")]


def as_table(events: NDArray[Any], rate: float, file_start: float) -> Any:
    """Return an Arrow table, whose metadata holds the edges' sample rate and the time at which their file starts."""
    import pyarrow as pa

    columns = {name: np.ascontiguousarray(events[name]) for name in EVENT.names or ()}
    return pa.table(columns, metadata={"rate": repr(float(rate)), "file_start": repr(float(file_start))})


class FoundEvents(NamedTuple):
    """The events of an output that is being finished. There may be too many to hold at once."""

    total: int
    pieces: Callable[[], Iterable[NDArray[Any]]]  # Arrays of `EVENT`, in order.

    def save(self, path: Path) -> None:
        """Write them as a .npy file."""
        with path.open("wb") as file:
            header = {"descr": EVENT.descr, "fortran_order": False, "shape": (self.total,)}
            np.lib.format.write_array_header_1_0(file, header)
            for piece in self.pieces():
                file.write(piece.tobytes())


def load_events(path: Path) -> NDArray[Any]:
    """Return the events that `FoundEvents.save` wrote."""
    try:
        events = npy_header.mapped(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy it along with its output.") from error
    if events.dtype != EVENT or events.ndim != 1:
        raise InputError(f"{path} does not hold events. Copy it again, or write its output again.")
    return np.array(events)
