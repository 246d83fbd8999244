"""The FLAC kernel gives libsndfile's samples to the bit, or gives nothing."""

import io

import numpy as np
import pytest
import soundfile

from headrace.media.kernels.flac import FlacFile


def signals(frames):
    """Sounds that make an encoder use each kind of subframe, and each way to couple two channels."""
    rng = np.random.default_rng(0)
    tones = sum(0.08 * np.sin(np.arange(frames) * rng.uniform(0.01, 2)) for _ in range(8))
    hiss, noise = rng.normal(0, 0.002, (2, frames)), rng.uniform(-1, 1, frames)
    return {
        "tones": [tones + hiss[0]],
        "silence, then a level": [np.arange(frames) // 9000 * 0.125 % 1],
        "noise": [noise],
        "clicks": [(rng.random(frames) < 0.002) * noise],
        "wasted bits": [np.round(tones * 32) / 32],
        "mid and side": [tones + 20 * hiss[0], tones - 20 * hiss[0]],
        "left and side": [tones, tones + 20 * hiss[0]],
        "side and right": [tones + 20 * hiss[0], tones],
        "opposite": [noise, -noise],
        "eight channels": [tones * 0.1 * channel + hiss[channel % 2] for channel in range(8)],
    }


def encoded(channels, subtype="PCM_16", level=0.6, rate=44100):
    soundfile.write(file := io.BytesIO(), np.transpose(channels), rate, subtype, format="FLAC", compression_level=level)
    return file.getvalue(), soundfile.read(io.BytesIO(file.getvalue()), dtype="float32", always_2d=True)[0]


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
@pytest.mark.parametrize(("level", "rate", "frames"), [(0, 11025, 20_000), (0.6, 44100, 16_400), (1, 7000, 20_480)])
def test_any_range_of_any_kind_of_sound_is_exact(subtype, level, rate, frames):
    rng = np.random.default_rng(1)
    for name, channels in signals(frames).items():
        data, expected = encoded(channels, subtype, level, rate)
        for start, stop in [
            (0, frames),
            (frames - 1, frames),
            (4096, 8192),
            *np.sort(rng.integers(frames, size=(5, 2))).tolist(),
        ]:
            assert np.array_equal(FlacFile.of(data).read(start, stop), expected[start:stop]), (name, start)


def test_frames_whose_numbers_take_several_bytes_are_found():
    data, expected = encoded([np.arange(2_500_000) % 977 / 977], level=0)
    for start in range(0, len(expected), 99_991):
        assert np.array_equal(FlacFile.of(data).read(start, start + 200), expected[start : start + 200])


def test_a_changed_or_shortened_file_gives_the_true_samples_or_none():
    rng, (data, expected), refused = np.random.default_rng(0), encoded(signals(5000)["mid and side"], level=0.3), 0
    for attempt in range(3000):
        changed = bytearray(data[: rng.integers(len(data))] if attempt % 5 == 0 else data)
        if attempt % 5:
            changed[rng.integers(42, 200 if attempt % 2 else len(data))] = rng.integers(256)
        start = int(rng.integers(5000))
        found = (file := FlacFile.of(bytes(changed))) and file.read(start, 5000)
        assert found is None or np.array_equal(found, expected[start:])
        refused += found is None
    assert 1000 < refused < 3000


def test_residuals_that_are_stored_as_plain_numbers_are_read():
    """libFLAC never writes these, so the file is put together here, and libsndfile confirms it."""

    def packed(*fields):
        text = "".join(format(value % (1 << bits), f"0{bits}b") for value, bits in fields)
        return int(text + "0" * (-len(text) % 8), 2).to_bytes(-(-len(text) // 8))

    def with_crc(data, polynomial, bits):
        remainder = int.from_bytes(data) << bits
        while remainder >> bits:
            remainder ^= polynomial << remainder.bit_length() - bits - 1
        return data + remainder.to_bytes(bits // 8)

    info = packed((0x80, 8), (34, 24), (16, 16), (16, 16), (0, 48), (8000, 20), (0, 3), (15, 5), (16, 36), (0, 128))
    header = with_crc(packed((0xFFF8, 16), (6, 4), (0, 4), (0, 4), (4, 3), (0, 1), (0, 8), (15, 8)), 0x107, 8)
    steps = [5, -7, 0, 15, -16, 1, 2]
    body = packed(
        (9, 7), (0, 1), (100, 16), (0, 2), (1, 4), (15, 4), (5, 5), *((it, 5) for it in steps), (15, 4), (0, 5)
    )
    data = b"fLaC" + info + with_crc(header + body, 0x18005, 16)
    expected = np.cumsum([100, *steps, *[0] * 8]) / 32768
    assert np.array_equal(soundfile.read(io.BytesIO(data))[0], expected)
    assert np.array_equal(FlacFile.of(data).read(0, 16)[:, 0], expected)
