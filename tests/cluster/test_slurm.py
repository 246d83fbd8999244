"""Job arrays and Dask workers on a real Slurm."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.recordings.made import noise, spikeglx
from tests.servers.slurm import slurm
from tests.support import HEADRACE, tree_bytes, wait_until
from tests.tables.made import save, tokens

JOBS = """
import sys, headrace as hr

def write_all_three(out, **options):
    return [
        hr.recording("raw").bandpass(300, 6000).reference("median").write(f"{out}/clean.bin", **options),
        hr.records("tokens.parquet").shuffle(1).filter(lambda row: row["id"] % 7)
        .write(out + "/rows-{shard}.parquet", shard_size="20kB", tasks=6, **options),
        hr.files("tiles/*.txt").map(lambda path: path.read_text().upper())
        .write_each(out + "/tiles/{stem}.txt", lambda text, path: path.write_text(text), **options),
    ]

if __name__ == "__main__":
    print([report.done for report in write_all_three(sys.argv[1], part="auto")])
"""
ON_DASK = """
import subprocess, sys
from dask_jobqueue import SLURMCluster
from distributed import Client
from jobs import write_all_three

if __name__ == "__main__":
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    worker = ["--host 127.0.0.1", "--no-dashboard", "--dashboard-address 127.0.0.1:0"]
    with SLURMCluster(
        cores=1, processes=1, memory="2GB", nanny=False, death_timeout=600, python=sys.executable,
        scheduler_options=loopback, worker_extra_args=worker, log_directory="worker-logs",
    ) as cluster, Client(cluster, timeout=600) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=600)
        reports = write_all_three("dask", cluster=client)
        print([sorted({worker.cpus for worker in report.workers}) for report in reports])
        command = [sys.executable, "-m", "headrace", "convert", "tokens.parquet", "copy.parquet", "--json"]
        subprocess.run([*command, "--cluster", cluster.scheduler_address], stdout=open("copy.json", "w"), check=True)
"""
# With a gate, one item in the middle never ends: in a thread of a `write`, or in a process of a `write_each`.
HELD = """
import os, sys, time, headrace as hr
from pathlib import Path

def hold(kind, here):
    if here and os.path.exists(f"{kind}.gate"):
        Path(f"{kind}.held").touch()
        time.sleep(3600)

def square(number):
    hold("each", number == 7)
    with open("calls", "a") as calls:
        print(number, file=calls)
    return number * number

def negate(block):
    hold("bin", (block[:, 0] == 1500).any())
    return -block

options = {"part": "auto", "stall": 3600, "progress": False}
if sys.argv[1] == "each":
    job = hr.items(range(12)).map(square, executor="process")
    report = job.write_each("squares/{index}", lambda it, path: path.write_text(str(it)), on_error="skip", **options)
else:
    job = hr.recording("ramp.bin", rate=30000, channels=4).map(negate)
    report = job.write("negated.bin", **options)
print(report.to_json())
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm(tmp_path_factory.mktemp("slurm")) as running:
        yield running


def contents(folder):
    """All that a reader would find: `write_each` also keeps its journal there."""
    return {name: data for name, data in tree_bytes(folder).items() if "/." not in name}


def logs_of(array):
    return [path.read_text() for path in sorted(Path(array["logs"]).glob(f"*-{array['job']}_*.log"))]


def complete(cluster, *arrays):
    for array in arrays:
        assert set(cluster.wait(array["job"]).values()) == {"COMPLETED"}, logs_of(array)


def test_an_array_and_dask_workers_give_the_single_machine_bytes_for_a_recording_records_and_files(cluster):
    pytest.importorskip("dask_jobqueue")
    folder = cluster.folder
    spikeglx(folder / "raw", noise(70_000, 33))
    save(tokens(3000), folder / "tokens", "parquet", rows=500)
    (folder / "tiles").mkdir()
    for number in range(7):
        (folder / f"tiles/{number}.txt").write_text(f"tile {number}")
    (folder / "jobs.py").write_text(JOBS)
    (folder / "on_dask.py").write_text(ON_DASK)
    tasks = json.loads(cluster.run(sys.executable, "jobs.py", "one").stdout)
    expected = contents(folder / "one")
    assert (expected["/tiles/3.txt"], len(expected["/clean.bin"])) == (b"TILE 3", 70_000 * 32 * 2)

    asked = ("--parts", 2, "--cpus", 1, "--memory", "2GB", "--time", "2h")
    script = cluster.submit(*asked, "--", sys.executable, "jobs.py", "array")
    steps = ("--bandpass", 300, 6000, "--reference", "median", "--json", "--no-progress")
    command = cluster.submit(*asked, "--at-once", 1, "--", *HEADRACE, "preprocess", "raw", "cli/clean.bin", *steps)
    complete(cluster, script, command)
    assert contents(folder / "array") == expected
    done = [json.loads(log.splitlines()[-1]) for log in logs_of(script)]
    assert [sum(each) for each in zip(*done, strict=True)] == tasks
    assert all(map(all, done))
    assert tree_bytes(folder / "cli/clean.bin") == tree_bytes(folder / "one/clean.bin")
    assert sorted(json.loads(log[log.index("{") :])["finished"] for log in logs_of(command)) == [False, True]

    assert json.loads(cluster.run(sys.executable, "on_dask.py").stdout) == [[1]] * 3
    assert contents(folder / "dask") == expected
    assert json.loads((folder / "copy.json").read_text())["workers"]
    assert pq.read_table(folder / "copy.parquet").to_pylist() == tokens(3000).to_pylist()


def test_a_cancelled_task_leaves_in_good_order_and_a_rerun_with_other_parts_does_only_the_rest(cluster):
    folder = cluster.folder
    ramp = np.repeat(np.arange(3000, dtype=np.int16), 4 * 200).reshape(-1, 4)
    ramp.tofile(folder / "ramp.bin")
    (folder / "held.py").write_text(HELD)
    outputs = {"each": "squares", "bin": "negated.bin"}

    def submit(parts):
        return {kind: cluster.submit("--parts", parts, "--", sys.executable, "held.py", kind) for kind in outputs}

    def status(kind):
        return json.loads(cluster.run(*HEADRACE, "status", outputs[kind], "--json").stdout)

    for kind in outputs:
        (folder / f"{kind}.gate").touch()
    arrays = submit(3)
    for kind, array in arrays.items():
        assert cluster.wait(array["job"], 0, 2) == {0: "COMPLETED", 2: "COMPLETED"}, logs_of(array)
        wait_until((folder / f"{kind}.held").exists, 300)
        cluster.run("scancel", f"{array['job']}_1")
    for kind, array in arrays.items():
        assert cluster.wait(array["job"])[1] == "CANCELLED"  # This Slurm would wait ten minutes before it killed.
        assert not any(word in logs_of(array)[1] for word in ("Traceback", "Warning")), logs_of(array)
        (folder / f"{kind}.gate").unlink()
    assert not list(folder.glob("*/**/owner-*")), "a claim is left, and another machine would wait for its lease"
    left = {kind: status(kind) for kind in outputs}
    assert all(it["state"] == "unfinished" and 0 < it["done"] < it["tasks"] for it in left.values()), left
    assert (left["each"]["failures"], (folder / "negated.bin").exists()) == ([], False)
    saved = {int(path.name) for path in (folder / "squares").glob("[0-9]*")}
    (folder / "calls").unlink()

    arrays = submit(2)
    complete(cluster, *arrays.values())
    for kind, array in arrays.items():
        done = sum(json.loads(log[log.index("{") :])["done"] for log in logs_of(array))
        assert (done, status(kind)["state"]) == (left[kind]["tasks"] - left[kind]["done"], "finished")
    assert sorted(map(int, (folder / "calls").read_text().split())) == sorted(set(range(12)) - saved)
    assert sorted(int(path.read_text()) for path in (folder / "squares").glob("[0-9]*")) == [n * n for n in range(12)]
    assert (folder / "negated.bin").read_bytes() == (-ramp).tobytes()


def test_a_task_has_the_present_environment_although_the_site_exports_none(cluster):
    environment = {"SBATCH_EXPORT": "NONE", "COLOUR": "green"}
    array = cluster.submit("--parts", 1, "--", "printenv", "COLOUR", environment=environment)
    complete(cluster, array)
    assert logs_of(array) == ["green\n"]


def test_slurm_tells_a_task_what_we_read_and_passes_its_words_as_text(cluster):
    code = """import json, os, sys; from headrace.system import batch_schedulers as batch
print(json.dumps([batch.array_part(os.environ), min(batch.granted_cpus(os.environ))[0],
                  min(batch.granted_memory(os.environ))[0] >> 20, sys.argv[1:]]))"""
    words = ["$(touch x)", "%j '\"", "a\r\n#SBATCH --array=9\n"]
    outer = {"SBATCH_ARRAY_INX": "5-9", "SLURM_MEM_PER_CPU": "1", "HEADRACE_ARRAY": "0-99"}
    options = ("--as-is", "--parts", 2, "--cpus", 2, "--memory", "300MiB", "--logs", "50%j #logs", "--name", words[2])
    array = cluster.submit(*options, "--", sys.executable, "-c", code, *words, environment=outer)
    again = cluster.run("sbatch", "--parsable", "--array=1", array["path"]).stdout.strip()
    complete(cluster, array, array | {"job": again})
    printed = [json.loads(log) for log in logs_of(array) + logs_of(array | {"job": again})]
    assert printed == [[[part, 2], 2, 300, words] for part in (0, 1, 1)]

    (cluster.folder / "plain.py").write_text(code)
    by_hand = ("--array=3-12:4%2", "--ntasks=2", "--mem=800", "--output=/dev/null")
    wrapped = f"srun --output=plain-%a-%t {shlex.quote(sys.executable)} plain.py"
    cluster.wait(cluster.run("sbatch", "--parsable", *by_hand, "--wrap", wrapped).stdout.strip())
    printed = [json.loads((cluster.folder / f"plain-{index}-1").read_text()) for index in (3, 7, 11)]
    assert printed == [[[part, 3], 1, 400, []] for part in range(3)]
