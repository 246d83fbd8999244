import os
import pickle
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import headrace as hr
from headrace.formats import ArrayRecord
from headrace.formats.arrayrecord import decoding, fetching, highway, reader
from headrace.storage import scattered_reads
from tests.formats.arrayrecord.made import (
    BLOCK,
    CODECS,
    Chunk,
    by_block,
    by_number,
    forged,
    highway_hash,
    official,
    some_records,
    written,
)
from tests.formats.opening import open_array_record


def assert_reads(files, records):
    indices = np.random.default_rng(0).integers(0, len(records), len(records))
    assert files.length == len(records) == sum(files.counts)
    assert files.take(indices) == [records[i] for i in indices]
    assert files.take(np.arange(len(records))) == records
    assert by_block(files) == records


def test_the_checksum_is_highway_hash_at_every_length():
    data = random.Random(0).randbytes(100)
    for size in range(len(data)):
        found = highway.extend(highway.new_state(), np.frombuffer(data, np.uint8)[:size].copy())
        assert found % 2**64 == highway_hash(data[:size])


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    "layout", ["group_size:1", "group_size:7", "group_size:65536", "group_size:200,pad_to_block_boundary"]
)
def test_every_codec_and_group_size_reads_as_the_official_reader_does(tmp_path, codec, layout):
    records = some_records(600, longest=1500)
    path = written(tmp_path / "a.array_record", records, f"{layout},{codec}")
    assert official(path) == records
    files = open_array_record([path])
    assert_reads(files, records)
    assert files.record_bytes == sum(map(len, records)) // 600
    assert files.random_access == (layout in ("group_size:1", "group_size:7"))
    assert not files.notes or sys.platform != "linux"


def test_a_block_header_may_fall_anywhere_in_a_chunk_or_in_the_index(tmp_path):
    for before in range(-2, 56):  # How far the next chunk begins before the end of the first block.
        for rest in ([b"second", b"third"], []):
            records = [bytes(BLOCK - before - 64 - 40 - 5), *rest]
            path = written(tmp_path / "a", records, "group_size:1,uncompressed")
            assert by_number(path) == by_block(path) == records


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("group", [1, 100_000])
def test_a_file_may_hold_only_empty_records(tmp_path, codec, group):
    records = [b""] * (3 if group == 1 else 100_003)  # Such a chunk is padded to a byte for each record.
    assert_reads(open_array_record([written(tmp_path / "a", records, f"group_size:{group},{codec}")]), records)


@pytest.mark.parametrize("options", ["uncompressed", "zstd:1,window_log:30", "brotli:0", "snappy"])
@pytest.mark.parametrize("group", [1, 2])
def test_records_may_be_many_megabytes(tmp_path, options, group):
    records = [b"small", random.Random(0).randbytes(1_000_003) + bytes(17_000_000), b"last"]
    path = written(tmp_path / "a", records, f"group_size:{group},{options}")
    assert by_number(path) == by_block(path) == records


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    paths, records = [], []
    for i, count in enumerate([0, 40, 1, 0, 0, 300, 77, 5, 120, 64, 9, 0]):
        part = some_records(count, seed=i)
        options = f"group_size:{1 + i % 3},{CODECS[i % 4]}" + (",transpose" if i == 6 else "")
        paths.append(written(folder / f"{i} é.array_record", part, options))
        records += part
    return paths, records


@pytest.mark.parametrize("piece", [2000, 4 << 20])
@pytest.mark.parametrize("way", ["mapped", "read", "portable"])
def test_files_of_different_kinds_read_as_one(many, monkeypatch, piece, way):
    monkeypatch.setattr(reader, "_PIECE", piece)
    if way == "read":
        monkeypatch.setattr(scattered_reads, "_MOST_MAPPINGS", 5)
    elif way == "portable":
        monkeypatch.setattr(fetching, "_CALLS", None)
    files = open_array_record(many[0])
    assert_reads(files, many[1])
    assert_reads(pickle.loads(pickle.dumps(files)), many[1])
    assert "Transposed chunks, in 1 file such as 6 é.array_record" in files.notes[0]
    assert way == "mapped" or "with a call each" in files.notes[1]


def test_uncompressed_records_of_any_size_are_shuffled_across_files(tmp_path):
    rng = random.Random(0)
    parts = [[], [rng.randbytes(size) for size in (*range(400), *range(16_330, 16_345), 70_000)], [], some_records(900)]
    paths = [written(tmp_path / str(i), part, "group_size:1,uncompressed") for i, part in enumerate(parts)]
    mixed = some_records(24)
    paths.append(forged(tmp_path / "mixed", [Chunk.of([each], CODECS[i % 4]) for i, each in enumerate(mixed)]))
    files, records = open_array_record(paths), [*parts[1], *parts[3], *mixed]
    order = rng.sample(range(len(records)), len(records)) * 2
    assert files.take(np.array(order)) == [records[i] for i in order]
    for index in (-1, len(records)):
        with pytest.raises(hr.UsageError, match=f"no record {index:,} among"):
            files.take(np.array([5, index, 3]))


def test_threads_may_read_at_once(many):
    files, records = open_array_record(many[0]), many[1]
    draws = np.random.default_rng(0).integers(0, len(records), (40, 500))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(files.take, draws)) == [[records[i] for i in draw] for draw in draws]


def test_each_chunk_may_have_its_own_codec(tmp_path):
    records = some_records(24)
    path = forged(tmp_path / "a", [Chunk.of(records[i : i + 2], CODECS[i // 2 % 4]) for i in range(0, 24, 2)])
    assert official(path) == records
    assert_reads(open_array_record([path]), records)


def test_files_without_records_yield_nothing(tmp_path):
    for paths in ([], [written(tmp_path / "a", [])]):
        files = open_array_record(paths)
        assert (files.length, files.counts, files.take(np.empty(0, np.int64))) == (0, [], [])


@pytest.mark.parametrize("index", [-1, 3])
def test_a_record_that_is_not_there_is_refused(tmp_path, index):
    with pytest.raises(hr.UsageError, match=f"no record {index} among 3 records"):
        open_array_record([written(tmp_path / "a", some_records(3))]).take(np.array([1, index]))


def test_a_call_decodes_each_chunk_once(tmp_path, monkeypatch):
    files = open_array_record([written(tmp_path / "a", some_records(1000), "group_size:100")])
    seen, decoded = [], decoding.decoded
    monkeypatch.setattr(reader, "_PIECE", 30_000)
    monkeypatch.setattr(decoding, "decoded", lambda raw, run: seen.extend(run["record"]) or decoded(raw, run))
    files.take(np.random.default_rng(0).integers(0, 1000, 3000))
    assert seen == list(range(0, 1000, 100))


@pytest.mark.parametrize("options", ["uncompressed", "zstd:1", "brotli:0"])
def test_a_large_group_is_read_a_little_at_a_time(tmp_path, options):
    records = some_records(1000, longest=4000) * 8
    files = open_array_record([written(tmp_path / "a", records, f"group_size:65536,{options}")])
    assert by_block(files) == records
    tracemalloc.start()
    try:
        largest = max(batch.nbytes for batch in files.read(0))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert largest < 1e6
    assert peak < files.cursor_bytes < 0.6 * files.sizes[0]


def test_no_file_stays_open(tmp_path):
    path = written(tmp_path / "a", [b"x", b"y"])
    files = open_array_record([path] * 300)
    assert files.take(np.arange(600)[::-1]) == [b"y", b"x"] * 300
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps the files")
def test_a_shuffle_of_cached_files_makes_no_call_for_each_record_and_leaves_no_mapping(tmp_path):
    records, process = some_records(2000), psutil.Process()
    path = written(tmp_path / "a", records)
    files, indices = open_array_record([path] * 3), np.arange(0, 6000, 4)
    files.take(indices)
    before = process.io_counters().read_count
    assert files.take(indices) == (records * 3)[::4]
    assert process.io_counters().read_count - before < len(indices) / 20
    del files
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_changing_the_working_folder_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = open_array_record([written(tmp_path / "a", [b"x"]).relative_to(tmp_path)])
    monkeypatch.chdir(tmp_path.parent)
    assert files.take(np.array([0])) == [b"x"]


@pytest.mark.skipif(sys.platform != "linux", reason="it empties the page cache")
def test_scattered_records_of_a_cold_file_cost_only_their_own_pages(tmp_path):
    records = some_records(100, longest=2000) * 100
    path = written(tmp_path / "a", records, "group_size:1,uncompressed")
    indices = np.random.default_rng(0).integers(0, len(records), 100)
    open_array_record([path]).take(indices)  # So that no code is read from disk later.
    files = open_array_record([path])
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    assert files.take(indices) == [records[i] for i in indices]
    assert psutil.Process().io_counters().read_bytes - before <= 101 * 2 * os.sysconf("SC_PAGESIZE")


def test_only_transposed_chunks_need_the_official_library(many, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    assert by_block(open_array_record(many[0][:6])) == many[1][:341]
    with pytest.raises(hr.UsageError, match=r"6 é.array_record has transposed chunks.*\.\[arrayrecord\]"):
        open_array_record(many[0])


def test_a_file_is_recognised_by_its_first_bytes(many):
    assert all(path.read_bytes().startswith(ArrayRecord.magic) for path in many[0])
    assert not any(
        head.startswith(ArrayRecord.magic) for head in [b"", b"PAR1" + bytes(60), many[0][0].read_bytes()[:63]]
    )
