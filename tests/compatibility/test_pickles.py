"""`pickles/` has recordings that version 0.1 pickled, each beside the first samples that it read from them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import spikeinterface

import headrace as hr
from tests.recordings.made import spikeglx

PICKLES = Path(__file__).with_name("pickles")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """The pickles name their files relative to the working directory."""
    samples = (np.arange(3000 * 25).reshape(3000, 25) ** 2 % 601 - 300).astype(np.int16)
    samples.tofile(tmp_path / "bare.bin")
    spikeglx(tmp_path / "run", samples)
    monkeypatch.chdir(tmp_path)


def loaded(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["filters", "probe", "fits", "joined", "sync", "array"])
def test_spikeinterface_opens_the_recording_that_it_kept_for_a_sorter(name):
    traces, expected = (
        spikeinterface.load(PICKLES / f"{name}.pickle").get_traces(0, 0, 20),
        np.load(PICKLES / f"{name}.npy"),
    )
    np.testing.assert_allclose(traces, expected, atol=0.01, strict=True)


def test_a_plain_pickle_of_a_recording_opens():
    np.testing.assert_array_equal(loaded("plain").read(0, 20), np.load(PICKLES / "filters.npy"))


def test_an_input_that_has_changed_is_not_taken_for_the_pickled_one(tmp_path):
    spikeglx(tmp_path / "run", np.zeros((2950, 25), np.int16))
    with pytest.raises(hr.InputError, match="3,000 samples"):
        loaded("plain")


@pytest.mark.parametrize(("name", "way_out"), [("foreign", "register_recording=False"), ("pipeline", "Build it again")])
def test_what_cannot_be_made_again_says_what_to_do(name, way_out):
    with pytest.raises(hr.UsageError, match=way_out):
        loaded(name)
