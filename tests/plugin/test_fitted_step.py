"""The example's fitted step gets a pass over the whole recording that is parallel, resumes, and can be shared."""

import json
import os

import numpy as np
import pytest
from headrace_example.winsorize import Winsorize

import headrace as hr
from headrace.extend.testing import check_estimator, check_signal_step
from tests.recordings.made import RATE, noise, spikeglx
from tests.servers.dask import dask_client
from tests.support import HEADRACE, headrace, started, tree_bytes

DATA = noise(100_000, 130, scale=30)
BLOCKS = 13


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return spikeglx(tmp_path_factory.mktemp("raw"), DATA)


def assert_right(out):
    rows = DATA[:, :-1].astype(float)
    mean, deviation = rows.mean(axis=0), rows.std(axis=0)
    assert np.abs(hr.recording(out).read() - np.clip(rows, mean - 2 * deviation, mean + 2 * deviation)).max() < 0.501
    np.testing.assert_allclose(
        json.loads(out.with_suffix(".bin.json").read_text())["fitted"][0]["deviation"], deviation
    )
    assert not [each for each in out.parent.iterdir() if ".fit" in each.name or ".partial" in each.name]


def test_it_conforms():
    check_signal_step(Winsorize, 2)
    check_estimator(Winsorize, 2)


def test_a_broken_pass_resumes_and_gives_the_same_bytes(path, tmp_path):
    seen, limit = [], [8]

    def watch(block):
        seen.append(len(block))
        if len(seen) > limit[0]:
            raise OSError("the power has failed")
        return block

    def write(name, **options):
        seen.clear()
        return hr.recording(path).map(watch, version=1).winsorize(2).write(tmp_path / name, **options)

    with pytest.raises(hr.StageError, match="power"):
        write("out.bin", cpus=1)
    limit[0] = 1000
    tasks, resumed = write("out.bin").done, len(seen)
    assert_right(tmp_path / "out.bin")
    write("unbroken.bin")
    assert tasks < resumed < len(seen) == BLOCKS + tasks
    assert tree_bytes(tmp_path / "out.bin") == tree_bytes(tmp_path / "unbroken.bin")


def test_parts_that_run_one_after_another_fit_once(path, tmp_path):
    first = hr.recording(path).winsorize(2).write(tmp_path / "out.bin", part=(1, 2))
    assert not first.finished
    assert (
        ran := headrace("preprocess", path, tmp_path / "out.bin", "--winsorize", 2, "--part", "0/2")
    ).returncode == 0
    assert ("Fitting" in str(first), "Fitting" in ran.stdout) == (True, False)
    assert_right(tmp_path / "out.bin")


def test_parts_that_run_together_share_the_pass(path, tmp_path):
    words = (*HEADRACE, "preprocess", path, tmp_path / "out.bin", "--winsorize", 2, "--part")
    with started(*words, "0/2") as first, started(*words, "1/2") as second:
        assert [part.wait() for part in (first, second)] == [0, 0]
    assert_right(tmp_path / "out.bin")


def test_a_clusters_workers_make_the_pass(path, tmp_path):
    driver = os.getpid()

    def only_on_workers(block):
        assert os.getpid() != driver
        return block

    with dask_client(memory_limit="2GB") as client:
        hr.recording(path).map(only_on_workers, version=1).winsorize(2).write(tmp_path / "out.bin", cluster=client)
    assert_right(tmp_path / "out.bin")


def test_reading_fits_in_memory():
    (found,) = hr.recording(DATA, rate=RATE).slice(5).winsorize(2).fitted()
    np.testing.assert_allclose(found["mean"], DATA[5:].mean(axis=0))
