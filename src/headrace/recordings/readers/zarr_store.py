"""A recording that SpikeInterface has saved as Zarr. Reading it needs no SpikeInterface."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.recordings.metadata import MOST_CHANNELS, RATE, Metadata, numbered
from headrace.recordings.readers.candidate import Candidate
from headrace.recordings.readers.labels import labelled
from headrace.recordings.readers.zarr_tables import (
    LARGEST_CHUNK,
    check_metadata,
    open_node,
    open_table,
    reading_metadata,
)
from headrace.recordings.source import FileSource, SignalSource
from headrace.recordings.timing import clock_fields
from headrace.storage.documents import LARGEST, Misfit, checked, whole

MOST_SEGMENTS = 100_000


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def candidates(path: Path) -> list[Candidate]:
    import zarr

    with reading_metadata(path):
        for folder in (path, *path.glob("*/"), *path.glob("properties/*/")):
            check_metadata(folder)
        root = open_node(path)
        if not isinstance(root, zarr.Group) or not {"sampling_frequency", "num_segments"} <= root.attrs.keys():
            raise InputError(
                f"{path} is Zarr, and not a recording as SpikeInterface saves one: it lacks the attribute "
                "sampling_frequency or num_segments. Give the recording's own .zarr folder."
            )
        shape = {"num_segments": whole(1, MOST_SEGMENTS), "sampling_frequency": RATE}
        segments = range(checked(dict(root.attrs), shape)["num_segments"])
    return [
        Candidate(path.name, path / f"traces_seg{index}", functools.partial(_open, path, root, index))
        for index in segments
    ]


def _open(path: Path, root: Any, segment: int) -> SignalSource:
    table, notes = open_table(path / f"traces_seg{segment}")
    with reading_metadata(path):
        attributes, start = root.attrs, _small(root["t_starts"])[segment] if "t_starts" in root else np.nan
        metadata = Metadata(
            float(attributes["sampling_frequency"]),
            table.rows,
            table.dtype,
            numbered(table.columns),
            start_time=float(start) if np.isfinite(start) else None,
        )
        if f"times_seg{segment}" in root:
            times = root[f"times_seg{segment}"]
            if times.shape != (table.rows,) or times.chunks[0] * times.dtype.itemsize > LARGEST_CHUNK:
                raise Misfit(f"its {times.path} has the shape {times.shape}, in chunks of {times.chunks}")
            metadata = replace(metadata, **clock_fields(LazyTimes(times), metadata.rate))  # type: ignore[arg-type]
        names = sorted(each.name for each in (path / "properties").glob("[!.]*") if each.name != "contact_vector")
        names = [name for name in names if is_store(path / "properties" / name)]
        properties = {name: _small(root["properties"][name]) for name in names}
        ids = np.array(_small(root["channel_ids"]).tolist())
        if ids.shape != (table.columns,):
            raise ValueError(f"it has {ids.size} channel ids for {table.columns} channels")
        metadata, lost = labelled(metadata, ids, properties, attributes.get("annotations") or {}, _probes(attributes))
    return FileSource(metadata, table, [path], notes + lost)


class LazyTimes:
    """A stored vector of times, with the length and the indexing that `clock_fields` needs."""

    def __init__(self, array: Any) -> None:
        self._array, self.dtype = array, array.dtype

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]


def _small(array: Any) -> Any:
    """Return all of an array that has a value for each channel or segment."""
    size = math.prod(map(max, array.shape, array.chunks)) * array.dtype.itemsize
    if size > LARGEST or array.shape[0] > MOST_SEGMENTS or array.nchunks > MOST_CHANNELS:
        raise Misfit(f"its {array.path} has the shape {array.shape}, in chunks of {array.chunks}")
    return array[:]


def _probes(attributes: Any) -> Any:
    from probeinterface import ProbeGroup

    described = attributes.get("probegroup") or attributes.get("probe")  # The second is its name before 0.105.
    return ProbeGroup.from_dict(described) if described else None
