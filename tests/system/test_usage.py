"""What a process has used, against what it was made to do."""

import os
import sys

import pytest

from headrace.system import usage
from tests.support import started

WORK = """
import sys, time
input()
with open(sys.argv[1], "wb") as file:
    file.write(bytes(3_000_000))
end = time.process_time() + 0.2
while time.process_time() < end:
    pass
print(f"{time.process_time():9.6f}", flush=True)
input()
"""


@pytest.mark.parametrize("portable", [False, True])
def test_another_process_is_measured_until_it_has_gone(tmp_path, monkeypatch, portable):
    if portable:
        monkeypatch.setattr(usage, "_LIBC", None)
    with started(sys.executable, "-ISc", WORK, tmp_path / "file", stdin=-1) as child:
        print(file=child.stdin, flush=True)
        used = float(child.stdout.readline())
        assert usage.cpu_seconds(child.pid) == pytest.approx(used, abs=0.05)  # The portable way counts in ticks.
        assert (usage.queued_seconds(child.pid, child.pid) is None) == portable
        assert portable or usage.bytes_moved(child.pid)[1] == 3_000_010
    assert (usage.cpu_seconds(child.pid), usage.bytes_moved(child.pid)) == (None, None)
    assert usage.cpu_seconds(os.getpid()) > 0
