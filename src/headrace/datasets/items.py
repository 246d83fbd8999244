"""The source for anything that has a length and can be indexed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.datasets import content_digests as contents
from headrace.datasets.collate import Collate
from headrace.datasets.logical_plan import Opened, Request, RowTypes, SourceReader
from headrace.engine.items import Indexed, get_item, get_items, is_plain, pick, source_stage
from headrace.engine.plan import Stage, named_by

_SAMPLES = 16


class SequenceSource:
    layout = None
    row_types = RowTypes()
    files: Sequence[Path] = ()

    def __init__(self, sequence: Indexed) -> None:
        self._sequence = sequence
        self._likeness: list[Any] | None = None

    @property
    def length(self) -> int:
        return len(self._sequence)

    @property
    def fallible(self) -> bool:
        return not is_plain(self._sequence)

    def __repr__(self) -> str:
        return f"items({type(self._sequence).__name__} of {self.length:,})"

    def open(self, cpus: int, memory: int) -> Opened:
        self.likeness()  # Before any function can change an item in place.
        return Opened()

    def reader(self, request: Request) -> SourceReader:
        reader = self._reader(request)
        reader.name = named_by(self._sequence)
        return reader

    def _reader(self, request: Request) -> SourceReader:
        sequence, batch = self._sequence, request.batch
        if not batch:
            return SourceReader(source_stage(sequence))
        if not self.fallible:
            whole = type(sequence) is np.ndarray and sequence.dtype.kind in "biufc"
            if (
                whole
                and request.shape
                and request.shape.kind != "arrow"
                and not batch.collate
                and batch.bucket_by is None
            ):
                return _Collating(Stage("items", sequence.__getitem__, memory=0, executor="thread", builtin=True))
            read = functools.partial(pick, sequence)
            return SourceReader(Stage("items", read, memory=0, executor="inline", builtin=True, lends_values=True))
        if request.shape and batch.bucket_by is None:
            # In one stage, so that a worker process sends back one batch and not its many rows.
            read = functools.partial(_collated, sequence, batch.collate or Collate(batch.pad, request.shape))
            return _Collating(Stage("items", read, shareable=False))
        if getattr(sequence, "__getitems__", None):
            return SourceReader(Stage("items", functools.partial(get_items, sequence), shareable=False))
        return SourceReader(Stage("items", functools.partial(get_item, sequence), shareable=False, grouped=True))

    def rows(self) -> Any:
        return self._sequence

    def likeness(self) -> Any:
        if self._likeness is None or self._likeness[0] != self.length:
            self._likeness = self._look()
        return self._likeness

    def _look(self) -> list[Any]:
        if self.fallible:  # A data set may draw random numbers as it reads, so its items say nothing.
            return [self.length, type(self._sequence).__name__]
        return [self.length, [_glance(self._sequence[index]) for index in sample_of(self.length)]]

    def contents(self, *, files: bool) -> dict[str, str]:
        return contents.of_named_files(self._sequence) if files else contents.of_items(self._sequence)

    def identity(self) -> Any:
        return CodeIdentity(self._sequence).digest


class _Collating(SourceReader):
    collates = True


def sample_of(length: int) -> list[int]:
    return sorted({(length - 1) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}) if length else []


def _glance(value: Any, depth: int = 3) -> Any:
    """Return a little JSON that describes a value, in microseconds however large it is."""
    if isinstance(value, (str, bytes, PurePath)):
        return ascii(value.name if isinstance(value, PurePath) else value[:100])
    if value is None or isinstance(value, (int, float)):
        return f"{value:x}" if type(value) is int else str(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSU":
        return [value.shape, ascii(np.asarray(value).flat[:16].tolist())]
    if depth and type(value) in (dict, list, tuple):
        parts = itertools.islice(value.items() if isinstance(value, dict) else value, 8)
        return [len(value), *(_glance(part, depth - 1) for part in parts)]
    return type(value).__name__


def _collated(sequence: Any, collate: Callable[[list[Any]], Any], indices: Sequence[int]) -> Any:
    read = getattr(sequence, "__getitems__", None) or getattr(sequence, "_headrace_batch", None)
    return collate(read(list(indices)) if read else pick(sequence, indices))
