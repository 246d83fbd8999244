"""Streams and shuffle windows give every row once, in an order that no tuning changes, and resume after any row."""

import itertools
import json
import random
import sqlite3
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.datasets.iterables import IterableStream
from headrace.extend.testing import check_stream_source

SIZES = (70, 0, 5, 41, 1, 33, 64, 2, 90, 17, 8)
ROWS = [1000 * split + row for split, size in enumerate(SIZES) for row in range(size)]


class Counting:
    """Split `s` holds 1000 s, 1000 s + 1 and so on."""

    def __init__(self, sizes=SIZES, chunk=7):
        self.sizes, self.chunk, self.made = sizes, chunk, []

    def splits(self):
        return range(len(self.sizes))

    def read(self, split, state):
        for start in range(state or 0, self.sizes[split], self.chunk):
            stop = min(start + self.chunk, self.sizes[split])
            self.made += (rows := [1000 * split + row for row in range(start, stop)])
            yield rows, stop

    def identity(self):
        return list(self.sizes)


class Stateful:
    """With `lag`, its state is one row behind while it is suspended."""

    def __init__(self, lag=0):
        self.at, self.made, self.lag = 0, 0, lag

    def __iter__(self):
        for row in range(self.at, 200):
            self.at, self.made = row + 1 - self.lag, self.made + 1
            yield row
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def plain(values):
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def state_after(pipeline, count):
    with pipeline.loader() as loader:
        assert len(list(itertools.islice(loader, count))) == count
        return json.loads(json.dumps(loader.state_dict()))


def resumed(pipeline, state):
    with pipeline.loader() as loader:
        loader.load_state_dict(state)
        return plain(loader)


def packed(pipeline):
    rows = pipeline.map(lambda n: {"tokens": [n] * (n % 5)})
    return rows.pack(4, column="tokens").map(lambda row: row["tokens"])


PIPELINES = {
    "in order": lambda: hr.stream(Counting()),
    "shuffled": lambda: hr.stream(Counting()).shuffle(1, window=50),
    "splits for each rank": lambda: hr.stream(Counting()).shuffle(1, window=20).shard(1, 3, mode="eval").batch(3),
    "rows for each rank": lambda: hr.stream(Counting((90, 61))).shuffle(1, window=20).shard(1, 3),
    "function": lambda: hr.stream(lambda: iter(ROWS)).filter(lambda n: n % 3).shuffle(window=32).batch(4),
    "own state": lambda: hr.stream(Stateful()).shuffle(window=16),
    "inexact own state": lambda: hr.stream(Stateful(lag=1)),
    "after flat_map": lambda: hr.items(range(25)).flat_map(lambda n: range(100 * n, 101 * n)).shuffle(window=40),
    "after pack": lambda: packed(hr.stream(Counting()).shuffle(window=9)).shuffle(2, window=30).batch(2),
    "after batch": lambda: hr.items(ROWS).batch(5).shuffle(window=8).flat_map(list),
    "mixed": lambda: hr.mix([hr.stream(Counting()), hr.stream(range(-90, 0))], [2, 1]).shuffle(window=12),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_loader_resumes_exactly_after_any_value_and_its_cpus_change_nothing(name):
    build = PIPELINES[name]
    with build().loader() as loader:
        whole, states = [], []
        for value in loader:
            whole += plain([value])
            states.append(json.dumps(loader.state_dict()))
    assert plain(build().loader(cpus=1)) == whole
    for step in {0, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 10)}:
        assert resumed(build(), json.loads(states[step])) == whole[step + 1 :]
    assert max(map(len, states)) < 1500


def test_a_stream_gives_its_splits_in_order_and_is_shuffled_anew_in_each_epoch_however_it_is_chunked():
    assert list(hr.stream(Counting())) == ROWS
    with hr.stream(Counting()).shuffle(3, window=64).loader() as loader:
        first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == ROWS
    assert ROWS != first != second
    assert len({row // 1000 for row in first[:64]}) > 1
    assert list(hr.stream(Counting(chunk=50)).shuffle(3, window=64)) == first


def test_an_iterable_passes_the_suite_of_streams_and_is_told_its_epoch():
    class Epochs:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch])

    check_stream_source(IterableStream(ROWS), ROWS)
    with hr.stream(Epochs()).loader() as loader:
        assert [list(loader), list(loader)] == [[0], [1]]


def test_a_window_after_flat_map_mixes_exactly_that_many_values():
    shuffled = list(hr.items(range(10)).flat_map(lambda n: range(10 * n, 10 * n + 10)).shuffle(window=30))
    assert [sorted(shuffled[at : at + 30]) for at in range(0, 100, 30)] == [
        list(range(at, min(at + 30, 100))) for at in range(0, 100, 30)
    ]
    assert shuffled != list(range(100))


def test_splits_are_read_at_the_same_time():
    meeting = threading.Barrier(2, timeout=60)

    class Meeting(Counting):
        def read(self, split, state):
            if split in (1, 2):
                meeting.wait()
            yield from super().read(split, state)

    assert list(hr.stream(Meeting((1, 1, 1))).loader(cpus=2)) == [0, 1000, 2000]


@pytest.mark.parametrize("sizes", [SIZES, (50, 51)], ids=["splits", "rows"])
def test_ranks_divide_a_stream_and_read_only_their_own_splits_where_there_are_enough(sizes):
    sources = [Counting(sizes) for _ in range(3)]
    shares = [list(hr.stream(each).shuffle(1).shard(rank, 3, mode="eval")) for rank, each in enumerate(sources)]
    assert sorted(itertools.chain(*shares)) == list(hr.stream(Counting(sizes)))
    assert (sorted(sources[0].made) == sorted(shares[0])) == (len(sizes) >= 3)


def test_ranks_that_divide_rows_take_equally_many_and_all_resume_from_one_state():
    pipelines = [hr.stream(range(11)).shard(rank, 3) for rank in range(3)]
    assert [list(each) for each in pipelines] == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    state = state_after(pipelines[0], 1)
    assert [resumed(each, state) for each in pipelines] == [[3, 6], [4, 7], [5, 8]]
    with pytest.raises(hr.UsageError, match="Keep the number of ranks"):
        resumed(hr.stream(range(11)).shard(0, 2), state)


def test_a_resume_does_not_read_again_what_a_source_can_pass_over():
    assert resumed(hr.stream(source := Counting()), state_after(hr.stream(Counting()), 200)) == ROWS[200:]
    assert len(source.made) < len(ROWS) - 200 + source.chunk
    assert resumed(hr.stream(source := Stateful()), state_after(hr.stream(Stateful()), 150)) == list(range(150, 200))
    assert source.made <= 50 + 16


def test_an_epoch_after_a_break_begins_at_the_start_and_an_iterator_refuses_a_second():
    with hr.stream(Stateful()).loader() as loader:
        next(iter(loader))
        assert list(loader) == list(range(200))
    with hr.stream(iter(ROWS)).loader() as loader:
        assert list(loader) == ROWS
        with pytest.raises(hr.UsageError, match="only once"):
            list(loader)


def test_an_endless_stream_gives_a_stated_number_of_steps():
    with hr.stream(itertools.count).shuffle(window=8).map(abs).batch(4).loader(steps=6) as loader:
        for _ in range(2):
            assert sorted(itertools.chain(*plain(loader))) == list(range(24))


def test_a_generator_gives_what_it_gives_a_plain_loop():
    database = sqlite3.connect(":memory:")  # It refuses any other thread.

    def rows():
        row = {"values": np.zeros(2)}
        for n in range(40):
            row["values"][:] = database.execute("select ?", (n,)).fetchone()[0]
            yield row

    assert [row["values"].tolist() for row in hr.stream(rows)] == [[n, n] for n in range(40)]
    database.close()


def test_a_stream_that_gives_other_rows_is_not_resumed():
    state = state_after(hr.stream(range(900)), 600)
    for other in (range(1, 901), range(100)):
        with pytest.raises(hr.InputError, match="cannot be resumed"):
            resumed(hr.stream(other), state)
    with pytest.raises(hr.UsageError, match="other data"):
        resumed(hr.stream(Counting((5, 6))), state_after(hr.stream(Counting((5, 5))), 1))


def test_a_failure_comes_after_the_rows_before_it():
    rows = []
    with pytest.raises(hr.StageError, match="failed at row 30: ZeroDivisionError"):
        rows.extend(hr.stream(lambda: (n // (n != 30) for n in range(50))).map(abs))
    assert rows == list(range(30))


def test_a_shuffled_hugging_face_stream_resumes_exactly_although_its_own_state_does_not():
    datasets = pytest.importorskip("datasets")
    source = datasets.Dataset.from_dict({"x": range(300)}).to_iterable_dataset(3)
    for dataset in (source, source.shuffle(seed=0, buffer_size=20)):
        whole, pipeline = list(dataset), hr.stream(dataset)
        assert resumed(pipeline, state_after(pipeline, 170)) == whole[170:]
        assert list(pipeline) == whole


def test_reading_ahead_and_a_window_keep_to_the_budget():
    class Large(Counting):
        def read(self, split, state):
            for rows, after in super().read(split, state):
                yield [np.zeros(1 << 20, np.uint8) for _ in rows], after

    source = Large((40,) * 8, chunk=1)
    for given, _ in enumerate(hr.stream(source).loader(memory="64MB"), 1):
        assert len(source.made) - given <= 16
    with pytest.raises(hr.BudgetError, match=r"memory=.*shuffle\(window=(\d+)\)"):
        list(hr.stream(source).shuffle(window=100).loader(memory="64MB"))


def test_parts_of_a_write_divide_the_splits(tmp_path):
    sources = [Counting(), Counting()]
    for part, source in enumerate(sources):
        hr.stream(source).map(lambda n: {"x": n}).write(tmp_path / "out.parquet", part=(part, 2))
    assert pq.read_table(tmp_path / "out.parquet")["x"].to_pylist() == ROWS
    assert sorted(sources[0].made) + sorted(sources[1].made) == ROWS != sorted(sources[0].made)


@pytest.mark.parametrize("sizes", [(900,), (400, 500)])
def test_a_write_that_failed_goes_on_where_it_was(tmp_path, sizes):
    class Failing(Counting):
        def read(self, split, state):
            for rows, after in super().read(split, state):
                if len(self.made) > self.most:
                    raise OSError("The server went away.")
                yield pa.record_batch({"x": rows}), after

    def pipeline(most):
        source.most, source.made = most, []
        return hr.stream(source).shuffle(window=20)

    source = Failing(sizes)
    expected = list(pipeline(1000))
    with pytest.raises(hr.StageError, match="went away"):
        pipeline(700).write(tmp_path / "out.parquet")
    assert pipeline(1000).write(tmp_path / "out.parquet").reused
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected
    assert len(source.made) < 900


def test_a_write_notices_that_a_file_which_a_generator_reads_has_changed(tmp_path):
    def rows():
        with (tmp_path / "rows").with_suffix(".txt").open() as file:
            yield from ({"line": line} for line in file)

    (tmp_path / "rows.txt").write_text("a\nb\n")
    hr.stream(rows).write(tmp_path / "out.parquet")
    assert "Already written" in hr.stream(rows).write(tmp_path / "out.parquet").summary
    (tmp_path / "rows.txt").write_text("a\nb\nc\n")
    with pytest.raises(hr.OutputError, match=r"rows\.txt"):
        hr.stream(rows).write(tmp_path / "out.parquet")


def test_skipped_rows_of_a_stream_stay_on_record_and_are_tried_again(tmp_path):
    def write(broken):
        rows = hr.stream(Counting()).map(lambda n: {"x": n // (n not in broken)}, version=1)
        return rows.write(tmp_path / "out.parquet", on_error="skip")

    with pytest.warns(hr.HeadraceWarning, match="Skipped 2"):
        write({3040, 8001})
    assert not write(()).failures
    assert pq.read_table(tmp_path / "out.parquet")["x"].to_pylist() == ROWS


class Squares:
    def __len__(self):
        return 50

    def read(self, indices):
        return pa.record_batch({"x": [index * index for index in indices]})

    def identity(self):
        return "squares"


def test_an_indexed_source_is_shuffled_in_full_resumed_on_other_ranks_and_written(tmp_path):
    rows = hr.items(Squares()).shuffle(1)
    expected = [{"x": n * n} for n in hr.items(range(50)).shuffle(1)]
    assert resumed(rows.shard(0, 1), state_after(rows.shard(0, 2), 10)) == expected[20:]
    rows.write(tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected
