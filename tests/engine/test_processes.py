"""Worker processes: every way that one can die, hang, or be unable to take a function."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import headrace as hr
from tests.support import is_running, python, started, wait_until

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
    loader, random = (
        hr.items(range(400)).map(lambda x: np.full(200_000, x), executor="process").loader(),
        np.random.default_rng(0),
    )
    with pytest.warns(hr.HeadraceWarning, match="SIGKILL"):  # noqa: PT031
        for x, array in enumerate(loader):
            assert (array == x).all()
            if x % 50 == 10:
                with contextlib.suppress(psutil.NoSuchProcess, ValueError):
                    workers = [child for child in psutil.Process().children() if "worker_main" in str(child.cmdline())]
                    workers[random.integers(len(workers))].kill()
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

    loader = hr.items(range(10)).map(wait_for_the_report, executor=executor).loader(stall=0.3)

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
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(1000)
list(hr.items(range(9)).map(stuck, executor="process", memory=1).loader(cpus=2))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_workers_are_gone_within_two_seconds_of_their_driver(number):
    shared = set(os.listdir("/dev/shm"))
    with started(sys.executable, "-c", DRIVER) as driver:
        workers = [int(driver.stdout.readline()) for _ in range(2)]
        driver.send_signal(number)
        wait_until(lambda: not any(map(is_running, workers)), seconds=2)
        assert driver.wait(5) != 0
    assert set(os.listdir("/dev/shm")) <= shared


def test_a_worker_follows_its_driver_without_the_call_that_only_linux_has():
    worker = "import os, time; from headrace.host import children, storage; storage.LIBC = None; "
    worker += "children.end_with_parent(os.getppid()); print(os.getpid(), flush=True); time.sleep(1000)"
    with started(
        sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    ) as driver:
        pid = int(driver.stdout.readline())
    wait_until(lambda: not is_running(pid), seconds=2)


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
def test_what_cannot_be_pickled_stays_on_threads_and_the_report_says_so(items, function, why):
    loader = hr.items(items).map(function, executor="process").loader()
    with pytest.warns(hr.HeadraceWarning, match=why):
        assert list(map(type, loader)) == [type(function(x)) for x in items]
    stage = loader.report().stages[1]
    assert (stage.executor, stage.reason.startswith(why)) == ("thread", True)
    with pytest.raises(hr.UsageError, match=f"timeout, which needs a process, but {why}"):
        list(hr.items(items).map(function, timeout=60))


def test_an_error_that_cannot_be_pickled_still_arrives_with_its_words():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def fail(x):
        raise Odd(x, 2)

    with pytest.raises(hr.StageError, match="Odd: 1 and 2"):
        list(hr.items([1]).map(fail, executor="process"))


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

    with pytest.warns(hr.HeadraceWarning, match=rf"pinned onto the same 1 CPU \({first}\)"):
        list(hr.items(range(40)).map(pinned, executor="process").loader(cpus=2))


SCRATCH = """
import json, sys, time, warnings, numpy as np, headrace as hr
def heavy(x):
    scratch = np.ones(25_000_000)
    started = time.time()
    time.sleep(0.15)
    return started, time.time(), scratch[x]
warnings.filterwarnings("ignore", "cpus=")
loader = hr.items(range(24)).map(heavy, executor=sys.argv[1]).loader(memory="700MB", cpus=8)
print(flush=True)
input()
spans = list(loader)
print(json.dumps([max(sum(a <= t < b for a, b, _ in spans) for t, _, _ in spans), loader.report().peak_memory]))
"""


def anonymous_and_shared(process):
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(OSError), open(f"/proc/{each.pid}/status") as status:
            total += sum(int(line.split()[1]) << 10 for line in status if line.startswith(("RssAnon", "RssShmem")))
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc")
@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
def test_the_process_tree_stays_within_the_budget_measured_from_outside(executor):
    with started(sys.executable, "-c", SCRATCH, executor, stdin=-1) as driver:
        driver.stdout.readline()
        process = psutil.Process(driver.pid)
        before = peak = anonymous_and_shared(process)
        print(file=driver.stdin, flush=True)
        while driver.poll() is None:
            peak = max(peak, anonymous_and_shared(process))
            time.sleep(0.003)
        assert driver.stderr.read() == ""
        at_once, reported = json.loads(driver.stdout.read())
    assert 400e6 < peak - before <= 700e6
    assert at_once in (2, 3)
    assert reported == pytest.approx(peak - before, rel=0.15)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_an_item_beyond_the_budget_still_runs_and_is_reported_with_its_stage(executor):
    code = f"""
import time, warnings, numpy as np, headrace as hr
def surprise(x):
    scratch = np.ones(40_000_000 if x == 10 else 1)
    time.sleep(0.2 * (x == 10))
    return x
warnings.simplefilter("ignore")
loader = hr.items(range(20)).map(surprise, executor="{executor}").loader(memory="150MB")
assert list(loader) == list(range(20))
print(loader.report().notes)"""
    assert "Stage surprise took 3" in python(code)
