import os
import sys

import pytest

from headrace.system import shared_memory
from headrace.system.shared_memory import PAGE, SharedMapping


def test_mappings_share_pages_until_they_are_given_back():
    descriptor = shared_memory.create(8 * PAGE)
    whole, half = SharedMapping(descriptor, 0, 8 * PAGE), SharedMapping(descriptor, 4 * PAGE, 4 * PAGE)
    half.view[:] = b"x" * 4 * PAGE
    assert shared_memory.resident_bytes(descriptor) == 4 * PAGE
    half.discard(0, PAGE)
    shared_memory.punch(descriptor, 7 * PAGE, PAGE)
    assert shared_memory.resident_bytes(descriptor) == 2 * PAGE
    os.close(descriptor)
    view = whole.view[4 * PAGE :: PAGE]
    del whole, half
    assert view.tobytes() == b"\0xx\0"


def test_a_python_without_memfd_create_still_has_shared_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = shared_memory.create(PAGE)
    assert (os.fstat(descriptor).st_size, os.get_inheritable(descriptor)) == (PAGE, False)
    os.close(descriptor)


def test_another_system_says_why_it_has_none(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(OSError, match="only Linux"):
        shared_memory.create(PAGE)
