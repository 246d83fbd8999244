"""Records from a real S3 server: the rows, the orders and the states of a local copy, from few requests."""

import gzip
import itertools
import json
import pickle
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.formats.parquet import footers
from headrace.storage import byte_source
from headrace.storage.objects.paths import locate
from headrace.storage.objects.spans import ByteRange
from tests.servers.s3 import KEY, SECRET, contents

ROWS = 600


def table(part, rows=ROWS):
    ids = range(part * rows, (part + 1) * rows)
    return pa.table({"id": list(ids), "text": [f"row {at} " * (at % 7 + 1) for at in ids]})


def _arrow(new, **options):
    def write(path, rows):
        with new(path, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(rows, max_chunksize=50)

    return write


def _array_record(options):
    def write(path, rows):
        writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(str(path), options)
        for row in rows.to_pylist():
            writer.write(json.dumps(row).encode() + bytes(1000))
        writer.close()

    return write


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows.to_pylist()).encode()


def _pairs(rows, dtype):
    return np.column_stack([rows["id"].to_numpy(), -rows["id"].to_numpy()]).astype(dtype)


WRITERS = {
    "x.parquet": lambda path, rows: pq.write_table(rows, path, row_group_size=100),
    "file.arrow": _arrow(pa.ipc.new_file),
    "stream.arrow": _arrow(pa.ipc.new_stream),
    "packed.feather": _arrow(pa.ipc.new_file, compression="zstd"),
    "single.array_record": _array_record("group_size:1"),
    "grouped.array_record": _array_record("group_size:100"),
    "transposed.array_record": _array_record("group_size:1,transpose:true"),
    "x.npy": lambda path, rows: np.save(path, _pairs(rows, ">i4" if rows["id"][0].as_py() else "<i4")),
    "fortran.npy": lambda path, rows: np.save(path, np.asfortranarray(_pairs(rows, "i4"))),
    "x.jsonl": lambda path, rows: path.write_bytes(_lines(rows)),
    "x.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(_lines(rows))),
    "x.csv": lambda path, rows: pyarrow.csv.write_csv(rows, path),
}
COPIED = ("arrow", "feather", "transposed", "fortran", ".gz")


def both(s3, folder, name, parts=2):
    for part in range(parts):
        WRITERS[name](folder / f"{part}-{name}", table(part))
    s3.upload(folder)


def id_of(row):
    if isinstance(row, bytes):
        return json.loads(row.rstrip(b"\0"))["id"]
    return row["id"] if isinstance(row, dict) else int(row[0])


def plain(rows):
    return [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_rows_the_shuffle_and_the_state_of_a_local_copy(s3, tmp_path, name):
    both(s3, tmp_path, name)
    there, here = hr.records(f"{s3.url}/"), hr.records(tmp_path)
    with there.loader() as loader:
        rows, report = list(loader), str(loader.report())
    assert [id_of(row) for row in rows] == list(range(2 * ROWS))
    assert plain(rows) == plain(here)
    assert ("temporary file" in report) == any(word in name for word in COPIED)

    def shuffled(pipeline):
        return pipeline.shuffle(seed=3, window=250).shard(1, 2).loader()

    with shuffled(there) as ours, shuffled(here) as local, shuffled(there) as resumed:
        assert plain(itertools.islice(ours, 170)) == plain(itertools.islice(rest := iter(local), 170))
        assert ours.state_dict() == local.state_dict()
        resumed.load_state_dict(local.state_dict())
        assert plain(resumed) == plain(rest)


@pytest.mark.parametrize("name", ["x.parquet", "file.arrow", "single.array_record", "x.npy"])
def test_a_cache_gives_a_full_shuffle_and_spares_later_runs_the_fetching(s3, tmp_path, name):
    (data := tmp_path / "data").mkdir()
    both(s3, data, name)
    expected = plain(hr.records(data, cache="memory").shuffle(1).batch(64).map(str))
    assert plain(hr.records(s3.url, cache="memory").shuffle(1).batch(64).map(str)) == expected
    assert plain(hr.records(s3.url, cache=tmp_path / "cache").shuffle(1).batch(64).map(str)) == expected
    again = hr.records(s3.url, cache=tmp_path / "cache")
    s3.proxy.reset()
    assert plain(again.shuffle(1).batch(64).map(str)) == expected
    assert s3.proxy.requests == []


def test_objects_patterns_lists_and_prefixes_find_what_they_find_locally(s3, tmp_path):
    names = ["a/1.parquet", "a/b/2.parquet", "a-z/3.parquet", "4 +%é.parquet", "_5.parquet", "x.partial/6.parquet"]
    for part, name in enumerate([*names, "a/.7.parquet", "[8].parquet"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table(part, 1), tmp_path / name)
    (tmp_path / "README.md").write_text("not data")
    s3.upload(tmp_path)
    expected = {
        "": [3, 7, 0, 1, 2],
        "a": [0, 1],
        "4 +%é.parquet": [3],
        "[8].parquet": [7],
        "*.parquet": [3, 7],
        "a*": [0, 1, 2],
        "*/?.parquet": [0, 2],
        "**/*.parquet": [3, 7, 0, 1, 2],
        "*/b/2.parquet": [1],
    }
    for name, ids in expected.items():
        assert [row["id"] for row in hr.records(f"{s3.url}/{name}")] == ids, name
        assert [row["id"] for row in hr.records(f"{tmp_path}/{name}")] == ids, name
    listed = [f"{s3.url}/a-z", Path(f"{s3.url}/a/1.parquet")]
    assert [row["id"] for row in hr.records(listed)] == [2, 0]


def test_a_name_with_a_star_means_itself_where_it_exists(s3, tmp_path):
    for part, name in enumerate(["a*", "ab"]):
        pq.write_table(table(part, 1), tmp_path / "x")
        s3.put(f"{name}/{name}.parquet", (tmp_path / "x").read_bytes())
    for name, ids in {"a*": [0], "a*/a*.parquet": [0], "a*/*.parquet": [0, 1]}.items():
        assert [row["id"] for row in hr.records(f"{s3.url}/{name}")] == ids, name
    with pytest.raises(hr.HeadraceError, match="wildcard in its bucket's name"):
        hr.records("s3://te*/x.parquet")


def test_a_pattern_passes_through_a_doubled_slash_in_a_key(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    pq.write_table(table(0, 2), tmp_path / "x")
    memory.pipe(key := f"/{tmp_path.name}/a//x.parquet", (tmp_path / "x").read_bytes())
    rows = list(hr.records(f"memory://{tmp_path.name}/**/*.parquet"))
    memory.rm_file(key)
    assert rows == table(0, 2).to_pylist()


@pytest.mark.parametrize("name", ["client_kwargs", "config_kwargs", "s3_additional_kwargs"])
def test_options_of_the_wrong_type_are_named(s3, name):
    with pytest.raises(hr.HeadraceError, match=f"{name} must be a dict"):
        hr.records(s3.url, storage_options={name: "text"})


def test_a_saved_data_set_is_read_from_its_prefix(s3, tmp_path):
    (tmp_path / "train").mkdir()
    for name, part in (("data-0.arrow", 0), ("cache-later.arrow", 1)):
        WRITERS["stream.arrow"](tmp_path / "train" / name, table(part))
    state = {"_data_files": [{"filename": "data-0.arrow"}], "_format_columns": ["id"]}
    (tmp_path / "train/state.json").write_text(json.dumps(state))
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["train"]}))
    s3.upload(tmp_path)
    assert list(hr.records(f"{s3.url}/train")) == table(0).select(["id"]).to_pylist()
    assert list(hr.records(s3.url, split="train")) == table(0).select(["id"]).to_pylist()


def wide(s3, folder, suffix):
    """Twelve groups of 1,000 rows: 16 kB in two columns that are neighbours, and 400 kB in another."""
    noise = np.random.default_rng(0).integers(0, 1 << 62, (12_000, 52))
    rows = pa.table({"a": noise[:, 0], "b": noise[:, 1], "big": [row.tobytes() for row in noise[:, 2:]]})
    if suffix == ".parquet":
        pq.write_table(rows, folder / "x.parquet", row_group_size=1000, use_dictionary=False, write_statistics=False)
    else:
        with pa.ipc.new_file(folder / "x.arrow", rows.schema) as writer:
            writer.write_table(rows, max_chunksize=1000)
    s3.upload(folder)
    return rows, (folder / f"x{suffix}").stat().st_size


def fetched_by(s3, pipeline):
    """In one pass, after it has been opened."""
    with pipeline.batch(500).loader(format="arrow") as loader:
        loader.state_dict()
        s3.proxy.requests.clear()
        return pa.Table.from_batches(list(loader)), s3.proxy.ranges()


def test_only_the_columns_and_row_groups_of_parquet_that_are_needed_are_fetched_once(s3, tmp_path):
    rows, _ = wide(s3, tmp_path, ".parquet")
    metadata = pq.read_metadata(tmp_path / "x.parquet")
    got, ranges = fetched_by(s3, hr.records(s3.url, ["b", "a"]).shard(1, 3))
    assert got == rows.select(["b", "a"]).slice(4000, 4000)
    groups = [metadata.row_group(number) for number in range(4, 8)]
    expected = [range(group.column(0).data_page_offset, group.column(2).data_page_offset) for group in groups]
    assert sorted(ranges, key=min) == expected


def test_only_the_columns_of_arrow_that_are_needed_are_fetched(s3, tmp_path):
    rows, size = wide(s3, tmp_path, ".arrow")
    assert pa.Table.from_pylist(list(hr.records(s3.url, ["b"]))) == rows.select(["b"])
    assert sum(map(len, s3.proxy.ranges())) < size / 5


@pytest.mark.parametrize("name", ["x.parquet", "grouped.array_record", "single.array_record", "x.npy"])
def test_neighbouring_ranges_share_a_request(s3, tmp_path, name):
    both(s3, tmp_path, name)
    with hr.records(s3.url).batch(2 * ROWS).loader() as loader:  # A batch is never split between tasks.
        loader.state_dict()
        s3.proxy.requests.clear()
        assert len(list(loader)) == 1
    assert len(s3.proxy.ranges()) == 2  # One for each object.


@pytest.mark.parametrize("shuffled", [False, True])
def test_ranges_are_fetched_at_the_same_time_by_one_cpu(s3, tmp_path, shuffled):
    rows, _ = wide(s3, tmp_path, ".parquet")
    pipeline, arrivals, together = hr.records(s3.url, ["a"]), itertools.count(), threading.Barrier(8, timeout=120)
    with (pipeline.shuffle(window=3000) if shuffled else pipeline).loader(cpus=1) as loader:
        loader.state_dict()
        s3.proxy.fault = lambda request: None if next(arrivals) >= 8 or together.wait() >= 0 else 500
        assert sorted(row["a"] for row in loader) == sorted(rows["a"].to_pylist())
    assert next(arrivals) == 12
    assert not together.broken


def test_many_pieces_that_are_due_together_share_requests_and_are_fetched_once(s3):
    s3.put("x", content := np.random.default_rng(0).bytes(200_000))
    sources = byte_source.byte_sources([locate(f"{s3.url}/x").pinned()])
    sources.prefetcher.room, path = 320_000, sources[0].path
    sources.prefetcher.expect([(ByteRange(path, at, at + 1000), at / 200_000) for at in range(0, 200_000, 1000)], 1000)
    with path.open() as file:
        assert b"".join(iter(lambda: file.read(700), b"")) == content
    ranges = sorted(s3.proxy.ranges(), key=min)
    assert [at for each in ranges for at in each] == list(range(200_000))
    assert len(ranges) < 100  # The last few go singly, once there are requests to spare.


def test_parquet_whose_footers_are_not_kept_has_its_row_groups_described_ahead(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(footers, "_PARSED_BYTES", 0)
    rows, _ = wide(s3, tmp_path, ".parquet")
    got, ranges = fetched_by(s3, hr.records(s3.url, ["a"]))
    assert got == rows.select(["a"])
    assert len(ranges) == 12 + 1


def test_opening_many_npy_files_leaves_the_programs_warnings_on(s3, tmp_path, monkeypatch):
    for part in range(8):
        np.save(tmp_path / f"{part}.npy", [part])
    s3.upload(tmp_path)
    read = np.lib.format.read_array_header_2_0
    monkeypatch.setattr(np.lib.format, "read_array_header_2_0", lambda *given: time.sleep(0.02) or read(*given))
    assert list(hr.records(s3.url)) == list(range(8))
    assert ("ignore", None, Warning, None, 0) not in warnings.filters


def test_a_full_shuffle_of_small_records_fetches_each_byte_once_and_says_how(s3, tmp_path, monkeypatch):
    values = np.arange(400_000).reshape(-1, 100)
    np.save(tmp_path / "x.npy", values)
    s3.upload(tmp_path)
    expected = np.concatenate(list(hr.records(tmp_path).shuffle(2).batch(100)))
    with hr.records(s3.url).shuffle(2).batch(100).loader() as loader:
        for _ in range(2):
            loader.set_epoch(0)
            first = np.concatenate(list(loader))
            assert sorted(first[:, 0]) == list(values[:, 0])
        assert "a request for each record, so what is read is kept in a temporary file" in str(loader.report())
    assert sum(map(len, s3.proxy.ranges())) < 1.1 * values.nbytes

    monkeypatch.setattr(byte_source, "has_room", lambda size: False)
    with hr.records(s3.url).shuffle(2).batch(100).loader() as loader:
        np.testing.assert_array_equal(np.concatenate(list(loader)), expected)
        assert "has no room for a copy" in str(loader.report())


def test_a_worker_process_reads_with_the_storage_options_that_it_was_given(s3, tmp_path, monkeypatch):
    both(s3, tmp_path, "x.parquet")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    source = hr.records(s3.url, storage_options={"key": KEY, "secret": SECRET, "endpoint_url": s3.proxy.endpoint})
    totals = hr.items([source]).map(lambda each: sum(row["id"] for row in each), executor="process")
    assert list(totals) == [sum(range(2 * ROWS))]
    with pickle.loads(pickle.dumps(source)).shuffle().loader() as loader:
        next(iter(loader))
        said = json.dumps(loader.state_dict()) + loader.report().to_json() + repr(source)
    assert KEY not in said
    assert SECRET not in said


def test_another_scheme_goes_through_the_same_code(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    for part in range(2):
        WRITERS["x.parquet"](tmp_path / f"{part}.parquet", table(part))
    memory.pipe({f"/{tmp_path.name}/{name}": content for name, content in contents(tmp_path).items()})
    expected = list(hr.records(tmp_path).shuffle(1, window=300))
    for name in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/*.parquet", f"file://{tmp_path}"):
        assert list(hr.records(name).shuffle(1, window=300)) == expected
    opened = hr.records(f"memory://{tmp_path.name}")
    memory.pipe(f"/{tmp_path.name}/1.parquet", (tmp_path / "0.parquet").read_bytes())
    with pytest.raises(hr.HeadraceError, match=r"1\.parquet: it has changed"):
        list(opened)
    memory.rm(f"/{tmp_path.name}", recursive=True)
