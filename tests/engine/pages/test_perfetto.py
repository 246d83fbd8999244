"""The trace, against the rules of Chrome's trace event format."""

import dataclasses
import gzip
import json

import pytest

from headrace.engine.pages.model import Lane, TimeSpan
from headrace.engine.pages.perfetto import render_trace, save_trace
from tests.engine.pages.made import HOSTILE, named, ordinary


def events_of(page, kind):
    return [event for event in json.loads(render_trace(page))["traceEvents"] if event["ph"] == kind]


def slices_of(page):
    names = {(each["name"], each["tid"]): each["args"]["name"] for each in events_of(page, "M")}
    return [
        (names["process_name", each["pid"]], names["thread_name", each["tid"]], each["name"], each["ts"], each["dur"])
        for each in events_of(page, "X")
    ]


def test_groups_are_processes_and_lanes_are_threads_in_microseconds():
    assert slices_of(ordinary()) == [
        ("python load.py", "Verdict", "serial", 0, 10_000_000),
        ("python load.py", "Verdict", "startup", 0, 2_000_000),
        ("python load.py", "Verdict", "serial", 2_000_000, 8_000_000),
        ("process 7", "main", "storage", 0, 2_000_000),
        ("process 7", "main", "busy", 2_000_000, 8_000_000),
        ("process 8", "half", "busy", 0, 10_000_000),
    ]


def test_a_counter_lasts_to_the_end_of_the_run():
    points = [(each["ts"], *each["args"].values()) for each in events_of(ordinary(), "C") if "CPU" in each["name"]]
    assert points == [(0, 0.25), (2_000_000, 1), (10_000_000, 1)]


def test_slices_of_one_thread_never_overlap():
    spans = [TimeSpan(0, 1.5, "a"), TimeSpan(1, 2, "b"), TimeSpan(2, 2, "c")]
    page = dataclasses.replace(ordinary(), lanes=[Lane("p", "t", spans)])
    assert [each[2:] for each in slices_of(page) if each[0] == "p"] == [("a", 0, 1_500_000), ("b", 1_500_000, 500_000)]


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_names_survive(name):
    assert slices_of(named(name))[-1][:3] == (name, name, name)


def test_letters_beyond_ascii_are_written_as_they_are(tmp_path):
    save_trace(named("données\udcff"), tmp_path / "trace.json")
    assert "données".encode() in (tmp_path / "trace.json").read_bytes()


def test_a_name_ending_in_gz_is_compressed(tmp_path):
    for name in ("trace.json", "trace.json.gz"):
        save_trace(ordinary(), tmp_path / name)
    assert gzip.decompress((tmp_path / "trace.json.gz").read_bytes()) == (tmp_path / "trace.json").read_bytes()
