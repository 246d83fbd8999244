"""`tf.train.Example`, the message that TFRecord files hold, and that TFDS also stores in ArrayRecord.

Serialized messages go in, and Arrow columns come out of `decoding.py`. `encoding.py` goes the other way. Both call
`kernels.py`, which knows the wire format. `tfds.py` reads what TensorFlow Datasets says of its own files.
"""
