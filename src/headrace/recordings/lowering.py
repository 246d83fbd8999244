"""Turns the user's steps into operations, fusing what can be fused without changing any result.

Between operations a block is either exact integers or unrounded float32. It is rounded only before a reference, at
an integer `astype`, and at the end.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.engine.state.unordered import UnorderedFunction
from headrace.engine.workers.thread_context import draw_seeds
from headrace.recordings import spatial_steps as spatial
from headrace.recordings import steps as asked
from headrace.recordings.filters import Filter
from headrace.recordings.metadata import FLOAT32, INT16, Metadata
from headrace.recordings.operations import Map, Operation, Reference, Select, Shift, SliceOperation, Strips
from headrace.recordings.scaling import Affine
from headrace.recordings.spatial_mixing import Mix, MixIntegers
from headrace.recordings.spatial_operations import Destripe, Interpolate, LocalReference, Mute, Rescale, Spatial


def lower(metadata: Metadata, steps: Sequence[asked.Step], held: np.dtype[Any]) -> list[Operation]:
    """`held` is the type that blocks arrive in."""
    builder = _Builder(metadata, held)
    for step in steps:
        builder.add(step, metadata)
        metadata = step.after
    builder.flush(metadata.dtype)
    builder.apply_slices()
    return builder.operations


class _Builder:
    def __init__(self, metadata: Metadata, held: np.dtype[Any]) -> None:
        self.operations: list[Operation] = []
        self._input, self._kept = metadata, np.arange(metadata.channels)
        self._held, self._channels, self._samples = held, metadata.channels, metadata.samples
        self._fused: list[Filter | Shift] = []
        self._band: list[Filter] = []  # The filters of the present run of linear steps. Its shifts share the list.
        self._slice: tuple[int, int] | None = None  # The start and the length. It waits behind row-by-row steps.

    def add(self, step: asked.Step, before: Metadata) -> None:
        if isinstance(step, (asked.Filtering, asked.Shifting, asked.MapStep, spatial.Blanking)):
            self.apply_slices()
        if not step.conversion:
            self._add(step, before)
            return
        self._rescale(step.conversion.before, before)
        self._add(step, replace(before, dtype=FLOAT32))
        self._rescale(step.conversion.after, step.after)

    def _rescale(self, change: Affine | None, metadata: Metadata) -> None:
        if change:
            self._flush_unrounded()
            self._then(Rescale(change, metadata, self._held, self._own))

    def _add(self, step: asked.Step, before: Metadata) -> None:
        match step:
            case asked.Filtering():
                self._fused.append(step.design)
                self._band.append(step.design)
            case asked.Shifting():
                self._fused.append(Shift(step.shifts, self._band))
            case asked.Selecting():
                # It goes ahead of the waiting filters, which treat each channel alone and so have less to do.
                self.operations.append(Select(step.indices))
                self._channels, self._kept = step.indices.size, self._kept[step.indices]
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
                self._then(Reference(step.median, step.groups, self._held, may_overwrite=self._own))
            case spatial.LocalReferencing():
                self.flush(before.dtype)
                self._then(LocalReference(step, self._held, self._own))
            case asked.MapStep():
                self._flush_unrounded()
                function = UnorderedFunction(step.function, draw_seeds())
                self._then(Map(function, self._channels, self._samples, step.margin))
            case spatial.MatrixStep():
                self._flush_unrounded()
                dense = step.fit and step.fit.kind and step.fit.settings["radius"] is None
                kind = MixIntegers if dense and self._held == INT16 else Mix
                self._then(kind(step.after, self._held, self._own, step.fit))
            case spatial.Interpolating():
                self._flush_unrounded()
                self._then(Interpolate(step, self._held, self._own))
            case spatial.Destriping():
                for part in step.first:
                    self.add(part, before)
                self._then(Destripe(step, self._held, self._own))
            case spatial.Blanking():
                self._flush_unrounded()
                self._then(Mute(step, self._held, self._own, self._input, self._kept))

    @property
    def _own(self) -> bool:
        """Whether the block is this task's to change."""
        return any(not isinstance(each, (SliceOperation, Select)) for each in self.operations)

    def _then(self, operation: Operation) -> None:
        self.operations.append(operation)
        self._held, self._band = FLOAT32, []

    def flush(self, dtype: np.dtype[Any]) -> None:
        """Runs the waiting steps, and leaves the block in that type."""
        last = next(
            (each for each in reversed(self.operations) if not isinstance(each, (SliceOperation, Select))), None
        )
        if not self._fused and isinstance(last, (Reference, Spatial)) and last.target == FLOAT32:
            last.target = dtype  # It rounds as it stores, which saves a pass.
        elif self._fused or self._held != dtype:
            self.operations.append(Strips(self._fused, self._channels, self._samples, self._held, dtype))
        self._held, self._fused = dtype, []

    def apply_slices(self) -> None:
        if self._slice:
            self._flush_unrounded()
            self.operations.append(SliceOperation(self._samples, self._slice[0]))
            self._samples, self._slice = self._slice[1], None

    def _flush_unrounded(self) -> None:
        if self._fused:
            self.flush(FLOAT32)
