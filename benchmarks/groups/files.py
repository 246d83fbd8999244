"""Files of 20 MB through read, GPU, CPU, GPU and save, beside the ideal, a loop, a pool, Dask and Ray Data.

The ideal is the busy time of the busiest resource in the serial loop. A contender's time runs from its first read to
its last output, and the peers are warmed up before that. With no GPU, the device stages sleep.
"""

import contextlib
import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import headrace as hr
from benchmarks.rows import CPUS, Comparison, Figure, Group, Skip, agree
from benchmarks.workloads import file_peers as peers
from benchmarks.workloads.file_stages import Stages, marked
from headrace.system.gpus import NoGpu, find_gpus

group = Group("Files through CPU and GPU stages")
# The CPU stage grows with the machine, so that both resources are busy.
MIXES = {"GPU": (0.06, 0.065 * CPUS, 0.04), "CPU": (0.03, 0.1 * CPUS, 0.02)}
ITEMS = 20 * max(2, CPUS)


@contextlib.contextmanager
def watching_gpu(cuda):
    seen = []
    if not cuda or not shutil.which("nvidia-smi"):
        yield seen
        return
    query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "-lms", "100"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(["nvidia-smi", "-i", find_gpus()[0].name, *query], stdout=log) as watcher:
            try:
                yield seen
            finally:
                watcher.terminate()
        log.seek(0)
        rows = [[int(word) for word in line.split(",")] for line in log if line.replace(", ", "").strip().isdigit()]
    if used := [at for at, row in enumerate(rows) if row[0]]:
        use = statistics.mean(row[0] for row in rows[used[0] : used[-1] + 1])
        seen.append(f"GPU use {use:.0f}%, at most {max(row[1] for row in rows)} MiB")


def has_cuda():
    try:
        return bool(find_gpus() and find_spec("torch"))
    except NoGpu:
        return False


@functools.cache
def inputs(bench):
    points = np.random.default_rng(0).integers(0, 1000, 5_000_000, np.int32)
    paths = [str(bench.folder / f"{number:05}.npy") for number in range(bench.size(ITEMS, 4))]
    for number, path in enumerate(paths):
        np.save(path, points + number)
    os.sync()
    return paths


def by_headrace(stages, paths, durable=False):
    tiles = hr.files(paths)
    for place, stage in enumerate(stages.in_order()[:-1]):
        tiles = tiles.map(lambda item, stage=stage: stage(item), name=stage.__name__, gpus=place % 2)
    tiles.write_each(f"{stages.out}/{{name}}", stages.save, gpus=1, durable=durable, progress=False)


class Mix:
    """Runs contenders and checks their files. Every time is scaled to all the items."""

    def __init__(self, bench, busiest, copying=False):
        self.paths, self._records, self._out = inputs(bench), bench.folder / "records", bench.folder / "out"
        self.stages = Stages(MIXES[busiest], has_cuda(), str(self._records), str(self._out), copying)
        self.ideals, self.device = [], ""

    def run(self, contender, count=None):
        paths = self.paths[:count]
        for folder in (self._records, self._out):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        # A virtual machine's host takes back idle pages, and the first to touch them again would pay for it.
        np.ones(2 * sum(map(os.path.getsize, paths)), np.uint8)
        contender(self.stages, paths)
        outputs = [self._out / Path(path).name for path in paths]
        placed = max(output.stat().st_ctime for output in outputs) - time.time() + time.monotonic()
        self._spans = [json.loads(line) for file in self._records.iterdir() for line in file.read_text().splitlines()]
        on_gpu = sorted(span[1:3] for span in self._spans if span[0] == "gpu")
        agree(all(one[1] <= after[0] for one, after in itertools.pairwise(on_gpu)), "GPU stages overlapped")
        for path, output in zip(paths, outputs, strict=True):
            expected = functools.reduce(marked, range(3), {"points": np.load(path, mmap_mode="r"), "mark": 0})
            with output.open("rb") as file:
                agree(np.array_equal(np.load(file), expected["points"]) and np.load(file) == expected["mark"], path)
        seconds = max(placed, *(span[2] for span in self._spans)) - min(span[1] for span in self._spans)
        return seconds * len(self.paths) / len(paths)

    def serial(self):
        count = min(len(self.paths), 5)
        seconds = self.run(peers.serial, count)
        gpu = sum(stop - start for resource, start, stop, _ in self._spans if resource == "gpu")
        cpu = sum(busy for resource, _, _, busy in self._spans if resource == "cpu")
        self.ideals.append(max(gpu, cpu / CPUS) * len(self.paths) / count)
        return seconds

    def ours(self, **options):
        with watching_gpu(self.stages.cuda) as seen:
            seconds = self.run(functools.partial(by_headrace, **options))
        self.device = "".join(seen) if self.stages.cuda else "simulated GPU"
        return seconds

    def best(self, bench, settings):
        for contender in settings.values():
            self.run(contender, 2 * CPUS + 2)
        name = bench.fastest({name: functools.partial(self.run, each, 5 * CPUS) for name, each in settings.items()})
        return name, functools.partial(self.run, settings[name])


@functools.cache
def beside_a_pool(bench, busiest, copying=False):
    mix = Mix(bench, busiest, copying)
    with peers.pool() as settings:
        name, theirs = mix.best(bench, settings)
        return mix, name, bench.interleave({"ours": mix.ours, "pool": theirs, "serial": mix.serial}, 2)


def comparison(mix, ours, theirs, peer, note=""):
    return Comparison(ours, theirs, peer, ("the busiest resource", mix.ideals), note=note)


def against_ideal(busiest, bench, *copying):
    mix, _, seconds = beside_a_pool(bench, busiest, *copying)
    over = statistics.median(seconds["ours"]) / statistics.median(mix.ideals)
    note = f"{over:.2f} times the ideal; {len(mix.paths)} items; {mix.device}"
    return comparison(mix, seconds["ours"], mix.ideals, f"The {busiest}'s busy time", note)


def against_loop(busiest, bench):
    mix, _, seconds = beside_a_pool(bench, busiest)
    return comparison(mix, seconds["ours"], seconds["serial"], "A serial loop", "scaled up from 5 items")


def against_pool(busiest, bench):
    mix, name, seconds = beside_a_pool(bench, busiest)
    return comparison(mix, seconds["ours"], seconds["pool"], name)


def against_cluster(start, busiest, bench):
    """An idle cluster uses CPU too, so Headrace's turns come before it starts and after it has stopped."""
    mix = Mix(bench, busiest)
    mix.serial()
    before = mix.ours()
    with start() as settings:
        name, theirs = mix.best(bench, settings)
        seconds = bench.interleave({"theirs": theirs}, 1)
    return comparison(mix, [before, mix.ours()], seconds["theirs"], name)


for busiest in MIXES:
    for name, title, measure, details in [
        ("ideal", "the ideal", against_ideal, {"at_least": 1 / 1.15, "aim": 1 / 1.03, "seconds": 37}),
        ("loop", "a loop", against_loop, {"seconds": 0}),
        ("pool", "a process pool", against_pool, {"seconds": 0}),
    ]:
        group.row(f"{busiest}-bound, against {title}", name=f"{busiest.lower()}-{name}", **details)(
            functools.partial(measure, busiest)
        )
for name, title, start, needs, seconds in [
    ("dask", "Dask", peers.dask, ["distributed"], 28),
    ("ray", "Ray Data", peers.ray_data, ["ray"], 45),
]:
    for busiest in MIXES:
        details = {"seconds": seconds, "needs": needs, "isolated": True, "slow": busiest == "CPU"}
        group.row(f"{busiest}-bound, against {title}", name=f"{busiest.lower()}-{name}", **details)(
            functools.partial(against_cluster, start, busiest)
        )


@group.row("GPU-bound, with a new array from each stage", at_least=1 / 1.15, aim=1 / 1.03, seconds=37)
def copying(bench):
    return against_ideal("GPU", bench, True)


@group.row("GPU-bound and durable, against the ideal", seconds=20)
def durable(bench):
    mix = Mix(bench, "GPU")
    seconds = bench.interleave({"ours": lambda: mix.ours(durable=True), "serial": mix.serial})
    return comparison(mix, seconds["ours"], mix.ideals, "The GPU's busy time")


@group.check('The loader\'s `device="cuda"`', name="cuda-loader", target="the right batches", seconds=0)
def cuda_loader(bench):
    if not has_cuda():
        raise Skip("there is no GPU")
    rows = np.arange(4096 * 256).reshape(4096, 256)
    with hr.items(rows).batch(64).loader(format="torch", device="cuda") as loader:
        batches = list(loader)
    agree(all(batch.is_cuda for batch in batches))
    agree(np.array_equal(np.concatenate([batch.cpu() for batch in batches]), rows))
    return Figure(f"{len(batches)} right batches", True)
