"""Records that a kernel has made are ordinary `bytes`."""

import sys

import numpy as np

from headrace.formats.arrayrecord.unpacking import unpack


def test_records_go_to_their_places_and_belong_to_the_list_alone():
    data, target = np.arange(200, dtype=np.uint8), [b"old"] * 5
    unpack(data, np.array([7, 0, 199, 20]), np.array([0, 0, 100, 101, 104]), target, np.array([4, 0, 1, 2]))
    expected = [bytes(range(100)), bytes([199]), bytes([20, 21, 22]), b"old", b""]
    assert (target, list(map(hash, target))) == (expected, list(map(hash, expected)))
    counts = sys.getrefcount(target[0]), sys.getrefcount(expected[0])
    assert counts[0] == counts[1]
