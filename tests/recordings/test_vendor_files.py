"""NWB and vendors' files open by their paths, with the samples, microvolts and times that were put in."""

import datetime
import gc
import gzip
import pickle
import sys
import warnings

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from headrace.recordings.readers import vendors
from tests.recordings import vendor_files as vendor
from tests.recordings.made import RATE, noise

X = noise(1536, 4)
UNSIGNED = noise(1536, 4, dtype=np.uint16)
EXACTLY = {"rtol": 0, "atol": 0.02 / RATE}


@pytest.fixture
def unclosed_files():
    """neo never closes a Blackrock file, which must not fail whichever test happens to collect it."""
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        yield
        vendors._parsed.cache_clear()
        gc.collect()


def test_an_intan_file_gives_its_amplifiers_with_its_digital_inputs_for_sync(tmp_path):
    words = (np.arange(1536) // 500 % 2) << 5
    path = vendor.intan(tmp_path / "a.rhd", UNSIGNED, 900 + np.arange(1536), words, inputs=[2, 5])
    opened = pickle.loads(pickle.dumps(hr.recording(path)))
    assert (opened.channel_ids[3], opened.rate, opened.start_time) == ("A-003", RATE, 900 / RATE)
    assert_array_equal(opened.slice(100, 1300).read(), UNSIGNED[100:1300])
    assert_allclose(opened.read() * opened.gains + opened.offsets, (UNSIGNED - 32768.0) * 0.195, atol=1e-9)
    events = opened.events().to_pydict()
    assert (events["sample"], events["line"]) == ([500, 1000, 1500], [5, 5, 5])
    auxiliary = hr.recording(path, stream="auxiliary")
    assert_allclose([auxiliary.rate, auxiliary.start_time, *auxiliary.gains], [RATE / 4, 900 / RATE, 37.4])


def test_intan_files_that_follow_on_are_joined_and_an_output_beside_them_changes_nothing(tmp_path):
    for minute, rows in enumerate([slice(0, 512), slice(512, 1536)]):
        vendor.intan(tmp_path / f"m1_240101_100{minute}00.rhd", UNSIGNED[rows], np.arange(1536)[rows])
    hr.recording(tmp_path).slice(9).write(tmp_path / "out.bin", durable=False)
    assert_array_equal(hr.recording(tmp_path / "out.bin").read(), UNSIGNED[9:])
    assert_array_equal(hr.recording(tmp_path).read(), UNSIGNED)


def test_a_vendors_file_that_has_changed_is_another_input(tmp_path):
    path = vendor.intan(tmp_path / "a.rhd", UNSIGNED, np.arange(1536))
    hr.recording(path).write(tmp_path / "out.bin", durable=False)
    vendor.intan(path, UNSIGNED[::-1], np.arange(1536))
    with pytest.raises(hr.OutputError, match="overwrite"):
        hr.recording(path).write(tmp_path / "out.bin")
    assert_array_equal(hr.recording(path).read(), UNSIGNED[::-1])


def test_intans_separate_files_open_by_the_header_the_samples_or_the_folder(tmp_path):
    (tmp_path / "info.rhd").write_bytes(vendor.intan_header(4))
    X.tofile(tmp_path / "amplifier.dat")
    np.zeros(1536, "<u2").tofile(tmp_path / "auxiliary.dat")
    np.r_[:1000, 1010:1546].astype("<i4").tofile(tmp_path / "time.dat")
    for source in (tmp_path, tmp_path / "info.rhd", tmp_path / "amplifier.dat"):
        with pytest.warns(hr.HeadraceWarning, match="10 samples are missing"):
            opened = hr.recording(source)
        assert_allclose(opened.read() * opened.gains, X * 0.195)
        assert_allclose(opened.gaps, [(1000 / RATE, 1010 / RATE)])
    assert hr.recording(tmp_path / "amplifier.dat", rate=RATE, channels=4).gains is None


@pytest.mark.usefixtures("unclosed_files")
def test_a_blackrock_file_sets_its_analogue_inputs_aside_and_has_a_segment_after_each_pause(tmp_path):
    path = vendor.blackrock(tmp_path / "a.ns6", {300: X[:1000], 1500: X[1000:]}, ["e1", "e2", "e3", "ainp1"])
    with pytest.raises(hr.InputError, match="gap of 200 samples"):
        hr.recording(path)
    path.with_suffix(".nev").write_bytes(b"NEURALEV")
    filled = hr.recording(path.with_suffix(".nev"), gaps="zero")
    assert_allclose(filled.read() * filled.gains, np.vstack([X[:1000], 0 * X[:200], X[1000:]])[:, :3] / 4)
    assert_allclose([filled.start_time, *filled.sync.gains], [300 / RATE, 5e6 / 32764])


def test_a_neuralynx_folder_is_one_recording_and_a_file_is_one_channel(tmp_path):
    vendor.neuralynx(tmp_path, X, 5_000_000 + 16_000 * np.arange(3))
    opened = hr.recording(tmp_path)
    assert_allclose(opened.read() * opened.gains, X / 2)
    assert (opened.channel_ids[1], opened.rate, opened.start_time) == ("CSC2", 32000, 5)
    opened.write(tmp_path / "out.bin", durable=False)
    assert_array_equal(hr.recording(tmp_path / "CSC3.ncs").read(), X[:, 2:3])


def test_a_plexon_file_has_its_microvolts(tmp_path):
    opened = hr.recording(vendor.plexon(tmp_path / "A.PLX", X))
    assert_allclose(opened.read() * opened.gains, X * 5000.0 / 32768)


def test_a_neuroscope_file_is_described_by_the_xml_beside_it(tmp_path):
    X.tofile(tmp_path / "rat.dat")
    (tmp_path / "rat.xml").write_text(
        "<parameters><acquisitionSystem><nBits>16</nBits><nChannels>4</nChannels><samplingRate>20000</samplingRate>"
        "<voltageRange>20</voltageRange><amplification>1000</amplification><offset>0</offset></acquisitionSystem>"
        "<fieldPotentials><lfpSamplingRate>1250</lfpSamplingRate></fieldPotentials>"
        '<anatomicalDescription><channelGroups><group><channel>0</channel><channel skip="1">2</channel></group>'
        "<group><channel>3</channel><channel>1</channel></group></channelGroups></anatomicalDescription></parameters>"
    )
    for source in (tmp_path, tmp_path / "rat.dat"):
        opened = hr.recording(source)
        assert_allclose(opened.read() * opened.gains, X * 20e6 / 65536 / 1000)
    assert (opened.rate, opened.shanks.tolist()) == (20000, [0, 1, 0, 1])
    assert opened.to_spikeinterface().get_property("used").tolist() == [True, True, False, True]
    X[::16].tofile(tmp_path / "rat.lfp")
    assert hr.recording(tmp_path / "rat.lfp").rate == 1250


def test_an_intan_stimulation_file_gives_its_amplifiers_and_digital_inputs(tmp_path):
    opened = hr.recording(vendor.rhs(tmp_path / "a.rhs", UNSIGNED, (np.arange(1536) // 700 % 2) << 3))
    assert_allclose(opened.read() * opened.gains + opened.offsets, (UNSIGNED - 32768.0) * 0.195, atol=1e-9)
    assert opened.slice(600).events(3)["sample"].to_pylist() == [100, 800]


def test_a_tdt_block_opens_by_a_file_its_folder_or_its_tank_and_its_floats_are_volts(tmp_path):
    file = vendor.tdt(tmp_path / "tank" / "Block-1", X * 1e-6)
    for source in (file, file.parent, tmp_path):
        opened = hr.recording(source)
        assert_allclose(opened.slice(100, 900).read() * opened.gains, X[100:900], rtol=1e-6)
    file.with_name("tank_Block-1_RSn1_Ch1.sev").write_bytes(bytes(99))
    with pytest.raises(hr.InputError, match="belongs to another store"):
        hr.recording(file)


def test_a_spikegadgets_file_has_the_times_of_its_packets(tmp_path):
    ticks = 505_444 + np.r_[:1000, 1007:1543]
    with pytest.warns(hr.HeadraceWarning, match="7 samples are missing"):
        opened = hr.recording(vendor.spikegadgets(tmp_path / "a.rec", X, ticks))
    assert_allclose(opened.read() * opened.gains, X * 0.195)
    assert_allclose(opened.times(), ticks / RATE, **EXACTLY)


def test_each_recording_in_a_maxwell_file_is_a_stream(tmp_path):
    path = vendor.maxwell(tmp_path / "data.raw.h5", {"rec0000": UNSIGNED, "rec0001": UNSIGNED[::-1]})
    assert_array_equal(hr.recording(path, stream="rec0000").read(), UNSIGNED)
    assert_array_equal(hr.recording(tmp_path, stream="rec0001/well000").read(), UNSIGNED[::-1])


def test_a_bci2000_file_is_known_by_its_header_although_it_is_named_dat(tmp_path):
    opened = hr.recording(vendor.bci2000(tmp_path / "a.dat", X), rate=256, channels=4)
    assert_array_equal(opened.read(), X)
    assert opened.gains is None  # neo would take 0.5 for 0.


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.bin", vendor.intan_header(4), r"header of Intan's.* ends in \.rhd"),
        ("a.dat", b"NEURALCD\2\3", "header of Blackrock's"),
        ("a.ns5", b"NEURALCD\2\3", "neo's Blackrock reader"),
        ("a.pl2", b"", "Plexon's own library"),
        ("a.nwb", b"", "cannot be read"),
        ("a.raw", b"RIFF\0\0\0\0WAVE", "an audio file"),
        ("a.bin.gz", gzip.compress(b"samples"), "an archive"),
    ],
    ids=lambda it: it if isinstance(it, str) and it.startswith("a.") else "",
)
def test_a_file_with_a_header_is_never_read_as_headerless(tmp_path, monkeypatch, name, content, said):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).write_bytes(content.ljust(1024, b"\xff") + X.tobytes())
    with pytest.raises(hr.InputError, match=said):
        hr.recording(tmp_path / name, rate=RATE, channels=4)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "neo.rawio", None)
    with pytest.raises(hr.UsageError, match=r'pip install "\.\[neo\]"'):
        hr.recording(vendor.plexon(tmp_path / "a.plx", X))


def nwb(path, **series):
    """Six electrodes in two groups, of which each series has the last four, backwards."""
    pynwb = pytest.importorskip("pynwb")
    file = pynwb.NWBFile("session", "id", datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC))
    device = file.create_device("probe")
    groups = [file.create_electrode_group(name, "shank", "CA1", device) for name in ("s0", "s1")]
    file.add_electrode_column("inter_sample_shift", "In samples.")
    for n in range(6):
        file.add_electrode(group=groups[n % 2], location="CA1", rel_x=n * 2.0, rel_y=n * 9.0, inter_sample_shift=n / 8)
    for name, fields in series.items():
        region = file.create_electrode_table_region([5, 4, 3, 2], "Those that were recorded.")
        file.add_acquisition(pynwb.ecephys.ElectricalSeries(name=name, electrodes=region, **fields))
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)
    return path


def test_an_nwb_series_has_its_samples_microvolts_and_electrodes_however_it_is_stored(tmp_path):
    stored = pytest.importorskip("pynwb").H5DataIO
    long = np.tile(X, (12, 1))
    ways = {
        "flat": long,
        "reversed": long[::-1],
        "gzip": stored(long, chunks=(1000, 3), compression="gzip", shuffle=True),
        "checked": stored(long, chunks=(5000, 1), compression="gzip", fletcher32=True),
        "swapped": long.astype(">i2"),
    }
    scales = {"conversion": 0.195e-6, "offset": -1e-3, "channel_conversion": np.array([1.0, 2, 1, 4])}
    series = {name: {"data": data, "rate": 30000.0, "starting_time": 2.5, **scales} for name, data in ways.items()}
    path = nwb(tmp_path / "a.nwb", **series)
    for name in ways:
        opened = pickle.loads(pickle.dumps(hr.recording(tmp_path, stream=name)))
        assert_array_equal(opened.slice(7).read(), (long[::-1] if name == "reversed" else long)[7:])
    assert_allclose([opened.gains, opened.offsets], [0.195 * np.array([1, 2, 1, 4]), [-1000] * 4])
    assert_array_equal(opened.positions, np.outer([5, 4, 3, 2], [2, 9]))
    assert_array_equal([opened.shanks, opened.sample_shifts * 8], [[1, 0, 1, 0], [5, 4, 3, 2]])
    assert (opened.start_time, opened.channel_ids) == (2.5, ["5", "4", "3", "2"])
    hr.recording(path, stream="flat").write(tmp_path / "out.bin", durable=False)
    with pytest.raises(hr.OutputError, match="overwrite"):
        hr.recording(path, stream="reversed").write(tmp_path / "out.bin")


def test_an_nwb_file_opens_while_the_user_has_it_open(tmp_path):
    with h5py.File(path := nwb(tmp_path / "a.nwb", raw={"data": X.astype(">i2"), "rate": 1.0})):
        assert_array_equal(hr.recording(path).read(), X)


def test_nwb_timestamps_give_the_rate_and_the_gaps(tmp_path):
    times = 100 + np.r_[:1000, 1300:1836] / RATE
    opened = hr.recording(nwb(tmp_path / "a.nwb", raw={"data": X, "timestamps": times}))
    assert opened.rate == RATE
    assert_allclose(opened.times(), times, **EXACTLY)
    assert_allclose(opened.gaps, [(100 + 1000 / RATE, times[1000])], **EXACTLY)


def test_nwb_chunks_that_were_never_written_are_not_read_as_silence(tmp_path):
    data = pytest.importorskip("pynwb").H5DataIO(X, chunks=(512, 4), maxshape=(None, 4))
    with h5py.File(path := nwb(tmp_path / "a.nwb", raw={"data": data, "rate": 1.0}), "r+") as file:
        file["acquisition/raw/data"].resize(3000, axis=0)
    with pytest.raises(hr.InputError, match="3 of its 6 chunks"):
        hr.recording(path)
