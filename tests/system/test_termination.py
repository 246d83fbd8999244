"""Each case is a process of its own, which signals itself."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no such signals")

START = """import ctypes, faulthandler, os, signal, threading
from headrace.system import termination
from headrace.system.termination import graceful_shutdown
termination.GRACE_SECONDS = 600
"""


def ending_of(code):
    result = subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True, timeout=300)
    return result.returncode, result.stdout.split(), result.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_cleanup_runs_through_a_second_signal_and_then_the_first_ends_the_process(name):
    code = f"""
with graceful_shutdown(), graceful_shutdown(lambda: print("forced")):
    try:
        signal.raise_signal(signal.{name})
    except Exception:
        print("swallowed")
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("recorded")
print("went on")"""
    assert ending_of(code) == (-getattr(signal, name), ["recorded"], "")


def test_a_main_thread_in_native_code_does_not_keep_the_process():
    code = """
termination.GRACE_SECONDS = 0.01
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
with graceful_shutdown(), graceful_shutdown(lambda: print("released")):
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        libc.pthread_mutex_lock(mutex)  # For ever, whatever signal comes.
    finally:
        libc.pthread_mutex_lock(mutex)  # In case the signal came first."""
    assert ending_of(code)[:2] == (-signal.SIGTERM, ["released"])


def test_the_users_handlers_stay_and_ours_go_with_the_block():
    code = """
signal.signal(signal.SIGTERM, lambda *_: print("theirs"))
faulthandler.register(signal.SIGUSR1, open(os.devnull, "w"))
def elsewhere():
    with graceful_shutdown():
        print(signal.getsignal(signal.SIGUSR2).name)
thread = threading.Thread(target=elsewhere)
thread.start()
thread.join()
with graceful_shutdown():
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGUSR1)
print(signal.getsignal(signal.SIGUSR2).name, signal.set_wakeup_fd(-1), threading.active_count())"""
    assert ending_of(code) == (0, ["SIG_DFL", "theirs", "SIG_DFL", "-1", "1"], "")


def test_a_signal_for_a_forked_child_ends_only_that_child():
    code = """
import multiprocessing
with graceful_shutdown():
    for _ in range(5):
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
        child.terminate()
        child.join()
        print(child.exitcode)
print(termination.is_shutting_down())"""
    assert ending_of(code)[:2] == (0, [*["-15"] * 5, "False"])
