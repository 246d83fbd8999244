"""Start times, dropped samples and TTL events, as the acquisition programs store them."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from tests.recordings.acquisitions import write_stream
from tests.recordings.made import RATE, noise, spikeglx

LISTED = [{"channel_name": "CH1", "bit_volts": 0.195}]
X = noise(3000, 1)
NUMBERS = 90_000 + np.r_[:1000, 1250:3250]
EXACTLY = {"rtol": 0, "atol": 0.02 / RATE}


def dropping(folder, **times):
    path = write_stream(folder, "Board-100.Rhythm Data", LISTED, X, numbers=NUMBERS, **times)
    with pytest.warns(hr.HeadraceWarning, match="250 more were dropped"):
        return hr.recording(path)


def test_a_spikeglx_file_starts_at_its_first_sample(tmp_path):
    opened = hr.recording(spikeglx(tmp_path, noise(50, 9), firstSample=1_738_008, imSampRate=30000.39))
    assert_allclose(opened.times(), (1_738_008 + np.arange(50)) / 30000.39, **EXACTLY)


@pytest.mark.parametrize("old", [False, True], ids=["from 0.6", "before"])
@pytest.mark.parametrize("seconds", [None, 0.5 + NUMBERS / 30000.9], ids=["unsynchronized", "synchronized"])
def test_times_and_events_follow_the_sample_numbers_across_dropped_samples(tmp_path, old, seconds):
    """The first and last edges lie outside the recording, and the third among the dropped samples."""
    at = 90_000 + np.array([-5, 10, 1100, 1250, 3249, 3250])
    opened = dropping(tmp_path, seconds=seconds, edges=(at, [1, -1, 3, -3, 8, -8]), old=old)
    clock = (lambda n: n / RATE) if seconds is None else (lambda n: 0.5 + n / 30000.9)
    assert_allclose(opened.times(), clock(NUMBERS), **EXACTLY)
    assert_allclose(opened.gaps, [clock(np.array([91_000, 91_250]))], **EXACTLY)
    events = pickle.loads(pickle.dumps(opened)).events().to_pydict()
    assert_allclose(events.pop("time"), clock(at[1:5]), **EXACTLY)
    assert events == {"sample": [10, 1000, 1000, 2999], "line": [1, 3, 3, 8], "rising": [False, True, False, True]}


def test_a_correction_of_the_timestamps_is_no_gap(tmp_path):
    seconds = NUMBERS / RATE - 2 / RATE * (np.arange(3000) >= 2000)
    opened = dropping(tmp_path, seconds=seconds)
    assert_allclose(opened.times(), seconds, **EXACTLY)
    assert len(opened.gaps) == 1


def test_timestamps_that_begin_before_synchronization_are_not_used(tmp_path):
    opened = dropping(tmp_path, seconds=np.where(np.arange(3000) < 500, -1, 7 + NUMBERS / RATE))
    assert_allclose(opened.times(), NUMBERS / RATE, **EXACTLY)


def test_sample_numbers_whose_header_a_crash_left_empty_are_read(tmp_path):
    path = write_stream(tmp_path, "Board-100.0", LISTED, X, numbers=500 + np.arange(2900))
    numbers = path.with_name("sample_numbers.npy")
    numbers.write_bytes(numbers.read_bytes().replace(b"(2900,)", b"(0,)   "))
    assert_allclose(hr.recording(path).times(), (500 + np.arange(3000)) / RATE, **EXACTLY)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("Neuropix-PXI-100.ProbeA", "Start Time for Neuropix-PXI (100) - ProbeA @ 30000 Hz: 600"),
        ("Rhythm_FPGA-100.0", "Processor: Rhythm FPGA Id: 100 subProcessor: 0 start time: 600@30000Hz"),
    ],
)
def test_the_sync_messages_stand_in_for_lost_sample_numbers(tmp_path, name, line):
    path = write_stream(tmp_path, name, [{"channel_name": "ADC1", "bit_volts": 1}], X, edges=([650], [2]))
    (tmp_path / "sync_messages.txt").write_text(f"Software Time: 1693464096435\r\n{line}\r\n")
    assert hr.recording(path).start_time == 600 / RATE
    assert hr.recording(path).events()["sample"].to_pylist() == [50]
    (tmp_path / "sync_messages.txt").unlink()
    with pytest.raises(hr.InputError, match="cannot be placed"):
        hr.recording(path).events()


def test_recordings_share_a_clock_only_within_an_experiment(tmp_path):
    for experiment, recording, first in ((1, 1, 0), (1, 2, 3000), (1, 3, 6100), (2, 1, 9100)):
        folder = tmp_path / f"experiment{experiment}" / f"recording{recording}"
        write_stream(folder, "Board-100.0", LISTED, X, numbers=first + np.arange(3000))
    with pytest.raises(hr.InputError, match=r"gap of 100 samples.*from different runs"):
        hr.recording(tmp_path)
    filled = hr.recording(tmp_path / "experiment1", gaps="zero")
    assert_array_equal(filled.read(), np.vstack([X, X, 0 * X[:100], X]))


def test_the_real_recording_has_its_synchronized_timestamps(samples):
    data = next((samples / "openephys").rglob("continuous.dat"))
    assert_allclose(hr.recording(data).times(), np.load(data.with_name("timestamps.npy")), **EXACTLY)
