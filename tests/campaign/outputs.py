"""A tiny job for every kind of output. Each has an old version too, whose output the new one replaces."""

import functools
import gzip
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from tests.campaign import stages
from tests.campaign.forks import in_fork
from tests.recordings.made import noise, spikeglx

_ROWS, _FILES = 96, 6


class Kind(NamedTuple):
    names: tuple[str, ...]  # What `headrace status` is asked about.
    write: Callable[..., hr.Report]  # From the inputs' folder, the outputs, the version and the options.
    effort: str | None  # Matches calls of which every task makes at least one.
    executors: tuple[str | None, ...] = (None,)  # For its function, if it has one.
    by_item: bool = False  # Whether each item's output appears by itself.


def make_inputs(folder):
    spikeglx(folder, noise(100_000, 5))
    hr.recording(folder / "run_g0_t0.imec0.ap.bin").write(folder / "packed.cbin", durable=False)
    random = np.random.default_rng(0)
    rows = [{"id": row, "text": random.bytes(100).hex()} for row in range(_ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=16)
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress("".join(f"{json.dumps(row)}\n" for row in rows).encode()))
    (folder / "rows.csv").write_text("id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in rows))
    write_array_record(folder / "rows.array_record", [row["text"].encode() for row in rows])
    (folder / "salt").write_text("salt")
    (folder / "tiles").mkdir()
    for tile in range(_FILES):
        (folder / "tiles" / f"{tile}.raw").write_bytes(random.bytes(6000))


def write_array_record(path, records):
    """In a fork, since the library's threads would be missing from every later one."""
    import array_record.python.array_record_module  # noqa: F401

    assert (ending := in_fork(lambda: hr.items(records).write(path, durable=False).done)).returned, str(ending)


def _filtered(path, version):
    return hr.recording(path).highpass(300 if version == "new" else 400)


def _recording(source="run_g0_t0.imec0.ap.bin", then=lambda recording: recording):
    return lambda inputs, paths, version, **options: then(_filtered(inputs / source, version)).write(*paths, **options)


def _together(inputs, paths, version, **options):
    clean = _filtered(inputs / "run_g0_t0.imec0.ap.bin", version)
    return hr.write_all(dict(zip(paths, [clean, clean.select([0, 1]), clean.slice(0, 50_000)], strict=True)), **options)


def _records(source, function=stages.salted_columns, shard_size=None):
    def write(inputs, paths, version, executor, **options):
        salted = functools.partial(function, str(inputs / "salt"), version)
        sizes = {"shard_size": shard_size // (1 if version == "new" else 2)} if shard_size else {}
        return hr.records(inputs / source).batch(12).map(salted, executor=executor).write(*paths, **sizes, **options)

    return write


def _converted(inputs, paths, version, **options):
    rows = hr.records(inputs / "rows.array_record")
    return rows.shuffle(seed=int(version == "new")).batch(12).write(*paths, tasks=8, **options)


def _each(save=stages.save, *, pieces=False):
    def write(inputs, paths, version, executor, **options):
        tiles = hr.files(inputs / "tiles").map(functools.partial(stages.load, version), executor=executor)
        return (tiles.flat_map(stages.cut, executor=executor) if pieces else tiles).write_each(*paths, save, **options)

    return write


_SAMPLES = r"write .*/files/(?!\.marks-)"  # The log of events is saved by the clock.
_SALT = "open in/salt"
_ANYWHERE = ("thread", "inline", "process")
_BY_ITEM = {"effort": "write .*/saving/", "executors": ("thread", "process"), "by_item": True}
KINDS = {
    "flat": Kind(("x.bin",), _recording(), _SAMPLES),
    "folder": Kind(("x",), _recording(), _SAMPLES),
    "zarr": Kind(("x.zarr",), _recording("packed.cbin"), _SAMPLES),
    "cbin": Kind(("x.cbin",), _recording(), _SAMPLES),
    "fitted": Kind(("x.dat",), _recording(then=lambda recording: recording.whiten()), _SAMPLES),
    "write_all": Kind(("x.bin", "y.zarr", "z"), _together, _SAMPLES),
    "parquet": Kind(("x.parquet",), _records("rows.csv"), _SALT, _ANYWHERE),
    "arrow": Kind(("x.arrow",), _records("rows.jsonl.gz"), _SALT, _ANYWHERE),
    "array_record": Kind(("x.array_record",), _records("rows.parquet", stages.salted_records), _SALT, _ANYWHERE),
    "shards": Kind(("x-{shard}.parquet",), _records("rows.parquet", shard_size=7000), _SALT, _ANYWHERE),
    "convert": Kind(("x.arrow",), _converted, None),
    "each": Kind(("{stem}.out",), _each(), **_BY_ITEM),
    "each_folder": Kind(("{stem}",), _each(stages.save_folder), **_BY_ITEM),
    "each_piece": Kind(("{stem}/{piece}.out",), _each(pieces=True), **_BY_ITEM),
}
