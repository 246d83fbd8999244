"""Makes the fixtures beside it with TensorFlow's and TFDS's own writers. Run it in an environment that has both."""

import json
import os
import shutil
import tempfile
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

HERE = Path(__file__).parent


def plain_files():
    for name, compression in {"plain": "", "gzip": "GZIP", "zlib": "ZLIB"}.items():
        with tf.io.TFRecordWriter(str(HERE / f"{name}.tfrecord"), compression) as writer:
            for n in range(20):
                example = tf.train.Example()
                features = example.features.feature
                features["id"].int64_list.value.append(n - 3)
                features["text"].bytes_list.value.append(f"row {n}".encode())
                features["score"].float_list.value.append(n / 4)
                features["tokens"].int64_list.value.extend(range(1 + n % 3))
                writer.write(example.SerializeToString(deterministic=True))


class Toy(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        kinds = tfds.features
        features = {
            "id": np.int32,
            "image": kinds.Image(shape=(2, 2, 3)),
            "label": kinds.ClassLabel(names=["cat", "dog"]),
            "text": kinds.Text(),
            "even": np.bool_,
            "huge": np.uint64,
            "grid": kinds.Tensor(shape=(2, 3), dtype=np.uint8),
            "packed": kinds.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
            "points": kinds.Tensor(shape=(None, 2), dtype=np.float32),
            "objects": kinds.Sequence({"name": kinds.Text(), "box": kinds.BBoxFeature()}),
            "ragged": kinds.Sequence(kinds.Sequence(np.int64)),
            "raw": kinds.Tensor(shape=(), dtype=np.str_),
            "words": kinds.Translation(["de", "en"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features), disable_shuffling=True)

    def _split_generators(self, _):
        ids = {"train": range(6), "validation_matched": range(6, 8), "validation_mismatched": [8], "extra": [9]}
        return {name: self._generate_examples(numbers) for name, numbers in ids.items()}

    def _generate_examples(self, numbers):
        for n in numbers:
            row = {
                "id": n,
                "image": np.full((2, 2, 3), n, np.uint8),
                "label": n % 2,
                "text": f"é {n}",
                "even": n % 2 == 0,
                "huge": np.uint64(2**64 - 1 - n),
                "grid": np.arange(n, n + 6, dtype=np.uint8).reshape(2, 3),
                "packed": np.array([n, 0.1]),
                "points": np.full((n % 3, 2), n, np.float32),
                "objects": [{"name": "only", "box": tfds.features.BBox(0.0, 0.25, 0.5, 1.0)}],
                "ragged": [[n], [1, 2]],
                "raw": b"\xff",
                "words": {"de": "ja", "en": "yes"},
            }
            yield n, row


def data_sets():
    for container in ("tfrecord", "array_record"):
        with tempfile.TemporaryDirectory() as folder:
            builder = Toy(data_dir=folder, file_format=container)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
            shutil.rmtree(HERE / container, ignore_errors=True)
            shutil.copytree(builder.data_dir, HERE / container)
            if container == "tfrecord":
                rows = list(
                    tfds.as_numpy(builder.as_dataset(split="train", decoders={"image": tfds.decode.SkipDecoding()}))
                )
                (HERE / "train.json").write_text(json.dumps(rows, default=as_json) + "\n")
    for path in (HERE / "array_record").glob("*.array_record-*"):  # Each is padded to 128 KiB.
        if "-train." not in path.name:
            path.unlink()


def as_json(value):
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return value.to_list() if isinstance(value, tf.RaggedTensor) else value.tolist()


plain_files()
data_sets()
