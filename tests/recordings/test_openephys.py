"""Open Ephys binary, against SpikeInterface and against the bytes."""

import shutil

import numpy as np
import pytest
from spikeinterface.extractors import read_openephys

import headrace as hr
from tests.recordings.made import noise, openephys
from tests.recordings.test_spikeglx import assert_same_channels

NAMES = ["CH1", "CH2", "CH3"]


def test_the_real_recording_agrees_with_spikeinterface_by_every_way_in(samples):
    theirs, node = read_openephys(samples / "openephys"), samples / "openephys" / "Record Node 104"
    for segment in (0, 1):
        assert_same_channels(hr.recording(samples / "openephys", segment=segment), theirs.select_segments(segment))
    folder = node / "experiment1" / "recording2"
    (data,) = folder.glob("continuous/*/continuous.dat")
    for source in (folder, folder / "structure.oebin", data, data.parent):
        assert_same_channels(hr.recording(source), theirs.select_segments(1))
    assert_same_channels(hr.recording(node, stream=theirs.stream_name, segment=1), theirs.select_segments(1))
    np.testing.assert_array_equal(hr.recording(data).sync.read()[:, 0], np.fromfile(data, np.int16)[384::385])


def test_settings_as_windows_saves_them_read_cleanly_and_damaged_ones_are_reported(samples, tmp_path):
    copy = shutil.copytree(samples / "openephys", tmp_path / "copy", copy_function=shutil.copyfile)
    clean, settings = hr.recording(copy, segment=0)._metadata.to_json(), copy / "Record Node 104" / "settings.xml"
    for path in (settings, *copy.rglob("*.oebin")):
        text = path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
        path.write_bytes(b"\xef\xbb\xbf" + text.replace(b'Directory=""', b'Directory="D:\\M\xfcller"'))
    assert hr.recording(copy, segment=0)._metadata.to_json() == clean
    settings.write_bytes(settings.read_bytes()[:5000])
    with pytest.warns(hr.HeadraceWarning, match=r"ADC shifts are unknown, because .*settings\.xml"):
        assert hr.recording(copy, segment=0).positions is None


def test_streams_segments_and_nodes_are_chosen_and_never_guessed(tmp_path):
    data = {}
    for seed, (node, number) in enumerate([(101, 2), (101, 10), (102, 1)]):
        data[node, number] = noise(40, 3, seed=seed)
        streams = {"Board-100.AP": (30000, NAMES, data[node, number]), "Board-100.LFP": (2500, NAMES, noise(4, 3))}
        openephys(tmp_path / f"Record Node {node}" / "experiment1" / f"recording{number}", streams)
    with pytest.raises(
        hr.InputError, match=r"2 streams that match 'AP': Record Node 101#Board-100.AP, Record Node 102"
    ):
        hr.recording(tmp_path, stream="AP")
    np.testing.assert_array_equal(hr.recording(tmp_path, stream="102#Board-100.AP").read(), data[102, 1])
    node = tmp_path / "Record Node 101"
    np.testing.assert_array_equal(hr.recording(node, stream="AP", segment=1).read(), data[101, 10])
    assert hr.recording(node, stream="lfp", segment=0).rate == 2500
    with pytest.raises(hr.InputError, match="no segment 2"):
        hr.recording(node, stream="AP", segment=2)


def test_sync_and_adc_channels_are_set_aside_wherever_they_are(tmp_path):
    data = noise(40, 5)
    ours = hr.recording(openephys(tmp_path, {"s": (30000, ["CH1", "ADC1", "CH2", "CH_SYNC", "CH3"], data)}))
    assert ours.channel_ids == NAMES
    np.testing.assert_array_equal(ours.read(), data[:, [0, 2, 4]])
    np.testing.assert_array_equal(ours.sync.read(), data[:, [1, 3]])


def test_numbers_may_be_written_as_text_or_with_a_point(tmp_path):
    structure = openephys(tmp_path, {"s": ("30000", NAMES, noise(40, 3))}) / "structure.oebin"
    structure.write_text(structure.read_text().replace(": 3,", ": 3.0,").replace("0.195", '"0.195"'))
    assert (hr.recording(tmp_path).rate, hr.recording(tmp_path).gains.tolist()) == (30000, [0.195] * 3)


def test_cut_and_damaged_files_are_named(tmp_path):
    openephys(tmp_path, {"s": (30000, NAMES, noise(40, 3))})
    data, structure = tmp_path / "continuous" / "s" / "continuous.dat", tmp_path / "structure.oebin"
    text = structure.read_text()
    for spoilt, problem in (
        (text[:100], "line"),
        (text.replace("sample_rate", "rate"), "lacks 'sample_rate'"),
        ("[]", ""),
    ):
        structure.write_text(spoilt)
        with pytest.raises(hr.InputError, match=f"oebin is damaged: .*{problem}"):
            hr.recording(tmp_path)
    structure.write_text(text)
    data.write_bytes(data.read_bytes()[:-2])
    with pytest.raises(hr.InputError, match=r"it is cut.*39 whole samples"):
        hr.recording(tmp_path)


@pytest.mark.parametrize("name", ["sample_numbers.npy", "timestamps.npy"], ids=["from 0.6", "before"])
def test_the_samples_numbers_show_a_cut_and_dropped_samples(tmp_path, name):
    numbers = openephys(tmp_path, {"s": (30000, NAMES, noise(40, 3))}) / "continuous" / "s" / name
    for listed, said in ((np.arange(50), "lists 50"), (np.r_[:20, 27:47], "7 more were dropped")):
        np.save(numbers, listed + 1000)
        with pytest.warns(hr.HeadraceWarning, match=said):
            assert hr.recording(tmp_path).samples == 40
