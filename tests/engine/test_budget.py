"""The budget over users' functions and worker processes, measured from outside."""

import contextlib
import importlib.util
import json
import sys
import time

import psutil
import pytest

from tests.support import started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc")

DRIVER = """
import dataclasses, json, sys, time, warnings, numpy as np, headrace as hr
warnings.simplefilter("ignore")
executor = sys.argv[1]

def fill(megabytes, seconds=0):
    array = np.ones(int(megabytes * 1e6), np.uint8)
    time.sleep(seconds)
    return array

def spin():
    return sum(range(400_000))

{}
print(flush=True)
input()
items = 0
for _ in loader:
    items += 1
    time.sleep(globals().get("pause", 0))
report = json.loads(loader.report().to_json())
print(json.dumps([items, report]))
"""


def anonymous_and_shared(driver):
    """Of each process. Pages that two share count half in each."""
    sizes = {}
    for each in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error):
            if each == driver or each.cmdline() != driver.cmdline():  # A child shows its parent's pages until exec.
                with open(f"/proc/{each.pid}/smaps_rollup") as lines:
                    counted = (line for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
                    sizes[each.pid] = sum(int(line.split()[1]) << 10 for line in counted)
    return sizes


def measure(code, executor):
    """By how much the process tree grew, how many items came, and the report."""
    with started(sys.executable, "-c", DRIVER.format(code), executor, stdin=-1) as driver:
        driver.stdout.readline()
        process = psutil.Process(driver.pid)
        latest = anonymous_and_shared(process)
        before = peak = sum(latest.values())
        print(file=driver.stdin, flush=True)
        while driver.poll() is None:
            # Processes are read one by one, so a single look may count what one has freed and another then taken.
            earlier, latest = latest, anonymous_and_shared(process)
            peak = max(peak, sum(min(size, earlier.get(pid, 0)) for pid, size in latest.items()))
            time.sleep(0.003)
        assert driver.stderr.read() == ""
        return peak - before, *json.loads(driver.stdout.read())


@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
def test_scratch_stays_within_the_budget_and_uses_most_of_it(executor):
    code = "loader = hr.items(range(24)).map(lambda x: fill(200, 0.15)[x], executor=executor)"
    growth, items, report = measure(f"{code}.loader(memory='700MB', cpus=8)", executor)
    assert (400e6 < growth <= 700e6, items, report["notes"][1:]) == (True, 24, [])
    assert report["peak_memory"] == pytest.approx(growth, rel=0.15)


CASES = {
    "a class with a large state": (
        """
class Model:
    def __init__(self):
        self.weights = fill(100)
    def __call__(self, x):
        return spin()
pipeline = hr.items(range(300)).map(Model, executor=executor)""",
        300,
    ),
    "a function that captures a large array": (
        "table = fill(150)\npipeline = hr.items(range(300)).map(lambda x: spin() + int(table[x]), executor=executor)",
        300,
    ),
    "a function that imports a large library, with its own peak declared": (
        """
def work(x):
    import torch
    return spin()
pipeline = hr.items(range(100)).map(work, executor=executor, memory="1MB")""",
        100,
    ),
    "one item that fans out, for a slow loop": (
        "pause = 0.01\npipeline = hr.items([100]).flat_map(range).map(lambda x: fill(10), executor=executor)",
        100,
    ),
    "cheap items and then large ones": (
        "pause = 0.0001\n"
        "pipeline = hr.items(range(3100)).map(lambda x: fill(10) if x >= 3000 else None, executor=executor)",
        3100,
    ),
    "results that keep their data in slots": (
        """
@dataclasses.dataclass(slots=True)
class Result:
    data: object
pause = 0.03
pipeline = hr.items(range(40)).map(lambda x: Result(fill(30)), executor=executor)""",
        40,
    ),
}


@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
@pytest.mark.parametrize("case", CASES)
def test_the_budget_holds_for(case, executor):
    code, expected = CASES[case]
    if "torch" in code and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    growth, items, report = measure(f"{code}\nloader = pipeline.loader(memory='400MB', cpus=8)", executor)
    imported_here = 170e6 if "torch" in code and executor == "auto" else 0  # It begins inline, and that is not counted.
    assert (growth <= 400e6 + imported_here, items) == (True, expected), (growth, report)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_an_item_beyond_the_budget_still_runs_and_is_reported_with_its_stage(executor):
    code = """
def surprise(x):
    return fill(320, 0.2)[0] if x == 10 else x
loader = hr.items(range(20)).map(surprise, executor=executor).loader(memory="150MB", cpus=1)"""
    _, items, report = measure(code, executor)
    assert (items, report["notes"][0].startswith("Stage surprise took 3")) == (20, True), report


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_scratch_that_the_heap_keeps_is_reported_too(executor):
    code = """
bytes(30_000_000)  # From now on, glibc keeps freed blocks of up to this size.
def surprise(x):
    return len(b"x" * 25_000_000) if x == 10 else x
loader = hr.items(range(20)).map(surprise, executor=executor).loader(memory="15MB")"""
    assert any(note.startswith("Stage surprise took 2") for note in measure(code, executor)[2]["notes"])


def test_scratch_that_fills_free_space_in_a_threads_heap_is_reported_too():
    code = """
import threading
bytes(30_000_000)
# It leaves a heap whose end is free and has no pages yet, and the next threads inherit those.
ready = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (len(np.empty(28_000_000, np.uint8)), ready.wait())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
def surprise(x):
    return len(b"x" * 25_000_000) if x == 10 else x
loader = hr.items(range(20)).map(surprise, executor=executor).loader(memory="15MB", cpus=1)"""
    assert any(note.startswith("Stage surprise took 2") for note in measure(code, "thread")[2]["notes"])


def test_an_instance_in_the_callers_thread_counts_against_the_budget():
    code = """
class Model:
    def __init__(self):
        self.weights = fill(60)
    def __call__(self, x):
        return x
loader = hr.items(range(20)).map(Model, executor=executor).loader(memory="30MB")"""
    assert any(
        note.startswith(("Stage Model needs 59", "Stage Model needs 6")) for note in measure(code, "inline")[2]["notes"]
    )


def test_processes_that_grow_at_their_first_item_are_reported(tmp_path):
    code = f"""
import os
def lazy(x):
    if x > 3 and not hasattr(np, "table"):  # As a library that loads something at its first use.
        open(f"{tmp_path}/{{os.getpid()}}", "w").close()
        while len(os.listdir("{tmp_path}")) < 2:
            time.sleep(0.01)
        np.table = fill(130)
    time.sleep(0.01)
loader = hr.items(range(40)).map(lazy, executor=executor).loader(memory="250MB", cpus=2)"""
    assert any(note.startswith("Stage lazy came to hold") for note in measure(code, "process")[2]["notes"])
