"""Helpers that tests of several layers share."""

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[1]
HEADRACE = (sys.executable, "-m", "headrace")


def headrace(*arguments, **options):
    return subprocess.run([*HEADRACE, *map(str, arguments)], capture_output=True, text=True, **options)


def python(code, *arguments, **options):
    """Runs it in a fresh interpreter, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextlib.contextmanager
def started(*command, **options):
    """A process that does not outlive the block."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    """For what another process does, which offers no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def leaving_nothing():
    """Each thread and process that starts in the block has ended with it. Older ones may end at any time."""

    def living():
        return {*threading.enumerate(), *psutil.Process().children()}

    before = living()
    with pytest.MonkeyPatch.context() as patch:
        for module in ("engine.runner", "datasets.staged"):  # However slowly a worker ends, a closing run waits.
            patch.setattr(f"headrace.{module}.PATIENCE", 60)
        yield
    assert living() - before == set()


def named_shared_memory(pid):
    """What it has mapped or open in /dev/shm, where a kill would leave it. Other tests make files there too."""
    process = psutil.Process(pid)
    paths = [each.path for each in process.memory_maps()]
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(str(link.readlink()))
    return [path for path in paths if path.startswith("/dev/shm/")]


def tree_bytes(path):
    """Every file of an output and of its companions, by a name that does not depend on the output's own."""
    found = {}
    for top in path.parent.glob(f"{path.name}*"):
        for file in top.rglob("*") if top.is_dir() else [top]:
            if file.is_file():
                found[str(file).removeprefix(str(path))] = file.read_bytes()
    return found
