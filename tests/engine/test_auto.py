"""Where `executor="auto"` puts each kind of function. Each run goes on until the choice is made, however slow.

What the tuner makes of finer differences is in test_tuner.py, on a made-up clock.
"""

import contextlib
import hashlib
import os
import sqlite3
import threading
import time

import pytest

import headrace as hr
from headrace.system.limits import cpu_limit

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(cpu_limit().amount < 2, reason="with one CPU there is little to choose"),
]
BLOCK = bytes(20_000_000)


def spin(x, turns=30_000):
    total = 0
    for number in range(turns):
        total += number
    return x


def run_until(pipeline, chosen, stage=1):
    deadline, look = time.monotonic() + 60, 0
    with pipeline.loader() as loader:
        for expected, x in enumerate(loader):
            assert x == expected
            if expected and time.monotonic() > look:  # Not often: a report holds the GIL, which disturbs the stages.
                if chosen((report := loader.report()).stages[stage]):
                    return report
                assert time.monotonic() < deadline, report
                look = time.monotonic() + 0.05
    raise AssertionError(loader.report())


def test_a_trivial_function_stays_inline():
    loader = hr.items(range(200_000)).map(lambda x: x + 1).loader()
    assert sum(loader) == 200_000 * 200_001 // 2
    stage = loader.report().stages[1]
    assert (stage.executor, "handing it over" in stage.reason, loader.report().done < 2000) == ("inline", True, True)


def test_a_function_that_releases_the_gil_gets_a_thread_for_each_cpu():
    pipeline = hr.items(range(10**9)).map(lambda x: hashlib.sha256(BLOCK) and x)
    stage = run_until(pipeline, lambda stage: stage.workers > 1).stages[1]
    assert (stage.executor, stage.workers >= cpu_limit().amount) == ("thread", True)


def test_a_function_that_holds_the_gil_gets_processes_and_a_cheap_one_follows_it():
    pipeline = hr.items(range(10**9)).map(lambda x: spin(x, 1000)).map(int)  # Many to a job, so `int` is timed in bulk.
    report = run_until(pipeline, lambda stage: stage.executor == "process", stage=2)
    assert [stage.executor for stage in report.stages] == ["inline", "process", "process"]
    assert "holds the GIL" in str(report)


def test_a_function_that_sleeps_gets_many_more_threads_than_cpus():
    pipeline = hr.items(range(10**9)).map(lambda x: time.sleep(0.05) or x)
    stage = run_until(pipeline, lambda stage: stage.workers >= 32).stages[1]
    assert (stage.executor, stage.reason.startswith("it mostly waits")) == ("thread", True)


def test_threads_are_not_piled_onto_a_lock():
    lock = threading.Lock()

    def serial(x):
        with lock:
            time.sleep(0.01)
        return x

    report = run_until(hr.items(range(10**9)).map(serial), lambda stage: "no faster" in stage.reason)
    assert report.stages[1].workers <= 8


def test_a_function_that_cannot_be_pickled_stays_on_threads_and_the_report_says_so():
    lock = threading.Lock()
    report = run_until(hr.items(range(10**9)).map(lambda x: spin(lock) and x), lambda stage: "pickled" in stage.reason)
    assert (report.stages[1].executor, "stays in this process" in str(report)) == ("thread", True)


def test_a_slow_data_set_goes_to_processes_and_never_to_threads():
    class Slow:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            assert threading.current_thread() is threading.main_thread()
            return spin(index)

    assert run_until(hr.items(Slow()), lambda stage: stage.executor == "process", stage=0).stages[0].workers > 1


def test_short_work_starts_no_process():
    assert set(hr.items(range(5)).map(lambda x: spin(os.getpid()))) == {os.getpid()}


SCALE = 1


def scaled(x):
    return spin(x) * SCALE // 10


def test_a_function_that_reads_a_setting_changed_since_import_takes_it_to_the_processes(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 10)
    run_until(hr.items(range(10**9)).map(lambda x: scaled(x)), lambda stage: stage.executor == "process")
    assert list(hr.items([3]).map(scaled, executor="process")) == [3]


def test_a_function_that_has_captured_a_connection_stays_in_the_calling_thread():
    def query(x):
        return database.execute("select ?", [spin(x)]).fetchone()[0]

    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        stage = run_until(hr.items(range(10**9)).map(query), lambda stage: "cannot be copied" in stage.reason).stages[1]
    assert stage.executor == "inline"


def test_a_function_that_computes_on_a_librarys_own_threads_is_not_taken_for_one_that_waits():
    import pyarrow as pa

    table = pa.table({"key": pa.chunked_array([range(50_000)] * 8)})
    pipeline = hr.items(range(10**9)).map(lambda x: table.group_by("key").aggregate([]) and x)
    stage = run_until(pipeline, lambda stage: stage.executor != "inline").stages[1]
    assert ("waits" in stage.reason, stage.workers <= cpu_limit().amount) == (False, True)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_function_with_a_captured_model_still_uses_every_cpu(library):
    module = pytest.importorskip(library)
    weights = module.ones((400, 400))
    model = module.nn.Linear(400, 400).eval() if library == "torch" else lambda rows: rows @ weights
    pipeline = hr.items(range(10**9)).map(lambda x: x + 0 * len(model(weights)))
    run_until(pipeline, lambda stage: stage.workers >= cpu_limit().amount)
