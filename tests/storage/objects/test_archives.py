"""Tars and zips in a real S3 server give the rows, orders and states of a local copy, from few requests."""

import itertools

import pytest

import headrace as hr
from headrace.formats.archives import samples as grouping
from tests.formats.archives.made import members, pack, samples


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".zip"])
def test_a_shuffle_begun_on_a_local_copy_resumes_from_the_store(suffix, s3, tmp_path):
    for shard in range(3):
        pack(tmp_path / f"{shard}{suffix}", members(samples(20, 20 * shard)))
    s3.upload(tmp_path)
    assert list(hr.records(s3.url)) == samples(60)
    assert len(s3.proxy.ranges()) < 30
    here, there = (hr.records(each).shuffle(seed=2).shard(1, 2, mode="eval") for each in (tmp_path, s3.url))
    with here.loader(cpus=2) as local, there.loader(cpus=2) as remote:
        list(itertools.islice(values := iter(local), 11))
        remote.load_state_dict(local.state_dict())
        assert list(remote) == list(values) != []


def test_a_kept_index_lets_a_run_fetch_only_the_chosen_members(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "cache_folder", lambda: tmp_path)
    s3.put("x.tar", pack(tmp_path / "x.tar", members(rows := samples(20, size=200_000))).read_bytes())
    assert list(hr.records(s3.url)) == rows
    s3.proxy.reset()
    assert list(hr.records(s3.url, ["cls"])) == [{"cls": row["cls"]} for row in rows]
    assert sum(map(len, s3.proxy.ranges())) < 2000


def test_tars_are_written_to_the_store_as_to_a_disk(s3, tmp_path):
    for folder in (tmp_path, s3.url):
        hr.items(samples(40)).write(f"{folder}/{{shard}}.tar", shard_size="10kB", tasks=2, cpus=1, progress=False)
    written = {name: content for name, content in s3.contents().items() if name.endswith(".tar")}
    assert written == {path.name: path.read_bytes() for path in tmp_path.glob("*.tar")}
    assert list(hr.records(s3.url)) == samples(40)
