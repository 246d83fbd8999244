"""A block frees the device that it was lent, whichever that is. A small model of CuPy stands in for two devices."""

import contextlib
import sys
import types

import pytest

from headrace.engine.workers import cuda


class TwoDevices:
    """Has CuPy's rule: waiting and freeing concern only the current device."""

    def __init__(self):
        self.current, self.cached, self.busy = 0, set(), set()
        runtime = types.SimpleNamespace(getDeviceCount=lambda: 2)
        self.cuda = types.SimpleNamespace(is_available=lambda: True, runtime=runtime, Device=self.device)
        self.__spec__ = None

    def device(self, index=None):
        if index is None:
            return types.SimpleNamespace(synchronize=lambda: self.busy.discard(self.current))
        return self.switched(index)

    @contextlib.contextmanager
    def switched(self, index):
        before, self.current = self.current, range(2)[index]
        yield
        self.current = before

    def get_default_memory_pool(self):
        return types.SimpleNamespace(free_all_blocks=lambda: self.cached.discard(self.current))

    def compute(self):
        self.cached.add(self.current)
        self.busy.add(self.current)


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setattr(cuda, "_borrowed", set())
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delitem(sys.modules, "cupy.fft", raising=False)
    monkeypatch.setitem(sys.modules, "cupy", cupy := TwoDevices())
    return cupy


def test_the_lent_device_is_current_within_the_block_and_free_after_it(cupy):
    with cuda.using(1):
        cupy.compute()
        assert cupy.busy == {1}
    assert (cupy.current, cupy.busy, cupy.cached) == (0, set(), set())


def test_it_is_freed_when_cupy_is_first_imported_within_the_block(cupy):
    del sys.modules["cupy"]
    with cuda.using(1):
        sys.modules["cupy"] = cupy
        with cupy.cuda.Device(1):
            cupy.compute()
    assert (cupy.busy, cupy.cached) == (set(), set())


def test_what_outlived_the_block_is_freed_on_the_lent_device_when_the_job_ends(cupy):
    with cuda.using(1):
        pass
    cupy.cached.add(1)
    cuda.empty_cache()
    assert cupy.cached == set()
