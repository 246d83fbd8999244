"""One loader through many epochs, broken loops and restored states: memory, threads and descriptors must stay flat."""

import gc
import json
import random
import statistics
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.feather

import headrace as hr
from headrace.system.process import release_freed_memory
from tests.campaign import stages
from tests.campaign.memory import footprint

ROWS, BATCH = 2048, 32
EPOCHS_IN_A_ROUND = 12
# What the last third of a run may hold beyond the middle third.
ALLOWED = {"bytes": 4e6, "objects": 1500, "threads": 0, "descriptors": 0, "processes": 0, "mappings": 16}


def run(folder, *, seconds, rounds, pause):
    """Goes on for `seconds`, and for at least `rounds` in each half. Each step of the loop takes `pause`."""
    lengths = np.random.default_rng(0).integers(1, 512, ROWS)
    table = pa.table({"id": range(ROWS), "tokens": [np.full(length, row) for row, length in enumerate(lengths)]})
    pyarrow.feather.write_feather(table, folder / "rows.arrow", compression="uncompressed")
    pipeline = hr.records(folder / "rows.arrow").shuffle(1).batch(BATCH, pad=0)
    draw, lines = random.Random(0), []
    with pipeline.map(stages.add_sums, executor="process").loader(cpus=2) as loader:
        for breaks in (True, False):  # A break ends the workers, so only the second half shows what they gather.
            samples, end = [], time.monotonic() + seconds / 2
            while len(samples) < rounds or time.monotonic() < end:
                for epoch in range(EPOCHS_IN_A_ROUND):
                    _epoch(loader, lengths, pause, draw.randrange(ROWS // BATCH - 1) if breaks and not epoch else None)
                samples.append(_held())
            epochs = f"{len(samples) * EPOCHS_IN_A_ROUND:,} epochs, {len(samples) * breaks} of them broken"
            lines.append(f"{epochs}: {_judged(samples)}")
    return "\n".join(lines)


def _judged(samples):
    third, found = len(samples) // 3, []
    for name, allowed in ALLOWED.items():
        values = [sample[name] for sample in samples]
        # What is held varies with where the workers are, but a leak raises even the least.
        before, after = statistics.median_high(values[third:-third]), values[-third:]
        # A run of seconds is still filling its buffers, in single steps. There a leak must show in the middle too.
        one_step = third < 5 and min(values[third:-third]) <= max(values[:third]) + allowed / 2
        assert min(after) <= before + allowed or one_step, (
            f"The {name} grew from {before:,} to {min(after):,}: {values}"
        )
        found.append(f"{name} {before:,} to {statistics.median_high(after):,}")
    return ", ".join(found)


def _epoch(loader, lengths, pause, broken_at):
    seen = []
    for stop in (None,) if broken_at is None else (broken_at, None):
        if seen:
            loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        for step, batch in enumerate(loader):
            assert np.array_equal(batch["sums"], batch["id"] * lengths[batch["id"]])
            seen += batch["id"].tolist()
            json.dumps(loader.state_dict())
            time.sleep(pause)
            if step == stop:
                break
    assert sorted(seen) == list(range(ROWS))
    assert not loader.report().failures


def _held():
    gc.collect()
    release_freed_memory()
    me = psutil.Process()
    with open("/proc/self/maps") as maps:
        mappings = sum(1 for _ in maps)
    return {
        "bytes": footprint(me.pid),
        "objects": sys.getallocatedblocks(),
        "threads": me.num_threads(),
        "descriptors": me.num_fds(),
        "processes": len(me.children(recursive=True)),
        "mappings": mappings,
    }
