"""Writing records: what other readers find, and what a second run does."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.support import headrace
from tests.tables.made import every_type, save, tokens

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")


def read(path):
    return pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("finish", [lambda p: p, lambda p: p.filter(bool)])
def test_every_type_is_written_as_it_was_read(tmp_path, suffix, finish):
    table = every_type()
    finish(hr.records(save(table, tmp_path / "in", "stream"))).write(path := tmp_path / f"out{suffix}")
    assert read(path).to_pylist() == table.to_pylist()
    assert read(path).drop_columns("category").schema.types == table.drop_columns("category").schema.types


def tokenise(batch):
    return {
        "id": batch["id"],
        "codes": [list(text.encode()) for text in batch["text"]],
        "lengths": list(map(len, batch["ids"])),
    }


def test_tokenising_writes_the_same_bytes_under_any_tuning_and_only_once(tmp_path):
    source = hr.records(save(tokens(3000), tmp_path / "in", "parquet", rows=500))
    report = source.batch(10).map(tokenise).write(path := tmp_path / "a.parquet")
    assert read(path).to_pylist() == [
        {"id": row["id"], "codes": list(row["text"].encode()), "lengths": len(row["ids"])}
        for row in tokens(3000).to_pylist()
    ]
    source.batch(10).map(tokenise, executor="process").write(tmp_path / "b.parquet", cpus=3, memory="400MB")
    assert path.read_bytes() == (tmp_path / "b.parquet").read_bytes()
    again = source.batch(10).map(tokenise).write(path)
    assert (report.reused, again.done, again.reused) == (0, 0, report.done)
    with pytest.raises(hr.OutputError, match="its steps changed"):
        source.batch(10).map(dict).write(path)
    source.batch(10).map(dict).write(path, overwrite=True)
    assert read(path).to_pylist() == tokens(3000).to_pylist()


def test_shards_hold_the_rows_in_order_and_replace_only_their_own(tmp_path):
    records, template = hr.records(tokens(3000)), tmp_path / "out" / "train-{shard}.parquet"
    records.write(template, shard_size="50kB")
    names = sorted(template.parent.glob("[!.]*"))
    assert len(names) > 5
    assert (
        [row for path in names for row in read(path).to_pylist()] == list(hr.records(template.parent)) == list(records)
    )
    assert pq.read_table(template.parent).num_rows == 3000
    names[2].unlink()
    with pytest.raises(hr.InputError, match=r"train-00002\.parquet was written with"):
        hr.records(template.parent)
    with pytest.raises(hr.OutputError, match=r"train-00002\.parquet is missing"):
        records.write(template, shard_size="50kB")
    records.write(template, overwrite=True)
    assert list(template.parent.glob("[!.]*")) == names[:1]
    (template.parent / "train-00007.parquet").write_text("mine")
    with pytest.raises(hr.OutputError, match="already exists"):
        records.write(template)


def test_array_record_output_is_read_by_the_official_library(tmp_path):
    module = pytest.importorskip("array_record.python.array_record_module")
    hr.records(tokens(300)).map(lambda row: json.dumps(row).encode()).write(path := tmp_path / "x.array_record")
    hr.records(path).write(copy := tmp_path / "copy.array_record")
    assert list(map(json.loads, module.ArrayRecordReader(str(copy)).read_all())) == tokens(300).to_pylist()
    with pytest.raises(hr.InputError, match="ArrayRecord holds bytes"):
        hr.records(tokens(3)).write(tmp_path / "y.array_record")


def test_a_type_that_shows_late_is_kept_and_a_conflict_is_named(tmp_path):
    rows = [{"x": None if n < 150 else n if n < 250 else 0.5, "grid": np.full((2, 2), n)} for n in range(300)]
    hr.items(rows).write(path := tmp_path / "x.arrow")
    assert read(path).to_pylist() == [row | {"grid": row["grid"].tolist()} for row in rows]
    for last, message in [({"x": "text", "grid": None}, "Convert"), ({"y": 1}, "the columns")]:
        with pytest.raises(hr.InputError, match=message):
            hr.items([*rows, last]).write(tmp_path / "y.arrow", overwrite=True)
    assert not (tmp_path / "y.arrow").exists()


def test_no_rows_make_a_valid_file_and_skipped_rows_are_reported(tmp_path):
    hr.records(tokens(50)).filter(lambda _: False).write(path := tmp_path / "none.parquet")
    assert (read(path).num_rows, read(path).schema.names) == (0, tokens(1).schema.names)
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        report = hr.items(range(5)).map(lambda x: {"x": 6 // x}).write(path := tmp_path / "x.parquet", on_error="skip")
    assert (read(path)["x"].to_pylist(), [failure.item for failure in report.failures]) == ([6, 3, 2, 1], [0])


JOB = """
import itertools, os, pathlib, sys, time, headrace as hr
from headrace.checkpoint.progress import unfinished_work
calls = itertools.count()

def step(row):
    if "DIE" in os.environ and next(calls) > 2000:  # It crawls until the journal has caught up.
        if unfinished_work(pathlib.Path(sys.argv[2].format(shard="00000"))).done > 10:
            os.kill(os.getpid(), 9)
        time.sleep(0.02)
    return row

rows = hr.records(sys.argv[1]).shuffle().map(step, executor="inline", version=1).filter(lambda row: row["id"] % 3)
report = rows.pack(32, column="ids").write(sys.argv[2], shard_size="40kB")
print(report.reused, report.stages[1].items)
"""


@pytest.mark.parametrize("suffix", ["parquet", "tar", "tfrecord"])
def test_a_killed_write_goes_on_where_it_was_and_ends_in_the_same_bytes(tmp_path, suffix):
    path = save(tokens(4000), tmp_path / "in", "parquet", rows=500)

    def run(folder, **environment):
        command = [sys.executable, "-c", JOB, path, tmp_path / folder / f"{{shard}}.{suffix}"]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    assert run("broken", DIE="1").returncode == -signal.SIGKILL
    assert not list((tmp_path / "broken").glob(f"*.{suffix}"))
    reused, mapped = map(int, run("broken").stdout.split())
    assert (reused > 10, mapped < 4000, run("whole").returncode) == (True, True, 0)
    outputs = [{each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in ("broken", "whole")]
    assert outputs[0] == outputs[1]


def test_wrong_outputs_are_refused_and_nothing_is_lost(tmp_path):
    content = (path := save(tokens(9), tmp_path / "in", "parquet")).read_bytes()
    for output, options, message in [
        (path, {"overwrite": True}, "would replace the input"),
        (save(tokens(1), tmp_path / "theirs", "file"), {}, "not an output that Headrace finished"),
        (tmp_path / "x.txt", {}, "End it with .parquet"),
        (tmp_path / "{shard}" / "x.arrow", {}, "belongs in the file's name"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            hr.records(path).write(output, **options)
    assert path.read_bytes() == content


def test_convert_and_info_on_the_command_line(tmp_path):
    (tmp_path / "in.csv").write_text("n;word;x\n1;a;\n2;b;\n")
    assert headrace("convert", "in.csv", "out.parquet", "--columns", "word,n", cwd=tmp_path).returncode == 0
    assert read(tmp_path / "out.parquet").to_pylist() == [{"word": "a", "n": 1}, {"word": "b", "n": 2}]
    described = json.loads(headrace("info", "out.parquet", "--json", cwd=tmp_path).stdout)
    assert (described["rows"], described["columns"]) == (2, {"word": "string", "n": "int64"})
    assert "word: string" in headrace("info", "*.csv", cwd=tmp_path).stdout
    assert "finished" in headrace("status", "out.parquet", cwd=tmp_path).stdout
    missing = headrace("convert", "gone.csv", "x.arrow", cwd=tmp_path)
    assert (missing.returncode, missing.stderr) == (1, "headrace: error: gone.csv does not exist.\n")


def test_ranks_write_every_row_and_pieces_do_not_each_get_a_fragment(tmp_path):
    reports = [
        hr.items(range(4))
        .shard(rank, 3)
        .flat_map(lambda n: range(900 * n, 900 * n + 900))
        .write(tmp_path / f"{rank}.arrow")
        for rank in range(3)
    ]
    assert sorted(row["value"] for row in hr.records(tmp_path)) == list(range(3600))
    assert max(report.done for report in reports) < 70


def test_a_table_for_each_item_gives_its_rows(tmp_path):
    import pandas as pd

    for kind in (pd.DataFrame, pa.table):
        pipeline = hr.items(range(3)).map(lambda n, kind=kind: kind({"x": [1.5] * n, "n": [n] * n}))
        pipeline.write(tmp_path / "out.parquet", overwrite=True)
        table = pq.read_table(tmp_path / "out.parquet")
        assert table.to_pydict() == {"x": [1.5] * 3, "n": [1, 2, 2]}
        assert table["n"].type == pa.int64()


def test_a_data_frames_labels_are_kept_and_its_row_numbers_are_not(tmp_path):
    import pandas as pd

    labelled = [pd.DataFrame({"v": [1, 2]}, pd.RangeIndex(first, first + 2, name="id")) for first in (100, 102)]
    hr.items(labelled).write(tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {"id": [100, 101, 102, 103], "v": [1, 2, 1, 2]}
    frames = hr.items([[1, 2, 3], [4, 0, 5, 6]]).map(lambda values: pd.DataFrame({"v": values}).query("v > 0"))
    frames.write(tmp_path / "b.parquet")
    assert pq.read_table(tmp_path / "b.parquet").to_pydict() == {"v": [1, 2, 3, 4, 5, 6]}
