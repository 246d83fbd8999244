"""SpikeGLX files, against SpikeInterface and probeinterface."""

import shutil
import warnings

import numpy as np
import probeinterface
import pytest
from spikeinterface.extractors import read_spikeglx
from spikeinterface.extractors.neuropixels_utils import get_neuropixels_sample_shifts_from_probe

import headrace as hr
from tests.recordings.made import noise, spikeglx, spikeglx_from, with_fields


def assert_same_channels(ours, theirs):
    assert ours.channel_ids == list(theirs.channel_ids)
    assert ours.rate == theirs.sampling_frequency
    np.testing.assert_allclose(ours.gains, theirs.get_channel_gains(), rtol=1e-12)
    np.testing.assert_array_equal(ours.read(), theirs.get_traces())
    if theirs.has_probe():
        np.testing.assert_array_equal(ours.positions, theirs.get_channel_locations())
        np.testing.assert_array_equal(ours.shanks, theirs.get_channel_groups())
        np.testing.assert_array_equal(ours.sample_shifts, theirs.get_property("inter_sample_shift"))


@pytest.mark.filterwarnings("ignore:.*was interrupted")
@pytest.mark.parametrize(
    ("name", "stream"),
    [
        ("NP1_saved_only_subset_of_channels", "imec1.ap"),
        ("NP2_2013_all_channels.imec0.ap", "imec0.ap"),
        ("NP2_4_shanks.imec0.ap", "imec0.ap"),
        ("catgt", "imec0.ap"),
        ("phase3a.imec.ap", "imec.ap"),
        ("sample3B_g0_t0.imec1.ap", "imec1.ap"),
        ("sampleNP2.4_4shanks_while_acquiring_incomplete.ap", "imec1.ap"),
    ],
)
def test_every_probe_agrees_with_spikeinterface(samples, tmp_path, name, stream):
    path, data = spikeglx_from(samples / "spikeglx" / f"{name}.meta", tmp_path)
    ours = hr.recording(path)
    # SpikeInterface cannot open an interrupted recording without these.
    meta = path.with_suffix(".meta")
    meta.write_text(with_fields(meta.read_text(), fileSizeBytes=data.nbytes, firstSample=0))
    theirs = read_spikeglx(tmp_path, stream_id=stream)
    assert theirs.has_probe()
    if name == "catgt":  # CatGT has undone the ADC delays, which SpikeInterface does not notice.
        theirs.set_property("inter_sample_shift", np.zeros(384))
    assert_same_channels(ours, theirs)
    np.testing.assert_array_equal(ours.sync.read(), data[:, -1:])


@pytest.mark.skipif(probeinterface.__version__ < "0.4", reason="That probeinterface cannot read this imroTbl.")
def test_a_quad_base_probe_has_four_sync_channels(samples, tmp_path):
    meta = samples / "spikeglx" / "NP2020_sample_g0_t0.imec0.ap.meta"
    path, data = spikeglx_from(meta, tmp_path)
    ours, probe = hr.recording(path), probeinterface.read_spikeglx(meta)
    np.testing.assert_array_equal(ours.read(), data[:, :1536])
    np.testing.assert_array_equal(ours.sync.read(), data[:, 1536:])
    np.testing.assert_allclose(ours.gains, 0.62 / 2048 / 100 * 1e6)
    np.testing.assert_array_equal(ours.positions, probe.contact_positions)
    np.testing.assert_array_equal(ours.shanks, probe.shank_ids.astype(int))
    np.testing.assert_array_equal(ours.sample_shifts, get_neuropixels_sample_shifts_from_probe(probe))


def test_the_lf_and_nidq_streams_of_a_run_agree_with_spikeinterface(samples, tmp_path):
    for stream in ("imec1.ap", "imec1.lf", "nidq"):
        spikeglx_from(samples / "spikeglx" / f"sample3B_g0_t0.{stream}.meta", tmp_path)
    for asked, stream in (("lf", "imec1.lf"), ("nidq", "nidq")):
        theirs = read_spikeglx(tmp_path, stream_id=stream)
        if asked == "lf":  # It gives the LF band the AP band's 13 turns, and CatGT 12.
            theirs.set_property("inter_sample_shift", np.arange(384) // 2 % 12 / 12)
        assert_same_channels(hr.recording(tmp_path, stream=asked), theirs)
    with pytest.raises(
        hr.InputError, match=r'3 streams: imec1.ap, imec1.lf, nidq. Choose one, as in stream="imec1.ap"'
    ):
        hr.recording(tmp_path)
    with pytest.raises(hr.InputError, match=r"no stream 'imec7'\. It has: imec1\.ap"):
        hr.recording(tmp_path, stream="imec7")
    with pytest.warns(hr.HeadraceWarning, match="XD0 holds digital lines"):
        hr.recording(tmp_path, stream="nidq").highpass(300)


@pytest.mark.parametrize("sync", [0, 1, 4])
def test_a_subset_has_its_own_channels_gains_and_shifts(tmp_path, sync):
    saved, gains, data = [2, 3, 40, 383], [50 * (1 + n % 7) for n in range(384)], noise(50, 4 + sync)
    ours = hr.recording(spikeglx(tmp_path, data, saved=saved, sync=sync, gains=gains))
    assert ours.channel_ids == [f"imec0.ap#AP{n}" for n in saved]
    np.testing.assert_allclose(ours.gains, [0.6 / 512 / gains[n] * 1e6 for n in saved])
    np.testing.assert_allclose(ours.sample_shifts, [n // 2 % 12 / 13 for n in saved])
    np.testing.assert_array_equal(ours.positions[:, 1], [n // 2 * 20 for n in saved])
    np.testing.assert_array_equal(ours.read(), data[:, :4])
    assert ours.sync is None if not sync else np.array_equal(ours.highpass(300).slice(5, 9).sync, data[5:9, 4:])


def test_the_data_file_its_metadata_and_its_folder_all_open(tmp_path):
    data = noise(50, 9)
    path = spikeglx(tmp_path / "run_g0" / "run_g0_imec0", data, name="run_g0_t0.imec0.lf")
    (path.parent / "._run_g0_t0.imec0.ap.meta").write_bytes(b"\0\5\26\7")  # As macOS leaves on a shared disk.
    for source in (path, str(path.with_suffix(".meta")), path.parent, tmp_path):
        np.testing.assert_array_equal(hr.recording(source).read(), data[:, :8])
    for renamed in [file.rename(file.with_suffix(file.suffix.upper())) for file in (path, path.with_suffix(".meta"))]:
        assert hr.recording(renamed).channels == hr.recording(tmp_path).channels == 8


def test_triggers_are_segments_in_natural_order_and_a_list_joins_them(tmp_path):
    parts = {trigger: noise(9000 + trigger, 201, seed=trigger) for trigger in (2, 10)}
    paths = [spikeglx(tmp_path, data, name=f"run_g0_t{trigger}.imec0.ap") for trigger, data in parts.items()]
    with pytest.raises(hr.InputError, match=r"(?s)2 segments.*0: run_g0_t2.*1: run_g0_t10"):
        hr.recording(tmp_path)
    assert hr.recording(tmp_path, segment=1).samples == 9010
    with pytest.warns(hr.HeadraceWarning, match="overlap"):
        whole, joined = np.concatenate(list(parts.values())), hr.recording(paths)
    expected = hr.recording(whole[:, :200], rate=30000).highpass(300).read()
    np.testing.assert_array_equal(joined.highpass(300).read(), expected)
    np.testing.assert_array_equal(joined.sync.read(), whole[:, 200:])


@pytest.mark.parametrize(
    ("other", "trait"), [({"imSampRate": 30000.5}, r"rate \(30000.0 and 30000.5\)"), ({"gains": [50] * 384}, "gains")]
)
def test_files_that_differ_are_not_joined(tmp_path, other, trait):
    paths = [spikeglx(tmp_path / "a", noise(50, 9)), spikeglx(tmp_path / "b", noise(50, 9), **other)]
    with pytest.raises(hr.InputError, match=f"differ in {trait}"):
        hr.recording(paths)


def test_an_interrupted_recording_gives_its_whole_samples(tmp_path):
    data = noise(50, 9)
    path = spikeglx(tmp_path, data, fileSizeBytes=None)
    path.write_bytes(data.tobytes()[:-5])
    with pytest.warns(hr.HeadraceWarning, match="interrupted.*49 samples"):
        ours = hr.recording(path)
    np.testing.assert_array_equal(ours.read(), data[:49, :8])
    assert "interrupted" in ours.write(tmp_path / "out.bin").notes[0]


def test_a_cut_file_is_never_read_silently(tmp_path):
    data = noise(50, 9)
    path = spikeglx(tmp_path, data)
    path.write_bytes(data.tobytes()[:-5])
    with pytest.raises(hr.InputError, match=r"holds 895 bytes, and its metadata says 900.*Copy it again"):
        hr.recording(path)
    path.write_bytes(data[:20].tobytes())
    with pytest.warns(hr.HeadraceWarning, match="holds 360 bytes, and its metadata says 900"):
        opened = hr.recording(path)
    path.write_bytes(data[:10].tobytes())
    with pytest.raises(hr.InputError, match="become shorter"):
        opened.read()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"D:/data", "D:/M\u00fcller \u2026=x".encode("cp1252")),
        lambda text: text.decode().encode("utf-16"),
        lambda text: b"\n\n" + text.replace(b"=", b" = ") + b"\nuserNotes\n",
    ],
    ids=["CRLF", "BOM", "cp1252 path", "UTF-16", "spaces"],
)
def test_metadata_as_windows_saves_it_reads_like_a_clean_file(tmp_path, spoil):
    path = spikeglx(tmp_path, noise(50, 9))
    clean, meta = hr.recording(path)._metadata.to_json(), path.with_suffix(".meta")
    meta.write_bytes(spoil(meta.read_bytes()))
    assert hr.recording(path)._metadata.to_json() == clean


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"nSavedChans": None}, "no nSavedChans"),
        ({"nSavedChans": 8}, "do not fit nSavedChans"),
        ({"imSampRate": "fast"}, "imSampRate is 'fast'"),
        ({"imSampRate": "nan"}, "imSampRate is 'nan'"),
        ({"snsSaveChanSubset": "0-7"}, "not a channel or a range"),
        ({"imDatPrb_pn": "NP9999"}, "does not know the probe 'NP9999'"),
        ({"~imroTbl": "(0,384)(0 0 0 500 250 1)(1 0"}, "imroTbl"),
    ],
)
def test_damaged_metadata_is_named_and_the_samples_can_still_be_read(tmp_path, fields, problem):
    data = noise(50, 9)
    path = spikeglx(tmp_path, data, **fields)
    with pytest.raises(hr.InputError, match=f"meta is damaged: .*{problem}.*rate= and channels="):
        hr.recording(path)
    with pytest.warns(hr.HeadraceWarning, match="read as a headerless file"):
        np.testing.assert_array_equal(hr.recording(path, rate=30000, channels=9).read(), data)


def test_metadata_cut_anywhere_gives_our_error_or_the_right_facts(tmp_path):
    path = spikeglx(tmp_path, noise(50, 9))
    meta, clean = path.with_suffix(".meta"), hr.recording(path)._metadata.to_json()
    text, refused = meta.read_text(), 0
    for length in [*range(0, len(text), 499), *range(len(text) - 260, len(text), 3)]:
        meta.write_text(text[:length])
        try:
            with warnings.catch_warnings(action="ignore", category=hr.HeadraceWarning):
                assert hr.recording(path)._metadata.to_json() == clean
        except hr.InputError:
            refused += 1
    assert refused > 50


def test_a_missing_half_and_a_contradiction_are_named(tmp_path):
    path = spikeglx(tmp_path / "a", noise(50, 9))
    with pytest.raises(hr.InputError, match=r"channels is given as 8, and .* itself says 9"):
        hr.recording(path, channels=8)
    with pytest.raises(hr.InputError, match="which is not beside it"):
        hr.recording(shutil.copy(path.with_suffix(".meta"), tmp_path))
    path.with_suffix(".meta").unlink()
    with pytest.raises(hr.InputError, match=r"no run_g0_t0.imec0.ap.meta.*--rate 30000"):
        hr.recording(path)


@pytest.mark.parametrize(
    ("passes", "undone"),
    [
        (["-ap -gblcar"], True),
        (["-ap -no_tshift"], False),
        (["-ap -apfilter=butter,12,300,9000", "-t=cat -no_tshift"], True),
        (["-ap -aphipass=300"], False),
        (["-ap -aphipass=300 -tshift"], True),
    ],
)
def test_adc_delays_that_catgt_has_undone_are_not_undone_again(tmp_path, passes, undone):
    lines = {f"catGTCmdline{number}": f"<CatGT {line}>" for number, line in enumerate(passes)}
    shifts = hr.recording(spikeglx(tmp_path, noise(50, 7), **lines)).sample_shifts
    np.testing.assert_array_equal(shifts, np.zeros(6) if undone else np.arange(6) // 2 / 13)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"catGTCmdline": "<CatGT -supercat={a,b}>"}, "ADC shifts .* are unknown"),
        ({"imIsSvyRun": "true"}, "is a survey"),
        ({"imErrFlags0_IS_CT_SR_LK_PP_SY_MS": "1 0 0 0 2 0 30"}, "reported errors"),
    ],
)
def test_metadata_that_casts_doubt_on_the_facts_is_warned_of(tmp_path, fields, said):
    with pytest.warns(hr.HeadraceWarning, match=said):
        opened = hr.recording(spikeglx(tmp_path, noise(50, 7), **fields))
    assert (opened.sample_shifts is None) == ("catGTCmdline" in fields)


@pytest.mark.parametrize("band", ["ap", "lf"])
@pytest.mark.parametrize(
    ("part", "header", "entry", "volts", "largest", "gains"),
    [
        ("NP1100", "1100,384", "{0} 0 0 1000 125 1", 0.6, 512, (1000, 125)),
        ("NP1110", "1110,2,0,1000,125,1", "{0} 0 0", 0.6, 512, (1000, 125)),
        ("NP2000", "21,384", "{0} 1 0 {0}", 0.5, 8192, (80, 80)),
        ("NP2003", "2003,384", "{0} 1 0 {0}", 0.62, 2048, (100, 100)),
        ("NP2013", "2013,384", "{0} 0 0 0 {0}", 0.62, 2048, (100, 100)),
    ],
)
def test_gains_follow_spikeglxs_formula_for_each_probe(tmp_path, band, part, header, entry, volts, largest, gains):
    """A probe with no LF band gets its LF file from CatGT, which keeps the one gain."""
    table = f"({header})" + "".join(f"({entry.format(n)})" for n in range(24 if part == "NP1110" else 384))
    fields = {"~imroTbl": table, "imDatPrb_pn": part, "imAiRangeMax": volts}
    opened = hr.recording(spikeglx(tmp_path, noise(50, 5), f"run_g0_t0.imec0.{band}", **fields))
    np.testing.assert_allclose(opened.gains, volts / largest / gains[band == "lf"] * 1e6)


def test_one_shank_of_a_quad_base_probe_keeps_its_own_sync_word(samples, tmp_path):
    path, _ = spikeglx_from(samples / "spikeglx" / "NP2020_sample_g0_t0.imec0.ap.meta", tmp_path)
    (data := noise(50, 385)).tofile(path)
    fields = {"snsSaveChanSubset": "768:1151,1538", "snsApLfSy": "384,0,1", "nSavedChans": 385}
    meta = path.with_suffix(".meta")
    meta.write_text(with_fields(meta.read_text(), fileSizeBytes=data.nbytes, **fields))
    opened = hr.recording(path)
    assert (opened.sync.channel_ids, opened.channel_ids[0]) == (["imec0.ap#SY2"], "imec0.ap#AP768")


def test_a_onebox_has_analogue_inputs_a_digital_word_and_sync(tmp_path):
    names = "(2,1,1)(XA0;0:0)(XA1;1:1)(XD0;2:2)(SY0;3:3)"
    fields = {"snsXaDwSy": "2,1,1", "obAiRangeMax": 5, "obMaxInt": 32768, "obSampRate": 30303, "~snsChanMap": names}
    opened = hr.recording(spikeglx(tmp_path, data := noise(50, 4), "run_g0_t0.obx0.obx", typeThis="obx", **fields))
    assert (opened.rate, opened.channel_ids) == (30303, ["obx0#XA0", "obx0#XA1", "obx0#XD0"])
    np.testing.assert_allclose(opened.gains, 5e6 / 32768)
    np.testing.assert_array_equal(opened.sync.read(), data[:, 3:])
