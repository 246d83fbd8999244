import multiprocessing
import os

import pytest

from headrace.errors import HeadraceWarning
from headrace.transport.channel import channel


@pytest.fixture(params=["shared-memory", "socket"])
def transport(request, monkeypatch):
    monkeypatch.setenv("HEADRACE_TRANSPORT", request.param)
    return request.param


def _opener():
    ends = []

    def make(capacity="16MB"):
        if os.environ.get("HEADRACE_TRANSPORT") != "socket":
            ends.extend(channel(capacity))
        else:
            with pytest.warns(HeadraceWarning, match="through a socket"):
                ends.extend(channel(capacity))
        return ends[-2:]

    yield make
    for end in ends:
        end.close()


@pytest.fixture
def make(transport):
    """Makes channels of each transport."""
    yield from _opener()


@pytest.fixture
def make_shared():
    yield from _opener()


@pytest.fixture
def start():
    """Starts `target(*args)` in a Process, which does not outlive the test."""
    children = []

    def start(target, *args, method="forkserver"):
        children.append(child := multiprocessing.get_context(method).Process(target=target, args=args))
        child.start()
        return child

    yield start
    for child in children:
        child.kill()
        child.join()
        child.close()
