"""TFRecord, Examples in ArrayRecord, HDF5 and Zarr give the same batches from a real S3 server as from a disk."""

import gzip
import shutil

import numpy as np
import pytest

import headrace as hr
from tests.formats import test_arrays, test_tfrecord
from tests.formats.examples import serialized


def _write(kind, folder):
    for part in range(2):
        rows = [{"id": 500 * part + n, "ints": [n] * 1200} for n in range(500)]
        if kind == "tfds":
            shutil.copytree(test_tfrecord.MADE / "tfrecord", folder, dirs_exist_ok=True)
        elif kind == "array_record":
            test_tfrecord.array_record(folder / f"train-{part}.array_record", map(serialized, rows))
        elif kind.startswith("tfrecord"):
            test_tfrecord.saved(folder / f"train-{part}.{kind}", rows, gzip.compress if "gz" in kind else bytes)
        else:
            test_arrays.saved(folder, f"train-{part}", test_arrays.arrays(300, 300 * part, side=200), kind)


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
@pytest.mark.parametrize(
    "kind",
    ["tfrecord", "tfrecord.gz", "tfds", "array_record", "contiguous", "gzip", "lzf", test_arrays.ZARR_LAYOUTS[-1]],
)
def test_a_shuffled_epoch_is_that_of_the_local_files_from_few_requests(s3, tmp_path, kind):
    _write(kind, tmp_path)
    s3.upload(tmp_path)
    options = {"split": "train", "format": "example" if kind == "array_record" else None}
    options["columns"] = ["id", "text", "objects/box"] if kind == "tfds" else None
    local, remote = (list(hr.records(at, **options).shuffle(seed=2).batch(50).loader()) for at in (tmp_path, s3.url))
    assert sum(len(batch["id"]) for batch in remote) in (6, 600, 1000)
    np.testing.assert_equal(remote, local)
    assert len(s3.proxy.requests) < 150
