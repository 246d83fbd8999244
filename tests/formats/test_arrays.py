"""HDF5 files and Zarr stores give the rows that h5py and zarr were given, and decode their chunks whole."""

import collections
import itertools
import json
import shutil
import warnings

import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import headrace as hr
from headrace.cli.main import main
from headrace.extend.testing import check_record_format
from headrace.formats import hdf5
from headrace.formats import zarr as zarr_format

IS_OLD = zarr.__version__.startswith("2.")
HDF5_LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": True},
    "gzip": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf", "fletcher32": True},
}
ZARR_LAYOUTS = ["zarr 2", *["zarr 3", "shards"] * (not IS_OLD)]


def arrays(rows, start=0, side=9):
    draw = np.random.default_rng(start)
    return {
        "id": np.arange(start, start + rows),
        "image": draw.integers(0, 256, (rows, side, 11, 3), np.uint8),
        "meta/weight": draw.random((rows, 5)).astype(">f4"),
    }


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def saved(folder, name, columns, layout):
    if layout in HDF5_LAYOUTS:
        with h5py.File(path := folder / f"{name}.h5", "w") as file:
            for key, values in columns.items():
                file.create_dataset(key, data=values, **HDF5_LAYOUTS[layout])
        return path
    version = {} if IS_OLD else {"zarr_format": 2 if layout == "zarr 2" else 3}
    group = zarr.open_group(str(path := folder / f"{name}.zarr"), mode="w", **version)
    for key, values in columns.items():
        chunks = (50, *(-(-length // 2) for length in values.shape[1:]))
        shards = {"shards": tuple(2 * each for each in chunks)} if layout == "shards" else {}
        create = group.create_dataset if IS_OLD else group.create_array
        create(key, shape=values.shape, dtype=values.dtype, chunks=chunks, **shards)[...] = values
    return path


def read(*arguments, **options):
    return list(hr.records(*arguments, **options).loader())


def described(path, capsys):
    assert main(["info", str(path)]) == 0
    return capsys.readouterr().out


def assert_rows(found, columns):
    assert list(found[0]) == list(columns)
    for name, values in columns.items():
        np.testing.assert_array_equal(np.array([row[name] for row in found]), values)


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_hdf5_passes_the_conformance_suite(tmp_path, layout):
    columns = arrays(30, side=3)
    rows = rows_of(columns)
    if layout != "contiguous":  # A stream's batches are Arrow's.
        rows = [{name: value.ravel().tolist() if value.ndim else value for name, value in row.items()} for row in rows]
    check_record_format(hdf5.Hdf5(), saved(tmp_path, "a", columns, layout), rows)


def test_zarr_passes_the_conformance_suite_as_a_zip_file(tmp_path):
    store = saved(tmp_path, "a", columns := {"id": np.arange(120), "x": np.arange(120) / 2}, ZARR_LAYOUTS[-1])
    check_record_format(zarr_format.Zarr(), shutil.make_archive(str(store), "zip", store), rows_of(columns))
    assert_rows(read(shutil.make_archive(str(tmp_path / "b.zarr"), "zip", tmp_path, "a.zarr")), columns)


@pytest.mark.parametrize("layout", [*HDF5_LAYOUTS, *ZARR_LAYOUTS])
def test_shuffled_shards_of_several_files_cover_the_rows_and_resume_exactly(tmp_path, layout):
    parts = [arrays(rows, start, side=200) for rows, start in ((430, 0), (170, 430))]
    for number, part in enumerate(parts):
        saved(tmp_path, f"part-{number}", part, layout)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    assert_rows(read(tmp_path), columns)
    source, found = hr.records(tmp_path).shuffle(seed=3), []
    for rank in range(2):
        first, second = (source.shard(rank, 2).batch(10).loader() for _ in range(2))
        whole = list(source.shard(rank, 2).batch(10).loader())
        begun = list(itertools.islice(iter(first), 7))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        first.close()
        assert [each["id"].tolist() for each in (*begun, *second)] == [each["id"].tolist() for each in whole]
        found += whole
    ids = np.concatenate([batch["id"] for batch in found])
    assert sorted(ids) == list(range(600)) != list(ids)
    for name, values in columns.items():
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in found]), values[ids])


def test_a_shuffled_epoch_decodes_each_chunk_once(tmp_path, monkeypatch):
    values, calls = np.random.default_rng(0).random((2000, 500)), collections.Counter()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(70, 500), compression="gzip")
    decode, fetch = hdf5._ChunkedArray._decoded, zarr_format._StoreFiles.read
    monkeypatch.setattr(hdf5._ChunkedArray, "_decoded", lambda *given: calls.update([given[-1]]) or decode(*given))
    monkeypatch.setattr(zarr_format._StoreFiles, "read", lambda *given: calls.update([given[1]]) or fetch(*given))
    for path, chunks in ((tmp_path / "a.h5", 29), (saved(tmp_path, "a", {"x": values}, "zarr 2"), 80)):
        assert len(list((source := hr.records(path)).batch(500).loader())) == 4
        calls.clear()
        assert len(list(source.shuffle(seed=0, window=256).batch(20).loader())) == 100
        assert (len(calls), sum(calls.values())) == (chunks, chunks)


def test_chunks_of_unlike_heights_and_unwritten_ones_are_read_as_h5py_reads_them(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=np.arange(3e6).reshape(3000, 1000), chunks=(37, 300))
        file.create_dataset("b", (3000, 7, 50), "i2", chunks=(211, 3, 50), fillvalue=-4, shuffle=True)[500:900, 4] = 1
        file.create_dataset("c", (3000,), "f4", fillvalue=2)
        columns = {name: file[name][:] for name in file}
    assert_rows(read(tmp_path / "a.h5"), columns)


def test_hdf5s_other_types_are_columns(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["text"], file["code"] = ["é", ""], np.array([b"a\0b", b"c"])
        file["mask"], file["half"] = np.array([[True, False]] * 2), np.ones((2, 2), np.float16)
        file["event"] = np.array([(1, (0.5, 2)), (2, (3, 4))], [("n", "i4"), ("at", "f8", 2)])
        for name, kind in (("file", np.uint8), ("tokens", np.int32)):
            ragged = file.create_dataset(name, (2,), h5py.vlen_dtype(kind))
            ragged[0], ragged[1] = [1, 0], []
        file["alias"], file["version"] = h5py.SoftLink("/text"), 3
    row = read(tmp_path / "a.h5")[0]
    assert (row.pop("mask").tolist(), row.pop("half").dtype) == ([True, False], np.float16)
    event = {"n": 1, "at": [0.5, 2]}
    assert row == {"alias": "é", "code": b"a\0b", "event": event, "file": b"\1\0", "text": "é", "tokens": [1, 0]}


@pytest.mark.skipif(IS_OLD, reason="it writes with zarr 3")
@pytest.mark.parametrize("version", [2, 3])
def test_zarrs_text_times_and_lone_arrays_are_columns(tmp_path, version):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version)
    with warnings.catch_warnings(action="ignore"):
        group.create_array("text", shape=(2,), dtype=str)[:] = ["é", "b"]
        group.create_array("fixed", data=np.array(["ab", "c"]))
        group.create_array("time", data=np.array([0, 86400], "M8[s]"))
        group.create_array("zero", data=np.zeros(2, "i4"))
    rows = read(tmp_path / "a.zarr")
    assert [(row["text"], row["fixed"], row["time"].day, row["zero"]) for row in rows] == [
        ("é", "ab", 1, 0),
        ("b", "c", 2, 0),
    ]
    assert read(tmp_path / "a.zarr/text") == [{"data": "é"}, {"data": "b"}]


@pytest.mark.parametrize("layout", ["gzip", ZARR_LAYOUTS[-1]])
def test_rows_keep_their_arrays_through_caches_and_writes(tmp_path, layout):
    path = saved(tmp_path, "a", columns := arrays(60), layout)
    assert_rows(read(path, cache="memory"), columns)
    assert_rows(read(path, cache=tmp_path / "cache"), columns)
    for name, source in {"as-is": hr.records(path), "mapped": hr.records(path).map(dict)}.items():
        source.write(tmp_path / f"{name}.parquet")
        written = pq.read_table(tmp_path / f"{name}.parquet")["image"].combine_chunks()
        np.testing.assert_array_equal(written.to_numpy_ndarray(), columns["image"])


@pytest.mark.parametrize("layout", ["contiguous", "zarr 2"])
def test_arrays_of_other_lengths_are_left_out_only_if_they_are_no_table(tmp_path, layout, capsys):
    path = saved(tmp_path, "a", {"mean": np.ones(3), "x": np.ones((40, 3))}, layout)
    assert list(read(path)[0]) == ["x"]
    assert "left out: mean" in described(path, capsys)
    path = saved(tmp_path, "b", {"x_train": np.ones(40), "x_test": np.ones(10)}, layout)
    with pytest.raises(hr.InputError, match=r"x_test has 10, x_train has 40\. Choose some of one length with columns="):
        read(path)
    assert len(read(path, ["x_test"])) == 10
    with pytest.raises(hr.InputError, match=r"has no column 'x_tset'\. Did you mean 'x_test'"):
        read(path, ["x_tset"])


@pytest.mark.parametrize("layout", ["contiguous", "zarr 2"])
def test_files_are_split_by_name_and_must_agree(tmp_path, layout):
    saved(tmp_path, "train", {"x": np.ones((4, 2))}, layout)
    saved(tmp_path, "test", {"x": np.ones((3, 5))}, layout)
    assert len(read(tmp_path, split="test")) == 3
    with pytest.raises(hr.InputError, match="holds several splits"):
        read(tmp_path)
    with pytest.raises(hr.InputError, match="The files differ: a row of 'x'"):
        read(tmp_path, split="all")


@pytest.mark.parametrize("name", ["rows.parquet", "rows.json", "rows.txt"])
def test_a_folder_of_tables_is_read_as_such_beside_other_arrays(tmp_path, name):
    if name == "rows.parquet":
        pq.write_table(pa.table({"text": ["a"]}), tmp_path / name)
    else:
        (tmp_path / name).write_text('{"text": "a"}\n' if name == "rows.json" else "a\n")
    saved(tmp_path, "model-00001", arrays(3), "contiguous")
    saved(tmp_path, "features", arrays(3), "zarr 2")
    (tmp_path / "old.tfrecord").touch()
    assert read(tmp_path) == [{"text": "a"}]
    assert len(read(tmp_path, format="hdf5")) == 3


def test_arrays_in_other_files_and_pickles_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["linked"] = [1, 2], h5py.ExternalLink("gone.h5", "/x")
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource("gone.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
    for columns, cause in ((None, r"is a link to gone\.h5"), (["virtual"], "lies in other files")):
        with pytest.raises(hr.InputError, match=cause):
            read(tmp_path / "a.h5", columns)
    assert read(tmp_path / "a.h5", ["x"]) == [{"x": 1}, {"x": 2}]
    store = saved(tmp_path, "a", {"x": np.ones(2), "y": np.ones(2)}, "zarr 2")
    document = json.loads((store / "y/.zarray").read_text())
    (store / "y/.zarray").write_text(json.dumps(document | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(hr.InputError, match="has pickles"):
        read(store)
    assert len(read(store, ["x"])) == 2


def test_damaged_and_absent_chunks_are_named(tmp_path, capsys):
    path, store = (saved(tmp_path, "a", {"x": np.arange(1.0, 5001)}, layout) for layout in ("gzip", "zarr 2"))
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 20)
        file.write(b"\xff" * 4)
    with pytest.raises(hr.InputError, match=r"a\.h5 is damaged, in a chunk of 'x'"):
        read(path)
    (store / "x/2").unlink()
    assert "'x' has no file for 1 chunk" in described(store, capsys)
    (store / "x/1").write_bytes((store / "x/1").read_bytes()[:30])
    with pytest.raises(hr.InputError, match=r"a\.zarr (cannot be read as Zarr, in rows|is cut short)"):
        read(store)


def test_a_blosc_chunk_that_is_cut_is_not_read_past_its_end(tmp_path):
    options = {"shape": (900,), "chunks": (900,), "dtype": "u1", "compressor": numcodecs.Blosc()}
    array = zarr.open_array(str(tmp_path / "a.zarr"), mode="w", **options, **({} if IS_OLD else {"zarr_format": 2}))
    array[:] = np.random.default_rng(0).integers(0, 256, 900)
    assert [row["data"] for row in read(tmp_path / "a.zarr")] == array[:].tolist()
    (tmp_path / "a.zarr/0").write_bytes((tmp_path / "a.zarr/0").read_bytes()[:-9])
    with pytest.raises(hr.InputError, match=r"a\.zarr is cut short or damaged, in the chunk 0"):
        read(tmp_path / "a.zarr")


def test_a_cache_is_made_again_when_a_chunk_changes(tmp_path):
    store = saved(tmp_path, "a", {"x": np.arange(100)}, "zarr 2")
    assert read(store, cache=tmp_path / "cache")[70] == {"x": 70}
    zarr.open_group(str(store), mode="r+")["x"][70] = -1
    assert read(store, cache=tmp_path / "cache")[70] == {"x": -1}
