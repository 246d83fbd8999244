"""Processes that were started separately."""

import fcntl
import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from headrace.errors import HeadraceError, HeadraceWarning, UsageError
from headrace.transport.rendezvous import connect, listen, peer_user
from tests.support import wait_until
from tests.transport.children import run_script

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def open_path():
    """A path in a folder that every user may write to."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder, "s")


def listening(pool, path):
    def answers():
        assert not future.done(), future.result()
        with socket.socket(socket.AF_UNIX) as caller:
            return caller.connect_ex(str(path)) == 0

    future = pool.submit(listen, path, timeout=60)
    wait_until(answers)
    return future


def check_they_meet(path, future):
    with connect(path) as sender, future.result() as receiver:
        sender.send("hello")
        assert receiver.recv() == "hello"
    assert not path.exists()


def test_separate_processes_share_memory_and_leave_no_file(tmp_path, pool):
    path = tmp_path / ("deep" * 30) / "s"
    path.parent.mkdir()
    script = f"""
        import numpy as np
        from headrace.transport.rendezvous import connect
        with connect({str(path)!r}, "8MB") as sender:
            sender.send(np.arange(1_000_000))
    """
    done = pool.submit(run_script, script)
    with listen(path, timeout=30) as receiver:
        assert (receiver.transport, os.listdir(path.parent)) == ("shared-memory", [])
        np.testing.assert_array_equal(list(receiver), [np.arange(1_000_000)])
    done.result()


def test_both_sides_warn_of_a_fallback(tmp_path, pool, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.warns(HeadraceWarning, match="only Linux") as caught:
        check_they_meet(tmp_path / "s", listening(pool, tmp_path / "s"))
    assert len(caught) == 2


def test_waiting_for_nobody_times_out(tmp_path):
    for wait in (listen, connect):
        with pytest.raises(TimeoutError, match=str(tmp_path)):
            wait(tmp_path / "s", timeout=0.02)
    assert not os.listdir(tmp_path)


def test_the_socket_of_a_killed_listener_is_replaced(open_path, pool):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(open_path))
    check_they_meet(open_path, pool.submit(listen, open_path, timeout=20))


def test_a_second_listener_is_refused_and_does_not_disturb_the_first(tmp_path, pool):
    first = listening(pool, tmp_path / "s")
    with pytest.raises(HeadraceError, match="Another process is listening"):
        listen(tmp_path / "s", timeout=1)
    check_they_meet(tmp_path / "s", first)


def test_of_two_listeners_that_start_together_one_is_refused(tmp_path, pool, monkeypatch):
    chmod, flock, tries, second = Path.chmod, fcntl.flock, [], []

    def between_bind_and_listen(path, mode):
        monkeypatch.setattr(Path, "chmod", chmod)
        monkeypatch.setattr(fcntl, "flock", lambda *given: (tries.append(given), flock(*given)))
        second.append(pool.submit(listen, path, timeout=5))
        wait_until(lambda: len(tries) > 1 or second[0].done())
        chmod(path, mode)

    monkeypatch.setattr("headrace.transport.rendezvous._LOCK_SECONDS", 60)
    monkeypatch.setattr(Path, "chmod", between_bind_and_listen)
    first = pool.submit(listen, tmp_path / "s", timeout=60)
    with pytest.raises(HeadraceError, match="Another process is listening"):
        wait_until(lambda: second)[0].result()
    check_they_meet(tmp_path / "s", first)


def test_only_one_of_two_senders_is_admitted_and_the_other_waits_for_the_next_listener(tmp_path, pool):
    def send(word):
        with connect(tmp_path / "s") as sender:
            sender.send(word)

    first = listening(pool, tmp_path / "s")
    sent = pool.map(send, "ab")
    with first.result() as one, listen(tmp_path / "s", timeout=60) as other:
        assert sorted([list(one), list(other)]) == [["a"], ["b"]]
    assert list(sent) == [None, None]


def test_a_bad_path_is_refused_and_a_file_is_never_replaced(tmp_path):
    (notes := tmp_path / "notes").write_text("keep")
    for call in (listen, connect):
        with pytest.raises(UsageError, match="not a socket"):
            call(notes)
        with pytest.raises(UsageError, match="path is 8000"):
            call(8000)
    with pytest.raises(HeadraceError, match="Cannot listen"):
        listen(tmp_path / "missing" / "s")
    assert notes.read_text() == "keep"


@needs_root
def test_another_user_is_refused_even_if_the_file_would_admit_them(open_path, pool):
    script = f"""
        import os, socket
        os.setuid({NOBODY})
        with socket.socket(socket.AF_UNIX) as connection:
            print(os.strerror(connection.connect_ex({str(open_path)!r})) == "Success" and connection.recv(1))
    """
    future = listening(pool, open_path)
    assert run_script(script) == "False"
    open_path.chmod(0o666)
    with pytest.warns(HeadraceWarning, match=f"from user {NOBODY}"):
        assert run_script(script) == "b''"
    check_they_meet(open_path, future)


@needs_root
def test_the_socket_of_another_user_is_neither_joined_nor_replaced(open_path):
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(open_path))
    os.chown(open_path, NOBODY, NOBODY)
    for call in (listen, connect):
        with pytest.raises(HeadraceError, match=f"belongs to user {NOBODY}"):
            call(open_path, timeout=1)


def test_the_peer_is_named_only_where_the_system_tells(monkeypatch):
    near, far = socket.socketpair()
    with near, far:
        assert peer_user(near) == os.geteuid()
        monkeypatch.delattr(socket, "SO_PEERCRED")
        assert peer_user(near) is None
