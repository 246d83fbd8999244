"""`decode_audio` gives what soundfile and soxr give for the whole file, or a slice of that."""

import functools
import io

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import soxr

import headrace as hr
from headrace.errors import HeadraceWarning, StageError, UsageError

KINDS = [("WAV", "PCM_16"), ("WAV", "PCM_24"), ("WAV", "FLOAT"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24")]
KINDS += [("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"), ("OGG", "OPUS")]


@functools.cache
def encoded(format="FLAC", subtype=None, rate=44100, channels=2, seconds=4.0):
    rate = 48000 if subtype == "OPUS" else rate
    times = np.arange(int(seconds * rate))[:, None] / rate
    sweep = 0.4 * np.sin(2 * np.pi * 200 * np.arange(1, channels + 1) * times * (1 + times))
    samples = sweep + np.random.default_rng(0).uniform(-0.1, 0.1, sweep.shape)
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def expected(data, rate=None, mono=True):
    samples, given = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    samples = samples.mean(axis=1) if mono else samples
    return (soxr.resample(samples, given, rate) if rate and rate != given else samples).T


def rows_of(values):
    return hr.items([{"audio": value, "label": at} for at, value in enumerate(values)])


@pytest.mark.parametrize(("rate", "mono"), [(None, True), (None, False), (16000, True), (48000, False)])
def test_whole_files_give_what_soundfile_and_soxr_give(rate, mono):
    data = [encoded(*kind) for kind in KINDS] + [encoded(channels=count, rate=8000) for count in (1, 5)]
    data += [encoded("WAV", seconds=seconds) for seconds in (0, 0.0001, 0.0123, 0.51)] + [encoded("MP3", seconds=6.5)]
    for row, each in zip(rows_of(data).decode_audio("audio", rate=rate, mono=mono), data, strict=True):
        np.testing.assert_allclose(row["audio"], expected(each, rate, mono), atol=2e-6, strict=True)
        assert row["audio_length"] == row["audio"].shape[-1]
        assert row["audio_rate"] == (rate or soundfile.info(io.BytesIO(each)).samplerate)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rate", [None, 16000, 96000])
def test_an_excerpt_is_a_slice_of_the_whole_at_a_uniform_place(kind, rate, capfd):
    whole, count = expected(encoded(*kind), rate), 12
    draws = hr.items(range(count)).map(lambda _, rng: rng.random(), rng=True)
    for row, draw in zip(
        rows_of([encoded(*kind)] * count).decode_audio("audio", rate=rate, seconds=0.5), draws, strict=True
    ):
        length = row["audio_rate"] // 2
        start = int(draw * (len(whole) - length + 1))
        np.testing.assert_allclose(row["audio"], whole[start : start + length], atol=1e-5, strict=True)
    assert capfd.readouterr().err == ""


def test_an_excerpt_decodes_little_more_than_itself(monkeypatch):
    read, frames = soundfile.SoundFile.read, []
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda file, count, *a, **k: frames.append(count) or read(file, count, *a, **k)
    )
    list(rows_of([encoded("OGG"), encoded("FLAC")]).decode_audio("audio", rate=16000, seconds=0.5))
    assert 22050 <= sum(frames) < 24000  # The FLAC file is the kernel's.


def test_batches_are_padded_and_have_their_lengths():
    data = [encoded(seconds=seconds) for seconds in (0.25, 1.0)]
    (whole,) = rows_of(data).decode_audio("audio", rate=8000).batch(2, pad=0)
    (excerpts,) = rows_of(data).decode_audio("audio", rate=8000, seconds=0.5).batch(2)
    assert (whole["audio"].shape, whole["audio_length"].tolist()) == ((2, 8000), [2000, 8000])
    assert (excerpts["audio"].shape, excerpts["audio_length"].tolist()) == ((2, 4000), [2000, 4000])
    for batch in (whole, excerpts):
        np.testing.assert_allclose(batch["audio"][0, :2000], expected(data[0], 8000), atol=2e-6)
        assert batch["audio"].dtype == np.float32
        assert not batch["audio"][0, 2000:].any()


def test_excerpts_are_the_same_whatever_the_cpus_and_after_a_resume():
    batches = rows_of([encoded()] * 32).shuffle(seed=1).decode_audio("audio", rate=16000, seconds=0.1).batch(2)
    with batches.loader(cpus=1) as loader:
        found = iter(loader)
        first, state, rest = next(found), loader.state_dict(), [batch["audio"] for batch in found]
        assert not np.array_equal(next(iter(loader))["audio"], first["audio"])
    with batches.loader(cpus=None) as loader:
        loader.load_state_dict(state)
        assert np.array_equal([batch["audio"] for batch in loader], rest)


def test_paths_structs_and_stored_samples_give_the_same(tmp_path):
    (path := tmp_path / "really FLAC.raw").write_bytes(data := encoded(seconds=0.5))
    forms = [data, path, str(path), {"bytes": data, "path": "x"}, {"bytes": None, "path": str(path)}]
    forms += [{"array": expected(data, mono=False).astype(float), "sampling_rate": 44100, "path": "x"}]
    rows_of([data]).decode_audio("audio", mono=False).write(stored := tmp_path / "samples.arrow", progress=False)
    for row in (row for rows in (rows_of(forms), hr.records(stored)) for row in rows.decode_audio("audio", rate=8000)):
        np.testing.assert_allclose(row["audio"], expected(data, 8000), atol=2e-6, strict=True)
    with pytest.raises(hr.OutputError, match="overwrite"):
        rows_of([data]).decode_audio("audio", mono=False, rate=8000).write(stored, progress=False)
    with pytest.raises(UsageError, match="audio_rate"):
        list(rows_of([np.zeros(9)]).decode_audio("audio", rate=8000))


@pytest.mark.parametrize("damage", ["FLAC", "WAV", "text", "empty"])
def test_a_damaged_file_fails_alone_and_by_name(damage):
    data = (
        {"text": b"<html>Not found</html>", "empty": b""}.get(damage) if damage.islower() else encoded(damage)[:15000]
    )
    rows = rows_of([encoded(), {"bytes": data, "path": "calls/bad"}, encoded()]).decode_audio("audio")
    with pytest.raises(StageError, match="calls/bad cannot be decoded"):
        list(rows)
    with pytest.warns(HeadraceWarning, match="calls/bad"):
        assert [row["label"] for row in rows.loader(on_error="skip")] == [0, 2]


@pytest.mark.parametrize("seconds", [None, 0.5])
def test_files_whose_headers_do_not_know_their_length_give_all_that_they_hold(seconds):
    wav = encoded("WAV")
    piped = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]
    for data in (piped, encoded("MP3")[:15000], encoded("OGG")[:25000]):
        whole = expected(data)
        for row in rows_of([data] * 8).decode_audio("audio", seconds=seconds):
            assert row["audio_length"] == (22050 if seconds else len(whole))
            windows = np.lib.stride_tricks.sliding_window_view(whole[9000:], 4)  # An MP3 may begin with silence.
            start = np.abs(windows - row["audio"][9000:9004]).sum(axis=1).argmin()
            np.testing.assert_allclose(row["audio"], whole[start : start + row["audio_length"]], atol=1e-5)


@pytest.mark.parametrize("rate", [44100, 16000, 8000])
@pytest.mark.parametrize("is_loud_first", [True, False])
def test_an_mp3_of_a_varying_bit_rate_with_no_header_keeps_its_end(rate, is_loud_first, tmp_path):
    times = np.arange(3 * rate) / rate
    parts = [np.random.default_rng(0).uniform(-0.5, 0.5, rate), 0.1 * np.sin(2000 * times * (1 + times))]
    soundfile.write(file := io.BytesIO(), np.concatenate(parts[:: 1 if is_loud_first else -1]), rate, format="MP3")
    whole, data = expected(file.getvalue()), file.getvalue()
    (path := tmp_path / "bare.mp3").write_bytes(data[data.index(data[:2], 40) :])  # From the second frame on.
    delay = 1105  # The encoder's and the decoder's, which only the header tells.
    for row in rows_of([path.read_bytes(), str(path)]).decode_audio("audio"):
        np.testing.assert_allclose(row["audio"][delay : delay + len(whole)], whole, atol=1e-5)


def test_a_live_data_set_is_decoded_from_its_files_at_the_rate_that_it_declares():
    import datasets

    table = pa.table({"audio": [{"bytes": (data := encoded(seconds=0.5)), "path": "x.flac"}]})
    info = datasets.DatasetInfo(features=datasets.Features({"audio": datasets.Audio(sampling_rate=8000)}))
    (row,) = hr.records(datasets.Dataset(table, info=info)).decode_audio("audio")
    np.testing.assert_allclose(row["audio"], expected(data, 8000), atol=2e-6, strict=True)


def test_a_sound_past_the_limit_is_refused_before_it_is_decoded():
    with pytest.raises(StageError, match=r"the limit is 1,073,741,824.*seconds="):
        list(rows_of([encoded("WAV", rate=1, seconds=100_000)]).decode_audio("audio", rate=48000))


@pytest.mark.parametrize("options", [{"rate": 0}, {"rate": 0.5}, {"seconds": 0}, {"seconds": np.inf}, {"mono": "left"}])
def test_arguments_that_cannot_work_are_refused_at_once(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        hr.items([]).decode_audio("audio", **options)


def test_a_long_mp3_of_a_low_bit_rate_and_a_wav_that_cannot_seek_are_read_rightly():
    samples = 0.3 * np.sin(np.arange(600_000) / 9) + np.random.default_rng(0).normal(0, 0.03, 600_000)
    soundfile.write(mp3 := io.BytesIO(), samples, 22050, format="MP3", bitrate_mode="CONSTANT", compression_level=0.9)
    data = [mp3.getvalue(), encoded("WAV", "GSM610", 8000, 1)]
    for row, each in zip(rows_of(data).decode_audio("audio"), data, strict=True):
        np.testing.assert_allclose(row["audio"], expected(each), atol=2e-6, strict=True)
    (excerpt,) = rows_of(data[1:]).decode_audio("audio", seconds=1)
    assert excerpt["audio"].tobytes() in expected(data[1]).tobytes()


@pytest.mark.parametrize("length", [3, 3.0])
def test_a_length_in_other_units_cuts_no_samples(length):
    rows = hr.items([{"audio": np.ones(48000, np.float32), "sampling_rate": 16000, "audio_length": length}])
    assert [row["audio"].sum() for row in rows.decode_audio("audio")] == [48000]


@pytest.mark.parametrize(("name", "column"), [("a.tfrecord", "audio"), ("a.tar", "audio.npy")])
def test_decoded_samples_are_read_back_from_other_formats(name, column, tmp_path):
    sounds = [np.full(100 + n, n, np.float32) for n in range(9)]
    hr.items([{"audio": each, "audio_rate": 100} for each in sounds]).write(tmp_path / name)
    found = hr.records(tmp_path / name).decode_audio(column)
    assert [row[column].tolist() for row in found] == [each.tolist() for each in sounds]
