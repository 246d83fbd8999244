"""Microvolts survive every step. Each expected value is the step's formula, applied to the microvolts themselves."""

import json
from dataclasses import replace

import numpy as np
import pytest

import headrace as hr
from headrace.recordings.readers.files import ArraySource
from tests.recordings import spec

RATE, SAMPLES, CHANNELS = 30000, 12000, 20
LINE = np.column_stack([np.zeros(CHANNELS), 20 * np.arange(CHANNELS)])
SHIFTS = np.arange(CHANNELS) % 4 / 4
UNITS = {
    "offset binary": ("uint16", np.full(CHANNELS, 0.195), np.full(CHANNELS, 32768)),
    "mixed gains": ("int16", np.where(np.arange(CHANNELS) % 3, 0.2, 0.5), np.zeros(CHANNELS)),
    "mixed gains and offsets": ("int16", np.linspace(0.2, 0.5, CHANNELS), np.arange(CHANNELS) * 100 - 700),
}


def made(units):
    """Return a recording of slow waves, which all channels share in part, and its microvolts."""
    dtype, gains, zeros = UNITS[units]
    time, random = np.arange(SAMPLES)[:, None] / RATE, np.random.default_rng(0)
    waves = 900 * np.sin(2 * np.pi * 170 * time) + 80 * np.sin(2 * np.pi * random.uniform(20, 900, CHANNELS) * time)
    rows = np.rint(waves * np.hanning(SAMPLES)[:, None] / gains + zeros).astype(dtype)
    metadata = replace(
        hr.recording(rows, rate=RATE)._metadata, gains=gains, offsets=-zeros * gains if zeros.any() else None
    )
    return hr.recording(ArraySource(rows, metadata)).with_probe(LINE), (rows - zeros) * gains


def microvolts(recording):
    gains = 1 if recording.gains is None else recording.gains
    return recording.read().astype(float) * gains + (0 if recording.offsets is None else recording.offsets)


def local_mean(x):
    near = (np.abs(LINE[:, 1, None] - LINE[:, 1]) <= 100) & ~np.eye(CHANNELS, dtype=bool)
    return x - x @ (near / near.sum(axis=0))


STEPS = {
    "lowpass": (lambda r: r.lowpass(300), lambda x: spec.butterworth(x, RATE, "lowpass", 300)),
    "highpass": (lambda r: r.highpass(300), lambda x: spec.butterworth(x, RATE, "highpass", 300)),
    "notch": (lambda r: r.notch(170, q=2), lambda x: spec.notch(x, RATE, 170, 2)),
    "phase shift": (lambda r: r.phase_shift(SHIFTS), lambda x: spec.phase_shift(x, SHIFTS)),
    "median": (lambda r: r.reference(), spec.reference),
    "mean by group": (lambda r: r.reference("mean", SHIFTS), lambda x: spec.reference(x, "mean", SHIFTS)),
    "local mean": (lambda r: r.reference("mean", radius=100), local_mean),
    "int16": (lambda r: r.astype("int16"), lambda x: x),
    "uint16": (lambda r: r.astype("uint16"), lambda x: x),
    "by way of floats": (lambda r: r.astype("float32").slice(5).astype("int16"), lambda x: x[5:]),
    "decimate": (lambda r: r.decimate(3), lambda x: x[::3]),
}


@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("step", STEPS)
def test_a_step_gives_the_microvolts_of_its_formula(units, step):
    (recording, exact), (ours, formula) = made(units), STEPS[step]
    assert np.abs(microvolts(ours(recording)) - formula(exact)).max() < 1


@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("step", [lambda r: r.interpolate_bad_channels([3, 10]), lambda r: r.destripe([3, 10])])
def test_channels_are_interpolated_in_microvolts(units, step):
    recording, exact = made(units)
    expected = step(hr.recording(exact.astype("float32"), rate=RATE).with_probe(LINE)).read()
    assert np.abs(microvolts(step(recording)) - expected).max() < 1


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_blanking_fades_offset_binary_to_zero_microvolts(dtype):
    recording, exact = made("offset binary")
    blanked = microvolts(recording.astype(dtype).blank_saturation(800 / 0.195))
    loud = (np.abs(exact) > 810).mean(axis=1) > 0.25
    assert loud.any()
    assert np.abs(blanked[loud]).max() < 0.01


def test_unsigned_samples_with_no_offsets_keep_both_halves():
    rows = np.rint(32768 + 20000 * np.sin(np.arange(SAMPLES) / 500))[:, None].astype("uint16")
    recording = hr.recording(rows, rate=RATE)
    for job in (recording.lowpass(3000), recording.astype("int16")):
        assert np.abs(microvolts(job) - rows).max() <= 1


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
@pytest.mark.parametrize("stored_first", [False, True])
def test_whitened_integers_are_scaled_and_the_gain_is_stored(tmp_path, dtype, stored_first):
    white = hr.recording(np.random.default_rng(0).normal(0, 9, (SAMPLES, 8)).astype("int16"), rate=RATE).whiten()
    if stored_first:
        white.write(tmp_path / "floats.bin")
        white = hr.recording(tmp_path / "floats.bin")
    assert not white.astype(dtype).write(tmp_path / "out.bin").clipped
    assert json.loads((tmp_path / "out.bin.json").read_text())["gains"] == [1 / 200] * 8
    assert np.abs(microvolts(hr.recording(tmp_path / "out.bin")) - white.read()).max() < 0.003


def test_whitened_samples_that_the_user_has_scaled_are_only_rounded():
    white = hr.recording(np.random.default_rng(0).normal(0, 9, (SAMPLES, 8)).astype("int16"), rate=RATE).whiten
    np.testing.assert_array_equal(white(scale=200).astype("int16").read(), np.rint(white(scale=200).read()))
    mapped = white().map(lambda block: block * 100)
    with pytest.warns(hr.HeadraceWarning, match="gain=0.005"):
        np.testing.assert_array_equal(mapped.astype("int16").read(), np.rint(mapped.read()))


def test_floats_that_were_whitened_elsewhere_are_scaled_too(tmp_path):
    si = pytest.importorskip("spikeinterface.full")
    rows = np.random.default_rng(0).normal(0, 9, (SAMPLES * 2, 8)).astype("int16")
    theirs = si.whiten(si.NumpyRecording([rows], RATE), dtype="float32", seed=0).frame_slice(5, 9000)
    hr.recording(rows, rate=RATE).whiten().write(tmp_path / "old.bin")
    sidecar = json.loads((tmp_path / "old.bin.json").read_text())
    del sidecar["noise_size"]  # As in the outputs of 0.1.0.
    (tmp_path / "old.bin.json").write_text(json.dumps(sidecar))
    for white in map(hr.recording, (theirs, tmp_path / "old.bin")):
        assert np.abs(microvolts(white.astype("int16")) - white.read()).max() < 0.003


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
@pytest.mark.parametrize("units", UNITS)
def test_samples_are_scaled_to_the_gain_that_is_asked_for(units, dtype):
    recording, exact = made(units)
    scaled = recording.astype(dtype, gain=0.04)
    assert scaled.gains.tolist() == [0.04] * CHANNELS
    assert np.abs(microvolts(scaled) - exact).max() < 0.021


def test_volts_are_never_rounded_to_zero():
    rows = np.random.default_rng(0).normal(0, 1e-4, (900, 2)).astype("float32")
    volts = hr.recording(ArraySource(rows, replace(hr.recording(rows, rate=RATE)._metadata, gains=[1e6, 1e6])))
    with pytest.raises(hr.UsageError, match=r"gain=0\.195"):
        volts.astype("int16")
    assert np.abs(microvolts(volts.astype("int16", gain=0.195)) - rows * 1e6).max() < 0.1


def test_spikeinterfaces_physical_units_follow_the_microvolts():
    theirs = pytest.importorskip("spikeinterface.core").NumpyRecording([made("offset binary")[0].read()], RATE)
    for unit, scale in {"uV": 1, "physical_unit": 1e-3}.items():
        theirs.set_property(f"gain_to_{unit}", np.full(CHANNELS, 0.195 * scale))
        theirs.set_property(f"offset_to_{unit}", np.full(CHANNELS, -32768 * 0.195 * scale))
    ours = hr.recording(theirs)
    for job in (ours.highpass(300), ours.astype("int16"), ours.astype("uint16", gain=0.5)):
        get = job.to_spikeinterface().get_property
        for kind in ("gain", "offset"):
            np.testing.assert_allclose(get(f"{kind}_to_physical_unit") * 1e3, get(f"{kind}_to_uV"), atol=1e-6)
    assert "gain_to_physical_unit" not in ours.whiten().astype("int16").to_spikeinterface().get_property_keys()
