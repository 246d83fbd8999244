"""The choice between direct and cached writes, on a clock of the test's own."""

import contextlib
import mmap
import os

import pytest

from headrace.storage import network_file
from headrace.storage.network_file import TRIAL_BYTES, NetworkFile, Ways

WRITE = TRIAL_BYTES // 4


class Storage:
    def __init__(self):
        self.now, self.ways = 0.0, Ways(lambda: self.now)

    def write(self, times, *, direct, cached, at_once=1):
        """Given the seconds that each way takes for one write. Returns a letter for the way of each."""
        used = ""
        for _ in range(times // at_once):
            with contextlib.ExitStack() as stack:
                for way in [stack.enter_context(self.ways.timing(WRITE, may_be_direct=True)) for _ in range(at_once)]:
                    used += "d" if way is self.ways.direct else "c"
                    self.now += direct if way is self.ways.direct else cached
            self.now += 100  # Computing, which is neither's time.
        return used


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize(("direct", "cached", "then"), [(1, 2, "d"), (2, 1, "c"), (1.1, 1, "d")])
def test_each_way_gets_a_trial_and_only_a_clearly_faster_cache_wins(direct, cached, then, at_once):
    storage = Storage()
    assert storage.write(16, direct=direct, cached=cached, at_once=at_once) == "ddddcccc" + then * 8
    assert (storage.ways.direct.rate, storage.ways.cached.rate) == pytest.approx((WRITE / direct, WRITE / cached))


def test_a_way_that_becomes_slow_is_given_up():
    storage = Storage()
    storage.write(8, direct=1, cached=2)
    assert storage.write(5, direct=6, cached=2) == "ddccc"


def test_the_bytes_are_the_same_whichever_way_each_write_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(network_file, "TRIAL_BYTES", 8192)
    data = os.urandom(10 * 4096 + 5)
    with mmap.mmap(-1, len(data)) as pages, NetworkFile(tmp_path / "file") as file:
        pages.write(data)
        with memoryview(pages) as view:
            for start in reversed(range(0, len(data), 4096)):
                file.write_at(view[start : start + 4096], start)
    assert (tmp_path / "file").read_bytes() == data
    assert file.ways.direct.written + file.ways.cached.written == len(data)
