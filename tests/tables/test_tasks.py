"""How a write of records is cut into tasks, and what is left of them after a failure."""

import contextlib
import datetime
import itertools
import json
import random

import pyarrow as pa
import pytest

import headrace as hr
from headrace.datasets.logical_plan import Shape
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.datasets.sections import Sections
from headrace.engine.options import Options
from headrace.tables.fragments import read_index
from headrace.tables.sink import RecordSink
from headrace.tables.tasks import grid_of
from tests.tables.made import save, tokens


def read(path):
    return pa.ipc.open_file(path).read_all()


def fragments_of(path):
    return path.with_name(f"{path.name}.partial") / "files" / ".fragments"


def failing(calls):
    """Passes so many values on, and then fails."""
    counter = itertools.count()
    return lambda value: value if next(counter) < calls else 1 / 0


def twice(row, rng):
    return [row, row | {"id": int(rng.integers(1000))}][: row["id"] % 3]


STEPS = {
    "pieces": lambda rows: rows.shuffle(window=64).flat_map(twice, rng=True),
    "batches of pieces": lambda rows: rows.flat_map(twice, rng=True).batch(5, pad=0).unbatch(),
    "pack": lambda rows: rows.shuffle(window=64).filter(lambda row: row["id"] % 4).pack(9, column="ids"),
    "mix": lambda rows: hr.mix([rows, rows.flat_map(twice, rng=True)], [1, 2], until="all").batch(3, pad=0),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_write_that_fails_again_and_again_ends_in_the_same_bytes(tmp_path, name):
    pipeline, path = (
        STEPS[name](hr.records(save(tokens(200), tmp_path / "in", "parquet", rows=30))),
        tmp_path / "a.arrow",
    )

    def write(path, calls):
        return pipeline.map(failing(calls), executor="inline", version=1).write(path, tasks=20, durable=False)

    whole, draws = write(tmp_path / "b.arrow", 10**9), random.Random(0)
    values = whole.stages[-3].items
    for _ in range(3):
        with pytest.raises(hr.StageError, match="ZeroDivisionError"):
            write(path, draws.randrange(values // 6, values // 4))
    last = write(path, 10**9)
    assert path.read_bytes() == (tmp_path / "b.arrow").read_bytes()
    assert last.done + last.reused == whole.done == 20


def test_a_rerun_may_skip_what_failed_and_keeps_what_other_parts_did(tmp_path):
    pipeline, path = hr.items(range(-20, 20)).map(lambda n: n + 0 // n).batch(4), tmp_path / "x.arrow"
    assert pipeline.write(path, part=(3, 4)).done == 3
    with pytest.raises(hr.StageError, match="item 20"):
        pipeline.write(path)
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        assert pipeline.write(path, on_error="skip").reused >= 3
    assert read(path)["value"].to_pylist() == [n for n in range(-20, 20) if n]


def test_a_large_task_is_stored_as_it_goes(tmp_path):
    path, held = tmp_path / "x.arrow", []

    def record(n):
        held.append(pa.total_allocated_bytes())
        return n.to_bytes(2) * 250_000

    before = pa.total_allocated_bytes()
    hr.items(range(120)).map(record, executor="inline", version=1).write(path, tasks=1, durable=False)
    assert max(held) - before < 20_000_000
    assert read(path)["record"].to_pylist() == list(map(record, range(120)))


@pytest.mark.parametrize("small", ["rows", "empty batches"])
def test_values_that_grow_late_are_converted_a_few_megabytes_at_a_time(tmp_path, small):
    def record(n):
        return n.to_bytes(2) * (100_000 if 40 <= n < 240 else 1)

    def table(batch):
        return pa.table({"record": [record(int(n)) for n in batch if n >= 40]})

    rows, path, options = hr.items(range(480)), tmp_path / "x.arrow", {"executor": "inline", "version": 1}
    pipeline = rows.map(record, **options) if small == "rows" else rows.batch(1).map(table, **options)
    pipeline.write(path, tasks=2, part=(0, 2), durable=False)
    assert max(piece.size for piece in read_index(fragments_of(path) / "0").pieces) < 20_000_000
    pipeline.write(path, tasks=2, durable=False)
    assert read(path)["record"][-440:].to_pylist() == list(map(record, range(40, 480)))


def test_fragments_that_do_not_follow_on_each_other_are_never_joined(tmp_path, monkeypatch):
    def write(name, least):
        kept = hr.items(range(40)).flat_map(lambda n: [n] * (n >= least), version=1)
        return kept.batch(3).write(tmp_path / name, tasks=4)

    with monkeypatch.context() as broken:  # An earlier failure would drop whichever writes were under way.
        broken.setattr(RecordSink, "commit", lambda *_: 1 / 0)
        for name, least in (("a.arrow", 0), ("b.arrow", 2)):
            with pytest.raises(ZeroDivisionError):
                write(name, least)
    (fragments_of(tmp_path / "b.arrow") / "0").replace(fragments_of(tmp_path / "a.arrow") / "0")
    with pytest.raises(hr.OutputError, match=r"fragments/1 cannot be used: it does not follow.*overwrite"):
        write("a.arrow", 0)
    assert not (tmp_path / "a.arrow").exists()


@pytest.mark.parametrize("tasks", [1, 4])
@pytest.mark.parametrize("odd", [{}, {"day": datetime.datetime(2020, 1, 1, 5)}])
def test_a_row_that_does_not_fit_is_refused_wherever_the_tasks_begin(tmp_path, tasks, odd):
    rows = [{"day": datetime.date(2020, 1, 1)}] * 3 + [odd]
    with pytest.raises(hr.InputError, match=r"columns|with map"):
        hr.items(rows).write(tmp_path / "x.arrow", tasks=tasks)


@pytest.mark.parametrize("tasks", [1, 4])
def test_times_with_and_without_a_zone_are_not_mixed_wherever_the_tasks_begin(tmp_path, tasks):
    rows = [{"at": datetime.datetime(2020, 1, 1, tzinfo=zone)} for zone in (None, None, None, datetime.UTC)]
    with pytest.raises(hr.InputError, match="with map"):
        hr.items(rows).write(tmp_path / "x.arrow", tasks=tasks)


def test_shards_are_about_the_size_that_was_asked_for_however_few_the_tasks(tmp_path):
    hr.records(pa.table({"n": range(10_000)})).write(tmp_path / "{shard}.arrow", shard_size="20kB", tasks=1)
    assert [read(path).num_rows for path in sorted(tmp_path.glob("0*"))] == pytest.approx([2500] * 4 + [0], abs=60)


def test_a_damaged_fragment_is_named_and_never_joined(tmp_path):
    pipeline, path = hr.items(range(40)), tmp_path / "x.arrow"
    pipeline.write(path, part=(0, 2), tasks=4)
    (fragment := fragments_of(path) / "1").write_bytes(fragment.read_bytes()[:-20])
    with pytest.raises(hr.OutputError, match=r"fragments/1 cannot be used.*overwrite"):
        pipeline.write(path, tasks=4)
    assert not path.exists()
    pipeline.write(path, overwrite=True)
    assert read(path)["value"].to_pylist() == list(range(40))


def test_tasks_are_part_of_the_job_and_too_few_for_the_parts_is_said(tmp_path):
    pipeline, path = hr.items(range(40)), tmp_path / "x.arrow"
    assert any("too few for 3 parts" in note for note in pipeline.write(path, part=(1, 3), tasks=2).notes)
    with pytest.raises(hr.OutputError, match="its tasks changed"):
        pipeline.write(path, tasks=5)
    with pytest.raises(hr.UsageError, match="tasks is 0"):
        pipeline.write(path, tasks=0)


def test_a_plain_copy_has_the_tasks_that_were_asked_for(tmp_path):
    assert hr.records(tokens(800)).write(path := tmp_path / "x.arrow", tasks=8).done == 8
    assert read(path).to_pylist() == tokens(800).to_pylist()


@pytest.mark.parametrize("name", ["pieces", "batches of pieces", "mix"])
def test_a_section_has_the_same_values_whichever_others_are_read(tmp_path, name):
    logical_plan = STEPS[name](hr.records(save(tokens(200), tmp_path / "in", "parquet", rows=30)))._logical_plan
    stream, grid, states = (
        PhysicalPlan(logical_plan, Options(), Shape("arrow", True, True)),
        grid_of(logical_plan, 9),
        {},
    )

    def values_of(numbers):
        sections, found = Sections(stream, stream.node, grid, states.get if logical_plan.sequential() else None), {}
        sections.expect(numbers)
        with contextlib.closing(stream.node), contextlib.closing(sections):
            for number in numbers:
                sections.begin(number)
                found[number] = repr(sections.take(1000))
                states.setdefault(number, json.loads(json.dumps(sections.state())))
        return found

    whole, some = values_of(range(9)), [2, 5, 6, 8, 1, 3]
    assert len({*whole.values()}) == 9
    assert values_of(some) == {number: whole[number] for number in some}
