"""One case: a random job is finished or interrupted, one thing changes or none does, and the job is run again.

The rerun must refuse or give what a fresh run gives. With no change, it may neither refuse nor do anything twice.
"""

import contextlib
import importlib
import json
import os
import random
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

from tests.campaign.forks import in_fork
from tests.campaign.ingredients import DISTRACTIONS, INGREDIENTS

_SCRIPT = """\
import argparse, collections, concurrent.futures, dataclasses, enum, functools, io, json, logging, os, re, sqlite3
import struct, subprocess, sys, tempfile, threading, time, types
from pathlib import Path
import h5py, numpy as np, pyarrow.parquet as pq, tqdm
import headrace as hr
sys.path[:0] = [os.getcwd(), os.path.abspath("site-packages")]
QUERY, OUTPUT = "select x from t", {output!r}
{remark}
{setup}

def on_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()

def work(item):
    number, text = {read}
    if number == {stop} and os.environ["SLURM_JOB_ID"] == "1":
        raise TimeoutError("The first job runs out of time.")
    with open("calls.log", "a") as calls:
        print(number, file=calls)
    {distractions}
    return " ".join(map(str, [text, {values}]))

def save(value, path):
    path.write_text(value)

def run(output, **options):
    try:
        report = {source}.map(work, executor={executor!r}).{write}, cpus={cpus}, progress=False, **options)
        ending = {{"reused": report.reused, "finished": report.finished}}
    except hr.HeadraceError as error:
        ending = {{"error": type(error).__name__, "message": str(error)}}
    Path("ending.json").write_text(json.dumps(ending))

if __name__ == "__main__":
    run(sys.argv[1], overwrite="overwrite" in sys.argv)
"""
_FILE = "int(Path({0}).stem), Path({0}).read_text()"
_SOURCES = {  # The pipeline, and how its function gets an item's number and text.
    "values": ("hr.items({rows})", "item"),
    "files": ("hr.files('in/*.txt')", _FILE.format("item")),
    "names": ("hr.items({names})", _FILE.format("item")),
    "paths in dicts": ("hr.items([{{'path': Path(name)}} for name in {names}])", _FILE.format("item['path']")),
    "numbered files": ("hr.items(range({count}))", "item, Path(f'in/{item:03}.txt').read_text()"),
    "records": ("hr.records('rows.jsonl', cache='memory')", "item['number'], item['text']"),
}
_IMPORTED_ONCE = (  # Or else each fork would.
    *(f"headrace.{name}" for name in ("api.files", "api.records", "filesets.job", "tables.writing")),
    *("tqdm", "importlib.metadata", "pyarrow.json", "pyarrow.compute", "pyarrow.dataset", "pandas"),
)
_HARMLESS = ("nothing", "a comment", "an unrelated file", "an unrelated variable", "a line in the log")


class Reruns:
    def __init__(self, root):
        self._folder, self.tally = root / "job", Counter()
        for module in _IMPORTED_ONCE:
            importlib.import_module(module)

    def case(self, seed, say):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        with contextlib.chdir(self._folder), mock.patch.dict(os.environ):
            job = _RandomJob(draw := random.Random(seed))
            say(str(job))
            self._case(job, draw, say)

    def _case(self, job, draw, say):
        first = job.run(job_id=1 if job.is_interrupted else 2)
        assert first.get("error") == ("StageError" if job.is_interrupted else None), f"The first run gave {first}."
        kept = job.stored()
        change = draw.choice([*job.settings, "an input"] if draw.random() < 0.55 else _HARMLESS)
        job.change(change, draw)
        anew = draw.random() < 0.04  # A new interpreter costs as much as ten cases.
        say(f"It changes {change}, and runs again{' in a new interpreter' * anew}.")
        again = job.run(job_id=3, anew=anew)
        say(f"That gave {again}, and made {len(job.calls())} calls.")
        unidentified = not all(INGREDIENTS[kind].is_identified for kind in job.settings)
        if refused := "error" in again:
            assert "overwrite" in again["message"], "It offers no way out."
            assert change not in _HARMLESS or unidentified, "That is a false alarm."
            assert job.stored() == kept, "It was refused after it had begun."
            assert job.run("overwrite", job_id=4).get("finished"), "It cannot be overwritten."
        elif change in _HARMLESS and not unidentified and not job.must_start_over():
            job.check_nothing_was_redone(kept, again["reused"])
        assert job.results(job.output) == job.expected(), "Its results are not those of the present job."
        if change not in _HARMLESS:
            assert job.run(job_id=5, output=f"fresh-{job.output}").get("finished")
            assert job.results(f"fresh-{job.output}") == job.results(job.output), "A fresh run gives other results."
        outcome = "were refused" if refused else "went on" if change in _HARMLESS else "were done again"
        outcome += ", for a value that cannot be identified" * (refused and unidentified)
        self.tally.update(
            [
                f"with {'no change' if change in _HARMLESS else 'a change'} {outcome}",
                f"cases of {'an interrupted' if job.is_interrupted else 'a finished'} {job.method}",
            ]
        )


class _RandomJob:
    def __init__(self, draw):
        self.method, self._source = draw.choice(["write", "write_each"]), draw.choice(list(_SOURCES))
        self.output = "out.parquet" if self.method == "write" else "out"
        self.settings = {kind: draw.randint(1, 8) for kind in draw.sample(list(INGREDIENTS), draw.randint(1, 4))}
        self.is_interrupted = draw.random() < 0.5
        self._distractions = draw.sample(list(DISTRACTIONS), draw.randint(0, 3))
        self._executor, self._cpus = draw.choice(["inline"] * 6 + ["auto"]), draw.choice([1, 2])
        self._texts = [f"text{draw.randint(10, 99)}" for _ in range(draw.randint(6, 12))]
        self._stop, self._remark = draw.randrange(len(self._texts) // 2, len(self._texts)), ""
        self._names = {kind: f"thing{number}" for number, kind in enumerate(self.settings)}
        for kind, setting in self.settings.items():
            INGREDIENTS[kind].store(self._names[kind], setting)
        self._store_inputs(range(len(self._texts)))

    def __str__(self):
        return (
            f"{self.method} of {len(self._texts)} {self._source}, {self._executor} on {self._cpus} CPUs, with "
            f"{', '.join([*self.settings, *self._distractions])}{f'; stopped at {self._stop}' * self.is_interrupted}"
        )

    def change(self, what, draw):
        if what in self.settings:
            self.settings[what] += 1
            INGREDIENTS[what].store(self._names[what], self.settings[what])
        elif what == "an input":
            self._texts[number := draw.randrange(len(self._texts))] = "other!"
            self._store_inputs([number])
        elif what == "a comment":
            self._remark = "# A remark,\n# which moves every line."
        elif what == "an unrelated variable":
            os.environ["UNRELATED"] = "1"
        elif what != "nothing":
            with open("job.log" if what == "a line in the log" else "unrelated.txt", "a") as file:
                file.write("More words.\n")

    def run(self, *words, job_id, anew=False, output=None):
        """Runs the script as it now stands, as another job on another node, and returns how that ended."""
        Path("job.py").write_text(self._script())
        for name in ("calls.log", "ending.json"):
            Path(name).write_text("")
        os.environ |= {"SLURM_JOB_ID": str(job_id), "HOSTNAME": f"node{job_id}", "PYTHONDONTWRITEBYTECODE": "1"}
        command = ["job.py", output or self.output, *words]

        def script():
            sys.argv[:], sys.dont_write_bytecode = command, True
            runpy.run_path(os.path.abspath("job.py"), run_name="__main__")

        if anew:
            variables = os.environ | {"PYTHONHASHSEED": str(job_id)}
            ended = subprocess.run([sys.executable, *command], env=variables, capture_output=True, text=True)
            assert not ended.returncode, ended.stderr
        else:
            assert (ending := in_fork(script)).returned, str(ending)
        return json.loads(Path("ending.json").read_text())

    def must_start_over(self):
        return self.is_interrupted and any(INGREDIENTS[kind].has_state for kind in self.settings)

    def calls(self):
        return [int(line) for line in Path("calls.log").read_text().split()]

    def expected(self):
        return [" ".join(map(str, [text, *self.settings.values()])) for text in self._texts]

    def results(self, output):
        if self.method == "write":
            return pq.read_table(output)["value"].to_pylist()
        return [Path(output, f"{number}.txt").read_text() for number in range(len(self._texts))]

    def stored(self):
        """Returns the numbers of the items, or of the tasks, whose results are on record."""
        if self.method == "write_each":
            return {int(path.stem) for path in Path(self.output).glob("*.txt")}
        journals = (path.read_text().splitlines() for path in Path().glob(f".{self.output}*/**/done-*.jsonl"))
        return {task for lines in journals for line in lines[1:] for task in json.loads(line).get("tasks", ())}

    def check_nothing_was_redone(self, kept, reused):
        assert self.is_interrupted or not self.calls(), "A finished job was done again."
        assert reused >= len(kept), f"Only {reused} of {len(kept)} results were kept."
        assert self.method == "write" or not kept.intersection(self.calls()), "Finished items were done again."

    def _store_inputs(self, numbers):
        Path("in").mkdir(exist_ok=True)
        for number in numbers:
            Path(f"in/{number:03}.txt").write_text(self._texts[number])
        rows = (json.dumps({"number": number, "text": text}) for number, text in enumerate(self._texts))
        Path("rows.jsonl").write_text("\n".join(rows))

    def _script(self):
        def filled(text, kind):
            return text.replace("$", self._names[kind]).replace("@", str(self.settings[kind]))

        source, read = _SOURCES[self._source]
        names = [f"in/{number:03}.txt" for number in range(len(self._texts))]
        setups = [filled(INGREDIENTS[kind].setup, kind) for kind in self.settings]
        return _SCRIPT.format(
            output=self.output,
            remark=self._remark,
            setup="\n".join([*setups, *(DISTRACTIONS[kind][0] for kind in self._distractions)]),
            read=read,
            stop=self._stop,
            distractions="\n    ".join(DISTRACTIONS[kind][1] for kind in self._distractions),
            values=", ".join(filled(INGREDIENTS[kind].value, kind) for kind in self.settings),
            source=source.format(rows=list(enumerate(self._texts)), names=names, count=len(names)),
            executor=self._executor,
            write="write(output, tasks=4" if self.method == "write" else "write_each(output + '/{index}.txt', save",
            cpus=self._cpus,
        )
