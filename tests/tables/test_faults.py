"""Bad input is an error that names the file: never a silent loss, wrong bytes or a crash."""

import contextlib
import os
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import headrace as hr
from headrace.datasets.logical_plan import Request
from headrace.datasets.orders import Natural, Order, OrderSegment
from headrace.formats.discovery import find
from headrace.tables.mapping import MappedFiles
from headrace.tables.reading import RecordReader
from headrace.tables.source import Records
from tests.tables.made import LAYOUTS, save, tokens


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


def test_a_file_cut_anywhere_is_an_error(layout, tmp_path):
    content = (path := save(tokens(20), tmp_path / "cut", layout)).read_bytes()
    for size in range(0, len(content), 8):
        path.unlink()
        path.write_bytes(content[:size])
        with pytest.raises(hr.InputError, match=r"cut\.(arrow|parquet)"):
            list(hr.records(path))


def test_a_flipped_bit_is_an_error_or_loses_no_row(layout, tmp_path):
    """Arrow has no checksums, so a flip among its values cannot be seen. Parquet's pages have them here."""
    content, rng, errors = (
        (path := save(tokens(20), tmp_path / "flipped", layout)).read_bytes(),
        np.random.default_rng(0),
        0,
    )
    for _ in range(120):
        changed = bytearray(content)
        changed[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path.unlink()
        path.write_bytes(changed)
        try:
            assert sum(len(batch) for batch in hr.records(path).batch(6).loader(format="arrow")) == 20
        except hr.HeadraceError as error:
            errors += 1
            assert "flipped." in str(error)  # noqa: PT017
    assert errors > 10


@pytest.mark.parametrize("offset", [-4, 1, 2**30])
@pytest.mark.parametrize("finish", [lambda p: p, lambda p: p.batch(3, pad=0), lambda p: p.pack(2, column="x")])
def test_offsets_from_a_file_are_not_trusted(tmp_path, offset, finish):
    path = save(pa.table({"x": [[1, 2, 3], [4, 5], [6, 7]]}), tmp_path / "bad", "file")
    path.write_bytes(path.read_bytes().replace(np.int32([0, 3, 5, 7]).tobytes(), np.int32([0, 3, offset, 7]).tobytes()))
    with pytest.raises(hr.InputError, match=r"bad\.arrow \(record batch 0\) is damaged in column 'x'"):
        list(finish(hr.records(path)).loader(on_error="skip"))


def test_a_damaged_page_is_named_after_the_rows_before_it(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**62, 9000)
    content = bytearray((path := save(pa.table({"x": values}), tmp_path / "x", "parquet", rows=3000)).read_bytes())
    content[content.index(values[7000].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(hr.InputError, match=r"x\.parquet is cut short or damaged, in row group 2"):
        list(hr.records(path))


def test_differing_schemas_and_unknown_columns_are_named(layout, tmp_path):
    first = save(tokens(5), tmp_path / "a", layout)
    wider = save(tokens(5).set_column(0, "id", pa.array(list("abcde"))), tmp_path / "b", layout)
    fewer = save(tokens(5).rename_columns({"id": "ID"}), tmp_path / "c", layout)
    for source, columns, message in [
        ([first, wider], None, r"column 'id' is string in .*b\.\w+, and int32 in .*a\."),
        ([first, fewer], None, r"c\.\w+ has the column 'ID' where .*a\.\w+ has 'id'"),
        (fewer, ["id"], r"c\.\w+ has no column 'id'"),
        (first, ["txet"], "Did you mean 'text'"),
    ]:
        with pytest.raises(hr.InputError, match=message):
            list(hr.records(source, columns))
    assert len(list(hr.records(tmp_path, ["text"]))) == 15
    for finish, message in [
        (lambda p: p.batch(2), "Column 'ids' has rows of different lengths"),
        (lambda p: p.batch(2, pad={"idz": 0}), "pad names the column 'idz'"),
        (lambda p: p.batch(2, pad=0, bucket_by="idz"), "bucket_by names the column 'idz'"),
        (lambda p: p.pack(2, column="idz"), "pack names the column 'idz'"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            list(finish(hr.records(first)))


def test_what_cannot_be_records_is_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.md").write_text("words")
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    np.save(tmp_path / "cut.npy", np.arange(10))
    os.truncate(tmp_path / "cut.npy", 160)
    for source, message in [
        (tmp_path / "gone.parquet", "gone.parquet does not exist"),
        (tmp_path / "*.parquet", r"No file matches .*\*.parquet"),
        (tmp_path / "empty", "holds no file"),
        (tmp_path / "notes.md", "notes.md is not Parquet"),
        (tmp_path / "objects.npy", "Python objects"),
        (tmp_path / "cut.npy", "promises 208 bytes, and it has 160"),
        ([save(tokens(1), tmp_path / "a", "file"), tmp_path / "cut.npy"], "different kinds"),
        ([], "empty"),
        ([{"x": 1}], "use items"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            list(hr.records(source))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, sizes are compared only between epochs")
@pytest.mark.parametrize("suffix", [".npy", ".arrow"])
@pytest.mark.parametrize("lost", [3, 500_000])
def test_a_mapped_file_that_is_cut_between_two_tasks_is_an_error(tmp_path, suffix, lost):
    paths, values = [tmp_path / f"{name}{suffix}" for name in "abc"], np.full(100_000, -1)
    for path in paths:
        if suffix == ".npy":
            np.save(path, values)
        else:
            feather.write_feather(pa.table({"x": values}), path, "uncompressed")
    reader = RecordReader(find(paths).open(), Request(), "three files")
    reader.begin(Order([OrderSegment(Natural(), range(300_000))]))
    assert len(reader.stage.function(range(10))) == 10
    os.truncate(paths[1], paths[1].stat().st_size - lost)
    with pytest.raises(hr.InputError, match=f"b{suffix} has changed"):
        reader.stage.function(range(199_990, 200_000))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, sizes are compared only between epochs")
def test_a_cut_is_seen_after_another_librarys_mapping_has_gone(tmp_path):
    (path := tmp_path / "mapped").write_bytes(b"x" * 100_000)
    mappings = sorted((np.memmap(path, mode="r") for _ in range(2)), key=lambda each: each.ctypes.data)
    maps = MappedFiles([path])
    maps.glance()
    del mappings[0]
    maps.glance()
    os.truncate(path, 10)
    with pytest.raises(hr.InputError, match="mapped has changed"):
        maps.glance()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, sizes are compared only between epochs")
def test_a_mapped_file_that_is_cut_between_two_outputs_is_an_error(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.ones((3, 100_000)))
    rows = Records(find([path]), None, None).rows()
    assert rows[0].sum() == 100_000
    os.truncate(path, 1000)
    with pytest.raises(hr.InputError, match="has changed"):
        rows[2]


def test_a_file_that_shrinks_between_epochs_is_an_error(layout, tmp_path):
    with contextlib.closing(hr.records(path := save(tokens(5000), tmp_path / "x", layout, 999)).loader()) as loader:
        assert len(list(loader)) == 5000
        os.truncate(path, 100)
        with pytest.raises(hr.InputError, match="has changed"):
            list(loader)
