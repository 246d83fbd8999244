"""Parsing while a garbage collection lets other code parse too, as a finalizer or another thread may."""

import ast
import contextlib
import gc

import numpy as np
import pytest

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.storage import npy_header
from headrace.system.syntax import parse_safely


@contextlib.contextmanager
def parsing_in_every_collection():
    def parse(phase, _):
        ast.parse("0")

    before = gc.get_threshold()
    gc.callbacks.append(parse)
    gc.set_threshold(5)
    try:
        yield
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(parse)


def test_a_function_keeps_its_fingerprint():
    expected = CodeIdentity(parsing_in_every_collection).digest
    with parsing_in_every_collection():
        assert CodeIdentity(parsing_in_every_collection).digest == expected
    assert gc.isenabled()


def test_a_sound_npy_file_is_not_called_damaged(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(12).reshape(4, 3))
    with parsing_in_every_collection():
        array = npy_header.mapped(tmp_path / "a.npy")
    np.testing.assert_array_equal(array, np.load(tmp_path / "a.npy"))


def test_other_errors_are_raised_and_collection_is_left_as_it_was():
    with pytest.raises(SyntaxError):
        parse_safely(lambda: ast.parse("("))
    gc.disable()
    try:
        assert parse_safely(lambda: ast.literal_eval("[1]")) == [1]
        assert not gc.isenabled()
    finally:
        gc.enable()
