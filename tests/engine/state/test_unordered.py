"""A recording's `map` gets its blocks in any order, on several threads, and must give one result all the same."""

import time

import numpy as np
import pytest

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")
SAMPLES = np.arange(4000 * 4, dtype=np.float32).reshape(4000, 4)


def mapped(function):
    recording = hr.recording(SAMPLES, rate=1000).map(function)
    recording._chain().block_rows = 200
    return recording


@pytest.mark.parametrize("is_left_clean", [False, True])
def test_threads_do_not_share_scratch_space(is_left_clean):
    scratch = np.zeros((200, 4), np.float32)

    def doubled(block):
        scratch[:] = block
        time.sleep(0.002)
        result = scratch * 2
        scratch[:] *= not is_left_clean
        return result

    np.testing.assert_array_equal(mapped(doubled).read(cpus=4), SAMPLES * 2)


def test_a_result_that_depends_on_earlier_blocks_is_refused():
    level = np.zeros(4)

    def integrated(block):
        result = level + block.cumsum(0)
        level[:] = result[-1]
        return result

    with pytest.raises(hr.HeadraceError, match=r"carries level from one block to the next.*margin="):
        mapped(integrated).read(cpus=4)


def test_side_effects_and_the_scripts_own_changes_are_kept():
    calls, gain = [], np.ones(1)
    for function in (lambda block: block * gain, lambda block: calls.append(1) or block * gain):
        recording = mapped(function)
        for gain[0] in (2, 3):
            np.testing.assert_array_equal(recording.read(cpus=4), SAMPLES * gain)
    assert len(calls) == 40


def test_global_draws_differ_by_block_and_not_by_the_number_of_threads():
    def noise(cpus):
        np.random.seed(0)
        return mapped(lambda block: np.random.rand(*block.shape)).read(cpus=cpus)

    np.testing.assert_array_equal(alone := noise(1), noise(4))
    assert len(set(alone[::200, 0])) == 20
