"""What a task notices on its way, besides its samples: where digital words change, and what was blanked or clipped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.facts import Facts

DIGITAL_WORD = re.compile(r"(nidq|obx\d*)#XD\d+")  # The id of a channel that holds 16 digital lines.
_ANALOGUE = re.compile(r"ADC|AUX|#(XA|MA|MN)\d")  # For sync channels whose scales are not known.


@dataclass
class Marks:
    """The findings of one task."""

    # Tables of changes, as `changes_in` gives them. Their positions count samples before any decimation.
    changes: list[NDArray[np.int64]] = field(default_factory=list)
    periods: dict[str, list[NDArray[np.int64]]] = field(default_factory=dict)  # Ranges of the output's samples.


def digital_sync(facts: Facts) -> list[int]:
    """Return the indices of the sync channels that are digital words."""
    return [
        at for at, name in enumerate(facts.sync_ids) if name not in facts.sync_scales and not _ANALOGUE.search(name)
    ]


def digital_channels(facts: Facts) -> list[int]:
    """Return the indices of the channels that are digital words, as an NI-DAQ stream has."""
    return [at for at, name in enumerate(facts.channel_ids) if DIGITAL_WORD.fullmatch(name)]


def changes_in(words: Sequence[NDArray[Any]], first: int) -> NDArray[np.int64]:
    """Return a row for the first sample, and for each at which a word changes: its position, and then every word."""
    columns = [np.ascontiguousarray(word) for word in words]
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    rows = np.flatnonzero(changed)
    return np.column_stack(
        [rows + first, *(np.nan_to_num(column[rows]).astype(np.int64) & 0xFFFF for column in columns)]
    )


def runs_of(flags: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the start and the stop of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
