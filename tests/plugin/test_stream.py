"""The example stream gets shuffling, sharding, resuming, parts and the budget, and the suites catch broken sources."""

import contextlib
import itertools
import json
import sqlite3

import pyarrow.parquet as pq
import pytest
from headrace_example.sqlite_stream import SqliteTable

import headrace as hr
from headrace.extend.testing import check_indexed_source, check_stream_source

ROWS = [{"id": n * n, "text": f"{n:04}" * 250} for n in range(400)]  # Gaps in the ids make the splits uneven.


@pytest.fixture
def table(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "rows.sqlite")) as database, database:
        database.execute("create table rows (id integer primary key, text)")
        database.executemany("insert into rows values (:id, :text)", ROWS)
    return SqliteTable(tmp_path / "rows.sqlite", "rows", splits=6, page_rows=16)


def test_it_passes_its_suite(table):
    check_stream_source(table, ROWS)


def test_ranks_shuffle_their_shares_and_resume_exactly_until_the_database_changes(table):
    shares = []
    for rank in range(2):
        pipeline = hr.stream(table).shuffle(seed=1, window=50).shard(rank, 2, mode="eval")
        with pipeline.loader() as loader, pipeline.loader() as resumed:
            shares += itertools.islice(rows := iter(loader), 77)
            resumed.load_state_dict(state := json.loads(json.dumps(loader.state_dict())))
            shares += (rest := list(rows))
            assert list(resumed) == rest
    assert sorted(shares, key=lambda row: row["id"]) == ROWS != shares
    with contextlib.closing(sqlite3.connect(table.files[0])) as database, database:
        database.execute("update rows set text = 'changed' where id = 4")
    with pytest.raises(hr.UsageError, match="other data"):
        pipeline.loader().load_state_dict(state)


def test_it_is_written_in_parts_and_only_once(table, tmp_path):
    reports = [hr.stream(table).write(tmp_path / "out.parquet", part=(part, 2)) for part in range(2)]
    assert [report.finished for report in reports] == [False, True]
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == ROWS
    assert "Already written" in hr.stream(table).write(tmp_path / "out.parquet").summary


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
def test_a_window_that_passes_the_budget_is_refused(table):
    with pytest.raises(hr.BudgetError, match=r"shuffle\(window=\d+\)"):
        list(hr.stream(table).shuffle(window=400).loader(memory="500kB"))


class Letters:
    def __len__(self):
        return 26

    def read(self, indices):
        return [chr(97 + index) for index in indices]

    def identity(self):
        return "letters"


def test_the_suites_name_the_promise_that_a_source_breaks(table):
    class Sorting(Letters):
        def read(self, indices):
            return super().read(sorted(indices))

    class Restarting(SqliteTable):
        def read(self, split, state):
            return super().read(split, None)

    check_indexed_source(Letters(), letters := list("abcdefghijklmnopqrstuvwxyz"))
    with pytest.raises(AssertionError, match=r"read\(.* should give"):
        check_indexed_source(Sorting(), letters)
    with pytest.raises(AssertionError, match="from the state"):
        check_stream_source(Restarting(table.files[0], "rows"), ROWS)
