"""Cuts a run where what it does changes for good."""

import itertools
import math

from headrace.diagnostics.history import History, TimeSlice
from headrace.diagnostics.interval import demand_in, sums
from headrace.diagnostics.time_accounting import Account

_MOST = 8
_APART = 0.45  # How unlike two phases must be.
_GROUPS = (
    ("startup", "starting"),
    ("rows", "indexing"),
    ("moving",),
    ("polling", "napping"),
    ("storage", "mmap", "io"),
    ("lock",),
    ("gil",),
    ("sleep", "network"),
)


def cuts(history: History, accounts: list[Account]) -> list[int]:
    """The index of each phase's first slice, and then the number of slices."""
    rows = [_features(history, piece, account) for piece, account in zip(history.slices, accounts, strict=True)]
    width = len(_GROUPS) + 7
    totals = list(
        itertools.accumulate(rows, lambda a, b: list(map(sum, zip(a, b, strict=True))), initial=[0.0] * width)
    )
    shortest = max(0.28, 0.04 * history.seconds)

    def best_cut(first: int, stop: int) -> tuple[float, int]:
        best = 0.0, 0
        for middle in range(first + 1, stop):
            left = [b - a for a, b in zip(totals[first], totals[middle], strict=True)]
            right = [b - a for a, b in zip(totals[middle], totals[stop], strict=True)]
            if min(left[0], right[0]) >= shortest:
                apart = math.dist([x / left[0] for x in left], [x / right[0] for x in right])
                best = max(best, (apart**2 / (1 / left[0] + 1 / right[0]), middle if apart >= _APART else 0))
        return best if best[1] else (0.0, 0)

    found = [0, len(rows)]
    while len(found) <= _MOST and (middle := max(map(best_cut, found, found[1:]))[1]):
        found = sorted([*found, middle])
    return found


def _features(history: History, piece: TimeSlice, account: Account) -> list[float]:
    """The slice's seconds, then measures of about 0 to 1, each multiplied by those seconds."""
    seconds = piece.seconds or 1e-9
    states = sums((item.state, spent) for item, spent in account.items())
    demand = demand_in(history, account, piece) / seconds
    effort = max(demand, 1) * seconds
    cpu = max(sum(cell.cpu for cell in piece.cells.values()), 0.5 * seconds)
    measures = [
        min(demand, 1),
        min(max(demand - 1, 0), 1),
        min(max(demand - 2, 0) / history.cpus, 1) * (history.cpus > 2),
        min(demand / history.cpus / 4, 1),
        min(sum(cell.system for cell in piece.cells.values()) / cpu, 1) * 0.7,
        min(sum(cell.collecting for cell in piece.cells.values()) / effort, 1) * 0.4,  # It comes in bursts.
        *(min(sum(states[state] for state in group) / effort, 1) for group in _GROUPS),
    ]
    return [seconds, *(measure * seconds for measure in measures)]
