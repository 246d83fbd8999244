"""`write_all` takes pipelines beside recordings."""

import os

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace as hr

QUIET = {"cpus": 1, "progress": False}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_pipelines_and_recordings_are_written_together_in_parts_and_are_known_to_their_own_writes():
    samples, squares = np.arange(200, dtype=np.int16).reshape(-1, 2), hr.items(range(9)).map(lambda n: n * n)
    jobs = {"x.bin": hr.recording(samples, rate=1000), "squares.parquet": squares, "n.parquet": hr.items(range(5))}
    reports = [hr.write_all(jobs, part=(part, 2), **QUIET) for part in range(2)]
    assert ([report.finished for report in reports], len(reports[1].summary.splitlines())) == ([False, True], 3)
    assert np.fromfile("x.bin", np.int16).tolist() == list(range(200))
    assert pq.read_table("squares.parquet")["value"].to_pylist() == [n * n for n in range(9)]
    assert pq.read_table("n.parquet")["value"].to_pylist() == list(range(5))
    assert [job.write(name, **QUIET).done for name, job in jobs.items()] == [0, 0, 0]


def test_a_pipeline_that_would_harm_another_job_is_refused_before_any_is_begun():
    (numbers := hr.items(range(3))).write("in.parquet", **QUIET)
    before = sorted(os.listdir())
    for jobs, options, message in (
        ({"a.parquet": hr.records("in.parquet"), "in.parquet": numbers}, {}, "would replace the input"),
        ({"a-{shard}.arrow": numbers, "a-00001.arrow": numbers}, {}, "would both write"),
        ({"a.parquet": numbers}, {"codec": "zstd"}, "codec= is for recordings"),
    ):
        with pytest.raises(hr.HeadraceError, match=message):
            hr.write_all(jobs, overwrite=True, **options)
    assert sorted(os.listdir()) == before
