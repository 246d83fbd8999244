"""Worker processes: every way that one can die, hang, or be unable to take a function."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import headrace as hr
from tests.support import is_running, named_shared_memory, started, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")

DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "SIGABRT": os.abort,
    "exited with code 3": lambda: os._exit(3),
}


@pytest.mark.parametrize("death", DEATHS)
def test_a_worker_that_dies_is_replaced_and_its_task_retried(tmp_path, death):
    def once(x):
        if x == 30 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            DEATHS[death]()
        return x

    loader = hr.items(range(100)).map(once, executor="process").loader()
    with pytest.warns(hr.HeadraceWarning, match=f"stage once .*{death}.*replaced"):
        assert list(loader) == list(range(100))
    assert death in str(loader.report())


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
def test_an_item_that_keeps_killing_workers_fails_alone_with_its_stage_signal_and_stack():
    def poison(x):
        return DEATHS["SIGSEGV"]() if x == 300 else x

    pipeline = (
        hr.items(range(500)).map(abs, executor="process").map(poison, executor="process").map(int, executor="process")
    )
    loader = pipeline.loader(on_error="skip")
    assert list(loader) == [x for x in range(500) if x != 300]
    (failure,) = loader.report().failures
    assert (failure.item, failure.stage, "in poison" in str(failure.error)) == (300, "poison", True)
    with pytest.raises(hr.StageError, match=r"poison failed on item 300: .*SIGSEGV"):
        list(pipeline)


def test_workers_killed_from_outside_at_random_moments_lose_nothing():
    pipeline = hr.items(range(400)).map(lambda x: (np.full(200_000, x), os.getpid()), executor="process")
    with pytest.warns(hr.HeadraceWarning, match="SIGKILL"):  # noqa: PT031
        for x, (array, pid) in enumerate(pipeline):
            assert (array == x).all()
            for worker in psutil.Process().children() if x % 50 == 10 else ():
                if worker.pid == pid:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        worker.kill()
    assert x == 399


def test_a_death_is_seen_although_a_forked_child_keeps_the_channel_open(tmp_path):
    def leave_a_child(x):
        if not (tmp_path / "child").exists():
            if child := os.fork():
                (tmp_path / "child").write_text(str(child))
                os._exit(3)
            time.sleep(1000)
        return x

    with pytest.warns(hr.HeadraceWarning, match="exited with code 3"):
        assert list(hr.items([5]).map(leave_a_child, executor="process")) == [5]
    wait_until(lambda: not is_running(int((tmp_path / "child").read_text())))


def test_a_timeout_ends_a_stuck_item_even_one_that_holds_the_gil():
    def stuck(x):
        return ctypes.PyDLL(None).sleep(1000) if x == 5 else x

    loader = hr.items(range(20)).map(stuck, timeout=1).loader(on_error="skip")
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        assert list(loader) == [x for x in range(20) if x != 5]
    (failure,) = loader.report().failures
    assert (failure.item, isinstance(failure.error, TimeoutError), "in stuck" in str(failure.error)) == (5, True, True)


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_a_stall_is_reported_with_its_stack_while_the_run_goes_on(tmp_path, executor):
    def wait_for_the_report(x):
        while x == 3 and not (tmp_path / "reported").exists():
            time.sleep(0.01)
        return x

    loader = hr.items(range(10)).map(wait_for_the_report, executor=executor).loader(stall=1)

    def reported():
        return any("in wait_for_the_report" in note.partition("\n")[2] for note in loader.report().notes)

    helper = threading.Thread(target=lambda: wait_until(reported) and (tmp_path / "reported").touch())
    helper.start()
    with pytest.warns(hr.HeadraceWarning, match="Stage wait_for_the_report has made no progress"):
        assert list(loader) == list(range(10))
    helper.join()


DRIVER = """
import ctypes, os, sys, headrace as hr
def stuck(x):
    os.write(1, b"%d\\n" % os.getpid())
    ctypes.PyDLL(None).sleep(1000)
list(hr.items(range(9)).map(stuck, executor="process", memory=1).loader(cpus=2))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_workers_that_hold_the_gil_end_with_their_driver_and_leave_no_file(number):
    with started(sys.executable, "-c", DRIVER) as driver:
        workers = [int(driver.stdout.readline()) for _ in range(2)]
        assert not any(map(named_shared_memory, [driver.pid, *workers]))
        driver.send_signal(number)
        wait_until(lambda: not any(map(is_running, workers)))
        assert driver.wait() != 0


def test_a_worker_follows_its_driver_without_the_call_that_only_linux_has():
    worker = "import os, time; from headrace.system import children, libc; libc.LINUX = None; "
    worker += "children.end_with_parent(os.getppid()); print(os.getpid(), flush=True); time.sleep(1000)"
    with started(
        sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    ) as driver:
        pid = int(driver.stdout.readline())
    wait_until(lambda: not is_running(pid))


UNGUARDED = """
import dataclasses, os, threading, time
import torch, headrace as hr
from sibling import triple

print("top")
torch.ones(500, 500) @ torch.ones(500, 500)  # OpenMP's threads now exist, and so does one of ours that holds a lock.
lock = threading.Lock()
threading.Thread(target=lambda: (lock.acquire(), time.sleep(1000)), daemon=True).start()

@dataclasses.dataclass
class Point:
    x: int
    pid: int

def closure(offset):
    return lambda x: Point(int((torch.ones(300, 300) @ torch.ones(300, 300))[0, 0]) + triple(x) + offset, os.getpid())

notebook = {"__name__": "__main__"}
exec("def cell(x): return x + 1", notebook)
points = list(hr.items(range(3)).map(notebook["cell"], executor="process").map(closure(10), executor="process"))
assert all(type(point) is Point and point.pid != os.getpid() for point in points)
print([point.x for point in points])
suspended = iter(hr.items(range(10**6)).map(abs, executor="process"))
next(suspended)
"""


def test_a_script_with_no_guard_works_with_lambdas_closures_notebook_functions_and_openmp(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "sibling.py").write_text("def triple(x): return 3 * x")
    (tmp_path / "script.py").write_text(UNGUARDED)
    with started(sys.executable, tmp_path / "script.py") as script:
        assert (*script.communicate(timeout=120), script.returncode) == ("top\n[313, 316, 319]\n", "", 0)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("items", "function", "why"),
    [
        (range(9), lambda x: (LOCK, x)[1], "its function cannot be pickled"),
        (range(9), lambda x, held=Unloadable(): x, "its function cannot be unpickled"),  # noqa: B008
        ([1, 2, LOCK, 4], lambda x: x, "its input cannot be pickled"),
        ([1, 2, Unloadable(), 4], lambda x: x, "its input cannot be unpickled"),
        (range(9), lambda x: (x for _ in "a") if x == 5 else x, "its result cannot be pickled"),
        (range(9), lambda x: Unloadable() if x == 5 else x, "its result cannot be unpickled"),
    ],
)
def test_what_cannot_be_pickled_is_refused_where_it_needs_a_process(items, function, why):
    with pytest.raises(hr.UsageError, match=f'has executor="process", but {why}.*Leave out executor='):
        list(hr.items(items).map(function, executor="process"))
    with pytest.raises(hr.UsageError, match=f"timeout, which needs a process, but {why}"):
        list(hr.items(items).map(function, timeout=60))


def test_an_error_that_cannot_be_pickled_still_arrives_with_its_words():
    def fail(x):
        raise KeyError(threading.Lock())

    with pytest.raises(hr.StageError, match=r"KeyError: <unlocked"):
        list(hr.items([1]).map(fail, executor="process"))


def test_results_do_not_disturb_the_drivers_own_classes_and_a_fork_does_not_disturb_the_run():
    code = """
import os, sys, headrace as hr
FACTOR = 1
class Result:
    def scaled(self):
        return 2 * FACTOR
for x, result in enumerate(hr.items(range(20)).map(lambda x: Result(), executor="process")):
    if x == 3 and not os.fork():
        sys.exit()
os.wait()
FACTOR = 10
print(result.scaled(), list(hr.items([]).map(str, executor="process")))"""
    forks = "ignore:This process:DeprecationWarning"  # Python 3.12 warns of any fork beside threads.
    with started(sys.executable, "-W", "error::UserWarning", "-W", forks, "-c", code) as script:
        assert script.communicate(timeout=60) == ("20 []\n", "")


def test_a_traceback_from_a_worker_names_the_users_file_and_shows_the_line():
    def divide(x):
        return 1 / x

    with pytest.raises(hr.StageError) as caught:
        list(hr.items([0]).map(divide, executor="process"))
    text = "".join(traceback.format_exception(caught.value.__cause__))
    assert f'"{__file__}", line {divide.__code__.co_firstlineno + 1}, in divide\n    return 1 / x\n' in text


def test_a_worker_that_is_stuck_while_starting_is_reported(tmp_path):
    class Model:
        def __init__(self):
            wait_until((tmp_path / "reported").exists)

        def __call__(self, x):
            return x

    loader = hr.items([1]).map(Model, executor="process").loader(stall=0.5)
    helper = threading.Thread(
        target=lambda: wait_until(lambda: loader.report().notes) and (tmp_path / "reported").touch()
    )
    helper.start()
    with pytest.warns(hr.HeadraceWarning, match="Model has made no progress on starting a worker"):
        assert list(loader) == [1]
    helper.join()


def test_the_report_repeats_a_fallback_from_shared_memory(monkeypatch):
    monkeypatch.setenv("HEADRACE_TRANSPORT", "socket")
    loader = hr.items(range(5)).map(lambda x: np.full(500_000, x), executor="process").loader()
    with pytest.warns(hr.HeadraceWarning, match="over a socket"):
        assert [array[-1] for array in loader] == list(range(5))
    assert "HEADRACE_TRANSPORT" in str(loader.report())


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: [])(0)) < 2, reason="it needs two CPUs to pin")
def test_workers_that_pin_themselves_onto_one_cpu_are_reported():
    first = min(os.sched_getaffinity(0))

    def pinned(x):
        os.sched_setaffinity(0, [first])
        time.sleep(0.05)

    loader = hr.items(range(10**6)).map(pinned, executor="process").loader(cpus=2)
    with pytest.warns(hr.HeadraceWarning, match=rf"pinned onto the same 1 CPU \({first}\)") as warned, loader:
        next(True for _ in loader if len(warned))
