"""A folder gives the rows that its maker meant: one split, with its partitions, and every shard but nothing else."""

import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.cli.main import main


def make(folder, *names):
    """Each file has one row, which holds its name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = (json.dumps({"name": name}) + "\n").encode()
        if name.endswith(".parquet") or "." not in name:
            pq.write_table(pa.table({"name": [name]}), path)
        else:
            path.write_bytes({".gz": gzip.compress, ".xz": lzma.compress}.get(path.suffix, bytes)(text))
    return folder


def names_in(*source, **options):
    return sorted(row["name"] for row in hr.records(*source, **options))


LAYOUTS = [
    ["train.jsonl", "test.jsonl", "dev.jsonl"],
    ["my_train_0.jsonl", "my_train_1.jsonl", "val2019.jsonl", "x.eval.jsonl"],
    ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/other-00000-of-00001.parquet"],
    ["training/a.jsonl", "training/b/c.jsonl", "held-out_test/a.jsonl", "valid/train.jsonl"],
    ["en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz"],
    ["contest.jsonl", "trains.jsonl", "latest/a.jsonl"],
]


@pytest.mark.parametrize("names", LAYOUTS, ids=range(len(LAYOUTS)))
def test_splits_are_those_that_datasets_finds(names, tmp_path):
    data_files = pytest.importorskip("datasets.data_files")
    folder = make(tmp_path / "set", *names)
    splits = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(str(folder)), str(folder))
    for split, files in splits.items():
        assert names_in(folder, split=split) == sorted(file.removeprefix(f"{folder}/") for file in files)
    assert names_in(folder, split="all") == sorted(names)
    if len(splits) > 1:
        with pytest.raises(hr.InputError, match="several splits") as caught:
            hr.records(folder)
        assert all(str(split) in str(caught.value) for split in splits)


def test_a_test_file_is_not_merged_into_files_of_no_split(tmp_path):
    make(tmp_path, "reviews.jsonl", "Test.jsonl")
    with pytest.raises(hr.InputError, match=r"test \(1 file, .*train \(1 file, such as reviews.jsonl"):
        hr.records(tmp_path)
    assert (names_in(tmp_path, split="train"), names_in(tmp_path, split="test")) == (["reviews.jsonl"], ["Test.jsonl"])
    assert names_in(tmp_path / "*.jsonl") == names_in(tmp_path, split="train+test") == ["Test.jsonl", "reviews.jsonl"]
    assert names_in(tmp_path / "*.jsonl", split="test") == ["Test.jsonl"]
    with pytest.raises(hr.InputError, match="has no split 'validation'"):
        hr.records(tmp_path, split="validation")


def test_a_card_lists_configurations_and_their_splits(tmp_path):
    make(tmp_path, "de/a.jsonl", "de/b.jsonl", "en/a.jsonl", "en/deep/b.jsonl", "fr/train.jsonl", "fr/test.jsonl")
    card = """---
configs:
- config_name: de
  data_files: [{split: train, path: de/a*}, {split: holdout, path: [de/b.jsonl]}]
- config_name: en
  data_files: en/**/*.jsonl
- {config_name: fr, data_dir: fr}
---
"""
    (tmp_path / "README.md").write_text(card)
    with pytest.raises(hr.InputError, match="configurations de, en, fr"):
        hr.records(tmp_path, split="train")
    assert names_in(tmp_path, config="de", split="holdout") == ["de/b.jsonl"]
    assert names_in(tmp_path, config="en") == ["en/a.jsonl", "en/deep/b.jsonl"]
    assert names_in(tmp_path, config="fr", split="test") == ["fr/test.jsonl"]


def test_saved_and_cached_data_sets_give_each_row_of_one_split_once(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = {name: str(make(tmp_path, f"{name}.jsonl") / f"{name}.jsonl") for name in ("train", "extra")}
    loaded = datasets.DatasetDict.from_json(files, cache_dir=str(tmp_path / "hf"))
    loaded.map(lambda row: {"name": "changed"})
    loaded.save_to_disk(tmp_path / "saved")
    for source in (next((tmp_path / "hf").rglob("cache-*.arrow")).parent, tmp_path / "saved", loaded):
        assert names_in(source, split="extra") == ["extra.jsonl"]
        with pytest.raises(hr.HeadraceError, match=r"extra.*train|train.*extra"):
            hr.records(source)


@pytest.mark.parametrize(
    ("shards", "beside"),
    [
        (["p-0.jsonl", "p-1.json", "p-2.jsonl.gz", "p-3.jsonl.xz", "more/x.json"], ["README.txt", "p-0.jsonl.md5"]),
        (["a.json", "b.json"], ["config.json", "LICENSE.txt", "metadata.json", "notes.md"]),
        (["000000_0", "000001_0", "x.parquet"], ["labels.json", "words.txt", "model.bin", "_SUCCESS"]),
        (["data.001.jsonl", "data.002.json"], ["dataset_info.json"]),
    ],
)
def test_every_shard_is_read_and_nothing_that_lies_beside_them(shards, beside, tmp_path):
    make(tmp_path, *shards)
    for name in beside:
        (tmp_path / name).write_text('{"version": 1}\n')
    assert names_in(tmp_path) == sorted(shards)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["p-0.jsonl", "p-0.jsonl.gz"], "each row twice"),
        (["p-0.jsonl", "p-1.jsonl.lz4"], r"p-1\.jsonl\.lz4 is not"),
        (["p-0.parquet", "p-1.json"], "different kinds"),
    ],
)
def test_a_shard_that_cannot_be_read_with_the_others_is_an_error(names, message, tmp_path):
    with pytest.raises(hr.InputError, match=message):
        hr.records(make(tmp_path, *names))


@pytest.mark.parametrize("format", ["parquet", "ipc", "csv"])
def test_partitions_are_the_columns_that_pyarrow_wrote_them_from(format, tmp_path):
    table = pa.table({"n": range(60), "city": ["São Paulo/SP", "a=b", None] * 20, "year": [2023, 2024] * 30})
    pyarrow.dataset.write_dataset(
        table, tmp_path, format=format, partitioning=["city", "year"], partitioning_flavor="hive"
    )
    for source in (tmp_path, tmp_path / "**" / "part-*"):
        assert sorted(hr.records(source).shuffle(), key=lambda row: row["n"]) == table.to_pylist()
    assert next(iter(hr.records(tmp_path, ["year"], schema={"year": str}))) == {"year": "2023"}
    assert list(next(iter(hr.records(tmp_path / "city=a%3Db")))) == ["n", "year"]


WIDENINGS = [
    (pa.array([1], pa.int8()), pa.array([200], pa.uint8()), pa.int16()),
    (pa.array([1]), pa.array([0.5], pa.float32()), pa.float64()),
    (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), pa.large_string()),
    (pa.array([[]], pa.list_(pa.null())), pa.array([[1]], pa.large_list(pa.int32())), pa.large_list(pa.int32())),
    (pa.array([1000], pa.timestamp("ms")), pa.array([1], pa.timestamp("us")), pa.timestamp("us")),
]


@pytest.mark.parametrize("write", [pq.write_table, lambda *both: pyarrow.feather.write_feather(*both, "uncompressed")])
@pytest.mark.parametrize(("first", "second", "widest"), WIDENINGS, ids=range(len(WIDENINGS)))
def test_shards_may_differ_by_a_widening_and_by_columns_that_some_lack(first, second, widest, write, tmp_path):
    write(pa.table({"x": first, "early": [1], "in": [{"a": 1}]}), tmp_path / "0")
    write(pa.table({"late": ["z"], "in": [{"b": "c"}], "x": second}), tmp_path / "1")
    (batch,) = hr.records(tmp_path / "*").batch(2).loader(format="arrow")
    assert (batch["x"].type, batch["x"].to_pylist()) == (widest, first.to_pylist() + second.to_pylist())
    assert batch.drop_columns("x").to_pylist() == [
        {"early": 1, "in": {"a": 1, "b": None}, "late": None},
        {"early": None, "in": {"a": None, "b": "c"}, "late": "z"},
    ]
    assert list(hr.records(tmp_path / "*", ["late"])) == [{"late": None}, {"late": "z"}]


def test_a_value_that_the_common_type_would_change_is_an_error_and_a_stated_type_settles_it(tmp_path):
    pq.write_table(pa.table({"x": [2**53 + 1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": [0.5]}), tmp_path / "1.parquet")
    with pytest.raises(hr.InputError, match=r"0\.parquet: column 'x' is int64, and cannot be read as double"):
        list(hr.records(tmp_path))
    assert [row["x"] for row in hr.records(tmp_path, schema={"x": str})] == [str(2**53 + 1), "0.5"]


def test_a_write_is_another_job_when_what_is_stated_changes(tmp_path):
    (tmp_path / "a.dat").write_text("7;x\n8;y\n")
    command = ["convert", str(tmp_path / "a.dat"), str(tmp_path / "a.parquet"), "--format", "csv", "--header", "n,s"]
    assert main([*command, "--schema", "n=float32"]) == 0
    assert pq.read_table(tmp_path / "a.parquet") == pa.table({"n": pa.array([7, 8], pa.float32()), "s": ["x", "y"]})
    with pytest.raises(hr.OutputError, match="overwrite"):
        hr.records(tmp_path / "a.dat", format="csv", header=["n", "s"]).write(tmp_path / "a.parquet")


def test_empty_objects_are_written_to_parquet(tmp_path):
    hr.items([{"n": 1, "meta": {}, "in": [{"x": {}}]}]).write(tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == [{"n": 1, "meta": [], "in": [{"x": []}]}]


def test_shards_are_not_left_out_for_their_names_or_for_a_table_about_them(tmp_path):
    names = ["authors_0.json", "citation_0.json", "license_1.json", "notice-1.json", "papers_0.json"]
    assert names_in(make(tmp_path / "a", *names)) == names
    shards = ["c4-train.00000-of-00002.json", "c4-train.00001-of-00002.json"]
    (make(tmp_path / "b", *shards) / "sizes.csv").write_text("shard,rows\na,1\n")
    assert names_in(tmp_path / "b", split="train") == shards
    (make(tmp_path / "c", "part-0.json", "part-1.json") / "sizes.csv").write_text("shard,rows\na,1\n")
    with pytest.raises(hr.InputError, match="may each be the data"):
        hr.records(tmp_path / "c")


def test_missing_shards_are_named(tmp_path):
    with hr.records(make(tmp_path / "a", "x-00000-of-00003.jsonl", "x-00002-of-00003.jsonl")).loader() as loader:
        assert len(list(loader)) == 2
        assert any("Of the 3 shards" in note and "only 2" in note for note in loader.report().notes)
    card = "---\nconfigs:\n- config_name: default\n  data_files: [a.jsonl, gone.jsonl]\n---\n"
    (make(tmp_path / "b", "a.jsonl") / "README.md").write_text(card)
    with pytest.raises(hr.InputError, match=r"lists gone\.jsonl"):
        hr.records(tmp_path / "b")


def test_two_builds_in_a_cache_folder_are_not_merged(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.load_dataset(str(make(tmp_path / "set", "train-0.jsonl")), cache_dir=tmp_path / "cache")
    assert names_in(tmp_path / "cache", split="train") == ["train-0.jsonl"]
    datasets.load_dataset(str(make(tmp_path / "set", "train-1.jsonl")), cache_dir=tmp_path / "cache")
    with pytest.raises(hr.InputError, match="2 data sets, or builds of one"):
        hr.records(tmp_path / "cache", split="train")


def test_shards_that_number_their_classes_differently_are_refused(tmp_path):
    datasets = pytest.importorskip("datasets")
    for number, names in enumerate([["neg", "pos"], ["pos", "neg"]]):
        features = datasets.Features({"label": datasets.ClassLabel(names=names)})
        datasets.Dataset.from_dict({"label": ["pos"]}, features).to_parquet(tmp_path / f"{number}.parquet")
    with pytest.raises(hr.InputError, match="numbers its classes"):
        list(hr.records(tmp_path))


@pytest.mark.parametrize(("value", "kind"), [(1e300, pa.float32()), (2, pa.bool_()), ([1e300], pa.list_(pa.float32()))])
def test_a_stated_type_that_would_change_a_value_is_refused(tmp_path, value, kind):
    pq.write_table(pa.table({"x": [value]}), tmp_path / "a.parquet")
    with pytest.raises(hr.InputError, match="cannot be read as"):
        list(hr.records(tmp_path, schema={"x": kind}))


def test_a_list_of_labels_is_not_taken_for_the_data_beside_it(tmp_path):
    hr.items([{"n": 1}]).write(tmp_path / "birds.tfrecord")
    (tmp_path / "labels.txt").write_text("owl\nwren\n")
    assert list(hr.records(tmp_path)) == [{"n": 1}]
