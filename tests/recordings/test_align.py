"""`align` recovers a known relation between two clocks from sampled pulses, to within a sample."""

import numpy as np
import pytest

import headrace as hr
from tests.recordings.made import RATE, noise, spikeglx

TRAINS = {
    "steady": lambda random: np.arange(0.37, 1800),
    "random": lambda random: np.cumsum(random.uniform(0.2, 1.8, 1800)),
    "whole seconds apart": lambda random: np.cumsum(random.integers(1, 5, 600)) + 0.1,
    "bursts": lambda random: (np.cumsum(random.uniform(8, 15, 100))[:, None] + np.arange(20) / 10).ravel(),
    "few": lambda random: np.cumsum(random.uniform(1, 3, 12)),
}


def sampled(times, rate):
    return np.ceil(times * rate) / rate


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("train", TRAINS)
def test_clocks_are_aligned_through_missing_pulses_and_glitches(train, seed):
    random = np.random.default_rng(seed)
    true = TRAINS[train](random)
    offset = random.uniform(-0.2, 0.2) if train == "steady" else random.uniform(-500, 500)
    drift, wander = random.uniform(-2e-4, 2e-4), 3e-4 * (seed % 2) * (train != "few")

    def on_target(times):
        return offset + times * (1 + drift) + wander * np.sin(times / 400)

    def seen(times, rate):
        kept = times[random.random(len(times)) > 0.1][random.integers(2) :]
        if len(kept) > 100:
            kept = np.delete(kept, np.arange(40) + random.integers(len(kept) - 40))
        return sampled(np.sort([*kept, *random.uniform(times[0], times[-1], len(times) // 100)]), rate)

    mapping = hr.align(seen(true, 25_000.137), seen(on_target(true), RATE))
    times = np.linspace(true[0], true[-1], 5000)
    assert np.abs(mapping(times) - on_target(times)).max() < 1 / RATE
    assert mapping.residual < 2 / RATE
    assert mapping.drift == pytest.approx(drift, abs=3e-6)


def test_a_steady_train_is_paired_by_the_offset_that_is_given():
    true = np.arange(1.0, 60)
    assert hr.align(true[:-3], true[3:] + 0.01)(10) == pytest.approx(10.01)
    assert hr.align(true, true + 12.3, offset=12)(10) == pytest.approx(22.3)
    with pytest.warns(hr.HeadraceWarning, match="pass offset="):
        hr.align(true, true + 12.45)


@pytest.mark.parametrize("seed", range(12))
def test_wandering_clocks_are_followed_where_their_rates_nearly_agree(seed):
    """Sampling then errs to one side for minutes, which must be taken neither for a bend nor for noise."""
    random = np.random.default_rng(seed)
    drift, phase, true = random.uniform(-2e-6, 2e-6), random.uniform(0, 6), np.arange(0.37, 3600)
    seen = np.delete(true[random.random(len(true)) > 0.2], np.arange(40) + random.integers(2000))

    def on_target(times):
        return 0.1 + times * (1 + drift) + [3e-5, 3e-4, 2e-3][seed % 3] * np.sin(times / 400 + phase)

    mapping = hr.align(sampled(seen, RATE + 0.02), sampled(on_target(seen), RATE))
    assert np.abs(mapping(true) - on_target(true)).max() < 1 / RATE


@pytest.mark.parametrize("is_drifted", [True, False])
def test_files_that_start_hours_into_a_run_are_paired_in_the_right_period(tmp_path, is_drifted):
    """Either one clock has gained 0.8 s by then, or both agree and one file starts a period later."""

    def stream(name, start, speed):
        first = round(start * speed * RATE)
        word = ((first + np.arange(12 * RATE)) / RATE / speed % 1 > 0.5) * 64
        rows = np.column_stack([word * 0, word]).astype(np.int16)
        return hr.recording(spikeglx(tmp_path, rows, f"run_g0_t0.{name}.ap", firstSample=first))

    speed = 1 + 5e-5 * is_drifted
    source, target = stream("imec0", 16_000.2, 1), stream("imec1", 16_000.2 + (not is_drifted), speed)
    for mapping in (hr.align(source.slice(RATE), target), hr.align(source.events(6), target.events(6))):
        assert mapping(16_005.0) == pytest.approx(16_005 * speed, abs=1 / RATE)


def test_a_jump_in_one_clock_is_reported():
    true = np.arange(1.0, 200)
    with pytest.warns(hr.HeadraceWarning, match="paired only from 1.000 to 120.000 s"):
        hr.align(true, true - 0.1 * (true > 120))


def test_unrelated_pulses_are_refused():
    trains = [TRAINS["random"](np.random.default_rng(seed)) for seed in range(2)]
    for source, target in (trains, (trains[0], []), (trains[0], trains[0] * 1000)):
        with pytest.raises(hr.InputError, match="share no pattern"):
            hr.align(source, target)
    with pytest.raises(hr.UsageError, match="times of pulses"):
        hr.align("run_g0", trains[0])


def test_recordings_are_aligned_by_the_lines_that_they_share(tmp_path):
    """One has the square wave on a sync line, and the other on an analogue channel, at a third of the rate."""

    def wave(times):
        return (times * 2 % 1 > 0.5).astype(np.int16)

    true = (90_000 + np.arange(12 * RATE)) / RATE
    word = wave(true) * 64 + (np.arange(len(true)) // 4321 % 2).astype(np.int16)
    probe = hr.recording(spikeglx(tmp_path, np.column_stack([noise(len(true), 2), word]), firstSample=90_000))
    own = np.arange(150_000) / 10_000
    analogue = noise(len(own), 3, scale=3)
    analogue[:, 1] += 900 * wave(0.0123 + own * 1.00037)
    mapping = hr.align(hr.recording(analogue, rate=10_000), probe.decimate(12))
    assert np.abs(mapping(own[30_000:]) - (0.0123 + own[30_000:] * 1.00037)).max() < 1 / RATE
