"""A worker process says where it is, and comes to no harm by it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.engine.workers import stack_dump
from headrace.engine.workers.child import Child, ProcessSettings
from headrace.system import stacks
from headrace.system.limits import allowed_cpus
from tests.support import python, started, wait_until

pytestmark = pytest.mark.skipif(not stacks.readable(), reason="this Python's stacks cannot be read safely")

WORKER = """
import ctypes, sys
from headrace.engine.workers import stack_dump as whereabouts
whereabouts.answer_on(int(sys.argv[1]))
def busy():
    {}
busy()
"""


@pytest.mark.parametrize(
    ("work", "patience", "signals"),
    [
        ("print(flush=True); any(False for _ in iter(int, 1))", 60, []),
        ("ctypes.PyDLL(None).system(b'echo; read _')", 2, [signal.SIGUSR1]),
    ],
)
def test_the_signal_that_can_crash_running_code_is_kept_for_a_call_that_holds_the_gil(
    monkeypatch, work, patience, signals
):
    monkeypatch.setattr(stack_dump, "_PATIENCE", patience)
    near, far = socket.socketpair()
    far.setblocking(False)  # As after socket.setdefaulttimeout.
    sent = []
    command = sys.executable, "-c", WORKER.format(work), str(far.fileno())
    with near, far, started(*command, stdin=subprocess.PIPE, pass_fds=[far.fileno()]) as worker:
        worker.stdout.readline()
        answer = stack_dump.ask(near, worker.pid, lambda number: (sent.append(number), worker.send_signal(number)))
        assert ("in busy" in answer, sent, worker.poll()) == (True, signals, None)
        worker.kill()


def test_a_worker_that_is_only_stopped_gets_no_signal():
    near, far = socket.socketpair()
    sent, work = [], "print(flush=True); any(False for _ in iter(int, 1))"
    with (
        near,
        far,
        started(sys.executable, "-c", WORKER.format(work), str(far.fileno()), pass_fds=[far.fileno()]) as one,
    ):
        one.stdout.readline()
        one.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, one.pid, os.WSTOPPED)
        answer = stack_dump.ask(near, one.pid, sent.append)
        one.kill()
    assert ("The process is stopped" in answer, sent) == (True, [])


def child(**environment):
    return contextlib.closing(Child(ProcessSettings(False, 1, allowed_cpus(), 1 << 20, environment=environment)))


def test_threads_that_ask_at_once_each_get_one_answer_with_its_source(monkeypatch):
    """As a stall report and a timeout do."""
    monkeypatch.setattr(stack_dump, "_PATIENCE", 60)
    with child() as worker, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: worker.stack(), range(4)))
    assert [answer.count("Thread MainThread:") for answer in answers] == [1] * 4
    assert all("\n    " in answer.partition(", in main")[2] for answer in answers)


def test_asking_does_not_end_an_interpreter_that_is_still_starting(monkeypatch, tmp_path):
    monkeypatch.setattr(stack_dump, "_PATIENCE", 0.01)
    begun, asked = tmp_path / "begun", tmp_path / "asked"
    code = f"import os, time\nos.mkdir({str(begun)!r})\nwhile not os.path.exists({str(asked)!r}): time.sleep(0.01)"
    (tmp_path / "sitecustomize.py").write_text(code)
    with child(PYTHONPATH=str(tmp_path)) as worker:
        wait_until(begun.exists)
        assert worker.stack(doomed=True) == ""
        asked.touch()
        monkeypatch.setattr(stack_dump, "_PATIENCE", 60)
        assert wait_until(lambda: worker.process.poll() is not None or worker.stack())
        assert worker.process.poll() is None


def test_asking_a_dead_worker_does_not_end_a_driver_that_dies_of_sigpipe():
    code = """if True:
        import os, signal, socket
        from headrace.engine.workers import stack_dump as whereabouts
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print(repr(whereabouts.ask(socket.socketpair()[0], os.getpid(), lambda _: None, doomed=True)))
    """
    assert python(code) == "''\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="only later Pythons warn")
def test_a_stage_that_forks_is_not_warned_of_our_thread():
    code = """if True:
        import os, socket, warnings
        from headrace.engine.workers import stack_dump as whereabouts
        near, far = socket.socketpair()
        whereabouts.answer_on(far.fileno())
        with warnings.catch_warnings(record=True) as caught:
            os.fork() or os._exit(0)
        print(caught)
    """
    assert python(code) == "[]\n"
