"""Fills the gaps in a recording with silence, so that its samples are evenly spaced."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from headrace.errors import InputError
from headrace.recordings import scaling, timing
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.source import PartSpan, Rows, SignalNode, Wrapper, cut_rows, rows_room
from headrace.recordings.workspace import Workspace


class Filled(Wrapper):
    """A source with silence in each of its gaps. Where its clock goes back, the repeated samples are left out."""

    def __init__(self, source: SignalNode) -> None:
        metadata, runs, stretches = source.metadata, [PartSpan(source, 0, 0, 0)], list[timing.ClockSegment]()
        for each in metadata.timeline:
            last, at = runs[-1], math.ceil(each.sample - 1e-6)
            if missing := round(each.gap / each.period):
                runs[-1] = last._replace(length=at - last.first)
                end = last.start + at - last.first
                runs.append(PartSpan(source, at - min(missing, 0), end + max(missing, 0), 0))
            skipped = max(-missing, 0)
            shift = runs[-1].start - runs[-1].first + skipped
            stretches.append(timing.moved(each, shift, skipped * each.period)._replace(gap=0.0))
        runs[-1] = runs[-1]._replace(length=metadata.samples - runs[-1].first)
        if any(run.length < 0 for run in runs):
            raise InputError(
                f'{source.name} has parts that are out of order, so gaps="zero" cannot place them. List them in the '
                "order in which they were recorded."
            )
        self._runs, self._starts = runs, [run.start for run in runs]
        stretches = [each for each in stretches if each.sample < runs[-1].start + runs[-1].length]
        super().__init__([source], _filled_metadata(metadata, runs, stretches))
        silence, sync = scaling.silence(metadata), metadata.of_sync() if metadata.sync_ids else None
        self._silence = silence if metadata.dtype == FLOAT32 else silence.round()
        self._sync_silence = scaling.zero_levels(sync).round() if sync else 0

    def placements(self) -> Sequence[PartSpan]:
        return self._runs

    def identity(self) -> Any:
        return [*super().identity(), [list(run[1:]) for run in self._runs]]

    def room(self, rows: int) -> int:
        return rows_room(self.metadata, rows) + self.parts[0].room(min(rows, self.parts[0].metadata.samples))

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        runs = self._runs[bisect.bisect_right(self._starts, start) - 1 : bisect.bisect_left(self._starts, stop)]
        if stop <= runs[0].start + runs[0].length:
            return runs[0].read(start, stop, space)
        whole = cut_rows(self.metadata, stop - start, space)
        whole.samples[:], whole.sync[:] = self._silence, self._sync_silence
        for run in runs:
            begin, end = max(start, run.start), min(stop, run.start + run.length)
            if begin < end:
                with space.briefly():
                    for into, values in zip(whole, run.read(begin, end, space), strict=True):
                        into[begin - start : end - start] = values
        return whole


def _filled_metadata(
    metadata: Metadata, runs: Sequence[PartSpan], stretches: Sequence[timing.ClockSegment]
) -> Metadata:
    silent = [(run.start + run.length, later.start) for run, later in itertools.pairwise(runs)]
    periods = [(run.start, timing.periods_within(metadata.periods, run.first, run.first + run.length)) for run in runs]
    return replace(
        metadata,
        samples=runs[-1].start + runs[-1].length,
        stretches=timing.simplified(sorted(stretches), metadata.rate),
        periods=timing.periods_joined([*periods, (0, {"filled": tuple(it for it in silent if it[0] < it[1])})]),
    )
