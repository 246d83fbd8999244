"""The image and audio columns of Hugging Face's files and data sets reach a decoder as the files that they store."""

import pytest

import headrace as hr
from headrace.tables.media_columns import declared_rate, with_encoded_column
from tests.formats.media_folders import picture
from tests.tables.made import rows_of

datasets = pytest.importorskip("datasets")
ROWS = [{"image": {"bytes": picture(str(n)), "path": f"{n}.png"}, "label": n % 2} for n in range(12)]


@pytest.fixture
def data():
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    return datasets.Dataset.from_list(ROWS, features)


def encoded(pipeline, column="image"):
    return hr.Pipeline(with_encoded_column(pipeline._logical_plan, column))


def test_parquet_and_arrow_give_the_stored_files_and_the_classes(data, tmp_path):
    data.to_parquet(tmp_path / "rows.parquet")
    data.save_to_disk(tmp_path / "saved")
    for name in ("rows.parquet", "saved"):
        rows = hr.records(tmp_path / name)
        assert list(rows) == rows_of(rows.batch(5)) == ROWS
        assert rows.classes == rows.shuffle().take(3).classes == ["cat", "dog"]
    assert hr.records(data).classes == hr.records(data, ["label"]).classes == ["cat", "dog"]
    assert hr.mix([hr.records(data), hr.items(ROWS)], [1, 1]).classes is None


def test_a_decoder_gets_the_files_of_a_live_data_set_in_its_order(data):
    rows = hr.records(data.select([7, 2, 5, 0]))
    assert list(encoded(rows.skip(1))) == [ROWS[2], ROWS[5], ROWS[0]]
    assert all(row in ROWS for row in encoded(hr.mix([rows, rows], [1, 1])))
    assert next(iter(rows))["image"].size == next(iter(encoded(rows.map(dict))))["image"].size == (8, 6)


@pytest.mark.parametrize("format", ["numpy", None])
def test_the_other_columns_keep_their_format(data, format):
    data = data.add_column("hidden", range(12)).with_format(format, columns=["image", "label"])
    row = next(iter(encoded(hr.records(data))))
    assert (row, type(row["label"])) == (ROWS[0], type(data[0]["label"]))


def test_a_transform_still_runs(data):
    rows = hr.records(data.with_transform(lambda batch: {"image": [each.size for each in batch["image"]]}))
    assert next(iter(encoded(rows))) == {"image": (8, 6)}


def test_audio_needs_no_decoder_of_the_data_sets_and_keeps_its_rate(data):
    sounds = data.cast_column("image", datasets.Audio(sampling_rate=8000)).rename_column("image", "audio")
    rows = hr.records(sounds)
    assert declared_rate(rows._logical_plan, "audio") == 8000
    assert [row["audio"] for row in encoded(rows, "audio")] == [row["image"] for row in ROWS]
