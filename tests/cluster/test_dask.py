"""A real Dask cluster of several processes gives what one machine does, whatever dies on the way."""

import concurrent.futures
import decimal
import importlib
import json
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest

import headrace as hr
from tests.cluster import jobs
from tests.servers.dask import dask_client
from tests.servers.namespace import require
from tests.support import ROOT, headrace, started, tree_bytes, wait_until


@pytest.fixture(scope="module")
def cluster():
    with dask_client(memory_limit="2GB") as client:
        yield client


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("headrace-")]


@pytest.fixture
def client(cluster, monkeypatch):
    """With both its workers, each sure of a group however late it answers, and left with no thread of ours."""
    monkeypatch.setattr("headrace.cluster.driver._START_SECONDS", 600)
    cluster.wait_for_workers(2)
    yield cluster
    wait_until(lambda: not any(cluster.run(our_threads, on_error="ignore").values()))


def gated(made, gate, out, **options):
    """A recording or files, by the output's name."""
    if out.suffix:
        return jobs.raw(made).map(gate, version=1).write(out, **options)
    each = jobs.tiles(made).map(gate, executor="thread", version=1).map(jobs.shout, executor="thread")
    return each.write_each(out / "{name}", jobs.save, **options)


def assert_whole(made, out):
    if out.suffix:
        assert np.array_equal(
            hr.recording(out).read(), np.fromfile(made / "x.bin", np.int16).reshape(-1, jobs.CHANNELS)
        )
        assert not out.with_name(f"{out.name}.partial").exists()
    else:
        assert jobs.saved(out) == jobs.shouted()
        assert json.loads(headrace("status", out, "--json").stdout)["state"] == "finished"


def test_recordings_have_the_bytes_of_one_machine_and_one_report(made, client, tmp_path, capsys):
    def outputs(folder):
        whitened = jobs.raw(made).highpass(300).whiten()
        return {folder / "a.bin": jobs.cleaned(made), folder / "b.zarr": whitened, folder / "c.cbin": jobs.raw(made)}

    alone = hr.write_all(outputs(tmp_path / "alone"))
    capsys.readouterr()
    report = hr.write_all(outputs(tmp_path / "shared"), cluster=client, progress=True)
    assert tree_bytes(tmp_path / "shared") == tree_bytes(tmp_path / "alone")
    assert capsys.readouterr().err.splitlines()[-1].startswith("3 outputs: 100%")
    assert (report.done, report.cpus, report.finished) == (alone.done, 2, True)
    assert [(stage.name, stage.items) for stage in report.stages] == [(it.name, it.items) for it in alone.stages]
    assert sum(worker.done for worker in report.workers) == alone.done
    assert all(worker.done and worker.cpus == 1 and worker.budget < 1.2e9 for worker in report.workers)
    assert ("Cluster  2 workers" in str(report), len(json.loads(report.to_json())["workers"])) == (True, 2)
    report.save_html(tmp_path / "report.html")
    assert hr.write_all(outputs(tmp_path / "shared"), cluster=client).reused == alone.done


def test_each_worker_builds_a_stage_once_in_the_drivers_folder_and_sends_no_data_back(
    made, client, tmp_path, monkeypatch
):
    class Model:
        def __init__(self):
            Path(f"built-{os.urandom(4).hex()}").touch()

        def __call__(self, path):
            return path.read_text().upper() + " " * 1_000_000

    def received(dask_scheduler):
        return sum(group.nbytes_total for group in dask_scheduler.task_groups.values())

    monkeypatch.chdir(tmp_path)
    os.symlink(made / "tiles", "tiles")
    each = hr.files("tiles/*.txt").map(Model, executor="thread")
    address = client.scheduler.address
    report = each.write_each("out/{name}", lambda text, path: path.write_text(text.strip()), cluster=address)
    assert (jobs.saved(tmp_path / "out"), report.done, len(list(tmp_path.glob("built-*")))) == (jobs.shouted(), 24, 2)
    assert client.run_on_scheduler(received) < 1_000_000
    assert tmp_path not in map(Path, client.run(os.getcwd).values())


def test_large_captured_data_and_gpu_stages_reach_the_workers_which_are_told_apart(client, tmp_path):
    table = np.arange(1_000_000)
    each = hr.items(range(6)).map(lambda at: f"{table[at]} on {os.environ['CUDA_VISIBLE_DEVICES']}", gpus=1)
    with pytest.warns(hr.HeadraceWarning, match="use the same GPUs"):
        each.write_each(tmp_path / "{index}", jobs.save, cluster=client, gpus=1)
    assert jobs.saved(tmp_path) == {str(at): f"{at} on 0" for at in range(6)}


def test_a_stages_error_arrives_with_its_cause_or_is_skipped_and_tried_again(made, client, tmp_path):
    def fussy(path):
        if path.stem in ("03", "17") and not (tmp_path / "mended").exists():
            raise KeyError(path.stem)
        return jobs.shout(path)

    def write(**options):
        each = jobs.tiles(made).map(fussy, executor="thread", version=1)  # Or "mended" would be an input.
        return each.write_each(tmp_path / "out/{name}", jobs.save, cluster=client, **options)

    with pytest.raises(hr.StageError, match=r"fussy failed on item .*(03|17)\.txt") as caught:
        write()
    assert (type(caught.value.__cause__), "in fussy" in "".join(caught.value.__cause__.__notes__)) == (KeyError, True)
    with pytest.warns(hr.HeadraceWarning, match="Skipped 2 items"):
        report = write(on_error="skip")
    assert [failure.item.stem for failure in report.failures] == ["03", "17"]
    assert (report.done + report.reused, report.finished) == (22, False)
    (tmp_path / "mended").touch()
    assert (write().done, jobs.saved(tmp_path / "out")) == (2, jobs.shouted())


def test_what_workers_read_and_skip_is_on_record_for_a_rerun(client, tmp_path):
    def fetched(n):
        if n == 5 and os.path.exists(f"{tmp_path}/outage"):
            raise ConnectionError
        return n

    def scaled(n):
        return n * int(Path(f"{tmp_path}/scale").read_text())

    def write_each():
        return pipeline.write_each(tmp_path / "{index}", lambda n, to: to.write_text(str(n)), cluster=client)

    pipeline = hr.items(range(8)).map(fetched, executor="thread", version=1).map(scaled, executor="thread")
    path = tmp_path / "out.parquet"
    (tmp_path / "scale").write_text("2")
    (tmp_path / "outage").touch()
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        pipeline.write(path, cluster=client, on_error="skip")
    (tmp_path / "outage").unlink()
    assert (pipeline.write(path, cluster=client).done, write_each().done, write_each().done) == (1, 8, 0)
    assert [row["value"] for row in hr.records(path)] == list(range(0, 16, 2))
    (tmp_path / "scale").write_text("3")
    with pytest.raises(hr.OutputError, match=r"scale, .* has changed"):
        pipeline.write(path, cluster=client)
    assert (write_each().done, (tmp_path / "7").read_text()) == (8, "21")


def test_what_cannot_run_there_is_named(made, client, tmp_path):
    lock = threading.Lock()
    with pytest.raises(hr.UsageError, match="cannot be sent to the cluster"):
        hr.items([1]).map(lambda _: str(lock), version=1).write_each(tmp_path / "{index}", jobs.save, cluster=client)
    with pytest.raises(hr.BudgetError, match="too small"):
        jobs.cleaned(made).write(tmp_path / "out.bin", cluster=client, memory="1MB")
    (closed := type(client)(client.scheduler.address, set_as_default=False)).close()
    with pytest.raises(hr.UsageError, match="its client is closed"):
        jobs.raw(made).write(tmp_path / "out.bin", cluster=closed)
    assert os.listdir(tmp_path) == []


def test_a_module_that_a_worker_has_otherwise_is_refused_or_sent_whole(client, tmp_path, monkeypatch):
    def edit(formula):
        source = "GAIN, SEEN, WEIGHTS = 2, [], [{'bias': 0} for _ in range(300)]\n"
        source += f"def f(x):\n    SEEN.append(x)\n    return str({formula} + WEIGHTS[250]['bias'])\n"
        (tmp_path / "beside.py").write_text(source)
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, "beside", raising=False)
        return importlib.import_module("beside")

    def write(module, name):
        each = hr.items([10, 20]).map(module.f, executor="thread")
        each.write_each(tmp_path / name / "{index}", jobs.save, cluster=client)
        return sorted(jobs.saved(tmp_path / name).values())

    monkeypatch.syspath_prepend(tmp_path)
    module = edit("x * GAIN")
    assert write(module, "a") == write(module, "b") == ["20", "40"]
    module.WEIGHTS[250]["bias"] = 1
    with pytest.raises(hr.UsageError, match=r"beside\.WEIGHTS is a list .* on the driver"):
        write(module, "c")
    module.WEIGHTS[250]["bias"], module.GAIN = 0, 3
    with pytest.raises(hr.UsageError, match=r"beside\.GAIN is 3 on the driver and 2 on a worker"):
        write(module, "c")
    with pytest.raises(hr.UsageError, match=r"other code for beside\.f\(\)"):
        write(module := edit("x * GAIN + 1"), "c")
    cloudpickle.register_pickle_by_value(module)
    try:
        assert write(module, "c") == ["21", "41"]
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_a_write_keeps_its_modules_when_another_on_that_worker_ends(tmp_path):
    from headrace.cluster.serialization import importing_from

    first, folder = importing_from([str(tmp_path)]), str(tmp_path)
    first.__enter__()
    with importing_from([folder]):
        first.__exit__(None, None, None)
        assert sys.path.count(folder) == 1
    assert folder not in sys.path


def test_stages_have_the_callers_settings_and_are_freed_when_the_write_ends(client, tmp_path):
    class Third:
        def __init__(self):
            self.cycle = self
            vars(jobs).setdefault("built", []).append(weakref.ref(self))

        def __call__(self, value):
            return str(decimal.Decimal(value) / 3)

    with decimal.localcontext(prec=2):
        hr.items([1, 2]).map(Third, executor="thread").write_each(tmp_path / "{index}", jobs.save, cluster=client)
    assert jobs.saved(tmp_path) == {"0": "0.33", "1": "0.67"}
    assert list(client.run(lambda: [each() is None for each in jobs.built]).values()) == [[True], [True]]


def test_a_worker_that_dask_pauses_for_its_memory_ends_the_write_and_does_not_hang_it(client, tmp_path):
    def pause_at(fraction):
        def limit(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = fraction

        client.run(limit)

    gate = jobs.Gate(tmp_path / "gate").shut()
    each = hr.items(range(40)).map(gate, executor="thread").map(str, executor="thread")
    with concurrent.futures.ThreadPoolExecutor(1) as driver:
        writing = driver.submit(each.write_each, tmp_path / "out/{index}", jobs.save, cluster=client)
        try:
            wait_until(lambda: len(gate.waiting()) == 2)
            pause_at(0.001)
            wait_until(lambda: set(client.run(lambda dask_worker: dask_worker.status.name).values()) == {"paused"})
            gate.open()
            assert "Dask has paused a worker" in str(writing.exception(60))
        finally:
            gate.open()
            pause_at(0.8)


def test_a_task_that_outlives_its_drivers_claim_does_not_write_into_the_next_job(made, client, tmp_path):
    def zeros(samples):
        return gate(samples) * 0

    gate, out, staging = jobs.Gate(tmp_path / "gate").shut(), tmp_path / "out.zarr", tmp_path / "out.zarr.partial"
    with concurrent.futures.ThreadPoolExecutor(1) as driver:
        try:
            writing = driver.submit(jobs.raw(made).map(zeros).write, out, cluster=client)
            wait_until(lambda: len(gate.waiting()) == 2)
            next(staging.glob("owner-*")).unlink()
            jobs.raw(made).write(out, part=(0, 2))
            before = tree_bytes(staging / "files")
            time.sleep(1)  # For at most that long, a worker trusts its last look at the claim.
        finally:
            gate.open()
        assert "taken over" in str(writing.exception(60))
    wait_until(lambda: not any(client.run(our_threads).values()))
    assert tree_bytes(staging / "files") == before


@pytest.mark.parametrize("name", ["out.zarr", "tiles"])
def test_a_killed_worker_loses_nothing(made, client, tmp_path, name):
    gate = jobs.Gate(tmp_path / "gate", 8).shut()
    with concurrent.futures.ThreadPoolExecutor(1) as driver, pytest.warns(hr.HeadraceWarning) as warned:  # noqa: PT031
        writing = driver.submit(gated, made, gate, tmp_path / name, cluster=client)
        try:
            victim = wait_until(gate.waiting)[0]
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda: not psutil.pid_exists(victim))
        finally:
            gate.open()
        report = writing.result()
    assert any("has gone" in str(each.message) for each in warned)
    assert report.done + report.reused == gated(made, gate, tmp_path / name).reused
    assert_whole(made, tmp_path / name)


def test_results_that_are_slow_to_arrive_leave_the_client_usable(made, client, tmp_path, monkeypatch):
    async def hold_every_request():
        while not (turns := client._gather_semaphore).locked():
            await turns.acquire()
            held.append(turns)

    held, rolls, nthreads = [], [], client.nthreads
    monkeypatch.setattr(client, "nthreads", lambda: rolls.append(client._gather_future) or nthreads())
    client.sync(hold_every_request)
    with concurrent.futures.ThreadPoolExecutor(1) as driver:
        writing = driver.submit(jobs.raw(made).write, tmp_path / "out.bin", cluster=client)
        try:
            wait_until(lambda: sum(map(bool, rolls)) > 1)
        finally:
            for turns in held:
                client.loop.add_callback(turns.release)
        writing.result()
    assert_whole(made, tmp_path / "out.bin")
    assert client.submit(abs, -3).result() == 3


DRIVER = """
import sys, pathlib
from tests.cluster import jobs, test_dask
made, out = map(pathlib.Path, sys.argv[1:3])
test_dask.gated(made, jobs.Gate(out.parent / "gate", 10), out, cluster=sys.argv[3])
"""


@pytest.mark.parametrize("name", ["out.bin", "tiles"])
def test_after_a_killed_driver_a_rerun_does_the_rest_even_beside_its_stragglers(made, client, tmp_path, name):
    gate, out = jobs.Gate(tmp_path / "gate", 10).shut(), tmp_path / name

    def done():
        return json.loads(headrace("status", out, "--json").stdout)["done"]

    try:
        with started(sys.executable, "-c", DRIVER, made, out, client.scheduler.address, cwd=ROOT):
            before = wait_until(lambda: gate.waiting() and done())
    finally:
        gate.open()  # The tasks that waited go on, and may meet the rerun's.
    report = gated(made, gate, out, cluster=client)
    assert report.reused >= before
    assert report.done + report.reused == gated(made, gate, out).reused
    assert_whole(made, out)


@pytest.mark.parametrize("name", ["out.bin", "out.zarr", "tiles"])
def test_every_task_run_twice_at_once_does_no_harm(made, client, tmp_path, monkeypatch, name):
    from headrace.cluster.driver import DaskCluster

    run = DaskCluster.run

    def twice(self, remote_task, positions, options, trace):
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            again = other.submit(run, self, remote_task, positions, options, type(trace)())
            run(self, remote_task, positions, options, trace)
            again.result()

    monkeypatch.setattr(DaskCluster, "run", twice)
    gate = jobs.Gate(tmp_path / "gate").open()
    report = gated(made, gate, tmp_path / name, cluster=client)
    assert len(gate.calls()) >= 2 * report.done
    assert_whole(made, tmp_path / name)


@pytest.mark.parametrize("hidden", ["out", "in"])
def test_storage_that_a_worker_does_not_share_is_caught_before_any_work(made, client, tmp_path, hidden):
    require()
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/x.bin").symlink_to(made / "x.bin")
    gate, address = jobs.Gate(tmp_path / "gate").open(), client.scheduler.address
    worker = "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1", "--no-nanny", "--no-dashboard"
    own_disk = "unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path / hidden
    words = {"out": "does not share the storage of", "in": "cannot read"}[hidden]
    with started(*own_disk, sys.executable, *worker, "--dashboard-address", "127.0.0.1:0"):
        client.wait_for_workers(3)
        with pytest.raises(hr.HeadraceError, match=words):
            gated(tmp_path / "in", gate, tmp_path / "out/x.bin", cluster=client)
    wait_until(lambda: len(client.nthreads()) == 2)
    assert (gate.calls(), os.listdir(tmp_path / "out")) == ([], [])
