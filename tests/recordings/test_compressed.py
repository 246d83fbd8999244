"""SpikeInterface's Zarr and mtscomp's .cbin, as their own libraries write and read them."""

import hashlib
import json
import shutil
import threading
import warnings
from collections import Counter

import mtscomp
import numcodecs
import numpy as np
import probeinterface
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.recordings import chunk_cache
from headrace.recordings.readers.cbin import CbinTable
from headrace.recordings.readers.zarr_store import ZarrTable
from tests.recordings.made import RATE, noise, spikeglx
from tests.support import python, tree_bytes

SAMPLES, CHANNELS = 50_000, 130
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def x():
    return noise(SAMPLES, CHANNELS, scale=3)


def store(path, x, version=3, chunk=(12_000, CHANNELS), attributes=(), **options):
    """As SpikeInterface lays one out."""
    attributes = {"sampling_frequency": RATE, "num_segments": 1, **dict(attributes)}
    root = zarr.open_group(path, mode="w", zarr_format=version, attributes=attributes)
    blosc = numcodecs.Blosc("lz4", 1, 2) if version == 2 else zarr.codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")
    root.create_array("traces_seg0", data=x, chunks=chunk, **{"compressors": blosc, **options})
    root.create_array("channel_ids", data=np.arange(x.shape[1]) + 10)
    root.create_group("properties").create_array("gain_to_uV", data=np.full(x.shape[1], 0.195))
    return path


def compress(path, x, **options):
    x.tofile(path.with_suffix(".bin"))
    options = {"chunk_duration": 0.4, "n_threads": 1, "check_after_compress": False, "quiet": True, **options}
    mtscomp.compress(path.with_suffix(".bin"), path, path.with_suffix(".ch"), RATE, x.shape[1], x.dtype, **options)
    path.with_suffix(".bin").unlink()
    return path


def codec(name, **options):
    with warnings.catch_warnings(action="ignore"):
        return getattr(zarr.codecs, name)(**options)


LAYOUTS = {
    "3": {},
    "2": {"version": 2},
    "columns": {"chunk": (700, 50)},
    "2, nested, by columns": {"version": 2, "chunk": (700, 50), "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "2, Fortran": {"version": 2, "order": "F"},
    "2, differences": {"version": 2, "filters": numcodecs.Delta("int16"), "compressors": numcodecs.LZMA(preset=0)},
    "3, differences": {"filters": codec("Delta", dtype="int16")},
    "3, shards": {"chunk": (500, 65), "shards": (1000, CHANNELS)},
    "3, zstd": {"compressors": zarr.codecs.ZstdCodec()},
    "3, big-endian": {"serializer": zarr.codecs.BytesCodec(endian="big")},
    "3, plain": {"compressors": None},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zarr_of_any_version_layout_and_codec_is_read_exactly(x, tmp_path, layout):
    with warnings.catch_warnings(action="ignore"):
        path = store(tmp_path / "in.zarr", x[:2500], **{"chunk": (700, CHANNELS), **LAYOUTS[layout]})
    opened = hr.recording(path)
    np.testing.assert_array_equal(opened.read(), x[:2500])
    np.testing.assert_array_equal(opened.read(699, 1401), x[699:1401])
    assert (opened.channel_ids[0], opened.gains[0], opened.rate) == ("10", 0.195, RATE)


def test_an_earlier_spikeinterfaces_probe_is_put_in_the_channels_order(x, tmp_path):
    probes, wiring = probeinterface.ProbeGroup(), np.roll(np.arange(CHANNELS), 3)
    probe = probeinterface.generate_linear_probe(CHANNELS)
    probe.set_device_channel_indices(wiring)
    probes.add_probe(probe)
    path = store(tmp_path / "in.zarr", x[:99], 2, attributes={"probe": probes.to_dict(array_as_list=True)})
    np.testing.assert_array_equal(hr.recording(path).positions[wiring], probe.contact_positions)


def test_zarr_with_a_vector_of_times_keeps_its_start_and_its_gaps(x, tmp_path):
    times = 7.5 + np.arange(99) / RATE + 2 * (np.arange(99) >= 40)
    zarr.open_group(store(tmp_path / "in.zarr", x[:99])).create_array("times_seg0", data=times)
    np.testing.assert_allclose(hr.recording(tmp_path / "in.zarr").times(0, 99), times, rtol=0, atol=1e-9)


@pytest.mark.parametrize("layout", ["3", "2", "2, nested, by columns", "2, Fortran", "3, shards", "3, zstd"])
def test_a_store_that_lacks_a_chunk_is_refused_by_either_way_in(x, tmp_path, layout):
    from spikeinterface.core import read_zarr

    path = store(tmp_path / "in.zarr", x[:2500], **{"chunk": (700, CHANNELS), **LAYOUTS[layout]})
    max(file for file in (path / "traces_seg0").rglob("*[0-9]") if file.is_file()).unlink()
    for source in (path, read_zarr(path), [path, path]):
        with pytest.raises(hr.InputError, match=r'lacks 1 chunk of samples.*gaps="zero"'):
            hr.recording(source)


def test_absent_cut_or_unknown_zarr_is_never_read_silently(x, tmp_path):
    path = store(tmp_path / "in.zarr", x)
    (path / "traces_seg0/c/1/0").unlink()
    with pytest.warns(hr.HeadraceWarning, match="1 of the 5 chunks.*are absent"):
        opened = hr.recording(path, gaps="zero")
    np.testing.assert_array_equal(opened.read(), zarr.open(path)["traces_seg0"][:])
    (path / "traces_seg0/c/3/0").write_bytes((path / "traces_seg0/c/3/0").read_bytes()[:-9])
    np.testing.assert_array_equal(opened.read(24_000, 36_000), x[24_000:36_000])
    with pytest.raises(hr.InputError, match=r"Chunk 3 .* sample 36,000, cannot be read"):
        opened.write(tmp_path / "out.bin")
    described = path / "traces_seg0/zarr.json"
    described.write_text(described.read_text().replace('"blosc"', '"unheard_of"'))
    with pytest.raises(hr.InputError, match="Install the package that has its codec"):
        hr.recording(path)
    with pytest.raises(hr.InputError, match="not a recording as SpikeInterface saves one"):
        hr.recording(path / "properties")


@pytest.mark.parametrize("dtype", ["int16", "uint16", "float32"])
@pytest.mark.parametrize(
    "options", [{}, {"chunk_order": "C"}, {"do_spatial_diff": True}, {"do_time_diff": False}], ids=str
)
def test_cbin_is_read_as_mtscomp_reads_it(tmp_path, dtype, options):
    path = compress(tmp_path / "in.cbin", noise(700, 45, scale=9000, dtype=dtype), chunk_duration=0.01, **options)
    for source in (path, path.with_suffix(".ch"), tmp_path):
        np.testing.assert_array_equal(hr.recording(source).read(), mtscomp.decompress(path)[:])


def test_a_compressed_spikeglx_file_has_its_facts_and_its_sync(tmp_path):
    from spikeinterface.extractors import read_cbin_ibl

    x = noise(900, 385)
    plain = spikeglx(tmp_path, x, snsSaveChanSubset="0:383,768")
    metadata = hr.recording(plain)._metadata.to_json()
    path = compress(plain.with_suffix(".cbin"), x, chunk_duration=0.01)
    for source in (path, path.with_suffix(".meta"), tmp_path):
        assert hr.recording(source)._metadata.to_json() == metadata
    np.testing.assert_array_equal(hr.recording(path).sync.read(), x[:, -1:])
    bridged = hr.recording(read_cbin_ibl(cbin_file_path=path))
    np.testing.assert_array_equal(bridged.read(), x[:, :-1])
    assert not bridged.write(tmp_path / "out" / "x.bin").notes
    with pytest.raises(hr.OutputError, match="would replace the input"):
        hr.recording(path).write(path, overwrite=True)


def test_a_damaged_cbin_or_index_is_named(samples, tmp_path):
    path = compress(tmp_path / "in.cbin", noise(900, 5), chunk_duration=0.01)
    packed, index = path.read_bytes(), json.loads(path.with_suffix(".ch").read_text())
    for at in (index["chunk_offsets"][1] + 99, index["chunk_offsets"][2] - 1):  # In the samples, and in the checksum.
        path.write_bytes(packed[:at] + bytes([packed[at] ^ 1]) + packed[at + 1 :])
        with pytest.raises(hr.InputError, match=r"Chunk 1 .* sample 300, cannot be read"):
            hr.recording(path).read()
    path.write_bytes(packed)
    for change, message in (
        ({"n_channels": 6}, "fewer samples"),
        ({"n_channels": 4}, "more samples"),
        ({"chunk_bounds": [0, 600, 300, 900]}, "do not rise"),
        ({"algorithm": "lzma"}, "its algorithm is 'lzma'"),
        ({"dtype": "int64"}, "holds int64"),
    ):
        path.with_suffix(".ch").write_text(json.dumps(index | change))
        with pytest.raises(hr.InputError, match=message):
            hr.recording(path).read()
    shutil.copy(samples / "spikeglx" / "mtscomp.ap.ch", path.with_suffix(".ch"))
    with pytest.raises(hr.InputError, match="says 12,028,183: it is cut"):
        hr.recording(path)
    path.with_suffix(".ch").unlink()
    with pytest.raises(hr.InputError, match=r"in\.ch is missing"):
        hr.recording(path)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "float32"])
def test_mtscomp_reads_what_we_write_exactly(tmp_path, dtype):
    x = noise(9000, 131, scale=9000, dtype=dtype)
    hr.recording(x, rate=RATE).write(tmp_path / "out.cbin")
    reader = mtscomp.decompress(tmp_path / "out.cbin", tmp_path / "out.ch")
    np.testing.assert_array_equal(reader[:], x)
    assert reader.cmeta.sha1_compressed == hashlib.sha1((tmp_path / "out.cbin").read_bytes()).hexdigest()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.cbin", "out.cbin.json", "out.ch"]


@pytest.mark.filterwarnings("ignore:cpus=6")
@pytest.mark.parametrize("kind", [ZarrTable, CbinTable])
def test_each_chunk_is_decoded_once_and_any_budget_gives_the_same_bytes(x, tmp_path, monkeypatch, kind):
    path = store(tmp_path / "in.zarr", x) if kind is ZarrTable else compress(tmp_path / "in.cbin", x)
    decoded, decode = Counter(), kind.decode
    monkeypatch.setattr(
        kind, "decode", lambda table, index, into: decoded.update([index]) or decode(table, index, into)
    )
    job = hr.recording(path).bandpass(300, 6000).reference()
    with pytest.raises(hr.BudgetError) as refused:
        job.write(tmp_path / "out.bin", memory="1MB")
    least, outputs = str(refused.value).partition('memory="')[2].partition('"')[0], []
    for options in ({"cpus": 1}, {"cpus": 6}, {"cpus": 6, "memory": least}):
        decoded.clear()
        job.write(tmp_path / "out.bin", overwrite=True, durable=False, **options)
        assert decoded == dict.fromkeys(range(5), 1)
        outputs.append(tree_bytes(tmp_path / "out.bin"))
    assert outputs[0] == outputs[1] == outputs[2]
    assert outputs[0][""] == hr.recording(x, rate=RATE).bandpass(300, 6000).reference().read().tobytes()


def test_the_budget_covers_the_decoded_chunks(tmp_path):
    path = store(tmp_path / "in.zarr", np.tile(noise(3000, 384, scale=3), (50, 1)), chunk=(30_000, 384))
    code = """if True:
        import sys, headrace as hr
        job = hr.recording(sys.argv[1]).bandpass(300, 6000).reference()
        job._chain().prepare()
        print(job.write(sys.argv[2], memory="110MB", durable=False).peak_memory)
    """
    assert 46e6 < int(python(code, path, tmp_path / "out.bin")) <= 110e6


class Counting:
    """Each row holds its own number."""

    columns, dtype, chunk_rows, bounds = 1, np.dtype("int64"), 7, (0, 7, 10, 17, 18, 25, 30)

    def decode(self, index, into):
        into[:] = -1
        into[: self.bounds[index + 1] - self.bounds[index], 0] = range(*self.bounds[index : index + 2])


@settings(max_examples=40)
@given(st.integers(1, 4), st.lists(st.lists(st.tuples(st.integers(0, 29), st.integers(1, 30))), min_size=2, max_size=5))
def test_a_cache_of_any_size_serves_any_threads_in_any_order(slots, reads):
    tables, wrong = [Counting(), Counting()], []
    caches = chunk_cache.Caches(tables, slots, ahead=2)

    def read(spans):
        with caches.in_use():
            for start, length in spans:
                rows = np.empty((min(length, 30 - start), 1), np.int64)
                chunk_cache.fill(tables[length % 2], rows, start)
                wrong.append(list(rows[:, 0]) != list(range(start, start + len(rows))))

    threads = [threading.Thread(target=read, args=(spans,), daemon=True) for spans in reads]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert wrong == [False] * sum(map(len, reads))
