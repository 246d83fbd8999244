"""The protocols that formats build on, through a sink that knows nothing of recordings."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass

import pytest

import headrace as hr
from headrace.checkpoint import leases
from headrace.checkpoint.inputs import InputFiles
from headrace.checkpoint.journal import JobSpec, Journal
from headrace.checkpoint.output import Output
from headrace.checkpoint.progress import read_progress, record_tasks
from headrace.checkpoint.sink import Sink, Stored
from headrace.checkpoint.staging import Staging
from headrace.checkpoint.write_job import WriteJob
from headrace.checkpoint.writing import Outputs
from headrace.engine.options import Options
from headrace.engine.plan import EndOfSource, Stage, Task, Work
from headrace.engine.reports.report import ReportRecorder
from headrace.engine.trace import Trace
from headrace.system.process import pid_space, start_mark

FINGERPRINT = {"input": "a"}


class Lines(Sink):
    """A format with no fixed offsets: fragments, which `commit` joins."""

    def __init__(self, path):
        self.path, self.written = path, []

    def stored(self):
        return Stored(FINGERPRINT, {})

    def write(self, key, value):
        self.written.append(key)
        (self.folder / f"fragment {key} {value}").write_text(f"{value}\n")
        return {"lines": 1}

    def commit(self, stored):
        fragments = sorted(self.folder.glob("fragment *"))
        (self.folder / self.path.name).write_text("".join(path.read_text() for path in fragments))


@dataclass
class EndlessPlan:
    length = None

    def task(self, position, span):
        return Task(f"{position:03}", position)


def read_until_twenty(position):
    if position >= 20:
        raise EndOfSource
    return position


def write(paths, fan_out, **options):
    stages = [
        Stage("read", read_until_twenty, executor="thread"),
        Stage("split", fan_out, "flat_map", executor="thread"),
    ]
    trace, options = Trace(), Options(**options)
    outputs = [Output(Lines(path), JobSpec(FINGERPRINT, None), options, trace) for path in paths]
    for output in outputs:
        output.check(InputFiles())
    WriteJob(Outputs(outputs, Work(EndlessPlan(), stages), options, trace), options, trace).run()
    return outputs


def three_pieces(position):
    return [(f"{position:03}", f"{position}{letter}") for letter in "abc"]


EXPECTED = "".join(f"{position}{letter}\n" for position in range(20) for letter in "abc")


def test_a_source_of_unknown_length_fans_out_into_several_sinks_in_one_pass(tmp_path):
    outputs = write([tmp_path / "one", tmp_path / "two"], three_pieces)
    assert [output.path.read_text() for output in outputs] == [EXPECTED, EXPECTED]
    assert outputs[0].counts == {"lines": 60}
    assert sorted(os.listdir(tmp_path)) == ["one", "two"]


def test_each_sink_resumes_from_its_own_journal(tmp_path):
    with pytest.warns(hr.HeadraceWarning, match="not finished"):
        write([tmp_path / "one"], lambda position: three_pieces(position) if position != 7 else 1 / 0, on_error="skip")
    one, two = write([tmp_path / "one", tmp_path / "two"], three_pieces)
    assert (set(one.sink.written), len(two.sink.written)) == ({"007"}, 60)
    assert one.path.read_text() == two.path.read_text() == EXPECTED


def test_a_file_that_appears_between_sealing_and_publishing_is_not_replaced(tmp_path):
    staging = Staging(tmp_path / "out")
    staging.files.mkdir(parents=True)
    (staging.files / "out").write_text("ours")
    staging.seal(["out"], durable=False)
    (tmp_path / "out").write_text("precious")
    with pytest.raises(hr.OutputError, match="has appeared"):
        staging.publish(durable=False)
    assert (tmp_path / "out").read_text() == "precious"


def test_the_first_result_of_a_fitting_pass_stands_for_all_attempts(tmp_path):
    for value in (328350, 1):
        Journal(tmp_path).keep_fitted("power", value)
    assert [Journal(tmp_path).fitted(name) for name in ("power", "other")] == [328350, None]


def test_attempts_on_several_machines_merge_and_a_torn_line_is_only_redone(tmp_path):
    attempts = [Journal(tmp_path) for _ in range(3)]
    for journal, key in zip(attempts, "abc", strict=True):
        journal.open(FINGERPRINT if key != "c" else {"input": "other"}, durable=True)
        record_tasks(journal, {key: {"clipped": 1}})
        record_tasks(journal, {key * 2: {}})
        journal.close()
    log = tmp_path / f"done-{attempts[1].attempt}.jsonl"
    log.write_bytes(log.read_bytes().rstrip()[:-1] + bytes(50))
    assert read_progress(Journal(tmp_path), FINGERPRINT).done == {"a": {"clipped": 1}, "aa": {}, "b": {"clipped": 1}}


def test_only_overlapping_parts_exclude_each_other(tmp_path):
    first = leases.Lease(tmp_path, "first", (0, 2), tmp_path)
    second = leases.Lease(tmp_path, "second", (2, 3), tmp_path)
    with pytest.raises(hr.OutputError, match="Another run"):
        leases.Lease(tmp_path, "third", (1, 3), tmp_path)
    first.release()
    third = leases.Lease(tmp_path, "third", (1, 3), tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    second.release()
    third.release()


def test_a_dead_owner_here_is_replaced_at_once_and_one_elsewhere_when_its_lease_ends(tmp_path):
    def leave_claim(space, pid, start):
        owner = leases.Owner(socket.gethostname(), space, pid, start, leases.WHOLE)
        (tmp_path / "owner-old.json").write_bytes(leases.CLAIM.encode(owner._asdict()))

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        start = start_mark(process.pid)
        process.kill()
    for pid in (process.pid, os.getpid()):  # Gone, and its id given to another.
        leave_claim(pid_space(), pid, start)
        leases.Lease(tmp_path, "new", leases.WHOLE, tmp_path).release()
    leave_claim("another machine", process.pid, start)
    with pytest.raises(hr.OutputError, match="its claim ends within"):
        leases.Lease(tmp_path, "new", leases.WHOLE, tmp_path)
    os.utime(tmp_path / "owner-old.json", (0, 0))
    claim = leases.Lease(tmp_path, "new", leases.WHOLE, tmp_path)
    assert os.listdir(tmp_path) == ["owner-new.json"]
    claim.release()


def test_a_task_is_journalled_only_after_its_bytes_are_synced(tmp_path):
    class Unsyncable(Lines):
        def flush(self):
            raise OSError(5, "Input/output error")

    trace = Trace()
    recorder, output = (
        ReportRecorder(trace),
        Output(Unsyncable(tmp_path / "out"), JobSpec(FINGERPRINT, None), Options(), trace),
    )
    work = Work(EndlessPlan(), [Stage("read", read_until_twenty), Stage("split", three_pieces, "flat_map")])
    with pytest.raises(hr.OutputError, match="Input/output error"):
        WriteJob(Outputs([output], work, Options(), trace), Options(), trace).run()
    assert (recorder.report().done > 0, output.done, os.listdir(tmp_path)) == (True, {}, [])
