"""`headrace doctor`, as a user runs it."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from headrace.diagnostics.doctor import probes
from tests.support import HEADRACE, headrace, is_running, started, wait_until

WRITES = ("sequential_write", "parallel_write", "mmap_write")
READS = ("sequential_read", "random_reads", "parallel_random_reads")


PATIENT = """
import sys
from headrace.cli.main import main
from headrace.diagnostics.doctor import report as checkup
checkup.SLACK_SECONDS = 100
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def _killed_processes_are_waited_for(monkeypatch):
    monkeypatch.setattr(probes, "GRACE_SECONDS", 60)


def doctor(folder, *options, seconds=0.02, **variables):
    """It does not give up on a disk that other tests keep busy."""
    command = [sys.executable, "-c", PATIENT, "doctor", folder, "--seconds", str(seconds), *options]
    result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout) if "--json" in options else result.stdout


@pytest.fixture
def disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_it_measures_everything_and_names_the_limits_but_no_values(tmp_path):
    granted = {"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "900", "OMP_PLACES": "{0},{1}", "MY_KEY": "hush"}
    found = doctor(tmp_path, "--json", **granted)
    assert (found["format"], found["cpus"]["count"]) == ("headrace-doctor", 1)
    assert (found["memory"]["limit"], 800e6 < found["memory"]["bytes"] < 900 << 20) == ("SLURM_MEM_PER_NODE", True)
    assert sorted(cpu for node in found["numa"] for cpu in node) == sorted(os.sched_getaffinity(0))
    kind = subprocess.run(["df", "--output=fstype", tmp_path], capture_output=True, text=True).stdout.split()[1]
    assert (found["storage"]["file_system"], found["storage"]["problem"]) == (kind, None)
    assert min(found["storage"][name] for name in (*WRITES, *READS)) > 0
    assert (found["transport"]["name"], found["transport"]["bytes_per_second"] > 0) == ("shared-memory", True)
    assert [text in json.dumps(found) for text in ("OMP_PLACES is set", "{0},{1}", "hush")] == [True, False, False]
    assert os.listdir(tmp_path) == []


def test_a_folders_name_stays_text_and_a_fallback_is_said(tmp_path):
    (folder := tmp_path / "a\x1b[2J\nNote  b").mkdir()
    text = doctor(folder, seconds=0, HEADRACE_TRANSPORT="socket")
    assert r"a\x1b[2J\nNote  b: " in text
    assert "Transport  socket\n           It is not shared memory, because" in text


@pytest.mark.parametrize(("name", "why"), [("missing", "does not exist"), ("file", "is not a folder")])
def test_what_is_no_folder_is_refused(tmp_path, name, why):
    (tmp_path / "file").touch()
    result = headrace("doctor", tmp_path / name)
    assert (result.returncode, f"{name} {why}. Name the folder" in result.stderr) == (1, True)


@pytest.mark.parametrize(("state", "why"), [("rw", "too little space"), ("ro", "Read-only file system")])
def test_a_full_or_read_only_folder_is_read_from_and_left_as_it_was(disk, state, why):
    (disk / "data").write_bytes(content := os.urandom(8 << 20))
    subprocess.run(["mount", "-o", f"remount,{state}", disk], check=True)
    storage = probes.probe("storage", 0.02, 60, disk / "scratch")
    assert (why in storage["problem"], storage["read_from"]) == (True, str(disk / "data"))
    assert ([name for name in WRITES if name in storage], min(storage[name] for name in READS) > 0) == ([], True)
    assert (os.listdir(disk), (disk / "data").read_bytes() == content) == (["data"], True)


def test_a_measurement_that_overruns_is_ended_with_what_it_had_found(tmp_path):
    found = probes.probe("transport", 3600, 1)
    assert (found["problem"], "bytes_per_second" in found) == ("it had not finished after 1 s", False)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_the_middle_of_writing_leaves_no_file_and_no_process(tmp_path, how):
    def writer():
        for child in psutil.Process(command.pid).children():
            with contextlib.suppress(OSError):
                links = [os.readlink(f"/proc/{child.pid}/fd/{name}") for name in os.listdir(f"/proc/{child.pid}/fd")]
                if any(link.startswith(str(tmp_path)) and link.endswith("(deleted)") for link in links):
                    return child.pid

    with started(*HEADRACE, "doctor", tmp_path, "--seconds", 60) as command:
        pid = wait_until(writer)
        command.send_signal(how)
        assert "Traceback" not in command.communicate()[1]
    wait_until(lambda: not is_running(pid))
    assert os.listdir(tmp_path) == []
