"""Every built-in reader keeps the promises of `SignalSource`, and the suite catches a source that does not."""

import itertools
import zlib
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import headrace as hr
from headrace.extend import Metadata, SignalSource, make_events
from headrace.extend.testing import check_signal_format, check_signal_source
from headrace.recordings import opening
from headrace.recordings.readers import headerless
from tests.recordings import acquisitions, vendor_files
from tests.recordings.made import RATE, noise, spikeglx
from tests.recordings.test_vendor_files import nwb

X = noise(1536, 5)
UNSIGNED = noise(1536, 4, dtype=np.uint16)


def output(name, **options):
    def make(folder):
        hr.recording(spikeglx(folder / "raw", X)).write(folder / name, durable=False, **options)
        return folder / name, X[:, :4]

    return make


def bare_cbin(folder):
    hr.recording(X, rate=RATE).write(folder / "a.cbin", durable=False)
    (folder / "a.cbin.json").unlink()
    return folder / "a.cbin", X


def open_ephys(folder):
    channels = [{"channel_name": name, "bit_volts": 0.195} for name in ("CH1", "AUX1", "CH2", "CH3", "CH4")]
    return acquisitions.write_stream(folder, "Board-100.Rhythm", channels, X), X[:, [0, 2, 3, 4]]


def spikeinterface_zarr(folder):
    saved = pytest.importorskip("spikeinterface.core").NumpyRecording([X], RATE)
    saved.save(folder=folder / "a.zarr", format="zarr", chunk_size=500, progress_bar=False)
    return folder / "a.zarr", X


def compressed_nwb(folder):
    data = pytest.importorskip("pynwb").H5DataIO(X[:, :4], chunks=(500, 3), compression="gzip")
    return nwb(folder / "a.nwb", raw={"data": data, "rate": 1.0}), X[:, :4]


def intan(folder):
    return vendor_files.intan(folder / "a.rhd", UNSIGNED, np.arange(1536), np.arange(1536) // 9 % 2, [0]), UNSIGNED


FILES = {
    **{f"output{suffix}": output(f"a{suffix}") for suffix in (".bin", "", ".zarr", ".cbin", ".nwb")},
    "output.gzip": output("a.zarr", codec="gzip"),
    "spikeglx": lambda folder: (spikeglx(folder, X), X[:, :4]),
    **{each.__name__: each for each in (bare_cbin, open_ephys, spikeinterface_zarr, compressed_nwb, intan)},
}


@pytest.mark.parametrize("make", FILES.values(), ids=FILES)
def test_each_built_in_format_conforms(tmp_path, make):
    path, expected = make(tmp_path)
    check_signal_format(next(each for each in opening.formats_for(path) if each.find(path)), path, expected)


def test_headerless_files_and_arrays_conform(tmp_path):
    stated = headerless.StatedLayout(RATE, 5, None)
    X.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", np.asfortranarray(X))
    check_signal_source(headerless.open_binary(tmp_path / "a.bin", stated, []), X)
    check_signal_source(headerless.open_npy(tmp_path / "a.npy", stated), X)
    check_signal_source(headerless.open_array(X, stated), X)


class Packed(SignalSource):
    """Compressed chunks in memory, with an event of its own."""

    metadata = Metadata(RATE, len(X), X.dtype, tuple("abcde"))
    chunk_bounds, scratch_bytes = (0, 700, 1400, 1536), 50_000

    def __init__(self):
        self.chunks = {at: zlib.compress(X[at:end].tobytes()) for at, end in itertools.pairwise(self.chunk_bounds)}
        self.reads = Counter()

    def read(self, start, stop, out):
        self.reads[start] += 1
        out[:] = np.frombuffer(zlib.decompress(self.chunks[start]), X.dtype).reshape(out.shape)

    def identity(self):
        return "packed"

    def events(self):
        return make_events([900], [900 / RATE], [2], [True])


def test_a_users_chunks_are_decoded_once_for_two_outputs_and_its_events_are_kept(tmp_path):
    check_signal_source(Packed(), X)
    opened = hr.recording(source := Packed())
    hr.write_all({tmp_path / "a.bin": opened.slice(5), tmp_path / "b.bin": opened.select([1])}, durable=False)
    assert source.reads == {0: 1, 700: 1, 1400: 1}
    assert_array_equal((written := hr.recording(tmp_path / "a.bin")).read(), X[5:])
    assert written.events()["sample"].to_pylist() == [895]


@pytest.mark.parametrize(
    ("read", "said"),
    [
        (lambda start, stop, out: np.copyto(out[:-1], X[start : stop - 1]), "fill all of out"),
        (lambda start, stop, out: np.copyto(out, X[: stop - start]), "differ when read alone"),
        (lambda start, stop, out: np.copyto(out, np.tile(X, (99, 1))[start:stop]), "set scratch_bytes"),
    ],
    ids=["short", "misplaced", "wasteful"],
)
def test_the_suite_names_the_promise_that_a_source_breaks(read, said):
    broken = type(
        "Broken", (Packed,), {"chunk_bounds": None, "__init__": lambda self: None, "read": staticmethod(read)}
    )
    with pytest.raises(AssertionError, match=said):
        check_signal_source(broken())


def test_a_source_with_no_files_and_no_identity_is_not_written(tmp_path):
    anonymous = type("Anonymous", (Packed,), {"identity": SignalSource.identity})
    with pytest.raises(hr.UsageError, match="Set its files, or define its identity"):
        hr.recording(anonymous()).write(tmp_path / "a.bin")
