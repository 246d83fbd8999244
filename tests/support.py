"""Helpers that tests of several layers share."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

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


def tree_bytes(path):
    """Every file of an output and of its companions, by a name that does not depend on the output's own."""
    found = {}
    for top in path.parent.glob(f"{path.name}*"):
        for file in top.rglob("*") if top.is_dir() else [top]:
            if file.is_file():
                found[str(file).removeprefix(str(path))] = file.read_bytes()
    return found
