"""What a batch of Python rows holds."""

import collections

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr

torch = pytest.importorskip("torch")


def first(rows, format="numpy", **options):
    return next(iter(hr.items(rows).batch(len(rows), **options).loader(format=format)))


def test_rows_become_arrays_for_numbers_and_lists_for_the_rest():
    rows = [
        {"n": 1, "x": [1, 2], "y": [], "text": "a", "maybe": None, "huge": 2**70, "holes": [1, None], "meta": {"k": 1}},
        {"n": 2, "x": [3], "y": [0.5], "text": "b", "maybe": 3, "huge": 1, "holes": [2], "meta": {"k": 2}},
    ]
    batch = first(rows, pad={"x": -100, "y": 0})
    arrays = {name: batch.pop(name).tolist() for name in ("n", "x", "y")}
    assert arrays == {"n": [1, 2], "x": [[1, 2], [3, -100]], "y": [[0.0], [0.5]]}
    assert batch == {name: [row[name] for row in rows] for name in ("text", "maybe", "huge", "holes", "meta")}
    assert (first([1, 2]).tolist(), first([b"a", b"b"])) == ([1, 2], [b"a", b"b"])
    assert first(np.arange(6).reshape(3, 2)).tolist() == [[0, 1], [2, 3], [4, 5]]


def test_padding_that_does_not_fit_a_type_widens_it_or_is_refused():
    rows = [np.array([1], np.uint16), np.array([2, 65535], np.uint16)]
    assert first(rows, pad=-100).tolist() == [[1, -100], [2, 65535]]
    with pytest.raises(hr.UsageError, match=r"cannot be padded with 0\.5"):
        first(rows, pad=0.5)


def test_ragged_rows_need_a_pad_unless_a_function_or_arrow_gets_them():
    rows = [{"x": [1]}, {"x": [2, 3]}]
    with pytest.raises(hr.InputError, match=r"Column 'x' has rows of different lengths \(1 and 2\).*pad=0"):
        first(rows)
    assert first(rows, "arrow").equals(pa.record_batch({"x": [[1], [2, 3]]}))
    assert list(hr.items(rows).batch(2).map(lambda batch: [len(x) for x in batch["x"]])) == [[1, 2]]


def test_tensors_are_int64_but_for_images():
    batch = first([{"ids": np.ones(3, np.int8), "image": np.ones((2, 2), np.uint8), "f": np.float32(1)}] * 2, "torch")
    assert [each.dtype for each in batch.values()] == [torch.int64, torch.uint8, torch.float32]


Pair = collections.namedtuple("Pair", "x y")


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return Pair(torch.full((2,), index), index % 3)


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_torch_data_set_gives_the_batches_of_a_data_loader(collate, drop_last):
    ours = hr.items(Pairs()).batch(8, collate=collate, drop_last=drop_last).loader(format="torch")
    theirs = torch.utils.data.DataLoader(Pairs(), 8, drop_last=drop_last)
    assert len(ours) == len(theirs)
    torch.testing.assert_close([tuple(batch) for batch in ours], [tuple(batch) for batch in theirs])


@pytest.mark.parametrize("length", [20, 2000])
def test_a_bad_row_within_a_batch_is_named_or_skipped(length):
    pipeline = hr.items(range(length)).map(lambda x: x + 0 // (x - 13), name="divide").batch(4)
    with pytest.raises(hr.StageError, match="divide failed on item 13: ZeroDivisionError"):
        list(pipeline)
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        batches = list(pipeline.loader(on_error="skip"))
    assert np.concatenate(batches).tolist() == [x for x in range(length) if x != 13]
    assert {len(batch) for batch in batches[:-1]} == {4}


def test_a_failure_before_a_regrouping_comes_after_the_batches_before_it():
    seen = []
    pipeline = hr.items(range(999)).filter(lambda x: 1 / (500 - x)).batch(10).map(len, executor="thread")
    with pytest.raises(hr.StageError, match="item 500"):
        seen.extend(pipeline)
    assert seen == [10] * 50


def test_packing_cuts_the_joined_tokens():
    documents = [list(range(100 * n, 100 * n + n % 23)) for n in range(400)]
    tokens = [token for document in documents for token in document]
    batches = list(hr.items([{"ids": each} for each in documents]).pack(16, column="ids").batch(5))
    assert np.concatenate([batch["ids"] for batch in batches]).ravel().tolist() == tokens[: len(tokens) // 16 * 16]
    with pytest.raises(hr.InputError, match="item 1 has None"):
        list(hr.items([{"ids": [1]}, {"ids": None}]).pack(4, column="ids"))


def test_a_function_on_batches_can_be_followed_by_steps_on_rows():
    pipeline = hr.items(["a b", "c", "d e f"]).batch(2).map(lambda texts: {"ids": [[*t.encode()[::2]] for t in texts]})
    assert [row["ids"].tolist() for row in pipeline.unbatch().pack(3, column="ids")] == [[97, 98, 99], [100, 101, 102]]


def test_buckets_cut_padding_and_lose_nothing():
    lengths = np.random.default_rng(0).integers(1, 200, 3003)
    rows = [{"id": index, "x": np.ones(length)} for index, length in enumerate(lengths)]
    loader = hr.items(rows).shuffle().batch(16, pad=0, bucket_by="x").loader()
    batches = list(loader)
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(3003))
    assert [len(batch["id"]) for batch in batches] == [16] * (len(loader) - 1) + [3003 % 16]
    assert lengths.sum() / sum(batch["x"].size for batch in batches) > 0.97
    widths = [batch["x"].shape[1] for batch in batches[:100]]
    assert abs(np.corrcoef(widths, range(100))[0, 1]) < 0.4
