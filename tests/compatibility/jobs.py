"""The jobs whose stored state is in `fixtures/`. Their fingerprints are there too, so none of this may change."""

import os

import numpy as np

import headrace as hr

OPTIONS = {"cpus": 1, "progress": False}
SHORT = (np.arange(40 * 4).reshape(40, 4) * 37 % 101).astype(np.int16)
RECORDINGS = ("flat.bin", "folder", "store.zarr", "packed.cbin")
ROWS = [{"n": n, "text": f"row {n}"} for n in range(50)]


def short():
    return hr.recording(SHORT, rate=30_000).with_probe([(0, 20 * n) for n in range(4)]).select([0, 1, 3])


def long():
    """Of several tasks, with a fit."""
    period = np.arange(64 * 2).reshape(64, 2) ** 2 % 61 - 30
    return hr.recording(np.tile(period, (3072, 1)).astype(np.int16), rate=30_000).whiten(scale=200).astype("int16")


def records():
    return hr.items(ROWS)


def many_records():
    return hr.items(range(300))


def save(value, path):
    path.write_text(str(value))


def items():
    return hr.items(range(4))


def pipelines():
    """One for each kind of state."""
    numbers = hr.items(range(60))
    tokens = hr.items([{"ids": list(range(n, n + n % 5 + 1))} for n in range(60)])
    return {
        "shuffled": numbers.shuffle(3).shard(1, 2).batch(4),
        "filtered": numbers.shuffle(3).filter(lambda n: n % 3).batch(4),
        "fanned": numbers.flat_map(lambda n: [n, -n, 0]),
        "packed": tokens.shuffle(1).pack(7, column="ids"),
        "mixed": hr.mix([numbers.shuffle(2), hr.items(range(100, 130))], [2, 1], seed=5),
    }


def plain(value):
    return {name: plain(each) for name, each in value.items()} if isinstance(value, dict) else np.array(value).tolist()


def blocks(folder):
    """Pipelines over a file that is read by blocks, whose time must be the one that the fingerprints hold."""
    os.utime(path := folder / "blocks.parquet", (1e9, 1e9))
    return {
        "shuffled": hr.records(path, ["n"]).shuffle(1),
        "shared": hr.records(path, ["n"]).shuffle(1).shard(1, 2),
        "packed": hr.records(path, ["ids"]).pack(16, column="ids").shard(1, 2),
        "labelled": hr.records(path).map(dict).pack(16, column="ids"),
    }
