"""`write` and `convert` make TFRecord files whose frames and messages an independent reader accepts."""

import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.cli.main import main


def masked_crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def fields(message):
    """The (number, content) of each field. All of those in an Example have a length."""
    while message:
        (tag, length), size = varints(message, 2)
        yield tag >> 3, message[size : size + length]
        message = message[size + length :]


def varints(content, count=None):
    numbers, number, shift = [], 0, 0
    for size, byte in enumerate(content, 1):
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number)
            number = shift = 0
            if len(numbers) == count:
                return numbers, size
    return numbers


def examples(content):
    while content:
        end = 12 + struct.unpack_from("<Q", content)[0]
        assert content[8:12] + content[end : end + 4] == masked_crc32c(content[:8]) + masked_crc32c(content[12:end])
        example = {}
        for _, entry in fields(dict(fields(content[12:end]))[1]):
            (_, name), (_, feature) = fields(entry)
            ((kind, values),) = fields(feature)
            packed = b"".join(parts := [part for _, part in fields(values)])
            floats = kind == 2 and [each for (each,) in struct.iter_unpack("<f", packed)]
            example[name.decode()] = {1: parts, 2: floats, 3: varints(packed)}[kind]
        yield example
        content = content[end + 4 :]


def test_convert_makes_shards_of_examples(tmp_path):
    rows = [{"n": n, "text": f"é{n}" if n % 5 else None, "score": n / 4, "ids": [n, 300]} for n in range(200)]
    pq.write_table(pa.Table.from_pylist(rows), source := tmp_path / "in.parquet")
    assert main(["convert", str(source), f"{tmp_path}/{{shard}}.tfrecord", "--shard-size", "3kB", "--cpus", "1"]) == 0
    assert len(shards := sorted(tmp_path.glob("*.tfrecord"))) > 1
    assert list(examples(b"".join(path.read_bytes() for path in shards))) == [
        {"n": [n], "score": [n / 4], "ids": [n, 300]} | ({"text": [f"é{n}".encode()]} if n % 5 else {})
        for n in range(200)
    ]


def test_a_type_that_an_example_lacks_is_refused_by_column(tmp_path):
    with pytest.raises(hr.HeadraceError, match="Column 'grid'"):
        hr.items([{"grid": [[1], [2]]}]).write(tmp_path / "x.tfrecord", progress=False)
    assert not (tmp_path / "x.tfrecord").exists()
