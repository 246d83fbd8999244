"""`take`, `skip`, `select`, `split`, `sample` and `repeat`, over each kind of source."""

import collections
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.datasets import selection

N = 500
ALL = list(range(N))


@pytest.fixture(params=["items", "table", "parquet", "large parquet"])
def rows(request, tmp_path, monkeypatch):
    table = pa.table({"n": ALL, "weight": [float(n % 5 == 0) for n in ALL]})
    if request.param == "large parquet":
        monkeypatch.setattr(selection, "_GATHERED_BYTES", 400)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=37)
    return {"items": hr.items(table.to_pylist()), "table": hr.records(table)}.get(request.param, hr.records(tmp_path))


def stream():
    return hr.stream(lambda: ({"n": n} for n in ALL))


def numbers(values):
    return [int(n) for value in values for n in np.ravel(value["n"])]


def epochs(pipeline, count=2):
    with pipeline.loader() as loader:
        return [numbers(loader) for _ in range(count)]


def assert_resumes(pipeline, stop):
    with pipeline.loader() as loader, pipeline.loader() as resumed:
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            values = iter(loader)
            assert len(list(itertools.islice(values, stop))) == stop
            resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
            assert numbers(resumed) == numbers(values)


def test_choices_compose_as_indexing_a_list_does(rows):
    picks = [400, 3, -1, 3, *range(90, 20, -1)]
    chosen = rows.skip(20).map(dict).take(450).select(picks).skip(1)
    assert numbers(chosen) == numbers(chosen.batch(8)) == [ALL[20:470][at] for at in picks][1:]
    assert (len(chosen.loader()), len(rows.skip(900).loader()), numbers(rows.take(0))) == (73, 0, [])
    assert sorted(numbers(chosen.shuffle())) == sorted(numbers(chosen))
    assert sorted(n for rank in range(3) for n in numbers(rows.skip(99).shard(rank, 3, mode="eval"))) == ALL[99:]
    with pytest.raises(hr.UsageError, match="names the record 500, and there are 500"):
        list(rows.select([500]))


def test_a_function_is_not_called_on_what_is_left_out_and_a_failure_names_its_record():
    with pytest.raises(hr.StageError, match="item 7: ZeroDivision"):
        list(hr.items(range(10)).map(lambda n: 1 / (n % 7)).skip(1))


def test_take_and_skip_after_a_shuffle_never_share_a_row(rows):
    for shuffled in (rows.shuffle(3), rows.shuffle(3).filter(lambda row: True), stream().shuffle(3, window=99)):
        held, trained, first = epochs(shuffled.take(50)), epochs(shuffled.skip(50)), numbers(shuffled)
        assert {*held[0]} == {*held[1]} == {*first[:50]}
        assert sorted(trained[0]) == sorted(trained[1]) == sorted(first[50:])
        assert trained[0] != trained[1]
    assert numbers(rows.shuffle(3).take(5)) == numbers(rows.shuffle(3))[:5]


def test_take_after_batch_counts_the_steps_of_each_epoch(rows):
    batches = rows.shuffle().batch(10)
    assert epochs(batches.skip(1).take(3)) == [each[10:40] for each in epochs(batches)]
    assert len(batches.take(3).loader()) == 3


def test_ranks_divide_what_was_taken_from_a_stream():
    shares = [numbers(stream().skip(10).take(101).shard(rank, 2, mode="eval")) for rank in range(2)]
    assert shares == [ALL[10:111:2], ALL[11:111:2]]
    assert list(hr.stream(itertools.count).take(3)) == [0, 1, 2]


def test_the_parts_of_a_split_are_disjoint_cover_all_and_are_the_same_in_any_layout(rows):
    parts = [numbers(part) for part in rows.split([0.7, 0.2, 0.1], seed=1)]
    assert (list(map(len, parts)), sorted(itertools.chain(*parts))) == ([350, 100, 50], ALL)
    assert parts[2] == list(hr.items(ALL).split([0.7, 0.2, 0.1], seed=1)[2]) != list(hr.items(ALL).split([0.9, 0.1])[1])
    doubled = rows.shuffle().flat_map(lambda row: [row, row]).split([0.7, 0.2, 0.1], seed=1)[2]
    assert [sorted(each) for each in epochs(doubled)] == [sorted(parts[2] * 2)] * 2


def test_a_stream_is_split_by_content_whatever_order_its_rows_come_in():
    train, valid = map(numbers, stream().split([0.8, 0.2]))
    assert (sorted(train + valid), 70 < len(valid) < 130) == (ALL, True)
    assert numbers(hr.stream(lambda: ({"n": n} for n in reversed(ALL))).split([0.8, 0.2])[1]) == valid[::-1]
    assert 30 < len(numbers(stream().split([0.8, 0.2])[1].split([0.5, 0.5])[0])) < 70


def test_samples_follow_their_weights_and_are_new_in_each_epoch(rows):
    weights = np.where(np.arange(N) < 100, 8.0, np.arange(N) % 2)
    first, second = epochs(rows.sample(weights, count=5000, seed=1).batch(100))
    assert (len(first), first != second, all(weights[n] for n in first)) == (5000, True, True)
    assert np.mean(np.array(first) < 100) == pytest.approx(0.8, abs=0.03)
    assert np.mean(np.array(first[:500]) < 100) == pytest.approx(0.8, abs=0.08)
    assert set(collections.Counter(numbers(rows.skip(250).sample("weight", count=900)))) == set(ALL[250::5])


def test_each_round_of_a_repeat_is_another_epoch_with_other_draws(rows):
    for source in (rows, stream()):
        shuffled = source.shuffle(window=200)
        assert numbers(shuffled.repeat(3).batch(7)) == sum(epochs(shuffled, 3), [])  # noqa: RUF017
        assert numbers(source.repeat().batch(7).take(200)) == (ALL * 3)[:1400]
        assert len(set(source.take(5).repeat(4).map(lambda row, rng: rng.random(), rng=True))) == 20
    assert (len(rows.repeat(3).batch(7).loader()), len(rows.repeat().take(777).loader())) == (215, 777)
    with pytest.raises(hr.UsageError, match=r"repeat\(\)"):
        len(rows.repeat().loader())


def test_each_resumes_exactly(rows):
    for source in (rows, stream()):
        assert_resumes(source.shuffle(window=99).skip(30).take(400).batch(4), 11)
        assert_resumes(source.shuffle(window=99).repeat(2).batch(8), 70)
        assert_resumes(source.split([0.5, 0.5])[0].filter(bool).take(99).shard(1, 2, mode="eval"), 20)
    assert_resumes(rows.sample("weight").shard(0, 2).batch(3), 20)


def test_a_state_from_another_choice_is_refused(rows):
    train, valid = rows.split([0.5, 0.5])
    with pytest.raises(hr.UsageError, match="another order"):
        valid.loader().load_state_dict(train.loader().state_dict())


def test_each_is_written_as_it_is_read_and_is_a_job_of_its_own(rows, tmp_path):
    (out := tmp_path / "_out").mkdir()
    pipelines = [rows.shuffle().take(99), rows.split([0.5, 0.5])[1], rows.sample("weight"), rows.shuffle().repeat(2)]
    for number, pipeline in enumerate([*pipelines, stream().take(9).repeat(2).shard(0, 2, mode="eval")]):
        pipeline.write(out / f"{number}.parquet")
        assert pq.read_table(out / f"{number}.parquet")["n"].to_pylist() == numbers(pipeline)
    with pytest.raises(hr.OutputError, match="overwrite"):
        rows.split([0.5, 0.5])[0].write(out / "1.parquet")
    with pytest.raises(hr.UsageError, match="for ever"):
        rows.repeat().write(out / "x.parquet")


def test_write_each_does_the_chosen_items_under_their_own_numbers(tmp_path):
    hr.items("abcde").select([4, 1]).write_each(tmp_path / "{index}.txt", lambda text, path: path.write_text(text))
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {"1.txt": "b", "4.txt": "e"}


@pytest.mark.parametrize("order", ["shuffle first", "shard first"])
def test_each_of_eight_ranks_sees_labels_as_mixed_as_under_an_exact_shuffle(order, tmp_path):
    for label in range(47):
        pq.write_table(pa.table({"n": [label] * 400}), tmp_path / f"{label}.parquet")

    def labels_in_a_batch(rows, rank):
        mixed = rows.shuffle().shard(rank, 8) if order == "shuffle first" else rows.shard(rank, 8).shuffle()
        return np.mean([len(set(batch["n"])) for batch in mixed.batch(128, drop_last=True)])

    exact = labels_in_a_batch(hr.records(tmp_path, cache="memory"), 0)
    assert min(labels_in_a_batch(hr.records(tmp_path), rank) for rank in range(8)) > 0.97 * exact > 40
