"""Folders of images or audio give a row for each file, as torchvision and `datasets` read them."""

import json
import os
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.formats.media_folders import labels, make, pets, picture
from tests.support import headrace, python
from tests.tables.made import rows_of


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def loaded(datasets, root, cache):
    """What `datasets` reads, with its images undecoded."""
    return datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir=str(cache))


def with_bytes(value, root):
    if isinstance(value, list):
        return [with_bytes(each, root) for each in value]
    if isinstance(value, dict) and "bytes" in value:
        return {"bytes": (root / value["path"]).read_bytes(), "path": os.path.relpath(value["path"], root)}
    return {name: with_bytes(each, root) for name, each in value.items()} if isinstance(value, dict) else value


def test_rows_are_in_torchvisions_order_with_its_labels(tmp_path):
    names = (
        "10/a.png 9/_DSC1.JPG 9/b.jpeg Zebra/z.png Zebra/x/1.png Zebra/x-y/1.png Zebra/x/y/1.png _other/1.webp é/1.png"
    )
    make(tmp_path, f"{names} 9/._b.jpeg .ipynb_checkpoints/a.png __MACOSX/9/b.png 9/Thumbs.db")
    classes, expected = ["10", "9", "Zebra", "_other", "é"], []
    for label, name in enumerate(classes):
        for parent, _, files in sorted(os.walk(tmp_path / name)):
            paths = [os.path.relpath(f"{parent}/{file}", tmp_path) for file in sorted(files)]
            expected += [{"image": {"bytes": picture(it), "path": it}, "label": label} for it in paths if it in names]
    rows = hr.records(tmp_path)
    assert (list(rows), rows.classes) == (expected, classes)
    assert rows_of(rows.batch(4)) == expected == list(pickle.loads(pickle.dumps(rows)))


def test_splits_and_labels_are_those_of_datasets(datasets, tmp_path):
    root = pets(tmp_path / "pets", 3)
    shutil.rmtree(root / "val/dog")
    for split, theirs in loaded(datasets, root, tmp_path / "cache").items():
        ours = hr.records(root, split=split)
        assert list(ours) == with_bytes(theirs.data.to_pylist(), root)
        assert ours.classes == theirs.features["label"].names
    with pytest.raises(hr.InputError, match=r"several splits: train \(9 files, such as train/cat/0.png"):
        hr.records(root)


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("a.png b.png", None, "a.png:None b.png:None"),
        ("a.png b.png thumbs/a.png", None, "a.png:None b.png:None thumbs/a.png:None"),
        ("cover.png a/1.png b/1.png", None, "a/1.png:0 b/1.png:1"),
        ("a/1.png", None, "a/1.png:0"),
        ("images/a/1.png images/b/1.png", "train", "images/a/1.png:0 images/b/1.png:1"),
        ("bus/1.png train/1.png", "train", "bus/1.png:0 train/1.png:1"),
        ("a/1.png bullet_train/1.png test_tube/1.png", None, "a/1.png:0 bullet_train/1.png:1 test_tube/1.png:2"),
        ("train/bus/1.png train/train/1.png test/train/1.png", "test", "test/train/1.png:1"),
        ("train/a/1.png train/c/1.png val/b/1.png val/c/1.png", "val", "val/c/1.png:1 val/b/1.png:2"),
        ("train/a/1.png train/b/1.png test/1.png", "test", "test/1.png:None"),
        ("train/a/1.png train/b/1.png test/1.png", "train", "train/a/1.png:0 train/b/1.png:1"),
        ("train/a/x/1.png train/b/x/1.png val/images/1.png", "val", "val/images/1.png:None"),
        ("train/a/1.png train/b/1.png extra/b/1.png", "extra", "extra/b/1.png:1"),
        ("train/x/a/1.png train/x/b/1.png test/1.png", "train", "train/x/a/1.png:0 train/x/b/1.png:1"),
        ("train/1.png test/2.png", "test", "test/2.png:None"),
        ("a/train/1.png a/test/1.png b/train/1.png b/test/1.png", "test", "a/test/1.png:0 b/test/1.png:1"),
        ("train/x/a/1.png train/x/b/1.png val/y/a/1.png val/y/b/1.png", "val", "val/y/a/1.png:0 val/y/b/1.png:1"),
        ("a/train_1.png b/train_2.png b/test_1.png", "test", "b/test_1.png:1"),
        ("train/a/1.png val/a/1.png val/b/1.png", "val+train", "val/a/1.png:0 val/b/1.png:1 train/a/1.png:0"),
    ],
)
def test_a_layout_gives_its_splits_and_classes(tmp_path, names, split, expected):
    found = labels(hr.records(make(tmp_path / "data", names), split=split))
    assert [f"{path}:{label}" for path, label in found] == expected.split()


def test_a_split_that_is_named_alone_has_the_training_splits_numbers(tmp_path):
    shutil.rmtree(pets(tmp_path, 1) / "val/cat")
    (tmp_path / "train/ant").mkdir()
    assert labels(hr.records(tmp_path / "val")) == [("dog/0.png", 1), ("eel/0.png", 2)]
    assert labels(hr.records(f"{tmp_path}/val/*/*.png")) == [("dog/0.png", 1), ("eel/0.png", 2)]


def test_a_list_keeps_its_order_and_a_card_chooses_files(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: 'big/**'}\n"
    make(tmp_path, "big/a/1.png big/b/1.png few/b/1.png few/b/2.png")
    listed = [tmp_path / name for name in ("big/b/1.png", "big/a/1.png", "big/b/1.png")]
    assert labels(hr.records(listed)) == [("b/1.png", 1), ("a/1.png", 0), ("b/1.png", 1)]
    make(tmp_path, "", {"README.md": card + "  - {split: holdout, path: 'few/*/2.png'}\n---\n"})
    assert labels(hr.records(tmp_path, split="holdout")) == [("few/b/2.png", 1)]
    with pytest.raises(hr.UsageError, match="must be named alone"):
        hr.records([tmp_path / "big", tmp_path / "few"])


def test_audio_has_its_own_column_and_the_commoner_kind_is_read(tmp_path):
    make(tmp_path, "no/1.wav no/2.FLAC yes/1.mp3 yes/cover.jpg")
    assert labels(hr.records(tmp_path), "audio") == [("no/1.wav", 0), ("no/2.FLAC", 0), ("yes/1.mp3", 1)]
    assert labels(hr.records(tmp_path, format="imagefolder")) == [("yes/cover.jpg", 0)]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "deep/er/rows.jsonl", "metadata.jsonl"])
@pytest.mark.parametrize("pictures", [1, 20])
def test_tables_with_pictures_beside_them_are_still_tables(tmp_path, name, pictures):
    make(tmp_path, [f"figures/{n}.png" for n in range(pictures)], {name: '{"n": 1}\n{"n": 2}\n'})
    with hr.records(tmp_path).loader() as loader:
        assert list(loader) == [{"n": 1}, {"n": 2}]
        assert 'format="imagefolder"' in " ".join(loader.report().notes)
    assert len(list(hr.records(tmp_path, format="imagefolder"))) == pictures


def test_text_that_describes_the_pictures_does_not_hide_them(tmp_path):
    names = [f"{name}/{n}" for name in "ab" for n in range(3)]
    texts = {"README.txt": "Pets", "classes.json": '{"a": 0}', **{f"{name}.txt": "A pet" for name in names}}
    assert len(list(hr.records(make(tmp_path, [f"{name}.png" for name in names], texts)))) == 6


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_metadata_is_read_as_datasets_reads_it(datasets, tmp_path, suffix):
    import pandas as pd

    root = make(
        tmp_path / "data", [f"{split}/{name}" for split in ("train", "test") for name in ("a.png", "x/b.png", "c.png")]
    )
    for split in ("train", "test"):
        rows = [
            {"text": f'{split}, "é"', "file_name": "x/b.png", "score": 0.5, "mask_file_name": "./a.png", "n": 1},
            {"text": "two\nlines", "file_name": "a.png", "score": 2.0, "mask_file_name": "x\\b.png", "n": 2},
        ]
        path = root / split / f"metadata.{suffix}"
        if suffix == "csv":
            pd.DataFrame(rows).to_csv(path, index=False)
            continue
        rows = [row | {"file_names": ["c.png", "a.png"], "box": {"x": [1, 2]}} for row in rows]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
    for split, theirs in loaded(datasets, root, tmp_path / "cache").items():
        ours = list(hr.records(root, split=split))
        assert ours == with_bytes(theirs.data.to_pylist(), root)
        assert list(ours[0]) == theirs.column_names


def test_one_table_above_the_splits_is_divided_among_them(tmp_path):
    make(
        tmp_path, "train/a.png train/c.png test/b.png", {"metadata.csv": "file_name;n\ntest/b.png;01\ntrain/a.png;02\n"}
    )
    with hr.records(tmp_path, split="train", schema={"n": str}).loader() as loader:
        assert [(row["image"]["path"], row["n"]) for row in loader] == [("train/a.png", "02")]
        assert "more files than its metadata has rows for" in " ".join(loader.report().notes)


@pytest.mark.parametrize("name", ["../outside.png", "{}/outside.png", "x/../../outside.png"])
def test_metadata_may_not_name_a_file_outside_its_folder(tmp_path, name):
    make(tmp_path, "data/a.png outside.png", {"data/metadata.csv": f"file_name,n\n{name.format(tmp_path)},1\n"})
    with pytest.raises(hr.InputError, match="is not in its folder"):
        list(hr.records(tmp_path / "data"))


@pytest.mark.parametrize("texts", [{}, {"metadata.csv": "file_name,label\na/1.png,0\na/2.png,0\nb/3.png,1\n"}])
def test_a_file_that_is_gone_fails_alone_and_by_name(tmp_path, texts):
    rows = hr.records(make(tmp_path, "a/1.png a/2.png b/3.png", texts)).batch(2)
    (tmp_path / "a/2.png").unlink()
    with pytest.raises(hr.StageError, match=r"a/2\.png"):
        list(rows)
    with pytest.warns(Warning, match=r"a/2\.png"):
        assert labels(rows_of(rows.loader(on_error="skip"))) == [("a/1.png", 0), ("b/3.png", 1)]


def test_links_are_followed_and_odd_names_can_be_written(tmp_path):
    make(tmp_path, ["data/a/caf\udce9.png", "elsewhere/1.png"])
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    hr.records(tmp_path / "data").write(tmp_path / "out.parquet")
    assert labels(pq.read_table(tmp_path / "out.parquet").to_pylist()) == [("a/caf\\xe9.png", 0), ("b/1.png", 1)]


def test_shards_cover_the_files_and_a_state_resumes_after_a_move(tmp_path):
    def loader(root, rank=0):
        return hr.records(root, split="train").shuffle(seed=1).shard(rank, 2).batch(3).loader()

    root = pets(tmp_path / "pets")
    shards = [rows_of(loader(root, rank)) for rank in range(2)]
    in_order = labels(hr.records(root, split="train"))
    assert sorted(labels(shards[0] + shards[1])) == in_order
    assert labels(shards[0]) != sorted(labels(shards[0]))
    with loader(root) as first:
        next(batches := iter(first)), next(batches)
        state = first.state_dict()
    moved = shutil.copytree(root, tmp_path / "moved")
    (second := loader(moved)).load_state_dict(state)
    assert rows_of(second) == shards[0][6:]
    (moved / "train/dog/3.png").rename(moved / "train/eel/x.png")
    (root / "train/dog/3.png").write_bytes(picture("another"))
    for changed in (moved, root):
        with pytest.raises(hr.UsageError, match="other data"):
            loader(changed).load_state_dict(state)


def test_labels_and_weights_are_read_without_the_files(tmp_path):
    rows = hr.records(pets(tmp_path, 2), ["label"], split="train")
    shutil.rmtree(tmp_path / "train")
    assert [row["label"] for row in rows] == [0, 0, 1, 1, 2, 2]
    assert {row["label"] for row in rows.sample("label", count=50)} == {1, 2}
    with pytest.raises(hr.InputError, match="no column 'img'"):
        hr.records(tmp_path, ["img"])


@pytest.mark.parametrize("change", ["content", "new file", "class"])
def test_a_write_notices_that_a_file_has_changed(tmp_path, change):
    root, out = pets(tmp_path / "pets", 100), tmp_path / "out.parquet"
    hr.records(root, split="all").write(out)
    assert "Already written" in hr.records(root, split="all").write(out).summary
    if change == "class":
        (root / "val/dog").rename(root / "val/doge")
    else:
        (root / "train/cat" / ("1.png" if change == "content" else "new.png")).write_bytes(picture("another"))
    with pytest.raises(hr.OutputError, match=r"its input.* changed"):
        hr.records(root, split="all").write(out)


def test_write_each_redoes_a_changed_file_and_replaces_none(tmp_path):
    def save(row, path):
        path.write_bytes(row["image"]["bytes"][::-1])

    root = make(tmp_path / "data", "0.png 1.png")
    hr.records(root).write_each(f"{tmp_path}/out/{{index}}.bin", save)
    (root / "1.png").write_bytes(picture("another"))
    hr.records(root).write_each(f"{tmp_path}/out/{{index}}.bin", save)
    assert (tmp_path / "out/1.bin").read_bytes() == picture("another")[::-1]
    with pytest.raises(hr.HeadraceError, match="input"):
        hr.records(root).write_each(f"{root}/{{index}}.png", save, overwrite=True)
    assert (root / "0.png").read_bytes() == picture("0.png")


def test_a_written_folder_opens_in_datasets_with_its_images_and_classes(datasets, tmp_path):
    rows, out = hr.records(pets(tmp_path / "pets", 2), split="val"), tmp_path / "val.parquet"
    rows.write(out)
    theirs = datasets.Dataset.from_parquet(str(out), cache_dir=str(tmp_path / "cache"))
    assert (theirs[0]["image"].size, theirs.features["label"].names) == ((8, 6), ["cat", "dog", "eel"])
    assert (list(hr.records(out)), hr.records(out).classes) == (list(rows), ["cat", "dog", "eel"])
    described = headrace("info", out).stdout
    assert "encoded image" in described
    assert "3: 0 is cat, 1 is dog, 2 is eel" in described


def test_info_counts_the_files_and_the_classes(tmp_path):
    (pets(tmp_path, 2) / "val/dog/0.png").unlink()
    entry = json.loads(headrace("info", tmp_path / "val", "--json").stdout)
    size = sum(path.stat().st_size for path in tmp_path.glob("val/*/*"))
    assert (entry["kind"], entry["rows"], entry["bytes"], entry["class_rows"]) == ("imagefolder", 5, size, [2, 1, 2])
    assert "3, of 1 to 2 rows each: 0 is cat, 1 is dog" in headrace("info", tmp_path, "--split", "val").stdout


def test_each_folder_is_listed_once_and_a_file_takes_few_bytes(tmp_path):
    (first := tmp_path / "first").touch()
    for label in range(20):
        (folder := tmp_path / f"data/n{label:08}").mkdir(parents=True)
        for n in range(1000):
            os.link(first, folder / f"n{label:08}_{n}.JPEG")
    code = """if True:
        import collections, os, sys, tracemalloc, headrace as hr
        hr.records(sys.argv[1] + "/n00000000")
        listed = collections.Counter()
        sys.addaudithook(lambda event, given: event in ("os.scandir", "os.listdir") and listed.update([str(given[0])]))
        tracemalloc.start()
        rows = hr.records(sys.argv[1])
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        with rows.shuffle().batch(8).loader() as loader:
            next(iter(loader)), loader.state_dict()
        print(held, *(times for name, times in listed.items() if sys.argv[1] in name))
    """
    held, *times = map(int, python(code, tmp_path / "data").split())
    assert times == [1] * 21
    assert held < 40 * 20_000
