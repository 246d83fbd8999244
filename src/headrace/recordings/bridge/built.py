"""What a part of a SpikeInterface chain has become: a source, and steps of ours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headrace.checkpoint.fingerprints.digests import digest
from headrace.recordings.metadata import DESCRIPTIVE, Metadata, numbered
from headrace.recordings.source import Relabelled, SignalNode
from headrace.recordings.steps.astype import AsType
from headrace.recordings.steps.base import SignalStep
from headrace.recordings.steps.selection import Select, Slice


class Unrecognised(Exception):
    """Why a step stays with SpikeInterface, as a clause."""


class Built(NamedTuple):
    source: SignalNode
    steps: tuple[SignalStep, ...] = ()

    @property
    def metadata(self) -> Metadata:
        return self.steps[-1].metadata if self.steps else self.source.metadata

    def then(self, make: Callable[..., SignalStep], *arguments: Any) -> "Built":
        return Built(self.source, (*self.steps, make(self.metadata, *arguments)))

    def rounded(self, *, unless: tuple[type[SignalStep], ...] = ()) -> "Built":
        """Round as SpikeInterface does after every step, unless the last step is of one of these kinds."""
        last = next((step for step in self.steps[::-1] if not isinstance(step, (Select, Slice))), None)
        if last is None or isinstance(last, (AsType, *unless)) or self.metadata.dtype.kind == "f":
            return self
        return self.then(AsType, self.metadata.dtype)

    def typed(self, dtype: np.dtype[Any]) -> "Built":
        return self if self.metadata.dtype == dtype else self.then(AsType, dtype)

    def labelled(self, metadata: Metadata) -> "Built":
        """Return the same samples, described by these facts."""
        if not self.steps:
            return Built(Relabelled([self.source], metadata))
        last = self.steps[-1]
        labels = {name: value for name, value in metadata.to_json().items() if name not in DESCRIPTIVE} | {
            "probe": None
        }
        return Built(self.source, (*self.steps[:-1], last.relabelled(metadata, [last.parameters, digest(labels)])))

    def as_source(self) -> SignalNode:
        from headrace.recordings.chain import Chain

        return Chain(self.source, self.steps) if self.steps else self.source

    def as_part(self, metadata: Metadata | None = None) -> SignalNode:
        """Return it as a part of a join, whose tasks will be off its grid and so each compute a block too many."""
        from headrace.recordings.chain import Chain

        source = self.as_source()
        part = Relabelled([source], metadata or source.metadata)
        if isinstance(source, Chain) and source.has_grid:
            part.least_task_rows = 4 * source.block_rows
        return part


def bare_metadata(rate: float, samples: int, dtype: np.dtype[Any], channels: int) -> Metadata:
    """Return facts with no labels, which a chain needs only at its top, where they are SpikeInterface's own."""
    return Metadata(float(rate), int(samples), dtype, numbered(channels))


def with_sync_of(metadata: Metadata, other: Metadata) -> Metadata:
    """Return `metadata` with what SpikeInterface has no place for: the same samples' sync channels and clock."""
    names = ("sync_ids", "sync_dtype", "sync_scales", "start_time", "stretches", "periods", "recorded_rate")
    return replace(metadata, **{name: getattr(other, name) for name in names})
