"""The probe files of sorters, as labs write them."""

import json

import h5py
import numpy as np
import probeinterface
import pytest
import scipy.io
from numpy.testing import assert_array_equal

import headrace as hr
from tests.recordings.made import RATE, noise

SITES = np.array([[200 * (n // 4) + 20 * (n % 2), 25 * (n % 4)] for n in range(8)], float)
SHANKS = np.arange(8) // 4
WIRING = np.array([2, 0, 1, 3, 7, 5, 4, 6])
MAP = {"chanMap": WIRING + 1, "xcoords": SITES[WIRING, 0], "ycoords": SITES[WIRING, 1], "kcoords": SHANKS[WIRING]}


def bare(channels=8):
    return hr.recording(noise(30, channels), rate=RATE)


def assert_placed(placed, channels=slice(None)):
    assert_array_equal(placed.positions, SITES[channels])
    assert_array_equal(placed.shanks, SHANKS[channels])


def sorted_channels(placed, folder):
    placed.write(folder / "out.bin", durable=False)
    return json.loads((folder / "out.bin.probe.json").read_text())["chanMap"]


def save_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            file[name] = np.asarray(values, float)[None]
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize(
    "save",
    [
        lambda path, it: scipy.io.savemat(path, it, oned_as="column", do_compression=True),
        lambda path, it: scipy.io.savemat(path, {"cm": it}),
        lambda path, it: scipy.io.savemat(path, {"chanMap0ind": it.pop("chanMap") - 1, **it}),
        save_v73,
    ],
    ids=["columns", "a struct", "from zero", "7.3"],
)
def test_a_kilosort_mat_file_places_the_channels_and_marks_the_unconnected(tmp_path, save):
    save(tmp_path / "Map.MAT", MAP | {"connected": WIRING != 5})
    assert_placed(placed := bare().with_probe(tmp_path / "Map.MAT"))
    assert sorted_channels(placed, tmp_path) == [0, 1, 2, 3, 4, 6, 7]
    assert_placed(hr.recording(tmp_path / "out.bin").with_probe(tmp_path / "out.bin.probe.json"))
    with pytest.warns(hr.HeadraceWarning, match="leaves out 1 channel .*: 5"):
        assert_placed(bare().with_probe(tmp_path / "out.bin.probe.json"), np.arange(8) != 5)


def test_kilosorts_own_dict_is_a_probe():
    assert_placed(bare().with_probe(MAP | {"chanMap": WIRING}))


def test_a_neuropixels_map_leaves_out_the_sync_column_of_a_headerless_file(tmp_path):
    document = {"chanMap": list(range(384)), "xc": [0] * 384, "yc": list(range(384))}
    (tmp_path / "map.json").write_text(json.dumps(document))
    with pytest.warns(hr.HeadraceWarning, match="no position: 384"):
        assert_array_equal(bare(385).with_probe(tmp_path / "map.json").read(), noise(30, 385)[:, :384])


@pytest.mark.parametrize(
    "text",
    [
        """
total_nb_channels = 8  # Two shanks.
def graph(channels): return [(a, b) for a in channels for b in channels]
channel_groups = {
    s: dict(channels=list(range(4 * s, 4 * s + 4)), graph=graph(range(4)),
            geometry={n: (200 * s + (20 if n % 2 else 0), 25 * (n % 4)) for n in range(4 * s, 4 * s + 4)})
    for s in range(total_nb_channels // 4)
}""",
        """
import numpy as np
x, y = np.array([0, 20] * 2), np.arange(4) * 25.0
channel_groups = {}
for shank, channels in enumerate([range(2) + range(2, 4), [np.int64(4), 5, 6, 7]]):
    channel_groups[shank] = {'channels': channels, 'geometry': {}}
    for channel, site in zip(channels, zip(x + 200 * shank, y)):
        channel_groups[shank]['geometry'].update({channel: list(site)})
""",
    ],
    ids=["comprehensions", "loops"],
)
def test_a_prb_file_may_work_out_its_values(tmp_path, text):
    (tmp_path / "a.prb").write_text(text)
    assert_placed(bare().with_probe(tmp_path / "a.prb"))


def probe_group(apart=200):
    group = probeinterface.ProbeGroup()
    for shank, channels in enumerate(WIRING.reshape(2, 4)):
        probe = probeinterface.Probe(si_units="mm" if shank else "um")
        probe.set_contacts((SITES[channels] - [shank * (200 - apart), 0]) / (1000 if shank else 1))
        probe.set_device_channel_indices(channels)
        group.add_probe(probe)
    return group


def test_a_group_of_probes_places_every_channel_also_from_its_file(tmp_path):
    probeinterface.write_probeinterface(tmp_path / "group.json", probe_group())
    for given in (probe_group(), tmp_path / "group.json"):
        assert_placed(bare().with_probe(given))
    with pytest.warns(hr.HeadraceWarning, match="same places, so each is moved 270 µm"):
        assert_array_equal(bare().with_probe(probe_group(apart=0)).positions, SITES + np.outer(SHANKS, [70, 0]))


def test_a_channel_that_a_prb_group_does_not_list_is_placed_and_not_sorted(tmp_path):
    groups = {0: {"channels": [0, 1, 3], "geometry": dict(enumerate(SITES[:4].tolist()))}}
    (tmp_path / "a.prb").write_text(f"channel_groups = {groups}")
    assert_placed(placed := bare(4).with_probe(tmp_path / "a.prb"), slice(4))
    assert sorted_channels(placed, tmp_path) == [0, 1, 3]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.prb", "open('ran', 'w').close()", r"line 1 has `open\('ran', 'w'\)`, and a probe file is never run"),
        ("a.prb", "import os\nchannel_groups = os.mkdir('ran')", "line 2 .* never run"),
        ("a.prb", "channel_groups = ().__class__", "never run"),
        ("a.prb", "channel_groups = [0] * 10**12", "more than 1,000,000 steps"),
        ("a.prb", "a = [0]\nfor _ in range(99): a = [a, a]", "more than 1,000,000 steps"),
        ("a.prb", "a = 9\nfor _ in range(99): a *= a", "a number above"),
        ("a.prb", "channel_groups = {0: {'channels': [0]}}", "group 0 has no geometry"),
        ("a.prb", "channel_groups = {0: {\n'channels' [0]", "line 1 is not Python"),
        ("a.prb", "c = range(1, 9)\nchannel_groups = {0: dict(channels=c, geometry=[(0, n) for n in c])}", "from 1"),
        ("a.json", '{"chanMap": [0, 1], "xc": [0, 0], "yc": [0, 9]}', "maps 2 channels.* has 8"),
        ("a.json", '{"chanMap": [0, 0], "xc": [0, 0], "yc": [0, 9]}', "a channel twice"),
        ("a.json", '{"chanMap": [0, 7], "xc": [0], "yc": [0, 9]}', "xc has 1 entries"),
        ("a.mat", "chanMap = 1:8;", "not a MATLAB file"),
    ],
)
def test_a_probe_file_that_cannot_be_used_is_refused_with_the_reason(tmp_path, monkeypatch, name, text, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(hr.HeadraceError, match=problem):
        bare().with_probe(name)
    assert not (tmp_path / "ran").exists()
