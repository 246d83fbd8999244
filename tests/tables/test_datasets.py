"""A Hugging Face data set gives what its own indexing gives."""

import numpy as np
import pytest

import headrace as hr
from tests.tables.made import rows_of, tokens

datasets = pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "train"
    datasets.Dataset(tokens(500)).save_to_disk(folder, num_shards=3)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.shuffle(seed=1).select(range(5, 300, 3)),
        lambda data: data.filter(lambda row: row["id"] % 3).rename_column("ids", "input_ids"),
        lambda data: data.with_format(columns=["text", "id"]),
        lambda data: data.with_format(columns=["id"], output_all_columns=True),
        lambda data: datasets.concatenate_datasets([data.select([4, 4]), data]).remove_columns("mask"),
        lambda data: data.select([]),
        lambda data: data.select([3, 1]).with_transform(lambda batch: {"twice": [2 * n for n in batch["id"]]}),
    ],
)
def test_a_live_data_set_is_read_as_it_shows_itself(folder, change):
    data = change(datasets.load_from_disk(folder))
    assert list(hr.records(data)) == [data[index] for index in range(len(data))]


def test_a_saved_folder_is_read_without_the_caches_that_lie_in_it(folder, tmp_path):
    data = datasets.load_from_disk(folder)
    data.map(lambda row: {"id": -1})
    data.select([]).save_to_disk(folder.parent / "none")
    assert list(hr.records(folder.parent / "none")) == []
    assert list(hr.records(folder)) == list(hr.records(folder.parent)) == tokens(500).to_pylist()
    datasets.DatasetDict(train=data.with_format(columns=["id"]), test=data).save_to_disk(tmp_path)
    assert list(hr.records(tmp_path / "train")) == [{"id": n} for n in range(500)]
    with pytest.raises(hr.InputError, match="several splits"):
        hr.records(tmp_path)


def test_a_transform_sees_whole_batches_or_single_rows(folder):
    data = datasets.load_from_disk(folder).with_transform(
        lambda b: {"together": [len(b["id"])] * len(b["id"]), "id": b["id"]}
    )
    assert list(hr.records(data, ["together"])) == [{"together": 1}] * 500
    assert {row["together"] for row in rows_of(hr.records(data).shuffle().batch(20))} == {20}


def test_a_state_from_another_transformed_data_set_is_refused(folder):
    one, other = (datasets.load_from_disk(folder).select(range(n, n + 9)).with_transform(dict) for n in (0, 1))
    with pytest.raises(hr.UsageError, match="other data"):
        hr.records(other).loader().load_state_dict(hr.records(one).loader().state_dict())


def test_images_are_decoded_and_array_features_are_arrays():
    from PIL import Image

    grids = np.arange(24, dtype="i4").reshape(4, 2, 3)
    features = datasets.Features(image=datasets.Image(), grid=datasets.Array2D((2, 3), "int32"))
    data = datasets.Dataset.from_dict(
        {"image": [Image.new("L", (n + 1, 1)) for n in range(4)], "grid": grids}, features
    )
    assert [row["image"].width for row in hr.records(data)] == [1, 2, 3, 4]
    np.testing.assert_array_equal(next(iter(hr.records(data, ["grid"]).batch(4)))["grid"], grids)
