import os
import socket

from headrace.system.peers import peer_user


def test_the_peer_is_named_only_where_the_system_tells(monkeypatch):
    near, far = socket.socketpair()
    with near, far:
        assert peer_user(near) == os.geteuid()
        monkeypatch.delattr(socket, "SO_PEERCRED")
        assert peer_user(near) is None
