"""`cpus=n` through affinity."""

import os
import threading
import time

import pytest

import headrace as hr
from headrace.engine import affinity
from headrace.system import children
from tests.filesets.stages import logged, outputs, span

ALLOWED = getattr(os, "sched_getaffinity", lambda _: set())(0)
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="it needs affinity and two CPUs")


@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
def test_a_stage_sees_as_many_cores_as_it_declares_and_the_caller_keeps_its_own(executor):
    def count(before):
        return (*before, len(os.sched_getaffinity(0)))

    pipeline = hr.items([()] * 5).map(count, cpus=1, executor=executor).map(count, cpus=2, executor=executor)
    assert set(pipeline.map(count, executor="thread")) == {(1, 2, len(ALLOWED))}
    assert os.sched_getaffinity(0) == ALLOWED


def test_jobs_at_the_same_time_have_different_cores_and_so_do_their_older_threads(tmp_path):
    class Library:
        def __init__(self):
            self.sized_at_load = len(os.sched_getaffinity(0))
            self.helper = threading.Thread(target=time.sleep, args=(99,), daemon=True)
            self.helper.start()

        def __call__(self, _):
            with span(tmp_path / "spans", cores=sorted(os.sched_getaffinity(0))):
                assert os.sched_getaffinity(self.helper.native_id) == os.sched_getaffinity(0)
                time.sleep(0.02)
            return self.sized_at_load

    pipeline = hr.items(range(30)).map(Library, cpus=1)
    pipeline.write_each(tmp_path / "out/{index}", lambda n, path: path.write_text(str(n)), cpus=2)
    assert set(outputs(tmp_path / "out").values()) == {b"1"}
    spans = logged(tmp_path / "spans")
    for one in spans:
        assert [other["cores"] for other in spans if other["start"] <= one["start"] < other["stop"]].count(
            one["cores"]
        ) == 1


def test_a_thread_that_a_pinned_stage_starts_in_this_process_is_set_free():
    stop, threads = threading.Event(), []

    def start(_):
        threads.append(threading.Thread(target=stop.wait))
        threads[-1].start()

    try:
        list(hr.items([1]).map(start, cpus=1, executor="inline"))
        assert os.sched_getaffinity(threads[0].native_id) == ALLOWED
    finally:
        stop.set()


def test_leases_fill_whole_cores_of_their_node_before_second_hardware_threads(monkeypatch):
    monkeypatch.setattr(affinity, "siblings_of", lambda cpu: {cpu ^ 1})
    ledger, node = affinity.Cores(), frozenset(range(108, 116))
    ledger.allowed = frozenset(range(100, 116))
    with ledger.lease(4, node, frozenset()) as first, ledger.lease(4, node, frozenset()) as second:
        assert (len({cpu // 2 for cpu in first}), first | second) == (4, node)
        with ledger.lease(99, node, frozenset()) as everything:
            assert everything == ledger.allowed


def test_without_affinity_the_report_says_so(monkeypatch):
    monkeypatch.setattr(children, "CAN_PIN", False)
    with hr.items([0]).map(os.sched_getaffinity, cpus=1, executor="inline").loader() as loader:
        assert (list(loader), "no CPU affinity" in str(loader.report())) == ([ALLOWED], True)
