"""CSV and JSON Lines: a first epoch of Arrow batches from a new file, in order, against pyarrow reading it whole."""

import csv
import functools
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.json

import headrace as hr
from benchmarks.rows import Comparison, Figure, Group, agree, seconds_of

group = Group("Text")
FILES = {
    "prose.csv": "CSV of prose",
    "numbers.csv": "CSV of numbers",
    "prose.jsonl": "JSON Lines of prose",
    "numbers.jsonl": "JSON Lines of numbers",
    "prose.jsonl.gz": "JSON Lines of prose, gzipped",
}


@functools.cache
def make_files(bench):
    folder, size = bench.folder, bench.size(600, 1) * 10**6
    os.environ["HEADRACE_CACHE_DIR"] = str(folder)  # For the indexes.
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)] + ["so,", '"é"', "\n"] * 40
    makers = {
        "prose": lambda n: {"id": n, "label": n % 5, "text": " ".join(rng.choices(words, k=rng.randint(20, 200)))},
        "numbers": lambda n: {"id": n, **{f"x{i}": round(rng.gauss(0, 100), 4) for i in range(12)}},
    }
    for name, make in makers.items():
        rows = [make(n) for n in range(bench.size(4000, 400))]
        body = "".join(json.dumps(row) + "\n" for row in rows)
        repeats = max(1, size // len(body))
        (folder / f"{name}.jsonl").write_text(body * repeats)
        with open(folder / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows * repeats)
    (folder / "prose.jsonl.gz").write_bytes(gzip.compress((folder / "prose.jsonl").read_bytes(), 1))


def by_pyarrow(path: Path) -> pa.Table:
    if ".jsonl" in path.suffixes:
        return pyarrow.json.read_json(path)
    return pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=path.stem == "prose"))


def by_headrace(path: Path) -> pa.Table:
    with hr.records(path).batch(4096).loader(format="arrow") as loader:
        return pa.Table.from_batches(iter(loader))


def read(name, bench):
    make_files(bench)
    path = bench.folder / name
    agree(by_headrace(path).equals(by_pyarrow(path)))
    contenders = {"ours": lambda: seconds_of(by_headrace, path), "pyarrow": lambda: seconds_of(by_pyarrow, path)}
    ours, theirs = bench.interleave(contenders, 5).values()
    indexing = seconds_of(lambda: len(hr.records(path).loader()))
    note = f"{path.stat().st_size / 1e6:.0f} MB; an index for a shuffle takes {indexing:.1f} s"
    return Comparison(ours, theirs, "pyarrow", ("the parser alone", theirs), note=note)


for name, title in FILES.items():
    details = {"name": name.replace(".", "-"), "at_least": 0.9, "aim": 1.2, "seconds": 35, "needs": ["pyarrow"]}
    group.row(title, **details)(functools.partial(read, name))

FIRST_BATCH = """
import sys, time
started = time.perf_counter()
import headrace as hr
records, imported = hr.records, time.perf_counter()
next(iter(records(sys.argv[1]).batch(256)))
print(time.perf_counter() - started, imported - started)
"""


@group.check("The first batch of 10 GB of JSON Lines, in a new process", target="under 1 s", seconds=4)
def start(bench):
    """The shards are links to one file. No index has been kept for their names."""
    make_files(bench)
    (folder := bench.folder / "corpus").mkdir()
    for number in range(bench.size(17, 3)):
        os.link(bench.folder / "prose.jsonl", folder / f"{number:02}.jsonl")
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_BATCH, folder]) for _ in range(bench.size(5, 1))]
    seconds, importing = (statistics.median(map(float, each)) for each in zip(*map(bytes.split, runs), strict=True))
    return Figure(f"{seconds:.2f} s, of which importing takes {importing:.2f} s", seconds < 1)
