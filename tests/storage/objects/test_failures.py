"""Errors and slow replies are retried and then named. What another attempt cannot mend is named at once."""

import collections
import itertools
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.cli.main import main
from headrace.storage.objects import clients
from tests.servers.s3 import KEY, READER_KEY, SECRET
from tests.storage.objects.test_reading import ROWS, WRITERS, both, id_of, table

WRONG = "made-up-and-wrong"
QUICK = {"config_kwargs": {"read_timeout": 0.3}}


def refusal(call, match):
    with pytest.raises(hr.HeadraceError, match=match) as caught:
        call()
    told = "".join(traceback.format_exception(caught.value))
    assert not [secret for secret in (KEY, SECRET, READER_KEY, WRONG) if secret in told]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def spoiling(*faults):
    """Each different request meets these in turn, and then passes."""
    turns = collections.defaultdict(lambda: iter(faults))
    return lambda request: next(turns[request], None)


@pytest.mark.parametrize("name", ["x.parquet", "x.jsonl", "x.npy"])
def test_every_request_survives_errors_resets_and_cut_replies(s3, tmp_path, name):
    both(s3, tmp_path, name, parts=1)
    s3.proxy.fault = spoiling(*{"x.parquet": (500, "cut"), "x.jsonl": (503,), "x.npy": ("reset",)}[name])
    with hr.records(s3.url).loader() as loader:
        assert [id_of(row) for row in loader] == list(range(ROWS))


def test_a_reply_that_stalls_is_asked_for_again(s3, tmp_path, monkeypatch):
    both(s3, tmp_path, "x.npy", parts=1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1000")  # On a busy machine, sound replies are late too.
    opened, stalls = hr.records(s3.url, storage_options=QUICK), iter(["stall"])
    with opened.loader() as loader:
        s3.proxy.fault = lambda request: next(stalls, None)
        assert [id_of(row) for row in loader] == list(range(ROWS))
        assert "mostly because no reply came in time" in str(loader.report())


def test_a_key_that_may_look_only_under_a_prefix_reads_and_writes_there(s3):
    """Amazon answers it 403, and not 404, for what is absent."""
    url = f"{s3.url}/out"

    def policy(request):
        inside = f"{s3.name.partition('/')[2]}%2Fout%2F" in request.query or request.name.startswith(f"{s3.name}/out/")
        absent = request.method == "HEAD" and not s3.server.arrow.get_file_info(request.name).is_file
        return 403 if absent or not (inside or request.method == "POST") else None

    s3.proxy.fault = policy
    hr.items([{"id": 1}]).write(f"{url}/x.parquet")
    assert list(hr.records(url)) == [{"id": 1}]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(503, r"the server answered 503 \(SlowDown\)"), ("cut", "the reply was cut short"), ("reset", ".*onnect.*")],
)
def test_a_lasting_failure_names_the_object_the_cause_and_the_attempts(s3, tmp_path, monkeypatch, fault, cause):
    both(s3, tmp_path, "x.parquet", parts=1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    with hr.records(s3.url).loader(cpus=1) as loader:
        loader.state_dict()
        s3.proxy.reset()
        s3.proxy.fault = lambda request: fault
        refusal(lambda: list(loader), f"{s3.url}/0-x.parquet: {cause}, at the last of 3 attempts. Check the endpoint")
    assert len(s3.proxy.requests) == 3 or fault == "reset"  # On a reset, the HTTP library tries once more itself.


def test_a_server_that_never_answers_is_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    s3.proxy.fault = lambda request: "stall"
    refusal(lambda: hr.records(s3.url, storage_options=QUICK), "no reply came in time, at the last of 2 attempts")


def test_what_is_missing_or_forbidden_is_named_at_once(s3, tmp_path, monkeypatch):
    both(s3, tmp_path, "x.parquet", parts=1)
    absent = s3.url.replace("tests", "absent")
    refusal(lambda: hr.records(f"{s3.url}/y.parquet"), f"{s3.url}/y.parquet does not exist")
    refusal(lambda: hr.records(f"{s3.url}/*.csv"), r"No file matches s3://.*\*\.csv\.$")
    refusal(lambda: hr.records(absent), f"{absent}: its bucket does not exist")
    refusal(lambda: hr.records(f"{s3.url}/a", storage_options={"secret": WRONG, "key": KEY}), "access is denied")
    refusal(lambda: hr.records(f"{s3.url}/b", storage_options={"anon": True}), "access is denied")
    assert len(set(s3.proxy.requests)) == len(s3.proxy.requests)
    reader = {"key": READER_KEY, "secret": SECRET}
    refusal(lambda: hr.items([1]).write(f"{s3.url}/y.parquet", storage_options=reader), "write .*access is denied")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    refusal(lambda: hr.records(s3.url), "no usable credentials were found")


@pytest.mark.parametrize("name", ["x.parquet", "x.jsonl", "x.npy", "single.array_record"])
def test_an_object_that_changes_in_mid_run_is_an_error(s3, tmp_path, name):
    both(s3, tmp_path, name)
    with hr.records(s3.url).loader() as loader:
        assert len(list(loader)) == 2 * ROWS
        WRITERS[name](tmp_path / f"other-{name}", table(2))
        s3.put(f"1-{name}", (tmp_path / f"other-{name}").read_bytes())
        seen = []
        refusal(lambda: [seen.append(id_of(row)) for row in loader], f"1-{name}.*: it has changed or gone since")
    assert seen == list(range(len(seen)))


def test_a_web_address_is_read_by_ranges_and_named_without_its_signature(s3):
    theirs = pytest.importorskip("s3fs").S3FileSystem(skip_instance_cache=True)
    pq.write_table(table(0), f"{s3.name}/0-x.parquet", filesystem=theirs)
    signed = theirs.url(f"{s3.name}/0-x.parquet")
    assert KEY in signed
    opened = hr.records(signed)
    assert list(opened) == table(0).to_pylist()
    s3.put("0-x.parquet", b"shorter")
    refusal(lambda: list(opened), r"/0-x\.parquet: ")


def test_a_damaged_object_is_named_as_a_damaged_file_is(s3, tmp_path):
    for name in ("x.parquet", "file.arrow", "x.npy"):
        WRITERS[name](tmp_path / name, table(0))
        for size, content in enumerate([(tmp_path / name).read_bytes()[:-20], b""]):
            s3.put(f"{size}-{name}", content)
            with pytest.raises(hr.HeadraceError, match=f"{s3.url}/{size}-{name} is cut short or damaged"):
                list(hr.records(f"{s3.url}/{size}-{name}"))


def test_a_url_that_cannot_work_is_refused_without_its_password(s3, tmp_path):
    refusal(lambda: hr.records(f"s3://me:{WRONG}/x@bucket/x"), "s3://bucket/x was given with a key in it")
    refusal(lambda: hr.records("s3://"), "names no bucket")
    refusal(lambda: hr.records("s3://*/x.parquet"), "wildcard in its bucket's name")
    refusal(lambda: hr.records("nothing://bucket/x"), "fsspec knows no storage called nothing://")
    refusal(lambda: hr.records(f"simplecache::{s3.url}"), "chains file systems")
    refusal(lambda: hr.records([s3.url, tmp_path]), "both URLs and local paths")
    refusal(lambda: hr.records(s3.url, storage_options="anon"), "must be a dict")
    refusal(lambda: hr.records(s3.url, storage_options={"secrit": WRONG}), "secrit")


def test_the_missing_extra_is_named(monkeypatch):
    clients._kind.cache_clear()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(hr.HeadraceError, match=r'pip install "\.\[s3\]"'):
        hr.records("s3://bucket/x.parquet")


def test_what_needs_a_file_system_refuses_a_url_and_makes_no_folder(s3, tmp_path, monkeypatch, capsys):
    pq.write_table(table(0), tmp_path / "x.parquet")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    recording, report = hr.recording(np.zeros((100, 2), np.int16), rate=1000), hr.items([1]).write("../y.parquet")
    calls = [
        *(lambda url, name=name: recording.write(url(name)) for name in ("x.bin", "x.cbin", "folder")),
        lambda url: recording.write(url("x.zarr"), format="binary"),
        lambda url: recording.preview(url("x.png")),
        lambda url: hr.items([1]).write_each(url("{index}.txt"), print),
        lambda url: hr.files(url("*.laz")),
        lambda url: hr.files([url("a.laz")]),
        lambda url: hr.records(tmp_path / "x.parquet", cache=url("cache")),
        lambda url: report.save_html(url("x.html")),
    ]
    for call, kind in itertools.product(calls, (str, Path)):
        with pytest.raises(hr.HeadraceError, match=r"s3:/.* is (a URL|an address|in object storage)"):
            call(lambda name, kind=kind: kind(f"{s3.url}/{name}"))
    for command in ("demo", "doctor"):
        assert main([command, s3.url]) == 2
        assert "needs a mounted file system" in capsys.readouterr().err
    assert list(empty.iterdir()) == s3.proxy.requests == []
