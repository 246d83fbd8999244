"""One `pad` value is a token: it never becomes a target, and never switches a mask on."""

import collections

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr

PADS = {
    "input_ids": 7,
    "labels": -100,
    "decoder_labels": -100,
    "attention_mask": 0,
    "loss_mask": 0,
    "token_type_ids": 0,
    "masked_ids": 7,
}
ROWS = [{name: [1] * length for name in PADS} for length in (3, 1)]
TABLE = pa.Table.from_pylist(ROWS, pa.schema([(name, pa.list_(pa.uint8())) for name in PADS]))
SOURCES = {
    "records": lambda: hr.records(TABLE),
    "mapped": lambda: hr.records(TABLE).map(dict),
    "items": lambda: hr.items(ROWS),
    "arrays": lambda: hr.items(ROWS).map(lambda row: {name: np.array(each, "u1") for name, each in row.items()}),
}


@pytest.mark.parametrize("form", ["numpy", "torch", "arrow"])
@pytest.mark.parametrize("source", SOURCES)
def test_labels_are_padded_with_minus_100_and_masks_with_0(source, form):
    pytest.importorskip("torch")
    (batch,) = SOURCES[source]().batch(2, pad=7).loader(format=form)
    assert {name: batch[name].tolist()[1] for name in PADS} == {name: [1, pad, pad] for name, pad in PADS.items()}


def test_tensors_and_named_tuples_are_padded_alike():
    torch = pytest.importorskip("torch")
    Row = collections.namedtuple("Row", "input_ids labels mask")
    rows = [Row(*(torch.ones(n, dtype=kind) for kind in (torch.int32, torch.uint8, torch.bool))) for n in (2, 1)]
    (batch,) = hr.items(rows).batch(2, pad=7)
    assert [(each.dtype, each[1, 1].item()) for each in batch] == [
        (torch.int32, 7),
        (torch.int64, -100),
        (torch.bool, 0),
    ]


def test_a_value_for_each_column_is_obeyed():
    (batch,) = hr.records(TABLE).batch(2, pad=dict.fromkeys(PADS, 3))
    assert {each[1, 2] for each in batch.values()} == {3}


@pytest.mark.parametrize("mapped", [False, True])
def test_labels_that_can_need_no_padding_keep_their_type(mapped):
    table = pa.table({"label": pa.array([1, 2], pa.uint8()), "labels": pa.array([[0, 1]] * 2, pa.list_(pa.uint8(), 2))})
    records = hr.records(table).map(dict) if mapped else hr.records(table)
    (batch,), (arrow,) = records.batch(2, pad=0), records.batch(2, pad=0).loader(format="arrow")
    assert ({each.dtype.name for each in batch.values()}, arrow.schema) == ({"uint8"}, table.schema)
