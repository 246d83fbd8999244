"""Parquet files whose footers are too many to keep."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.formats.parquet import footers, thrift
from headrace.storage.byte_source import byte_source
from tests.formats.opening import open_parquet


@pytest.fixture(autouse=True)
def _none_is_kept(monkeypatch):
    monkeypatch.setattr(footers, "_PARSED_BYTES", 0)


def rows(start, stop):
    ids = range(start, stop)
    return pa.table(
        {"id": list(ids), "tags": [[f"tag {at}"] * (at % 3) for at in ids], "odd": [at % 2 > 0 for at in ids]}
    )


@pytest.mark.parametrize("frame_bytes", [0, 1 << 20])
def test_rows_and_shuffles_are_those_of_kept_footers(tmp_path, monkeypatch, frame_bytes):
    monkeypatch.setattr(footers, "_FRAME_BYTES", frame_bytes)
    pq.write_table(rows(0, 64), tmp_path / "0.parquet")
    pq.write_table(rows(64, 78), tmp_path / "1.parquet", row_group_size=1, write_page_index=True)
    pq.write_table(rows(78, 300).select([2, 0, 1]), tmp_path / "2.parquet", row_group_size=10)
    pq.write_table(rows(0, 1).slice(0, 0), tmp_path / "3.parquet")
    assert list(hr.records(tmp_path)) == rows(0, 300).to_pylist()
    shuffled = list(hr.records(tmp_path, ["tags"]).shuffle(1))
    monkeypatch.setattr(footers, "_PARSED_BYTES", 1 << 30)
    assert shuffled == list(hr.records(tmp_path, ["tags"]).shuffle(1))


def test_other_writers_row_groups_are_found(samples):
    compared = 0
    for path in sorted((samples / "parquet").rglob("*.parquet")):
        try:
            whole = pq.read_metadata(path)
        except (OSError, pa.ArrowException):
            continue
        (kept := footers.Footers()).add(source := byte_source(path), footers.read_footer(source))
        for number in range(whole.num_row_groups):
            alone, place = kept.of_group(source, number, count := whole.row_group(number).num_rows)
            assert (alone.num_row_groups, alone.num_rows, alone.metadata) == (1, count, whole.metadata), path
            assert alone.schema.equals(whole.schema), path
            assert alone.row_group(place).equals(whole.row_group(number)), path
            compared += 1
    assert compared


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="it counts the bytes that are read")
def test_a_row_group_costs_no_more_where_its_file_has_many(tmp_path):
    def bytes_read():
        """By this thread, since an earlier test's may still be at work."""
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    pq.write_table(rows(0, 1000), path := tmp_path / "x.parquet", row_group_size=1)
    blocks = open_parquet([path])
    list(blocks.read(0))
    before, batches, after = bytes_read(), list(blocks.read(1)), bytes_read()
    assert pa.Table.from_batches(batches).to_pylist() == rows(1, 2).to_pylist()
    assert after - before < pq.read_metadata(path).serialized_size / 10


def test_a_file_that_has_changed_is_an_error(tmp_path):
    pq.write_table(rows(0, 20), path := tmp_path / "x.parquet", row_group_size=5)
    blocks = open_parquet([path])
    pq.write_table(rows(0, 10), path)
    with pytest.raises(hr.InputError, match=r"x\.parquet has changed"):
        list(blocks.read(3))


def test_a_damaged_value_ends_within_its_bytes_or_is_refused(tmp_path):
    pq.write_table(rows(0, 20), tmp_path / "x.parquet", row_group_size=5)
    sound, rng = footers.read_footer(byte_source(tmp_path / "x.parquet")).content, random.Random(0)
    assert thrift.end_of(np.frombuffer(sound, np.uint8), 0, thrift.STRUCT) == len(sound)
    for content in (*(sound[:size] for size in range(len(sound))), b"\x1c" * 999, b"\x19\xf1" + b"\xff" * 9 + b"\1"):
        with pytest.raises(ValueError, match="no value ends"):
            thrift.end_of(np.frombuffer(content, np.uint8), 0, thrift.STRUCT)
    for _ in range(2000):
        content = sound[: (at := rng.randrange(len(sound)))] + rng.randbytes(3) + sound[at + 3 :]
        with contextlib.suppress(ValueError):
            assert 0 < thrift.end_of(np.frombuffer(content, np.uint8), 0, thrift.STRUCT) <= len(content)
