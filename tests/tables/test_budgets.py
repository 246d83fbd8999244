"""Records are read and written within the budget that a refusal names, whatever Arrow's allocator would keep."""

import os
import re
import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc")

_MEASURED = """
import sys, headrace as hr, pyarrow.parquet
from headrace.system.process import footprint
def job(rows, memory):
    {}
job(hr.records(pyarrow.table({{"text": [b"to import and compile"]}})), "1GB")
with open("/proc/self/clear_refs", "w") as marks:
    marks.write("5")
before = footprint()
job(hr.records(sys.argv[1]), sys.argv[2])
print(footprint().private_peak - before.private)
"""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    table = pa.table({"text": [os.urandom(100_000) for _ in range(480)]})
    pq.write_table(table, path, row_group_size=20, compression="none")
    return path


def figure_named_by(job):
    with pytest.raises(hr.BudgetError) as refusal:
        job()
    return int(re.search(r'memory="(\d+)MB"', str(refusal.value))[1])


def test_a_shuffled_window_stays_within_the_budget_that_its_refusal_names(rows):
    megabytes = figure_named_by(lambda: hr.records(rows).shuffle().batch(4).loader(memory="10MB"))
    code = _MEASURED.format("for _ in rows.shuffle().batch(4).loader(memory=memory): pass")
    assert 48e6 < int(python(code, rows, f"{megabytes}MB")) <= megabytes * 1e6


def test_a_conversion_is_refused_before_it_begins_and_stays_within_the_budget_named(rows, tmp_path):
    megabytes = figure_named_by(lambda: hr.records(rows).write(tmp_path / "out.parquet", memory="70MB"))
    assert not list(tmp_path.iterdir())
    code = _MEASURED.format("rows.write(sys.argv[3], memory=memory, overwrite=True, durable=False, progress=False)")
    assert int(python(code, rows, f"{megabytes}MB", tmp_path / "out.parquet")) <= megabytes * 1e6


def test_rows_from_a_function_that_are_too_large_to_join_are_written_and_reported(tmp_path):
    large = hr.items(range(200)).map(lambda _: bytes(100_000), executor="inline")
    with pytest.warns(hr.HeadraceWarning, match="^Stage") as warned:
        large.write(tmp_path / "out.arrow", memory="60MB", durable=False)
    assert any(re.match("Stage write needs .* budget of 60 MB", str(each.message)) for each in warned)
    assert pyarrow.feather.read_table(tmp_path / "out.arrow").num_rows == 200


def test_arrow_gets_its_own_allocator_back_after_a_tight_run():
    code = """
import gc, headrace as hr, pyarrow as pa
usual = pa.default_memory_pool().backend_name
for _ in hr.records(pa.table({"x": [1]})).loader(memory="100MB"):
    print(pa.default_memory_pool().backend_name)
gc.collect()
print(pa.default_memory_pool().backend_name == usual)
"""
    assert python(code).split() == ["system", "True"]


def test_write_each_keeps_arrow_lean_for_as_long_as_it_runs(tmp_path):
    code = """
import headrace as hr, pyarrow as pa
usual = pa.default_memory_pool().backend_name
rows = hr.records(pa.table({"x": [1]})).map(lambda _: pa.default_memory_pool().backend_name, executor="inline")
rows.write_each("{index}", lambda name, path: path.write_text(name), memory="100MB")
print(pa.default_memory_pool().backend_name == usual)
"""
    assert (python(code, cwd=tmp_path), (tmp_path / "0").read_text()) == ("True\n", "system")


def test_mapped_records_refuse_a_budget_with_no_room_for_a_task():
    rows = hr.records(pa.table({"x": [1, 2]}))
    megabytes = figure_named_by(lambda: rows.loader(memory="2MB"))
    assert list(rows.loader(memory=f"{megabytes}MB")) == [{"x": 1}, {"x": 2}]


def test_write_each_reads_records_in_its_own_process(tmp_path):
    rows = hr.records(pa.table({"x": [1, 2]}))
    report = rows.write_each(tmp_path / "{index}", lambda row, path: path.write_text(str(row["x"])))
    assert [(tmp_path / name).read_text() for name in "01"] == ["1", "2"]
    assert [stage.executor for stage in report.stages if stage.name == "items"] == ["thread"]
