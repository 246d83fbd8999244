import os

import pytest

from headrace.host import shared_memory
from headrace.host.shared_memory import PAGE, Mapping


def test_mappings_share_pages_until_they_are_given_back():
    descriptor = shared_memory.create(8 * PAGE)
    whole, half = Mapping(descriptor, 0, 8 * PAGE), Mapping(descriptor, 4 * PAGE, 4 * PAGE)
    half.view[:] = b"x" * 4 * PAGE
    assert shared_memory.resident_bytes(descriptor) == 4 * PAGE
    half.discard(0, PAGE)
    shared_memory.punch(descriptor, 7 * PAGE, PAGE)
    assert shared_memory.resident_bytes(descriptor) == 2 * PAGE
    os.close(descriptor)
    view = whole.view[4 * PAGE :: PAGE]
    del whole, half
    assert view.tobytes() == b"\0xx\0"


def test_a_system_without_memfd_says_so(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    with pytest.raises(OSError, match="no memfd_create"):
        shared_memory.create(PAGE)
