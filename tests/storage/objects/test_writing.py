"""Outputs on a real S3 server have the bytes, and keep the promises, of local ones."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.checkpoint import journal, leases, object_staging
from headrace.checkpoint.progress import read_progress, record_tasks
from headrace.cli.main import main
from headrace.storage.objects import s3 as s3_store
from headrace.storage.objects.paths import locate
from tests.servers import s3 as servers
from tests.servers.dask import dask_client
from tests.storage.objects.test_failures import spoiling
from tests.storage.objects.test_reading import table
from tests.support import started, wait_until

NAMES = ["x.zarr", "x-{shard}.parquet"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, shift in (("a", 0), ("b", 1)):
        np.save(folder / f"{name}.npy", samples(shift))
        pq.write_table(table(shift), folder / f"{name}.parquet")
    return folder


def samples(shift=0):
    return (np.arange(60_000, dtype=np.int16)[:, None] % 97 + np.arange(384, dtype=np.int16) + shift).astype(np.int16)


def write(inputs, path, source="a", **options):
    if str(path).endswith(".zarr"):
        return hr.recording(inputs / f"{source}.npy", rate=30_000).write(path, **options)
    shard_size = "10kB" if "{shard}" in str(path) else None
    return hr.records(inputs / f"{source}.parquet").write(path, shard_size=shard_size, tasks=4, **options)


def local(inputs, folder, name, source="a"):
    write(inputs, folder / source / name, source)
    return servers.contents(folder / source)


def changes(s3):
    return [request for request in s3.proxy.requests if request.method not in ("GET", "HEAD")]


def status(url, capsys):
    capsys.readouterr()
    assert main(["status", url, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", [*NAMES, "x.parquet", "x.arrow"])
def test_an_output_has_the_local_bytes_and_the_same_job_again_does_nothing(s3, inputs, tmp_path, capsys, name):
    first = write(inputs, f"{s3.url}/{name}")
    assert s3.contents() == local(inputs, tmp_path, name)
    s3.proxy.reset()
    again = write(inputs, f"{s3.url}/{name}")
    assert (again.done, again.reused, changes(s3)) == (0, first.done, [])
    assert status(f"{s3.url}/{name}", capsys)["state"] == "finished"


def test_other_libraries_and_headrace_read_a_recording_from_its_url(s3, inputs, capsys):
    import zarr

    write(inputs, url := f"{s3.url}/x.zarr")
    np.testing.assert_array_equal(zarr.open_group(url, mode="r")["traces_seg0"][:], samples())
    np.testing.assert_array_equal((ours := hr.recording(url)).read(), samples())
    assert main(["info", url]) == 0
    assert "60,000 at 30000 Hz" in capsys.readouterr().out
    with pytest.raises(hr.HeadraceError, match="would replace the input"):
        ours.select([0]).write(url, overwrite=True)
    s3.put("x.zarr/traces_seg0/c.0.0", s3.contents()["x.zarr/traces_seg0/c.1.0"])
    with pytest.raises(hr.HeadraceError, match=r"c\.0\.0: it has changed"):
        ours.read()
    theirs = pytest.importorskip("spikeinterface.core").read_zarr(url, storage_options={"anon": False})
    np.testing.assert_array_equal(theirs.get_traces(start_frame=50_000), samples()[50_000:])


def test_convert_and_info_take_urls(s3, inputs, capsys):
    s3.put("in/a.parquet", (inputs / "a.parquet").read_bytes())
    assert main(["convert", f"{s3.url}/in/*.parquet", f"{s3.url}/out/x.parquet", "--columns", "id"]) == 0
    assert pq.read_table(f"{s3.name}/out/x.parquet", filesystem=s3.server.arrow) == table(0).select(["id"])
    for name in ("out", "out/x.parquet", "*/x.parquet"):
        capsys.readouterr()
        assert main(["info", f"{s3.url}/{name}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["rows"] == len(table(0))


def test_array_record_is_written_as_locally(s3, tmp_path):
    pytest.importorskip("array_record")
    for folder in (s3.url, tmp_path):
        hr.items([b"a", b"bc"]).write(f"{folder}/x.array_record")
    assert s3.contents() == servers.contents(tmp_path)


def test_a_large_file_goes_up_and_is_copied_in_parts_whose_replies_may_be_lost(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_store, "COPY_BYTES", 6 << 20)
    rows = pa.table({"noise": np.random.default_rng(0).integers(0, 1 << 62, 1_300_000)})
    once = spoiling("lost")
    s3.proxy.fault = lambda request: once(request) if "uploadId" in request.query else None
    hr.records(rows).write(f"{s3.url}/x.parquet", tasks=1)
    assert pq.read_table(f"{s3.name}/x.parquet", filesystem=s3.server.arrow) == rows
    assert {request.copies for request in s3.proxy.requests if "partNumber=2" in request.query} == {False, True}
    assert s3.names() == [".x.parquet.json", "x.parquet"]


@pytest.mark.parametrize("name", NAMES)
def test_only_overwrite_replaces_another_jobs_output_and_leaves_none_of_it(s3, inputs, tmp_path, name):
    write(inputs, url := f"{s3.url}/{name}", "b")
    s3.put("x.zarr/traces_seg0/c.99.0" if name == "x.zarr" else "x-00099.parquet", b"from a longer one")
    before = s3.contents()
    with pytest.raises(hr.HeadraceError, match="already exists"):
        write(inputs, url)
    assert s3.contents() == before
    write(inputs, url, overwrite=True)
    assert s3.contents() == local(inputs, tmp_path, name)


@pytest.mark.parametrize(
    ("theirs", "name", "overwrite", "message"),
    [
        ("x.parquet", "x.parquet", False, "is not an output that Headrace finished"),
        ("x.parquet/part-0.parquet", "x.parquet", True, "holds other files, such as part-0.parquet"),
        ("x.zarr/notes.txt", "x.zarr", True, "holds other files, such as notes.txt"),
        ("x.zarr.partial/notes.txt", "x.zarr", True, "is in the way"),
    ],
)
def test_a_strangers_objects_are_never_replaced(s3, inputs, theirs, name, overwrite, message):
    s3.put(theirs, b"mine")
    with pytest.raises(hr.HeadraceError, match=message):
        write(inputs, f"{s3.url}/{name}", overwrite=overwrite)
    assert (s3.contents(), changes(s3)) == ({theirs: b"mine"}, [])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folder", ["a/", "a/.", "a/b/.."])
def test_a_name_that_stores_differ_about_is_refused_before_anything_is_written(s3, inputs, folder, name):
    with pytest.raises(hr.HeadraceError, match=f"Write to {s3.url}/a/x"):
        write(inputs, f"{s3.url}/{folder}/{name}")
    assert changes(s3) == []


def test_an_output_that_its_store_does_not_list_is_not_called_finished(s3):
    staging = object_staging.ObjectStaging(locate(f"{s3.url}/x.parquet"))
    with pytest.raises(hr.HeadraceError, match="does not list it"):
        staging.seal(["x.parquet"], durable=True)
    assert not staging.sealed


def test_an_input_is_not_replaced_under_another_spelling_of_its_url(s3, inputs):
    s3.put("x.parquet", (inputs / "a.parquet").read_bytes())
    url, endpoint = f"{s3.url}/x.parquet", {"endpoint_url": f"{s3.proxy.endpoint}/"}
    for source in (
        hr.records(f"s3a://{s3.name}/x.parquet"),
        hr.records(f"{s3.url}//x.parquet"),
        hr.records(url, storage_options=endpoint),
        hr.records(url, storage_options={"client_kwargs": endpoint}),
    ):
        with pytest.raises(hr.HeadraceError, match="would replace the input"):
            source.write(url, overwrite=True)
    assert changes(s3) == []
    assert locate(url) != locate(url, {"client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}})


def cut_off(s3, monkeypatch, job, when):
    """From the first request that `when` picks, the store is out of reach. To the store, that is a kill."""
    gone = threading.Event()
    s3.proxy.fault = lambda request: 500 if gone.is_set() or (when(request) and not gone.set()) else None
    with monkeypatch.context() as patch, pytest.raises(hr.HeadraceError, match=r"Cannot write .* answered 500"):  # noqa: PT012
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        job()
    s3.proxy.reset()


MOMENTS = {
    "deleting the old": lambda request: request.method == "POST" and request.query.startswith("delete"),
    "copying": lambda request: request.copies and request.name.endswith(("c.1.0", "00001.parquet")),
    "the last copy": lambda request: request.copies and request.name.endswith(("x.zarr/zarr.json", "00000.parquet")),
    "tidying": lambda request: request.method == "DELETE" and request.name.endswith("job.json"),
}


@pytest.mark.parametrize(("name", "moment"), [*(("x.zarr", each) for each in MOMENTS), (NAMES[1], "the last copy")])
def test_an_output_that_is_cut_off_while_it_moves_never_looks_finished(s3, inputs, tmp_path, monkeypatch, name, moment):
    s3.server.upload(local(inputs, tmp_path, name, "b") and tmp_path / "b", s3.name)
    cut_off(s3, monkeypatch, lambda: write(inputs, f"{s3.url}/{name}", overwrite=True), MOMENTS[moment])
    if moment != "tidying":
        assert {"x.zarr/zarr.json", "x-00000.parquet"}.isdisjoint(s3.names())
        with pytest.raises(hr.HeadraceError, match=r"is not finished|still being moved"):
            hr.recording(f"{s3.url}/{name}") if name == "x.zarr" else hr.records(s3.url)
    assert write(inputs, f"{s3.url}/{name}").done == 0
    assert s3.contents() == local(inputs, tmp_path, name)


def test_an_object_that_appears_before_the_last_copy_is_not_replaced(s3, inputs, monkeypatch):
    cut_off(s3, monkeypatch, lambda: write(inputs, f"{s3.url}/x.parquet"), lambda request: request.copies)
    s3.put("x.parquet", theirs := bytes(len(s3.contents()["x.parquet.partial/files/x.parquet"])))
    with pytest.raises(hr.HeadraceError, match=r"x\.parquet has appeared"):
        write(inputs, f"{s3.url}/x.parquet")
    assert s3.contents()["x.parquet"] == theirs


def test_a_killed_job_is_resumed_from_another_machine_once_its_lease_ends(s3, inputs, tmp_path, monkeypatch, capsys):
    url = f"{s3.url}/x.zarr"
    script = "import sys, headrace as hr; hr.recording(sys.argv[1], rate=30_000).write(sys.argv[2], durable=False)"
    with servers.proxy(s3.server, draining=True) as own:
        own.fault = lambda request: "stall" if request.name.endswith("c.1.0") else None
        patient = {"AWS_ENDPOINT_URL": own.endpoint, "AWS_MAX_ATTEMPTS": "1000"}
        with started(sys.executable, "-c", script, inputs / "a.npy", url, env=os.environ | patient):
            wait_until(lambda: any("done-" in name for name in s3.names()) and status(url, capsys)["done"], 200)
    done = status(url, capsys)["done"]
    assert all(name.startswith("x.zarr.partial/") for name in s3.names())

    monkeypatch.setattr(leases, "pid_space", lambda: "another machine")
    monkeypatch.setattr(journal, "boot_id", lambda: "another boot")
    monkeypatch.setattr(leases, "LEASE", 1e6)
    with pytest.raises(hr.HeadraceError, match="Another run is writing"):
        write(inputs, url)
    monkeypatch.setattr(leases, "LEASE", 1.0)
    wait_until(lambda: status(url, capsys)["state"] == "unfinished")
    report = write(inputs, url)
    assert report.reused == done > 0 < report.done
    assert s3.contents() == local(inputs, tmp_path, "x.zarr")


def test_a_claim_is_renewed_and_a_long_journal_is_read_whole(s3, monkeypatch):
    monkeypatch.setattr(leases, "LEASE", 1.0)
    monkeypatch.setattr(object_staging, "_LOG_BYTES", 200)
    log, tasks = journal.Journal(locate(s3.url)), {str(number): {"rows": number} for number in range(6)}
    claim = leases.Lease(log.folder, log.attempt, (0, 1), "it")
    try:
        made = claim.path.stat().st_mtime
        log.open({"job": "a"}, durable=False)
        for key, counts in tasks.items():
            record_tasks(log, {key: counts})
        wait_until(lambda: claim.path.stat().st_mtime > made)
    finally:
        claim.release()
    assert read_progress(log, {"job": "a"}).done == tasks
    assert len(s3.names()) > 1


@pytest.mark.parametrize("name", NAMES)
def test_parts_that_run_at_once_finish_one_output(s3, inputs, tmp_path, name):
    assert not write(inputs, f"{s3.url}/{name}", part=(1, 3)).finished
    assert all(".partial/" in each for each in s3.names())
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda part: write(inputs, f"{s3.url}/{name}", part=(part, 3)), (0, 2)))
    assert any(report.finished for report in reports)
    assert s3.contents() == local(inputs, tmp_path, name)
    copied = [request.name for request in s3.proxy.requests if request.copies]
    assert len(copied) == len(set(copied))


def test_a_dask_cluster_reads_from_and_writes_to_object_storage(s3, inputs, tmp_path):
    s3.put("in/a.parquet", (inputs / "a.parquet").read_bytes())
    records = hr.records(f"{s3.url}/in")
    records.write(tmp_path / "a" / "x.parquet", tasks=4)
    with dask_client(1) as client:
        records.write(f"{s3.url}/out/x.parquet", tasks=4, cluster=client)
        write(inputs, f"{s3.url}/out/x.zarr", cluster=client)
    assert s3.server.contents(f"{s3.name}/out") == local(inputs, tmp_path, "x.zarr")


@pytest.mark.parametrize("name", NAMES)
def test_another_scheme_is_written_through_the_same_code(inputs, tmp_path, name):
    memory, url = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{tmp_path.name}"
    write(inputs, f"{url}/{name}", "b")
    write(inputs, f"{url}/{name}", overwrite=True)
    assert write(inputs, f"{url}/{name}").done == 0
    found = {key.removeprefix(f"/{tmp_path.name}/"): memory.cat_file(key) for key in memory.find(url)}
    memory.rm(url, recursive=True)
    assert found == local(inputs, tmp_path, name)


def test_a_pass_over_every_block_is_kept_in_the_store_until_the_output_is_finished(s3):
    job = hr.recording(samples(), rate=30_000).winsorize(1)
    job.write(url := f"{s3.url}/x.zarr")
    rows = samples().astype(float)
    mean, deviation = rows.mean(axis=0), rows.std(axis=0)
    assert np.abs(hr.recording(url).read() - np.clip(rows, mean - deviation, mean + deviation)).max() < 0.51
    assert all(name.startswith("x.zarr/") for name in s3.contents())
