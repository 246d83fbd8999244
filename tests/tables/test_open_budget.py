"""Wide tables, long records and large pages are read within the budget, or refused while it still holds."""

import json
import os
import re
import sys

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.datasets.open_budget import OpenBudget
from headrace.formats.text import json_lines
from tests.formats.opening import open_text
from tests.support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc")

# Each attempt is a fork of one warm interpreter. A refused one is tried again with the budget that it named.
_ATTEMPTS = """
import json, os, re, sys, numpy as np, headrace as hr, pyarrow as pa, pyarrow.parquet as pq
from headrace.system.process import footprint
from headrace.formats.parquet import thrift
pq.write_table(pa.table({"a": [1]}), "a.parquet")
open("a.csv", "w").write("a\\n1\\n")
open("a.jsonl", "w").write('{"a": 1}')
for name in ("a.parquet", "a.csv", "a.jsonl"):
    list(hr.records(name).shuffle().batch(2))
thrift.end_of(np.frombuffer(bytes(4), np.uint8), 0, thrift.I32)
for job, megabytes in json.loads(sys.argv[1]):
    while megabytes:
        reading, writing = os.pipe()
        if not os.fork():
            open("/proc/self/clear_refs", "w").write("5")
            before, named = footprint(), 0
            try:
                for value in eval(job).loader(memory=f"{megabytes}MB"):
                    del value
            except hr.BudgetError as error:
                named = int(re.search(r'memory="(\\d+)MB"', str(error))[1])
            print(json.dumps([job, megabytes, (footprint().private_peak - before.private) / 1e6, named]), flush=True)
            os.write(writing, b"%d" % named)
            os._exit(0)
        os.close(writing)
        megabytes = int(os.read(reading, 20))
        os.wait()
"""


def images(path, rows=400, **options):
    table = pa.table({"n": range(rows), "jpeg": [os.urandom(100_000) for _ in range(rows)]})
    pq.write_table(table, path, compression="none", **options)
    return table


def test_every_attempt_keeps_to_its_budget_and_the_named_one_is_enough_in_the_end(tmp_path):
    names = [f"c{number}" for number in range(6000)]
    (tmp_path / "wide.csv").write_text(",".join(names) + "\n" + (",".join("1" * len(names)) + "\n") * 3)
    (tmp_path / "cells.csv").write_text(",".join(names[:200]) + "\n" + (",".join("1" * 200) + "\n") * 2500)
    (tmp_path / "long.csv").write_text("a,b\n1," + "x" * 12_000_000 + "\n")
    (tmp_path / "sparse.jsonl").write_text("".join(f'{{"k{number % 300}": 1}}\n' for number in range(12_000)))
    pq.write_table(pa.table(dict.fromkeys(names, pa.array([1, 2]))), tmp_path / "wide.parquet")
    tall = pa.table(dict.fromkeys(names[:1000], pa.array(range(80))))
    pyarrow.feather.write_feather(tall, tmp_path / "batches.arrow", "uncompressed", chunksize=1)
    pyarrow.feather.write_feather(pa.table({"x": [bytes(1_000_000)] * 50}), tmp_path / "packed.arrow", "zstd")
    pq.write_table(pa.table({"x": [os.urandom(300_000)] * 64}), tmp_path / "repeated.parquet")
    images(tmp_path / "page.parquet", 200)
    images(tmp_path / "groups.parquet", row_group_size=40)
    jobs = [f"hr.records('{path.name}')" for path in tmp_path.iterdir() if path.stem not in ("groups", "batches")]
    jobs += ["hr.records('batches.arrow').batch(80)", "hr.records('groups.parquet').shuffle(window=32).batch(8)"]
    printed = python(_ATTEMPTS, json.dumps([(job, 30) for job in jobs]), cwd=tmp_path)
    attempts = [json.loads(line) for line in printed.splitlines()]
    assert [attempt for attempt in attempts if attempt[2] > attempt[1]] == []
    assert sorted(job for job, _, _, named in attempts if not named) == sorted(jobs)


def test_a_write_is_refused_before_its_text_is_scanned(tmp_path):
    (tmp_path / "wide.csv").write_text(",".join(f"c{number}" for number in range(50_000)) + "\n")
    with pytest.raises(hr.BudgetError, match=r'wide.csv, which has 50,000 columns.* budget of 60 MB.*memory="\d+MB"'):
        hr.records(tmp_path / "wide.csv").write(tmp_path / "out.parquet", memory="60MB")


def test_windows_that_go_to_disk_give_the_same_rows_in_the_same_order(tmp_path):
    table = images(tmp_path / "images.parquet", 640, row_group_size=80)
    pipeline = hr.records(tmp_path / "images.parquet").shuffle(seed=1, window=64)
    with pytest.raises(hr.BudgetError) as refusal:
        pipeline.loader(memory="25MB")
    files = len(os.listdir("/proc/self/fd"))
    with pipeline.loader(memory=re.search(r'memory="(\d+MB)"', str(refusal.value))[1]) as tight:
        rows = list(tight)
        assert any("temporary files" in note for note in tight.report().notes)
    assert len(os.listdir("/proc/self/fd")) <= files
    assert rows == list(pipeline.loader(memory="2GB"))
    assert sorted(rows, key=lambda row: row["n"]) == table.to_pylist()


def test_the_index_is_the_same_under_any_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.formats.text.index.KEPT_FROM_BYTES", 1 << 40)
    (tmp_path / "a.csv").write_text("a,b\n" + "".join(f"{number},x{number}\n" for number in range(250_000)))
    tight, ample = (open_text([tmp_path / "a.csv"], None, 8, OpenBudget(limit)) for limit in (25_000_000, 1 << 40))
    assert (tight.counts, tight.sizes, tight.schema) == (ample.counts, ample.sizes, ample.schema)
    assert sum(tight.counts) == 250_000


def test_a_wide_csv_gives_every_cell_in_its_own_column(tmp_path):
    cells = np.random.default_rng(0).integers(1000, size=(3, 2500)).astype(object)
    cells[:, ::7] = [[f"a,{row}"] for row in range(3)]
    names = [f"c{number}" for number in range(2500)]
    lines = [",".join(f'"{cell}"' if isinstance(cell, str) else str(cell) for cell in row) for row in [names, *cells]]
    (tmp_path / "wide.csv").write_text("\n".join(lines))
    rows = hr.records(tmp_path / "wide.csv").loader(memory="200MB")
    assert list(rows) == [dict(zip(names, row, strict=True)) for row in cells]


def test_keys_are_counted_outside_strings_alone():
    rows = [{f"key {number % 37}": {"text": f'"{number}": {{, \\', "n": 1}} for number in range(500)]
    assert json_lines._survey_memory("\n".join(map(json.dumps, rows)).encode(), 0)[1] == 37 + 2
