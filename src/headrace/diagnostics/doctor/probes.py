"""Runs each measurement in a process of its own, which a hung file server or a full disk cannot turn on the command.

The process prints one line of JSON for each fact as it learns it, so a measurement that is cut short still gives some.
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

GRACE = 0.5  # Seconds for which a process that should end at once is waited for.


def probe(kind: str, seconds: float, patience: float, scratch: Path = Path()) -> dict[str, Any]:
    """`seconds` is for each figure, and `patience` for them all. Whatever goes wrong is under "problem"."""
    # With -P, a file in the present folder cannot stand in for one of our imports.
    command = [sys.executable, "-P", "-m", __name__, kind, str(seconds), str(scratch), str(os.getpid())]
    child, problem = subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True), None
    try:
        output, errors = child.communicate(timeout=patience)
        if child.returncode < 0:
            problem = f"the measurement was ended by {signal.Signals(-child.returncode).name}"
        elif child.returncode:
            problem = "the measurement failed: " + errors.decode(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", f"it had not finished after {patience:.0f} s"
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that waits for a server may not die.
            child.wait(GRACE)
        for pipe in filter(None, (child.stdout, child.stderr)):
            pipe.close()
    facts: dict[str, Any] = {}
    for line in output.split(b"\n")[:-1]:
        if line.startswith(b"{"):  # A site's start-up files may print too.
            facts |= json.loads(line)
    return {"problem": problem} | facts


def remove(scratch: Path) -> None:
    """If it is still there. A thread of ours that waited for a file server would keep us from ending."""
    command = [sys.executable, "-ISc", "import os, sys; os.unlink(sys.argv[1])", str(scratch)]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True).wait(GRACE)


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
