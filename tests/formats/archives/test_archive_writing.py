"""The tars that `write` makes are what tarfile and webdataset expect, and give their rows back."""

import datetime
import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.cli.main import main
from tests.formats.archives.made import members, pack, samples

QUIET = {"cpus": 1, "progress": False}
PNG = b"\x89PNG\r\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(*paths):
    found = []
    for path in paths:
        with tarfile.open(path) as archive:
            found += [(info.name, archive.extractfile(info).read()) for info in archive]
    return found


def test_a_tar_has_the_bytes_that_tarfile_writes():
    rows = [{**row, "__key__": f"{'é' * 60 * (n % 2)}{n}"} for n, row in enumerate(samples(20))]
    rows[3]["txt"] = None
    hr.items(rows).write("ours.tar", **QUIET)
    assert Path("ours.tar").read_bytes() == pack(Path("theirs.tar"), members(rows)).read_bytes()


def test_webdataset_reads_any_table_under_suffixes_that_tell_its_types():
    wds = pytest.importorskip("webdataset")
    table = pa.table(
        {
            "image": [{"bytes": PNG + b"1", "path": "a.png"}, {"bytes": PNG + b"2", "path": None}],
            "label": [3, 4],
            "Caption": pa.array(["a", "b"]).dictionary_encode(),
            "id": ["007", "x"],
            "score": [0.5, None],
            "tokens": pa.array([[1, 2], []], pa.list_(pa.uint16())),
            "boxes": [[[1.0, 2.0], [3.0]], []],
            "mask": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8, dtype="i1").reshape(2, 2, 2)),
            "json": ['{"a": 1}', "plain"],
            "blob": [b"\0", b""],
        }
    )
    hr.records(table).write("x.tar", **QUIET)
    first = {
        "__key__": "000000000",
        "png": PNG + b"1",
        "cls": 3,
        "caption.txt": "a",
        "id.txt": "007",
        "score.json": 0.5,
        "tokens.npy": np.array([1, 2]),
        "boxes.json": [[1.0, 2.0], [3.0]],
        "mask.npy": np.array([[0, 1], [2, 3]]),
        "json": {"a": 1},
        "blob": b"\0",
    }
    with open("x.tar", "rb") as file:
        files = wds.tariterators.tar_file_expander([{"url": "x", "stream": file}])
        theirs = list(map(wds.Decoder([]), wds.tariterators.group_by_keys(files)))
    ours = list(hr.records("x.tar"))
    np.testing.assert_equal(theirs[0], first | {"__url__": "x"})
    np.testing.assert_equal(ours[0], first)
    np.testing.assert_equal(ours[1] | {"__url__": "x"}, theirs[1] | {"score.json": None})
    assert (ours[0]["tokens.npy"].dtype, ours[0]["mask.npy"].dtype, ours[1]["json"]) == ("uint16", "int8", "plain")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "u1", "?"])
def test_arrays_of_any_shape_keep_their_shapes_and_types(dtype):
    rng = np.random.default_rng(0)
    rows = [{"a": rng.uniform(0, 99, (2, 5 + n)), "b": rng.uniform(0, 99, (n + 1, 3, 2))} for n in range(20)]
    rows = [{name: array.astype(dtype) for name, array in row.items()} for row in rows]
    hr.items(rows).write("x.tar", **QUIET)
    found = dict(contents("x.tar"))
    for n, row in enumerate(rows):
        for name, array in row.items():
            np.testing.assert_array_equal(np.load(io.BytesIO(found[f"{n:09}.{name}.npy"])), array, strict=True)


def test_fixed_size_lists_and_single_numbers_are_stored_as_arrays():
    pairs = pa.array([[[1, 2], [3, 4]], [[5, 6]], []], pa.list_(pa.list_(pa.int8(), 2)))
    hr.records(pa.table({"pairs": pairs, "npy": pa.array([7, 8, 9], pa.uint16())})).write("x.tar", **QUIET)
    found = list(hr.records("x.tar"))
    assert [row["pairs.npy"].tolist() for row in found] == pairs.to_pylist()
    assert [(row["npy"].item(), row["npy"].dtype) for row in found] == [(n, "uint16") for n in (7, 8, 9)]


def test_shards_number_their_rows_on_and_share_their_suffixes_in_any_parts():
    rows = [{"image": (PNG if n > 2 else b"\xff\xd8\xff") + bytes(1000), "label": n} for n in range(100)]
    hr.items(rows).write("whole/{shard}.tar", shard_size="30kB", **QUIET)
    for part in range(2):
        hr.items(rows).write("parts/{shard}.tar", shard_size="30kB", part=(part, 2), **QUIET)
    whole, parts = (sorted(Path(folder).glob("*.tar")) for folder in ("whole", "parts"))
    assert len(whole) > 3
    assert list(map(Path.read_bytes, whole)) == list(map(Path.read_bytes, parts))
    assert contents(*whole) == members({"__key__": f"{n:09}", "cls": n, "jpg": rows[n]["image"]} for n in range(100))


@pytest.mark.parametrize("name", ["in.tgz", "in.zip"])
def test_convert_makes_plain_tars_and_parquet_of_other_archives(name):
    np.save(array := io.BytesIO(), np.ones((2, 3), "f4"))
    files = members(
        {"__key__": row["__key__"], **dict(sorted({**row, "npy": array.getvalue()}.items()))} for row in samples(20)
    )
    pack(Path(name), files)
    assert main(["convert", name, "out.tar", "--cpus", "1"]) == 0
    assert contents("out.tar") == files
    assert main(["convert", "out.tar", "out.parquet", "--cpus", "1", "--columns", "__key__,cls,jpg,json,txt"]) == 0
    assert pq.read_table("out.parquet").to_pylist() == samples(20)


@pytest.mark.parametrize(("name", "said"), [("x.tar", "first dot"), ("x.tfrecord", "float32")])
def test_values_that_cannot_be_stored_are_refused_before_the_job_is_done(name, said):
    def row(n):
        assert n < 90_000
        return {"__key__": f"{n}.jpg", "score": 0.1}

    with pytest.raises(hr.HeadraceError, match=said):
        hr.items(range(100_000)).map(row).write(name, **QUIET)


def test_no_rows_make_an_empty_tar():
    hr.items(samples(3)).filter(lambda row: False).write("x.tar", **QUIET)
    assert contents("x.tar") == list(hr.records("x.tar")) == []


def test_a_row_that_failed_joins_the_tar_on_a_rerun():
    def labelled(n):
        return {"label": int(Path("five").read_text()) if n == 5 else n}

    with pytest.warns(hr.HeadraceWarning):
        hr.items(range(9)).map(labelled).write("x.tar", on_error="skip", version=1, **QUIET)
    assert len(contents("x.tar")) == 8
    Path("five").write_text("5")
    hr.items(range(9)).map(labelled).write("x.tar", on_error="skip", version=1, **QUIET)
    assert contents("x.tar") == [(f"{n:09}.cls", b"%d" % n) for n in range(9)]


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([{"__key__": "a.b", "cls": 1}], "ends at the first dot"),
        ([{"__key__": "../a", "cls": 1}], "cannot name a file"),
        ([{"__key__": None, "cls": 1}], "cannot name a file"),
        ([{"__key__": "a", "cls": 1}] * 2, "comes twice"),
        ([{"cls": 1}, {"cls": None}], "row has only nulls"),
        ([{"a/b": 1}], "cannot be a suffix"),
        ([{"a": 1, "A": 2}], "cannot be a suffix"),
        ([{"day": datetime.date(2020, 1, 1)}], "no form for"),
        ([{"v": [1.0, None]}], "nulls or uneven lists"),
        ([{"v": [[1], [2]]}] * 20 + [{"v": [[1], [2, 3]]}], "Name it v.json"),
        ([{"image": {"bytes": None, "path": "a.jpg"}}], "only names the file a.jpg"),
    ],
)
def test_rows_that_would_not_be_read_back_are_refused(rows, said):
    with pytest.raises(hr.HeadraceError, match=said):
        hr.items(rows).write("x.tar", **QUIET)
    assert not Path("x.tar").exists()
