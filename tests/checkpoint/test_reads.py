"""Which files and variables count as read by a function, and when they count as changed."""

import glob
import json
import os
import pickle
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.checkpoint.fingerprints.read_log import ReadLog
from headrace.engine.reads import ReadRecorder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log_of(function, **options):
    """Runs it, and returns the log that a rerun would load."""
    log, recorder = ReadLog(**options), ReadRecorder()
    log.add((code := CodeIdentity(function)).reads)
    with recorder.recording():
        function()
    log.add(recorder.take())
    code.settle()
    (stored := ReadLog(**options)).load(json.loads(json.dumps(log.entries)))
    return stored


def name():
    """No constant of the code spells it."""
    return "DATA_BIN".lower().replace("_", ".")


def on_a_thread():
    (thread := threading.Thread(target=lambda: Path(name()).read_bytes())).start()
    thread.join()


@pytest.mark.parametrize(
    "function",
    [
        lambda: Path(name()).read_bytes(),
        lambda: np.fromfile(name()),
        lambda: np.memmap(name()),
        lambda: pq.read_table(name()),
        lambda: pa.OSFile(str(Path(name()))).close(),
        lambda: subprocess.run([sys.executable, "-S", "-c", "", name()]),
        lambda: sqlite3.connect(name()).close(),
        lambda: pa.OSFile(os.path.join(".", name())).close(),
        lambda: os.path.getsize(name()),
        on_a_thread,
    ],
)
def test_a_file_counts_however_it_is_opened(function):
    pq.write_table(pa.table({"x": [1]}), "data.bin")
    log = log_of(function)
    pq.write_table(pa.table({"x": [1]}), "data.bin")
    assert log.changed() is None
    before = os.stat("data.bin")
    pq.write_table(pa.table({"x": [2]}), "data.bin")
    os.utime("data.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "data.bin" in log.changed()


def open_in_vain():
    with pytest.raises(FileNotFoundError):
        Path(name()).read_text()


@pytest.mark.parametrize("function", [open_in_vain, lambda: Path(name()).exists(), lambda: os.path.isfile(name())])
def test_a_file_that_was_looked_for_in_vain_counts_once_it_exists(function):
    log = log_of(function)
    assert log.changed() is None
    Path("data.bin").write_text("1")
    assert log.changed()


@pytest.mark.parametrize("function", [lambda: glob.glob("*.csv"), lambda: list(Path().rglob("*.csv"))])
def test_a_pattern_counts_by_what_it_matches(function):
    log = log_of(function)
    Path("a.log").touch()
    assert log.changed() is None
    Path("a.csv").touch()
    assert "*.csv" in log.changed()


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_zarr_array_counts_by_its_chunks(is_captured):
    zarr = pytest.importorskip("zarr")
    array = zarr.create_array(name(), data=np.ones(4))
    log = log_of((lambda: array[0]) if is_captured else lambda: zarr.open(name(), mode="r")[0])
    assert log.changed() is None
    array[:] = [1, 2, 3, 4]
    assert "data.bin" in log.changed()


def test_a_zarr_array_that_the_function_fills_does_not_count():
    array = pytest.importorskip("zarr").create_array("store", shape=4, dtype="int32")
    assert log_of(lambda: array.__setitem__(0, 1)).changed() is None


def test_a_pool_of_threads_that_outlives_a_job_is_watched_in_the_next():
    Path("data.bin").write_text("1")
    with ThreadPoolExecutor(1) as pool:
        logs = [log_of(lambda: pool.submit(lambda: Path(name()).read_text()).result()) for _ in range(2)]
    Path("data.bin").write_text("2")
    assert all(log.changed() for log in logs)


def test_a_variable_is_stored_as_a_digest_and_named_when_it_changes(monkeypatch):
    monkeypatch.setenv("TOKEN", "open sesame")
    log = log_of(lambda: os.getenv("token".upper()))
    assert log.changed() is None
    assert "sesame" not in str(log.entries)
    monkeypatch.delenv("TOKEN")
    assert "variable TOKEN" in log.changed()


@pytest.mark.parametrize(
    "function",
    [
        lambda: dict(os.environ)["MY_SCALE"],
        lambda: [value for key, value in os.environ.items() if key.startswith("MY_")],
        lambda: os.environb[b"MY_SCALE"],
        lambda: subprocess.run("test $MY_SCALE", shell=True),
    ],
)
def test_a_variable_counts_however_it_is_reached(monkeypatch, function):
    monkeypatch.setenv("MY_SCALE", "1")
    log = log_of(function)
    monkeypatch.setenv("OTHER", "1")
    assert log.changed() is None
    monkeypatch.setenv("MY_SCALE", "2")
    assert "variable MY_" in log.changed()


def test_text_that_names_no_file_is_not_stored():
    address = "https://me:secret@example.org/data.bin"
    assert not log_of(lambda: address + "key/abc.def").entries


def test_where_a_job_runs_and_what_libraries_look_up_do_not_count():
    def function():
        os.environ.get("SLURM_JOB_ID"), os.getenv("CUDA_VISIBLE_DEVICES"), {**os.environ}, os.environ.copy()
        os.path.expanduser("~x"), Path(np.__file__).read_bytes(), os.listdir(os.path.dirname(np.__file__))
        Path(__file__).resolve()
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "x").write_text("1"), Path(scratch, "x").read_text(), os.listdir(scratch)

    assert log_of(function).entries == {}


def test_the_functions_own_files_and_the_scripts_log_do_not_count():
    own, settings = Path("own.txt"), {"log": "job.log", "report": "report.json", "n": 1}
    Path("report.json").write_text("{}")
    with open("job.log", "a"):
        log = log_of(lambda: own.write_text(str(settings["n"])) and own.read_text() and settings["log"])
    for each in ("own.txt", "job.log", "report.json"):
        Path(each).write_text("later")
    assert log.changed() is None


def test_inputs_and_outputs_are_left_to_the_job():
    Path("data.bin").write_text("1"), Path("out").write_text("1")
    log = log_of(lambda: Path(name()).read_text(), inputs=["data.bin"], is_output=lambda path: path.endswith("out"))
    assert log.entries == {}


def test_a_file_that_changes_during_a_run_matches_neither_of_its_versions():
    log, recorder = ReadLog(), ReadRecorder()
    for text in ("1", "22"):
        Path("data.bin").write_text(text)
        with recorder.recording():
            Path("data.bin").read_text()
        log.add(recorder.take())
    assert log.changed()


def test_a_file_that_a_cache_hides_from_a_second_job_counts_for_that_too():
    Path("data.bin").write_text("1")
    cache = {}

    def function():
        return cache.get("text") or cache.setdefault("text", Path(name()).read_text())

    log_of(function)
    second = log_of(function)
    assert second.changed() is None
    Path("data.bin").write_text("2")
    assert second.changed()


def test_only_the_users_code_on_the_recording_thread_is_watched():
    Path("a").write_text("1"), Path("b").write_text("1"), Path("c").write_text("1")
    go, recorder = threading.Event(), ReadRecorder()
    (other := threading.Thread(target=lambda: go.wait() and Path("c").read_text())).start()
    Path("a").read_text()
    with recorder.recording():
        Path("b").read_text()
        go.set()
        other.join()
    assert list(recorder.take()) == ["file:b"]


def test_hooked_functions_still_pickle():
    log_of(lambda: None)
    for function in (os.fspath, os.path.join, os.path.exists, Path.exists):
        assert pickle.loads(pickle.dumps(function)) is function
