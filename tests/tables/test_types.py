"""Columns keep their types through the steps that turn rows into Python objects."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.tables.made import arrow_only, every_type


def kinds(pipeline):
    return [
        {name: str(getattr(each, "dtype", list)) for name, each in batch.items()} for batch in pipeline.batch(4, pad=0)
    ]


def test_a_filter_or_a_mix_changes_no_type(tmp_path):
    records = hr.records(every_type().drop_columns("category"))
    assert kinds(records.filter(bool)) == kinds(hr.mix([records], [1])) == kinds(records)
    records.filter(bool).batch(4).write(tmp_path / "x.arrow")
    assert pa.ipc.open_file(tmp_path / "x.arrow").read_all().equals(every_type().drop_columns("category"))


def more_types(rows=41):
    def column(make, kind):
        return pa.array([None if index % 7 == 2 else make(index) for index in range(rows)], kind)

    inner = pa.struct([pa.field("id", pa.uint16(), nullable=False), ("at", pa.timestamp("s", "+00:00"))])
    cube = np.arange(rows * 24, dtype="f4").reshape(rows, 2, 3, 4)
    table = {
        "huge": pa.array([2**64 - 1 if index % 3 else 1 for index in range(rows)], pa.uint64()),
        "huge lists": pa.array([[2**64 - 1, 1, 5][index % 3 :] for index in range(rows)], pa.list_(pa.uint64())),
        "empty": pa.array([[]] * rows, pa.list_(pa.uint8())),
        "half lists": pa.array([np.arange(index % 3, dtype="f2") for index in range(rows)]),
        "not finite": pa.array([[0.1, np.inf, -0.0][index % 3] for index in range(rows)], pa.float32()),
        "long lists": column(lambda n: ["x"] * (n % 3), pa.large_list(pa.large_string())),
        "grid": pa.array([[[n, 1], [2, 3]] for n in range(rows)], pa.list_(pa.list_(pa.uint8(), 2), 2)),
        "records": column(lambda n: [{"id": n, "at": n}] * (n % 3), pa.list_(inner)),
        "names": column(lambda n: [("a", "b")] * (n % 2), pa.map_(pa.string(), pa.string())),
        "codes": pa.array([index % 3 for index in range(rows)], pa.int16()).dictionary_encode(),
        "tags": column(lambda n: ["p", "q"][: n % 3], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
        "json": column(lambda n: f'{{"n": {n}}}', pa.string()).cast(pa.json_()),
        "day": column(lambda n: n * 86_400_000, pa.date64()),
        "clock": column(int, pa.time32("s")),
        "paris": column(int, pa.timestamp("ms", "Europe/Paris")),
        "seconds": column(int, pa.duration("s")),
        "wide decimal": column(int, pa.decimal256(50, 3)),
        "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(cube.transpose(0, 2, 3, 1)),
    }
    return pa.table(table).append_column(
        pa.field("required", pa.int8(), nullable=False), pa.array([1] * rows, pa.int8())
    )


def stored(path):
    return pa.ipc.open_file(path).read_all() if path.suffix == ".arrow" else pq.read_table(path)


def arrays(pipeline, **options):
    """Return each batch's columns in a form that is equal only for equal types, shapes and values."""
    return [
        {name: (each.dtype, each.shape, each.tolist()) if hasattr(each, "dtype") else each for name, each in b.items()}
        for b in pipeline.batch(4, pad=0).loader(**options)
    ]


@pytest.mark.parametrize("table", [every_type, more_types])
@pytest.mark.parametrize("form", ["numpy", "torch"])
def test_a_map_that_changes_nothing_changes_no_batch(table, form):
    pytest.importorskip(form)
    records = hr.records(table(), [name for name in table().column_names if form == "numpy" or "huge" not in name])
    assert arrays(records.map(dict), format=form) == arrays(records, format=form)


@pytest.mark.parametrize("table", [every_type(), more_types(), arrow_only().drop_columns("union")], ids=range(3))
def test_a_map_that_changes_nothing_changes_no_arrow_batch(table):
    for step in (hr.records(table).map(dict), hr.records(table).filter(bool)):
        given = pa.Table.from_batches(step.batch(4).loader(format="arrow"))
        assert given.schema == table.schema
        assert given.to_pylist() == table.to_pylist()


@pytest.mark.parametrize("suffix", [".arrow", ".parquet"])
@pytest.mark.parametrize("table", [every_type(), more_types().drop_columns("turned")], ids=range(2))
def test_a_map_that_changes_nothing_changes_no_file(tmp_path, table, suffix):
    records = hr.records(table)
    records.write(tmp_path / f"plain{suffix}")
    plain = stored(tmp_path / f"plain{suffix}")
    for number, steps in enumerate([records.map(dict), records.batch(4).map(dict), records.map(dict).batch(4)]):
        steps.write(path := tmp_path / f"{number}{suffix}", tasks=11)
        assert stored(path).schema == plain.schema
        assert stored(path).to_pylist() == plain.to_pylist()


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "f2", "f4", "f8"])
def test_a_cast_is_kept(tmp_path, dtype):
    names = ["uint8", "int32", "float", "double", "half", "vector", "list int16"]
    cast = hr.records(every_type(9), names).map(lambda row: {k: np.abs(v).astype(dtype) for k, v in row.items()})
    assert {kind for batch in kinds(cast) for kind in batch.values()} == {np.dtype(dtype).name}
    cast.write(tmp_path / "x.arrow", tasks=2)
    written = {getattr(kind, "value_type", kind) for kind in stored(tmp_path / "x.arrow").schema.types}
    assert written == {pa.from_numpy_dtype(np.dtype(dtype))}


def test_a_cast_of_a_stored_column_is_kept_in_tensors_while_stored_integers_are_widened():
    torch = pytest.importorskip("torch")
    cast = hr.records(every_type(4), ["int32", "int64"]).map(lambda row: row | {"int64": np.int16(row["int64"])})
    (batch,) = cast.batch(4).loader(format="torch")
    assert (batch["int32"].dtype, batch["int64"].dtype) == (torch.int64, torch.int16)


@pytest.mark.parametrize(
    ("name", "late"),
    [
        ("uint8", 300),
        ("uint8", -1),
        ("uint8", 0.5),
        ("half", 1e5),
        ("half", 2049.0),
        ("float", 1e300),
        ("list int8", [1, 300]),
        ("vector", [1e300]),
        ("tensor", [70_000]),
        ("fixed", b"longer"),
        ("struct", {"x": 300, "tags": []}),
        ("map", [("k", 2**40)]),
        ("codes", 2**40),
        ("grid", [[300]]),
        ("decimal", decimal.Decimal("0.12345")),
        ("time", datetime.datetime(2020, 1, 1, 0, 0, 0, 5, datetime.UTC)),
    ],
)
def test_a_value_that_outgrows_its_stored_type_is_never_changed(tmp_path, name, late):
    table = (every_type(8) if name in every_type(8).column_names else more_types(8)).select([name])
    table = table.append_column("n", [range(8)])
    changed = hr.records(table).map(lambda row: {name: late if row["n"] == 7 else row[name]})
    changed.write(tmp_path / "x.arrow", tasks=2)
    assert stored(tmp_path / "x.arrow")[name].to_pylist() == [*table[name].to_pylist()[:7], late]
    last = list(changed.batch(1))[-1][name]
    assert (last.tolist() if hasattr(last, "tolist") else last) == [late]


@pytest.mark.parametrize("name", ["uint8", "list int8", "struct", "category", "tensor"])
def test_a_function_may_change_a_columns_type_after_rows_that_it_left_empty(tmp_path, name):
    values = {"list int8": [[], [None], ["text"]], "struct": [None, {"x": None}, {"x": "text"}]}.get(
        name, [None, None, b"a"]
    )
    table = every_type(3).select([name]).append_column("n", [range(3)])
    hr.records(table).map(lambda row: {name: values[row["n"]]}).write(tmp_path / "x.parquet")
    assert pq.read_table(tmp_path / "x.parquet")[name].to_pylist() == values


def test_a_mask_on_an_array_is_written_as_nulls(tmp_path):
    hr.records(every_type(2), ["uint8"]).batch(2).map(lambda b: {"uint8": np.ma.masked_equal(b["uint8"], 1)}).write(
        tmp_path / "x.arrow"
    )
    assert stored(tmp_path / "x.arrow")["uint8"].to_pylist() == [0, None]


def test_ordered_categories_keep_their_order_through_a_function(tmp_path):
    sizes = pa.DictionaryArray.from_arrays(pa.array([2, 0, 1], pa.int32()), ["small", "medium", "large"], ordered=True)
    records = hr.records(pa.table({"size": sizes}))
    for number, steps in enumerate([records.map(dict), records.filter(bool)]):
        steps.write(path := tmp_path / f"{number}.parquet")
        assert pq.read_table(path)["size"].combine_chunks().equals(sizes)


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn"])
def test_floats_that_arrow_lacks_are_written_with_their_values(tmp_path, kind):
    torch = pytest.importorskip("torch")
    expected = [[1.5, -448.0], [0.015625, 3.0]]

    def made(_):
        return {"vector": torch.tensor(expected).to(getattr(torch, kind))}

    def row(n):
        values = made(n)["vector"]
        return {"vector": values[n], "one": values[n, 0], "within": {"parts": [values[n]]}, "all": values}

    hr.items(range(2)).map(row).write(tmp_path / "rows.parquet")
    hr.items(range(2)).batch(2).map(made).write(tmp_path / "batches.parquet")
    assert pq.read_table(tmp_path / "batches.parquet")["vector"].to_pylist() == expected
    assert pq.read_table(tmp_path / "rows.parquet").to_pylist() == [
        {"vector": each, "one": each[0], "within": {"parts": [each]}, "all": expected} for each in expected
    ]


def test_float32_stays_float32_after_a_map_but_is_not_rounded_for_a_file(tmp_path):
    doubled = hr.records(every_type(), ["float", "vector", "int8"]).map(lambda row: row | {"float": 0.1, "int8": 300})
    assert kinds(doubled)[0] == {"float": "float32", "vector": "float32", "int8": "int64"}
    doubled.batch(4).map(dict).write(tmp_path / "x.parquet")
    assert set(pq.read_table(tmp_path / "x.parquet")["float"].to_pylist()) == {0.1}


@pytest.mark.parametrize("cache", [False, True])
def test_categories_that_together_outgrow_their_indices_come_through(tmp_path, cache):
    (folder := tmp_path / "in").mkdir()
    words = [[f"{part}-{n}" for n in range(100)] * 3 for part in range(3)]
    for part, each in enumerate(words):
        pq.write_table(
            pa.table({"c": pa.array(each, pa.dictionary(pa.int8(), pa.string()))}), folder / f"{part}.parquet"
        )
    records, expected = hr.records(folder, cache=folder / "cache" if cache else None), sum(words, [])  # noqa: RUF017
    batches = records.shuffle().batch(256).loader(format="arrow")
    assert sorted(word for batch in batches for word in batch["c"].to_pylist()) == sorted(expected)
    records.write(tmp_path / "out.parquet")
    assert (
        pq.read_table(tmp_path / "out.parquet")["c"].to_pylist() == [row["c"] for row in hr.records(folder)] == expected
    )


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_times_of_day_keep_their_nanoseconds(tmp_path, executor):
    table = pa.table({"t": pa.array([5000, 1001, None, 86_399_999_999_999], pa.time64("ns"))})
    for number, steps in enumerate([hr.records(table).filter(bool), hr.records(table).map(dict, executor=executor)]):
        steps.write(path := tmp_path / f"{number}.arrow", tasks=1)
        assert stored(path).equals(table)


def test_unions_come_through_a_function(tmp_path):
    codes, offsets = pa.array([7, 3, 7], pa.int8()), pa.array([0, 0, 1], pa.int32())
    dense = pa.UnionArray.from_dense(codes, offsets, [pa.array(["a"]), pa.array([1, None], pa.int8())], None, [3, 7])
    table = pa.table({"sparse": arrow_only()["union"][:3], "dense": dense})
    for number, steps in enumerate([hr.records(table).filter(bool), hr.records(table).map(dict)]):
        steps.write(path := tmp_path / f"{number}.arrow", tasks=1)
        assert (stored(path).schema, stored(path).to_pylist()) == (table.schema, table.to_pylist())


def test_the_types_that_pandas_keeps_in_metadata_come_through_a_function(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"n": pandas.array([1, None], "Int16"), "flag": pandas.array([None, True], "boolean")})
    records = hr.records(pa.Table.from_pandas(frame))
    records.map(dict).write(tmp_path / "same.parquet")
    records.map(lambda row: row | {"n": "text"}).write(tmp_path / "other.parquet")
    assert pandas.read_parquet(tmp_path / "same.parquet").equals(frame)
    assert pandas.read_parquet(tmp_path / "other.parquet")["n"].tolist() == ["text"] * 2


def test_floats_keep_their_type_under_another_name_or_none_but_are_never_rounded(tmp_path):
    x = np.linspace(0.1, 0.9, 8, dtype="f4").reshape(4, 2)
    records = hr.records(pa.table({"x": list(x), "y": x[:, 0].astype("f2"), "n": np.arange(4, dtype="i1")}))
    ((first, second),) = records.map(lambda row: (row["x"], row["y"])).batch(4)
    (bare,) = records.map(lambda row: row["x"]).batch(4)
    assert (first.dtype, second.dtype, bare.dtype, first.tolist()) == ("f4", "f2", "f4", x.tolist())
    renamed = records.map(lambda row: {"features": row["x"], "time": 1.7e9 + row["n"], "count": len(row["x"])})
    assert kinds(renamed) == [{"features": "float32", "time": "float64", "count": "int64"}]
    renamed.write(tmp_path / "x.arrow", tasks=1)
    assert stored(tmp_path / "x.arrow").schema.types == [pa.list_(pa.float32()), pa.float64(), pa.int64()]


def test_a_cast_is_kept_in_tensors_under_any_name_and_from_any_source():
    torch = pytest.importorskip("torch")
    rows = [{"n": np.int8(n)} for n in range(4)]
    for source in (hr.items(rows), hr.records(pa.Table.from_pylist(rows))):
        cast = source.batch(4).map(lambda batch: (batch["n"], batch["n"].astype("i4"), batch["n"].astype("u2")))
        assert [each.dtype for each in next(iter(cast.loader(format="torch")))] == [
            torch.int64,
            torch.int32,
            torch.int64,
        ]


def test_rows_with_no_keys_are_refused_by_name(tmp_path):
    (tmp_path / "bare.jsonl").write_text("{}\n{}\n")
    with pytest.raises(hr.InputError, match=r"bare.jsonl has rows, but no columns or keys"):
        list(hr.records(tmp_path / "bare.jsonl"))


def test_times_within_lists_that_python_would_round_are_announced(tmp_path):
    table = pa.table({"t": pa.array([[1001]], pa.list_(pa.time64("ns")))})
    with pytest.warns(hr.HeadraceWarning, match="parts of a microsecond"):
        hr.records(table).filter(bool).write(tmp_path / "x.arrow")
    assert list(hr.records(tmp_path / "x.arrow")) == [{"t": [datetime.time(microsecond=1)]}]


def test_nanoseconds_survive_a_function(tmp_path):
    pytest.importorskip("pandas")
    table = pa.table(
        {"at": pa.array([1001, None], pa.timestamp("ns", "UTC")), "for": pa.array([7, 8], pa.duration("ns"))}
    )
    hr.records(table).map(dict).write(tmp_path / "x.arrow")
    assert pa.ipc.open_file(tmp_path / "x.arrow").read_all().equals(table)
