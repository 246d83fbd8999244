import fcntl
import os
import subprocess
import sys

import psutil
import pytest

from headrace.system import procfs, procfs_waits
from tests.support import started, wait_until

pytestmark = pytest.mark.skipif(not procfs.available(), reason="needs /proc")


@pytest.mark.parametrize("calls_are_shown", [True, False])
@pytest.mark.parametrize(
    ("code", "kinds"),
    [
        ("time.sleep(60)", ("sleep", "sleep")),
        ("os.read(0, 1)", ("pipe", "pipe")),
        ("pair[0].recv(1)", ("socket", "socket")),
        ("select.select([0], [], [])", ("poll", "poll")),
        ("fcntl.flock(file, fcntl.LOCK_EX)", ("flock", "flock")),
        ("threading.Event().wait()", ("lock", "futex")),
    ],
)
def test_a_wait_is_told_by_its_call_or_else_by_its_channel(tmp_path, monkeypatch, code, kinds, calls_are_shown):
    if not calls_are_shown:
        monkeypatch.setattr(procfs_waits, "_CALLS", {})
    setup = "import fcntl, os, select, socket, threading, time; pair, file = socket.socketpair(), open('lock')"
    with (tmp_path / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        command = sys.executable, "-uSc", f"{setup}; print(); {code}"
        with started(*command, cwd=tmp_path, stdin=subprocess.PIPE) as process:
            process.stdout.readline()
            interpreter = procfs.mappings(process.pid).interpreter

            def kind():
                wait = procfs_waits.wait_of(process.pid, process.pid, interpreter)
                return wait and wait.kind

            wait_until(lambda: kind() == kinds[not calls_are_shown])  # On its way there, it may wait for a page.
            assert kind() == kinds[not calls_are_shown]


def test_figures_agree_with_psutil_whatever_the_process_is_called(tmp_path):
    (tmp_path / "a) R (b").symlink_to(sys.executable)
    (tmp_path / "data.bin").write_bytes(bytes(2 << 20))
    code = "import mmap; f = open('data.bin', 'r+'); m = mmap.mmap(f.fileno(), 0); print(); input()"
    with started(tmp_path / "a) R (b", "-uSc", code, cwd=tmp_path, stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        peer, task = psutil.Process(process.pid), str(process.pid)
        wait_until(lambda: peer.status() == psutil.STATUS_SLEEPING)
        stat = procfs.stat(task)
        assert (stat.name, stat.parent, stat.user) == ("a) R (b", os.getpid(), pytest.approx(peer.cpu_times().user))
        assert procfs.traffic(task).read == peer.io_counters().read_chars
        assert sum(procfs.memory(process.pid)) == peer.memory_info().rss
        assert procfs.mappings(process.pid).data_file == str(tmp_path / "data.bin")
    assert (procfs.stat(task), procfs.schedule(task), procfs.thread_ids(process.pid)) == (None, None, [])


def test_a_file_belongs_to_the_deepest_mount():
    mounted = {"/": "ext4", "/data": "nfs4", "/data/fast": "xfs"}
    found = [procfs.mount_of(path, mounted) for path in ("/data/fast/a", "/data/faster/a", "/a")]
    assert found == ["/data/fast", "/data", "/"]
