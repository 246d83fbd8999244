"""Runs each measurement in a process of its own, so that a hung file server or a full disk cannot stop the command.

The process prints one line of JSON for each figure as it learns it, so a measurement that is cut short still gives
some.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from headrace.system.children import end_with_parent

GRACE_SECONDS = 0.5  # How long a process that should end at once is waited for.


def probe(kind: str, seconds: float, timeout: float, scratch: Path = Path()) -> dict[str, Any]:
    """Run one kind of measurement, and return its figures. Whatever went wrong is under "problem".

    `seconds` is the time for each figure, and `timeout` the time for them all.
    """
    # With -P, a file in the present folder cannot stand in for one of our imports.
    command = [sys.executable, "-P", "-m", __name__, kind, str(seconds), str(scratch), str(os.getpid())]
    child, problem = subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True), None
    try:
        output, errors = child.communicate(timeout=timeout)
        if child.returncode < 0:
            problem = f"the measurement was ended by {signal.Signals(-child.returncode).name}"
        elif child.returncode:
            problem = "the measurement failed: " + errors.decode(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", f"it had not finished after {timeout:.0f} s"
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that waits for a server may not die.
            child.wait(GRACE_SECONDS)
        for pipe in filter(None, (child.stdout, child.stderr)):
            pipe.close()
    facts: dict[str, Any] = {}
    for line in output.split(b"\n")[:-1]:
        if line.startswith(b"{"):  # A site's start-up files may print too.
            facts |= json.loads(line)
    return {"problem": problem} | facts


def remove(scratch: Path) -> None:
    """Remove the scratch file from another process. A thread that waited for a file server would keep ours alive."""
    command = [sys.executable, "-ISc", "import os, sys; os.unlink(sys.argv[1])", str(scratch)]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True).wait(
            GRACE_SECONDS
        )


def _main(kind: str, seconds: str, scratch: str, parent: str) -> None:
    end_with_parent(int(parent))
    if kind == "storage":
        from headrace.diagnostics.doctor.storage import measure_storage

        facts = measure_storage(Path(scratch), float(seconds))
    else:
        from headrace.diagnostics.doctor.transport import measure_transport

        facts = measure_transport(float(seconds))
    for fact in facts:
        print(json.dumps(fact), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
