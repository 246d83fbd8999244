"""NWB outputs, as pynwb validates and reads them."""

import sys

import h5py
import numpy as np
import pynwb
import pytest
from spikeinterface.core import NumpyRecording
from spikeinterface.extractors import read_nwb_recording

import headrace as hr
from tests.recordings.made import RATE, noise, spikeglx
from tests.support import python

QUIET = {"progress": False, "durable": False}
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:Joined although")


@pytest.mark.parametrize("firsts", [[3000], [3000, 90_000]], ids=["even", "with a gap"])
def test_a_file_is_valid_and_holds_the_volts_times_places_and_events(tmp_path, firsts):
    x = noise(9000, 9, scale=30)
    x[:, -1], x[4000:4100, :-1] = np.arange(9000) // 1000 % 2 * 64, 511
    for trigger, first in enumerate(firsts):
        spikeglx(tmp_path / "raw", x, f"run_g0_t{trigger}.imec0.ap", gains=[500, 250] * 192, firstSample=first)
    job, path = hr.recording(tmp_path / "raw", segment="all").blank_saturation(), tmp_path / "x.nwb"
    metadata = {"session_start_time": "2024-05-01T10:00+02:00", "subject": {"subject_id": "M7"}, "location": "CA1"}
    job.write(path, metadata=metadata, **QUIET)
    assert pynwb.validate(path=path) == []
    times = np.concatenate([first + np.arange(9000) for first in firsts]) / RATE
    volts = job.read() * 0.6 / 512 / np.array([500, 250] * 4)
    with pynwb.NWBHDF5IO(path) as reader:
        file = reader.read()
        series = file.acquisition["ElectricalSeries"]
        np.testing.assert_allclose(series.get_data_in_units(), volts, rtol=1e-6)
        np.testing.assert_allclose(series.get_timestamps(), times, rtol=0, atol=1e-9)
        np.testing.assert_array_equal(file.acquisition["sync"].data[:, 0], np.tile(x[:, -1], len(firsts)))
        np.testing.assert_allclose(file.acquisition["events"]["time"][:8], times[1000:9000:1000], rtol=0, atol=1e-9)
        np.testing.assert_allclose(file.invalid_times["start_time"][0], times[4000], atol=4 / RATE)
        assert (file.subject.subject_id, file.electrodes["location"][0]) == ("M7", "CA1")
        assert file.session_start_time.isoformat() == "2024-05-01T10:00:00+02:00"
    theirs, ours = read_nwb_recording(path), hr.recording(path)
    np.testing.assert_allclose(theirs.get_traces(return_in_uV=True), volts * 1e6, rtol=1e-5)
    np.testing.assert_array_equal(theirs.get_channel_locations(), job.positions)
    np.testing.assert_array_equal(ours.read(), job.read())
    assert (ours.gaps, ours.channel_ids, ours.events()) == (job.gaps, job.channel_ids, job.events())
    assert job.write(path, metadata=metadata).done == 0
    assert [each.name for each in tmp_path.glob("x*")] == ["x.nwb"]


@pytest.mark.parametrize("offsets", [[-6389.76] * 3, [-6389.76, 0, 100]], ids=["one offset", "several"])
def test_offsets_reach_the_volts(tmp_path, offsets):
    recording = NumpyRecording([x := noise(500, 3, dtype="uint16")], RATE)
    recording.set_channel_gains(0.195)
    recording.set_channel_offsets(offsets)
    hr.recording(recording).write(tmp_path / "x.nwb", **QUIET)
    with pynwb.NWBHDF5IO(tmp_path / "x.nwb") as reader:
        volts = reader.read().acquisition["ElectricalSeries"].get_data_in_units()
    np.testing.assert_allclose(volts * 1e6, x * 0.195 + offsets, atol=0.01)


def test_a_failed_job_resumes_and_a_file_that_was_added_to_is_still_its_output(tmp_path):
    def fail_last(block):
        return block if len(block) > 1000 or not armed else 1 / 0

    x, path, armed = noise(2 * 8192 + 1000, 256), tmp_path / "x.nwb", True
    job = hr.recording(x, rate=RATE).map(fail_last, version=1)
    with pytest.raises(hr.StageError):
        job.write(path, cpus=1, **QUIET)
    assert not path.exists()
    armed = False
    assert job.write(path, **QUIET).reused == 2
    with h5py.File(path, "a") as file:
        file["analysis/notes"] = "sorted"
        np.testing.assert_array_equal(file["acquisition/ElectricalSeries/data"], x)
    assert job.write(path).done == 0
    np.testing.assert_array_equal(hr.recording(path).read(), x)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(hr.OutputError, match="not an output that Headrace finished"):
        job.write(path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_budget_covers_finishing_the_file(tmp_path):
    np.tile(noise(3000, 384, scale=3), (40, 1)).tofile(tmp_path / "x.bin")  # 92 MB
    code = """if True:
        import sys, psutil, pynwb, headrace as hr
        job = hr.recording(sys.argv[1], rate=30_000, channels=384)
        job.read(0, 1)
        before = psutil.Process().memory_info().rss
        job.write(sys.argv[2], memory="60MB", durable=False)
        print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024 - before)
    """
    assert int(python(code, tmp_path / "x.bin", tmp_path / "x.nwb")) < 60e6


@pytest.mark.parametrize("metadata", [{"mouse": 7}, {"subject": "M7"}, {"session_start_time": "Monday"}, "M7"])
def test_a_mistake_in_the_metadata_is_refused_before_anything_is_written(tmp_path, metadata):
    with pytest.raises(hr.UsageError, match="pynwb's NWBFile"):
        hr.recording(noise(10, 2), rate=RATE).write(tmp_path / "x.nwb", metadata=metadata)
    assert not list(tmp_path.iterdir())
