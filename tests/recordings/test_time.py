"""Times and events survive slices, joins, decimation and every output. Expected values come from the raw numbers."""

import json
import warnings

import numpy as np
import pytest

import headrace as hr
from headrace.recordings import timing
from headrace.recordings.metadata import INT16, Metadata
from tests.recordings.made import RATE, noise, spikeglx

CHANNELS, FIRST = 16, 1_234_567


def pulses(samples, seed=0):
    """Return a sync word with pulses of 1 to 9 samples on line 6, and a slow square wave on line 1."""
    random, word = np.random.default_rng(seed), (np.arange(samples) // 7001 % 2 * 2).astype(np.int16)
    for start in range(100, samples - 100, 503):
        word[start : start + random.integers(1, 10)] |= 64
    return word


def file_with(folder, word, first=FIRST, trigger=0, run="run", data=None):
    data = noise(len(word), CHANNELS, scale=10, seed=trigger) if data is None else data
    return spikeglx(folder, np.column_stack([data, word]), f"{run}_g0_t{trigger}.imec0.ap", firstSample=first)


def edges_of(word, line):
    bit = word >> line & 1
    at = np.flatnonzero(np.diff(bit)) + 1
    return at, bit[at] == 1


def assert_events(table, samples, times, rising):
    np.testing.assert_array_equal(table["sample"], samples)
    np.testing.assert_allclose(table["time"], times, rtol=0, atol=1e-9)
    np.testing.assert_array_equal(table["rising"], rising)


@pytest.fixture
def triggers(tmp_path):
    """Return two files of one run that lie 5,003 samples apart, their sync words, and the samples' numbers."""
    words = [pulses(30_001, 1), pulses(20_000, 2) ^ 2]
    firsts = [FIRST, FIRST + 30_001 + 5003]
    files = [file_with(tmp_path / "run_g0", words[at], firsts[at], at) for at in range(2)]
    return (
        files,
        words,
        np.concatenate([first + np.arange(len(word)) for first, word in zip(firsts, words, strict=True)]),
    )


@pytest.mark.parametrize("seed", range(6))
def test_times_and_events_follow_random_slices_and_decimations_into_each_output(tmp_path, triggers, seed):
    (files, words, numbers), random = triggers, np.random.default_rng(seed)
    with pytest.warns(hr.HeadraceWarning, match="gap of 5,003 samples"):
        job = hr.recording(files)
    owners = np.arange(len(numbers))  # The job's sample for each raw one, or -1.
    for kind in random.permutation(["slice", "slice", "decimate", "decimate", "nest"])[: 2 + seed % 4]:
        if kind == "slice":
            start, stop = int(random.integers(job.samples // 5)), job.samples - int(random.integers(job.samples // 9))
            job, owners = job.slice(start, stop), np.where((start <= owners) & (owners < stop), owners - start, -1)
        elif kind == "decimate":
            factor = int(random.integers(2, 13))
            job, owners = job.decimate(factor, antialias=bool(seed % 2)), owners // factor
        else:
            job = hr.recording([job])
    kept = np.flatnonzero(np.diff(owners, prepend=-1) > 0)
    path = tmp_path / ["out.bin", "out", "out.zarr", "out.cbin"][seed % 4]
    job.write(path)
    for each in (job, hr.recording(path)):
        np.testing.assert_allclose(each.times(), numbers[kept] / RATE, rtol=0, atol=1e-9)
        assert each.start_time == pytest.approx(numbers[kept[0]] / RATE, abs=1e-9)
        np.testing.assert_allclose(each.gaps, [(np.array([30_001, 35_004]) + FIRST) / RATE], rtol=0, atol=1e-9)
        for line in (1, 6):
            at, rising = edges_of(np.concatenate(words), line)
            seen = (owners[at] >= 0) & (at != kept[0]) & (at != 30_001)
            assert_events(each.events(line), owners[at[seen]], numbers[at[seen]] / RATE, rising[seen])


def test_a_decimated_sync_channel_keeps_lone_short_pulses(tmp_path):
    word = pulses(60_000) & 64
    for name, levels in {"high": word, "low": word ^ 64}.items():
        job = hr.recording(file_with(tmp_path / name, levels)).decimate(3).decimate(4, antialias=False)
        job.write(tmp_path / f"{name}.bin")
        sync = hr.recording(tmp_path / f"{name}.bin").sync.read()
        assert np.count_nonzero(np.diff(sync[:, 0])) == np.count_nonzero(np.diff(word))
        np.testing.assert_array_equal(job.sync.read(), sync)


def test_gaps_are_filled_with_zeros_and_give_no_false_events(tmp_path, triggers):
    files, words, numbers = triggers
    filled = hr.recording(tmp_path / "run_g0", gaps="zero")
    expected = np.zeros((55_004, CHANNELS), np.int16)
    expected[numbers - FIRST] = np.concatenate([hr.recording(each).read() for each in files])
    filled.write(tmp_path / "out.bin")
    at, rising = edges_of(np.concatenate(words), 1)
    at, rising = numbers[at[at != 30_001]], rising[at != 30_001]
    for each in (filled, hr.recording(files, gaps="zero"), hr.recording(tmp_path / "out.bin")):
        np.testing.assert_array_equal(each.read(), expected)
        np.testing.assert_allclose(each.times(), (FIRST + np.arange(55_004)) / RATE, rtol=0, atol=1e-9)
        assert (each.gaps, each.periods["filled"]) == ([], [(30_001, 35_004)])
        assert_events(each.events(1), at - FIRST, at / RATE, rising)


def test_stored_events_move_with_their_parts_in_a_filled_join(tmp_path, triggers):
    files, words, _ = triggers
    for at, file in enumerate(files):
        hr.recording(file).decimate(10).write(tmp_path / f"{at}.bin")
    joined = hr.recording([tmp_path / "0.bin", tmp_path / "1.bin"], gaps="zero")
    (first, _), (second, _) = (edges_of(word, 6) for word in words)
    times = (FIRST + np.concatenate([first, 35_004 + second])) / RATE
    events = joined.events(6)
    np.testing.assert_allclose(events["time"], times, rtol=0, atol=1e-9)
    assert np.abs(joined.times()[events["sample"].to_numpy()] - times).max() < 10 / RATE


def test_filling_leaves_out_the_samples_that_two_triggers_share(tmp_path):
    data, word = noise(9000, CHANNELS), pulses(9000)
    for trigger, (start, stop) in enumerate([(0, 5000), (4000, 9000)]):
        file_with(tmp_path, word[start:stop], FIRST + start, trigger, data=data[start:stop])
    joined = hr.recording(tmp_path, gaps="zero")
    np.testing.assert_array_equal(joined.read(), data)
    np.testing.assert_allclose(joined.times(), (FIRST + np.arange(9000)) / RATE, rtol=0, atol=1e-9)
    np.testing.assert_array_equal(joined.events(6)["sample"], edges_of(word, 6)[0])


def test_filling_refuses_parts_whose_gap_is_unknown(tmp_path, triggers):
    other = file_with(tmp_path / "other", pulses(900), FIRST + 90_000, run="other")
    for parts, message in [
        ([triggers[0][0], other], "different runs"),
        (triggers[0][::-1], "out of order"),
        ([np.zeros((9, 2), np.int16), np.ones((9, 2), np.int16)], "does not say when it starts"),
    ]:
        with pytest.raises(hr.InputError, match=message):
            hr.recording(parts, gaps="zero", rate=RATE)


def test_analogue_crossings_are_found_in_microvolts_before_decimation(tmp_path):
    word, data = pulses(40_000), noise(40_000, CHANNELS, scale=2)
    data[:, 3] = (word & 64) * 5 + np.random.default_rng(0).integers(-9, 9, 40_000)
    job = hr.recording(file_with(tmp_path, word * 0, data=data)).slice(50).decimate(20)
    at, rising = edges_of(word, 6)
    for events in (job.events(3, threshold=160 * job.gains[3]), job.events("imec0.ap#AP3"), job.events("AP3")):
        assert_events(events, (at - 50) // 20, (FIRST + at) / RATE, rising)
    with pytest.warns(hr.HeadraceWarning, match="never crosses the threshold of 5,000. It lies between -21.09"):
        assert not len(job.events(3, threshold=5000))
    with pytest.raises(hr.UsageError, match="no digital lines"):
        hr.recording(data, rate=RATE).events(6)


def saturated(folder):
    """Return a job that blanks two stretches, one of them across two tasks, and clips a third."""
    data = noise(200_000, CHANNELS, scale=10)
    data[10_000:10_300], data[65_500:65_600], data[150_000:150_040, 5] = 511, -512, 400
    job = hr.recording(file_with(folder, pulses(200_000), data=data)).blank_saturation(500)
    return job.map(lambda block: block * 100, version=1)


def test_noise_on_a_slow_edge_adds_no_events(tmp_path):
    wave = np.clip(30 * np.cos(2 * np.pi * np.arange(5 * RATE) / RATE), -1, 1) * 3000
    recording = hr.recording(
        (wave + np.random.default_rng(0).normal(0, 40, len(wave)))[:, None].astype("int16"), rate=RATE
    )
    events = recording.events("0")
    np.testing.assert_allclose(events["time"], np.arange(0.25, 5, 0.5), atol=10 / RATE)
    assert events["rising"].to_pylist() == [False, True] * 5
    assert len(recording.events(0, threshold=0)) > 10
    recording.decimate(12).write(tmp_path / "slow.bin")
    with pytest.warns(hr.HeadraceWarning, match="may have lost short pulses"):
        assert hr.recording(tmp_path / "slow.bin").events("0").schema.metadata[b"rate"] == b"2500.0"


def test_a_digital_word_is_named_by_the_end_of_its_id(tmp_path):
    recording = hr.recording(file_with(tmp_path, pulses(9000)))
    assert recording.events("SY0") == recording.events()


def test_blanked_and_clipped_periods_are_stored_and_follow_later_steps(tmp_path):
    job = saturated(tmp_path / "run")
    assert "412 blanked samples" in str(job.write(tmp_path / "out.bin"))
    assert json.loads((tmp_path / "out.bin.json").read_text())["counts"] == {"clipped": 40, "blanked": 412}
    stored = hr.recording(tmp_path / "out.bin")
    assert stored.periods == {
        "blanked": [(9997, 10_303), (65_497, 65_603)],
        "clipped": [(150_000, 150_040)],
        "filled": [],
    }
    job.astype("int16").slice(10_000).decimate(10, antialias=False).write(tmp_path / "lfp.bin")
    for each in (stored.slice(10_000).decimate(10), hr.recording(tmp_path / "lfp.bin")):
        assert each.periods == {"blanked": [(0, 31), (5549, 5561)], "clipped": [(14_000, 14_004)], "filled": []}


@pytest.mark.parametrize("log", ["kept", "lost", "cut"])
def test_events_and_periods_are_the_same_when_parts_share_the_work(tmp_path, log):
    job = saturated(tmp_path / "run").astype("int16").decimate(2, antialias=False)
    (whole := tmp_path / "whole").mkdir()
    job.write(whole / "out.bin")
    job.write(tmp_path / "out.bin", part=(0, 2))
    (marks,) = (tmp_path / "out.bin.partial" / "files").glob(".marks*")
    marks.write_bytes({"kept": marks.read_bytes(), "lost": b"", "cut": marks.read_bytes()[:-9]}[log])
    job.write(tmp_path / "out.bin", part=(1, 2))
    for file in whole.iterdir():
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_a_sync_channel_of_noise_gives_no_file_of_events(tmp_path):
    report = hr.recording(spikeglx(tmp_path / "run", noise(9000, 9))).decimate(3).write(tmp_path / "out.bin")
    assert "change at most samples" in str(report)
    assert not (tmp_path / "out.bin.events.npy").exists()


def test_a_finished_output_is_not_taken_for_one_with_another_clock(tmp_path):
    path = file_with(tmp_path / "run", pulses(900))
    hr.recording(path).write(tmp_path / "out.bin")
    meta = path.with_suffix(".meta")
    meta.write_text(meta.read_text().replace(f"firstSample={FIRST}", "firstSample=7"))
    with pytest.raises(hr.OutputError, match="clock changed"):
        hr.recording(path).write(tmp_path / "out.bin")
    sidecar = json.loads((tmp_path / "out.bin.json").read_text())
    del sidecar["start_time"], sidecar["events"]
    (tmp_path / "out.bin.json").write_text(json.dumps(sidecar))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = hr.recording(path).write(tmp_path / "out.bin")
    assert "lacks its input's times and events" in str(report) + " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("seed", range(8))
def test_timestamps_are_followed_through_drift_and_dropped_samples(seed):
    random, samples = np.random.default_rng(seed), 300_000
    steps = np.ones(samples, np.int64)
    dropped = np.sort(random.choice(np.arange(1, samples), [0, 1, 7, 60][seed % 4], replace=False))
    steps[dropped] += random.choice([1, 2, 1000], len(dropped))
    numbers = 10**9 + np.cumsum(steps)
    times = numbers / RATE if seed < 4 else 5 + numbers / (RATE + 1.3) + 2e-5 * np.sin(numbers / 90_000)
    fields = timing.clock_fields(numbers, RATE, ticks_per_second=RATE) if seed < 4 else timing.clock_fields(times, RATE)
    metadata = Metadata(RATE, samples, INT16, ("0",), **fields)
    assert np.abs(metadata.times(0, samples) - times).max() < 0.02 / RATE
    np.testing.assert_allclose([gap.stop for gap in metadata.gaps], times[dropped], rtol=0, atol=0.02 / RATE)
