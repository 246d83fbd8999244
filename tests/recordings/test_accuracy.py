"""Filters and phase shifts against float64 SciPy over the whole signal, edges included."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import headrace as hr
from headrace.recordings import filters
from tests.recordings import spec
from tests.recordings.made import RATE, noise

SHIFTS = np.arange(13) / 13


@pytest.mark.parametrize(
    ("kind", "cutoffs", "samples"),
    [
        ("bandpass", (300, 6000), 150_000),
        ("bandpass", (0.5, 300), 1_700_000),
        ("bandpass", (1, 14000), 900_000),
        ("bandpass", (990, 1010), 300_000),
        ("highpass", (300,), 150_000),
        ("highpass", (150,), 150_000),
        ("highpass", (10,), 300_000),
        ("highpass", (0.5,), 1_700_000),
        ("highpass", (0.5,), 20_000),
        ("lowpass", (0.5,), 1_700_000),
        ("lowpass", (300,), 150_000),
        ("lowpass", (14900,), 150_000),
    ],
)
def test_a_filter_and_a_median_keep_the_error_bound(kind, cutoffs, samples):
    x = noise(samples, 3, scale=3000)
    job = getattr(hr.recording(x, rate=RATE), kind)(*cutoffs)
    exact = spec.butterworth(x, RATE, kind, np.squeeze(cutoffs))
    assert np.abs(job.read() - exact).max() <= 0.6
    spec.assert_close(job.reference("median").read(), spec.reference(exact))


@settings(max_examples=40)
@given(
    st.sampled_from(["highpass", "lowpass", "bandpass"]), st.floats(1.8, 4.17), st.floats(1.05, 40), st.integers(0, 9)
)
def test_full_scale_tones_at_any_cutoff_are_within_a_quarter_of_a_bit(kind, exponent, ratio, seed):
    low = 10**exponent
    cutoffs = (low / ratio, low) if kind == "bandpass" else (low,)
    random = np.random.default_rng(seed)
    tones = np.outer(np.arange(140_000), np.resize(cutoffs, 6) * random.uniform(0.7, 1.3, 6) / RATE)
    x = np.rint(32000 * np.sin(2 * np.pi * tones + 1)).astype(np.int16)
    ours = getattr(hr.recording(x, rate=RATE), kind)(*cutoffs).astype("float32").read()
    assert np.abs(ours - spec.butterworth(x, RATE, kind, np.squeeze(cutoffs))).max() <= 0.25


@pytest.mark.parametrize("order", [1, 2, 8])
def test_other_orders_match(order):
    x = noise(70_000, 5)
    ours = hr.recording(x, rate=RATE).bandpass(300, 6000, order=order).read()
    assert np.abs(ours - spec.butterworth(x, RATE, "bandpass", (300, 6000), order)).max() <= 0.55


@pytest.mark.parametrize("order", range(1, 17))
@pytest.mark.parametrize(("kind", "edges"), [("highpass", (0.01,)), ("lowpass", (0.3,)), ("bandpass", (0.002, 0.2))])
def test_designs_are_scipys_and_margins_hold_their_response(kind, edges, order):
    design = getattr(filters, kind)(*edges, order)
    sos = signal.butter(order, np.squeeze(edges), kind, fs=1, output="sos")
    frequencies, response = signal.sosfreqz(sos, np.geomspace(1e-4, 0.499, 200), fs=1)
    np.testing.assert_allclose(design.response(frequencies), np.abs(response) ** 2, atol=1e-8)
    tail = np.abs(signal.sosfilt(sos, signal.unit_impulse(3 * design.margin)))[::-1].cumsum()[::-1]
    assert tail[design.margin] < 4e-6
    assert design.margin <= max(2 * np.argmax(tail < 2e-6), 64)


@pytest.mark.parametrize(("frequency", "q"), [(50, 30), (3000, 30), (14000, 5)])
def test_a_notch_matches(frequency, q):
    x = noise(400_000, 2, scale=3000)
    ours = hr.recording(x, rate=RATE).notch(frequency, q).read()
    assert np.abs(ours - spec.notch(x, RATE, frequency, q)).max() <= 0.6


@pytest.mark.parametrize("samples", [1, 2, 5, 34, 35, 700, 8191, 8192, 8193, 8200, 16385])
@pytest.mark.parametrize("channels", [1, 300])
def test_any_length_works(samples, channels):
    x = noise(samples, channels)
    sos = signal.butter(5, (300, 6000), "bandpass", fs=RATE, output="sos")
    shifts = np.resize(SHIFTS[::-1], channels)
    exact = signal.sosfiltfilt(sos, x.astype(float), axis=0, padlen=min(33, samples - 1))
    ours = hr.recording(x, rate=RATE).bandpass(300, 6000).phase_shift(shifts).read()
    assert np.abs(ours - spec.phase_shift(exact, shifts)).max() <= 0.7


@pytest.mark.parametrize("channels", [1, 2, 7, 15, 16, 17, 31, 33, 64, 151, 385])
@pytest.mark.parametrize("dtype", ["int16", "uint16", "float32"])
def test_any_channel_count_and_type_works(channels, dtype):
    x = noise(9000, channels, dtype=dtype)
    job = hr.recording(x, rate=RATE).bandpass(300, 6000).reference("median")
    ours, exact = job.read(), spec.reference(spec.butterworth(x, RATE, "bandpass", (300, 6000)))
    assert ours.dtype == job.dtype == ("float32" if dtype == "float32" else "int16")
    spec.assert_close(ours, exact)
    assert dtype != "float32" or np.abs(ours - exact).max() < 0.01


@pytest.mark.parametrize("order", ["shift", "filter, shift", "shift, filter"])
@pytest.mark.parametrize(("kind", "cutoffs"), [("highpass", (300,)), ("bandpass", (300, 6000))])
def test_a_phase_shift_keeps_the_error_bound_up_to_the_edges(kind, cutoffs, order):
    x = noise(140_000, 13, scale=1000, top=0.45)
    job, exact = hr.recording(x, rate=RATE), x
    for step in order.split(", "):
        if step == "shift":
            job, exact = job.phase_shift(SHIFTS), spec.phase_shift(exact, SHIFTS)
        else:
            job, exact = getattr(job, kind)(*cutoffs), spec.butterworth(exact, RATE, kind, np.squeeze(cutoffs))
    spec.assert_close(job.reference("median").read(), spec.reference(exact))


@pytest.mark.parametrize(
    ("kind", "cutoffs", "top"), [(None, (), 13500), ("highpass", (300,), 13500), ("bandpass", (300, 6000), 6000)]
)
def test_the_phase_shift_is_an_exact_delay_across_the_kept_band(kind, cutoffs, top):
    shifts = np.array([*SHIFTS, -0.3, 2.5, -7.75])
    impulse = np.zeros((16384, shifts.size), np.float32)
    impulse[8000] = 1
    job = hr.recording(impulse, rate=RATE)
    job = getattr(job, kind)(*cutoffs) if kind else job
    frequencies = np.fft.rfftfreq(len(impulse), 1 / RATE)
    kept = (frequencies >= 300 * bool(kind)) & (frequencies <= top)
    response = (
        np.fft.rfft(job.phase_shift(shifts).read().astype(float), axis=0)[kept] / np.fft.rfft(job.read(), axis=0)[kept]
    )
    assert np.abs(response - np.exp(-2j * np.pi * np.outer(frequencies[kept] / RATE, shifts))).max() <= 2e-4


def test_whole_shifts_move_samples_exactly():
    x = noise(70_000, 3)
    ours = hr.recording(x, rate=RATE).phase_shift([0, 3, -200]).read()
    np.testing.assert_array_equal(ours.T, [x[:, 0], np.r_[[0] * 3, x[:-3, 1]], np.r_[x[200:, 2], [0] * 200]])


def test_the_delay_is_shorter_where_the_chain_keeps_less():
    from headrace.recordings.fusion import design_delay

    narrow, wide = (
        len(design_delay(SHIFTS, [design], 10**6, np.float32).taps)
        for design in (filters.bandpass(0.01, 0.2, 5), filters.highpass(0.01, 5))
    )
    assert narrow <= 24 < 64 <= wide


def test_the_real_recording_gives_spikeinterfaces_result(samples):
    from spikeinterface import extractors, preprocessing

    raw = extractors.read_openephys(samples / "openephys")
    band, high = preprocessing.bandpass_filter(raw, 300, 6000), preprocessing.highpass_filter(raw, 300)
    for segment in (0, 1):
        ours = hr.recording(samples / "openephys", segment=segment)
        for job, theirs in (
            (ours.bandpass(300, 6000), band),
            (ours.bandpass(300, 6000).phase_shift(), preprocessing.phase_shift(band)),
            (ours.highpass(300).phase_shift(), preprocessing.phase_shift(high)),
        ):
            expected = preprocessing.common_reference(theirs).get_traces(segment_index=segment)
            assert np.abs(job.reference("median").read().astype(int) - expected).max() <= 2
