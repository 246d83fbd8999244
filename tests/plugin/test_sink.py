"""The example sink, and every built-in one, keeps the protocol's promises, and a plug-in gets the rest for nothing."""

import contextlib
import copy
import os
import sqlite3
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from headrace_example.sink import SqliteSink

import headrace as hr
from headrace.cli.main import main
from headrace.extend import Sink
from headrace.extend.testing import check_sink
from headrace.recordings import jobs
from headrace.recordings.marking import MarkingSink
from headrace.tables.fragments import Fragment
from headrace.tables.writing import sink_for

QUIET = {"cpus": 1, "progress": False}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tables():
    return {str(n): pa.table({"value": [b"%d" % n, b"x"]}) for n in range(3)}


def rows_in(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT * FROM rows").fetchall()


def test_the_example_conforms_and_a_sink_that_appends_does_not():
    class Appending(Sink):
        def write(self, key, value):
            with (self.folder / self.path.name).open("a") as file:
                file.write(key)

        def commit(self, stored):
            pass

    check_sink(SqliteSink, "x.sqlite", tables)
    with pytest.raises(AssertionError, match="order of the writes"):
        check_sink(Appending, "x", tables)


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow", "x.array_record", "x.sqlite"])
def test_the_sink_of_records_conforms(name):
    def make(path):
        sink = sink_for(path)
        sink.fragments = 3
        return sink

    def fragments():
        made = {key: Fragment(pa.schema([]), None) for key in tables()}
        for key, table in tables().items():
            made[key].add(table)
            made[key].end(None, [])
        return made

    check_sink(make, name, fragments)


@pytest.mark.parametrize("name", ["x.bin", "folder", "x.zarr", "x.cbin", "x.nwb"])
def test_each_sink_of_recordings_conforms(name, monkeypatch):
    def keep(self, key, block):
        blocks[key] = type(block)(block.start, copy.deepcopy(copied(block.parts)), types.SimpleNamespace(clipped=0))
        return write(self, key, block)

    def copied(part):
        if isinstance(part, (list, tuple)):
            return list(map(copied, part))
        return part if isinstance(part, np.ndarray) else bytes(part)

    def make(path):
        sink = jobs.sink_for(recording._chain(), path, jobs.Encoding())
        sink.prepare()
        return sink

    samples, blocks, write = (np.arange(70_000 * 64) % 251).astype(np.int16).reshape(-1, 64), {}, MarkingSink.write
    recording = hr.recording(samples, rate=30_000)
    monkeypatch.setattr(MarkingSink, "write", keep)
    recording.write(name, durable=False, **QUIET)
    check_sink(make, name, lambda: blocks, lambda path: np.array_equal(hr.recording(path).read(), samples) or object())


def test_a_plug_in_gets_shuffling_resuming_parts_and_a_budget():
    def square(n):
        if n == last and os.path.exists("stop"):
            raise KeyboardInterrupt
        return {"n": n, "square": n * n}

    def write(name, **options):
        return pipeline.write(name, tasks=10, memory="300MB", **QUIET, **options)

    *_, last = hr.items(range(100)).shuffle(3)
    pipeline = hr.items(range(100)).shuffle(3).map(square, executor="inline")
    expected = [(row["n"], row["n"] ** 2) for row in pipeline]
    assert [write("parts.sqlite", part=(part, 2)).finished for part in (1, 0)] == [False, True]
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        write("resumed.sqlite")
    assert not Path("resumed.sqlite").exists()
    Path("stop").unlink()
    assert write("resumed.sqlite").reused
    assert "Already written" in write("resumed.sqlite").summary
    assert rows_in("parts.sqlite") == rows_in("resumed.sqlite") == expected != sorted(expected)


def test_a_plug_in_gets_the_command_line():
    pq.write_table(pa.table({"a": [1, 2], "b": ["x", None]}), "in.parquet")
    assert main(["convert", "in.parquet", "out.sqlite"]) == 0
    assert rows_in("out.sqlite") == [(1, "x"), (2, None)]
