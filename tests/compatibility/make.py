"""Makes a generation of fixtures with the Headrace that is installed: python -m tests.compatibility.make NUMBER"""

import contextlib
import gzip
import importlib
import itertools
import json
import os
import shutil
import socket
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from headrace.checkpoint.leases import Lease
from headrace.checkpoint.staging import Staging
from tests.compatibility import jobs
from tests.compatibility.jobs import OPTIONS
from tests.support import headrace

FIXTURES = Path(__file__).with_name("fixtures")
RECIPE = """\
# A headrace-recipe
version = 1

[run]
memory = "1GB"

[[steps]]
step = "select"
indices = "0:2"

[[steps]]
step = "slice"
start = 5
stop = 30
"""


def unpacked(generation, folder):
    """A copy to work on. The claims in it have long run out."""
    shutil.copytree(FIXTURES / generation, folder, dirs_exist_ok=True)
    for path in list(folder.rglob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    for path in folder.rglob("owner-*"):
        os.utime(path, (0, 0))
    return folder


def reports(folder):
    """Those that are only written, by their files' names."""
    job = hr.items([1, 0]).map(lambda n: 1 / n, name="invert")
    with warnings.catch_warnings(action="ignore", category=hr.HeadraceWarning):
        report = job.write_each(folder / "inverses" / "{index}", jobs.save, on_error="skip", **OPTIONS)
    report.save_trace(folder / "trace.json")
    shutil.rmtree(folder / "inverses")
    (folder / "report.json").write_text(report.to_json())
    (folder / "doctor.json").write_text(headrace("doctor", ".", "--json", "--seconds", 0, cwd=folder).stdout)
    headrace("explain", "--json", "explain.json", "--", "sleep", 0.1, cwd=folder)
    return [f"{name}.json" for name in ("trace", "report", "doctor", "explain")]


def make_blocks(folder):
    columns = {"n": range(200), "ids": [[n] * 7 for n in range(200)], "labels": [[-n] * 7 for n in range(200)]}
    pq.write_table(pa.table(columns), folder / "blocks.parquet", row_group_size=50)
    states = {}
    for name, pipeline in jobs.blocks(folder).items():
        with pipeline.loader() as loader:
            list(itertools.islice(values := iter(loader), 4))
            states[name] = {"state": loader.state_dict(), "rest": list(map(jobs.plain, values))}
        if name != "packed":
            with mock.patch.object(Lease, "release"):
                pipeline.write(folder / f"{name}.arrow", part=(0, 2), tasks=2, **OPTIONS)
    (folder / "block_states.json").write_text(json.dumps(states))


def make(folder):
    make_blocks(folder)
    for name in jobs.RECORDINGS:
        jobs.short().write(folder / name, **OPTIONS)
    jobs.records().write(folder / "rows.parquet", **OPTIONS)
    jobs.items().write_each(folder / "each" / "{index}.txt", jobs.save, **OPTIONS)
    with mock.patch.object(Lease, "release"):  # As after a kill, the claims stay.
        jobs.long().write(folder / "unfinished.bin", part=(1, 2), **OPTIONS)
        jobs.many_records().write(folder / "unfinished.arrow", part=(0, 2), tasks=2, **OPTIONS)
        with mock.patch.object(Staging, "publish", side_effect=OSError), contextlib.suppress(hr.OutputError):
            jobs.short().write(folder / "sealed.bin", **OPTIONS)
    states = {}
    for name, pipeline in jobs.pipelines().items():
        with pipeline.loader() as loader:
            loader.set_epoch(2)
            values = iter(loader)
            list(itertools.islice(values, 4))
            states[name] = {"state": loader.state_dict(), "rest": list(map(jobs.plain, values))}
    (folder / "states.json").write_text(json.dumps(states))
    (folder / "recipe.toml").write_text(RECIPE)
    for path in map(folder.joinpath, reports(folder)):
        path.write_text(path.read_text().replace(str(folder), "/data"))
    for path in [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 20_000]:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()


if __name__ == "__main__":
    # Nothing of this machine goes into them.
    importlib.import_module("headrace.filesets.job")
    socket.gethostname = lambda: "node"
    traceback.format_exception = lambda error, *_, **__: [f"{type(error).__name__}: {error}\n"]
    for module in [module for name, module in sys.modules.items() if name.startswith("headrace.")]:
        vars(module).update({name: lambda: "elsewhere" for name in ("pid_space", "boot_id") if name in vars(module)})
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch).resolve())
        shutil.copytree(scratch, FIXTURES / sys.argv[1])
