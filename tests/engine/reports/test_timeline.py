"""The timeline keeps every amount, in its place, in bounded memory."""

import pickle
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.reports.timeline import BINS, Timeline
from headrace.engine.reports.usage import UsageSampler
from tests.support import started

times = st.floats(0, 1e5) | st.floats(0, 3)


@settings(max_examples=40)
@given(st.lists(st.tuples(times, st.floats(1e-3, 1e3), st.floats(0, 8)), max_size=10))
def test_each_bin_holds_what_overlaps_it(spells):
    timeline = Timeline()
    for start, length, rate in spells:
        timeline.add("x", start, start + length, rate * length)
    history = timeline.history(max((start + length for start, length, _ in spells), default=0) + 1)
    expected = [
        sum(rate * max(0, min(right, start + length) - max(left, start)) for start, length, rate in spells)
        for left, right in zip(history.edges, history.edges[1:], strict=False)
    ]
    assert list(history.track("x")) == pytest.approx(expected, abs=1e-6)
    assert len(expected) <= BINS


def test_a_week_takes_no_more_memory_than_a_second_and_keeps_its_peak():
    timeline, sizes = Timeline(), set()
    for time in (1, *range(60, 7 * 86400, 600)):
        timeline.add("work", time - 1, time, 1)
        timeline.reach("level", time, 9 if time == 660 else 2)
        sizes.add(len(pickle.dumps(timeline)))
    history = timeline.history(7 * 86400)
    assert len(sizes) == 1
    assert (history.total("work"), history.track("level")[:2].tolist()) == (pytest.approx(1009), [9, 2])


def test_a_workers_bytes_are_counted_once_although_its_parent_inherits_them(tmp_path):
    code = "import sys; input(); open(sys.argv[1], 'wb', 0).write(bytes(5_000_000)); print(flush=True); input()"
    timeline = Timeline()
    sampler = UsageSampler(timeline)
    with started(sys.executable, "-ISc", code, tmp_path / "file", stdin=-1) as worker:
        sampler.follow([worker.pid])
        print(file=worker.stdin, flush=True)
        worker.stdout.readline()
        sampler.sample(1)
    sampler.sample(2)
    assert timeline.history(2).total("written") == pytest.approx(5e6, rel=0.01)
