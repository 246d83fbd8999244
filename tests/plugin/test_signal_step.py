"""The example's signal step gets the block grid, the budget, resuming, parts and a flag, with no code for them."""

import re

import numpy as np
import pytest
from headrace_example.envelope import Envelope
from scipy import ndimage

import headrace as hr
from headrace.extend.testing import check_signal_step
from tests.recordings.made import RATE, noise, spikeglx
from tests.support import headrace

DATA = noise(150_000, 41, scale=30)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return spikeglx(tmp_path_factory.mktemp("raw"), DATA)


def test_it_conforms():
    check_signal_step(Envelope, 20)


def test_parts_under_the_least_budget_write_what_the_formula_gives(path, tmp_path):
    job = hr.recording(path).envelope(2)
    with pytest.raises(hr.BudgetError) as refusal:
        job.write(tmp_path / "out.bin", memory="1MB")
    least = re.search(r'memory="(\w+)"', str(refusal.value))[1]
    assert not job.write(tmp_path / "out.bin", part=(1, 2), memory=least).finished
    report = job.write(tmp_path / "out.bin")
    assert report.reused > 0 < report.done
    power = ndimage.uniform_filter1d(
        (DATA[:, :40] * hr.recording(path).gains) ** 2, 2 * RATE // 1000 + 1, 0, mode="constant"
    )
    written = hr.recording(tmp_path / "out.bin")
    np.testing.assert_allclose(written.read() * written.gains, np.sqrt(power), rtol=1e-5)
    np.testing.assert_array_equal(job.read(49_000, 49_300), written.read(49_000, 49_300))


def test_it_has_a_flag_and_a_place_in_recipes(path, tmp_path):
    (tmp_path / "steps.toml").write_text('[[steps]]\nstep = "envelope"\nmilliseconds = 1\nsquared = true\n')
    words = (
        "--envelope",
        2.5,
        path,
        tmp_path / "out.bin",
        "--step",
        "envelope(3)",
        "--recipe",
        tmp_path / "steps.toml",
    )
    assert (ran := headrace("preprocess", *words)).returncode == 0, ran.stderr
    expected = hr.recording(path).envelope(2.5).envelope(3).envelope(1, squared=True)
    np.testing.assert_array_equal(hr.recording(tmp_path / "out.bin").read(), expected.read())


def test_wrong_calls_say_what_is_wrong(path):
    with pytest.raises(hr.UsageError, match="envelope takes milliseconds, squared"):
        hr.recording(path).envelope()
    with pytest.raises(AttributeError, match="envelop"):
        hr.recording(path).envelop(2)
