"""A `datasets.Dataset` is read in its format. Its own indexing gives the expected values."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace as hr

datasets, torch = pytest.importorskip("datasets"), pytest.importorskip("torch")

FORMATS = {
    "torch": lambda data: data.with_format("torch"),
    "numpy": lambda data: data.with_format("numpy"),
    "some columns": lambda data: data.with_format("torch", ["x", "ids"], output_all_columns=True),
    "dtype": lambda data: data.with_format("torch", ["x", "score", "small"], dtype=torch.float16),
    "device": lambda data: data.with_format("torch", ["x"], device="cpu"),
    "shuffled": lambda data: data.shuffle(seed=0).with_format("torch"),
    "transform": lambda data: data.with_transform(lambda batch: {"x": torch.tensor(batch["x"], dtype=torch.bfloat16)}),
}


@pytest.fixture(scope="module")
def data():
    columns = {
        "x": [[n / 3, 1.0] for n in range(8)],
        "score": [n / 3 for n in range(8)],
        "small": np.arange(8, dtype="i1"),
        "flag": [n % 2 == 0 for n in range(8)],
        "ids": [[n] * 3 for n in range(8)],
        "grid": [[[n, 0.1]] * 2 for n in range(8)],
        "text": list("abcdefgh"),
        "maybe": [None if n == 5 else n / 3 for n in range(8)],
        "struct": [{"n": n} for n in range(8)],
    }
    return datasets.Dataset.from_dict(columns)


def described(value):
    if isinstance(value, dict):
        return {name: described(each) for name, each in value.items()}
    return type(value), getattr(value, "dtype", None), repr(value.tolist() if hasattr(value, "tolist") else value)


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_row_is_what_the_data_set_shows(data, form, cache):
    data = FORMATS[form](data)
    rows = hr.records(data, cache=None if form == "transform" else cache)
    assert list(map(described, rows)) == [described(data[n]) for n in range(8)]


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_a_batch_is_the_rows_that_it_shows_stacked(data, form, mapped):
    data = FORMATS[form](data)
    rows = hr.records(data).map(dict) if mapped else hr.records(data)
    for start, batch in zip((0, 4), rows.batch(4), strict=True):
        for name, first in data[0].items():
            if hasattr(first, "dtype") and name != "text":
                stack = torch.stack if torch.is_tensor(first) else np.stack
                assert described(batch[name]) == described(stack([data[n][name] for n in range(start, start + 4)]))


def test_ragged_tensors_are_padded():
    data = datasets.Dataset.from_dict({"x": [[0.5, 1.0], [2.0]], "labels": [[1, 2], [3]]}).with_format("torch")
    (batch,) = hr.records(data).batch(2, pad=9).loader(format="torch")
    assert described(batch) == described(
        {"x": torch.tensor([[0.5, 1], [2, 9]]), "labels": torch.tensor([[1, 2], [3, -100]])}
    )


def test_decoded_images_come_in_the_format_too():
    pytest.importorskip("PIL")
    pixels = np.arange(24, dtype="u1").reshape(2, 4, 3)
    features = datasets.Features({"image": datasets.Image(), "score": datasets.Value("float64")})
    data = datasets.Dataset.from_dict({"image": [pixels], "score": [0.5]}, features).with_format("torch")
    assert list(map(described, hr.records(data))) == [described(data[0])]


def test_a_plain_copy_keeps_every_stored_digit(data, tmp_path):
    hr.records(data.with_format("torch")).write(tmp_path / "x.parquet")
    assert pq.read_table(tmp_path / "x.parquet").to_pylist() == data.to_list()
