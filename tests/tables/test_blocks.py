"""Layouts without random access: how well they mix, what they decode, and what they hold."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.formats.parquet.blocks import ParquetBlocks
from tests.support import python


@pytest.fixture(scope="module", params=[400, 50])
def labelled(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for label in range(100):
        table = pa.table({"label": [label] * 400, "id": np.arange(400) + 400 * label})
        pq.write_table(table, folder / f"{label:03}.parquet", row_group_size=request.param)
    return folder


@pytest.mark.parametrize("window", [None, 2000])
def test_label_sorted_files_mix_about_as_well_as_under_a_full_shuffle(labelled, window):
    loader = hr.records(labelled).shuffle(window=window).batch(32).loader()
    labels = [len(set(batch["label"])) for batch in loader]
    assert np.mean(labels) > 0.93 * 100 * (1 - 0.99**32)
    assert "shuffled by blocks, in a window of" in loader.report().notes[0]


def test_a_rank_decodes_its_own_share_or_parts_of_about_128_blocks_and_each_once(labelled, monkeypatch):
    opened, read = collections.Counter(), ParquetBlocks.read
    monkeypatch.setattr(ParquetBlocks, "read", lambda self, block: opened.update([block]) or read(self, block))
    records, seen = hr.records(labelled), []
    blocks = sum(pq.read_metadata(path).num_row_groups for path in labelled.iterdir())
    for rank in range(7):
        opened.clear()
        seen += [x for batch in records.shuffle(window=1000).shard(rank, 7, mode="eval").batch(50) for x in batch["id"]]
        assert (set(opened.values()), len(opened) <= max(blocks / 7, 128) + 2) == ({1}, True)
    assert sorted(seen) == list(range(40_000))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "x.parquet"
    vectors = pa.FixedSizeListArray.from_arrays(np.arange(5_000_000) % 1000, 100)
    with pq.ParquetWriter(path, pa.schema({"x": vectors.type})) as writer:
        for _ in range(8):
            writer.write_table(pa.table({"x": vectors}))
    return path


def test_a_budget_that_is_too_small_is_refused_with_ways_out_that_work(large):
    with pytest.raises(hr.BudgetError, match=r'memory="\d+MB".*shuffle\(window=(\d+)\).*cache=') as caught:
        hr.records(large).shuffle().loader(memory="150MB")
    with pytest.raises(hr.BudgetError, match='cache="FOLDER"'):
        hr.records(large, cache="memory").loader(memory="50MB")
    code = """
import sys, headrace as hr
from headrace.system.process import footprint
loader = hr.records(sys.argv[1]).shuffle(window=int(sys.argv[2])).batch(256).loader(memory="150MB")
before = footprint().private
sizes = [footprint().private for _ in loader]
print(len(sizes), max(sizes) - before)
"""
    batches, added = map(int, python(code, large, caught.value.args[0].split("window=")[1].split(")")[0]).split())
    assert (batches, added < 150e6) == (-(-400_000 // 256), True), added


def test_repeated_and_uneven_texts_stay_within_the_budget(tmp_path):
    texts = pa.array([chr(97 + n) * 10_000 for n in range(20)]).take(np.arange(20_000) % 20)
    pq.write_table(pa.table({"text": ["x"] * 300_000}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"text": texts}), tmp_path / "b.parquet")
    code = """
import sys, headrace as hr
loader = hr.records(sys.argv[1]).batch(64).loader(memory="100MB")
print(sum(len(batch["text"]) for batch in loader), loader.report().peak_memory)
"""
    rows, peak = map(int, python(code, tmp_path).split())
    assert (rows, peak < 100e6) == (320_000, True), peak
    with pytest.raises(hr.BudgetError, match="window"):
        hr.records(tmp_path / "b.parquet").shuffle().loader(memory="100MB")
