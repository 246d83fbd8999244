"""Turns the user's steps into operations, fusing what can be fused without changing any result.

Between operations a block is either exact integers or unrounded float32. It is rounded only before a reference, at
an integer `astype`, and at the end.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.recordings import steps as asked
from headrace.recordings.facts import FLOAT32, Facts
from headrace.recordings.filters import Filter
from headrace.recordings.operations import Map, Operation, Reference, Select, Shift, Slice, Strips


def lower(facts: Facts, steps: Sequence[asked.Step]) -> list[Operation]:
    builder = _Builder(facts)
    for step in steps:
        builder.add(step, facts)
        facts = step.after
    builder.flush(facts.dtype)
    builder.apply_slices()
    return builder.operations


class _Builder:
    def __init__(self, facts: Facts) -> None:
        self.operations: list[Operation] = []
        self._held, self._channels, self._samples = facts.dtype, facts.channels, facts.samples
        self._fused: list[Filter | Shift] = []
        self._band: list[Filter] = []  # The filters of the present run of linear steps. Its shifts share the list.
        self._slice: tuple[int, int] | None = None  # The start and the length. It waits behind row-by-row steps.

    def add(self, step: asked.Step, before: Facts) -> None:
        if isinstance(step, (asked.Filtering, asked.Shifting, asked.Mapping)):
            self.apply_slices()
        match step:
            case asked.Filtering():
                self._fused.append(step.design)
                self._band.append(step.design)
            case asked.Shifting():
                self._fused.append(Shift(step.shifts, self._band))
            case asked.Selecting():
                # It goes ahead of the waiting filters, which treat each channel alone and so have less to do.
                self.operations.append(Select(step.indices))
                self._channels = step.indices.size
                self._fused = [
                    replace(each, shifts=each.shifts[step.indices]) if isinstance(each, Shift) else each
                    for each in self._fused
                ]
            case asked.Slicing():
                self._slice = ((self._slice or (0,))[0] + step.start, step.after.samples)
            case asked.Casting() if step.after.dtype != FLOAT32:
                self.flush(step.after.dtype)
                self._band = []
            case asked.Referencing():
                self.flush(before.dtype)
                own = any(not isinstance(each, (Slice, Select)) for each in self.operations)
                self.operations.append(Reference(step.median, step.groups, self._held, may_overwrite=own))
                self._held, self._band = FLOAT32, []
            case asked.Mapping():
                self._flush_unrounded()
                self.operations.append(Map(step.function, self._channels, self._samples, step.margin))
                self._held, self._band = FLOAT32, []

    def flush(self, dtype: np.dtype[Any]) -> None:
        """Runs the waiting steps, and leaves the block in that type."""
        last = next((each for each in reversed(self.operations) if not isinstance(each, (Slice, Select))), None)
        if not self._fused and isinstance(last, Reference) and last.target == FLOAT32:
            last.target = dtype  # It rounds as it stores, which saves a pass.
        elif self._fused or self._held != dtype:
            self.operations.append(Strips(self._fused, self._channels, self._samples, self._held, dtype))
        self._held, self._fused = dtype, []

    def apply_slices(self) -> None:
        if self._slice:
            self._flush_unrounded()
            self.operations.append(Slice(self._samples, self._slice[0]))
            self._samples, self._slice = self._slice[1], None

    def _flush_unrounded(self) -> None:
        if self._fused:
            self.flush(FLOAT32)
