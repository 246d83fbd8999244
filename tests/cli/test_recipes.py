"""Every step on the command line and in a recipe, and the preview."""

import inspect
import json
import os
import signal

import matplotlib
import numpy as np
import pytest
from PIL import Image

import headrace as hr
from headrace.cli.main import main
from headrace.cli.recipe import STEPS
from tests.recordings.made import noise, spikeglx

RECIPE = """
[input]
stream = "ap"

[run]
memory = "1MB"
format = "binary"

[[steps]]
step = "select"
indices = "0:30,35"

[[steps]]
step = "interpolate_bad_channels"
bad = { "imec0.ap#AP3" = "dead" }

[[steps]]
step = "whiten"
radius = 100
scale = 200
"""


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return hr.recording(spikeglx(tmp_path / "raw", noise(9000, 41, scale=3)))


@pytest.fixture
def preprocess(capsys, monkeypatch):
    """In this process, since starting one and loading its kernels takes seconds."""
    monkeypatch.setattr("warnings.showwarning", None)
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *words: (main(["preprocess", *map(str, words)]), "".join(capsys.readouterr()))
    signal.signal(signal.SIGTERM, handler)


def test_every_step_but_map_can_be_named():
    methods = inspect.getmembers(hr.Recording, inspect.isfunction)
    steps = {name for name, method in methods if method.__annotations__.get("return") == "Recording" and name[0] != "_"}
    assert steps - {"map", "step"} == set(STEPS)  # `step` applies a registered one, which has its own name.


@pytest.mark.parametrize(
    ("words", "build"),
    [
        ("--destripe --decimate 3", lambda raw: raw.destripe().decimate(3)),
        ("--interpolate-bad-channels", lambda raw: raw.interpolate_bad_channels()),
        ("--local-median 30 55", lambda raw: raw.reference("median", radius=(30, 55))),
        ("--local-mean 0 80", lambda raw: raw.reference("mean", radius=80)),
        ("--whiten", lambda raw: raw.whiten()),
        ("--whiten-local 100", lambda raw: raw.whiten(100)),
        ("--blank-saturation", lambda raw: raw.blank_saturation()),
        ("--blank-saturation-at 9", lambda raw: raw.blank_saturation(9)),
        ("--step whiten(50,seed=1)", lambda raw: raw.whiten(50, seed=1)),
    ],
)
def test_a_flag_is_the_same_job_as_its_method(raw, preprocess, words, build):
    assert preprocess("raw", "out.bin", *words.split())[0] == 0
    assert build(raw).write("out.bin").done == 0


def test_a_recipe_takes_its_place_among_the_flags_and_typed_options_win(raw, preprocess, tmp_path):
    (tmp_path / "lab.toml").write_text(RECIPE.replace("\n", "\r\n"), "utf-8-sig")
    words = ("raw", "out.x", "--slice", 0, 8000, "--recipe", "lab.toml", "--select", "1:5")
    assert "A budget of 1" in preprocess(*words)[1]
    assert preprocess(*words, "--memory", "100GB")[0] == 0
    job = raw.slice(0, 8000).select([*range(30), 35]).interpolate_bad_channels([3]).whiten(100, scale=200)
    assert job.select([1, 2, 3, 4]).write("out.x", format="binary").done == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("radius", "raduis", "Step 3 of lab.toml: whiten has no argument 'raduis'. Did you mean radius?"),
        ('"whiten"', '"witen"', "Step 3 of lab.toml: there is no step 'witen'. Did you mean whiten?"),
        ("[input]", "[inputs]", "unknown key 'inputs'. Did you mean input?"),
        ("memory", "ram", "[run] in lab.toml has the unknown key 'ram'"),
        ('step = "whiten"', 'name = "whiten"', "It has only name, radius, scale"),
        ('indices = "0:30,35"', "", "Step 1 of lab.toml: select takes indices"),
        ("100", '"100"', "Step 3 of lab.toml: radius is '100'"),
        ("= 200", "200", "line 20"),
        ('"binary"', '"flat"', "format is 'flat'"),
    ],
)
def test_a_fault_in_a_recipe_is_named(raw, preprocess, tmp_path, old, new, message):
    (tmp_path / "lab.toml").write_text(RECIPE.replace(old, new))
    code, said = preprocess("raw", "out.bin", "--recipe", "lab.toml")
    assert (code, message in said, sorted(os.listdir())) == (2, True, ["lab.toml", "raw"]), said


@pytest.mark.parametrize("call", ["write('x.bin')", "whiten(radius=open('x', 'w'))", "whiten(", "reference(median)"])
def test_a_step_that_is_not_a_plain_call_is_refused(raw, preprocess, call):
    assert (preprocess("raw", "out.bin", "--step", call)[0], os.listdir()) == (2, ["raw"])


def test_each_shank_and_its_lfp_get_an_output(raw, preprocess):
    shanks, positions = np.arange(40) // 20, raw.positions
    placing = f"with_probe({positions.tolist()}, {shanks.tolist()})"
    words = ("--step", placing, "--whiten", "--split-by-shank", "--lfp", "lfp{shank}.bin")
    assert "{shank}" in preprocess("raw", "ap.bin", *words)[1]
    assert preprocess("raw", "ap{shank}.bin", *words)[0] == 0
    for shank, part in raw.with_probe(positions, shanks).split_by_shank().items():
        assert np.array_equal(hr.recording(f"ap{shank}.bin").read(), part.whiten().read())
        assert np.array_equal(hr.recording(f"lfp{shank}.bin").read(), part.decimate(12).read())


def test_channels_keep_their_numbers_when_the_shanks_are_split(raw, preprocess):
    shanks, shifts = np.arange(40) // 14, np.linspace(0, 0.9, 40)
    steps = [f"with_probe({raw.positions.tolist()}, {shanks.tolist()})", f"phase_shift({shifts.tolist()})"]
    steps += ["interpolate_bad_channels([3, 20])", "select('2:25')"]
    assert preprocess("raw", "ap{shank}.bin", "--split-by-shank", *(f"--step={step}" for step in steps))[0] == 0
    for shank, (first, bad, kept) in enumerate([(0, 3, slice(2, None)), (14, 6, slice(11))]):
        part = raw.select(shanks == shank).phase_shift(shifts[first : first + 14])
        assert np.array_equal(
            hr.recording(f"ap{shank}.bin").read(), part.interpolate_bad_channels([bad]).read()[:, kept]
        )
    assert not os.path.exists("ap2.bin")


def test_numbers_in_a_list_are_indices_even_where_the_ids_are_numbers(raw, preprocess):
    data = noise(100, 8)
    np.save("plain.npy", data)
    assert preprocess("plain.npy", "a.bin", "--rate", 100, "--select", "2:", "--select", "3")[0] == 0
    assert np.array_equal(hr.recording("a.bin").read(), data[:, [5]])
    assert preprocess("raw", "b.bin", "--select", "imec0.ap#AP7, :2")[0] == 0
    assert np.array_equal(hr.recording("b.bin").read(), raw.read()[:, [7, 0, 1]])
    assert "9:3 holds no channel" in preprocess("raw", "c.bin", "--select", "0:2,9:3")[1]


def test_a_preview_shows_a_bad_channel_before_and_not_after_and_runs_no_job(preprocess, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = noise(9000, 41, scale=3)
    data[:, 30] = noise(9000, 1, scale=100, seed=1)[:, 0]
    spikeglx(tmp_path / "raw", data)
    code, said = preprocess("raw", "out.bin", "--interpolate-bad-channels", "--preview", "look.png", "--json")
    assert (code, json.loads(said), sorted(os.listdir())) == (0, {"previews": ["look.png"]}, ["look.png", "raw"])
    with Image.open("look.png") as picture:
        light = np.asarray(picture.convert("L"), float)[431:115:-8]  # A row of the overviews for each channel.
    before, after = light[:, 80:710].mean(axis=1), light[:, 880:1510].mean(axis=1)
    assert before[30] > 2 * np.delete(before, 30).max()
    assert after[30] < np.median(after)


@pytest.mark.parametrize("data", [np.zeros((40, 1), np.int16), np.full((500, 3), np.nan, np.float32)])
def test_a_preview_can_be_drawn_of_next_to_nothing(data, tmp_path):
    hr.recording(data, rate=10).decimate(2, antialias=False).preview(tmp_path / "look.png")
    with Image.open(tmp_path / "look.png") as picture:
        assert picture.size == (1600, 1280)
    with pytest.raises(hr.UsageError, match="PNG"):
        hr.recording(data, rate=10).preview(tmp_path / "look.bin")


def test_a_preview_ignores_the_users_style_and_shows_any_name(tmp_path):
    raw = tmp_path / "鼠 $\\x$.dat"
    noise(3000, 4).tofile(raw)
    with matplotlib.rc_context({"savefig.bbox": "tight", "savefig.dpi": 30, "text.usetex": True}):
        hr.recording(raw, rate=30_000, channels=4).highpass(300).preview(tmp_path / "look.png")
        assert matplotlib.rcParams["savefig.dpi"] == 30
    with Image.open(tmp_path / "look.png") as picture:
        assert picture.size == (1600, 1280)
