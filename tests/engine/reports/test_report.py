"""Reports on real runs."""

import base64
import contextlib
import gzip
import itertools
import json
import pickle
import re
import threading
import time

import psutil
import pytest

import headrace as hr
from tests.engine.pages.browser import CHROMIUM, browser
from tests.engine.pages.made import HOSTILE
from tests.support import wait_until


def report_on(pipeline, step=lambda: None, **options):
    with pipeline.loader(**options) as loader:
        for _ in loader:
            step()
        return loader.report()


def nap(x):
    time.sleep(0.1)  # Far longer than it takes to be woken, or to hand an item over.
    return x


def burn(x):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
    return x


def counters(report, folder, name):
    """Each value with the seconds for which it held."""
    report.save_trace(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    points = [(each["ts"] / 1e6, *each["args"].values()) for each in events if each["name"] == name]
    return [(value, stop - start) for (start, value), (stop, _) in itertools.pairwise(points)]


@pytest.mark.alone
def test_a_stage_that_sleeps_is_the_verdict_and_its_neighbours_wait_for_it():
    pipeline = hr.items(range(20)).map(abs, name="before").map(nap, executor="thread").map(abs, name="after")
    report = report_on(pipeline, cpus=2)
    _, before, slow, after = report.stages
    assert (report.verdict.cause, report.verdict.where) == ("waiting", "nap"), report
    assert slow.busy >= 20 * 0.1 / 2
    assert (before.blocked > 5 * before.starved, after.starved > 5 * after.blocked) == (True, True), report


@pytest.mark.alone
@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_a_batch_that_waits_for_a_slow_filter_is_starved_not_busy(executor):
    pipeline = hr.items(range(12)).map(nap, executor=executor).filter(bool).batch(4).map(len)
    report = report_on(pipeline, cpus=2)
    assert report.verdict.where == "nap", str(report)
    assert max(stage.busy for stage in report.stages[2:]) < 0.3 * report.stages[1].busy, str(report)


def test_a_slow_loop_is_the_verdict():
    pipeline = hr.items([5_000_000] * 6).map(bytes, executor="inline")  # So large that they come one by one.
    report = report_on(pipeline, lambda: nap(0))
    assert (report.verdict.cause, report.stages[1].blocked > 0.5 * report.seconds) == ("consumer", True), report


def test_a_loop_that_asks_or_leaves_in_the_middle_of_a_task_is_counted_whole():
    with hr.items(range(10**9)).map(abs, executor="inline").loader() as loader:
        for x in loader:
            if x == 100:
                time.sleep(1)
                during = loader.report()
                break
    assert [report.verdict.cause for report in (during, loader.report())] == ["consumer"] * 2


@pytest.mark.alone
def test_threads_that_hold_the_gil_are_the_verdict():
    began, used = time.perf_counter(), time.process_time()
    report = report_on(hr.items(range(80)).map(burn, executor="thread", cpus=1), cpus=2)  # Each on a core of its own.
    if time.process_time() - used < 0.85 * (time.perf_counter() - began):
        pytest.skip("the machine did not give the run one whole CPU, and then that is rightly the verdict")
    assert (report.verdict.cause, report.verdict.where) == ("gil", "burn"), str(report)


def used_with_children():
    """CPU seconds, and bytes read."""
    cpu = read = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with contextlib.suppress(psutil.Error):
            traffic = process.io_counters()
            cpu, read = cpu + sum(process.cpu_times()[:2]), read + traffic.read_chars + traffic.read_bytes
    return cpu, read


def test_the_plots_add_up_to_what_workers_used_in_each_pass(tmp_path):
    (tmp_path / "data").write_bytes(bytes(1_000_000))
    pipeline = hr.items(range(60)).map(lambda x: burn(len((tmp_path / "data").read_bytes())), executor="process")
    with pipeline.loader(cpus=2) as loader:
        for _ in range(2):
            before = used_with_children()
            assert list(loader) == [1_000_000] * 60
        report = loader.report()
        most_cpu, most_read = (now - then for now, then in zip(used_with_children(), before, strict=True))
    cpu, read = (sum(a * b for a, b in counters(report, tmp_path, name)) for name in ("CPU: in use", "I/O: read"))
    assert (0.35 < cpu < most_cpu + 0.1, 35e6 < read < 1.05 * most_read) == (True, True), (cpu, read)


def test_json_keeps_its_fields_and_a_report_can_be_pickled(tmp_path):
    report = report_on(hr.items(range(10)).map(abs))
    fields = json.loads(report.to_json())
    earlier = "format version seconds done reused failures peak_memory budget cpus stages verdict notes clipped summary"
    assert list(fields)[:17] == [*earlier.split(), "findings", "gains", "gpu_idle"]
    assert list(fields["verdict"]) == ["cause", "where", "evidence", "advice", "speedup"]
    assert list(fields["gains"][0]) == ["resource", "amount", "speedup"]
    copy = pickle.loads(pickle.dumps(report))
    for each, name in ((report, "a.html"), (copy, "b.html")):
        each.save_html(tmp_path / name)
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "b.html").read_bytes()


def test_a_report_holds_nothing_from_the_environment(tmp_path, monkeypatch):
    for name in ("API_TOKEN", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "OMP_PLACES_NOTE"):
        monkeypatch.setenv(name, "hush-hush")
    report = report_on(hr.items(range(4)).map(abs, executor="process"))
    report.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    trace = gzip.decompress(base64.b64decode(re.search(r'base64,([^"]+)', page)[1])).decode()
    assert ["hush" in text for text in (page, trace, report.to_json(), str(report))] == [False] * 4


def test_reporting_starts_no_thread_and_works_before_and_during_a_run(tmp_path):
    before, stop, seen = set(threading.enumerate()), threading.Event(), []
    with hr.items(range(10**9)).map(abs).loader() as loader:
        loader.report().save_html(tmp_path / "page.html")
        assert "Nothing ran" in (tmp_path / "page.html").read_text()
        assert set(threading.enumerate()) <= before

        def watch():
            wait_until(lambda: seen.append(loader.report().done) or len(set(seen)) > 5)
            stop.set()

        (watcher := threading.Thread(target=watch)).start()
        next(x for x in loader if stop.is_set() or not watcher.is_alive())
        watcher.join()
    assert (stop.is_set(), seen) == (True, sorted(seen))


@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")
def test_the_page_of_a_real_run_opens_with_hostile_names_as_text(tmp_path):
    def fail(x):
        if nap(x) == 3:
            raise ValueError(HOSTILE[1])

    with pytest.warns(hr.HeadraceWarning, match="Skipped"):
        report = report_on(hr.items(range(5)).map(fail, name=HOSTILE[0]), on_error="skip")
    report.save_html(tmp_path / "page.html")
    with browser(tmp_path / "profile") as tab:
        tab.open((tmp_path / "page.html").as_uri())
        assert tab.texts(".lane span") == ["items", HOSTILE[0], "your loop", "this process"]
        assert tab.texts(".plot b") == ["CPU", "Memory", "I/O"]
        assert (tab.texts("td")[-1], tab.problems()) == (f"ValueError: {HOSTILE[1]}", [])
