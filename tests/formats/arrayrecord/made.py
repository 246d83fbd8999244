"""Files to read: from the official writer, and put together by hand from the format's description."""

import functools
import random
import struct
from dataclasses import dataclass

import pyarrow as pa
import pytest

from headrace.formats.arrayrecord.reader import ArrayRecordFiles
from tests.formats.opening import open_array_record

CODECS = ["uncompressed", "zstd", "brotli", "snappy"]
BLOCK = 1 << 16
_WORD, _HALF = 2**64 - 1, 2**32 - 1
_TEXT = b" ".join(
    random.Random(0).choices([b"%x" % (7**n % 2 ** (n % 40)) for n in range(300)] + [b"-" * 90], k=30_000)
)


def library():
    return pytest.importorskip("array_record.python.array_record_module")


def some_records(count, longest=300, seed=0):
    """Text, noise and empty ones."""
    rng = random.Random(seed)
    sizes = [rng.randrange(longest) for _ in range(count)]
    starts = [rng.randrange(len(_TEXT) - longest) for _ in range(count)]
    return [
        b"" if i % 11 == 3 else rng.randbytes(size) if i % 5 == 4 else _TEXT[start : start + size]
        for i, (start, size) in enumerate(zip(starts, sizes, strict=True))
    ]


def written(path, records, options="group_size:1"):
    writer = library().ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def official(path):
    reader = library().ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        raise RuntimeError("the official reader cannot open it")
    return reader.read(list(range(reader.num_records())))


def by_number(path):
    files = open_array_record([path])
    return files.take(range(files.length))


def by_block(source):
    files = source if isinstance(source, ArrayRecordFiles) else open_array_record([source])
    batches = (batch for block in range(len(files.counts)) for batch in files.read(block))
    return [record for batch in batches for record in batch["record"].to_pylist()]


@functools.cache
def highway_hash(data):
    key = struct.unpack("<4Q", b"Riegeli/records\n" * 2)
    mul0 = [0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3]
    mul1 = [0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377]

    def swapped(lane):
        return (lane >> 32 | lane << 32) & _WORD

    def plus_zipped(target, source):
        raw = struct.pack("<4Q", *source)
        order = [half + i for half in (0, 16) for i in (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)]
        target[:] = [
            (a + b) & _WORD for a, b in zip(target, struct.unpack("<4Q", bytes(raw[i] for i in order)), strict=True)
        ]

    def update(lanes):
        for i, lane in enumerate(lanes):
            v1[i] = (v1[i] + mul0[i] + lane) & _WORD
            mul0[i] ^= (v1[i] & _HALF) * (v0[i] >> 32)
            v0[i] = (v0[i] + mul1[i]) & _WORD
            mul1[i] ^= (v0[i] & _HALF) * (v1[i] >> 32)
        plus_zipped(v0, v1)
        plus_zipped(v1, v0)

    v0 = [m ^ k for m, k in zip(mul0, key, strict=True)]
    v1 = [m ^ swapped(k) for m, k in zip(mul1, key, strict=True)]
    size = len(data) % 32
    for lanes in struct.iter_unpack("<4Q", data[: len(data) - size]):
        update(lanes)
    if size:
        for i in range(4):
            v0[i] = (v0[i] + (size << 32) + size) & _WORD
            low, high = ((half << size | half >> 32 - size) & _HALF for half in (v1[i] & _HALF, v1[i] >> 32))
            v1[i] = high << 32 | low
        rest, odd = data[-size:], size % 4
        packet = bytearray(rest[: size - odd].ljust(32, b"\0"))
        if size >= 16:
            packet[28:] = rest[-4:]
        elif odd:
            packet[16:19] = rest[-odd], rest[-odd + odd // 2], rest[-1]
        update(struct.unpack("<4Q", packet))
    for _ in range(4):
        update([swapped(v0[i]) for i in (2, 3, 0, 1)])
    return (v0[0] + v1[0] + mul0[0] + mul1[0]) & _WORD


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    return b"".join(
        varint(n << 3) + varint(value) if isinstance(value, int) else varint(n << 3 | 2) + varint(len(value)) + value
        for n, value in enumerate(fields, 1)
    )


def _sealed(header):
    return struct.pack("<Q", highway_hash(header)) + header


def compressed(data, codec):
    return data if codec == "uncompressed" else varint(len(data)) + pa.compress(data, codec, asbytes=True)


@dataclass
class Chunk:
    """Its checksums are valid whatever its fields say."""

    data: bytes
    count: int
    decoded: int
    kind: int = ord("r")
    size: int | None = None

    @staticmethod
    def of(records, codec="uncompressed", *, values=None):
        sizes = compressed(b"".join(varint(len(record)) for record in records), codec)
        letter = b"\0" if codec == "uncompressed" else codec[0].encode()
        values = compressed(b"".join(records), codec) if values is None else values
        return Chunk(letter + varint(len(sizes)) + sizes + values, len(records), sum(map(len, records)))

    def append_to(self, file):
        size = len(self.data) if self.size is None else self.size
        header = struct.pack("<4Q", size, highway_hash(self.data), (self.kind | self.count << 8) & _WORD, self.decoded)
        start, content, boundaries = len(file), _sealed(header) + self.data, []
        while content:
            if len(file) % BLOCK == 0:
                boundaries.append(len(file))
                file += bytes(24)
            room = -len(file) % BLOCK
            file += content[:room]
            content = content[room:]
        for at in boundaries:
            file[at : at + 24] = _sealed(struct.pack("<2Q", at - start, len(file) - at))
        return start


def forged(path, chunks, *, entries=lambda sound: sound, index=lambda sound: sound, version=1):
    """`entries` may alter the index's [position, decoded size, count] lists, and `index` its chunk."""
    file = bytearray()
    Chunk(b"", 0, 0, ord("s")).append_to(file)
    listed = entries([[chunk.append_to(file), chunk.decoded, chunk.count] for chunk in chunks])
    metadata = message(message(version, len(listed), sum(entry[2] for entry in listed)))
    position = index(Chunk.of([metadata, *(message(*entry) for entry in listed)])).append_to(file)
    file += bytes(-len(file) % BLOCK)
    Chunk.of([message(position, 0x71930E704FDAE05E)] * 3).append_to(file)
    path.write_bytes(file + bytes(-len(file) % BLOCK))
    return path
