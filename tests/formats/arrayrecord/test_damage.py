import os
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace.formats.arrayrecord import fetching, reader
from tests.formats.arrayrecord.made import (
    BLOCK,
    CODECS,
    Chunk,
    by_block,
    by_number,
    compressed,
    forged,
    some_records,
    varint,
    written,
)
from tests.formats.opening import open_array_record


@pytest.fixture(autouse=True)
def _small_groups_stream_too(monkeypatch):
    monkeypatch.setattr(reader, "_LARGE", 0)


def outcome(read, path):
    """The records, or None after an error that names the file."""
    try:
        return read(path)
    except hr.InputError as error:
        message = str(error)
    assert str(path) in message
    return None


def flip(path, at, bit=0):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << bit]))


def test_what_is_not_an_array_record_file_is_named(tmp_path):
    (tmp_path / "text").write_text("a,b\n1,2\n")
    (tmp_path / "folder").mkdir()
    for name, cause in [("missing", "No such file"), ("text", "not an ArrayRecord"), ("folder", "not a regular file")]:
        with pytest.raises(hr.InputError, match=f"{name} .*{cause}"):
            open_array_record([tmp_path / name])


def test_a_cut_file_is_refused_wherever_it_is_cut(tmp_path):
    path = written(tmp_path / "a", some_records(300, longest=2000), "group_size:3,uncompressed")
    size = path.stat().st_size
    for cut in sorted([size - 1, 1000, 64, 63, *range(0, size, BLOCK)], reverse=True):
        os.truncate(path, cut)
        with pytest.raises(hr.InputError, match="a is cut short"):
            open_array_record([path])


def test_two_files_joined_with_cat_are_refused(tmp_path):
    parts = [written(tmp_path / f"{i}", [b"%d" % i] * 3).read_bytes() for i in range(2)]
    (tmp_path / "a").write_bytes(b"".join(parts))
    with pytest.raises(hr.InputError, match="joined"):
        open_array_record([tmp_path / "a"])


@pytest.mark.parametrize("options", ["group_size:1", "group_size:1,transpose", "group_size:50"])
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("change", ["cut", "replaced", "removed"])
def test_a_file_that_changes_while_in_use_is_an_error(tmp_path, monkeypatch, options, native, change):
    if not native:
        monkeypatch.setattr(fetching, "_CALLS", None)
    path = written(tmp_path / "a", some_records(50), options)
    files = open_array_record([path])
    files.take(np.array([0]))
    if change == "cut":
        os.truncate(path, 2000)
    elif change == "replaced":
        written(tmp_path / "b", some_records(50, seed=1), options).replace(path)
    else:
        path.unlink()
    for read in (lambda: files.take(np.array([0])), lambda: by_block(files)):
        with pytest.raises(hr.InputError, match="No such file" if change == "removed" else "cut short or replaced"):
            read()


@pytest.mark.parametrize("change", ["cut", "overwritten"])
@pytest.mark.parametrize("options", ["group_size:1", "group_size:1,uncompressed"])
def test_a_file_that_changes_under_a_shuffle_is_an_error_and_no_signal(tmp_path, change, options):
    def content(seed):
        return [random.Random(seed).randbytes(500)] * (300 + seed)

    path, scattered = written(tmp_path / "a", content(0), options), np.arange(0, 300, 7)
    os.utime(path, (1, 1))  # Or it could be written again within one tick of the clock.
    files = open_array_record([path])
    assert files.take(scattered) == content(0)[::7]
    if change == "cut":
        os.truncate(path, 5000)
    else:
        written(path, content(1), options)
    with pytest.raises(hr.InputError, match="cut short or replaced"):
        files.take(scattered)


def test_an_error_names_the_record_and_the_byte_and_spares_the_others(tmp_path):
    records = [b"record %03d" % i for i in range(100)]
    paths = [written(tmp_path / name, records, "group_size:1,uncompressed") for name in "ab"]
    at = paths[1].read_bytes().index(records[42])
    flip(paths[1], at)
    files = open_array_record(paths)
    with pytest.raises(hr.InputError, match=f"b is damaged: the chunk with record 42, at byte {at - 43:,}, fails its"):
        files.take(np.arange(200))
    assert files.take(np.array([141, 143, 42])) == [records[41], records[43], records[42]]


def test_a_shuffle_of_uncompressed_records_verifies_every_byte_of_their_chunks(tmp_path):
    records = [b"first", *[bytes(6530)] * 9, random.Random(0).randbytes(6400), b"last"]
    content = (path := written(tmp_path / "a", records, "group_size:1,uncompressed")).read_bytes()
    start, stop = content.index(records[10][:50]) - 44, content.index(b"last") - 43
    assert start < BLOCK < stop - 24
    files = open_array_record([path])
    for at in (*range(start, start + 50), *range(BLOCK - 5, BLOCK + 25), stop - 1):
        flip(path, at)
        with pytest.raises(hr.InputError, match="the chunk with record 10,"):
            files.take(np.array([11, 10, 0]))
        flip(path, at)
    assert files.take(np.array([11, 10, 0])) == [b"last", records[10], b"first"]


@pytest.mark.parametrize("read", [by_number, by_block])
def test_a_block_header_is_verified_too(tmp_path, read):
    path = written(tmp_path / "a", [bytes(50_000)] * 2, "group_size:2,uncompressed")
    flip(path, BLOCK + 9)
    with pytest.raises(hr.InputError, match="records 0 to 1, at byte 64, has a block header that fails"):
        read(path)


@pytest.mark.parametrize("codec", ["uncompressed", "zstd:1", "brotli:0"])
def test_a_large_group_gives_out_only_verified_bytes(tmp_path, codec):
    records = [random.Random(i).randbytes(10_000) for i in range(300)]
    path = written(tmp_path / "a", records, f"group_size:300,{codec}")
    files = open_array_record([path])
    begun = files.read(0)
    next(begun)
    flip(path, 2_900_000)
    with pytest.raises(hr.InputError, match="fails its checksum"):
        next(files.read(0))
    with pytest.raises(hr.InputError, match="fails its checksum"):
        all(set(batch["record"].to_pylist()) <= set(records) for batch in begun)


@pytest.mark.parametrize("codec", [*CODECS, "transpose"])
@pytest.mark.parametrize("group", [1, 20])
def test_every_flipped_bit_outside_the_padding_is_an_error(tmp_path, codec, group):
    path = written(tmp_path / "a", some_records(20, longest=60), f"group_size:{group},{codec}")
    content, rng = path.read_bytes(), random.Random(0)
    # Each block ends with a padding chunk, whose header has its kind at byte 24.
    ends = [content.rindex(b"p" + bytes(200), start, start + BLOCK) - 24 for start in (0, BLOCK)]
    for at in rng.choices([*range(ends[0]), *range(BLOCK, ends[1])], k=60):
        flip(path, at, bit := rng.randrange(8))
        assert outcome(by_number, path) is None
        assert outcome(by_block, path) is None
        flip(path, at, bit)


@pytest.mark.parametrize("codec", CODECS)
def test_two_records_cannot_pass_for_one(tmp_path, codec):
    path = forged(tmp_path / "a", [replace(Chunk.of([bytes(100)] * 2, codec), count=1)])
    with pytest.raises(hr.InputError, match="sizes that do not add up"):
        by_number(path)


@pytest.mark.parametrize("codec", ["zstd", "brotli", "snappy"])
def test_one_stream_cannot_make_up_for_another(tmp_path, codec):
    def claiming_five(content):
        return Chunk.of([b"12345"], codec, values=varint(5) + pa.compress(content, codec, asbytes=True))

    path = forged(tmp_path / "a", [Chunk.of([b"sound"], codec), claiming_five(b"1234"), claiming_five(b"123456")])
    with pytest.raises(hr.InputError, match=r"record 1, .* does not decompress"):
        by_number(path)


@pytest.mark.parametrize("codec", ["zstd", "brotli", "snappy"])
@pytest.mark.parametrize("size", [2**30, 2**39])
def test_a_stated_size_is_not_allocated_on_trust(tmp_path, codec, size):
    sizes = compressed(varint(size) + varint(0), codec)
    data = codec[0].encode() + varint(len(sizes)) + sizes + varint(size) + pa.compress(b"x", codec, asbytes=True)
    path = forged(tmp_path / "a", [Chunk(data, 2, size)])
    assert outcome(by_number, path) is None
    tracemalloc.start()
    try:
        assert outcome(by_number, path) is outcome(by_block, path) is None
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_later_version_is_named(tmp_path):
    with pytest.raises(hr.InputError, match="version 2"):
        open_array_record([forged(tmp_path / "a", [Chunk.of([b"x"])], version=2)])
