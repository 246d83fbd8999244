"""A language model's input: text to tokens, tokens to files, and files to shuffled batches of packed rows.

Headrace runs at its default settings. Each peer runs at the best of several, which are tried first.
"""

import collections
import ctypes
import functools
import itertools
import os
import shutil
import statistics
from unittest import mock

import numpy as np
import pyarrow as pa

import headrace as hr
from benchmarks.rows import CPUS, Comparison, Group, agree, seconds_of
from benchmarks.workloads import tokens as work

group = Group("Tokens")
LENGTH, BATCH = 2048, 32


@functools.cache
def corpus(bench):
    """Return the texts, the file of a tokenizer that was trained on some, and the tokens that it gives for each."""
    os.environ["HEADRACE_CACHE_DIR"] = str(bench.folder / "indexes")
    texts, path = work.make_texts(bench.size(6000, 400)), bench.folder / "tokenizer.json"
    (tokenizer := work.train_tokenizer(texts[:2000])).save(str(path))
    return texts, path, [each.ids for each in tokenizer.encode_batch_fast(texts)]


def drain(values):
    collections.deque(values, maxlen=0)


def against_the_best(seconds, peers, **details):
    """Compare with the peer that was quickest, and say in the note how the others did."""
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    best, *others = sorted(peers, key=medians.get)
    note = "; ".join(f"{medians[name] / medians['ours']:.2f}x {name}" for name in others)
    return Comparison(seconds["ours"], seconds[best], best, note=note, **details)


@group.row("`tokenize`, against the tokenizer's own batch call", at_least=0.9, seconds=35, needs=["tokenizers"])
def tokenize(bench):
    """Both sides start with strings in memory and end with a list of ids for each."""
    from tokenizers import Tokenizer

    texts, path, expected = corpus(bench)
    tokenizer = Tokenizer.from_file(str(path))

    def by_tokenizer(size, texts):
        for start in range(0, len(texts), size):
            yield from (each.ids for each in tokenizer.encode_batch_fast(texts[start : start + size]))

    def timed(size, texts):
        return lambda: seconds_of(drain, by_tokenizer(size, texts))

    sizes = {f"`encode_batch_fast`, {size:,} texts a call": size for size in (64, 256, 2048)}
    best = bench.fastest({name: timed(size, texts[:2048]) for name, size in sizes.items()}, 2)
    rows = hr.items(texts).tokenize(tokenizer)
    agree([row["input_ids"] for row in rows] == expected)
    seconds = bench.interleave({"ours": lambda: seconds_of(drain, rows), best: timed(sizes[best], texts)})
    return against_the_best(seconds, [best], work=(sum(map(len, expected)) / 1e6, "M tokens"))


def keep_freed_memory():
    """At its defaults, glibc may give each batch's memory back to the system, which halves NumPy's speed."""
    trim_threshold, mmap_threshold = -1, -3
    for setting, size in ((trim_threshold, 200 << 20), (mmap_threshold, 30 << 20)):
        ctypes.CDLL(None).mallopt(setting, size)


def digests(batches):
    """Return a number for each row, which depends on every token and its place."""
    weights = np.random.default_rng(0).integers(1 << 32, size=LENGTH)
    return np.concatenate([batch @ weights for batch in batches])


@group.row(
    f"Shuffled batches of {BATCH} packed rows of {LENGTH:,} stored tokens",
    at_least=1.5,
    aim=3,
    seconds=50,
    needs=["tokenizers", "torch", "litdata"],
    isolated=True,
)
def packed(bench):
    """Every side gives an epoch of int64 batches from uint16 in the page cache. Headrace's file has the documents."""
    keep_freed_memory()
    documents, repeats = corpus(bench)[2], bench.size(150, 2)
    once = np.fromiter(itertools.chain.from_iterable(documents), np.uint16)
    tokens = np.tile(once, repeats)[: len(once) * repeats // LENGTH * LENGTH]
    flat, chunks, stored = (bench.folder / name for name in ("flat.bin", "litdata", "tokens.arrow"))
    tokens.tofile(flat)
    work.write_litdata(tokens, chunks, LENGTH)
    table = pa.table({"input_ids": pa.array(documents, pa.list_(pa.uint16()))})
    hr.records(pa.concat_tables([table] * repeats)).write(stored, progress=False)
    expected = np.sort(digests(row[None] for row in tokens.reshape(-1, LENGTH)))

    def checked(batches):
        found = digests(batches)
        agree(np.array_equal(np.sort(found), expected))

    def best_of(settings):
        name = bench.fastest({name: functools.partial(seconds_of, drain, each) for name, each in settings.items()}, 2)
        checked(settings[name])
        return {name: functools.partial(seconds_of, drain, settings[name])}

    loops = {"a NumPy memmap, indexed once a batch": False, "a NumPy memmap, row by row": True}
    peers = best_of({name: work.MemmapBatches(flat, LENGTH, BATCH, by_row=each) for name, each in loops.items()})
    peers |= best_of({f"litdata, {n} workers": work.litdata_batches(chunks, LENGTH, BATCH, n) for n in (0, CPUS)})
    with hr.records(stored).pack(LENGTH, column="input_ids").shuffle().batch(BATCH).loader() as loader:
        checked(batch["input_ids"] for batch in loader)
        seconds = bench.interleave({"ours": lambda: seconds_of(drain, loader), **peers}, 7)
    return against_the_best(seconds, peers, work=(len(tokens) / 1e6, "M tokens"))


def store_by_headrace(shards, tokenizer, target):
    hr.records(shards).tokenize(tokenizer).write(target / "tokens.arrow", progress=False)


@group.row(
    "Shards of JSON Lines to stored tokens",
    at_least=1,
    seconds=55,
    needs=["tokenizers", "datasets", "datatrove", "orjson"],
    isolated=True,
)
def store(bench):
    """Every side starts with no cache and no index, and stores the documents' tokens as uint16, uncompressed."""
    texts, tokenizer, expected = corpus(bench)
    whole = work.write_shards(texts, bench.folder / "shards", 4 * CPUS)
    excerpt = work.write_shards(texts[: len(texts) // 3], bench.folder / "excerpt", 4 * CPUS)

    def timed(function, shards, **settings):
        def run():
            shutil.rmtree(target := bench.folder / function.__name__, ignore_errors=True)
            (target / "cache").mkdir(parents=True)
            threads = {"TOKENIZERS_PARALLELISM": "false"} if settings.get("workers", 1) > 1 else {}
            with mock.patch.dict(os.environ, HEADRACE_CACHE_DIR=str(target / "cache"), **threads):
                return seconds_of(function, shards, tokenizer, target, **settings)

        return run

    def best_of(peer, function):
        settings = {
            f"{peer}, {CPUS} processes": {"workers": CPUS, "batch": 256},
            f"{peer}, the tokenizer's threads": {"workers": 1, "batch": 1000},
        }
        name = bench.fastest({name: timed(function, excerpt, **each) for name, each in settings.items()}, 2)
        return {name: timed(function, whole, **settings[name])}

    peers = best_of("datatrove", work.store_by_datatrove) | best_of("`datasets.map`", work.store_by_datasets)
    timed(store_by_headrace, excerpt)()  # It imports and compiles, as the peers have done in their trials.
    seconds = bench.interleave({"ours": timed(store_by_headrace, whole), **peers})
    ours = pa.ipc.open_file(bench.folder / "store_by_headrace" / "tokens.arrow").read_all()["input_ids"]
    agree(ours.type.value_type == pa.uint16() and ours.to_pylist() == expected, "Headrace's tokens differ")
    agree(sorted(work.stored_by_datatrove(bench.folder / "store_by_datatrove")) == sorted(expected), "datatrove's do")
    agree(sorted(work.stored_by_datasets(bench.folder / "store_by_datasets")) == sorted(expected), "datasets' do")
    return against_the_best(seconds, peers, work=(sum(map(len, expected)) / 1e6, "M tokens"))
