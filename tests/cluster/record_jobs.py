"""Writes of records that tests run on one machine, in parts and on a cluster.

python -m tests.cluster.record_jobs INPUTS OUTPUTS PART PARTS CPUS
"""

import json
import os
import sys
import uuid
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from tests.tables.made import arrow_only, every_type, save, tokens

ROWS = 600


def odd_types():
    views = [[f"long enough to lie outside {n}"] * (n % 3) for n in range(41)]
    return arrow_only().append_column("views", pa.array(views, pa.list_(pa.string_view())))


def make_inputs(folder):
    save(tokens(ROWS), folder / "tokens", "parquet", rows=70)
    save(tokens(ROWS), folder / "tokens", "file", rows=70)
    save(every_type(), folder / "types", "stream")
    save(odd_types(), folder / "odd", "stream")


class Witness:
    """Each instance logs what it is called with, under a name that begins with $WITNESS."""

    def __init__(self):
        self.log = Path(f"{stem}.{uuid.uuid4()}" if (stem := os.environ.get("WITNESS")) else os.devnull)

    def __call__(self, number):
        with self.log.open("a") as log:
            print(number, file=log)
        return number


def late_types(n):
    return {"x": None if n < 300 else n if n < 500 else n / 4, "tags": [] if n < 590 else ["t"]}


def pieces(row, rng):
    return [{"id": row["id"], "draw": int(rng.integers(1 << 30))} for _ in range(row["id"] % 3)]


def fragile(n):
    return {"n": n, "share": 1000 // (n % 97)}


def sums(batch):
    return {"n": batch["n"], "of batch": [int(batch["n"].sum())] * len(batch["n"])}


def wanted(row):
    return row["id"] % 5 and not 100 < row["id"] < 330


def shared(inputs):
    """By the output's name."""
    blocks, rows, numbers = hr.records(inputs / "tokens.parquet"), hr.records(inputs / "tokens.arrow"), range(ROWS)
    share = blocks.shuffle(1, window=200).shard(1, 2, mode="eval")
    return {
        "copy-{shard}.parquet": blocks.shuffle(3, window=100),
        "seen.arrow": hr.items(numbers).shuffle().map(Witness, executor="inline", version=1),
        "pieces-{shard}.arrow": share.filter(wanted).flat_map(pieces, rng=True),
        "late.parquet": hr.items(numbers).map(late_types),
        "types.arrow": hr.records(inputs / "types.arrow").batch(3),
        "odd.arrow": hr.records(inputs / "odd.arrow").batch(2),
        "types kept.arrow": hr.records(inputs / "types.arrow").filter(bool),
        "padded.arrow": rows.shuffle().batch(7, pad=0, drop_last=True).map(dict),
        "buckets.parquet": rows.map(dict).batch(2, pad=0, bucket_by="ids").unbatch(),
        "skipped.arrow": hr.items(numbers).map(fragile).batch(4).map(sums),
        "packed-{shard}.parquet": rows.shuffle().filter(wanted).pack(16, column="ids"),
        "none.parquet": rows.filter(lambda row: False),
    }


def sequential(inputs):
    rows, numbers = hr.records(inputs / "tokens.arrow"), hr.items(range(ROWS)).map(lambda n: {"n": n})
    return {
        "mixed.arrow": hr.mix([numbers.shuffle(), numbers.filter(lambda row: row["n"] % 2)], [3, 1]),
        "regrouped.parquet": numbers.filter(lambda row: row["n"] % 3).batch(8).map(sums),
        "packed first.arrow": rows.pack(16, column="ids").map(dict),
    }


def write_all(inputs, outputs, **options):
    """For each job: its report, and the warnings that it gave."""
    results = {}
    for name, pipeline in (shared(inputs) | sequential(inputs)).items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            shard_size = "5kB" if "{shard}" in name else None
            report = pipeline.write(
                outputs / name, shard_size=shard_size, tasks=15, on_error="skip", progress=False, **options
            )
        results[name] = report, [str(each.message) for each in caught]
    return results


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rows_in(folder, name):
    paths = sorted(folder.glob(name.replace("{shard}", "?????")))
    tables = [pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all() for path in paths]
    return pa.concat_tables(tables).to_pylist()


if __name__ == "__main__":
    part, parts, cpus = map(int, sys.argv[3:])
    results = write_all(Path(sys.argv[1]), Path(sys.argv[2]), part=(part, parts), cpus=cpus, memory=f"{cpus}00MB")
    print(json.dumps({name: [it.done, it.reused, it.finished, warned] for name, (it, warned) in results.items()}))
