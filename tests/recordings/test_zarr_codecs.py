"""Zarr outputs in each format and codec, as the zarr library reads them."""

import numcodecs
import numpy as np
import pytest
import zarr
from scipy import signal

import headrace as hr
from headrace.recordings import codecs
from tests.recordings.made import RATE, noise, spikeglx

QUIET = {"progress": False, "durable": False}
pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in", "ignore:Multi-threading is supported")
CODECS = {
    "default": (None, "blosc"),
    "lz4:9": ("LZ4:9", "blosc"),
    "gzip": ("gzip", "gzip"),
    "lzma": ("lzma:0", "lzma"),
    "wavpack": ("wavpack", "wavpack"),
    "of numcodecs": (numcodecs.Zstd(3), "zstd"),
    "of zarr": (zarr.codecs.BloscCodec(cname="zlib", shuffle="shuffle"), "blosc"),
}


def stored_bytes(path):
    return sum(chunk.stat().st_size for chunk in (path / "traces_seg0").glob("*.0"))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", CODECS)
def test_each_codec_is_read_exactly_by_zarr_and_by_us(tmp_path, name, zarr_format):
    codec, stored = CODECS[name]
    if name == "wavpack":
        pytest.importorskip("wavpack_numcodecs")
    x = noise(5000, 6, scale=30_000)  # It does not compress.
    hr.recording(spikeglx(tmp_path, x)).write(
        path := tmp_path / "x.zarr", codec=codec, zarr_format=zarr_format, **QUIET
    )
    root, ours = zarr.open_group(path, mode="r", zarr_format=zarr_format), hr.recording(path)
    assert stored in (path / "traces_seg0" / {2: ".zarray", 3: "zarr.json"}[zarr_format]).read_text()
    np.testing.assert_array_equal(np.column_stack([root["traces_seg0"][:], root["sync_seg0"][:]]), x)
    np.testing.assert_array_equal(np.column_stack([ours.read(), ours.sync.read()]), x)
    np.testing.assert_array_equal(root["events/sample"][:], ours.events()["sample"])
    assert np.count_nonzero(root["events/line"][:] == 0) == np.count_nonzero(np.diff(x[:, -1] & 1))


@pytest.mark.parametrize("level", [1, 5])
def test_zarr_is_no_larger_than_spikeinterfaces_with_the_same_codec(tmp_path, level):
    from spikeinterface.core import NumpyRecording

    white = np.random.default_rng(0).normal(0, 6, (32_768, 64))
    x = np.rint(signal.sosfilt(signal.butter(5, (300, 6000), "bandpass", fs=RATE, output="sos"), white, axis=0))
    x, codec = x.astype("int16"), zarr.codecs.BloscCodec(cname="zstd", clevel=level, shuffle="bitshuffle")
    hr.recording(x, rate=RATE).write(tmp_path / "ours.zarr", codec=codec, **QUIET)
    NumpyRecording([x], RATE).save(folder=tmp_path / "theirs.zarr", format="zarr", compressors=codec)
    theirs = sum(path.stat().st_size for path in (tmp_path / "theirs.zarr/traces_seg0/c").rglob("0") if path.is_file())
    assert 0 < stored_bytes(tmp_path / "ours.zarr") <= theirs


def test_wavpack_gives_its_own_packages_bytes_and_may_lose_bits_of_all_but_the_sync_channel(tmp_path):
    package = pytest.importorskip("wavpack_numcodecs")
    x, codec = noise(5000, 6), codecs.choose_codec("wavpack")
    assert codecs._wavpack_encoder(), "wavpack-numcodecs has moved its C function, so compressing holds the GIL"
    assert bytes(codec.encode(x)) == codec.load().encode(x)
    hr.recording(spikeglx(tmp_path, x)).write(tmp_path / "x.zarr", codec=package.WavPack(bps=3), **QUIET)
    lossy = hr.recording(tmp_path / "x.zarr")
    assert 0 < np.std(lossy.read() - x[:, :-1]) < 0.5 * np.std(x)
    np.testing.assert_array_equal(lossy.sync.read(), x[:, -1:])
    with pytest.raises(hr.UsageError, match="WavPack cannot store uint16"):
        hr.recording(x.view("uint16"), rate=RATE).write(tmp_path / "y.zarr", codec="wavpack")


def test_unfinished_work_is_never_mixed_with_another_codec_or_format(tmp_path, monkeypatch):
    def fail_last(block):
        return block if len(block) > 1000 or not armed else 1 / 0

    x, path, armed = noise(8192 + 1000, 256), tmp_path / "x.zarr", True
    job = hr.recording(x, rate=RATE).map(fail_last, version=1)
    with monkeypatch.context() as earlier:  # Headrace 0.1.0 had smaller blocks, and each chunk states its own.
        earlier.setitem(codecs.DEFAULT_CODEC.config, "blocksize", 1 << 18)
        with pytest.raises(hr.StageError):
            job.write(path, cpus=1, **QUIET)
    armed = False
    for options in ({"codec": "lz4"}, {"zarr_format": 2}):
        with pytest.raises(hr.OutputError, match="unfinished work from another job: its format changed"):
            job.write(path, **options)
    assert job.write(path, codec="zstd", **QUIET).reused == 1
    np.testing.assert_array_equal(zarr.open_array(path / "traces_seg0")[:], x)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.zarr", {"codec": "mp3"}, r"It takes a name \(zstd, .*wavpack"),
        ("x.zarr", {"codec": "zstd:20"}, "the levels of zstd are 1 to 9"),
        ("x.zarr", {"codec": numcodecs.Pickle()}, "one of these compressors"),
        ("x.zarr", {"codec": numcodecs.Zlib(99)}, "cannot compress"),
        ("x.zarr", {"zarr_format": 4}, "It is 2 or 3"),
        ("x.bin", {"codec": "zstd"}, r"codec= is for \.zarr outputs"),
        ("x.zarr", {"metadata": {}}, r"metadata= is for \.nwb outputs"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused_before_anything_is_written(tmp_path, name, options, message):
    with pytest.raises(hr.UsageError, match=message):
        hr.recording(noise(10, 2), rate=RATE).write(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
