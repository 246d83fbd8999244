"""Running `write_each` again: after a change, a failure or a kill."""

import dataclasses
import json
import os
import random
import shutil
import sys
import time

import pytest

import headrace as hr
from headrace.checkpoint import journal
from headrace.storage.documents import encoded
from tests.filesets.stages import log, logged, made, outputs, read, save, wait_for
from tests.support import headrace, started


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a job over four files, and gives those that were read."""
    monkeypatch.chdir(tmp_path)
    made(tmp_path / "in", "abcd")

    def noting(path):
        log("calls", name=path.name)
        return read(path)

    def run(then=lambda pipeline: pipeline, template="out/{stem}", saver=save, source="in", **options):
        run.report = then(hr.files(source).map(noting, executor="inline")).write_each(template, saver, **options)
        return "".join(sorted(each["name"] for each in logged("calls", clear=True)))

    return run


def mapping(function, **arguments):
    return lambda pipeline: pipeline.map(function, executor="inline", **arguments)


def test_a_rerun_does_only_what_is_new_changed_gone_or_cut(run, tmp_path):
    assert (run(), run(), run.report.done, run.report.reused) == ("abcd", "", 0, 4)
    made(tmp_path / "in", "0")
    (tmp_path / "in/a").write_text("changed")
    (tmp_path / "out/b").unlink()
    (tmp_path / "out/c").write_text("")
    assert (run(), run.report.done, run.report.reused, run()) == ("0abc", 4, 1, "")
    assert outputs(tmp_path / "out") == outputs(tmp_path / "in")
    assert (run(overwrite=True), run()) == ("0abcd", "")


def test_moving_inputs_and_outputs_changes_nothing_but_a_swap_that_keeps_size_and_time_does(run, tmp_path):
    run()
    shutil.copytree("in", "copy")
    os.rename("out", "moved")
    assert run(source="copy", template="moved/{stem}") == ""
    before = os.stat("copy/a")
    (tmp_path / "copy/new").write_text("A")
    os.utime("copy/new", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("copy/new", "copy/a")
    assert run(source="copy", template="moved/{stem}") == "a"


def test_other_code_redoes_every_item_and_other_resources_none(run, tmp_path):
    def adding(suffix):
        return lambda value: value + suffix

    assert (run(mapping(adding(b"1"))), run(mapping(adding(b"1"), cpus=1, name="other"), cpus=1)) == ("abcd", "")
    assert (run(mapping(adding(b"2"))), outputs(tmp_path / "out")["a"]) == ("abcd", b"a2")
    assert "a value that it reads, has changed" in str(run.report)
    assert run(mapping(adding(b"2")), saver=lambda value, path: path.write_bytes(value * 2)) == "abcd"
    assert [run(mapping(adding(suffix), version=v)) for suffix, v in ((b"3", "1"), (b"4", "1"), (b"4", "2"))] == [
        "abcd",
        "",
        "abcd",
    ]
    assert len(list(tmp_path.glob("out/.headrace/*/items-*"))) <= 2  # Logs that say nothing any more are removed.


def test_random_numbers_are_the_loaders_even_after_a_new_file_shifts_the_rest(run, tmp_path):
    then = mapping(lambda value, rng: rng.bytes(4), rng=True)
    run(then)
    made(tmp_path / "in", ["b2"])
    assert run(then) == "b2cd"
    assert [content for _, content in sorted(outputs(tmp_path / "out").items())] == list(then(hr.files("in").map(read)))


def test_outputs_that_an_item_no_longer_makes_are_removed(run, tmp_path):
    def cut(pipeline):
        return pipeline.flat_map(lambda value: [bytes([byte]) for byte in value], executor="inline")

    for content, expected in (("xyz", ["a-0", "a-1", "a-2"]), ("x", ["a-0"]), ("", [])):
        (tmp_path / "in/a").write_text(content)
        run(cut, "out/{stem}-{piece}")
        assert sorted(outputs(tmp_path / "out")) == [*expected, "b-0", "c-0", "d-0"]
    assert run(cut, "out/{stem}-{piece}") == ""


def test_plain_items_are_known_by_their_values_and_by_the_files_that_they_name(tmp_path):
    class Rows:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"n": numbers[index], "mask": tmp_path / "in" / "abc"[index]}

    def done():
        pipeline = hr.items(Rows()).map(lambda row: read(row["mask"]) * row["n"], executor="inline")
        return pipeline.write_each(tmp_path / "out/{index}", save).done

    numbers, _ = [1, 1, 1], made(tmp_path / "in", "abc")
    assert (done(), done()) == (3, 0)
    numbers[0] = 2
    (tmp_path / "in/c").write_text("new")
    assert (done(), outputs(tmp_path / "out")) == (2, {"0": b"aa", "1": b"b", "2": b"new"})


def test_failures_are_recorded_listed_and_alone_retried(run, tmp_path):
    def fragile(value):
        if os.path.exists("broken") and value in b"bd":
            raise ValueError(f"bad tile {value}")
        return value

    (tmp_path / "broken").touch()
    with pytest.warns(hr.HeadraceWarning, match="Skipped 2 items"):
        run(mapping(fragile), on_error="skip")
    assert [(str(each.item), each.stage) for each in run.report.failures] == [("in/b", "fragile"), ("in/d", "fragile")]
    text = headrace("status", "out", "--tracebacks").stdout
    assert "not finished: 2 of 4 items done, and 2 failed" in text
    assert "in/d in fragile: ValueError: bad tile b'd'" in text
    assert 'raise ValueError(f"bad tile' in text
    (tmp_path / "broken").unlink()
    (tmp_path / "in/d").unlink()
    assert run(mapping(fragile)) == "b"
    status = json.loads(headrace("status", "out/{stem}", "--json").stdout)
    assert (status["state"], status["done"], status["tasks"], status["failures"]) == ("finished", 3, 3, [])


def test_the_first_failure_stops_the_run_by_name_and_what_was_finished_is_kept(run, tmp_path):
    journals = "out/.headrace/*/items-*"

    def fragile(value):
        if value == b"d" and os.path.exists("broken"):
            wait_for(lambda: sum(log.read_text().count('"done"') for log in tmp_path.glob(journals)) == 3)
            raise ValueError("bad tile")
        return value

    (tmp_path / "broken").touch()
    then = lambda pipeline: pipeline.map(fragile, executor="process")  # noqa: E731
    with pytest.raises(hr.StageError, match="Stage fragile failed on item in/d: ValueError") as caught:
        run(then, cpus=2)
    assert isinstance(caught.value.__cause__, ValueError)
    (tmp_path / "broken").unlink()
    logged("calls", clear=True)
    assert run(then) == "d"


def test_a_damaged_journal_costs_only_work(run, tmp_path):
    run()
    (file,) = tmp_path.glob("out/.headrace/*/items-*")
    victim, lines = made(tmp_path, ["victim"]) / "victim", file.read_bytes().splitlines()
    kept = [line[:-9] if b'"key":"b","done"' in line else line for line in lines]
    stray = encoded({"key": "c", "begun": ["../victim", str(victim)]})
    file.write_bytes(b"\r\n".join([*kept, stray, b"[]", b"\0\xff"]))
    assert (run(), victim.exists(), outputs(tmp_path / "out")) == ("bc", True, outputs(tmp_path / "in"))
    file.write_text('{"format": "headrace-items-log", "version": 2}')
    with pytest.raises(hr.InputError, match="Upgrade"):
        run()


def test_unsynced_work_of_a_killed_run_is_not_trusted_after_a_restart(run, tmp_path, monkeypatch):
    run(durable=False)
    (file,) = tmp_path.glob("out/.headrace/*/items-*")
    with monkeypatch.context() as patch:
        patch.setattr(journal, "boot_id", lambda: "later")
        assert run() == ""
    file.write_text("".join(line for line in file.read_text().splitlines(True) if '"closed"' not in line))
    assert run() == ""
    monkeypatch.setattr(journal, "boot_id", lambda: "later")
    assert (run(), "never synced" in str(run.report)) == ("abcd", True)


JOB = """
import sys, time, headrace as hr
def cut(path):
    return [path.read_bytes() * 20_000 + bytes([piece]) for piece in range(3)]
def on_gpu(tile, salt=sys.argv[3].encode()):
    time.sleep(0.003)
    return tile + salt
def save(tile, path):
    with open(path, "wb", buffering=0) as file:
        file.write(tile[:100])
        time.sleep(0.003)
        file.write(tile[100:])
hr.files(sys.argv[1]).flat_map(cut).map(on_gpu, gpus=1).write_each(sys.argv[2] + "/{stem}-{piece}.bin", save, gpus=1)
"""


def test_killing_the_run_at_random_moments_ends_in_the_files_of_an_unbroken_run(tmp_path):
    names, out, chance = [f"{number:02}" for number in range(40)], tmp_path / "out", random.Random(0)
    (tmp_path / "job.py").write_text(JOB)
    command = (sys.executable, tmp_path / "job.py", made(tmp_path / "in", names), out)

    def expected(salt):
        return {f"{name}-{at}.bin": name.encode() * 20_000 + bytes([at]) + salt for name in names for at in range(3)}

    old, new = expected(b"old"), expected(b"new")
    for salt in ("old", "old", "new", "old", "new", "new"):  # Of one size, so only the journal tells them apart.
        logs = set(out.glob(".headrace/*/items-*"))
        with started(*command, salt) as job:
            wait_for(lambda logs=logs: set(out.glob(".headrace/*/items-*")) - logs or job.poll() is not None)
            time.sleep(chance.uniform(0, 0.12))
        assert all(content in (old[name], new[name]) for name, content in outputs(out).items())
    with started(*command, "new") as job:
        assert (job.wait(), outputs(out) == new) == (0, True), job.stderr.read()
    assert not list(out.glob(".headrace/*/staging-*"))


def test_an_edit_to_any_special_method_of_a_class_in_use_redoes_the_items(tmp_path):
    def run(times):
        @dataclasses.dataclass
        class Tile:
            name: bytes

            def __post_init__(self):
                self.name *= times

        pipeline = hr.items([b"a"]).map(lambda name: Tile(name).name, executor="inline")
        return pipeline.write_each(tmp_path / "{index}", lambda value, path: path.write_bytes(value)).done

    assert [run(1), run(1), run(2)] == [1, 0, 1]
    assert (tmp_path / "0").read_bytes() == b"aa"
