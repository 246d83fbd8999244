"""Two clients of a real GlusterFS, each with its own caches, write one output. A third, mounted afresh, reads it."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys

import mtscomp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from tests.cluster import gluster_client
from tests.recordings.made import noise, spikeglx
from tests.servers.gluster import gluster
from tests.support import ROOT, started, tree_bytes

SAMPLES = 6 * 65536 + 777
NAMES = itertools.count()


class Client:
    """Its process ids mean nothing to the other, so its claims stand by their leases, as on another machine."""

    def __init__(self, volume, name, stack, **caches):
        self.mount = volume.mount(name, **caches)
        command = volume.node.command("unshare", "-pf", "--mount-proc", sys.executable, "-m", gluster_client.__name__)
        options = {"stdin": subprocess.PIPE, "stderr": None, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
        self._process = stack.enter_context(started(*command, **options))

    def begin(self, kind, source, output, **options):
        request = {"kind": kind, "source": source, "output": self.mount / output, **options}
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)

    def answer(self):
        return json.loads(self._process.stdout.readline())

    def write(self, *job, **options):
        self.begin(*job, **options)
        return succeeded(self.answer())


def succeeded(answer):
    assert "error" not in answer, answer["error"]
    return answer


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    with gluster(tmp_path_factory.mktemp("gluster")) as volume:
        yield volume


@pytest.fixture(scope="module")
def clients(volume):
    """Each trusts what it has seen for ten minutes, and "no such file" too. NFS does so for one."""
    with contextlib.ExitStack() as stack:
        yield [Client(volume, name, stack, stale_seconds=600) for name in ("one", "two")]


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    data = noise(SAMPLES, 6)
    return spikeglx(tmp_path_factory.mktemp("raw"), data), data


@pytest.fixture
def folder():
    """A new one, on the volume."""
    return f"folder{next(NAMES)}"


def together(clients, kind, source, output, tmp_path, **options):
    marks = [tmp_path / f"mark{index}" for index in range(2)]
    for index, client in enumerate(clients):
        client.begin(kind, source, output, part=(index, 2), meeting=[marks[index], marks[1 - index]], **options)
    answers = [succeeded(answer) for answer in [client.answer() for client in clients]]
    assert all(answer["done"] for answer in answers)
    assert any(answer["finished"] for answer in answers)
    return sum(answer["done"] for answer in answers)


def fetched(volume, folder, tmp_path):
    mount = volume.mount(f"reader-{folder}")
    volume.node.run("bash", "-c", 'cp -r "$0/$1" "$2" && umount "$0"', mount, folder, tmp_path)
    return tmp_path / folder


def read_independently(path):
    """The samples, and the sync channel."""
    if path.suffix == ".zarr":
        store = zarr.open_group(path, mode="r")
        return store["traces_seg0"][:], store["sync_seg0"][:]
    if path.suffix == ".cbin":
        with contextlib.closing(mtscomp.decompress(path, path.with_suffix(".ch"))) as reader:
            return reader[:][:, :5], reader[:][:, 5:]
    if path.is_dir():
        return np.fromfile(path / "traces_cached_seg0.raw", np.int16).reshape(-1, 5), np.load(path / "sync.npy")
    return np.fromfile(path, np.int16).reshape(-1, 5), np.load(f"{path}.sync.npy")


@pytest.mark.parametrize(("name", "durable"), [("x.bin", True), ("x.bin", False), ("x.zarr", True), ("x.cbin", True)])
def test_two_clients_write_one_recording_at_the_same_time(volume, clients, raw, folder, tmp_path, name, durable):
    path, data = raw
    assert together(clients, "recording", path, f"{folder}/{name}", tmp_path, durable=durable) == 7
    output = fetched(volume, folder, tmp_path) / name
    assert np.array_equal(np.hstack(read_independently(output)), data)
    gluster_client.write("recording", path, tmp_path / name)
    assert tree_bytes(output) == tree_bytes(tmp_path / name)


def test_tasks_that_end_inside_a_page_do_not_undo_each_other(volume, clients, raw, folder, tmp_path):
    (data := raw[1][:, :5]).tofile(tmp_path / "raw.bin")
    assert together(clients, "foreign", tmp_path / "raw.bin", f"{folder}/x.bin", tmp_path) == -(-SAMPLES // 30000)
    output = fetched(volume, folder, tmp_path)
    assert (output / "x.bin").read_bytes() == (-data).tobytes()
    assert sorted(os.listdir(output)) == ["x.bin", "x.bin.json"]


def test_two_clients_write_one_file_of_records_at_the_same_time(volume, clients, folder, tmp_path):
    table = pa.table({"n": np.arange(40_000), "text": [f"row {n}" for n in range(40_000)]})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=5000)
    together(clients, "records", tmp_path / "in.parquet", f"{folder}/x.parquet", tmp_path)
    output = fetched(volume, folder, tmp_path) / "x.parquet"
    assert pq.read_table(output).equals(table)
    gluster_client.write("records", tmp_path / "in.parquet", tmp_path / "x.parquet")
    assert tree_bytes(output) == tree_bytes(tmp_path / "x.parquet")


def test_two_clients_share_write_each_and_neither_redoes_the_others_items(volume, clients, folder, tmp_path):
    assert together(clients, "each", None, folder, tmp_path) == gluster_client.ITEMS
    assert [client.write("each", None, folder)["done"] for client in clients] == [0, 0]
    squares = {
        int(path.parent.name): int(path.read_text()) for path in fetched(volume, folder, tmp_path).glob("*/*.txt")
    }
    assert squares == {n: n**2 for n in range(gluster_client.ITEMS)}


@pytest.mark.parametrize("name", ["x.bin", "x.zarr", "x.cbin", "x"])
def test_a_client_that_remembers_an_earlier_state_sees_the_present_one(volume, clients, raw, folder, tmp_path, name):
    """Parts take turns between the clients, and two come again after the end."""
    turns = [(0, 4), (1, 4), (2, 4), (3, 4), (0, 4), (0, 1)]
    answers = [
        clients[at % 2].write("recording", raw[0], f"{folder}/{name}", part=part) for at, part in enumerate(turns)
    ]
    assert [answer["finished"] for answer in answers] == [False, False, False, True, True, True]
    assert [sum(answer["done"] for answer in some) for some in (answers[:4], answers[4:])] == [7, 0]
    output = fetched(volume, folder, tmp_path)
    assert np.array_equal(np.hstack(read_independently(output / name)), raw[1])
    assert not list(output.glob("*.partial"))


def test_a_claim_on_one_client_keeps_the_other_out(clients, raw, folder, tmp_path):
    (one, two), job = clients, ("recording", raw[0], f"{folder}/x.bin")
    two.write(*job, part=(0, 7))  # It now remembers a folder with no claim in it.
    one.begin(*job, meeting=[tmp_path / "begun", tmp_path / "go on"])
    try:
        gluster_client.wait_until((tmp_path / "begun").exists)
        two.begin(*job)
        refusal = two.answer()
    finally:
        (tmp_path / "go on").touch()
        answer = one.answer()
    assert "Another run is writing" in refusal["error"]
    assert (succeeded(answer)["done"], answer["finished"]) == (6, True)


def test_an_output_that_was_removed_on_one_client_is_written_again_by_the_other(volume, clients, raw, folder, tmp_path):
    (one, two), job = clients, ("recording", raw[0], f"{folder}/x.bin")
    one.write(*job)
    volume.node.run("mv", two.mount / folder / "x.bin", two.mount / folder / "kept.bin")
    assert one.write(*job)["done"] == 7
    output = fetched(volume, folder, tmp_path)
    assert (output / "x.bin").read_bytes() == (output / "kept.bin").read_bytes() == raw[1][:, :5].tobytes()


@pytest.mark.parametrize("name", ["x.bin", "x"])
def test_a_client_reads_what_the_other_has_just_written_or_replaced(clients, folder, tmp_path, name):
    (one, two), output = clients, f"{folder}/{name}"
    two.begin("copy", tmp_path / "early.bin", output)
    assert "does not exist" in two.answer()["error"]
    for samples in (3000, 1000, 2000):
        (own := tmp_path / str(samples)).mkdir()
        one.write("recording", spikeglx(own, data := noise(samples, 6)), output, overwrite=True)
        two.write("copy", own / "copy.bin", output)
        assert (own / "copy.bin").read_bytes() == data[:, :5].tobytes()


def test_a_flat_file_is_never_read_back_and_its_length_adds_no_metadata_calls(volume, clients, folder, tmp_path):
    data = np.random.default_rng(0).integers(-999, 999, (8192 * 17, 257), np.int16)
    profiles = []
    for name, rows in (("short", data[: 8192 * 2]), ("long", data)):
        volume.profile()
        answer = clients[0].write("recording", spikeglx(tmp_path / name, rows), f"{folder}-{name}/x.bin")
        profiles.append(volume.profile())
        assert profiles[-1].read < 10_000  # The journal's own few lines.
        assert rows.nbytes <= profiles[-1].written < rows.nbytes + 200_000
    # Only syncs and the lease go by the clock.
    opened = [
        sum(each.calls[name] for name in ("CREATE", "OPEN", "FTRUNCATE", "RENAME", "OPENDIR")) for each in profiles
    ]
    assert opened[1] < opened[0] + 10
    assert not any(each.calls[name] for each in profiles for name in ("LK", "INODELK", "FINODELK"))
    assert (volume.brick / f"{folder}-long" / "x.bin").read_bytes() == data[:, :-1].tobytes()
    way = r"x\.bin went to network storage \(fuse\.glusterfs\) (in direct|through).*B/s, against .*B/s"
    assert any(re.match(way, note) for note in answer["notes"]), answer["notes"]
