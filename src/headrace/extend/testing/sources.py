"""The conformance suites of `IndexedSource` and `StreamSource`. Give each a source of up to a few thousand rows."""

import itertools
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import numpy as np

from headrace.api.pipeline import Pipeline, items, stream
from headrace.datasets.sources import IndexedSource, StreamSource, as_list, chunks_of, require_identity

_RESUMES = 8  # How many of a split's states are resumed from.


def check_indexed_source(source: IndexedSource, rows: Sequence[Any]) -> None:
    """Raise `AssertionError` unless `source` keeps the promises of an `IndexedSource` and holds exactly `rows`."""
    _require(len(source) == len(rows), f"len gives {len(source)}, and there are {len(rows)} rows.")
    in_order = list(range(len(rows)))
    scattered = random.Random(0).sample(in_order, len(rows))
    for indices in filter(None, (in_order, scattered, in_order[-1:], in_order[:1])):
        _require_rows(as_list(source.read(indices)), [rows[at] for at in indices], f"read({indices!s:.40})")
    copy = _checked_copy(source)
    _require_rows(as_list(copy.read(in_order)) if rows else [], rows, "A pickled copy")
    _check_pipeline(items(source), rows)


def check_stream_source(source: StreamSource, rows: Sequence[Any]) -> None:
    """Raise `AssertionError` unless `source` keeps the promises of a `StreamSource`, and its splits hold `rows`."""
    splits = list(source.splits())
    chunks = [list(_snapshots(source, split, None)) for split in splits]
    _require_rows(_rows_of(itertools.chain(*chunks)), rows, "Reading each split in turn")
    for number, (split, whole) in enumerate(zip(splits, chunks, strict=True)):
        for at in {*range(0, len(whole), len(whole) // _RESUMES + 1), len(whole) - 1} - {-1}:
            rest = _snapshots(source, split, state := whole[at][1])
            _require_rows(_rows_of(rest), _rows_of(whole[at + 1 :]), f"Split {number}, from the state {state!r:.60},")
    readers = [_on_changing_threads(_snapshots(source, split, None)) for split in splits]
    turns = list(itertools.zip_longest(*readers))
    side_by_side = (turn[number] for number in range(len(splits)) for turn in turns)
    _require_rows(_rows_of(filter(None, side_by_side)), rows, "Reading the splits side by side")
    _require_rows(list(stream(_checked_copy(source))), rows, "A pickled copy")
    _check_pipeline(stream(source), rows)


def _check_pipeline(pipeline: Pipeline, rows: Sequence[Any]) -> None:
    _require_rows(list(pipeline), rows, "A pipeline")
    shuffled = pipeline.shuffle(seed=1, window=16)
    with shuffled.loader() as loader, shuffled.loader() as resumed:
        values = iter(loader)
        list(itertools.islice(values, len(rows) // 2))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        _require_rows(list(resumed), list(values), "A shuffled loader that resumes")


def _checked_copy(source: Any) -> Any:
    """Return the source as a worker process would get it after it has been read, and check both their identities."""
    require_identity(source)
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(source))
    except Exception as error:
        raise AssertionError(f"The source cannot be pickled once it has been read: {error}") from error
    same = _as_stored(source.identity(), "The identity") == _as_stored(copy.identity(), "The identity")
    _require(same, "A pickled copy has another identity.")
    return copy


def _snapshots(source: StreamSource, split: Any, state: Any) -> Iterator[tuple[list[Any], Any]]:
    return ((rows, _as_stored(after, "A state")) for rows, after in chunks_of(source, split, state))


def _on_changing_threads(chunks: Iterator[tuple[list[Any], Any]]) -> Iterator[tuple[list[Any], Any]]:
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in itertools.cycle((first, second)):
            try:
                chunk = thread.submit(next, chunks, None).result()
            except Exception as error:
                raise AssertionError(f"Reading a split from more than one thread failed: {error!r}") from error
            if chunk is None:
                return
            yield chunk


def _rows_of(chunks: Iterable[tuple[list[Any], Any]]) -> list[Any]:
    return [row for rows, _ in chunks for row in rows]


def _as_stored(value: object, what: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise AssertionError(f"{what} must be JSON values, and {value!r:.80} is not.") from error


def _require_rows(found: Sequence[Any], expected: Sequence[Any], what: str) -> None:
    _require(len(found) == len(expected), f"{what} gives {len(found)} rows, and should give {len(expected)}.")
    for at, (row, wanted) in enumerate(zip(found, expected, strict=True)):
        if not _same(row, wanted):
            raise AssertionError(f"{what} gives {row!r:.80} at place {at}, and should give {wanted!r:.80}.")


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_same, first, second))
    if np.shape(first) != np.shape(second):
        return False
    return bool(np.all((first == second) | ((first != first) & (second != second))))  # A NaN equals a NaN.


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
