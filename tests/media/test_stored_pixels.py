"""Pixels that are stored as arrays go into `decode_image`, and come out of it, as what they are."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.formats.media_folders import pets


def test_each_row_of_a_contiguous_hdf5_array_gives_its_own_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(60, 8, 9, 3), dtype=np.uint8)
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file["image"], file["n"] = pixels, np.arange(60)
    batches = list(hr.records(tmp_path / "a.h5").shuffle().decode_image("image", layout="HWC").batch(4))
    assert [np.array_equal(each["image"], pixels[each["n"]]) for each in batches] == [True] * 15


def test_written_pixels_keep_their_classes_and_are_not_called_encoded(tmp_path):
    pets(tmp_path / "pets", 2)
    hr.records(tmp_path / "pets", split="train").decode_image("image", size=4).write(path := tmp_path / "a.parquet")
    assert list(json.loads(pq.read_schema(path).metadata[b"huggingface"])["info"]["features"]) == ["label"]
    assert hr.records(path).classes == ["cat", "dog", "eel"]
