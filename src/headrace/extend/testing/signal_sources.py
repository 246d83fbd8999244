"""The conformance suite for `SignalSource` and `SignalFormat`."""

import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from headrace.api.recording import recording
from headrace.recordings.metadata import Metadata
from headrace.recordings.readers.signal_format import SignalFormat
from headrace.recordings.signal_source import SignalSource, SourceChunks

_RANGES = 24
_SLACK_BYTES = 200_000  # For Python's own objects.


def check_signal_source(source: SignalSource, expected: NDArray[Any] | None = None) -> None:
    """Check a source, which is read whole and so should be small.

    `expected` is its samples as (samples, channels), without the sync channels, from another reader or from the writer.
    """
    metadata = source.metadata
    assert isinstance(metadata, Metadata), "metadata must be a Metadata"
    assert metadata.samples > 0, "the suite needs a source that has samples"
    assert json.loads(json.dumps(metadata.to_json()))["channels"] == metadata.channels
    assert all(path.exists() for path in source.files[:1]), "the first of files must exist"
    if (bounds := source.chunk_bounds) is not None:
        assert (bounds[0], bounds[-1]) == (0, metadata.samples), "chunk_bounds must go from 0 to the number of samples"
        assert (np.diff(bounds) > 0).all(), "chunk_bounds must rise"
    source.prepare()
    whole = _read(source, 0, metadata.samples)
    assert _same(whole, _read(source, 0, metadata.samples, filler=0xFF)), "read must fill all of out, every time"
    _check_ranges(source, whole)
    _check_copy(source, whole)
    _check_scratch(source)
    if source.sync:
        assert source.sync.metadata.samples == metadata.samples, "sync must be as long as its source"
        assert source.sync.columns == len(metadata.sync_ids), "sync must have a column for each of sync_ids"
        assert source.sync.metadata.dtype == metadata.sync_dtype, "sync must have the metadata's sync_dtype"
        check_signal_source(source.sync)
    elif metadata.sync_ids:
        assert metadata.sync_dtype == metadata.dtype, "sync channels among the columns must have the samples' type"
    channels = np.delete(whole, list(source.sync_columns), axis=1)[:, : metadata.channels]
    assert _same(recording(source).read(), channels), "hr.recording must give what read does"
    assert expected is None or _same(channels, expected), "the samples are not the expected ones"


def check_signal_format(signal_format: SignalFormat, path: Path, expected: NDArray[Any] | None = None) -> None:
    """Check a registered format on one small recording, and each source that it opens there.

    `expected` is the samples of the first segment that it finds.
    """
    assert all(each == each.lower() and each.startswith(".") for each in signal_format.suffixes), "suffixes are as .abc"
    assert signal_format.matches(path), f"{path.name} has none of the format's suffixes"
    found = signal_format.find(path)
    assert found, f"find gave no segment for {path}"
    for index, segment in enumerate(found):
        source = segment.open()
        assert isinstance(source, SignalSource), "a segment must open as a SignalSource"
        check_signal_source(source, None if index else expected)
        again = signal_format.find(path)[index].open()
        assert source.identity() == again.identity(), "identity must be the same each time that a file is opened"
        place = sum(each.stream == segment.stream for each in found[:index])
        by_path = recording(path, stream=segment.stream, segment=place)
        assert _same(by_path.read(), recording(source).read()), "hr.recording must find it: is the format registered?"


def _read(source: SignalSource, start: int, stop: int, filler: int = 0) -> NDArray[Any]:
    out = np.empty((stop - start, source.columns), source.metadata.dtype)
    out.view(np.uint8)[:] = filler
    chunks = SourceChunks(source)
    if not chunks.compressed:
        source.read(start, stop, out)
        return out
    chunk = np.empty((chunks.chunk_rows, source.columns), out.dtype)
    for index in range(np.searchsorted(chunks.bounds, start, "right") - 1, np.searchsorted(chunks.bounds, stop)):
        chunk.view(np.uint8)[:] = filler
        source.read_chunk(index, chunk)
        at, end = chunks.bounds[index : index + 2]
        out[max(start, at) - start : min(stop, end) - start] = chunk[max(start, at) - at : min(stop, end) - at]
    return out


def _same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return np.array_equal(first, second, equal_nan=True)


def _check_ranges(source: SignalSource, whole: NDArray[Any]) -> None:
    ends = np.sort(np.random.default_rng(0).integers(len(whole), size=(_RANGES, 2)), axis=1) + np.array([0, 1])
    ranges = [(len(whole) - 1, len(whole)), (0, 1), *map(tuple, ends.tolist())]
    for start, stop in ranges:
        assert _same(_read(source, start, stop), whole[start:stop]), f"samples {start} to {stop} differ when read alone"
    with ThreadPoolExecutor(4) as pool:
        for (start, stop), rows in zip(ranges, pool.map(lambda span: _read(source, *span), ranges), strict=True):
            assert _same(rows, whole[start:stop]), "read must be safe in several threads at once"


def _check_copy(source: SignalSource, whole: NDArray[Any]) -> None:
    try:
        copy = pickle.loads(cloudpickle.dumps(source))
    except Exception as error:
        raise AssertionError(f"a source must be picklable, and so must hold no open file ({error})") from error
    assert _same(_read(copy, 0, len(whole)), whole), "a pickled copy must give the same samples"
    assert json.dumps(copy.identity()) == json.dumps(source.identity()), "a pickled copy must have the same identity"


def _check_scratch(source: SignalSource) -> None:
    chunks, was_tracing = SourceChunks(source), tracemalloc.is_tracing()
    out = np.empty((chunks.chunk_rows, source.columns), source.metadata.dtype)
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        chunks.decode(0, out)
        allocated = tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
    assert allocated <= source.scratch_bytes + _SLACK_BYTES, f"a read allocated {allocated:,} bytes: set scratch_bytes"
