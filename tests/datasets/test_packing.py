"""`tokenize` and `pack`, against the tokenizer's own call and plain Python."""

import itertools
import os
import struct
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr

SEPARATOR, LENGTH = 70_000, 32


def documents(count=700, longest=90, seed=0):
    rng = np.random.default_rng(seed)
    tokens = [rng.integers(1, 60_000, rng.integers(longest)).tolist() for _ in range(count)]
    return [
        {
            "ids": ids,
            "labels": [-100 if n % 3 == 0 else n for n in ids],
            "loss_mask": [n % 2 for n in ids],
            "source": "x",
        }
        for ids in tokens
    ]


def with_end(document, separator):
    ids, labels, mask = document["ids"], document["labels"], document["loss_mask"]
    if separator is None:
        return list(zip(ids, labels, mask, strict=True))
    end = (separator, separator if ids and labels[-1] == ids[-1] else -100, mask[-1] if mask else 0)
    return [*zip(ids, labels, mask, strict=True), end]


def packed_by_hand(rows, separator):
    tokens = [(*token, at) for row in rows for at, token in enumerate(with_end(row, separator))]
    for start in range(0, len(tokens) - LENGTH + 1, LENGTH):
        ids, labels, mask, places = map(list, zip(*tokens[start : start + LENGTH], strict=True))
        yield {
            "ids": ids,
            "labels": labels,
            "loss_mask": mask,
            "position_ids": [min(*each) for each in enumerate(places)],
        }


def plain(rows):
    return [{name: np.asarray(values).tolist() for name, values in row.items()} for row in rows]


@pytest.fixture(params=["items", "table", "parquet"])
def source(request, tmp_path):
    def source(rows):
        table = pa.Table.from_pylist(rows)
        table = table.set_column(0, "ids", table["ids"].cast(pa.list_(pa.uint16())))
        pq.write_table(table, tmp_path / "in.parquet", row_group_size=3 if len(rows) < 50 else 61)
        return {"items": hr.items(rows), "table": hr.records(table)}.get(
            request.param, hr.records(tmp_path / "in.parquet")
        )

    return source


@pytest.mark.parametrize("separator", [None, SEPARATOR])
@pytest.mark.parametrize(("count", "longest"), [(700, 90), (40, 5)])
def test_packed_rows_have_separators_positions_and_their_other_lists_in_step(
    source, separator, count, longest, tmp_path
):
    rows = documents(count, longest)
    packed, expected = (
        source(rows).pack(LENGTH, column="ids", separator=separator, positions=True),
        list(packed_by_hand(rows, separator)),
    )
    assert plain(packed) == plain(packed.batch(5).unbatch()) == expected
    assert {array.dtype for array in next(iter(packed)).values()} == {np.dtype(np.int64)}
    packed.write(tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.to_pylist() == expected
    assert [str(field.type.value_type) for field in written.schema] == [
        "int32" if separator else "uint16",
        "int32",
        "uint8",
        "uint8",
    ]


def test_whole_rows_cut_no_document_lose_none_and_waste_under_two_percent(source, tmp_path):
    rows = documents(3000, 100)
    packed = source(rows).pack(256, column="ids", separator=SEPARATOR, positions=True, whole=True, pad=0)
    found, given = [], plain(packed)
    for row in given:
        used = sum(row["attention_mask"])
        tokens = list(zip(row["ids"], row["labels"], row["loss_mask"], strict=True))
        assert tokens[used:] == [(0, -100, 0)] * (256 - used)
        starts = [at for at in range(used) if row["position_ids"][at] == 0]
        found += [tokens[start:stop] for start, stop in itertools.pairwise([*starts, used])]
    assert sorted(found) == sorted(with_end(row, SEPARATOR) for row in rows)
    assert sum(map(len, found)) > 0.98 * 256 * len(given)
    assert given == plain(
        hr.items(rows).pack(256, column="ids", separator=SEPARATOR, positions=True, whole=True, pad=0)
    )
    packed.write(tmp_path / "out.arrow")
    assert pa.ipc.open_file(tmp_path / "out.arrow").read_all().to_pylist() == given


@pytest.mark.parametrize("whole", [False, True])
def test_packing_resumes_exactly(source, whole):
    packed = source(documents(2000, 30)).shuffle().pack(LENGTH, column="ids", separator=1, whole=whole).batch(3)
    for stop in (1, 100, 200):
        with packed.loader() as loader, packed.loader() as resumed:
            batches = iter(loader)
            list(itertools.islice(batches, stop))
            resumed.load_state_dict(loader.state_dict())
            assert plain(resumed) == plain(batches)


def test_what_cannot_be_packed_is_named(source):
    rows = documents(60)
    with pytest.raises(hr.InputError, match=r"cuts nothing, and .* has \d+ tokens"):
        list(source(rows).pack(LENGTH, column="ids", whole=True))
    rows[40]["labels"].append(1)
    with pytest.raises(hr.InputError, match="keeps the column 'labels' in step"):
        list(source(rows).pack(LENGTH, column="ids"))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("cache", [None, "memory"])
def test_stored_tokens_have_a_length_a_shuffle_and_resume_on_other_ranks(cache, whole, tmp_path):
    pq.write_table(pa.Table.from_pylist(documents(3000, 30)), tmp_path / "a.parquet", row_group_size=200)
    packed = hr.records(tmp_path, ["ids"], cache=cache).pack(LENGTH, column="ids", separator=1, whole=whole)
    every, seen = [row["ids"] for row in plain(packed)], []
    assert len(packed.loader()) == len(every)
    for rank in range(2):
        with packed.shuffle().shard(rank, 2, mode="eval").batch(4).loader() as loader:
            seen += [row for batch in itertools.islice(loader, 20) for row in batch["ids"].tolist()]
            state = loader.state_dict()
    for rank in range(3):
        with packed.shuffle().shard(rank, 3, mode="eval").batch(4).loader() as loader:
            loader.load_state_dict(state)
            seen += [row for batch in loader for row in batch["ids"].tolist()]
    assert (sorted(seen), seen[:50] != every[:50]) == (sorted(every), True)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize(("separator", "positions"), [(None, False), (None, True), (SEPARATOR, False), (0, True)])
@pytest.mark.parametrize("length", [1, 7, 600])
def test_stored_tokens_of_any_type_pack_as_plain_python_does(dtype, separator, positions, length):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    sizes = [0, 0, 7, 6, 0, 1300, *rng.integers(20, size=60), 0]
    stored = [rng.integers(limits.min, min(limits.max, 1 << 62), size, endpoint=True).tolist() for size in sizes]
    table = pa.table({"ids": pa.array(stored, pa.list_(pa.from_numpy_dtype(np.dtype(dtype))))})
    table = pa.concat_tables([table[30:], table[:0], table[:30]])
    ended = [each + [separator] * (separator is not None) for each in stored[30:] + stored[:30]]
    tokens, places = [token for each in ended for token in each], [at for each in ended for at in range(len(each))]
    expected = [
        {"ids": tokens[start : start + length]}
        | ({"position_ids": [min(at, places[start + at]) for at in range(length)]} if positions else {})
        for start in range(0, len(tokens) - length + 1, length)
    ]
    packed = hr.records(table).pack(length, column="ids", separator=separator, positions=positions)
    assert plain(packed) == expected
    assert sorted(map(str, plain(packed.shuffle().batch(5).unbatch()))) == sorted(map(str, expected))


@pytest.mark.parametrize("format", ["numpy", "torch", "arrow"])
def test_batches_that_the_loop_finishes_resume_and_notice_a_file_that_is_cut(tmp_path, format):
    np.arange(60_000, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    batches = hr.records(path, schema={"input_ids": "uint16"}).pack(10, column="input_ids").batch(7)

    def rows_of(some):
        return [row for each in some for row in np.array(each["input_ids"].tolist()).tolist()]

    with batches.loader(format=format) as loader, batches.loader(format=format) as resumed:
        first = rows_of(itertools.islice(loader, 300))
        resumed.load_state_dict(loader.state_dict())
        assert first + rows_of(resumed) == np.arange(60_000).reshape(-1, 10).tolist()
        next(rest := iter(resumed))
        os.truncate(path, 100)
        time.sleep(0.01)
        if format != "arrow":  # Workers make those, and may have made them all.
            with pytest.raises(hr.InputError, match="has changed since it was opened"):
                next(rest)


def write_megatron(prefix, documents):
    """Each document is a list of sequences."""
    sequences = [each for document in documents for each in document]
    lengths = np.array(list(map(len, sequences)), "<i4")
    np.concatenate(sequences).astype("<u2").tofile(f"{prefix}.bin")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sequences), len(documents) + 1)
    tables = (
        lengths,
        2 * (np.cumsum(lengths, dtype="<i8") - lengths),
        np.cumsum([0, *map(len, documents)], dtype="<i8"),
    )
    prefix.with_suffix(".idx").write_bytes(head + b"".join(table.tobytes() for table in tables))


def test_megatrons_files_give_their_documents_by_any_of_their_names(tmp_path):
    write_megatron(tmp_path / "text", [[[1, 2], [3]], [[65_535]], [[4, 5, 6]]])
    for source in (tmp_path, tmp_path / "text", tmp_path / "text.idx", tmp_path / "text.bin", tmp_path / "*"):
        assert [row["input_ids"] for row in hr.records(source)] == [[1, 2, 3], [65_535], [4, 5, 6]]
    assert plain(hr.records(tmp_path).pack(5, column="input_ids", separator=0)) == [
        {"input_ids": [1, 2, 3, 0, 65_535]},
        {"input_ids": [0, 4, 5, 6, 0]},
    ]
    (tmp_path / "text.bin").write_bytes(bytes(12))
    with pytest.raises(hr.InputError, match="counts 7 uint16 tokens, and there are 12 bytes"):
        list(hr.records(tmp_path))


@pytest.mark.parametrize("kind", ["npy", "llm.c", "raw"])
def test_flat_files_are_one_run_of_tokens_that_holds_its_separators(kind, tmp_path):
    tokens = (np.arange(10_000) % 7).astype("<u2")
    for number, part in enumerate(np.split(tokens, [4999])):
        header = np.array([20240520, 1, len(part), *[0] * 253], "<i4").tobytes() * (kind == "llm.c")
        np.save(tmp_path / f"{number}.npy", part) if kind == "npy" else (tmp_path / f"{number}.bin").write_bytes(
            header + part.tobytes()
        )
    if kind == "raw":
        with pytest.raises(hr.InputError, match='schema="uint16"'):
            list(hr.records(tmp_path))
    rows = hr.records(tmp_path, schema="uint16" if kind == "raw" else None)
    (batch,) = rows.pack(100, column="input_ids", separator=6, positions=True).batch(100)
    assert np.array_equal(batch["input_ids"].ravel(), tokens)
    assert np.array_equal(batch["position_ids"], np.minimum(tokens.reshape(100, 100), np.arange(100)))


@pytest.fixture(scope="module")
def tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    vocabulary = {word: number for number, word in enumerate(["[UNK]", "[END]", *map(str, range(500))])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A [END]", special_tokens=[("[END]", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[UNK]")


TEXTS = [{"id": n, "text": " ".join(str(n * at % 600) for at in range(n % 40))} for n in range(900)]


def test_tokenize_gives_what_the_tokenizers_own_call_does(tokenizer, tmp_path):
    expected = [{"id": row["id"], "input_ids": tokenizer(row["text"])["input_ids"]} for row in TEXTS]
    short = [tokenizer(row["text"], max_length=9, truncation=True)["input_ids"] for row in TEXTS]
    tokenizer(
        ["1", "1 2 3"], padding=True, truncation=True, max_length=2
    )  # It keeps these settings until its next call.
    tokenizer.save_pretrained(tmp_path)
    for given in (tokenizer, tmp_path, str(tmp_path / "tokenizer.json")):
        assert list(hr.items(TEXTS).tokenize(given)) == expected
    assert [
        row["input_ids"] for row in hr.items([row["text"] for row in TEXTS]).tokenize(tokenizer, max_length=9)
    ] == short
    batches = hr.items(TEXTS).tokenize(tokenizer, keep_text=True).batch(8, collate=list).loader()
    assert (len(batches), [row for batch in batches for row in batch]) == (
        113,
        [a | b for a, b in zip(TEXTS, expected, strict=True)],
    )


def test_a_row_with_no_text_fails_alone(tokenizer):
    rows = hr.items([*TEXTS, {"id": 0, "text": None}, *TEXTS]).tokenize(tokenizer)
    for pipeline in (rows, rows.batch(8, pad=0)):
        with pytest.raises(hr.StageError, match=r"tokenize failed on item 900: .*None, which is no text"):
            list(pipeline)
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        assert sum(1 for _ in rows.loader(on_error="skip")) == 1800


def test_tokens_are_written_narrow_and_another_tokenizer_is_another_job(tokenizer, tmp_path):
    hr.items(TEXTS).tokenize(tokenizer).write(tmp_path / "a.parquet")
    assert pq.read_schema(tmp_path / "a.parquet").types == [pa.int64(), pa.list_(pa.field("element", pa.uint16()))]
    assert hr.items(TEXTS).tokenize(tokenizer).write(tmp_path / "a.parquet").done == 0
    with pytest.raises(hr.OutputError, match="overwrite"):
        hr.items(TEXTS).tokenize(tokenizer, max_length=5).write(tmp_path / "a.parquet")


def test_a_flat_file_gains_no_separator_after_any_step(tmp_path):
    np.ones(10_000, np.uint16).tofile(tmp_path / "flat.bin")
    flat = hr.records(tmp_path / "flat.bin", schema="uint16")
    for rows, size in [(flat.repeat(2), 200), (flat.filter(bool).map(dict), 100), (hr.mix([flat], [1]), 100)]:
        assert plain(rows.pack(100, column="input_ids", separator=0)) == [{"input_ids": [1] * 100}] * size
    with pytest.raises(hr.UsageError, match="pack it before you mix it"):
        hr.mix([flat, hr.items([{"input_ids": [1]}])], [1, 1]).pack(100, column="input_ids", separator=0)


@pytest.mark.parametrize("kind", [bool, int, float])
@pytest.mark.parametrize("whole", [False, True])
def test_a_mask_keeps_its_type_beside_empty_documents(tmp_path, kind, whole):
    empty, full = {"ids": [], "mask": []}, {"ids": [1, 2, 3], "mask": [kind(1), kind(0), kind(1)]}
    rows = [empty, full, *[empty] * 3, full]
    settings = {"column": "ids", "separator": 9, "whole": whole}
    expected = [([9, 1, 2, 3], [0, 1, 0, 1]), ([9, 9, 9, 9], [1, 0, 0, 0]), ([1, 2, 3, 9], [1, 0, 1, 1])]
    expected = [([9] * 4, [0] * 4), expected[2], expected[2]] if whole else expected
    for number, source in enumerate([hr.items(rows), hr.records(pa.Table.from_pylist(rows))]):
        source.pack(4, **settings).write(path := tmp_path / f"{number}.parquet")
        for found in (plain(source.pack(4, **settings)), pq.read_table(path).to_pylist()):
            assert [(row["ids"], row["mask"]) for row in found] == expected
            assert {type(value) for row in found for value in row["mask"]} == {kind}


def test_a_place_among_tokens_is_refused_for_another_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    one, other = (
        hr.items(["a " * 20] * 9).tokenize(tokenizer, max_length=most).pack(4, column="input_ids") for most in (None, 3)
    )
    with one.loader() as first, other.loader() as second:
        next(iter(first))
        with pytest.raises(hr.HeadraceError, match="order"):
            second.load_state_dict(first.state_dict())


def test_weights_are_not_taken_from_a_column_that_a_map_may_have_changed():
    with pytest.raises(hr.UsageError, match="Call sample before map"):
        hr.records(pa.table({"w": [1.0, 0.0]})).map(lambda row: {"w": 1 - row["w"]}).sample("w")
