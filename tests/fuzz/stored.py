"""What Headrace stores, starting from the compatibility fixtures.

Damage must never change a result. With its checksum made anew, a document may well say something else, and must only
never crash its reader.
"""

import argparse
import contextlib
import io
import json
import os
import shutil

import numpy as np
import pyarrow as pa

import headrace as hr
from headrace.cli import status
from headrace.storage.documents import decoded, encoded
from tests.compatibility import jobs
from tests.compatibility.make import FIXTURES, unpacked
from tests.fuzz.harness import fresh, refusal, target
from tests.fuzz.mutations import spoilt_bytes, spoilt_json, spoilt_json_lines, spoilt_value

LATEST = max((path.name for path in FIXTURES.iterdir()), key=int)
OPTIONS = {**jobs.OPTIONS, "durable": False}


def _forged(content, rng):
    lines = content.split(b"\n")
    at = rng.choice([at for at, line in enumerate(lines) if line.strip()])
    fields = spoilt_value(decoded(lines[at]), rng)
    lines[at] = encoded(fields) if isinstance(fields, dict) else json.dumps(fields).encode()
    return b"\n".join(lines)


def _rerun(folder, name, documents, write, check):
    """Spoils one of an output's documents, asks for its status, and runs its job again."""
    sound = unpacked(LATEST, folder / "sound")

    def case(rng):
        here = fresh(folder / "here")
        for path in sound.glob(f"*{name}*"):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, here / path.name)
        path = rng.choice(sorted(here.glob(rng.choice(documents))))
        content, then = path.read_bytes(), path.stat()
        is_lines = content.startswith(b"{") and b'"crc"' in content
        is_whole = not is_lines and content.startswith(b"{")
        spoil = rng.choice([_forged, spoilt_json_lines]) if is_lines else spoilt_json if is_whole else spoilt_bytes
        # Its blanks would draw most of the damage.
        path.write_bytes(spoil(content.rstrip(b" ") if is_lines else content, rng))
        os.utime(path, (then.st_atime, then.st_mtime))
        with refusal(name), contextlib.redirect_stdout(io.StringIO()):
            status.run(argparse.Namespace(path=str(here / name), json=rng.random() < 0.5, tracebacks=True))
        with refusal(name):
            write(here / name)
            if spoil is not _forged:
                check(here / name)

    return case


@target(40)
def journal(folder):
    expected = jobs.long().read()

    def check(path):
        np.testing.assert_allclose(hr.recording(path).read(), expected, atol=1)

    documents = [f"*.partial/{name}" for name in ("job.json", "done-*", "owner-*", "fitted-*")]
    return _rerun(folder, "unfinished.bin", documents, lambda path: jobs.long().write(path, **OPTIONS), check)


@target(20)
def seal(folder):
    def check(path):
        np.testing.assert_array_equal(hr.recording(path).read(), jobs.SHORT[:, [0, 1, 3]])

    return _rerun(folder, "sealed.bin", ["*/sealed"], lambda path: jobs.short().write(path, **OPTIONS), check)


@target(15)
def fragments(folder):
    def check(path):
        assert pa.ipc.open_file(path).read_all()["value"].to_pylist() == list(range(300))

    def write(path):
        jobs.many_records().write(path, tasks=2, **OPTIONS)

    return _rerun(folder, "unfinished.arrow", ["*/files/.fragments/*", "*/done-*"], write, check)


@target(30)
def records_sidecar(folder):
    def check(path):
        assert list(hr.records(path)) == jobs.ROWS

    return _rerun(folder, "rows.parquet", [".*.json"], lambda path: jobs.records().write(path, **OPTIONS), check)


@target(40)
def ledger(folder):
    def write(path):
        jobs.items().write_each(path / "{index}.txt", jobs.save, **OPTIONS)

    def check(path):
        assert {each.name: each.read_text() for each in path.glob("*.txt")} == {f"{n}.txt": str(n) for n in range(4)}

    return _rerun(folder, "each", ["each/.headrace/*/job.json", *["each/.headrace/*/items-*"] * 3], write, check)


@target(200)
def loader_state(_):
    saved, pipelines = json.loads((FIXTURES / LATEST / "states.json").read_text()), jobs.pipelines()

    def case(rng):
        name = rng.choice(sorted(saved))
        with refusal("state"), pipelines[name].loader() as loader:
            loader.load_state_dict(spoilt_value(saved[name]["state"], rng))
            assert list(map(jobs.plain, loader)) == saved[name]["rest"]

    return case


@target(200)
def report(folder):
    content = (FIXTURES / LATEST / "report.json").read_bytes()

    def case(rng):
        with refusal("report"):
            opened = hr.Report.from_json(spoilt_json(content, rng))
            assert str(hr.Report.from_json(opened.to_json())) == str(opened)
            opened.save_html(folder / "page.html")

    return case
