"""A position, a delay, a gain and a mark each follow their hardware channel, in SpikeGLX's and Open Ephys's files."""

import json
import uuid
from xml.etree.ElementTree import ElementTree, SubElement

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from tests.recordings import acquisitions as made
from tests.recordings.acquisitions import ChannelMap, OpenEphys, RecordNode, Splitter, assert_placed
from tests.recordings.made import RATE, noise, spikeglx_from

ALL = np.arange(384)
SHUFFLED = np.random.default_rng(0).permutation(384)
X = noise(24, 385)
NP1 = made.neuropixels_1(ALL // 3 % 2)
STRIPE = made.neuropixels_2(
    np.repeat([0, 0, 48, 48, 0, 0, 48, 48], 48) + ALL % 48, np.repeat([0, 1, 0, 1, 2, 3, 2, 3], 48)
)
RIGHT_COLUMN = made.neuropixels_2(2 * ALL + 1, 2)


def assert_follows(recording, probe, channels, band="ap"):
    assert_placed(recording, probe, channels)
    assert_allclose(recording.sample_shifts, probe.delays(band)[channels])


@pytest.mark.parametrize(("version", "first_number"), [("0.6.7", 1), ("0.6.7", 0), ("1.0.1", 0)])
def test_each_node_gets_the_maps_upstream_of_it_and_its_own_selection(tmp_path, version, first_number):
    """No node saves the first or the last channel, so the names alone do not say where they start to count."""
    ends = [0, 1, 383]
    chain = [
        RecordNode(101, {"A-LFP": ends, "B": ends}),
        Splitter([ChannelMap({}, {"A-LFP": [0], "B": [0]}), RecordNode(102, {"A-LFP": [382], "B": [382]})]),
        ChannelMap({"A-LFP": ALL[::-1], "B": SHUFFLED}, {"A-LFP": ends, "B": np.flatnonzero(np.isin(SHUFFLED, ends))}),
        ChannelMap({"B": np.roll(np.arange(381), 7)}),
        RecordNode(103, {"B": range(100, 300)}),
    ]
    session = OpenEphys({"A": NP1, "B": STRIPE}, chain, version, first_number)
    for node in (101, 102, 103):
        for stream, probe, band in (("A-LFP", NP1, "lf"), ("B", STRIPE, "ap")):
            session.write(tmp_path, node, stream, X)
            opened, channels = (
                hr.recording(tmp_path / f"Record Node {node}", stream=stream),
                session.saved[node][stream],
            )
            assert_follows(opened, probe, channels, band)
            assert_array_equal(opened.read(), X[:, channels])


def test_channels_that_were_renamed_are_traced_through_the_chain(tmp_path):
    session = OpenEphys({"A": RIGHT_COLUMN}, [ChannelMap({"A": SHUFFLED}, {"A": [5]}), RecordNode(101, {"A": [0]})])
    structure = session.write(tmp_path, 101, "A", X).parents[2] / "structure.oebin"
    structure.write_text(structure.read_text().replace('"CH', '"cortex '))
    opened = hr.recording(tmp_path)
    assert_follows(opened, RIGHT_COLUMN, np.delete(SHUFFLED, [0, 5]))
    assert set(opened.positions[:, 0]) == {532}


def test_a_selection_that_changed_after_the_settings_were_saved_is_read_from_the_electrodes(tmp_path):
    session = OpenEphys({"A": STRIPE}, [RecordNode(101)], first_number=0)
    session.saved[101]["A"] = channels = list(range(40, 60))
    structure = session.write(tmp_path, 101, "A", X).parents[2] / "structure.oebin"
    document = json.loads(structure.read_text())
    for column, n in zip(document["continuous"][0]["channels"], channels, strict=True):
        index = int(STRIPE.electrodes[n] + 1280 * STRIPE.shanks[n])
        column["channel_metadata"] = [{"name": "electrode_index", "value": [index]}]
    structure.write_text(json.dumps(document))
    assert_follows(hr.recording(tmp_path), STRIPE, channels)


def test_a_disabled_probe_has_no_stream(tmp_path):
    session = OpenEphys({"B": STRIPE}, [RecordNode(101)])
    idle = next(OpenEphys({"A": NP1}, []).settings.iter("NP_PROBE"))
    idle.set("isEnabled", "0")
    next(session.settings.iter("EDITOR")).insert(0, idle)
    assert_follows(hr.recording(session.write(tmp_path, 101, "B", X)), STRIPE, ALL)


def test_each_shank_of_a_quad_base_probe_is_a_stream(tmp_path):
    shanks = {f"A-{n + 1}": made.neuropixels_2(ALL + 384 * (n % 2), n)._replace(part="NP2020") for n in range(4)}
    session = OpenEphys(shanks, [RecordNode(101)])
    for shank, element in enumerate(session.settings.iter("NP_PROBE")):
        for table in element:
            table.attrib = {f"{key}_{shank}": value.partition(":")[0] for key, value in table.items()}
    assert_follows(hr.recording(session.write(tmp_path, 101, "A-4", X)), shanks["A-4"], ALL)


def test_onix_gives_its_probes_by_their_electrodes(tmp_path):
    name = "PortA-Neuropixels2.0eHeadstage-Neuropixels2.0-Probe1"
    session = OpenEphys({name: STRIPE}, [RecordNode(101)])
    source = next(session.settings.iter("PROCESSOR"))
    source.set("name", "ONIX Source")
    source.find("EDITOR").clear()
    headstage = SubElement(source.find("EDITOR"), "NEUROPIXELSV2E")
    for tag, probe in (("PROBE0", RIGHT_COLUMN), ("PROBE1", STRIPE)):
        selected = {f"CH{n}": str(index) for n, index in enumerate(probe.electrodes + 1280 * probe.shanks)}
        SubElement(SubElement(headstage, tag, probePartNumber="NP2013"), "SELECTED_ELECTRODES", selected)
    assert_follows(hr.recording(session.write(tmp_path, 101, name, X)), STRIPE, ALL)


def test_streams_of_version_0_5_are_matched_to_probes_by_their_numbers(tmp_path):
    session = OpenEphys({"A": made.neuropixels_1(), "B": NP1}, [], "0.5.5")
    source = next(session.settings.iter("PROCESSOR"))
    source[:] = source.findall("EDITOR")
    ElementTree(session.settings).write(tmp_path / "settings.xml")
    listed = [{"channel_name": f"AP{n + 1}", "bit_volts": 0.195, "units": "uV"} for n in SHUFFLED]
    made.write_stream(tmp_path / "experiment1" / "recording1", "Neuropix-PXI-100.2", listed, X[:, SHUFFLED])
    assert_follows(hr.recording(tmp_path), NP1, SHUFFLED)


@pytest.mark.parametrize("units", [("", "", ""), ("uV", "mV", "V")], ids=["from 0.6", "before"])
def test_a_headstages_inputs_are_set_aside_with_their_microvolts(tmp_path, units):
    kinds = zip(["CH1", "A1_AUX1", "ADC1"], [0.195, 0.0000374, 0.00015259], units, strict=True)
    listed = [{"channel_name": name, "bit_volts": volts, "units": unit} for name, volts, unit in kinds]
    opened = hr.recording(made.write_stream(tmp_path, "Rhythm_FPGA-100.0", listed, X[:, :3]))
    assert (opened.channel_ids, opened.gains.tolist()) == (["CH1"], [0.195])
    assert_allclose(opened.sync.gains, [37.4, 152.59])


@pytest.mark.parametrize("units", ["", "uV", "V"])
def test_a_daq_cards_gains_are_microvolts(tmp_path, units):
    listed = [{"channel_name": name, "bit_volts": 5 / 32768, "units": units} for name in ("AI0", "lick")]
    opened = hr.recording(made.write_stream(tmp_path, "NI-DAQmx-103.PXIe-6341", listed, X[:, :2]))
    assert_allclose(opened.gains, [5e6 / 32768] * 2)


@pytest.mark.parametrize("band", ["ap", "lf"])
@pytest.mark.parametrize(
    ("probe", "own_tables"),
    [
        (NP1, False),
        (NP1._replace(sites=NP1.sites * [2, 1]), True),
        (made.neuropixels_1(np.where(np.arange(276) < 138, 3, 1), 276), False),
        (made.unlisted(), True),
    ],
    ids=["catalogue", "the file disagrees with the catalogue", "option 4", "unlisted"],
)
def test_a_saved_subset_has_its_channels_positions_delays_gains_and_marks(tmp_path, probe, own_tables, band):
    saved, gains = np.r_[3:9, 100:128], 250 * (1 + np.arange(probe.count) % 4)
    fields = made.meta_fields(probe, saved, band=band, gains=gains, unused=[4], own_tables=own_tables)
    path = made.write_spikeglx(tmp_path, fields | {"imStdby": "0:3,127"}, X[:, :35], f"run_g0_t0.imec0.{band}")
    opened = hr.recording(path)
    assert_follows(opened, probe, saved, band)
    assert_allclose(opened.gains, made.microvolts_per_bit(probe, gains if band == "ap" else gains // 2)[saved])
    opened.write(tmp_path / "out.bin", durable=False)
    assert json.loads((tmp_path / "out.bin.probe.json").read_text())["chanMap"] == list(range(2, 33))


def test_an_unlisted_probe_without_a_mux_table_has_no_delays_and_says_so(tmp_path):
    fields = made.meta_fields(made.unlisted())
    del fields["~muxTbl"]
    with pytest.warns(hr.HeadraceWarning, match="ADC shifts .* unknown: it has no muxTbl"):
        assert hr.recording(made.write_spikeglx(tmp_path, fields, X[:, :129])).sample_shifts is None


@pytest.mark.filterwarnings("ignore")
def test_what_ibls_own_converter_makes_of_a_four_shank_probe_opens(samples, tmp_path):
    neuropixel = pytest.importorskip("neuropixel")
    real = samples / "spikeglx" / "NP2_4_shanks.imec0.ap.meta"
    path, data = spikeglx_from(real, tmp_path / "probe00", 6000)
    whole = hr.recording(path)
    converter = neuropixel.NP2Converter(path, post_check=False, compress=False)
    converter.init_params(nwindow=6000)
    converter.process()
    for file in (path, path.with_suffix(".meta")):
        file.unlink()
    for band, factor in (("ap", 1), ("lf", 12)):
        opened, columns = hr.recording(tmp_path, stream=f"probe00c#imec0.{band}"), whole.shanks == 2
        assert opened.channel_ids == [f"imec0.{band}#{band.upper()}{n}" for n in np.flatnonzero(columns)]
        assert_array_equal(opened.positions, whole.positions[columns])
        assert_allclose(opened.sample_shifts * factor, (ALL // 2 % 16 / 16)[columns])
        assert opened.start_time == pytest.approx(94827 / RATE, rel=1e-4)
    assert_array_equal(hr.recording(tmp_path / "probe00c", stream="ap").read(), data[:, :384][:, columns])


def test_a_shank_that_was_split_from_a_saved_subset_keeps_its_channels(tmp_path):
    saved = np.arange(40, 300)
    columns = np.flatnonzero(STRIPE.shanks[saved] == 1)
    fields = made.meta_fields(STRIPE, saved) | {
        **dict.fromkeys(("acqApLfSy", "snsApLfSy"), "96,0,1"),
        "nSavedChans": 97,
        "snsSaveChanSubset": "0:96",
        "snsSaveChanSubset_orig": ",".join(map(str, [*columns, len(saved)])),
    }
    assert_follows(hr.recording(made.write_spikeglx(tmp_path, fields, X[:, :97])), STRIPE, saved[columns])


def test_files_with_a_uuid_each_open_by_any_of_them_and_from_far_above(tmp_path):
    mtscomp = pytest.importorskip("mtscomp")
    folder = tmp_path / "lab/Subjects/m1/2024-03-13/002/raw_ephys_data/probe00"
    raw = made.write_spikeglx(folder, made.meta_fields(NP1), X)
    mtscomp.compress(raw, raw.with_suffix(".cbin"), raw.with_suffix(".ch"), RATE, 385, X.dtype, n_threads=1, quiet=True)
    raw.unlink()
    files = [each.rename(each.with_suffix(f".{uuid.uuid4()}{each.suffix}")) for each in sorted(folder.iterdir())]
    (folder / "up").symlink_to(tmp_path)
    for source in (*files, folder, tmp_path):
        opened = hr.recording(source, stream="imec0.ap")
        assert_follows(opened, NP1, ALL)
        assert_array_equal(opened.read(), X[:, :384])


@pytest.mark.parametrize("left_out", [(), (0, 5, 383)], ids=["all", "some"])
def test_a_reference_channel_that_the_settings_leave_out_moves_no_other_channel(tmp_path, left_out):
    probe = made.neuropixels_1(1)
    session = OpenEphys({"A": probe}, [RecordNode(101, {"A-AP": left_out})])
    for table in next(session.settings.iter("NP_PROBE")):
        del table.attrib["CH191"]
    opened, saved = hr.recording(session.write(tmp_path, 101, "A-AP", X)), np.delete(ALL, left_out)
    assert_follows(opened, probe, saved)
    opened.write(tmp_path / "out.bin", durable=False)
    assert json.loads((tmp_path / "out.bin.probe.json").read_text())["chanMap"] == np.flatnonzero(saved != 191).tolist()
