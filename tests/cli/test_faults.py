"""Kills, full disks and memory limits, on real processes."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.checkpoint.progress import unfinished_work
from tests.recordings.made import noise, spikeglx
from tests.support import HEADRACE, headrace, python, started, tree_bytes, wait_until

STEPS = ("--bandpass", 300, 6000, "--phase-shift", "--reference", "median", "--no-progress")

# The command, with all but its first reads held up until the run is closing.
HELD_UP = """
import itertools, sys, threading
from headrace.cli.main import main
from headrace.engine.workers.local import LocalWorker
from headrace.recordings.readers.files import SampleTable as Table
reads, closing, read, interrupt = itertools.count(), threading.Event(), Table.read, LocalWorker.interrupt
Table.read = lambda *arguments: (next(reads) < 4 or closing.wait()) and read(*arguments)
LocalWorker.interrupt = lambda worker: interrupt(worker) or closing.set()
sys.exit(main())
"""


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """One second of 384 channels. Longer recordings list it many times."""
    return spikeglx(tmp_path_factory.mktemp("raw"), noise(30_000, 385, scale=30))


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # Outputs here are large.


def said(errors):
    """A file that is joined to itself overlaps, which is rightly warned of."""
    return re.sub(r"headrace: warning: Joined although .*\n", "", errors)


def assert_same_output(ours, expected):
    if ours.is_file():
        assert filecmp.cmp(ours, expected, shallow=False)
        assert filecmp.cmp(f"{ours}.sync.npy", f"{expected}.sync.npy", shallow=False)
    else:
        assert tree_bytes(ours) == tree_bytes(expected)


@pytest.mark.parametrize(
    ("name", "number"),
    [("out.bin", signal.SIGKILL), ("out.bin", signal.SIGTERM), ("out", signal.SIGINT), ("out.zarr", signal.SIGKILL)],
)
def test_resume_after_a_signal_does_only_the_rest_and_writes_identical_bytes(second, folder, name, number):
    out, inputs = folder / name, [second] * 3
    command = ("preprocess", *inputs, out, *STEPS, "--json")
    with started(sys.executable, "-c", HELD_UP, *command, "--cpus", 1) as process:
        wait_until(lambda: (work := unfinished_work(out)) and work.done)
        assert json.loads(headrace("status", out, "--json").stdout)["state"] == "running"
        assert f"process {process.pid}" in headrace(*command).stderr
        process.send_signal(number)
        errors = said(process.communicate()[1])
    if number != signal.SIGKILL:
        assert (process.returncode, errors.count("\n"), "only what is left" in errors) == (128 + number, 1, True)
    assert os.listdir(folder) == [f"{name}.partial"]
    status = json.loads(headrace("status", out, "--json").stdout)
    assert (status["state"], 0 < status["done"] < status["tasks"]) == ("unfinished", True)
    report = json.loads(headrace(*command).stdout)
    assert (report["reused"], report["done"]) == (status["done"], status["tasks"] - status["done"])
    headrace("preprocess", *inputs, folder / "unbroken" / name, *STEPS, "--no-durable")
    assert_same_output(out, folder / "unbroken" / name)


KILLED_AT_A_CALL = """
import os, sys, numpy as np, headrace as hr
def job(seed):
    return hr.recording(sys.argv[1]).slice(seed, 100)
job(0).write(os.path.join(sys.argv[2], "expected", sys.argv[3]))
for calls in range(1000):
    out = os.path.join(sys.argv[2], str(calls), sys.argv[3])
    job(1).write(out)
    if not os.fork():
        def audit(event, arguments, left=[calls]):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
                left[0] -= 1
                if left[0] < 0:
                    os._exit(9)
        sys.addaudithook(audit)
        job(0).write(out, overwrite=True)
        os._exit(0)
    survived = os.wait()[1] == 0
    if os.path.exists(out):  # The old output or the new one, whole.
        seen = hr.recording(out)
        assert np.array_equal(seen.read(), job(100 - seen.samples).read()), calls
    try:
        job(0).write(out)
    except hr.OutputError as error:
        assert "from another job" in str(error), error
        job(0).write(out, overwrite=True)
    if survived:
        print(calls)
        break
"""


@pytest.mark.parametrize("name", ["out.bin", "out"])
def test_a_kill_at_any_change_to_the_folder_leaves_a_whole_output_or_none(second, folder, name):
    calls = int(python(KILLED_AT_A_CALL, second, folder, name))
    assert calls > 10
    for attempt in range(calls + 1):
        assert tree_bytes(folder / str(attempt) / name) == tree_bytes(folder / "expected" / name), attempt


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_too_little_space_is_reported_before_the_work(second, small_disk):
    result = headrace("preprocess", second, second, small_disk / "out.bin", *STEPS)
    assert (result.returncode, os.listdir(small_disk)) == (1, [])
    assert re.fullmatch(
        r"headrace: error: Not enough space: out.bin needs 46.2 MB, and 31\.\d MB is free.*\n", said(result.stderr)
    )


def test_after_a_full_disk_the_same_command_does_only_the_rest(second, small_disk, folder_beside):
    command = ("preprocess", *[second] * 5, small_disk / "out.zarr", *STEPS, "--json")
    result = headrace(*command)
    assert (result.returncode, os.listdir(small_disk)) == (1, ["out.zarr.partial"])
    assert "No space left on device. Free some space" in result.stderr
    assert "Traceback" not in result.stderr
    subprocess.run(["mount", "-o", "remount,size=300m", small_disk], check=True)
    assert json.loads(headrace(*command).stdout)["reused"] > 0
    headrace("preprocess", *[second] * 5, folder_beside / "out.zarr", *STEPS)
    assert_same_output(small_disk / "out.zarr", folder_beside / "out.zarr")


@pytest.fixture
def folder_beside(tmp_path_factory):
    return tmp_path_factory.mktemp("beside")


def peak_from_outside(*arguments, **options):
    """The kernel's high-water mark for the process, as it last stood."""
    peak = 0
    with started(*HEADRACE, *arguments, **options) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, TypeError), open(f"/proc/{process.pid}/status") as status:
                peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) << 10)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.005)
        assert process.returncode == 0, process.stderr.read()
    return peak


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    """Empty for the first run, which so has to compile, and complete for the rest whatever other tests have run."""
    return {**os.environ, "HEADRACE_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it measures through /proc")
@pytest.mark.parametrize("name", ["out.bin", "out.zarr"])
def test_the_whole_process_stays_within_the_budget_however_long_the_recording(second, folder, own_cache, name):
    def command(seconds, memory):
        options = ("--overwrite", "--cpus", 64, "--memory", memory)
        return "preprocess", *[second] * seconds, folder / name, *STEPS, *options

    assert peak_from_outside(*command(10, "400MB"), env=own_cache) < 400e6
    least = int(re.search(r"--memory (\d+)MB", headrace(*command(20, "10MB"), env=own_cache).stderr)[1])
    short, long = (peak_from_outside(*command(seconds, f"{least}MB"), env=own_cache) for seconds in (2, 20))
    assert 0.7e6 * least < short < 1e6 * least
    assert long < short + 15e6  # For 400 MB more input. It varies by a few, with how many threads were needed.


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it measures through /proc")
def test_the_budget_of_convert_covers_the_whole_process_too(folder):
    numbers = np.random.default_rng(0).integers(0, 1 << 40, 8_000_000)
    pq.write_table(pa.table({"n": numbers}), folder / "in.parquet", row_group_size=500_000)
    command = "convert", folder / "in.parquet", folder / "out.parquet", "--memory"
    least = int(re.search(r"--memory (\d+)MB", headrace(*command, "10MB").stderr)[1])
    assert peak_from_outside(*command, f"{least}MB") < 1e6 * least
    assert np.array_equal(pq.read_table(folder / "out.parquet")["n"], numbers)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it measures through /proc")
def test_the_report_of_convert_counts_python_and_its_libraries(folder):
    code = """
import sys, headrace.api.records, headrace.tables.writing
from headrace.cli.main import main
print(next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmRSS")))
main(sys.argv[1:])"""
    pq.write_table(pa.table({"n": range(100)}), folder / "in.parquet")
    command = "convert", folder / "in.parquet", folder / "out.parquet", "--memory", "500MB", "--json"
    before, report = python(code, *command).split(maxsplit=1)
    assert int(before) <= json.loads(report)["peak_memory"] < 500e6
