"""Parts write one shared output, with no scheduler, and it is finished once."""

import contextlib
import json
import os
import signal
import sys

import pytest

import headrace as hr
from headrace.checkpoint import leases
from tests.cluster import jobs
from tests.support import ROOT, headrace, started, tree_bytes, wait_until

FORMATS = ["out.bin", "out.zarr", "out.cbin", "out"]


@pytest.fixture(scope="module")
def alone(made, tmp_path_factory):
    """Each format's bytes from one machine, and the number of tasks."""
    paths = {name: tmp_path_factory.mktemp("alone") / name for name in FORMATS}
    reports = {name: jobs.cleaned(made).write(path) for name, path in paths.items()}
    return {name: (tree_bytes(path), reports[name].done) for name, path in paths.items()}


def status(path):
    return json.loads(headrace("status", path, "--json").stdout)


@pytest.mark.parametrize("name", FORMATS)
def test_parts_in_any_order_give_the_bytes_of_one_machine_and_only_the_last_finishes(made, alone, tmp_path, name):
    (expected, tasks), done = alone[name], 0
    for i in (2, 0, 1):
        assert not (tmp_path / name).exists()
        report = jobs.cleaned(made).write(tmp_path / name, part=(i, 3))
        done += report.done
        assert (report.finished, f"Part {i}/3 has ended" in report.summary) == (i == 1, i != 1)
    assert (tree_bytes(tmp_path / name), done) == (expected, tasks)
    assert jobs.cleaned(made).write(tmp_path / name, part=(0, 2)).done == 0


AT_ONCE = """
import sys, pathlib
from tests.cluster import jobs
from headrace.checkpoint.staging import Staging
inputs, out, i, n = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
job, seal = jobs.cleaned(inputs), Staging.seal
job.read(0, 10)
Staging.seal = lambda *arguments, **options: (print("sealed", end=" "), seal(*arguments, **options))
print("ready", flush=True)
for line in sys.stdin:
    if line.strip() == "tiles":
        each = jobs.tiles(inputs).map(jobs.shout, executor="thread")
        print(each.write_each(out / "tiles/{name}", jobs.save, part=(i, n)).done, flush=True)
    else:
        print(job.write(out / line.strip(), part=(i, n), progress=False).done, flush=True)
"""


def test_parts_that_start_and_end_together_seal_the_output_exactly_once(made, alone, tmp_path):
    with contextlib.ExitStack() as stack:
        command = sys.executable, "-c", AT_ONCE, made, tmp_path
        parts = [stack.enter_context(started(*command, i, 4, cwd=ROOT, stdin=-1, stderr=None)) for i in range(4)]
        assert [part.stdout.readline() for part in parts] == ["ready\n"] * 4

        def together(name):
            for part in parts:
                print(name, file=part.stdin, flush=True)
            lines = [part.stdout.readline().split() for part in parts]
            return sum("sealed" in line for line in lines), sum(int(line[-1]) for line in lines)

        for number, name in enumerate(FORMATS * 2):
            assert together(f"{number}/{name}") == (1, alone[name][1])
            assert tree_bytes(tmp_path / str(number) / name) == alone[name][0]
            assert not (tmp_path / str(number) / f"{name}.partial").exists()
        assert (together("tiles"), jobs.saved(tmp_path / "tiles")) == ((0, jobs.ITEMS), jobs.shouted())


@pytest.mark.parametrize("rerun", [[None], [(1, 2), (0, 2)], [(i, 50) for i in range(50)]])
def test_status_names_what_is_missing_and_a_rerun_with_another_n_does_only_that(made, alone, tmp_path, rerun):
    (expected, tasks), out = alone["out.bin"], tmp_path / "out.bin"
    done = sum(jobs.cleaned(made).write(out, part=(i, 5)).done for i in (0, 1, 3))
    gaps = [[2 * tasks // 5, 3 * tasks // 5 - 1], [4 * tasks // 5, tasks - 1]]
    assert status(out)["missing"] == {"tasks": gaps, "parts": [[2, 2], [4, 4]], "of": 5}
    assert "in parts 2, 4 of 5" in headrace("status", out).stdout
    assert sum(jobs.cleaned(made).write(out, part=part).done for part in rerun) == tasks - done
    assert tree_bytes(out) == expected


def test_parts_of_several_outputs_cover_each_even_when_one_is_finished_early(made, alone, tmp_path):
    both = {tmp_path / "short.bin": jobs.raw(made).slice(0, 10), tmp_path / "out.zarr": jobs.cleaned(made)}
    assert [hr.write_all(both, part=(i, 3)).finished for i in (2, 1, 0)] == [False, False, True]
    assert tree_bytes(tmp_path / "out.zarr") == alone["out.zarr"][0]
    assert (tmp_path / "short.bin").read_bytes() == (made / "x.bin").read_bytes()[: 10 * jobs.CHANNELS * 2]


def test_a_part_of_another_job_is_refused_and_harms_nothing(made, alone, tmp_path):
    jobs.cleaned(made).write(tmp_path / "out.bin", part=(0, 2))
    with pytest.raises(hr.OutputError, match="another job: its steps changed"):
        jobs.raw(made).write(tmp_path / "out.bin", part=(1, 2))
    jobs.cleaned(made).write(tmp_path / "out.bin", part=(1, 2))
    assert tree_bytes(tmp_path / "out.bin") == alone["out.bin"][0]


def test_parts_of_files_are_cut_without_the_outputs_that_their_pattern_matches(tmp_path):
    for name in "abcdef":
        (tmp_path / f"{name}.txt").write_text(name)
    reports = []
    for i in range(3):
        each = hr.files(tmp_path / "*.txt").map(jobs.shout, executor="inline")
        reports.append(each.write_each(tmp_path / "{stem}-loud.txt", jobs.save, part=(i, 3)))
        assert status(tmp_path)["missing"]["parts"] == ([[i + 1, 2]] if i < 2 else [])
    assert [(report.done, report.finished) for report in reports] == [(2, False), (2, False), (2, True)]
    assert "".join(path.read_text() for path in sorted(tmp_path.glob("*-loud.txt"))) == "ABCDEF"


@pytest.mark.parametrize("change", [lambda at: (at / "c.txt").write_text("cc"), lambda at: (at / "out/c").unlink()])
def test_no_part_says_finished_while_another_has_an_item_to_redo(tmp_path, change):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    each = hr.files(tmp_path / "*.txt").map(jobs.shout, executor="inline")
    each.write_each(tmp_path / "out/{stem}", jobs.save)
    change(tmp_path)
    reports = [each.write_each(tmp_path / "out/{stem}", jobs.save, part=(i, 3)) for i in range(3)]
    assert [(report.done, report.finished) for report in reports] == [(0, False), (0, False), (1, True)]


def test_a_part_with_no_items_does_not_take_the_job_for_finished(tmp_path):
    each = hr.items("ab").map(str.upper, executor="inline")
    reports = [each.write_each(tmp_path / "{index}", jobs.save, part=(i, 5)) for i in range(5)]
    assert [report.finished for report in reports] == [False] * 4 + [True]
    assert jobs.saved(tmp_path) == {"0": "A", "1": "B"}


HELD = """
import sys, pathlib
from tests.cluster import jobs
inputs, out = map(pathlib.Path, sys.argv[1:])
jobs.raw(inputs).map(jobs.Gate(out.parent / "gate", 3), version=1).write(out, part=(1, 2), cpus=1)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_living_part_keeps_out_only_those_that_overlap_it_and_a_dead_one_nobody(made, tmp_path, number):
    out, gate = tmp_path / "out.bin", jobs.Gate(tmp_path / "gate", 3).shut()
    job = jobs.raw(made).map(gate, version=1)
    with started(sys.executable, "-c", HELD, made, out, cwd=ROOT) as held:
        wait_until(lambda: gate.waiting() and status(out)["done"])
        for part in (None, (2, 3)):
            with pytest.raises(hr.OutputError, match=rf"process {held.pid} on .*part 1/2"):
                job.write(out, part=part)
        held.send_signal(number)
        gate.open()
        assert held.wait() == -number
    assert bool(list(tmp_path.glob("*.partial/owner-*"))) == (number == signal.SIGKILL)
    assert job.write(out).reused > 0
    assert out.read_bytes() == (made / "x.bin").read_bytes()


def test_a_run_that_has_lost_its_claim_does_not_tidy_away_its_successors_work(made, tmp_path):
    def taken_over(samples):
        for claim in staging.glob("owner-*"):
            claim.unlink(missing_ok=True)
        if staging.exists():
            raise KeyError
        return samples

    staging = tmp_path / "out.bin.partial"
    with pytest.raises(hr.StageError):
        jobs.raw(made).map(taken_over).write(tmp_path / "out.bin", cpus=1)
    assert (staging / "job.json").exists()


def test_a_part_waits_out_the_lease_of_one_that_died_on_another_machine(made, alone, tmp_path, monkeypatch):
    jobs.cleaned(made).write(tmp_path / "out.bin", part=(0, 2))
    claim = tmp_path / "out.bin.partial" / "owner-0.json"
    claim.write_bytes(leases.CLAIM.encode(leases.Owner("node7", "elsewhere", 1, None, (1, 2))._asdict()))
    wait = leases.Backoff.wait
    monkeypatch.setattr(leases.Backoff, "wait", lambda *given, **how: (wait(*given, **how), os.utime(claim, (0, 0))))
    with pytest.raises(hr.OutputError, match="node7"):
        jobs.cleaned(made).write(tmp_path / "out.bin")
    assert jobs.cleaned(made).write(tmp_path / "out.bin", part=(1, 2)).finished


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"part": (3, 3)}, "count from 0 to 2"),
        ({"part": (0, 0)}, "cannot be 0 parts"),
        ({"part": "1/2"}, r"Give \(i, n\)"),
        ({"part": (True, 2)}, r"Give \(i, n\)"),
        ({"part": (0, 2), "overwrite": True}, "discard the others' work"),
        ({"cluster": 4}, "Give a Dask client"),
    ],
)
def test_what_cannot_share_a_write_is_refused_before_anything_is_made(made, tmp_path, options, words):
    with pytest.raises(hr.UsageError, match=words):
        jobs.raw(made).write(tmp_path / "out.bin", **options)
    assert os.listdir(tmp_path) == []


def test_auto_is_the_arrays_task_and_elsewhere_the_whole_job(made, tmp_path, monkeypatch):
    report = jobs.raw(made).write(tmp_path / "whole.bin", part="auto")
    assert (report.finished, "no job array" in str(report)) == (True, True)
    for name, value in {"SGE_TASK_ID": 15, "SGE_TASK_FIRST": 5, "SGE_TASK_LAST": 35, "SGE_TASK_STEPSIZE": 10}.items():
        monkeypatch.setenv(name, str(value))
    report = jobs.raw(made).write(tmp_path / "out.bin", part="auto", durable=False)
    assert ("Part 1/4" in report.summary, "despite durable=False" in str(report)) == (True, True)
