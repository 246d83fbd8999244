import gzip
import json
import os
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headrace.errors import InputError
from headrace.formats.text import blocks as opening
from headrace.formats.text import cutting, index, scanning, streams
from headrace.tables.record_format import format_by_name
from tests.formats.opening import open_text

ROWS = [{"n": n, "text": f"row {n * 7919 % 1000} é"} for n in range(1000)]
TEXTS = {
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "csv": ("n,text\n" + "".join(f"{row['n']},{row['text']}\n" for row in ROWS)).encode(),
}
both = pytest.mark.parametrize("kind", TEXTS)


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of indexes, which here keeps those of small files too."""
    folder = tmp_path / "cache"
    folder.mkdir()
    monkeypatch.setattr(index, "cache_folder", lambda: folder)
    monkeypatch.setattr(index, "KEPT_FROM_BYTES", 0)
    return folder


def test_the_name_tells_the_kind():
    names = ["a.JSONL", "a.b.ndjson.GZ", "a.json", "a.csv.gz", "a.Tsv", "a.tab", "a.gz", "csv", "a.csv.parquet"]
    found = [getattr(format_by_name(Path(name)), "name", None) for name in names]
    assert found == ["jsonl"] * 3 + ["csv"] * 3 + [None, None, "parquet"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ""),
        ("a.csv", "x,y"),
        ("a.csv", "x,y\n,\n\n"),
        ("a.jsonl", "\ufeff\n \n"),
        ("a.csv.gz", gzip.compress(b"")),
    ],
    ids=range(5),
)
def test_a_file_with_no_rows_yields_nothing(name, content, save, read):
    assert read(save(name, content)) == read(save(name, content), columns=["x"]) == []


@both
def test_columns_come_in_the_order_chosen_and_a_misspelt_one_is_suggested(kind, save, read):
    paths = save(f"empty.{kind}", ""), save(f"a.{kind}", TEXTS[kind])
    assert list(read(*paths, columns=["text", "n"])[5].items()) == [("text", ROWS[5]["text"]), ("n", 5)]
    with pytest.raises(InputError, match=r"no column 'Txet'\. Did you mean 'text'\?"):
        read(*paths, columns=["Txet"])


def test_a_missing_file_is_named(tmp_path, read):
    with pytest.raises(InputError, match=r"gone\.csv cannot be read: No such file"):
        read(tmp_path / "gone.csv")


@both
@pytest.mark.usefixtures("small_pieces")
def test_gzip_of_many_members_reads_in_any_order_from_any_thread(kind, save, rows_of, monkeypatch):
    monkeypatch.setattr(opening, "MOST_RESTART_POINTS", 10)
    monkeypatch.setattr(streams, "FEED_BYTES", 300)
    text = TEXTS[kind]
    members = [gzip.compress(text[start : start + 3001]) + gzip.compress(b"") for start in range(0, len(text), 3001)]
    blocks = open_text([save(f"a.{kind}.gz", b"".join(members) + bytes(700))], None, 2)
    assert 5 < len(blocks.counts) <= 10
    order = random.Random(0).sample(range(len(blocks.counts)), len(blocks.counts))
    with ThreadPoolExecutor(3) as pool:
        batches = dict(zip(order, pool.map(lambda block: list(blocks.read(block)), order), strict=True))
    assert [row for block in sorted(batches) for batch in batches[block] for row in batch.to_pylist()] == ROWS
    assert rows_of(pickle.loads(pickle.dumps(blocks))) == ROWS


@pytest.mark.parametrize(("step", "passes"), [(1, 1), (-1, 2)])
@pytest.mark.usefixtures("small_pieces")
def test_an_epoch_inflates_gzip_once_and_at_worst_twice(step, passes, save, monkeypatch):
    blocks = open_text([save("a.jsonl.gz", gzip.compress(TEXTS["jsonl"]))], None, 1)
    sizes, real = [], streams.Gzip.read
    monkeypatch.setattr(streams.Gzip, "read", lambda self, size: sizes.append(size) or real(self, size))
    assert sum(batch.num_rows for block in range(len(blocks.counts))[::step] for batch in blocks.read(block)) == 1000
    assert sum(sizes) <= passes * len(TEXTS["jsonl"])


@both
@pytest.mark.usefixtures("small_pieces")
def test_cut_or_flipped_gzip_is_named_as_the_cause(kind, save):
    whole = gzip.compress(TEXTS[kind][:4000].rpartition(b"\n")[0])
    for place in [*range(20, len(whole), len(whole) // 8), len(whole) - 6, len(whole) - 1]:
        flipped = whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]
        for content in (whole[:place], flipped):
            with pytest.raises(InputError, match=r"\.gz is (cut short|damaged)"):
                open_text([save(f"a.{kind}.gz", content)], None, 1)
    with pytest.raises(InputError, match="does not start like a gzip file"):
        open_text([save(f"a.{kind}.gz", b"")], None, 1)


@both
@pytest.mark.usefixtures("small_pieces")
def test_a_file_that_changes_after_opening_is_refused(kind, save, rows_of):
    blocks = open_text([save(f"a.{kind}", TEXTS[kind])], None, 1)
    save(f"a.{kind}", TEXTS[kind].replace(b"row 919", b"row 918"))
    with pytest.raises(InputError, match=r"has changed since it was opened: the rows from line \d+ on differ"):
        rows_of(blocks)
    save(f"a.{kind}", TEXTS[kind] + TEXTS[kind][-30:])
    with pytest.raises(InputError, match="its size differs"):
        rows_of(blocks)


@both
@pytest.mark.usefixtures("small_pieces")
def test_blocks_depend_on_neither_threads_nor_the_kept_index(kind, save, kept, rows_of, monkeypatch):
    path = save(f"a.{kind}.gz", gzip.compress(TEXTS[kind].decode().encode("utf-16")))
    first = open_text([path], None, 1)
    (entry,) = kept.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"1", b"2"))
    rebuilt = open_text([path], None, 4)
    monkeypatch.delattr(scanning, "Cutter")
    loaded = open_text([path], None, 1)
    for blocks in (rebuilt, loaded):
        for fact in ("counts", "sizes", "schema", "notes"):
            assert getattr(blocks, fact) == getattr(first, fact)
        assert rows_of(blocks) == ROWS


@pytest.mark.usefixtures("kept")
def test_the_index_of_an_earlier_version_of_a_file_is_not_used(save, read):
    path = save("a.csv", "x\n100\n")
    assert read(path) == [{"x": 100}]
    os.utime(save("a.csv", "x\n1\na\n"), (1, 1))
    assert read(path) == [{"x": "1"}, {"x": "a"}]


@both
@pytest.mark.usefixtures("kept")
def test_the_scan_holds_a_few_pieces_and_sizes_are_about_right(kind, save, monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1 << 15)
    header, _, body = TEXTS[kind].partition(b"\n")
    path = save(f"a.{kind}", header + b"\n" + body * (4_000_000 // len(body)))
    tracemalloc.start()
    try:
        blocks = open_text([path], None, 2)
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()
    assert 0.5 < blocks.sizes[3] / next(blocks.read(3)).nbytes < 2
