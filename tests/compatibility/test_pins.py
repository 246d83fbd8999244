"""Saved states rest on these orders, and resumed jobs on these fingerprints. See docs/formats.md to change one."""

import dataclasses
import hashlib
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.checkpoint.fingerprints.digests import CodeIdentity
from tests.compatibility import jobs
from tests.formats.arrayrecord.made import written


def mark(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def third_epoch(pipeline):
    with pipeline.loader() as loader:
        loader.set_epoch(2)
        return list(loader)


def test_orders_of_items_are_pinned():
    mixed = hr.mix([hr.items(range(50)), hr.items(range(100, 150))], [1, 2], seed=4)
    bucketed = hr.items(range(900)).batch(4, bucket_by=lambda x: x % 7, collate=list)
    drawn = hr.items(range(3)).shuffle(5).map(lambda _, rng: int(rng.bit_generator.random_raw()), rng=True)
    pipelines = (*(hr.items(range(n)).shuffle(7) for n in (10, 20_000)), mixed, bucketed, drawn)
    assert [mark(third_epoch(each)) for each in pipelines] == [
        "2538a8b2",
        "83b27811",
        "fd5b527f",
        "7a5e2c14",
        "dc66918f",
    ]


def test_the_order_of_row_groups_is_pinned(tmp_path):
    pq.write_table(pa.table({"n": range(3000)}), tmp_path / "x.parquet", row_group_size=11)
    assert mark([row["n"] for row in hr.records(tmp_path).shuffle(7, window=500).shard(1, 2)]) == "a01d64e7"


def test_orders_and_fingerprints_of_text_and_array_record_are_pinned(tmp_path):
    """Both rest on where a file is cut into blocks."""
    (tmp_path / "x.csv").write_text("n,text\n" + "".join(f"{n},{'x' * 2000}\n" for n in range(1200)))
    for name, group in (("single", 1), ("many", 100)):
        records = [b"%04d" % n * (10 if group == 1 else 2000) for n in range(400)]
        written(tmp_path / f"{name}.array_record", records, f"group_size:{group},zstd")
    found = {}
    for path in sorted(tmp_path.iterdir()):
        pipeline = hr.records(path).shuffle(7, window=150)
        with pipeline.loader() as loader:
            order = [row if isinstance(row, bytes) else row["n"] for row in loader]
            found[path.name] = mark(order), mark(loader.state_dict()["fingerprint"])
    assert found == {
        "many.array_record": ("83231917", "98cf4c0b"),
        "single.array_record": ("75633569", "79af3e62"),
        "x.csv": ("49bc1825", "59c2ba3d"),
    }


@pytest.mark.parametrize(
    ("name", "pinned"),
    [("flat.bin", "5b3e23aa in 1 tasks"), ("store.zarr", "53867b62 in 1 tasks")],
)
def test_the_fingerprint_of_a_chain_is_pinned(tmp_path, monkeypatch, name, pinned):
    def stop(self, sink, job, *_):
        raise InterruptedError(mark(sorted(job.fingerprint.items())), job.tasks)

    monkeypatch.setattr("headrace.checkpoint.output.Output.__init__", stop)
    raw = hr.recording(np.zeros((100_000, 8), np.int16), rate=30_000).with_probe([(0, 20 * n) for n in range(8)])
    job = raw.blank_saturation(500).phase_shift(np.arange(8) / 8).reference("median").interpolate_bad_channels()
    with pytest.raises(InterruptedError) as stopped:
        job.bandpass(300, 6000).notch(50).select(range(6)).slice(10, 90_000).whiten().decimate(2).write(tmp_path / name)
    assert "{} in {} tasks".format(*stopped.value.args) == pinned


def test_the_fingerprint_of_a_function_is_pinned():
    scale = {"by": [2, 0.5]}

    def scaled(x, offset=1):
        return jobs.SHORT * x * scale["by"][0] + offset + len(json.dumps(x))

    assert CodeIdentity(scaled).digest[:8] == "bbf3f3cb"


@dataclasses.dataclass
class Settings:
    scale: int = 2


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="version 0.1 gave another digest under each Python")
def test_the_former_fingerprint_of_a_function_with_a_dataclass_is_pinned():
    settings = Settings()
    assert CodeIdentity(lambda x: f"{x['a']}" * settings.scale).former_digest[:8] == "f45dc3fe"
