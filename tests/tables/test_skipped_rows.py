"""Rows that `on_error="skip"` leaves out stay on record, and a rerun tries them again."""

import json
import os

import pyarrow as pa
import pytest

import headrace as hr
from tests.support import headrace

pytestmark = pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
QUIET = {"cpus": 1, "durable": False}


class Server:
    """Fails for the rows that are `down`, and notes the rows that it is asked for."""

    def __init__(self, down=()):
        self.down, self.calls, self.fatal = set(down), [], None

    def __call__(self, n):
        self.calls.append(n)
        if n == self.fatal:
            raise KeyboardInterrupt
        if n in self.down:
            raise ConnectionError(f"no row {n}")
        return {"n": n, "text": "x" * (n % 7), "ids": [n] * (n % 3 + 1)}

    def rows(self):
        return hr.items(range(120)).map(self, executor="inline", version=1)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def skipped(report):
    return [failure.item for failure in report.failures]


SHAPES = {
    "rows": (lambda rows: rows, "out.parquet", {}),
    "shuffled": (lambda rows: rows.shuffle(3), "out.arrow", {}),
    "shards": (lambda rows: rows, "out-{shard}.parquet", {"shard_size": 2000}),
    "batches": (lambda rows: rows.batch(4), "out.parquet", {}),
    "pieces": (lambda rows: rows.flat_map(lambda row: [row] * (row["n"] % 3)), "out.arrow", {}),
    "packed": (lambda rows: rows.pack(7, column="ids"), "out.parquet", {}),
    "in order": (lambda rows: rows.filter(lambda row: row["n"] % 5).batch(4), "out.parquet", {}),
    "mixed": (
        lambda rows: hr.mix([rows, hr.items([{"n": -1, "text": "", "ids": [0]}])], [1, 1], until="all"),
        "o.arrow",
        {},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_rerun_fills_the_gaps_and_ends_in_the_bytes_of_a_run_without_failures(tmp_path, shape):
    then, name, options = SHAPES[shape]

    def write(server, folder, **more):
        return then(server.rows()).write(tmp_path / folder / name, tasks=6, **QUIET, **options, **more)

    write(Server(), "clean")
    assert skipped(write(Server([3, 22, 61]), "out", on_error="skip")) == [3, 22, 61]
    assert skipped(write(Server([22]), "out", on_error="skip")) == [22]
    report = write(server := Server(), "out")
    assert (report.failures, files(tmp_path / "out")) == ([], files(tmp_path / "clean"))
    assert len(server.calls) <= (121 if shape in ("in order", "mixed") else 41 if shape == "packed" else 24)


def test_rows_that_still_fail_are_tried_alone_and_listed_and_the_output_is_left(tmp_path):
    Server([5, 70]).rows().write(path := tmp_path / "out.parquet", on_error="skip", **QUIET)
    before, server = path.stat(), Server([5, 70])
    with pytest.warns(hr.HeadraceWarning, match="Skipped 2 items"):
        report = server.rows().write(path, on_error="skip", **QUIET)
    assert (server.calls, skipped(report), path.stat().st_ino) == ([5, 70], [5, 70], before.st_ino)
    assert report.summary.endswith("without 2 items that failed")
    with pytest.raises(hr.StageError, match="no row 5"):
        server.rows().write(path, **QUIET)
    status = json.loads(headrace("status", path, "--json").stdout)
    assert [(each["item"], each["error"]) for each in status["failures"]] == [
        (5, "ConnectionError: no row 5"),
        (70, "ConnectionError: no row 70"),
    ]


@pytest.mark.parametrize("shape", ["rows", "in order"])
def test_rows_skipped_before_an_interruption_are_tried_again_and_stay_on_record(tmp_path, shape):
    def write(server):
        return SHAPES[shape][0](server.rows()).write(tmp_path / "out.arrow", tasks=12, on_error="skip", **QUIET)

    first = Server([3, 31])
    first.fatal = 110
    with pytest.raises(KeyboardInterrupt):
        write(first)
    assert skipped(write(Server([3]))) == [3]
    expected = [n for n in range(120) if n != 3 and (shape == "rows" or n % 5)]
    assert pa.ipc.open_file(tmp_path / "out.arrow").read_all()["n"].to_pylist() == expected


def test_each_part_tries_its_own_rows_again_and_the_last_reports_all(tmp_path):
    def write(server, part):
        return server.rows().write(tmp_path / "out.arrow", tasks=6, part=(part, 2), on_error="skip", cpus=1)

    assert [skipped(write(Server([3, 99]), part)) for part in (0, 1)] == [[3], [3, 99]]
    assert [skipped(write(Server(), part)) for part in (0, 1)] == [[99], []]
    assert pa.ipc.open_file(tmp_path / "out.arrow").read_all()["n"].to_pylist() == list(range(120))


def test_an_output_is_not_replaced_by_one_in_which_every_row_failed(tmp_path):
    hr.items([1, 2]).write(path := tmp_path / "out.parquet", **QUIET)
    before = files(tmp_path)
    with pytest.raises(hr.OutputError, match=r"Every row failed, so .* is left as it was.*no row 0"):
        Server(range(120)).rows().write(path, overwrite=True, on_error="skip", tasks=2, **QUIET)
    assert (sorted(os.listdir(tmp_path)), files(tmp_path)) == (sorted(before), before)
    assert hr.items([1]).filter(lambda _: False).write(path, overwrite=True, **QUIET).finished
