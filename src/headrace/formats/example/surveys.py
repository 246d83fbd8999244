"""Surveys each file of Examples once, and keeps what it learns for later runs."""

import hashlib
import json
import os
from collections.abc import Callable

import numpy as np

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.formats.example.decoding import ExampleSurvey, Tally
from headrace.storage.byte_source import ByteSource, ByteSources
from headrace.storage.disk_cache import cache_folder, read_entry, write_entry
from headrace.storage.objects.store import concurrently
from headrace.tables.schemas import reading

_FORMAT = "headrace-example-index 1"  # Raise it with any change to what is recorded.
_KEPT_FROM_BYTES = 1 << 20
_SURVEY_BYTES = 8 << 20  # The buffers of one survey, where records are small.
_FEATURE_BYTES = 300

Surveyed = tuple[ExampleSurvey, Indices]
"""A file's survey, and the offsets of its records where it has no index of its own."""


def survey_all(
    sources: ByteSources, survey: Callable[[ByteSource], Surveyed], threads: int, budget: OpenBudget
) -> list[Surveyed]:
    """Return what `survey` learns of each file, or has learnt of it in an earlier run."""

    def counted(source: ByteSource) -> Surveyed:
        with reading(source, "its records"):
            found, offsets = _kept(source, survey)
        budget.hold(offsets.nbytes + _FEATURE_BYTES * len(found.features), f"The index of {sources}")
        return found, offsets

    budget.shares = max(1, min(max(threads, sources.at_once // 4), len(sources), budget.room // (4 * _SURVEY_BYTES)))
    try:
        return concurrently(counted, list(sources), budget.shares)
    finally:
        budget.shares = 1


def _kept(source: ByteSource, survey: Callable[[ByteSource], Surveyed]) -> Surveyed:
    if source.size < _KEPT_FROM_BYTES or not (folder := cache_folder()):
        return survey(source)
    name, version = str(source.path.absolute()), source.version()
    entry = folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.example-index"
    origin = json.dumps([_FORMAT, name, version]).encode()
    if (body := read_entry(entry, origin)) is not None:
        fields = json.loads(body[: (end := body.index(b"\n"))])
        fields["features"] = {feature: Tally(*tally) for feature, tally in fields["features"].items()}
        return ExampleSurvey(**fields), np.frombuffer(body, "<i8", offset=end + 1).astype(np.int64)
    found, offsets = survey(source)
    if source.version() == version:
        write_entry(
            entry, b"\n".join([json.dumps(vars(found)).encode(), offsets.astype("<i8").data]), "An index", origin
        )
    return found, offsets
