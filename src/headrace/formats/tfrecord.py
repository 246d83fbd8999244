"""TFRecord files of `tf.train.Example` messages."""

import pyarrow as pa

from headrace.formats.example import kernels
from headrace.formats.example.encoding import encode_examples


def encode_records(batch: pa.RecordBatch) -> bytes:
    """Return the rows as framed `tf.train.Example` records. Any number of such runs, end to end, are a TFRecord file.

    A null is a feature that is left out. A column that an Example cannot hold without loss is a `UsageError`.
    """
    encoded, starts, stops = encode_examples(batch, kernels.HEADER_BYTES, kernels.FRAME_BYTES - kernels.HEADER_BYTES)
    kernels.seal_frames(kernels.CRC_TABLES, starts, stops)
    return encoded.tobytes()
